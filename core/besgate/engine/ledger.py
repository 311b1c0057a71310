"""One backend's jobs in flight: held in memory, and written through to the store.

A transaction never spans an `await`, so at every `await` memory and disk agree. Whoever has waited
asks `current` for the job again, because another part of the engine may have moved it on.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from besgate.engine import visibility
from besgate.engine.endings import Ending
from besgate.hookspecs import StateModel
from besgate.model import Outcome, Phase
from besgate.model.checks import printable
from besgate.store import IN_FLIGHT, JobRecord, Store, Stray

_FOREIGN_TEXT = ("reason", "queue", "native_id")
_MAX_FOREIGN_TEXT = 4096
_MAX_HOSTS = 20_000


def as_stored(foreign: str) -> str:
    return printable(foreign[:_MAX_FOREIGN_TEXT])


class Transaction:
    """Changes that are committed together, each with its events."""

    def __init__(self, model: StateModel, keep_for: float) -> None:
        self._model, self._keep_for = model, keep_for
        self.now = time.time()
        self.changed: dict[int, JobRecord] = {}
        self.steps: list[JobRecord] = []
        self.strays: list[Stray] = []

    def update(self, job: JobRecord, **changes: Any) -> JobRecord:
        for name in _FOREIGN_TEXT:
            if changes.get(name):
                changes[name] = as_stored(changes[name])
        if changes.get("hosts"):
            changes["hosts"] = tuple(
                printable(host[:255]) for host in changes["hosts"][:_MAX_HOSTS]
            )
        if all(getattr(job, name) == value for name, value in changes.items()):
            return job
        return self.show(attrs.evolve(job, **changes))

    def show(self, job: JobRecord) -> JobRecord:
        """Store it, with the state that the model gives its phase."""
        steps = visibility.steps(self._model, job)
        self.steps += steps
        self.changed[job.id] = steps[-1] if steps else job
        return self.changed[job.id]

    def end(self, job: JobRecord, ending: Ending) -> None:
        """The job's run is over. It ends once its targets have been staged out."""
        if job.stages_out and ending.outcome not in (Outcome.CANCELLED, Outcome.REJECTED):
            self._close(job, ending, phase=Phase.STAGING_OUT, verdict=ending.outcome)
        else:
            self.finish(job, ending)

    def finish(self, job: JobRecord, ending: Ending) -> None:
        expiry = self.now + self._keep_for
        self._close(job, ending, phase=Phase.DONE, outcome=ending.outcome, expires_at=expiry)

    def _close(self, job: JobRecord, ending: Ending, **changes: Any) -> None:
        # The ending's times are a file's, by another machine's clock.
        started_at = ending.started_at or job.started_at
        started_at = started_at and min(max(started_at, job.created_at), self.now)
        ended_at = min(max(ending.ended_at or self.now, started_at or job.created_at), self.now)
        self.update(
            job,
            exit_code=ending.exit_code,
            reason=ending.reason,
            started_at=started_at,
            ended_at=ended_at,
            **changes,
        )

    def watch_for(self, job: JobRecord, seconds: float) -> None:
        """Have the job's attempt cancelled if it shows in the scheduler, now or for so long."""
        assert job.tag
        where = {"backend": job.backend, "account": job.account, "home": job.home}
        self.strays.append(Stray(tag=job.tag, watch_until=self.now + seconds, **where))


class Ledger:
    def __init__(self, backend: str, store: Store, model: StateModel, keep_for: float) -> None:
        self._store, self._model, self._keep_for = store, model, keep_for
        self.in_flight: dict[int, JobRecord] = {}
        self._slots_by_owner: Counter[str] = Counter()
        self.out_of_reach: set[int] = set()
        """Their accounts get no worker, so they may never be seen to end, and hold no slots."""
        self.observers: list[Callable[[Transaction], None]] = []
        """Called after each commit."""
        for job in store.jobs.in_flight(backend):
            self._remember(job)

    def used_slots(self) -> Counter[str]:
        used = self._slots_by_owner.copy()
        for job in map(self.in_flight.__getitem__, self.out_of_reach):
            used[job.owner] -= job.slots
        return used

    def current(self, job: JobRecord) -> JobRecord | None:
        """The job as it is now, if the same attempt is still in flight."""
        now = self.in_flight.get(job.id)
        return now if now and now.tag == job.tag else None

    def note_stop(self, job_id: int, stop: Outcome) -> JobRecord:
        """Take in a request that the front has stored."""
        self.in_flight[job_id] = attrs.evolve(self.in_flight[job_id], stop=stop)
        return self.in_flight[job_id]

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Transaction]:
        changes = Transaction(self._model, self._keep_for)
        yield changes
        if not changes.changed:
            return
        jobs = list(changes.changed.values())
        self._store.jobs.save(jobs, changes.steps, changes.strays, changes.now)
        for job in jobs:
            self._remember(job)
        for observer in self.observers:
            observer(changes)

    def _remember(self, job: JobRecord) -> None:
        if self.in_flight.pop(job.id, None):
            self._slots_by_owner[job.owner] -= job.slots
        if job.phase in IN_FLIGHT:
            self.in_flight[job.id] = job
            self._slots_by_owner[job.owner] += job.slots
        else:
            self.out_of_reach.discard(job.id)
