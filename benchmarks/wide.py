"""Each operation whose cost depends on a size, in each way, at a usual size and at ten times it."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import samples
import soap
from asking import accepted, refusal
from rig import besgate, duration, scaled, seconds, slurm, table, wait_until
from samples import LOCAL, Sample
from soap import tag

from besgate import Executor, Job
from besgate.config import LimitsConfig
from besgate.model import BesgateError, NotYetDone

CONFIG = '[backends.local]\ninventory_interval = "1d"\n[jobs]\ndefault_backend = "slurm"\n'
QUOTA = '[[plugins.policy.quotas]]\nprojects = ["limited"]\nper = "project"\njobs = 1\n'
HOLD = tag("x:Hold", "true")


class Operation(NamedTuple):
    title: str
    size: int
    given: Callable
    """Makes the sample. It is not timed."""
    cli: Callable | None = None
    client: Callable | None = None
    rest: Callable | None = None
    soap: Callable | None = None
    then: Callable = samples.nothing
    """Waits for the engine's share of the work. It is timed."""
    only_reads: bool = False


reading = partial(Operation, only_reads=True)


def control(title, action, size, given, **more):
    return Operation(
        title,
        size,
        given,
        lambda s: s.cli(action, "--yes", s.flag),
        lambda s: accepted(s.client.control(action, s.where)),
        lambda s: s.rest("POST", f"/bulk/{action}?{s.query}", {}),
        lambda s: s.soap(soap.control(action, s.term)),
        **more,
    )


def submit_by_soap(s):
    documents = (s.document(f"j{n}", n, HOLD) for n in range(s.size))
    s.soap(soap.message("g:CreateActivities", *documents))


def sweep_by_soap(s):
    document = s.document("sweep", "{i}", tag('x:Parameter name="i"', f"1..{s.size}"))
    s.soap(soap.message("b:CreateActivity", document))


def wait_by_cli(s):
    """It exits with an error, as the jobs were cancelled."""
    try:
        s.cli("wait", *s.ids)
    except ChildProcessError as error:
        if not str(error).endswith("code 125"):  # it had more to say
            raise


def wait_by_client(s):
    with Executor(s.client) as executor:
        for future in executor.attach_all(s.ids):
            future.result()


def run_sweep(s, **more):
    s.submit(s.sweep(**LOCAL, **more))
    assert s.client.wait(s.id).outcome == "succeeded"


def run_jobs(s):
    for job_id in s.submit(*s.each(**LOCAL)).ids:
        assert s.client.wait(job_id).outcome == "succeeded"


def members(s):
    return range(s.id + 1, s.id + 1 + s.size)


def commas(ids):
    return ",".join(map(str, ids))


OPERATIONS = (
    Operation(
        "Submit jobs in bulk",
        200,
        samples.job_files,
        lambda s: s.cli("submit", *s.directory.iterdir()),
        lambda s: s.submit(*s.each(hold=True)),
        lambda s: s.rest("POST", "/bulk/jobs", {"jobs": s.each(hold=True)}),
        submit_by_soap,
    ),
    Operation(
        "Submit a sweep, until queued",
        200,
        samples.nothing,
        lambda s: s.cli("submit", s.flag, f"--sweep=i=1..{s.size}", "--", "echo", "{i}"),
        lambda s: s.submit(s.sweep()),
        lambda s: s.rest("POST", "/jobs", s.sweep()),
        sweep_by_soap,
        then=Sample.await_queued,
    ),
    reading(
        "List jobs",
        1000,
        samples.ended,
        lambda s: s.cli("list", "--all", s.flag),
        lambda s: list(s.client.jobs(s.where)),
        lambda s: s.rest("GET", f"/jobs?limit={s.size}&{s.query}"),
        lambda s: s.soap(soap.attributes(s.term)),
    ),
    reading(
        "List jobs, with `--json`",
        1000,
        samples.ended,
        lambda s: s.cli("list", "--all", "--json", s.flag),
    ),
    reading(
        "Sum the usage of jobs; by SOAP, a record for each",
        1000,
        samples.ended,
        lambda s: s.cli("usage", s.flag),
        lambda s: s.client.usage(s.where),
        lambda s: s.rest("GET", f"/usage?{s.query}"),
        lambda s: s.soap(soap.attributes(s.term, "<UsageRecordFormat/>")),
    ),
    reading(
        "Status of jobs, by their ids",
        100,
        samples.ended,
        lambda s: s.cli("status", *s.ids),
        lambda s: list(s.client.jobs({"activity_id": list(map(str, s.ids))})),
        lambda s: s.rest(
            "GET", f"/jobs?limit={s.size}&" + "&".join(f"activity_id={n}" for n in s.ids)
        ),
        lambda s: s.soap(soap.about("b:GetActivityStatuses", s.ids)),
    ),
    reading(
        "Descriptions of jobs",
        100,
        samples.ended,
        client=lambda s: list(map(s.client.description, s.ids)),
        soap=lambda s: s.soap(soap.about("b:GetActivityDocuments", s.ids)),
    ),
    reading(
        "Wait for jobs that have ended",
        100,
        samples.ended,
        wait_by_cli,
        wait_by_client,
        lambda s: s.rest("GET", f"/events?jobs={commas(s.ids)}"),
    ),
    reading(
        "Events of a sweep's members",
        500,
        samples.ended_sweep,
        lambda s: s.cli("watch", "--members", s.id),
        lambda s: list(s.client.watch(s.id, members=True)),
        lambda s: s.rest("GET", f"/events?jobs={s.id}&members=true"),
    ),
    control("Cancel held jobs", "cancel", 200, samples.held, then=Sample.await_end),
    control("Cancel a sweep in Slurm", "cancel", 200, samples.queued_sweep, then=Sample.await_end),
    control("Hold a sweep in Slurm", "hold", 100, samples.queued_sweep),
    control(
        "Release a sweep, until queued",
        "release",
        100,
        samples.held_sweep,
        then=Sample.await_queued,
    ),
    control("Purge jobs", "purge", 200, samples.ended),
    control("Purge a sweep", "purge", 200, samples.ended_sweep),
    reading(
        "Logs of a sweep's members",
        10,
        samples.finished_sweep,
        lambda s: s.cli("logs", s.id),
        lambda s: list(s.client.read_outputs(members(s))),
        lambda s: s.rest("GET", f"/output?jobs={commas(members(s))}"),
    ),
    Operation(
        "Upload files of 1 KiB",
        100,
        samples.local_files,
        lambda s: s.cli("put", s.id, s.directory),
        lambda s: s.client.put(s.id, s.directory),
    ),
    reading(
        "Download files of 1 KiB",
        100,
        samples.remote_files,
        lambda s: s.cli("fetch", s.id, "--to", tempfile.mkdtemp(dir=s.directory)),
        lambda s: s.client.fetch(s.id, ".", tempfile.mkdtemp(dir=s.directory)),
    ),
    reading(
        "List a job's files",
        1000,
        samples.remote_files,
        lambda s: s.cli("ls", s.id),
        lambda s: s.client.files(s.id),
        lambda s: s.rest("GET", f"/jobs/{s.id}/files"),
    ),
    Operation(
        "A failure passes down a chain of jobs",
        100,
        samples.chain,
        client=lambda s: (s.client.cancel(s.id), s.client.wait(s.ids[-1])),
    ),
    Operation("Run jobs on `local`", 6, samples.nothing, client=run_jobs),
    Operation("Run a sweep on `local`", 6, samples.nothing, client=run_sweep),
    Operation(
        "Run a sweep on `local`, with `max_concurrent` 4",
        6,
        samples.nothing,
        client=partial(run_sweep, max_concurrent=4),
    ),
    reading(
        "List nodes",
        1000,
        samples.nodes,
        lambda s: s.cli("nodes"),
        lambda s: s.client.nodes(),
        lambda s: s.rest("GET", "/nodes"),
        lambda s: s.soap(soap.attributes(nodes=True)),
    ),
    reading(
        "List nodes, compact",
        1000,
        samples.nodes,
        lambda s: s.cli("nodes", "--compact"),
        lambda s: s.client.nodes({"compact_resources": ""}),
        lambda s: s.rest("GET", "/nodes?compact_resources="),
        lambda s: s.soap(soap.attributes("<CompactResources/>", nodes=True)),
    ),
)


def timed(operation, way, sample):
    began = time.perf_counter()
    try:
        way(sample)
        operation.then(sample)
    except (BesgateError, ChildProcessError) as error:
        return refusal(error)
    return duration(time.perf_counter() - began)


def sizes_of(size):
    return scaled(size), 10 * scaled(size)


def row(title, sizes, *columns):
    return title, " / ".join(f"{n:,}" for n in sizes), *(" / ".join(each) for each in columns)


def measured(service, operation, made):
    """`made` has the samples that are only read, which operations share."""
    ways = operation.cli, operation.client, operation.rest, operation.soap
    columns = [[] for _ in ways]
    for size in (sizes := sizes_of(operation.size)):
        for way, column in zip(ways, columns, strict=True):
            if not way:
                continue
            if not operation.only_reads or (sample := made.get((operation.given, size))) is None:
                operation.given(sample := Sample(service, size))
            column.append(timed(operation, way, sample))
            if operation.only_reads:
                made[operation.given, size] = sample
            else:
                sample.cancel()
    return row(operation.title, sizes, *columns)


def beside_quota(title):
    def run_ten():
        for _ in range(10):
            job = other.client.submit(Job("true", resources={"project": "free"}, **LOCAL))
            assert other.client.wait(job.id).outcome == "succeeded"

    if not find_spec("besgate_policy"):
        return row(title, (), (), ["needs besgate-policy"], (), ())
    with besgate(more=CONFIG + QUOTA) as service, service.another("bob") as other:
        run_ten()
        sizes, figures = (0, *sizes_of(1000)), []
        for more in 0, sizes[1], sizes[2] - sizes[1]:
            samples.behind_quota(Sample(service, more))
            time.sleep(1)
            figures.append(duration(seconds(run_ten)))
    return row(title, sizes, (), figures, (), ())


def memory_after_purge(title):
    with besgate(more=CONFIG) as service:
        sizes, figures = (2, *sizes_of(LimitsConfig().jobs_per_request // 10)), []
        for size in sizes:
            samples.ended_sweep(sample := Sample(service, size))
            with contextlib.suppress(NotYetDone):  # a large one outlasts the request's wait
                service.client.purge(sample.id)
            wait_until(lambda: next(service.client.jobs(), None) is None, 0.2)
            time.sleep(1)
            figures.append(f"{service.memory():.0f} MiB")
    return row(title, sizes, (), figures, (), ())


ON_THEIR_OWN = {
    "Ten jobs in turn on `local`, while another user's wait for a quota": beside_quota,
    "The service's memory after a sweep is purged": memory_after_purge,
}


@table("Operation", "Sizes", "CLI", "`Client`", "REST", "SOAP")
def wide(only=""):
    """`only` is a part of the titles."""
    with slurm(runs_jobs=False):
        with besgate(more=CONFIG) as service:
            made = {}
            samples.queued_sweep(warm_up := Sample(service, 2))
            warm_up.cancel()
            for operation in OPERATIONS:
                if only.lower() in operation.title.lower():
                    yield measured(service, operation, made)
        for title, measure in ON_THEIR_OWN.items():
            if only.lower() in title.lower():
                try:
                    yield measure(title)
                except BesgateError as error:
                    yield row(title, (), (), [refusal(error)], (), ())
