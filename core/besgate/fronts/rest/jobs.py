"""The endpoints that submit jobs, and those that read one."""

import re
from functools import partial
from typing import Any

from attrs import field, frozen
from attrs.validators import ge, le
from starlette.responses import Response

from besgate import jsdl
from besgate.fronts.rest.control import ResultList
from besgate.fronts.rest.endpoint import (
    BYTES,
    JOB_ID,
    KEY,
    WAIT,
    Call,
    Endpoint,
    Parameter,
    choice,
    job_ids,
    number,
)
from besgate.http import requests as web
from besgate.jsdl import Reading
from besgate.model import Event, Job, JobInfo, Result, codec
from besgate.model.checks import MAX_NUMBER, doc
from besgate.model.codec import is_script
from besgate.model.status import refusal_of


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


async def submit_job(call: Call, idempotency_key: str | None) -> JobInfo:
    """Submit a job, as JSON or as JSDL. The reply means that it is on disk."""
    extensions = call.service.hooks.job_extensions
    request = jsdl.read_description(await call.body(), web.charset(call.request), extensions)
    return await call.service.reception.submit(call.caller, request, idempotency_key)


async def submit_jobs(call: Call, idempotency_key: str | None) -> ResultList:
    """Submit many jobs. Those with the same resources reach the scheduler as one array."""

    def read(job: object) -> Job | Reading:
        if not isinstance(job, str):
            return codec.load(job, Job)
        # It is text already, so the encoding that it declares holds no longer.
        content = re.sub(r"\A\ufeff?\s*<\?xml[^>]*\?>", "", job).encode(errors="surrogatepass")
        if is_script(content):
            return Job(script=job.removeprefix("\ufeff"))
        return jsdl.read_description(content, "utf-8", call.service.hooks.job_extensions)

    batch, reception = await call.json(JobBatch), call.service.reception
    readers = [partial(read, job) for job in batch.jobs]
    answers = await reception.submit_all(call.caller, readers, idempotency_key, batch.first)
    return ResultList(
        tuple(Result(a) if isinstance(a, int) else Result(None, refusal_of(a)) for a in answers)
    )


async def get_submissions(call: Call, jobs: list[int] | None, wait: float) -> Submissions:
    """Get jobs once the scheduler has taken or refused them, or at once if they wait in besgate."""
    return Submissions(tuple(await call.service.handover.wait(call.caller, jobs or [], wait)))


async def get_job(call: Call, job_id: int, wait: float) -> JobInfo:
    """Get a job as the service last knew it."""
    if wait:
        await call.service.jobs.wait(call.caller, [job_id], wait)
    return call.service.jobs.get(call.caller, job_id)


async def list_job_events(call: Call, job_id: int) -> EventList:
    """List every visible change of a job's state."""
    return EventList(tuple(call.service.jobs.events(call.caller, job_id)))


async def get_job_description(call: Call, job_id: int) -> Job:
    """Get what a job asked for."""
    return call.service.jobs.description(call.caller, job_id)


async def get_job_jsdl(call: Call, job_id: int) -> Response:
    """Get what a job asked for, as JSDL."""
    return Response(call.service.jobs.document(call.caller, job_id))


async def get_job_output(call: Call, job_id: int, stream: str, offset: int) -> Response:
    """Get what a job has written so far. If both streams go to one file, that is `stdout`."""
    output = await call.service.files.output(call.caller, job_id, stream)
    headers = {"content-length": str(output.size_from(offset))}
    return web.Streamed(output.chunks_from(offset), headers=headers)


_STREAM = choice("stream", "path", "Which stream.", ("stdout", "stderr"))
_OFFSET = number("offset", "Bytes to skip.", 0, MAX_NUMBER, 0)
_JOBS = Parameter("jobs", "query", "Ids, with commas between.", {"type": "string"}, job_ids)
_PATIENCE = number("wait", "Seconds to wait at most.", 0, 300, 5, whole=False)

ENDPOINTS = (
    Endpoint("POST", "/jobs", submit_job, (KEY,), body=Job, status=201),
    Endpoint("POST", "/bulk/jobs", submit_jobs, (KEY,), body=JobBatch),
    Endpoint("GET", "/submissions", get_submissions, (_JOBS, _PATIENCE)),
    Endpoint("GET", "/jobs/{id}", get_job, (JOB_ID, WAIT)),
    Endpoint("GET", "/jobs/{id}/events", list_job_events, (JOB_ID,)),
    Endpoint("GET", "/jobs/{id}/description", get_job_description, (JOB_ID,)),
    # Generated clients take text/xml for a string, and may not know application/xml.
    Endpoint("GET", "/jobs/{id}/jsdl", get_job_jsdl, (JOB_ID,), media_type="text/xml"),
    Endpoint(
        "GET",
        "/jobs/{id}/output/{stream}",
        get_job_output,
        (JOB_ID, _STREAM, _OFFSET),
        media_type=BYTES,
    ),
)
