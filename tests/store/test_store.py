"""The store, on each kind of database."""

import contextlib
import resource
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import get_origin, get_type_hints

import pytest
from msgspec.structs import replace

from besgate.model import ConfigError, Outcome, ServiceUnavailable, codec
from besgate.store import Block, Commit, Request, SecretKey, Store, Stray, migrate, pending, users
from besgate.store.commits import JOBS
from besgate.store.sqlite import Sqlite
from support.store import columns_of, database_at, new_job


@pytest.fixture
def stores(new_place):
    """Two on one database, as two processes have."""
    place = new_place()
    with contextlib.closing(Store(place)) as one, contextlib.closing(Store(place)) as other:
        yield one, other


@pytest.mark.parametrize(
    "table",
    [JOBS, users._USERS, users._TOKENS, users._REMOVALS, pending._STRAYS],
    ids=lambda table: table.name,
)
def test_the_migrations_give_a_column_for_each_field_of_a_record(new_place, table):
    def column_for(annotation):
        bare, _, is_optional = codec.unwrap(annotation)
        kinds = {bool: "BOOLEAN", int: "INTEGER", float: "DOUBLE", str: "TEXT"}
        held = (kind for base, kind in kinds.items() if issubclass(get_origin(bare) or bare, base))
        return next(held, "JSON"), is_optional

    wanted = {name: column_for(kind) for name, kind in get_type_hints(table.record).items()}
    assert columns_of(new_place())[table.name] == wanted


def test_a_former_holder_of_a_name_is_set_aside_in_every_table(new_place):
    tables = columns_of(new_place())
    for column, listed in users._NAMED_IN.items():
        having = {name for name, columns in tables.items() if column in columns}
        assert set(listed) == having - {"users", "tokens"}


def test_a_list_of_ids_may_be_longer_than_a_statement_has_room_for(stores):
    one, other = stores
    one.jobs.add([new_job(), new_job(), new_job()])
    many = range(2, 300_000)
    assert other.jobs.existing(many) == other.jobs.get(many).keys() == {2, 3}
    assert (other.jobs.existing([]), other.leftovers.get([])) == (set(), [])


def test_a_value_that_looks_like_sql_or_is_a_bare_number_reads_back(stores):
    one, other = stores
    for value in ("%s ? head(x) IN ? TEXT '; --", 1_700_000_000.123456, 2**53 + 1, False):
        one.key_values.set(str(value), value)
        assert other.key_values.get(str(value), type(value)) == value


def test_routing_counts_a_backends_jobs_without_reading_those_that_have_ended(tmp_path):
    migrate(path := tmp_path / "db")
    kept_back = [new_job(phase="waiting", blocks=n) for n in (Block.ACTIVATION, Block.UPLOADS)]
    others = [new_job(phase=phase) for phase in ("ready", "executing", "held")]
    with contextlib.closing(Store(path)) as store:
        store.jobs.add([*kept_back, *others, *[new_job(phase="done", outcome="failed")] * 2000])
        store.jobs.count(None)
        (reader,) = store._database._readers.values()
        reader.driver.set_progress_handler(lambda: "too many steps", 1000)
        assert store.jobs.unfinished_by_state("b") == {"Pending": 2, "Running": 1}


def test_a_newer_format_is_refused(new_place):
    with database_at(place := new_place()) as database, database.write() as write:
        write.run("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(ConfigError, match="newer version"):
        migrate(place)


def test_a_job_reads_back_as_it_was_stored(stores):
    one, other = stores
    large = {"slots": 2**53, "priority": -(2**40), "exit_code": 2**32, "created_at": 0.1 + 0.2}
    large |= {"name": "null", "reason": "1", "queue": "true"}  # which stay text
    job = new_job(**large, blocks=Block.ACTIVATION, phase="waiting", resources={"é": [1]})
    (stored,) = one.jobs.add([replace(job, sealed=b"\0\xff")])
    assert other.jobs.get([stored.id]) == {stored.id: stored}
    assert other.jobs.descriptions([stored.id]) == {stored.id: job.description}
    assert other.jobs.sealed(stored.id) == b"\0\xff"
    (line,) = other.jobs.to_activate(Counter())
    assert [job.resources for job in line] == ['{"\\u00e9": [1]}']


def test_an_end_is_logged_counted_and_told_to_dependants(stores):
    one, other = stores
    (first,) = one.jobs.add([replace(new_job(has_staging=True), sealed=b"secret")])
    (second,) = one.jobs.add([replace(new_job(), dependencies=[(first.id, "after")])])
    ended = first.changed(phase="done", state="Finished", outcome="succeeded", expires_at=9.0)
    one.jobs.save(Commit(now=2, changed={1: ended}, before={1: first}, steps=[ended]))
    assert [(event.number, event.state) for event in other.events.of(1)] == [
        (1, "Pending"),
        (3, "Finished"),
    ]
    assert [(d.job_id, d.outcome) for d in other.dependencies.settled()] == [
        (second.id, Outcome.SUCCEEDED)
    ]
    assert (other.jobs.sealed(1), other.jobs.expired(10, 5)) == (None, [ended])


def test_a_stray_that_is_given_up_again_is_watched_for_until_the_latest_time(stores):
    def stray(until):
        return Stray(tag="t", backend="b", account="ann", home="/h", watch_until=until)

    one, other = stores
    for times in ([5.5], [9.5, 7.5], [6.5]):
        one.jobs.save(Commit(now=2, strays=list(map(stray, times))))
    assert other.strays.of("b") == [stray(9.5)]


def test_requests_get_numbers_that_are_never_used_again(stores):
    requests = [Request(job_id=n, backend="b", action="hold") for n in range(3)]
    assert [store.requests.add(requests) for store in stores] == [range(1, 4), range(4, 7)]
    assert [request.job_id for request in stores[0].requests.open("b")] == [0, 1, 2] * 2


def test_a_reader_of_the_log_skips_nothing_and_a_key_makes_one_job(stores):
    def submit(store):
        jobs = (new_job(idempotency_key=key) for n in range(40) for key in (f"k{n}", None))
        return [store.jobs.add([job])[0].id for job in jobs][::2]

    def follow():
        seen, cursor = [], 0
        while True:
            is_last_round, last = done.is_set(), stores[0].events.last()
            seen += [job_id for job_id, _, _ in stores[0].events.subjects(cursor + 1, last)]
            cursor = last
            if is_last_round:
                return seen
            done.wait(0.001)

    done = threading.Event()
    with ThreadPoolExecutor() as threads:
        following = threads.submit(follow)
        try:
            keyed, keyed_again = threads.map(submit, stores)
        finally:
            done.set()
    assert keyed == keyed_again
    assert (
        len(set(following.result())) == len(following.result()) == stores[1].jobs.count(None) == 120
    )


def test_plugins_records_are_current_in_every_process(stores, tmp_path):
    one, other = (store.plugin_records(SecretKey(tmp_path)) for store in stores)
    empty = other.all("p")
    assert other.all("p") is empty
    assert one.swap("p", "a", None, {"n": (1,)}, given=one.all("p"))
    assert one.all("p") == other.all("p") == {"a": {"n": [1]}}
    assert (empty, other.has_changed("p", empty), other.all("q")) == ({}, True, {})
    assert not other.swap("p", "a", None, 2)
    assert not other.swap("p", "b", None, 2, given=empty)
    assert other.swap("p", "a", {"n": [1]}, None)
    assert one.all("p") == other.all("p") == {}


def test_sqlites_commits_are_durable(tmp_path):
    migrate(path := tmp_path / "db")
    with database_at(path) as database:
        pragmas = [database.value(f"PRAGMA {n}") for n in ("journal_mode", "synchronous")]
    assert pragmas == ["wal", 2]  # FULL


def test_a_file_that_is_not_our_database_is_left_alone(tmp_path):
    (path := tmp_path / "besgate.db").write_text("someone's notes" * 100)
    with pytest.raises(ConfigError, match="cannot be read as besgate's database"):
        migrate(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["someone's notes" * 100]


def test_no_room_to_empty_the_log_is_an_outage(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    migrate(path := tmp_path / "state.db")
    with contextlib.closing(Sqlite(path)) as database:
        with database.write() as write:
            write.run("CREATE TABLE filler AS SELECT zeroblob(1000000)")
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size, limits[1]))
        try:
            with pytest.raises(ServiceUnavailable, match="cannot write its state"):
                database.empty_log()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert database.empty_log()


def test_recent_ends_are_found_across_the_gap_that_a_restore_leaves(new_place):
    with contextlib.closing(Store(place := new_place())) as store, database_at(place) as database:
        ended, _ = store.jobs.add([new_job(tag="bg1", native_id="7"), new_job()])
        with database.write() as write:
            write.run("UPDATE events SET outcome = 'succeeded' WHERE number = 1")
            write.run("UPDATE events SET number = 1000000 WHERE number = 2")
        assert store.jobs.ended_between(ended.backend, 0, 1_000_000, 2) == [ended]
        assert store.jobs.ended_between(ended.backend, 0, 1_000_000, 1) == []
