"""Lets jobs go on once their dependencies are met, and once the activation filters agree."""

import asyncio
import heapq
import json
import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from besgate.engine.backend_state import BackendState, Wakeup
from besgate.engine.steps.outcome import Ending
from besgate.engine.transaction import Transaction
from besgate.hookspecs import Applicant
from besgate.model import Outcome, Phase, Resources, codec
from besgate.registry import Hooks
from besgate.store import ApplicantRow, Block, Dependency, JobRecord, Store
from besgate.store.records import grouped

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 5.0
_REST_PER_BUSY_SECOND = 4


class Unblocker:
    """One for all backends, since a job may wait for a job or a licence on another."""

    def __init__(self, store: Store, backends: Mapping[str, BackendState], hooks: Hooks) -> None:
        self._store, self._backends, self._hooks = store, backends, hooks
        self.wakeup = Wakeup()
        self._still_in_use: dict[int, str] = {}
        """The old resources of jobs that are being requeued. Their records have the new ones."""
        for backend in backends.values():
            backend.active.observers.append(self._after_commit)
            backend.would_activate = self._would_activate

    def _after_commit(self, changes: Transaction) -> None:
        for job in changes.changed.values():
            before = changes.before[job.id]
            is_back = job.phase is Phase.WAITING and before.phase is not Phase.WAITING
            is_changed = (job.blocks, job.resources) != (before.blocks, before.resources)
            if job.ended_at or is_back or is_changed:
                self.wakeup.set()
            if job.requeue:
                self._still_in_use.setdefault(job.id, json.dumps(before.resources))
            else:
                self._still_in_use.pop(job.id, None)

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            self._settle_dependencies()
            any_kept = self._activate()
            await asyncio.sleep((time.monotonic() - began) * _REST_PER_BUSY_SECOND)
            await self.wakeup.sleep(_RECHECK_SECONDS if any_kept else None)

    def _settle_dependencies(self) -> None:
        store = self._store
        if not (settled := store.dependencies.settled()):
            return
        by_job = grouped(settled, lambda dependency: dependency.job_id)
        unfinished = (job for job in store.jobs.get(list(by_job)).values() if not job.outcome)
        for name, jobs in grouped(unfinished, lambda job: job.backend).items():
            with self._backends[name].active.transaction() as changes:
                for job in jobs:
                    self._settle(changes, job, by_job[job.id])
        store.dependencies.forget(settled)

    def _settle(self, changes: Transaction, job: JobRecord, settled: Sequence[Dependency]) -> None:
        broken = next(filter(None, map(_broken, settled)), None)
        if not broken and self._store.dependencies.any_open(job.id):
            return
        for part in self._store.jobs.unfinished_parts(job):
            if Block.DEPENDENCIES not in part.blocks or part.stop:
                continue
            if not broken:
                changes.block(part, part.blocks & ~Block.DEPENDENCIES)
            elif part.members is None:
                changes.finish(part, Ending(Outcome.DEPENDENCY, broken))

    def _activate(self) -> bool:
        """Returns whether any job is kept waiting."""
        if not (waiting := self._store.jobs.to_activate()):
            return False
        try:
            obstacles = dict(self._obstacles(waiting))
        except Exception as error:
            log.error("an activation filter failed, so jobs wait: %r", error)
            obstacles = {job.id: f"an activation filter failed: {error!r}" for job in waiting}
        changed = [
            job.id for job in waiting if not obstacles[job.id] or obstacles[job.id] != job.reason
        ]
        records = self._store.jobs.get(changed).values()
        for name, jobs in grouped(records, lambda job: job.backend).items():
            with self._backends[name].active.transaction() as changes:
                for job in jobs:
                    if obstacle := obstacles[job.id]:
                        changes.update(job, reason=obstacle)
                    else:
                        changes.block(job, Block(0))
        return any(obstacles.values())

    def _would_activate(self, jobs: Sequence[JobRecord]) -> bool:
        rows = list(map(ApplicantRow.of, jobs))
        try:
            return not any(why for _, why in self._obstacles(rows))
        except Exception:  # `_activate` tells of it
            return False

    def _obstacles(self, waiting: Sequence[ApplicantRow]) -> Iterator[tuple[int, str | None]]:
        filters, active = self._hooks.activation_filters(), Counter[str]()
        for job in map(self._applicant, self._store.jobs.active() if filters else ()):
            active[job.owner] += 1
            for each in filters:
                each.count(job)
        for job in map(self._applicant, _in_turn(waiting, active)):
            obstacle = next(filter(None, (each.obstacle(job) for each in filters)), None)
            if not isinstance(obstacle, str | None):
                raise TypeError(f"an obstacle must be text or None, not {obstacle!r}")
            for each in () if obstacle else filters:
                each.count(job)
            active[job.owner] += not obstacle
            yield job.id, obstacle

    def _applicant(self, job: ApplicantRow) -> Applicant:
        resources = _resources(self._still_in_use.get(job.id, job.resources))
        return Applicant(
            id=job.id,
            owner=job.owner,
            identity=job.identity,
            account=job.account,
            backend=job.backend,
            resources=resources,
        )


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


def _in_turn(jobs: Sequence[ApplicantRow], active: Mapping[str, int]) -> Iterator[ApplicantRow]:
    """The owner with the fewest `active` jobs is next, which the caller counts as it goes, and of
    equals the one with the older job. An owner's jobs go by priority, and then by age."""
    lines = grouped(sorted(jobs, key=lambda job: (job.priority, -job.id)), lambda job: job.owner)
    turns = sorted((active[owner], line[-1].id, owner) for owner, line in lines.items())
    while turns:
        *_, owner = heapq.heappop(turns)
        yield (line := lines[owner]).pop()
        if line:
            heapq.heappush(turns, (active[owner], line[-1].id, owner))
