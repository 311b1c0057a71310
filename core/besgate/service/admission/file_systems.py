"""Where a job's named file systems are."""

import hashlib
import re
from urllib.parse import quote

import attrs

from besgate.config import Config
from besgate.model import (
    FileSystem,
    InvalidRequest,
    Job,
    UnsupportedFeature,
    codec,
)
from besgate.model.job import PATH_FIELDS
from besgate.worker.login import Login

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


def check_own_copies(job: Job) -> None:
    """A substitution in a shared directory would change the file for every job."""
    if not job.substitutions:
        return
    anchor = job.relative_to.get("working_directory")
    own = {
        system.name: not (system.mount_point or "/").startswith("/") for system in job.file_systems
    }
    works_at_home = own[anchor] if anchor else not (job.working_directory or "").startswith("/")
    for substitution in job.substitutions:
        if not (own[substitution.file_system] if substitution.file_system else works_at_home):
            message = f"{substitution.file} is not in a directory of the job's own"
            raise UnsupportedFeature(message, ["substitutions"])
