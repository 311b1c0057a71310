"""An acknowledged job runs exactly once and keeps its result, whatever happens to the service."""

import contextlib
import random
import shutil
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from besgate import Client
from besgate.model import UnknownJob
from besgate.testing.service import send_signal
from support import eventually, lines, sh
from support.fixtures import LOCAL
from support.moody import Moods
from support.service import http, run_cli

JOBS = 200


def test_kill_9_at_random_moments_during_200_submissions(own_service, tmp_path):
    service, runs, chance = own_service, tmp_path / "runs", random.Random(2)
    client, acknowledged = Client(service.url, service.token, patience=200), {}
    client.info()
    # Submissions are let through in bursts, so that every kill finds some under way.
    permits = threading.Semaphore(0)

    def submit(number):
        assert permits.acquire(timeout=250)
        job = sh('echo $1 >>"$2"; echo $1; exit $(($1 % 5))', number, runs)
        acknowledged[number] = client.submit(job).id

    with ThreadPoolExecutor(4) as pool:
        submissions = pool.map(submit, range(JOBS))
        for burst in range(10):
            permits.release(JOBS // 10)
            # Every other kill aims at the accepting of jobs, and the rest at their dispatch.
            progress = acknowledged.__len__ if burst % 2 else lambda: len(lines(runs))
            moment = min(progress() + chance.randint(1, 12), (burst + 1) * JOBS // 10)
            eventually(lambda: progress() >= moment, pause=0.001)  # noqa: B023
            victims = [psutil.Process(service.process.pid)]
            if chance.random() < 0.5:
                victims += service.descendants("besgate.engine") + service.descendants("worker for")
            send_signal(victims)
            service.process.wait()
            service.start()
        list(submissions)

    for number, job_id in acknowledged.items():
        job = client.wait(job_id, 200)
        assert (job.state, job.exit_code) == ("Finished", number % 5), job
        assert client.output(job_id) == b"%d\n" % number
    assert sorted(map(int, lines(runs))) == list(range(JOBS))
    assert len(list(client.jobs())) == JOBS


def test_a_job_survives_a_restart_and_can_still_be_cancelled(own_service, gate):
    job = own_service.client.submit(gate.job())
    running, token = own_service.reach(job.id, "Executing"), own_service.token
    assert own_service.stop() == 0
    own_service.start()
    assert own_service.token == token
    assert own_service.client.get(job.id) == running
    own_service.client.cancel(job.id)
    assert own_service.client.wait(job.id, 60).state == "Cancelled"


def test_a_job_that_ends_while_the_service_is_down_keeps_its_result(own_service, gate):
    job = own_service.client.submit(gate.job("exit 3"))
    gate.wait_for_start()
    own_service.kill()
    gate.open()
    eventually((Path(job.directory).parent / "exit.1").exists)
    ended = own_service.start().client.wait(job.id, 60)
    assert (ended.state, ended.exit_code, gate.starts) == ("Finished", 3, 1)


@pytest.mark.parametrize("role", ["besgate.engine", "service worker", "worker for"])
def test_a_process_that_dies_is_replaced(start_service, gate, role):
    service = start_service()
    job = service.client.submit(gate.job("exit 3"))
    gate.wait_for_start()
    (victim,) = service.descendants(role)
    victim.kill()
    gate.open()
    assert service.client.wait(job.id, 60).exit_code == 3
    assert service.run(sh("true")).outcome == "succeeded"
    assert gate.starts == 1
    assert http("GET", f"{service.url}/healthz").status_code == 200


def test_no_process_outlives_the_front(start_service):
    service = start_service()
    service.client.output(service.run(sh("true")).id)
    children = psutil.Process(service.process.pid).children(recursive=True)
    assert len(children) == 5  # the engine, three workers, and the starter of monitors
    service.kill()

    def ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(lambda: all(map(ended, children)))


def test_a_job_that_vanishes_is_lost_and_not_run_again(start_service, gate):
    service = start_service()
    job = service.client.submit(gate.job())
    gate.wait_for_start()
    monitor = psutil.Process(int(service.reach(job.id, "Executing").native_id))
    send_signal([monitor, *monitor.children(recursive=True)])
    ended = service.client.wait(job.id, 60)
    assert (ended.state, ended.outcome, ended.exit_code) == ("Failed", "lost", None)
    assert (ended.attempts, gate.starts) == (1, 1)


def test_a_job_whose_directory_is_removed_under_it_does_not_hang(start_service, gate):
    service = start_service()
    job = service.client.submit(gate.job())
    gate.wait_for_start()
    shutil.rmtree(Path(job.directory).parent)
    with pytest.raises(TimeoutError):  # it is still running
        service.client.wait(job.id, 3)
    gate.open()
    assert service.client.wait(job.id, 60).outcome == "lost"


def test_a_local_job_is_followed_and_cancelled_from_another_host(start_service, gate):
    service = start_service()
    job = service.reach(service.client.submit(gate.job()).id, "Executing")
    home = Path(job.directory).parent
    (home / "local.host").unlink()
    (home / "local.host").symlink_to("elsewhere")
    (status,) = home.glob("local.bg*")
    shutil.copy(status.rename(home / "locked there"), status)  # as where locks are each host's own
    with pytest.raises(TimeoutError):
        service.client.wait(job.id, 3)
    assert service.client.cancel(job.id).hosts == ("elsewhere",)
    eventually(lambda: "cancelled" in (home / "locked there").read_text())
    shutil.copy(home / "locked there", status)
    assert service.client.wait(job.id, 60).outcome == "cancelled"


def test_a_second_service_on_the_same_state_is_refused(service):
    second = run_cli(*service.serve_arguments, "--port", 0, environment=service.environment)
    assert second.returncode == 1
    assert f"another service (process {service.process.pid} " in second.stderr
    assert service.url in (service.state / "client.toml").read_text()


def test_a_state_from_a_newer_version_is_refused_untouched(start_service):
    service = start_service()
    service.stop()
    with contextlib.closing(sqlite3.connect(service.state / "besgate.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")

    def snapshot():
        return {
            p: (p.is_file() and p.read_bytes(), p.stat().st_mtime_ns)
            for p in service.state.iterdir()
        }

    before = snapshot()
    for command in (service.serve_arguments, ("user", "add", "alice", "--state", service.state)):
        refused = run_cli(*command, environment=service.environment)
        assert (refused.returncode, "newer version" in refused.stderr) == (1, True)
    assert snapshot() == before


def test_a_backend_with_unfinished_jobs_cannot_be_configured_away(start_service, gate):
    service = start_service()
    service.client.submit(gate.job())
    service.stop()
    service.config.write_text('[backends.other]\ndriver = "local"\n')
    refused = run_cli(*service.serve_arguments, "--port", 0, environment=service.environment)
    assert "unfinished jobs on the backend 'local'" in refused.stderr


def test_finished_jobs_expire_with_their_own_directory_only(start_service, tmp_path):
    service = start_service(
        {"jobs": {"keep_for": "2s", "remove_results": True}, "backends.local": LOCAL}
    )
    data = tmp_path / "data"
    data.mkdir()
    inside = service.run(sh('ln -s "$1" link; mkdir -p a/b; chmod 500 a', data))
    outside = service.run(sh("echo kept >result", working_directory=str(data)))
    eventually(lambda: not list(service.client.jobs()))
    with pytest.raises(UnknownJob):
        service.client.get(inside.id)
    assert list((service.state / "jobs").glob("[!.]*")) == []
    assert lines(data / "result") == ["kept"]
    assert service.client.submit(sh("true")).id > outside.id


def test_jobs_that_never_finish_time_out(start_service, gate):
    service = start_service({"jobs": {"give_up_after": 2}, "backends.local": LOCAL | {"slots": 1}})
    for job in [service.client.submit(gate.job()) for _ in range(2)]:
        ended = service.client.wait(job.id, 60)
        assert (ended.state, ended.outcome) == ("Failed", "time_limit")
        assert "give_up_after" in ended.reason


def test_a_job_that_wrecks_its_own_directory_holds_up_no_other(start_service):
    service = start_service({"jobs": {"keep_for": "3s"}, "backends.local": LOCAL})
    service.run(
        sh('for f in ../local.bg*; do rm "$f"; mkdir "$f"; done; mkdir -p "$1"', "d/" * 1200)
    )
    assert service.run(sh("true")).outcome == "succeeded"
    eventually(lambda: not list(service.client.jobs()))
    subprocess.run(["rm", "-r", service.state / "jobs"], check=True)  # too deep for pytest's own


def test_an_engine_that_cannot_write_says_so_in_one_line_and_loses_nothing(start_service, gate):
    service = start_service()
    if service.postgresql:
        pytest.skip("the engine writes no file of its own")
    job = service.reach(service.client.submit(gate.job("exit 4")).id, "Executing")
    (engine,) = service.descendants("besgate.engine")
    engine.rlimit(psutil.RLIMIT_FSIZE, (32_768, 32_768))  # room for the log, and for no commit
    gate.open()
    assert service.client.wait(job.id, 60).exit_code == 4
    assert "cannot write its state" in service.log
    assert "Traceback" not in service.log


def is_sleeping(script):
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(child.name() == "sleep" for child in script.children())


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_second_start_lasts_as_long_as_the_run_beside_it(service, gate, is_cancelled):
    """A Slurm that comes back from an old state starts a running job again, and follows only that.
    If it ended at once, so would the job."""
    job = service.reach(service.client.submit(gate.job()).id, "Executing")
    gate.wait_for_start()
    (script,) = Path(job.directory).parent.glob("job.*.sh")
    with psutil.Popen(["/bin/sh", script], env={"LOCAL_JOB_ID": job.native_id}) as second:
        eventually(lambda: second.poll() or is_sleeping(second))
        assert second.poll() is None
        second.terminate() if is_cancelled else gate.open()
    outcome = service.client.wait(job.id, 60).outcome
    assert (outcome == "succeeded", gate.starts) == (not is_cancelled, 1)


def test_a_job_that_its_scheduler_forgets_is_waited_for(start_service, tmp_path, gate):
    backend = LOCAL | {"driver": "moody", "grace": 0.1, "max_poll_interval": 0.2}
    moods = Moods(tmp_path)
    service = start_service({"backends.moody": backend}, moods.environment)
    job = service.reach(service.client.submit(gate.job("exit 3")).id, "Executing")
    gate.wait_for_start()
    with moods.being("forgetful"):
        eventually(lambda: service.client.get(job.id).reason)
        assert "still runs" in service.client.get(job.id).reason
        gate.open()
        ended = service.client.wait(job.id, 60)
    assert (ended.exit_code, ended.reason) == (3, "the program exited with status 3")
