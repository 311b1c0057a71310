"""Waiting for something to happen. The event log wakes a request, so waiting costs nothing."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Hashable, Iterable
from functools import partial

from besgate.model import Event, ServiceUnavailable
from besgate.store import Store

ENGINE = object()
"""The subject of all that the engine does. A job's id and an owner's name are subjects too."""
RECORDS = object()
"""The subject of a change to any plugin's records."""

FEW = 200
"""How many jobs or events the event loop may handle without a break."""

_WINDOW = 10_000
_EVENTS_OF_A_JOB = 5
_RETRY_SECONDS = 0.5


class EventFeed:
    def __init__(self, store: Store) -> None:
        self._events = store.events
        self.last_event = store.events.last()
        self._listeners: dict[Hashable, set[asyncio.Event]] = defaultdict(set)
        self._retry: asyncio.TimerHandle | None = None
        self.closing = False

    def read(self) -> None:
        """Catch up with the event log, and wake those whom the new events concern."""
        last = self._events.last()
        subjects: set[Hashable] = {ENGINE}
        if last > self.last_event + _WINDOW:  # too many to go through, so each listener looks
            subjects.update(self._listeners)
        elif last > self.last_event and self._listeners:
            subjects.update(*self._events.subjects(self.last_event + 1, last))
        self.last_event = last
        self._wake(subjects)

    def wake(self) -> None:
        """Call this after every commit. What cannot be read now is read as soon as it can be."""
        if self._retry:
            self._retry.cancel()
        try:
            self.read()
        except ServiceUnavailable:
            self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.wake)

    def note_records(self) -> None:
        self._wake({RECORDS})

    def _wake(self, subjects: set[Hashable]) -> None:
        for subject in subjects & self._listeners.keys():
            for listener in self._listeners[subject]:
                listener.set()

    def close(self) -> None:
        """End every wait, as if its time were up."""
        self.closing = True
        self._wake(set(self._listeners))

    async def until(
        self, condition: Callable[[], bool], subjects: Iterable[Hashable], seconds: float | None
    ) -> bool:
        """The condition is tested at once, and again at each piece of news about the subjects."""
        listener, subjects = asyncio.Event(), set(subjects)
        for subject in subjects:
            self._listeners[subject].add(listener)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not self.closing:
                        listener.clear()
                        if condition():
                            return True
                        await listener.wait()
            return False
        finally:
            for subject in subjects:
                self._listeners[subject].discard(listener)
                if not self._listeners[subject]:
                    del self._listeners[subject]

    async def follow(
        self,
        after: int,
        owner: str | None,
        jobs: Collection[int],
        *,
        members: bool = False,
        seconds: float = math.inf,
        quiet: float = math.inf,
    ) -> AsyncIterator[tuple[list[Event], int]]:
        """Batches of an owner's or everyone's events, each with how far the log has been read. It
        stops after `seconds`, or once any named `jobs` have ended. An empty batch comes first, and
        after each `quiet` time."""
        deadline = time.monotonic() + seconds
        spans = self._events.spans(jobs) if jobs else {}
        running = {job for job, span in spans.items() if not span.end or span.end > after}
        after = max(after, min((span.first - 1 for span in spans.values()), default=0))
        is_indexed = bool(jobs) and not members
        between = partial(self._events.between, owner=owner, jobs=jobs, members=members)

        def is_behind() -> bool:
            return after < self.last_event

        yield [], after
        while running or not jobs:
            if is_behind():
                first, after = after + 1, self.last_event
                if not is_indexed and after - first >= _WINDOW:  # so much is looked through at once
                    first = self._events.first_after(first - 1)  # a restore leaves a vast gap
                    after = min(first - 1 + _WINDOW, after)
                read = partial(between, first, after)
                is_many = (len(jobs) * _EVENTS_OF_A_JOB if is_indexed else after - first) > FEW
                batch = await asyncio.to_thread(read) if is_many else read()
                running -= {event.job for event in batch if event.outcome}
                for start in range(0, len(batch), FEW):
                    some = batch[start : start + FEW]
                    yield some, after if some[-1] is batch[-1] else some[-1].number
                    await asyncio.sleep(0)
                continue
            if self.closing or (left := deadline - time.monotonic()) <= 0:
                yield [], after
                return
            if not await self.until(is_behind, jobs or (owner or ENGINE,), min(left, quiet)):
                yield [], after
