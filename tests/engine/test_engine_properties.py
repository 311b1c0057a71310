"""Whatever users, the scheduler, workers and crashes do, in whatever order, the promises hold."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from unittest import mock

import attrs
import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from besgate.backend import Capability, Settings
from besgate.jobdir.attempt_files import JobDirectory
from besgate.model import Action, Outcome, Phase, ServiceUnavailable, State, codec
from besgate.registry import Hooks
from besgate.store import Block, Description, JobRecord, NewJob, Request, Store
from besgate.store.attempts import MAX_DOUBTS
from besgate.store.records import NEW_ID
from besgate.worker import submit as submitting
from simulation.clock import Clock
from simulation.engine import BACKEND, Engine, Workers
from simulation.scheduler import MISHAPS, PROGRAM, Scheduler
from soak.checker import NEXT
from support import sh
from support.service import empty_database

SETTINGS = Settings(slots=4, min_poll_interval=1, max_poll_interval=2, grace=5, timeout=10)
OPTIONAL = [Capability.ARRAYS, Capability.HOLD, Capability.SUSPEND, Capability.LOSSES]
ACTIONS = [Action.HOLD, Action.RELEASE, Action.SUSPEND, Action.RESUME, Action.REQUEUE]

hooks = cache(Hooks)
picks = st.integers(0, 11)
pauses = st.sampled_from([0, 0.3, 1, 3, 8])


def pick(among, number):
    return among[-1 - number % len(among)]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack, self.clock = contextlib.ExitStack(), Clock()
        self.ids, self.after = [], {}
        self.requeues, self.cancelled, self.on_hold = Counter(), set(), set()
        self.asked = []
        self.node_failed, self.forgotten = set(), set()
        """Tags."""

    @initialize(capabilities=st.sets(st.sampled_from(OPTIONAL)), site_mode=st.booleans())
    def set_up(self, capabilities, site_mode):
        enter = self.stack.enter_context
        self.root = Path(enter(tempfile.TemporaryDirectory(dir="/dev/shm")))
        (self.root / "besgate.db").write_bytes(empty_database())
        (jobs_root := self.root / "jobs").mkdir()
        self.jobs_root = jobs_root
        self.store = enter(contextlib.closing(Store(self.root / "besgate.db")))
        self.scheduler = Scheduler(SETTINGS, frozenset({Capability.QUEUEING, *capabilities}))
        self.workers = Workers(self.scheduler)
        parts = enter(self.clock.loop()), self.store, hooks(), self.scheduler, self.workers
        self.new_engine = lambda: Engine(*parts, site_mode)
        self.engine = self.new_engine()
        self.submit(2, "ann", False, False, False, 0.3)

    @property
    def jobs(self):
        return self.store.jobs.get(self.ids)

    def go_on(self, seconds):
        self.engine.wake()
        self.wait(seconds)

    # Users.

    @precondition(lambda self: len(self.ids) < 10)
    @rule(
        count=st.integers(1, 3),
        owner=st.sampled_from(["ann", "ben"]),
        staged=st.booleans(),
        held=st.sampled_from([False, False, False, True]),
        dependent=st.sampled_from([False, False, True]),
        then=pauses,
    )
    def submit(self, count, owner, staged, held, dependent, then):
        after, group = self.ids[-1:] * dependent, f"batch{len(self.ids)}"
        blocks = Block(
            Block.STAGE_IN * staged | Block.RELEASE * held | Block.DEPENDENCIES * bool(after)
        )

        def record():
            home = f"{self.jobs_root}/{group}/members/{NEW_ID}"
            where = {"backend": BACKEND, "home": home, "directory": f"{home}/work"}
            what = {"array_key": group, "blocks": blocks}
            what |= {"has_staging": staged, "stages_out": staged}
            when = {"phase": blocks.phase, "state": State.PENDING, "created_at": self.clock.time()}
            return JobRecord(id=0, owner=owner, account=owner, line=owner, **where, **what, **when)

        for job_id in range(len(self.ids) + 1, len(self.ids) + 1 + count):
            job = sh(PROGRAM, environment={"BESGATE_SIMULATED": str(job_id)})
            new = NewJob(
                record=record(),
                description=Description(job=codec.dump(job, defaults=False)),
                dependencies=[(on, "after_any") for on in after],
            )
            self.ids += [stored.id for stored in self.store.jobs.add([new])]
            self.after[job_id] = after
            self.on_hold |= {job_id} if held else set()
        self.go_on(then)

    @rule(which=picks, then=pauses)
    def cancel(self, which, then):
        self.cancelled.add(job_id := pick(self.ids, which))
        self.store.jobs.request_stop([job_id], Outcome.CANCELLED)
        self.go_on(then)

    @rule(which=picks, action=st.sampled_from(ACTIONS), then=pauses)
    def control(self, which, action, then):
        self.ask(pick(self.ids, which), action)
        self.go_on(then)

    def ask(self, job_id, action):
        numbers = self.store.requests.add([Request(job_id=job_id, backend=BACKEND, action=action)])
        self.asked.append((numbers, job_id, action))
        self.requeues[job_id] += action is Action.REQUEUE
        if action is Action.RELEASE:
            self.on_hold.discard(job_id)

    # The scheduler.

    @precondition(lambda self: self.scheduler.having(Phase.QUEUED))
    @rule(which=picks, then=pauses)
    def start(self, which, then):
        self.start_entry(pick(self.scheduler.having(Phase.QUEUED), which))
        self.wait(then)

    def start_entry(self, entry):
        self.scheduler.start(entry)
        if run := entry.run:
            jobs = self.jobs
            assert not jobs[run.job].outcome, "it has started after its end was reported"
            assert all(jobs[on].outcome for on in self.after[run.job]), "it has not waited"
            assert run.job not in self.on_hold | self.granted_holds(), "it was held"

    def granted_holds(self):
        holds = set()
        for numbers, job_id, action in self.asked:
            if action is Action.RELEASE:
                holds.discard(job_id)
            elif action is Action.HOLD and self.store.requests.answers(numbers) == {
                numbers[0]: None
            }:
                holds.add(job_id)
        return holds

    @precondition(lambda self: self.scheduler.having(Phase.EXECUTING))
    @rule(which=picks, status=st.sampled_from([0, 3]), then=pauses)
    def finish(self, which, status, then):
        self.scheduler.finish(pick(self.scheduler.having(Phase.EXECUTING), which), status)
        self.wait(then)

    @precondition(lambda self: self.scheduler.entries)
    @rule(which=picks, then=pauses)
    def misbehave(self, which, then):
        entry = pick(self.scheduler.entries, which)
        if entry.phase is Phase.EXECUTING and which % 2:
            self.node_failed.add(entry.tag)
            self.scheduler.kill(entry, Outcome.NODE_FAILURE)
        elif entry.run and entry.run.status is not None and which % 2:
            self.scheduler.run_again(entry)
        else:
            if entry.phase is not Phase.DONE or entry.outcome is Outcome.NODE_FAILURE:
                self.forgotten.add(entry.tag)
            self.scheduler.forget(entry)
        self.wait(then)

    @rule(seconds=pauses)
    def take_the_mount_away(self, seconds):
        """What is left cannot be written to. Nothing starts or ends meanwhile."""
        self.jobs_root.rename(away := self.root / "away")
        self.jobs_root.touch()
        self.go_on(seconds)
        self.jobs_root.unlink()
        away.rename(self.jobs_root)

    @rule(mishap=st.sampled_from(MISHAPS))
    def spoil_a_submission(self, mishap):
        if len(self.scheduler.mishaps) < 2:
            self.scheduler.mishaps.append(mishap)

    @rule(seconds=pauses)
    def go_down(self, seconds):
        self.scheduler.down = True
        self.wait(seconds)
        self.scheduler.down = False

    # The service.

    @rule(before=st.sampled_from([0, 0.4, 2]), after=st.sampled_from([0, 0.4, 2]))
    def slow_down(self, before, after):
        self.workers.delays = before, after

    @rule(
        task=st.sampled_from(["submit", "inspect_attempts", "poll", "control", "cancel"]),
        late=st.booleans(),
    )
    def kill_a_worker(self, task, late):
        self.workers.deaths[task] = late

    @rule(then=pauses)
    def crash(self, then):
        self.engine.kill()
        self.engine = self.new_engine()
        self.wait(then)

    @rule(seconds=pauses)
    def fill_the_disk(self, seconds):
        full = ServiceUnavailable("the disk is full")
        with mock.patch.object(self.store.jobs, "save", side_effect=full) as save:
            try:
                self.wait(seconds)
            except* ServiceUnavailable:
                pass
        if save.called:  # the engine has died, or is about to
            self.crash(0)

    @rule(seconds=pauses)
    def wait(self, seconds):
        """What is on its way to the scheduler takes no longer than a call's time limit."""
        late = bool(self.scheduler.on_the_way)
        self.engine.run_for(seconds)
        if (late and seconds) or seconds > 3:
            self.scheduler.arrive()

    # The promises.

    @invariant()
    def all_is_well(self):
        self.nothing_runs_twice_unasked()
        self.results_are_true()
        self.memory_agrees_with_the_disk()

    def nothing_runs_twice_unasked(self):
        runs = self.scheduler.runs
        assert all(n <= 1 + self.requeues[j] for j, n in Counter(r.job for r in runs).items())
        assert set(Counter(run.job for run in runs if not run.over).values()) <= {1}

    def results_are_true(self):
        for job in self.jobs.values():
            runs = [run for run in self.scheduler.runs if run.job == job.id]
            if job.outcome:
                assert all(run.over for run in runs), job
            if job.state is State.FINISHED:
                assert job.exit_code == runs[-1].status, job
            elif job.state is State.CANCELLED:
                assert job.id in self.cancelled, job
            elif job.outcome is Outcome.LOST:
                assert job.tag in self.forgotten, job
                assert [run.status for run in runs if run.tag == job.tag] == [None], job
            elif job.outcome is Outcome.START_FAILURE:
                assert job.tag in self.forgotten | self.scheduler.dropped, job
                assert "never started" in job.reason, job
                assert not any(run.tag == job.tag for run in runs), job
            elif job.outcome is Outcome.REJECTED:
                assert job.doubts >= MAX_DOUBTS, job
            elif job.outcome:
                assert (job.outcome, job.tag in self.node_failed) == (Outcome.NODE_FAILURE, True)

    def memory_agrees_with_the_disk(self):
        def own(job):
            return job.changed(stop=None)

        if self.engine.active:
            stored = {job.id: own(job) for job in self.store.jobs.in_flight(BACKEND)}
            assert {n: own(job) for n, job in self.engine.active.in_flight.items()} == stored

    def come_to_rest(self):
        """Once nothing goes wrong any more, every job ends, and nothing is left over."""
        scheduler = self.scheduler
        self.workers.delays, self.workers.deaths, scheduler.mishaps = (0, 0), {}, []
        for _ in range(60):
            self.wait(4)
            for job in self.jobs.values():
                if job.shown_phase in (Phase.HELD, Phase.SUSPENDED) and not job.outcome:
                    self.ask(job.id, Action.RESUME if job.phase == "suspended" else Action.RELEASE)
                    self.engine.wake()
            for entry in scheduler.having(Phase.EXECUTING):
                scheduler.finish(entry, 0)
            wanted = {job.tag for job in self.jobs.values() if not job.outcome}
            for entry in scheduler.having(Phase.QUEUED):
                if entry.tag in wanted or entry.is_back:  # the rest are for the engine to take out
                    self.start_entry(entry)
            self.all_is_well()
            is_answered = all(self.store.requests.all_answered(n) for n, _, _ in self.asked)
            if is_answered and not (wanted or scheduler.live or scheduler.on_the_way):
                break
        else:
            unfinished = [job for job in self.jobs.values() if not job.outcome]
            raise AssertionError(f"no rest: {scheduler.live}, {unfinished}")
        for job in self.jobs.values():
            states = [event.state for event in self.store.events.of(job.id)]
            assert (states[0], states[-1]) == (State.PENDING, job.state)
            assert all(later in NEXT[earlier] for earlier, later in pairwise(states)), states

    def teardown(self):
        with self.stack:
            if hasattr(self, "engine"):
                try:
                    if not sys.exception():
                        self.come_to_rest()
                finally:
                    self.engine.kill()
                    for entry in self.scheduler.live:
                        self.scheduler.kill(entry, None)


TestEngine = Machine.TestCase
TestEngine.settings = hypothesis.settings(
    max_examples=int(os.environ.get("ENGINE_EXAMPLES", 12)),
    stateful_step_count=40,
    phases=[hypothesis.Phase.generate],  # shrinking takes many minutes
    report_multiple_bugs=False,
)


@pytest.fixture
def machine():
    (machine := Machine()).set_up(set(), site_mode=False)
    yield machine
    machine.teardown()


def test_a_copy_that_outlives_its_job_is_taken_out_though_the_first_cancel_fails(machine):
    machine.spoil_a_submission("twice")
    machine.submit(1, "ben", False, False, False, then=3)
    copy, followed = machine.scheduler.entries[-2:]
    machine.workers.deaths["cancel"] = False
    machine.scheduler.start(followed)
    machine.scheduler.finish(followed, 0)
    machine.wait(8)
    assert (machine.jobs[3].outcome, copy.outcome) == (Outcome.SUCCEEDED, Outcome.CANCELLED)


def crash_once_the_claim_is_taken(machine, job_id):
    """The worker has done its part, and the engine does not live to store that."""
    machine.slow_down(before=0, after=2)
    while not JobDirectory(Path(machine.jobs[job_id].home)).files_of(1).revoked:
        machine.engine.run_for(0.5)
    machine.engine.kill()
    machine.slow_down(before=0, after=0)


def test_a_late_copy_that_was_given_up_before_a_crash_is_replaced(machine):
    machine.spoil_a_submission("late")
    machine.submit(1, "ben", False, False, False, then=0)
    crash_once_the_claim_is_taken(machine, 3)
    machine.scheduler.arrive()
    machine.crash(then=3)
    assert machine.jobs[3].native_id == machine.scheduler.entries[-1].native_id
    machine.come_to_rest()
    assert machine.jobs[3].outcome is Outcome.SUCCEEDED


def test_a_job_that_was_taken_back_by_workers_that_crashed_still_runs(machine):
    machine.ask(1, Action.HOLD)
    while not machine.store.requests.all_answered(machine.asked[-1][0]):
        machine.kill_a_worker("inspect_attempts", late=True)
        machine.go_on(1)
    assert not machine.granted_holds()
    machine.come_to_rest()
    assert (machine.jobs[1].outcome, machine.jobs[1].attempt) == (Outcome.SUCCEEDED, 2)


def test_a_job_whose_directory_is_removed_is_not_run_again_after_a_crash(machine):
    machine.scheduler.start(entry := machine.scheduler.entries[0])
    machine.scheduler.finish(entry, 0)
    shutil.rmtree(machine.jobs[1].home)
    crash_once_the_claim_is_taken(machine, 1)
    machine.crash(then=8)
    assert (machine.jobs[1].outcome, machine.jobs[1].attempt) == (Outcome.SUCCEEDED, 1)


def test_a_member_of_an_array_that_could_not_be_written_can_be_cancelled():
    with mock.patch.object(submitting, "_write", side_effect=OSError(errno.ENOSPC, "full")):
        (machine := Machine()).set_up({Capability.ARRAYS}, site_mode=False)
        try:
            assert machine.jobs[1].tag in {stray.tag for stray in machine.store.strays.of(BACKEND)}
            machine.cancel(1, then=1)
            machine.cancel(0, then=1)
            assert [job.outcome for job in machine.jobs.values()] == [Outcome.CANCELLED] * 2
        finally:
            machine.teardown()


@pytest.mark.parametrize("call", ["poll", "submit"])
def test_a_scheduler_that_is_down_is_asked_less_and_less(machine, call):
    scheduler, calls = machine.scheduler, []
    scheduler.settings = attrs.evolve(SETTINGS, max_poll_interval=30)
    machine.crash(0)
    scheduler.down = True
    with mock.patch.object(scheduler, call, wraps=getattr(scheduler, call)) as asked:
        machine.submit(1, "ben", False, False, False, then=0)
        for _ in range(4):
            machine.wait(60)
            calls.append(asked.call_count - sum(calls))
    assert 1 <= calls[-1] <= 3 < calls[0]
    assert [job.outcome for job in machine.jobs.values()] == [None] * 3
    scheduler.down = False
    machine.wait(60)
    assert [job.phase for job in machine.jobs.values()] == [Phase.QUEUED] * 3
