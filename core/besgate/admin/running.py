"""The front process from its first request to its exit: signals, reloads, idleness and the stop."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from besgate.http.connections import Connections
from besgate.http.routing import Router
from besgate.model import ServiceUnavailable
from besgate.service.service import Service

log = logging.getLogger(__name__)

_ENGINE_START_SECONDS = 60
_FIRST_INVENTORY_SECONDS = 5
_THREADS = 32  # more than all long work together may take, so a commit always finds one
_LAST_SECONDS = 5  # past the time for a stop, after which not even a stuck thread is waited for


class Front:
    def __init__(
        self,
        router: Router,
        service: Service,
        connections: Connections,
        listeners: list[socket.socket],
        on_start: Callable[[], None],
        on_stop: Callable[[], None],
    ) -> None:
        self._router, self._service = router, service
        self._connections, self._listeners = connections, listeners
        self._on_start, self._on_stop, self._config = on_start, on_stop, service.config.server
        self._stopping, self._is_hurried = asyncio.Event(), False
        self._finishing: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """It listens once the schedulers have been heard from, so the first client finds nodes."""
        loop, service = asyncio.get_running_loop(), self._service
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        _share_the_interpreter(loop)
        async with service.running():
            await _until(service.status.is_alive, _ENGINE_START_SECONDS)
            await _until(self._has_heard_from_schedulers, _FIRST_INVENTORY_SECONDS)
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, self._stop, number)
            self._on_start()
            on_close = service.authorizer.connections.release
            async with asyncio.TaskGroup() as group:
                serving = self._connections.serve(self._router, self._listeners, on_close)
                tasks = [group.create_task(each) for each in (serving, self._stop_when_idle())]
                await self._stopping.wait()
                for task in tasks:
                    task.cancel()
            deadline = self._begin_to_stop()
            if not self._is_hurried:
                self._finishing = asyncio.create_task(self._finish(deadline))
                with contextlib.suppress(asyncio.CancelledError):  # by a second Ctrl-C
                    await self._finishing

    async def _finish(self, deadline: float) -> None:
        try:
            await asyncio.wait_for(self._connections.finish(), self._config.stop_timeout)
        except TimeoutError:
            log.error("some requests have not been answered in time, and are cut off")
        await self._service.engine.finish_submissions(deadline)

    def _has_heard_from_schedulers(self) -> bool:
        rules = self._service.store.backends.access_rules
        return all(
            backend.problem or (backend.inventory_at and rules(backend.name) is not None)
            for backend in self._service.status.info().backends
        )

    def _reload(self) -> None:
        self._service.admission.reload()
        self._connections.reload()

    def _stop(self, number: int) -> None:
        self._is_hurried |= self._stopping.is_set() and number == signal.SIGINT
        self._stopping.set()
        if self._is_hurried and self._finishing:
            self._finishing.cancel()

    async def _stop_when_idle(self) -> None:
        limit, jobs, last_busy = self._config.stop_when_idle, self._service.store.jobs, 0.0
        while limit is not None:
            is_busy = True
            with contextlib.suppress(ServiceUnavailable):
                is_busy = self._connections.were_used() or bool(jobs.backends_in_use())
            if is_busy:
                last_busy = time.monotonic()
            elif time.monotonic() > last_busy + limit:
                return self._stop(signal.SIGTERM)
            await asyncio.sleep(1)
        return None

    def _begin_to_stop(self) -> float:
        """Returns the deadline."""
        seconds = self._config.stop_timeout
        log.info("stopping, within %g s; jobs go on", seconds)
        _exit_after(seconds + _LAST_SECONDS)
        self._service.feed.close()
        self._service.engine.wind_down()
        self._on_stop()
        for listener in self._listeners:
            listener.close()
        return time.monotonic() + seconds


def _share_the_interpreter(loop: asyncio.AbstractEventLoop) -> None:
    """Keep long work on threads from holding up the event loop, or the commits."""
    # A request gives up the interpreter's lock some ten times, and waits this long to get it back.
    sys.setswitchinterval(0.0005)
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    gc.freeze()  # what start-up has made will stay, so no collection need look at it
    gc.set_threshold(20_000, 4, 50)  # a collection stops every thread, so each is kept short


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)


def _exit_after(seconds: float) -> None:
    def leave() -> None:
        log.error("the service has not stopped in time, and exits as it is")
        os._exit(1)

    (timer := threading.Timer(seconds, leave)).daemon = True
    timer.start()
