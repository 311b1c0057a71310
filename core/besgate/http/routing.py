"""From a request to its operation, and from the answer or the error to a reply.

starlette's own router costs as much as reading a job does.
"""

import contextlib
import itertools
import json
import logging
import re
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from starlette.requests import Request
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
from besgate.hookspecs.operations import API, PROBLEM, expected, problem, problem_of
from besgate.http import requests
from besgate.model import (
    BesgateError,
    CallerInfo,
    ConfigError,
    DeviceFlow,
    InvalidRequest,
    Job,
    JobInfo,
    codec,
)
from besgate.service.access.authorize import Connection
from besgate.service.service import Service

log = logging.getLogger(__name__)


_NOTHING = f"there is nothing at this path; see {API}/openapi.json for REST, /bes?wsdl for SOAP"


class Router:
    def __init__(self, service: Service, declared: Sequence[tuple[str, RestOperation]]) -> None:
        """`declared` has each operation with the name of the plugin that it is from."""
        for (one, first), (other, second) in itertools.combinations(declared, 2):
            if _clash(first, second, is_one_plugin=one == other):
                raise ConfigError(
                    f"the plugin {other!r} has the path {second.full_path}, which is taken: "
                    f"{one!r} has {first.method} {first.full_path}"
                )
        self._service, by_path = service, dict[str, dict[str, RestOperation]]()
        for _, operation in declared:
            by_path.setdefault(operation.full_path, {})[operation.method] = operation
        self._plain = {path: each for path, each in by_path.items() if "{" not in path}
        self._patterns = [(_pattern(path), each) for path, each in by_path.items() if "{" in path]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        await (await self._answer(request, scope["path"], scope["method"]))(scope, receive, send)

    async def _answer(self, request: Request, path: str, method: str) -> Response:
        allowed: dict[str, None] = {}
        plain = [(dict[str, str](), self._plain[path])] if path in self._plain else []
        found = ((m.groupdict(), each) for p, each in self._patterns if (m := p.fullmatch(path)))
        for values, operations in itertools.chain(plain, found):
            if operation := operations.get("GET" if method == "HEAD" else method):
                return await _Call(self._service, operation, request, values).answer()
            allowed |= dict.fromkeys(operations)
        if not (methods := ", ".join(allowed)):
            return _response(problem(HTTPStatus.NOT_FOUND, _NOTHING), PROBLEM)
        detail = f"this path takes {methods}, not {method}"
        return _response(
            problem(HTTPStatus.METHOD_NOT_ALLOWED, detail, {"allow": methods}), PROBLEM
        )


def _pattern(path: str) -> re.Pattern[str]:
    parts = (f"(?P<{p[1:-1]}>[^/]+)" if p[:1] == "{" else re.escape(p) for p in path.split("/"))
    return re.compile("/".join(parts).replace("<path>[^/]+", "<path>.*"), re.DOTALL)


def _clash(one: RestOperation, other: RestOperation, is_one_plugin: bool) -> bool:
    """Whether one request could be meant for both. A prefix is its owner's for every method."""
    if is_one_plugin:
        return (one.method, one.full_path) == (other.method, other.full_path)
    for a, b in itertools.zip_longest(one.full_path.split("/"), other.full_path.split("/")):
        if a is None or b is None or (a != b and "{" not in a + b):
            return False
        if "{path}" in (a, b):
            return True
    return one.method == other.method


class _Call(RestCall):
    def __init__(
        self, service: Service, operation: RestOperation, request: Request, path: Mapping[str, str]
    ) -> None:
        self._service, self._operation, self._request = service, operation, request
        self._server, self._path = service.config.server, path
        self.id, self.body, self.where, self.headers = path.get("id"), None, {}, request.headers

    async def answer(self) -> Response:
        operation = self._operation
        try:
            if operation.permission is None:
                return await self._handle()
            async with self.log_in(is_control=operation.is_control) as session:
                session.require(
                    operation.permission, f"{operation.method.lower()} {operation.path}"
                )
                return await self._handle()
        except Exception as error:
            is_a_job = operation.path.startswith("jobs/") and re.fullmatch("[0-9]+", self.id or "")
            failure = expected(error, int(is_a_job[0][:18]) if is_a_job else None)
            return _response((operation.on_error or problem_of)(failure), operation.media_type)

    async def _handle(self) -> Response:
        operation, request = self._operation, self._request
        # Even an empty query is slow to parse.
        query = request.query_params.multi_items() if request.scope["query_string"] else ()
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
            term = queries.term(name) if kind and queries.is_term(name) else None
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
        request, authorizer = self._request, self._service.authorizer
        peer = requests.peer_of(request)
        connection = Connection(
            address=requests.client_address(request),
            on_behalf_of=requests.single_header(request, "besgate-on-behalf-of"),
            key=None if peer.proxies else peer,
            is_control=is_control,
        )
        credential = credential or requests.credential_of(request, self._server)
        try:
            async with authorizer.enter(credential, connection) as self._caller:
                peer.authenticated, self.session = True, Session(self._service, self._caller)
                yield self.session
        finally:
            if peer.closed:  # it may have closed before it was counted, and so not been released
                authorizer.connections.release(peer)

    @property
    def caller(self) -> CallerInfo:
        return self._caller.info()

    @property
    def url(self) -> str:
        return requests.base_url(self._request, self._server)

    @property
    def charset(self) -> str | None:
        return requests.charset_of(self.headers.get("content-type", ""))

    async def read(self) -> bytes:
        return await requests.read_body(self._request, self._server)

    def stream(self) -> AsyncIterator[bytes]:
        return requests.stream_body(self._request, self._server)

    async def unpack(self, packaging: SoapPackaging) -> tuple[bytes, AsyncIterator[Attachment]]:
        kind, limit = self.headers.get("content-type", ""), self._server.max_request_size
        async with requests.in_good_time(self._server):
            return await packaging.unpack(kind, self.stream(), limit)

    async def device_flows(self) -> Sequence[DeviceFlow]:
        return await self._service.authorizer.authentication.device_flows()

    def is_alive(self) -> bool:
        return self._service.status.is_alive()

    async def readiness(self) -> tuple[str, list[str]]:
        return await self._service.status.readiness()

    def job(self, job_id: int, /) -> JobInfo:
        return self._service.jobs.get(self._caller, job_id)

    def feeder_files(self, job_id: int, /) -> JobFiles | None:
        return self._service.files.of_feeder(self._caller, job_id)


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
