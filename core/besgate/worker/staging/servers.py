"""The sessions of one pass: checking each connection, and trying again when a fault may pass."""

import contextlib
import errno
import os
import socket
import ssl
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies

import attrs

from besgate.backend import Rejected
from besgate.hookspecs import (
    Remote,
    StagingProtocol,
    StagingSession,
    TransferError,
    allowed_addresses,
)
from besgate.hookspecs.staging import StagingConfig
from besgate.jobdir.confinement import bounded
from besgate.jobdir.leftovers import files_in
from besgate.model import StagingCredential
from besgate.model.paths import Bounds
from besgate.worker import staging

# For the whole process, as libraries connect from threads of their own. It has only one transfer.
_listed: list[Sequence[str]] = []

T = TypeVar("T")

_LONGEST_PAUSE = 60
_LONGEST_WAIT = 3600
_MAX_OPEN = 16
_NETWORK = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ESTALE)
_SHORTEST_SECRET = 4  # blanking a shorter one would garble the message, and give it away


@contextlib.contextmanager
def guarded(listed: Sequence[str]) -> Iterator[None]:
    _install()
    _listed.append(listed)
    try:
        yield
    finally:
        _listed.pop()


@cache
def _install() -> None:
    proxies = set[tuple[str, int]]()  # which the site has chosen, wherever they are
    for proxy in filter(None, map(getproxies().get, ("http", "https"))):
        with contextlib.suppress(OSError, ValueError):
            url = urlsplit(proxy if "://" in proxy else f"//{proxy}")
            found = socket.getaddrinfo(url.hostname, url.port or 80)
            proxies.update((str(each[4][0]), int(each[4][1])) for each in found)

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        is_guarded = event == "socket.connect" and _listed and isinstance(arguments[1], tuple)
        if is_guarded and arguments[1][:2] not in proxies:
            allowed_addresses(arguments[1][0], _listed[-1])

    sys.addaudithook(check)


@attrs.define
class Server:
    """A session that opens when it is needed, and again after a transient fault."""

    _protocol: StagingProtocol
    _remote: Remote
    _config: StagingConfig
    _host: str | None
    _session: StagingSession | None = None

    def fetch(self, path: str, local: Path) -> None:
        self.do(lambda session: session.fetch(path, local))
        staging.on_staged(_size(local), True)

    def put(self, local: Path, path: str) -> None:
        self.do(lambda session: session.put(local, path))
        staging.on_staged(_size(local), False)

    def synchronise(self, path: str, local: Path, *, inward: bool) -> bool:
        if done := self.do(lambda session: session.synchronise(path, local, inward=inward)):
            staging.on_staged(_size(local), inward)
        return done

    def do(self, step: Callable[[StagingSession], T]) -> T:
        pause, tries = self._config.first_pause, 1
        while True:
            try:
                return self._try(step)
            except TransferError as error:
                if not error.transient or self._config.attempts == 1:
                    raise
                if tries == self._config.attempts:
                    raise TransferError(f"{error} (tried {tries} times)") from None
                if (asked := error.retry_after) > _LONGEST_WAIT:
                    message = f"{error}, and asks for a wait of {asked:,.0f} s, which is too long"
                    raise TransferError(message) from None
            time.sleep(max(pause, asked))
            pause, tries = min(2 * pause, _LONGEST_PAUSE), tries + 1

    def _try(self, step: Callable[[StagingSession], T]) -> T:
        remote = self._remote
        try:
            with guarded(remote.hosts or ()) if remote.confined else contextlib.nullcontext():
                if not self._session:
                    if self._host:
                        remote.check_host(self._host)
                    self._session = self._protocol.open(remote)
                return step(self._session)
        except Exception as cause:
            error = self._in_words(cause)
        if error.transient:
            self.close()
        error.args = (self._without_secrets(str(error)),)
        raise error

    def _in_words(self, error: Exception) -> TransferError:
        match error:
            case TransferError():
                return error
            case Rejected():
                return TransferError(str(error))
            case ssl.SSLCertVerificationError():
                return TransferError(f"its certificate is not trusted: {error.verify_message}")
            case TimeoutError():
                silence = f"the server was silent for {self._config.timeout:g} s"
                return TransferError(silence, transient=True)
            case EOFError() | ssl.SSLEOFError():
                return TransferError("the server closed the connection", transient=True)
            case OSError():
                transient = isinstance(error, ConnectionError | socket.gaierror)
                said = error.strerror or str(error)
                return TransferError(said, transient=transient or error.errno in _NETWORK)
        return TransferError(
            f"the {self._protocol.name} plugin failed: {type(error).__name__}: {error}"
        )

    def _without_secrets(self, message: str) -> str:
        credential = self._remote.credential
        secrets = [getattr(credential, kind) for kind in credential.kinds if kind != "host_key"]
        # Line by line, as a library may show a line end as an escape.
        for secret in "\n".join((*secrets, self._remote.url.query)).splitlines():
            for form in {secret, quote(secret, safe=""), repr(secret.encode())[2:-1]}:
                if len(form) >= _SHORTEST_SECRET:
                    message = message.replace(form, "...")
        return message

    def close(self) -> None:
        session, self._session = self._session, None
        with contextlib.suppress(Exception):
            if session:
                session.close()


def _size(path: Path) -> int:
    """The bytes in a file or a tree. It is only for the metrics, so it never fails a transfer."""
    return sum(status.st_size for _, status in files_in(path))


class Servers:
    def __init__(self, protocols: Mapping[str, StagingProtocol], config: StagingConfig) -> None:
        self._protocols, self._config = protocols, config
        self._open: dict[object, Server] = {}

    def reach(
        self, uri: str, given: StagingCredential | None, bounds: Bounds
    ) -> tuple[Server, str]:
        """The server of a URI, and the path there."""
        config, url, credential = self._config, urlsplit(uri), given or StagingCredential()
        if url.scheme not in self._protocols:
            raise TransferError(f"the scheme {url.scheme} is no longer installed")
        if url.username and (url.password or not credential.user):
            password = unquote(url.password) if url.password else credential.password
            credential = attrs.evolve(credential, user=unquote(url.username), password=password)
        place = url._replace(netloc=url.netloc.rpartition("@")[2], path="")
        if (key := (place, credential, bounds)) not in self._open:
            if len(self._open) >= _MAX_OPEN:
                self._open.pop(next(iter(self._open))).close()
            directories = filter(None, (config.commands, os.environ.get("PATH")))
            remote = Remote(
                url=place,
                credential=credential,
                timeout=config.timeout,
                ca=config.ca,
                known_hosts=config.known_hosts,
                program_path=os.pathsep.join(map(str, directories)),
                hosts=config.hosts,
                confined=bounds is not None,
                local_path=partial(bounded, bounds=bounds),
            )
            protocol = self._protocols[url.scheme]
            self._open[key] = Server(protocol, remote, config, protocol.host(url))
        return self._open[key], url.path

    def close(self) -> None:
        for server in self._open.values():
            server.close()
