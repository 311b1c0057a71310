"""The kit, on a task-spooler server of the tests' own."""

import os
from typing import ClassVar

import attrs
import pytest

from besgate import Resources
from besgate.testing import BackendSuite, CommandScheduler, eventually

SLOTS = 8


class Spooler(CommandScheduler):
    driver = "spooler"
    settings: ClassVar = {"min_poll_interval": 0.1, "max_poll_interval": 0.5, "grace": 2}

    def cancel(self, native_id):
        self.run("tsp", "-r" if self.state(native_id) == "queued" else "-k", native_id)

    def purge(self, native_id):
        eventually(lambda: self.state(native_id) != "running")
        self.run("tsp", "-C")

    def waiting(self, job):
        return attrs.evolve(job, resources=Resources(cpus=SLOTS))  # and one is always taken

    def refused(self, job):
        return attrs.evolve(job, resources=Resources(cpus=SLOTS + 1))

    def state(self, native_id):
        return self.run("tsp", "-s", native_id, check=False).strip()


class TestSpooler(BackendSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def scheduler(cls, tmp_path_factory):
        directory = tmp_path_factory.mktemp("tsp")
        variables = {"TS_SOCKET": f"{directory}/socket", "TMPDIR": str(directory)}
        spooler = Spooler(directory, {"environment": variables})
        spooler.run("tsp", "-S", str(SLOTS))
        spooler.run("tsp", "tail", f"--pid={os.getpid()}", "-f", "/dev/null")  # takes one slot
        yield spooler
        spooler.run("tsp", "-K")

    def test_of_several_copies_one_runs_and_is_followed(self, rig):
        """No copy knows its id, and the one that besgate knows of is not the one that runs."""
        (job,) = rig.waiting()
        handle, tsp = rig.handle(job), rig.scheduler
        copy = "tsp", "-L", f"copy.{handle.tag}", "/bin/sh", str(handle.directory / "job.1.sh")
        winner = tsp.run(*copy).strip()
        rig.gate.wait_for_start()
        loser = tsp.run(*copy).strip()
        eventually(lambda: tsp.state(loser) == "finished")
        tsp.cancel(job.native_id)
        eventually(lambda: rig.client.get(job.id).native_id == winner)
        rig.gate.open()
        assert (rig.ended(job).outcome, rig.gate.starts) == ("succeeded", 1)
