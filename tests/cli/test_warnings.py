"""What the command line says about likely mistakes."""

import re
import shlex
from pathlib import Path

import click
import pytest

from besgate import Job
from besgate.cli.commands.submit import run_command, submit_command
from besgate.cli.in_and_out import InAndOut
from besgate.cli.job_flags import INSTEAD
from besgate.cli.warnings import in_sweep, unsent_files


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.csv").touch()
    Path("analyse.py").touch()
    Path("job.sh").write_text("#!/bin/sh\n")


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("sh analyse.py", ": run -- sh analyse.py"),
        ("-t 5m sh -c 'a b' --name x", ": run -t 5m -- sh -c 'a b' --name x"),
        ("job.sh first", ": run job.sh -- first"),
        ("--app blast q.fa", ": run --app blast -- q.fa"),
        ("--gpus 1 job.sh", "use --gpus-per-node"),
        ("job.sh --array=1-3", "use --sweep"),
        ("--partition batch -- true", "use --queue"),
        ("--working-directory d -- true", "use --chdir"),
    ],
)
def test_a_wrong_command_line_is_corrected(typed, said, capsys):
    with pytest.raises(SystemExit):
        run_command.make_context("run", shlex.split(typed))
    assert said in capsys.readouterr().err


def test_each_flag_that_is_pointed_to_exists():
    ours = {
        name
        for each in submit_command.get_params(click.Context(submit_command))
        for name in each.opts
    }
    assert not ours & INSTEAD.keys()
    assert set(re.findall(r"--[a-z-]+", " ".join(INSTEAD.values()))) <= ours


@pytest.mark.parametrize(
    ("job", "sent", "flags"),
    [
        (Job("python3", ["analyse.py", "data.csv"]), [], "--in analyse.py --in data.csv"),
        (Job("python3", ["analyse.py", "data.csv"]), ["data.csv"], "--in analyse.py"),
        (Job("./job.sh", ["--from=data.csv"]), [], "--in ./job.sh --in data.csv"),
        (Job("./job.sh", ["./data.csv", ".", "/etc", "absent", "x" * 5000]), ["data.csv"], None),
        (Job("cat", ["data.csv"], working_directory="/data"), [], None),
    ],
)
def test_a_local_file_that_is_not_sent(job, sent, flags):
    trip = InAndOut.plan(job, sent, ())
    said = [text.split("`")[1] for text in unsent_files(trip.job, trip)]
    assert said == ([flags] if flags else [])


@pytest.mark.parametrize(
    ("sweep", "said"),
    [
        ({"n": "1..2"}, "{i} stays as it is: the sweep has only n"),
        ({"i": ["1-3", "4-6"]}, None),
    ],
)
def test_a_sweep_that_is_not_what_it_seems(sweep, said):
    warnings = in_sweep(Job("echo", ["{i}", "${HOME}"], sweep=sweep))
    assert [said in text for text in warnings] == ([True] if said else [])
