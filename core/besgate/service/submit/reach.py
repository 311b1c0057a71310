"""What a job may reach if its submitter has no shell on its account: their own jobs' files, and
what the site has put into the job. Only names are judged here; the worker follows the links."""

import itertools
import re
from collections.abc import Callable, Iterable
from operator import attrgetter
from pathlib import Path
from urllib.parse import urlsplit

import attrs

from besgate.hookspecs import StagingSession
from besgate.jobdir import paths as job_paths
from besgate.jobdir.no_shared_files import NODE_COPY
from besgate.model import FileSystem, Job, NotAuthorized, patterns
from besgate.model.job import STREAMS
from besgate.service.submit.admission import AdmittedJob
from besgate.worker.staging.orders import StagingOrder

_NO_FILES = ("/dev/null", "/dev/stdout", "/dev/stderr")
_STEPS = re.compile(r"/|^\.+$")
# A node's variables that no user can make into a path.
_PLAIN = re.compile(r"USER|\w+_(ID|SLUID|COUNT)")

places_of = attrgetter(*STREAMS, "working_directory", "staging", "file_systems", "relative_to")
"""All that `reach_of` judges. A job that has none of these reaches nothing."""


def reach_of(
    asked: Job,
    admitted: AdmittedJob,
    root: Path,
    homes_of: Callable[[list[int]], Iterable[str]],
    why: str,
) -> tuple[str, ...]:
    """The job's `JobRecord.reach`. It refuses a job that names more.

    `root` has the account's jobs, and `homes_of` gives the homes of those that are the submitter's.
    """
    job = admitted.job
    if admitted.forwarded:  # its file systems are the far side's, and none is known to be its own
        systems = [FileSystem(name, mount_point="/") for name in job.file_system_names]
        job = attrs.evolve(job, file_systems=systems)
    order = StagingOrder(jobdir=Path(NODE_COPY), job=job)
    job = job_paths.with_plain_paths(NODE_COPY, job)
    reach = {system.mount_point or "" for system in job.file_systems if system.unique_id}
    own, refused = (*job_paths.own_files(NODE_COPY), *reach), set()

    def is_users(name: str) -> bool:
        return bool(getattr(admitted.job, name) == getattr(asked, name))

    if is_users("working_directory") and not _is_within(order.working_directory, own):
        refused.add("working_directory")
    links, users = [], set(asked.staging)
    for index, entry in enumerate(job.staging):
        if entry not in users:
            reach.add(f"staging.{index}")
            links += [str(order.base(entry) / entry.file)] * entry.link
            continue
        if not _is_within(order.base(entry), own):
            refused.add("staging")
        for url in map(urlsplit, filter(None, (entry.source, entry.target))):
            if url.scheme == "file":
                path = StagingSession.decoded(url.path)
                homes = () if admitted.forwarded else homes_of(_ids_in(path, root))
                earlier = [place for home in homes for place in job_paths.own_files(home)]
                reach.update(found := [place for place in earlier if _is_within(path, [place])])
                refused.update(() if found else ["staging"])
    for stream in STREAMS:
        if (named := getattr(job, stream)) in (None, *_NO_FILES):
            continue
        forms = _forms(job, named) if stream in job.patterns else [named]
        paths = [order.working_directory / form for form in forms]
        if all(_is_within(path, own) and not _is_within(path, links) for path in paths):
            continue
        given = {**asked.secret_environment, **asked.environment, "name": asked.name or ""}
        is_steered = any(f"${{{n}" in named and _STEPS.search(text) for n, text in given.items())
        (refused if is_users(stream) or is_steered else reach).add(stream)
    if names := sorted(refused):
        message = f"{', '.join(names)} can name only the files of your own jobs, as {why}"
        raise NotAuthorized(message, names)
    return tuple(sorted(reach))


def _is_within(path: str | Path, places: Iterable[str]) -> bool:
    return ".." not in Path(path).parts and any(map(Path(path).is_relative_to, places))


def _ids_in(path: str, root: Path) -> list[int]:
    """The jobs whose homes it may be in. A member's number counts from its sweep's id."""
    numbers = re.findall(r"/([0-9]{1,17})(?=[-/])", path.removeprefix(str(root)))
    return list(itertools.accumulate(map(int, numbers[:2])))


def _forms(job: Job, pattern: str) -> list[str]:
    """The paths that a pattern can become. What cannot be foreseen is taken to lead out."""
    known = dict.fromkeys(("id", "node", "native_id", "native_number", "array_id"), "0")
    known |= {"name": job.name or "job", "directory": job_paths.working_directory(NODE_COPY, job)}

    def filled(pattern: str, nested: bool) -> str:
        return "".join(
            part if isinstance(part, str) else value(part, nested)
            for part in patterns.parts(pattern)
        )

    def value(part: patterns.Placeholder, nested: bool) -> str:
        if part in (patterns.IF_DIRECTORY, patterns.END_IF):
            return "\0"
        if part.name in known:
            return known[part.name]
        if part.name in job.secret_environment:
            return "/../"
        if (text := job.environment.get(part.name)) is None:
            return "0" if _PLAIN.fullmatch(part.name) else "/../"
        if f"environment.{part.name}" not in job.patterns:
            return text
        return "/../" if nested else filled(text, True)

    pieces = filled(pattern, False).split("\0")
    return ["".join(pieces), "".join(pieces[::2])] if len(pieces) in (1, 3) else [".."]
