"""Which element spells which field, and in which form.

The reader and the writer both follow these tables, so a new field takes one line here.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

from attrs import evolve, frozen

from besgate.jsdl import forms
from besgate.jsdl.forms import BESGATE, JSDL, Form
from besgate.model.job import DEPENDENCY_FIELDS

POSIX = "http://schemas.ggf.org/jsdl/2005/11/jsdl-posix"
HPCPA = "http://schemas.ggf.org/jsdl/2006/07/jsdl-hpcpa"

# Beside POSIX, what real products write for HPCPA: the draft's name, and `ogf` for `ggf`.
_PROGRAM_SPELLINGS = {POSIX} | {
    f"http://schemas.{forum}.org/jsdl/2006/07/{name}"
    for forum in ("ggf", "ogf")
    for name in ("jsdl-hpcpa", "jsdl-hpcp")
}


@frozen
class Term:
    """An element that holds a field's value, or one member of it."""

    namespace: str
    name: str
    field: str
    """A field of `Job`, or one of `resources.` or `limits.`."""
    form: Form
    many: type | None = None
    """If it can be repeated: `list`, or `dict` where its `name` attribute is the key."""


@frozen
class Section:
    """An element that only groups others."""

    name: str
    parts: Sequence["Term | Section"]
    """In the order of the schema."""
    also_read: Sequence["Term | Section"] = ()
    """These are written apart, or as the element that has the same effect, or never."""
    namespace: str = JSDL

    @cached_property
    def by_tag(self) -> Mapping[object, "Term | Section"]:
        return {
            f"{{{namespace}}}{part.name}": part
            for part in (*self.parts, *self.also_read)
            for namespace in (_PROGRAM_SPELLINGS if part.namespace == POSIX else [part.namespace])
        }


_REMARK = Term(JSDL, "Description", "", forms.REMARK)
PROJECT = Term(JSDL, "JobProject", "resources.project", forms.NAME)
WALL_TIME = Term(BESGATE, "WallTime", "resources.wall_time", forms.WHOLE)
WALL_TIME_LIMIT = Term(POSIX, "WallTimeLimit", "resources.wall_time", forms.WHOLE)
GROUP = Term(POSIX, "GroupName", "group", forms.NAME)
LIMITS = (
    Term(POSIX, "FileSizeLimit", "limits.file_size", forms.WHOLE),
    Term(POSIX, "CoreDumpLimit", "limits.core_dump", forms.WHOLE),
    Term(POSIX, "DataSegmentLimit", "limits.data_segment", forms.WHOLE),
    Term(POSIX, "LockedMemoryLimit", "limits.locked_memory", forms.WHOLE),
    Term(POSIX, "OpenDescriptorsLimit", "limits.open_files", forms.WHOLE),
    Term(POSIX, "StackSizeLimit", "limits.stack_size", forms.WHOLE),
    Term(POSIX, "CPUTimeLimit", "limits.cpu_time", forms.WHOLE),
    Term(POSIX, "ProcessCountLimit", "limits.processes", forms.WHOLE),
    Term(POSIX, "VirtualMemoryLimit", "limits.virtual_memory", forms.WHOLE),
)

IDENTIFICATION = Section(
    "JobIdentification",
    [
        Term(JSDL, "JobName", "name", forms.TEXT),
        Term(JSDL, "Description", "description", forms.TEXT),
        Term(JSDL, "JobAnnotation", "annotations", forms.TEXT, list),
        PROJECT,
        Term(BESGATE, "Label", "labels", forms.TEXT, dict),
    ],
)
# HPCProfileApplication has some of these children, by the same names.
PROGRAM = Section(
    "POSIXApplication",
    [
        Term(POSIX, "Executable", "executable", forms.PATH),
        Term(POSIX, "Argument", "arguments", forms.TEXT, list),
        Term(POSIX, "Input", "stdin", forms.PATH),
        Term(POSIX, "Output", "stdout", forms.PATH),
        Term(POSIX, "Error", "stderr", forms.PATH),
        Term(POSIX, "WorkingDirectory", "working_directory", forms.PATH),
        Term(POSIX, "Environment", "environment", forms.TEXT, dict),
        WALL_TIME_LIMIT,
        *LIMITS,
        Term(POSIX, "UserName", "user", forms.NAME),
        GROUP,
    ],
    also_read=[Term(POSIX, "MemoryLimit", "resources.memory_per_node", forms.WHOLE)],
    namespace=POSIX,
)
APPLICATION = Section(
    "Application",
    [
        Term(JSDL, "ApplicationName", "application", forms.NAME),
        Term(JSDL, "ApplicationVersion", "application_version", forms.NAME),
        Term(BESGATE, "Script", "script", forms.SCRIPT),
        Term(BESGATE, "ScriptName", "script_name", forms.TEXT),
        Term(BESGATE, "SubmitDirectory", "submit_directory", forms.PATH),
        Term(BESGATE, "IgnoreDirectives", "ignore_directives", forms.FLAG),
        Term(BESGATE, "CleanEnvironment", "clean_environment", forms.FLAG),
        Term(BESGATE, "AppendOutput", "append_output", forms.FLAG),
        Term(BESGATE, "WarningTime", "warning_time", forms.WHOLE),
        Term(BESGATE, "WarningSignal", "warning_signal", forms.NAME),
        Term(BESGATE, "Surroundings", "surroundings", forms.SURROUNDINGS),
        Term(BESGATE, "Setup", "setup", forms.TEXT, list),
        Term(BESGATE, "Pattern", "patterns", forms.NAME, list),
        Term(BESGATE, "SecretEnvironment", "secret_environment", forms.TEXT, dict),
        Term(BESGATE, "DefaultEnvironment", "default_environment", forms.TEXT, dict),
    ],
    also_read=[_REMARK, PROGRAM, evolve(PROGRAM, name="HPCProfileApplication")],
)
_SYSTEM = Term(JSDL, "OperatingSystemName", "resources.operating_system", forms.NAME)
_VERSION = Term(JSDL, "OperatingSystemVersion", "resources.operating_system_version", forms.NAME)
_ARCHITECTURE = Term(JSDL, "CPUArchitectureName", "resources.architecture", forms.NAME)
RESOURCES = Section(
    "Resources",
    [
        Section("CandidateHosts", [Term(JSDL, "HostName", "resources.hosts", forms.NAME, list)]),
        Term(JSDL, "FileSystem", "file_systems", forms.FILE_SYSTEM, list),
        Term(JSDL, "ExclusiveExecution", "resources.exclusive", forms.FLAG),
        Section(
            "OperatingSystem", [Section("OperatingSystemType", [_SYSTEM]), _VERSION], [_REMARK]
        ),
        Section("CPUArchitecture", [_ARCHITECTURE]),
        Term(JSDL, "IndividualCPUCount", "resources.cpus_per_node", forms.COUNT),
        Term(JSDL, "IndividualPhysicalMemory", "resources.memory_per_node", forms.ALLOWANCE),
        Term(JSDL, "IndividualDiskSpace", "resources.disk_per_node", forms.AMOUNT),
        Term(JSDL, "TotalCPUCount", "resources.cpus", forms.COUNT),
        Term(JSDL, "TotalPhysicalMemory", "resources.memory", forms.ALLOWANCE),
        Term(JSDL, "TotalDiskSpace", "resources.disk", forms.AMOUNT),
        Term(JSDL, "TotalResourceCount", "resources.nodes", forms.COUNT),
        WALL_TIME,
        Term(BESGATE, "Queue", "resources.queue", forms.NAME),
        Term(BESGATE, "QOS", "resources.qos", forms.NAME),
        Term(BESGATE, "Constraint", "resources.constraint", forms.NAME),
        Term(BESGATE, "Tasks", "resources.tasks", forms.WHOLE),
        Term(BESGATE, "TasksPerNode", "resources.tasks_per_node", forms.WHOLE),
        Term(BESGATE, "CPUsPerTask", "resources.cpus_per_task", forms.WHOLE),
        Term(BESGATE, "MemoryPerCPU", "resources.memory_per_cpu", forms.WHOLE),
        Term(BESGATE, "GPUsPerNode", "resources.gpus_per_node", forms.WHOLE),
        Term(BESGATE, "GPUType", "resources.gpu_type", forms.NAME),
        Term(BESGATE, "Priority", "resources.priority", forms.SIGNED),
        Term(BESGATE, "Licence", "resources.licences", forms.SIGNED, dict),
        Term(BESGATE, "NamedResource", "resources.named", forms.NAME, dict),
    ],
    also_read=[
        Term(JSDL, "QueueName", "resources.queue", forms.NAME),  # ARC's
        Term(JSDL, "IndividualCPUTime", "limits.cpu_time", forms.CEILING),
        Term(JSDL, "TotalCPUTime", "limits.cpu_time", forms.CEILING),
        Term(JSDL, "IndividualVirtualMemory", "limits.virtual_memory", forms.CEILING),
        Term(JSDL, "TotalVirtualMemory", "limits.virtual_memory", forms.CEILING),
    ],
)
_DEPENDENCIES = {name: name.title().replace("_", "") for name in DEPENDENCY_FIELDS}
DESCRIPTION = Section(
    "JobDescription",
    [
        IDENTIFICATION,
        APPLICATION,
        RESOURCES,
        Term(JSDL, "DataStaging", "staging", forms.STAGING, list),
        Term(BESGATE, "Rerunnable", "rerunnable", forms.FLAG),
        Term(BESGATE, "AwaitUploads", "await_uploads", forms.FLAG),
        Term(BESGATE, "Backend", "backend", forms.NAME),
        Term(BESGATE, "Hold", "hold", forms.FLAG),
        Term(BESGATE, "MaxConcurrent", "max_concurrent", forms.WHOLE),
        Term(BESGATE, "TerminationTime", "termination_time", forms.TIME),
        Term(BESGATE, "NativeOption", "native", forms.TEXT, dict),  # under its `driver`
        *(Term(BESGATE, name, field, forms.SIGNED, list) for field, name in _DEPENDENCIES.items()),
        Term(BESGATE, "Parameter", "sweep", forms.PARAMETER, dict),
        Term(BESGATE, "Substitution", "substitutions", forms.SUBSTITUTION, list),
    ],
)

ELEMENT_OF = {
    term.field.rpartition(".")[2]: term.name
    for term in (PROJECT, _VERSION, *APPLICATION.parts, *RESOURCES.parts)
    if isinstance(term, Term) and term.field not in ("patterns", "default_environment")
} | {
    "hosts": "CandidateHosts",
    "operating_system": "OperatingSystem",
    "architecture": "CPUArchitecture",
    "staging": "DataStaging",
    "native": "NativeOption",
    "backend": "Backend",
    "substitutions": "FileSweep",
    "sweep": "Sweep",
    "termination_time": "TerminationTime",
    **_DEPENDENCIES,
}
