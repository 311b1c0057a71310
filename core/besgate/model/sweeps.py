"""The values that a sweep runs over. They can be counted without being listed."""

import decimal
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from attrs import field, frozen

from besgate.model import checks
from besgate.model.checks import doc
from besgate.model.errors import InvalidRequest
from besgate.model.staging import RELATIVE_FILE

_NUMBER = r"[+-]?[0-9]{1,18}(?:\.[0-9]{1,18})?(?:[eE][+-]?[0-9]{1,2})?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})(?::({_NUMBER}))?")
PARAMETER_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
# `${i}` is the shell's, and finds the same value in the environment.
SWEEP_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({PARAMETER_NAME.pattern})\}}")

_MAX_PARAMETERS = 100
_MAX_DIGITS = 100
_EXACT = decimal.Context(prec=5 * _MAX_DIGITS)


@frozen(kw_only=True)
class Substitution:
    """Text to replace in one file of the job's working directory, before the job runs."""

    file: str = field(
        kw_only=False,
        validator=RELATIVE_FILE,
        metadata=doc("A file that is uploaded or staged in."),
    )
    tokens: Mapping[str, str] = field(
        kw_only=False,
        hash=False,
        validator=checks.text,
        metadata=doc("Each text to find, and what replaces it."),
    )
    file_system: str | None = field(default=None, validator=checks.names)

    def __attrs_post_init__(self) -> None:
        if not (self.tokens and all(self.tokens)):
            raise InvalidRequest("a substitution needs tokens, and none may be empty", ["tokens"])


@frozen
class Loop:
    """From start to end, both included. It counts in decimal, so 0.1 three times is 0.3."""

    start: Decimal
    end: Decimal
    step: Decimal
    exceptions: frozenset[Decimal] = frozenset()
    width: int = 0
    """Values are padded to it with zeros."""

    def __attrs_post_init__(self) -> None:
        for number in (self.start, self.end, self.step, *self.exceptions):
            _, digits, exponent = number.as_tuple()
            if isinstance(exponent, str) or len(digits) + abs(exponent) > _MAX_DIGITS:
                raise ValueError(f"{number!s:.40} is not a number of up to {_MAX_DIGITS} digits")
        if not self.step:
            raise ValueError("its step is 0")
        if self.size < 1:
            raise ValueError(f"it has no values from {self.start} to {self.end} by {self.step}")

    @property
    def size(self) -> int:
        steps = self._steps_to(self.end)[0]
        skipped = map(self._steps_to, self.exceptions)
        return max(steps + 1, 0) - sum(exact and 0 <= at <= steps for at, exact in skipped)

    def _steps_to(self, value: Decimal) -> tuple[int, bool]:
        """Rounded down, and whether nothing was rounded."""
        whole, rest = _EXACT.divmod(_EXACT.subtract(value, self.start), self.step)
        return int(whole) - bool(rest and (rest < 0) != (self.step < 0)), not rest

    def __iter__(self) -> Iterator[str]:
        for index in range(self._steps_to(self.end)[0] + 1):
            if (value := _EXACT.fma(index, self.step, self.start)) not in self.exceptions:
                whole, point, fraction = f"{value or abs(value):f}".partition(".")
                # 0.0 and 0.25 rather than 0.00 and 0.25, as a double would be written.
                yield whole.zfill(self.width) + (point and point + (fraction.rstrip("0") or "0"))


def sweep_values(parameter: str | tuple[str, ...]) -> Loop | tuple[str, ...]:
    """The values of one of the parameters in `Job.sweep`."""
    if not isinstance(parameter, str):
        return parameter
    if not (parts := _RANGE.fullmatch(parameter)):
        raise ValueError(f"{parameter!r:.60} is not a range such as 1..100 or 0..1:0.25")
    start, end, step = parts.groups("1")
    padded = re.fullmatch(r"0[0-9]+", start)
    return Loop(Decimal(start), Decimal(end), Decimal(step), width=len(start) if padded else 0)


def check_parameters(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """Check `Job.sweep`, and give it with each list as a tuple of text."""
    if not isinstance(parameters, Mapping):
        raise InvalidRequest("sweep must be a table of names and their values", ["sweep"])
    if len(parameters) > _MAX_PARAMETERS:
        raise InvalidRequest(f"a sweep can have {_MAX_PARAMETERS} parameters", ["sweep"])
    checked = {}
    for name, values in parameters.items():
        try:
            if not PARAMETER_NAME.fullmatch(name):
                raise ValueError("its name is not a variable's")
            checked[name] = values if isinstance(values, str) else _as_text(values)
            sweep_values(checked[name])
        except ValueError as error:
            raise InvalidRequest(f"sweep: {name!r:.80} is wrong: {error}", ["sweep"]) from None
    return checked


def _as_text(values: Iterable[object]) -> tuple[str, ...]:
    if not isinstance(values, list | tuple | range) or not values:
        raise ValueError("it needs a range, or a list of one value or more")
    for value in values:
        if type(value) not in (str, int, float) or str(value) != checks.printable(str(value)):
            raise ValueError(f"{value!r:.60} is neither a number nor text that XML can carry")
    return tuple(map(str, values))
