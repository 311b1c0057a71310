"""Arrays, reruns, operators' actions and counted resources, on a real Slurm."""

import attrs
import pytest

from besgate import Change, Resources
from besgate.model import NotAuthorized, UnsupportedFeature
from support import Gate, eventually, sh, slurm
from support.fixtures import SLURM
from support.service import Service

pytestmark = pytest.mark.slurm

LATER = {"slurm": {"begin": "now+1hour"}}
PREEMPTION = (
    *("PreemptType=preempt/partition_prio", "PreemptMode=CANCEL"),
    "PartitionName=urgent Nodes=ALL PriorityTier=9 State=UP",
)


@pytest.fixture(scope="module")
def cluster():
    with slurm.cluster("MaxArraySize=9", *PREEMPTION) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return slurm.Wrappers(tmp_path_factory.mktemp("control") / "bin")


@pytest.fixture(scope="module")
def serving(cluster, commands):
    table = SLURM | {
        "commands": str(commands.directory),
        "allow_native": ["begin"],
        "named_resources": {"seat": {"licenses": "demo:{}"}, "note": {"comment": "note={}"}},
    }
    coalescing = table | {"driver": "slurm", "coalesce": True, "routed": False}
    tables = {"backends.slurm": table, "backends.coalescing": coalescing, "jobs.max_reruns": 1}
    service = Service(commands.directory.parent, tables, cluster.environment).start()
    yield service
    service.close()
    assert "Traceback" not in service.log


@pytest.fixture
def service(serving):
    yield serving
    serving.cancel_all()


def running(service, gate, count=1, **fields):
    job = service.client.submit(gate.job(**fields))
    gate.wait_for_start(count)
    return service.reach(job.id, "Executing")


def test_a_sweep_is_split_at_slurms_limit_and_controlled_in_few_calls(service, cluster, commands):
    client, before = service.client, commands.calls("sbatch")
    sweep = client.submit(sh("true", name="split", native=LATER, sweep={"i": "1..32"}))
    members = [service.reach(member, "Queued") for member in sweep.member_ids]
    assert len({member.native_id.partition("_")[0] for member in members}) == 4
    assert commands.calls("sbatch") - before == 2 + 4  # 32 and 16 are refused

    def states():
        return cluster.run("squeue", "--array", "--noheader", "--format=%r").split()

    client.hold(members[3].id)
    assert states().count("JobHeldUser") == 1
    (calls := commands.directory / "calls").write_text("")
    assert client.control("hold", [sweep.id])[0].error is None
    assert (states(), calls.read_text().split().count("scontrol")) == (["JobHeldUser"] * 32, 1)
    client.wait(client.cancel(members[8].id).id, 60)
    eventually(lambda: len(states()) == 31)
    assert client.wait(client.cancel(sweep.id).id, 60).members["Cancelled"] == 32
    eventually(lambda: not states())
    assert commands.calls("scancel") <= 4


def test_a_sweep_that_slurm_refuses_fails_in_few_calls(service, commands):
    before = commands.calls("sbatch")
    sweep = service.run(sh("true", resources=Resources(queue="none"), sweep={"i": "1..64"}))
    assert (sweep.outcome, sweep.members["Failed"]) == ("rejected", 64)
    assert commands.calls("sbatch") - before < 32


def test_queue_and_priority_change(service, cluster):
    job = service.reach(service.client.submit(sh("true", native=LATER)).id, "Queued")
    service.client.modify(job.id, Change(resources=Resources(queue="urgent", priority=-7)))
    shown = cluster.show(service.reach(job.id, "Queued").native_id)  # Slurm may need it anew
    assert (shown["Partition"], shown["Nice"], shown["JobState"]) == ("urgent", "7", "PENDING")
    with pytest.raises(UnsupportedFeature, match="lowered only"):
        service.client.modify(job.id, Change(resources=Resources(priority=1)))


def test_a_job_that_has_moved_can_have_its_wall_time_changed(service, cluster, gate):
    job = running(service, gate, resources=Resources(wall_time=600))
    service.client.requeue(job.id, Change(elsewhere=True))
    gate.wait_for_start(2)
    moved = service.reach(job.id, "Executing")
    service.client.modify(job.id, Change(resources=Resources(wall_time=300)))
    assert (moved.hosts != job.hosts, cluster.show(moved.native_id)["TimeLimit"]) == (
        True,
        "00:05:00",
    )


def test_a_sweep_that_is_purged_while_it_waits_to_be_sent(service, commands):
    client, go = service.client, commands.directory / "go"
    commands.wrap("sbatch", f"touch waiting; until [ -e {go} ]; do sleep 0.05; done; real")
    try:
        single, sweep = client.submit_all([sh("true"), sh("true", sweep={"i": "1..2"})])
        eventually((commands.directory / "waiting").exists)
        client.purge(client.wait(client.cancel(sweep.id).id, 60).id)
    finally:
        go.touch()
        commands.restore("sbatch")
    assert client.wait(single.id, 60).outcome == "succeeded"
    assert "the engine has ended" not in service.log


def test_what_slurm_keeps_for_operators_needs_the_admin_role(service, cluster, gate):
    user = service.client_for(service.add_user("plain"))
    job = user.submit(gate.job(resources=Resources(wall_time=600)))
    job = service.reach(job.id, "Executing")
    with pytest.raises(NotAuthorized, match="only an administrator may suspend"):
        user.suspend(job.id)
    with pytest.raises(NotAuthorized, match="more time"):
        user.modify(job.id, Change(resources=Resources(wall_time=1200)))
    user.modify(job.id, Change(resources=Resources(wall_time=300)))
    shown = cluster.show(job.native_id)
    assert (shown["JobState"], shown["TimeLimit"]) == ("RUNNING", "00:05:00")


@pytest.mark.parametrize(
    "wanted",
    [
        Resources(gpus_per_node=2, hosts=["n1"]),
        Resources(licences={"demo": 2}),
        Resources(named={"seat": "2"}),
    ],
    ids=["gpus", "licences", "named"],
)
def test_slurm_counts_it(service, gate, wanted):
    running(service, gate, resources=wanted)
    second = service.client.submit(sh("echo $CUDA_VISIBLE_DEVICES", resources=wanted))
    awaited = "Resources" if wanted.gpus_per_node else "Licenses"
    eventually(lambda: service.client.get(second.id).reason == awaited)
    gate.open()
    assert service.client.wait(second.id, 60).outcome == "succeeded"
    assert service.client.output(second.id) == (b"0,1\n" if wanted.gpus_per_node else b"\n")


def test_only_a_rerunnable_job_runs_again_after_preemption(service, tmp_path):
    gates, on_n1 = [Gate(tmp_path, name) for name in "ab"], Resources(hosts=["n1"])
    plain = running(service, gates[0], resources=on_n1)
    again = running(service, gates[1], resources=on_n1, rerunnable=True)
    urgent = sh("true", resources=attrs.evolve(on_n1, queue="urgent", cpus_per_node=16))
    service.run(urgent)
    gates[1].wait_for_start(2)
    assert (service.client.wait(plain.id, 60).outcome, gates[0].starts) == ("preempted", 1)
    assert ("Running", "Requeued") in service.history(again.id)
    service.run(urgent)
    assert (service.client.wait(again.id, 60).outcome, gates[1].starts) == ("preempted", 2)


def test_slurms_own_restarts_are_bounded_too(service, cluster, gate):
    job = running(service, gate, rerunnable=True)

    def fail_its_node():
        node = cluster.show(job.native_id)["NodeList"]
        cluster.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
        eventually(lambda: cluster.show(job.native_id)["JobState"] == "PENDING")
        eventually(lambda: "DOWN" not in cluster.run("scontrol", "show", "node", node))
        cluster.run("scontrol", "update", f"JobId={job.native_id}", "StartTime=now+3")

    cluster.requeue(job.native_id)()  # which is on request, and so is not counted
    gate.wait_for_start(2)
    fail_its_node()
    gate.wait_for_start(3)
    fail_its_node()
    ended = service.client.wait(job.id, 100)
    assert (ended.state, gate.starts) == ("Failed", 3)
    assert (ended.outcome, ended.exit_code) == ("node_failure", None)


def test_a_job_that_is_requeued_and_held_can_be_released(service, cluster, gate):
    job = running(service, gate, rerunnable=True)
    cluster.run("scontrol", "requeuehold", job.native_id)
    assert service.reach(job.id, "Held").waits_for == ("release",)
    service.client.release(job.id)
    cluster.run("scontrol", "update", f"JobId={job.native_id}", "StartTime=now+3")
    gate.open()
    assert (service.client.wait(job.id, 60).outcome, gate.starts) == ("succeeded", 2)


def test_a_rerunnable_job_runs_again_after_its_node_has_failed(service, cluster, gate):
    job = running(service, gate, rerunnable=True)
    cluster.run("scontrol", "update", f"JobId={job.native_id}", "Requeue=0")  # so it is up to us
    cluster.run("scontrol", "update", f"NodeName={job.hosts[0]}", "State=DOWN", "Reason=test")
    gate.wait_for_start(2)
    gate.open()
    ended = service.client.wait(job.id, 60)
    assert (ended.outcome, ended.attempts) == ("succeeded", 2)


def test_separate_jobs_that_wait_together_are_coalesced(service, commands, tmp_path):
    def submit(word, **fields):
        return service.client.submit(sh('printf %s "$1"', word, backend="coalescing", **fields))

    commands.wrap(
        "sbatch", f"touch {tmp_path}/in; until [ -e {tmp_path}/go ]; do sleep .1; done; real"
    )
    try:
        first = submit("first")
        eventually((tmp_path / "in").exists)
        alike = {word: submit(word) for word in ("a", "b", "c")}
        other = submit("other", resources=Resources(wall_time=600))
    finally:
        (tmp_path / "go").touch()
        commands.restore("sbatch")
    jobs = {**alike, "first": first, "other": other}
    ids = {word: service.client.wait(job.id, 60).native_id for word, job in jobs.items()}
    array = ids["a"].partition("_")[0]
    assert [ids[word] for word in alike] == [f"{array}_{index}" for index in (1, 2, 3)]
    assert (ids["first"].isdecimal(), ids["other"].isdecimal()) == (True, True)
    service.client.purge(jobs.pop("a").id)
    assert [service.client.output(job.id).decode() for job in jobs.values()] == list(jobs)
