"""Lets jobs go on once their dependencies are met, and once the activation filters agree."""

import asyncio
import heapq
import json
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice

from besgate.engine.backend_state import BackendState, Wakeup
from besgate.engine.steps.outcome import Ending
from besgate.engine.transaction import Transaction
from besgate.hookspecs import Applicant
from besgate.model import Outcome, Phase, Resources, codec
from besgate.registry import Hooks
from besgate.store import ApplicantRow, Block, Dependency, JobRecord, Store
from besgate.store.records import JOBS_PER_PIECE, grouped

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 5.0
_REST_PER_COUNTING_SECOND = 4
_RESTARTS_SECONDS = 30.0
_Rows = Callable[[], list[ApplicantRow]]


class _Round:
    """One set of activation filters, and what they have been told. It can last for many pieces."""

    def __init__(self, hooks: Hooks, active: _Rows, still_in_use: Mapping[int, str]) -> None:
        self._filters, self._still_in_use = hooks.activation_filters(), still_in_use
        self._active = Counter[str]()
        for job in active() if self._filters else ():
            self._count(self._applicant(job))

    def obstacles(self, lines: Iterable[list[ApplicantRow]]) -> Iterator[tuple[int, str | None]]:
        """Each line is one owner's. The owner with the fewest active jobs is next, and of equals
        the one with the older job."""
        turns = sorted((self._active[line[0].owner], line[0].id, deque(line)) for line in lines)
        while turns:
            *_, line = heapq.heappop(turns)
            job = self._applicant(line.popleft())
            obstacle = next(filter(None, (each.obstacle(job) for each in self._filters)), None)
            if not isinstance(obstacle, str | None):
                raise TypeError(f"an obstacle must be text or None, not {obstacle!r}")
            if not obstacle:
                self._count(job)
            yield job.id, obstacle
            if line:
                heapq.heappush(turns, (self._active[job.owner], line[0].id, line))

    def _count(self, job: Applicant) -> None:
        self._active[job.owner] += 1
        for each in self._filters:
            each.count(job)

    def _applicant(self, job: ApplicantRow) -> Applicant:
        return Applicant(
            id=job.id,
            owner=job.owner,
            identity=job.identity,
            account=job.account,
            backend=job.backend,
            resources=_resources(self._still_in_use.get(job.id, job.resources)),
        )


class Unblocker:
    """One for all backends, since a job may wait for a job or a licence on another."""

    def __init__(self, store: Store, backends: Mapping[str, BackendState], hooks: Hooks) -> None:
        self._store, self._backends = store, backends
        self.wakeup = Wakeup()
        self._still_in_use: dict[int, str] = {}
        """The old resources of jobs that are being requeued. Their records have the new ones."""
        self._reached: dict[int, int] = {}
        """For each sweep whose dependencies are being settled: the last member that is done."""
        active = partial(store.jobs.active, list(backends))
        self._new_round = partial(_Round, hooks, active, self._still_in_use)
        self._round: _Round | None = None
        self._kept = Counter[str]()
        """How many of each owner's jobs the round has kept waiting."""
        self._has_room = False
        """A job that it has counted is active no more."""
        for backend in backends.values():
            backend.active.observers.append(self._after_commit)
            backend.would_activate = self._would_activate

    def _after_commit(self, changes: Transaction) -> None:
        for job in changes.changed.values():
            before = changes.before[job.id]
            is_back = job.phase is Phase.WAITING and before.phase is not Phase.WAITING
            is_changed = (job.blocks, job.resources) != (before.blocks, before.resources)
            self._has_room |= bool(job.ended_at or is_back)
            if job.ended_at or is_back or is_changed:
                self.wakeup.set()
            if job.requeue:
                self._still_in_use.setdefault(job.id, json.dumps(before.resources))
            else:
                self._still_in_use.pop(job.id, None)

    async def run(self) -> None:
        restarts_until = 0.0
        while True:
            has_more, now = self._settle_dependencies(), time.monotonic()
            # A place that is free goes to the first in line. But the last must be asked about too.
            if not self._round:
                restarts_until = now + _RESTARTS_SECONDS
            elif self._has_room and self._kept and now < restarts_until:
                self._round = None
            let_go, counting_seconds = self._activate()
            for backend in self._backends.values():
                backend.note_part_way(self, [*self._reached, *(let_go if self._round else ())])
            await asyncio.sleep(counting_seconds * _REST_PER_COUNTING_SECOND)
            has_more |= bool(self._round or (self._has_room and self._kept))
            await self.wakeup.sleep(_RECHECK_SECONDS if self._kept else None, has_more=has_more)

    def _settle_dependencies(self) -> bool:
        """Returns whether there is more."""
        store, reached = self._store, self._reached
        settled = store.dependencies.settled()
        by_job = grouped(settled, lambda dependency: dependency.job_id)
        unfinished = [job for job in store.jobs.get(list(by_job)).values() if not job.outcome]
        unfinished.sort(key=lambda job: (not job.members, reached.get(job.id, job.id) - job.id))
        self._reached = {}
        for name, jobs in grouped(unfinished, lambda job: job.backend).items():
            with self._backends[name].active.transaction() as changes:
                for job in jobs:
                    self._settle(changes, job, by_job[job.id], reached.get(job.id, job.id))
        if done := [each for each in settled if each.job_id not in self._reached]:
            store.dependencies.forget(done)
        return bool(self._reached) or len(settled) >= JOBS_PER_PIECE

    def _settle(
        self, changes: Transaction, job: JobRecord, settled: Sequence[Dependency], after: int
    ) -> None:
        broken = next(filter(None, map(_broken, settled)), None)
        if not broken and self._store.dependencies.any_open(job.id):
            return
        room = max(JOBS_PER_PIECE - len(changes.changed), 0) if job.members else 1
        parts = list(islice(self._store.jobs.unfinished_parts(job, after), room))
        if job not in parts[-1:]:
            self._reached[job.id] = parts[-1].id if parts else after
        for part in parts:
            if Block.DEPENDENCIES not in part.blocks or part.stop:
                continue
            if not broken:
                changes.block(part, part.blocks & ~Block.DEPENDENCIES)
            elif part.members is None:
                changes.finish(part, Ending(Outcome.DEPENDENCY, broken))

    def _activate(self) -> tuple[list[int | None], float]:
        """Ask about the round's next piece. Returns the sweeps of the jobs that it has let go, and
        how long it took to begin the round."""
        if not self._round:
            self._kept, self._has_room = Counter(), False
        lines = list(self._store.jobs.to_activate(self._kept))
        waiting = [job for line in lines for job in line]
        began, seconds = time.monotonic(), 0.0
        try:
            if waiting and not self._round:
                self._round, seconds = self._new_round(), time.monotonic() - began
            obstacles = dict(self._round.obstacles(lines)) if self._round else {}
        except Exception as error:
            log.error("an activation filter failed, so jobs wait: %r", error)
            obstacles = {job.id: f"an activation filter failed: {error!r}" for job in waiting}
            lines = []
        if all(len(line) < JOBS_PER_PIECE for line in lines):
            self._round = None
        self._kept.update(job.owner for job in waiting if obstacles[job.id])
        changed = [j.id for j in waiting if not obstacles[j.id] or obstacles[j.id] != j.reason]
        records = self._store.jobs.get(changed).values()
        for name, jobs in grouped(records, lambda job: job.backend).items():
            with self._backends[name].active.transaction() as changes:
                for job in jobs:
                    if obstacle := obstacles[job.id]:
                        changes.update(job, reason=obstacle)
                    else:
                        changes.block(job, Block(0))
        return [job.parent for job in records if not obstacles[job.id]], seconds

    def _would_activate(self, jobs: Sequence[JobRecord]) -> bool:
        self._round = None  # it would not count these
        self.wakeup.set()
        rows = list(map(ApplicantRow.of, jobs))
        try:
            return not any(why for _, why in self._new_round().obstacles([rows]))
        except Exception:  # `_activate` tells of it
            return False


@lru_cache(maxsize=4096)
def _resources(text: str) -> Resources:
    return codec.load(json.loads(text), Resources)


def _broken(dependency: Dependency) -> str | None:
    """Why the job that waits can now never run, if so."""
    awaited, succeeded = dependency.awaited_id, dependency.outcome is Outcome.SUCCEEDED
    if dependency.kind == "after_success" and not succeeded:
        return f"it was to run if job {awaited} succeeded, which ended as {dependency.outcome}"
    if dependency.kind == "after_failure" and succeeded:
        return f"it was to run if job {awaited} failed, which has succeeded"
    return None
