"""What the removal of expired jobs makes of a worker's failures and false answers."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from besgate.backend import BackendError, Forwarder
from besgate.config import JobsConfig
from besgate.engine.steps import expire

JOB = SimpleNamespace(id=7, home="/jobs/7-ab", removes_results=True, started_at=1, run_ids=[7])


def is_removed(monkeypatch, call, broken=False):
    """If not, it must have been put off."""
    store, workers = mock.Mock(lease=None), mock.Mock()
    store.jobs.get.return_value = {7: mock.Mock(native_id="1")}
    workers.user.return_value = SimpleNamespace(call=call, broken=broken)
    monkeypatch.setattr(expire.removal, "users_of", mock.AsyncMock(return_value={}))
    monkeypatch.setattr(expire, "handle_of", lambda _, native_id: native_id)
    expiry = expire.Expiry(store, workers, mock.Mock(), JobsConfig(), print)
    asyncio.run(expiry._remove("ann", [JOB]))
    assert store.jobs.delete.called != store.jobs.set_lifetime.called
    return store.jobs.delete.called


@pytest.mark.parametrize(("answer", "removed"), [({JOB.home: False}, True), ({}, False)])
def test_an_answer_that_omits_a_directory_only_puts_its_job_off(monkeypatch, answer, removed):
    """A user can tamper with their own worker, and that must not end everyone's engine."""
    assert is_removed(monkeypatch, mock.AsyncMock(return_value=answer)) is removed


@pytest.mark.parametrize("broken", [False, True])
def test_a_forwarded_job_waits_for_its_worker_but_not_for_the_far_side(monkeypatch, broken):
    async def call(task, *_):
        if task is Forwarder.forget:
            raise BackendError("no")
        return {}

    monkeypatch.setattr(expire, "backend_of", lambda _: "far")
    assert is_removed(monkeypatch, call, broken) is not broken
