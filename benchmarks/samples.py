"""What the wide table's operations act on. Each function makes a sample of a given size."""

import contextlib
import json
import tempfile
import time
import uuid
from pathlib import Path

import soap
from asking import accepted, bes, rest
from rig import wait_until
from small_files import make_tree
from soap import tag

from besgate import Job
from besgate.model import Node
from besgate.store import Inventory, Store


class Sample:
    """Its jobs are those with its label."""

    def __init__(self, service, size):
        self.service, self.client, self.size, self.ids = service, service.client, size, []
        self.name = uuid.uuid4().hex[:8]
        self.label = f"set={self.name}"
        self.where, self.flag = {"label": self.label}, f"--label={self.label}"
        self.query, self.term = f"label={self.label}", tag("Label", self.label)
        self.directory = Path(tempfile.mkdtemp(dir=service.state))

    @property
    def id(self):
        return self.ids[0]

    def cli(self, *arguments):
        return self.service.command(*arguments)

    def rest(self, method, path, body=None):
        return rest(self.service, method, path, body)

    def soap(self, message):
        return bes(self.service, message)

    def fields(self, **more):
        return {"executable": "echo", "labels": {"set": self.name}, **more}

    def each(self, **more):
        return [self.fields(name=f"j{n}", arguments=[f"{n}"], **more) for n in range(self.size)]

    def sweep(self, **more):
        return self.fields(arguments=["{i}"], sweep={"i": f"1..{self.size}"}, **more)

    def document(self, name, argument, *more):
        label = tag('x:Label name="set"', self.name)
        return soap.document(name, [argument], "".join(more), label)

    def submit(self, *jobs):
        self.ids = accepted(self.client.submit_all([Job(**each) for each in jobs]))
        return self

    def has_none(self, **where):
        return next(self.client.jobs(self.where | where), None) is None

    def await_end(self):
        wait_until(lambda: self.has_none(state=["Pending", "Running"]), 0.02)
        return self

    def await_queued(self):
        """Its sweep's last member is in Slurm."""
        last = next(self.client.jobs(self.where)).id + self.size
        wait_until(lambda: self.client.get(last).native_id, 0.02)
        return self

    def cancel(self):
        self.client.control("cancel", self.where | {"state": ["Pending", "Running"]})
        return self.await_end()


LOCAL = {"backend": "local", "clean_environment": True}


def nothing(sample):
    pass


def job_files(sample):
    for job in sample.each(hold=True):
        (sample.directory / f"{job['name']}.json").write_text(json.dumps(job))


def held(sample):
    sample.submit(*sample.each(hold=True))


def ended(sample):
    held(sample)
    sample.cancel()


def queued_sweep(sample):
    sample.submit(sample.sweep()).await_queued()


def held_sweep(sample):
    sample.submit(sample.sweep(hold=True))


def ended_sweep(sample):
    held_sweep(sample)
    sample.cancel()


def finished_sweep(sample):
    sample.submit(sample.sweep(**LOCAL)).await_end()


def chain(sample):
    """Each job depends on the one before, and the first is held."""
    sample.ids = [sample.client.submit(Job(**sample.fields(hold=True))).id]
    for _ in range(sample.size):
        job = Job(**sample.fields(after_success=sample.ids[-1:]))
        sample.ids.append(sample.client.submit(job).id)


def local_files(sample):
    sample.submit(sample.fields(await_uploads=True, **LOCAL))
    make_tree(sample.directory, sample.size)


def remote_files(sample):
    sample.submit(sample.fields(**LOCAL)).await_end()
    make_tree(Path(sample.client.get(sample.id).directory), sample.size)


def nodes(sample):
    found = tuple(
        Node(name=f"node{n:05}", cpus=32 << n % 4, memory=1 << 38, architecture="x86_64")
        for n in range(sample.size)
    )
    with contextlib.closing(Store(sample.service.state / "besgate.db")) as store:
        store.backends.set_inventory("local", Inventory(found, ()), time.time())
    wait_until(lambda: sum(n.name.startswith("node") for n in sample.client.nodes()) == sample.size)


def behind_quota(sample):
    """The project's one place goes to a job that Slurm never starts."""
    sample.submit(*sample.each(resources={"project": "limited"}))
