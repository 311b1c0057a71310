"""The stand-in's lists of jobs are as IBM LSF's published ones; the rest is as volclava's."""

import json

import pytest

from stand_ins.lsf import Lsf
from support.recordings import outputs, steps
from support.stand_in import (
    assert_abridges,
    assert_fails_as_recorded,
    assert_replays,
    job,
    spool_of,
)


@pytest.mark.parametrize(
    ("sample", "number", "known", "fields"),
    [
        (
            "finished",
            0,
            job(487641, "RoddyTest_testScript", ending="signal"),
            "jobid job_name stat",
        ),
        (
            "finished",
            1,
            job(22005, ending="succeeded", wall_time=600),
            "jobid stat exit_code pend_reason runtimelimit",
        ),
        ("reasons", 0, job(1, ending="cancelled"), "exit_code stat exit_reason pend_reason"),
    ],
)
def test_jobs(sample, number, known, fields):
    theirs = json.loads(steps(f"lsf/published/bjobs-json-{sample}")[number]["stdout"])
    ours = json.loads(Lsf(spool_of(known)).bjobs("-o", fields, "-json")[1])
    assert list(ours) == list(theirs)
    assert ours["RECORDS"][0].items() <= theirs["RECORDS"][0].items()


@pytest.mark.parametrize(
    ("scenario", "command"),
    [
        ("published/errors", "bkill 22"),
        ("published/errors", "bkill 11"),
        ("cancel-queued", "bkill 112"),
        ("rejections", "bsub -q nosuch"),
        ("nodes", "bhosts -w"),
        ("nodes", "lshosts -w"),
        ("nodes", "lsload -w"),
        ("queues", "bqueues -l"),
    ],
)
def test_commands(scenario, command):
    name, *arguments = command.split()
    stand_in = Lsf(spool_of(job(11), job(112, state="queued")))
    recorded = outputs(f"lsf/{scenario}", name, *arguments)[0]
    assert_abridges(getattr(stand_in, name)(*arguments), recorded)


@pytest.mark.parametrize("name", ["bsub", "bjobs"])
def test_outage(name):
    assert_fails_as_recorded(Lsf, "lsf", name)


@pytest.mark.parametrize(
    ("scenario", "first", "count"),
    [
        ("arrays", "bsub -H -J arr[1-3] -o arr.%J.%I", 2),
        ("arrays", "bsub -H -J big[1-1001]", 2),
        *(
            ("arrays", f"bsub -H -J {name}", 2)
            for name in ("one[1-1]", "z[0-2]", "st[1-9:4]", "li[1,5,7]", "th[1-4]%2")
        ),
        ("arrays", "bsub -H -J k[1-3]", 3),
        ("control", "bsub -q stopped -J ctl", 10),
    ],
)
def test_sequences(scenario, first, count, tmp_path):
    assert_replays(Lsf, tmp_path, f"lsf/{scenario}", first, count)


@pytest.mark.parametrize(
    ("state", "command"),
    [("running", "bmod -W 40 48"), ("done", "bmod -W 5 48"), ("done", "bstop 48")],
)
def test_refusals(state, command):
    name, *arguments = command.split()
    answer = getattr(Lsf(spool_of(job(48, state=state))), name)(*arguments)
    assert_abridges(answer, outputs("lsf/control", name, *arguments)[-1])
