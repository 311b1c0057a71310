"""Work on many jobs is committed in pieces, and another user's goes between them."""

import contextlib
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest

from besgate.backend import Capability, Settings
from besgate.engine.steps.control import Controller
from besgate.hookspecs import ActivationFilter
from besgate.model import Outcome, Phase
from besgate.registry import Hooks
from besgate.store import Block, Request, Store
from besgate.store.records import JOBS_PER_PIECE
from simulation.clock import Clock
from simulation.engine import BACKEND, Engine, Workers
from simulation.scheduler import Scheduler
from support.service import empty_database
from support.store import new_job

MANY = 2 * JOBS_PER_PIECE + 100


class Rig(SimpleNamespace):
    def start(self, seconds=60):
        self.engine = Engine(self.loop, self.store, self.hooks, self.scheduler, self.workers, False)
        self.engine.run_for(seconds)

    def add(self, blocks, owner="ann", size=0, after=None):
        """A job, or a sweep of that size. Returns its id."""
        fields = {"backend": BACKEND, "owner": owner, "blocks": blocks, "phase": Phase.WAITING}
        own = {"blocks": blocks & ~Block.ACTIVATION, "members": {"Pending": size}} if size else {}
        job = new_job(**fields | own)
        job.dependencies = [(after, "after_success")] if after else []
        if size:
            self.store.jobs.add_members(job, [new_job(**fields)] * size)
        return self.store.jobs.add([job])[0].id

    def job(self, job_id):
        return self.store.jobs.get([job_id])[job_id]

    def commit_of(self, job_id):
        return next(n for n, changed in enumerate(self.commits) if job_id in changed)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """Its users are barred, so that their jobs stay ready."""
    (path := tmp_path / "besgate.db").write_bytes(empty_database())
    scheduler, clock, commits = Scheduler(Settings(), frozenset({Capability.QUEUEING})), Clock(), []
    with contextlib.closing(Store(path)) as store, clock.loop() as loop:
        for owner in ("ann", "ben"):
            store.users.set_barred(owner, True)

        def save(commit, real=store.jobs.save):
            real(commit)
            commits.append(commit.changed)
            clock.sleep(0.01)

        monkeypatch.setattr(store.jobs, "save", save)
        parts = {"scheduler": scheduler, "workers": Workers(scheduler), "hooks": Hooks()}
        yield (rig := Rig(store=store, loop=loop, commits=commits, engine=None, **parts))
        if rig.engine:
            rig.engine.kill()
    assert max(map(len, commits), default=0) <= JOBS_PER_PIECE + 2


def test_a_large_cancel_does_not_keep_anothers_waiting(rig):
    sweep, other = rig.add(Block.RELEASE, size=MANY), rig.add(Block.RELEASE, "ben")
    rig.store.jobs.request_stop([sweep, other], Outcome.CANCELLED)
    rig.start()
    assert (rig.job(sweep).members, rig.commit_of(other)) == ({"cancelled": MANY}, 0)


def test_a_large_release_does_not_keep_anothers_waiting(rig):
    sweep, other = rig.add(Block.RELEASE, size=MANY), rig.add(Block.RELEASE, "ben")
    jobs = rig.store.jobs.get(range(sweep + 1, other + 1)).values()
    asked = [Request(job_id=j.id, owner=j.owner, backend=BACKEND, action="release") for j in jobs]
    numbers = rig.store.requests.add(asked)
    rig.start()
    assert rig.store.requests.answers(numbers) == dict.fromkeys(numbers)
    assert (rig.job(other - 1).phase, rig.commit_of(other)) == (Phase.READY, 0)


def test_requests_that_are_held_up_keep_no_other_owners_waiting(rig, monkeypatch):
    """As when the workers of several accounts hang."""
    asked = [
        Request(job_id=rig.add(Block.RELEASE, owner), owner=owner, backend=BACKEND, action="hold")
        for owner in ("abe", "ada", "amy", "ben")
    ]
    rig.store.requests.add(asked[:-1] * JOBS_PER_PIECE)
    numbers = rig.store.requests.add(asked[-1:])

    def take(self, changes, requests, real=Controller._take):
        return real(self, changes, [request for request in requests if request.owner == "ben"])

    monkeypatch.setattr(Controller, "_take", take)
    rig.start(seconds=0.05)
    assert rig.store.requests.answers(numbers) == dict.fromkeys(numbers)


def test_a_sweep_is_not_dispatched_until_all_of_it_is_let_go(rig, monkeypatch):
    """Or a script's array could not go whole."""
    first = rig.add(Block.RELEASE)
    sweep, seen = rig.add(Block.DEPENDENCIES, size=MANY, after=first), []
    with rig.store._database.write() as write:
        write.run("UPDATE dependencies SET outcome = 'succeeded'")
    rig.store.users.set_barred("ann", False)

    def note(_, lines, *__):
        seen.extend(rig.job(sweep + MANY).phase for _ in lines)
        return ()

    monkeypatch.setattr("besgate.engine.steps.dispatch.Dispatcher._choose", note)
    rig.start()
    assert set(seen) == {Phase.READY}


def test_a_failed_dependency_of_large_sweeps_is_passed_on_by_turns(rig):
    first = rig.add(Block.RELEASE)
    sweeps = [rig.add(Block.DEPENDENCIES, size=MANY, after=first) for _ in range(2)]
    rig.store.jobs.request_stop([first], Outcome.CANCELLED)
    rig.start()
    assert [rig.job(sweep).members for sweep in sweeps] == [{"dependency": MANY}] * 2
    assert [rig.commit_of(sweep) for sweep in sweeps] == [1, 2]
    assert not rig.store.dependencies.settled()


def test_a_failure_passes_down_a_chain_with_no_rests(rig):
    first = last = rig.add(Block.RELEASE)
    for _ in range(50):
        last = rig.add(Block.DEPENDENCIES, after=last)
    rig.store.jobs.request_stop([first], Outcome.CANCELLED)
    rig.start()
    commits = (rig.job(last).ended_at - rig.job(first).ended_at) / 0.01
    assert round(commits) == 50


class OnlyBens(ActivationFilter):
    def __init__(self, calls, also):
        self._calls, self._also = calls, also

    def count(self, job):
        self._calls.append(("count", job.id))

    def obstacle(self, job):
        self._calls.append(("ask", job.id))
        return None if job.owner == "ben" or job.id == self._also else "it waits"


def test_a_backlog_at_a_quota_keeps_no_other_job_waiting(rig):
    rig.add(Block.ACTIVATION, size=MANY)
    own, other, calls = rig.add(Block.ACTIVATION), rig.add(Block.ACTIVATION, "ben"), []
    rig.hooks = mock.Mock(wraps=rig.hooks, activation_filters=lambda: [OnlyBens(calls, own)])
    rig.start()
    assert calls.index(("ask", other)) == JOBS_PER_PIECE
    assert [rig.job(n).phase for n in (own, other)] == [Phase.READY] * 2
    assert rig.job(own - 1).reason == "it waits"


def test_a_round_counts_each_job_once_however_many_pieces_it_has(rig):
    sweep, calls = rig.add(Block.ACTIVATION, "ben", size=MANY), []
    rig.hooks = mock.Mock(wraps=rig.hooks, activation_filters=lambda: [OnlyBens(calls, None)])
    rig.start()
    assert Counter(kind for kind, _ in calls) == {"ask": MANY, "count": MANY}
    assert rig.job(sweep + MANY).phase is Phase.READY


def crash_at_the_second_commit(rig):
    database = rig.store._database
    return mock.patch.object(database, "write", side_effect=[database.write(), OSError])


def test_a_removal_that_is_cut_short_is_done_again(rig):
    rig.store.jobs.request_stop([sweep := rig.add(Block.RELEASE, size=MANY)], Outcome.CANCELLED)
    rig.start()
    with crash_at_the_second_commit(rig), pytest.raises(OSError):  # noqa: PT011
        rig.store.jobs.delete([sweep])
    assert rig.store.jobs.existing(range(MANY + 2)) == {sweep, *range(JOBS_PER_PIECE + 2, MANY + 2)}
    rig.store.jobs.delete([sweep])
    assert (rig.store.jobs.count(None), rig.store.jobs.existing(range(MANY + 2))) == (0, set())
    assert rig.store._database.value("SELECT count(*) FROM past_jobs") == MANY


def test_a_cancel_that_is_cut_short_reaches_the_whole_sweep(start_service, gate):
    service = start_service()
    sweep = service.client.submit(gate.job(sweep={"i": f"1..{MANY}"}, hold=True)).id
    service.stop()
    with service.store() as store:
        with crash_at_the_second_commit(Rig(store=store)), pytest.raises(OSError):  # noqa: PT011
            store.jobs.request_stop([sweep], Outcome.CANCELLED)
        assert (
            sum(bool(job.stop) for job in store.jobs.get(range(MANY + 2)).values())
            == JOBS_PER_PIECE
        )
    assert service.start().client.wait(sweep, 60).members["Cancelled"] == MANY


def test_a_member_that_is_named_beside_its_sweep_is_requeued_only_once(start_service, gate):
    service = start_service()
    sweep = service.client.submit(gate.job(sweep={"i": f"1..{MANY}"}, hold=True)).id
    results = service.client.control("requeue", range(sweep, sweep + MANY + 1))
    assert not any(result.error for result in results)
    with service.store() as store:
        assert store._database.value("SELECT count(*) FROM requests") == MANY
