"""A job's standard output and error, which may still be growing."""

import os
from collections.abc import AsyncIterator
from pathlib import Path

from attrs import frozen

from besgate.model import Job
from besgate.service.files.transfer import Reader, for_the_client
from besgate.store import JobRecord
from besgate.worker import job_paths
from besgate.worker.remote import Worker
from besgate.worker.tasks import Tasks

_CHUNK_BYTES = 512 * 1024


@frozen
class Output:
    """One of a job's streams, as far as it went when it was asked for."""

    end: int
    _read: Reader

    def size_from(self, offset: int) -> int:
        return max(self.end - offset, 0)

    async def chunks_from(self, offset: int) -> AsyncIterator[bytes]:
        while (size := min(self.end - offset, _CHUNK_BYTES)) > 0:
            with for_the_client():
                chunk = await self._read(offset, size)
            if not chunk:
                return
            yield chunk[:size]
            offset += len(chunk)


async def local_output(worker: Worker, record: JobRecord, job: Job, stream: str) -> Output:
    job = job_paths.with_plain_paths(record.home, job)
    home, path = Path(record.home), Path(job_paths.stream_path(record.home, job, stream))
    # Where both streams go to one file, that file is the standard output.
    is_merged = stream == "stderr" and job_paths.shares_one_file(record.home, job)
    named = getattr(job, stream) or ""
    place = named.removeprefix("/dev/") if named in ("/dev/stdout", "/dev/stderr") else stream
    file = home, job_paths.bounds(record.home, record.reach, place), path
    has_run = record.started_at is not None
    with for_the_client():
        is_empty = is_merged or str(path) == os.devnull
        end = 0 if is_empty else await worker.call(Tasks.stream_size, *file, has_run)
    return Output(end, lambda start, size: worker.call(Tasks.read_stream, *file, start, size))
