"""The kit's scheduler on stand-in commands, or on a site's own cluster in their place."""

import contextlib
import io
import json
import re
import shlex
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import attrs

from besgate.backend import read_seconds, read_stanzas
from besgate.backend.drivers import load_driver
from besgate.testing import CommandScheduler
from stand_ins.spool import Spool, key_of
from support import ROOT, eventually
from support.clusters import QUICK_POLLS, site_settings
from support.recordings import listed_jobs, outputs, step, steps
from support.service import Service

_JOB_HEADING = r"Job Id: (\S+)"


class Batch(CommandScheduler):
    """Does nothing that an ordinary user of a site's cluster may not."""

    overrun = 180  # limits are checked lazily
    start_option: str
    """The native option for the earliest start."""
    start_format: str

    def __init__(self, directory, settings):
        super().__init__(directory, {"allow_native": [self.start_option], **settings})

    def cancel(self, native_id):
        self.run(load_driver(self.driver).cancel_program, native_id)

    def purge(self, native_id):
        """A user cannot clear the history. With none kept, this case is of a forgotten job."""

    def waiting(self, job):
        later = time.strftime(self.start_format, time.localtime(time.time() + 24 * 3600))
        return attrs.evolve(job, native={self.driver: {self.start_option: later}})


class PosixBatch(Batch):
    start_option, start_format = "a", "%Y%m%d%H%M"

    def wall_time(self, native_id):
        ((_, job),) = read_stanzas(self.run("qstat", "-f", native_id), _JOB_HEADING)
        return read_seconds(job["Resource_List.walltime"])


def scheduler(kind, tmp_path_factory, **settings):
    """`kind` is a `Batch`. The settings are those that its stand-in needs."""
    counted, driver = tmp_path_factory.mktemp("counted"), kind.driver
    if (site := site_settings()) is not None:
        return kind(counted, site)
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
        key = native_id.partition(".")[0]
        eventually(lambda: spool.jobs()[key].state == "done")
        spool.jobs()[key].purge()

    batch = kind(counted, QUICK_POLLS | settings | {"commands": commands})
    batch.outage, batch.purge, batch.is_operator = outage, purge, True
    batch.may_reserve = False  # the stand-ins have no such commands
    return batch


def job(number, name="", state="done", ending=None, *, started=True, seconds=0, **fields):
    """A spool's job in a given state, to compare with a recorded one. Nothing changes it."""
    fields = {"index": None, "wall_time": 0, "resumed_at": 0, "queue": "normal"} | fields
    return SimpleNamespace(
        **fields,
        **dict.fromkeys(("cancel", "hold", "release", "suspend", "resume"), lambda: None),
        key=key_of(number, fields["index"]),
        number=number,
        state=state,
        ending=ending,
        seconds=seconds,
        started=started,
        details={"name": name, "queue": fields["queue"], "throttle": 0},
    )


def spool_of(*jobs):
    return SimpleNamespace(jobs=lambda: {job.key: job for job in jobs})


def assert_abridges(answer, recorded):
    """The stand-in's answer has the recorded status, and no line that was not recorded."""
    status, *streams = answer
    assert status == recorded.status
    assert any(streams) == bool(recorded.stdout or recorded.stderr)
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


def assert_replays(kind, directory, scenario, first, count):
    """So many steps from the command line `first`, which submits a job that does not start.

    Those of other users are left out. A stand-in prints no tables, so it is asked in its own way.
    """
    recorded = steps(scenario)
    start = [" ".join(each["argv"]) for each in recorded].index(first)
    for earlier in range(1, int(re.search(r"\d+", recorded[start]["stdout"])[0])):
        (directory / str(earlier)).mkdir()
    stand_in = kind(Spool(directory))
    for each in (each for each in recorded[start : start + count] if "user" not in each):
        (name, *arguments), output = each["argv"], each["output"]
        if name == "qstat":
            assert_lists(stand_in, output, *{"-t"} & {*arguments}, arguments[-1])
        elif name == "bjobs":
            fields = "jobid stat queue job_name"
            ours = json.loads(stand_in.bjobs("-o", fields, "-json", arguments[-1])[1])["RECORDS"]
            rows = (row.split() for row in output.stdout.splitlines()[1:])
            assert [[*job.values()] for job in ours] == [[r[0], r[2], r[3], r[6]] for r in rows]
        else:
            with mock.patch("sys.stdin", io.StringIO(each["stdin"])):
                assert_abridges(getattr(stand_in, name)(*arguments), output)


def assert_lists(stand_in, recorded, *selection):
    """`qstat -f` has the recorded jobs, and agrees on the attributes that both show."""
    ours = dict(read_stanzas(stand_in.qstat("-f", *selection)[1], _JOB_HEADING))
    theirs = listed_jobs(recorded)
    assert list(ours) == list(theirs)
    for listed, attributes in ours.items():
        shared = (attributes.keys() & theirs[listed].keys()) - {"exec_host"}
        assert {n: attributes[n] for n in shared} == {n: theirs[listed][n] for n in shared}


def assert_fails_as_recorded(kind, driver, name):
    """While the server is down."""
    recorded = next(answer for answer in outputs(f"{driver}/server-down", name) if answer.status)
    assert_abridges(kind(spool_of()).unreachable(name), recorded)


def _lines(text):
    """Without their padding, or the processor that a job was given."""
    return {tuple(re.sub(r"/[\d*-]+$", "", line).split()) for line in text.splitlines()} - {()}


@contextlib.contextmanager
def serving(driver, tmp_path_factory):
    """A service on a driver's stand-in."""
    kind = type("StandIn", (Batch,), {"driver": driver, "start_option": "a"})
    batch = scheduler(kind, tmp_path_factory, allow_native=["*"])
    tables = {f"backends.{driver}": batch.settings}
    with contextlib.closing(Service(tmp_path_factory.mktemp(driver), tables)) as service:
        service.commands = Path(batch.settings["commands"])
        yield service.start()
