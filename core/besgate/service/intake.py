"""Group commit: the jobs that arrive during one write to disk share the next."""

import asyncio
from collections.abc import Callable

from besgate.store import JobRecord, NewJob, Store


class Intake:
    def __init__(self, store: Store, on_commit: Callable[[], None]) -> None:
        self._jobs, self._on_commit = store.jobs, on_commit
        self._waiting: list[tuple[NewJob, asyncio.Future[JobRecord | None]]] = []
        self._writer: asyncio.Task[None] | None = None

    async def add(self, job: NewJob) -> JobRecord | None:
        """Returns once the job is on disk, or with None if its owner has too many."""
        stored: asyncio.Future[JobRecord | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((job, stored))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all())
        return await asyncio.shield(stored)

    async def _write_all(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            try:
                records = await asyncio.to_thread(self._jobs.add, [job for job, _ in batch])
            except Exception as error:
                for _, stored in batch:
                    stored.set_exception(error)
            else:
                self._on_commit()
                for (_, stored), record in zip(batch, records, strict=True):
                    stored.set_result(record)
