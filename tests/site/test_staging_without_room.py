"""Delivery waits for room on the jobs' disk, though tidying up would free just enough to ask."""

import contextlib

import pytest

from soak import disks
from support import eventually
from support.site import ANN, directory, running

pytestmark = pytest.mark.site


def test_a_delivery_waits_while_the_jobs_disk_has_no_free_inode():
    place, gate = directory(ANN), directory() / "open"
    (place / "input").write_text("text\n")
    job = {
        "executable": "sh",
        "arguments": ["-c", f"cp input result; until [ -e {gate} ]; do sleep 0.1; done"],
        "staging": [
            {"file": "input", "source": (place / "input").as_uri()},
            {"file": "result", "target": (place / "result").as_uri(), "creation": "append"},
        ],
    }
    with contextlib.ExitStack() as stack:
        disk = disks.JobsDisk(stack)
        tables = {"backends.local": {}, "jobs.directory": disk.path / "{account}"}
        site = stack.enter_context(running(tables))
        token = site.add_user(ANN, account=ANN)
        job_id = site.http("POST", "/api/v1/jobs", token, json=job).json()["id"]
        eventually(lambda: list(disk.path.glob("*/*/work/result")))
        with disk.nearly_full() as filler:
            disks.take_inodes(filler)
            gate.touch()

            def has_met_it():
                disks.take_inodes(filler)
                job = site.client.get(job_id)
                return job.state.ended or (job.substate == "Stage-Out" and job.reason)

            eventually(has_met_it)
        ended = site.client.wait(job_id, 60)
        assert (ended.outcome, ended.reason) == ("succeeded", None)
    assert (place / "result").read_text() == "text\n"
