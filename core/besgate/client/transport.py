"""The client's requests: their errors, their connections, and trying again."""

import contextlib
import json
import math
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import urlencode

from besgate.client.connections import Connector
from besgate.client.http1 import Connection, Head, header_lines
from besgate.model import BesgateError, InvalidRequest, OverLimit, ServiceUnavailable
from besgate.model.errors import DatabaseUnavailable, Superseded, from_problem

KEY = "Idempotency-Key"

_FROM_A_PROXY = (502, 503, 504)
_REQUEST_LINE = re.compile("[!-~]+ [!-~]+")
_RETRY_SECONDS = 0.25
_LONGEST_PAUSE = 2
"""In seconds. An `OverLimit` that asks for a longer wait is raised to the caller."""


Body = bytes | Callable[[], Iterator[bytes]] | None
"""A request's body. A stream is a function, so that each try can read it from its start."""


class CutOff(ServiceUnavailable):
    """A reply began, and ended before it was whole."""


class _Connection:
    """Closes its socket when its thread or its client is gone, at the latest."""

    def __init__(self, connection: Connection) -> None:
        self.http, self.pid = connection, os.getpid()
        self.close = weakref.finalize(self, connection.close)
        self.close.atexit = False  # it would wait for a daemon thread that is reading a reply


class Transport:
    """Each thread keeps one connection. Every request of ours is harmless to send twice.

    Broken connections are closed here, since a Ctrl-C during a finalizer is lost.
    """

    def __init__(self, connector: Connector, headers: Mapping[str, str], patience: float) -> None:
        self.url, self._connector = connector.url, connector
        self._headers = header_lines(
            {"Host": connector.host, "Accept-Encoding": "identity", **headers}
        )
        self._patience = patience
        self._local = threading.local()
        self._has_connected = self._has_answered = False

    def json(self, method: str, path: str, **options: Any) -> Any:
        try:
            content = b"".join(self.stream(method, path, **options))
        except CutOff:  # the service died between the head and the body
            content = b"".join(self.stream(method, path, **options))
        try:
            return json.loads(content)
        except ValueError:
            raise ServiceUnavailable(f"{self.url} does not answer as besgate does") from None

    def stream(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, object] | None = None,
        body: Body = None,
        headers: Mapping[str, str | bytes] | None = None,
        patience: float = math.inf,
    ) -> Iterator[bytes]:
        """The reply's body. Each piece is given as soon as it has come."""
        given = {name: value for name, value in (query or {}).items() if value is not None}
        try:
            parameters = f"?{urlencode(given, True)}" if given else ""
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"{error.object!r} is not text in UTF-8") from None
        line = f"{method} {self._connector.prefix}/api/v1{path}{parameters}"
        if not _REQUEST_LINE.fullmatch(line):
            raise InvalidRequest(f"{method} {path!r:.200} has characters that must be quoted")
        connection, head = self._send(line, body, headers or {}, patience)
        try:
            yield from connection.http.body(head)
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):
                raise CutOff(f"the reply from {self.url} was cut off") from None
            raise
        if head.closes:
            connection.close()
        else:
            self._local.idle = connection

    def _send(
        self, line: str, body: Body, headers: Mapping[str, str | bytes], patience: float
    ) -> tuple[_Connection, Head]:
        request = b"%s HTTP/1.1\r\n%s%s" % (line.encode(), self._headers, header_lines(headers))
        deadline, was_sent = None, False
        while True:
            kept = self._take_idle()
            try:
                connection = kept or _Connection(Connection(self._connector.connect()))
                # Under TLS 1.3, a client certificate is refused only after the connection is made.
                self._has_connected |= not self._connector.shows_certificate
                was_sent = True
                return connection, self._exchange(connection, request, body)
            except OverLimit as refusal:
                deadline = deadline or time.monotonic() + min(self._patience, patience)
                if refusal.retry_after > min(_LONGEST_PAUSE, deadline - time.monotonic()):
                    raise
                time.sleep(refusal.retry_after)
            except OSError as error:
                if kept:
                    continue  # it was closed while it lay idle
                if was_sent and not (deadline or self._has_answered):
                    self._connector.refuse_if_tls_is_missing()
                deadline = deadline or time.monotonic() + min(self._patience, patience)
                if not self._has_connected or time.monotonic() >= deadline:
                    reason = error.strerror or str(error) or repr(error)
                    if self._connector.may_be_refused_certificate(error):
                        reason = f"{reason}; it may have refused your certificate"
                    if was_sent and self._has_connected and (key := headers.get(KEY)):
                        reason = f"{reason}; {_maybe_accepted(key)}"
                    raise ServiceUnavailable(f"cannot reach {self.url}: {reason}") from None
                time.sleep(_RETRY_SECONDS)

    def _exchange(self, connection: _Connection, request: bytes, body: Body) -> Head:
        """Raises unless the reply is a success."""
        try:
            # A server that refuses a large body may stop reading it, and has still answered.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                connection.http.send(request, body() if callable(body) else body or b"")
            head = connection.http.head(request[: request.index(b" ")].decode())
            self._has_connected = self._has_answered = True
            if head.status < 300:
                return head
            raise self._error(head, b"".join(connection.http.body(head)))
        except BaseException as error:
            if isinstance(error, OverLimit) and not head.closes:
                self._local.idle = connection
            else:
                connection.close()
            raise

    def _take_idle(self) -> _Connection | None:
        """Not one from before a fork, on which each process would get the others' replies."""
        idle: _Connection | None = vars(self._local).pop("idle", None)
        return idle if idle and idle.pid == os.getpid() else None

    def _error(self, head: Head, body: bytes) -> BesgateError | OSError:
        """An `OSError` for what passes by itself, so that the request is tried again."""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            problem = json.loads(body)
            error = from_problem(problem["type"], problem["detail"], problem.get("names", ()))
            if isinstance(error, OverLimit):
                error.retry_after = float(head.headers.get(b"retry-after", 1))
            passes = isinstance(error, Superseded | DatabaseUnavailable)
            return ConnectionError(error) if passes else error
        said = f"HTTP {head.status} {head.reason}"
        if head.status in _FROM_A_PROXY:
            return ConnectionError(said)
        return ServiceUnavailable(f"{self.url} does not answer as besgate does: {said}")

    def close(self) -> None:
        self._local = threading.local()
        self._connector.close()


def _maybe_accepted(key: str | bytes) -> str:
    text = key if isinstance(key, str) else key.decode()
    return f"the request may have been accepted, with the idempotency key {text!r}"
