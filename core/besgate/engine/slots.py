"""How many jobs may go to the scheduler at once: within the slots, and as one native array.

A scheduler's limit is found by halving what it refuses.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

from attrs import define, frozen

from besgate.backend import Rejected, Unavailable
from besgate.engine.backend_state import BackendState
from besgate.model import Phase
from besgate.model.sweeps import sweep_values
from besgate.store import Block, JobRecord
from besgate.worker.submit import Receipt

_MAX_REMEMBERED = 1000
_MAX_WHOLE = 10_000  # members: they go in one commit, for which every other writer waits
_AWAITS_TURN = Phase.WAITING, Block.TURN
_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")


class Slots:
    """One round's slots, shared so that jobs which cannot start do not keep out those that can.

    A line may have only so much waiting in the scheduler: its share of the slots that are still
    free. One line that cannot start therefore leaves half of them, two leave a third, and so on,
    while a line whose jobs do start can fill them all.
    """

    def __init__(self, backend: BackendState, heads: Sequence[JobRecord]) -> None:
        """`heads` has the first job of each line that has any ready."""
        self._backend, self._total = backend, backend.settings.slots
        self._use = backend.active.slot_use()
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
        if self._backend.queueing:
            rivals = len(self._lines) * self._lines[job.owner]
            room = (self._free - rivals * self._use.waiting(job.line)) / (rivals + 1)
        return max(math.ceil(room / job.slots), 0)

    def is_full_for(self, job: JobRecord) -> bool:
        """Whether its line can be passed over. With no scheduler, a wide job keeps its place."""
        return not self.room_for(job) if self._backend.queueing else self._free <= 0

    @property
    def for_whole_array(self) -> int:
        """An array that must not be cut may exceed its share, but leaves some for others."""
        return self._free - self._free // 10

    def why_none_for(self, job: JobRecord) -> str:
        slots = f"the {self._total:,} slots of backend {self._backend.name}"
        if min(job.slots, self._total) > self._free:
            return f"it waits for room, as too few of {slots} are free"
        return (
            f"it waits for its owner's similar jobs to start, as they have their share of {slots}"
        )

    def _is_let_in(self, job: JobRecord) -> bool:
        """With a scheduler behind them, slots only limit its load, so a line's first job goes even
        when they are full. A user can make any number of lines, so for those there is a bound."""
        if not self._backend.queueing or self._use.by_line[job.line]:
            return False
        return self._free > -self._total or not self.used_by(job.owner)


@frozen
class Unit:
    """What goes to the scheduler as one: a job, or an array."""

    jobs: list[JobRecord]
    indices: Sequence[int] = ()
    """Of a sweep that goes whole: with its user's indices, or for the scheduler to throttle, which
    passes a turn on sooner than a poll and a submission do."""
    throttle: int | None = None
    takes_turns: bool = False
    """Whether the throttle is below the number of members."""

    @property
    def is_array(self) -> bool:
        return len(self.jobs) > 1 or bool(self.indices)


class OwnArrays:
    """A sweep is offered whole only before any of its members has gone. The scheduler then gives
    out the turns, and every member has that block in case it comes back."""

    def __init__(self, backend: BackendState) -> None:
        self._backend = backend
        self._ruled_out: dict[int | None, None] = {}

    def of(self, job: JobRecord, slots: int) -> Unit | None:
        """That of a ready job, if it has one which fits in so many slots."""
        if not (job.parent and self._backend.index_variable) or job.parent in self._ruled_out:
            return None
        if not (array := self._find(job, job.parent, slots)):
            self.rule_out(job)
        return array

    def rule_out(self, member: JobRecord) -> None:
        if len(self._ruled_out) > _MAX_REMEMBERED:
            del self._ruled_out[next(iter(self._ruled_out))]
        self._ruled_out[member.parent] = None

    def _find(self, job: JobRecord, parent: int, slots: int) -> Unit | None:
        jobs = self._backend.store.jobs
        asked, sweep = jobs.descriptions([parent])[parent].job, jobs.get([parent])[parent]
        parameters, size = asked.get("sweep", {}), len(sweep.run_ids)
        throttle = asked.get("max_concurrent")
        if sweep.started_at or size > _MAX_WHOLE or min(throttle or size, size) * job.slots > slots:
            return None
        fits = size <= min(self._backend.settings.max_array_size, slots)
        if list(parameters) == [self._backend.index_variable]:
            (values,) = map(list, map(sweep_values, parameters.values()))
        elif sweep.takes_turns and fits and not self._backend.active.gated:  # quotas count all
            values = [str(n) for n in range(1, size + 1)]
        else:
            return None
        if len(set(values)) < len(values) or not all(map(_INDEX.fullmatch, values)):
            return None
        wanted = (part for part in jobs.unfinished_parts(sweep) if part.parent and not part.stop)
        members = {int(values[member.id - parent - 1]): member for member in wanted}
        waiting = [member for member in members.values() if member.phase is not Phase.READY]
        if not members or any(member.array_key != job.array_key for member in members.values()):
            return None
        if any((m.phase, m.blocks & ~Block.ACTIVATION) != _AWAITS_TURN for m in waiting):
            return None
        if waiting and self._backend.active.gated and not self._backend.would_activate(waiting):
            return None
        return Unit(list(members.values()), list(members), throttle, sweep.takes_turns)


@define
class _Learnt:
    """What has been learnt about the arrays of one `array_key`."""

    size: int
    ceiling: int
    """What the size may grow back to."""
    hopeless: bool = False
    """One of its jobs was rejected by itself, so it is not the size that is wrong."""


class ArraySizes:
    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._learnt: dict[str | None, _Learnt] = {}
        self.untried = set[str | None]()  # the keys whose size has just been halved

    def limit(self, key: str | None) -> int:
        if key in self._learnt:
            return self._learnt[key].size
        return self._largest if key else 1

    def note(self, key: str | None, receipts: Sequence[Receipt]) -> bool:
        """Take in what became of an array or a job. True if smaller arrays are to be tried."""
        error = next((r.failure.error for r in receipts if r.failure and r.offered), None)
        if key is None or isinstance(error, Unavailable):
            return False
        if len(self._learnt) > _MAX_REMEMBERED:
            del self._learnt[next(iter(self._learnt))]
        self.untried.discard(key)
        learnt = self._learnt.setdefault(key, _Learnt(self._largest, self._largest))
        if any(receipt.native_id for receipt in receipts):
            learnt.size = min(max(learnt.size, 2 * len(receipts)), learnt.ceiling)
            learnt.hopeless = False
        elif isinstance(error, Rejected) and (learnt.hopeless or len(receipts) == 1):
            self._learnt[key] = _Learnt(self._largest, self._largest, hopeless=True)
        elif error and len(receipts) > 1:
            learnt.size = len(receipts) // 2
            self.untried.add(key)
            if isinstance(error, Rejected):  # any other limit may pass
                learnt.ceiling = learnt.size
            return True
        return False
