"""attrs validators for the fields of a job, and the helpers that make documented fields."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, TypeVar

import attrs

from besgate.model import codec
from besgate.model.errors import InvalidRequest

T = TypeVar("T")
Validator = Callable[[Any, "attrs.Attribute[Any]", Any], None]
_Checks = Validator | list[Validator] | None

# Beyond this, a double (JSDL's only number) no longer holds every integer.
MAX_NUMBER = 2**53

_NOTHING: tuple[object, ...] = (None, (), {})
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def doc(text: str) -> dict[str, str]:
    """Field metadata from which the CLI's help and the OpenAPI document are written."""
    return {"doc": text}


def printable(text: str) -> str:
    """Foreign text, such as a scheduler's message, in a form that XML and JSON can carry."""
    return _NOT_XML.sub("\ufffd", text)


def invalid(field: "attrs.Attribute[Any]", problem: str) -> InvalidRequest:
    return InvalidRequest(f"{field.name} {problem}", [field.name])


def _strings(value: Any) -> Iterable[Any]:
    """A table's keys and values, a tuple's members, or the value itself."""
    if isinstance(value, str | tuple):
        return [value] if isinstance(value, str) else value
    return [*value, *value.values()] if isinstance(value, dict | Mapping) else [value]


def text(_: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
    """Every string in the value can be carried by XML. Nothing is ever normalised to fit."""
    if value in _NOTHING:  # most fields are
        return
    for string in _strings(value):
        if not isinstance(string, str):
            if not isinstance(string, tuple | Mapping):
                raise invalid(field, f"must hold text, not {type(string).__name__}")
            text(_, field, string)
        elif not string.isprintable() and (bad := _NOT_XML.search(string)):
            if (byte := ord(bad[0]) - 0xDC00) in range(0x80, 0x100):  # a surrogate escape
                raise invalid(field, f"holds the byte 0x{byte:X}, which is not UTF-8; use UTF-8")
            raise invalid(field, f"holds U+{ord(bad[0]):04X}, a character that XML cannot carry")


def required(_: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
    if not isinstance(value, str):
        raise invalid(field, f"must be a string, not {type(value).__name__}")


def filled(instance: Any, field: "attrs.Attribute[Any]", value: str | None) -> None:
    if value is None:
        return
    text(instance, field, value)
    if value == "":
        raise invalid(field, "must not be empty")


def names(instance: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
    """A name, or the names in a collection: one line each, with no space around it."""
    if value in _NOTHING:
        return
    text(instance, field, value)
    for name in [value] if isinstance(value, str) else value:
        if not 0 < len(name) <= 1024 or name != name.strip() or not name.isprintable():
            raise invalid(field, f"needs a name on one line, with no padding, not {name[:80]!r}")


def rule(holds: Callable[[Any], object], problem: str) -> Validator:
    """For a value that is not None. The `problem` follows the field's name, and `{!r}` in it
    stands for the value."""

    def check(_: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
        if value is not None and not holds(value):
            raise invalid(field, problem.format(value))

    return check


def at_least(minimum: int, *, up_to: int = MAX_NUMBER) -> Validator:
    def check(_: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
        if value is not None and (type(value) is not int or not minimum <= value <= up_to):
            most = "2^53" if up_to == MAX_NUMBER else up_to
            raise invalid(field, f"must be a whole number from {minimum} to {most}, not {value!r}")

    return check


positive = at_least(1)
zoned = rule(
    lambda value: isinstance(value, datetime) and value.tzinfo,
    "must be a time with its zone, as 2026-01-31T12:00:00Z",
)


def counts(instance: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
    """Each number in a tuple or a mapping is 1 or more."""
    for count in value if type(value) is tuple else value.values():
        positive(instance, field, count)


def as_tuple(strings: Sequence[str]) -> tuple[str, ...]:
    if isinstance(strings, str):
        raise InvalidRequest(f"expected a list of strings, not the single string {strings!r}")
    return tuple(strings)


def _amount(name: str, unit: codec.Unit) -> Callable[[Any], Any]:
    """A converter that takes `5m` or `4G` as JSON does. Other values are left to the validator."""

    def convert(value: Any) -> Any:
        if value is None:  # most are
            return None
        if isinstance(value, timedelta) and unit is codec.Unit.SECONDS:
            return math.ceil(value.total_seconds())
        try:
            return math.ceil(codec.parse_amount(unit, value)) if isinstance(value, str) else value
        except ValueError as error:
            raise InvalidRequest(f"{name}: {error}", [name]) from None

    return convert


def with_units(_: type, fields: "list[attrs.Attribute[Any]]") -> "list[attrs.Attribute[Any]]":
    """An attrs field transformer, by which each time and size can be given with its unit."""
    return [
        each.evolve(converter=_amount(each.name, unit))
        if (unit := codec.unwrap(each.type)[1])
        else each
        for each in fields
    ]


def part(name: str, kind: type[T], value: object) -> T:
    """A part of a job, which may be given as a mapping of its fields."""
    if isinstance(value, kind):
        return value
    if isinstance(value, Mapping):
        return codec.load(dict(value), kind, path=name)
    problem = f"must be a {kind.__name__} or a dict of its fields, not {type(value).__name__}"
    raise InvalidRequest(f"{name} {problem}", [name])


# Type checkers take a field that one of these makes for one that has a default and no converter.
# So a field that is required, or has a converter, spells out `attrs.field`.


def optional(text: str, check: _Checks = None, *, default: Any = None, secret: bool = False) -> Any:
    return attrs.field(default=default, repr=not secret, validator=check, metadata=doc(text))


def flag(text: str) -> Any:
    return optional(text, default=False)


def mapping(text: str, check: _Checks = None) -> Any:
    return attrs.field(factory=dict, hash=False, validator=check, metadata=doc(text))
