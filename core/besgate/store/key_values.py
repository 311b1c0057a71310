"""Values that need no table of their own, kept as JSON by key: the service's, and the plugins'."""

import json
import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from besgate.model import Phase, ServiceUnavailable, codec
from besgate.store.database import Database, Repository, Topic, from_json, to_json
from besgate.store.records import Delays, Inventory, Trouble
from besgate.store.secrets import SecretKey

log = logging.getLogger(__name__)

T = TypeVar("T")

_REVISION = "SELECT value FROM counters WHERE name = ?"


class KeyValues(Repository):
    """Small values by key, such as whether jobs are accepted, or a backend's nodes."""

    def get(self, key: str, kind: type[T]) -> T | None:
        stored = self._database.value("SELECT value FROM facts WHERE key = ?", key)
        return None if stored is None else codec.load(from_json(stored), kind)

    def set(self, key: str, value: object) -> None:
        """None removes the key."""
        with self._database.write() as write:
            write.run("DELETE FROM facts WHERE key = ?", key)
            if value is not None:
                write.insert("facts", key=key, value=to_json(codec.dump(value)))

    def set_once(self, key: str, value: str) -> str:
        """Set it unless it is set already, and return what it now is."""
        with self._database.write() as write:
            if (first := KeyValues(write).get(key, str)) is None:
                KeyValues(write).set(key, value)
        return value if first is None else first


class Backends:
    """What the engine last heard from each scheduler."""

    def __init__(self, values: KeyValues) -> None:
        self._values = values
        self._decoded: dict[str, tuple[float | None, Any]] = {}

    def problem(self, name: str) -> str | None:
        return trouble.words if (trouble := self.trouble(name)) else None

    def trouble(self, name: str) -> Trouble | None:
        return self._values.get(f"trouble:{name}", Trouble)

    def set_trouble(self, name: str, trouble: Trouble | None) -> None:
        self._values.set(f"trouble:{name}", trouble)

    def delays(self, name: str, phase: Phase) -> Delays:
        return self._values.get(f"delays:{phase}:{name}", Delays) or Delays()

    def set_delays(self, name: str, phase: Phase, delays: Delays) -> None:
        self._values.set(f"delays:{phase}:{name}", delays)

    def inventory_at(self, name: str) -> float | None:
        return self._values.get(f"inventory_at:{name}", float)

    def inventory(self, name: str) -> Inventory | None:
        return self._large("inventory", name, Inventory)

    def set_inventory(self, name: str, inventory: Inventory, at: float) -> None:
        self._set_large("inventory", name, inventory, at)

    def access_rules(self, name: str) -> Mapping[str, str] | None:
        return self._large("access_rules", name, dict[str, str])

    def set_access_rules(self, name: str, rules: Mapping[str, str], at: float) -> None:
        self._set_large("access_rules", name, rules, at)

    def _large(self, what: str, name: str, kind: type[T]) -> T | None:
        """Thousands of nodes are too many to decode for each request, so this keeps the last."""
        key, at = f"{what}:{name}", self._values.get(f"{what}_at:{name}", float)
        if key not in self._decoded or self._decoded[key][0] != at:
            self._decoded[key] = at, self._values.get(key, kind)
        value: T | None = self._decoded[key][1]
        return value

    def _set_large(self, what: str, name: str, value: object, at: float) -> None:
        self._values.set(f"{what}:{name}", value)
        self._values.set(f"{what}_at:{name}", at)


class _Snapshot(dict[str, Any]):
    """A plugin's records, at least as new as `revision`. It is replaced, and never changed."""

    revision = -1


class PluginRecords:
    def __init__(self, database: Database, secret_key: SecretKey) -> None:
        self._database, self._secret_key = database, secret_key
        self._known: dict[str, _Snapshot] = {}

    def all(self, plugin: str) -> Mapping[str, Any]:
        revision = self._database.value(_REVISION, _counter(plugin)) or 0
        if (known := self._known.get(plugin)) is None or known.revision != revision:
            query = "SELECT key, value, sealed FROM plugin_records WHERE plugin = ?"
            values = (
                (key, self._value(*held)) for key, *held in self._database.read(query, plugin)
            )
            known = _Snapshot(pair for pair in values if pair[1] is not None)
            known.revision, self._known[plugin] = revision, known
        return known

    def _value(self, value: str, sealed: bytes | None) -> Any:
        """One that cannot be opened counts as none, and stays, in case its key is put back."""
        try:
            return self._secret_key.open(sealed) if sealed else from_json(value)
        except ServiceUnavailable:
            log.error("a plugin's record is left out, as the service's secret.key has changed")
            return None

    def has_changed(self, plugin: str, since: Mapping[str, Any]) -> bool:
        return _revision_of(self.all(plugin)) != _revision_of(since)

    def swap(
        self,
        plugin: str,
        key: str,
        old: object,
        new: object,
        given: Mapping[str, Any] | None = None,
        secret: bool = False,
    ) -> bool:
        """Replace a record if it still is `old`, and if none has changed since `given` was read.
        None stands for no record."""
        row, counter = "plugin_records WHERE plugin = ? AND key = ?", _counter(plugin)
        with self._database.write() as write:
            revision = write.value(_REVISION, counter) or 0
            if given is not None and _revision_of(given) != revision:
                return False
            held = write.read(f"SELECT value, sealed FROM {row}", plugin, key)
            if (self._value(*held[0]) if held else None) != old:
                return False
            write.run(f"DELETE FROM {row}", plugin, key)
            if new is not None:
                value, sealed = (
                    ("null", self._secret_key.seal(new)) if secret else (to_json(new), None)
                )
                write.insert("plugin_records", plugin=plugin, key=key, value=value, sealed=sealed)
            write.run("DELETE FROM counters WHERE name = ?", counter)
            write.insert("counters", name=counter, value=revision + 1)
            write.announce(Topic.RECORDS)
        if (known := self._known.get(plugin)) is not None and known.revision == revision:
            known = _Snapshot(known | {key: json.loads(json.dumps(new))})  # as a read would give it
            if new is None:
                del known[key]
            known.revision, self._known[plugin] = revision + 1, known
        return True


def _counter(plugin: str) -> str:
    return f"records of {plugin}"


def _revision_of(records: Mapping[str, Any]) -> int:
    if not isinstance(records, _Snapshot):
        raise TypeError("expected what records() has returned")
    return records.revision
