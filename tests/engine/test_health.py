"""Whose fault a failed call is, with real workers that cannot start."""

import asyncio
import contextlib
import time
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest

from besgate.backend import Settings, Unavailable
from besgate.engine.backend_state import BackendState, engine_metrics
from besgate.engine.steps.dispatch import Dispatcher
from besgate.model import codec
from besgate.model.metrics import EngineMetrics
from besgate.process.channel import Failure, Setup
from besgate.process.pool import Worker
from besgate.service.status import Status
from besgate.store import Store
from besgate.worker import submit
from besgate.worker.submit import Receipt
from support.service import empty_database


@pytest.fixture
def store(tmp_path):
    (database := tmp_path / "besgate.db").write_bytes(empty_database())
    with contextlib.closing(Store(database)) as store:
        yield store


def backend_that_starts_no_worker(store, site_mode=False):
    error = Unavailable("the launcher cannot check") if site_mode else OSError("no more processes")
    launch = mock.AsyncMock(side_effect=error)
    pool = defaultdict(
        lambda: Worker("worker", launch, Setup({}, site_mode), 1, print, contextlib.nullcontext)
    )
    active = mock.Mock(in_flight={}, **{"slot_use.return_value.by_owner.total.return_value": 0})
    active.store = store
    driver = SimpleNamespace(settings=Settings(), capabilities=(), operator_only=())
    workers = SimpleNamespace(user=pool.__getitem__, of_backend=pool.__getitem__)
    return BackendState("hpc", driver, active, workers, asyncio.create_task, print, site_mode)


def fail_to_submit(backend, account):
    with pytest.raises(Unavailable) as raised:
        asyncio.run(backend.call(account, submit.submit, ()))
    job = SimpleNamespace(owner=account, account=account, line=account)
    Dispatcher(backend, None)._pace([job], [Receipt(failure=Failure.of(raised.value))])


def examine(store, backend=None):
    """Whether the workers work, and the scheduler. With no backend, on a standby."""
    reading = backend and codec.load(
        codec.dump(engine_metrics({"hpc": backend}, {}, False)), EngineMetrics
    )
    engine = SimpleNamespace(read=mock.AsyncMock(return_value=reading), runs_elsewhere=not backend)
    service = SimpleNamespace(config=SimpleNamespace(backends=["hpc"]), store=store, engine=engine)
    health = asyncio.run(Status(service).health())
    return health.checks["workers"], health.schedulers["hpc"]


def test_no_replica_blames_the_scheduler_for_the_services_worker(store):
    backend = backend_that_starts_no_worker(store)
    assert asyncio.run(backend.poll([])) is None
    assert (examine(store, backend), examine(store)) == ((False, True), (True, True))


def test_a_users_worker_that_cannot_start_is_ours(store):
    fail_to_submit(backend := backend_that_starts_no_worker(store), "ann")
    assert (examine(store, backend), examine(store)) == ((False, True), (True, True))
    backend.note_health(None)  # as the inventory does
    assert examine(store, backend) == (False, True)


def test_at_a_site_it_takes_two_accounts_and_no_answer_since(store):
    fail_to_submit(backend := backend_that_starts_no_worker(store, site_mode=True), "ann")
    assert examine(store, backend) == (True, True)
    fail_to_submit(backend, "ben")
    assert examine(store, backend) == (False, True)
    with mock.patch.object(backend.workers.user("cy"), "call", mock.AsyncMock(return_value=())):
        asyncio.run(backend.call("cy", submit.submit, ()))
    assert examine(store, backend) == (True, True)


def test_a_failure_that_nothing_tries_again_is_forgotten(store):
    fail_to_submit(backend := backend_that_starts_no_worker(store), "ann")
    with mock.patch("time.monotonic", return_value=time.monotonic() + 3600):
        assert not backend.health.user_workers_fail
