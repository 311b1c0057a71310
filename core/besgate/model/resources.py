"""What a job needs from the scheduler, and what its processes may use."""

import re
from collections.abc import Mapping
from typing import Any

import attrs
from attrs import field, frozen

from besgate.model import checks
from besgate.model.checks import doc, flag, mapping, optional
from besgate.model.codec import Bytes, Seconds, dump
from besgate.model.errors import InvalidRequest

MAX_PRIORITY = 1000

_COUNTS = ("nodes", "tasks", "tasks_per_node", "cpus", "cpus_per_node", "cpus_per_task")
# These ways to ask for memory exclude one another.
MEMORY_FIELDS = frozenset({"memory", "memory_per_node", "memory_per_cpu"})
# No scheduler reads more than one name or value into these.
_WORD = re.compile(r"\w[\w.@+-]{0,127}", re.ASCII)


def _number(text: str, minimum: int = 1) -> Any:
    return optional(text, checks.at_least(minimum))


def _words(_: object, member: "attrs.Attribute[Any]", values: Mapping[str, Any]) -> None:
    for word in (*values, *map(str, values.values())):
        if not _WORD.fullmatch(word):
            raise checks.invalid(member, f"takes letters, digits and _.@+-, not {word!r:.80}")


@frozen(kw_only=True, field_transformer=checks.with_units)
class Resources:
    """What a job needs from the scheduler. None of it implies a launcher such as `mpirun`."""

    queue: str | None = optional("The queue or partition.", checks.names)
    project: str | None = optional(
        "The project to charge, which some schedulers call an account.", checks.names
    )
    qos: str | None = optional("The quality of service.", checks.names)
    constraint: str | None = optional("Node features, in the scheduler's own syntax.", checks.names)
    wall_time: Seconds | None = _number("The longest that the job may run.")
    nodes: int | None = _number("The number of nodes.")
    tasks: int | None = _number("The number of tasks, such as MPI ranks.")
    tasks_per_node: int | None = _number("Tasks on each node; with `tasks`, the most on one.")
    cpus: int | None = _number("CPUs for the whole job.")
    cpus_per_node: int | None = _number("CPUs on each node.")
    cpus_per_task: int | None = _number("CPUs for each task.")
    memory: Bytes | None = _number("Memory for the whole job.")
    memory_per_node: Bytes | None = _number("Memory on each node.")
    memory_per_cpu: Bytes | None = _number("Memory for each CPU.")
    disk: Bytes | None = _number("Temporary disk space for the whole job.")
    disk_per_node: Bytes | None = _number("Temporary disk space on each node.")
    gpus_per_node: int | None = _number("GPUs on each node.")
    gpu_type: str | None = optional("The type of GPU, as the site names it.", checks.names)
    hosts: tuple[str, ...] = field(
        default=(),
        converter=checks.as_tuple,
        validator=checks.names,
        metadata=doc("The nodes to choose from."),
    )
    exclusive: bool = flag("Share the nodes with no other job.")
    operating_system: str | None = optional(
        "The operating system, as JSDL names it: LINUX.", checks.names
    )
    operating_system_version: str | None = optional(
        "The release of the operating system's kernel.", checks.names
    )
    architecture: str | None = optional(
        "The CPU architecture, as JSDL names it: x86_64, arm.", checks.names
    )
    priority: int | None = optional(
        "From -1000 to 1000: of one user's jobs, the higher goes first.",
        checks.at_least(-MAX_PRIORITY, up_to=MAX_PRIORITY),
    )
    licences: Mapping[str, int] = mapping(
        "How many of each software licence the job holds.", [checks.counts, _words]
    )
    named: Mapping[str, str] = mapping(
        "Resources that the site has defined, each with its amount or value.", [checks.text, _words]
    )

    def __attrs_post_init__(self) -> None:
        if self.gpu_type and not self.gpus_per_node:
            raise InvalidRequest("gpu_type needs gpus_per_node", ["gpu_type"])
        if self.memory_per_cpu and (self.memory or self.memory_per_node):
            raise InvalidRequest(
                "memory_per_cpu cannot be combined with memory or memory_per_node",
                ["memory_per_cpu"],
            )
        room = (self.nodes or 0) * (self.tasks_per_node or 0)
        if 0 < room < (self.tasks or 0):
            problem = f"is more than nodes ({self.nodes}) times tasks_per_node"
            raise InvalidRequest(f"tasks ({self.tasks}) {problem}", ["tasks"])
        self._check_shares("tasks", self.tasks, "cpus_per_task", self.cpus_per_task)
        self._check_shares("nodes", self.nodes, "cpus_per_node", self.cpus_per_node)

    def _check_shares(self, parts: str, count: int | None, share: str, each: int | None) -> None:
        if not self.cpus:
            return
        if count and each and count * each != self.cpus:
            problem = f"is not {parts} ({count}) times {share} ({each})"
        elif each and self.cpus % each:
            problem = f"is not a multiple of {share} ({each})"
        elif count and self.cpus < count:
            problem = f"is less than {parts} ({count})"
        else:
            return
        raise InvalidRequest(f"cpus ({self.cpus}) {problem}", ["cpus"])

    @property
    def total_cpus(self) -> int:
        """The CPUs of the whole job, however they were asked for."""
        by_task = (self.tasks or self.nodes or 1) * (self.cpus_per_task or 1)
        by_node = (self.nodes or 1) * (self.cpus_per_node or 1)
        return max(self.cpus or 1, by_task, by_node)

    def requested(self) -> frozenset[str]:
        """The names of the fields that are set."""
        return frozenset(dump(self, defaults=False))

    def overlaid(self, other: "Resources") -> "Resources":
        """These resources with the other's on top. Any of ours that contradict those are unset."""
        changes: dict[str, Any] = {name: getattr(other, name) for name in other.requested()}
        if changes.keys() & MEMORY_FIELDS:
            changes = dict.fromkeys(MEMORY_FIELDS) | changes
        changes["licences"] = {**self.licences, **other.licences}
        changes["named"] = {**self.named, **other.named}
        try:
            return attrs.evolve(self, **changes)
        except InvalidRequest:  # their ways to count CPUs disagree
            changes = dict.fromkeys(_COUNTS) | changes
            return attrs.evolve(self, **changes)


def with_totals(wanted: Resources) -> Resources:
    """With the `tasks` and `nodes` that follow from `tasks_per_node`."""
    if not (each := wanted.tasks_per_node) or (wanted.tasks and wanted.nodes):
        return wanted
    from_cpus = 0 if wanted.nodes else (wanted.cpus or 0) // (wanted.cpus_per_task or 1)
    tasks = wanted.tasks or from_cpus or (wanted.nodes or 1) * each
    return attrs.evolve(wanted, tasks=tasks, nodes=wanted.nodes or -(-tasks // each))


@frozen(kw_only=True, field_transformer=checks.with_units)
class Limits:
    """POSIX resource limits, which apply to each of the job's processes."""

    file_size: Bytes | None = _number("The largest file that a process may write.", 0)
    core_dump: Bytes | None = _number("The largest core dump.", 0)
    data_segment: Bytes | None = _number("The largest data segment.", 0)
    locked_memory: Bytes | None = _number("The most memory that a process may lock.", 0)
    open_files: int | None = _number("The most files that a process may have open.", 0)
    stack_size: Bytes | None = _number("The largest stack.", 0)
    cpu_time: Seconds | None = _number("The most CPU time that a process may use.", 0)
    processes: int | None = _number("The most processes that the account may have.", 0)
    virtual_memory: Bytes | None = _number("The largest address space.", 0)


def as_resources(value: Resources | Mapping[str, Any]) -> Resources:
    return checks.part("resources", Resources, value)


def as_limits(value: Limits | Mapping[str, Any]) -> Limits:
    return checks.part("limits", Limits, value)
