"""`Executor`: jobs as futures, in the manner of `concurrent.futures`."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Self, overload

from besgate.client.client import Client
from besgate.client.future import JobFuture, cancel_all
from besgate.client.look_up import get_all
from besgate.client.watcher import Watcher
from besgate.client.wire import checked_id
from besgate.model import Job, JobInfo, UnknownJob


class Executor:
    """Gives futures for new jobs and for existing ones, all over one stream of events.

    Threads may share it. With no `client`, it finds the service as the CLI does. A `with` block
    waits for the jobs at its end, unless an exception ends it. Jobs outlive the program.
    """

    def __init__(self, client: Client | None = None) -> None:
        if not isinstance(client, Client | None):
            raise TypeError(f"expected a Client, not {type(client).__name__}")
        self.client = client or Client()
        self._watchers: dict[int, Watcher] = {}
        self._is_shut_down = False

    @property
    def _watcher(self) -> Watcher:
        """Each process has its own, as a fork leaves the threads behind."""
        return self._watchers.setdefault(os.getpid(), Watcher(self.client))

    def submit(self, job: Job | bytes, *, key: str | None = None) -> JobFuture:
        """Submit a job as `Client.submit` does. A refusal is raised here, not by the future."""
        return self._watch(lambda: [self.client.submit(job, key=key)])[0]

    @overload
    def attach(self, job_id: int) -> JobFuture: ...
    @overload
    def attach(self, *, key: str) -> JobFuture: ...
    def attach(self, job_id: int | None = None, *, key: str | None = None) -> JobFuture:
        """A future for an existing job: the one with this id, or that you submitted with `key`."""
        if job_id is not None and key is None:
            return self.attach_all([job_id])[0]
        if key is not None and job_id is None:
            return self._watch(partial(self._by_key, key))[0]
        raise TypeError("attach takes either a job's id or a key")

    def attach_all(self, job_ids: Iterable[int]) -> list[JobFuture]:
        """A future for each id, in few requests. Raises `UnknownJob` unless they all exist."""
        return self._watch(partial(get_all, self.client, list(map(checked_id, job_ids))))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Give no more futures. Those that are pending still get their results.

        With `wait`, it returns once their jobs and callbacks have ended, and so have the jobs that
        those callbacks submit. `cancel_futures` first cancels the jobs.
        """
        self._is_shut_down |= cancel_futures or not wait
        if cancel_futures:
            cancel_all(self.client, self._watcher.pending())
        if wait:
            self._watcher.join()
        self._is_shut_down = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        self.shutdown(wait=raised is None)

    def _watch(self, look_up: Callable[[], Sequence[JobInfo]]) -> list[JobFuture]:
        if self._is_shut_down:
            raise RuntimeError("the executor has been shut down")
        return self._watcher.watch(look_up)

    def _by_key(self, key: str) -> list[JobInfo]:
        if jobs := list(self.client.jobs({"idempotency_key": key})):
            return jobs
        raise UnknownJob(f"you have no job with the key {key!r}; it may have expired")
