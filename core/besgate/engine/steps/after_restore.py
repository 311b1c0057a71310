"""After a restore, and before all else: the jobs that the backup has as unfinished.

Any of them may have run since. One that has left a claim is followed from there. One that has not
is held, as its directory looks the same whether it never ran, or ran and was removed. Those that
were accepted after the backup are adopted in the same way, but can never be submitted again.
"""

import asyncio
import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from besgate.backend import BackendError, Deferred
from besgate.engine.backend_state import BackendState, mark_roots
from besgate.engine.steps import outcome
from besgate.engine.transaction import Transaction
from besgate.model import Outcome, Phase
from besgate.store import IN_FLIGHT, Block, JobRecord, Store
from besgate.store.attempts import MAX_DOUBTS, TAG, new_tag, open_attempt
from besgate.store.backups import RESTORED, Restored
from besgate.store.records import grouped
from besgate.worker.inspect import AttemptSearch, LastAttempt, find_last_attempts

log = logging.getLogger(__name__)

_BATCH = 1000
_ACCOUNTS_AT_ONCE = 8
_HELD = "it is held since a restore from a backup: {}. Release it if it is still to run"
_NO_TRACE = "it has left no trace of a run, but it may have been cancelled or removed"
_FORWARDED = (
    "it was accepted after the backup, and its id at the far side is lost; it may run there"
)


async def trace_restored_jobs(store: Store, backends: Mapping[str, BackendState]) -> None:
    """An engine that dies in the middle of this leaves it for the next to do again."""
    if restored := store.key_values.get(RESTORED, Restored):
        jobs = store.jobs.unfinished_runs(below=restored.first_id)
        search = _Search(store, backends, restored.resume)
        # One that stages out has run, and has a journal of what it has delivered.
        doubtful = (job for job in jobs if job.phase is not Phase.STAGING_OUT)
        groups = grouped(doubtful, lambda job: (job.backend, job.account))
        await asyncio.gather(*(search.look(backends[b], a, own) for (b, a), own in groups.items()))
        store.key_values.set(RESTORED, None)
        message = "after the restore, %d of %d unfinished jobs are held"
        log.warning(message, search.held, len(jobs))
    for backend in backends.values():
        left = [job for job in backend.active.in_flight.values() if Block.RETRACE in job.blocks]
        backend.busy.update(job.tag for job in left)
        for account, own in grouped(left, lambda job: job.account).items():
            backend.spawn(_until_retraced(backend, account, own))


async def _until_retraced(backend: BackendState, account: str, jobs: list[JobRecord]) -> None:
    """For those whose directories could not be read. They are not followed meanwhile, unless they
    are to be stopped and the backup has their ids."""
    while jobs:
        backend.active.out_of_reach.update(job.id for job in backend.active.still_current(jobs))
        await asyncio.sleep(backend.settings.max_poll_interval)
        search = _Search(backend.store, {backend.name: backend}, resume=False)
        await search.look(backend, account, jobs)
        backend.busy.difference_update(job.tag for job in jobs)
        backend.active.out_of_reach.difference_update(job.id for job in jobs)
        with backend.active.transaction() as changes:
            for job in backend.active.still_current(jobs):
                if job.stop and job.native_id:
                    changes.update(job, blocks=job.blocks & ~Block.RETRACE)
                    backend.wake(account)
        jobs = [job for job in backend.active.still_current(jobs) if Block.RETRACE in job.blocks]
        backend.busy.update(job.tag for job in jobs)
    backend.wake(account)


class _Search:
    def __init__(self, store: Store, backends: Mapping[str, BackendState], resume: bool) -> None:
        self._resume = resume
        self._strays = {stray.tag for name in backends for stray in store.strays.of(name)}
        in_flight = (job for each in backends.values() for job in each.active.in_flight.values())
        self._tags = self._strays | {job.tag for job in in_flight}
        self._turns = asyncio.Semaphore(_ACCOUNTS_AT_ONCE)
        self.held = 0

    async def look(self, backend: BackendState, account: str, jobs: list[JobRecord]) -> None:
        failure = LastAttempt(unreadable="it runs at another service") if backend.forwards else None
        async with self._turns:
            for start in range(0, len(jobs), _BATCH):
                batch = jobs[start : start + _BATCH]
                findings: Sequence[LastAttempt] = ()
                try:
                    if not failure:
                        with contextlib.suppress(Deferred):  # their trails then find no mark
                            await mark_roots(backend, batch, may_have_files=True)
                        trails = list(map(_trail, batch))
                        findings = await backend.for_each(account, find_last_attempts, trails)
                except BackendError as error:
                    failure = LastAttempt(unreadable=str(error))
                if failure:
                    findings = [failure] * len(batch)
                with backend.active.transaction() as changes:
                    for asked, found in zip(batch, findings, strict=True):
                        job = backend.active.current(asked) or asked
                        if found.unreadable and job.phase in IN_FLIGHT and not backend.forwards:
                            reason = outcome.with_wait(job, found.unreadable)
                            changes.update(job, blocks=job.blocks | Block.RETRACE, reason=reason)
                        else:
                            self._decide(changes, job, found)

    def _decide(self, changes: Transaction, job: JobRecord, found: LastAttempt) -> None:
        if Block.RETRACE in job.blocks:
            reason = outcome.with_wait(job, None)
            job = changes.update(job, blocks=job.blocks & ~Block.RETRACE, reason=reason)
        if found.holder:
            self._follow(changes, job, found)
        elif _is_new(job):
            self._adopt_unstarted(changes, job, found)
        elif found.attempt:
            if job.tag:
                changes.watch_for(job)
            if self._resume and not found.doubtful:
                changes.start_over(job, attempt=found.attempt)
            else:
                self._hold(changes, job, _NO_TRACE, attempt=found.attempt)
        elif job.phase not in IN_FLIGHT:
            # Should it be released, the claim of the same attempt still decides.
            cause = f"there is no telling whether it has run, as {found.unreadable}"
            self._hold(changes, job, cause, attempt=open_attempt(job) - 1)
        elif found.unreadable or found.doubtful:  # it is followed, but never submitted again
            changes.update(job, doubts=MAX_DOUBTS, reruns=changes.config.max_reruns, requeue=False)

    def _adopt_unstarted(self, changes: Transaction, job: JobRecord, found: LastAttempt) -> None:
        """If the scheduler turns out not to have it, it is rejected for want of a description."""
        if found.unreadable:
            changes.finish(job, outcome.Ending(Outcome.LOST, _FORWARDED))
        elif found.tag:
            changes.update(job, attempt=found.attempt, tag=self._tag(job, found))
        else:
            changes.start_over(job, attempt=found.attempt)

    def _hold(self, changes: Transaction, job: JobRecord, cause: str, attempt: int) -> None:
        self.held += 1
        reason = _HELD.format(cause)
        changes.start_over(job, Block.RELEASE, phase=Phase.WAITING, attempt=attempt, reason=reason)

    def _follow(self, changes: Transaction, job: JobRecord, found: LastAttempt) -> None:
        if (found.attempt, found.holder) == (job.attempt, job.native_id):
            return
        changes.update(
            job,
            phase=Phase.EXECUTING,
            attempt=found.attempt,
            tag=self._tag(job, found),
            native_id=found.holder,
            started_at=changes.now,  # its exit record brings the true time
            # It keeps waiting for the turn that it has had already, or its sweep would gain one.
            blocks=job.blocks & Block.TURN,
            reruns=job.reruns + max(found.reruns, 0),
            requeue=job.requeue and found.attempt == job.attempt,
            **dict.fromkeys(("reason", "verdict", "usage")),
            hosts=(),
        )

    def _tag(self, job: JobRecord, found: LastAttempt) -> str:
        """The tag that was found is in a user's file, so it is checked. With a made-up tag the
        scheduler never lists the job, and its result comes from its exit record."""
        if found.tag and TAG.fullmatch(found.tag) and found.tag not in self._tags:
            self._tags.add(found.tag)
            return found.tag
        is_same = found.attempt == job.attempt and job.tag not in self._strays
        return job.tag if job.tag and is_same else new_tag()


def _is_new(job: JobRecord) -> bool:
    """Whether it stands for one that was accepted after the backup. See `state.audit_log`."""
    return job.phase in IN_FLIGHT and not job.attempt


def _trail(job: JobRecord) -> AttemptSearch:
    return AttemptSearch(
        jobdir=Path(job.home),
        in_sweep=job.parent is not None,
        attempt=open_attempt(job) or 1,
        is_new=_is_new(job),
        is_known=job.native_id is not None and not job.requeue,
    )
