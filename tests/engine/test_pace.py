"""What the engine spends on submitting, in calls and commits. In the simulation."""

from types import SimpleNamespace
from unittest import mock

from besgate.engine.slots import OwnArrays
from besgate.worker.submit import submit
from engine.test_fair_shares import SlowTransfers, world  # noqa: F401


def test_separate_jobs_share_their_commits(world):  # noqa: F811
    with mock.patch.object(world.store.jobs, "save", wraps=world.store.jobs.save) as save:
        assert world.sent(world.submit("ann", "idle", 50, as_array=False)) == 50
    assert save.call_count == 2  # before they are submitted, and after


def test_polls_give_way_to_submissions_but_go_on(world):  # noqa: F811
    async def slowly(workers, task, *arguments):
        workers.delays = (100, 0) if task is submit else (0, 0)
        return await super(SlowTransfers, workers).call(task, *arguments)

    def polls_in(seconds):
        with mock.patch.object(world.scheduler, "poll", wraps=world.scheduler.poll) as poll:
            world.engine.run_for(seconds)
        return poll.call_count

    world.submit("ann", "idle", 1)
    usual = polls_in(40)
    with mock.patch.object(SlowTransfers, "call", slowly):
        world.submit("ben", "idle", 1)
        assert 0 < polls_in(40) <= usual / 2


def test_a_huge_array_does_not_go_whole_even_with_a_throttle():
    def members_read(size):
        backend, asked = mock.MagicMock(index_variable="i"), {"sweep": {"i": f"1..{size}"}}
        jobs = backend.store.jobs
        jobs.descriptions.return_value = {1: mock.Mock(job=asked | {"max_concurrent": 5})}
        jobs.get.return_value = {1: mock.Mock(run_ids=range(size), started_at=None)}
        backend.settings.max_array_size = 1000
        OwnArrays(backend).of(SimpleNamespace(parent=1, slots=1), 100)
        return jobs.unfinished_parts.called

    assert (members_read(10_000), members_read(10_001)) == (True, False)
