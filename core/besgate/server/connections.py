"""Connections: who is at the other end, TLS, and ending those that are slow or too many."""

import asyncio
import contextlib
import ipaddress
import logging
import resource
import socket
import ssl
import struct
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from besgate.config import Config
from besgate.server.protocol import Http
from besgate.server.tls import Tls
from besgate.web import Peer, Proxies

log = logging.getLogger(__name__)

_MAX_STRANGERS = 512


class Connections:
    def __init__(self, config: Config) -> None:
        server = config.server
        self._timeout, self._proxies = server.client_timeout, Proxies(server.proxies)
        self._tls = Tls(server, config.site_mode) if server.certificate else None
        if self._tls:
            self._tls.warn()
        self._open: dict[Peer, tuple[asyncio.Task[None], Http]] = {}
        self._strangers: dict[Peer, None] = {}
        """Those not yet seen to have authenticated, oldest first."""
        self._used = True  # idleness counts from when the service is ready
        self.stir = asyncio.Event()
        """Set when a connection comes while none is open."""
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_strangers = min(_MAX_STRANGERS, descriptors // 2)

    async def accept(
        self, listener: socket.socket, on_close: Callable[[Peer], None], **uvicorns: Any
    ) -> None:
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.error("cannot accept a connection: %s", error.strerror)
                await asyncio.sleep(1)
                continue
            if (peer := self._peer(connection)) is None:
                connection.close()
                continue
            self._used = True
            if not self._open:
                self.stir.set()
            self._make_room()
            http = Http(peer, self._timeout, **uvicorns)
            task = asyncio.create_task(self._serve(connection, peer, http))
            task.add_done_callback(partial(self._forget, peer, connection, on_close))
            self._open[peer], self._strangers[peer] = (task, http), None

    def _peer(self, connection: socket.socket) -> Peer | None:
        """None if it has gone, or would be sending its secrets across a network in clear."""
        try:
            if connection.family == socket.AF_UNIX:
                known = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                uid = struct.unpack("3I", known)[1]
                proxies = self._proxies if self._proxies.has_uid(uid) else None
                return Peer(address=f"uid {uid}", uid=uid, proxies=proxies)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            address = connection.getpeername()[0].removeprefix("::ffff:").partition("%")[0]
        except OSError:
            return None
        proxies = self._proxies if self._proxies.has_address(address) else None
        if not (self._tls or proxies or ipaddress.ip_address(address).is_loopback):
            return None
        local = bool(proxies) and _is_this_machine(address)
        return Peer(address=address, proxies=proxies, could_be_any_user=local)

    async def _serve(self, connection: socket.socket, peer: Peer, http: Http) -> None:
        secure: dict[str, Any] = {}
        if self._tls and peer.uid is None:
            secure = {"ssl": self._tls.context, "ssl_handshake_timeout": self._timeout}
        loop = asyncio.get_running_loop()
        try:
            # The loop closes what it is given, at a time of its own if the handshake fails.
            given = socket.socket(fileno=connection.detach())
            await loop.connect_accepted_socket(lambda: http, given, **secure)
        except ssl.SSLCertVerificationError as error:
            log.warning(
                "the certificate from %s is refused: %s", peer.address, error.verify_message
            )
        except OSError:
            pass  # a port scan, plain HTTP, or a client that does not trust our certificate
        else:
            await http.closed.wait()

    def _forget(
        self, peer: Peer, connection: socket.socket, on_close: Callable[[Peer], None], _: object
    ) -> None:
        connection.close()
        del self._open[peer]
        self._strangers.pop(peer, None)
        peer.closed = True
        on_close(peer)

    def _drop(self, peer: Peer) -> None:
        task, http = self._open[peer]
        self._strangers.pop(peer, None)
        task.cancel()
        if http.transport:
            http.transport.abort()

    def _make_room(self) -> None:
        """With too many strangers, drop the oldest of the address that has the most, so that one
        address cannot keep others out."""
        if len(self._strangers) >= self._max_strangers:
            self._strangers = {peer: None for peer in self._strangers if not peer.authenticated}
        if len(self._strangers) >= self._max_strangers:
            ((busiest, _),) = Counter(peer.address for peer in self._strangers).most_common(1)
            self._drop(next(peer for peer in self._strangers if peer.address == busiest))

    @property
    def need_ticks(self) -> bool:
        return bool(self._open or self._tls)

    def tick(self) -> None:
        now = time.monotonic()
        for peer in [peer for peer, (_, http) in self._open.items() if http.is_overdue(now)]:
            self._drop(peer)
        if self._tls and self._tls.is_stale:
            self.reload()

    def is_revoked(self, certificate_id: str) -> bool:
        return self._tls is not None and certificate_id in self._tls.revoked

    def were_used(self) -> bool:
        """Whether any connection has been open since this was last asked."""
        used, self._used = self._used, bool(self._open)
        return used

    def drop_idle(self) -> None:
        """A polite end of TLS waits for the client's answer, and an idle one gives none."""
        for peer in [peer for peer, (_, http) in self._open.items() if http.is_idle]:
            self._drop(peer)

    def reload(self) -> None:
        if self._tls and self._tls.reload():
            for peer, (_, http) in self._open.items():
                if peer.certificate:  # it may have been revoked, so it must be shown again
                    http.shutdown()


def _is_this_machine(address: str) -> bool:
    with contextlib.suppress(OSError):
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
        return True
    return False
