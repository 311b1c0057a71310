"""The jobs' file system is full, read-only or away, and no result is lost for that."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from besgate.model import BesgateError, Staging
from support import eventually, lines, missing, sh
from support.fixtures import SLURM
from support.monitoring import Metrics, readiness

pytestmark = pytest.mark.slurm


class Disk:
    """A small file system for the jobs' directories."""

    def __init__(self, path):
        self.path, self._elsewhere = path, path.with_name("elsewhere")
        path.mkdir()
        self._elsewhere.mkdir()

    def mount(self, *words):
        subprocess.run(["mount", *words], check=True)

    @contextlib.contextmanager
    def full(self):
        with contextlib.suppress(OSError), (self.path / "filler").open("wb", 0) as filler:
            while filler.write(b"x" * 4096):
                pass
        yield
        (self.path / "filler").unlink()

    @contextlib.contextmanager
    def read_only(self):
        """As a disk that has failed. A remount would be refused, as files are open."""
        self.mount("--bind", "-o", "ro", self.path, self.path)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", self.path], check=True)

    @contextlib.contextmanager
    def away(self):
        """What is left is a directory that looks empty. Jobs that run keep theirs."""
        self.mount("--bind", self._elsewhere, self.path)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", self.path], check=True)
        assert not list(self._elsewhere.iterdir())


@pytest.fixture
def disk(tmp_path):
    if not os.environ.get("BESGATE_CONTAINED"):
        missing("root, to mount a file system under tests/clusters/contained")
    disk = Disk(tmp_path / "disk")
    disk.mount("-t", "tmpfs", "-o", "size=2m", "jobs", disk.path)
    yield disk
    subprocess.run(["umount", "--lazy", disk.path], check=True)


@pytest.fixture
def serve(disk, cluster, start_service):
    tables = {"backends.slurm": SLURM | {"grace": 1}, "jobs.directory": disk.path / "jobs"}
    return lambda: start_service(tables, cluster.environment)


def waits(service, job):
    return eventually(
        lambda: "directory cannot be used" in (service.client.get(job.id).reason or "")
    )


def test_a_full_disk_hides_no_result_and_makes_new_jobs_wait(serve, disk, gate):
    service = serve()
    jobs = [service.client.submit(gate.job(f"exit {code}")) for code in (0, 3)]
    gate.wait_for_start(2)
    with disk.full():
        gate.open()
        ended = [service.client.wait(job.id, 60) for job in jobs]
        waits(service, later := service.client.submit(sh("true")))
    assert [(job.outcome, job.exit_code) for job in ended] == [
        ("succeeded", 0),
        ("exit_nonzero", 3),
    ]
    assert all("was full as it ended" in job.notices[0] for job in ended)
    assert service.client.wait(later.id, 60).outcome == "succeeded"


def test_a_program_does_not_start_without_room_for_its_record(serve, disk, cluster, gate):
    service = serve()
    cluster.run("scontrol", "update", "PartitionName=batch", "State=DOWN")
    try:
        job = service.reach(service.client.submit(gate.job()).id, "Queued")
        (Path(job.directory).with_name("tag.1")).write_text("so that only the record lacks room")
        with disk.full():
            cluster.run("scontrol", "update", "PartitionName=batch", "State=UP")
            job = service.client.wait(job.id, 60)
    finally:
        cluster.run("scontrol", "update", "PartitionName=batch", "State=UP")
    assert (job.outcome, "was full" in job.reason, gate.starts) == ("start_failure", True, 0)


@pytest.mark.parametrize("trouble", ["away", "read_only"])
def test_jobs_wait_for_their_directories(serve, disk, cluster, gate, tmp_path, trouble):
    service = serve()
    target = Staging(file="out", target=(tmp_path / "target").as_uri())
    first = service.client.submit(gate.job(first="echo made >out", staging=[target]))
    second = service.client.submit(sh("true", after_success=[first.id]))
    service.reach(first.id, "Executing")
    gate.wait_for_start()
    with getattr(disk, trouble)():
        new = service.client.submit(sh("true"))
        waits(service, new)
        gate.open()
        waits(service, first)
        eventually(lambda: Metrics(service)("jobs_awaiting_directory") == 2)
        assert readiness(service) == (200, "file_system_outage")
        with pytest.raises(TimeoutError):  # for longer than `grace`
            service.client.wait(first.id, 3)
    ended = [service.client.wait(job.id, 60) for job in (first, second, new)]
    assert [(job.outcome, job.reason) for job in ended] == [("succeeded", None)] * 3
    assert (lines(tmp_path / "target"), gate.starts) == (["made"], 1)
    assert readiness(service) == (200, "ready")


def test_a_job_whose_directory_stays_away_can_be_cancelled(serve, disk, gate):
    service = serve()
    job = service.reach(service.client.submit(gate.job()).id, "Executing")
    with disk.away():
        assert service.client.wait(service.client.cancel(job.id).id, 60).outcome == "cancelled"
        for read in (service.client.output, service.client.files):  # and not as if it had none
            with pytest.raises(BesgateError, match="not mounted"):
                list(read(job.id))
