"""A job whose owner may no longer run jobs is not called ended while Slurm runs it."""

import subprocess

import pytest

from besgate.model import NotAuthorized
from support import eventually, slurm
from support.clusters import QUICK_POLLS
from support.site import SERVICE, directory, gate_of, running

pytestmark = pytest.mark.site

LEAVER = "bg-quitter"
"""No other test uses it, as they run beside this one."""


@pytest.mark.parametrize("may_cancel", [False, True], ids=["no operator", "operator"])
def test_a_cancel_is_carried_out_or_says_why_not(may_cancel):
    directory()
    with slurm.cluster(accounting=may_cancel) as cluster:
        if may_cancel:
            cluster.run("sacctmgr", "-i", "add", "user", SERVICE, "account=root", "admin=operator")
        tables = {"backends.slurm": QUICK_POLLS | {"environment": cluster.environment, "grace": 0}}
        with running(tables | {"site.recheck_interval": 0.2}) as site:
            gate = gate_of(LEAVER)
            job = site.reach(site.of(LEAVER).submit(gate.job()).id, "Executing")
            subprocess.run(["gpasswd", "--delete", LEAVER, "bg-users"], check=True)
            try:
                with pytest.raises(NotAuthorized):
                    eventually(lambda: not site.of(LEAVER).info())
                site.client.cancel(job.id)
                if not may_cancel:
                    eventually(lambda: "not in the group" in (site.client.get(job.id).reason or ""))
                    assert site.client.get(job.id).state == "Running"
                    assert cluster.show(job.native_id)["JobState"] == "RUNNING"
                    cluster.run("scancel", job.native_id)
                assert site.client.wait(job.id, 60).outcome == "cancelled"
                assert cluster.show(job.native_id)["JobState"] == "CANCELLED"
            finally:
                subprocess.run(["gpasswd", "--add", LEAVER, "bg-users"], check=True)
