"""Sharing out a backend's slots, so that jobs which cannot start do not keep out those that can.

A line may have only so much waiting in the scheduler: its share of the slots that are still free.
One line that cannot start therefore leaves half of them, two leave a third, and so on, while a line
whose jobs do start can fill them all.
"""

import math
from collections import Counter
from collections.abc import Sequence

from besgate.engine.lane import Lane
from besgate.store import JobRecord


class Slots:
    """Those of one round."""

    def __init__(self, lane: Lane, heads: Sequence[JobRecord]) -> None:
        """`heads` has the first job of each line that has any ready."""
        self._lane, self._total = lane, lane.settings.slots
        self._use = lane.ledger.slot_use()
        self._lines = Counter(job.owner for job in heads)
        self._free = self._total - self._use.by_owner.total()

    def used_by(self, owner: str) -> int:
        return self._use.by_owner[owner]

    def take(self, job: JobRecord, count: int) -> None:
        self._use.add(job, count * job.slots)
        self._free -= count * job.slots

    def room_for(self, job: JobRecord) -> int:
        """How many like it may go now."""
        if min(job.slots, self._total) > self._free:
            return int(self._is_let_in(job))
        room: float = self._free
        if self._lane.queueing:
            rivals = len(self._lines) * self._lines[job.owner]
            room = (self._free - rivals * self._use.waiting(job.line)) / (rivals + 1)
        return max(math.ceil(room / job.slots), 0)

    def is_full_for(self, job: JobRecord) -> bool:
        """Whether its line can be passed over. With no scheduler, a wide job keeps its place."""
        return not self.room_for(job) if self._lane.queueing else self._free <= 0

    @property
    def for_whole_array(self) -> int:
        """An array that must not be cut may exceed its share, but leaves some for others."""
        return self._free - self._free // 10

    def why_none_for(self, job: JobRecord) -> str:
        slots = f"the {self._total:,} slots of backend {self._lane.name}"
        if min(job.slots, self._total) > self._free:
            return f"it waits for room, as too few of {slots} are free"
        return (
            f"it waits for its owner's similar jobs to start, as they have their share of {slots}"
        )

    def _is_let_in(self, job: JobRecord) -> bool:
        """With a scheduler behind them, slots only limit its load, so a line's first job goes even
        when they are full. A user can make any number of lines, so for those there is a bound."""
        if not self._lane.queueing or self._use.by_line[job.line]:
            return False
        return self._free > -self._total or not self.used_by(job.owner)
