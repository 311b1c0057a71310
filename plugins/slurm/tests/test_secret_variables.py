"""What `SBATCH_EXPORT` holds comes from the shell, and is as secret as the rest of that."""

from support.service import isolated_environment, run_cli


def test_the_values_in_sbatch_export_are_kept_out_of_the_job(tmp_path):
    (script := tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH -t 1\ntrue\n")
    environment = isolated_environment(tmp_path) | {"SBATCH_EXPORT": "ALL,KEY=hush"}
    shown = run_cli("check", "--backend", "slurm", script, environment=environment, cwd=tmp_path)
    assert "export KEY='(secret)'" in shown.stdout, shown.stderr
    assert "hush" not in shown.stdout
