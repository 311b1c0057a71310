"""Two replicas on one PostgreSQL, in front of `local` and a real Slurm.

Each fault waits for a lease of the default length. `-s` prints how long the takeovers took.
"""

import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from besgate.model import NotAuthenticated, Staging, StagingCredential, codec, own_files
from besgate.store import SecretKey
from besgate.testing.service import send_signal
from support import eventually, lines, postgresql, servers, sh, slurm
from support.fixtures import LOCAL, SLURM
from support.service import Service

pytestmark = pytest.mark.postgresql
rarer = pytest.mark.skipif(not os.environ.get("ALL_FAULTS"), reason="set ALL_FAULTS=1 for these")

_HOLDS_THE_WRITE_LOCK = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted"


def is_at_rest(service):
    spare = [*service.descendants("besgate.engine"), *service.descendants("service worker")]
    with contextlib.suppress(psutil.NoSuchProcess):
        return len(spare) > 1 and all(each.status() == psutil.STATUS_SLEEPING for each in spare)
    return False


class Pair:
    def __init__(self, first, server):
        self.both, self.server = (first, first.replica()), server
        self.url = first.postgresql.url

    def sql(self, statement):
        return self.server.sql(statement, self.url)

    def roles(self):
        """The leader, once its engine runs, and the other, once its spare has loaded."""

        def found():
            ((holder,),) = self.sql("SELECT holder FROM lease")
            for one, other in (self.both, self.both[::-1]):
                if f"process {one.process.pid} " in (holder or "") and one.running:
                    return one.http("GET", "/healthz").ok and is_at_rest(other) and (one, other)
            return None

        return eventually(found)

    def await_takeover(self, successor, since):
        eventually(
            lambda: f" {successor.process.pid} " in str(self.sql("SELECT holder FROM lease"))
        )
        eventually(lambda: successor.http("GET", "/healthz").ok, pause=0.05)
        print(f"\nthe next engine ran after {time.monotonic() - since:.1f} s")


@pytest.fixture(scope="module")
def web():
    with servers.scripted() as server:
        yield server


@pytest.fixture(scope="module")
def pair(tmp_path_factory, database_server, cluster, web):
    root = tmp_path_factory.mktemp("replicas")
    wrappers = slurm.Wrappers(root / "commands")
    on_slurm = {"environment": cluster.environment, "commands": wrappers.directory, "timeout": 4}
    tables = {
        "postgresql.url": database_server.new_database(empty=True),
        "jobs.default_backend": "local",
        "backends.local": LOCAL,
        "backends.slurm": SLURM | on_slurm,
        "plugins.notify": {"allow": [web.url], "first_pause": 0.05, "max_pause": 0.2},
        "plugins.ares": {"rules": [{"users": ["admin"], "max_count": 1}]},
    }
    pair = Pair(Service(root, tables, {"PGPASSWORD": postgresql.PASSWORD}), database_server)
    pair.wrappers = wrappers
    with contextlib.ExitStack() as stack:
        for each in pair.both:
            stack.callback(lambda each=each: (each.close(), print(each.log)))
        at_once(Service.start, pair.both)  # so both find the database empty
        for each in pair.both:
            each.url = f"http://127.0.0.1:{each.port}"
            each.token = codec.read_toml(each.state / own_files.CLIENT_FILE)["token"]
            each.client = each.client_for(each.token)
        yield pair
    logs = "".join(each.log for each in pair.both)
    assert [word for word in ("Traceback", "s3cret") if word in logs] == []


def at_once(function, values):
    with ThreadPoolExecutor(len(values)) as threads:
        return list(threads.map(function, values))


@contextlib.contextmanager
def frozen(service, *, alone=False):
    """With its engine and workers, as when its host is paused. Jobs go on."""
    kinds = () if alone else ("besgate.engine", "service worker", "worker for")
    processes = [psutil.Process(service.process.pid)]
    processes += [child for kind in kinds for child in service.descendants(kind)]
    for process in processes:
        process.suspend()
    try:
        yield time.monotonic()
    finally:
        send_signal(reversed(processes), signal.SIGCONT)


def noting(path, count):
    return [sh('echo "$2" >>"$1"', path, number) for number in range(count)]


def assert_each_ran_once(service, path, ids):
    assert {service.client.wait(each, 60).outcome for each in ids} == {"succeeded"}
    assert sorted(map(int, lines(path))) == list(range(len(ids)))


@contextlib.contextmanager
def following(pair, service):
    """A client follows all events meanwhile, and must get just those that the log then has."""
    last = "SELECT coalesce(max(number), 0) FROM events"
    ((start,),), seen = pair.sql(last), []

    def follow():
        for event in service.client.watch(after=start, timeout=120):
            seen.append(event.number)
            if event.outcome and service.client.get(event.job).name == "the last":
                return

    with ThreadPoolExecutor(1) as thread:
        follower = thread.submit(follow)
        try:
            yield
        finally:
            service.client.submit(sh("true", name="the last"))
        follower.result()
    logged = pair.sql(f"SELECT number FROM events WHERE number > {start} ORDER BY number")
    assert seen == [number for (number,) in logged]


def test_the_one_that_does_not_lead_serves_all_the_same(pair, web, tmp_path):
    leader, other = pair.roles()
    assert other.http("GET", "/healthz").ok
    web.answers["/in"] = b"fetched "
    (tmp_path / "up").write_text("uploaded")
    fetch = Staging("in", source=f"{web.url}/in", credential=StagingCredential(token="t0ken"))
    job = other.client.submit(sh("cat in up", staging=[fetch], await_uploads=True, hold=True))
    other.client.put(job.id, tmp_path / "up")
    other.client.start(job.id)
    other.client.release(job.id)
    assert other.client.wait(job.id, 60).outcome == "succeeded"
    assert leader.client.output(job.id) == other.client.output(job.id) == b"fetched uploaded"
    assert web.last["/in"].headers["authorization"] == "Bearer t0ken"
    assert len(other.audit("submit", job=job.id)) == 1


def test_keys_and_tokens_hold_on_both(pair):
    ids = at_once(lambda each: each.client.submit(sh("true"), key="k").id, pair.both * 4)
    assert len(set(ids)) == 1
    one, other = pair.both
    token = one.client.create_token()
    assert other.client_for(token.secret).wait(ids[0], 60).outcome == "succeeded"
    one.client.revoke_token(token.id)
    with pytest.raises(NotAuthenticated):
        other.client_for(token.secret).whoami()


def test_no_worker_or_job_has_the_password(pair):
    leader, _ = pair.roles()
    assert b"s3cret" not in leader.client.output(leader.run(sh("env")).id)
    workers = [*leader.descendants("worker for"), *leader.descendants("service worker")]
    assert len(workers) >= 2
    assert "s3cret" not in str([(worker.environ(), worker.cmdline()) for worker in workers])


def test_a_nul_in_a_search_is_a_clear_error(pair):
    reply = pair.both[0].http("GET", "/api/v1/jobs", params={"JobName": "a\0b"})
    assert (reply.status_code, "NUL" in reply.text or "U+0000" in reply.text) == (400, True)


def test_reservations_are_one_book(pair, cluster):
    def reserve(service, key):
        wanted = {"duration": "10m", "backend": "slurm", "key": key}
        return service.http("POST", "/api/v1/reservations", json=wanted)

    leader, other = pair.roles()
    replies = at_once(lambda each: reserve(each, str(each.port)), pair.both)
    assert sorted(reply.ok for reply in replies) == [False, True]  # the rule allows one
    ((winner, made),) = [(s, r.json()) for s, r in zip(pair.both, replies, strict=True) if r.ok]
    assert made["state"] == "Active"
    assert {reserve(each, str(winner.port)).json()["id"] for each in pair.both} == {made["id"]}
    assert cluster.run("scontrol", "-o", "show", "reservations").count("ReservationName") == 1
    job = sh("true", backend="slurm", extensions={"reservation": {"id": made["id"]}})
    assert other.run(job).outcome == "succeeded"
    path = f"/reservations/{made['id']}"
    assert other.client.request("DELETE", path)["state"] == "Cancelled"
    assert leader.client.request("GET", path)["state"] == "Cancelled"
    assert made["id"] not in cluster.run("scontrol", "-o", "show", "reservations")


def test_the_leader_is_killed(pair, web, gate, tmp_path):
    leader, other = pair.roles()
    (spare,) = other.descendants("besgate.engine")
    spare.kill()
    eventually(lambda: set(other.descendants("besgate.engine")) - {spare})
    leader, other = pair.roles()
    posts = []
    web.answers["/hook"] = lambda post: (posts.append(json.loads(post.body)), post.reply(b""))
    with following(pair, other):
        running = leader.client.submit(gate.job("exit 3"))
        other.reach(running.id, "Executing")
        other.client.request(
            "POST", "/subscriptions", {"url": f"{web.url}/hook", "job": running.id}
        )
        delivered = other.client.events(running.id)[-1].number
        with other.store() as store:
            records = store.plugin_records(SecretKey(other.state))
            eventually(lambda: [r["cursor"] for r in records.all("notify").values()] == [delivered])
        ids = [result.id for result in leader.client.submit_all(noting(tmp_path / "runs", 12))]
        eventually(lambda: lines(tmp_path / "runs"), pause=0.01)
        leader.kill()
        pair.await_takeover(other, time.monotonic())
        gate.open()
        assert (other.client.wait(running.id, 60).exit_code, gate.starts) == (3, 1)
        assert_each_ran_once(other, tmp_path / "runs", ids)
    eventually(lambda: not other.client.request("GET", "/subscriptions")["subscriptions"])
    numbers = [event.number for event in other.client.events(running.id)]
    assert [post["data"]["number"] for post in posts] == numbers
    assert leader.start().token == other.token


def test_the_leader_is_frozen_in_a_commit(pair, gate, tmp_path):
    leader, other = pair.roles()
    (engine,) = leader.descendants("besgate.engine")
    job = other.reach(other.client.submit(gate.job()).id, "Executing")
    with contextlib.ExitStack() as stack:
        with pair.server.connect(pair.url) as session, session.transaction():
            session.execute("LOCK events IN SHARE MODE")  # at which the job's end will stop
            gate.open()
            eventually(
                lambda: pair.sql("SELECT 1 FROM pg_locks WHERE NOT granted AND relation > 0")
            )
            ((stalled,),) = pair.sql(_HOLDS_THE_WRITE_LOCK)
            since = stack.enter_context(frozen(leader))
        pair.await_takeover(other, since)
        assert f"ended database session {stalled}," in other.log
        ids = [result.id for result in other.client.submit_all(noting(tmp_path / "runs", 3))]
        assert other.client.wait(job.id, 60).outcome == "succeeded"
    eventually(lambda: not engine.is_running())
    assert_each_ran_once(leader, tmp_path / "runs", ids)
    assert [state for state, _ in leader.history(job.id)].count("Finished") == gate.starts == 1


def test_what_a_frozen_leader_submits_long_after_is_cancelled(pair, cluster, tmp_path):
    """Its `sbatch` gets through only when the successor has stopped watching for that attempt."""
    leader, other = pair.roles()
    late = "(until [ -e go ]; do sleep 0.1; done; real_held) >/dev/null 2>&1"
    pair.wrappers.wrap(
        "sbatch",
        f'real_held() {{ arguments=(--hold "${{arguments[@]}}"); real; }}\n'
        f"once || {{ real; exit; }}\nset -m; {late} &\nsleep 4",
    )
    job = other.client.submit(sh('echo 0 >>"$1"', tmp_path / "runs", backend="slurm", name="late"))
    eventually((pair.wrappers.directory / "sbatch.once").exists, pause=0.01)
    with frozen(leader) as since:
        pair.await_takeover(other, since)
        assert_each_ran_once(other, tmp_path / "runs", [job.id])
        eventually(lambda: not pair.sql("SELECT 1 FROM strays WHERE backend = 'slurm'"))
        (pair.wrappers.directory / "go").touch()
        (stray,) = eventually(lambda: cluster.live("late"))
        other.client.purge(job.id)
        assert Path(job.directory).parent.is_file()  # or a later one yet would find its claim free
    eventually(lambda: cluster.show(stray)["JobState"] == "CANCELLED")
    assert (
        lines(tmp_path / "runs"),
        pair.sql("SELECT 1 FROM unconfirmed WHERE backend = 'slurm'"),
    ) == (["0"], [])


@rarer
def test_an_engine_leaves_when_only_its_front_is_frozen(pair):
    leader, other = pair.roles()
    (engine,) = leader.descendants("besgate.engine")
    with frozen(leader, alone=True) as since:
        pair.await_takeover(other, since)
        eventually(lambda: engine.status() == psutil.STATUS_ZOMBIE)
    assert "another replica has taken over the engine" in leader.log


@rarer
def test_an_engine_that_is_frozen_alone_is_replaced(pair):
    leader, other = pair.roles()
    (engine,) = leader.descendants("besgate.engine")
    engine.suspend()
    assert (other.run(sh("true")).outcome, engine.is_running()) == ("succeeded", False)


def test_what_is_committed_while_nobody_listens_is_not_missed(pair):
    _, other = pair.roles()
    name, listeners = pair.url.rpartition("/")[2], "FROM pg_stat_activity WHERE query ~ '^LISTEN'"
    other.client.whoami()
    pair.server.sql(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    try:
        assert len(pair.server.sql(f"SELECT pg_terminate_backend(pid, 9000) {listeners}")) == 2
        job = other.client.submit(sh("true"))
    finally:
        pair.server.sql(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert other.client.get(job.id, wait=25).outcome == "succeeded"
    eventually(lambda: all("listens to the database again" in each.log for each in pair.both))


def test_the_database_crashes(pair, gate, tmp_path):
    leader, other = pair.roles()
    with following(pair, other), ThreadPoolExecutor() as threads:
        running = other.reach(other.client.submit(gate.job()).id, "Executing")
        waiting = threads.submit(other.client.wait, running.id, 90)
        ids = [result.id for result in other.client.submit_all(noting(tmp_path / "runs", 6)[:5])]
        pair.server.stop(crash=True)
        try:
            gate.open()
            for each in pair.both:
                read = each.http("GET", f"/api/v1/jobs/{running.id}")
                write = each.http("POST", "/api/v1/jobs", json={"executable": "/bin/true"})
                assert (read.status_code, write.status_code) == (503, 503)
                assert str(pair.server.port) not in read.text
                eventually(lambda each=each: each.http("GET", "/healthz").status_code == 503)
            patient = threads.submit(leader.client.submit, noting(tmp_path / "runs", 6)[5])
        finally:
            pair.server.start()
        assert (waiting.result().outcome, gate.starts) == ("succeeded", 1)
        assert_each_ran_once(leader, tmp_path / "runs", [*ids, patient.result().id])


def test_a_leader_that_is_stopped_lets_go_of_the_lease(pair):
    leader, other = pair.roles()
    with frozen(other):
        assert leader.stop() == 0
        assert pair.sql("SELECT holder, expires_at FROM lease") == [(None, 0)]
    pair.await_takeover(other, time.monotonic())
