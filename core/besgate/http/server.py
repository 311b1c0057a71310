"""uvicorn's server, on connections that we accept for it."""

import asyncio
import contextlib
import logging
import math
import socket
from collections.abc import Callable, Generator
from functools import partial
from types import FrameType

import uvicorn

from besgate.config import ServerConfig
from besgate.http.connections import Connections, Peer
from besgate.http.routing import Router

log = logging.getLogger(__name__)

_IDLE_TIMEOUTS = 3  # by default longer than the 60 s for which proxies keep a connection


class Server(uvicorn.Server):
    def __init__(
        self,
        router: Router,
        server: ServerConfig,
        connections: Connections,
        listeners: list[socket.socket],
        *,
        on_start: Callable[[], None],
        on_close: Callable[[Peer], None],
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
            timeout_keep_alive=math.ceil(_IDLE_TIMEOUTS * server.client_timeout),
            timeout_graceful_shutdown=math.ceil(server.stop_timeout),
        )
        super().__init__(config)
        self._connections, self._listeners = connections, listeners
        self._accepting: list[asyncio.Task[None]] = []
        self._on_start, self._on_close, self._on_stop = on_start, on_close, on_stop

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        """uvicorn would raise the signal again once it has stopped, and cut our own end short."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # we accept for it, so as to see each connection before TLS
        accept = partial(
            self._connections.accept,
            on_close=self._on_close,
            config=self.config,
            server_state=self.server_state,
        )
        self._accepting = [asyncio.create_task(accept(each)) for each in self._listeners]
        self._on_start()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, for ever."""
        while not await self.on_tick(0):  # which sets the Date header
            self._connections.tick()
            stir = self._connections.stir
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1 if self._connections.need_ticks else None):
                    await stir.wait()
            stir.clear()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._connections.stir.set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_stop()
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        self._connections.drop_idle()
        await super().shutdown(self._listeners)
