"""A `RestOperation` at work: its login, its parameters and body, and its answer or its error."""

import json
import re
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any, Protocol, TypeVar, TypeVarTuple
from urllib.parse import parse_qsl

import attrs
import msgspec

from besgate.fronts.problems import expected, problem_of
from besgate.hookspecs import FilterTerm, Reply, ReportTerm, RestCall, RestOperation
from besgate.hookspecs.operations import API
from besgate.model import InvalidRequest, Job, JobInfo, codec

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

SHORT_BODY = 16 * 1024
"""Bytes that are read in a few milliseconds at worst, and mostly sooner than a thread answers."""
_SHORT_LIST = 200
_CHARSET = re.compile(r';\s*charset\s*=\s*"?([^\s;"]+)')


class Terms(Protocol):
    """The service's filter terms."""

    terms: list[FilterTerm]
    """Those that are enabled."""
    by_name: dict[str, FilterTerm]

    def term(self, name: str) -> FilterTerm: ...


class Served:
    """All that does not depend on the request is worked out once."""

    def __init__(self, operation: RestOperation, terms: Terms) -> None:
        self._operation, self._terms = operation, terms
        self._action = f"{operation.method.lower()} {operation.path}"
        self._type = {"content-type": operation.media_type}
        self._body = None if operation.body in (bytes, Job) else operation.body
        self._parameters = [
            (each, each.name.lower() if each.place == "header" else each.name)
            for each in operation.parameters
        ]

    async def __call__(self, call: RestCall) -> Reply:
        operation = self._operation
        try:
            if operation.permission is None:
                reply = await self._answer(call)
            else:
                async with call.log_in(is_control=operation.is_control) as session:
                    session.require(operation.permission, self._action)
                    reply = await self._answer(call)
        except Exception as error:
            is_a_job = operation.path.startswith("jobs/") and re.fullmatch("[0-9]+", call.id or "")
            failure = expected(error, int(is_a_job[0][:18]) if is_a_job else None)
            reply = (operation.on_error or problem_of)(failure)
        if "content-type" in reply.headers:
            return reply
        return Reply(reply.content, reply.status, {**self._type, **reply.headers})

    async def _answer(self, call: RestCall) -> Reply:
        operation, headers, values = self._operation, self._type, {}
        query = parse_qsl(call.query, keep_blank_values=True) if call.query else ()
        if query and operation.full_path.startswith(API) and operation.permission:
            call.where = self._where(query)
        if self._parameters:
            sources = {"path": call.path, "query": dict(query), "header": call.headers}
            for each, name in self._parameters:
                text = sources[each.place].get(name)
                value = each.schema.get("default") if text is None else each.parse(text)
                values[each.keyword or each.name] = value
        if self._body:
            raw = await call.read() or b"{}"
            call.body = await run(call, len(raw) > SHORT_BODY, _from_json, raw, self._body)
        if isinstance(answer := await operation.handler(call, **values), Reply):
            return answer
        content = await call.in_thread(_as_json, answer) if _is_long(answer) else _as_json(answer)
        if operation.status == HTTPStatus.CREATED:
            headers = headers | {"location": f"{call.url}{operation.full_path}/{answer.id}"}  # type: ignore[attr-defined]
        return Reply(content, operation.status, headers)

    def _where(self, query: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
        """A query parameter that is not declared must be a filter term."""
        terms, kind, where = self._terms, self._operation.terms, dict[str, list[str]]()
        known = [each.name for each in self._operation.parameters if each.place == "query"]
        for name, value in (pair for pair in query if pair[0] not in known):
            term = terms.term(name) if kind and name in terms.by_name else None
            if isinstance(term, ReportTerm):
                raise InvalidRequest(f"{term.name} is a report: get reports/{term.key}", [name])
            if not isinstance(term, kind or ()):
                keys = [each.key for each in terms.terms if isinstance(each, kind or ())]
                # A job's `account` is selected by a term with another name.
                meant = "user_name" if name == "account" and "user_name" in keys else name[:80]
                hint = codec.suggest(meant, [*known, *keys])
                raise InvalidRequest(f"unknown parameter {name!r:.80}; {hint}", [name[:80]])
            where.setdefault(name, []).append(value)
        return where


async def run(call: RestCall, is_long: bool, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """Short work is done at once, as the way to a thread and back would take longer."""
    return await call.in_thread(work, *arguments) if is_long else work(*arguments)


def charset_of(call: RestCall) -> str | None:
    """The one that the request's Content-Type names."""
    found = _CHARSET.search(call.headers.get("content-type", "").lower())
    return found[1] if found else None


def _is_long(answer: Any) -> bool:
    if type(answer) is JobInfo:
        return False
    fields = attrs.astuple(answer, recurse=False) if attrs.has(type(answer)) else [answer]
    return any(isinstance(each, tuple | list | dict) and len(each) > _SHORT_LIST for each in fields)


def _from_json(raw: bytes, kind: type[T]) -> T:
    return codec.load(codec.parse_json(raw), kind)


def _as_json(answer: object) -> bytes:
    data = codec.dump(answer)
    try:
        return msgspec.json.encode(data)
    except UnicodeEncodeError:  # a script or a file's name that is not UTF-8
        return json.dumps(data).encode()
