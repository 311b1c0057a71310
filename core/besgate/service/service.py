"""The service itself: its parts put together, and what concerns it as a whole."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

from lxml import etree

from besgate.config import Config
from besgate.engine.link import EngineProcess
from besgate.hookspecs import Element
from besgate.model import (
    BackendInfo,
    ConfigError,
    Node,
    NotAuthorized,
    ServiceInfo,
    ServiceUnavailable,
    clock,
)
from besgate.model.steady_clock import TICK_SECONDS
from besgate.process.pool import open_workers
from besgate.registry import Hooks
from besgate.service.access.authorize import Authorizer
from besgate.service.access.callers import Audit, Caller
from besgate.service.access.removals import Removals
from besgate.service.access.tokens import TokenIssuer
from besgate.service.cluster import Cluster
from besgate.service.event_feed import EventFeed
from besgate.service.files.job_files import Files
from besgate.service.files.user_files import LeftoverFiles
from besgate.service.health import Health
from besgate.service.jobs.control import Control
from besgate.service.jobs.queries import Queries
from besgate.service.jobs.reading import JobReader
from besgate.service.plugin_context import PluginContext
from besgate.service.replica import Replica
from besgate.service.submit.admission import Admission
from besgate.service.submit.submit import Submitting
from besgate.store import Inventory, Store

log = logging.getLogger(__name__)

_BES_EXTENSION = "{http://schemas.ggf.org/bes/2006/08/bes-factory}BESExtension"
_ENGINE_START_SECONDS = 60
_FIRST_INVENTORY_SECONDS = 5
_TASK_RETRY_SECONDS = 2
_LOOK_AGAIN_SECONDS = 0.05


class Service:
    def __init__(self, config: Config, store: Store, hooks: Hooks) -> None:
        if orphaned := sorted(store.jobs.backends_in_use() - set(config.backends)):
            raise ConfigError(
                f"there are unfinished jobs on the backend {orphaned[0]!r}, which is not "
                "configured; keep it in the configuration until they have ended"
            )
        clock.resume(config.state)
        self.config, self.hooks, self.store = config, hooks, store
        self.state_model = hooks.state_model(config.jobs.state_model)
        self.audit = audit = Audit.of(config)
        self.version = version("besgate")

        self.feed = feed = EventFeed(store)
        self.workers = workers = open_workers(config)
        workers.bind = store.users.bind
        self.engine = engine = EngineProcess(config, on_wake=feed.wake)
        self._replica = store.lease and Replica(config, store.lease, engine, feed)
        self.health = Health(config, store, engine, lambda: self._another_leads)

        takes_tokens = "token" in config.server.authenticators
        self.tokens = TokenIssuer(store, audit, config.limits.token_lifetime, takes_tokens)
        self.authorizer = Authorizer(config, store, hooks, workers, audit)
        self._removals = Removals(store, hooks, audit, engine, self.authorizer.names_of)

        self.admission = admission = Admission(config, hooks, store.backends.inventory)
        self.cluster = Cluster(config, store, admission)
        self.submitting = Submitting(config, store, admission, hooks, audit, self._after_commit)
        self.jobs = jobs = JobReader(config, store, hooks.job_extensions, feed, audit)
        self.control = Control(config.jobs, store, admission, jobs, feed, engine.wake, audit)
        self.queries = Queries(config, store, hooks.filter_terms, self.nodes)
        self.files = Files(config.files, admission, self.jobs, self.control, workers, audit)
        self.leftovers = LeftoverFiles(store, workers, audit)

    def _after_commit(self) -> None:
        self.engine.wake()
        self.feed.wake()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep the engine and the plugins' tasks alive. The block begins once the schedulers have
        been heard from, so that even the first client finds the nodes."""
        context = partial(PluginContext, self)
        duties = [
            partial(_keep_running, task)
            for task in (*self.hooks.tasks(context), self._removals.run)
        ]
        if replica := self._replica:
            work = [replica.listen(), replica.lead_when_free(duties)]
        else:
            work = [self.engine.keep_alive(), *(duty() for duty in duties)]
        tasks = list(map(asyncio.create_task, (self._keep_time(), *work)))
        try:
            await _until(lambda: self.healthy, _ENGINE_START_SECONDS)
            await _until(self._has_heard_from_schedulers, _FIRST_INVENTORY_SECONDS)
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.workers.close()
            self.queries.close()

    async def _keep_time(self) -> None:
        while True:
            clock.save(self.config.state)
            await asyncio.sleep(TICK_SECONDS)

    def wind_down(self) -> None:
        """End every wait of a client's, and submit no more."""
        self.feed.close()
        self.engine.wind_down()

    async def finish_submissions(self, deadline: float) -> None:
        """Wait for the submissions under way, so that the next start need not trace them."""
        while self.engine.running:
            if (left := deadline - time.monotonic()) <= 0:
                log.warning("the engine has not finished its submissions; the next one traces them")
                return
            if (reading := await self.engine.read(left)) and reading.wound_down:
                return
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)

    @property
    def healthy(self) -> bool:
        return self.engine.running or self._another_leads

    async def readiness(self) -> tuple[str, list[str]]:
        """In an outage the service still accepts jobs and answers, so it must get requests."""
        findings = await self.health.examine()
        if failing := [name for name, passes in findings.own.items() if not passes]:
            return "not_ready", failing
        if (engine := findings.reading) and any(
            b.awaiting_directory for b in engine.backends.values()
        ):
            return "file_system_outage", []
        return "ready" if all(findings.schedulers.values()) else "scheduler_outage", []

    @property
    def _another_leads(self) -> bool:
        return bool(self._replica and self._replica.another_leads)

    async def metrics(self, caller: Caller) -> bytes:
        if caller.visible_owner(self.config.jobs) is not None:
            raise NotAuthorized("the metrics count everyone's jobs, so they are for observers")
        findings, traffic = await self.health.examine(), dict(self.workers.traffic)

        def scrape() -> bytes:
            from besgate.service.metrics import Scrape  # its library would slow every start

            return Scrape(
                config=self.config,
                store=self.store,
                findings=findings,
                version=self.version,
                accepting=self.submitting.accepting,
                engine_starts=self.engine.starts,
                traffic=traffic,
            ).text()

        return await asyncio.to_thread(scrape)

    def info(self) -> ServiceInfo:
        return ServiceInfo(
            name=self.config.server.name,
            version=self.version,
            accepting=self.submitting.accepting,
            backends=tuple(map(self._backend_info, self.config.backends)),
            state_problem=self._state_problem(),
            keep_for=self.config.jobs.keep_for,
            staging=self.admission.staging.offer,
        )

    def _state_problem(self) -> str | None:
        try:
            self.store.require_room()
        except ServiceUnavailable as error:
            return str(error)
        return "its last write to the database failed" if self.store.last_write_failed else None

    def factory_attributes(self) -> list[Element]:
        own = []
        if self.admission.forwards:  # and so it may take jobs that need more than it advertises
            own.append(element := etree.Element(_BES_EXTENSION))
            element.text = "urn:besgate:bes:1:Forwarding"
        return [*own, *self.hooks.factory_attributes()]

    def nodes(self) -> list[Node]:
        return [node for inventory in self._inventories() for node in inventory.nodes]

    def _inventories(self) -> list[Inventory]:
        return list(filter(None, map(self.store.backends.inventory, self.config.backends)))

    def _has_heard_from_schedulers(self) -> bool:
        rules = self.store.backends.access_rules
        return all(
            backend.problem or (backend.inventory_at and rules(backend.name) is not None)
            for backend in self.info().backends
        )

    def _backend_info(self, name: str) -> BackendInfo:
        problem, at = self.store.backends.problem(name), self.store.backends.inventory_at(name)
        return BackendInfo(
            name=name,
            driver=self.config.driver(name),
            default=name in self.config.routed_backends,
            healthy=problem is None,
            problem=problem,
            inventory_at=datetime.fromtimestamp(at, UTC) if at else None,
        )


async def _keep_running(task: Callable[[], Awaitable[None]]) -> None:
    """A plugin's task is started again after an outage, but not after a fault of its own."""
    while True:
        try:
            return await task()
        except ServiceUnavailable as error:
            log.warning("a plugin's task will be started again, as %s", error)
        except Exception:
            log.exception("a plugin's task has failed, and stays stopped")
            return None
        await asyncio.sleep(_TASK_RETRY_SECONDS)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
