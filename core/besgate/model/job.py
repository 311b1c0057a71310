"""What a user asks for. JSDL, JSON and CLI flags are three spellings of `Job`."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import attrs
from attrs import field, frozen

from besgate.model import checks
from besgate.model.checks import doc
from besgate.model.errors import InvalidRequest, TooLarge
from besgate.model.file_systems import FileSystem
from besgate.model.staging import Staging
from besgate.model.units import Bytes, Seconds

# Linux starts no program with a longer argument or variable, or with more than 2 MiB of them.
MAX_STRING_BYTES = 128 * 1024 - 1
MAX_COMMAND_BYTES = 1024 * 1024
MAX_ARGUMENTS = 50_000
MAX_ENTRIES = 50_000
MAX_LABELS = 1000
MAX_LABEL_BYTES = 16 * 1024  # every list of jobs carries them

PATH_FIELDS = ("executable", "working_directory", "stdin", "stdout", "stderr")

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")


def _number(text: str, minimum: int = 1) -> Any:
    return field(default=None, validator=checks.at_least(minimum), metadata=doc(text))


def _name(text: str) -> Any:
    return field(default=None, validator=checks.names, metadata=doc(text))


def _as_entries(entries: Iterable[Staging]) -> tuple[Staging, ...]:
    entries = tuple(entries)
    if not all(isinstance(entry, Staging) for entry in entries):
        raise InvalidRequest("staging must hold Staging values", ["staging"])
    return entries


def _as_systems(systems: Iterable[FileSystem]) -> tuple[FileSystem, ...]:
    return tuple(systems)


def _text(text: str) -> Any:
    return field(default=None, validator=checks.filled, metadata=doc(text))


@frozen(kw_only=True)
class Resources:
    """What a job needs from the scheduler. None of it implies a launcher such as `mpirun`."""

    queue: str | None = _name("The queue or partition.")
    account: str | None = _name("The project to charge.")
    qos: str | None = _name("The quality of service.")
    constraint: str | None = _name("Node features, in the scheduler's own syntax.")
    wall_time: Seconds | None = _number("The longest that the job may run.")
    nodes: int | None = _number("The number of nodes.")
    tasks: int | None = _number("The number of tasks, such as MPI ranks.")
    cpus: int | None = _number("CPUs for the whole job.")
    cpus_per_node: int | None = _number("CPUs on each node.")
    cpus_per_task: int | None = _number("CPUs for each task.")
    memory: Bytes | None = _number("Memory for the whole job.")
    memory_per_node: Bytes | None = _number("Memory on each node.")
    memory_per_cpu: Bytes | None = _number("Memory for each CPU.")
    disk: Bytes | None = _number("Temporary disk space for the whole job.")
    disk_per_node: Bytes | None = _number("Temporary disk space on each node.")
    gpus_per_node: int | None = _number("GPUs on each node.")
    gpu_type: str | None = _name("The type of those GPUs, as the site names it.")
    hosts: tuple[str, ...] = field(
        default=(),
        converter=checks.as_tuple,
        validator=checks.names,
        metadata=doc("The nodes to choose from."),
    )
    exclusive: bool = field(default=False, metadata=doc("Share the nodes with no other job."))
    operating_system: str | None = _name("The operating system, as JSDL names it: LINUX.")
    operating_system_version: str | None = _name("The release of its kernel.")
    architecture: str | None = _name("The CPU architecture, as JSDL names it: x86_64, arm.")

    def __attrs_post_init__(self) -> None:
        if self.gpu_type and not self.gpus_per_node:
            raise InvalidRequest("gpu_type needs gpus_per_node", ["gpu_type"])
        if self.memory_per_cpu and (self.memory or self.memory_per_node):
            raise InvalidRequest(
                "memory_per_cpu cannot be combined with memory or memory_per_node",
                ["memory_per_cpu"],
            )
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
        return frozenset(f.name for f in attrs.fields(Resources) if getattr(self, f.name))


@frozen(kw_only=True)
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


@frozen(kw_only=True)
class Job:
    """A program to run. Its text is never evaluated or normalised; only `setup` is shell code."""

    executable: str | None = field(
        kw_only=False,
        default=None,
        validator=checks.filled,
        metadata=doc("A path, or a name to find in PATH and then in the working directory."),
    )
    arguments: tuple[str, ...] = field(
        kw_only=False,
        default=(),
        converter=checks.as_tuple,
        validator=checks.text,
        metadata=doc("The program's arguments."),
    )
    name: str | None = _text("A name for people.")
    description: str | None = _text("A description for people.")
    annotations: tuple[str, ...] = field(
        default=(),
        converter=checks.as_tuple,
        validator=checks.text,
        metadata=doc("Free text that is kept with the job."),
    )
    labels: Mapping[str, str] = field(
        factory=dict,
        hash=False,
        validator=checks.names,
        metadata=doc("Free names and values that are kept with the job."),
    )
    application: str | None = _name("The site's template of this name applies, if there is one.")
    application_version: str | None = _name("The version of that application.")
    environment: Mapping[str, str] = field(
        factory=dict, hash=False, validator=checks.text, metadata=doc("Environment variables.")
    )
    clean_environment: bool = field(default=False, metadata=doc("Do not read the login profile."))
    setup: tuple[str, ...] = field(
        default=(),
        converter=checks.as_tuple,
        validator=checks.text,
        metadata=doc("Shell lines to run first, such as `module load gcc`."),
    )
    working_directory: str | None = _text(
        "An existing absolute path, or a relative one to create in the job's own directory."
    )
    stdin: str | None = _text("The file to read standard input from.")
    stdout: str | None = _text("The file to write standard output to.")
    stderr: str | None = _text("The file to write standard error to.")
    file_systems: tuple[FileSystem, ...] = field(
        default=(),
        converter=_as_systems,
        metadata=doc("The named file systems that the job needs."),
    )
    relative_to: Mapping[str, str] = field(
        factory=dict,
        hash=False,
        validator=checks.names,
        metadata=doc(
            "The file system that a value is a path in, by the value's place: `executable`, "
            "`working_directory`, a stream, `arguments.INDEX` or `environment.NAME`."
        ),
    )
    staging: tuple[Staging, ...] = field(
        default=(),
        converter=_as_entries,
        metadata=doc("Files to copy in before the job, and out after it."),
    )
    await_uploads: bool = field(
        default=False, metadata=doc("Wait for uploads, until the job is told to start.")
    )
    resources: Resources = field(default=Resources(), metadata=doc("What the job needs."))
    limits: Limits = field(default=Limits(), metadata=doc("Limits on each process."))
    rerunnable: bool = field(default=False, metadata=doc("The scheduler may restart the job."))
    backend: str | None = _name("The backend to run on, where the service has several.")
    native: Mapping[str, Mapping[str, str]] = field(
        factory=dict,
        hash=False,
        validator=checks.names,
        metadata=doc("Scheduler options by driver and name; a flag's value is empty."),
    )
    user: str | None = _name("The account that the job must run as.")
    group: str | None = _name("The group that the job must run as.")
    extensions: Mapping[str, Any] = field(
        factory=dict, hash=False, metadata=doc("What plugins add to a job, by their names.")
    )

    def __attrs_post_init__(self) -> None:
        if not (self.executable or self.application or self.staging):
            raise InvalidRequest("executable is required, or an application", ["executable"])
        for name in self.environment:
            if not _VARIABLE_NAME.fullmatch(name):
                raise InvalidRequest(
                    f"environment: {name[:80]!r} is not a variable's name", ["environment"]
                )
        directory = self.working_directory or ""
        if not directory.startswith("/") and ".." in directory.split("/"):
            raise InvalidRequest(
                "a relative working_directory must stay inside the job's directory",
                ["working_directory"],
            )
        self._check_size()
        if self.file_systems or self.relative_to:
            self._check_file_systems()

    def _check_file_systems(self) -> None:
        names = [system.name for system in self.file_systems]
        if len(set(names)) < len(names):
            raise InvalidRequest("file_systems names one twice", ["file_systems"])
        places = {
            *(name for name in PATH_FIELDS if getattr(self, name)),
            *(f"arguments.{index}" for index in range(len(self.arguments))),
            *(f"environment.{name}" for name in self.environment),
        }
        if stray := sorted(set(self.relative_to) - places):
            raise InvalidRequest(f"relative_to: the job has no {stray[0]:.80}", ["relative_to"])

    def _check_size(self) -> None:
        variables = (f"{name}={value}" for name, value in self.environment.items())
        sizes = [
            len(text.encode()) for text in (self.executable or "", *self.arguments, *variables)
        ]
        lists = (self.annotations, self.setup, self.environment, self.resources.hosts)
        entries = sum(map(len, (*lists, self.file_systems, self.staging, *self.native.values())))
        for what, size, limit in (
            ("entries in its lists", entries, MAX_ENTRIES),
            ("arguments", len(self.arguments), MAX_ARGUMENTS),
            ("labels", len(self.labels), MAX_LABELS),
            (
                "bytes of labels",
                len("".join(chain(*self.labels.items())).encode()),
                MAX_LABEL_BYTES,
            ),
            ("bytes in its name", len((self.name or "").encode()), 4096),
            ("bytes in one argument or variable", max(sizes), MAX_STRING_BYTES),
            ("bytes of arguments and variables", sum(sizes), MAX_COMMAND_BYTES),
        ):
            if size > limit:
                raise TooLarge(f"the job has {size:,} {what}; the limit is {limit:,}")
