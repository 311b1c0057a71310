"""One backend's jobs in flight: held in memory, and written through to the store.

A transaction never spans an `await`, so at every `await` memory and disk agree. Whoever has waited
asks `current` for the job again, because another part of the engine may have moved it on.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from attrs import define, field

from besgate.config import JobsConfig
from besgate.engine import sweeps
from besgate.engine.transaction import Transaction
from besgate.hookspecs import StateModel
from besgate.model import Phase, clock
from besgate.store import IN_FLIGHT, JobRecord, Store

_RUNNING = (Phase.EXECUTING, Phase.SUSPENDED)


@define
class SlotUse:
    by_owner: Counter[str] = field(factory=Counter)
    by_line: Counter[str] = field(factory=Counter)
    _halves_waiting: Counter[str] = field(factory=Counter)

    def add(self, job: JobRecord, slots: int) -> None:
        halves = 0 if job.phase in _RUNNING else 1 if job.phase is Phase.HELD else 2
        for counts, key, more in (
            (self.by_owner, job.owner, slots),
            (self.by_line, job.line, slots),
            (self._halves_waiting, job.line, halves * slots),
        ):
            counts[key] += more
            if not counts[key]:
                del counts[key]

    def waiting(self, line: str) -> float:
        """The slots of its jobs that have not started. A held job counts half: in full, it would
        keep out later jobs that can start; and not at all, held jobs could take every slot."""
        return self._halves_waiting[line] / 2

    def copy(self) -> "SlotUse":
        return SlotUse(self.by_owner.copy(), self.by_line.copy(), self._halves_waiting.copy())


class Ledger:
    def __init__(
        self,
        backend: str,
        store: Store,
        model: StateModel,
        config: JobsConfig,
        gated: bool,
        submit_horizon: float,
    ) -> None:
        self._store, self._model, self.config, self.gated = store, model, config, gated
        self._submit_horizon = submit_horizon
        self.in_flight: dict[int, JobRecord] = {}
        self._use = SlotUse()
        self.out_of_reach: set[int] = set()
        """Jobs that cannot be followed or cancelled. They may never end, so they hold no slots."""
        self.to_requeue: set[int] = set()
        self.observers: list[Callable[[Transaction], None]] = []
        """Called after each commit."""
        for job in store.jobs.in_flight(backend):
            self._remember(job)

    def slot_use(self) -> SlotUse:
        use = self._use.copy()
        for job in map(self.in_flight.__getitem__, self.out_of_reach):
            use.add(job, -_slots(job))
        return use

    def current(self, job: JobRecord) -> JobRecord | None:
        """The job as it is now, if the same attempt is still in flight."""
        now = self.in_flight.get(job.id)
        return now if now and now.tag == job.tag else None

    def still_current(self, jobs: Iterable[JobRecord]) -> Iterator[JobRecord]:
        return filter(None, map(self.current, jobs))

    def note_stop(self, stored: JobRecord) -> JobRecord:
        """Take in a request to stop, which the front writes straight to the store."""
        job = self.in_flight[stored.id].changed(stop=stored.stop, expires_at=stored.expires_at)
        self.in_flight[job.id] = job
        return job

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Transaction]:
        changes = Transaction(
            now=clock.latest(),
            model=self._model,
            config=self.config,
            gated=self.gated,
            submit_horizon=self._submit_horizon,
        )
        yield changes
        if not (changes.changed or changes.answers or changes.strays):
            return
        sweeps.follow_members(changes, self._store.jobs)
        self._store.jobs.save(changes)
        for job in changes.changed.values():
            self._remember(job)
        for observer in self.observers:
            observer(changes)

    def _remember(self, job: JobRecord) -> None:
        if before := self.in_flight.pop(job.id, None):
            self._use.add(before, -_slots(before))
        if job.phase in IN_FLIGHT:
            self.in_flight[job.id] = job
            self._use.add(job, _slots(job))
        else:
            self.out_of_reach.discard(job.id)
        if job.requeue:
            self.to_requeue.add(job.id)
        else:
            self.to_requeue.discard(job.id)


def _slots(job: JobRecord) -> int:
    """Members that wait behind their array's throttle would keep out jobs that could run."""
    is_idle = sweeps.is_throttled(job) and job.phase not in _RUNNING
    return 0 if is_idle else job.slots
