"""Changing the client's file, with the rest of it kept as it was written."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from besgate.client import settings
from besgate.client.settings import Address
from besgate.model import codec, own_files


def saved() -> Mapping[str, Address]:
    """The services that the file has, by name."""
    path = settings.chosen_file()
    return settings.read_all(path).services if path.exists() else {}


def chosen(service: str | None) -> tuple[str, Address]:
    path = settings.chosen_file()
    return settings.read_all(path).choose(service, path)


def save(name: str, address: Address, *, make_default: bool = True) -> Path:
    path = settings.chosen_file().resolve()
    document: Any = tomlkit.parse(codec.decode(path.read_bytes()) if path.exists() else "")
    if "url" in document:  # a copy of what `serve` writes
        own = {key: document.pop(key) for key in list(document)}
        document["services"] = {settings.UNNAMED: own}
    if make_default:
        document["default"] = name
    services = document.setdefault("services", tomlkit.table(is_super_table=True))
    entry, values = services.setdefault(name, {}), codec.dump(address, defaults=False)
    for key in set(entry) - values.keys():
        del entry[key]
    entry.update(values)
    own_files.make_private(path.parent)
    own_files.replace_file(path, tomlkit.dumps(document))
    return path
