"""Polls the scheduler, and settles each job that has ended by the files in its directory."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Sequence

import attrs
from attrs import frozen

from besgate.backend import BackendError, Capability, Deferred, Report
from besgate.engine.backend_state import BackendState, Reports, inspection_of, mark_roots
from besgate.engine.steps import outcome
from besgate.engine.steps.outcome import VERDICTS, Ending
from besgate.engine.transaction import Transaction, as_stored
from besgate.jobdir.roots import UNUSABLE
from besgate.model import Outcome, Phase, codec
from besgate.process.channel import Ineligible
from besgate.store import IN_FLIGHT, JobRecord
from besgate.store.attempts import MAX_DOUBTS, MAX_LOSSES, handle_of
from besgate.store.records import grouped
from besgate.worker import control
from besgate.worker.inspect import Inspection, InspectionResult

_PAUSE_PER_QUIET_SECOND = 0.2
_POLLS_PUT_OFF = 3  # for submissions, which a poll would slow in the scheduler too
_MAX_FENCES = 10_000  # a user's worker reports the number, and may lie


class ServicePoller:
    """What the service's own account can learn of the jobs in flight.

    At a site, that poll serves every user, so nothing that one user says may go into it. A native
    id is such a thing, until the scheduler itself has shown the service that id with the job's tag.
    And a scheduler may hide jobs, so one that the service does not see is gone only if its user's
    poll agrees.
    """

    def __init__(self, backend: BackendState) -> None:
        self._backend = backend
        self._proven_ids: dict[int, str | None] = {}
        self._missed: set[int] = set()

    def has_missed(self, job: JobRecord) -> bool:
        """Whether the scheduler has shown it to the service, and its last list did not."""
        return job.id in self._missed

    def forget(self, job: JobRecord) -> None:
        self._proven_ids.pop(job.id, None)

    async def poll(self, jobs: Sequence[JobRecord]) -> Reports | None:
        """It has the tags of just those jobs for which it is the whole truth. The others must be
        polled as their users. None if the scheduler failed to answer."""
        backend = self._backend
        if backend.hides_jobs:
            return {}
        if backend.site_mode and not await self._prove_ids(jobs):
            return None
        asked = [job for job in jobs if not backend.site_mode or self._is_proven(job)]
        handles = (handle_of(job, job.native_id) for job in asked)
        reports = await backend.poll(handles) if asked else {}
        if reports is None:
            return None
        self._missed = {job.id for job in asked if backend.site_mode and not _shows(reports, job)}
        covered = (job.tag or "" for job in asked if job.id not in self._missed)
        return {tag: reports.get(tag, []) for tag in covered}

    async def _prove_ids(self, jobs: Sequence[JobRecord]) -> bool:
        unproven = [job for job in jobs if job.native_id and not self._is_proven(job)]
        handles = (handle_of(job, None) for job in unproven)
        found = await self._backend.poll(handles) if unproven else {}
        for job in unproven:
            if found and _shows(found, job) and self._backend.active.current(job):
                self._proven_ids[job.id] = job.native_id
        return found is not None

    def _is_proven(self, job: JobRecord) -> bool:
        return job.native_id is not None and self._proven_ids.get(job.id) == job.native_id


def _shows(reports: Reports, job: JobRecord) -> bool:
    return any(report.native_id == job.native_id for report in reports.get(job.tag or "", ()))


@frozen
class _Case:
    """A job whose report, or the lack of one, calls for a look at its directory."""

    job: JobRecord
    report: Report | None
    copies: Sequence[Report]
    """Other live jobs with the same tag."""
    overdue: bool = False
    is_back: bool = False
    """The scheduler has put it back in its queue, and it is not rerunnable."""
    may_be_lost: bool = False
    """It was never seen to run, and has just ceased to be listed."""
    unseen_for: float | None = None

    @property
    def live(self) -> bool:
        return self.report is not None and self.report.phase is not Phase.DONE

    @property
    def is_stuck(self) -> bool:
        """Back in the queue and held, as after a launch that failed. Nobody may release it."""
        return self.is_back and self.report is not None and self.report.phase is Phase.HELD

    @property
    def is_final(self) -> bool:
        """Whether its result will be stored even if the scheduler may mean to start it again."""
        job = self.job
        is_stopped = bool(outcome.verdict_of(job) or outcome.stop_of(job))
        return job.rerunnable or is_stopped or self.overdue

    @property
    def inspection(self) -> Inspection:
        job, report = self.job, self.report
        # Only what is certainly over, or is being given up, may lose its right to start.
        over = not self.live and (report is not None or job.native_id is None or self.overdue)
        succeeded = job.verdict is Outcome.SUCCEEDED
        is_judged = outcome.verdict_of(job) and not outcome.verdict_may_be_late(job)
        has_failed = bool(job.native_id) and (self.is_back or not (self.live or succeeded))
        return inspection_of(
            job,
            take_claim=over or (self.is_stuck and self.overdue),
            withdraw=job.native_id is None,
            if_lost=self.may_be_lost,
            unseen_for=self.unseen_for,
            seal=over and self.is_final,
            refuse=self.is_back and self.overdue,
            postmortem=(has_failed or (succeeded and self.overdue)) and not is_judged,
            was_killed=has_failed,
        )


def _is_owed_an_attempt(job: JobRecord, evidence: InspectionResult) -> bool:
    """Whether it was withdrawn: as lost, or else a crash kept that from being stored."""
    is_wanted = not (outcome.verdict_of(job) or outcome.stop_of(job))
    return evidence.files.withdrawn and is_wanted and job.doubts < MAX_DOUBTS


class Poller:
    def __init__(self, backend: BackendState) -> None:
        self._backend, self._service = backend, ServicePoller(backend)
        self._gone_since: dict[int, float] = {}
        self._requeued: dict[int, int] = {}
        """The `Report.restarts` of the jobs that wait in their scheduler again on request."""
        self._seen_at: dict[int, float] = {}
        """When each job that has not started was last known to be in the scheduler."""
        self._not_lost: set[int] = set()
        """Those that are unlisted, and that the backend has been asked about."""
        self._polled_as: dict[str, float] = {}
        backend.active.observers.append(self._after_commit)

    def _after_commit(self, changes: Transaction) -> None:
        for job in changes.changed.values():
            if job.phase not in (Phase.READY, Phase.SUBMITTING):  # those go on during an outage
                self._backend.wake(job.account)
            if job.native_id and job.phase is Phase.QUEUED:
                if changes.before[job.id].phase is Phase.SUBMITTING:
                    self._seen_at[job.id] = time.monotonic()
            elif job.phase not in IN_FLIGHT:
                self._gone_since.pop(job.id, None)
                self._seen_at.pop(job.id, None)
                self._not_lost.discard(job.id)
                self._requeued.pop(job.id, None)
                self._service.forget(job)

    async def run(self) -> None:
        backend, shortest = self._backend, self._backend.settings.min_poll_interval
        while True:
            in_flight = backend.active.in_flight.values()
            if jobs := [job for job in in_flight if job.tag not in backend.busy]:
                await self._poll(jobs)
                await asyncio.sleep(shortest)  # however often it is woken
                for _ in range(_POLLS_PUT_OFF * backend.queueing):
                    await asyncio.sleep(shortest if backend.submitting else 0)
            quiet = time.monotonic() - max(backend.last_activity.values())
            rest = self._rest_after(quiet) if jobs else shortest
            await backend.activity.sleep(rest if backend.active.in_flight else None)

    def _rest_after(self, quiet: float) -> float:
        """How much to add to the shortest pause, when nothing has happened for so long."""
        settings = self._backend.settings
        pause = min(quiet * _PAUSE_PER_QUIET_SECOND, settings.max_poll_interval)
        return max(pause - settings.min_poll_interval, 0)

    async def _poll(self, jobs: list[JobRecord]) -> None:
        if (reports := await self._service.poll(jobs)) is None:
            self._gone_since.clear()  # a scheduler that has just come back may not list all yet
            return
        self._take_in((job for job in jobs if job.tag in reports), reports)
        unseen = (j for j in jobs if j.tag not in reports and j.tag not in self._backend.busy)
        for account, batch in grouped(unseen, lambda job: job.account).items():
            if self._is_due(account):
                self._polled_as[account] = time.monotonic()
                self._backend.busy.update(job.tag for job in batch)
                self._backend.spawn(self._poll_as(account, batch))

    def _is_due(self, account: str) -> bool:
        """Each account has its own pace, or one busy user would have all of them polled often."""
        activity, last = self._backend.last_activity, self._polled_as.get(account, 0.0)
        quiet = last - max(activity[None], activity.get(account, 0.0))
        return time.monotonic() >= last + self._rest_after(quiet)

    async def _poll_as(self, account: str, jobs: list[JobRecord]) -> None:
        reports = None
        try:
            reports = await self._backend.poll((handle_of(j, j.native_id) for j in jobs), account)
        except Ineligible as refusal:
            self._note_out_of_reach(jobs, refusal)
        self._backend.busy.difference_update(job.tag for job in jobs)
        if reports is not None:
            self._take_in(jobs, reports)
            return
        for job in jobs:
            self._gone_since.pop(job.id, None)

    def _note_out_of_reach(self, jobs: Iterable[JobRecord], refusal: Ineligible) -> None:
        """The jobs are not failed, because a name service that is down looks just the same."""
        with self._backend.active.transaction() as changes:
            for job in self._backend.active.still_current(jobs):
                self._backend.note_out_of_reach(job)
                if job.stop and (job.verdict or self._service.has_missed(job)):
                    changes.finish(job, outcome.stopped(job.stop))
                    changes.watch_for(job)
                elif not (outcome.verdict_of(job) or job.stop):
                    changes.update(job, reason=f"the job cannot be followed: {refusal}")

    def _take_in(self, jobs: Iterable[JobRecord], reports: Reports) -> None:
        backend, cases = self._backend, list[_Case | None]()
        with backend.active.transaction() as changes:
            for polled in jobs:
                job = backend.active.current(polled)
                # One that has changed its phase meanwhile was held or the like: the poll is stale.
                if job and job.phase is polled.phase and job.tag not in backend.busy:
                    cases.append(self._observe(changes, job, reports.get(job.tag or "", [])))
        for account, batch in grouped(filter(None, cases), lambda case: case.job.account).items():
            backend.busy.update(case.job.tag for case in batch)
            backend.spawn(self._investigate(account, batch))

    def _observe(self, changes: Transaction, job: JobRecord, reports: list[Report]) -> _Case | None:
        """Take in the reports with the job's tag. Returns a case if its files must be read."""
        live = [report for report in reports if report.phase is not Phase.DONE]
        if job.native_id is None:
            # A job that the scheduler refused can linger as an ended one, but it had no hosts.
            found = live or [r for r in reports if r.hosts or r.outcome is Outcome.CANCELLED]
            if not found:
                return _Case(job, None, (), self._overdue(job))
            job = changes.update(job, native_id=found[0].native_id, phase=Phase.QUEUED, reason=None)
        report = next((report for report in reports if report.native_id == job.native_id), None)
        copies = [other for other in live if other.native_id != job.native_id]
        if report and report.phase is not Phase.DONE:
            if not job.stop:  # or else it is the canceller's to say
                self._backend.active.out_of_reach.discard(job.id)
            self._not_lost.discard(job.id)
            if not job.started_at:
                self._seen_at[job.id] = time.monotonic()
            if self._may_be_back_unasked(job, report):
                return _Case(job, report, copies, self._overdue(job), is_back=True)
            self._gone_since.pop(job.id, None)
            job = changes.note_progress(job, report)
            return _Case(job, report, copies) if copies else None
        if not report:
            return self._unlisted(_Case(job, None, copies, self._overdue(job)))
        usage = codec.dump(report.usage) or job.usage
        ended = {"hosts": report.hosts or job.hosts, "queue": report.queue or job.queue}
        if report.outcome and not outcome.verdict_of(job):  # schedulers forget
            ended["verdict"] = report.outcome
            if report.outcome in VERDICTS:
                reason = report.reason or VERDICTS[report.outcome]
                job = changes.update(job, verdict_at=report.decided_at, reason=reason)
        job = changes.update(job, usage=usage, **ended)
        return _Case(job, report, copies, self._overdue(job))

    def _unlisted(self, case: _Case) -> _Case:
        job, can_tell = case.job, Capability.LOSSES in self._backend.capabilities
        is_waiting = not (job.started_at or job.verdict or outcome.stop_of(job))
        if not (can_tell and is_waiting) or job.doubts >= MAX_LOSSES or job.id in self._not_lost:
            return case
        seen_at = self._seen_at.get(job.id)
        unseen_for = None if seen_at is None else time.monotonic() - seen_at
        return attrs.evolve(case, may_be_lost=True, unseen_for=unseen_for)

    def _may_be_back_unasked(self, job: JobRecord, report: Report) -> bool:
        waits = report.phase in (Phase.QUEUED, Phase.HELD)
        return waits and not job.rerunnable and report.restarts > self._requeued.get(job.id, 0)

    def _overdue(self, job: JobRecord) -> bool:
        """Whether the job has been gone for the grace period, which the first call starts."""
        now = time.monotonic()
        return now - self._gone_since.setdefault(job.id, now) >= self._backend.settings.grace

    async def _investigate(self, account: str, cases: list[_Case]) -> None:
        backend = self._backend
        try:
            if unknown := [case.job for case in cases if not case.job.native_id]:
                with contextlib.suppress(Deferred):  # the inspection then finds no mark
                    await mark_roots(backend, unknown, may_have_files=True)
            findings = await backend.inspect(account, [case.inspection for case in cases])
            with backend.active.transaction() as changes:
                for case, evidence in zip(cases, findings, strict=True):
                    if job := backend.active.current(case.job):
                        self._decide(changes, job, case, evidence)
            losers = tuple(
                handle_of(case.job, copy.native_id)
                for case, evidence in zip(cases, findings, strict=True)
                for copy in case.copies
                if evidence.files.revoked or evidence.files.holder not in (None, copy.native_id)
                if not evidence.files.is_anonymous  # a loser then ends by itself, at the claim
            )
            if losers:
                await backend.call(account, control.cancel, losers)
        except Ineligible as refusal:
            self._note_out_of_reach((case.job for case in cases if not case.live), refusal)
        except BackendError as error:
            backend.health.complain("look into the jobs", account, error)
            with backend.active.transaction() as changes:  # a worker hangs on a mount that is away
                for case in (case for case in cases if case.overdue):
                    if job := backend.active.current(case.job):
                        self._wait(changes, job, case, str(error))
        finally:
            backend.busy.difference_update(case.job.tag for case in cases)

    def _decide(
        self, changes: Transaction, job: JobRecord, case: _Case, evidence: InspectionResult
    ) -> None:
        if evidence.unreadable:
            return self._wait(changes, job, case, evidence.unreadable)
        self._backend.active.out_of_reach.discard(job.id)
        if UNUSABLE in (job.reason or ""):
            job = changes.update(job, reason=outcome.with_wait(job, None))
            # Its files may be slow to show now that it is back, so the grace period starts anew.
            self._gone_since.pop(job.id, None)
            return None
        if case.may_be_lost:
            self._not_lost.add(job.id)
        holder = as_stored(evidence.files.holder or "")
        if evidence.files.is_anonymous and case.copies and not (case.live or evidence.files.exit):
            holder = case.copies[0].native_id  # the copy that has ended may have been a loser
        if holder and holder != job.native_id:
            # What the scheduler said of another copy says nothing of the one that runs.
            job = changes.update(job, native_id=holder, verdict=None, reason=None, hosts=())
            started_at = job.started_at or changes.now
            changes.update(job, phase=Phase.EXECUTING, started_at=started_at)
            self._gone_since.pop(job.id, None)
        elif job.native_id is None:
            self._resolve_submit(changes, job, evidence)
        elif case.is_back:
            self._judge_restart(changes, job, case, evidence)
        elif not case.live and _is_owed_an_attempt(job, evidence):
            changes.watch_for(job)
            reason = "it is submitted again, as the scheduler lost it" if case.may_be_lost else None
            changes.start_over(job, doubts=job.doubts + 1, reason=reason)
        elif not case.live:
            self._settle(changes, job, case, evidence)
        return None

    def _wait(self, changes: Transaction, job: JobRecord, case: _Case, cause: str) -> None:
        """What cannot be read is unknown. Only a request to stop the job ends the wait."""
        if case.live:
            return
        if job.stop and case.overdue:
            changes.end_run(job, outcome.stopped(job.stop))
            changes.watch_for(job)
            return
        changes.update(job, reason=outcome.with_wait(job, cause))
        self._backend.note_out_of_reach(job)

    def _judge_restart(
        self, changes: Transaction, job: JobRecord, case: _Case, evidence: InspectionResult
    ) -> None:
        """Its script would not run it again unasked, so it ends now, and not after its wait."""
        assert case.report
        if evidence.files.requeued or not (evidence.files.holder or case.is_stuck):
            self._requeued[job.id] = case.report.restarts
            self._gone_since.pop(job.id, None)
            changes.note_progress(job, case.report)
        elif ending := outcome.unasked_restart(job, case.report, evidence, overdue=case.overdue):
            changes.end_run(job, ending)
            changes.watch_for(job)

    def _settle(
        self, changes: Transaction, job: JobRecord, case: _Case, evidence: InspectionResult
    ) -> None:
        if ending := outcome.conclude(job, case.report, evidence, overdue=case.overdue):
            changes.end_run(job, ending)
            if evidence.fences > 0 and not (again := changes.changed[job.id]).tag:
                changes.update(again, attempt=job.attempt + min(evidence.fences, _MAX_FENCES))
            if case.report is None or case.report.lingers or case.copies:
                changes.watch_for(job)
        elif evidence.is_running and case.overdue:
            changes.update(job, reason="the scheduler has lost track of the job, which still runs")

    def _resolve_submit(
        self, changes: Transaction, job: JobRecord, evidence: InspectionResult
    ) -> None:
        """A submission may or may not have arrived. Once we hold its claim, either is safe."""
        if not evidence.files.revoked:
            return
        changes.watch_for(job)
        if job.stop:
            changes.end_run(job, outcome.stopped(job.stop))
        elif job.doubts < MAX_DOUBTS:
            changes.start_over(job, doubts=job.doubts, reason=job.reason)
        else:
            reason = f"gave up after {job.doubts} submissions; the last one said: {job.reason}"
            changes.end_run(job, Ending(Outcome.REJECTED, reason))
