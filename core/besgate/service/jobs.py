"""What a caller can do with jobs. Someone else's job looks exactly like one that does not exist."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from attrs import frozen

from besgate import jsdl
from besgate.backend import BackendError
from besgate.config import JobsConfig
from besgate.hookspecs import JobFiles
from besgate.jsdl import Reading, xml
from besgate.jsdl.reader import Extensions
from besgate.model import (
    BesgateError,
    Event,
    Job,
    JobInfo,
    NotAuthorized,
    Outcome,
    Permission,
    Phase,
    ServiceUnavailable,
    UnknownJob,
    Usage,
)
from besgate.service.audit import Audit
from besgate.service.callers import Caller
from besgate.service.files import Files
from besgate.service.reception import Reception
from besgate.service.waiters import Waiters
from besgate.store import JobRecord, Store
from besgate.worker import home as homes
from besgate.worker.pool import Workers
from besgate.worker.tasks import Tasks

_CHUNK_BYTES = 512 * 1024


@frozen
class Output:
    """What one of a job's streams held, past some offset, when it was asked for."""

    size: int
    chunks: AsyncIterator[bytes]


def parse_job_id(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def unknown_job(job_id: object) -> UnknownJob:
    return UnknownJob(f"you have no job {job_id!r:.80}; it may have expired")


class JobOperations:
    def __init__(
        self,
        config: JobsConfig,
        store: Store,
        extensions: Extensions,
        reception: Reception,
        waiters: Waiters,
        workers: Workers,
        ring_engine: Callable[[], None],
        audit: Audit,
    ) -> None:
        self._jobs, self._reception, self._waiters = store.jobs, reception, waiters
        self._store = store
        self._workers, self._ring_engine = workers, ring_engine
        self._config, self._extensions, self._audit = config, extensions, audit

    async def submit(self, caller: Caller, request: Job | Reading, key: str | None) -> JobInfo:
        return job_info(await self._reception.accept(caller, request, key))

    def find(self, caller: Caller, ids: Sequence[int]) -> dict[int, JobInfo]:
        """Those of the jobs that the caller has."""
        return {record.id: job_info(record) for record in self._records(caller, ids)}

    def get(self, caller: Caller, job_id: int) -> JobInfo:
        return job_info(self._record(caller, job_id))

    def count(self, caller: Caller) -> int:
        return self._jobs.count(caller.visible_owner(self._config))

    async def wait(self, caller: Caller, ids: Sequence[int], seconds: float) -> dict[int, JobInfo]:
        """As `find`, once they have all ended or the time is up."""
        unfinished = (record.id for record in self._records(caller, ids) if not record.outcome)
        await self._waiters.until_ended(unfinished, seconds)
        return self.find(caller, ids)

    async def cancel(self, caller: Caller, ids: Sequence[int]) -> dict[int, BesgateError]:
        """Store the request for each job that has not ended, and return the refusals."""
        caller.require(Permission.CONTROL, "cancel jobs")
        records, owner = self._jobs.get(ids), caller.visible_owner(self._config)
        refusals: dict[int, BesgateError] = {n: unknown_job(n) for n in ids if n not in records}
        for job in records.values():
            try:
                caller.require_own(job)
            except NotAuthorized as refusal:
                refusals[job.id] = refusal if owner is None else unknown_job(job.id)
        if others := sorted(refusals.keys() & records.keys()):
            self._audit.record("refused", caller, reason="cancel of others' jobs", jobs=others)
        if stopped := [job for job in records.values() if not (job.outcome or job.id in refusals)]:
            await asyncio.to_thread(
                self._jobs.request_stop, [job.id for job in stopped], Outcome.CANCELLED
            )
            self._ring_engine()
        for job in stopped:
            self._audit.record("cancel", caller, job=job.id, owner=job.owner)
        return refusals

    def events(self, caller: Caller, job_id: int) -> list[Event]:
        return self._jobs.history(self._record(caller, job_id).id)

    def document(self, caller: Caller, job_id: int) -> bytes:
        """The job's effective JSDL, however it arrived."""
        return self._document(self._opened(caller, job_id, "read description"))

    def description(self, caller: Caller, job_id: int) -> Job:
        return self._job(self.document(caller, job_id))

    def _opened(self, caller: Caller, job_id: int, action: str) -> JobRecord:
        if not self._records(caller, [job_id]) and self._jobs.get([job_id]):
            self._audit.record("refused", caller, reason=f"{action} of another's job", job=job_id)
        caller.require_own(record := self._record(caller, job_id))
        if record.owner != caller.name:
            self._audit.record(action, caller, job=job_id, owner=record.owner)
        return record

    def _document(self, record: JobRecord) -> bytes:
        if description := self._jobs.description(record.id):
            return description[0]
        raise unknown_job(record.id)

    def _job(self, document: bytes) -> Job:
        return jsdl.read_job(xml.parse(document), self._extensions).job

    async def output(self, caller: Caller, job_id: int, stream: str, offset: int) -> Output:
        caller.require_files_of(record := self._opened(caller, job_id, "read output"))
        job = homes.with_plain_paths(record.home, self._job(self._document(record)))
        path = Path(homes.stream_path(record.home, job, stream))
        # Where both streams go to one file, that file is the standard output.
        silent = stream == "stderr" and homes.shares_one_file(record.home, job)
        worker, home = self._workers.user(record.account), Path(record.home)
        with _worker_failing():  # a user's files are only ever opened by that user's worker
            end = 0 if silent else await worker.call(Tasks.stream_size, home, path)

        async def chunks(position: int) -> AsyncIterator[bytes]:
            while (size := min(end - position, _CHUNK_BYTES)) > 0:
                with _worker_failing():
                    chunk = await worker.call(Tasks.read_stream, home, path, position, size)
                if not chunk:
                    return
                yield chunk[:size]
                position += len(chunk)

        return Output(max(end - offset, 0), chunks(offset))

    def files(self, caller: Caller, job_id: int) -> JobFiles:
        caller.require_files_of(record := self._opened(caller, job_id, "read files"))
        return Files(caller, record, self._store, self._workers, self._audit, self._ring_engine)

    def _records(self, caller: Caller, ids: Sequence[int]) -> list[JobRecord]:
        owner = caller.visible_owner(self._config)
        return [record for record in self._jobs.get(ids).values() if owner in (None, record.owner)]

    def _record(self, caller: Caller, job_id: int) -> JobRecord:
        if records := self._records(caller, [job_id]):
            return records[0]
        raise unknown_job(job_id)


@contextlib.contextmanager
def _worker_failing() -> Iterator[None]:
    try:
        yield
    except BackendError as error:
        raise ServiceUnavailable(str(error)) from None


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def job_info(record: JobRecord) -> JobInfo:
    return JobInfo(
        id=record.id,
        name=record.name,
        state=record.state,
        substate=record.substate,
        outcome=record.outcome and record.outcome.value,
        exit_code=record.exit_code,
        reason=record.reason,
        owner=record.owner,
        account=record.account,
        project=record.project,
        backend=record.backend,
        native_id=record.native_id,
        queue=record.queue,
        hosts=record.hosts,
        directory=record.directory,
        parent=record.parent_id,
        labels=record.labels,
        attempts=record.attempt,
        awaits_uploads=record.phase is Phase.WAITING,
        cancel_requested=record.stop is Outcome.CANCELLED,
        usage=Usage(**record.usage) if record.usage else None,
        created_at=datetime.fromtimestamp(record.created_at, UTC),
        started_at=_moment(record.started_at),
        ended_at=_moment(record.ended_at),
        expires_at=_moment(record.expires_at),
    )
