"""One request: its route, credential and body, and the sending of its reply."""

import asyncio
import base64
import contextlib
import ipaddress
import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from typing import Self, TypeVar, TypeVarTuple
from urllib.parse import unquote

from besgate.hookspecs import (
    Attachment,
    Credential,
    JobFiles,
    Reply,
    RestCall,
    Session,
    SoapPackaging,
)
from besgate.http.connections import Message, Peer, Receive, Send
from besgate.model import (
    BesgateError,
    CallerInfo,
    DeviceFlow,
    InvalidRequest,
    JobInfo,
    NotAuthenticated,
    NotAuthorized,
    TooLarge,
)
from besgate.model.metrics import Health
from besgate.service.access.authorize import Turns
from besgate.service.files.job_files import feeder_files
from besgate.service.service import Service

log = logging.getLogger(__name__)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_HOST = re.compile(r"(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]{1,5})?")

_WITHOUT_BODY = (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)
_NO_TIMER = contextlib.nullcontext()
_LONG_WORK_OF_STRANGERS = 3
_TIMEOUTS_PER_BODY = 10
_TOO_SLOW = "the request's body comes too slowly"


class Router:
    def __init__(
        self,
        service: Service,
        routes: Mapping[str, Mapping[str, Callable[[RestCall], Awaitable[Reply]]]],
        on_no_route: Callable[[str, Sequence[str]], Reply],
    ) -> None:
        """The `routes` are by path and method. `on_no_route` is given the request's method, and
        those that its path takes."""
        self._service, self._on_no_route = service, on_no_route
        self._strangers = Turns(_LONG_WORK_OF_STRANGERS)
        found = {path: (_pattern(path), handlers) for path, handlers in routes.items()}
        self._patterns = [route for path, route in found.items() if "{" in path]
        self._plain = {p: [route, *self._patterns] for p, route in found.items() if "{" not in p}

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        path, method = scope["path"], scope["method"]
        allowed: list[str] = []
        for pattern, handlers in self._plain.get(path, self._patterns):
            if found := pattern.fullmatch(path):
                if handler := handlers.get("GET" if method == "HEAD" else method):
                    call = _Call(scope, receive, self._service, self._strangers, found.groupdict())
                    reply = await handler(call)
                    break
                allowed += [each for each in handlers if each not in allowed]
        else:
            reply = self._on_no_route(method, allowed)
        # A job's output is anyone's text, which a browser must not take for a page of ours.
        head = {b"x-content-type-options": b"nosniff"}
        content = reply.content.encode() if isinstance(reply.content, str) else reply.content
        if isinstance(content, bytes) and reply.status not in _WITHOUT_BODY:
            head[b"content-length"] = b"%d" % len(content)
        for name, value in reply.headers.items():
            head[name.lower().encode("latin-1")] = value.encode("latin-1")
        await send({"type": "http.response.start", "status": reply.status, "headers": head.items()})
        if not isinstance(content, bytes):
            try:
                async for piece in content:
                    if scope["state"]["peer"].closed:
                        return
                    body = piece.encode() if isinstance(piece, str) else piece
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            except BesgateError as error:  # only cutting it off can now say that it has failed
                log.info("a reply is cut off: %.300r", str(error))
                return
            content = b""
        await send({"type": "http.response.body", "body": content})


def _pattern(path: str) -> re.Pattern[str]:
    parts = (f"(?P<{p[1:-1]}>[^/]+)" if p[:1] == "{" else re.escape(p) for p in path.split("/"))
    return re.compile("/".join(parts).replace("<path>[^/]+", "<path>.*"), re.DOTALL)


class _Call(RestCall):
    def __init__(
        self,
        scope: Message,
        receive: Receive,
        service: Service,
        strangers: Turns,
        path: Mapping[str, str],
    ) -> None:
        self._scope, self._receive, self._server = scope, receive, service.config.server
        self._peer: Peer = scope["state"]["peer"]
        lines = reversed(scope["headers"])  # so that the first of a name counts
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in lines}
        self._service, self._strangers = service, strangers
        self.path, self.query = path, scope["query_string"].decode("latin-1")
        self.id, self.body, self.where = path.get("id"), None, {}

    async def in_thread(self, work: Callable[[*Ts], T], /, *arguments: *Ts) -> T:
        if hasattr(self, "session"):
            return await self._service.turns.in_thread(self._caller.name, partial(work, *arguments))
        return await self._strangers.in_thread(self._client_address(), partial(work, *arguments))

    def log_in(self, credential: Credential | None = None, *, is_control: bool = False) -> Self:
        self._login = credential, is_control
        return self

    async def __aenter__(self) -> Session:
        peer, (credential, is_control) = self._peer, self._login
        address, user = self._client_address(), self._single_header("besgate-on-behalf-of")
        # Where many users share a connection, each request counts as one, while it lasts.
        self._connection = self if peer.proxies or user is not None else peer
        try:
            self._caller = await self._service.authorizer.enter(
                credential or self._credential(), address, self._connection, user, is_control
            )
        except BaseException:  # `enter` audits its own refusals
            await self.__aexit__()
            raise
        self.session, peer.authenticated = Session(self._service, self._caller), True
        return self.session

    async def __aexit__(self, _: object = None, error: object = None, __: object = None) -> None:
        # A peer may have closed before it was counted, and so not have been released.
        if self._connection is self or self._peer.closed:
            self._service.authorizer.connections.release(self._connection)
        if isinstance(error, NotAuthorized):
            self._service.audit.record("refused", self._caller, reason=str(error))

    @property
    def caller(self) -> CallerInfo:
        return self._caller.info()

    async def device_flows(self) -> Sequence[DeviceFlow]:
        return await self._service.authorizer.authentication.device_flows()

    def is_alive(self) -> bool:
        return self._service.status.is_alive()

    async def health(self) -> Health:
        return await self._service.status.health()

    def job(self, job_id: int, /) -> JobInfo:
        return self._service.jobs.get(self._caller, job_id)

    def feeder_files(self, job_id: int, /) -> JobFiles | None:
        return feeder_files(self._service, self._caller, job_id)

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

    async def read(self) -> bytes:
        limit, announced = self._server.max_request_size, int(self.headers.get("content-length", 0))
        deadline = time.monotonic() + _TIMEOUTS_PER_BODY * self._server.client_timeout
        body = bytearray()
        if announced <= limit:
            async for chunk in self.stream():
                body += chunk
                if len(body) > limit:
                    break
                if time.monotonic() > deadline:
                    raise InvalidRequest(_TOO_SLOW)
        if max(announced, len(body)) > limit:
            raise TooLarge(f"the request is larger than the limit of {limit:,} bytes")
        return bytes(body)

    async def stream(self) -> AsyncIterator[bytes]:
        """A body that is cut off raises."""
        if (encoding := self.headers.get("content-encoding", "identity")) != "identity":
            raise InvalidRequest(f"the Content-Encoding {encoding!r:.40} is not supported")
        has_more, seconds = True, self._server.client_timeout
        while has_more:
            # Most bodies come with their head, and a timer would cost more than reading them does.
            try:
                async with _NO_TIMER if "is_whole" in self._scope else asyncio.timeout(seconds):
                    message = await self._receive()
                chunk, has_more = message["body"], message["more_body"]
            except (TimeoutError, KeyError):  # a client that has left sends neither
                raise InvalidRequest("the request's body stopped before its end") from None
            if chunk:
                yield chunk

    async def unpack(self, packaging: SoapPackaging) -> tuple[bytes, AsyncIterator[Attachment]]:
        kind, limit = self.headers.get("content-type", ""), self._server.max_request_size
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUTS_PER_BODY * self._server.client_timeout):
                return await packaging.unpack(kind, self.stream(), limit)
        raise InvalidRequest(_TOO_SLOW)

    def _lines(self, header: str) -> list[str]:
        return [v.decode("latin-1") for n, v in self._scope["headers"] if n == header.encode()]

    def _forwarded(self, what: str) -> list[str]:
        """The values of an X-Forwarded header, if a proxy sent it. The nearest proxy's is last."""
        lines = self._lines(f"x-forwarded-{what}") if self._peer.proxies else None
        return list(map(str.strip, ",".join(lines).split(","))) if lines else []

    def _single_header(self, header: str) -> str | None:
        """Refuse a repeated header: one may be the client's own, which a proxy has let through."""
        if header in self.headers and len(self._lines(header)) > 1:
            raise InvalidRequest(f"the header {header} is given twice")
        return self.headers.get(header)

    def _client_address(self) -> str:
        """The nearest hop that is not one of our proxies. Any before it could be made up."""
        address, proxies = self._peer.address, self._peer.proxies
        for hop in reversed(self._forwarded("for")):
            written = hop.partition("%")[0].lower().removeprefix("::ffff:")
            try:
                address = str(ipaddress.ip_address(written))
            except ValueError:
                break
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
        if not (header and (pem := self._single_header(header.lower()))):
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
