"""The stand-in prints no line that a real OpenPBS did not print in the same situation."""

import pytest

from stand_ins.posix_batch import Pbs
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
        ("status-held", job(2, "held", "held", started=False)),
        ("status-running", job(3, "running", "running", seconds=9)),
        ("status-suspended", job(4, "susp", "suspended")),
        ("status-finished-0", job(0, "ok", ending="succeeded")),
        ("status-finished-nonzero", job(5, "bad", ending="exit_nonzero")),
        ("status-signal", job(6, "sig", ending="signal")),
        ("status-walltime", job(7, "wall", ending="time_limit", seconds=8)),
        ("cancel-running", job(9, "STDIN", ending="cancelled", seconds=3)),
    ],
)
def test_jobs(scenario, known):
    known.details["queue"] = "workq"
    command = f"qstat -x -f {known.number}.head"
    assert_answers_as_recorded(Pbs(spool_of(known)), f"pbspro/{scenario}", command)


@pytest.mark.parametrize(
    ("scenario", "command"),
    [
        ("cancel-queued", "qdel 8.head"),
        ("cancel-queued", "qdel 99999.head"),
        ("history-off", "qstat -f 190.head"),
        ("rejections", "qsub -h -q nosuch"),
        ("arrays", "qsub -h -J 1"),
        ("arrays", "qsub -h -J 1-1"),
        ("arrays", "qsub -h -J 1,5,7"),
        ("arrays", "qsub -h -r n -J 1-2"),
        ("nodes", "pbsnodes -a"),
        ("version", "qstat -B -f"),
        ("queues", "qstat -Q -f"),
    ],
)
def test_commands(scenario, command):
    stand_in = Pbs(spool_of(job(8, ending="cancelled")))
    assert_answers_as_recorded(stand_in, f"pbspro/{scenario}", command)


@pytest.mark.parametrize("name", ["qsub", "qstat", "qselect"])
def test_outage(name):
    assert_fails_as_recorded(Pbs, "pbspro", name)


@pytest.mark.parametrize(
    ("scenario", "first", "count"),
    [
        ("arrays", "qsub -h -N arr -J 1-3", 3),
        *(("arrays", f"qsub -h -J {each}", 2) for each in ("0-1", "1-9:4", "1-4%2", "1-2:2")),
        ("arrays", "qsub -q stopped -J 1-3", 4),
        ("control", "qsub -q stopped -N ctl -r y -l walltime=600", 8),
    ],
)
def test_sequences(scenario, first, count, tmp_path):
    assert_replays(Pbs, tmp_path, f"pbspro/{scenario}", first, count)


@pytest.mark.parametrize(
    ("state", "command", "occurrence"),
    [
        ("queued", "qsig -s suspend 22.head", 0),
        ("running", "qsig -s suspend 22.head", -1),
        ("suspended", "qsig -s resume 22.head", -1),
        ("running", "qalter -l walltime=1200 22.head", -1),
        ("done", "qhold 22.head", -1),
    ],
)
def test_control_by_an_operator(state, command, occurrence):
    name, *arguments = command.split()
    stand_in = Pbs(spool_of(job(22, state=state, started=state != "queued")))
    recorded = outputs("pbspro/control", name, *arguments)[occurrence]
    assert_abridges(getattr(stand_in, name)(*arguments), recorded)


def test_an_array_that_has_run():
    members = [
        job(32, "arr", ending=ending, index=index, seconds=8, queue="workq")
        for index, ending in ((1, "succeeded"), (2, "exit_nonzero"), (3, "succeeded"))
    ]
    stand_in = Pbs(spool_of(*members))
    stand_in.statuses = stand_in.statuses | {"exit_nonzero": 1}
    assert_lists(
        stand_in, step("pbspro/arrays", "qstat -x -f -F json -t 32[].head"), "-t", "32[].head"
    )
