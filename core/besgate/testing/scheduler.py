"""What the kit needs from a vendor: a scheduler to test against, and ways to disturb it."""

import contextlib
import os
import shlex
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from besgate.backend import CommandBackend
from besgate.backend.drivers import load_driver
from besgate.model import Job
from besgate.testing.aids import lines


class Scheduler(ABC):
    """Tells the kit how to reach and disturb a scheduler. The `scheduler` fixture gives one."""

    driver: str
    """The name of the backend's entry point."""
    settings: Mapping[str, Any] = {}
    """The backend's table. Short poll intervals and a short `grace` make the suite quick."""
    environment: Mapping[str, str] = {}
    """Variables for the service."""
    patience: float = 60
    """The most seconds that a small job may take to start, or a cancel to work."""
    overrun: float = 0
    """The most seconds, beyond `patience`, for which a job with a wall time of 1 s may run."""
    is_operator: bool = os.geteuid() == 0
    """Whether the tests' account may do what is in the backend's `operator_only`."""
    may_reserve: bool = os.geteuid() == 0
    """With `Capability.RESERVATIONS`: whether the tests' account may make reservations."""
    modifies_running_jobs = True
    """With `Capability.MODIFY`: whether a job's wall time can change once it has started."""
    refuses_jobs = True
    """With `Capability.QUEUEING`: whether there is any job that it refuses. See `refused`."""
    has_outages = True
    """With `Capability.QUEUEING`: whether it can be unreachable. See `outage`."""
    reports_signals = False
    """Whether the scheduler says which signal killed a job's script."""

    @abstractmethod
    def cancel(self, native_id: str) -> None:
        """Cancel a job as its user would, behind the service's back."""

    @abstractmethod
    def purge(self, native_id: str) -> None:
        """Return once the scheduler's queue has forgotten this job, which is about to end."""

    def wall_time(self, native_id: str) -> float:
        """With MODIFY and QUEUEING: a job's limit in seconds, as the scheduler has it."""
        raise NotImplementedError

    def requeue(self, native_id: str) -> None:
        """With OWN_REQUEUE: requeue a running job as its user would, so that it soon runs again."""
        raise NotImplementedError

    def lose_waiting_jobs(self) -> None:
        """With LOSSES: have the scheduler come back without them. Skip on a site's own cluster."""
        raise NotImplementedError

    # The rest is needed only for a backend that declares `Capability.QUEUEING`.

    def waiting(self, job: Job) -> Job:
        """The job, changed so that the scheduler queues it, not held, and does not start it."""
        raise NotImplementedError

    def refused(self, job: Job) -> Job:
        """With `refuses_jobs`: the job, changed so that besgate takes it and `submit` does not."""
        return attrs.evolve(job, resources=attrs.evolve(job.resources, queue="nosuchqueue"))

    def outage(self) -> contextlib.AbstractContextManager[object]:
        """With `has_outages`: within this, the scheduler is unreachable. Running jobs go on."""
        raise NotImplementedError

    def calls(self) -> int:
        """How many requests the backend has made of the scheduler so far."""
        raise NotImplementedError


class CommandScheduler(Scheduler):
    """A `Scheduler` for a `CommandBackend`. It puts the commands behind scripts in `directory`,
    which count the calls.

    `outage` makes those scripts fail. Override it if you may stop the scheduler itself.
    """

    def __init__(
        self,
        directory: Path,
        settings: Mapping[str, Any] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.environment = environment or {}
        self.settings = {**self.settings, **(settings or {})}
        self._path = str(self.settings.get("commands") or self._variables["PATH"])
        self._log, self._down = directory / "calls", directory / "down"
        driver = load_driver(self.driver)
        assert issubclass(driver, CommandBackend), f"{self.driver} is not a CommandBackend"
        for name in driver.programs:
            log, down, real = map(shlex.quote, map(str, (self._log, self._down, self._find(name))))
            (directory / name).write_text(
                f"#!/bin/sh\necho {name} >>{log}\n"
                f"[ ! -e {down} ] || {{ echo '{name}: staged outage' >&2; exit 1; }}\n"
                f'exec {real} "$@"\n'
            )
            (directory / name).chmod(0o755)
        self.settings = {**self.settings, "commands": str(directory)}

    @property
    def _variables(self) -> dict[str, str]:
        return {**os.environ, **self.environment, **self.settings.get("environment", {})}

    def _find(self, name: str) -> str:
        found = shutil.which(name, path=self._path)
        assert found, f"{name} is not in {self._path}"
        return found

    def run(self, name: str, *arguments: str, check: bool = True) -> str:
        """The output of one of the scheduler's commands. The call is not counted."""
        command = [self._find(name), *arguments]
        done = subprocess.run(command, env=self._variables, capture_output=True, timeout=120)
        assert not (check and done.returncode), done.stderr + done.stdout
        return done.stdout.decode(errors="replace")

    def calls(self) -> int:
        return len(lines(self._log))

    def outage(self) -> contextlib.AbstractContextManager[object]:
        return self._failing_commands()

    @contextlib.contextmanager
    def _failing_commands(self) -> Iterator[None]:
        self._down.touch()
        try:
            yield
        finally:
            self._down.unlink()
