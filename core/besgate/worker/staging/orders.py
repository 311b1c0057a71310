"""What a worker is told of a job's staging, and the journal by which the next one goes on."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import field, frozen

from besgate.jobdir.confinement import bounded
from besgate.model import Job, Staging, paths

FORMAT = 1


@frozen(kw_only=True)
class StagingOrder:
    jobdir: Path
    job: Job
    """With its credentials, if it is to be staged."""
    grace: float = 0
    """For how long to wait for an output that the file system does not show yet."""
    reach: Sequence[str] | None = None
    plugins: Mapping[str, Mapping[str, Any]] = field(factory=dict)
    proxies: Mapping[str, str] = field(factory=dict)
    """The service's `https_proxy` and the like, by scheme. A site's workers inherit none."""

    @property
    def working_directory(self) -> Path:
        return paths.base_directory(self.jobdir, self.job)

    @property
    def links(self) -> tuple[Path, ...]:
        """Where the linked inputs go."""
        return tuple(self.base(entry) / entry.file for entry in self.job.staging if entry.link)

    def base(self, entry: Staging) -> Path:
        return paths.base_directory(self.jobdir, self.job, entry.file_system)

    def bounds(self, index: int) -> paths.Bounds:
        return paths.bounds(str(self.jobdir), self.reach, f"staging.{index}")

    def checked_base(self, index: int) -> Path:
        """An entry's directory, unless a link has taken the place of one of the job's own."""
        base = self.base(self.job.staging[index])
        own = paths.bounds(str(self.jobdir), self.reach)
        bounded(base, own if base.is_relative_to(self.jobdir) else self.bounds(index))
        return base


class Journal(set[tuple[str | int, ...]]):
    """What has been done of a job's staging, kept in its directory so that a restart can go on.

    Each line is a step, as a JSON list. INDEX is an entry's place in `Job.staging`.

    in, out INDEX                the entry has been staged in, or out
    by_plugin, linked INDEX      a plugin saw to it; has handed it over to us, as with a link
    placing, fetched INDEX NAME  one of its files is about to get its name; has got it
    putting, put INDEX NAME      one of its files may be at the target; is there
    delivered                    every target has been staged out
    draft PATH                   a file that is to be removed if the job ends first
    """

    def __init__(self, jobdir: Path) -> None:
        self._path = jobdir / f"staging.{FORMAT}.log"
        self.in_use = jobdir / "staging.active"
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError):  # cut short by a crash
                    self.add(tuple(json.loads(line)))

    def note(self, *step: str | int, durable: bool = False) -> None:
        with self._path.open("a") as file:
            file.write("\n" + json.dumps(step))
            if durable:
                file.flush()
                os.fsync(file.fileno())
        self.add(step)
