"""How a job ended, judged from the scheduler's report and the job's own record. Pure functions."""

import signal

import attrs
from attrs import frozen

from besgate.backend import Report
from besgate.jobdir.attempt_files import ExitRecord
from besgate.jobdir.roots import UNUSABLE, without_wait
from besgate.jobdir.shell import NOT_STARTED
from besgate.model import Outcome
from besgate.store import JobRecord
from besgate.worker.inspect import InspectionResult

VERDICTS = {
    Outcome.TIME_LIMIT: "the scheduler ended the job at its time limit",
    Outcome.OUT_OF_MEMORY: "the scheduler ended the job for using too much memory",
    Outcome.NODE_FAILURE: "one of the job's nodes failed",
    Outcome.PREEMPTED: "the job was pre-empted",
    Outcome.CANCELLED: "the job was cancelled in the scheduler",
    Outcome.START_FAILURE: "the scheduler could not start the job",
    Outcome.STAGING: "the scheduler could not copy the job's files",
}
"""What a scheduler knows better than the job does, and the words for it if it gives none."""

_STOP_REASONS = {
    Outcome.CANCELLED: "cancelled on request",
    Outcome.TIME_LIMIT: "the job had not finished when the service's give_up_after ran out",
}
_NO_ROOM = "it never started, as its directory was full or read-only, or its node gave it up"
_WAS_FULL = "the disk or quota of its directory was full as it ended, so its files may be cut short"
_ONLY_A_SIGNAL = Outcome.CANCELLED, Outcome.SIGNAL
_SIGNALS = {128 + number: number for number in range(1, signal.NSIG)}


@frozen
class Ending:
    outcome: Outcome
    reason: str | None = None
    exit_code: int | None = None
    started_at: float | None = None
    ended_at: float | None = None
    restarts: int = 0
    earlier_seconds: float = 0
    """Of the runs that the scheduler started over. Most schedulers report only the last."""
    notice: str | None = None


_NOT_RERUNNABLE = Ending(
    Outcome.NODE_FAILURE,
    "the scheduler put the job back in its queue unasked, as it does when a node fails, and the "
    "job is not rerunnable",
)


def stopped(stop: Outcome) -> Ending:
    return Ending(stop, _STOP_REASONS[stop])


def stop_of(job: JobRecord) -> Outcome | None:
    """How we have asked for the job's attempt to end, if we have."""
    return job.stop or (Outcome.CANCELLED if job.requeue else None)


def verdict_of(job: JobRecord) -> Outcome | None:
    """The scheduler's ending, if it is one that outranks the job's own record."""
    return job.verdict if job.verdict in VERDICTS else None


def with_wait(job: JobRecord, cause: str | None) -> str | None:
    """Its reason while it waits for its directory, or with None after that. A verdict is kept."""
    words = without_wait(job.reason) if verdict_of(job) else None
    return "; ".join(filter(None, (words, cause and f"{UNUSABLE}: {cause}"))) or None


def conclude(
    job: JobRecord, report: Report | None, evidence: InspectionResult, *, overdue: bool
) -> Ending | None:
    """The ending of a job that its scheduler has ended or no longer lists, or None to wait on.

    `overdue` says that the grace period for slow listings and slow file systems is over.
    """
    if report is None and job.rerunnable and not overdue:
        return None  # it may be back in the queue, and its record that of the run before
    traces = evidence.files
    ending = _imposed(job, report, evidence)
    if ending is None and evidence.is_running and not (traces.exit or stop_of(job)):
        return None
    if ending is None and traces.refused and not _ran_to_its_end(traces.exit):
        if not (traces.exit or overdue):
            return None  # the first run may be ending on another node
        ending = _NOT_RERUNNABLE
    if ending is None and traces.exit:
        had_no_room = traces.exit.status == NOT_STARTED and not traces.started_at
        obstacle = _NO_ROOM if had_no_room else traces.obstacle
        vouched_for = job.verdict is Outcome.SUCCEEDED and evidence.reports_cancels
        ending = _recorded(traces.exit, obstacle, vouched_for)
    if ending is None:
        ending = _unrecorded(job, report, evidence, overdue)
    return ending and attrs.evolve(
        ending,
        earlier_seconds=traces.earlier_seconds,
        started_at=traces.started_at,
        ended_at=traces.exit.at if traces.exit else None,
        restarts=max(traces.restarts, 0),
        notice=_WAS_FULL if traces.exit and traces.exit.is_spare else None,
    )


def unasked_restart(
    job: JobRecord, report: Report, evidence: InspectionResult, *, overdue: bool
) -> Ending | None:
    """The ending of a job that is not rerunnable, and that its scheduler has in its queue again.

    Without a verdict it waits on until it is `overdue`, as the note of a request may show late.
    """
    postmortem = evidence.postmortem
    if not (overdue or (postmortem and postmortem.outcome in VERDICTS)):
        return None
    if not evidence.files.holder:
        said = f" ({report.reason})" if report.reason else ""
        return Ending(Outcome.START_FAILURE, VERDICTS[Outcome.START_FAILURE] + said)
    refused = attrs.evolve(evidence, files=attrs.evolve(evidence.files, refused=True))
    return conclude(job, None, refused, overdue=True)


def _ran_to_its_end(record: ExitRecord | None) -> bool:
    return record is not None and not (record.terminated or record.status in _SIGNALS)


def _imposed(job: JobRecord, report: Report | None, evidence: InspectionResult) -> Ending | None:
    """A verdict of the scheduler's, or our own stop, unless the job got to its end before that."""
    record, postmortem = evidence.files.exit, evidence.postmortem
    ending = None
    # A job that is back in the queue unasked is cancelled there only after its run has ended.
    is_tidying = job.verdict is Outcome.CANCELLED and evidence.files.refused
    if (verdict := verdict_of(job)) and not (is_tidying or _ended_before_verdict(job, evidence)):
        ending = Ending(verdict, with_wait(job, None))
    # A node may call any signal from outside a cancel, and the scheduler's own state knows better.
    if postmortem and report and (postmortem.outcome, report.outcome) == _ONLY_A_SIGNAL:
        postmortem = None
    if postmortem and postmortem.outcome in VERDICTS and ending is None:
        ending = Ending(postmortem.outcome, postmortem.reason or VERDICTS[postmortem.outcome])
    if (stop := stop_of(job)) and _was_cut_short(ending, record, report):
        ending = stopped(stop)
    # A program that is told to stop may exit with 0, which must not pass for success.
    status = record.status if record and not evidence.files.obstacle else None
    return ending and attrs.evolve(ending, exit_code=status or None)


def verdict_may_be_late(job: JobRecord) -> bool:
    """Whether a scheduler that came back from an old state could have passed it on an ended job."""
    # The record of a rerunnable job may be that of an earlier run, which was cut short.
    if job.verdict_at is None or job.rerunnable or stop_of(job):
        return False
    if job.verdict is Outcome.NODE_FAILURE:
        return len(job.hosts) == 1  # another node may have died long before that was noticed
    return job.verdict is Outcome.CANCELLED


def _ended_before_verdict(job: JobRecord, evidence: InspectionResult) -> bool:
    """The two times are by different clocks, so the node must also have signalled nothing."""
    record = evidence.files.exit
    if not (record and job.verdict_at and verdict_may_be_late(job)):
        return False
    was_signalled = not _ran_to_its_end(record) or evidence.postmortem
    return not was_signalled and record.at < job.verdict_at


def _was_cut_short(
    verdict: Ending | None, record: ExitRecord | None, report: Report | None
) -> bool:
    if verdict:
        return verdict.outcome is Outcome.CANCELLED
    if record:
        return not _ran_to_its_end(record)
    return report is not None and report.outcome is not Outcome.SUCCEEDED


def _recorded(record: ExitRecord, obstacle: str | None, vouched_for: bool) -> Ending:
    status = record.status
    if number := _SIGNALS.get(status):
        return Ending(Outcome.SIGNAL, f"the program was killed by {_name(number)}", status)
    if obstacle:
        shells_own = status in (126, 127)
        return Ending(Outcome.START_FAILURE, obstacle, status if shells_own else None)
    if record.terminated and not status and not vouched_for:
        return Ending(Outcome.SIGNAL, "the program exited after the job was sent SIGTERM")
    if status:
        return Ending(Outcome.EXIT_NONZERO, f"the program exited with status {status}", status)
    return Ending(Outcome.SUCCEEDED, exit_code=0)


def _unrecorded(
    job: JobRecord, report: Report | None, evidence: InspectionResult, overdue: bool
) -> Ending | None:
    """`job.verdict` has the scheduler's plain ending, also once it has forgotten the job."""
    traces, said = evidence.files, f" ({report.reason})" if report and report.reason else ""
    is_unused = traces.revoked and evidence.is_original
    if traces.revoked and job.requeue:
        return stopped(job.stop or Outcome.CANCELLED)
    if is_unused and (report or job.verdict):
        return Ending(
            Outcome.START_FAILURE,
            f"the scheduler ended the job{said}, but it never started: it left no trace in "
            f"{job.home}; can the nodes write there?",
        )
    if traces.requeued and not overdue:
        return None
    # The script that writes the record was killed. With a free claim, it may never have started.
    if job.verdict is Outcome.SIGNAL and (traces.is_claimed or overdue):
        return Ending(Outcome.SIGNAL, (report and report.reason) or "a signal killed the job")
    if not overdue and not (report and traces.revoked):
        return None
    if stop := stop_of(job):
        return stopped(stop)
    if is_unused:
        return Ending(
            Outcome.START_FAILURE,
            "it never started, and is no longer listed: the scheduler lost it, or it was cancelled",
        )
    if traces.holder and (traces.obstacle or not traces.started_at):
        cause = f"it never started: {traces.obstacle}" if traces.obstacle else _NO_ROOM
        return Ending(Outcome.START_FAILURE, cause)
    trace = "it left no exit record" if traces.holder else "its directory has been removed"
    if job.verdict is Outcome.SUCCEEDED and not traces.requeued:
        # Its script exits with 0 only if the program did.
        return Ending(Outcome.SUCCEEDED, exit_code=0, reason=f"the scheduler says so; {trace}")
    if job.verdict is Outcome.EXIT_NONZERO:
        return Ending(Outcome.FAILED, f"the scheduler says that the job failed{said}, and {trace}")
    fate = f"says that the job has ended{said}" if report else "no longer lists the job"
    return Ending(Outcome.LOST, f"the scheduler {fate}, and {trace}, so its outcome is unknown")


def _name(number: int) -> str:
    known = number in set(signal.Signals)
    return f"signal {number}" + (f" ({signal.Signals(number).name})" if known else "")
