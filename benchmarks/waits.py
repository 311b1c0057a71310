"""How long another user waits during each of the largest requests that the limits allow."""

import contextlib
import itertools
import json
import multiprocessing
import time
from functools import partial

import soap
from asking import bes, refusal, rest
from rig import besgate, duration, sampling, scaled, seconds, slurm, table, wait_until
from soap import tag

from besgate import Change, Client, Job, Resources
from besgate.config import LimitsConfig, ServerConfig
from besgate.model import BesgateError, NotYetDone

JOBS, BYTES = scaled(LimitsConfig().jobs_per_request), scaled(ServerConfig().max_request_size)
IDS, TERMS, ENTRIES, TAGS = min(scaled(10_000), JOBS), scaled(5000), scaled(49_999), scaled(499_000)
AFTERWARDS_SECONDS = 0.5

CONFIG = """[staging]
hosts = ["127.0.0.1"]
"""


def probe(other, pipe):
    """The longest read, submission, and time until a job is queued. It ends when told to."""
    client = Client(other.url, other.token, timeout=600)

    def until_queued():
        job = client.submit(Job("true"))
        while not client.submissions(job.id, wait=30)[0].native_id:
            assert not client.get(job.id).state.ended
        return job

    read = partial(client.get, until_queued().id)
    submit = partial(client.submit, Job("true", hold=True))
    with (
        sampling(partial(seconds, read), 0.01) as reads,
        sampling(partial(seconds, submit), 0.05) as submissions,
        sampling(partial(seconds, until_queued), 0.2) as dispatches,
    ):
        pipe.send("ready")
        pipe.recv()
    pipe.send([max(each) for each in (reads, submissions, dispatches)])


@contextlib.contextmanager
def longest_waits(other):
    """In a process of its own, or it would wait for this one's work on a large body."""
    (ours, theirs), waits = multiprocessing.Pipe(), []
    (
        process := multiprocessing.get_context("fork").Process(target=probe, args=(other, theirs))
    ).start()
    theirs.close()
    ours.recv()
    try:
        yield waits
    finally:
        ours.send("stop")
        waits += ours.recv()
        process.join()


def nothing(_):
    yield "None, for comparison", partial(time.sleep, 1)


def has_none(service, **where):
    return next(service.client.jobs(where), None) is None


def sweep(service):
    """Each group yields titles, requests, and any conditions for the end of the engine's work."""
    job = {"executable": "echo", "arguments": ["{i}"], "sweep": {"i": f"1..{JOBS}"}}
    submit = partial(rest, service, "POST", "/jobs", job)
    yield (
        f"Submit a sweep of {JOBS:,}",
        submit,
        lambda: not has_none(service, substate="Queued", parent=f"{newest(service)}"),
    )
    if has_none(service):
        return
    path = f"/jobs/{(job_id := newest(service))}"

    def held():
        return [service.client.get(job_id + n).substate == "Held" for n in (1, JOBS)]

    yield "Hold that sweep", partial(rest, service, "POST", f"{path}/hold"), lambda: all(held())
    yield "Release it", partial(rest, service, "POST", f"{path}/release"), lambda: not any(held())
    change = partial(service.client.modify, job_id, Change(resources=Resources(wall_time=60)))
    last = partial(service.client.description, job_id + JOBS)
    yield "Change its resources", change, lambda: last().resources.wall_time
    cancel = partial(rest, service, "POST", f"{path}/cancel")
    yield "Cancel it", cancel, lambda: service.client.get(job_id).state.ended
    yield "Purge it", partial(rest, service, "DELETE", path), partial(has_none, service)


def newest(service):
    return next(service.client.jobs()).id


def bulk(service):
    jobs = [
        {"executable": "echo", "arguments": [f"{n}"], "name": f"j{n}", "hold": True}
        for n in range(JOBS)
    ]
    body, results = json.dumps({"jobs": jobs}, separators=(",", ":")), []
    yield (
        f"Submit {JOBS:,} jobs in bulk",
        lambda: results.append(rest(service, "POST", "/bulk/jobs", body)),
    )
    if not results:
        return
    ids = [each["id"] for each in json.loads(results[0])["results"]][:IDS]
    names = (tag("JobName", f"j{n}") for n in range(TERMS))
    records = f"<ActivityIdRange start='{ids[0]}' end='{ids[-1]}'/><UsageRecordFormat/>"
    yield f"List {IDS:,} of them", partial(rest, service, "GET", f"/jobs?limit={IDS}")
    yield "Sum the usage of all", partial(rest, service, "GET", "/usage?by=project")
    for title, message in {
        "List all by SOAP": soap.attributes(),
        f"Filter by {TERMS:,} names": soap.attributes(*names),
        f"Usage records of {IDS:,}": soap.attributes(records),
        **{
            f"{name} of {IDS:,}": soap.about(f"b:{name}", ids)
            for name in ("GetActivityStatuses", "GetActivityDocuments", "TerminateActivities")
        },
    }.items():
        yield title, partial(bes, service, message)
    cancel = partial(rest, service, "POST", "/bulk/cancel?state=pending&state=cancelled", {})
    yield f"Cancel all {JOBS:,} by a filter", cancel, partial(has_none, service, state="Pending")
    yield (
        "Purge them by a filter",
        partial(rest, service, "POST", "/bulk/purge?state=cancelled", {}),
    )


def filling(pieces):
    """As many as a request has room for, in bytes and in tags."""
    size = tags = 0
    for piece in pieces:
        size, tags = size + len(piece), tags + piece.count("<")
        if size > BYTES - 1000 or tags > TAGS:
            return
        yield piece


def bodies(service):
    post = partial(partial, rest, service, "POST")
    # The job is held, so these are never fetched.
    staging = [{"file": f"f{n}", "source": f"{service.url}/{n}"} for n in range(ENTRIES)]
    job = {"executable": "true", "hold": True}
    yield (
        f"A job with {ENTRIES:,} staging entries",
        post("/jobs", json.dumps(job | {"staging": staging})),
    )
    long = (json.dumps(job | {"arguments": [f"{n}"] * ENTRIES}) for n in itertools.count())
    jobs = list(filling(long))
    yield (
        f"The largest JSON: {len(jobs)} jobs of {ENTRIES:,} arguments",
        post("/bulk/jobs", f'{{"jobs": [{",".join(jobs)}]}}'),
    )
    held = tag("x:Hold", "true")
    documents = list(filling(soap.document(f"j{n}", [n], held) for n in range(JOBS)))
    creation = soap.message("g:CreateActivities", *documents)
    yield f"The largest XML: {len(documents):,} jobs", partial(bes, service, creation)
    yield "As much JSON that is no job", post("/jobs", f'{{"a": [{"[]," * (BYTES // 3 - 10)}0]}}')
    yield (
        "As much XML that is no job",
        partial(bes, service, soap.message("b:CreateActivity", "<a/>" * TAGS)),
    )


def row(other, title, request, is_done=lambda: True):
    with longest_waits(other) as longest:
        began = time.perf_counter()
        try:
            request()
            took = duration(time.perf_counter() - began)
        except BesgateError as error:
            took = f"after {duration(time.perf_counter() - began)}, {refusal(error)}"
            is_done = is_done if isinstance(error, NotYetDone) else lambda: True
        wait_until(is_done, 0.2)
        time.sleep(AFTERWARDS_SECONDS)
    return title, took, *map(duration, longest)


@table(
    "One user's request",
    "Its reply",
    "Another's read",
    "Their submission",
    "Their job, until queued",
)
def waits(only=""):
    """`only` is `sweep`, `bulk` or `bodies`."""
    for group in nothing, sweep, bulk, bodies:
        if only in group.__name__:
            with (
                slurm(runs_jobs=False),
                besgate(more=CONFIG) as service,
                service.another("bob") as other,
            ):
                for case in group(service):
                    yield row(other, *case)
