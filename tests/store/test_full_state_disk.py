"""When a job fills the disk of the service's state, there is a way out through besgate."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from besgate.model import ServiceUnavailable
from support import eventually, missing, sh
from support.fixtures import LOCAL
from support.service import BESGATE, Service

pytestmark = pytest.mark.own_service

FILL = "cat /dev/zero >>big 2>/dev/null"


class OnSmallDisk(Service):
    """Its state is in a mount namespace of its own, which the test sees through /proc."""

    def __init__(self, root, holder):
        super().__init__(root, {"backends.local": LOCAL})
        self._own_state = root / "disk/state"
        self.state = Path(f"/proc/{holder}/root{self._own_state}")
        self._besgate = ("nsenter", f"--target={holder}", "--mount", *BESGATE)

    @property
    def serve_arguments(self):
        return (*super().serve_arguments[:-1], str(self._own_state))


@pytest.fixture
def small(tmp_path):
    if Service.new_database:
        pytest.skip("PostgreSQL has a disk of its own")
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=32m small "$0" && echo mounted && cat'
    command = ["unshare", "--mount", "sh", "-c", script, disk]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            missing("a mount namespace")
        with contextlib.closing(OnSmallDisk(tmp_path, holder.pid)) as service:
            yield service.start()
            print(service.log)


def is_full(service):
    return "is full" in (service.client.info().state_problem or "")


def test_a_job_that_keeps_the_disk_full_can_be_cancelled_and_purged(small):
    client = small.client_for(small.token, patience=0)
    held = [client.submit(sh("true", hold=True)) for _ in range(40)]
    job = client.submit(sh(f"while :; do {FILL}; done"))
    eventually(lambda: is_full(small))
    assert "no: the disk or quota of the service's state is full" in small.cli("status").stdout
    assert small.http("GET", "/readyz").json()["failing"] == ["database"]
    with pytest.raises(ServiceUnavailable, match="is full"):
        client.submit(sh("true"))

    for each in (*held, job):  # so many commits must not use up the room
        client.cancel(each.id)
        assert client.wait(each.id, 60).outcome == "cancelled"
    client.purge(job.id)
    assert not is_full(small)
    assert small.http("GET", "/readyz").ok
    assert small.run(sh("true")).outcome == "succeeded"


@pytest.mark.parametrize("remove_results", ["true", "false"])
def test_a_lowered_keep_for_makes_room(small, remove_results):
    job = small.run(sh("head -c 12M /dev/zero >result"))
    small.kill()
    subprocess.run(["sh", "-c", FILL], cwd=small.state.parent, check=False)
    small.config.write_text(f"jobs = {{keep_for = 1, remove_results = {remove_results}}}\n")
    small.start()
    eventually(lambda: not list(small.client.jobs()))
    if remove_results == "false":
        assert is_full(small)
        assert [(each.id, each.size) for each in small.client.leftovers()] == [(job.id, 12 << 20)]
        assert small.cli("leftovers", "--remove", job.id).returncode == 0
    assert not is_full(small)
    assert small.run(sh("true")).outcome == "succeeded"
