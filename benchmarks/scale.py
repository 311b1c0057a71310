"""What should not grow with the clients or the jobs, and what should grow no faster."""

import asyncio
import contextlib
import itertools
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from large_store import Site
from load import poll, request
from rig import besgate, duration, medians, scaled, seconds, slurm, table, wait_until

from besgate import Job

COMMANDS = ("sbatch", "squeue", "sacct", "scancel", "scontrol", "sacctmgr")
SWEEP = 5000
SETTLING_SECONDS = 60  # by when polls have slowed to `max_poll_interval`


@contextlib.contextmanager
def loaded(jobs, slots=None, **settings):
    """A service with so many jobs, by default all in Slurm, and a way to list its commands."""
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "calls")
        for name in COMMANDS:
            script = f'echo {name} $EPOCHREALTIME >>{log}; exec {shutil.which(name)} "$@"'
            Path(directory, name).write_text(f"#!/bin/bash\n{script}\n")
            Path(directory, name).chmod(0o755)

        def calls(since):
            rows = map(str.split, log.read_text().splitlines())
            return [(name, float(at)) for name, at in rows if float(at) > since]

        with besgate(commands=directory, slots=2 * (slots or jobs), **settings) as service:
            size = min(jobs, SWEEP)
            for _ in range(jobs // size):
                last = service.client.submit(Job("echo", ["{i}"], sweep={"i": f"1..{size}"}))
                if last.id < (slots or jobs):
                    wait_until(lambda n=last.id + size: service.client.get(n).native_id, 0.2)
            yield service, calls


@table("Work", "besgate", "Beside")
def at_rest():
    """Three services share a minute. Each client asks for a job's state ten times a second."""

    def polled(service, clients, jobs):
        ids = itertools.cycle(range(2, min(jobs, SWEEP) + 2))
        messages = (request("GET", f"/api/v1/jobs/{n}", service.headers) for n in ids)
        return asyncio.run(poll(service.target, messages, clients, seconds=60))

    def cpu(service):
        return sum(sum(each.cpu_times()[:4]) for each in service.processes)

    with (
        slurm(runs_jobs=False),
        besgate() as idle,
        loaded(10) as (small, small_calls),
        loaded(10_000) as (large, large_calls),
        ThreadPoolExecutor() as threads,
    ):
        idle_since, before = time.time(), cpu(idle)
        time.sleep(SETTLING_SECONDS)
        began = time.time()
        reads, _ = threads.map(polled, (large, small), (100, 1), (10_000, 10))
        many, few = (sum(at < began + 60 for _, at in c(began)) for c in (large_calls, small_calls))
        share = (cpu(idle) - before) / (time.time() - idle_since)
    work = "Scheduler calls a minute, 100 clients polling 10,000 jobs"
    yield work, f"{many}, for {reads:,} reads", f"1 client and 10 jobs: {few}"
    yield "CPU when idle", f"{share:.2%} of a core", ""


def memory_and_poll_time(jobs, slots=None):
    """The highest memory of four polls. With no pause, one begins as the last has been taken in."""
    no_pause = {"min_poll_interval": 0.01, "max_poll_interval": 0.01}
    with slurm(runs_jobs=False), loaded(jobs, slots, **no_pause) as (service, calls):
        began, peak, polls = time.time(), 0, []
        while len(polls) < 5:
            time.sleep(0.1)
            peak = max(peak, service.memory())
            polls = [at for name, at in calls(began) if name == "squeue"]
    return peak, statistics.median(b - a for a, b in itertools.pairwise(polls))


def active_jobs():
    few, many = scaled(10_000), scaled(100_000)
    for slots, where in (5000, "5,000 of them in Slurm"), (None, "all in Slurm"):
        (small, quick), (large, slow) = (memory_and_poll_time(n, slots) for n in (few, many))
        work = f"with {many:,} active jobs, {where}"
        yield f"Memory {work}", f"{large:.0f} MiB", f"{few:,}: {small:.0f} MiB"
        yield f"One poll {work}", duration(slow), f"{few:,}: {duration(quick)}"


def start_up():
    def restart(site):
        site.service.stop()
        return seconds(site.service.start)

    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        sites = Site(Path(one), 10_000), Site(Path(other), 200_000)
        few, many = medians(*(partial(restart, site) for site in sites))
        for site in sites:
            site.service.stop()
    yield "Start-up with 200,000 finished jobs", duration(many), f"10,000: {duration(few)}"


@table("Work", "besgate", "Beside")
def growth():
    yield from active_jobs()
    yield from start_up()
