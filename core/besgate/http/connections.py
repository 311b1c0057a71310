"""Connections: listening, who is at the other end, and ending those that are slow or too many."""

import asyncio
import contextlib
import fcntl
import ipaddress
import logging
import math
import os
import pwd
import resource
import socket
import ssl
import struct
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from email.utils import formatdate
from functools import partial
from pathlib import Path
from termios import TIOCOUTQ
from typing import Any

import uvicorn
from attrs import define
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from besgate.config import ServerConfig
from besgate.http.tls import Tls
from besgate.model import ConfigError

log = logging.getLogger(__name__)

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_BACKLOG = 2048
_MAX_HEAD_BYTES = 64 * 1024
_HEAD_AND_BODY = 2
_MAX_STRANGERS = 512
_IDLE_TIMEOUTS = 3  # by default longer than the 60 s for which proxies keep a connection


@contextlib.contextmanager
def listening(server: ServerConfig) -> Iterator[list[socket.socket]]:
    """The TCP one, and then any Unix one."""
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(_tcp(server.host, server.port))]
        if server.socket:
            listeners.append(stack.enter_context(unix_listener(server.socket)))
            stack.callback(server.socket.unlink, missing_ok=True)
        yield listeners


def _tcp(host: str, port: int) -> socket.socket:
    host = "127.0.0.1" if host == "localhost" else host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {_reason(error)}") from None


def unix_listener(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        if path.is_socket():
            with (
                socket.socket(socket.AF_UNIX) as probe,
                contextlib.suppress(ConnectionRefusedError),
            ):
                probe.connect(str(path))
                raise ConfigError(f"another service is listening on {path}; set server.socket")
            path.unlink()
        listener.bind(str(path))
        path.chmod(0o666)  # the kernel says who connects
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        raise ConfigError(f"cannot listen on {path}: {_reason(error)}") from None
    return listener


def _reason(error: Exception) -> str:
    number = getattr(error, "errno", None) or 0
    return os.strerror(number) if number > 0 else str(error)


class Proxies:
    def __init__(self, written: Sequence[str]) -> None:
        self._networks = [ipaddress.ip_network(p) for p in written if not p.startswith("unix:")]
        self.uids = {_uid(p.removeprefix("unix:")) for p in written if p.startswith("unix:")}

    def has_address(self, address: str) -> bool:
        return any(ipaddress.ip_address(address) in network for network in self._networks)


def _uid(account: str) -> int:
    try:
        return pwd.getpwnam(account).pw_uid
    except KeyError:
        raise ConfigError(f"server.proxies: there is no account {account!r}") from None


@define(eq=False, kw_only=True)
class Peer:
    address: str
    """An IP address, or `uid N` on the Unix socket."""
    uid: int | None = None
    certificate: bytes | None = None
    could_be_any_user: bool = False
    """It came over TCP from this very machine."""
    proxies: Proxies | None = None
    """The site's proxies, if this peer is one of them."""
    authenticated: bool = False
    closed: bool = False


class _Joining:
    """A transport that sends a reply's head with its body, once the loop has served the other
    requests that are ready. Each write is a system call, and may give our core to the client."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.is_closing = transport, transport.is_closing
        self._call_soon, self._held = asyncio.get_running_loop().call_soon, list[bytes]()

    def __getattr__(self, name: str) -> Any:
        self._flush()  # before it is closed, or asked what is unsent
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self._held.append(data)
        if len(self._held) == 1:
            self._call_soon(self._flush)
        elif len(self._held) > _HEAD_AND_BODY:  # a stream must feel it if its client is slow
            self._flush()

    def _flush(self) -> None:
        held, self._held = self._held, []
        if held and not self.is_closing():
            self._transport.writelines(held)


class Http(HttpToolsProtocol):
    """uvicorn's, which by itself sets no limit on a request's head, nor on the time for it."""

    def __init__(self, peer: Peer, timeout: float, *uvicorns: Any) -> None:
        super().__init__(*uvicorns, app_state={"peer": peer})  # type: ignore[misc]
        self._peer, self._timeout = peer, timeout
        self._head_bytes: int | None = 0
        """None while a body is being read."""
        self._head_due = time.monotonic() + timeout
        self._unsent, self._reading_due = (0, 0), math.inf
        self.closed = asyncio.Event()

    @property
    def is_idle(self) -> bool:
        answering = self.cycle is not None and not self.cycle.response_complete
        return not (answering or any(self._count_unsent()))

    def is_overdue(self, now: float) -> bool:
        """A client may be slow to read a reply, but it must not stop."""
        if not any(unsent := self._count_unsent()):
            self._unsent = unsent
            return now > self._head_due and self.is_idle
        if unsent != self._unsent:
            self._unsent, self._reading_due = unsent, now + self._timeout
        return now > self._reading_due

    def _count_unsent(self) -> tuple[int, int]:
        """The bytes that wait in the kernel, and in our buffer. Under TLS, not all of ours show."""
        with contextlib.suppress(OSError, ValueError, AttributeError):  # not open, or not yet
            queued = fcntl.ioctl(
                self.transport.get_extra_info("socket").fileno(), TIOCOUTQ, b"0000"
            )
            return struct.unpack("i", queued)[0], self.transport.get_write_buffer_size()
        return 0, 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        if secured := transport.get_extra_info("ssl_object"):
            self._peer.certificate = secured.getpeercert(binary_form=True)
        super().connection_made(_Joining(transport))  # type: ignore[arg-type]

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.closed.set()

    def data_received(self, data: Any) -> None:  # bytes, or a view of them in newer uvicorns
        before = self._head_bytes
        self._head_bytes = None if before is None else before + len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's head is over {_MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._head_due = min(self._head_due, time.monotonic() + self._timeout)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = None
        # A known client gets more time, as most send all of an upload before they read a refusal.
        if self._peer.authenticated:
            self._head_due = max(self._head_due, time.monotonic() + self._timeout)
        super().on_body(body)

    def on_chunk_complete(self) -> None:
        self._head_bytes = 0  # trailers may follow, and are kept as the head is

    def on_message_complete(self) -> None:
        self._head_bytes, self.scope["is_whole"] = 0, True  # type: ignore[typeddict-unknown-key]
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._head_due = time.monotonic() + self.timeout_keep_alive + 1
        super().on_response_complete()


class Connections:
    """We accept them for uvicorn, so as to see each before TLS. Its own server also wakes ten times
    a second, for ever."""

    def __init__(self, server: ServerConfig, tls: Tls | None) -> None:
        self._timeout, self._proxies = server.client_timeout, Proxies(server.proxies)
        self._tls, self._state = tls, ServerState()
        self._open: dict[Peer, tuple[asyncio.Task[None], Http]] = {}
        self._strangers: dict[Peer, None] = {}
        """Those not yet seen to have authenticated, oldest first."""
        self._used = True  # idleness counts from when the service is ready
        self._stir = asyncio.Event()
        """Set when a connection comes while none is open."""
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_strangers = min(_MAX_STRANGERS, descriptors // 2)

    async def serve(
        self,
        router: Callable[[Message, Receive, Send], Awaitable[None]],
        listeners: Sequence[socket.socket],
        on_close: Callable[[Peer], None],
    ) -> None:
        """Until it is cancelled. Then call `finish`."""
        self._on_close = on_close
        self._config = uvicorn.Config(
            router,
            http="httptools",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=math.ceil(_IDLE_TIMEOUTS * self._timeout),
        )
        async with asyncio.TaskGroup() as tasks:
            for listener in listeners:
                tasks.create_task(self._accept(listener))
            while True:
                await self._tick()

    async def _accept(self, listener: socket.socket) -> None:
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
                self._stir.set()
            self._make_room()
            http = Http(peer, self._timeout, self._config, self._state)
            task = asyncio.create_task(self._serve(connection, peer, http))
            task.add_done_callback(partial(self._forget, peer, connection))
            self._open[peer], self._strangers[peer] = (task, http), None

    def _peer(self, connection: socket.socket) -> Peer | None:
        """None if it has gone, or would be sending its secrets across a network in clear."""
        try:
            if connection.family == socket.AF_UNIX:
                known = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                uid = struct.unpack("3I", known)[1]
                proxies = self._proxies if uid in self._proxies.uids else None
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

    def _forget(self, peer: Peer, connection: socket.socket, _: object) -> None:
        connection.close()
        del self._open[peer]
        self._strangers.pop(peer, None)
        peer.closed = True
        self._on_close(peer)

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

    async def _tick(self) -> None:
        """Drop what is overdue, and wait a second, or for a connection if nothing can fall due."""
        self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
        now = time.monotonic()
        for peer in [peer for peer, (_, http) in self._open.items() if http.is_overdue(now)]:
            self._drop(peer)
        if self._tls and self._tls.is_stale:
            self.reload()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1 if self._open or self._tls else None):
                await self._stir.wait()
        self._stir.clear()

    def were_used(self) -> bool:
        """Whether any connection has been open since this was last asked."""
        used, self._used = self._used, bool(self._open)
        return used

    async def finish(self) -> None:
        """Let the requests that are under way have their replies, unless this is cancelled."""
        for peer, (_, http) in self._open.items():
            if http.is_idle:  # a polite end of TLS waits for an answer, which it would not give
                self._drop(peer)
            else:
                http.shutdown()
        try:
            while self._open or self._state.tasks:
                await asyncio.sleep(0.01)
        finally:
            for task in self._state.tasks:
                task.cancel()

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
