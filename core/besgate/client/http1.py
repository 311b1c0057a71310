"""HTTP/1.1 over one socket, for requests that are sent in turn.

`http.client` reads each reply's head as an e-mail, which costs more than all else in a call, and
loading it slows every command.
"""

import re
import socket
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

_LONGEST_LINE, _MOST_HEADERS = 64 * 1024, 200
_PIECE = 256 * 1024
_STATUS = re.compile(rb"HTTP/1\.([01]) ([1-9][0-9][0-9]) ?([^\r\n]*)")
_CHUNK = re.compile(rb"([0-9a-fA-F]{1,15})[ \t]*(?:;.*)?\r?\n")
_LINE_ENDS = (b"\r\n", b"\n")


class Head(NamedTuple):
    status: int
    reason: str
    headers: Mapping[bytes, bytes]
    """By their names in lower case."""
    has_body: bool
    closes: bool


def header_lines(headers: Mapping[str, str | bytes]) -> bytes:
    """The callers have checked what users give: no value has a line end."""
    return b"".join(
        b"%s: %s\r\n" % (name.encode(), value if isinstance(value, bytes) else value.encode())
        for name, value in headers.items()
    )


class Connection:
    """Whatever goes wrong is an `OSError`, after which it can only be closed."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._replies = connected, connected.makefile("rb")

    def close(self) -> None:
        self._replies.close()
        self._socket.close()

    def send(self, head: bytes, body: bytes | Iterable[bytes]) -> None:
        """`head` has the request's line and its headers, but for the body's length."""
        if isinstance(body, bytes):
            needs_length = body or not head.startswith(b"GET ")
            length = b"Content-Length: %d\r\n" % len(body) if needs_length else b""
            self._socket.sendall(b"%s%s\r\n%s" % (head, length, body))
            return
        self._socket.sendall(head + b"Transfer-Encoding: chunked\r\n\r\n")
        for piece in filter(None, body):
            for part in (b"%x\r\n" % len(piece), piece, b"\r\n"):  # to join them would copy it
                self._socket.sendall(part)
        self._socket.sendall(b"0\r\n\r\n")

    def head(self, method: str) -> Head:
        while True:
            if not (line := self._replies.readline(_LONGEST_LINE)):
                raise ConnectionResetError("the connection was closed without a reply")
            if not (found := _STATUS.match(line)):
                raise OSError(f"the reply is not HTTP: it begins with {line[:40]!r}")
            status, headers = int(found[2]), self._headers()
            if status >= 200:  # the others only announce it
                break
        has_body = method != "HEAD" and status not in (204, 304)
        has_end = not has_body or b"content-length" in headers or b"transfer-encoding" in headers
        closes = found[1] == b"0" or b"close" in headers.get(b"connection", b"").lower()
        return Head(status, found[3].decode("latin-1"), headers, has_body, closes or not has_end)

    def body(self, head: Head) -> Iterator[bytes]:
        """Each piece as soon as it has come."""
        if not head.has_body:
            return iter(())
        if b"transfer-encoding" in head.headers:
            return self._chunks()
        if (length := head.headers.get(b"content-length")) is None:
            return iter(lambda: self._replies.read1(_PIECE), b"")
        if not (length.isdigit() and len(length) < 20):
            raise OSError(f"the reply's Content-Length is {length[:40]!r}")
        return self._exactly(int(length))

    def _headers(self) -> dict[bytes, bytes]:
        headers: dict[bytes, bytes] = {}
        for _ in range(_MOST_HEADERS):
            if (line := self._replies.readline(_LONGEST_LINE)) in _LINE_ENDS:
                return headers
            if not line.endswith(b"\n"):
                break
            name, __, value = line.partition(b":")
            headers[name.lower()] = value.strip()
        raise OSError("the reply's head is cut off, or too long")

    def _chunks(self) -> Iterator[bytes]:
        while found := _CHUNK.fullmatch(self._replies.readline(_LONGEST_LINE)):
            if not (size := int(found[1], 16)):
                self._headers()  # the trailers
                return
            yield from self._exactly(size)
            if self._replies.readline(2) not in _LINE_ENDS:
                break
        raise OSError("the reply's chunks are cut off, or malformed")

    def _exactly(self, size: int) -> Iterator[bytes]:
        while size:
            if not (piece := self._replies.read1(min(size, _PIECE))):
                raise OSError("the reply is cut off")
            size -= len(piece)
            yield piece
