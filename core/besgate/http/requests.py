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
from starlette.datastructures import Headers
from starlette.types import Receive, Scope

from besgate.config import ServerConfig
from besgate.hookspecs import Attachment, Credential, RestCall, SoapPackaging
from besgate.model import ConfigError, InvalidRequest, NotAuthenticated, TooLarge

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


class Request(RestCall):
    """The part of a call that is plain HTTP."""

    def __init__(self, scope: Scope, receive: Receive, server: ServerConfig) -> None:
        self._scope, self._receive, self._server = scope, receive, server
        self._peer: Peer = scope["state"]["peer"]
        self.headers: Headers = Headers(scope=scope)

    @property
    def url(self) -> str:
        """Through a tunnel, that is not our own address."""
        if self._server.url:
            return self._server.url.rstrip("/")
        scheme = "https" if self._forwarded("proto")[-1:] == ["https"] else self._scope["scheme"]
        for host in (*self._forwarded("host")[-1:], self.headers.get("host", "")):
            if _HOST.fullmatch(host):
                return f"{scheme}://{host}"
        host, port = self._scope["server"] or ("", None)
        return url_of(scheme, host, port) if port else f"{scheme}://localhost"

    @property
    def charset(self) -> str | None:
        return _charset_of(self.headers.get("content-type", ""))

    async def read(self) -> bytes:
        self._require_plain()
        limit, announced = self._server.max_request_size, int(self.headers.get("content-length", 0))
        deadline = time.monotonic() + _TIMEOUTS_PER_BODY * self._server.client_timeout
        body, has_more = bytearray(), True
        while has_more and max(announced, len(body)) <= limit:
            if time.monotonic() > deadline:
                raise InvalidRequest(_TOO_SLOW)
            chunk, has_more = await self._next_chunk()
            body += chunk
        if max(announced, len(body)) > limit:
            raise TooLarge(f"the request is larger than the limit of {limit:,} bytes")
        return bytes(body)

    async def stream(self) -> AsyncIterator[bytes]:
        """A body that is cut off raises."""
        self._require_plain()
        has_more = True
        while has_more:
            chunk, has_more = await self._next_chunk()
            if chunk:
                yield chunk

    async def unpack(self, packaging: SoapPackaging) -> tuple[bytes, AsyncIterator[Attachment]]:
        kind, limit = self.headers.get("content-type", ""), self._server.max_request_size
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUTS_PER_BODY * self._server.client_timeout):
                return await packaging.unpack(kind, self.stream(), limit)
        raise InvalidRequest(_TOO_SLOW)

    def _require_plain(self) -> None:
        if (encoding := self.headers.get("content-encoding", "identity")) != "identity":
            raise InvalidRequest(f"the Content-Encoding {encoding!r:.40} is not supported")

    async def _next_chunk(self) -> tuple[bytes, bool]:
        """The next piece of the body, and whether more will follow."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._server.client_timeout):
                if (message := await self._receive())["type"] == "http.request":
                    return message["body"], message["more_body"]
        raise InvalidRequest("the request's body stopped before its end")

    def _forwarded(self, what: str) -> list[str]:
        """The values of an X-Forwarded header, if a proxy sent it. The nearest proxy's is last."""
        lines = self.headers.getlist(f"x-forwarded-{what}") if self._peer.proxies else ()
        return [value.strip() for line in lines for value in line.split(",")]

    def _single_header(self, header: str) -> str | None:
        """Refuse a repeated header: one may be the client's own, which a proxy has let through."""
        if len(values := self.headers.getlist(header)) > 1:
            raise InvalidRequest(f"the header {header} is given twice")
        return values[0] if values else None

    def _client_address(self) -> str:
        """The nearest hop that is not one of our proxies. Any before it could be made up."""
        address, proxies = self._peer.address, self._peer.proxies
        with contextlib.suppress(ValueError):  # a hop that is no address
            for hop in reversed(self._forwarded("for")):
                written = hop.partition("%")[0].lower().removeprefix("::ffff:")
                address = str(ipaddress.ip_address(written))
                if not (proxies and proxies.has_address(address)):
                    break
        return address

    def _credential(self) -> Credential:
        scheme, _, value = self.headers.get("authorization", "").strip().partition(" ")
        if scheme.lower() == "bearer":
            return Credential(secret=value.strip())
        # A browser adds a certificate, or a remembered password, to what any page makes it send.
        if self.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise NotAuthenticated("a page of another site must send a bearer token")
        if not scheme:
            return self._credential_of_the_connection()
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

    def _credential_of_the_connection(self) -> Credential:
        peer, header = self._peer, self._server.certificate_header
        if not peer.proxies:
            return Credential(certificate=peer.certificate, peer_uid=peer.uid)
        if not (header and (pem := self._single_header(header))):
            return Credential()  # what the connection proves is the proxy's, not its client's
        if peer.could_be_any_user:
            raise NotAuthenticated(
                "a forwarded certificate is not believed over TCP from this machine, where any "
                "user could send one; the proxy must use the Unix socket"
            )
        try:
            der = base64.b64decode(re.sub("-----[^-]+-----", "", unquote(pem)))
        except ValueError:
            raise NotAuthenticated("the forwarded certificate is not in PEM") from None
        return Credential(certificate=der)


def url_of(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


@lru_cache(maxsize=64)
def _charset_of(content_type: str) -> str | None:
    header = Message()
    header["content-type"] = content_type
    return header.get_content_charset()
