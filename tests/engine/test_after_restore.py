"""The step after a restore on each database, and the engine's on directories that are made up."""

import asyncio
import contextlib
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from besgate.config import Config, JobsConfig
from besgate.engine.active_jobs import ActiveJobs
from besgate.engine.meters import Meters
from besgate.engine.steps.after_restore import trace_restored_jobs
from besgate.jobdir import roots
from besgate.model import ConfigError, Phase, State
from besgate.store import Block, Description, JobRecord, NewJob, Store
from besgate.store.attempts import MAX_DOUBTS
from besgate.store.backups import RESTORED, AuditReplay, Restored
from besgate.worker.directories import mark_root
from besgate.worker.inspect import find_last_attempts

TAG, OTHER = "bg" + "a" * 16, "bg" + "b" * 16
QUEUED = {"phase": Phase.QUEUED, "attempt": 1, "tag": TAG, "native_id": "7"}
MODEL = Config().open_hooks().state_model("smoa")


@pytest.fixture
def store(new_place):
    with contextlib.closing(Store(new_place())) as store:
        yield store


def record(job_id, home, **fields):
    fields = {"phase": Phase.READY, "state": State.PENDING, "created_at": time.time()} | fields
    where = {"home": str(home), "directory": "/", "backend": "b", "account": "a", "owner": "o"}
    return JobRecord(id=job_id, line="o", **where, **fields)


def new_job(job_id, home, **fields):
    return NewJob(record=record(job_id, home, **fields), description=Description(job={}))


def add(store, home, **fields):
    return store.jobs.add([new_job(0, home, **fields)])[0].id


def home_with(folder, *holders, tag=None):
    folder.mkdir()
    for attempt, holder in enumerate(holders, 1):
        (folder / f"claim.{attempt}").symlink_to(f"1:{holder}")
    if tag:
        (folder / f"tag.{len(holders)}").write_text(tag)
    return folder


def recovered(store, *ids, forwards=False):
    async def for_each(_, __, trails):
        return find_last_attempts(None, trails)

    store.backups.go_on(time.time(), AuditReplay(), None, resume=True)
    active = ActiveJobs("b", store, MODEL, JobsConfig(), gated=False, submit_horizon=1)

    async def call(_, __, *arguments):
        return mark_root(None, *arguments)

    backend = SimpleNamespace(forwards=forwards, active=active, for_each=for_each, call=call)
    vars(backend).update(store=store, busy=set(), marked=set(), meters=Meters(), audit=Mock())
    asyncio.run(trace_restored_jobs(store, {"b": backend}))
    assert store.key_values.get(RESTORED, Restored) is None
    return [store.jobs.get([job_id])[job_id] for job_id in ids]


def test_numbers_go_on_from_the_clock_and_a_key_goes_to_its_last_job(store):
    expired_since, now = add(store, "/x", idempotency_key="k"), time.time()
    accepted = {n: (new_job(n, "/y", idempotency_key="k"), ()) for n in (5, 6)}
    replay = AuditReplay(accepted=accepted, last_id=6)
    with pytest.raises(ConfigError, match="clock is behind"):
        store.backups.go_on(now - 3600, replay, None, resume=False)
    store.backups.go_on(now, replay, None, resume=False)
    new = add(store, "/z")
    assert new == int(now * 1e6)
    assert store.events.of(new)[0].number > store.events.of(6)[-1].number > now * 1e6
    assert store.jobs.by_key("o", "k").id == 6
    assert store.jobs.existing([expired_since, 5]) == {expired_since, 5}
    assert list(map(tuple, store.counts.unfinished())) == [("b", "ready", "Pending", 4)]


def test_resume_lets_go_only_what_can_be_seen_never_to_have_run(store, tmp_path):
    (tmp_path / "file").touch()
    homes = (tmp_path / "fresh", home_with(tmp_path / "cancelled", "-"), tmp_path / "file")
    fresh, cancelled, unreadable = recovered(store, *(add(store, home) for home in homes))
    assert (fresh.phase, fresh.attempt) == (Phase.READY, 1)
    assert (homes[0] / "claim.1").readlink() == (homes[1] / "claim.2").readlink() == Path("1:-")
    assert (cancelled.blocks, cancelled.attempt) == (Block.RELEASE, 2)
    assert (unreadable.blocks, unreadable.attempt) == (Block.RELEASE, 0)
    assert "no telling" in unreadable.reason


def test_a_forwarded_job_is_never_sent_again_unasked(store, tmp_path):
    under_way = {"phase": Phase.SUBMITTING, "attempt": 1, "tag": TAG}
    ids = add(store, tmp_path / "1"), add(store, tmp_path / "2", **under_way)
    unsent, sent = recovered(store, *ids, forwards=True)
    assert unsent.blocks == Block.RELEASE
    assert (sent.phase, sent.tag, sent.doubts) == (Phase.SUBMITTING, TAG, MAX_DOUBTS)


def test_a_submission_in_doubt_is_given_up_and_watched_for(store, tmp_path):
    job_id = add(store, tmp_path / "1", phase=Phase.SUBMITTING, attempt=1, tag=TAG)
    (job,) = recovered(store, job_id)
    assert (job.tag, [stray.tag for stray in store.strays.of("b")]) == (None, [TAG])


def test_reruns_that_were_made_since_are_not_made_again(store, tmp_path):
    again = add(store, home_with(tmp_path / "1", "7", "-", "9", tag=OTHER), **QUEUED)
    (tmp_path / roots.MARK).touch()
    purged = add(store, tmp_path / "2", **QUEUED | {"tag": "bg" + "c" * 16})
    again, purged = recovered(store, again, purged)
    assert (again.attempt, again.native_id, again.tag, again.reruns) == (3, "9", OTHER, 1)
    assert (purged.phase, purged.reruns) == (Phase.QUEUED, JobsConfig().max_reruns)


@pytest.mark.parametrize("written", [TAG, "x; y", None])
def test_a_tag_that_is_anothers_or_no_tag_is_not_believed(store, tmp_path, written):
    other = add(store, home_with(tmp_path / "1"), **QUEUED)
    job_id = add(store, home_with(tmp_path / "2", "8", tag=written))
    other, job = recovered(store, other, job_id)
    assert (other.phase, other.tag, other.reruns) == (Phase.QUEUED, TAG, 0)
    assert job.native_id == "8"
    assert job.tag not in (TAG, written, None)
