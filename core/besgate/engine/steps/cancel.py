"""Stops jobs, by taking the claim and then cancelling by id and tag; and cancels strays."""

import asyncio
import contextlib
import time
from functools import partial

from besgate.backend import BackendError, Capability, Handle
from besgate.engine.backend_state import BackendState, PerAccount, Wakeup, inspection_of
from besgate.engine.steps import outcome
from besgate.engine.transaction import Transaction
from besgate.model import Outcome, Phase, clock
from besgate.process.channel import Ineligible
from besgate.store import IN_FLIGHT, Block, JobRecord, Stray
from besgate.store.attempts import handle_of
from besgate.store.records import JOBS_PER_PIECE, grouped
from besgate.worker.control import cancel
from besgate.worker.inspect import InspectionResult

_REPEAT_SECONDS = 30.0  # a scheduler can acknowledge a cancel, and then lose it in a crash
_TIMEOUTS_UNTIL_STUCK = 10
_RECENT_EVENTS = 10_000
_SETTLING_SECONDS = 5.0  # after a start, by when it is known whether the scheduler hides jobs


class Canceller:
    def __init__(self, backend: BackendState) -> None:
        self._backend = backend
        self.wakeup = Wakeup()
        self._next_try: dict[str | None, float] = {}
        """When to cancel again, by tag."""
        self._trying_since: dict[int, float] = {}
        self._cancelling: set[str] = set()
        backend.active.wake_on(self.wakeup, lambda j: j.requeue or (j.stop and not j.outcome))

    async def run(self) -> None:
        while True:
            with self._backend.active.transaction() as changes:
                for job in self._backend.store.jobs.to_stop(self._backend.name):
                    self._end(changes, job)
            self._stop_in_flight()
            pause = self._backend.settings.min_poll_interval if self._next_try else None
            await self.wakeup.sleep(pause, has_more=len(changes.changed) >= JOBS_PER_PIECE)

    def _stop_in_flight(self) -> None:
        backend, now = self._backend, time.monotonic()
        doomed = [job for job in backend.active.stopping() if Block.RETRACE not in job.blocks]
        requeued = map(backend.active.in_flight.__getitem__, backend.active.to_requeue)
        doomed += [job for job in requeued if not job.stop]
        self._note_stuck(doomed, now)
        self._next_try = {job.tag: self._next_try.get(job.tag, now) for job in doomed}
        due = (job for job in doomed if self._next_try[job.tag] <= now)
        for account, batch in grouped(due, lambda job: job.account).items():
            if account not in self._cancelling:
                self._cancelling.add(account)
                backend.spawn(self._cancel(account, batch[-JOBS_PER_PIECE:]))

    async def _cancel(self, account: str, batch: list[JobRecord]) -> None:
        backend = self._backend
        inspections = [inspection_of(job, take_claim=True, cancel=True) for job in batch]
        try:
            findings = await backend.inspect(account, inspections)
        except Ineligible as refusal:
            findings = await self._cancel_by_id(None, batch, refusal)
        except BackendError as error:  # as when the worker hangs on the jobs' file system
            findings = await self._cancel_by_id(account, batch, error)
        self._try_again_in(backend.settings.max_poll_interval, batch)
        with backend.active.transaction() as changes:
            for asked, evidence in zip(batch, findings, strict=True):
                if job := backend.active.current(asked):
                    self._record(changes, job, evidence)
        if len(batch) < JOBS_PER_PIECE:  # so that requests which come one by one go together
            await asyncio.sleep(backend.settings.min_poll_interval)
        self._cancelling.remove(account)
        self.wakeup.set()

    async def _cancel_by_id(
        self, account: str | None, jobs: list[JobRecord], cause: BackendError
    ) -> list[InspectionResult]:
        """Without their directories. The service's own account can if it is one of the scheduler's
        operators; but with no scheduler, it would act on a user's files."""
        backend = self._backend
        handles = tuple(handle_of(job, job.native_id) for job in jobs if job.native_id)
        try:
            said = await backend.call(account, cancel, handles) if backend.has_operators else {}
        except BackendError as error:
            said = {handle.tag: str(error) for handle in handles}
        causes = ("; ".join(filter(None, (str(cause), said.get(j.tag or "")))) for j in jobs)
        return [InspectionResult(not_cancelled=cause) for cause in causes]

    def _note_stuck(self, jobs: list[JobRecord], now: float) -> None:
        """They stay unfinished, as they may be running. But they lose their slots, or a user could
        keep those for ever, by keeping their worker from confirming the end."""
        backend = self._backend
        if not backend.site_mode or (jobs and backend.store.backends.problem(backend.name)):
            self._trying_since.clear()  # only time with a scheduler that answers counts
        self._trying_since = {job.id: self._trying_since.get(job.id, now) for job in jobs}
        limit = _TIMEOUTS_UNTIL_STUCK * backend.settings.timeout
        stuck = (job for job in jobs if now - self._trying_since[job.id] > limit)
        with backend.active.transaction() as changes:
            for job in stuck:
                if job.id not in backend.active.out_of_reach:
                    backend.note_out_of_reach(job)
                    _say_why(changes, job, f"cancelling has had no effect for {limit:g} s")

    def _end(self, changes: Transaction, job: JobRecord) -> None:
        ending = outcome.stopped(job.stop or Outcome.CANCELLED)
        if job.phase not in (Phase.READY, *IN_FLIGHT):
            changes.finish(job, ending)
            return
        changes.end_run(job, ending)
        if job.tag:  # the scheduler may have it and not list it yet
            changes.watch_for(job)

    def _record(self, changes: Transaction, job: JobRecord, evidence: InspectionResult) -> None:
        # In a directory that was made anew, the claim says nothing of a job that was submitted.
        is_sure = evidence.is_original or not job.native_id
        if evidence.files.revoked and is_sure:  # it can never run, whatever the scheduler holds
            self._end(changes, job)
        elif problem := evidence.not_cancelled or evidence.unreadable:
            self._backend.health.complain("cancel a job", job.account, problem, job.id)
            _say_why(changes, job, problem)
        else:  # the poller will see it end
            self._try_again_in(_REPEAT_SECONDS, [job])
            self._backend.wake(job.account)

    def _try_again_in(self, seconds: float, jobs: list[JobRecord]) -> None:
        self._next_try.update((job.tag, time.monotonic() + seconds) for job in jobs)


def _say_why(changes: Transaction, job: JobRecord, cause: str) -> None:
    if not job.verdict:
        changes.update(job, reason=f"it may still be in the scheduler; cancel it there, as {cause}")


async def cancel_strays(backend: BackendState) -> None:
    wakeup, settings = Wakeup(), backend.settings
    backend.active.observers.append(lambda changes: wakeup.set() if changes.strays else None)
    pause, looks, cancels = settings.min_poll_interval, PerAccount(), PerAccount()
    while True:
        if not backend.store.strays.of(backend.name):
            # A replica that has lost the lease adds some of its own.
            await wakeup.sleep(settings.max_poll_interval if backend.store.lease else None)
            pause = settings.min_poll_interval
        strays = backend.store.strays.of(backend.name)
        by_viewer = grouped(strays, lambda stray: stray.account if backend.hides_jobs else None)
        await looks.run(partial(_look_for, backend, cancels), by_viewer)
        await asyncio.sleep(pause)
        pause = min(2 * pause, settings.max_poll_interval)


async def find_returned_jobs(backend: BackendState) -> None:
    """A scheduler that comes back from an old state has jobs again that have ended here. Their
    scripts refuse to run, but one that it holds would stay for ever, and so becomes a stray."""
    store, after = backend.store, 0
    while Capability.LOSSES in backend.capabilities:
        last = store.events.last()
        ended = store.jobs.ended_between(backend.name, after, last, _RECENT_EVENTS)
        await asyncio.sleep(backend.settings.inventory_interval if after else _SETTLING_SECONDS)
        for viewer, jobs in grouped(ended, lambda j: backend.hides_jobs and j.account).items():
            with contextlib.suppress(Ineligible):
                reports = await backend.poll((handle_of(j, None) for j in jobs), viewer or None)
                if reports is None:
                    last = after
                    continue
                with backend.active.transaction() as changes:
                    for job in jobs:
                        if any(r.phase is Phase.HELD for r in reports.get(job.tag or "", ())):
                            changes.watch_for(job)
        after = last or 1


async def _look_for(
    backend: BackendState, cancels: PerAccount, viewer: str | None, strays: list[Stray]
) -> None:
    """Poll as `viewer`, cancel the strays that show, and forget those whose time is up."""
    began = clock.earliest()
    try:
        if (reports := await backend.poll((handle_of(s, None) for s in strays), viewer)) is None:
            return
    except Ineligible:
        reports = {}
    live = [
        handle_of(stray, report.native_id)
        for stray in strays
        for report in reports.get(stray.tag, ())
        if report.needs_cancel
    ]
    seen = {handle.tag for handle in live}

    async def cancel_as(account: str, handles: list[Handle]) -> None:
        try:
            await backend.call(account, cancel, tuple(handles))
        except Ineligible:
            seen.difference_update(handle.tag for handle in handles)  # their claims keep them idle
        except BackendError as error:
            backend.health.complain("cancel the strays", account, error)

    await cancels.run(cancel_as, grouped(live, lambda handle: handle.account))
    if gone := [s.tag for s in strays if s.watch_until < began and s.tag not in seen]:
        backend.store.strays.forget(gone, began)
