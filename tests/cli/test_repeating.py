"""A command that is repeated with its key, and output that a job writes anew."""

import os
import subprocess

import pytest
from click.testing import CliRunner

from besgate.cli import in_and_out
from besgate.cli.commands.submit import submit_command
from support import sh
from support.service import BESGATE


def test_a_key_resumes_an_interrupted_upload_and_covers_the_files(service, tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    (data / "a").write_text("one")
    words = "--key", "resumed", "--clean-environment", "--in", "data", "--", "cat", "data/a"

    def interrupted(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(in_and_out, "put", interrupted)
        patch.chdir(tmp_path)
        said = CliRunner().invoke(submit_command, words, env=service.client_environment).output
    assert "waits for its files" in said
    job_id = int(service.cli("submit", *words, cwd=tmp_path).stdout)
    assert service.client.wait(job_id, 60).outcome == "succeeded"
    assert service.client.output(job_id) == b"one"

    os.utime(data / "a", (5, 5))
    assert int(service.cli("submit", *words, cwd=tmp_path).stdout) == job_id
    (data / "a").write_text("two")
    os.utime(data / "a", (5, 5))
    changed = service.cli("submit", *words, cwd=tmp_path)
    assert (changed.returncode, changed.stdout) == (1, "")
    assert f"was used for another job, {job_id}" in changed.stderr


def test_a_key_does_not_pass_a_cancelled_job_off_as_submitted(service, tmp_path):
    (tmp_path / "a").touch()
    words = "submit", "--key", "given up", "--await-uploads", "--in", "a", "--", "true"
    job_id = int(service.cli(*words, cwd=tmp_path).stdout)
    service.client.wait(service.client.cancel(job_id).id, 60)
    again = service.cli(*words, cwd=tmp_path)
    assert (again.returncode, again.stdout, "was cancelled" in again.stderr) == (1, "", True)


@pytest.mark.parametrize(
    ("rewrite", "text"),
    [
        ("echo new >o", "new\n"),
        ("echo FIRST TEXT >o", "FIRST TEXT\n"),
        ("echo a much longer text >n; mv n o", "a much longer text\n"),
    ],
)
def test_following_starts_over_when_the_output_is_rewritten(service, tmp_path, rewrite, text):
    wait = f"until [ -e '{tmp_path}/go' ]; do sleep 0.05; done"
    job = service.client.submit(sh(f"echo first text; {wait}; {rewrite}", stdout="o"))
    with subprocess.Popen(
        [*BESGATE, "logs", "--follow", str(job.id)],
        env=service.client_environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as follower:
        assert follower.stdout.readline() == "first text\n"
        (tmp_path / "go").touch()
        rest, said = follower.communicate(timeout=60)
    assert (rest, "rewritten its stdout" in said) == (text, True)
