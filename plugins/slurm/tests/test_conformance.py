"""The kit, on a real Slurm."""

import functools
import re

import attrs
import pytest

from besgate.backend import read_seconds
from besgate.testing import BackendSuite, CommandScheduler
from support import eventually, slurm
from support.clusters import kit_scheduler

pytestmark = pytest.mark.slurm


class Slurm(CommandScheduler):
    """Does nothing that an ordinary user of a site's cluster may not."""

    driver = "slurm"
    settings = {"allow_native": ["begin"]}
    overrun = 120  # limits are whole minutes, and checked lazily
    reports_signals = True

    def cancel(self, native_id):
        self.run("scancel", native_id)

    def purge(self, native_id):
        listed = "squeue", "--noheader", "--states=all", f"--jobs={native_id}"
        eventually(lambda: not self.run(*listed, check=False), 900, pause=1)

    def requeue(self, native_id):
        self.run("scontrol", "requeue", native_id)
        eventually(lambda: self.run("squeue", "-h", "-o", "%T", "-j", native_id) == "PENDING\n")
        self.run("scontrol", "update", f"JobId={native_id}", "StartTime=now+3")

    cluster = None

    def lose_waiting_jobs(self):
        if not self.cluster:
            pytest.skip("this would wipe a site's own controller")
        # Only the waiting job's id comes again, or the nodes would take new jobs for old ones.
        config = self.cluster.run("scontrol", "show", "config")
        with (self.cluster.directory / "slurm.conf").open("a") as settings:
            last = int(re.search(r"NEXT_JOB_ID += (\d+)", config)[1]) - 1
            print(f"FirstJobId={last}", file=settings)
        self.cluster.forget_jobs()

    def waiting(self, job):
        return attrs.evolve(job, native={"slurm": {"begin": "now+1hour"}})

    def wall_time(self, native_id):
        return read_seconds(self.run("squeue", "-h", "-o", "%l", f"--jobs={native_id}").strip())


class TestSlurm(BackendSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def scheduler(cls, tmp_path_factory):
        cluster = functools.partial(slurm.cluster, "MinJobAge=5")
        with kit_scheduler(Slurm, tmp_path_factory, cluster) as scheduler:
            yield scheduler
