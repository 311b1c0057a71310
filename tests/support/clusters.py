"""Throw-away clusters from the scripts in tests/clusters, or a site's own in their place."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest

from support import ROOT, missing

QUICK_POLLS = {"min_poll_interval": 0.2, "max_poll_interval": 1, "grace": 10, "timeout": 20}


def site_settings():
    """The backend's settings for a site's own cluster, if BESGATE_SITE names a file of them."""
    path = os.environ.get("BESGATE_SITE")
    return tomllib.loads(Path(path).read_text()) if path else None


class Cluster:
    def __init__(self, script, directory):
        self._script, self.directory = script, directory
        listing = subprocess.check_output([directory / "enter", "env", "-0"], text=True)
        entered = dict(entry.split("=", 1) for entry in listing.split("\0")[:-1])
        self.environment = {
            name: value
            for name, value in entered.items()
            if os.environ.get(name) != value and name not in ("_", "PWD", "OLDPWD", "SHLVL")
        }

    @classmethod
    @contextlib.contextmanager
    def up(cls, name, programs, options=None, wrapper=()):
        """`options` are the variables that the script's header lists."""
        if site_settings() is not None:
            pytest.skip("this needs a throw-away cluster, and BESGATE_SITE is set")
        if name == "slurm" and (prefix := os.environ.get("SLURM_PREFIX")):
            programs = [*programs, f"{prefix}/bin/sbatch"]
        if absent := [str(program) for program in programs if not shutil.which(program)]:
            missing(f"{name}: {', '.join(absent)} is not installed")
        if not os.environ.get("BESGATE_CONTAINED"):
            missing(f"root, to start {name} under tests/clusters/contained")
        script = ROOT / "tests/clusters" / name
        directory = Path(tempfile.mkdtemp(prefix=f"{name}-", dir="/tmp"))  # short, for sockets
        try:
            with script.open() as turn:  # two at once might pick the same ports
                fcntl.flock(turn, fcntl.LOCK_EX)
                command = [*wrapper, script, "up", directory]
                subprocess.run(command, env=os.environ | (options or {}), check=True)
            yield cls(script, directory)
        finally:
            subprocess.run([*wrapper, script, "down", directory], check=True)
            shutil.rmtree(directory, ignore_errors=True)

    def run(self, *command):
        done = subprocess.run(
            command, env=os.environ | self.environment, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def stop(self):
        self.run(self._script, "stop", self.directory)

    def start(self):
        self.run(self._script, "start", self.directory)

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()


@contextlib.contextmanager
def kit_scheduler(kind, tmp_path_factory, cluster):
    """The kit's `scheduler` fixture: on the site's cluster, or else on one from `cluster()`."""
    directory = tmp_path_factory.mktemp("commands")
    if (settings := site_settings()) is not None:
        yield kind(directory, settings)
        return
    with cluster() as running:
        scheduler = kind(directory, QUICK_POLLS, running.environment)
        scheduler.outage, scheduler.cluster = running.stopped, running
        yield scheduler
