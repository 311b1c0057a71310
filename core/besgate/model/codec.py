"""attrs values to plain JSON or TOML data and back, with no coercion and with helpful errors."""

import difflib
import enum
import math
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, cast

import attrs
import cattrs

from besgate.model import units
from besgate.model.errors import BesgateError, InvalidRequest, TooLarge

T = TypeVar("T")
_Hook = Callable[[Any, Any], Any]

_SCALARS = frozenset({NoneType, str, int, float, bool})
_MAX_PROBLEMS = 10
_MAY_HOLD_SECRETS = ("staging", "surroundings", "secret_env", "default_env", "postgresql")
_KINDS = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table of keys and values",
    NoneType: "null",
}


def dump(value: object, *, defaults: bool = True) -> Any:
    """The value as dicts, lists and scalars. `defaults` keeps the fields that are at theirs."""
    kind = cast(type, type(value))
    return value if kind in _SCALARS else _dumper(kind, defaults)(value)


@cache
def _dumper(kind: type, defaults: bool) -> Callable[[Any], Any]:
    """Every reply and every poll goes through these, so a scalar costs no call."""

    def members(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        return {
            key: each if type(each) in _SCALARS else dump(each, defaults=defaults)
            for key, each in pairs
        }

    if attrs.has(kind):
        names = [field.name for field in _fields(kind)]
        usual = [default_of(field) for field in _fields(kind)]
        values = attrgetter(*names, "__class__", "__class__")  # a tuple, however few the names
        if defaults:
            return lambda value: members(zip(names, values(value), strict=False))
        return lambda value: members(
            [
                (name, each)
                for name, default, each in zip(names, usual, values(value), strict=False)
                if each is not default and each != default
            ]
        )
    if issubclass(kind, Mapping):
        return lambda value: members(value.items()) if value else {}
    if issubclass(kind, list | tuple):
        return lambda value: [dump(each, defaults=defaults) for each in value] if value else []
    if issubclass(kind, datetime):
        return lambda value: value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    if issubclass(kind, Path | enum.StrEnum):
        return str
    raise TypeError(f"{kind.__name__} has no JSON form")


def load(data: object, into: type[T], *, path: str = "", ignore_unknown: bool = False) -> T:
    """Build a value from plain data, or raise `InvalidRequest` naming each key at fault."""
    try:
        return _converter(ignore_unknown).structure(data, into)
    except (cattrs.BaseValidationError, ValueError) as error:
        problems = list(_problems(error, path))[:_MAX_PROBLEMS]
        message = "; ".join(f"{where}: {what}" if where else what for where, what, _ in problems)
        kind = TooLarge if isinstance(problems[0][2], TooLarge) else InvalidRequest
        names = [n for where, _, cause in problems for n in _names(where, cause)]
        raise kind(message, names) from None


def suggest(name: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all of them."""
    known = sorted(choices)
    nested = [choice for choice in known if choice.endswith(f".{name}")]
    if nearest := nested or difflib.get_close_matches(name, known, n=1):
        return f"did you mean {nearest[0]!r}?"
    outer = [choice for choice in known if "." not in choice] or known
    return f"expected one of {', '.join(outer)}" if known else "there are none"


def default_of(field: "attrs.Attribute[Any]") -> Any:
    """`attrs.NOTHING` for a field that is required."""
    default: Any = field.default
    return default.factory() if hasattr(default, "factory") else default


def unwrap(annotation: Any) -> tuple[Any, units.Unit | None, bool]:
    """An annotation's bare type, its unit, and whether it may be None."""
    members = typing.get_args(annotation)
    optional = typing.get_origin(annotation) in (typing.Union, UnionType) and NoneType in members
    if optional:
        (annotation,) = (member for member in members if member is not NoneType)
    if typing.get_origin(annotation) is typing.Annotated:
        bare, unit = typing.get_args(annotation)
        return bare, unit, optional
    return annotation, None, optional


@cache
def _fields(cls: type) -> "tuple[attrs.Attribute[Any], ...]":
    return tuple(attrs.fields(cls))


def _expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        found = _KINDS.get(type(value), type(value).__name__)
        shown = "" if isinstance(value, list | dict | None) else f" ({value!r:.60})"
        raise ValueError(f"expected {_KINDS[kinds[0]]}, not {found}{shown}")
    return value


def _float(value: Any, _: Any) -> float:
    if not abs(_expect(value, float, int)) < 1e300:
        raise ValueError("expected a finite number")
    return float(value)


def _amount(value: Any, annotation: Any) -> Any:
    bare, unit, _ = unwrap(annotation)
    if unit and isinstance(value, str):
        amount = units.parse(unit, value)
        return math.ceil(amount) if bare is int else amount
    if isinstance(value, float) and value.is_integer():  # as `timedelta.total_seconds` gives
        value = int(value)
    return _expect(value, int) if bare is int else _float(value, float)


def _member(value: Any, choices: type[enum.StrEnum]) -> enum.StrEnum:
    if _expect(value, str) not in set(choices):
        raise ValueError(f"{value!r} is not valid; {suggest(value, map(str, choices))}")
    return choices(value)


def _is_generic(origin: object) -> Callable[[object], bool]:
    return lambda annotation: typing.get_origin(annotation) is origin


def _only_from(kind: type, hook: _Hook) -> _Hook:
    """cattrs would read a string as a list of letters, and a list of pairs as a mapping."""
    return lambda value, annotation: hook(_expect(value, kind), annotation)


@cache
def _converter(ignore_unknown: bool) -> cattrs.Converter:
    converter = cattrs.Converter(forbid_extra_keys=not ignore_unknown)
    for scalar in (str, int, bool, NoneType):
        converter.register_structure_hook(scalar, _expect)
    converter.register_structure_hook(float, _float)
    converter.register_structure_hook(Path, lambda text, _: Path(_expect(text, str)))
    converter.register_structure_hook(
        datetime, lambda text, _: datetime.fromisoformat(_expect(text, str))
    )
    converter.register_structure_hook(enum.StrEnum, _member)
    converter.register_structure_hook_func(_is_generic(typing.Annotated), _amount)
    converter.register_structure_hook_factory(
        _is_generic(tuple),
        lambda t: _only_from(list, _tuple_hook(converter, typing.get_args(t)[0])),
    )
    converter.register_structure_hook_factory(
        _is_generic(Mapping),
        lambda t: _only_from(dict, converter.gen_structure_mapping(t)),
    )
    converter.register_structure_hook_factory(
        attrs.has, lambda t: _only_from(dict, converter.gen_structure_attrs_fromdict(t))
    )
    return converter


def _tuple_hook(converter: cattrs.Converter, member: Any) -> _Hook:
    as_list = list[member]
    hook = converter.get_structure_hook(as_list)
    return lambda value, _: tuple(hook(value, as_list))


def _problems(error: BaseException, path: str) -> Iterator[tuple[str, str, BaseException]]:
    """Where each fault is, what it is in words, and the exception behind it."""
    if isinstance(error, cattrs.ClassValidationError):
        in_fields, others = error.group_exceptions()
        for inner, note in in_fields:
            yield from _problems(inner, f"{path}.{note.name}".lstrip("."))
    elif isinstance(error, cattrs.IterableValidationError):
        in_members, others = error.group_exceptions()
        for inner, place in in_members:
            yield from _problems(inner, f"{path}[{place.index!r:.80}]")
    elif isinstance(error, cattrs.ForbiddenExtraKeysError):
        others = []
        for key in sorted(error.extra_fields):
            yield path, f"unknown key {key!r:.80}; {suggest(key[:80], _keys(error.cl))}", error
    else:
        others = []
        what = "is required" if isinstance(error, KeyError) else str(error)
        if path.startswith(_MAY_HOLD_SECRETS) and what.startswith("expected"):
            what = what.partition(" (")[0]
        yield path, what, error
    for inner in others:
        yield from _problems(inner, path)


def _keys(cls: type) -> Iterator[str]:
    for field in _fields(cls):
        yield field.name
        if isinstance(field.type, type) and attrs.has(field.type):
            yield from (f"{field.name}.{inner.name}" for inner in _fields(field.type))


def _names(path: str, cause: BaseException) -> list[str]:
    if isinstance(cause, cattrs.ForbiddenExtraKeysError):
        inner = sorted(key[:80] for key in cause.extra_fields)[:_MAX_PROBLEMS]
    else:
        inner = list(cause.names) if isinstance(cause, BesgateError) else []
    return [f"{path}.{name}".lstrip(".") for name in inner] or ([path] if path else [])
