"""Values that need no table of their own, kept as JSON by key: the service's, and the plugins'."""

import json
import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from sqlalchemy import Connection, Row, bindparam, select

from besgate.model import Phase, ServiceUnavailable, codec
from besgate.store.database import Database, Prepared, Repository, Topic
from besgate.store.records import Delays, Inventory, Trouble
from besgate.store.secrets import SecretKey
from besgate.store.tables import counters, key_values, plugin_records

log = logging.getLogger(__name__)

T = TypeVar("T")

_VALUE = Prepared(select(key_values.c.value).where(key_values.c.key == bindparam("key")))
_REVISION = select(counters.c.value).where(counters.c.name == bindparam("name"))


def set_value(write: Connection, key: str, value: object) -> None:
    write.execute(key_values.delete().where(key_values.c.key == key))
    if value is not None:
        write.execute(key_values.insert(), {"key": key, "value": codec.dump(value)})


class KeyValues(Repository):
    """Small values by key, such as whether jobs are accepted, or a backend's nodes."""

    def get(self, key: str, kind: type[T]) -> T | None:
        rows = self._database.look_up(_VALUE, key=key)
        return codec.load(rows[0][0], kind) if rows else None

    def set(self, key: str, value: object) -> None:
        """None removes the key."""
        with self._database.write() as write:
            set_value(write, key, value)

    def set_once(self, key: str, value: str) -> str:
        """Set it unless it is set already, and return what it now is."""
        with self._database.write() as write:
            if (first := write.execute(_VALUE.query, {"key": key}).scalar()) is None:
                write.execute(key_values.insert(), {"key": key, "value": value})
        return value if first is None else str(first)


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
        rows = self._database.read(_REVISION, {"name": _counter(plugin)})
        revision, known = rows[0].value if rows else 0, self._known.get(plugin)
        if known is None or known.revision != revision:
            query = select(plugin_records).where(plugin_records.c.plugin == plugin)
            values = ((row.key, self._value(row)) for row in self._database.read(query))
            known = _Snapshot(pair for pair in values if pair[1] is not None)
            known.revision, self._known[plugin] = revision, known
        return known

    def _value(self, row: Row[Any] | None) -> Any:
        """One that cannot be opened counts as none, and stays, in case its key is put back."""
        try:
            return row and (self._secret_key.open(row.sealed) if row.sealed else row.value)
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
        row = (plugin_records.c.plugin == plugin) & (plugin_records.c.key == key)
        name = _counter(plugin)
        with self._database.write() as write:
            revision = write.execute(_REVISION, {"name": name}).scalar() or 0
            if given is not None and _revision_of(given) != revision:
                return False
            if self._value(write.execute(select(plugin_records).where(row)).first()) != old:
                return False
            write.execute(plugin_records.delete().where(row))
            if new is not None:
                held = (
                    {"value": None, "sealed": self._secret_key.seal(new)}
                    if secret
                    else {"value": new}
                )
                write.execute(plugin_records.insert(), {"plugin": plugin, "key": key, **held})
            write.execute(counters.delete().where(counters.c.name == name))
            write.execute(counters.insert(), {"name": name, "value": revision + 1})
            self._database.announce(write, Topic.RECORDS)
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
