"""Sweeps by `Job.sweep`: a member for each combination of values, with those in place of {NAME}."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any
from urllib.parse import quote, urlsplit

import attrs

from besgate.hookspecs import Sweep, hookimpl, reads
from besgate.model import (
    SWEEP_PLACEHOLDER,
    InvalidRequest,
    Job,
    Loop,
    Staging,
    Substitution,
    TooLarge,
    Trait,
    UnsupportedFeature,
    sweep_values,
)

_MAX_FILLED = 2 * 1024 * 1024
_PATHS = Job.fields_with(Trait.PATH)
_Maker = Callable[[dict[str, str]], Any]
"""Takes a member's values, and gives a part of its job."""


@hookimpl
@reads(all_with=("sweep",))
def besgate_sweep(job: Job | None) -> Sweep | None:
    return ValueSweep(job) if job and job.sweep else None


class ValueSweep(Sweep):
    def __init__(self, job: Job) -> None:
        self._job, self._values = job, list(map(sweep_values, job.sweep.values()))
        for (name, written), values in zip(job.sweep.items(), self._values, strict=True):
            if isinstance(values, Loop) and _lacks_step(written, values):
                remedy = "needs a step, as FIRST..LAST:STEP, or list the values"
                raise InvalidRequest(f"sweep: {name}={written} {remedy}", ["sweep"])
        self.size = math.prod(v.size if isinstance(v, Loop) else len(v) for v in self._values)

    def members(self) -> Iterator[Job]:
        """The last parameter changes fastest."""
        _check_placeholders(job := self._job)
        makers = dict(_makers(job))
        base = job.changed(sweep={}, max_concurrent=None)
        for combination in itertools.product(*self._values):
            values = dict(zip(job.sweep, combination, strict=False))
            yield base.changed(**{name: make(values) for name, make in makers.items()})


def _lacks_step(written: str, loop: Loop) -> bool:
    """Whether it is a range for which the default step, 1, is unlikely to be what was meant."""
    if ":" in written:
        return False
    return "e" in written.lower() or (Fraction(loop.end) - Fraction(loop.start)).denominator > 1


def _check_placeholders(job: Job) -> None:
    """Refuse a placeholder where it would not be filled in, or would put a password in the
    environment, as each parameter is also a variable."""
    logins = [
        urlsplit(uri).netloc.rpartition("@")[0]
        for e in job.staging
        for uri in (e.source, e.target)
        if uri
    ]
    places = {
        **{name: getattr(job, name) for name in ("resources", "native", "extensions")},
        "staging": [logins, [attrs.astuple(e.credential) for e in job.staging if e.credential]],
    }
    for name, value in places.items():
        if found := job.sweep.keys() & SWEEP_PLACEHOLDER.findall(repr(value)):
            where = "a login" if name == "staging" else name
            raise UnsupportedFeature(f"{{{min(found)}}} cannot be swept in {where}", [name])


def _filler(text: str, names: Collection[str], escape: Callable[[str], str] = str) -> _Maker:
    """The text is searched once, and not for each member."""
    parts = SWEEP_PLACEHOLDER.split(text)
    places = [(at, parts[at]) for at in range(1, len(parts), 2) if parts[at] in names]
    parts[1::2] = (f"{{{name}}}" for name in parts[1::2])

    def filled(values: Mapping[str, str]) -> str:
        size = 0
        for at, name in places:
            parts[at] = value = escape(values[name])
            if (size := size + len(value)) > _MAX_FILLED:
                raise TooLarge("a text is too long once the sweep's values are in it", ["sweep"])
        return "".join(parts)

    return filled if places else lambda _: text


def _makers(job: Job) -> Iterator[tuple[str, _Maker]]:
    """For each field that the values go into."""
    names = job.sweep.keys()

    def is_swept(value: object) -> bool:
        return not names.isdisjoint(SWEEP_PLACEHOLDER.findall(repr(value)))

    def at(place: str, text: str) -> _Maker:
        return _filler(text, names, _in_pattern if place in job.patterns else str)

    def table(texts: Mapping[str, _Maker]) -> _Maker:
        return lambda values: {name: make(values) for name, make in texts.items()}

    def each(makers: Sequence[_Maker]) -> _Maker:
        return lambda values: tuple([make(values) for make in makers])

    def entry(old: Staging | Substitution, **parts: _Maker) -> _Maker:
        changes = table({"file": _filler(old.file, names), **parts})
        return lambda values: attrs.evolve(old, **changes(values))

    def transfer(old: Staging) -> _Maker:
        uris = {"source": old.source, "target": old.target}
        return entry(old, **{end: _filler(uri, names, quote) for end, uri in uris.items() if uri})

    def substitution(old: Substitution) -> _Maker:
        return entry(old, tokens=table({t: _filler(text, names) for t, text in old.tokens.items()}))

    variables = table({n: at(f"environment.{n}", text) for n, text in job.environment.items()})
    yield "environment", lambda values: values | variables(values)
    for name in ("name", *_PATHS):
        if is_swept(text := getattr(job, name)):
            yield name, at(name, text)
    if is_swept(job.labels):
        yield "labels", table({name: _filler(text, names) for name, text in job.labels.items()})
    if is_swept(job.arguments):
        yield "arguments", each([_filler(text, names) for text in job.arguments])
    if is_swept([(e.file, e.source, e.target) for e in job.staging]):
        yield "staging", each(list(map(transfer, job.staging)))
    if is_swept(job.substitutions):
        yield "substitutions", each(list(map(substitution, job.substitutions)))


def _in_pattern(value: str) -> str:
    return value.replace("$", "$$")
