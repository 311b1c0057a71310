"""From a request to its operation, and from the answer or the error to a reply.

starlette's own router costs as much as reading a job does.
"""

import contextlib
import itertools
import json
import logging
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from starlette.datastructures import QueryParams
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from besgate.hookspecs import (
    Credential,
    JobFiles,
    Parameter,
    Reply,
    ReportTerm,
    RestOperation,
    Session,
)
from besgate.hookspecs.operations import API, expected
from besgate.http.requests import Request
from besgate.model import (
    BesgateError,
    CallerInfo,
    DeviceFlow,
    InvalidRequest,
    Job,
    JobInfo,
    NotAuthorized,
    codec,
)
from besgate.service.files.job_files import feeder_files
from besgate.service.service import Service

log = logging.getLogger(__name__)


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


class _Call(Request):
    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        service: Service,
        operation: RestOperation,
        path: Mapping[str, str],
    ) -> None:
        super().__init__(scope, receive, service.config.server)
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
        peer, authorizer = self._peer, self._service.authorizer
        address, user = self._client_address(), self._single_header("besgate-on-behalf-of")
        # Where many users share a connection, each request counts as one, while it lasts.
        connection = object() if peer.proxies or user is not None else peer
        caller, credential = None, credential or self._credential()
        try:
            caller = await authorizer.enter(credential, address, connection, user, is_control)
            self._caller, self.session = caller, Session(self._service, caller)
            peer.authenticated = True
            yield self.session
        except NotAuthorized as refusal:
            if caller:  # `enter` audits its own
                self._service.audit.record("refused", caller, reason=str(refusal))
            raise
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

    async def readiness(self) -> tuple[str, list[str]]:
        return await self._service.status.readiness()

    def job(self, job_id: int, /) -> JobInfo:
        return self._service.jobs.get(self._caller, job_id)

    def feeder_files(self, job_id: int, /) -> JobFiles | None:
        return feeder_files(self._service, self._caller, job_id)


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
