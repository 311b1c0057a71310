"""One of several services on one database. All serve requests, and whichever has the lease leads:
it runs the engine and the plugins' tasks."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple

from besgate.config import Config
from besgate.engine.link import EngineProcess, Pause
from besgate.model import ServiceUnavailable
from besgate.service.event_feed import EventFeed
from besgate.store import Topic, keep_to_epoch
from besgate.store.attempts import submit_horizon

if TYPE_CHECKING:
    from besgate.store.postgresql import Lease

log = logging.getLogger(__name__)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Duty = Callable[[], Coroutine[Any, Any, None]]

_RENEWALS_PER_LEASE = 4
_RETRY_SECONDS = 0.25
_LOOK_SECONDS = 1.0
"""How often one that stands by looks at the lease, which its holder may let go of early."""


class Replica:
    def __init__(
        self, config: Config, lease: "Lease", engine: EngineProcess, feed: EventFeed
    ) -> None:
        self._lease, self._engine, self._feed = lease, engine, feed
        self._name = f"process {os.getpid()} on {socket.gethostname()}"
        self._horizon = max(
            submit_horizon(config.open_backend(n).settings) for n in config.backends
        )
        # Its own, as requests that wait for the database can take all of the loop's threads.
        self._thread = ThreadPoolExecutor(1, "lease")

    async def listen(self) -> None:
        """Hear of every replica's commits, or poll while the database cannot be listened to."""
        is_deaf = False
        while True:
            try:
                async for topic in self._lease.commits():
                    if is_deaf:
                        log.info("this replica listens to the database again")
                    is_deaf = False
                    self._hear(topic)
            except ServiceUnavailable as error:
                if not is_deaf:
                    log.warning("this replica cannot listen to the database, and polls: %s", error)
                is_deaf = True
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(ServiceUnavailable):
                await self._call(self._lease.epoch)  # an engine that is rung in an outage exits
                for topic in Topic:
                    self._hear(topic)

    def _hear(self, topic: Topic) -> None:
        if topic is Topic.RECORDS:
            self._feed.note_records()
            return
        if topic is Topic.WORK:
            self._engine.wake()
        self._feed.wake()

    async def lead_when_free(self, duties: Sequence[Duty]) -> None:
        pause, seconds = Pause(), 0.0
        try:
            while True:
                lasted = 0.0
                try:
                    lasted = await self._lead_once(await self._take(seconds), duties)
                except Exception:
                    log.exception("this replica has failed to lead")
                seconds = pause.after(lasted)
        finally:
            await self._engine.drop_spare()

    async def _lead_once(self, epoch: int, duties: Sequence[Duty]) -> float:
        """Lead until the lease ends. Returns the seconds that it led."""
        began, self._engine.runs_elsewhere = time.monotonic(), False
        log.info("this replica runs the engine, in epoch %d", epoch)
        try:
            cause = await self._lead(epoch, duties)
        except BaseException:  # so that another need not wait for the lease to expire
            await self._release(epoch)
            raise
        log.warning("this replica no longer runs the engine, as %s", cause)
        while not await self._release(epoch):
            await self._engine.keep_spare()
            await asyncio.sleep(_RETRY_SECONDS)
        return time.monotonic() - began

    async def _take(self, pause: float) -> int:
        """Wait for the lease. For the `pause` it is left to the others: an engine that keeps
        failing here may do better there."""
        due = time.monotonic() + pause
        while True:
            await self._engine.keep_spare()
            left, paused = await self._look(), max(due - time.monotonic(), 0)
            if left == 0 and not paused:
                with contextlib.suppress(ServiceUnavailable):
                    if epoch := await self._call(self._lease.take, self._name):
                        return epoch
            await asyncio.sleep(min(paused or left or _RETRY_SECONDS, _LOOK_SECONDS))

    async def _look(self) -> float | None:
        """The seconds that the lease has left, if the database answers."""
        left = None
        with contextlib.suppress(ServiceUnavailable):
            left = max(await self._call(self._lease.seconds_left), 0)
        self._engine.runs_elsewhere = bool(left)
        return left

    async def _lead(self, epoch: int, duties: Sequence[Duty]) -> str:
        """Returns why it has stopped."""
        vital = [
            asyncio.create_task(self._engine.run_one(epoch)),
            asyncio.create_task(self._renew(epoch)),
        ]
        tasks = [*vital, *(asyncio.create_task(_in_epoch(epoch, duty)) for duty in duties)]
        try:
            ended, _ = await asyncio.wait(vital, return_when=asyncio.FIRST_COMPLETED)
            return ended.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _renew(self, epoch: int) -> str:
        seconds, loop = self._lease.seconds, asyncio.get_running_loop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds) as expiry:
                while not self._engine.is_frozen:
                    await asyncio.sleep(seconds / _RENEWALS_PER_LEASE)
                    with contextlib.suppress(ServiceUnavailable):
                        asked_at = loop.time()
                        if not await self._call(self._lease.renew, epoch):
                            return "another has taken over"
                        expiry.reschedule(asked_at + seconds)
                return "the engine was frozen"
        return f"it could not renew its lease for {seconds:g} s"

    async def _release(self, epoch: int) -> bool:
        with contextlib.suppress(ServiceUnavailable):
            await self._call(self._lease.release, epoch, time.time() + self._horizon)
            return True
        return False

    async def _call(self, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)


async def _in_epoch(epoch: int, duty: Duty) -> None:
    keep_to_epoch(epoch)
    await duty()
