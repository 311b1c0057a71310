"""On a real Slurm, jobs that cannot start keep out none that can."""

import os

import pytest

from besgate import Client, Job, Resources
from support import eventually, lines, sh, slurm
from support.fixtures import SLURM

pytestmark = pytest.mark.slurm

FULL_SIZE = bool(os.environ.get("ALL_FAULTS"))
SLOTS, MEMBERS = (5000, 6000) if FULL_SIZE else (40, 48)


@pytest.fixture(scope="module")
def cluster():
    settings = "PartitionName=blocked Nodes=ALL State=DOWN", "AccountingStorageEnforce=limits"
    with slurm.cluster(*settings, accounting=True) as cluster:
        yield cluster


@pytest.fixture
def service(cluster, start_service):
    table = SLURM if FULL_SIZE else SLURM | {"slots": SLOTS}
    return start_service({"backends.slurm": table}, cluster.environment)


def queued(cluster):
    return len(cluster.run("squeue", "--noheader", "--array", "--format=%i").split())


@pytest.mark.parametrize(
    "stuck",
    [
        {"resources": Resources(queue="blocked")},
        {"native": {"slurm": {"begin": "now+1days"}}},
    ],
    ids=["in a blocked partition", "in the same partition"],
)
def test_a_sweep_that_cannot_start_holds_up_no_other_job(service, cluster, gate, stuck):
    owner, other = service.client, Client(service.url, service.add_user("other"))
    sweep = owner.submit(Job("true", sweep={"i": f"1..{MEMBERS}"}, **stuck))
    last = sweep.member_ids[-1]
    eventually(lambda: queued(cluster) == SLOTS / 2, 120)
    eventually(lambda: "their share" in (owner.get(last).reason or ""))
    jobs = [client.submit(gate.job()) for client in (owner, other) for _ in range(5)]
    gate.wait_for_start(len(jobs))
    assert queued(cluster) == SLOTS / 2 + len(jobs)
    assert "their share" in service.cli("status", sweep.id).stdout
    assert "their share" in next(j for j in owner.jobs() if j.id == sweep.id).reason
    gate.open()
    assert {owner.wait(job.id, 60).outcome for job in jobs} == {"succeeded"}
    owner.wait(owner.cancel(sweep.id).id, 300)
    eventually(lambda: not queued(cluster))


def test_the_value_of_an_option_sets_a_job_apart(service, cluster):
    def beginning(when, **fields):
        return Job("true", native={"slurm": {"begin": when}}, **fields)

    sweep = service.client.submit(beginning("now+1days", sweep={"i": f"1..{MEMBERS}"}))
    eventually(lambda: queued(cluster) == SLOTS / 2, 120)
    assert service.run(beginning("now"), 60).outcome == "succeeded"
    service.client.wait(service.client.cancel(sweep.id).id, 300)
    eventually(lambda: not queued(cluster))


def test_a_job_that_waits_for_others_by_name_does_not_overtake_them(service):
    client, blocked = service.client, Resources(queue="blocked")
    backlog = client.submit(Job("true", sweep={"i": f"1..{MEMBERS}"}, resources=blocked))
    last = client.submit(Job("true", native={"slurm": {"dependency": "singleton"}}))
    eventually(lambda: "earlier jobs" in (client.get(last.id).reason or ""))
    client.cancel(backlog.id)
    assert client.wait(last.id, 120).outcome == "succeeded"


def test_a_limit_in_one_partition_holds_up_no_job_for_another(service, cluster):
    limit = ("root", "account=root", "partition=blocked", "MaxSubmitJobs=2")
    cluster.run("sacctmgr", "-i", "add", "user", *limit)
    eventually(lambda: "MaxSubmitJobs=2(" in cluster.run("scontrol", "show", "assoc_mgr"))
    client, blocked = service.client, sh("true", resources=Resources(queue="blocked"))
    jobs = [client.submit(blocked) for _ in range(20)]
    eventually(lambda: "MaxSubmit" in (client.get(jobs[-1].id).reason or ""))
    assert service.run(sh("true"), 30).outcome == "succeeded"
    service.cancel_all()


def test_a_member_that_runs_again_does_not_wait_for_its_arrays_last(service, tmp_path):
    text = """#!/bin/sh
#SBATCH --array=0-2%2 --requeue
echo $SLURM_ARRAY_TASK_ID >>runs
case $SLURM_ARRAY_TASK_ID in
    0) mkdir once && exit 75; touch again ;;
    1) until [ -e again ]; do sleep 0.1; done ;;
esac"""
    job = Job(script=text, submit_directory=str(tmp_path), clean_environment=True)
    assert service.run(job, 60).outcome == "succeeded"
    assert lines(tmp_path / "runs")[2:] == ["2", "0"]
