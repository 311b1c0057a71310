"""A short soak, and proof that its checker can tell when a promise is broken."""

import json
import re
import shutil
import time
from datetime import datetime

import pytest

from soak import checker, plan, run
from soak.evidence import Evidence
from support import eventually
from support.service import install_plugin
from support.site import directory

pytestmark = pytest.mark.site

# What a gateway without claims does: after a crash, it sends again whatever was in the scheduler.
PLANTED = """
    from besgate.engine.active_jobs import ActiveJobs

    sound = ActiveJobs.__init__

    def forgetful(self, *arguments):
        sound(self, *arguments)
        with self.transaction() as changes:
            for job in list(self.in_flight.values()):
                changes.start_over(job)

    ActiveJobs.__init__ = forgetful
"""


@pytest.fixture(scope="module")
def cluster():
    with run.cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def evidence(cluster, tmp_path_factory):
    faults = (
        ("fill_disk", "kill_launcher", "restore", "jump_clock", "nothing"),
        ("crash_scheduler", "freeze_scheduler", checker.FULL, checker.READ_ONLY, checker.AWAY),
        ("kill_workers", "fail_receiver", "nothing", "nothing", "nothing"),
    )
    run.soak(plan.rounds(1, 120, 5, faults), cluster, output := tmp_path_factory.mktemp("soak"))
    return output


def test_every_promise_holds_through_a_short_soak(evidence):
    verdict = run.check(evidence)
    assert verdict.returncode == 0, verdict.stdout + verdict.stderr


def test_the_checker_catches_a_bug_that_is_planted_in_the_engine(cluster, tmp_path, monkeypatch):
    # On a busy machine, a fault would otherwise fall before any job has started.
    monkeypatch.setattr("soak.faults._within", lambda _, condition: eventually(condition))
    tasks = tuple(plan.Task(f"m{number}", 0, 3) for number in range(4))
    sweep, fault = (
        plan.Request("sweep", plan.ACCOUNTS[0], tasks, 0),
        plan.Fault("kill_engine", 0, 0, 0),
    )
    run.soak(
        [plan.Round((sweep,), (fault,))],
        cluster,
        tmp_path,
        environment=install_plugin(directory(), PLANTED),
    )
    verdict = run.check(tmp_path)
    assert (verdict.returncode, "ran 2 times" in verdict.stdout) == (1, True), verdict.stdout


def first(entries, **facts):
    return next(entry for entry in entries if entry.items() >= facts.items())


def never_tell_of_an_end(entries):
    last = max(entry["event"]["number"] for entry in entries)
    entries[:] = [entry for entry in entries if entry["event"]["number"] != last]


def change(wanted, **changes):
    return lambda entries: first(entries, **wanted).update(changes)


def fail_all_nodes(jobs):
    """Of any one job, a Slurm that has crashed may well have said so."""
    for job in jobs:
        job.update(outcome="node_failure", state="Failed")


def stage_all(requests):
    for request in requests:
        request["kind"] = "staged"


def refuse_the_restore(faults):
    first(faults, name="restore")["refusal"] = "no"


def refuse_a_release(refusals):
    refusals.append({"request": "POST /jobs/1/release", "status": 409, "text": "", "at": 0})


def add_nameless_jobs(jobs):
    job = first(jobs, **SUCCESS) | {"labels": {}, "directory": "/work"}
    jobs += [job | {"id": -number} for number in range(1, 122)]


SUCCESS = {"outcome": "succeeded", "members": None}
FAILURE = {"outcome": "exit_nonzero", "members": None}


@pytest.mark.parametrize(
    ("name", "spoil", "said"),
    [
        ("jobs", lambda jobs: jobs.remove(first(jobs, **SUCCESS)), "and is stored as []"),
        ("jobs", change(SUCCESS, exit_code=1), "but exits with 0"),
        ("jobs", change(SUCCESS, stdout=""), "with the output ''"),
        ("jobs", change(SUCCESS, outcome="lost"), "though it has an exit record"),
        ("jobs", change(FAILURE, outcome="lost"), "though it has an exit record"),
        ("jobs", change(SUCCESS, outcome="lost", native_id=None), "though Slurm has logged"),
        ("jobs", change(SUCCESS, outcome="failed"), "though Slurm has logged"),
        ("jobs", change(SUCCESS, outcome="start_failure"), "though Slurm has logged"),
        ("jobs", change(SUCCESS, outcome="time_limit"), "though Slurm has logged"),
        ("jobs", change(SUCCESS, outcome="rejected"), "nothing kept it from going on"),
        ("jobs", add_nameless_jobs, "nobody asked for the jobs"),
        ("refusals", refuse_a_release, "got 409"),
        ("faults", refuse_the_restore, "restore was refused"),
        ("results", list.clear, "is None"),
        ("jobs", fail_all_nodes, "though Slurm has logged"),
        ("jobs", change(SUCCESS, outcome="signal"), "though Slurm has logged"),
        ("jobs", change(SUCCESS, outcome=None, state="Running"), "is Running"),
        ("jobs", change(SUCCESS, owner="root"), "for root"),
        ("requests", lambda requests: requests[-1].update(mark="other"), "nobody asked for"),
        ("plan", lambda plans: plans[0]["marks"].append("other"), "only 120 of 121 jobs were sent"),
        ("plan", lambda plans: plans[0]["faults"].update(kill_front=1), "never hit"),
        ("requests", stage_all, "has delivered None"),
        ("events", change({"state": "Running"}, state="Finished"), "went through"),
        ("events", lambda events: events.reverse(), "follows event"),
        ("notifications", list.reverse, "bg-ann got event"),
        ("notifications", never_tell_of_an_end, "never got event"),
        ("queue", lambda queue: queue.append("7 PENDING"), "still has 7"),
        (
            "refusals",
            lambda r: r.append({"request": "GET /", "status": 500, "text": ""}),
            "got 500",
        ),
    ],
)
def test_the_checker_catches_spoilt_evidence(evidence, tmp_path, capsys, name, spoil, said):
    shutil.copytree(evidence, tmp_path, dirs_exist_ok=True)
    spoil(entries := checker.Run(tmp_path).read(name))
    (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in entries))
    assert checker.main(tmp_path)
    assert said in capsys.readouterr().out


def test_the_checker_finds_what_slurm_has_logged_of_each_kind_of_job(evidence):
    soak = checker.Run(evidence)
    ran = [job for job in soak.jobs.values() if job["exit_code"] == 0 and job["native_id"]]
    assert {"_" in job["native_id"] for job in ran if soak.slurm_logged(job)} == {True, False}


def test_the_checker_catches_a_verdict_on_a_job_that_had_ended(evidence, tmp_path):
    shutil.copytree(evidence, tmp_path, dirs_exist_ok=True)
    log = tmp_path / "jobcomp.txt"
    late = re.sub(r"EndTime=\d+", "EndTime=2999", log.read_text())
    log.write_text(re.sub(r"JobState=\w+", "JobState=NODE_FAIL", late))
    spoilt = checker.Run(tmp_path)
    for job in spoilt.jobs.values():
        job.update(outcome="node_failure", state="Failed")
    assert "had ended before Slurm said so" in "".join(checker.results_are_right(spoilt))


class Case:
    """One job that has succeeded, with no faults around it, for a test to change."""

    def __init__(self, evidence):
        self.soak = soak = checker.Run(evidence)
        self.request, self.job = next(
            (request, job)
            for request, job in soak.accepted()
            if (request["kind"], job["outcome"]) in (("bulk", "succeeded"), ("sweep", "succeeded"))
            and soak.slurm_logged(job) == {"COMPLETED"}
            and "record" in soak.traces[job["id"]]
            and not soak.count("no_result", request["mark"])
        )
        self.traces, self.mark = soak.traces[self.job["id"]], self.request["mark"]
        soak.requests, soak.faults, soak.outages = [self.request], [], []
        soak.notifications = []

    def suffer(self, name):
        self.soak.faults.append({"name": name, "from": 0, "to": float("inf")})

    def end_as(self, outcome, reason=""):
        self.job.update(outcome=outcome, state="Failed", reason=reason)

    def never_start(self):
        for word in ("start", "alive", "end"):
            self.soak.lines.pop((word, self.mark), None)
        self.traces.update(claims=["-"])
        del self.traces["record"]
        self.soak._logged.clear()

    def breaks(self, rule):
        return "\n".join(rule(self.soak))


@pytest.fixture
def case(evidence):
    return Case(evidence)


def test_a_job_is_not_lost_if_slurm_could_tell_of_its_success(case):
    case.end_as("lost")
    del case.traces["record"]
    case.suffer(checker.AWAY)
    assert "could have told of ['COMPLETED']" in case.breaks(checker.lost_is_the_last_resort)
    case.suffer("kill_engine")
    assert not case.breaks(checker.lost_is_the_last_resort)
    case.soak.plan["accounting"] = True
    assert "could have told" in case.breaks(checker.lost_is_the_last_resort)


def test_a_job_that_never_started_is_not_lost_and_must_say_so(case):
    case.never_start()
    case.end_as("lost")
    assert "claims show that it never started" in case.breaks(checker.lost_is_the_last_resort)
    case.end_as("start_failure", "it never started")
    case.suffer(checker.AWAY)
    assert "neither Slurm nor the nodes' disk" in case.breaks(checker.results_are_right)
    case.suffer("crash_scheduler")
    assert not case.breaks(checker.results_are_right)
    case.end_as("start_failure", "it is gone")
    assert "though Slurm has logged []" in case.breaks(checker.results_are_right)
    case.end_as("signal")
    assert "though Slurm has logged []" in case.breaks(checker.results_are_right)


def test_only_a_restore_excuses_giving_up_a_job_that_slurm_never_had(case):
    case.never_start()
    case.end_as("rejected", "it never started")
    was_given = case.soak.given.pop(case.job["id"])
    assert "nothing kept it" in case.breaks(checker.results_are_right)
    case.suffer("restore")
    assert not case.breaks(checker.results_are_right)
    case.soak.given[case.job["id"]] = was_given
    assert "nothing kept it" in case.breaks(checker.results_are_right)
    case.suffer("crash_scheduler")
    assert not case.breaks(checker.results_are_right)
    case.traces["claims"] = [case.job["native_id"]]  # so it had to be adopted
    assert "nothing kept it" in case.breaks(checker.results_are_right)


def test_a_disk_that_is_away_is_no_reason_to_give_up_staging(case):
    case.request["kind"] = "staged"
    case.end_as("staging")
    case.suffer(checker.AWAY)
    assert "nothing kept it" in case.breaks(checker.results_are_right)


def test_a_full_disk_is_no_excuse_for_a_missing_record(case):
    del case.traces["record"]
    case.suffer(checker.FULL)
    assert "left no exit record" in case.breaks(checker.programs_that_end_leave_a_record)
    case.suffer(checker.READ_ONLY)
    assert not case.breaks(checker.programs_that_end_leave_a_record)


def test_the_checker_catches_a_job_that_is_called_ended_too_soon(case):
    rule = checker.nothing_is_called_ended_while_it_runs
    assert not case.breaks(rule)
    case.soak.called_ended[case.job["id"]] = case.soak.lines["end", case.mark][0].at - 2
    assert "its program ran" in case.breaks(rule)
    assert "Slurm ended it only later" in case.breaks(rule)


def test_an_end_that_a_restore_has_undone_counts_unless_the_job_was_released(case, tmp_path):
    shutil.copytree(case.soak.directory, tmp_path, dirs_exist_ok=True)
    job_id, notes = case.job["id"], Evidence(tmp_path)
    end = {"number": -1, "job": job_id, "outcome": "lost", "at": "1970-01-01T00:00:09Z"}
    (tmp_path / "releases.jsonl").write_text("")
    notes.note("notifications", {"event": end})
    assert checker.Run(tmp_path).called_ended[job_id] == 9
    notes.note("releases", {"job": job_id, "at": 10})
    assert checker.Run(tmp_path).called_ended[job_id] > 10


def test_a_clock_that_is_ahead_does_not_hide_when_a_job_was_called_ended(evidence):
    soak = checker.Run(evidence)
    assert max(soak.called_ended.values()) < time.time()
    assert max(datetime.fromisoformat(e["at"]).timestamp() for e in soak.events) > time.time()


def test_the_checker_catches_a_fourth_resubmission(case):
    rule, given = checker.jobs_are_submitted_again_at_most_three_times, case.soak.given
    given[case.job["id"]] = {case.job["native_id"], "9001", "9002", "9003"}
    assert not case.breaks(rule)
    given[case.job["id"]].add("9004")
    assert "was given to Slurm as" in case.breaks(rule)


def test_the_checker_finds_each_submission_in_the_log(evidence):
    soak = checker.Run(evidence)
    ran = [job for job in soak.jobs.values() if job["exit_code"] == 0 and job["native_id"]]
    assert {job["native_id"] in soak.given[job["id"]] for job in ran} == {True}


def test_the_checker_catches_a_result_that_a_restore_has_taken_back(case):
    told = first(case.soak.events, job=case.job["id"], outcome="succeeded")
    case.soak.notifications = [{"event": told}]
    assert not case.breaks(checker.what_users_were_told_survives_a_restore)
    case.end_as("lost")
    assert "was succeeded" in case.breaks(checker.what_users_were_told_survives_a_restore)


def test_only_a_restore_excuses_an_event_that_is_not_in_the_log(case):
    told = {"account": "bg-ann", "event": {"number": -1}, "at": time.time()}
    case.soak.notifications = [told]
    assert "not in the log" in case.breaks(checker.notifications_come_in_order)
    case.suffer("restore")
    assert "not in the log" not in case.breaks(checker.notifications_come_in_order)
