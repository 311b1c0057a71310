"""One's own service, on a machine that has Slurm's commands. Here they only fail."""

import os
import subprocess

import pytest

from besgate_slurm.backend import SlurmBackend
from support import ROOT
from support.service import BESGATE, isolated_environment, run_cli


@pytest.fixture
def environment(tmp_path):
    for name in (*SlurmBackend.programs, "sinfo", "sacct", "sacctmgr"):
        (tmp_path / name).write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / name).chmod(0o755)
    return isolated_environment(tmp_path) | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}


def test_a_batch_script_does_not_run_there_unasked(environment, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH --time=1\necho ran\n")
    refused = run_cli("run", "job.sh", environment=environment, cwd=tmp_path)
    assert (refused.returncode, "`--backend slurm`" in refused.stderr) == (125, True)
    asked = run_cli("run", "--backend", "local", "job.sh", environment=environment, cwd=tmp_path)
    assert asked.stdout == "ran\n"


@pytest.mark.parametrize("job", [["--cpus-per-task", "2", "--", "touch", "ran"], ["plain.sh"]])
@pytest.mark.slurm
def test_nothing_runs_on_a_clusters_login_node_unasked(cluster, tmp_path, job):
    (tmp_path / "plain.sh").write_text("#!/bin/sh\ntouch ran\n")
    environment = isolated_environment(tmp_path) | cluster.environment
    refused = run_cli("run", *job, environment=environment, cwd=tmp_path)
    assert (refused.returncode, "`--backend slurm`" in refused.stderr) == (125, True)
    assert not (tmp_path / "ran").exists()


def test_a_scheduler_that_is_silent_counts_and_mere_commands_do_not(environment, tmp_path):
    command = "run", "--", "echo", "ran"
    assert run_cli(*command, environment=environment, cwd=tmp_path).stdout == "ran\n"
    for name in ("sinfo", "scontrol"):
        (tmp_path / name).write_text("#!/bin/sh\nexec sleep 60\n")
    refused = run_cli(*command, environment=environment, cwd=tmp_path)
    assert (refused.stdout, "`--backend slurm`" in refused.stderr) == ("", True)


def test_the_readmes_service_takes_the_example_script(environment, tmp_path):
    command = [*BESGATE, "serve", "--backend", "slurm", "--port", "0"]
    with subprocess.Popen(command, env=environment) as serve:
        try:
            script = ROOT / "examples/job.sh"
            submitted = run_cli("submit", "--hold", script, environment=environment, cwd=tmp_path)
        finally:
            serve.terminate()
    assert submitted.stdout == "1\n", submitted.stderr
