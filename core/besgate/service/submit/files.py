"""Where a job's named file systems are, and which transfers it may ask for."""

import hashlib
import re
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

import attrs

from besgate.config import Config, StagingConfig
from besgate.hookspecs import StagingProtocol
from besgate.hookspecs.staging import ForbiddenAddress, check_address, is_allowed
from besgate.model import (
    ConfigError,
    FileSystem,
    InvalidRequest,
    Job,
    NotAuthorized,
    Staging,
    UnsupportedFeature,
    codec,
)
from besgate.model.job import PATH_FIELDS
from besgate.process.login import Login

_MAX_DIRECTORY_NAME = 255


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
            job = attrs.evolve(job, **{name: rest or "."}, relative_to=anchors)  # type: ignore[arg-type]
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
    return attrs.evolve(job, file_systems=systems)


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
