"""What the engine's steps have in common: each works in rounds, and sleeps until it is woken."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

_ROUND_SECONDS = 5.0

K = TypeVar("K")
T = TypeVar("T")


class Wakeup(asyncio.Event):
    async def sleep(self, seconds: float | None) -> None:
        """Wait until it is set, unless it has been since the last sleep. None sets no limit."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wait()
        self.clear()


class PerAccount:
    """Runs one piece of work at a time for each account. A round waits only briefly for them, so a
    worker that hangs holds up no other account's."""

    def __init__(self) -> None:
        self._running: dict[object, asyncio.Task[None]] = {}

    async def run(
        self, work: Callable[[K, list[T]], Coroutine[Any, Any, None]], groups: Mapping[K, list[T]]
    ) -> None:
        for account, members in groups.items():
            if account not in self._running:
                self._running[account] = task = asyncio.create_task(work(account, members))
                # Its failure is raised below, unless the engine has ended of the same by then.
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
        if self._running:
            await asyncio.wait(self._running.values(), timeout=_ROUND_SECONDS)
        for done in [account for account, task in self._running.items() if task.done()]:
            self._running.pop(done).result()
