"""The backend suite's cases for control. What a backend cannot do, it must refuse by name."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import attrs
import pytest

from besgate.backend import Capability
from besgate.model import (
    Action,
    Change,
    Phase,
    Resources,
    UnknownJob,
    UnsupportedFeature,
    WrongState,
)
from besgate.testing.aids import sh
from besgate.testing.rig import Rig

_MINUTES = 60


def _wall_time(minutes: int) -> Resources:
    return Resources(wall_time=minutes * _MINUTES)


def _needs_operator(rig: Rig, action: Action) -> None:
    if action in rig.backend.operator_only and not rig.scheduler.is_operator:
        pytest.skip(f"only the scheduler's operators may {action}")


class ControlCases:
    def test_hold_when_queued(self, rig: Rig) -> None:
        rig.needs(Capability.QUEUEING)
        (job,) = rig.waiting()
        handle = rig.handle(job)
        assert (job.substate, rig.client.hold(job.id).substate) == ("Queued", "Held")
        if rig.has(Capability.HOLD):
            assert rig.phase(job) is Phase.HELD
        else:
            rig.until_gone(handle)
        rig.client.release(job.id)
        assert rig.reach(job.id, "Queued").attempts == (1 if rig.has(Capability.HOLD) else 2)
        assert rig.phase(job) is Phase.QUEUED
        if rig.has(Capability.HOLD):  # and now behind the service's back
            rig.backend.control(Action.HOLD, [handle])
            assert rig.reach(job.id, "Held").waits_for == ("release",)
            assert rig.client.release(job.id).substate == "Queued"

    def test_suspend(self, rig: Rig) -> None:
        job = rig.running("exit 3")
        with pytest.raises(WrongState, match="has started"):
            rig.client.hold(job.id)
        if rig.has(Capability.SUSPEND):
            _needs_operator(rig, Action.SUSPEND)
            assert rig.client.suspend(job.id).substate == "Suspended"
            assert rig.client.resume(job.id).substate == "Executing"
        else:
            with pytest.raises(UnsupportedFeature) as refusal:
                rig.client.suspend(job.id)
            assert refusal.value.names == ("suspend",)
            rig.refused("suspend")
        rig.gate.open()
        assert (rig.ended(job).exit_code, rig.gate.starts) == (3, 1)

    def test_suspend_behind_our_back(self, rig: Rig) -> None:
        # With a job of its own: a node may carry out a quick second pair in the wrong order.
        rig.needs(Capability.SUSPEND)
        _needs_operator(rig, Action.SUSPEND)
        job = rig.running("exit 3")
        rig.backend.control(Action.SUSPEND, [rig.handle(job)])
        rig.reach(job.id, "Suspended")
        rig.client.resume(job.id)
        rig.gate.open()
        assert (rig.ended(job).exit_code, rig.gate.starts) == (3, 1)

    def test_requeue(self, rig: Rig) -> None:
        first = rig.running("echo end", first="echo start")
        hosts = rig.hosts(first)
        others = [node for node in rig.client.nodes() if node.online and node.name not in hosts]
        elsewhere = bool(hosts and others)
        rig.client.requeue(first.id, Change(elsewhere=elsewhere))
        rig.gate.wait_for_start(2, rig.scheduler.patience)
        rig.gate.open()
        second = rig.ended(first)
        assert (second.outcome, second.attempts) == ("succeeded", 2)
        assert rig.client.output(first.id) == b"start\nstart\nend\n"
        assert not (elsewhere and set(second.hosts) & set(hosts))

    def test_modify_when_queued(self, rig: Rig) -> None:
        rig.needs(Capability.QUEUEING)
        rig.needs(Capability.WALL_TIME_LIMIT)
        wanted = rig.scheduler.waiting(rig.gate.job(resources=_wall_time(10)))
        before = rig.reach(rig.client.submit(wanted).id, "Queued")
        rig.client.modify(before.id, Change(resources=_wall_time(20)))
        after = rig.reach(before.id, "Queued")
        assert rig.client.description(after.id).resources.wall_time == 20 * _MINUTES
        assert after.attempts == (1 if rig.has(Capability.MODIFY) else 2)
        if rig.has(Capability.MODIFY):
            assert rig.scheduler.wall_time(after.native_id or "") == 20 * _MINUTES
        handle = rig.handle(after)
        with rig.needing("cpus"):
            rig.client.modify(before.id, Change(resources=Resources(cpus=1)))
        assert rig.reach(before.id, "Queued").attempts == after.attempts + 1
        rig.until_gone(handle)

    def test_modify_when_running(self, rig: Rig) -> None:
        rig.needs(Capability.WALL_TIME_LIMIT)
        job = rig.client.submit(rig.gate.job(resources=_wall_time(10)))
        job = rig.reach(job.id, "Executing")
        with rig.needing("cpus"), pytest.raises(WrongState, match="only its wall time"):
            rig.client.modify(job.id, Change(resources=Resources(cpus=1)))
        _needs_operator(rig, Action.MODIFY)
        longer = Change(resources=_wall_time(20))
        if not (rig.has(Capability.MODIFY) and rig.scheduler.modifies_running_jobs):
            with pytest.raises(UnsupportedFeature) as refusal:
                rig.client.modify(job.id, longer)
            assert refusal.value.names == ("wall_time",)
            rig.refused("way to modify a running job")
            return
        rig.client.modify(job.id, longer)
        assert rig.client.description(job.id).resources.wall_time == 20 * _MINUTES
        if rig.has(Capability.QUEUEING):
            assert rig.scheduler.wall_time(job.native_id or "") == 20 * _MINUTES

    def test_bulk(self, rig: Rig) -> None:
        rig.needs(Capability.QUEUEING)
        job, where = rig.scheduler.waiting(rig.gate.job(labels={"kit": "bulk"})), {"label": "kit"}
        refused, *accepted = rig.client.submit_all([attrs.evolve(job, backend="none"), *[job] * 8])
        assert refused.error is not None
        assert refused.error.names == ("backend",)
        ids = [rig.reach(result.id or 0, "Queued").id for result in accepted]
        handles = [rig.handle(rig.client.get(job_id)) for job_id in ids]
        assert all(bool(handle.index) == rig.has(Capability.ARRAYS) for handle in handles)
        for action, substate in ((Action.HOLD, "Held"), (Action.RELEASE, "Queued")):
            results = rig.client.control(action, where)
            assert [(result.id, result.error) for result in results] == [(n, None) for n in ids]
            assert all(rig.reach(job_id, substate) for job_id in ids)
        assert len(rig.client.control(Action.CANCEL, where)) == len(ids)
        assert {rig.client.wait(n, rig.scheduler.patience).state for n in ids} == {"Cancelled"}
        rig.until_gone(*handles)

    def test_lifetime(self, rig: Rig) -> None:
        job = rig.running()
        handle, soon = rig.handle(job), datetime.now(UTC) + timedelta(seconds=1)
        rig.client.modify(job.id, Change(termination_time=soon))
        *_, last = rig.client.watch(job.id, timeout=rig.scheduler.patience)
        assert last.state == "Cancelled"
        itself = {"activity_id_range": f"{job.id}.."}
        rig.until("the job to expire", lambda: not list(rig.client.jobs(itself)))
        assert not handle.directory.exists()
        assert not rig.is_live(handle)

    def test_purge(self, rig: Rig) -> None:
        job = rig.client.submit(sh("true", hold=True))
        with pytest.raises(WrongState, match="cancel it first"):
            rig.client.purge(job.id)
        ended = rig.ended(rig.client.release(job.id))
        assert (job.substate, ended.exit_code) == ("Held", 0)
        rig.client.purge(job.id)
        assert not Path(ended.directory).parent.exists()
        with pytest.raises(UnknownJob):
            rig.client.get(job.id)
