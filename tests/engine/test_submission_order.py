"""Jobs that wait for others by name must reach the scheduler in the order of their submission."""

import threading
from importlib.util import find_spec

import pytest

from besgate.backend import open_driver
from support import missing
from support.dialects import read, script
from support.recordings import submission


@pytest.mark.all_plugins
@pytest.mark.parametrize(
    ("driver", "prefix", "directive"),
    [
        ("slurm", "#SBATCH", "--dependency=singleton"),
        ("sge", "#$", "-hold_jid second"),
        ("sge", "#$", "-hold_jid_ad second"),
        ("lsf", "#BSUB", "-w done(second)"),
    ],
)
def test_a_job_does_not_overtake_one_that_it_may_wait_for(driver, prefix, directive):
    if not find_spec(f"besgate_{driver}"):
        missing(f"the {driver} plugin")
    options = read(script(prefix, directive), driver).job.native[driver]
    first, second, third = jobs = submission(), submission(), submission(**options)
    arrivals, overtaken = [], threading.Event()

    def submit_one(job):
        if job is second:  # a slow call
            overtaken.wait(0.2)
        arrivals.append(id(job))
        if job is third:
            overtaken.set()
        return "7"

    backend = open_driver(driver, {})
    backend.submit_one = submit_one
    backend.submit(jobs)
    assert arrivals == [id(first), id(second), id(third)]
