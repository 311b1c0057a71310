"""examples/snakemake, with the real Snakemake on a real Slurm."""

import os
import re
import shutil
import signal
import subprocess
import sysconfig

import pytest

from besgate import State
from support import ROOT, eventually, missing
from support.service import free_port

pytestmark = pytest.mark.slurm

EXAMPLE = ROOT / "examples/snakemake"


@pytest.fixture
def environment(slurm_service):
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    # Each job starts Snakemake anew, which is slow without its bytecode.
    return slurm_service.client_environment | {"PATH": path, "PYTHONDONTWRITEBYTECODE": ""}


@pytest.fixture
def snakemake(environment, tmp_path):
    if not shutil.which("snakemake", path=environment["PATH"]):
        missing("the dependency group `snakemake`")
    shutil.copytree(EXAMPLE / "profile", tmp_path / "profile")
    shutil.copy(EXAMPLE / "Snakefile", tmp_path)
    command = "snakemake", "--profile", "profile", "--seconds-between-status-checks", "1"
    options = {"env": environment, "cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    return lambda *arguments: subprocess.Popen([*command, *arguments], **options)


def submitted(service, log):
    return [service.client.get(int(n)) for n in re.findall(r"external jobid '(\d+)'", log)]


def test_the_workflow_runs_with_its_resources(snakemake, slurm_service, cluster, tmp_path):
    log = (process := snakemake()).communicate()[1]
    assert process.returncode == 0, log
    assert (tmp_path / "total.txt").read_text() == "1229\n"
    shown = [(job.name, cluster.show(job.native_id)) for job in submitted(slurm_service, log)]
    assert [(name, s["CPUs/Task"], s["MinMemoryNode"], s["TimeLimit"]) for name, s in shown] == [
        ("split", "1", "500M", "00:10:00"),
        ("sieve", "2", "700M", "00:20:00"),
        ("sieve", "2", "700M", "00:20:00"),
        ("total", "1", "500M", "00:10:00"),
    ]


def test_a_rule_that_fails_fails_the_workflow(snakemake, slurm_service):
    log = (process := snakemake("--config", "limit=many")).communicate()[1]
    assert (process.returncode, "Error in rule split" in log) == (1, True), log
    (job,) = submitted(slurm_service, log)
    assert b"seq: invalid" in slurm_service.client.output(job.id, "stderr")


def test_ctrl_c_cancels_the_jobs(snakemake, slurm_service, tmp_path):
    (tmp_path / "Snakefile").write_text("rule long:\n  shell: 'touch begun; sleep 600'\n")
    # Snakemake overlooks a job whose status it is checking just then, so let it check none.
    with snakemake("--seconds-between-status-checks", "600") as process:
        try:
            eventually((tmp_path / "begun").exists, 200)  # Snakemake has to start twice
            (job,) = slurm_service.client.jobs({"label": f"snakemake={tmp_path}"})
            process.send_signal(signal.SIGINT)
            assert slurm_service.client.wait(job.id, 60).state is State.CANCELLED
        finally:
            process.kill()
            slurm_service.cancel_all()  # or it would keep a node from the tests that follow


def test_the_status_of_a_job_that_is_gone_and_in_an_outage(environment):
    command = EXAMPLE / "profile/status.sh", "1000000"
    assert subprocess.check_output(command, env=environment) == b"failed\n"
    away = environment | {"BESGATE_URL": f"http://127.0.0.1:{free_port()}"}
    assert subprocess.check_output(command, env=away) == b"running\n"
