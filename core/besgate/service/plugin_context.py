"""What a plugin's background work is given."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from attrs import define

from besgate.backend import Booked, Booking, Capability
from besgate.config import Config
from besgate.hookspecs import Calendar, Context
from besgate.model import Condition, Event, Outcome, Phase
from besgate.model.errors import DatabaseUnavailable
from besgate.process.login import Login
from besgate.process.pool import Worker
from besgate.registry import Hooks
from besgate.service.access.callers import Audit
from besgate.service.event_feed import RECORDS, EventFeed, Interest
from besgate.service.jobs.queries import MAX_REFERENCES
from besgate.store import Scope, SecretKey, Store, is_barred
from besgate.worker import tasks


@define(slots=False)
class _Calendar(Calendar):
    _worker: Worker
    _backend: str
    default_queue: str | None

    async def reserve(self, booking: Booking) -> str:
        return await self._worker.call(tasks.reserve, self._backend, booking)

    async def reservations(self) -> Sequence[Booked]:
        return await self._worker.call(tasks.reservations, self._backend)

    async def unreserve(self, native_id: str) -> None:
        await self._worker.call(tasks.unreserve, self._backend, native_id)


def _calendar(config: Config, worker: Worker, name: str) -> Calendar | None:
    backend = config.open_backend(name)
    has_one = Capability.RESERVATIONS in backend.capabilities
    return _Calendar(worker, name, backend.settings.default_queue) if has_one else None


class PluginContext(Context):
    def __init__(
        self,
        plugin: str,
        *,
        config: Config,
        hooks: Hooks,
        store: Store,
        feed: EventFeed,
        audit: Audit,
        worker: Worker,
        wake_engine: Callable[[], None],
    ) -> None:
        self._store, self._feed, self._plugin = store, feed, plugin
        self._records = store.plugin_records(SecretKey(config.state))
        self._config, self._hooks = config, hooks
        self._audit, self._wake_engine = audit, wake_engine
        self.sole_account = None if config.site_mode else Login.current().user
        names = sorted(config.backends, key=lambda name: name != config.default_backend)
        self.calendars = {name: _calendar(config, worker, name) for name in names}

    def records(self) -> Mapping[str, Any]:
        return self._records.all(self._plugin)

    async def swap(
        self,
        key: str,
        old: Any,
        new: Any,
        *,
        given: Mapping[str, Any] | None = None,
        secret: bool = False,
    ) -> bool:
        swap = partial(self._records.swap, self._plugin, key, old, new, given, secret)
        done = asyncio.ensure_future(asyncio.to_thread(swap))
        done.add_done_callback(self._after_swap)  # even if whoever asked has hung up
        return await asyncio.shield(done)

    def _after_swap(self, done: asyncio.Future[bool]) -> None:
        if done.cancelled() or done.exception() or done.result():
            self._feed.note_records()

    async def changed(self, since: Mapping[str, Any]) -> None:
        def has_changed() -> bool:
            with contextlib.suppress(DatabaseUnavailable):  # there is news when it is back
                return self._records.has_changed(self._plugin, since)
            return False

        if not await self._feed.until(has_changed, [RECORDS], None):
            await asyncio.Future()  # the service is stopping

    def last_event(self) -> int:
        return self._store.events.last()

    async def events(
        self, after: int, *, owner: str | None, jobs: Collection[int] = (), members: bool = False
    ) -> AsyncIterator[Event]:
        interest = Interest(owner=owner, jobs=jobs, members=members)
        async for batch, _ in self._feed.follow(after, interest, None):
            for event in batch:
                yield event
        if self._feed.closing:  # which must not be taken for the jobs' end
            await asyncio.Future()

    def is_barred(self, name: str) -> bool:
        return is_barred(self._store.users.bars(), name)

    def owners(self) -> Collection[str]:
        if self._hooks.has_foreign_map:
            return super().owners()
        rules = self._config.plugins.get("map", {}).get("rules", ())
        return {
            *(f"{name}:*" for name in self._config.server.authenticators if name != "token"),
            *(re.sub(r"\{\w+\}", "*", rule["owner"]) for rule in rules if "owner" in rule),
            *self._store.users.names(),
            "admin",
        }

    async def job_ids(self, *conditions: Condition) -> Sequence[int]:
        clauses, search = [[condition] for condition in conditions], self._store.search
        newest = await asyncio.to_thread(search.newest_ids, clauses, MAX_REFERENCES, Scope.RUNS)
        return newest[::-1]

    async def cancel(self, job_ids: Sequence[int], phases: Collection[Phase], cause: str) -> None:
        jobs = await asyncio.to_thread(self._store.jobs.get, job_ids)
        if due := sorted(job.id for job in jobs.values() if job.phase in phases and not job.stop):
            await asyncio.to_thread(self._store.jobs.request_stop, due, Outcome.CANCELLED)
            self._wake_engine()
            self.audit("cancel", jobs=due, reason=cause)

    def audit(self, action: str, **facts: object) -> None:
        self._audit.record(action, None, plugin=self._plugin, **facts)
