"""An HTTP request: its peer, its credential and its body."""

import asyncio
import base64
import contextlib
import ipaddress
import pwd
import re
import time
from collections.abc import AsyncIterator, Sequence
from email.message import Message
from functools import lru_cache
from urllib.parse import unquote

from attrs import define
from starlette.requests import Request

from besgate.config import ServerConfig
from besgate.hookspecs import Credential
from besgate.model import (
    ConfigError,
    InvalidRequest,
    NotAuthenticated,
    TooLarge,
)

_HOST = re.compile(r"(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]{1,5})?")

_TIMEOUTS_PER_BODY = 10
_TOO_SLOW = "the request's body comes too slowly"


class Proxies:
    def __init__(self, written: Sequence[str]) -> None:
        self._networks = [ipaddress.ip_network(p) for p in written if not p.startswith("unix:")]
        self._uids = {_uid(p.removeprefix("unix:")) for p in written if p.startswith("unix:")}

    def has_uid(self, uid: int) -> bool:
        return uid in self._uids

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


def peer_of(request: Request) -> Peer:
    peer: Peer = request.scope["state"]["peer"]
    return peer


def _forwarded(request: Request, what: str) -> list[str]:
    """The values of an X-Forwarded header, if a proxy sent it. The nearest proxy's comes last."""
    lines = request.headers.getlist(f"x-forwarded-{what}") if peer_of(request).proxies else ()
    return [value.strip() for line in lines for value in line.split(",")]


def client_address(request: Request) -> str:
    """The nearest hop that is not one of our proxies. Any before it could be made up."""
    peer = peer_of(request)
    address = peer.address
    for hop in reversed(_forwarded(request, "for")):
        try:
            address = str(
                ipaddress.ip_address(hop.partition("%")[0].lower().removeprefix("::ffff:"))
            )
        except ValueError:
            break
        if not (peer.proxies and peer.proxies.has_address(address)):
            break
    return address


def base_url(request: Request, server: ServerConfig) -> str:
    """The service's address as this client knows it, which through a tunnel is not our own."""
    if server.url:
        return server.url.rstrip("/")
    scheme = "https" if _forwarded(request, "proto")[-1:] == ["https"] else request.scope["scheme"]
    for host in (*_forwarded(request, "host")[-1:], request.headers.get("host", "")):
        if _HOST.fullmatch(host):
            return f"{scheme}://{host}"
    host, port = request.scope["server"] or ("", None)
    return url_of(scheme, host, port) if port else f"{scheme}://localhost"


def url_of(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


async def stream_body(request: Request, server: ServerConfig) -> AsyncIterator[bytes]:
    """A body of any length, for as long as it keeps coming. One that is cut off raises."""
    _require_plain(request)
    has_more = True
    while has_more:
        chunk, has_more = await _next_chunk(request, server.client_timeout)
        if chunk:
            yield chunk


async def read_body(request: Request, server: ServerConfig) -> bytes:
    _require_plain(request)
    limit, announced = server.max_request_size, int(request.headers.get("content-length", 0))
    deadline = time.monotonic() + _TIMEOUTS_PER_BODY * server.client_timeout
    body, has_more = bytearray(), True
    while has_more and max(announced, len(body)) <= limit:
        if time.monotonic() > deadline:
            raise InvalidRequest(_TOO_SLOW)
        chunk, has_more = await _next_chunk(request, server.client_timeout)
        body += chunk
    if max(announced, len(body)) > limit:
        raise TooLarge(f"the request is larger than the limit of {limit:,} bytes")
    return bytes(body)


def _require_plain(request: Request) -> None:
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise InvalidRequest(f"the Content-Encoding {encoding!r:.40} is not supported")


async def _next_chunk(request: Request, seconds: float) -> tuple[bytes, bool]:
    """The next piece of the body, and whether more will follow."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            if (message := await request.receive())["type"] == "http.request":
                return message["body"], message["more_body"]
    raise InvalidRequest("the request's body stopped before its end")


@contextlib.asynccontextmanager
async def in_good_time(server: ServerConfig) -> AsyncIterator[None]:
    """Give the block as long as `read_body` gives a whole body."""
    try:
        async with asyncio.timeout(_TIMEOUTS_PER_BODY * server.client_timeout):
            yield
    except TimeoutError:
        raise InvalidRequest(_TOO_SLOW) from None


@lru_cache(maxsize=64)
def charset_of(content_type: str) -> str | None:
    header = Message()
    header["content-type"] = content_type
    return header.get_content_charset()


def single_header(request: Request, header: str) -> str | None:
    """Refuse a repeated header: one may be the client's own, which a proxy has let through."""
    if len(values := request.headers.getlist(header)) > 1:
        raise InvalidRequest(f"the header {header} is given twice")
    return values[0] if values else None


def credential_of(request: Request, server: ServerConfig) -> Credential:
    scheme, _, value = request.headers.get("authorization", "").strip().partition(" ")
    if scheme.lower() == "bearer":
        return Credential(secret=value.strip())
    # A browser adds a certificate, or a remembered password, to what any page makes it send.
    if request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise NotAuthenticated("a page of another site must send a bearer token")
    if not scheme:
        return _of_the_connection(request, server)
    if scheme.lower() != "basic":
        # The message does not repeat the header: its first word may be the token itself.
        raise NotAuthenticated("the Authorization header must begin with Bearer or Basic")
    try:
        pair = base64.b64decode(value.strip()).decode()
        # The name that goes with one of our tokens may itself have a colon.
        user, password = re.split(":(?=bgt_)" if ":bgt_" in pair else ":", pair, maxsplit=1)
    except ValueError:
        raise NotAuthenticated("the Basic credential is not user:password") from None
    return Credential(secret=password, user=user)


def _of_the_connection(request: Request, server: ServerConfig) -> Credential:
    if not (peer := peer_of(request)).proxies:
        return Credential(certificate=peer.certificate, peer_uid=peer.uid)
    if not (
        server.certificate_header and (pem := single_header(request, server.certificate_header))
    ):
        return Credential()  # what the connection proves is the proxy's, not its client's
    if peer.could_be_any_user:
        raise NotAuthenticated(
            "a forwarded certificate is not believed over TCP from this machine, where any user "
            "could send one; the proxy must use the Unix socket"
        )
    try:
        return Credential(certificate=base64.b64decode(re.sub("-----[^-]+-----", "", unquote(pem))))
    except ValueError:
        raise NotAuthenticated("the forwarded certificate is not in PEM") from None
