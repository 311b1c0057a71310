"""The service itself: its parts put together, and kept running."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from besgate.config import Config
from besgate.engine.link import EngineProcess
from besgate.model import ServiceUnavailable, clock
from besgate.model.steady_clock import TICK_SECONDS
from besgate.process.pool import open_workers
from besgate.registry import Hooks
from besgate.service.access.authorize import Authorizer, Turns
from besgate.service.access.callers import Audit
from besgate.service.access.removals import carry_out_removals
from besgate.service.access.tokens import TokenIssuer
from besgate.service.cluster import Cluster
from besgate.service.event_feed import EventFeed
from besgate.service.files.job_files import job_files
from besgate.service.files.user_files import AccountFiles, LeftoverFiles
from besgate.service.jobs.control import Control
from besgate.service.jobs.queries import Queries
from besgate.service.jobs.reading import JobReader
from besgate.service.plugin_context import PluginContext
from besgate.service.replica import Replica
from besgate.service.status import Status
from besgate.service.submit.admission import Admission
from besgate.service.submit.submit import Submitting
from besgate.store import Store

log = logging.getLogger(__name__)

_TASK_RETRY_SECONDS = 2
_LONG_READS = 4  # only a few long answers may be in memory at once


class Service:
    def __init__(self, config: Config, store: Store, hooks: Hooks) -> None:
        clock.resume(config.state)
        self.config, self.hooks, self.store = config, hooks, store
        self.state_model = hooks.state_model(config.jobs.state_model)
        self.audit = audit = Audit.of(config)

        self.feed = feed = EventFeed(store)
        self.workers = workers = open_workers(config)
        workers.bind = store.users.bind
        self.engine = engine = EngineProcess(config, on_wake=feed.wake)
        self._replica = store.lease and Replica(config, store.lease, engine, feed)
        self.status = Status(self)

        self.tokens = TokenIssuer(config, store, audit)
        self.authorizer = Authorizer(config, store, hooks, workers, audit)

        self.admission = admission = Admission(config, hooks, store.backends.inventory)
        self.cluster = Cluster(config, store, admission)
        self.submitting = Submitting(self)
        self.turns = Turns(_LONG_READS)
        self.jobs = JobReader(self)
        self.control = Control(self)
        self.queries = Queries(config, store, hooks.filter_terms, self.cluster.nodes)
        self.job_files, self.user_files = partial(job_files, self), partial(AccountFiles, self)
        self.leftovers = partial(LeftoverFiles, self)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep the engine and the plugins' tasks alive."""
        duties = [partial(_keep_running, t) for t in self.hooks.tasks(partial(PluginContext, self))]
        duties.append(partial(_keep_running, partial(carry_out_removals, self)))
        if replica := self._replica:
            work = [replica.listen(), replica.lead_when_free(duties)]
        else:
            work = [self.engine.keep_alive(), *(duty() for duty in duties)]
        tasks = list(map(asyncio.create_task, (self._keep_time(), *work)))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.workers.close()

    async def _keep_time(self) -> None:
        while True:
            clock.save(self.config.state)
            await asyncio.sleep(TICK_SECONDS)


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
