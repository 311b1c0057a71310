"""How an endpoint is declared. Its route, its parsing and its OpenAPI entry all come from that."""

import math
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from attrs import field, frozen
from starlette.requests import Request

from besgate.hookspecs import FilterTerm, ReportTerm
from besgate.http import requests as web
from besgate.model import InvalidRequest, TooLarge, codec
from besgate.service.access.callers import Caller, unknown_job
from besgate.service.jobs.reading import parse_job_id
from besgate.service.service import Service
from besgate.service.submit.submit import MAX_KEY

T = TypeVar("T")

BYTES = "application/octet-stream"
_MAX_JOBS = 5000  # as many as fit in a request's head


@frozen
class Call:
    service: Service
    caller: Caller
    request: Request

    async def body(self) -> bytes:
        return await web.read_body(self.request, self.service.config.server)

    async def json(self, kind: type[T]) -> T:
        return codec.load(codec.parse_json(await self.body() or b"{}"), kind)


@frozen
class Parameter:
    name: str
    place: Literal["path", "query", "header"]
    description: str
    schema: Mapping[str, Any]
    parse: Callable[[str], Any]
    keyword: str | None = field(default=None, kw_only=True)
    """What the handler calls it, if not by its name."""

    def read(self, request: Request) -> Any:
        if self.place == "query":
            text = request.query_params.get(self.name) if _has_query(request) else None
        else:
            text = (request.path_params if self.place == "path" else request.headers).get(self.name)
        return self.schema.get("default") if text is None else self.parse(text)


def _has_query(request: Request) -> bool:
    return bool(request.scope["query_string"])  # even an empty one is slow to parse


def _job_id(text: str) -> int:
    if (job_id := parse_job_id(text)) is None:
        raise unknown_job(text)
    return job_id


JOB_ID = Parameter("id", "path", "The job's id.", {"type": "integer"}, _job_id, keyword="job_id")


def job_ids(text: str) -> list[int]:
    if text.count(",") >= _MAX_JOBS:
        raise TooLarge(f"one request can name {_MAX_JOBS} jobs", ["jobs"])
    return list(map(_job_id, text.split(",")))


def number(
    name: str, description: str, low: int, high: int, default: int | None, *, whole: bool = True
) -> Parameter:
    """A numeric query parameter."""

    def parse(text: str) -> float:
        digits = re.fullmatch(r"[0-9]{1,19}" if whole else r"[0-9]{1,19}(\.[0-9]+)?", text)
        value = (int(text) if whole else float(text)) if digits else math.nan
        if not low <= value <= high:
            kind = "a whole number" if whole else "a number"
            raise InvalidRequest(
                f"{name} must be {kind} from {low} to {high}, not {text!r:.40}", [name]
            )
        return value

    schema = {"type": "integer" if whole else "number", "minimum": low, "maximum": high}
    defaults = {} if default is None else {"default": default}
    return Parameter(name, "query", description, schema | defaults, parse)


def choice(
    name: str, place: Literal["path", "query"], description: str, choices: Sequence[str]
) -> Parameter:
    """One of a few words. In a query, the first is the default."""

    def parse(text: str) -> str:
        if text not in choices:
            raise InvalidRequest(f"there is no {name} {text!r:.40}; {codec.suggest(text, choices)}")
        return text

    default = {"default": choices[0]} if place == "query" else {}
    return Parameter(name, place, description, {"type": "string", "enum": choices} | default, parse)


def flag(name: str, description: str, *, keyword: str | None = None) -> Parameter:
    """A query parameter that is `true` or, by default, `false`."""
    word = choice(name, "query", description, ("false", "true")).parse
    schema = {"type": "boolean", "default": False}
    return Parameter(
        name, "query", description, schema, lambda text: word(text) == "true", keyword=keyword
    )


KEY = Parameter(
    "Idempotency-Key",
    "header",
    "The same key with the same request does not do it twice. With another job, it is an error.",
    {"type": "string", "maxLength": MAX_KEY},
    lambda header: header.encode("latin-1").decode(errors="surrogateescape"),
    keyword="idempotency_key",
)
RANGE = Parameter("Range", "header", "One range of bytes.", {"type": "string"}, str, keyword="span")
USER = Parameter("user", "query", "Another of your Unix accounts.", {"type": "string"}, str)
WAIT = number("wait", "Seconds to wait for the job to end.", 0, 300, 0, whole=False)


@frozen
class Endpoint:
    method: str
    path: str
    handler: Callable[..., Any]
    """Takes the `Call` and the parameters. OpenAPI shows its name, docstring and return type. One
    that is not `async` is a search, and runs off the event loop."""
    parameters: tuple[Parameter, ...] = ()
    body: type | None = field(default=None, kw_only=True)
    status: int = field(default=200, kw_only=True)
    media_type: str = field(default="application/json", kw_only=True)
    terms: type[FilterTerm] | None = field(default=None, kw_only=True)
    """The kind of filter terms that it takes. Its handler then gets a `query` too."""
    anonymous: bool = field(default=False, kw_only=True)
    """Anyone may call it, and its handler takes only the service."""
    is_control: bool = field(default=False, kw_only=True)

    @property
    def reply(self) -> Any:
        return typing.get_type_hints(self.handler)["return"]

    def offered_terms(self, service: Service) -> list[FilterTerm]:
        return [term for term in service.queries.terms if isinstance(term, self.terms or ())]

    def arguments(self, call: Call) -> dict[str, Any]:
        """The handler's. A query parameter that is not declared must be a filter term."""
        request, queries = call.request, call.service.queries
        values = []
        for name, value in request.query_params.multi_items() if _has_query(request) else ():
            known = [parameter.name for parameter in self.parameters if parameter.place == "query"]
            if name in known:
                continue
            term = queries.term(name) if self.terms and queries.is_term(name) else None
            if isinstance(term, ReportTerm):
                raise InvalidRequest(f"{term.name} is a report: get reports/{term.key}", [name])
            if term is None or not isinstance(term, self.terms or ()):
                keys = [term.key for term in self.offered_terms(call.service)]
                # A job's `account` is selected by a term with another name.
                meant = "user_name" if name == "account" and "user_name" in keys else name[:80]
                hint = codec.suggest(meant, [*known, *keys])
                raise InvalidRequest(f"unknown parameter {name!r:.80}; {hint}", [name[:80]])
            values.append((term, value))
        query = {"query": queries.prepare(call.caller, values)} if self.terms else {}
        return query | {p.keyword or p.name: p.read(request) for p in self.parameters}
