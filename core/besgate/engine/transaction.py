"""Changes to jobs that are committed together, each with its events and its line in the log."""

import logging
import math
import sys
from typing import Any

import attrs
from attrs import frozen

from besgate.backend import Report
from besgate.config import JobsConfig
from besgate.engine.steps.outcome import Ending
from besgate.hookspecs import StateModel
from besgate.model import BesgateError, Outcome, Phase
from besgate.model.checks import printable
from besgate.model.status import refusal_of
from besgate.store import IN_FLIGHT, Block, Commit, JobRecord, Request, Revision, Stray, bes_states

log = logging.getLogger(__name__)

_FOREIGN_TEXT = ("reason", "queue", "native_id")
_MAX_FOREIGN_TEXT = 4096
_MAX_HOSTS = 20_000
_LIVE = (Phase.QUEUED, Phase.HELD, Phase.EXECUTING, Phase.SUSPENDED)
_NOT_ITS_FAULT = (Outcome.NODE_FAILURE, Outcome.PREEMPTED)
_TRY_AGAIN = 75
"""EX_TEMPFAIL of sysexits.h, with which a rerunnable program asks to be run again."""
_NO_ATTEMPT = {
    **dict.fromkeys(("tag", "native_id", "verdict", "usage", "started_at")),
    "hosts": (),
    "doubts": 0,
    "requeue": False,
}
_ON_ITS_WAY = (Phase.READY, Phase.SUBMITTING)
_LOGGED = ("owner", "backend", "native_id", "outcome", "exit_code", "reason")


def as_stored(foreign: str) -> str:
    """Text from a scheduler or a user's worker, cut and made safe to show."""
    return printable(foreign[:_MAX_FOREIGN_TEXT])


@frozen(kw_only=True)
class Transaction(Commit):
    """Every move that a job can make. Each takes the job as it now is, and most return it moved."""

    model: StateModel
    config: JobsConfig
    gated: bool
    """Whether there are activation filters."""
    submit_horizon: float

    def update(self, job: JobRecord, **changes: Any) -> JobRecord:
        for name in _FOREIGN_TEXT:
            if (text := changes.get(name)) and text != getattr(job, name):
                changes[name] = sys.intern(as_stored(text))
        if changes.get("hosts"):
            changes["hosts"] = tuple(
                printable(host[:255]) for host in changes["hosts"][:_MAX_HOSTS]
            )
        if all(getattr(job, name) == value for name, value in changes.items()):
            return job
        self.before.setdefault(job.id, job)
        return self.show(job.changed(**changes))

    def show(self, job: JobRecord) -> JobRecord:
        """Put the job in the commit, with the state that its phase calls for and any events."""
        self.before.setdefault(job.id, job)
        steps = bes_states.steps(self.model, job)
        self.steps.extend(steps)
        self.changed[job.id] = steps[-1] if steps else job
        return self.changed[job.id]

    def block(self, job: JobRecord, blocks: Block, **changes: Any) -> JobRecord:
        """Set what a job waits for, while it is not in the scheduler."""
        if job.members is not None:
            return self.update(job, blocks=blocks, reason=blocks.reason)
        if self.gated and blocks & (Block.RELEASE | Block.TURN):  # it is not counted meanwhile
            blocks |= Block.ACTIVATION
        is_staging = job.phase is Phase.STAGING_IN and Block.STAGE_IN in blocks
        phase = Phase.STAGING_IN if is_staging else blocks.phase
        return self.update(
            job, **{"blocks": blocks, "phase": phase, "reason": blocks.reason} | changes
        )

    def set_blocks(self, job: JobRecord, blocks: Block) -> JobRecord:
        """As `block`, but one that is in the scheduler keeps its phase."""
        return (self.update if job.phase in IN_FLIGHT else self.block)(job, blocks=blocks)

    def note_progress(self, job: JobRecord, report: Report) -> JobRecord:
        """Take in the scheduler's report on a job that it has not ended."""
        if report.phase not in _LIVE:
            return job
        running = report.phase in (Phase.EXECUTING, Phase.SUSPENDED)
        return self.update(
            job,
            phase=report.phase,
            reason=job.reason if job.stop else report.reason,  # the canceller says why it is there
            queue=report.queue or job.queue,
            hosts=report.hosts if running else (),
            started_at=job.started_at or (self.now if running else None),
            verdict=None,  # it was requeued after all
        )

    def start_over(self, job: JobRecord, blocks: Block | None = None, **changes: Any) -> JobRecord:
        """Its attempt can run no more, and another is to be made. A held job stays held."""
        held = Block.RELEASE if job.phase is Phase.HELD else Block(0)
        return self.block(job, job.blocks | held | (blocks or 0), **(_NO_ATTEMPT | changes))

    def revise(self, job: JobRecord, revision: Revision, *, regate: bool) -> JobRecord:
        """With `regate`, the activation filters see it again before its next attempt."""
        self.descriptions[job.id] = revision.description
        job = self.update(job, **revision.columns)
        if not (regate and self.gated):
            return job
        return self.set_blocks(job, job.blocks | Block.ACTIVATION)

    def answer(self, request: Request, refusal: BesgateError | None = None) -> None:
        self.answers[request.number] = refusal_of(refusal) if refusal else None

    def end_run(self, job: JobRecord, ending: Ending) -> None:
        """The job's run is over: it starts over, or stages out, or is finished."""
        reruns = job.reruns + ending.restarts
        deserves_rerun = job.rerunnable and reruns < self.config.max_reruns
        asks_for_rerun = (ending.outcome, ending.exit_code) == (Outcome.EXIT_NONZERO, _TRY_AGAIN)
        was_unlucky = ending.outcome in _NOT_ITS_FAULT
        began, ended = self._times(job, ending)
        if began and ending.earlier_seconds > 0:
            usage = dict(job.usage or {})
            timed = min(ending.earlier_seconds + ended - began, self.now - job.created_at)
            job = self.update(
                job, usage=usage | {"wall_time": max(usage.get("wall_time") or 0, timed)}
            )
        counted: dict[str, Any] = {"earlier_usage": job.usage_so_far(began and ended - began)}
        if not job.stop and job.requeue and (was_unlucky or ending.outcome is Outcome.CANCELLED):
            self.start_over(job, **counted, reruns=reruns, reason="it was requeued on request")
        elif not job.stop and deserves_rerun and (was_unlucky or asks_for_rerun):
            reason = f"it runs again, as {ending.reason}"
            self.start_over(job, **counted, reruns=reruns + 1, reason=reason)
        elif job.stages_out and ending.outcome not in (Outcome.CANCELLED, Outcome.REJECTED):
            self._close(job, ending, phase=Phase.STAGING_OUT, verdict=ending.outcome)
        else:
            self.finish(job, ending)

    def finish(self, job: JobRecord, ending: Ending) -> None:
        """Give the job its outcome, with no rerun and no staging out."""
        if job.stop is ending.outcome and (job.expires_at or math.inf) <= self.now:
            ending = attrs.evolve(ending, reason="its termination time has come")
        if job.phase is Phase.STAGING_OUT:  # its run's result is stored already
            ending = attrs.evolve(ending, exit_code=job.exit_code, ended_at=job.ended_at)
        expiry = None if job.parent else self.now + self.config.keep_for
        self._close(job, ending, phase=Phase.DONE, outcome=ending.outcome, expires_at=expiry)

    def _times(self, job: JobRecord, ending: Ending) -> tuple[float | None, float]:
        # The ending's times are a file's, by another machine's clock.
        started_at = ending.started_at or job.started_at
        started_at = started_at and min(max(started_at, job.created_at), self.now)
        ended_at = min(max(ending.ended_at or self.now, started_at or job.created_at), self.now)
        return started_at, ended_at

    def _close(self, job: JobRecord, ending: Ending, **changes: Any) -> None:
        started_at, ended_at = self._times(job, ending)
        self.update(
            job,
            exit_code=ending.exit_code,
            reason=ending.reason,
            started_at=started_at,
            ended_at=ended_at,
            blocks=Block(0),
            requeue=False,
            notices=(*job.notices, ending.notice) if ending.notice else job.notices,
            **changes,
        )

    def watch_for(self, job: JobRecord) -> None:
        """Make its attempt a stray, which is cancelled if it shows within the submit horizon."""
        assert job.tag
        where = {"backend": job.backend, "account": job.account, "home": job.home}
        self.strays.append(Stray(tag=job.tag, watch_until=self.now + self.submit_horizon, **where))


def log_changes(changes: Transaction) -> None:
    for job in changes.changed.values() if log.isEnabledFor(logging.INFO) else ():
        before = changes.before[job.id]
        if job.phase in _ON_ITS_WAY and before.phase in _ON_ITS_WAY:
            # It goes back and forth throughout an outage, so only a new cause is logged.
            if job.reason in (None, before.reason):
                continue
        elif job.shown_phase is before.shown_phase and not job.outcome:
            continue
        fields = {"job": job.id, "sweep": job.parent} | {n: getattr(job, n) for n in _LOGGED}
        log.info("job %d: %s", job.id, Phase.DONE if job.outcome else job.shown_phase, extra=fields)
