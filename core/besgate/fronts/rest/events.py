"""The event log, as a stream of server-sent events."""

import json
from collections.abc import AsyncIterator

import attrs
from starlette.responses import Response

from besgate.fronts.rest.endpoint import Call, Endpoint, Parameter, flag, job_ids, number
from besgate.http import requests as web
from besgate.model import codec
from besgate.model.checks import MAX_NUMBER

_UNBUFFERED = {"cache-control": "no-store", "x-accel-buffering": "no"}


async def follow_events(
    call: Call,
    jobs: list[int] | None,
    members: bool,
    after: int | None,
    last: int | None,
    wait: float,
) -> Response:
    """Follow your jobs' events. An administrator gets everyone's."""
    operations, ids = call.service.jobs, jobs or []
    start = after if last is None else last  # a browser keeps the URL when it comes back
    batches = operations.follow(call.caller, ids, members, start, wait)

    async def messages() -> AsyncIterator[str]:
        cursor = 0
        async for events, cursor in batches:
            lines = (f"id: {e.number}\ndata: {json.dumps(codec.dump(e))}\n\n" for e in events)
            yield "".join(lines) + f"id: {cursor}\n\n"
        if ids and operations.have_ended(ids, cursor):
            yield "event: end\ndata:\n\n"

    return web.Streamed(messages(), headers=_UNBUFFERED)


_JOBS = Parameter(
    "jobs",
    "query",
    "Ids, with commas between. The stream then starts at their first event, and ends with them.",
    {"type": "string"},
    job_ids,
)
_MEMBERS = flag("members", "With the events of sweeps' members.")
_AFTER = number("after", "Only events with a higher number.", 0, MAX_NUMBER, None)
_LAST = attrs.evolve(
    number("Last-Event-ID", "The same, as a browser sends it.", 0, MAX_NUMBER, None),
    place="header",
    keyword="last",
)
_WAIT = number("wait", "Seconds after which the stream closes.", 0, 300, 300, whole=False)

ENDPOINTS = (
    Endpoint(
        "GET",
        "/events",
        follow_events,
        (_JOBS, _MEMBERS, _AFTER, _LAST, _WAIT),
        media_type="text/event-stream",
    ),
)
