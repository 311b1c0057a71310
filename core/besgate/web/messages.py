"""Bodies and errors."""

import asyncio
import logging
import math
from email.message import Message
from functools import lru_cache

from starlette.requests import ClientDisconnect, Request

from besgate.config import ServerConfig
from besgate.model import BesgateError, InvalidRequest, OverLimit, TooLarge

log = logging.getLogger(__name__)

_TIMEOUTS_PER_BODY = 10


async def read_body(request: Request, server: ServerConfig) -> bytes:
    limit, timeout = server.max_request_size, server.client_timeout
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise InvalidRequest(f"the Content-Encoding {encoding!r:.40} is not supported")
    size, chunks = int(request.headers.get("content-length", 0)), []
    try:
        now = asyncio.get_running_loop().time
        latest = now() + _TIMEOUTS_PER_BODY * timeout
        async with asyncio.timeout(timeout) as silence:
            received, stream = 0, request.stream()
            while size <= limit and (chunk := await anext(stream, b"")):
                chunks.append(chunk)
                received += len(chunk)
                size = max(size, received)
                silence.reschedule(min(now() + timeout, latest))
    except (TimeoutError, ClientDisconnect):
        raise InvalidRequest("the request's body stopped before its end") from None
    if size > limit:
        raise TooLarge(f"the request is larger than the limit of {limit:,} bytes")
    return b"".join(chunks)


def charset(request: Request) -> str | None:
    return _charset(request.headers.get("content-type", ""))


@lru_cache(maxsize=64)
def _charset(content_type: str) -> str | None:
    header = Message()
    header["content-type"] = content_type
    return header.get_content_charset()


def expected(error: Exception) -> BesgateError:
    """The error for the client. One that we did not foresee is logged, and its text withheld."""
    if isinstance(error, BesgateError):
        return error
    log.error("a request failed", exc_info=error)
    return BesgateError("the service failed unexpectedly; its log has the cause")


def error_headers(error: Exception) -> dict[str, str]:
    return (
        {"retry-after": str(math.ceil(error.retry_after))} if isinstance(error, OverLimit) else {}
    )
