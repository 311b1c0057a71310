"""The directories that expired jobs have left behind, with their results."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, select

from besgate.store.database import Database
from besgate.store.tables import leftovers


class Leftovers:
    def __init__(self, database: Database) -> None:
        self._database = database

    def after(self, after: int, owner: str | None, limit: int) -> Sequence[Row[Any]]:
        """Oldest first. With no owner, everyone's."""
        query = select(leftovers).where(leftovers.c.id > after)
        query = query if owner is None else query.where(leftovers.c.owner == owner)
        return self._database.read(query.order_by(leftovers.c.id).limit(limit))

    def get(self, ids: Sequence[int]) -> Sequence[Row[Any]]:
        return self._database.read(select(leftovers).where(leftovers.c.id.in_(ids)))

    def homes_in(self, group: str) -> list[str]:
        within = (leftovers.c.home > f"{group}/") & (leftovers.c.home < f"{group}0")  # after "/"
        return [row.home for row in self._database.read(select(leftovers.c.home).where(within))]

    def forget(self, ids: Sequence[int]) -> None:
        self._database.delete_any(leftovers, leftovers.c.id.in_(ids))
