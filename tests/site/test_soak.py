"""A short soak, and proof that its checker can tell when a promise is broken."""

import json
import re
import shutil

import pytest

from soak import checker, plan, run
from support.service import install_plugin
from support.site import directory

pytestmark = pytest.mark.site

# What a gateway without claims does: after a crash, it sends again whatever was in the scheduler.
PLANTED = """
    from besgate.engine.ledger import Ledger

    sound = Ledger.__init__

    def forgetful(self, *arguments):
        sound(self, *arguments)
        with self.transaction() as changes:
            for job in list(self.in_flight.values()):
                changes.start_over(job)

    Ledger.__init__ = forgetful
"""


@pytest.fixture(scope="module")
def cluster():
    with run.cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def evidence(cluster, tmp_path_factory):
    faults = (
        ("fill_disk", "kill_launcher"),
        ("crash_scheduler", "freeze_scheduler"),
        ("kill_workers", "fail_receiver"),
    )
    run.soak(plan.rounds(1, 60, 2, faults), cluster, output := tmp_path_factory.mktemp("soak"))
    return output


def test_every_promise_holds_through_a_short_soak(evidence):
    verdict = run.check(evidence)
    assert verdict.returncode == 0, verdict.stdout + verdict.stderr


def test_the_checker_catches_a_bug_that_is_planted_in_the_engine(cluster, tmp_path):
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


def swap_two(entries):
    one, other = [n for n, entry in enumerate(entries) if entry["account"] == "bg-ann"][:2]
    entries[one], entries[other] = entries[other], entries[one]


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


SUCCESS = {"outcome": "succeeded", "members": None}
FAILURE = {"outcome": "exit_nonzero", "members": None}


@pytest.mark.parametrize(
    ("name", "spoil", "said"),
    [
        ("jobs", lambda jobs: jobs.remove(first(jobs, **SUCCESS)), "and is stored as []"),
        ("jobs", change(SUCCESS, exit_code=1), "but exits with 0"),
        ("jobs", change(SUCCESS, stdout=""), "with the output ''"),
        ("jobs", change(SUCCESS, outcome="lost"), "though Slurm has logged"),
        ("jobs", change(FAILURE, outcome="lost"), "though Slurm has logged"),
        ("jobs", change(SUCCESS, outcome="lost", native_id=None), "though Slurm has logged []"),
        ("jobs", fail_all_nodes, "though Slurm has logged"),
        ("jobs", change(SUCCESS, outcome="signal"), "though Slurm has logged"),
        ("jobs", change(SUCCESS, outcome=None, state="Running"), "is Running"),
        ("jobs", change(SUCCESS, owner="root"), "for root"),
        ("requests", change({}, mark="other"), "nobody asked for"),
        ("plan", lambda plans: plans[0]["marks"].append("other"), "only 60 of 61 jobs were sent"),
        ("plan", lambda plans: plans[0]["faults"].update(kill_front=1), "never hit"),
        ("requests", stage_all, "has delivered None"),
        ("events", change({"state": "Running"}, state="Finished"), "went through"),
        ("events", lambda events: events.reverse(), "follows event"),
        ("notifications", swap_two, "before"),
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


def test_a_job_that_slurm_never_had_cannot_be_lost(evidence):
    spoilt = checker.Run(evidence)
    job = first(spoilt.jobs.values(), **SUCCESS)
    del spoilt.traces[job["id"]]["at"]
    assert (spoilt.was_dropped(job), spoilt.was_dropped(job | {"native_id": None})) == (True, False)
