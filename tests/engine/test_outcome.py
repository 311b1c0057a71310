"""When a job's own record outranks the scheduler's verdict."""

import attrs
import pytest

from besgate.backend import Report
from besgate.engine.steps import outcome as step
from besgate.jobdir.attempt_files import AttemptFiles, ExitRecord
from besgate.model import Outcome, Phase, State
from besgate.store import JobRecord
from besgate.worker.inspect import InspectionResult

JOB = JobRecord(
    **dict.fromkeys(("owner", "account", "home", "directory", "backend", "line"), "any"),
    id=1,
    created_at=1,
    phase=Phase.EXECUTING,
    state=State.RUNNING,
    hosts=("n1",),
    verdict_at=100,
)
CLEAN = ExitRecord(status=0, terminated=False, at=99.5)
SIGNALLED = Report(tag="t", native_id="7", phase=Phase.DONE, outcome=Outcome.CANCELLED)

either_verdict = pytest.mark.parametrize("verdict", [Outcome.CANCELLED, Outcome.NODE_FAILURE])


def conclude(verdict, record=CLEAN, postmortem=None, **facts):
    """The scheduler has forgotten the job since it gave its verdict."""
    evidence = InspectionResult(files=AttemptFiles(holder="7", exit=record), postmortem=postmortem)
    job = JOB.changed(verdict=verdict, **facts)
    return step.conclude(job, None, evidence, overdue=True)


@either_verdict
@pytest.mark.parametrize(("status", "outcome"), [(0, "succeeded"), (3, "exit_nonzero")])
def test_a_job_that_had_ended_before_the_verdict_keeps_its_result(verdict, status, outcome):
    ending = conclude(verdict, attrs.evolve(CLEAN, status=status))
    assert (ending.outcome, ending.exit_code) == (outcome, status)


@either_verdict
@pytest.mark.parametrize(
    "doubt",
    [
        {"record": None},
        {"record": attrs.evolve(CLEAN, terminated=True)},
        {"record": attrs.evolve(CLEAN, status=143)},
        {"record": attrs.evolve(CLEAN, at=100)},
        {"postmortem": SIGNALLED},
        {"verdict_at": None},
        {"rerunnable": True},
        {"stop": Outcome.CANCELLED},
        {"requeue": True},
    ],
)
def test_with_any_doubt_the_verdict_stands(verdict, doubt):
    assert conclude(verdict, **doubt).outcome is verdict


@pytest.mark.parametrize("hosts", [(), ("n1", "n2")])
def test_a_node_failure_stands_if_it_may_be_another_nodes(hosts):
    assert conclude(Outcome.NODE_FAILURE, hosts=hosts).outcome is Outcome.NODE_FAILURE
    assert conclude(Outcome.CANCELLED, hosts=hosts).outcome is Outcome.SUCCEEDED


@pytest.mark.parametrize("verdict", [Outcome.TIME_LIMIT, Outcome.OUT_OF_MEMORY, Outcome.PREEMPTED])
def test_other_verdicts_always_stand(verdict):
    assert conclude(verdict).outcome is verdict


STARTED = AttemptFiles(holder="7", started_at=5)


@pytest.mark.parametrize(
    ("verdict", "traces", "outcome"),
    [
        (Outcome.SUCCEEDED, STARTED, "succeeded"),
        (Outcome.EXIT_NONZERO, STARTED, "failed"),
        (None, STARTED, "lost"),
        (Outcome.SUCCEEDED, attrs.evolve(STARTED, requeued=True), "lost"),
        (Outcome.SUCCEEDED, attrs.evolve(STARTED, obstacle="no such directory"), "start_failure"),
        (Outcome.SUCCEEDED, AttemptFiles(holder="7"), "start_failure"),
    ],
)
def test_with_no_record_the_claim_and_the_scheduler_say_what_they_can(verdict, traces, outcome):
    job, evidence = JOB.changed(verdict=verdict), InspectionResult(files=traces, is_original=True)
    assert step.conclude(job, None, evidence, overdue=False) is None
    assert step.conclude(job, None, evidence, overdue=True).outcome == outcome


@pytest.mark.parametrize("verdict", [Outcome.SUCCEEDED, Outcome.SIGNAL, None])
def test_a_job_whose_claim_was_free_never_started(verdict):
    evidence = InspectionResult(files=AttemptFiles(revoked=True), is_original=True)
    ending = step.conclude(JOB.changed(verdict=verdict), None, evidence, overdue=True)
    assert (ending.outcome, "never started" in ending.reason) == ("start_failure", True)


def test_a_signal_counts_only_once_the_claim_tells_whether_the_job_started():
    job, unclaimed = JOB.changed(verdict=Outcome.SIGNAL), InspectionResult(is_original=True)
    assert step.conclude(job, None, unclaimed, overdue=False) is None


@pytest.mark.parametrize(("reports_cancels", "outcome"), [(True, "succeeded"), (False, "signal")])
def test_success_after_sigterm_needs_a_scheduler_that_reports_cancels(reports_cancels, outcome):
    traces = AttemptFiles(holder="7", exit=attrs.evolve(CLEAN, terminated=True))
    evidence = InspectionResult(files=traces, reports_cancels=reports_cancels)
    job = JOB.changed(verdict=Outcome.SUCCEEDED)
    assert step.conclude(job, None, evidence, overdue=True).outcome == outcome


def test_a_refused_restart_waits_for_the_first_runs_record():
    job, traces = JOB.changed(verdict=Outcome.EXIT_NONZERO), attrs.evolve(STARTED, refused=True)
    unrecorded = InspectionResult(files=traces)
    assert step.conclude(job, None, unrecorded, overdue=False) is None
    assert step.conclude(job, None, unrecorded, overdue=True).outcome == "node_failure"
    recorded = InspectionResult(files=attrs.evolve(traces, exit=CLEAN))
    assert step.conclude(job, None, recorded, overdue=False).outcome == "succeeded"


@pytest.mark.parametrize("refused", [False, True])
def test_a_job_whose_script_lives_has_not_ended(refused):
    evidence = InspectionResult(files=attrs.evolve(STARTED, refused=refused), is_running=True)
    assert step.conclude(JOB, None, evidence, overdue=True) is None
    cancelled = JOB.changed(stop=Outcome.CANCELLED)
    assert step.conclude(cancelled, None, evidence, overdue=True)


def test_the_cancel_of_a_job_that_was_back_unasked_is_not_what_ended_it():
    evidence = InspectionResult(files=attrs.evolve(STARTED, refused=True))
    job = JOB.changed(verdict=Outcome.CANCELLED)
    assert step.conclude(job, None, evidence, overdue=True).outcome == "node_failure"
