"""Values that need no table of their own, kept as JSON by key."""

from collections.abc import Mapping
from typing import Any, TypeVar

from sqlalchemy import Connection, bindparam, select

from besgate.model import Phase, codec
from besgate.store.database import Database
from besgate.store.prepared import Prepared
from besgate.store.records import Delays, Inventory, Trouble
from besgate.store.tables import facts

T = TypeVar("T")

_FACT = Prepared(select(facts.c.value).where(facts.c.key == bindparam("key")))


def set_fact(write: Connection, key: str, value: object) -> None:
    write.execute(facts.delete().where(facts.c.key == key))
    if value is not None:
        write.execute(facts.insert(), {"key": key, "value": codec.dump(value)})


class Facts:
    """Small values by key, such as whether jobs are accepted, or a backend's nodes."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, key: str, kind: type[T]) -> T | None:
        rows = self._database.look_up(_FACT, key=key)
        return codec.load(rows[0][0], kind) if rows else None

    def set(self, key: str, value: object) -> None:
        """None removes the fact."""
        with self._database.write() as write:
            set_fact(write, key, value)

    def set_once(self, key: str, value: str) -> str:
        """Set it unless it is set already, and return what it now is."""
        with self._database.write() as write:
            if (first := write.execute(_FACT.query, {"key": key}).scalar()) is None:
                write.execute(facts.insert(), {"key": key, "value": value})
        return value if first is None else str(first)


class Backends:
    """What the engine last heard from each scheduler."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._decoded: dict[str, tuple[float | None, Any]] = {}

    def problem(self, name: str) -> str | None:
        return trouble.words if (trouble := self.trouble(name)) else None

    def trouble(self, name: str) -> Trouble | None:
        return self._facts.get(f"trouble:{name}", Trouble)

    def set_trouble(self, name: str, trouble: Trouble | None) -> None:
        self._facts.set(f"trouble:{name}", trouble)

    def delays(self, name: str, phase: Phase) -> Delays:
        return self._facts.get(f"delays:{phase}:{name}", Delays) or Delays()

    def set_delays(self, name: str, phase: Phase, delays: Delays) -> None:
        self._facts.set(f"delays:{phase}:{name}", delays)

    def inventory_at(self, name: str) -> float | None:
        return self._facts.get(f"inventory_at:{name}", float)

    def inventory(self, name: str) -> Inventory | None:
        return self._large("inventory", name, Inventory)

    def set_inventory(self, name: str, inventory: Inventory, at: float) -> None:
        self._set_large("inventory", name, inventory, at)

    def access_rules(self, name: str) -> Mapping[str, str] | None:
        return self._large("access_rules", name, dict[str, str])

    def set_access_rules(self, name: str, rules: Mapping[str, str], at: float) -> None:
        self._set_large("access_rules", name, rules, at)

    def _large(self, fact: str, name: str, kind: type[T]) -> T | None:
        """Thousands of nodes are too many to decode for each request, so this keeps the last."""
        key, at = f"{fact}:{name}", self._facts.get(f"{fact}_at:{name}", float)
        if key not in self._decoded or self._decoded[key][0] != at:
            self._decoded[key] = at, self._facts.get(key, kind)
        value: T | None = self._decoded[key][1]
        return value

    def _set_large(self, fact: str, name: str, value: object, at: float) -> None:
        self._facts.set(f"{fact}:{name}", value)
        self._facts.set(f"{fact}_at:{name}", at)
