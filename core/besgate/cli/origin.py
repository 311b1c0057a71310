"""What a job takes from the place where it is submitted: a directory, and surroundings."""

import os
import posixpath
from collections.abc import Callable
from pathlib import Path

import attrs
from attrs import frozen

from besgate.cli import shell
from besgate.model import Job

OnCluster = Callable[[str | None, str | None], bool]
"""Whether we are on the cluster itself, for a job with this `user` and `backend`."""


@frozen
class JobOrigin:
    chdir: str | None
    """The value of --chdir."""
    is_document: bool
    """Whether the job is JSDL or JSON, which means the same wherever it is submitted."""
    script_path: str | None = None

    def applied_to(
        self, job: Job | bytes, on_cluster: OnCluster, *, moves_files: bool = False
    ) -> Job | bytes:
        """The job as it is to be submitted. `on_cluster` is asked only if that matters."""
        if not isinstance(job, Job):
            return job
        # A template is a document too, and may stage or rewrite files where it runs.
        is_portable = self.is_document or job.application
        if is_portable and not self.chdir:
            return job
        here = on_cluster(job.user, job.backend)
        if here and not (is_portable or job.clean_environment):
            job = attrs.evolve(job, surroundings=shell.surroundings(self.script_path))
        from_here = here and not (is_portable or moves_files or job.await_uploads)
        if from_here and job.script:  # without links, as the schedulers' own commands have it
            job = attrs.evolve(job, submit_directory=str(Path.cwd()))
        if self.chdir or (from_here and not job.script):
            return _in_existing(job, self.chdir or ".", here)
        return job


def _in_existing(job: Job, path: str, same_machine: bool) -> Job:
    first, _, rest = path.partition("/")
    if first == "~" or (first and not same_machine):
        anchors = {**job.relative_to, "working_directory": "HOME"}
        in_home = (rest if first == "~" else path) or "."
        return attrs.evolve(job, working_directory=in_home, relative_to=anchors)
    if first:
        path = posixpath.join(_current_directory(), path).removesuffix("/.") or "/"
    return attrs.evolve(job, working_directory=path)


def _current_directory() -> str:
    """The shell's name for it may be the only one that the nodes know."""
    named = Path(os.environ.get("PWD", ""))
    is_true = named.is_absolute() and named.is_dir() and named.samefile(".")
    return str(named if is_true else Path.cwd())
