"""One request: its operation, credential and body, and the reply to its answer or its error.

starlette's own router costs as much as reading a job does.
"""

import asyncio
import base64
import contextlib
import ipaddress
import itertools
import json
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from email.message import Message
from functools import lru_cache
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from besgate.hookspecs import (
    Attachment,
    Credential,
    JobFiles,
    Parameter,
    Reply,
    ReportTerm,
    RestCall,
    RestOperation,
    Session,
    SoapPackaging,
)
from besgate.hookspecs.operations import API, expected
from besgate.http.connections import Peer
from besgate.model import (
    BesgateError,
    CallerInfo,
    DeviceFlow,
    InvalidRequest,
    Job,
    JobInfo,
    NotAuthenticated,
    TooLarge,
    codec,
)
from besgate.model.metrics import Health
from besgate.service.files.job_files import feeder_files
from besgate.service.service import Service

log = logging.getLogger(__name__)

_HOST = re.compile(r"(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]{1,5})?")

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
        self._plain = {path: each for path, each in by_path.items() if "{" not in path}
        self._patterns = [(_pattern(path), each) for path, each in by_path.items() if "{" in path]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self._answer(scope, receive))(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive) -> Response:
        path, method, allowed = scope["path"], scope["method"], dict[str, None]()
        plain = [(dict[str, str](), self._plain[path])] if path in self._plain else []
        found = ((m.groupdict(), each) for p, each in self._patterns if (m := p.fullmatch(path)))
        for values, operations in itertools.chain(plain, found):
            if operation := operations.get("GET" if method == "HEAD" else method):
                call = _Call(scope, receive, self._service, operation, values)
                return await call.answer(operation.on_error or self._on_error)
            allowed |= dict.fromkeys(operations)
        return _response(self._on_no_operation(method, list(allowed)), "text/plain")


def _pattern(path: str) -> re.Pattern[str]:
    parts = (f"(?P<{p[1:-1]}>[^/]+)" if p[:1] == "{" else re.escape(p) for p in path.split("/"))
    return re.compile("/".join(parts).replace("<path>[^/]+", "<path>.*"), re.DOTALL)


class _Call(RestCall):
    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        service: Service,
        operation: RestOperation,
        path: Mapping[str, str],
    ) -> None:
        self._scope, self._receive, self._server = scope, receive, service.config.server
        self._peer: Peer = scope["state"]["peer"]
        self.headers: Headers = Headers(scope=scope)
        self._service, self._operation, self._path = service, operation, path
        self.id, self.body, self.where = path.get("id"), None, {}

    async def answer(self, on_error: Callable[[BesgateError], Reply]) -> Response:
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
            return _response(on_error(failure), operation.media_type)

    async def _handle(self) -> Response:
        operation, written = self._operation, self._scope["query_string"]
        query = QueryParams(written).multi_items() if written else ()  # even none is slow to parse
        if query and operation.full_path.startswith(API) and operation.permission:
            self.where = self._terms(query)
        sources = {"path": self._path, "query": dict(query), "header": self.headers}
        values = {p.keyword or p.name: _value(p, sources[p.place]) for p in operation.parameters}
        if operation.body and operation.body not in (bytes, Job):
            self.body = codec.load(codec.parse_json(await self.read() or b"{}"), operation.body)
        if isinstance(answer := await operation.handler(self, **values), Reply):
            return _response(answer, operation.media_type)

        def encode() -> str:
            return json.dumps(codec.dump(answer))

        # A search's answer may be long.
        text = await self._service.queries.off_loop(encode) if operation.terms else encode()
        response = Response(text, operation.status, media_type="application/json")
        if operation.status == HTTPStatus.CREATED:
            response.headers["location"] = f"{self.url}{operation.full_path}/{answer.id}"  # type: ignore[attr-defined]
        return response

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

    @contextlib.asynccontextmanager
    async def log_in(
        self, credential: Credential | None = None, *, is_control: bool = False
    ) -> AsyncIterator[Session]:
        peer, authorizer = self._peer, self._service.authorizer
        address, user = self._client_address(), self._single_header("besgate-on-behalf-of")
        # Where many users share a connection, each request counts as one, while it lasts.
        connection = object() if peer.proxies or user is not None else peer
        credential = credential or self._credential()
        try:
            caller = await authorizer.enter(credential, address, connection, user, is_control)
            self._caller, self.session = caller, Session(self._service, caller)
            peer.authenticated = True
            with self._service.audit.refusals(caller):  # `enter` audits its own
                yield self.session
        finally:
            # A peer may have closed before it was counted, and so not have been released.
            if connection is not peer or peer.closed:
                authorizer.connections.release(connection)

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


def _value(parameter: Parameter, source: Mapping[str, str]) -> Any:
    text = source.get(parameter.name)
    return parameter.schema.get("default") if text is None else parameter.parse(text)


class _Streamed(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        """Once a reply has begun, the only way to say that it failed is to cut it off."""
        try:
            await super().stream_response(send)
        except BesgateError as error:
            log.info("a reply is cut off: %.300r", str(error))


def _response(reply: Reply, media_type: str) -> Response:
    # A job's output is anyone's text, which a browser must not take for a page of ours.
    headers = {"content-type": media_type, "x-content-type-options": "nosniff", **reply.headers}
    if isinstance(reply.content, bytes | str):
        return Response(reply.content, reply.status, headers)
    return _Streamed(reply.content, reply.status, headers)
