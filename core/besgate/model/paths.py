"""Where a job's directories and streams are."""

import posixpath
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from besgate.model import patterns
from besgate.model.job import PATH_FIELDS, Job

MEMBERS = "members"
Bounds = tuple[Path, ...] | None
"""What a file must be within, if anything."""

_OWN_STREAMS = {
    path: name
    for number, name in ((1, "stdout"), (2, "stderr"))
    for path in (f"/dev/{name}", f"/dev/fd/{number}", f"/proc/self/fd/{number}")
}
NATIVE_IDS = {"native_id", "native_number"}
IDS = {"id", "array_id", *NATIVE_IDS}


def mount_points(jobdir: str, job: Job) -> dict[str, str]:
    return {s.name: posixpath.join(jobdir, s.mount_point or "") for s in job.file_systems}


def _whole_path(jobdir: str, job: Job, place: str, value: str) -> str:
    if place not in job.relative_to:
        return value
    mount = mount_points(jobdir, job)[job.relative_to[place]]
    return mount if value in ("", ".") else posixpath.join(mount, value.lstrip("/"))


def with_plain_paths(jobdir: str, job: Job) -> Job:
    """An admitted job, with the whole path in place of each value that is in a file system."""
    if not job.relative_to:
        return job
    whole = partial(_whole_path, jobdir, job)
    paths: dict[str, Any] = {
        name: whole(name, getattr(job, name)) for name in PATH_FIELDS if getattr(job, name)
    }
    return job.changed(
        **paths,
        arguments=[whole(f"arguments.{i}", text) for i, text in enumerate(job.arguments)],
        environment={n: whole(f"environment.{n}", text) for n, text in job.environment.items()},
        relative_to={},
    )


def own_directories(jobdir: Path, job: Job) -> Iterator[Path]:
    """The directories that are made for the job, if they are not there yet."""
    yield jobdir
    if scratch := mount_points(str(jobdir), job).get("SCRATCH"):
        yield Path(scratch)
    anchor = job.relative_to.get("working_directory")
    if anchor == "SCRATCH" or not (anchor or (job.working_directory or "").startswith("/")):
        yield base_directory(jobdir, job)


def own_files(jobdir: str) -> tuple[str, ...]:
    """What in a job's directory is its user's. The rest is the service's, and some is run."""
    uploads = [f"{group}/work"] if (group := group_of(jobdir)) else []
    return (*(f"{jobdir}/{name}" for name in ("work", "scratch", "stdout", "stderr")), *uploads)


def bounds(jobdir: str, reach: Sequence[str] | None, place: str = "") -> Bounds:
    """What a job's files, or one `place` of it, must be within by its `reach`, if anything."""
    if reach is None or place in reach:
        return None
    return tuple(map(Path, (*own_files(jobdir), *(each for each in reach if each[0] == "/"))))


def working_directory(jobdir: str, job: Job) -> str:
    own = f"{jobdir}/work"
    if not (named := job.working_directory):
        return own
    return posixpath.join(own, _whole_path(jobdir, job, "working_directory", named))


def base_directory(jobdir: Path, job: Job, file_system: str | None = None) -> Path:
    """What a file's name is relative to: its file system, or else the working directory."""
    home = str(jobdir)
    return Path(
        mount_points(home, job)[file_system] if file_system else working_directory(home, job)
    )


def feeder_directory(jobdir: str, attempt: int) -> str:
    return f"{jobdir}/input.{attempt}"


def member_directory(group: str, number: int) -> str:
    """Of the member with that number, from 1, of the sweep whose directory is `group`."""
    return f"{group}/{MEMBERS}/{number}"


def group_of(jobdir: str) -> str | None:
    """The directory of the sweep, if this is a member's."""
    group, _, number = jobdir.rpartition(f"/{MEMBERS}/")
    return group if group and number.isdecimal() else None


def uploads_of_group(member: Path) -> Path:
    return member.parents[1] / "work"


def stream_path(jobdir: str, job: Job, stream: str) -> str:
    """For a name that is a pattern, this is the link that the program script makes to the file."""
    if (named := getattr(job, stream)) is None:
        return f"{jobdir}/{stream}"
    if stream in job.patterns:
        same = "stdout" in job.patterns and named == job.stdout
        return posixpath.join(jobdir, "stdout" if same else stream)
    if own := _OWN_STREAMS.get(named):  # to the worker that reads it, the name means its own log
        kept = getattr(job, own) in (None, *_OWN_STREAMS)
        return posixpath.join(jobdir, own) if kept else stream_path(jobdir, job, own)
    return posixpath.join(working_directory(jobdir, job), named)


def shares_one_file(jobdir: str, job: Job) -> bool:
    stdout = stream_path(jobdir, job, "stdout").split("/")
    stderr = stream_path(jobdir, job, "stderr").split("/")
    return [p for p in stdout if p not in ("", ".")] == [p for p in stderr if p not in ("", ".")]


def has_id(job: Job, pattern: str) -> bool:
    """Whether one of the job's patterns has an id in it, and so names a new file."""
    return bool(placeholders(job, pattern) & IDS)


def placeholders(job: Job, pattern: str) -> set[str]:
    """With those in the variables that it names."""
    names = names_in(pattern)
    inner = (job.environment[name] for name in names if f"environment.{name}" in job.patterns)
    return names.union(*map(names_in, inner))


def names_in(pattern: str) -> set[str]:
    return {part.name for part in patterns.parts(pattern) if not isinstance(part, str)}
