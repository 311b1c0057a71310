"""How a job tells who requeued it. No test can make Slurm misjudge a launch at will, so `squeue`
is a stand-in here; the soak meets the real thing."""

import subprocess

import pytest

from besgate_slurm.submitting import _REQUEUED


@pytest.mark.parametrize("status", ["", "143"], ids=["at the signal", "at the end"])
@pytest.mark.parametrize(
    ("squeue", "was_asked"),
    [("echo 1 1", True), ("echo 1 2", False), ("echo 0 1", False), ("exit 1", False)],
    ids=["on request", "failed launch", "not requeued", "no answer"],
)
def test_only_a_request_counts(tmp_path, status, squeue, was_asked):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\n{squeue}\n")
    (tmp_path / "squeue").chmod(0o755)
    (tmp_path / "log").write_text("*** JOB 7 ON n1 CANCELLED AT 12:00 DUE TO JOB REQUEUE ***\n")
    text = _REQUEUED.format(statuses="none", squeue="false")
    done = subprocess.run(
        ["/bin/sh", "-c", f"exec 8<log; requeued() (\n{text}\n); requeued {status}"],
        env={"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "7", "besgate_offset": "0"},
        cwd=tmp_path,
    )
    assert (done.returncode == 0) == was_asked
