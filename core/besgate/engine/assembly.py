"""Puts the engine together: a lane and its parts for each backend, and the parts that all share."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from besgate.backend import Backend, Capability, CommandBackend, Forwarder
from besgate.config import Config
from besgate.engine import intercom
from besgate.engine.attempts import submit_horizon
from besgate.engine.audit_log import AuditLog
from besgate.engine.canceller import Canceller
from besgate.engine.controller import Controller
from besgate.engine.dispatcher import Dispatcher
from besgate.engine.erasing import erase_secrets
from besgate.engine.expiry import Expiry
from besgate.engine.follower import Follower
from besgate.engine.forwarding import ForwardingDispatcher, ForwardingFollower
from besgate.engine.gatekeeper import Gatekeeper
from besgate.engine.inventory import read_access_rules, take_inventory
from besgate.engine.job_log import log_changes
from besgate.engine.lane import Lane
from besgate.engine.late_usage import collect_late_usage
from besgate.engine.ledger import Ledger
from besgate.engine.meters import Reading
from besgate.engine.recovery import recover
from besgate.engine.stager import Stager
from besgate.engine.strays import cancel_strays, find_returned_jobs
from besgate.engine.transaction import Transaction
from besgate.model import clock
from besgate.model.errors import DatabaseUnavailable, Superseded
from besgate.store import Store, Vault, keep_to_epoch
from besgate.worker.pool import Workers


class Engine:
    def __init__(self, config: Config, workers: Workers, ring_front: Callable[[], None]) -> None:
        """This loads all that is slow to load, and changes nothing: a spare gets this far."""
        self._config, self._workers, self._ring_front = config, workers, ring_front
        self._lanes: dict[str, Lane] = {}
        workers.on_wake = self._wake
        self._store, self._hooks = Store(config.store), config.open_hooks()
        workers.bind = self._store.users.bind
        self._vault = Vault(config.state)
        self._model = self._hooks.state_model(config.jobs.state_model)
        self._plugins = self._hooks.tables_for_workers(config.plugins)
        self._audit = audit = AuditLog(config.state, by_host=bool(config.postgresql))
        self._expiry = Expiry(self._store, workers, audit, config.jobs, self._ring_everyone)
        self._bells = [self._expiry.bell]
        self._dispatching: list[asyncio.Task[None]] = []
        self._winding_down = False

    def start(self, tasks: asyncio.TaskGroup, epoch: int | None) -> None:
        keep_to_epoch(epoch)
        clock.resume(self._config.state)
        recovery = tasks.create_task(recover(self._store, self._lanes))

        async def after_recovery(run: Callable[[], Awaitable[None]]) -> None:
            await asyncio.shield(recovery)
            await run()

        for name in self._config.backends:
            backend = self._config.open_backend(name)
            self._lanes[name] = lane = self._open_lane(name, backend, tasks)
            dispatcher, follower = self._dispatcher_and_follower(lane, backend)
            canceller, controller = Canceller(lane), Controller(lane)
            stager = Stager(lane, self._config.staging, self._plugins, self._vault)
            self._bells += [canceller.bell, controller.bell, dispatcher.bell, stager.bell]
            for part in (canceller, controller, dispatcher, stager, follower):
                task = tasks.create_task(after_recovery(part.run))
                if part is dispatcher:
                    self._dispatching.append(task)
            for chore in (cancel_strays, erase_secrets, take_inventory, read_access_rules):
                tasks.create_task(chore(lane))
            tasks.create_task(collect_late_usage(lane))
            tasks.create_task(find_returned_jobs(lane))
        gatekeeper = Gatekeeper(self._store, self._lanes, self._hooks)
        self._bells.append(gatekeeper.bell)
        tasks.create_task(after_recovery(gatekeeper.run))
        tasks.create_task(after_recovery(self._expiry.run))
        tasks.create_task(self._watch_lease(epoch))

    def ring(self) -> None:
        """Have every part look into the store for new work."""
        for bell in self._bells:
            bell.set()

    def wind_down(self) -> None:
        """Submit no more. Submissions that are under way go on."""
        self._winding_down = True
        for task in self._dispatching:
            task.cancel()

    def reading(self) -> Reading:
        return intercom.reading_of(self._lanes, self._workers.traffic, self._winding_down)

    def _open_lane(self, name: str, backend: Backend[Any], tasks: asyncio.TaskGroup) -> Lane:
        config, forwards = self._config, isinstance(backend, Forwarder)
        gated, horizon = self._hooks.gates_jobs, submit_horizon(backend.settings)
        has_own_indices = Capability.OWN_INDICES in backend.capabilities
        at_a_site = config.site_mode and not forwards
        lane = Lane(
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
            ledger=Ledger(name, self._store, self._model, config.jobs, gated, horizon),
            workers=self._workers,
            spawn=tasks.create_task,
        )
        lane.ledger.observers += [
            self._tell_front,
            self._expiry.after_commit,
            log_changes,
            lane.meters.after_commit,
        ]
        return lane

    def _dispatcher_and_follower(
        self, lane: Lane, backend: Backend[Any]
    ) -> tuple[Dispatcher, Follower]:
        if not isinstance(backend, Forwarder):
            return Dispatcher(lane, self._vault), Follower(lane)
        dispatcher = ForwardingDispatcher(lane, self._vault, self._hooks.job_extensions)
        return dispatcher, ForwardingFollower(lane, backend)

    def _wake(self, backend: str, account: str | None) -> None:
        if backend in self._lanes:
            self._lanes[backend].wake(account)

    def _tell_front(self, changes: Transaction) -> None:
        if changes.steps or changes.answers:
            self._ring_front()

    def _ring_everyone(self) -> None:
        self.ring()
        self._ring_front()

    async def _watch_lease(self, epoch: int | None) -> None:
        """If only our front is frozen, we would go on polling and staging until our next write."""
        while lease := self._store.lease:
            await asyncio.sleep(lease.seconds / 2)
            with contextlib.suppress(DatabaseUnavailable):
                if lease.epoch() != epoch:
                    raise Superseded("another replica has taken over the engine")
