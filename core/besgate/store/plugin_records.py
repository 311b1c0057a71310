"""What plugins store. Each one's records are kept in memory for as long as they are current."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Row, bindparam, select

from besgate.model import ServiceUnavailable
from besgate.store.database import Database, Topic
from besgate.store.tables import counters, plugin_records
from besgate.store.vault import Vault

log = logging.getLogger(__name__)

_REVISION = select(counters.c.value).where(counters.c.name == bindparam("name"))


class _Snapshot(dict[str, Any]):
    """A plugin's records, at least as new as `revision`. It is replaced, and never changed."""

    revision = -1


class PluginRecords:
    def __init__(self, database: Database, vault: Vault) -> None:
        self._database, self._vault = database, vault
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
            return row and (self._vault.open(row.sealed) if row.sealed else row.value)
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
                    {"value": None, "sealed": self._vault.seal(new)} if secret else {"value": new}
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
