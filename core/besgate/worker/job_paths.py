"""Where a job's directories and streams are, given its `home`. Nothing here touches a file."""

import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from besgate.model import Job
from besgate.model.job import PATH_FIELDS

MEMBERS = "members"

_OWN_STREAMS = {
    path: name
    for number, name in ((1, "stdout"), (2, "stderr"))
    for path in (f"/dev/{name}", f"/dev/fd/{number}", f"/proc/self/fd/{number}")
}


def mount_points(home: str, job: Job) -> dict[str, str]:
    return {s.name: posixpath.join(home, s.mount_point or "") for s in job.file_systems}


def with_plain_paths(home: str, job: Job) -> Job:
    """An admitted job, with the whole path in place of each value that is in a file system."""
    if not job.relative_to:
        return job
    mounts = mount_points(home, job)

    def whole(place: str, value: str) -> str:
        if place not in job.relative_to:
            return value
        mount = mounts[job.relative_to[place]]
        return mount if value in ("", ".") else posixpath.join(mount, value.lstrip("/"))

    paths: dict[str, Any] = {
        name: whole(name, getattr(job, name)) for name in PATH_FIELDS if getattr(job, name)
    }
    return attrs.evolve(
        job,
        **paths,
        arguments=[whole(f"arguments.{i}", text) for i, text in enumerate(job.arguments)],
        environment={n: whole(f"environment.{n}", text) for n, text in job.environment.items()},
        relative_to={},
    )


def own_directories(home: str, job: Job) -> Iterator[str]:
    """The directories that are made for the job, if they are not there yet."""
    if scratch := mount_points(home, job).get("SCRATCH"):
        yield scratch
    anchor = job.relative_to.get("working_directory")
    if anchor == "SCRATCH" or not (anchor or (job.working_directory or "").startswith("/")):
        yield working_directory(home, with_plain_paths(home, job))


def own_files(home: str) -> tuple[str, ...]:
    """What in a home is its user's. The rest is the service's, and some of that is run."""
    uploads = [f"{group}/work"] if (group := group_of(home)) else []
    return (*(f"{home}/{name}" for name in ("work", "scratch", "stdout", "stderr")), *uploads)


def bounds(home: str, reach: Sequence[str] | None, place: str = "") -> tuple[Path, ...] | None:
    """What a job's files, or one `place` of it, must be within by its `reach`, if anything."""
    if reach is None or place in reach:
        return None
    return tuple(map(Path, (*own_files(home), *(each for each in reach if each[0] == "/"))))


def working_directory(home: str, job: Job) -> str:
    own = posixpath.join(home, "work")
    return posixpath.join(own, job.working_directory) if job.working_directory else own


def feeder_directory(home: str, attempt: int) -> str:
    return f"{home}/input.{attempt}"


def member_home(group: str, number: int) -> str:
    return f"{group}/{MEMBERS}/{number}"


def group_of(home: str) -> str | None:
    """The home of the sweep, if this is a member's."""
    group, folder = posixpath.split(posixpath.dirname(home))
    return group if folder == MEMBERS and posixpath.basename(home).isdecimal() else None


def uploads_of_group(member: Path) -> Path:
    return member.parents[1] / "work"


def stream_path(home: str, job: Job, stream: str) -> str:
    """For a name that is a pattern, this is the link that the program script makes to the file."""
    if (named := getattr(job, stream)) is None:
        return posixpath.join(home, stream)
    if stream in job.patterns:
        same = "stdout" in job.patterns and named == job.stdout
        return posixpath.join(home, "stdout" if same else stream)
    if own := _OWN_STREAMS.get(named):  # to the worker that reads it, the name means its own log
        kept = getattr(job, own) in (None, *_OWN_STREAMS)
        return posixpath.join(home, own) if kept else stream_path(home, job, own)
    return posixpath.join(working_directory(home, job), named)


def shares_one_file(home: str, job: Job) -> bool:
    stdout, stderr = (stream_path(home, job, stream).split("/") for stream in ("stdout", "stderr"))
    return [p for p in stdout if p not in ("", ".")] == [p for p in stderr if p not in ("", ".")]
