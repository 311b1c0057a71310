"""What only PostgreSQL has: its settings, its lock and lease, its indexes, and moving into it."""

import contextlib
import contextvars
import socket
import sqlite3
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import attrs
import pytest

from besgate.admin.move_state import move_state
from besgate.admin.state import keep_local_jobs_on_one_host
from besgate.config import Config, PostgresqlConfig
from besgate.model import ConfigError, Equals, HasKey, HasLabel, Staging, StagingCredential
from besgate.model.errors import DatabaseUnavailable, Superseded
from besgate.state import opening
from besgate.state.opening import open_state
from besgate.store import Commit, SecretKey, Store, keep_to_epoch, migrate, migrations
from besgate.store.database import from_json, to_json
from support import eventually, servers, sh
from support.fixtures import LOCAL
from support.service import Service
from support.store import columns_of, database_at, new_job

pytestmark = pytest.mark.postgresql


@pytest.fixture
def place(database_server):
    return PostgresqlConfig(url=database_server.new_database(), lease=1)


@pytest.fixture
def empty(database_server):
    return PostgresqlConfig(url=database_server.new_database(empty=True))


def opened(state, place):
    with open_state(Config(state=state, postgresql=place), exclusive=True) as (_, store):
        return store.jobs.count(None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("s3cret", "s3cret-wrong"), "password authentication failed"),
        (("s3cret", "s3cret%zz"), "not a URL that libpq can read"),
        (("state_", "missing_"), "does not exist"),
    ],
)
def test_a_failure_to_connect_is_told_without_the_password(place, caplog, change, message):
    with pytest.raises(ConfigError, match=message) as error:
        migrate(PostgresqlConfig(url=place.url.replace(*change)))
    assert "s3cret" not in f"{error.getrepr(style='native')}{caplog.text}{place}"


def test_the_servers_settings_cannot_cost_a_commit_or_a_character(database_server, place):
    name = place.url.rpartition("/")[2]
    database_server.sql(f"ALTER DATABASE {name} SET synchronous_commit = off")
    with database_at(place) as database:
        assert database.read("SHOW synchronous_commit") == [("on",)]
    database_server.sql("CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN1 LOCALE 'C'")
    with pytest.raises(ConfigError, match="must have UTF8"):
        migrate(PostgresqlConfig(url=database_server.url("latin")))


def test_the_first_format_is_upgraded_with_its_secrets_sealed(empty, tmp_path):
    with mock.patch.dict(migrations._SCRIPTS):
        del migrations._SCRIPTS["0002"]
        migrate(empty)
    zeros = {"TEXT": "root", "INTEGER": 1, "DOUBLE": 1.0, "BOOLEAN": False, "JSON": "[]"}
    job = {
        n: zeros[kind] for n, (kind, is_null) in columns_of(empty)["jobs"].items() if not is_null
    }
    variables = {"default_environment": {"A": "s3cret"}}
    with database_at(empty) as database, database.write() as write:
        job |= {"labels": "{}", "resources": "{}"}
        write.insert("jobs", **job | {"phase": "ready", "state": "Pending"})
        write.insert("descriptions", job_id=1, description=to_json({"job": variables}))
        write.insert("plugin_records", plugin="notify", key="k", value='{"url": "s3cret"}')
    migrate(empty, secret_key := SecretKey(tmp_path))
    assert "s3cret" not in str(rows_in(empty))
    with contextlib.closing(Store(empty)) as store:
        assert store.jobs.get([1])[1].line == "root root "
        assert secret_key.open(store.jobs.surroundings([1])[1]) == variables
        assert store.plugin_records(secret_key).all("notify") == {"k": {"url": "s3cret"}}
        assert store._database.read("SELECT name, uid FROM accounts") == [("root", 0)]


def test_a_write_of_an_earlier_epoch_is_refused(place):
    with contextlib.closing(Store(place)) as store:
        first = store.lease.take("one")
        (its := contextvars.copy_context()).run(keep_to_epoch, first)
        its.run(store.key_values.set, "by", "one")
        second = eventually(lambda: store.lease.take("another"))
        with pytest.raises(Superseded):
            its.run(store.key_values.set, "by", "one, late")
        store.lease.release(first, 0)
        assert (store.lease.renew(first), store.lease.renew(second)) == (False, True)
        assert store.key_values.get("by", str) == "one"


def test_a_lease_that_lasts_cannot_be_taken(place):
    with contextlib.closing(Store(attrs.evolve(place, lease=3600))) as store:
        assert (store.lease.take("one"), store.lease.take("another")) == (1, None)
        store.lease.release(1, 0)
        assert store.lease.take("another") == 2


def test_a_leader_that_wakes_has_the_attempts_that_are_over_watched_for(place):
    fates = {
        "adopted": {"phase": "queued"},
        "deferred": {"phase": "ready"},
        "replaced": {"tag": "another"},
        "cancelled": {"phase": "done", "state": "Cancelled", "outcome": "cancelled"},
        "has run": {"phase": "staging_out"},
    }
    with contextlib.closing(Store(attrs.evolve(place, lease=3600))) as store:
        jobs = store.jobs.add([new_job(phase="submitting", tag=tag) for tag in fates])
        first = store.lease.take("one")
        with store._database.write() as write:
            write.run("UPDATE lease SET expires_at = 0")
        store.lease.take("another")
        changed = {job.id: job.changed(**fates[job.tag]) for job in jobs}
        store.jobs.save(Commit(now=2, changed=changed, before={job.id: job for job in jobs}))
        store.lease.release(first, 9)
        assert {each.tag for each in store.strays.of("b")} == {"replaced", "cancelled", "has run"}


def test_a_writer_that_stalls_within_a_pipeline_is_ended(place):
    """The server does not count that as idle, so none of its time limits would end it."""

    def stall():
        with database.write() as write:
            driver = write.driver
            with driver.pipeline():
                driver.execute("INSERT INTO bars VALUES ('stalled') RETURNING name").fetchall()
                store.users.set_barred("next", True)

    with database_at(place) as database, contextlib.closing(Store(place)) as store:
        with pytest.raises(DatabaseUnavailable):
            stall()
        assert database.read("SELECT name FROM bars") == [("next",)]


def test_searches_and_the_engines_rounds_use_their_indexes(database_server, place):
    def plan(ask):
        with mock.patch.object(store._database, "read", wraps=store._database.read) as read:
            ask()
        statement, *values = read.call_args.args
        return str(store._database.read(f"EXPLAIN {statement}", *values))

    ended = {"phase": "done", "state": "Finished", "outcome": "succeeded", "expires_at": 9e9}
    named = ("name", "project", "queue", "native_id", "idempotency_key")
    with contextlib.closing(Store(place)) as store:
        jobs, newest = store.jobs, store.search.newest_ids
        jobs.add(
            [
                new_job(**ended, **dict.fromkeys(named, str(n)), labels={"n": str(n)})
                for n in range(1500)
            ]
        )
        database_server.sql("ANALYZE", place.url)
        wanted = {
            **{f"jobs_by_{n}": lambda n=n: newest([[Equals(n, "7")]], 9) for n in named[:-1]},
            "jobs_by_key": lambda: newest([[HasKey("7", "ann")]], 9),
            "labels_by_value": lambda: newest([[HasLabel("n", "7")]], 9),
            "jobs_unfinished": jobs.backends_in_use,
            "jobs_by_expiry": lambda: jobs.next_expiry(5),
        }
        assert [index for index, ask in wanted.items() if index not in plan(ask)] == []
        to_stop = partial(jobs.to_stop, "b")
        for ask in (lambda: [*jobs.to_activate(Counter())], partial(jobs.active, ["b"]), to_stop):
            assert "Seq Scan on jobs" not in plan(ask)


def test_looking_for_old_events_never_settles_on_reading_them_all(database_server, place):
    with contextlib.closing(Store(place)) as store:
        with store._database.write() as write:
            write.run("""
                INSERT INTO events (job_id, at, owner, state)
                SELECT generate_series(1, 50000), 1, 'ann', 'Pending'""")
        database_server.sql("ANALYZE", place.url)
        for _ in range(20):
            store.events.forget(5.0)
        reused = "SELECT generic_plans FROM pg_prepared_statements WHERE statement LIKE ?"
        assert store._database.column(reused, "%orphaned_at%") == [0]


def test_a_database_and_a_state_directory_belong_together(database_server, place, tmp_path):
    opened(state := tmp_path / "state", place)
    (state / "client.toml").touch()
    with pytest.raises(ConfigError, match="All replicas must share one"):
        opened(tmp_path / "own", place)
    with pytest.raises(ConfigError, match="belongs to a PostgreSQL database"):
        opened(state, None)
    with pytest.raises(ConfigError, match="used with another database"):
        opened(state, PostgresqlConfig(url=database_server.new_database()))
    assert opened(state, place) == 0


def test_local_jobs_keep_the_replicas_on_their_host(place, monkeypatch):
    with contextlib.closing(Store(place)) as store:
        keep_local_jobs_on_one_host(Config(), store)
        store.jobs.add([new_job(backend="local")])
        monkeypatch.setattr(socket, "gethostname", lambda: "another")
        with pytest.raises(ConfigError, match="every replica must run there"):
            keep_local_jobs_on_one_host(Config(), store)


def rows_in(place):
    def shown(row, columns):
        readers = [{"JSON": from_json, "BOOLEAN": bool}.get(kind) for kind, _ in columns.values()]
        return repr([read(v) if read else v for read, v in zip(readers, row, strict=True)])

    rows = {}
    with database_at(place) as database:
        for table, columns in columns_of(place).items():
            columns = dict(sorted(columns.items()))
            found = database.read(f"SELECT {', '.join(columns)} FROM {table}")
            rows[table] = sorted(shown(row, columns) for row in found)
    return rows


def test_a_state_is_moved_whole_while_a_job_runs(database_server, empty, place, tmp_path, gate):
    with servers.scripted() as web, contextlib.ExitStack() as stack:
        service = Service(tmp_path, {"backends.local": LOCAL})
        stack.callback(service.close)
        client, config = service.start().client, Config(state=service.state, postgresql=empty)
        client.wait(client.submit(sh("true", labels={"a": "\t\\N é"}), key="k").id, 60)
        out = Staging("out", target=f"{web.url}/out", credential=StagingCredential(token="t0k"))
        running = service.reach(
            client.submit(gate.job("echo 1 >out", staging=[out])).id, "Executing"
        )
        held = client.hold(client.submit(sh("true", after_any=[running.id])).id)
        token = client.create_token().secret
        client.purge((last := service.run(sh("true"))).id)
        with pytest.raises(ConfigError, match=r"another service .* is already using"):
            move_state(config)
        service.stop()
        with pytest.raises(ConfigError, match="besgate move-state"):
            opened(service.state, empty)
        with pytest.raises(ConfigError, match="not empty"):
            move_state(attrs.evolve(config, postgresql=place))
        assert opened(service.state, None) == 3

        before = rows_in(service.state / "besgate.db")
        service.config.write_text(f'{service.config.read_text()}postgresql.url = "{empty.url}"\n')
        moved = service.cli("move-state", *service.serve_arguments[1:])
        assert "with 3 jobs" in moved.stdout, moved.stderr
        after = rows_in(empty)
        after["facts"] = [row for row in after["facts"] if opening.STATE_ID not in row]
        assert after == before

        gate.open()
        client = service.start().client_for(token)
        assert (client.wait(running.id, 60).outcome, gate.starts) == ("succeeded", 1)
        assert web.last["/out"].headers["authorization"] == "Bearer t0k"
        assert client.wait(client.release(held.id).id, 60).outcome == "succeeded"
        assert client.submit(sh("true", labels={"a": "\t\\N é"}), key="k").id == 1
        assert service.run(sh("true")).id == last.id + 1
        added = service.cli("user", "add", "bea", *service.serve_arguments[1:])
        assert service.client_for(added.stdout.strip()).whoami().name == "bea"


@pytest.fixture
def unmoved(tmp_path, empty):
    migrate(path := tmp_path / "besgate.db")
    with contextlib.closing(Store(path)) as store:
        store.jobs.add([new_job()])
    return Config(state=tmp_path, postgresql=empty)


def test_a_move_that_fails_changes_nothing(database_server, unmoved):
    with contextlib.closing(sqlite3.connect(unmoved.database)) as database, database:
        database.execute("INSERT INTO bars VALUES (?)", ["a\0b"])
    with pytest.raises(ConfigError, match=r"nothing was moved.*NUL"):
        move_state(unmoved)
    assert database_server.sql("SELECT to_regclass('jobs')", unmoved.postgresql.url) == [(None,)]
    assert opened(unmoved.state, None) == 1


def test_a_move_that_is_cut_short_lets_nothing_start_until_it_is_run_again(unmoved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            move_state(unmoved)
    for place in (None, unmoved.postgresql):
        with pytest.raises(ConfigError, match="move"):
            opened(unmoved.state, place)
    assert move_state(unmoved)[0] == opened(unmoved.state, unmoved.postgresql) == 1
