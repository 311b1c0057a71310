"""The routes that submit jobs, read them, and search among them."""

import json
import re
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, Literal

import attrs
from attrs import field, frozen
from attrs.validators import ge, le

from besgate.fronts.rest.parameters import (
    BYTES,
    JOB_ID,
    KEY,
    WAIT,
    choice,
    flag,
    job_ids,
    number,
    route,
)
from besgate.fronts.serving import SHORT_BODY, charset_of, run
from besgate.hookspecs import JobTerm, Parameter, Reply, RestCall
from besgate.jsdl import Reading
from besgate.model import (
    Event,
    Job,
    JobInfo,
    Result,
    UsageTotal,
    codec,
)
from besgate.model.checks import MAX_NUMBER, doc
from besgate.model.codec import is_script

_UNBUFFERED = {"cache-control": "no-store", "x-accel-buffering": "no"}


@frozen
class ResultList:
    """One for each job, in the order of the request or else of their ids."""

    results: tuple[Result, ...]


@frozen
class EventList:
    """A job's history, oldest first."""

    events: tuple[Event, ...]


@frozen
class Submissions:
    """Jobs in the order of their ids, so each sweep is followed by its first members."""

    jobs: tuple[JobInfo, ...]


@frozen
class JobBatch:
    """Jobs to submit. Each is accepted or refused by itself."""

    jobs: tuple[Any, ...] = field(
        metadata={
            **doc("Each is a Job, or a document as a string."),
            "accepts": tuple[Job | str, ...],
        }
    )
    first: int = field(
        default=0,
        validator=[ge(0), le(MAX_NUMBER)],
        metadata=doc("For a list in several requests with one key: how many jobs came before."),
    )


@frozen
class JobList:
    """A page of jobs, newest first."""

    jobs: tuple[JobInfo, ...]
    next: int | None = field(metadata=doc("The `before` of the next page; null on the last."))


@frozen
class UsageList:
    """Sums, by name."""

    totals: tuple[UsageTotal, ...]


@frozen
class Report:
    """What a report term gives."""

    records: tuple[Any, ...]


async def submit_job(call: RestCall, key: str | None) -> JobInfo:
    """Submit a job, as JSON or as JSDL. The reply means that it is on disk."""
    body = await call.read()
    reading = await run(call, len(body) > SHORT_BODY, call.session.read, body, charset_of(call))
    return await call.session.submit(reading, key=key)


async def submit_jobs(call: RestCall, key: str | None) -> ResultList:
    """Submit many jobs. Those with the same resources reach the scheduler as one array."""

    def read(job: object) -> Job | Reading:
        if not isinstance(job, str):
            return codec.load(job, Job)
        # It is text already, so the encoding that it declares holds no longer.
        content = re.sub(r"\A\ufeff?\s*<\?xml[^>]*\?>", "", job).encode(errors="surrogatepass")
        if is_script(content):
            return Job(script=job.removeprefix("\ufeff"))
        return call.session.read(content, "utf-8")

    jobs = (partial(read, job) for job in call.body.jobs)
    return ResultList(tuple(await call.session.submit_all(jobs, key=key, first=call.body.first)))


async def get_submissions(call: RestCall, jobs: list[int] | None, wait: float) -> Submissions:
    """Get jobs once the scheduler has taken or refused them, or at once if they wait in besgate."""
    return Submissions(tuple(await call.session.submissions(*jobs or (), wait=wait)))


async def get_job(call: RestCall, job_id: int, wait: float) -> JobInfo:
    """Get a job as the service last knew it."""
    return await call.session.get(job_id, wait=wait)


async def list_job_events(call: RestCall, job_id: int) -> EventList:
    """List every visible change of a job's state."""
    return EventList(await call.session.events(job_id))


async def get_job_description(call: RestCall, job_id: int) -> Job:
    """Get what a job asked for."""
    return await call.session.description(job_id)


async def get_job_jsdl(call: RestCall, job_id: int) -> Reply:
    """Get what a job asked for, as JSDL."""
    return Reply(await call.session.document(job_id))


async def get_job_output(call: RestCall, job_id: int, stream: str, offset: int) -> Reply:
    """Get what a job has written so far. If both streams go to one file, that is `stdout`."""
    output = await call.session.read_output(job_id, stream, offset=offset)
    return Reply(output, headers={"content-length": str(output.size)})


async def list_jobs(call: RestCall, limit: int, before: int | None) -> JobList:
    """List your jobs. An administrator gets everyone's."""
    jobs = await call.session.jobs(call.where, limit=limit + 1, before=before)
    return JobList(tuple(jobs[:limit]), jobs[limit - 1].id if len(jobs) > limit else None)


async def get_usage(call: RestCall, by: Literal["owner", "project"]) -> UsageList:
    """Sum what your jobs used. An administrator gets everyone's."""
    return UsageList(await call.session.usage(call.where, by=by))


async def get_report(call: RestCall, term: str, value: str) -> Report:
    """Get a report, such as `node_status` or `usage_record_format`."""
    return Report(tuple(await call.session.report(term, value, where=call.where)))


async def follow_events(
    call: RestCall,
    jobs: list[int] | None,
    members: bool,
    after: int | None,
    last: int | None,
    wait: float,
) -> Reply:
    """Follow your jobs' events. An administrator gets everyone's."""
    start = after if last is None else last  # a browser keeps the URL when it comes back
    batches = await call.session.watch(*jobs or (), members=members, after=start, timeout=wait)

    async def messages() -> AsyncIterator[str]:
        async for events, cursor in batches:
            lines = (f"id: {e.number}\ndata: {json.dumps(codec.dump(e))}\n\n" for e in events)
            yield (
                "event: end\ndata:\n\n" if cursor is None else "".join(lines) + f"id: {cursor}\n\n"
            )

    return Reply(messages(), headers=_UNBUFFERED)


_STREAM = choice("stream", "path", "Which stream.", ("stdout", "stderr"))
_OFFSET = number("offset", "Bytes to skip.", 0, MAX_NUMBER, 0)
_JOBS = Parameter("jobs", "query", "Ids, with commas between.", {"type": "string"}, job_ids)
_PATIENCE = number("wait", "Seconds to wait at most.", 0, 300, 5, whole=False)
_LIMIT = number("limit", "The most jobs in a page.", 1, 10_000, 100)
_BEFORE = number("before", "Only jobs with a lower id.", 0, MAX_NUMBER, None)
_BY = choice("by", "query", "What to sum by.", ("owner", "project"))
_TERM = Parameter("term", "path", "The report's name.", {"type": "string"}, str)
_VALUE = Parameter("value", "query", "The term's value.", {"type": "string", "default": ""}, str)
_FOLLOWED = Parameter(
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

OPERATIONS = (
    route("POST jobs", submit_job, KEY, body=Job, status=201),
    route("POST bulk/jobs", submit_jobs, KEY, body=JobBatch),
    route("GET submissions", get_submissions, _JOBS, _PATIENCE),
    route("GET jobs/{id}", get_job, JOB_ID, WAIT),
    route("GET jobs/{id}/events", list_job_events, JOB_ID),
    route("GET jobs/{id}/description", get_job_description, JOB_ID),
    # Generated clients take text/xml for a string, and may not know application/xml.
    route("GET jobs/{id}/jsdl", get_job_jsdl, JOB_ID, media_type="text/xml"),
    route(
        "GET jobs/{id}/output/{stream}", get_job_output, JOB_ID, _STREAM, _OFFSET, media_type=BYTES
    ),
    route("GET jobs", list_jobs, _LIMIT, _BEFORE, terms=JobTerm),
    route("GET usage", get_usage, _BY, terms=JobTerm),
    route("GET reports/{term}", get_report, _TERM, _VALUE, terms=JobTerm),
    route(
        "GET events",
        follow_events,
        _FOLLOWED,
        _MEMBERS,
        _AFTER,
        _LAST,
        _WAIT,
        media_type="text/event-stream",
    ),
)
