"""The backend on a real Slurm that is in good health."""

import pytest

from besgate import Resources, Staging
from besgate.backend import open_driver
from besgate.model import Allowance, UnsupportedFeature
from support import eventually, servers, sh
from support.fixtures import SLURM
from support.soap import Soap

pytestmark = pytest.mark.slurm

GIB = 2**30
HELD = {"slurm": {"hold": ""}}


@pytest.fixture
def service(slurm_service):
    return slurm_service


@pytest.mark.parametrize(
    ("wanted", "granted"),
    [
        ({"cpus": 12}, {"NumCPUs": "12", "NumNodes": "1"}),
        ({"cpus": 20, "tasks": 20}, {"NumCPUs": "20", "NumNodes": "2"}),
        ({"cpus": 6, "cpus_per_node": 3}, {"NumCPUs": "6", "NumNodes": "2"}),
        ({"nodes": 2, "cpus_per_node": 3}, {"NumCPUs": "6", "NumNodes": "2"}),
        ({"cpus_per_node": 3}, {"NumCPUs": "3", "NumNodes": "1"}),
        ({"tasks": 2, "cpus": 6}, {"NumTasks": "2", "CPUs/Task": "3"}),
        ({"tasks": 3, "cpus_per_task": 2}, {"NumCPUs": "6", "NumTasks": "3"}),
        ({"memory": GIB + 1}, {"MinMemoryNode": "1025M"}),
        ({"memory": 4 * GIB, "nodes": 2}, {"MinMemoryNode": "2G"}),
        ({"memory": 4 * GIB, "tasks": 4}, {"MinMemoryCPU": "1G"}),
        ({"memory_per_cpu": GIB}, {"MinMemoryCPU": "1G"}),
        ({"wall_time": 61, "queue": "batch"}, {"TimeLimit": "00:02:00", "Partition": "batch"}),
        ({"project": "grant 7"}, {"Account": "grant"}),
        ({"gpus_per_node": 2}, {"TresPerNode": "gres/gpu:2"}),
        ({"exclusive": True}, {"NumCPUs": "16", "OverSubscribe": "NO"}),
        ({"hosts": ["n2", "elsewhere"], "operating_system": "LINUX"}, {"NodeList": "n2"}),
    ],
    ids=",".join,
)
def test_slurm_grants_what_was_asked_for(service, cluster, wanted, granted):
    job = service.run(sh("true", resources=Resources(**wanted)))
    assert job.outcome == "succeeded", job.reason
    shown = cluster.show(job.native_id)
    shown["TresPerNode"] = shown.get("TresPerNode", "").replace("gres:", "gres/")  # as in 22.05
    assert {key: shown.get(key) for key in granted} == granted


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ({"queue": "nosuchqueue"}, "nosuchqueue"),
        ({"memory": 2**45}, "not available"),
        ({"cpus": 20}, "not available"),
        ({"constraint": "nosuchfeature"}, "Invalid feature"),
        ({"gpus_per_node": 1, "gpu_type": "nosuchtype"}, "not available"),
        ({"disk": GIB}, "not available"),
    ],
    ids=str,
)
def test_a_refusal_fails_the_job_in_slurms_words(service, wanted, said):
    refused = service.client.submit(sh("true", resources=Resources(**wanted)))
    assert service.run(sh("true")).outcome == "succeeded"
    job = service.client.wait(refused.id, 60)
    assert (job.state, job.outcome, job.attempts) == ("Failed", "rejected", 1)
    assert said in job.reason
    assert [state for state, _ in service.history(job.id)] == ["Pending", "Running", "Failed"]


def test_a_hold_shows_and_so_does_its_release(service, cluster):
    native = {"slurm": {"hold": "", "comment": "--wrap=$(id)"}}
    held = service.reach(service.client.submit(sh("true", native=native)).id, "Held")
    assert (held.state, held.reason) == ("Pending", "JobHeldUser")
    assert cluster.show(held.native_id)["Comment"] == "--wrap=$(id)"
    cluster.run("scontrol", "release", held.native_id)
    assert service.client.wait(held.id, 60).outcome == "succeeded"


def test_a_suspension_shows(service, cluster, gate):
    job = service.reach(service.client.submit(gate.job()).id, "Executing")
    gate.wait_for_start()
    cluster.run("scontrol", "suspend", job.native_id)
    assert service.reach(job.id, "Suspended").state == "Running"
    cluster.run("scontrol", "resume", job.native_id)
    gate.open()
    assert service.client.wait(job.id, 60).outcome == "succeeded"


def test_a_job_that_cannot_start_yet_says_why_and_leaves_slurm_when_cancelled(service, cluster):
    job = service.client.submit(sh("true", name="later", native=HELD))
    native_id = service.reach(job.id, "Held").native_id
    cluster.run("scontrol", "update", f"JobId={native_id}", "StartTime=now+1hour")
    cluster.run("scontrol", "release", native_id)
    eventually(lambda: service.client.get(job.id).reason == "BeginTime")
    service.client.cancel(job.id)
    assert service.client.wait(job.id, 60).state == "Cancelled"
    assert cluster.live("later") == []


@pytest.mark.parametrize("substate", ["Held", "Executing"])
def test_a_cancel_behind_our_back_is_no_success(service, cluster, gate, substate):
    job = gate.job(first="trap 'exit 0' TERM", native=HELD if substate == "Held" else {})
    job = service.reach(service.client.submit(job).id, substate)
    cluster.run("scancel", job.native_id)
    ended = service.client.wait(job.id, 60)
    assert (ended.state, ended.cancel_requested) == ("Cancelled", False)
    assert "says" in ended.reason


def test_a_rerunnable_job_is_followed_through_a_requeue(service, cluster, gate):
    with servers.scripted() as web:
        staging = [Staging("result", target=f"{web.url}/result")]
        job = gate.job(
            "exit 4", first="echo start | tee -a result", rerunnable=True, staging=staging
        )
        job = service.reach(service.client.submit(job).id, "Executing")
        gate.wait_for_start()
        release = cluster.requeue(job.native_id)
        assert service.reach(job.id, "Requeued").state == "Running"
        gate.open()
        release()
        ended = service.client.wait(job.id, 100)
    assert (web.hits["/result"], web.answers["/result"]) == (1, b"start\nstart\n")
    assert (ended.exit_code, ended.native_id, ended.attempts) == (4, job.native_id, 1)
    assert service.client.output(job.id) == b"start\nstart\n"


def test_a_job_that_waits_to_run_again_on_request_has_not_succeeded(service, cluster, gate):
    job = service.client.submit(gate.job(first="trap 'exit 0' TERM"))
    job = service.reach(job.id, "Executing")
    gate.wait_for_start()
    cluster.requeue(job.native_id)
    service.reach(job.id, "Requeued")
    cluster.run("scancel", job.native_id)
    ended = service.client.wait(job.id, 100)
    assert (ended.outcome, ended.exit_code, gate.starts) == ("cancelled", None, 1)


def test_a_requeue_does_not_revive_a_job_that_has_ended(service, cluster, gate):
    gate.open()
    job = service.run(gate.job(rerunnable=True))
    cluster.requeue(job.native_id)()
    eventually(lambda: cluster.show(job.native_id)["JobState"] == "FAILED", 100)
    assert (service.client.get(job.id), gate.starts) == (job, 1)


def test_an_ended_job_that_is_back_and_held_is_cancelled(start_service, cluster):
    tables = {"backends.slurm": SLURM | {"inventory_interval": 1}}
    service = start_service(tables, cluster.environment)
    job = service.run(sh("true"))
    service.stop()
    cluster.run("scontrol", "requeuehold", job.native_id)
    service.start()
    eventually(lambda: cluster.show(job.native_id)["JobState"] == "CANCELLED")
    assert service.client.get(job.id) == job


def test_other_peoples_job_names_cannot_confuse_the_poll(service, cluster, gate):
    job = service.reach(service.client.submit(gate.job()).id, "Executing")
    name = cluster.show(job.native_id)["StdIn"]
    forged = f"x|\n{job.native_id}|COMPLETED|0|None|n1|{name}|\n"
    other = cluster.run("sbatch", "--parsable", "--hold", f"--job-name={forged}", "--wrap=true")
    assert service.run(sh("true")).outcome == "succeeded"
    assert service.client.get(job.id).state == "Running"
    cluster.run("scancel", other.strip())


@pytest.mark.parametrize(
    ("native", "cause"),
    [
        ({"slurm": {"mail-user": "x"}}, "not among the native options"),
        ({"slurm": {"nodes": "2"}}, "besgate's to set"),
        ({"sge": {"hold": ""}}, "is for sge"),
    ],
)
def test_native_options_pass_only_where_the_site_allows(service, native, cause):
    with pytest.raises(UnsupportedFeature, match=cause):
        service.client.submit(sh("true", native=native))


def test_nodes_and_queues_are_the_real_ones(service):
    nodes = [(n.name, n.cpus, n.memory, n.gpus, n.online, n.queues) for n in service.client.nodes()]
    assert nodes == [(name, 16, 16 * GIB, 2, True, ("batch",)) for name in ("n1", "n2")]
    assert [(q.name, q.default, q.nodes) for q in service.client.queues()] == [("batch", True, 2)]
    attributes = Soap(service).attributes()
    assert attributes.texts("//bes:ContainedResource/bes:ResourceName") == ["n1", "n2"]
    assert attributes.texts("//jsdl:OperatingSystemName") == ["LINUX", "LINUX"]


def test_without_accounting_the_partition_decides(service, cluster):
    assert [(q.allowed, q.allowances) for q in service.client.queues()] == [(True, (Allowance(),))]
    backend = open_driver("slurm", {"environment": cluster.environment})
    limits = "AllowGroups=daemon", "AllowAccounts=grant", "MaxTime=10", "MaxNodes=1"
    cluster.run("scontrol", "create", "PartitionName=few", *limits)
    try:
        rules = backend.access_rules()
    finally:
        cluster.run("scontrol", "delete", "PartitionName=few")
    granted = Allowance(project="grant", max_wall_time=600, max_nodes=1)
    assert backend.allowances(rules, "ann", ["ann", "daemon"])["few"] == [granted]
    assert backend.allowances(rules, "ben", ["ben"])["few"] == []


def test_a_job_that_waits_for_resources_says_so(service, gate):
    whole = Resources(nodes=2, exclusive=True)
    first = service.client.submit(gate.job(resources=whole))
    service.reach(first.id, "Executing")
    second = service.client.submit(sh("true", resources=whole))
    eventually(lambda: service.client.get(second.id).reason == "Resources")
    service.client.cancel(second.id)
    gate.open()
    service.client.wait(first.id, 60)
