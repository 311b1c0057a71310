"""One POST on a connection of its own. httpcore knows no redirects, cookies or proxy variables."""

import asyncio
import os
import ssl
from collections.abc import Mapping, Sequence
from functools import partial

import httpcore2

from besgate.hookspecs import ForbiddenAddress, allowed_addresses
from besgate_notify.destinations import Destination

_MAX_HEAD_BYTES = 32 * 1024


class Undelivered(Exception):
    """Its message is listed and logged, so it holds nothing that the receiver wrote."""

    def __init__(self, message: str, *, retry_after: float = 0, final: bool = False) -> None:
        super().__init__(message)
        self.retry_after, self.final = retry_after, final


class _BoundedStream(httpcore2.AsyncNetworkStream):
    """httpcore limits each head, but would read interim (1xx) ones for as long as they come."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._left = reader, writer, _MAX_HEAD_BYTES

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if not self._left:
            raise Undelivered(f"the reply has no status in its first {_MAX_HEAD_BYTES} bytes")
        data = await self._reader.read(min(max_bytes, self._left))
        self._left -= len(data)
        return data

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._writer.write(buffer)
        await self._writer.drain()

    async def aclose(self) -> None:
        self._writer.transport.abort()  # a polite close would wait for the receiver


async def post(
    to: Destination,
    headers: Mapping[str, str],
    body: bytes,
    tls: ssl.SSLContext,
    seconds: float,
    listed: Sequence[str],
) -> None:
    """Raises `Undelivered` unless the status is 2xx. The reply's body is never read."""
    try:
        async with asyncio.timeout(seconds):
            stream = await _connect(to, tls if to.scheme == "https" else None, listed)
            reply = await _exchange(to, headers, body, stream)
    except ForbiddenAddress as error:
        raise Undelivered(str(error)) from None
    except TimeoutError:
        raise Undelivered(f"no reply within {seconds:g} s") from None
    except ssl.SSLCertVerificationError as error:
        raise Undelivered(f"the certificate is not trusted: {error.verify_message}") from None
    except ssl.SSLError as error:
        raise Undelivered(f"TLS failed: {error.reason}") from None
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise Undelivered(f"the connection failed: {cause or 'it was lost'}") from None
    except httpcore2.RemoteProtocolError:
        raise Undelivered("the receiver hung up, or its reply is not HTTP") from None
    if not 200 <= reply.status < 300:
        pause = next((v for name, v in reply.headers if name.lower() == b"retry-after"), b"")
        raise Undelivered(
            f"the receiver answered HTTP {reply.status}",
            retry_after=float(pause) if pause.isdigit() else 0,
            final=reply.status == 410,
        )


async def _connect(
    to: Destination, tls: ssl.SSLContext | None, listed: Sequence[str]
) -> _BoundedStream:
    host = to.host.strip("[]")
    *others, last = await asyncio.to_thread(allowed_addresses, host, listed)
    connect = partial(asyncio.open_connection, port=to.port, ssl=tls, server_hostname=tls and host)
    for address in others:
        try:
            return _BoundedStream(*await connect(address))
        except ssl.SSLError:
            raise
        except OSError:
            continue
    return _BoundedStream(*await connect(last))


async def _exchange(
    to: Destination, headers: Mapping[str, str], body: bytes, stream: _BoundedStream
) -> httpcore2.Response:
    url = httpcore2.URL(scheme=to.scheme, host=to.host, port=to.port, target=to.path + to.query)
    sent = {"Host": to.authority, "User-Agent": "besgate-notify", "Connection": "close", **headers}
    async with (
        httpcore2.AsyncHTTP11Connection(url.origin, stream) as connection,
        connection.stream("POST", url, headers=list(sent.items()), content=body) as reply,
    ):
        return reply
