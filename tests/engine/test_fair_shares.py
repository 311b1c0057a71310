"""Jobs that cannot start keep out none that can, and whatever waits says why. In the simulation."""

import contextlib
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

from besgate.backend import Capability, Deferred, Settings
from besgate.config import StagingConfig
from besgate.model import Phase, State, codec
from besgate.registry import Hooks
from besgate.service.jobs.reading import explained
from besgate.store import Block, Description, JobRecord, NewJob, Store
from besgate.store.records import NEW_ID
from besgate.worker.staging.passes import stage_in
from simulation.clock import Clock
from simulation.engine import BACKEND, Engine, Workers
from simulation.scheduler import Scheduler
from support import sh
from support.service import empty_database

SLOTS = 120


class Limited(Scheduler):
    """It defers the jobs of the lines that are `at_limit`."""

    def __init__(self):
        settings = Settings(slots=SLOTS, min_poll_interval=1, max_poll_interval=2)
        super().__init__(settings, frozenset({Capability.QUEUEING, Capability.ARRAYS}))
        self.at_limit, self.deferrals = set(), 0

    def _submit(self, submission):
        if self.at_limit & set(Path(submission.handle.directory).parts):
            self.deferrals += 1
            return Deferred("QOSMaxSubmitJobPerUserLimit")
        return super()._submit(submission)


class SlowTransfers(Workers):
    async def call(self, task, *arguments):
        self.delays = (10_000, 0) if task is stage_in else (0, 0)
        return await super().call(task, *arguments)


class World:
    def __init__(self, root, store, loop):
        self.root, self.store, self.scheduler = root, store, Limited()
        parts = loop, store, Hooks(), self.scheduler, SlowTransfers(self.scheduler)
        self.new_engine = lambda: Engine(*parts, site_mode=False)
        self.engine = self.new_engine()

    def submit(self, owner, queue, count, *, blocks=0, as_array=True):
        def record():
            home, held_by = f"{self.root}/{queue}/{owner}/members/{NEW_ID}", Block(blocks)
            who = {"owner": owner, "account": owner, "line": f"{owner} {queue}"}
            where = {"backend": BACKEND, "home": home, "directory": f"{home}/work"}
            what = {"array_key": who["line"] if as_array else None, "blocks": held_by}
            when = {"phase": held_by.phase, "state": State.PENDING, "created_at": 1}
            return JobRecord(id=0, **who, **where, **what, **when)

        description = Description(job=codec.dump(sh("true"), defaults=False))
        new = NewJob(record=record(), description=description)
        ids = [job.id for job in self.store.jobs.add([new] * count)]
        self.engine.wake()
        self.engine.run_for(5)
        return ids

    def jobs(self, ids):
        return list(explained(self.store, self.store.jobs.get(ids).values()))

    def sent(self, ids):
        return sum(job.native_id is not None for job in self.jobs(ids))

    def show_as(self, phase, ids):
        tags = {job.tag for job in self.jobs(ids)}
        for entry in self.scheduler.live:
            entry.phase = phase if entry.tag in tags else entry.phase
        self.engine.run_for(5)


@pytest.fixture
def world(tmp_path):
    (tmp_path / "besgate.db").write_bytes(empty_database())
    with contextlib.closing(Store(tmp_path / "besgate.db")) as store, Clock().loop() as loop:
        yield (made := World(tmp_path, store, loop))
        made.engine.kill()


@pytest.mark.parametrize("as_array", [True, False], ids=["arrays", "single jobs"])
def test_a_backlog_that_cannot_start_leaves_room_for_its_owner_and_for_others(world, as_array):
    backlog = world.submit("ann", "blocked", 2 * SLOTS, as_array=as_array)
    assert world.sent(backlog) == SLOTS / 2
    assert world.sent(world.submit("ann", "idle", 10)) == 10
    assert world.sent(world.submit("ben", "idle", 10)) == 10
    assert all("their share of the 120 slots" in job.reason for job in world.jobs(backlog[60:]))


def test_many_backlogs_stay_within_the_slots_and_still_leave_room(world):
    for number in range(10):
        world.submit(f"user{number}", "blocked", SLOTS)
    assert len(world.scheduler.live) < SLOTS
    late = world.submit("ben", "idle", 4)
    for _ in late:
        world.show_as(Phase.EXECUTING, late)
    assert world.sent(late) == 4


def test_jobs_that_start_can_fill_every_slot_and_no_more(world):
    ids = world.submit("ann", "idle", 2 * SLOTS)
    for _ in range(10):
        world.show_as(Phase.EXECUTING, ids)
    assert world.sent(ids) == SLOTS
    assert "too few of the 120 slots" in world.jobs(ids)[-1].reason
    assert world.sent(world.submit("ann", "other", 3)) == 1


def test_one_user_with_any_number_of_lines_is_bounded(world):
    with mock.patch.object(world.engine, "run_for"):
        ids = [world.submit("ann", f"queue{number}", 1)[0] for number in range(2 * SLOTS + 5)]
    world.engine.run_for(5)
    assert world.sent(ids) == 2 * SLOTS
    assert world.sent(world.submit("ben", "idle", 1)) == 1


def test_held_jobs_keep_out_neither_their_owners_next_nor_anothers(world):
    world.show_as(Phase.HELD, world.submit("ann", "idle", SLOTS // 2))
    assert world.sent(world.submit("ann", "idle", 10)) == 10
    more = world.submit("ann", "idle", SLOTS)
    for _ in range(10):
        world.show_as(Phase.HELD, more)
    assert world.sent(world.submit("ben", "idle", 5)) == 5


def test_a_limit_in_one_queue_holds_up_only_that_queues_jobs(world):
    world.scheduler.at_limit = {"debug"}
    deferred = world.submit("ann", "debug", 40, as_array=False)
    assert world.sent(world.submit("ann", "idle", 5)) == 5
    assert all("QOSMaxSubmit" in job.reason for job in world.jobs(deferred))
    world.scheduler.at_limit = set()
    world.engine.run_for(5)
    assert {(job.phase, job.reason) for job in world.jobs(deferred)} == {(Phase.QUEUED, None)}


def test_many_lines_at_a_limit_do_not_hammer_the_scheduler(world):
    world.scheduler.at_limit = {"ann"}
    for number in range(30):
        world.submit("ann", f"queue{number}", 1)
    world.scheduler.deferrals = 0
    world.engine.run_for(100)
    assert 30 <= world.scheduler.deferrals <= 100


def test_every_job_tells_of_an_outage_and_none_does_after_it(world):
    world.scheduler.down = True
    ids = world.submit("ann", "idle", 30, as_array=False) + world.submit("ben", "idle", 1)
    assert all("down" in job.reason for job in world.jobs(ids))
    world.scheduler.down = False
    world.engine.run_for(10)
    assert {(job.phase, job.reason) for job in world.jobs(ids)} == {(Phase.QUEUED, None)}


def test_a_barred_users_jobs_say_so(world):
    world.store.users.set_barred("ann", True)
    ids = world.submit("ann", "idle", 20) + world.submit("ann", "idle", 1, blocks=Block.STAGE_IN)
    assert all("has barred" in job.reason for job in world.jobs(ids))


def test_waiting_costs_no_writes_and_its_reason_outlives_the_engine(world):
    backlog = world.submit("ann", "blocked", 2 * SLOTS)
    world.engine.kill()
    with mock.patch.object(world.store._database, "write", side_effect=AssertionError):
        world.engine = world.new_engine()
        for _ in range(10):
            world.engine.wake()
            world.engine.run_for(5)
    assert "their share" in world.jobs(backlog)[-1].reason


def test_long_transfers_keep_out_no_other_users_first_and_those_behind_say_why(world):
    config = StagingConfig()
    hogs = range(config.concurrency // config.concurrency_per_user)
    ids = [n for hog in hogs for n in world.submit(f"user{hog}", "q", 20, blocks=Block.STAGE_IN)]
    first, second = world.jobs(world.submit("ben", "q", 2, blocks=Block.STAGE_IN))
    assert (first.reason, "turn to stage" in second.reason) == ("its inputs are being staged", True)
    assert Counter(job.reason for job in world.jobs(ids)) == {
        first.reason: config.concurrency,
        second.reason: len(ids) - config.concurrency,
    }
