"""The stored records, which all replicas share."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from besgate.hookspecs import Context
from besgate_notify.records import Record


class Archive:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._stored: Mapping[str, Any] = {}
        self._records: Mapping[str, Record] = {}

    @property
    def records(self) -> Mapping[str, Record]:
        """As they are now. They are for reading: see `change`."""
        if (stored := self._context.records()) is not self._stored:
            self._records = {
                key: self._records[key]
                if self._stored.get(key) == data
                else Record.from_stored(data)
                for key, data in stored.items()
            }
            self._stored = stored
        return self._records

    async def change(self, key: str, how: Callable[[Record | None], Record | None]) -> None:
        """None is no record. `how` is asked again if another has changed it meanwhile."""
        while True:
            old = self._context.records().get(key)
            record = how(old and Record.from_stored(old))
            new = record and attrs.asdict(record)
            if new == old or await self._context.swap(key, old, new, secret=True):
                return
