"""What a service and its backends have to offer."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from attrs import field, frozen

from besgate.model.checks import doc, flag, mapping, optional
from besgate.model.codec import Bytes, Duration, Seconds

_OPERATING_SYSTEMS = {"linux": "LINUX", "darwin": "MACOS", "freebsd": "FreeBSD", "aix": "AIX"}
_ARCHITECTURES = {
    "x86_64": ("x86_64", "amd64"),
    "x86_32": ("i386", "i586", "i686"),
    "arm": ("arm", "aarch"),
    "powerpc": ("ppc", "powerpc"),
    "sparc": ("sparc",),
    "mips": ("mips",),
}


def _jsdl_operating_system(system: str | None) -> str | None:
    if system is None or system in _OPERATING_SYSTEMS.values():
        return system
    return _OPERATING_SYSTEMS.get(system.lower(), "other")


def _jsdl_architecture(machine: str | None) -> str | None:
    if machine is None or machine in _ARCHITECTURES:
        return machine
    matches = (name for name, forms in _ARCHITECTURES.items() if machine.lower().startswith(forms))
    return next(matches, "other")


def _limit(subject: str) -> Any:
    return optional(f"The limit on the {subject}.")


@frozen(kw_only=True)
class Node:
    """A compute node. Its system and architecture may be given as `uname` prints them."""

    name: str
    backend: str = optional("The backend that it belongs to.", default="")
    online: bool = True
    state: str | None = optional("In the scheduler's words.")
    cpus: int | None = None
    cpus_used: int | None = optional("The CPUs that jobs hold.")
    load: float | None = optional("The load average.")
    memory: Bytes | None = None
    memory_used: Bytes | None = optional("In use, or else held by jobs.")
    disk: Bytes | None = optional("Temporary disk space.")
    gpus: int = 0
    operating_system: str | None = field(default=None, converter=_jsdl_operating_system)
    operating_system_version: str | None = None
    architecture: str | None = field(default=None, converter=_jsdl_architecture)
    queues: tuple[str, ...] = ()


@frozen(kw_only=True)
class Allowance:
    """One way in which a user may use a queue. A limit that is null is absent, or not known."""

    project: str | None = optional("The project to charge.")
    default_project: bool = flag("Whether a job that names no project gets this one.")
    qos: str | None = None
    default_qos: bool = flag("Whether a job in this project that names no QOS gets this one.")
    max_wall_time: Seconds | None = _limit("wall time of one job")
    max_nodes: int | None = _limit("nodes of one job")
    max_cpus: int | None = _limit("CPUs of one job")
    max_gpus: int | None = _limit("GPUs of one job")
    max_memory: Bytes | None = _limit("memory of one job")
    max_running: int | None = _limit("user's running jobs")
    max_submitted: int | None = _limit("user's jobs that wait or run")
    other_limits: Mapping[str, str] = mapping("Any other limits, by the scheduler's names.")


@frozen(kw_only=True)
class Queue:
    """A queue, or partition."""

    name: str
    backend: str = optional("The backend that it belongs to.", default="")
    default: bool = False
    open: bool = optional("Whether it takes and starts jobs.", default=True)
    max_wall_time: Seconds | None = None
    nodes: int | None = None
    allowed: bool | None = optional("Whether the caller may use it; null if that is not known.")
    allowances: tuple[Allowance, ...] = optional(
        "The ways in which the caller may use it.", default=()
    )


@frozen(kw_only=True)
class BackendInfo:
    """A backend of the service, and whether its scheduler answers."""

    name: str
    driver: str
    default: bool = field(metadata=doc("Whether it can get a job that names no backend."))
    forwards: bool = flag("Whether it hands its jobs to another service.")
    healthy: bool
    problem: str | None = field(metadata=doc("What the scheduler's last failed call said."))
    inventory_at: datetime | None = field(metadata=doc("When its nodes or queues last changed."))


@frozen(kw_only=True)
class ServiceInfo:
    """The service as a whole."""

    name: str
    version: str
    accepting: bool = field(metadata=doc("Whether it takes new jobs."))
    backends: tuple[BackendInfo, ...]
    state_problem: str | None = optional("Why it cannot store new jobs, such as a full disk.")
    keep_for: Duration | None = optional("How long an ended job is kept.")
    staging: Mapping[str, tuple[str, ...]] = mapping(
        "The kinds of credential that each scheme takes."
    )


@frozen(kw_only=True)
class Template:
    """An application that the site has set up. A job uses it by naming it."""

    name: str
    version: str | None
    description: str | None
    default: bool = field(metadata=doc("Whether a job that names no version gets this one."))
