"""A new Slurm and a new service for each contender, and a row for each result."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
from load import Target

from besgate import Client

ROOT = Path(__file__).parents[1]
BESGATE = Path(sys.executable).with_name("besgate")
ROUNDS = int(os.environ.get("BENCH_ROUNDS", 3))
SCALE = float(os.environ.get("BENCH_SCALE", 1))
MIB = 2**20
LONGEST_WAIT = 180
COMPARISON = "Work", "besgate", "Beside", "Speed-up"
CONFIG = """state = "."
[limits]  # one user makes the load of many
requests_per_second = 1e6
connections = 1000
[backends.{backend}]
allow_native = ["hold"]
"""


def scaled(size):
    return max(round(size * SCALE), 2)


def table(*head):
    """Marks a part. It yields the rows of a table with this head."""

    def mark(part):
        part.head = head
        return part

    return mark


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.0995 else f"{1000 * seconds:.0f} ms"


def compared(work, ours, peer, theirs, *, rate=False):
    """Seconds, or else a rate."""
    speed_up = ours / theirs if rate else theirs / ours
    ours, theirs = (f"{each:,.0f}" if rate else duration(each) for each in (ours, theirs))
    return work, ours, f"{peer}: {theirs}", f"{speed_up:.{1 if speed_up >= 1 else 2}f}x"


def output(*command, **variables):
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if ended.returncode:
        raise ChildProcessError(ended.stderr.strip() or f"{command[0]}: code {ended.returncode}")
    return ended.stdout


def wait_until(condition, pause=0.01):
    deadline = time.monotonic() + LONGEST_WAIT
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {LONGEST_WAIT} s")
        time.sleep(pause)


def seconds(action, times=1):
    """The median."""
    samples = []
    for _ in range(times):
        began = time.perf_counter()
        action()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples)


def medians(*measurements, rounds=ROUNDS):
    """They take turns, so that a slow minute of the machine falls on all alike."""
    results = [[measure() for measure in measurements] for _ in range(rounds)]
    return [_median(each) for each in zip(*results, strict=True)]


def _median(results):
    if isinstance(results[0], tuple):
        return tuple(map(statistics.median, zip(*results, strict=True)))
    return statistics.median(results)


@contextlib.contextmanager
def slurm(*, runs_jobs=True):
    """Where it runs no jobs, none takes CPU time from what is measured."""
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp") as directory:
        script = ROOT / "tests/clusters/slurm"
        output("env", "CLUSTER_REST=1", "CLUSTER_CONF=MaxJobCount=200000", script, "up", directory)
        outer = os.environ.get("SLURM_CONF", "")
        os.environ["SLURM_CONF"] = f"{directory}/slurm.conf"
        try:
            if not runs_jobs:
                output("scontrol", "update", "PartitionName=batch", "State=DOWN")
            yield Path(directory)
        finally:
            # Without this file `down` cancels nothing. No job runs, and thousands take seconds.
            Path(directory, "env").unlink()
            output(script, "down", directory)
            os.environ["SLURM_CONF"] = outer


def queued():
    """How many jobs Slurm lists."""
    return len(output("squeue", "--array", "--noheader", "--format=%i").split())


class Service(NamedTuple):
    url: str
    token: str
    client: Client
    front: psutil.Process
    state: Path

    @property
    def target(self):
        return Target(("127.0.0.1", int(self.url.rpartition(":")[2])))

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self.token}"}

    @property
    def processes(self):
        """Its own, without the scheduler's commands."""
        with contextlib.suppress(psutil.NoSuchProcess):
            children = self.front.children(recursive=True)
            return [self.front, *(each for each in children if each.name().startswith("python"))]
        return self.processes

    def cpu(self):
        """The front's seconds so far."""
        return sum(self.front.cpu_times()[:2])

    def memory(self):
        """MiB of proportional set size, which counts a shared library once."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return sum(each.memory_full_info().pss for each in self.processes) / MIB
        return self.memory()

    def command(self, *arguments):
        """Runs the CLI."""
        variables = {"BESGATE_URL": self.url, "BESGATE_TOKEN": self.token}
        return output(BESGATE, *map(str, arguments), **variables)

    @contextlib.contextmanager
    def paused(self):
        for each in (processes := self.processes):
            each.suspend()
        try:
            yield
        finally:
            for each in processes:
                each.resume()

    @contextlib.contextmanager
    def another(self, name):
        """The same service, as another user has it."""
        token = add_user(self.state, name)
        with Client(self.url, token) as client:
            yield self._replace(token=token, client=client)


@contextlib.contextmanager
def sampling(read, pause):
    """A list that gains what `read` gives, again and again while the block runs."""
    samples, done = [], threading.Event()

    def sample():
        samples.append(read())
        while not done.wait(pause):
            samples.append(read())

    with ThreadPoolExecutor(1) as thread:
        sampled = thread.submit(sample)
        try:
            yield samples
        finally:
            done.set()
        sampled.result()


def add_user(state, name):
    return output(BESGATE, "user", "add", name, "--state", state).strip()


@contextlib.contextmanager
def besgate(backend="slurm", more="", **settings):
    """With durable commits, authentication and the engine at work, for an ordinary user."""
    with tempfile.TemporaryDirectory() as directory:
        config, written = Path(directory, "c.toml"), Path(directory, "client.toml")
        own = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
        config.write_text(CONFIG.format(backend=backend) + own + more)
        command = [BESGATE, "serve", "--config", config, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as service:
            try:
                wait_until(lambda: written.exists() or service.poll() is not None)
                url = tomllib.loads(written.read_text())["url"]
                token = add_user(directory, "ada")
                with Client(url, token) as client:
                    yield Service(url, token, client, psutil.Process(service.pid), Path(directory))
            finally:
                service.terminate()
