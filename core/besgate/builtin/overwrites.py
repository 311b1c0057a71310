"""Keeps a sweep's members from replacing one another's files, or else refuses the sweep."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

import attrs

from besgate.hookspecs import hookimpl
from besgate.model import (
    Creation,
    FileSystem,
    InvalidRequest,
    Job,
    Staging,
    base_directory,
    has_id,
    member_directory,
    pattern_parts,
    with_plain_paths,
    without_secrets,
)

# Only the node can tell whether a name with no final slash is a directory's.
_IF_DIRECTORY = re.compile(r"\$\{if_directory\}.*\$\{end_if\}")


class _Write(NamedTuple):
    place: str
    field: str
    shown: str
    way: str | None
    """Members may write to one place if they all do so in the same way, and this names it."""


@hookimpl(trylast=True)
def besgate_admit_sweep(
    members: Sequence[Job], is_array: bool, in_turn: bool
) -> dict[int, list[str | None]]:
    """A script's own array has the streams that its scheduler would give it."""
    folders, writers = Counter[str](), []
    for index, job in enumerate(members):
        if job.staging or ((job.stdout or job.stderr) and not is_array):
            folders.update(_place(entry.target) for entry in job.staging if _is_to_folder(entry))
            writers.append(index)
    first, targets = dict[str, tuple[int, _Write]](), {}
    for index in writers:
        number, job = index + 1, _with_own_targets(asked := members[index], folders)
        if job is not asked:
            targets[index] = [entry.target for entry in job.staging]
        for write in _writes(member_directory("/\0", number), job, is_array, in_turn):
            other, earlier = first.setdefault(write.place, (number, write))
            if other != number and not (write.way and write.way == earlier.way):
                raise _clash(other, number, write)
    for number, write in first.values():  # what is staged may be a directory
        folder = write.place.partition("?")[0]
        while folder := folder.rpartition("/")[0]:
            other, outer = first.get(folder) or first.get(f"{folder}?") or (number, write)
            if other != number and outer.shown.startswith("target"):
                raise _clash(other, number, outer)
    return targets


def _clash(first: int, second: int, write: _Write) -> InvalidRequest:
    advice = "" if write.field == "staging" else ", or set append_output"
    return InvalidRequest(
        f"members {first} and {second} of the sweep would overwrite each other's "
        f"{write.shown}; put the sweep's values in its name, as {{NAME}}{advice}",
        [write.field],
    )


def _is_to_folder(entry: Staging) -> bool:
    return entry.target is not None and urlsplit(entry.target).path[-1:] in ("", "/")


def _with_own_targets(job: Job, folders: Counter[str]) -> Job:
    """In a folder that members share, a directory keeps its name as a file does. Its contents would
    otherwise be merged with the others'."""

    def named(entry: Staging) -> Staging:
        if not (entry.target and _is_to_folder(entry) and folders[_place(entry.target)] > 1):
            return entry
        path, mark, query = entry.target.partition("?")
        name = quote(posixpath.basename(posixpath.normpath(entry.file)))
        return attrs.evolve(entry, target=f"{path.removesuffix('/')}/{name}{mark}{query}")

    staging = tuple(map(named, job.staging))
    return job if staging == job.staging else job.changed(staging=staging)


def _writes(home: str, job: Job, is_array: bool, in_turn: bool) -> Iterator[_Write]:
    streams = [name for name in ("stdout", "stderr") if getattr(job, name) and not is_array]
    job = with_plain_paths(home, _mounted(job))
    directory = str(base_directory(Path(home), job))
    for stream in streams:
        name = getattr(job, stream)
        if stream in job.patterns:
            name = _IF_DIRECTORY.sub("", name)
            if has_id(job, name):  # so it is a new file, and is only added to
                continue
            name = _filled(job, name, directory)
        path = posixpath.normpath(posixpath.join(directory, name))
        if path.startswith("/dev/shm/") or not path.startswith(("/dev/", "/proc/")):
            yield _Write(path, stream, f"{stream}, {name}", "append" if job.append_output else None)
    for entry in job.staging:
        replaces = entry.creation is Creation.OVERWRITE
        if entry.target:  # where adding to a file, or looking for one, is not a single step
            way = "in turn" if in_turn and not replaces else None
            shown = f"target {without_secrets(entry.target)}"
            yield _Write(_place(entry.target), "staging", shown, way)
        changes = entry.source and entry.creation is not Creation.DONT_OVERWRITE
        if (changes or entry.delete) and not in_turn:
            base = base_directory(Path(home), job, entry.file_system)
            path = posixpath.normpath(posixpath.join(base, entry.file))
            way = entry.source if replaces and not entry.delete else None
            yield _Write(path, "staging", f"file {entry.file}", way)


def _mounted(job: Job) -> Job:
    """A forwarded job's mount points are not known here. Only a plain SCRATCH is a job's own."""
    known = {system.name: system for system in job.file_systems}
    systems = [known.get(name) or FileSystem(name) for name in job.file_system_names]
    if all(system.mount_point for system in systems):
        return job
    for at, system in enumerate(systems):
        place = f"/{system.name}/{system.unique_id or ''}"
        systems[at] = FileSystem(
            system.name, mount_point="scratch" if place == "/SCRATCH/" else place
        )
    return job.changed(file_systems=systems)


def _filled(job: Job, pattern: str, directory: str) -> str:
    """What only a node can tell is left as it is, since it may be the same for two members."""
    known = {**job.environment, "name": job.name or "job", "directory": directory}
    return "".join(
        part if isinstance(part, str) else known.get(part.name, f"${{{part.name}}}")
        for part in pattern_parts(pattern)
    )


def _place(uri: str | None) -> str:
    url = urlsplit(uri or "")
    path = posixpath.normpath("/" + unquote(url.path).lstrip("/"))
    if url.scheme == "file":
        return path
    return f"{url.scheme}://{url.username}@{url.hostname}:{url.port}{path}?{url.query}"
