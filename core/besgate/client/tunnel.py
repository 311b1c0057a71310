"""The way to a personal service: a relay's standard streams, carrying any number of connections.

It needs no forwarding in sshd and no Unix socket here, and all of a client's threads share one ssh.
"""

import asyncio
import contextlib
import json
import os
import re
import socket
import sys
import threading
import time
import weakref
from asyncio.subprocess import Process, SubprocessStreamProtocol
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import cast

from attrs import frozen

from besgate.client import handshake, ssh
from besgate.client.handshake import RelayReply, RelayRequest
from besgate.client.multiplexer import Multiplexer
from besgate.client.settings import PERSONAL
from besgate.model import ConfigError, OverLimit, codec, printable

_SSH_FAILED = 255
_REFUSED = "Permission denied|Host key verification failed|Too many authentication failures"
_TOO_MANY_LOGINS = "kex_exchange_identification: (read: )?Connection (reset|closed)"
"""All that ssh knows of sshd's MaxStartups. A jump host that fails has no port to tell of."""
_REST_SECONDS = 3.0
"""The pause after a failure. A site may ban whoever knocks too often, and ssh may prompt again."""
_UNATTENDED_SECONDS = 40.0
_PARTING_SECONDS = 1.0
_SAID_BYTES = 600
_LONGEST_LINE = 256 * 1024

_Pipes = tuple[asyncio.StreamWriter, asyncio.StreamReader, asyncio.StreamReader]


@frozen
class RelayRoute:
    """How to run a relay."""

    command: Callable[[], list[str]]
    prelude: bytes = b""
    if_not_installed: str = "besgate is not installed"
    patience: float | None = None
    """Seconds to wait for the relay's reply. Someone at a prompt may take as long as they like."""

    @classmethod
    def by_ssh(cls, target: ssh.SshTarget, *, unattended: bool) -> "RelayRoute":
        command = partial(target.command, unattended=unattended)
        patience = _UNATTENDED_SECONDS if unattended else None
        return cls(command, target.bootstrap, target.how_to_install, patience)


def to(url: str, request: RelayRequest | None = None) -> "Tunnel":
    if url == PERSONAL:
        route = RelayRoute(lambda: [sys.executable, "-P", "-m", "besgate.personal.relay"])
    else:
        is_completing = "_BESGATE_COMPLETE" in os.environ  # a tab must not ask for a password
        route = RelayRoute.by_ssh(ssh.SshTarget.parse(url), unattended=is_completing)
    return Tunnel(route, request or RelayRequest())


class Tunnel:
    """It is opened on demand, and again when it has broken.

    An `OSError` may pass by itself, and a `ConfigError` needs the user.
    """

    def __init__(self, route: RelayRoute, request: RelayRequest) -> None:
        self._route, self._request = route, request
        self._lock = threading.Lock()
        self._relay: _Relay | None = None

    def open(self) -> "_Relay":
        with self._lock:
            if self._relay is None or self._relay.is_spent:
                self._relay = _Relay(self._route, self._request, owner=self)
            relay = self._relay
        relay.replied.result(self._route.patience)
        return relay

    def dial(self) -> socket.socket:
        return self.open().dial()

    def close(self) -> None:
        with self._lock:
            relay, self._relay = self._relay, None
        if relay:
            relay.close()


class _Relay:
    """One process, and the thread that tends it."""

    def __init__(self, route: RelayRoute, request: RelayRequest, owner: Tunnel) -> None:
        self.replied = Future[RelayReply]()
        self._route, self._request, self._command = route, request, route.command()
        self._said = b""
        self._spent_at: float | None = None
        self._multiplexer: Multiplexer | None = None
        self._guard = threading.Lock()
        self._loop, self._closing = _new_loop(), asyncio.Event()
        self._end = weakref.finalize(owner, self._loop.call_soon_threadsafe, self._closing.set)
        self._end.atexit = False  # the pipes close anyway, and a daemon thread would open new ones
        self._thread = threading.Thread(target=self._tend, name="besgate tunnel", daemon=True)
        self._thread.start()

    @property
    def is_spent(self) -> bool:
        if self._spent_at is None:
            return not self._thread.is_alive()  # as after a fork
        return time.monotonic() >= self._spent_at

    def dial(self) -> socket.socket:
        with self._guard:
            if self._multiplexer is None:
                raise ConnectionResetError("the connection has ended")
            ours, theirs = socket.socketpair()
            self._loop.call_soon_threadsafe(self._multiplexer.open, theirs)
            return ours

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has just ended by itself
            self._end()
        self._thread.join(2 * _PARTING_SECONDS)

    def _tend(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._run())
        except Exception as error:
            self._fail(error)
        self._end.detach()
        self._fail(ConnectionAbortedError("the client was closed"))

    def _fail(self, error: BaseException) -> None:
        if not self.replied.done():
            self._spent_at = time.monotonic() + _REST_SECONDS
            self.replied.set_exception(error)

    async def _run(self) -> None:
        # By way of its transport, as only that can close pipes that a shared ssh still holds.
        streams = partial(SubprocessStreamProtocol, _LONGEST_LINE, self._loop)
        transport, protocol = await self._loop.subprocess_exec(streams, *self._command)
        with contextlib.closing(transport):
            await self._attend(Process(transport, protocol, self._loop))

    async def _attend(self, process: Process) -> None:
        stdin, stdout, stderr = cast(_Pipes, (process.stdin, process.stdout, process.stderr))
        listening = asyncio.create_task(self._listen(stderr))
        talking = asyncio.create_task(self._talk(stdout, stdin))
        closing = asyncio.create_task(self._closing.wait())
        await asyncio.wait([talking, closing], return_when=asyncio.FIRST_COMPLETED)
        talking.cancel()
        stdin.close()
        exiting = asyncio.create_task(process.wait())
        await asyncio.wait([listening, exiting], timeout=_PARTING_SECONDS)
        if not (closing.done() or self.replied.done()):
            raise talking.exception() or self._explain(process.returncode)

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(self._route.prelude)
        try:
            await _skip_past(handshake.HELLO, reader)
            writer.write(handshake.encode(self._request))
            reply = codec.load(
                json.loads(await reader.readuntil()), RelayReply, ignore_unknown=True
            )
        except asyncio.IncompleteReadError:
            return
        if reply.error:
            raise ConfigError(reply.error)
        self._multiplexer = multiplexer = Multiplexer(reader, writer.transport)
        self.replied.set_result(reply)
        try:
            await multiplexer.run()
        finally:
            with self._guard:
                self._multiplexer, self._spent_at = None, time.monotonic()

    async def _listen(self, errors: asyncio.StreamReader) -> None:
        """Someone at a prompt needs what ssh says, such as the menu of a second factor."""
        while said := await errors.read(4096):
            self._said = (self._said + said)[-_SAID_BYTES:]
            if not self.replied.done() and sys.stderr and sys.stderr.isatty():
                print(said.decode(errors="replace"), end="", file=sys.stderr, flush=True)

    def _explain(self, status: int | None) -> Exception:
        if status == ssh.NOT_INSTALLED and b"besgate" not in self._said:
            return ConfigError(self._route.if_not_installed)
        lines = self._said.decode(errors="replace").splitlines()
        said = printable("; ".join(filter(None, map(str.strip, lines[-3:]))))
        # On a busy machine, ssh may have said why and not yet have exited.
        has_failed = status is None or status < 0 or status == _SSH_FAILED
        if has_failed and re.search(_REFUSED, said):
            return ConfigError(f"cannot log in: {said}")
        if has_failed and re.search(_TOO_MANY_LOGINS, said) and "UNKNOWN" not in said:
            return OverLimit(f"sshd takes no more logins for now: {said}", retry_after=1)
        if has_failed:
            return ConnectionError(said or "the connection has ended")
        return ConfigError(f"besgate did not start there, with status {status}: {said}")


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.ProactorEventLoop()  # the kind that Jupyter chooses cannot run a process
    return asyncio.new_event_loop()


async def _skip_past(mark: bytes, reader: asyncio.StreamReader) -> None:
    while True:
        try:
            await reader.readuntil(mark)
            return
        except asyncio.LimitOverrunError as noise:
            await reader.readexactly(noise.consumed)
