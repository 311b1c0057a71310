"""The engine's process: the steps for each backend, and those that all share.

It and the front wake each other with single bytes; all else is in the store. It does not recover
from an error of its own, such as a failed commit. It exits, the front starts another, and that one
reloads all that it needs.
"""

import asyncio
import contextlib
import fcntl
import json
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterator

from besgate.backend import Forwarder
from besgate.config import Config
from besgate.engine.active_jobs import ActiveJobs
from besgate.engine.backend_state import BackendState, Wakeup, engine_metrics
from besgate.engine.link import ASK, WAKE, WIND_DOWN
from besgate.engine.steps.after_restore import trace_restored_jobs
from besgate.engine.steps.cancel import Canceller, cancel_strays, find_returned_jobs
from besgate.engine.steps.control import Controller
from besgate.engine.steps.dispatch import Dispatcher
from besgate.engine.steps.expire import Expiry, erase_secrets
from besgate.engine.steps.forward import ForwardingDispatcher, ForwardingPoller
from besgate.engine.steps.inventory import collect_late_usage, read_access_rules, take_inventory
from besgate.engine.steps.poll import Poller
from besgate.engine.steps.stage import Stager
from besgate.engine.steps.unblock import Unblocker
from besgate.engine.transaction import Transaction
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

_SECONDS_BETWEEN_WAKES = 0.02  # at each, every step looks into the store
_CHORES = (
    cancel_strays,
    find_returned_jobs,
    erase_secrets,
    take_inventory,
    read_access_rules,
    collect_late_usage,
)


class Engine:
    def __init__(self, config: Config, workers: Workers, front: asyncio.StreamWriter) -> None:
        """This loads all that is slow to load, and changes nothing: a spare gets this far."""
        self._config, self._workers, self._front = config, workers, front
        self._store, self._hooks = Store(config.store), config.open_hooks()
        self._model = self._hooks.state_model(config.jobs.state_model)
        self._plugins = self._hooks.tables_for_workers(config.plugins)
        self._backends: dict[str, BackendState] = {}
        self._wakeups: list[Wakeup] = []
        self._dispatching: list[asyncio.Task[None]] = []
        workers.on_wake, workers.bind = self._poll_soon, self._store.users.bind

    def start(self, tasks: asyncio.TaskGroup, epoch: int | None) -> None:
        config, store, hooks = self._config, self._store, self._hooks
        secret_key, audit = SecretKey(config.state), AuditLog.of(config)
        keep_to_epoch(epoch)
        clock.resume(config.state)
        tracing = tasks.create_task(trace_restored_jobs(store, self._backends))

        async def after_tracing(run: Callable[[], Awaitable[None]]) -> None:
            await asyncio.shield(tracing)
            await run()

        expiry = Expiry(store, self._workers, audit, config.jobs, self._wake_everyone)
        for name in config.backends:
            driver = config.open_backend(name)
            horizon = submit_horizon(driver.settings)
            active = ActiveJobs(name, store, self._model, config.jobs, hooks.gates_jobs, horizon)
            active.observers.append(self._tell_front)
            # A job that ends may be past its termination time, or have held up a removal.
            active.wake_on(expiry.wakeup, lambda job: job.outcome)
            self._backends[name] = backend = BackendState(
                name, driver, active, self._workers, tasks.create_task, audit.add, config.site_mode
            )
            if not isinstance(driver, Forwarder):
                dispatcher, poller = Dispatcher(backend, secret_key), Poller(backend)
            else:
                dispatcher = ForwardingDispatcher(backend, secret_key, hooks.job_extensions)
                poller = ForwardingPoller(backend, driver)
            stager = Stager(backend, config.staging, self._plugins, secret_key)
            for step in (Canceller(backend), Controller(backend), dispatcher, stager):
                self._wakeups.append(step.wakeup)
                task = tasks.create_task(after_tracing(step.run))
                if step is dispatcher:
                    self._dispatching.append(task)
            tasks.create_task(after_tracing(poller.run))
            for chore in _CHORES:
                tasks.create_task(chore(backend))
        for shared in (Unblocker(store, self._backends, hooks), expiry):
            self._wakeups.append(shared.wakeup)
            tasks.create_task(after_tracing(shared.run))
        tasks.create_task(self._watch_lease(epoch))

    async def listen(self, front: asyncio.StreamReader) -> None:
        """Returns when the front has gone."""
        winding_down = False
        while heard := await front.read(4096):
            if WIND_DOWN in heard:  # submissions that are under way go on
                winding_down = True
                for task in self._dispatching:
                    task.cancel()
            if ASK in heard:
                metrics = engine_metrics(self._backends, self._workers.traffic, winding_down)
                self._front.write(channel.encode(metrics))
            if WAKE in heard:
                self._wake_steps()
                await asyncio.sleep(_SECONDS_BETWEEN_WAKES)

    def _poll_soon(self, name: str, account: str | None) -> None:
        if name in self._backends:
            self._backends[name].wake(account)

    def _tell_front(self, changes: Transaction) -> None:
        if changes.steps or changes.answers:
            self._front.write(WAKE)

    def _wake_steps(self) -> None:
        for wakeup in self._wakeups:
            wakeup.set()

    def _wake_everyone(self) -> None:
        self._wake_steps()
        self._front.write(WAKE)

    async def _watch_lease(self, epoch: int | None) -> None:
        """If only our front is frozen, we would go on polling and staging until our next write."""
        while lease := self._store.lease:
            await asyncio.sleep(lease.seconds / 2)
            with contextlib.suppress(DatabaseUnavailable):
                if lease.epoch() != epoch:
                    raise Superseded("another replica has taken over the engine")


async def main(parent: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=parent, limit=channel.MAX_LINE)
    config = channel.read_settings(await reader.readline(), Config)
    log_as("engine", config.server.log_level)
    with _ending_quietly(config):
        workers = open_workers(config)
        await workers.warm_up()
        if not config.postgresql:
            # After a `kill -9` of the front, its engine may need a moment more to notice.
            lock = config.database.with_name("engine.lock")
            fcntl.flock(os.open(lock, os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
        engine = Engine(config, workers, writer)
        if not (epoch := await reader.readline()).endswith(b"\n"):  # a spare waits here
            os._exit(0)
        async with asyncio.TaskGroup() as tasks:
            engine.start(tasks, json.loads(epoch))
            writer.write(WAKE)  # the first says that we are running
            with contextlib.suppress(ConnectionError):
                await engine.listen(reader)
            os._exit(0)  # the front has gone, and every change is on disk already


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


if __name__ == "__main__":
    asyncio.run(main(become_child("engine")))
