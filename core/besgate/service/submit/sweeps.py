"""From a sweep to members that do not replace one another's files."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

import attrs

from besgate import jsdl
from besgate.jsdl import Extensions, Reading, xml
from besgate.model import (
    Creation,
    FileSystem,
    InvalidRequest,
    Job,
    Staging,
    TooLarge,
    codec,
    paths,
    patterns,
)
from besgate.model.staging import without_secrets

MAX_BYTES = 128 * 1024 * 1024
"""The most that the descriptions of one request's jobs may come to."""

_SECRET_ELEMENTS = ("Credential", "Surroundings", "SecretEnvironment", "DefaultEnvironment")
# Only the node can tell whether a name with no final slash is a directory's.
_IF_DIRECTORY = re.compile(r"\$\{if_directory\}.*\$\{end_if\}")


def checked_size(request: Reading, limit: int) -> int | None:
    """The number of members, or None for a plain job."""
    if not request.sweep:
        return None
    if (count := request.sweep.size) > limit:
        shown = f"{count:,}" if count < 10**18 else "over 10^18"
        raise TooLarge(f"the sweep has {shown} members; the limit is {limit:,}", ["sweep"])
    check_bytes(estimated_bytes(request))
    return count


def estimated_bytes(request: Reading) -> int:
    """What its members' descriptions will come to, so that it can be refused before any is made."""
    each = codec.dump(request.job, defaults=False) | {"sweep": None, "surroundings": None}
    return len(json.dumps(each)) * (request.sweep.size if request.sweep else 1)


def check_bytes(total: int) -> None:
    if total > MAX_BYTES:
        raise TooLarge(f"the jobs' descriptions come to over {MAX_BYTES:,} bytes", ["sweep"])


def members(request: Reading, extensions: Extensions) -> Iterator[Reading]:
    assert request.sweep
    for each in request.sweep.members():
        if isinstance(each, Job):
            yield attrs.evolve(request, job=each, sweep=None).bound_for(request.job.backend)
        else:
            yield jsdl.read_job(each, extensions).bound_for(request.job.backend)


def shows_secret(document: xml.Element) -> bool:
    """Whether it has a credential or secret variables, even if no member uses them."""
    return any(
        xml.local_name(element) in _SECRET_ELEMENTS
        or ("://" in (text := element.text or "") and without_secrets(text) != text)
        for element in document.iter()
    )


class _Write(NamedTuple):
    place: str
    field: str
    shown: str
    way: str | None
    """Members may write to one place if they all do so in the same way, and this names it."""


def kept_apart(members: Sequence[Job], *, is_array: bool, in_turn: bool) -> list[Job]:
    """The admitted members, unless two would write to one file.

    A script's own array (`is_array`) has the streams that its scheduler would give it.
    `in_turn` says that one member ends before the next begins.
    """
    folders = Counter(
        _place(entry.target) for job in members for entry in job.staging if _is_to_folder(entry)
    )
    members = [_with_own_targets(job, folders) for job in members]
    first: dict[str, tuple[int, _Write]] = {}
    for number, job in enumerate(members, start=1):
        for write in _writes(paths.member_directory("/\0", number), job, is_array, in_turn):
            other, earlier = first.setdefault(write.place, (number, write))
            if other != number and not (write.way and write.way == earlier.way):
                raise _clash(other, number, write)
    for number, write in first.values():  # what is staged may be a directory
        folder = write.place.partition("?")[0]
        while folder := folder.rpartition("/")[0]:
            other, outer = first.get(folder) or first.get(f"{folder}?") or (number, write)
            if other != number and outer.shown.startswith("target"):
                raise _clash(other, number, outer)
    return members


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
    return job if staging == job.staging else attrs.evolve(job, staging=staging)


def _writes(home: str, job: Job, is_array: bool, in_turn: bool) -> Iterator[_Write]:
    streams = [name for name in ("stdout", "stderr") if getattr(job, name) and not is_array]
    if not (streams or job.staging):
        return
    job = paths.with_plain_paths(home, _mounted(job))
    directory = paths.working_directory(home, job)
    for stream in streams:
        name = getattr(job, stream)
        if stream in job.patterns:
            name = _IF_DIRECTORY.sub("", name)
            if paths.has_id(job, name):  # so it is a new file, and is only added to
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
            base = paths.mount_points(home, job).get(entry.file_system or "", directory)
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
    return attrs.evolve(job, file_systems=systems)


def _filled(job: Job, pattern: str, directory: str) -> str:
    """What only a node can tell is left as it is, since it may be the same for two members."""
    known = {**job.environment, "name": job.name or "job", "directory": directory}
    return "".join(
        part if isinstance(part, str) else known.get(part.name, f"${{{part.name}}}")
        for part in patterns.parts(pattern)
    )


def _place(uri: str | None) -> str:
    url = urlsplit(uri or "")
    path = posixpath.normpath("/" + unquote(url.path).lstrip("/"))
    if url.scheme == "file":
        return path
    return f"{url.scheme}://{url.username}@{url.hostname}:{url.port}{path}?{url.query}"
