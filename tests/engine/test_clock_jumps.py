"""A clock that is wrong for a while deletes and kills nothing."""

import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from besgate import Change, Job, Resources
from besgate.jobdir import job_script
from besgate.model import steady_clock as steady
from support import eventually, sh
from support.jumping import DAY, JumpingClock


@pytest.fixture
def clock(tmp_path):
    return JumpingClock(tmp_path)


def ahead(**span):
    return datetime.now(UTC) + timedelta(**span)


def expire_one(service):
    """A purge goes whatever the time is, so the engine has looked at all deadlines by then."""
    service.client.purge(service.run(sh("true")).id)


def test_a_jump_ahead_deletes_and_kills_nothing(start_service, clock, gate):
    service = start_service(environment=clock.environment)
    client, purged = service.client, service.run(sh("true"))
    ended = service.run(sh("echo made >result", termination_time=ahead(days=2)))
    running = [client.submit(gate.job(termination_time=end)) for end in (None, ahead(hours=1))]
    gate.wait_for_start(2)
    client.purge(purged.id)
    token = service.add_user("ann", lifetime=DAY)

    clock.set(91 * DAY)
    assert service.run(sh("true")).created_at > ahead(days=90)
    expire_one(service)
    for _ in range(2):
        service.kill()
        expire_one(service.start())
    with service.store() as store:
        assert store.events.of(purged.id)
    clock.set(0)

    gate.open()
    assert [client.wait(job.id, 60).outcome for job in running] == ["succeeded"] * 2
    assert client.get(ended.id).outcome == "succeeded"
    assert Path(ended.directory, "result").read_text() == "made\n"
    assert service.client_for(token).whoami().name == "ann"


def test_a_jump_ahead_deletes_no_token(start_service, clock):
    service = start_service(environment=clock.environment)
    short = service.client.create_token(lifetime=DAY)
    clock.set(2 * DAY)
    service.client.create_token()
    clock.set(0)
    assert service.client_for(short.secret).whoami().name == "admin"


def test_what_happens_during_a_jump_back_is_not_old_afterwards(start_service, clock, gate):
    service = start_service(environment=clock.environment)
    clock.set(-91 * DAY)
    ended, running = service.run(sh("true")), service.client.submit(gate.job())
    gate.wait_for_start()
    clock.set(0)
    service.stop()
    expire_one(service.start())
    gate.open()
    assert service.client.wait(running.id, 60).outcome == "succeeded"
    assert service.client.get(ended.id).expires_at > ahead(days=29)


def test_after_days_without_a_service_a_new_job_is_terminated_on_time(start_service, clock):
    service = start_service(environment=clock.environment)
    service.stop()
    clock.set(3 * DAY)
    job = service.start().client.submit(sh("true", hold=True))
    service.client.modify(job.id, Change(termination_time=ahead(days=3, seconds=3)))
    eventually(lambda: not list(service.client.jobs()))


@pytest.mark.parametrize("jump", [91 * DAY, -91 * DAY, 600])
def test_only_a_jump_that_lasts_is_followed(monkeypatch, jump):
    ticks = offset = 0
    source = SimpleNamespace(time=lambda: 1e9 + ticks + offset, monotonic=lambda: ticks)
    monkeypatch.setattr(steady, "time", source)
    clock = steady.Clock()
    for offset, minutes in ((jump, 29), (0, 1), (jump, 30)):
        for _ in range(minutes):
            ticks += 60
            assert [clock.earliest(), clock.latest()] == sorted([1e9 + ticks, 1e9 + ticks + offset])
    ticks += 60
    assert clock.earliest() == clock.latest() == 1e9 + ticks + jump


def test_a_jump_on_the_node_does_not_bring_the_warning_signal_forward(tmp_path):
    """Time passes only by the timer's own sleeps, and the second of them ends 91 days ahead."""
    stand_ins = """
        echo 0 >slept
        sleep() { echo $(($(cat slept) + $1)) >slept; echo 1 >pid.1; }
        date() { echo $(($(cat slept) + ($(cat slept) == 20) * 91 * 86400)); }
        kill() { cp slept signalled_at; exit; }
    """
    job = Job("true", warning_time=40, resources=Resources(wall_time=100))
    timer = job_script._warning(job, "1", "cat")
    subprocess.run(["/bin/sh", "-c", f"{stand_ins}\n{timer}\nwait"], cwd=tmp_path, check=True)
    assert (tmp_path / "signalled_at").read_text() == "60\n"
