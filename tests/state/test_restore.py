"""A restore reuses no id and reruns no job, whatever happened after the backup was made."""

import contextlib
import fcntl
import gzip
import os
import shutil
import sqlite3
import subprocess
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

from besgate.admin import backup_commands
from besgate.admin.users import UserRegistry
from besgate.config import Config
from besgate.jobdir.attempt_files import JobDirectory
from besgate.model import (
    Change,
    ConfigError,
    KeyConflict,
    NotAuthenticated,
    NotAuthorized,
    Staging,
    StagingCredential,
    UnknownJob,
    WrongState,
)
from besgate.service.access.callers import Audit
from besgate.state import backups
from besgate.state.lease import StateLease
from besgate.store import Store, copy_database
from besgate.worker.inspect import AttemptSearch, find_last_attempts
from support import Gate, eventually, lines, sh
from support.fixtures import SLURM
from support.monitoring import Metrics, readiness
from support.moody import Moods
from support.service import Service, empty_database, run_cli
from support.store import new_job

DRILL = bool(os.environ.get("RESTORE_DRILL"))
"""Adds what is too slow for CI: PostgreSQL's own tools, a second restore, and an array on Slurm."""
drill = pytest.mark.skipif(not DRILL, reason="set RESTORE_DRILL=1")
ON_POSTGRESQL = pytest.param("postgresql", marks=[pytest.mark.postgresql, drill])


def command(name, *arguments, service=None):
    """In this process, which saves a second each time."""
    where = ("--config", service.config, "--state", service.state) if service else ()
    words = list(map(str, (*arguments, *where)))
    ran = CliRunner().invoke(getattr(backup_commands, name), words, catch_exceptions=False)
    assert ran.exit_code == 0, ran.output
    return ran.output


class LockedGate(Gate):
    """Its job waits for a lock, since many that look ten times a second would cost too much."""

    def __init__(self, directory, name):
        super().__init__(directory, name)
        self._lock = (directory / f"{name}.open").open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def job(self, then, **fields):
        return super().job(f'flock -s "$2" true; {then}', **fields)

    def open(self):
        self._lock.close()


class OnSqlite:
    def __init__(self, service):
        self._service, self.file = service, service.root / "backup"

    def back_up(self):
        made = run_cli("backup", self.file, "--state", self._service.state, environment=os.environ)
        assert (made.returncode, made.stderr) == (0, "")

    def restore(self, *options):
        (self._service.state / "besgate.db").write_text("what a bad disk has left")
        return command("restore", self.file, *options, "--state", self._service.state)


class OnPostgresql:
    def __init__(self, service, server):
        self._service, self._server, self._file = service, server, service.root / "dump"

    def back_up(self):
        url = self._service.postgresql.url
        subprocess.run([self._server._bin / "pg_dump", "-Fc", "-f", self._file, url], check=True)

    def restore(self, *options):
        service, url = self._service, self._server.new_database(empty=True)
        subprocess.run([self._server._bin / "pg_restore", "-d", url, self._file], check=True)
        service.config.write_text(service.config.read_text().replace(service.postgresql.url, url))
        (config := service.root / "restore.toml").write_text(f'postgresql.url = "{url}"')
        options = (*options, "--config", config, "--state", service.state)
        self._server.sql("UPDATE lease SET expires_at = 1e12", url)
        with pytest.raises(ConfigError, match="stop them all first"):
            command("restore", *options)
        self._server.sql("UPDATE lease SET expires_at = 0", url)
        return command("restore", *options)


@pytest.fixture(scope="module", params=["sqlite", ON_POSTGRESQL])
def story(request, tmp_path_factory):
    """A service is backed up, does much, loses its database, and is restored."""
    moods = Moods(root := tmp_path_factory.mktemp("restore"))
    tables = {"backends.hpc": {"driver": "moody", "slots": 16, "kill_wait": 1, "grace": 100}}
    if request.param == "postgresql":
        server = request.getfixturevalue("database_server")
        tables["postgresql.url"] = server.new_database()
    elif Service.new_database:
        pytest.skip("every service is on PostgreSQL")
    with contextlib.closing(Service(root, tables, moods.environment)) as service:
        keeper = OnPostgresql(service, server) if service.postgresql else OnSqlite(service)
        story = SimpleNamespace(service=service.start(), keeper=keeper, moods=moods, root=root)
        story.gates = gates = {}

        def submit(name, *, at_once=False, key=None, first=":", **fields):
            gates[name] = gate = LockedGate(root, name)
            if at_once:
                gate.open()
            job = gate.job(f"{first}; echo {name} | tee out; exit 3", **fields)
            setattr(story, name, service.client.submit(job, key=key))
            story.requests[name] = job
            return getattr(story, name).id

        story.requests = {}
        try:
            _before_the_backup(story, submit)
            keeper.back_up()
            _after_the_backup(story, submit)
            engine = service.descendants("besgate.engine")
            service.kill()
            psutil.wait_procs(engine, 60)  # it would read the database that is about to be spoilt
            gates["ends_while_down"].open()
            story.report = keeper.restore()
            service.start()
            eventually(lambda: "after the restore" in service.log)
            yield story
        finally:
            for gate in gates.values():
                gate.open()
            print(service.log)
        assert "Traceback" not in service.log


def _before_the_backup(story, submit):
    service, client = story.service, story.service.client
    client.wait(submit("ended_before", at_once=True, key="early"), 60)
    for name in ("runs_throughout", "ends_after", "ends_while_down", "is_requeued"):
        service.reach(submit(name), "Executing")
    target = Staging(file="out", target=(story.root / "target").as_uri(), creation="append")
    submit("runs_after", at_once=True, hold=True, staging=[target])
    submit("is_purged", at_once=True, hold=True)
    submit("expires", at_once=True, hold=True)
    once = "[ -e tried ] || { touch tried; exit 75; }"
    service.reach(submit("asks_again", first=once, rerunnable=True), "Executing")
    for name in ("starts_after", "is_queued", "is_cancelled"):
        submit(name, hold=True)
    submit("depends", at_once=True, after_any=[story.starts_after.id])
    story.members = [LockedGate(story.root, f"member{n}") for n in range(4)]
    story.gates.update(enumerate(story.members))
    script = 'echo >>"$1/member$N.starts"; flock -s "$1/member$N.open" true'
    sweep = {"sweep": {"N": ["0", "1", "2", "3"]}, "max_concurrent": 1, "hold": True}
    story.sweep = client.submit(sh(script, story.root, **sweep))
    story.tokens = {name: service.add_user(name) for name in ("stays", "leaves", "is_barred")}
    story.revoked = client.create_token()


def _after_the_backup(story, submit):
    service, client = story.service, story.service.client
    for job in (story.runs_after, story.is_purged, story.expires, story.starts_after, story.sweep):
        client.release(job.id)
    client.requeue(story.is_requeued.id)
    client.cancel(story.is_cancelled.id)
    story.gates["ends_after"].open()
    story.members[0].open()
    for job in (story.runs_after, story.is_purged, story.expires, story.ends_after):
        client.wait(job.id, 60)
    client.purge(story.is_purged.id)
    soon = datetime.now(UTC) + timedelta(seconds=2)
    client.modify(story.expires.id, Change(termination_time=soon))
    story.gates["starts_after"].wait_for_start()
    story.gates["is_requeued"].wait_for_start(2)
    story.members[1].wait_for_start()
    client.wait(submit("is_new", at_once=True, key="late"), 60)
    _lose_the_last_submit_entry(service)
    client.submit(story.requests["is_new"], key="late")
    service.reach(submit("runs_anew", stdout="its.log"), "Executing")
    target = Staging(file="out", target=(story.root / "new target").as_uri())
    client.wait(submit("has_delivered", at_once=True, staging=[target]), 60)
    service.reach(submit("has_not_delivered", staging=[target]), "Executing")
    with story.moods.being("queue"):
        client.release(story.is_queued.id)
        story.gates["asks_again"].open()
        eventually(lambda: client.get(story.is_queued.id).native_id)
        eventually(lambda: (job := client.get(story.asks_again.id)).attempts == 2 and job.native_id)
    eventually(lambda: not Path(story.expires.directory).exists())
    story.last = client.submit(sh(":", hold=True, sweep={"N": ["1", "2"]})).member_ids[-1]
    story.cursor = client.events(story.last)[-1].number
    client.revoke_token(story.revoked.id)
    with service.store() as store:
        users = UserRegistry(store, Audit(service.state, by_host=bool(service.postgresql)))
        users.remove("leaves")
        users.bar("is_barred")


def _lose_the_last_submit_entry(service):
    """As when the front dies just after the commit."""
    (log,) = service.state.glob("audit*.log")
    with log.open("r+b") as file:  # in place, as the engine may be adding to it
        file.seek(file.read().rindex(b'"submit"'))
        file.write(b'"------"')


def ending(story, name):
    job = story.service.client.wait(getattr(story, name).id, 60)
    output = story.service.client.output(job.id).decode().split()
    return job.outcome, job.exit_code, output, story.gates[name].starts


@pytest.mark.parametrize("name", ["ended_before", "ends_after", "ends_while_down", "runs_after"])
def test_a_job_that_has_ended_has_its_result_and_ran_once(story, name):
    assert ending(story, name) == ("exit_nonzero", 3, [name], 1)
    if name == "runs_after":
        assert lines(story.root / "target") == [name]


@pytest.mark.parametrize("name", ["runs_throughout", "starts_after"])
def test_a_job_that_runs_is_followed(story, name):
    job = story.service.reach(getattr(story, name).id, "Executing")
    eventually(lambda: story.service.client.get(job.id).hosts)  # so the scheduler has shown it
    story.gates[name].open()
    assert ending(story, name) == ("exit_nonzero", 3, [name], 1)


def test_a_later_attempt_is_followed_and_can_be_cancelled(story):
    client = story.service.client
    job = client.get(story.is_requeued.id)
    assert (job.substate, job.attempts) == ("Executing", 2)
    assert client.wait(client.cancel(job.id).id, 60).outcome == "cancelled"
    assert story.gates["is_requeued"].starts == 2


def test_a_job_with_no_trace_is_held_and_its_queued_copy_cannot_run(story):
    client, gate = story.service.client, story.gates["is_queued"]
    held = [client.get(job.id) for job in (story.is_queued, story.depends)]
    assert [job.substate for job in held] == ["Held", "Held"]
    assert "since a restore" in held[0].reason
    gate.open()
    script = Path(story.is_queued.directory).with_name("job.1.sh")
    assert subprocess.run([script], env=os.environ | {"LOCAL_JOB_ID": "999999999"}).returncode
    assert gate.starts == 0
    client.control("release", [story.is_queued.id, story.depends.id])
    story.gates["starts_after"].open()
    for name in ("is_queued", "depends"):
        assert ending(story, name) == ("exit_nonzero", 3, [name], 1)


def test_a_rerun_that_was_queued_cannot_run_beside_the_new_one(story):
    assert ending(story, "asks_again") == ("exit_nonzero", 3, ["asks_again"], 2)
    home = JobDirectory(Path(story.asks_again.directory).parent)
    assert [home.files_of(attempt).revoked for attempt in (1, 2, 3)] == [False, True, False]


def test_a_second_look_follows_the_same_attempt_and_fences_the_next(tmp_path):
    home = JobDirectory(tmp_path)
    trail = AttemptSearch(jobdir=tmp_path, in_sweep=False, attempt=1, is_known=True)
    home.take_claim(1, "41")
    search = partial(find_last_attempts, None, (trail,))
    assert [search()[0].holder for _ in range(2)] == ["41", "41"]
    assert home.fences_after(1) == 2
    home.take_claim(4, "42")
    (found,) = search()
    assert (found.attempt, found.holder, found.reruns, home.fences_after(4)) == (4, "42", 1, 1)


def test_a_sweep_goes_on_with_no_more_turns_than_it_had(story):
    client, ids = story.service.client, story.sweep.member_ids
    assert client.wait(ids[0], 60).outcome == "succeeded"
    client.release(story.sweep.id)
    assert [client.get(n).waits_for for n in ids[1:]] == [(), ("turn",), ("turn",)]
    story.members[1].open()
    story.members[2].wait_for_start()
    assert client.get(ids[3]).waits_for == ("turn",)
    for gate in story.members:
        gate.open()
    assert client.wait(story.sweep.id, 60).outcome == "succeeded"
    assert [gate.starts for gate in story.members] == [1] * 4


def test_a_job_from_after_the_backup_keeps_its_id_its_key_and_its_output(story):
    client = story.service.client
    assert ending(story, "is_new") == ("exit_nonzero", 3, ["is_new"], 1)
    assert [state for state, _ in story.service.history(story.is_new.id)] == [
        *("Pending", "Running", "Finished")
    ]
    assert client.submit(story.requests["is_new"], key="late").id == story.is_new.id
    assert client.submit(story.requests["ended_before"], key="early").id == story.ended_before.id
    with pytest.raises(KeyConflict):
        client.submit(sh(":"), key="late")
    assert "was lost" in client.description(story.is_new.id).description
    assert story.service.http("GET", f"/api/v1/jobs/{story.is_new.id}/jsdl").ok
    assert "to be adopted: 5." in story.report


def test_a_job_from_after_the_backup_is_not_purged_while_it_runs(story):
    job = story.service.reach(story.runs_anew.id, "Executing")
    with pytest.raises(WrongState):
        story.service.client.purge(job.id)
    story.gates["runs_anew"].open()
    assert ending(story, "runs_anew") == ("exit_nonzero", 3, ["runs_anew"], 1)


def test_what_cannot_be_done_without_a_description_is_told(story):
    client = story.service.client
    assert ending(story, "has_delivered")[0] == "exit_nonzero"
    story.gates["has_not_delivered"].open()
    assert ending(story, "has_not_delivered") == ("staging", 3, ["has_not_delivered"], 1)
    never = client.wait(story.last, 60)
    assert (never.outcome, "never started" in never.reason) == ("rejected", True)
    assert client.wait(never.parent, 60).members["Failed"] == 2
    assert not Metrics(story.service)("jobs_ended_total", outcome="lost")


def test_what_was_cancelled_purged_or_revoked_stays_so(story):
    service = story.service
    assert service.client.wait(story.is_cancelled.id, 60).outcome == "cancelled"
    gone = {story.is_purged.id, story.expires.id}
    eventually(lambda: gone.isdisjoint(job.id for job in service.client.jobs()))
    assert [story.gates[n].starts for n in ("is_cancelled", "is_purged", "expires")] == [0, 1, 1]
    assert service.client_for(story.tokens["stays"]).whoami().name == "stays"
    for token, refusal in (
        (story.revoked.secret, NotAuthenticated),
        (story.tokens["leaves"], NotAuthenticated),
        (story.tokens["is_barred"], NotAuthorized),
    ):
        with pytest.raises(refusal):
            service.client_for(token).whoami()


def test_no_id_is_used_again_and_every_cursor_goes_on(story):
    client = story.service.client
    job = story.service.run(sh(":"))
    assert story.last < job.id < 2**53
    for cursor in (0, story.cursor):
        seen = []
        for event in client.watch(after=cursor, timeout=60):
            seen.append(event)
            if event.job == job.id and event.outcome:
                break
        assert [e for e in seen if e.job == job.id] == list(client.events(job.id))
        assert all(e.job for e in seen)
    assert {e.job for e in seen if e.outcome} >= {story.ends_while_down.id, story.is_new.id}


@pytest.mark.parametrize("story", [ON_POSTGRESQL], indirect=True)
def test_a_replica_that_stands_by_is_ready_and_shows_the_jobs(story, database_server):
    with contextlib.closing(story.service.replica().start()) as other:
        here, there = Metrics(story.service), Metrics(other)
        assert readiness(other) == (200, "ready")
        assert (here("engine_here"), there("engine_here")) == (1, 0)
        assert here("jobs") == there("jobs") > 0
        assert (there("scheduler_up"), there("dispatch_lag_seconds_count")) == (1, None)
        with story.moods.being("down"):
            other.client.submit(sh(":"))
            eventually(lambda: readiness(other) == (200, "scheduler_outage"))
        database_server.stop()
        try:
            assert readiness(other)[:3] == (503, "not_ready", "database")
        finally:
            database_server.start()
        eventually(lambda: readiness(other) == readiness(story.service) == (200, "ready"))
        other.stop()


@drill
@pytest.mark.parametrize("story", ["sqlite"], indirect=True)
def test_the_same_backup_again_with_no_audit_log(story):
    service = story.service
    used, starts = service.run(sh(":")).id, {n: gate.starts for n, gate in story.gates.items()}
    service.kill()
    (service.state / "audit.log").unlink()
    assert "there is no audit log" in story.keeper.restore()
    assert service.start().run(sh(":")).id > used
    # Only the hold keeps this one from running again.
    assert service.client.get(story.is_purged.id).substate == "Held"
    assert ending(story, "is_queued") == ("exit_nonzero", 3, ["is_queued"], 1)
    with pytest.raises(UnknownJob):
        service.client.get(story.is_new.id)
    assert {n: gate.starts for n, gate in story.gates.items()} == starts


@drill
@pytest.mark.slurm
def test_an_array_that_was_submitted_after_the_backup(start_service, cluster, gate, tmp_path):
    service = start_service({"backends.slurm": SLURM}, cluster.environment)
    first = service.client.submit(sh(":", hold=True))
    sweep = service.client.submit(gate.job(sweep={"N": ["1", "2"]}, after_any=[first.id]))
    command("backup", tmp_path / "backup", service=service)
    service.client.cancel(first.id)
    gate.wait_for_start()
    service.kill()
    command("restore", tmp_path / "backup", "--no-hold", service=service)
    client = service.start().client
    shown = eventually(lambda: [job for job in map(client.get, sweep.member_ids) if job.hosts])
    assert (shown[0].attempts, "_" in shown[0].native_id) == (1, True)
    gate.open()
    assert client.wait(sweep.id, 120).outcome == "succeeded"
    assert gate.starts == 2


@pytest.mark.slurm
def test_queued_jobs_from_after_the_backup_are_adopted_once_they_can_be_read(
    start_service, cluster, gate, tmp_path
):
    tables = {"backends.slurm": SLURM | {"allow_native": ["hold"]}}
    service = start_service(tables | {"jobs.directory": tmp_path / "jobs"}, cluster.environment)
    command("backup", tmp_path / "backup", service=service)
    held = {"native": {"slurm": {"hold": ""}}}
    sweep = service.client.submit(gate.job("exit 3", sweep={"N": ["1", "2"]}, **held))
    ids = [service.client.submit(gate.job("exit 3", **held)).id, *sweep.member_ids]
    native_ids = [service.reach(job_id, "Held").native_id for job_id in ids]
    service.kill()
    command("restore", tmp_path / "backup", service=service)
    (tmp_path / "jobs").rename(tmp_path / "away")
    client = service.start().client
    eventually(lambda: "cannot be used" in (client.get(ids[0]).reason or ""))
    (tmp_path / "jobs").rmdir()
    (tmp_path / "away").rename(tmp_path / "jobs")
    assert [service.reach(job_id, "Held").native_id for job_id in ids] == native_ids
    gate.open()
    cluster.run("scontrol", "release", *native_ids)
    assert [client.wait(job_id, 60).exit_code for job_id in ids] == [3] * 3
    assert (client.wait(sweep.id, 60).state, gate.starts) == ("Finished", 3)


def test_a_database_that_is_older_than_the_audit_log_is_not_served(start_service, tmp_path):
    service = start_service()
    if service.postgresql:
        pytest.skip("this copies SQLite's file")
    service.run(sh(":"))
    with contextlib.closing(sqlite3.connect(service.state / "besgate.db")) as live:
        live.execute("VACUUM INTO ?", [str(tmp_path / "snapshot")])
    later = service.run(sh("exit 4"))
    service.stop()
    for part in service.state.glob("besgate.db-*"):
        part.unlink()
    shutil.copy(tmp_path / "snapshot", service.state / "besgate.db")
    refused = run_cli(*service.serve_arguments, "--port", 0, environment=service.environment)
    assert (refused.returncode, "run `besgate restore`" in refused.stderr) == (1, True)
    command("restore", service=service)
    assert service.start().client.wait(later.id, 60).exit_code == 4


def test_what_a_restore_relies_on_is_on_disk(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_size))
    Audit(tmp_path).record("submit", job=1)
    assert synced == [(tmp_path / "audit.log").stat().st_size] != [0]


@pytest.fixture
def state(tmp_path):
    (state := tmp_path / "state").mkdir()
    (state / "besgate.db").write_bytes(empty_database())
    return state


def test_a_backup_is_of_one_commit_while_another_is_open(state, tmp_path):
    with contextlib.closing(Store(state / "besgate.db")) as store:
        store.key_values.set("committed", "yes")
        with store._database.write() as write:
            write.run("DELETE FROM facts")
            copy_database(state / "besgate.db", tmp_path / "copy")
    with contextlib.closing(sqlite3.connect(tmp_path / "copy")) as copy:
        assert ("committed",) in copy.execute("SELECT key FROM facts").fetchall()


def test_a_backup_is_private_replaces_nothing_and_is_not_served_as_it_is(state, tmp_path):
    command("backup", backup := tmp_path / "backup", "--state", state)
    assert (backup.stat().st_mode & 0o777, sorted(tmp_path.iterdir())) == (0o600, [backup, state])
    with contextlib.closing(Store(state / "besgate.db")) as store:
        assert store.key_values.get("backed up at", float)
    for target, where, complaint in (
        (backup, state, "exists already"),
        (tmp_path / "no/such", state, "cannot write in"),
        (tmp_path / "new", tmp_path / "elsewhere", "holds no state"),
    ):
        with pytest.raises(ConfigError, match=complaint):
            command("backup", target, "--state", where)
    shutil.copy(backup, state / "besgate.db")
    refused = run_cli("serve", "--state", state, "--port", 0, environment=os.environ)
    assert (refused.returncode, "run `besgate restore`" in refused.stderr) == (1, True)
    assert "ids from 500." in command("restore", "--state", state, "--first-id", 500)
    with pytest.raises(ConfigError, match="must be over 499"):
        command("restore", "--state", state, "--first-id", 499)


def test_a_restore_can_be_repeated_with_more_of_the_audit_log(new_place, tmp_path, monkeypatch):
    config, log = Config(state=tmp_path), Audit(elsewhere := tmp_path / "elsewhere")
    elsewhere.mkdir()

    def accepted(job_id, key):
        where = {"account": "ann", "backend": "b", "home": "/h"}
        log.record("submit", user="ann", job=job_id, key=key, **where)

    def restore():
        with (elsewhere / "audit.log").open("rb") as given:
            backups._go_on(config, store, [given], None, resume=False, warn=print)

    with contextlib.closing(Store(new_place())) as store:
        store.jobs.add([new_job()])
        accepted(2, "k")
        log.record("bar", name="ben")
        hour_later = time.time() + 3600
        monkeypatch.setattr(time, "time", lambda: hour_later)
        backups._go_on(config, store, [], None, resume=False, warn=print)
        restore()
        assert (store.jobs.by_key("ann", "k").id, store.users.bars()) == (2, {"ben"})
        accepted(3, "l")
        restore()
        assert [store.jobs.by_key("ann", key).id for key in "kl"] == [2, 3]
        assert store.jobs.count("ann") == 3


def test_a_restore_that_is_refused_changes_nothing(state, tmp_path):
    command("backup", backup := tmp_path / "backup", "--state", state)
    (cut := tmp_path / "cut").write_bytes(backup.read_bytes()[:-5000])
    (empty := tmp_path / "empty").touch()
    (notes := tmp_path / "notes").write_text("someone's notes\n")
    before = (state / "besgate.db").read_bytes()
    for arguments, complaint in (
        *(([each], "not a whole backup") for each in (cut, empty, notes)),
        ([backup, "--audit-log", notes], "not an audit log"),
    ):
        with pytest.raises(ConfigError, match=complaint):
            command("restore", *arguments, "--state", state)
    assert (state / "besgate.db").read_bytes() == before
    assert sorted(path.name for path in state.iterdir()) == ["besgate.db", "service.lock"]


def test_a_running_service_is_not_restored_over(service, tmp_path):
    if service.postgresql:
        pytest.skip("the story has that")
    secret = Staging(
        file="f", source="http://127.0.0.1:1/", credential=StagingCredential(token="t")
    )
    job = service.client.submit(sh(":", hold=True, staging=[secret]))
    command("backup", backup := tmp_path / "backup", service=service)
    service.client.cancel(job.id)
    with pytest.raises(ConfigError, match="another service"):
        command("restore", backup, service=service)

    # Elsewhere, it says what is missing, and reads a log that is torn and gzipped.
    late = service.client.cancel(service.client.submit(sh(":", hold=True)).id)
    torn = (service.state / "audit.log").read_bytes().replace(b"\n", b'\n{"at": "20')
    (log := tmp_path / "audit.gz").write_bytes(gzip.compress(torn))
    restore = ("restore", backup, "--audit-log", log, "--state", new := tmp_path / "new")
    assert "need the secret.key" in command(*restore)
    shutil.copy(service.state / "secret.key", new)
    assert "warning" not in command(*restore)
    with contextlib.closing(Store(new / "besgate.db")) as store:
        assert store.jobs.get([late.id])[late.id].stop == "cancelled"
    assert len(list(new.glob("replaced-*/besgate.db"))) == 1


def test_a_state_on_a_network_file_system(state, tmp_path):
    StateLease.begin(state).end()
    command("backup", backup := tmp_path / "backup", "--state", state)
    command("restore", backup, "--state", state, "--first-id", 7)
    with contextlib.closing(Store(StateLease.newest(state).directory / "besgate.db")) as store:
        assert store.backups.last_id() == 6
