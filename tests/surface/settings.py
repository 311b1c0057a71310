"""The keys of the configuration, with each backend's and each plugin's."""

import typing
from collections.abc import Mapping
from importlib.metadata import entry_points
from unittest import mock

import attrs

from besgate.config import Config
from besgate.hookspecs import Site


def facts():
    yield from _keys("", Config)
    for entry in entry_points(group="besgate.backends"):
        yield from _keys(f"backends.{entry.name}", entry.load().settings_class)
    # A plugin names its class only as it asks for its table.
    with mock.patch.object(Site, "settings", autospec=True, side_effect=Site.settings) as asked:
        Config().open_hooks()
    for (site, kind), _ in asked.call_args_list:
        yield from _keys(f"plugins.{site._name}", kind)


def _keys(path, kind):
    if attrs.has(kind) and isinstance(kind, type):
        fields = attrs.fields(attrs.resolve_types(kind))
        required = sorted(field.name for field in fields if field.default is attrs.NOTHING)
        yield f"{path or 'the file'} requires {', '.join(required) or 'nothing'}"
        for field in fields:
            if not field.metadata.get("is_key", True):
                continue
            yield (key := f"{path}.{field.name}".lstrip("."))
            yield from _keys(key, field.type)
    for inner in typing.get_args(kind):
        yield from _keys(f"{path}.*" if typing.get_origin(kind) is Mapping else path, inner)
