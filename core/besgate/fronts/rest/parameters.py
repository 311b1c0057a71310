"""The parameters that several routes take."""

import math
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal

from besgate.hookspecs import Parameter, RestOperation
from besgate.model import InvalidRequest, TooLarge, codec
from besgate.model.errors import unknown_job
from besgate.model.job import MAX_KEY

BYTES = "application/octet-stream"
_JOB_ID = re.compile(r"[0-9]{1,18}")
_MAX_JOBS = 5000  # as many as fit in a request's head


def route(
    line: str, handler: Callable[..., Awaitable[object]], *parameters: Parameter, **more: Any
) -> RestOperation:
    """From a line such as `GET jobs/{id}`. The session checks what else the caller needs."""
    method, path = line.split()
    return RestOperation(path, handler, method=method, parameters=parameters, **more)


def _job_id(text: str) -> int:
    if not _JOB_ID.fullmatch(text):
        raise unknown_job(text)
    return int(text)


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
    keyword="key",
)
RANGE = Parameter("Range", "header", "One range of bytes.", {"type": "string"}, str, keyword="span")
USER = Parameter("user", "query", "Another of your Unix accounts.", {"type": "string"}, str)
WAIT = number("wait", "Seconds to wait for the job to end.", 0, 300, 0, whole=False)
