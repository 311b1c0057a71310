"""What `SBATCH_EXPORT` holds comes from the shell, and is as secret as the rest of that."""

import pytest

from support.service import isolated_environment, run_cli


def test_the_values_in_sbatch_export_are_kept_out_of_the_job(tmp_path):
    (script := tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH -t 1\ntrue\n")
    environment = isolated_environment(tmp_path) | {"SBATCH_EXPORT": "ALL,KEY=hush"}
    shown = run_cli("check", "--backend", "slurm", script, environment=environment, cwd=tmp_path)
    assert "export KEY='(secret)'" in shown.stdout, shown.stderr
    assert "hush" not in shown.stdout


@pytest.mark.slurm
def test_they_reach_the_script_and_not_its_description(slurm_service, tmp_path):
    (script := tmp_path / "job.sh").write_text('#!/bin/sh\necho "$KEY $SLURM_EXPORT_ENV"\n')
    environment = slurm_service.client_environment | {"SBATCH_EXPORT": "ALL,KEY=hush"}
    job_id = int(slurm_service.cli("submit", script, environment=environment, cwd=tmp_path).stdout)
    client = slurm_service.client
    client.wait(job_id, 120)
    assert client.output(job_id) == b"hush ALL,KEY=hush\n"
    assert "hush" not in repr(client.request("GET", f"/jobs/{job_id}/description"))
