"""Settling any number of futures from one stream of events.

No ending is missed, because a job is looked up only when there is a cursor. If it had ended before
that, the look-up says so. If not, the stream will, and what the stream says while the look-up is
under way is kept for it.
"""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from besgate.client.client import Client
from besgate.client.future import JobFuture
from besgate.client.look_up import look_up_all
from besgate.model import BesgateError, JobInfo, State

log = logging.getLogger(__name__)

_LONG_SLEEP = 24 * 3600
"""After a week of it, a laptop could wake to a log that has forgotten a job."""


class Watcher:
    """One thread reads the stream and another runs callbacks, each only while it has work.

    They are daemons, since jobs outlive the program, and it must be free to exit.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._changed = threading.Condition()  # guards all of the following
        self._pending: dict[int, list[JobFuture]] = {}
        self._cursor: int | None = None
        self._overheard: dict[object, dict[int, State]] = {}
        """For each look-up under way, what the stream has said since it began."""
        self._callbacks: deque[Callable[[], object]] = deque()
        self._reader: threading.Thread | None = None
        self._caller: threading.Thread | None = None

    def watch(self, look_up: Callable[[], Sequence[JobInfo]]) -> list[JobFuture]:
        """A future for each job that the function gives."""
        with self._listening() as overheard:
            jobs = look_up()
            futures = [JobFuture(job, self._client, self._defer) for job in jobs]
            missed = []
            with self._changed:
                for job, future in zip(jobs, futures, strict=True):
                    state = overheard.get(job.id, job.state)
                    if job.state.ended:
                        future._settle(job)
                    elif state.ended:
                        missed.append(future)
                    else:
                        future._has_started |= state is State.RUNNING
                        self._reader = self._reader or _start(self._read, "besgate events")
                        self._pending.setdefault(job.id, []).append(future)
        try:
            ends = look_up_all(self._client, [future.id for future in missed])
        except BesgateError as error:  # not raised, as the caller needs a new job's id
            ends = {future.id: error for future in missed}
        for future in missed:
            future._settle(ends[future.id])
        return futures

    def pending(self) -> list[JobFuture]:
        with self._changed:
            return [future for futures in self._pending.values() for future in futures]

    def join(self) -> None:
        """Until every job has ended, and every callback has returned."""
        with self._changed:
            if threading.current_thread() is self._caller:
                raise RuntimeError("a callback cannot wait for its own executor to shut down")
            self._changed.wait_for(lambda: not (self._reader or self._caller))

    @contextlib.contextmanager
    def _listening(self) -> Iterator[Mapping[int, State]]:
        ticket = object()
        try:
            with self._changed:
                if not (self._reader or self._overheard):
                    self._cursor = None  # all that has happened since is of no interest
                overheard = self._overheard[ticket] = {}
            if self._cursor is None:
                newest = self._client._events.cursor()
                with self._changed:
                    self._cursor = newest if self._cursor is None else self._cursor
            yield overheard
        finally:
            with self._changed:
                self._overheard.pop(ticket, None)

    def _read(self) -> None:
        client, heard_at = self._client, time.time()
        stream = client._events.batches(members=True, after=self._cursor)
        with contextlib.closing(stream):
            try:
                for batch, cursor in stream:
                    ids = self._note(batch, cursor)
                    if time.time() - heard_at > _LONG_SLEEP:
                        ids = [future.id for future in self.pending()]
                    if not self._settle(look_up_all(client, ids)):
                        return
                    heard_at = time.time()
            except Exception as error:
                with self._changed:
                    self._settle(dict.fromkeys(self._pending, error))

    def _note(self, batch: Sequence[Any], cursor: int) -> list[int]:
        """Returns the pending jobs that have ended."""
        states = {event["job"]: State(event["state"]) for event in batch}
        with self._changed:
            self._cursor = cursor
            for overheard in self._overheard.values():
                overheard.update(states)
            for job_id, state in states.items():
                for future in self._pending.get(job_id, ()):
                    future._has_started |= state is State.RUNNING
            return [n for n, state in states.items() if state.ended and n in self._pending]

    def _settle(self, ends: Mapping[int, JobInfo | Exception]) -> bool:
        """Returns whether the reader is to go on."""
        with self._changed:
            for job_id, end in ends.items():
                if isinstance(end, Exception) or end.state.ended:
                    for future in self._pending.pop(job_id, ()):
                        future._settle(end)
            if not self._pending:
                self._reader = None
                self._changed.notify_all()
            return bool(self._pending)

    def _defer(self, callback: Callable[[], object]) -> None:
        with self._changed:
            self._callbacks.append(callback)
            self._caller = self._caller or _start(self._call_back, "besgate callbacks")

    def _call_back(self) -> None:
        while True:
            with self._changed:
                if not self._callbacks:
                    self._caller = None
                    return self._changed.notify_all()
                callback = self._callbacks.popleft()
            try:
                callback()
            except BaseException:  # even `sys.exit` must not cost the others their turn
                log.exception("a future's callback raised: %r", callback)


def _start(work: Callable[[], None], name: str) -> threading.Thread:
    (thread := threading.Thread(target=work, name=name, daemon=True)).start()
    return thread
