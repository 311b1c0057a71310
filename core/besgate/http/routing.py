"""One request: its operation, credential and body, and the reply to its answer or its error."""

import asyncio
import base64
import contextlib
import ipaddress
import json
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import parse_qsl, unquote

import attrs
import msgspec

from besgate.hookspecs import (
    Attachment,
    Credential,
    JobFiles,
    Reply,
    ReportTerm,
    RestCall,
    RestOperation,
    Session,
    SoapPackaging,
)
from besgate.hookspecs.operations import API, expected
from besgate.http.connections import Message, Peer, Receive, Send
from besgate.model import (
    BesgateError,
    CallerInfo,
    DeviceFlow,
    InvalidRequest,
    Job,
    JobInfo,
    NotAuthenticated,
    NotAuthorized,
    TooLarge,
    codec,
)
from besgate.model.metrics import Health
from besgate.service.event_feed import FEW
from besgate.service.files.job_files import feeder_files
from besgate.service.service import Service

log = logging.getLogger(__name__)

_CHARSET = re.compile(r';\s*charset\s*=\s*"?([^\s;"]+)')
_HOST = re.compile(r"(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]{1,5})?")

_WITHOUT_BODY = (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)
_NO_TIMER = contextlib.nullcontext()
_SHORT_BYTES = 16 * 1024
_TIMEOUTS_PER_BODY = 10
_TOO_SLOW = "the request's body comes too slowly"


class Router:
    def __init__(
        self,
        service: Service,
        operations: Sequence[RestOperation],
        on_error: Callable[[BesgateError], Reply],
        on_no_operation: Callable[[str, Sequence[str]], Reply],
    ) -> None:
        """`on_no_operation` is given the request's method, and those that its path takes."""
        self._on_error, self._on_no_operation = on_error, on_no_operation
        self._service, by_path = service, dict[str, dict[str, RestOperation]]()
        for operation in operations:
            by_path.setdefault(operation.full_path, {})[operation.method] = operation
        routes = {path: (_pattern(path), operations) for path, operations in by_path.items()}
        self._patterns = [route for path, route in routes.items() if "{" in path]
        self._plain = {p: [route, *self._patterns] for p, route in routes.items() if "{" not in p}

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        path, method = scope["path"], scope["method"]
        allowed: list[str] = []
        for pattern, operations in self._plain.get(path, self._patterns):
            if found := pattern.fullmatch(path):
                if operation := operations.get("GET" if method == "HEAD" else method):
                    call = _Call(scope, receive, self._service, operation, found.groupdict())
                    reply, media_type = await call.answer(self._on_error), operation.media_type
                    break
                allowed += [each for each in operations if each not in allowed]
        else:
            reply, media_type = self._on_no_operation(method, allowed), "text/plain"
        # A job's output is anyone's text, which a browser must not take for a page of ours.
        head = {b"content-type": media_type.encode(), b"x-content-type-options": b"nosniff"}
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
        operation: RestOperation,
        path: Mapping[str, str],
    ) -> None:
        self._scope, self._receive, self._server = scope, receive, service.config.server
        self._peer: Peer = scope["state"]["peer"]
        lines = reversed(scope["headers"])  # so that the first of a name counts
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in lines}
        self._service, self._operation, self._path = service, operation, path
        self.id, self.body, self.where, self._user = path.get("id"), None, {}, self._peer.address

    async def answer(self, on_error: Callable[[BesgateError], Reply]) -> Reply:
        operation = self._operation
        try:
            if operation.permission is None:
                return await self._handle()
            async with self.log_in(is_control=operation.is_control) as session:
                action = f"{operation.method.lower()} {operation.path}"
                session.require(operation.permission, action)
                return await self._handle()
        except Exception as error:
            is_a_job = operation.path.startswith("jobs/") and re.fullmatch("[0-9]+", self.id or "")
            failure = expected(error, int(is_a_job[0][:18]) if is_a_job else None)
            return (operation.on_error or on_error)(failure)

    async def _handle(self) -> Reply:
        operation, written, values = self._operation, self._scope["query_string"], {}
        query = parse_qsl(written.decode("latin-1"), keep_blank_values=True) if written else ()
        if query and operation.full_path.startswith(API) and operation.permission:
            self.where = self._terms(query)
        in_thread, headers = self._service.turns.in_thread, {}
        sources = {"path": self._path, "query": dict(query), "header": self.headers}
        for each in operation.parameters:
            name = each.name.lower() if each.place == "header" else each.name
            text, keyword = sources[each.place].get(name), each.keyword or each.name
            values[keyword] = each.schema.get("default") if text is None else each.parse(text)
        if (kind := operation.body) and kind not in (bytes, Job):
            raw = await self.read() or b"{}"
            self.body = await in_thread(
                self._user, lambda: codec.load(codec.parse_json(raw), kind), len(raw) > _SHORT_BYTES
            )
        if isinstance(answer := await operation.handler(self, **values), Reply):
            return answer
        content = await in_thread(self._user, partial(_as_json, answer), _is_long(answer))
        if operation.status == HTTPStatus.CREATED:
            headers["location"] = f"{self.url}{operation.full_path}/{answer.id}"  # type: ignore[attr-defined]
        return Reply(content, operation.status, headers)

    def _terms(self, query: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
        """A query parameter that is not declared must be a filter term."""
        queries, kind, where = self._service.queries, self._operation.terms, dict[str, list[str]]()
        known = [each.name for each in self._operation.parameters if each.place == "query"]
        for name, value in (pair for pair in query if pair[0] not in known):
            term = queries.term(name) if kind and name in queries.by_name else None
            if isinstance(term, ReportTerm):
                raise InvalidRequest(f"{term.name} is a report: get reports/{term.key}", [name])
            if not isinstance(term, kind or ()):
                keys = [each.key for each in queries.terms if isinstance(each, kind or ())]
                # A job's `account` is selected by a term with another name.
                meant = "user_name" if name == "account" and "user_name" in keys else name[:80]
                hint = codec.suggest(meant, [*known, *keys])
                raise InvalidRequest(f"unknown parameter {name!r:.80}; {hint}", [name[:80]])
            where.setdefault(name, []).append(value)
        return where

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
        self._user = self._caller.name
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

    @property
    def charset(self) -> str | None:
        found = _CHARSET.search(self.headers.get("content-type", "").lower())
        return found[1] if found else None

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


def _is_long(answer: Any) -> bool:
    if type(answer) is JobInfo:
        return False
    fields = attrs.astuple(answer, recurse=False) if attrs.has(type(answer)) else [answer]
    return any(isinstance(each, tuple | list | dict) and len(each) > FEW for each in fields)


def _as_json(answer: object) -> bytes:
    data = codec.dump(answer)
    try:
        return msgspec.json.encode(data)
    except UnicodeEncodeError:  # a script or a file's name that is not UTF-8
        return json.dumps(data).encode()
