"""A Slurm that hides each user's jobs from the service's account."""

import pytest

from support import eventually, sh, slurm
from support.clusters import QUICK_POLLS
from support.site import ANN, BEN, SERVICE, Site, directory, gate_of, run_as, running

pytestmark = pytest.mark.site


@pytest.fixture(scope="module")
def cluster():
    directory()
    with slurm.cluster("PrivateData=jobs") as cluster:
        yield cluster


def table(cluster, **settings):
    return {"backends.slurm": QUICK_POLLS | {"environment": cluster.environment, **settings}}


@pytest.mark.parametrize("settings", [{}, {"poll_by_user": False}], ids=["seen", "unsuspected"])
def test_no_job_is_taken_for_lost(cluster, settings):
    # With no grace, a single poll that missed a job would end it.
    with running(table(cluster, grace=0, **settings)) as site:
        gates = {account: gate_of(account) for account in (ANN, BEN)}
        jobs = {name: site.of(name).submit(gate.job("exit 3")) for name, gate in gates.items()}
        for job in jobs.values():
            site.reach(job.id, "Executing")
        unseen = run_as(SERVICE, "squeue", "--noheader", environment=cluster.environment)
        assert (unseen.returncode, unseen.stdout) == (0, "")
        gates[ANN].open()
        assert site.of(ANN).wait(jobs[ANN].id, 120).exit_code == 3
        cluster.run("scancel", site.of(BEN).get(jobs[BEN].id).native_id)
        assert site.of(BEN).wait(jobs[BEN].id, 120).outcome == "cancelled"
        assert [gate.starts for gate in gates.values()] == [1, 1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({}, "Slurm's PrivateData includes jobs"), ({"poll_by_user": False}, "the service's account")],
)
def test_doctor_says_so(cluster, settings, cause):
    examined = Site(table(cluster, **settings)).doctor(ANN)
    assert examined.returncode == 0, examined.stdout + examined.stderr
    assert f"polled user by user, as {cause}" in examined.stdout


def test_one_users_backlog_does_not_keep_anothers_first_job_out(cluster):
    with running(table(cluster, slots=2)) as site:
        gate = gate_of(ANN)
        backlog = [site.of(ANN).submit(gate.job()) for _ in range(5)]
        gate.wait_for_start(2)
        first = site.of(BEN).submit(sh("true"))
        eventually(lambda: site.of(BEN).get(first.id).outcome == "succeeded")
        assert [site.of(ANN).get(job.id).native_id for job in backlog[2:]] == [None] * 3
