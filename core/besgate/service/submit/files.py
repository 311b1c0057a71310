"""Where a job's files are, which transfers it may ask for, and what it reaches with no shell."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from pathlib import Path
from urllib.parse import quote, urlsplit

import attrs

from besgate.config import Config
from besgate.hookspecs import StagingProtocol, StagingSession
from besgate.hookspecs.staging import ForbiddenAddress, StagingConfig, check_address, is_allowed
from besgate.jobdir.no_shared_files import NODE_COPY
from besgate.model import (
    ConfigError,
    FileSystem,
    InvalidRequest,
    Job,
    NotAuthorized,
    Staging,
    UnsupportedFeature,
    codec,
    patterns,
)
from besgate.model import paths as job_paths
from besgate.model.job import PATH_FIELDS, STREAMS
from besgate.process.login import Login
from besgate.worker.staging.orders import StagingOrder

_MAX_DIRECTORY_NAME = 255
_NO_FILES = ("/dev/null", "/dev/stdout", "/dev/stderr")
_STEPS = re.compile(r"/|^\.+$")
# A node's variables that no user can make into a path.
_PLAIN = re.compile(r"USER|\w+_(ID|SLUID|COUNT)")

places_of = attrgetter(*STREAMS, "working_directory", "staging", "file_systems", "relative_to")
"""All that `reach_of` judges. A job that has none of these reaches nothing."""


def with_home(job: Job) -> Job:
    """`~/x` is a path in HOME. Nobody who writes that wants a directory named `~`."""
    for file in (entry.file for entry in job.staging):
        if file.partition("/")[0] == "~":
            message = f"{file:.80} must be a relative path; for your home, set file_system to HOME"
            raise InvalidRequest(message, ["staging"])
    for name in PATH_FIELDS:
        if not (path := getattr(job, name) or "").startswith("~"):
            continue
        first, slash, rest = path.partition("/")
        if first == "~" and job.relative_to.get(name, "HOME") == "HOME":
            anchors = {**job.relative_to, name: "HOME"}
            job = job.changed(**{name: rest or "."}, relative_to=anchors)
        elif re.fullmatch(r"~[\w.-]*", first) and (slash or name == "working_directory"):
            message = f"{first:.80} is not expanded here; give the whole path, or ./{first:.80}"
            raise InvalidRequest(message, [name])
    return job


def with_mount_points(job: Job, config: Config, owner: str, login: Login) -> Job:
    """A file system that is used and not declared is plainly meant, and so is declared here."""
    if not (used := {name: FileSystem(name) for name in job.file_system_names}):
        return job
    systems = []
    for system in (used | {system.name: system for system in job.file_systems}).values():
        mount_point = _mount_point(system, config, owner, login)
        if (system.mount_point or mount_point).rstrip("/") != mount_point.rstrip("/"):
            message = f"{system.name} is at {mount_point} here, not at {system.mount_point!r:.80}"
            raise UnsupportedFeature(message, ["file_systems"])
        systems.append(attrs.evolve(system, mount_point=mount_point))
    return job.changed(file_systems=systems)


def _mount_point(system: FileSystem, config: Config, owner: str, login: Login) -> str:
    if system.name not in (known := config.file_system_names):
        message = f"there is no file system {system.name!r}; {codec.suggest(system.name, known)}"
        raise UnsupportedFeature(message, ["file_systems"])
    mapped = config.file_systems.get(system.name, "").replace("{account}", login.user)
    if system.unique_id:
        whose, name = quote(owner, safe="@+"), "id-" + quote(system.unique_id, safe="")
        if len(name) > _MAX_DIRECTORY_NAME:
            raise InvalidRequest("the unique id is too long to name a directory", ["file_systems"])
        if len(whose) > _MAX_DIRECTORY_NAME:
            whose = hashlib.sha256(owner.encode()).hexdigest()
        root = mapped.rstrip("/") or config.job_root(login.user, login.home) / "scratch"
        return f"{root}/{whose}/{name}"
    return (
        mapped
        or {"HOME": login.home, "ROOT": "/", "TMP": "/tmp", "SCRATCH": "scratch"}[system.name]
    )


class StagingPolicy:
    def __init__(self, config: StagingConfig, installed: Mapping[str, StagingProtocol]) -> None:
        for name in set(config.schemes or ()) - installed.keys():
            raise ConfigError(
                f"staging.schemes: {name!r} is unknown; {codec.suggest(name, installed)}"
            )
        self._hosts = config.hosts
        self._protocols = {
            name: protocol
            for name, protocol in sorted(installed.items())
            if config.schemes is None or name in config.schemes
        }

    @property
    def offer(self) -> dict[str, tuple[str, ...]]:
        """The kinds of credential, by scheme."""
        return {name: tuple(each.credentials) for name, each in self._protocols.items()}

    def check(self, job: Job) -> None:
        for entry in job.staging:
            protocols = [self._protocol(entry, uri) for uri in (entry.source, entry.target) if uri]
            for kind in entry.credential.kinds if entry.credential else ():
                if not any(kind in protocol.credentials for protocol in protocols):
                    names = " or ".join(protocol.name for protocol in protocols) or "no transfer"
                    message = f"{entry.file} has a {kind}, and {names} takes none"
                    raise UnsupportedFeature(message, ["staging"])

    def check_addresses(self, job: Job) -> None:
        """For a user with no shell. Names are looked up only when the transfer is made."""
        uris = (uri for entry in job.staging for uri in (entry.source, entry.target) if uri)
        for url in map(urlsplit, uris):
            try:
                protocol = self._protocols.get(url.scheme)
                check_address(
                    (protocol.host(url) if protocol else url.hostname) or "", self._hosts or ()
                )
            except ValueError as error:  # of a forwarded job, which `check` does not see
                raise InvalidRequest(f"a URI is wrong: {error}", ["staging"]) from None
            except ForbiddenAddress as error:
                raise NotAuthorized(f"{error} in staging.hosts", ["staging"]) from None

    def _protocol(self, entry: Staging, uri: str) -> StagingProtocol:
        url = urlsplit(uri)
        if (protocol := self._protocols.get(url.scheme)) is None:
            offered = ", ".join(self._protocols) or "none"
            message = f"{entry.file} uses the scheme {url.scheme:.20}; this service has {offered}"
            raise UnsupportedFeature(message, ["staging"])
        try:
            host = protocol.host(url)
        except ValueError as error:
            raise InvalidRequest(f"a URI of {entry.file} is wrong: {error}", ["staging"]) from None
        if host is not None and not is_allowed(host, self._hosts):
            message = f"the site does not allow staging with the host {host}"
            raise UnsupportedFeature(message, ["staging"])
        return protocol


def reach_of(
    asked: Job,
    admitted: Job,
    is_forwarded: bool,
    root: Path,
    homes_of: Callable[[list[int]], Iterable[str]],
    why: str,
) -> tuple[str, ...]:
    """The job's `JobRecord.reach`. It refuses a job that names more than its owner's jobs' files
    and what the site has put in. Only names are judged here; the worker follows the links.

    `root` has the account's jobs, and `homes_of` gives the homes of those that are the submitter's.
    """
    job = admitted
    if is_forwarded:  # its file systems are the far side's, and none is known to be its own
        systems = [FileSystem(name, mount_point="/") for name in job.file_system_names]
        job = job.changed(file_systems=systems)
    order = StagingOrder(jobdir=Path(NODE_COPY), job=job)
    job = job_paths.with_plain_paths(NODE_COPY, job)
    reach = {system.mount_point or "" for system in job.file_systems if system.unique_id}
    own, refused = (*job_paths.own_files(NODE_COPY), *reach), set()

    def is_users(name: str) -> bool:
        return bool(getattr(admitted, name) == getattr(asked, name))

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
                homes = () if is_forwarded else homes_of(_ids_in(path, root))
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
    known = dict.fromkeys((*job_paths.IDS, "node"), "0")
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
