"""The front process: HTTP, with the engine as its child."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Generator
from functools import partial
from types import FrameType

import uvicorn

from besgate.http.connections import Connections
from besgate.http.routing import Router
from besgate.model import ServiceUnavailable
from besgate.service.service import Service

log = logging.getLogger(__name__)

_LAST_SECONDS = 5  # past the time for a stop, after which not even a stuck thread is waited for
_IDLE_TIMEOUTS = 3  # by default longer than the 60 s for which proxies keep a connection


class Server(uvicorn.Server):
    def __init__(
        self,
        router: Router,
        service: Service,
        connections: Connections,
        listeners: list[socket.socket],
        on_start: Callable[[], None],
        on_stop: Callable[[], None],
    ) -> None:
        config = uvicorn.Config(
            router,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=math.ceil(_IDLE_TIMEOUTS * service.config.server.client_timeout),
            timeout_graceful_shutdown=math.ceil(service.config.server.stop_timeout),
        )
        super().__init__(config)
        self._service, self._connections, self._listeners = service, connections, listeners
        self._accepting: list[asyncio.Task[None]] = []
        self._finishing: asyncio.Task[None] | None = None
        self._store, self._last_busy = service.store, time.monotonic()
        self._on_start, self._on_stop = on_start, on_stop

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        """uvicorn would raise the signal again once it has stopped, and cut our own end short."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # we accept for it, so as to see each connection before TLS
        accept = partial(
            self._connections.accept,
            on_close=self._service.authorizer.connections.release,
            config=self.config,
            server_state=self.server_state,
        )
        self._accepting = [asyncio.create_task(accept(each)) for each in self._listeners]
        self._on_start()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, for ever."""
        while not await self.on_tick(0):  # which sets the Date header
            self._connections.tick()
            if self._has_idled():
                return
            stir, limit = self._connections.stir, self._service.config.server.stop_when_idle
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1 if limit or self._connections.need_ticks else None):
                    await stir.wait()
            stir.clear()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._connections.stir.set()
        if self.force_exit and self._finishing:
            self._finishing.cancel()

    def _has_idled(self) -> bool:
        if (limit := self._service.config.server.stop_when_idle) is None:
            return False
        is_busy = True
        with contextlib.suppress(ServiceUnavailable):
            is_busy = self._connections.were_used() or bool(self._store.jobs.backends_in_use())
        if is_busy:
            self._last_busy = time.monotonic()
        return time.monotonic() > self._last_busy + limit

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._service.config.server.stop_timeout
        deadline = time.monotonic() + seconds
        log.info("stopping, within %g s; jobs go on", seconds)
        _exit_after(seconds + _LAST_SECONDS)
        self._service.feed.close()
        self._service.engine.wind_down()
        self._on_stop()
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        self._connections.drop_idle()
        await super().shutdown(self._listeners)
        if not self.force_exit:
            self._finishing = asyncio.create_task(self._service.engine.finish_submissions(deadline))
            with contextlib.suppress(asyncio.CancelledError):  # by a second Ctrl-C
                await self._finishing

    def reload(self) -> None:
        self._service.admission.reload()
        self._connections.reload()

    async def run_with_engine(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self.reload)
        async with self._service.running():
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, self.handle_exit, number, None)
            await self.serve()


def _exit_after(seconds: float) -> None:
    def leave() -> None:
        log.error("the service has not stopped in time, and exits as it is")
        os._exit(1)

    (timer := threading.Timer(seconds, leave)).daemon = True
    timer.start()
