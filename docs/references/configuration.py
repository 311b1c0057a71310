"""Every key of the configuration, from the classes that it is read into."""

import contextlib
import enum
import json
import sys
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import attrs

from besgate.config import Config
from besgate.model import codec
from references.common import attribute_docs, definition, own_entry_points, plugin_link, table

_NOT_IN_THE_TOP_TABLE = {"backends", "plugins"}
# By table and key: the defaults that depend on where this runs.
_DEFAULTS = {("", "state"): '`"~/.local/state/besgate"`', ("backends.local", "slots"): "the CPUs"}
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", Path: "path"}
_UNITS = {
    codec.Unit.SECONDS: ("time", {"d": 86400, "h": 3600, "m": 60, "s": 1}),
    codec.Unit.BYTES: ("size", {"G": 2**30, "M": 2**20, "K": 2**10, "B": 1}),
}


def lines() -> Iterator[str]:
    page = _Page()
    yield "## The service\n"
    in_the_file = set(codec.keys(Config)) - _NOT_IN_THE_TOP_TABLE
    own = [field for field in attrs.fields(Config) if field.name in in_the_file]
    yield from page.keys("", Config, own)

    yield "## Backends\n"
    yield "Each `[backends.NAME]` table is a backend, whose key `driver` is NAME by default."
    yield "A file with no such table gets `[backends.local]`.\n"
    drivers = {e.name: e.load().settings_class for e in own_entry_points("besgate.backends")}
    users: dict[type, list[str]] = {}
    for driver, settings in drivers.items():
        for cls in filter(attrs.has, reversed(settings.__mro__)):
            users.setdefault(cls, []).append(driver)
    for cls, names in sorted(users.items(), key=lambda pair: -len(pair[1])):
        quoted = ", ".join(f"`{name}`" for name in names)
        yield f"### {'Every driver' if len(names) == len(drivers) else f'For {quoted}'}\n"
        yield from _source(cls.__module__)
        own = [field for field in attrs.fields(cls) if not field.inherited]
        yield from page.keys(f"backends.{'NAME' if names[1:] else names[0]}", cls, own)

    yield "## Plugins\n"
    for entry in own_entry_points("besgate.plugins"):
        if (kind := _settings_of(entry.load())) and (not attrs.has(kind) or attrs.fields(kind)):
            yield from page.section(f"plugins.{entry.name}", kind, entry.module)


def _settings_of(plugin: Any) -> Any:
    """What it asks to have its table read into, if anything."""
    site = mock.Mock()
    site.settings.side_effect = InterruptedError  # there is no need to let it go further
    if hasattr(plugin, "besgate_configure"):
        with contextlib.suppress(InterruptedError, TypeError):
            plugin.besgate_configure(site)
    return site.settings.call_args and site.settings.call_args.args[0]


def _source(module: str) -> Iterator[str]:
    if link := plugin_link(module):
        yield f"With {link}.\n"


def _nested(path: str, annotation: Any) -> tuple[str, str, type] | None:
    """If the key holds tables with fixed keys: their path, their header, and their class."""
    kind = codec.unwrap(annotation)[0]
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple and attrs.has(members[0]):
        return path, f"[[{path}]]", members[0]
    if origin is Mapping and attrs.has(members[1]):
        return f"{path}.NAME", f"[{path}.NAME]", members[1]
    return (path, f"[{path}]", kind) if not origin and attrs.has(kind) else None


class _Page:
    def __init__(self) -> None:
        self._headers: dict[type, str] = {}

    def section(self, path: str, annotation: Any, module: str = "") -> Iterator[str]:
        nested = _nested(path, annotation)
        assert nested
        path, header, cls = nested
        if self._headers.setdefault(cls, header) == header:
            yield f"### `{header}`\n"
            yield from _source(module)
            yield from self.keys(path, cls, list(attrs.fields(cls)))

    def keys(self, path: str, cls: type, fields: list[Any]) -> Iterator[str]:
        docs: dict[str, str] = {}
        for base in filter(attrs.has, reversed(cls.__mro__)):
            docs |= attribute_docs(definition(base))
        rows, sections = [], list[str]()
        for field in fields:
            inner = f"{path}.{field.name}".lstrip(".")
            kind = _type(field.type)
            if nested := _nested(inner, field.type):
                sections += self.section(inner, field.type)
                kind += f", as `{self._headers[nested[2]]}`"
            if field.name in docs:
                default = _DEFAULTS.get((path, field.name)) or _default(field)
                rows.append((f"`{field.name}`", kind, default, docs[field.name]))
            elif not nested:
                sys.exit(f"{cls.__module__}: {cls.__name__}.{field.name} needs a docstring")
        if rows:
            yield from table(("Key", "Type", "Default", "Meaning"), rows)
        yield from sections


def _type(annotation: Any) -> str:
    kind, unit, _ = codec.unwrap(annotation)
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if unit:
        return _UNITS[unit][0]
    if origin is typing.Literal or isinstance(kind, enum.EnumType):
        return " or ".join(f'`"{choice}"`' for choice in members or kind)
    if origin is tuple:
        return f"list of {_type(members[0])}s"
    if origin is Mapping and members[1] is not Any:
        return f"table of {_type(members[1]).split()[0]}s"
    return _SCALARS.get(kind, "table")


def _default(field: Any) -> str:
    value, unit = codec.default_of(field), codec.unwrap(field.type)[1]
    if value is attrs.NOTHING:
        return "required"
    if (plain := codec.dump(value, defaults=False)) in (None, "", [], {}):
        return ""
    if unit:
        sizes = _UNITS[unit][1].items()
        plain = next(
            (f"{value / size:g}{name}" for name, size in sizes if value % size == 0), value
        )
    if isinstance(plain, dict):
        return f"`{{ {', '.join(f'{key} = {json.dumps(each)}' for key, each in plain.items())} }}`"
    return f"`{json.dumps(plain).removesuffix('.0')}`"
