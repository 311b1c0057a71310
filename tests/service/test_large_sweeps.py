"""A sweep is stored once and in pieces, and is whole or absent."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

from besgate import Change, Job, Resources
from besgate.model import KeyConflict, OverLimit, Role, ServiceUnavailable, UnknownJob
from besgate.service.submit.admission import Admission
from besgate.state.audit_log import is_behind, read_replay
from besgate.store import Commit, Store, commits, copy_database, records
from support import eventually
from support.store import database_at

SCRIPT = "#!/bin/sh\n" + "echo a line of the script\n" * 400
SIZE, PIECE = 95, 20


def sweep(**fields):
    return Job(script=SCRIPT, arguments=["{i}"], sweep={"i": f"1..{SIZE}"}, **fields)


@pytest.fixture
def ann(front, monkeypatch):
    monkeypatch.setattr(records, "PIECE", PIECE)
    return front.session(front.add_user("ann", Role.ADMIN))


@pytest.fixture
def database(front):
    with database_at(front.service.config.database) as database:
        yield database


@pytest.fixture
def midway(monkeypatch):
    """Has a function called once two pieces are stored, as the third is being made."""

    def midway(action):
        def interrupted(*arguments):
            for number, piece in enumerate(records.pieces(*arguments)):
                if number == 2:
                    monkeypatch.setattr(commits, "pieces", records.pieces)
                    action()
                yield piece

        monkeypatch.setattr(commits, "pieces", interrupted)

    return midway


def test_the_script_is_stored_once_and_each_member_reads_whole(ann, database):
    whole = ann.submit(sweep(name="run {i}", stdout="out.{i}", labels={"n": "{i}"}))
    stored = database.read("SELECT description, shared FROM descriptions")
    assert repr(stored).count("#!/bin/sh") == 1
    assert ann.description(whole.id) == sweep(name="run {i}", stdout="out.{i}", labels={"n": "{i}"})
    for number, job_id in enumerate(whole.member_ids, start=1):
        own = {"name": f"run {number}", "labels": {"n": f"{number}"}, "stdout": f"out.{number}"}
        values = {"arguments": [f"{number}"], "environment": {"i": f"{number}"}}
        assert ann.description(job_id) == Job(script=SCRIPT, **own, **values)
        assert (ann.get(job_id).name, ann.get(job_id).labels) == (own["name"], own["labels"])


def test_a_changed_member_leaves_the_others_as_they_were(front, ann, database):
    first, second, *_ = ann.submit(sweep(rerunnable=True)).member_ids
    jobs = front.service.store.jobs
    old = jobs.descriptions([first, second])
    fields = {name: value for name, value in old[first].job.items() if name != "rerunnable"}
    new = records.Description(job=fields | {"name": "new"}, options={"a": "1"}, revision=1)
    jobs.save(
        Commit(now=1, descriptions={first: attrs.evolve(new, job=new.job | {"script": None})})
    )
    assert jobs.descriptions([first, second]) == {first: new, second: old[second]}
    assert "#!" not in database.value("SELECT description FROM descriptions WHERE job_id = 2")


def test_changing_a_sweep_copies_its_script_for_no_member(start_service):
    service = start_service()
    whole = service.client.submit(sweep(hold=True))
    service.client.modify(whole.id, Change(resources=Resources(wall_time=77)))
    last = service.client.description(whole.member_ids[-1])
    assert (last.script, last.resources.wall_time) == (SCRIPT, 77)
    with database_at(service.state / "besgate.db") as database:
        stored = (
            database.read("SELECT * FROM requests"),
            database.read("SELECT * FROM descriptions"),
        )
    assert (len(stored[0]), repr(stored).count("#!/bin/sh")) == (SIZE, 1)


def test_members_that_differ_only_in_their_values_are_admitted_once(ann, monkeypatch):
    asked, admit = [], Admission.admit
    monkeypatch.setattr(Admission, "admit", lambda *a, **k: asked.append(a) or admit(*a, **k))
    whole = ann.submit(sweep(name="run {i}", stdout="out.{i}", working_directory="/data/{i}"))
    assert (len(asked), ann.get(whole.member_ids[-1]).directory) == (1, f"/data/{SIZE}")


def test_a_value_that_begins_with_a_tilde_is_still_in_the_home_directory(ann):
    whole = ann.submit(Job("true", stdout="{to}", sweep={"to": ["here", "~/there", "again"]}))
    members = list(map(ann.description, whole.member_ids))
    assert [(job.stdout, job.relative_to) for job in members] == [
        ("here", {}),
        ("there", {"stdout": "HOME"}),
        ("again", {}),
    ]


def test_nobody_sees_a_member_before_the_last_is_stored(front, ann, database, midway):
    store, seen = front.service.store, []

    def look():
        seen.append(database.value("SELECT count(*) FROM jobs"))
        assert (store.jobs.get([1, 2]), store.jobs.heads("local", "ready")) == ({}, [])
        assert (store.events.last(), store.counts.unfinished(), store.jobs.active(["local"])) == (
            0,
            [],
            [],
        )
        assert store.search.newest_ids([], 9, None) == []
        assert not store.jobs.unfinished_by_state("local")

    midway(look)
    whole = ann.submit(sweep())
    assert seen == [2 * PIECE]
    assert len(store.jobs.get(whole.member_ids)) == store.jobs.unfinished("ann") == SIZE
    assert store.events.last() == SIZE + 1


def test_a_sweep_that_fails_part_way_is_absent_and_is_tidied_away(
    front, ann, database, midway, monkeypatch
):
    def fail():
        raise ServiceUnavailable("the disk has failed")

    midway(fail)
    with pytest.raises(ServiceUnavailable, match="disk has failed"):
        ann.submit(sweep(), key="k")
    whole, jobs = ann.submit(sweep(), key="k"), front.service.store.jobs
    with pytest.raises(UnknownJob):
        ann.get(2)
    assert not jobs.drop_partial_sweep()  # for all that the store knows, it is still being written
    monkeypatch.setattr(commits, "_ABANDONED_SECONDS", -1)
    while jobs.drop_partial_sweep():
        pass
    assert database.column("SELECT id FROM jobs ORDER BY id") == [whole.id, *whole.member_ids]
    assert jobs.unfinished("ann") == SIZE


def test_a_writer_that_was_taken_for_dead_adds_nothing(front, ann, database, midway, monkeypatch):
    monkeypatch.setattr(commits, "_ABANDONED_SECONDS", -1)
    midway(front.service.store.jobs.drop_partial_sweep)
    with pytest.raises(ServiceUnavailable, match="too long"):
        ann.submit(sweep())
    assert database.value("SELECT count(*) FROM jobs") == 0


@pytest.mark.parametrize("refusal", [KeyConflict, OverLimit])
def test_a_sweep_that_is_refused_at_its_last_commit_is_given_up(
    front, ann, database, midway, refusal
):
    def come_between():
        with database.write() as write:
            write.run("UPDATE jobs SET idempotency_key = 'k' WHERE id = 1")
            if refusal is OverLimit:
                write.run("UPDATE job_counts SET unfinished = 1000000")

    ann.submit(Job("true"))
    midway(come_between)
    with pytest.raises(refusal):
        ann.submit(sweep(), key="k" if refusal is KeyConflict else None)
    while front.service.store.jobs.drop_partial_sweep():
        pass
    assert database.column("SELECT id FROM jobs") == [1]


def test_a_restore_has_the_sweep_that_was_being_written_at_the_backup(front, ann, midway, tmp_path):
    config = front.service.config
    midway(lambda: copy_database(config.database, tmp_path / "copy"))
    whole = ann.submit(sweep())
    with contextlib.closing(Store(tmp_path / "copy")) as copy:
        assert is_behind(config.state, copy)
        horizon = copy.backups.horizon()
        with (config.state / "audit.log").open("rb") as log:
            replay = read_replay([log], since=horizon.time, last_id=horizon.last_id)
        copy.backups.go_on(time.time(), replay, None, resume=False)
        assert copy.jobs.get(range(1, 200)).keys() == {whole.id, *whole.member_ids}


def test_a_service_that_is_killed_part_way_runs_no_member(start_service):
    service = start_service()
    job = {"executable": "true", "sweep": {"i": "1..100000"}}
    with ThreadPoolExecutor() as threads, database_at(service.state / "besgate.db") as database:
        sent = threads.submit(service.http, "POST", "/api/v1/jobs", json=job)
        eventually(lambda: database.value("SELECT max(id) FROM jobs"))
        service.kill()
        assert sent.exception()
        with database.write() as write:
            assert write.run("UPDATE partial_sweeps SET written_at = 1").rowcount == 1
        service.start()
        eventually(lambda: not database.read("SELECT 1 FROM partial_sweeps"))
        assert not database.read("SELECT 1 FROM jobs UNION ALL SELECT 1 FROM events")


def test_a_bulk_request_that_meets_an_outage_tells_which_jobs_were_stored(front, ann, monkeypatch):
    jobs, add = front.service.store.jobs, front.service.store.jobs.add

    def add_once(batch):
        if jobs.count(None):
            raise ServiceUnavailable("the disk has failed")
        return add(batch)

    monkeypatch.setattr(jobs, "add", add_once)
    results = ann.submit_all([Job("true")] * 50)
    assert [result.id for result in results] == [*range(1, PIECE + 1), *[None] * (50 - PIECE)]
    assert "disk has failed" in results[-1].error.detail
