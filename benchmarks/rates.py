"""Accepting jobs and reading their states, beside slurmrestd."""

import json
import uuid
from functools import partial

import slurmrestd
import soap
from load import at_random, measure, request
from rig import (
    COMPARISON,
    MIB,
    besgate,
    compared,
    medians,
    output,
    seconds,
    slurm,
    table,
    wait_until,
)
from slurmrestd import JOBS, READING_SECONDS, RELEASES, WARM_UP, resources_of
from soap import tag

HEAD = (*COMPARISON, "The front's CPU for each")


def by_rest(headers, number, with_resources=False):
    job = {"name": f"job-{number}", "executable": "/bin/echo", "arguments": [f"{number}"]}
    job["native"] = {"slurm": {"hold": ""}}
    if with_resources:
        minutes, size = resources_of(number)
        job["resources"] = {"wall_time": 60 * minutes, "memory": size * MIB}
    headers = {**headers, "Content-Type": "application/json", "Idempotency-Key": uuid.uuid4()}
    return request("POST", "/api/v1/jobs", headers, json.dumps(job))


def by_soap(headers, number, with_resources=False):
    more = '<x:NativeOption driver="slurm" name="hold"/>'
    if with_resources:
        minutes, size = resources_of(number)
        memory = tag("j:TotalPhysicalMemory", tag("j:Exact", size * MIB))
        more = tag("j:Resources", memory, tag("x:WallTime", 60 * minutes)) + more
    document = soap.document(f"job-{number}", [number], more)
    key = tag("g:IdempotentActivityID", uuid.uuid4())
    return request("POST", "/bes", headers, soap.message("b:CreateActivity", document, key))


def rate_and_cpu(service, messages, expected):
    before = service.cpu()
    rate, count = measure(service.target, messages, expected)
    return rate, (service.cpu() - before) / count


def accepted(submission, expected, with_resources):
    with slurm(), besgate() as service:
        messages = [submission(service.headers, n, with_resources) for n in range(WARM_UP + JOBS)]
        measure(service.target, messages[:WARM_UP], expected)
        result = rate_and_cpu(service, messages[WARM_UP:], expected)
        assert service.client.get(len(messages)), "each is a job of its own"
        return result


def row(work, ours, peer, theirs):
    rate, cpu = ours
    return *compared(work, rate, peer, theirs, rate=True), f"{cpu * 1e6:,.0f} µs"


@table(*HEAD)
def accepts():
    for with_resources, how in (False, ""), (True, ", with their own resources"):
        *peers, rest, bes = medians(
            *(
                partial(slurmrestd.on, each, slurmrestd.accepts, with_resources)
                for each in RELEASES
            ),
            partial(accepted, by_rest, b'"id"', with_resources),
            partial(accepted, by_soap, b"ActivityIdentifier", with_resources),
        )
        for release, peer in zip(RELEASES, peers, strict=True):
            yield row(f"Jobs accepted a second by REST{how}", rest, f"slurmrestd {release}", peer)
        yield row(f"Jobs accepted a second by SOAP{how}", bes, "besgate's REST", rest[0])


@table(*HEAD)
def reads():
    def read(messages):
        return rate_and_cpu(service, at_random(messages, READING_SECONDS), b'"Pending"')

    def of_peer(release):
        """Ours is stopped meanwhile, as its polls would take CPU time from the peer."""
        with service.paused():
            return slurmrestd.on(release, slurmrestd.reads)

    # A user's jobs that have not started get only a share of the slots.
    with slurm(), besgate(slots=4 * JOBS) as service:
        ids, headers = range(1, JOBS + 1), service.headers
        measure(service.target, (by_rest(headers, n) for n in ids), b'"id"')
        # slurmrestd's jobs are in the queue when it replies, so the reads start when ours are too.
        wait_until(lambda: service.client.get(JOBS).native_id, 0.5)
        gets = [request("GET", f"/api/v1/jobs/{n}", headers) for n in ids]
        asks = [soap.about("b:GetActivityStatuses", [n]) for n in ids]
        page = request("GET", f"/api/v1/jobs?limit={JOBS}", headers)
        rest, bes, listed, squeue, *peers = medians(
            partial(read, gets),
            partial(read, [request("POST", "/bes", headers, each) for each in asks]),
            partial(seconds, partial(measure, service.target, [page], b'"job-1"', clients=1)),
            partial(seconds, partial(output, "squeue")),
            *(partial(of_peer, release) for release in RELEASES),
        )
    peers = {f"slurmrestd {name}": each for name, each in zip(RELEASES, peers, strict=True)}
    for protocol, ours in ("REST", rest), ("SOAP", bes):
        for name, (rate, _) in peers.items():
            yield row(f"Status reads a second by {protocol}", ours, name, rate)
    for name, (_, took) in (peers | {"`squeue`": (None, squeue)}).items():
        yield *compared(f"Status of {JOBS:,} jobs in one request", listed, name, took), ""
