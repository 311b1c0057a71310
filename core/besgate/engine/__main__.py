"""The engine's process: the steps for each backend, and those that all share."""

import asyncio
import contextlib
import fcntl
import json
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from besgate.backend import Backend, Capability, CommandBackend, Forwarder
from besgate.config import Config
from besgate.engine import link
from besgate.engine.active_jobs import ActiveJobs
from besgate.engine.backend_state import BackendState
from besgate.engine.link import ASK, WAKE, WIND_DOWN
from besgate.engine.meters import EngineMetrics
from besgate.engine.steps.after_restore import trace_restored_jobs
from besgate.engine.steps.cancel import Canceller, cancel_strays
from besgate.engine.steps.control import Controller
from besgate.engine.steps.dispatch import Dispatcher
from besgate.engine.steps.expire import Expiry, erase_secrets
from besgate.engine.steps.forward import ForwardingDispatcher, ForwardingPoller
from besgate.engine.steps.inventory import collect_late_usage, read_access_rules, take_inventory
from besgate.engine.steps.poll import Poller
from besgate.engine.steps.stage import Stager
from besgate.engine.steps.unblock import Unblocker
from besgate.engine.transaction import Transaction, log_changes
from besgate.model import ServiceUnavailable, clock
from besgate.model.errors import DatabaseUnavailable, Superseded
from besgate.process import channel
from besgate.process.logs import become_child, log_as
from besgate.process.pool import Workers, open_workers
from besgate.state.audit_log import AuditLog
from besgate.state.lease import StateLease
from besgate.store import SecretKey, Store, keep_to_epoch
from besgate.store.attempts import submit_horizon

log = logging.getLogger("besgate.engine")

_SECONDS_BETWEEN_RINGS = 0.02  # at each, every part looks into the store


class Engine:
    def __init__(self, config: Config, workers: Workers, ring_front: Callable[[], None]) -> None:
        """This loads all that is slow to load, and changes nothing: a spare gets this far."""
        self._config, self._workers, self._ring_front = config, workers, ring_front
        self._backends: dict[str, BackendState] = {}
        workers.on_wake = self._wake
        self._store, self._hooks = Store(config.store), config.open_hooks()
        workers.bind = self._store.users.bind
        self._secret_key = SecretKey(config.state)
        self._model = self._hooks.state_model(config.jobs.state_model)
        self._plugins = self._hooks.tables_for_workers(config.plugins)
        self._audit = audit = AuditLog(config.state, by_host=bool(config.postgresql))
        self._expiry = Expiry(self._store, workers, audit, config.jobs, self._wake_everyone)
        self._wakeups = [self._expiry.wakeup]
        self._dispatching: list[asyncio.Task[None]] = []
        self._winding_down = False

    def start(self, tasks: asyncio.TaskGroup, epoch: int | None) -> None:
        keep_to_epoch(epoch)
        clock.resume(self._config.state)
        search = tasks.create_task(trace_restored_jobs(self._store, self._backends))

        async def after_recovery(run: Callable[[], Awaitable[None]]) -> None:
            await asyncio.shield(search)
            await run()

        for name in self._config.backends:
            driver = self._config.open_backend(name)
            self._backends[name] = backend = self._open_lane(name, backend, tasks)
            dispatcher, poller = self._dispatcher_and_follower(backend, backend)
            canceller, controller = Canceller(backend), Controller(backend)
            stager = Stager(backend, self._config.staging, self._plugins, self._secret_key)
            self._wakeups += [canceller.wakeup, controller.wakeup, dispatcher.wakeup, stager.wakeup]
            for part in (canceller, controller, dispatcher, stager, poller):
                task = tasks.create_task(after_recovery(part.run))
                if part is dispatcher:
                    self._dispatching.append(task)
            for chore in (cancel_strays, erase_secrets, take_inventory, read_access_rules):
                tasks.create_task(chore(backend))
            tasks.create_task(collect_late_usage(backend))
        unblocker = Unblocker(self._store, self._backends, self._hooks)
        self._wakeups.append(unblocker.wakeup)
        tasks.create_task(after_recovery(unblocker.run))
        tasks.create_task(after_recovery(self._expiry.run))
        tasks.create_task(self._watch_lease(epoch))

    def wake(self) -> None:
        """Have every part look into the store for new work."""
        for wakeup in self._wakeups:
            wakeup.set()

    def wind_down(self) -> None:
        """Submit no more. Submissions that are under way go on."""
        self._winding_down = True
        for task in self._dispatching:
            task.cancel()

    def reading(self) -> EngineMetrics:
        return link.reading_of(self._backends, self._workers.traffic, self._winding_down)

    def _open_lane(self, name: str, backend: Backend[Any], tasks: asyncio.TaskGroup) -> BackendState:
        config, forwards = self._config, isinstance(backend, Forwarder)
        gated, horizon = self._hooks.gates_jobs, submit_horizon(backend.settings)
        has_own_indices = Capability.OWN_INDICES in backend.capabilities
        at_a_site = config.site_mode and not forwards
        backend = BackendState(
            name=name,
            settings=backend.settings,
            site_mode=at_a_site,
            capabilities=backend.capabilities,
            operator_only=backend.operator_only,
            hides_jobs=at_a_site,
            forwards=forwards,
            index_variable=backend.index_variable if has_own_indices else None,
            ordering_options=(
                backend.ordering_options if isinstance(backend, CommandBackend) else ()
            ),
            audit=self._audit.add,
            store=self._store,
            active=ActiveJobs(name, self._store, self._model, config.jobs, gated, horizon),
            workers=self._workers,
            spawn=tasks.create_task,
        )
        backend.active.observers += [
            self._tell_front,
            self._expiry.after_commit,
            log_changes,
            backend.meters.after_commit,
        ]
        return backend

    def _dispatcher_and_follower(
        self, backend: BackendState, backend: Backend[Any]
    ) -> tuple[Dispatcher, Poller]:
        if not isinstance(backend, Forwarder):
            return Dispatcher(backend, self._secret_key), Poller(backend)
        dispatcher = ForwardingDispatcher(backend, self._secret_key, self._hooks.job_extensions)
        return dispatcher, ForwardingPoller(backend, backend)

    def _wake(self, backend: str, account: str | None) -> None:
        if backend in self._backends:
            self._backends[backend].wake(account)

    def _tell_front(self, changes: Transaction) -> None:
        if changes.steps or changes.answers:
            self._ring_front()

    def _wake_everyone(self) -> None:
        self.wake()
        self._ring_front()

    async def _watch_lease(self, epoch: int | None) -> None:
        """If only our front is frozen, we would go on polling and staging until our next write."""
        while lease := self._store.lease:
            await asyncio.sleep(lease.seconds / 2)
            with contextlib.suppress(DatabaseUnavailable):
                if lease.epoch() != epoch:
                    raise Superseded("another replica has taken over the engine")


# The engine's process. It and the front ring each other with bytes; all else is in the store.
#
# It does not trace_restored_jobs from an error of its own, such as a failed commit. It exits, the front starts
# another, and that one reloads all that it needs.


async def main(parent: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=parent, limit=channel.MAX_LINE)
    config = channel.read_settings(await reader.readline(), Config)
    log_as("engine", config.server.log_level)
    with _ending_quietly(config):
        await _run(config, reader, writer)


async def _run(config: Config, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    workers = open_workers(config)
    await workers.warm_up()
    if not config.postgresql:
        _wait_for_predecessor(config)
    engine = Engine(config, workers, ring_front=lambda: writer.write(WAKE))
    if not (epoch := await reader.readline()).endswith(b"\n"):  # a spare waits here
        os._exit(0)
    async with asyncio.TaskGroup() as tasks:
        engine.start(tasks, json.loads(epoch))
        writer.write(WAKE)  # the first says that we are running
        with contextlib.suppress(ConnectionError):
            await _listen(engine, reader, writer)
        os._exit(0)  # the front has gone, and every change is on disk already


async def _listen(
    engine: Engine, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    while heard := await reader.read(4096):
        if WIND_DOWN in heard:
            engine.wind_down()
        if ASK in heard:
            writer.write(channel.encode(engine.reading()))
        if WAKE in heard:
            engine.wake()
            await asyncio.sleep(_SECONDS_BETWEEN_RINGS)


@contextlib.contextmanager
def _ending_quietly(config: Config) -> Iterator[None]:
    """Exit with no traceback if we were superseded, or have lost the database or its disk."""
    try:
        yield
    except Exception as error:
        if (state_lease := StateLease.of(config.database)) and not state_lease.lasts():
            os._exit(1)
        known, others = ExceptionGroup("", [error]).split(ServiceUnavailable)
        if others:
            raise
        cause: Exception | None = known
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        log.error("%s", cause)
        os._exit(1)


def _wait_for_predecessor(config: Config) -> None:
    """After a `kill -9` of the front, its engine may need a moment more to notice."""
    lock = config.database.with_name("engine.lock")
    fcntl.flock(os.open(lock, os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)


if __name__ == "__main__":
    asyncio.run(main(become_child("engine")))
