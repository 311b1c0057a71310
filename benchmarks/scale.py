"""What should not grow with the clients or the jobs, and what should grow no faster."""

import asyncio
import contextlib
import itertools
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filters
import psutil
from load import poll, request
from rig import Row, besgate, medians, seconds, slurm, wait_until

from besgate import Job

COMMANDS = ("sbatch", "squeue", "sacct", "scancel", "scontrol", "sacctmgr")
SWEEP = 5000
SETTLING_SECONDS = 60  # by when polls have slowed to `max_poll_interval`
IDLE_SECONDS = 70  # over the minute at which its chores come round
MIB = 2**20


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


def scheduler_calls():
    """Both run in the same minute. Each client asks for a job's state ten times a second."""

    def polled(service, clients, jobs):
        ids = itertools.cycle(range(2, min(jobs, SWEEP) + 2))
        messages = (request("GET", f"/api/v1/jobs/{n}", service.headers) for n in ids)
        return asyncio.run(poll(service.target, messages, clients, seconds=60))

    with (
        slurm(runs_jobs=False),
        loaded(10_000) as (large, large_calls),
        loaded(10) as (small, small_calls),
        ThreadPoolExecutor() as threads,
    ):
        time.sleep(SETTLING_SECONDS)
        began = time.time()
        reads, _ = threads.map(polled, (large, small), (100, 1), (10_000, 10))
        many, few = (sum(at < began + 60 for _, at in c(began)) for c in (large_calls, small_calls))
    work = "Scheduler calls a minute, 100 clients polling 10,000 jobs"
    # The minute's edges can cut off one poll.
    verdict = "equal", many > 0 and abs(many - few) <= 1
    yield Row(work, f"{many}, for {reads:,} reads", f"1 client and 10 jobs: {few}", *verdict)


def memory(service):
    """Proportional set size, which counts a shared library once."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(each.memory_full_info().pss for each in service.processes)
    return 0


def memory_and_poll_time(jobs, slots=None):
    """The highest memory of four polls. With no pause, one begins as the last has been taken in."""
    no_pause = {"min_poll_interval": 0.01, "max_poll_interval": 0.01}
    with slurm(runs_jobs=False), loaded(jobs, slots, **no_pause) as (service, calls):
        began, peak, polls = time.time(), 0, []
        while len(polls) < 5:
            time.sleep(0.1)
            peak = max(peak, memory(service))
            polls = [at for name, at in calls(began) if name == "squeue"]
    return peak / MIB, statistics.median(b - a for a, b in itertools.pairwise(polls))


def active_jobs():
    for slots, where in (5000, "5,000 of them in Slurm, as by default"), (None, "all in Slurm"):
        (small, quick), (large, slow) = (memory_and_poll_time(n, slots) for n in (10_000, 100_000))
        work = f"with 100,000 active jobs, {where}"
        sizes, times = (
            (f"{large:.0f} MiB", f"10,000: {small:.0f} MiB"),
            (f"{slow:.2f} s", f"10,000: {quick:.2f} s"),
        )
        yield Row(f"Memory {work}", *sizes, "500 MiB", large < 500)
        yield Row(f"One poll {work}", *times, "linear", slow <= 10 * quick)


def idleness():
    def cpu():
        return sum(sum(each.cpu_times()[:4]) for each in service.processes)

    with slurm(), besgate() as service:
        time.sleep(5)
        before = cpu()
        time.sleep(IDLE_SECONDS)
        share = (cpu() - before) / IDLE_SECONDS
    yield Row("CPU when idle", f"{share:.2%} of a core", "", "none", share < 0.002)


def start_up():
    def restart(site):
        site.service.stop()
        return seconds(site.service.start)

    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        sites = filters.Site(Path(one), 10_000), filters.Site(Path(other), 200_000)
        few, many = medians(*(lambda site=site: restart(site) for site in sites), rounds=5)
        for site in sites:
            site.service.stop()
    work = "Start-up with 200,000 finished jobs"
    yield Row(work, f"{many:.2f} s", f"10,000: {few:.2f} s", "equal", many < 1.15 * few)
