"""Reading jobs by their ids. One that the caller may not see looks as if it did not exist."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from lxml import etree

from besgate import jsdl
from besgate.backend import Capability
from besgate.model import Equals, Event, InvalidRequest, Job, JobInfo, Phase, State, codec
from besgate.model.errors import unknown_job
from besgate.service.access.callers import Caller
from besgate.service.event_feed import ENGINE, FEW
from besgate.store import IN_FLIGHT, Block, Delays, Description, JobRecord, Store

if TYPE_CHECKING:
    from besgate.service.service import Service

_MOMENT_SECONDS = 2.0
"""A job that is younger is on its way, unless something is known to be in it."""
_OTHERWISE = {
    Phase.WAITING: "it waits for the site's activation filters",
    Phase.STAGING_IN: "its inputs are being staged",
    Phase.READY: "it waits for besgate to submit it",
    Phase.SUBMITTING: "it waits for the scheduler to answer its submission",
}
_OUR_TURN = {Phase.STAGING_IN, Phase.READY, Phase.SUBMITTING, Phase.STAGING_OUT}
_KEEP_ALIVE_SECONDS = 15
_HIDDEN = "(hidden)"

_Batches = AsyncIterator[tuple[list[Event], int | None]]
_Hindrances = dict[tuple[str, Phase], tuple[str | None, Delays]]
"""By backend and phase: the backend's problem, and why its jobs wait."""
_FIRST_MEMBERS = 16
"""How many of its members stand for a sweep. The rest may take minutes to submit."""
_LOOK_AGAIN_SECONDS = 0.25  # a scheduler's answer is an event, but a reason to wait is none


def explained(store: Store, jobs: Iterable[JobRecord]) -> Iterator[JobRecord]:
    """The jobs, with what now keeps each one waiting in its `reason`."""
    known: _Hindrances = {}
    for job in jobs:
        reason = _reason(store, job, known)
        yield job if reason == job.reason else job.changed(reason=reason)


def _reason(store: Store, job: JobRecord, known: _Hindrances) -> str | None:
    if job.members:
        last = job.members.get(State.PENDING) and store.jobs.last_pending(job.id)
        if job.reason or not last or last.phase in IN_FLIGHT:
            return job.reason
        return (cause := _reason(store, last, known)) and f"member {last.id - job.id}: {cause}"
    cause = None
    if job.phase in _OUR_TURN:
        if (key := (job.backend, job.phase)) not in known:
            known[key] = store.backends.problem(job.backend), store.backends.delays(*key)
        problem, delays = known[key]
        if problem and job.phase in (Phase.READY, Phase.SUBMITTING):
            cause = f"it waits for backend {job.backend}: {problem}"
        else:
            cause = delays.of(job)
    if not cause:
        is_old = job.created_at < time.time() - _MOMENT_SECONDS
        return job.reason or (_OTHERWISE.get(job.phase) if is_old else None)
    return f"{job.reason}; {cause}" if job.reason and job.reason not in cause else cause


class JobReader:
    def __init__(self, service: "Service") -> None:
        config, store, self._feed = service.config, service.store, service.feed
        backends = {name: config.open_backend(name) for name in config.backends}
        self._queueing = {n for n, b in backends.items() if Capability.QUEUEING in b.capabilities}
        self._store, self._jobs, self._events = store, store.jobs, store.events
        self._config, self._extensions = config.jobs, service.hooks.job_extensions
        self._audit, self._turns = service.audit, service.turns

    async def find(self, caller: Caller, ids: Sequence[int]) -> dict[int, JobInfo]:
        """Those of the jobs that exist, and that the caller may see."""

        def read() -> dict[int, JobInfo]:
            jobs = explained(self._store, self._records(caller, ids))
            return {job.id: job.info() for job in jobs}

        return await self._turns.in_thread(caller.name, read) if len(ids) > FEW else read()

    def get(self, caller: Caller, job_id: int) -> JobInfo:
        (job,) = explained(self._store, [self.record(caller, job_id)])
        return job.info()

    def count(self, caller: Caller) -> int:
        if caller.template_token:
            return self._store.search.count([[Equals("template_token", caller.template_token)]])
        return self._jobs.count(caller.visible_owner(self._config))

    async def wait(self, caller: Caller, ids: Sequence[int], seconds: float) -> None:
        """Until they have all ended, or the time is up."""
        now, jobs = self._feed.last_event, (await self.find(caller, ids)).values()
        if unfinished := [job.id for job in jobs if not job.outcome]:
            async for _ in self._feed.follow(now, None, unfinished, seconds=seconds):
                pass

    async def submissions(
        self, caller: Caller, ids: Sequence[int], seconds: float
    ) -> list[JobInfo]:
        """The jobs and each sweep's first members, once none is on its way to a scheduler."""
        shown, awaited, found = list(ids), list[int](), await self.find(caller, ids)
        for job in (found.get(job_id) or self.get(caller, job_id) for job_id in ids):
            shown += job.member_ids[:_FIRST_MEMBERS]
            awaited += job.member_ids[:_FIRST_MEMBERS] or [job.id]

        def has_moved_on() -> bool:
            job = self._jobs.get(awaited[-1:]).get(awaited[-1])
            return not (job and self._is_on_its_way(job))

        deadline = time.monotonic() + seconds
        while awaited and not self._feed.closing and (left := deadline - time.monotonic()) > 0:
            if await self._feed.until(has_moved_on, [ENGINE], min(left, _LOOK_AGAIN_SECONDS)):
                awaited.pop()
                await asyncio.sleep(0)
        found = await self.find(caller, shown)
        return [found[job_id] for job_id in sorted(found)]

    def _is_on_its_way(self, job: JobRecord) -> bool:
        backends = self._store.backends
        if job.backend not in self._queueing or backends.problem(job.backend):
            return False
        if job.reason or job.stop:
            return False
        if job.phase is Phase.READY:
            return not backends.delays(job.backend, job.phase).of(job)
        if job.phase is Phase.STAGING_IN:  # which takes a moment, unless there are copies to make
            stored = self._store.jobs.descriptions([job.id]).get(job.id)
            staging = stored.job.get("staging", ()) if stored else ()
            return not any(entry.get("source") and not entry.get("link") for entry in staging)
        return job.phase is Phase.SUBMITTING or job.blocks == Block.ACTIVATION

    def events(self, caller: Caller, job_id: int) -> tuple[Event, ...]:
        return tuple(self._events.of(self.record(caller, job_id).id))

    async def follow(
        self, caller: Caller, ids: Sequence[int], members: bool, after: int | None, seconds: float
    ) -> _Batches:
        """See `EventFeed.follow`. By default, named jobs from their start, and others from now."""
        owner, spans = caller.visible_owner(self._config), self._events.spans(ids)
        seen = await self.find(caller, ids) if caller.template_token else spans
        for job_id in ids:
            if job_id not in seen or owner not in (None, spans[job_id].owner):
                raise unknown_job(job_id)
        self._feed.read()
        if after is None:
            after = 0 if ids else self._feed.last_event
        elif after > self._feed.last_event:
            raise InvalidRequest(
                f"there is no event {after} yet; is this another service?", ["after"]
            )
        batches = self._feed.follow(
            after, owner, ids, members=members, seconds=seconds, quiet=_KEEP_ALIVE_SECONDS
        )

        async def shown() -> _Batches:
            cursor = 0
            async for events, cursor in batches:
                if caller.template_token:
                    own = {job.id for job in self._records(caller, [e.job for e in events])}
                    events = [event for event in events if event.job in own]
                yield events, cursor
            ends = (span.end or 0 for span in self._events.spans(ids).values())
            if ids and all(0 < end <= cursor for end in ends):
                yield [], None

        return shown()

    def document(self, caller: Caller, job_id: int) -> bytes:
        """The job's effective JSDL, however it arrived."""
        stored = self.description_of(self.own_record(caller, job_id, "read description"))
        if stored.document and not caller.is_read_only:
            return stored.document.encode()
        job = _as_shown_to(caller, codec.load(stored.job, Job))
        written = jsdl.write_job(job, posix=stored.posix, extensions=self._extensions)
        return etree.tostring(written, encoding="utf-8")

    def description(self, caller: Caller, job_id: int) -> Job:
        record = self.own_record(caller, job_id, "read description")
        return _as_shown_to(caller, self.job_of(record))

    def record(self, caller: Caller, job_id: int) -> JobRecord:
        if (job := self._jobs.get([job_id]).get(job_id)) and caller.sees(job, self._config):
            return job
        raise unknown_job(job_id)

    def own_record(self, caller: Caller, job_id: int, action: str) -> JobRecord:
        """For a look inside a job, which is for its owner. Anyone else's try is audited."""
        if (record := self._jobs.get([job_id]).get(job_id)) is None:
            raise unknown_job(job_id)
        if not caller.sees(record, self._config):
            self._audit.record("refused", caller, reason=f"{action} of another's job", job=job_id)
            raise unknown_job(job_id)
        caller.require_own(record)
        if record.owner != caller.name:  # an administrator
            self._audit.record(action, caller, job=job_id, owner=record.owner)
        return record

    def description_of(self, record: JobRecord) -> Description:
        if description := self._jobs.descriptions([record.id]).get(record.id):
            return description
        raise unknown_job(record.id)  # it has just been removed

    def job_of(self, record: JobRecord) -> Job:
        return codec.load(self.description_of(record).job, Job)

    def _records(self, caller: Caller, ids: Sequence[int]) -> list[JobRecord]:
        return [job for job in self._jobs.get(ids).values() if caller.sees(job, self._config)]


def _as_shown_to(caller: Caller, job: Job) -> Job:
    """Variables often hold keys, with which a read-only token would reach further."""
    if not caller.is_read_only:
        return job
    hidden = {"setup": [_HIDDEN for _ in job.setup], "script": job.script and _HIDDEN}
    return job.changed(environment=dict.fromkeys(job.environment, _HIDDEN), **hidden)
