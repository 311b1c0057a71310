"""Which element spells which field, and which number a RangeValue stands for.

The reader and the writer both follow these tables, so a new field takes one line here.
"""

import enum
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from attrs import frozen

from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model.job import DEPENDENCY_FIELDS

JSDL = "http://schemas.ggf.org/jsdl/2005/11/jsdl"
POSIX = "http://schemas.ggf.org/jsdl/2005/11/jsdl-posix"
HPCPA = "http://schemas.ggf.org/jsdl/2006/07/jsdl-hpcpa"
BESGATE = "urn:besgate:jsdl:1"

# What real products write for HPCPA: the draft's name, and `ogf` for `ggf`.
HPCPA_SPELLINGS = {
    f"http://schemas.{forum}.org/jsdl/2006/07/{name}"
    for forum in ("ggf", "ogf")
    for name in ("jsdl-hpcpa", "jsdl-hpcp")
}

UNIQUE_ID = "{http://vcgr.cs.virginia.edu/genesisII/jsdl}unique-id"
XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"


class Form(enum.Enum):
    """How an element's content is read."""

    TEXT = enum.auto()  # exactly as it is
    SCRIPT = enum.auto()  # likewise, or any bytes with encoding="base64"
    NAME = enum.auto()  # trimmed
    PATH = enum.auto()  # trimmed, unless xml:space="preserve"
    FLAG = enum.auto()
    WHOLE = enum.auto()  # a whole number
    SIGNED = enum.auto()  # that may be negative
    TIME = enum.auto()
    # RangeValues, of which `choose` picks one number:
    COUNT = enum.auto()
    AMOUNT = enum.auto()  # that must be there
    ALLOWANCE = enum.auto()  # that must be there, and is also a limit
    CEILING = enum.auto()  # that is only a limit
    STRUCTURE = enum.auto()  # by a function of its own
    PROGRAM = enum.auto()  # as the section `PROGRAM`
    REMARK = enum.auto()  # not at all: it is for the document's readers, and asks for nothing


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
    """An element of JSDL's that only groups others."""

    name: str
    parts: Sequence["Term | Section"]
    """In the order of the schema."""
    also_read: Sequence[Term] = ()
    """These are never written, or are written as the element that has the same effect."""
    namespace = JSDL

    @cached_property
    def by_name(self) -> Mapping[tuple[str, str], "Term | Section"]:
        return {(part.namespace, part.name): part for part in (*self.parts, *self.also_read)}


_REMARK = Term(JSDL, "Description", "", Form.REMARK)
PROJECT = Term(JSDL, "JobProject", "resources.project", Form.NAME)
WALL_TIME = Term(BESGATE, "WallTime", "resources.wall_time", Form.WHOLE)
WALL_TIME_LIMIT = Term(POSIX, "WallTimeLimit", "resources.wall_time", Form.WHOLE)
GROUP = Term(POSIX, "GroupName", "group", Form.NAME)
LIMITS = (
    Term(POSIX, "FileSizeLimit", "limits.file_size", Form.WHOLE),
    Term(POSIX, "CoreDumpLimit", "limits.core_dump", Form.WHOLE),
    Term(POSIX, "DataSegmentLimit", "limits.data_segment", Form.WHOLE),
    Term(POSIX, "LockedMemoryLimit", "limits.locked_memory", Form.WHOLE),
    Term(POSIX, "OpenDescriptorsLimit", "limits.open_files", Form.WHOLE),
    Term(POSIX, "StackSizeLimit", "limits.stack_size", Form.WHOLE),
    Term(POSIX, "CPUTimeLimit", "limits.cpu_time", Form.WHOLE),
    Term(POSIX, "ProcessCountLimit", "limits.processes", Form.WHOLE),
    Term(POSIX, "VirtualMemoryLimit", "limits.virtual_memory", Form.WHOLE),
)

IDENTIFICATION = Section(
    "JobIdentification",
    [
        Term(JSDL, "JobName", "name", Form.TEXT),
        Term(JSDL, "Description", "description", Form.TEXT),
        Term(JSDL, "JobAnnotation", "annotations", Form.TEXT, list),
        PROJECT,
        Term(BESGATE, "Label", "labels", Form.TEXT, dict),
    ],
)
APPLICATION = Section(
    "Application",
    [
        Term(JSDL, "ApplicationName", "application", Form.NAME),
        Term(JSDL, "ApplicationVersion", "application_version", Form.NAME),
        Term(BESGATE, "Script", "script", Form.SCRIPT),
        Term(BESGATE, "ScriptName", "script_name", Form.TEXT),
        Term(BESGATE, "SubmitDirectory", "submit_directory", Form.PATH),
        Term(BESGATE, "IgnoreDirectives", "ignore_directives", Form.FLAG),
        Term(BESGATE, "CleanEnvironment", "clean_environment", Form.FLAG),
        Term(BESGATE, "AppendOutput", "append_output", Form.FLAG),
        Term(BESGATE, "WarningTime", "warning_time", Form.WHOLE),
        Term(BESGATE, "WarningSignal", "warning_signal", Form.NAME),
        Term(BESGATE, "Surroundings", "surroundings", Form.STRUCTURE),
        Term(BESGATE, "Setup", "setup", Form.TEXT, list),
        Term(BESGATE, "Pattern", "patterns", Form.NAME, list),
        Term(BESGATE, "SecretEnvironment", "secret_environment", Form.TEXT, dict),
        Term(BESGATE, "DefaultEnvironment", "default_environment", Form.TEXT, dict),
    ],
    also_read=[
        _REMARK,
        Term(POSIX, "POSIXApplication", "", Form.PROGRAM),
        Term(POSIX, "HPCProfileApplication", "", Form.PROGRAM),
    ],
)
# HPCProfileApplication has some of these children, by the same names.
PROGRAM = Section(
    "POSIXApplication",
    [
        Term(POSIX, "Executable", "executable", Form.PATH),
        Term(POSIX, "Argument", "arguments", Form.TEXT, list),
        Term(POSIX, "Input", "stdin", Form.PATH),
        Term(POSIX, "Output", "stdout", Form.PATH),
        Term(POSIX, "Error", "stderr", Form.PATH),
        Term(POSIX, "WorkingDirectory", "working_directory", Form.PATH),
        Term(POSIX, "Environment", "environment", Form.TEXT, dict),
        WALL_TIME_LIMIT,
        *LIMITS,
        Term(POSIX, "UserName", "user", Form.NAME),
        GROUP,
    ],
    also_read=[Term(POSIX, "MemoryLimit", "resources.memory_per_node", Form.WHOLE)],
)
# Its fields are those of `FileSystem`.
FILE_SYSTEM = Section(
    "FileSystem",
    [
        Term(JSDL, "FileSystemType", "kind", Form.NAME),
        Term(JSDL, "MountPoint", "mount_point", Form.PATH),
    ],
    also_read=[_REMARK],
)
_SYSTEM = Term(JSDL, "OperatingSystemName", "resources.operating_system", Form.NAME)
_VERSION = Term(JSDL, "OperatingSystemVersion", "resources.operating_system_version", Form.NAME)
_ARCHITECTURE = Term(JSDL, "CPUArchitectureName", "resources.architecture", Form.NAME)
RESOURCES = Section(
    "Resources",
    [
        Section("CandidateHosts", [Term(JSDL, "HostName", "resources.hosts", Form.NAME, list)]),
        Term(JSDL, "FileSystem", "file_systems", Form.STRUCTURE, list),
        Term(JSDL, "ExclusiveExecution", "resources.exclusive", Form.FLAG),
        Section(
            "OperatingSystem", [Section("OperatingSystemType", [_SYSTEM]), _VERSION], [_REMARK]
        ),
        Section("CPUArchitecture", [_ARCHITECTURE]),
        Term(JSDL, "IndividualCPUCount", "resources.cpus_per_node", Form.COUNT),
        Term(JSDL, "IndividualPhysicalMemory", "resources.memory_per_node", Form.ALLOWANCE),
        Term(JSDL, "IndividualDiskSpace", "resources.disk_per_node", Form.AMOUNT),
        Term(JSDL, "TotalCPUCount", "resources.cpus", Form.COUNT),
        Term(JSDL, "TotalPhysicalMemory", "resources.memory", Form.ALLOWANCE),
        Term(JSDL, "TotalDiskSpace", "resources.disk", Form.AMOUNT),
        Term(JSDL, "TotalResourceCount", "resources.nodes", Form.COUNT),
        WALL_TIME,
        Term(BESGATE, "Queue", "resources.queue", Form.NAME),
        Term(BESGATE, "QOS", "resources.qos", Form.NAME),
        Term(BESGATE, "Constraint", "resources.constraint", Form.NAME),
        Term(BESGATE, "Tasks", "resources.tasks", Form.WHOLE),
        Term(BESGATE, "TasksPerNode", "resources.tasks_per_node", Form.WHOLE),
        Term(BESGATE, "CPUsPerTask", "resources.cpus_per_task", Form.WHOLE),
        Term(BESGATE, "MemoryPerCPU", "resources.memory_per_cpu", Form.WHOLE),
        Term(BESGATE, "GPUsPerNode", "resources.gpus_per_node", Form.WHOLE),
        Term(BESGATE, "GPUType", "resources.gpu_type", Form.NAME),
        Term(BESGATE, "Priority", "resources.priority", Form.SIGNED),
        Term(BESGATE, "Licence", "resources.licences", Form.SIGNED, dict),
        Term(BESGATE, "NamedResource", "resources.named", Form.NAME, dict),
    ],
    also_read=[
        Term(JSDL, "QueueName", "resources.queue", Form.NAME),  # ARC's
        Term(JSDL, "IndividualCPUTime", "limits.cpu_time", Form.CEILING),
        Term(JSDL, "TotalCPUTime", "limits.cpu_time", Form.CEILING),
        Term(JSDL, "IndividualVirtualMemory", "limits.virtual_memory", Form.CEILING),
        Term(JSDL, "TotalVirtualMemory", "limits.virtual_memory", Form.CEILING),
    ],
)
_DEPENDENCIES = {name: name.title().replace("_", "") for name in DEPENDENCY_FIELDS}
DESCRIPTION = Section(
    "JobDescription",
    [
        IDENTIFICATION,
        APPLICATION,
        RESOURCES,
        Term(JSDL, "DataStaging", "staging", Form.STRUCTURE, list),
        Term(BESGATE, "Rerunnable", "rerunnable", Form.FLAG),
        Term(BESGATE, "AwaitUploads", "await_uploads", Form.FLAG),
        Term(BESGATE, "Backend", "backend", Form.NAME),
        Term(BESGATE, "Hold", "hold", Form.FLAG),
        Term(BESGATE, "MaxConcurrent", "max_concurrent", Form.WHOLE),
        Term(BESGATE, "TerminationTime", "termination_time", Form.TIME),
        Term(BESGATE, "NativeOption", "native", Form.TEXT, dict),  # under its `driver`
        *(Term(BESGATE, name, field, Form.SIGNED, list) for field, name in _DEPENDENCIES.items()),
        Term(BESGATE, "Parameter", "sweep", Form.STRUCTURE, dict),
        Term(BESGATE, "Substitution", "substitutions", Form.STRUCTURE, list),
    ],
)

_ELEMENT_OF = {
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


def element_names(fields: Iterable[str]) -> list[str]:
    """What JSDL calls these requirements, so that a refusal speaks the request's language."""
    return [_ELEMENT_OF.get(field, field) for field in fields]


@frozen
class _Span:
    """The whole numbers from `low` to `high`. None is an open end."""

    low: int | None
    high: int | None

    @property
    def empty(self) -> bool:
        return self.high is not None and self.high < max(self.low or 1, 1)


def choose(element: Element, form: Form) -> int | None:
    """A whole number from the union of the element's parts, or None if it asks for nothing."""
    spans = [span for span in _spans(element) if not span.empty]
    if not spans:
        raise xml.invalid(element, "allows no whole number of 1 or more")
    written = [n for span in spans for n in (span.low, span.high) if n is not None and n > 0]
    if not written:
        return None
    match form:
        case Form.COUNT:
            return min(max(span.low or 1, 1) for span in spans)
        case Form.AMOUNT:  # "at most 4 GiB" is not well served by one byte
            return min(written)
        case Form.CEILING if all(span.high is None for span in spans):
            return None
    return max(written)  # the job is killed beyond this, so it gets all that it allows


def parse_limit(element: Element, at_most: int | None = None) -> int | None:
    """The number in a RangeValue that a job is ended at: the most that it writes.

    If that is over `at_most`, it is the most up to there that the range allows, if it has any.
    """
    most = choose(element, Form.ALLOWANCE)
    if not (most and at_most and most > at_most):
        return most
    fitting = (span for span in _spans(element) if not span.empty and (span.low or 1) <= at_most)
    return max((min(span.high or at_most, at_most) for span in fitting), default=most)


def number(element: Element, value: str | None = None) -> float:
    written = xml.token(element) if value is None else value
    try:
        parsed = float(written)
    except ValueError:
        parsed = math.nan
    if math.isnan(parsed):
        raise xml.invalid(element, f"needs a number, not {written!r:.60}")
    return parsed


def _spans(element: Element) -> Iterator[_Span]:
    if not len(element):
        raise xml.invalid(element, "needs Exact, LowerBoundedRange, UpperBoundedRange or Range")
    for part in xml.children(element):
        namespace, name = xml.split(part)
        match name if namespace == JSDL else None:
            case "LowerBoundedRange":
                yield _Span(_bound(part, 1), None)
            case "UpperBoundedRange":
                yield _Span(None, _bound(part, -1))
            case "Exact":
                yield from _exact(part)
            case "Range":
                bounds = {xml.split(bound): bound for bound in xml.children(part)}
                lower, upper = (JSDL, "LowerBound"), (JSDL, "UpperBound")
                if len(part) != 2 or set(bounds) != {lower, upper}:
                    raise xml.invalid(part, "needs one LowerBound and one UpperBound")
                yield _Span(_bound(bounds[lower], 1), _bound(bounds[upper], -1))
            case _:
                raise xml.invalid(element, f"cannot hold {xml.describe(part)}")


def _exact(part: Element) -> Iterator[_Span]:
    value, epsilon = number(part), number(part, xml.attribute(part, "epsilon") or "0")
    if math.isfinite(value) and abs((nearest := max(round(value), 1)) - value) <= epsilon:
        yield _Span(nearest, nearest)


def _bound(part: Element, inward: int) -> int | None:
    """The first whole number inside the bound; `inward` is the direction of the inside."""
    value = number(part)
    if math.isinf(value):
        if value * inward > 0:
            raise xml.invalid(part, "leaves no number in the range")
        return None
    whole = math.ceil(value) if inward > 0 else math.floor(value)
    exclusive = xml.boolean(part, xml.attribute(part, "exclusiveBound") or "false")
    return whole + inward if exclusive and whole == value else whole
