"""On a real Slurm: where a job cannot be quite as under `sbatch`, it is safe and says so."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from besgate import Job, Resources
from besgate.backend import Handle, open_driver
from besgate.model import Surroundings
from besgate.model.surroundings import pack_variables
from besgate.process.login import Login
from support import eventually, lines, sh, slurm
from support.fixtures import SLURM
from support.service import Service

pytestmark = pytest.mark.slurm

SLOTS = 20
PREEMPTION = (
    "PreemptType=preempt/partition_prio",
    "PreemptMode=REQUEUE",
    "PartitionName=urgent Nodes=ALL PriorityTier=9 State=UP",
)


@pytest.fixture(scope="module")
def cluster():
    with slurm.cluster(*PREEMPTION, "RequeueExit=42", accounting=True) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def service(cluster, tmp_path_factory):
    root = tmp_path_factory.mktemp("likeness")
    commands = slurm.Wrappers(root / "bin")
    # As in Slurm 23.11, which has no such option.
    commands.wrap("sbatch", 'cd "$OLDPWD"; [[ $* != *--export-file* ]] && real')
    table = SLURM | {"commands": str(commands.directory), "grace": 2, "slots": SLOTS}
    environment = cluster.environment | {"LD_LIBRARY_PATH": "/of/the/service"}
    with contextlib.closing(Service(root, {"backends.slurm": table}, environment)) as service:
        yield service.start()
        assert "Traceback" not in service.log


def script(directory, directives, body, **fields):
    text = f"#!/bin/sh\n#SBATCH {directives}\n{body}\n"
    return Job(script=text, submit_directory=str(directory), clean_environment=True, **fields)


@pytest.mark.parametrize(
    ("cause", "outcome", "service_is_up"),
    [("node", "node_failure", True), ("urgent", "preempted", True), ("urgent", "preempted", False)],
)
def test_a_requeue_that_nobody_asked_for_ends_the_job(
    service, cluster, tmp_path, cause, outcome, service_is_up
):
    job = script(tmp_path, "--exclusive -w n2 -o log", "echo began; echo >>runs; exec sleep 300")
    job = service.reach(service.client.submit(job).id, "Executing")
    eventually(lambda: lines(tmp_path / "runs"))
    if not service_is_up:
        service.stop()
    if cause == "node":
        cluster.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
        eventually(lambda: "DOWN" not in cluster.run("scontrol", "show", "node", "n2"))
    else:
        cluster.run("srun", "--partition=urgent", "--nodelist=n2", "--exclusive", "true")
    if not service_is_up:
        eventually(lambda: cluster.show(job.native_id)["JobState"] == "PENDING")
        cluster.run("scontrol", "update", f"JobId={job.native_id}", "StartTime=now+3")
        eventually(lambda: cluster.show(job.native_id)["JobState"] == "FAILED")
        assert "started this job again unasked" in lines(tmp_path / "log")[-1]
        service.start()
    ended = service.client.wait(job.id, 60)
    assert (ended.outcome, len(lines(tmp_path / "runs"))) == (outcome, 1), ended.reason
    assert lines(tmp_path / "log")[0] == "began"
    eventually(lambda: not cluster.run("squeue", "--noheader", f"--jobs={job.native_id}"))


def test_an_array_that_slurm_cannot_number_reaches_no_other_job(service, cluster, tmp_path):
    body = """\
mkdir running || echo "over its throttle"
echo $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_JOB_ID
scontrol requeue ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID 2>/dev/null && echo "it reached a job"
sleep 0.5; rmdir running"""
    sweep = service.run(script(tmp_path, "--array=5000-5002%1", body))
    seen = [service.client.output(member).decode().split() for member in sweep.member_ids]
    stand_in = str(4_230_000_000 + sweep.id)
    assert seen == [[str(index), stand_in] for index in range(5000, 5003)]
    assert (tmp_path / f"slurm-{stand_in}_5001.out").exists()


@pytest.mark.parametrize(("values", "printed"), [([3, 7], "3 3 7 2"), ([7], "7 7 7 1")])
def test_some_members_of_an_array_again(service, tmp_path, values, printed):
    body = "echo " + " ".join(f"$SLURM_ARRAY_TASK_{n}" for n in ("ID", "MIN", "MAX", "COUNT"))
    job = script(tmp_path, "--array=1-9", body, sweep={"SLURM_ARRAY_TASK_ID": values})
    member = service.client.get(service.run(job).member_ids[0])
    assert member.native_id.endswith(f"_{values[0]}")
    assert lines(tmp_path / f"slurm-{member.native_id}.out") == [printed]


def test_a_command_has_the_reason_for_its_kill_in_its_log(service):
    hoard = 'BEGIN { s = 1; while (length(s) < 3e8) s = s s; system("sleep 300") }'
    job = Job("awk", [hoard], resources=Resources(memory="100M"), clean_environment=True)
    ended = service.run(job)
    assert ended.outcome == "out_of_memory"
    assert b"exceeded memory limit" in service.client.output(ended.id, "stderr")


def test_what_slurm_says_of_a_step_is_no_verdict_on_the_job(service, tmp_path):
    said = "slurmstepd: error: StepId=$SLURM_JOB_ID.0 exceeded memory limit (9 > 1), being killed"
    assert service.run(script(tmp_path, "-n 1", f'echo "{said}"; exit 3')).outcome == "exit_nonzero"


@pytest.mark.parametrize(("name", "outcome"), [("test", "succeeded"), ("other", "rejected")])
def test_a_script_may_name_only_its_own_cluster(service, tmp_path, name, outcome):
    assert service.run(script(tmp_path, f"-M {name}", "true")).outcome == outcome


def test_slurm_never_has_the_submitters_variables_or_the_services(service, cluster, gate):
    variables = {"KEY": "s3cret-of-the-shell", "PATH": "/usr/bin:/bin", "SBATCH_WCKEY": ""}
    shell = Surroundings(account=Login.current().user, variables=pack_variables(variables))
    job = service.client.submit(gate.job('echo "$KEY$LD_LIBRARY_PATH"', surroundings=shell))
    gate.wait_for_start()
    kept = [p for part in ("state", "spool") for p in (cluster.directory / part).rglob("*")]
    contents = [path.read_bytes() for path in kept if path.name in ("environment", "script")]
    assert contents
    assert not any(b"s3cret" in content for content in contents)
    gate.open()
    service.client.wait(job.id, 60)
    assert service.client.output(job.id) == b"s3cret-of-the-shell\n"


def test_a_script_from_elsewhere_can_submit_itself_again(service, cluster, tmp_path):
    body = """\
echo >>runs
self=$(scontrol show job $SLURM_JOB_ID | sed -n 's/ *Command=//p')
[ $(wc -l <runs) = 2 ] || sbatch --wait $self"""
    assert service.run(script(tmp_path, "-J again", body)).outcome == "succeeded"
    assert len(lines(tmp_path / "runs")) == 2


def test_the_queue_and_the_accounts_keep_the_tag_in_either_format(service, cluster, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    old = cluster.run(
        "sbatch", "--parsable", "-o", os.devnull, "-J", "a.bg0f", "--wrap=true"
    ).strip()
    new = service.run(sh("true", name="its own name"))
    assert cluster.show(new.native_id)["JobName"] == "its"
    with service.store() as store:
        tags = {old: "bg0f", new.native_id: store.jobs.get([new.id])[new.id].tag}
    account, backend = Login.current().user, open_driver("slurm", {})
    handles = [
        Handle(tag=t, native_id=n, account=account, directory=Path()) for n, t in tags.items()
    ]
    assert {r.native_id: r.tag for r in backend.find(handles)} == tags
    (commands := service.root / "forgetful").mkdir()
    (commands / "squeue").symlink_to(shutil.which("true"))
    (commands / "sacct").symlink_to(shutil.which("sacct"))
    forgetful = open_driver("slurm", {"commands": str(commands)})
    eventually(lambda: {r.native_id: r.tag for r in forgetful.poll(handles)} == tags)


def test_a_renamed_job_of_format_1_is_known_by_its_directory(cluster, monkeypatch, tmp_path):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    native_id = cluster.run("sbatch", "--parsable", "-H", "-D", tmp_path, "--wrap=true").strip()
    ours = Handle(tag="bg1f", native_id=native_id, account=Login.current().user, directory=tmp_path)
    assert [report.tag for report in open_driver("slurm", {}).find([ours])] == ["bg1f"]
    cluster.run("scancel", native_id)


@pytest.mark.parametrize("directives", [None, "--array=5000-5005"], ids=["command", "in pieces"])
def test_a_requeue_just_before_the_exit_counts(service, cluster, tmp_path, directives):
    body = '[ "$SLURM_RESTART_COUNT" ] && exit 3; exec scontrol requeue $SLURM_JOB_ID'
    job = script(tmp_path, directives, body) if directives else sh(body, sweep={"i": "1..6"})
    sweep = service.client.submit(job)
    for member in sweep.member_ids:
        native_id = service.reach(member, "Requeued", "Queued", "Executing").native_id
        eventually(lambda n=native_id: cluster.show(n)["Reason"] == "BeginTime")
        cluster.run("scontrol", "update", f"JobId={native_id}", "StartTime=now+2")
    service.client.wait(sweep.id, 100)
    assert [service.client.get(member).exit_code for member in sweep.member_ids] == [3] * 6


def test_only_a_script_asks_for_a_requeue_by_its_status(service, tmp_path):
    shell = Surroundings(account=Login.current().user)
    ended = service.run(sh('echo >>"$1"; exit 42', tmp_path / "runs", surroundings=shell))
    assert (ended.exit_code, len(lines(tmp_path / "runs"))) == (42, 1)


def test_a_member_that_is_submitted_again_keeps_to_the_throttle(service, tmp_path):
    body = """\
mkdir running || echo over >>runs
echo $SLURM_ARRAY_TASK_ID >>runs; sleep 2; rmdir running
[ $(wc -l <runs) != 1 ] || exit 75"""
    assert service.run(script(tmp_path, "--array=0-2%1 --requeue", body)).outcome == "succeeded"
    assert lines(tmp_path / "runs") == ["0", "1", "2", "0"]


def test_members_behind_a_throttle_take_no_slots(service, tmp_path):
    body = "until [ -e go ]; do sleep 0.1; done"
    sweep = service.client.submit(script(tmp_path, f"--array=1-{SLOTS}%1", body))
    assert service.reach(sweep.member_ids[-1], "Queued").native_id.endswith(f"_{SLOTS}")
    assert service.run(sh("true"), 30).outcome == "succeeded"
    service.client.wait(service.client.cancel(sweep.id).id, 60)


def test_a_path_that_cannot_be_a_scripts_stalls_nothing(service, tmp_path):
    shell = Surroundings(account=Login.current().user, script_path="/" + "x" * 300)
    assert service.run(script(tmp_path, "-n 1", "true", surroundings=shell)).outcome == "rejected"


def test_a_script_can_requeue_itself_at_its_time_limit(service, cluster, tmp_path):
    body = """\
[ "$SLURM_RESTART_COUNT" ] && exit 3
trap 'scontrol requeue $SLURM_JOB_ID; exit 0' TERM
scontrol update JobId=$SLURM_JOB_ID EndTime=now+2
sleep 300 & wait"""
    job = service.reach(service.client.submit(script(tmp_path, "-t 9", body)).id, "Executing")
    service.reach(job.id, "Requeued", seconds=120)
    cluster.run("scontrol", "update", f"JobId={job.native_id}", "StartTime=now+3", "TimeLimit=9")
    assert service.client.wait(job.id, 60).exit_code == 3


def test_slurms_own_warning_reaches_a_script_that_asks_to_run_again(service, tmp_path):
    body = """\
[ -e warned ] && exit 3
trap 'touch warned; exit 75' USR1
scontrol update JobId=$SLURM_JOB_ID EndTime=now+200
sleep 300 & wait"""
    ended = service.run(script(tmp_path, "-t 9 --signal=B:USR1@300 --requeue", body), 120)
    assert (ended.exit_code, ended.attempts) == (3, 2)


@pytest.mark.parametrize(("name", "outcome"), [("KILL", "signal"), ("TSTP", "succeeded")])
def test_a_signal_that_the_script_cannot_pass_on(service, tmp_path, name, outcome):
    body = f"scancel --batch --signal={name} $SLURM_JOB_ID; sleep 2"
    ended = service.run(script(tmp_path, "-n 1", body), 60)
    assert (ended.outcome, "signal 9" in (ended.reason or "")) == (outcome, name == "KILL")


def test_a_missing_folder_for_the_log_is_made(service, cluster, tmp_path):
    ended = service.run(script(tmp_path, "-o logs/out", "echo here"))
    assert lines(log := tmp_path / "logs/out") == ["here"]
    assert cluster.show(ended.native_id)["StdOut"] == str(log)
