"""The local backend, with troubles that a test turns on by files, and a list of its calls."""

import contextlib
import os
import random
import time
from pathlib import Path

import attrs

from besgate.backend import Unavailable
from besgate.builtin.local import LocalBackend
from besgate.model import Phase


class Moody(LocalBackend):
    def _called(self, name):
        moods = Path(os.environ["MOODS"])
        with (moods / "calls").open("a") as calls:
            print(name, file=calls)
        if (moods / "down").exists():
            raise Unavailable("the controller is away")
        if (moods / "crash").exists():
            os._exit(1)
        while name == "submit" and (moods / "slow").exists():
            time.sleep(0.02)
        return moods

    def submit(self, submissions):
        if (self._called("submit") / "queue").exists():  # they wait for the test to run them
            return ["999999999"] * len(submissions)
        for submission in submissions:
            if submission.job_name:
                print(submission.job_name, flush=True)  # as a careless library might
        return super().submit(submissions)

    def find(self, handles):
        self._called("find")
        return super().find(handles)

    def poll(self, handles):
        if (Path(os.environ["MOODS"]) / "unlisted").exists():
            raise Unavailable("the list of jobs is away")
        return [] if (Path(os.environ["MOODS"]) / "forgetful").exists() else super().poll(handles)

    def control(self, action, handles):
        super().control(action, handles)
        while (self._called("control") / "linger").exists():
            if all(report.phase is Phase.DONE for report in super().poll(handles)):
                return
            time.sleep(0.02)

    def nodes(self):
        cpus = 16 if (self._called("nodes") / "grown").exists() else 8
        drift = {"load": random.uniform(1, 1.2), "memory_used": random.randint(10, 12)}
        return [attrs.evolve(super().nodes()[0], cpus=cpus, memory=100, **drift)]


class Moods:
    def __init__(self, root):
        self.folder = root / "moods"
        (metadata := self.folder / "moody-1.0.dist-info").mkdir(parents=True)
        (metadata / "METADATA").write_text("Name: moody\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text("[besgate.backends]\nmoody = moody:Moody\n")
        (self.folder / "moody.py").symlink_to(__file__)
        self.environment = {"PYTHONPATH": str(self.folder), "MOODS": str(self.folder)}

    def calls(self, name):
        return (self.folder / "calls").read_text().split().count(name)

    @contextlib.contextmanager
    def being(self, mood):
        (self.folder / mood).touch()
        try:
            yield
        finally:
            (self.folder / mood).unlink()
