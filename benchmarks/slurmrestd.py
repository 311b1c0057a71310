"""Slurm's own REST daemon under the same load as besgate, each time on a new cluster."""

import contextlib
import json
import os
import sys
from pathlib import Path

from load import Target, at_random, measure, request
from rig import ROOT, output, queued, scaled, seconds, slurm

WARM_UP, JOBS, READING_SECONDS = 100, scaled(5000), 2
NEWER = Path("/opt/slurm-24-rest/usr")
RELEASES = ("22.05", "24.11")

IS_NEWER = "SLURM_PREFIX" in os.environ
API = f"/slurm/v0.0.{42 if IS_NEWER else 38}"


def resources_of(number):
    """Minutes and MiB."""
    return 1 + number, 100 + number


def submission(number, with_resources=False):
    job = {"name": f"job-{number}", "current_working_directory": "/tmp", "hold": True}
    if with_resources:
        job["time_limit"], job["memory_per_node"] = resources_of(number)
    script = {"script": f"#!/bin/sh\n/bin/echo {number}"}
    if IS_NEWER:
        body = {"job": job | script | {"environment": ["A=1"]}}
    else:
        body = {"job": job | {"environment": {"A": "1"}}} | script
    headers = {"Content-Type": "application/json"}
    return request("POST", f"{API}/job/submit", headers, json.dumps(body))


@contextlib.contextmanager
def daemon():
    with slurm() as cluster:
        yield Target(str(cluster / "rest/sock"), user="besgate-test")


def accepts(with_resources):
    messages = [submission(n, with_resources) for n in range(WARM_UP + JOBS)]
    with daemon() as target:
        measure(target, messages[:WARM_UP], b'"job_id"')
        rate, _ = measure(target, messages[WARM_UP:], b'"job_id"')
        assert queued() == len(messages)
        return rate


def reads():
    """Reads a second, and the seconds that a list of all the jobs takes."""
    messages = [request("GET", f"{API}/job/{n + 1}", {}) for n in range(JOBS)]
    every = request("GET", f"{API}/jobs", {})
    with daemon() as target:
        measure(target, map(submission, range(JOBS)), b'"job_id"')
        rate, _ = measure(target, at_random(messages, READING_SECONDS), b'"PENDING"')
        return rate, seconds(lambda: measure(target, [every], b'"job-1"', clients=1))


def on(release, measurement, *arguments):
    """The newer Slurm takes the installed one's place, so it needs namespaces of its own."""
    if release == RELEASES[0]:
        return measurement(*arguments)
    if not NEWER.exists():
        sys.exit(f"first run: tests/clusters/install-slurm trixie {NEWER.parent} slurmrestd")
    call = json.dumps([measurement.__name__, *arguments])
    command = ROOT / "tests/clusters/contained", sys.executable, __file__, call
    result = json.loads(output(*command, SLURM_PREFIX=str(NEWER)))
    return tuple(result) if isinstance(result, list) else result


if __name__ == "__main__":
    name, *given = json.loads(sys.argv[1])
    print(json.dumps({"accepts": accepts, "reads": reads}[name](*given)))
