"""Reading jobs by their ids. One that the caller may not see looks as if it did not exist."""

import re
from collections.abc import AsyncIterator, Sequence

import attrs
from lxml import etree

from besgate import jsdl
from besgate.config import JobsConfig
from besgate.jsdl import Extensions
from besgate.model import (
    Equals,
    Event,
    InvalidRequest,
    Job,
    JobInfo,
    codec,
)
from besgate.service.access.audit import Audit
from besgate.service.access.callers import Caller, unknown_job
from besgate.service.jobs.info import job_info
from besgate.service.jobs.waiting import explained
from besgate.service.news import Interest, News
from besgate.store import Description, JobRecord, Store

_KEEP_ALIVE_SECONDS = 15
_HIDDEN = "(hidden)"

_Batches = AsyncIterator[tuple[list[Event], int]]


def parse_job_id(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


class Jobs:
    def __init__(
        self, config: JobsConfig, store: Store, extensions: Extensions, news: News, audit: Audit
    ) -> None:
        self._store = store
        self._jobs, self._events, self._news = store.jobs, store.events, news
        self._search = store.search
        self._config, self._extensions, self._audit = config, extensions, audit

    def find(self, caller: Caller, ids: Sequence[int]) -> dict[int, JobInfo]:
        """Those of the jobs that exist, and that the caller may see."""
        records = explained(self._store, self._records(caller, ids))
        return {record.id: job_info(record) for record in records}

    def get(self, caller: Caller, job_id: int) -> JobInfo:
        return job_info(*explained(self._store, [self.record(caller, job_id)]))

    def count(self, caller: Caller) -> int:
        if caller.template_token:
            return self._search.count([[Equals("template_token", caller.template_token)]])
        return self._jobs.count(caller.visible_owner(self._config))

    async def wait(self, caller: Caller, ids: Sequence[int], seconds: float) -> dict[int, JobInfo]:
        """As `find`, once they have all ended or the time is up."""
        unfinished = [record.id for record in self._records(caller, ids) if not record.outcome]
        if unfinished:
            interest = Interest(owner=None, jobs=unfinished)
            async for _ in self._news.follow(self._news.last_event, interest, seconds):
                pass
        return self.find(caller, ids)

    def events(self, caller: Caller, job_id: int) -> list[Event]:
        return self._events.of(self.record(caller, job_id).id)

    def follow(
        self, caller: Caller, ids: Sequence[int], members: bool, after: int | None, seconds: float
    ) -> _Batches:
        """See `News.follow`. By default, named jobs from their start, and all others from now."""
        owner, spans = caller.visible_owner(self._config), self._events.spans(ids)
        seen = self.find(caller, ids) if caller.template_token else spans
        for job_id in ids:
            if job_id not in seen or owner not in (None, spans[job_id].owner):
                raise unknown_job(job_id)
        self._news.read()
        if after is None:
            after = 0 if ids else self._news.last_event
        elif after > self._news.last_event:
            raise InvalidRequest(
                f"there is no event {after} yet; is this another service?", ["after"]
            )
        interest = Interest(owner=owner, jobs=ids, members=members)
        batches = self._news.follow(after, interest, seconds, _KEEP_ALIVE_SECONDS)
        return self._only_seen(caller, batches) if caller.template_token else batches

    async def _only_seen(self, caller: Caller, batches: _Batches) -> _Batches:
        async for events, cursor in batches:
            seen = {job.id for job in self._records(caller, [event.job for event in events])}
            yield [event for event in events if event.job in seen], cursor

    def have_ended(self, ids: Sequence[int], by_event: int) -> bool:
        """Whether each job's last event is among those up to that number."""
        return all(0 < (span.end or 0) <= by_event for span in self._events.spans(ids).values())

    def document(self, caller: Caller, job_id: int) -> bytes:
        """The job's effective JSDL, however it arrived."""
        stored = self.description_of(self.own_record(caller, job_id, "read description"))
        if stored.document and not caller.is_read_only:
            return stored.document.encode()
        job = _as_shown_to(caller, codec.load(stored.job, Job))
        written = jsdl.write_job(job, posix=stored.posix, extensions=self._extensions)
        return etree.tostring(written, encoding="utf-8")

    def description(self, caller: Caller, job_id: int) -> Job:
        return _as_shown_to(
            caller, self.job_of(self.own_record(caller, job_id, "read description"))
        )

    def record(self, caller: Caller, job_id: int) -> JobRecord:
        if records := self._records(caller, [job_id]):
            return records[0]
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
    return attrs.evolve(
        job,
        environment=dict.fromkeys(job.environment, _HIDDEN),
        default_environment=dict.fromkeys(job.default_environment, _HIDDEN),
        setup=[_HIDDEN for _ in job.setup],
        script=job.script and _HIDDEN,
    )
