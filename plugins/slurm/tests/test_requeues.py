"""How a job tells who requeued it. No test can make Slurm misjudge a launch at will, so its
commands are stand-ins here; the soak meets the real thing."""

import subprocess

import pytest

from besgate_slurm.submitting import _REQUEUED


@pytest.mark.parametrize("status", ["", "143"], ids=["at the signal", "at the end"])
@pytest.mark.parametrize(
    ("job", "node", "age", "was_asked"),
    [
        pytest.param("1 1 BeginTime", "MIXED", 5, True, id="on request"),
        pytest.param("1 2", "MIXED", 5, False, id="failed launch"),
        pytest.param("1 1 launch failed requeu", "MIXED", 5, False, id="held after a launch"),
        pytest.param("0 1", "MIXED", 5, False, id="not requeued"),
        pytest.param("", "MIXED", 5, False, id="no answer"),
        pytest.param("1 1", "MIXED+CLOUD", 5, False, id="early on a cloud node"),
        pytest.param("1 1", "MIXED+CLOUD", 400, True, id="late on a cloud node"),
    ],
)
def test_only_a_request_counts(tmp_path, status, job, node, age, was_asked):
    for name, said in {"squeue": job, "scontrol": f"   State={node} Weight=1", "ps": age}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{said}'\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "log").write_text("*** JOB 7 ON n1 CANCELLED AT 12:00 DUE TO JOB REQUEUE ***\n")
    text = _REQUEUED.format(statuses="none", squeue="false")
    done = subprocess.run(
        ["/bin/sh", "-c", f"exec 8<log; requeued() (\n{text}\n); requeued {status}"],
        env={"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "7", "besgate_offset": "0"},
        cwd=tmp_path,
    )
    assert (done.returncode == 0) == was_asked
