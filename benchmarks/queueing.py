"""How soon jobs are in Slurm's queue, and how soon one is seen to end, beside sbatch and PSI/J."""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psij
from load import CLIENTS
from rig import (
    COMPARISON,
    besgate,
    compared,
    duration,
    medians,
    output,
    queued,
    sampling,
    scaled,
    seconds,
    slurm,
    table,
    wait_until,
)

from besgate import Job
from besgate.model import BesgateError

JOBS, MEMBERS, LONE_JOBS = scaled(1000), scaled(100_000), 9
SCRIPT = "#!/bin/sh\n" + "".join(f'echo "step {n:03} of $i" >>log\n' for n in range(366))  # 10 KB

TRUE = Job("/bin/true", clean_environment=True)
LOOP = f'for i in $(seq {JOBS}); do sbatch -o /dev/null --wrap "echo $i"; done'


def seconds_until_queued(submit):
    """`squeue` is asked once the contender says that it is done, so as to leave it the cores."""
    return seconds(lambda: (submit(), wait_until(lambda: queued() >= JOBS, 0.01)))


def by_sbatch():
    with slurm(runs_jobs=False):
        return seconds_until_queued(partial(output, "sh", "-c", LOOP))


def psij_executor(directory):
    executor = psij.JobExecutor.get_instance("slurm")
    executor.work_directory = Path(directory)  # and not the home directory
    return executor


def psij_job(*command):
    return psij.Job(psij.JobSpec(executable=command[0], arguments=list(command[1:])))


def apart(measurement):
    """PSI/J's threads poll for as long as their process lives, and would slow the others."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(measurement)


def seconds_of_psij():
    with tempfile.TemporaryDirectory() as directory:
        submit = psij_executor(directory).submit
        return seconds_until_queued(lambda: [submit(psij_job("echo", f"{i}")) for i in range(JOBS)])


def by_psij():
    with slurm(runs_jobs=False):
        return apart(seconds_of_psij)


def by_besgate(jobs, clients=1, **settings):
    """Each job is a request of its own, from the Python client."""

    def submit():
        accepted = sorted(job.id for job in pool.map(client.submit, jobs))
        if len(accepted) > 1:  # a sweep is one `sbatch`, which `squeue` cannot slow
            wait_until(lambda: client.get(accepted[-1]).native_id, 0.02)

    with (
        slurm(runs_jobs=False),
        besgate(**settings) as service,
        ThreadPoolExecutor(clients) as pool,
    ):
        client = service.client
        return seconds_until_queued(submit)


def large_sweep():
    """The seconds until it is acknowledged, and the most memory until Slurm has members of it."""
    job = Job(script=SCRIPT, sweep={"i": f"1..{MEMBERS}"})
    with slurm(runs_jobs=False), besgate() as service, sampling(service.memory, 0.1) as memory:
        took = seconds(partial(service.client.submit, job))
        wait_until(queued, 0.2)
    return took, max(memory)


@table(*COMPARISON)
def submissions():
    separate = partial(by_besgate, [Job("echo", [f"{i}"], name=f"job-{i}") for i in range(JOBS)])
    ways = {
        f"{who}{how}": partial(separate, clients, coalesce=bool(how))
        for how in ("", ", with `coalesce`")
        for who, clients in ((f"{CLIENTS} clients", CLIENTS), ("1 client", 1))
    }
    loop, library, *ours = medians(by_sbatch, by_psij, *ways.values())
    for way, own in zip(ways, ours, strict=True):
        work = f"{JOBS:,} separate jobs until queued, {way}"
        yield compared(work, own, "a loop of `sbatch`", loop)
        if way.startswith("1 client"):
            yield compared(work, own, "PSI/J", library)


@table(*COMPARISON)
def sweeps():
    small = partial(by_besgate, [Job("echo", ["{i}"], sweep={"i": f"1..{JOBS}"})])
    loop, own = medians(by_sbatch, small)
    yield compared(f"A sweep of {JOBS:,} until queued", own, "a loop of `sbatch`", loop)
    work = f"A sweep of {MEMBERS:,} with a 10 KB script, until acknowledged"
    try:
        [(own, memory)] = medians(large_sweep)
    except BesgateError as error:
        yield work, f"refused: {error}", "", ""
    else:
        yield compared(work, own, f"that loop of {JOBS:,}", loop)
        yield "The service's peak memory for that sweep", f"{memory:.0f} MiB", "", ""


def run_true(service):
    assert service.client.wait(service.client.submit(TRUE).id).outcome == "succeeded"


def sbatch_and_poll():
    job = output("sbatch", "--parsable", "--output=/dev/null", "--wrap=/bin/true").strip()
    while output("squeue", "--noheader", "--states=all", "--format=%T", "-j", job) != "COMPLETED\n":
        pass


def latency_of_psij():
    """A new executor looks after 2 s, and then every 30 s, so a new one is its best case."""

    def run():
        psij_executor(directory).submit(job := psij_job("/bin/true"))
        assert job.wait().state == psij.JobState.COMPLETED

    with tempfile.TemporaryDirectory() as directory:
        return seconds(run, 3)


@table(*COMPARISON)
def latencies():
    work = "Submit until seen finished"
    with slurm(), besgate() as service:
        tight = seconds(sbatch_and_poll, LONE_JOBS)
        own = seconds(partial(run_true, service), LONE_JOBS)
        library = apart(latency_of_psij)
    yield compared(work, own, "`sbatch` and a tight `squeue` loop", tight)
    yield compared(work, own, "PSI/J's defaults", library)
    with besgate("local") as service:
        yield (
            f"{work}, on `local`",
            duration(seconds(partial(run_true, service), LONE_JOBS)),
            "",
            "",
        )
        status = seconds(partial(service.command, "status", 1), LONE_JOBS)
        bare = seconds(partial(output, sys.executable, "-c", "pass"), LONE_JOBS)
    yield "`besgate status ID`", duration(status), f"`python -c pass`: {duration(bare)}", ""
