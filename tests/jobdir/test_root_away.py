"""The jobs' root is away and its place can be written to, so only besgate's own care tells."""

import contextlib
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from besgate.backend import Deferred
from besgate.jobdir import leftovers, roots
from besgate.model import Change, Staging
from besgate.worker.directories import mark_root
from state.test_restore import command
from support import eventually, sh
from support.fixtures import LOCAL

QUICK = LOCAL | {"driver": "local", "grace": 0.5, "max_poll_interval": 0.3}


@pytest.fixture
def service(start_service, tmp_path):
    tables = {"backends.a": QUICK, "backends.b": QUICK, "jobs.directory": tmp_path / "jobs"}
    return start_service(tables)


@pytest.fixture
def away(tmp_path):
    @contextlib.contextmanager
    def away(root=tmp_path / "jobs"):
        root.rename(tmp_path / "away")
        root.mkdir()
        yield
        root.rmdir()  # which fails if anything was made there
        (tmp_path / "away").rename(root)

    return away


def waits(service, job):
    eventually(lambda: roots.UNUSABLE in (service.client.get(job.id).reason or ""))


def running(service, gate, **fields):
    job = service.client.submit(gate.job("exit 3", **fields))
    gate.wait_for_start()
    return service.reach(job.id, "Executing")


def test_a_new_job_on_another_backend_does_not_make_the_root_anew(service, away, gate):
    job = running(service, gate, backend="a")
    with away():
        waits(service, new := service.client.submit(sh("true", backend="b")))
        gate.open()
        waits(service, job)
    assert [service.client.wait(each.id, 60).exit_code for each in (job, new)] == [3, 0]


def test_a_job_waits_for_the_files_that_were_uploaded(service, away, tmp_path):
    service.run(sh("true"))
    (tmp_path / "in").write_text("sent")
    job = service.client.submit(sh("cat in", await_uploads=True))
    service.client.put(job.id, tmp_path / "in")
    with away():
        service.client.start(job.id)
        waits(service, job)
    assert service.client.output(service.client.wait(job.id, 60).id) == b"sent"


def test_a_root_that_its_idle_user_has_removed_is_made_anew(service, tmp_path):
    service.run(sh("true"))
    shutil.rmtree(tmp_path / "jobs")
    assert service.run(sh("true")).outcome == "succeeded"


def test_a_root_is_not_made_anew_on_another_file_system(tmp_path):
    with pytest.raises(Deferred, match="not mounted"):
        mark_root(None, tmp_path / "jobs", "/where/it/was", ())
    assert not (tmp_path / "jobs").exists()


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_restore_waits_for_the_root(service, away, gate, tmp_path, is_cancelled):
    if service.postgresql:
        pytest.skip("this makes a backup of SQLite")
    service.client.submit(sh("true", hold=True))
    job = running(service, gate)
    command("backup", tmp_path / "backup", service=service)
    service.kill()
    command("restore", tmp_path / "backup", service=service)
    with away():
        waits(service.start(), job)
        if is_cancelled:
            assert service.client.wait(service.client.cancel(job.id).id, 60).state == "Cancelled"
    gate.open()
    assert service.client.wait(job.id, 60).exit_code == (None if is_cancelled else 3)


def test_a_restore_keeps_a_termination_time_that_was_moved(service, tmp_path):
    if service.postgresql:
        pytest.skip("this makes a backup of SQLite")
    now = datetime.now(UTC).replace(microsecond=0)
    job = service.run(sh("true", termination_time=now + timedelta(hours=1)))
    command("backup", tmp_path / "backup", service=service)
    service.client.modify(job.id, Change(termination_time=now + timedelta(days=7)))
    service.kill()
    command("restore", tmp_path / "backup", service=service)
    assert service.start().client.get(job.id).expires_at == now + timedelta(days=7)


def test_a_job_whose_directory_is_gone_is_not_cancelled_before_it_has_ended(service, tmp_path):
    farewell = 'trap \'sleep 0.5; touch "$1.over"; exit\' TERM; touch "$1"; sleep 600 & wait'
    job = service.reach(service.client.submit(sh(farewell, tmp_path / "run")).id, "Executing")
    eventually((tmp_path / "run").exists)
    shutil.rmtree(Path(job.directory).parent)
    assert service.client.wait(service.client.cancel(job.id).id, 60).state == "Cancelled"
    assert (tmp_path / "run.over").exists()


def test_expiry_keeps_what_is_not_known_to_be_ours_or_elsewhere(service, tmp_path):
    script = "mkdir ../input.2024 out; echo a | tee ../input.2024/x out/sent"
    target = Staging(file="out", target=(tmp_path / "target").as_uri())
    home = Path(service.run(sh(script, stdout="../run.log", staging=[target])).directory).parent
    (home / "work/late").mkdir()
    with leftovers.copying_out(home, home / "work/late"):
        (home / "work/late/meanwhile").write_text("not sent")
    leftovers.keep_results(home)
    kept = {str(path.relative_to(home)) for path in home.rglob("*") if not path.is_dir()}
    assert kept == {"run.log", "input.2024/x", "work/late/meanwhile"}


@pytest.mark.parametrize("has_run", [False, True])
def test_an_accounts_first_job_comes_after_the_backup(service, away, tmp_path, has_run):
    if service.postgresql:
        pytest.skip("PostgreSQL is backed up with its own tools")
    backup, state = tmp_path / "backup", ("--state", service.state)
    assert service.cli("backup", *state, backup).returncode == 0
    job = service.run(sh("exit 3")) if has_run else service.client.submit(sh("true", hold=True))
    service.stop()
    assert service.cli("restore", *state, backup).returncode == 0
    with away() if has_run else contextlib.nullcontext():
        service.start()
        if has_run:
            waits(service, job)
    assert service.client.wait(job.id, 60).outcome == ("exit_nonzero" if has_run else "rejected")
