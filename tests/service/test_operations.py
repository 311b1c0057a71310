"""Metrics, readiness, the log, idleness and stopping, on one service that has a long past."""

import contextlib
import json
import logging
import os
import pty
import re
import resource
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest
import yaml

from besgate import Job
from besgate.model import Phase, Role, ServiceUnavailable, Staging, State
from besgate.process import logs
from besgate.store import Description, JobRecord, NewJob, Store
from support import ROOT, eventually, sh
from support.monitoring import Metrics, entries, readiness
from support.moody import Moods
from support.service import Service, empty_database, http

FINISHED = 20_000
READY = (200, "ready")
BACKEND = {"driver": "moody", "slots": 8, "kill_wait": 1, "max_poll_interval": 0.2}

# SQLite calls a progress handler once for every so many steps of its virtual machine.
COUNT_STEPS = """
import os, sqlite3

def connect(*arguments, connect=sqlite3.connect, **options):
    made = connect(*arguments, **options)
    made.set_progress_handler(lambda: os.write(steps, b".") and 0, 1000)
    return made

steps = os.open(os.environ["MOODS"] + "/steps", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
sqlite3.connect = sqlite3.dbapi2.connect = connect
"""


def make_a_past(database):
    """One real row, and copies of it with their events."""
    database.write_bytes(empty_database())
    now = time.time()
    fields = dict.fromkeys(("owner", "account", "home", "directory", "line"), "past")
    fields |= {"phase": Phase.DONE, "state": State.FINISHED, "outcome": "succeeded"}
    record = JobRecord(id=0, backend="old", created_at=now, expires_at=now + 1e6, **fields)
    new = NewJob(record=record, description=Description(job={}))
    with contextlib.closing(Store(database)) as store:
        store.jobs.add([new])
    numbers = f"WITH n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < {FINISHED})"
    with contextlib.closing(sqlite3.connect(database)) as raw, raw:
        for table, keys in (("jobs", {"id"}), ("events", {"number", "job_id"})):
            names = [row[1] for row in raw.execute(f"PRAGMA table_info({table})")]
            columns = ", ".join("i" if name in keys else name for name in names)
            raw.execute(f"{numbers} INSERT INTO {table} SELECT {columns} FROM n, {table}")
        raw.execute("UPDATE counters SET value = ? WHERE name = 'job'", [FINISHED])
        raw.execute("UPDATE jobs SET backend = 'hpc'")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    moods = Moods(root := tmp_path_factory.mktemp("operations"))
    (moods.folder / "sitecustomize.py").write_text(COUNT_STEPS)
    tables = {"backends.hpc": BACKEND | {"inventory_interval": 0.2, "access_interval": 0.2}}
    with contextlib.closing(Service(root, tables, moods.environment)) as service:
        if service.postgresql:
            pytest.skip("these look into SQLite")
        service.state.mkdir(0o700)
        make_a_past(service.state / "besgate.db")
        service.moods, service.tables = moods, tables
        yield service.start()
        print(service.log)


def steps(service):
    return 1000 * (service.moods.folder / "steps").stat().st_size


def test_neither_the_start_nor_a_scrape_goes_through_the_finished_jobs(service):
    assert readiness(service) == READY
    Metrics(service)
    assert service.run(sh("true")).id == FINISHED + 1  # by now every part of the engine has run
    assert steps(service) < FINISHED / 4
    # A request that does go through them shows in this count.
    assert service.http("GET", "/api/v1/usage").ok
    assert steps(service) > FINISHED


def test_an_idle_service_makes_no_commits(service):
    with contextlib.closing(sqlite3.connect(service.state / "besgate.db")) as database:

        def commits_during_rounds():
            before, rounds = database.execute("PRAGMA data_version").fetchone(), calls("nodes")
            Metrics(service), readiness(service)
            eventually(lambda: calls("nodes") > rounds + 3)
            return database.execute("PRAGMA data_version").fetchone() != before

        calls = service.moods.calls
        assert not commits_during_rounds()
        with service.moods.being("grown"):
            assert commits_during_rounds()
            assert service.client.nodes()[0].cpus == 16


def test_the_metrics_follow_the_jobs(service, gate):
    before = Metrics(service)
    running, held = service.client.submit(gate.job()), service.client.submit(sh(":", hold=True))
    failed = service.run(sh("kill -9 $$"))
    service.reach(running.id, "Executing")
    now = Metrics(service)

    def growth(name, **labels):
        return now(name, **labels) - before(name, **labels)

    assert [growth("jobs", backend="hpc", state=state) for state in State] == [1, 1, 0, 1, 0]
    assert [now("unfinished_jobs", phase=p) for p in ("waiting", "executing")] == [1, 1]
    assert (now("slots"), now("slots_used"), now("engine_here"), now("accepting")) == (8, 1, 1, 1)
    assert growth("jobs_ended_total", outcome="signal") == growth("jobs_ended_total") == 1
    assert growth("dispatch_lag_seconds_count") == 2
    assert now("dispatch_lag_seconds_bucket", le="+Inf") == now("dispatch_lag_seconds_count")
    assert now("scheduler_call_seconds_count", call="submit") == service.moods.calls("submit")
    assert growth("scheduler_call_seconds_sum", call="poll") > 0
    assert now("scheduler_call_failures_total") == 0

    # The time for which it was held is no lag.
    before, released_at = now, time.time()
    service.client.release(held.id)
    service.client.wait(held.id, 60)
    gate.open()
    service.client.wait(running.id, 60)
    service.client.purge(failed.id)
    now = Metrics(service)
    assert 0 < growth("dispatch_lag_seconds_sum") < time.time() - released_at
    assert [growth("jobs", state=state) for state in State] == [-1, -1, 2, -1, 0]
    assert growth("jobs_ended_total", outcome="signal") == 0


def test_a_sweep_counts_as_its_members(service):
    before = Metrics(service)("jobs")
    sweep = service.client.submit(sh(":", hold=True, sweep={"N": ["1", "2", "3"]}))
    assert Metrics(service)("jobs") == before + 3
    service.client.wait(service.client.cancel(sweep.id).id, 60)
    assert Metrics(service)("jobs", state="Cancelled") == 3
    service.client.purge(sweep.id)
    assert Metrics(service)("jobs") == before


def test_staged_bytes_are_counted(service, tmp_path):
    (source := tmp_path / "source").write_bytes(b"x" * 1000)
    (upload := tmp_path / "upload").write_bytes(b"x" * 234)
    staging = [
        Staging(file="in", source=source.as_uri()),
        Staging(file="out", target=(tmp_path / "target").as_uri()),
    ]
    job = service.client.submit(sh("cat in up >out", staging=staging, await_uploads=True))
    path = f"/api/v1/jobs/{job.id}"
    assert service.http("PUT", f"{path}/files/up", data=upload.read_bytes()).ok
    assert service.http("POST", f"{path}/start").ok
    assert service.client.wait(job.id, 60).outcome == "succeeded"
    assert len(service.http("GET", f"{path}/files/in").content) == 1000
    now, ways = Metrics(service), ("stage_in", "stage_out", "upload", "download")
    assert [now("staging_bytes_total", direction=way) for way in ways] == [1000, 1234, 234, 1000]


def test_the_metrics_are_for_observers_and_name_nobody(service):
    user, observer = service.add_user("zelda"), service.add_user("monitor", Role.OBSERVER)
    zeldas = service.client_for(user)
    zeldas.wait(zeldas.submit(sh(":", labels={"zelda": "zelda"})).id, 60)
    assert http("GET", f"{service.url}/metrics").status_code == 401
    assert service.http("GET", "/metrics", user).status_code == 403
    seen = service.http("GET", "/metrics", observer)
    assert seen.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert "besgate_jobs{" in seen.text
    assert "zelda" not in seen.text


def test_the_rules_the_page_and_the_metrics_agree(service):
    page = (ROOT / "docs/operations.md").read_text()
    (group,) = yaml.safe_load((ROOT / "examples/prometheus/rules.yml").read_text())["groups"]
    with service.store() as store:
        store.key_values.set("backed up at", time.time())
    scrape = Metrics(service)
    shown = {f.name + "_total" * (f.type == "counter") for f in scrape.families}
    assert set(re.findall(r"^\| `(besgate_\w+)`", page, re.MULTILINE)) == shown
    alarms = re.findall(r"^### (Besgate\w+)$", page, re.MULTILINE)
    assert [rule["alert"] for rule in group["rules"]] == alarms != []
    for rule in group["rules"]:
        assert rule["annotations"]["runbook"] == f"docs/operations.md#{rule['alert'].lower()}"
        selectors = re.findall(r"\b(besgate_\w+)(?:\{(.*?)\})?", rule["expr"])
        assert selectors or rule["alert"] == "BesgateDown"
        for name, matchers in selectors:
            series = [sample.labels for sample in scrape.samples if sample.name == name]
            assert series, name
            for label, pattern in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                for value in pattern.split("|"):
                    assert value in {labels[label] for labels in series}, (name, label)


def test_a_scheduler_outage_is_not_ours(service):
    with service.moods.being("down"):
        job = service.client.submit(sh(":"))
        failures = {"call": "submit", "kind": "unavailable"}
        eventually(lambda: Metrics(service)("scheduler_call_failures_total", **failures) > 2)
        assert readiness(service) == (200, "scheduler_outage")
        assert (Metrics(service)("scheduler_up"), Metrics(service)("check_ok")) == (0, 3)
    assert service.client.wait(job.id, 60).outcome == "succeeded"
    eventually(lambda: readiness(service) == READY)
    tries = entries(service, job=job.id, reason="the controller is away")
    assert len(tries) == 1


def test_polls_that_fail_are_an_outage_though_the_nodes_can_be_read(service, gate):
    job = service.client.submit(gate.job())
    service.reach(job.id, "Executing")
    with service.moods.being("unlisted"):
        eventually(lambda: readiness(service) == (200, "scheduler_outage"))
        recoveries, rounds = service.log.count("answers again"), service.moods.calls("nodes")
        eventually(lambda: service.moods.calls("nodes") > rounds + 2)
        assert service.log.count("answers again") == recoveries
    gate.open()
    assert service.client.wait(job.id, 60).outcome == "succeeded"
    eventually(lambda: readiness(service) == READY)


def test_a_worker_that_keeps_dying_is_ours(service):
    with service.moods.being("crash"):
        eventually(lambda: readiness(service) == (503, "not_ready", "workers"))
    eventually(lambda: readiness(service) == READY)


def test_a_state_that_cannot_be_written_is_ours(service):
    front, unlimited = psutil.Process(service.process.pid), resource.RLIM_INFINITY
    front.rlimit(resource.RLIMIT_FSIZE, (0, unlimited))
    try:
        with pytest.raises(ServiceUnavailable, match="cannot write its state"):
            service.client_for(service.token, patience=0).submit(sh(":"))
        assert readiness(service) == (503, "not_ready", "database")
    finally:
        front.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    assert readiness(service) == READY  # with no request to show it


def test_an_engine_that_is_frozen_or_dead_is_ours(service):
    (engine,) = service.descendants("besgate.engine")
    engine.suspend()
    try:
        assert readiness(service) == (503, "not_ready", "engine")
    finally:
        engine.kill()
    now = Metrics(service)
    assert (now("engine_here"), now("dispatch_lag_seconds_count")) == (0, None)
    assert now("jobs") > 0
    eventually(lambda: readiness(service) == READY)
    assert Metrics(service)("engine_starts_total") == 2
    assert entries(service, level="error", role="front")


def test_the_log_tells_of_each_job_and_no_text_forges_a_line(service):
    forged = json.dumps({"level": "error", "message": "forged", "role": "front", "job": 7})
    job = service.run(Job(f"/no\n{forged}\u2028\x85{forged}", name=forged, clean_environment=True))
    own = entries(service, job=job.id, role="engine", backend="hpc", owner="admin")
    assert [own[0]["message"], own[-1]["message"]] == [
        f"job {job.id}: {p}" for p in ("queued", "done")
    ]
    assert (own[0]["native_id"], own[-1]["outcome"]) == (job.native_id, "start_failure")
    assert "forged" in own[-1]["reason"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", own[0]["time"])
    (printed,) = eventually(lambda: entries(service, message="forged"))
    assert printed["role"].startswith("worker for ")
    assert not entries(service, job=7)
    assert service.log.isascii()


def test_on_a_terminal_it_is_text_and_as_safe(monkeypatch):
    ours, theirs = pty.openpty()
    with os.fdopen(theirs, "w") as terminal, os.fdopen(ours, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stderr", terminal)
        handler, hostile = logs.handler_for("front"), "a\nb\r\x1b[2J"
        error = ValueError(hostile)
        fields = {"job": 3, "exc_info": (ValueError, error, None), "levelname": "ERROR"}
        handler.emit(logging.makeLogRecord({"msg": hostile, **fields}))
        first, *rest = screen.read(4096).decode().splitlines()
    assert first.endswith(r"Z error front: a\nb\r\x1b[2J job=3")
    assert rest == ["    | ValueError: a", "    | b", r"    | \x1b[2J"]


def test_a_stop_answers_requests_and_records_submissions(service, gate):
    running = service.client.submit(gate.job("exit 3"))
    gate.wait_for_start()
    body = json.dumps({"executable": "/bin/true", "clean_environment": True}).encode()
    head = f"POST /api/v1/jobs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {service.token}\r\n"
    head += f"Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n"
    submits = service.moods.calls("submit")
    with service.moods.being("slow"), socket.create_connection(("127.0.0.1", service.port)) as link:
        under_way = service.client.submit(sh("exit 4"))
        eventually(lambda: service.moods.calls("submit") > submits)
        link.sendall(head.encode())
        reply = link.makefile("rb")
        assert b"100" in reply.readline()
        service.process.terminate()
        eventually(lambda: "stopping" in service.log)
        link.sendall(body)
        answer = reply.read()
        assert b"201 Created" in answer
        late = json.loads(answer.rpartition(b"\r\n")[2])["id"]
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", service.port))
    assert service.process.wait(30) == 0
    with service.store() as store:
        stored = store.jobs.get([under_way.id, late])
    assert stored[under_way.id].native_id
    assert (stored[late].phase, stored[late].attempt) == (Phase.READY, 0)
    # From here on it has the default intervals, and little patience.
    service.config.write_text('server.stop_timeout = 0.3\nbackends.hpc.driver = "moody"\n')
    gate.open()
    ended = [service.start().client.wait(running.id, 60)]
    ended += [service.client.wait(job_id, 60) for job_id in (under_way.id, late)]
    assert [(job.exit_code, job.attempts) for job in ended] == [(3, 1), (4, 1), (0, 1)]


def test_an_idle_service_wakes_rarely(service):
    front = psutil.Process(service.process.pid)
    service.client.close()

    def wakes():
        counts = Counter()
        for process in (front, *front.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                for thread in process.threads():
                    counts[thread.id] = psutil.Process(thread.id).num_ctx_switches().voluntary
        return counts

    def sleeps_soundly():
        before = wakes()
        time.sleep(2)  # what is counted is that nothing happens
        # Plugins that happen to be installed may wake the front once a second.
        return (woken := wakes() - before).keys() <= {front.pid} and woken.total() <= 3

    eventually(sleeps_soundly, 20)


def test_a_stop_is_bounded_in_time(service):
    submits = service.moods.calls("submit")
    with service.moods.being("slow"), socket.create_connection(("127.0.0.1", service.port)) as link:
        job = service.client_for(service.token).submit(sh(":"))
        eventually(lambda: service.moods.calls("submit") > submits)
        head = f"POST /api/v1/jobs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {service.token}\r\n"
        link.sendall(f"{head}Content-Length: 9\r\nExpect: 100-continue\r\n\r\n".encode())
        assert b"100" in link.recv(100)
        assert service.stop() == 0
    assert "has not finished its submissions" in service.log
    with service.store() as store:
        assert store.jobs.get([job.id])[job.id].phase is Phase.SUBMITTING


def test_a_second_interrupt_skips_the_wait_for_submissions(service):
    service.config.write_text('server.stop_timeout = 60\nbackends.hpc.driver = "moody"\n')
    submits = service.moods.calls("submit")
    with service.moods.being("slow"):
        service.start().client.submit(sh(":"))
        eventually(lambda: service.moods.calls("submit") > submits)
        service.client.close()
        service.process.send_signal(signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            service.process.wait(0.5)  # by then the requests are done with
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait(20) == 0


def test_a_stop_that_hangs_ends_the_process_all_the_same():
    program = "from besgate.admin import running; running._exit_after(0.1); input()"
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as hanging:
        assert hanging.wait(60) == 1
        assert "has not stopped in time" in hanging.stderr.read()
