"""The kit's scheduler on stand-in commands, or on a site's own cluster in their place."""

import contextlib
import re
import shlex
import sys
from types import SimpleNamespace

import attrs

from besgate.backend.drivers import load_driver
from besgate.testing import CommandScheduler
from stand_ins.spool import Spool
from support import ROOT, eventually
from support.clusters import QUICK_POLLS, site_settings
from support.recordings import outputs, step


class Batch(CommandScheduler):
    """Does nothing that an ordinary user of a site's cluster may not."""

    overrun = 180  # limits are checked lazily

    def __init__(self, driver, hold, directory, settings):
        self.driver, self._hold = driver, hold
        super().__init__(directory, {"native_options": [hold], **settings})
        self._canceller = load_driver(driver).cancel_program

    def cancel(self, native_id):
        self.run(self._canceller, native_id)

    def purge(self, native_id):
        """A user cannot clear the history. With none kept, this case is of a forgotten job."""

    def waiting(self, job):
        return attrs.evolve(job, native={self.driver: {self._hold: ""}})


def scheduler(driver, hold, tmp_path_factory):
    """`hold` is the native option that keeps a job waiting."""
    counted = tmp_path_factory.mktemp("counted")
    if (settings := site_settings()) is not None:
        return Batch(driver, hold, counted, settings)
    commands, spool = tmp_path_factory.mktemp("commands"), Spool(tmp_path_factory.mktemp("spool"))
    for name in load_driver(driver).programs:
        argv = [sys.executable, "-S", "-m", "stand_ins", driver, str(spool.directory), name]
        path = shlex.quote(str(ROOT / "tests"))
        (commands / name).write_text(f'#!/bin/sh\nPYTHONPATH={path} exec {shlex.join(argv)} "$@"\n')
        (commands / name).chmod(0o755)

    @contextlib.contextmanager
    def outage():
        spool.down = True
        try:
            yield
        finally:
            spool.down = False

    def purge(native_id):
        number = int(native_id.partition(".")[0])
        eventually(lambda: spool.jobs()[number].state == "done")
        spool.jobs()[number].purge()

    batch = Batch(driver, hold, counted, QUICK_POLLS | {"commands": commands})
    batch.outage, batch.purge = outage, purge
    return batch


def job(number, name="", state="done", ending=None, *, started=True, seconds=0):
    """A spool's job in a given state, to compare with a recorded one."""
    fields = {"number": number, "state": state, "ending": ending, "seconds": seconds}
    return SimpleNamespace(**fields, details={"name": name}, started=started, cancel=lambda: None)


def spool_of(*jobs):
    return SimpleNamespace(jobs=lambda: {job.number: job for job in jobs})


def assert_abridges(answer, recorded):
    """The stand-in's answer has the recorded status, and no line that was not recorded."""
    status, *streams = answer
    assert status == recorded.status
    assert any(streams)
    for ours, theirs in zip(streams, (recorded.stdout, recorded.stderr), strict=True):
        assert _lines(ours) <= _lines(theirs)


def assert_answers_as_recorded(stand_in, scenario, command):
    """Of a job that was deleted twice, the answer that counts is the refusal."""
    name, *arguments = command.split()
    if name == "qdel":
        recorded = max(outputs(scenario, name, *arguments), key=lambda answer: answer.status)
    else:
        recorded = step(scenario, command)
    assert_abridges(getattr(stand_in, name)(*arguments), recorded)


def assert_fails_as_recorded(kind, driver, name):
    """While the server is down."""
    recorded = next(answer for answer in outputs(f"{driver}/server-down", name) if answer.status)
    assert_abridges(kind(spool_of()).unreachable(name), recorded)


def _lines(text):
    """Without their padding, or the processor that a job was given."""
    return {tuple(re.sub(r"/[\d*-]+$", "", line).split()) for line in text.splitlines()} - {()}
