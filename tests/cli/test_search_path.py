"""A PYTHONPATH with another Python's packages is the job's, and not besgate's."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import besgate
from support.service import BESGATE, foreign_packages, isolated_environment


def run(tmp_path, command, variables):
    environment = isolated_environment(tmp_path) | variables
    return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)


def test_every_process_works_and_the_job_gets_the_variable(tmp_path):
    theirs = foreign_packages(tmp_path / "theirs")
    flags = ("--backend", "local")
    command = [Path(sys.executable).with_name("besgate"), "run", *flags, "--", "printenv", *theirs]
    done = run(tmp_path, command, theirs)
    assert (done.returncode, done.stdout.split()) == (0, list(theirs.values())), done.stderr


def test_besgate_itself_may_be_installed_by_pythonpath(tmp_path):
    """Without its site-packages, as what it needs is in other entries of the variable."""
    theirs = foreign_packages(tmp_path / "lib/python3.6/site-packages")["PYTHONPATH"]
    entries = [theirs, str(Path(besgate.__file__).parents[1]), sysconfig.get_path("platlib")]
    command = [sys.executable, "-S", "-m", "besgate", "serve", "--help"]
    done = run(tmp_path, command, {"PYTHONPATH": os.pathsep.join(entries)})
    assert done.returncode == 0, done.stderr


def test_a_program_that_imports_besgate_keeps_its_order(tmp_path):
    code = "import sys; before = sys.path[:]; import besgate; print(sys.path == before)"
    done = run(tmp_path, [sys.executable, "-c", code], {"PYTHONPATH": str(tmp_path)})
    assert done.stdout == "True\n"


def test_a_local_job_is_still_held_to_its_limits(tmp_path):
    command = [*BESGATE, "run", "--backend", "local", "--wall-time", "1s", "--", "sleep", "10"]
    assert "wall-time limit" in run(tmp_path, command, foreign_packages(tmp_path / "theirs")).stderr
