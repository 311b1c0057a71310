"""Runs the jobs' transfers, a few at a time, each pass in a worker of its own."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import getproxies

import attrs

from besgate.backend import BackendError, Deferred, Rejected, Unavailable
from besgate.engine.backend_state import BackendState, Wakeup, mark_roots
from besgate.engine.steps import outcome
from besgate.engine.steps.dispatch import BARRED
from besgate.engine.steps.outcome import Ending
from besgate.engine.transaction import Transaction
from besgate.hookspecs.staging import StagingConfig
from besgate.jobdir.roots import UNUSABLE, without_wait
from besgate.model import BesgateError, Job, Outcome, Phase, Staging, clock, codec
from besgate.store import Block, Delays, JobRecord, SecretKey
from besgate.store.records import grouped
from besgate.worker.directories import tidy
from besgate.worker.staging.orders import StagingOrder
from besgate.worker.staging.passes import stage_in, stage_out

_TRANSFERS = (Phase.STAGING_OUT, Phase.STAGING_IN)
_NO_WORKER_SECONDS = 60


class Stager:
    def __init__(
        self,
        backend: BackendState,
        config: StagingConfig,
        plugins: Mapping[str, Mapping[str, Any]],
        secret_key: SecretKey,
    ) -> None:
        self._backend, self._config, self._secret_key = backend, config, secret_key
        self._new_order = partial(StagingOrder, plugins=plugins, proxies=getproxies())
        self.wakeup = Wakeup()
        self._running: dict[int, tuple[JobRecord, asyncio.Task[None]]] = {}
        self._turns = itertools.count(1)
        self._last_turn: dict[str, int] = {}
        backend.active.observers.append(self._after_commit)

    def _after_commit(self, changes: Transaction) -> None:
        for job in changes.changed.values():
            before = changes.before[job.id].phase
            if job.phase is not before and (job.phase in _TRANSFERS or before in _TRANSFERS):
                self.wakeup.set()
            if job.outcome and job.id in self._running:  # the canceller has ended it
                self._running.pop(job.id)[1].cancel()
            if job.outcome and job.has_staging:
                self._backend.spawn(self._tidy(job))

    async def run(self) -> None:
        backend = self._backend
        while True:
            with backend.active.transaction() as changes:
                waiting = self._waiting()
                bars = backend.store.users.bars() if waiting else frozenset()
                for job in self._choose(waiting, bars):
                    if Block.RELEASE in job.blocks:  # since it joined the line
                        changes.update(job, phase=Phase.WAITING)
                        continue
                    shown = changes.show(job)
                    self._running[job.id] = shown, backend.spawn(self._stage(shown))
            are_barred = self._explain(waiting, bars)  # nothing wakes us when a bar is lifted
            await self.wakeup.sleep(backend.settings.max_poll_interval if are_barred else None)

    def _waiting(self) -> list[JobRecord]:
        """The first few of each line. Results go out before new inputs come in."""
        jobs, few = self._backend.store.jobs, 2 * self._config.concurrency_per_user
        heads = (head for phase in _TRANSFERS for head in jobs.heads(self._backend.name, phase))
        first = (job for head in heads for job in jobs.line_of(head, few))
        waiting = (j for j in first if j.stop in (None, j.verdict) and j.id not in self._running)
        return sorted(waiting, key=lambda job: (_TRANSFERS.index(job.phase), -job.priority, job.id))

    def _choose(self, waiting: list[JobRecord], bars: frozenset[str]) -> Iterator[JobRecord]:
        """Owners take turns. A transfer can take days, so one who has none need not wait for
        others', up to as many again as the limit."""
        lines = grouped((job for job in waiting if not job.is_barred(bars)), lambda job: job.owner)
        used = Counter(job.owner for job, _ in self._running.values())
        limit = self._config.concurrency
        while used.total() < 2 * limit:
            most = self._config.concurrency_per_user if used.total() < limit else 1
            if not (owners := [o for o, line in lines.items() if line and used[o] < most]):
                return
            owner = min(owners, key=lambda o: (used[o], self._last_turn.get(o, 0)))
            used[owner], self._last_turn[owner] = used[owner] + 1, next(self._turns)
            yield lines[owner].pop(0)

    def _explain(self, waiting: list[JobRecord], bars: frozenset[str]) -> bool:
        """Store why those that have not begun wait. Returns whether any is barred."""
        left = [job for job in waiting if job.id not in self._running]
        busy = (
            f"it waits for its turn to stage files, which {self._config.concurrency} jobs can do "
            f"at once, and {self._config.concurrency_per_user} of one user's"
        )
        for phase in _TRANSFERS:
            own = (job for job in left if job.phase is phase)
            reasons = {job.line: BARRED if job.is_barred(bars) else busy for job in own}
            begun = (job.id for job, _ in self._running.values() if job.line in reasons)
            self._backend.note_delays(phase, Delays(reasons, tuple(begun)))
        return any(job.is_barred(bars) for job in left)

    async def _stage(self, job: JobRecord) -> None:
        jobs, problem, has_program = self._backend.store.jobs, None, True
        try:
            wanted = with_credentials(self._description(job), jobs.sealed(job.id), self._secret_key)
            has_program = wanted.has_program
            await self._transfer(job, wanted)
        except (BackendError, BesgateError) as error:
            problem = str(error)
        del self._running[job.id]
        job = jobs.get([job.id])[job.id]  # it may have been held or stopped meanwhile
        with self._backend.active.transaction() as changes:
            job = changes.update(job, reason=without_wait(job.reason))
            if job.stop and job.phase is Phase.STAGING_IN:
                changes.finish(job, outcome.stopped(job.stop))
            elif problem:
                changes.finish(job, _failed(job, problem))
            elif job.phase is Phase.STAGING_OUT:
                changes.finish(job, Ending(job.verdict or Outcome.LOST, job.reason))
            elif has_program:
                changes.block(job, job.blocks & ~Block.STAGE_IN)
            elif Block.RELEASE in job.blocks:
                changes.update(job, phase=Phase.WAITING)
            else:
                changes.end_run(job, Ending(Outcome.SUCCEEDED, exit_code=0))
        self.wakeup.set()

    async def _transfer(self, job: JobRecord, wanted: Job) -> None:
        """Make the pass, and wait for as long as the job's directory is what stops it."""
        backend = self._backend
        task = stage_out if job.phase is Phase.STAGING_OUT else stage_in
        # It counts from the job's end, or jobs that left nothing would each wait it out in turn.
        since = max(clock.earliest() - (job.ended_at or 0), 0)
        grace = backend.settings.grace - since if job.started_at else 0
        order = self._new_order(jobdir=Path(job.home), job=wanted, grace=grace, reach=job.reach)
        attempts_left = self._config.attempts
        while True:
            try:
                if job.phase is Phase.STAGING_IN:
                    await mark_roots(backend, [job], may_have_files=wanted.await_uploads)
                async with backend.workers.dedicated(job.account, job.id) as worker:
                    return await worker.call(task, order, self._config)
            except Rejected:
                raise
            except BackendError as error:
                if isinstance(error, Deferred) and UNUSABLE in str(error):  # which costs no attempt
                    reason = "; ".join(filter(None, (without_wait(job.reason), str(error))))
                    with backend.active.transaction() as changes:
                        changes.update(backend.store.jobs.get([job.id])[job.id], reason=reason)
                    pause = backend.settings.max_poll_interval
                elif attempts_left := attempts_left - 1:
                    # With no worker to be had, the cause is outside the job, and may take a while.
                    outside = isinstance(error, Deferred | Unavailable)
                    pause = _NO_WORKER_SECONDS if outside else self._config.first_pause
                else:
                    raise BackendError(f"cannot stage the job's files: {error}") from None
            await asyncio.sleep(pause)

    def _description(self, job: JobRecord) -> Job:
        if not (description := self._backend.store.jobs.descriptions([job.id]).get(job.id)):
            raise BesgateError("the job has been removed")
        return codec.load(description.job, Job)

    async def _tidy(self, job: JobRecord) -> None:
        """For a job that did not stage out. If a crash prevents this, it leaves only litter."""
        with contextlib.suppress(BackendError, BesgateError):
            wanted = self._description(job)
            order = StagingOrder(jobdir=Path(job.home), job=wanted, reach=job.reach)
            ran = job.started_at is not None or not wanted.has_program
            await self._backend.workers.user(job.account).call(tidy, order, ran)


def with_credentials(job: Job, sealed: bytes | None, key: SecretKey) -> Job:
    return attrs.evolve(job, staging=key.unseal(sealed, tuple[Staging, ...])) if sealed else job


def _failed(job: JobRecord, problem: str) -> Ending:
    """A job that had failed before keeps that outcome."""
    failed_before = job.verdict and job.verdict.state is not Outcome.SUCCEEDED.state
    result = job.verdict if job.verdict and failed_before else Outcome.STAGING
    earlier = job.reason if job.phase is Phase.STAGING_OUT else None
    return Ending(result, "; ".join(filter(None, (earlier, problem))))
