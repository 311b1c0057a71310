"""What a worker is told of a job's staging."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import frozen

from besgate.model import Job, Staging
from besgate.worker import job_paths
from besgate.worker.confinement import bounded

OnStaged = Callable[[int, bool], None]
"""Takes the bytes of a transfer that has succeeded, and whether it was inward."""


@frozen(kw_only=True)
class Rules:
    """The part of the configuration that transfers go by."""

    hosts: tuple[str, ...] | None
    timeout: float
    attempts: int
    first_pause: float
    ca: Path | None
    known_hosts: Path | None
    commands: Path | None
    plugins: Mapping[str, Mapping[str, Any]]
    proxies: Mapping[str, str]
    """The service's `https_proxy` and the like, by scheme. A site's workers inherit none."""


@frozen(kw_only=True)
class StagingOrder:
    home: Path
    job: Job
    """With its credentials, if it is to be staged."""
    grace: float = 0
    """For how long to wait for an output that the file system does not show yet."""
    witness: Path | None = None
    """See `roots.check`."""
    reach: Sequence[str] | None = None

    @property
    def working_directory(self) -> Path:
        home = str(self.home)
        return Path(job_paths.working_directory(home, job_paths.with_plain_paths(home, self.job)))

    @property
    def links(self) -> tuple[Path, ...]:
        """Where the linked inputs go."""
        return tuple(self.base(entry) / entry.file for entry in self.job.staging if entry.link)

    def base(self, entry: Staging) -> Path:
        mounts = job_paths.mount_points(str(self.home), self.job)
        return Path(mounts[entry.file_system]) if entry.file_system else self.working_directory

    def bounds(self, index: int) -> tuple[Path, ...] | None:
        return job_paths.bounds(str(self.home), self.reach, f"staging.{index}")

    def checked_base(self, index: int) -> Path:
        """An entry's directory, unless a link has taken the place of one of the job's own."""
        base = self.base(self.job.staging[index])
        own = job_paths.bounds(str(self.home), self.reach)
        bounded(base, own if base.is_relative_to(self.home) else self.bounds(index))
        return base
