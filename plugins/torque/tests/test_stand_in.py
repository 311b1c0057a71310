"""The stand-in prints no line that a real Torque did not print in the same situation."""

import pytest

from stand_ins.posix_batch import Torque
from support.recordings import outputs, step
from support.stand_in import (
    assert_abridges,
    assert_answers_as_recorded,
    assert_fails_as_recorded,
    assert_lists,
    assert_replays,
    job,
    spool_of,
)


@pytest.mark.parametrize(
    ("scenario", "known"),
    [
        ("status-held", job(12, "held", "held", started=False)),
        ("status-running", job(13, "running", "running", seconds=11)),
        ("status-suspended", job(14, "susp", "suspended", seconds=2)),
        ("status-finished-0", job(0, "ok", ending="succeeded")),
        ("status-finished-nonzero", job(15, "bad", ending="exit_nonzero")),
        ("status-signal", job(16, "sig", ending="signal")),
        ("status-walltime", job(17, "wall", ending="time_limit", seconds=10)),
        ("cancel-running", job(21, "STDIN", ending="cancelled", seconds=5)),
    ],
)
def test_jobs(scenario, known):
    known.details["queue"] = "batch"
    command = f"qstat -f {known.number}.head"
    assert_answers_as_recorded(Torque(spool_of(known)), f"torque/{scenario}", command)


@pytest.mark.parametrize(
    ("scenario", "command"),
    [
        ("cancel-queued", "qdel 19.head"),
        ("cancel-queued", "qdel 99999.head"),
        ("history-off", "qstat -f 119.head"),
        ("rejections", "qsub -h -q nosuch"),
        ("arrays", "qsub -h -t 1-9:4"),
        ("nodes", "pbsnodes -a"),
        ("version", "qstat -B -f"),
        ("queues", "qstat -Q -f"),
    ],
)
def test_commands(scenario, command):
    stand_in = Torque(spool_of(job(19, ending="cancelled")))
    assert_answers_as_recorded(stand_in, f"torque/{scenario}", command)


@pytest.mark.parametrize("name", ["qsub", "qstat", "qselect"])
def test_outage(name):
    assert_fails_as_recorded(Torque, "torque", name)


@pytest.mark.parametrize(
    ("scenario", "first", "count"),
    [
        ("arrays", "qsub -h -t 1-1", 2),
        *(("arrays", f"qsub -h -t {each}", 2) for each in ("0-1", "1,5,7", "1-4%2")),
        ("arrays", "qsub -q stopped -t 1-3", 4),
        ("control", "qsub -q stopped -N ctl -r y -l walltime=600", 8),
    ],
)
def test_sequences(scenario, first, count, tmp_path):
    assert_replays(Torque, tmp_path, f"torque/{scenario}", first, count)


@pytest.mark.parametrize(
    ("state", "command", "occurrence"),
    [
        ("queued", "qsig -s suspend 35.head", 0),
        ("running", "qsig -s suspend 35.head", -1),
        ("suspended", "qsig -s resume 35.head", -1),
        ("running", "qalter -l walltime=1200 35.head", -1),
        ("done", "qhold 35.head", -1),
    ],
)
def test_control_by_an_operator(state, command, occurrence):
    name, *arguments = command.split()
    stand_in = Torque(spool_of(job(35, state=state, started=state != "queued")))
    recorded = outputs("torque/control", name, *arguments)[occurrence]
    assert_abridges(getattr(stand_in, name)(*arguments), recorded)


def test_an_array_that_has_run():
    members = [
        job(1, "arr", ending=ending, index=index, seconds=8, queue="batch")
        for index, ending in ((1, "succeeded"), (2, "exit_nonzero"), (3, "succeeded"))
    ]
    stand_in = Torque(spool_of(*members))
    stand_in.statuses = stand_in.statuses | {"exit_nonzero": 1}
    assert_lists(stand_in, step("torque/arrays", "qstat -x -t 1[].head"), "-t", "1[].head")
