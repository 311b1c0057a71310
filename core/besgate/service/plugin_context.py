"""What a plugin's background work is given."""

import asyncio
import contextlib
import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from attrs import define, evolve

from besgate.backend import Backend, Booked, Booking, Capability
from besgate.hookspecs import Calendar, Context, JobFiles, Session
from besgate.model import Condition, Event, NotAuthorized, Outcome, Phase
from besgate.model.errors import DatabaseUnavailable
from besgate.process.login import Login
from besgate.process.pool import Worker
from besgate.service.access.callers import Caller
from besgate.service.event_feed import RECORDS
from besgate.service.files.job_files import Output
from besgate.service.jobs.queries import MAX_REFERENCES
from besgate.store import Scope, SecretKey, is_barred

if TYPE_CHECKING:
    from besgate.service.service import Service

T = TypeVar("T")


@define(slots=False)
class _Calendar(Calendar):
    _worker: Worker
    _backend: str
    default_queue: str | None

    async def reserve(self, booking: Booking) -> str:
        return await self._worker.call(Backend.reserve, self._backend, booking)

    async def reservations(self) -> Sequence[Booked]:
        return await self._worker.call(Backend.reservations, self._backend)

    async def unreserve(self, native_id: str) -> None:
        await self._worker.call(Backend.unreserve, self._backend, native_id)


class PluginContext(Context):
    def __init__(self, service: "Service", plugin: str) -> None:
        self._service, self._plugin, config = service, plugin, service.config
        self._store, self._feed, worker = service.store, service.feed, service.workers.service
        self._records = service.store.plugin_records(SecretKey(config.state))
        self.sole_account = None if config.site_mode else Login.current().user
        names = sorted(config.backends, key=lambda name: name != config.default_backend)
        self.calendars = {
            name: _Calendar(worker, name, backend.settings.default_queue)
            if Capability.RESERVATIONS in (backend := config.open_backend(name)).capabilities
            else None
            for name in names
        }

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
        async for batch, _ in self._feed.follow(after, owner, jobs, members=members):
            for event in batch:
                yield event
        if self._feed.closing:  # which must not be taken for the jobs' end
            await asyncio.Future()

    def is_barred(self, name: str) -> bool:
        return is_barred(self._store.users.bars(), name)

    def owners(self) -> Collection[str]:
        if self._service.hooks.has_foreign_map:
            return super().owners()
        config = self._service.config
        rules = config.plugins.get("map", {}).get("rules", ())
        return {
            *(f"{name}:*" for name in config.server.authenticators if name != "token"),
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
            self._service.engine.wake()
            self.audit("cancel", jobs=due, reason=cause)

    async def session(self, job_id: int) -> Session:
        look, open_for = partial(self._submitter_of, job_id), partial(Session, self._service)
        auditing = partial(self._service.audit.refusals, plugin=self._plugin, job=job_id)
        caller = await look()
        return cast(Session, _Checked(look, auditing, open_for, caller, open_for(caller)))

    async def _submitter_of(self, job_id: int) -> Caller:
        jobs, own = self._store.jobs, self._service.hooks.extensions_of(self._plugin)
        if (job := jobs.get([job_id]).get(job_id)) and not job.outcome:
            stored = jobs.descriptions([job_id, job.parent or job_id])
            submitter = stored[job.parent or job_id].submitter
            if submitter and own.intersection(stored[job_id].job.get("extensions", ())):
                caller = await self._service.authorizer.again(submitter, self._plugin)
                if caller.name == job.owner:
                    return caller
        raise NotAuthorized(f"{job_id} is no unfinished job with an extension of {self._plugin}")

    def audit(self, action: str, **facts: object) -> None:
        self._service.audit.record(action, None, plugin=self._plugin, **facts)


@define
class _Checked:
    """Stands for the session of a job's submitter, or for files that come from it. Each call, and
    each piece of a stream, passes the map and the bars anew."""

    _look: Callable[[], Awaitable[Caller]]
    _auditing: Callable[[], contextlib.AbstractContextManager[None]]
    _open_for: Callable[[Caller], Any]
    _caller: Caller | None = None
    _opened: Any = None
    """What `_open_for` has made for that caller. Files are not opened until their first call."""

    def __getattr__(self, name: str) -> Any:
        if name in ("job_files", "user_files"):
            return partial(self._files, name)
        if name == "read_document":  # which could not wait for the check
            raise AttributeError("a task reads a job's JSDL with `document`")
        if not self._opened or inspect.iscoroutinefunction(member := getattr(self._opened, name)):
            return partial(self._call, name)
        if isinstance(self._opened, JobFiles):  # `read`, which follows `describe`
            return lambda *args, **keywords: self._pieces(member(*args, **keywords), self._caller)
        return member  # the session's others reach no job and no file

    def _files(self, name: str, /, *args: object, **keywords: object) -> "_Checked":
        def open_for(caller: Caller) -> object:
            return getattr(self._open_for(caller), name)(*args, **keywords)

        return _Checked(self._look, self._auditing, open_for)

    async def _call(self, name: str, /, *args: object, **keywords: object) -> object:
        with self._auditing():
            if (caller := await self._look()) != self._caller:
                self._caller, self._opened = caller, self._open_for(caller)
            answer = await getattr(self._opened, name)(*args, **keywords)
        if isinstance(answer, Output):
            return evolve(answer, pieces=self._pieces(answer.pieces, caller))
        return self._pieces(answer, caller) if isinstance(answer, AsyncIterator) else answer

    async def _pieces(self, stream: AsyncIterator[T], opener: Caller | None) -> AsyncIterator[T]:
        async for piece in stream:
            with self._auditing():
                if await self._look() != opener:
                    raise NotAuthorized("the rights of the job's submitter have changed")
            yield piece
