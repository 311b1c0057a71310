"""From what people write to values, and back: bytes to text, text to JSON or TOML data, and data to
attrs values. Nothing is coerced, and each error says what to change.

Times and sizes are plain numbers inside, and `90m` or `4G` where people write them.
"""

import difflib
import enum
import json
import math
import re
import tomllib
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, cast

import attrs
import cattrs

from besgate.model.errors import BesgateError, ConfigError, InvalidRequest, TooLarge

T = TypeVar("T")
_Hook = Callable[[Any, Any], Any]

_NUMBER = r"[0-9]{1,19}(?:\.[0-9]+)?"
_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PREFIXES = "KMGTP"

# A comment above JSON is a mistake, but must not make it a shell script or broken XML.
_JSON = re.compile(r'[{[]|/[/*]|(?:#.*\n\s*)++\{\s*"\w+"\s*:')
# Each is for the last character before the place where a parser stopped, and what follows.
_ADVICE = {
    r".?,\s*[]}]": "remove the comma before the closing bracket",
    r".(?:#|//|/\*|;)": "remove the comment",
    ".['\u2018\u2019\u201c\u201d]": 'use straight double quotes (")',
    ".[\xa0\u200b\ufeff]": "an invisible character is there, such as a no-break space; remove it",
}

_SCALARS = frozenset({NoneType, str, int, float, bool})
_MAX_PROBLEMS = 10
_MAX_LISTS = 500_000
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


class Unit(enum.Enum):
    SECONDS = "seconds"
    BYTES = "bytes"


Seconds = Annotated[int, Unit.SECONDS]
Duration = Annotated[float, Unit.SECONDS]
Bytes = Annotated[int, Unit.BYTES]


def parse_duration(text: str) -> float:
    """Seconds in `90`, `90s`, `1h30m`, `30d`, `1:30:00` or `2-12:00:00`."""
    compact = text.strip().lower()
    if re.fullmatch(_NUMBER, compact):
        return float(compact)
    if clock := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}):([0-5]\d):([0-5]\d)", compact):
        parts = zip(clock.groups("0"), _SECONDS_IN.values(), strict=True)
        return sum(int(count) * size for count, size in parts)
    if re.fullmatch(rf"(?:{_NUMBER} ?[dhms] ?)+", compact):
        terms = re.findall(rf"({_NUMBER}) ?([dhms])", compact)
        return sum(float(count) * _SECONDS_IN[unit] for count, unit in terms)
    raise ValueError(f"{text!r} is not a time; write it as 90s, 15m, 1h30m, 2d or 1:30:00")


def parse_size(text: str) -> int:
    """Bytes in `512M` or `4GiB`. Prefixes are powers of 1024, as they are for schedulers."""
    # A bare number means megabytes to some schedulers and bytes to others, so it is refused.
    size = re.fullmatch(rf"({_NUMBER}) ?(?:([{_PREFIXES}])(?:I?B)?|B)|0", text.strip().upper())
    if not size:
        raise ValueError(f"{text!r} is not a size; write it with a unit, as 100B, 512M or 4G")
    power = _PREFIXES.index(size[2]) + 1 if size[2] else 0
    return math.ceil(float(size[1] or 0) * (1 << 10 * power))


def parse_amount(unit: Unit, text: str) -> float:
    return parse_duration(text) if unit is Unit.SECONDS else parse_size(text)


def format_duration(seconds: float) -> str:
    """The two largest units: `3d 4h`, `5m 2s`."""
    rest, parts = round(seconds), []
    for unit, size in _SECONDS_IN.items():
        count, rest = divmod(rest, size)
        if count:
            parts.append(f"{count}{unit}")
    return " ".join(parts[:2]) or "0s"


def decode(content: bytes, errors: str = "strict") -> str:
    """Text in any of Unicode's encodings, without its byte-order mark."""
    return content.decode(json.detect_encoding(content), errors)


def text_of(content: bytes, what: str, errors: str = "strict") -> str:
    """Raises `InvalidRequest`, in which `what` names the file."""
    try:
        return decode(content, errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"line {line} of {what} is not UTF-8 text; save the file as UTF-8"
        raise InvalidRequest(message) from None


def unpadded(content: bytes) -> str:
    """Enough to tell a file's kind by, as names and media types often lie."""
    return decode(content, "replace").lstrip("\ufeff \t\r\n")


def is_json(content: bytes) -> bool:
    return bool(_JSON.match(unpadded(content)))


def parse_json(content: bytes) -> Any:
    if content.count(b"[") > _MAX_LISTS:  # no other thread can run while they are made
        raise TooLarge(f"the JSON has more than {_MAX_LISTS:,} opening square brackets")
    text = text_of(content, "the JSON")
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
        if '"sweep"' in text:  # its values become text, and 3.10 must not become 3.1
            for job, written in zip(
                _jobs(data), _jobs(json.loads(text, parse_float=str)), strict=True
            ):
                job["sweep"] = written["sweep"]
        return data
    except InvalidRequest:
        raise
    except RecursionError:
        raise TooLarge("the JSON is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"the JSON is not valid: {_with_advice(error, text)}") from None


def _jobs(data: Any) -> list[dict[str, Any]]:
    """Those that have a sweep, in a document that is one job or a batch."""
    batch = data.get("jobs") if isinstance(data, dict) else None
    jobs = batch if isinstance(batch, list) else [data]
    return [job for job in jobs if isinstance(job, dict) and "sweep" in job]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidRequest(f"the key {key!r:.80} is given twice", [key[:80]])
    return members


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = text_of(path.read_bytes(), str(path))
        return tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except InvalidRequest as error:
        raise ConfigError(str(error)) from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {_with_advice(error, text)}") from None


def _with_advice(error: ValueError, text: str) -> str:
    """A parser says only what it expected. The text may be secret, so none of it is shown."""
    said = str(error)
    if re.search("escape|hex value", said):
        return f"{said}; write each backslash twice"
    if not (place := re.search(r"line (\d+),? column (\d+)", said)):
        return said
    rest = text.split("\n", int(place[1]) - 1)[-1][int(place[2]) - 1 :]
    around = (text.removesuffix(rest).rstrip()[-1:] or " ") + rest
    return next(
        (f"{said}; {fix}" for pattern, fix in _ADVICE.items() if re.match(pattern, around)), said
    )


def is_script(content: bytes) -> bool:
    """Some schedulers take one that has directives or a comment, and no #! line."""
    return unpadded(content).startswith("#") and not is_json(content)


def script_text(content: bytes) -> str:
    return text_of(content, "the script", "surrogateescape")


def script_bytes(script: str) -> bytes:
    return script.encode(errors="surrogateescape")


def interpreter(script: str) -> list[str]:
    """As Linux reads a #! line: a program, and all the rest as one argument. Empty without one."""
    first = script.partition("\n")[0]
    return first.removeprefix("#!").strip().split(None, 1) if first.startswith("#!") else []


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
        names = [field.name for field in attrs.fields(kind)]
        usual = [default_of(field) for field in attrs.fields(kind)]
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


def unwrap(annotation: Any) -> tuple[Any, Unit | None, bool]:
    """An annotation's bare type, its unit, and whether it may be None."""
    members = typing.get_args(annotation)
    optional = typing.get_origin(annotation) in (typing.Union, UnionType) and NoneType in members
    if optional:
        (annotation,) = (member for member in members if member is not NoneType)
    if typing.get_origin(annotation) is typing.Annotated:
        bare, unit = typing.get_args(annotation)
        return bare, unit, optional
    return annotation, None, optional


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
        amount = parse_amount(unit, value)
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
            yield path, f"unknown key {key!r:.80}; {suggest(key[:80], keys(error.cl))}", error
    else:
        others = []
        what = "is required" if isinstance(error, KeyError) else str(error)
        if path.startswith(_MAY_HOLD_SECRETS) and what.startswith("expected"):
            what = what.partition(" (")[0]
        yield path, what, error
    for inner in others:
        yield from _problems(inner, path)


def keys(cls: type) -> Iterator[str]:
    """What its data may have at the top level, and as `table.key` in the tables with defaults."""
    for field in (each for each in attrs.fields(cls) if each.metadata.get("is_key", True)):
        yield field.name
        if isinstance(field.type, type) and attrs.has(field.type):
            yield from (f"{field.name}.{inner.name}" for inner in attrs.fields(field.type))


def _names(path: str, cause: BaseException) -> list[str]:
    if isinstance(cause, cattrs.ForbiddenExtraKeysError):
        inner = sorted(key[:80] for key in cause.extra_fields)[:_MAX_PROBLEMS]
    else:
        inner = list(cause.names) if isinstance(cause, BesgateError) else []
    return [f"{path}.{name}".lstrip(".") for name in inner] or ([path] if path else [])
