"""What an init system and a cluster's operator do after a fault. Neither touches a job."""

import contextlib
import threading

from besgate.backend import read_seconds
from soak.plan import LONGEST_JOB


@contextlib.contextmanager
def every(seconds, chore):
    done = threading.Event()

    def repeat():
        while not done.wait(seconds):
            chore()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def tend(cluster):
    """Slurm, back from an older state, drains nodes and believes in jobs that have long ended."""
    with contextlib.suppress(AssertionError):  # it may be down
        if drained := cluster.run("sinfo", "--noheader", "--states=drain,down", "--format=%N"):
            cluster.run("scontrol", "update", f"NodeName={drained.split()[0]}", "State=resume")
        ages = cluster.run("squeue", "--noheader", "--states=running", "--format=%M").split()
        if any((read_seconds(age) or 0) > LONGEST_JOB + 4 for age in ages):
            cluster.run("scontrol", "reconfigure")  # the nodes then say what they really run
