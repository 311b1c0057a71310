"""JSDL's SPMDApplication and its JSON twin, and how their counts relate to a job's resources."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from attrs import field, frozen
from attrs.validators import gt, optional
from lxml import etree

from besgate.backend import round_up
from besgate.hookspecs import Element, JobExtension, invalid_element, parse_text
from besgate.model import Job, Resources, UnsupportedFeature
from besgate_launch.elements import by_name

NAMESPACE = "http://schemas.ogf.org/jsdl/2007/02/jsdl-spmd"
ELEMENTS = {
    "processes": "NumberOfProcesses",
    "processes_per_host": "ProcessesPerHost",
    "threads_per_process": "ThreadsPerProcess",
    "variation": "SPMDVariation",
}
"""By field, in the schema's order."""

_STANDARD_VARIATIONS = "http://www.ogf.org/jsdl/2007/02/jsdl-spmd/"
_NIL = "{http://www.w3.org/2001/XMLSchema-instance}nil"
# The counts that can be nil: the attribute that then asks for the CPUs' number, and its field.
_FROM_CPUS = {
    "processes": ("actualtotalcpucount", "processes_from_cpus"),
    "threads_per_process": ("actualindividualcpucount", "threads_from_cpus"),
}
_THREADS = "OMP_NUM_THREADS"


def short_name(variation: str) -> str:
    """A variation that is not the standard's keeps its URI."""
    return variation.removeprefix(_STANDARD_VARIATIONS)


def uri(variation: str) -> str:
    return variation if ":" in variation else _STANDARD_VARIATIONS + variation


@frozen(kw_only=True)
class Spmd:
    variation: str = field(converter=short_name)
    processes: int | None = field(default=None, validator=optional(gt(0)))
    processes_per_host: int | None = field(default=None, validator=optional(gt(0)))
    threads_per_process: int | None = field(default=None, validator=optional(gt(0)))
    processes_from_cpus: bool = False
    threads_from_cpus: bool = False

    def __attrs_post_init__(self) -> None:
        for count, (_, flag) in _FROM_CPUS.items():
            if getattr(self, count) and getattr(self, flag):
                raise ValueError(f"{count} cannot be combined with {flag}")


class SpmdExtension(JobExtension[Spmd]):
    name = "spmd"
    value_class = Spmd
    program = f"{{{NAMESPACE}}}SPMDApplication"
    tags = frozenset(f"{{{NAMESPACE}}}{name}" for name in ELEMENTS.values())

    def read(self, elements: Sequence[Element], job: Job) -> Job:
        application, children = elements[0], by_name(elements[1:])
        if ELEMENTS["variation"] not in children:
            raise invalid_element(application, "needs an SPMDVariation")
        values: dict[str, Any] = {}
        for name, tag in ELEMENTS.items():
            if (child := children.get(tag)) is not None:
                values |= {name: parse_text(child)} if name == "variation" else _count(name, child)
        return self.attach(job, Spmd(**values))

    def write(self, value: Spmd) -> Iterator[Element]:
        for name, tag in ELEMENTS.items():
            element = etree.Element(f"{{{NAMESPACE}}}{tag}", nsmap={"spmd": NAMESPACE})
            attribute, flag = _FROM_CPUS.get(name, ("", ""))
            if content := getattr(value, name):
                element.text = uri(content) if name == "variation" else str(content)
                yield element
            elif flag and getattr(value, flag):
                element.attrib.update({_NIL: "true", attribute: "true"})
                yield element


def _count(name: str, element: Element) -> dict[str, int | bool]:
    """UNICORE leaves out xsi:nil, and writes the attribute in camel case."""
    text = parse_text(element)
    if name in _FROM_CPUS:
        attribute, flag = _FROM_CPUS[name]
        said = next((v.strip() for k, v in element.items() if k.lower() == attribute), "false")
        if said not in ("true", "1", "false", "0"):
            raise invalid_element(element, f"needs true or false in {attribute}, not {said!r:.60}")
        from_cpus = said in ("true", "1")
        if not text:
            return {flag: from_cpus}
        if from_cpus:
            raise invalid_element(element, f"cannot have both a number and {attribute}")
    if not (re.fullmatch(r"\+?[0-9]{1,15}", text) and int(text)):
        raise invalid_element(element, f"needs a whole number above 0, not {text!r:.60}")
    return {name: int(text)}


def with_counts(job: Job, spmd: Spmd) -> Job:
    """The job, asking for what its processes need. Doing this again changes nothing."""
    resources = _with_processes(job.resources, spmd)
    if spmd.processes_per_host:
        resources = _with_hosts(resources, spmd)
    if spmd.processes_from_cpus and resources.total_cpus != resources.tasks:
        counts = {"tasks", "cpus", "cpus_per_node", "cpus_per_task"} & job.resources.requested()
        message = f"{resources.tasks} processes are not one for each of {resources.total_cpus} CPUs"
        raise UnsupportedFeature(message, [ELEMENTS["processes"], *sorted(counts)])
    environment = dict(job.environment)
    threads = _threads(resources, spmd)
    given = job.secret_environment.get(_THREADS, str(threads))
    if threads and environment.setdefault(_THREADS, given) != str(threads):
        message = f"each process has {threads} threads, but {_THREADS} is set to something else"
        raise UnsupportedFeature(message, [ELEMENTS["threads_per_process"], "environment"])
    return job.changed(resources=resources, environment=environment)


def for_launcher(job: Job, spmd: Spmd) -> dict[str, int | None]:
    """The values of a launcher's placeholders."""
    resources = with_counts(job, spmd).resources  # a later plugin may have contradicted them
    return {
        "processes": resources.tasks,
        "cpus_per_process": _cpus_per_process(resources, spmd),
        "threads_per_process": _threads(resources, spmd) or 1,
        "processes_per_host": _per_host(resources, spmd),
        "nodes": resources.nodes,
    }


def _with_processes(resources: Resources, spmd: Spmd) -> Resources:
    if spmd.threads_per_process and not spmd.processes_from_cpus:
        resources = _set(resources, "threads_per_process", cpus_per_task=spmd.threads_per_process)
    processes = spmd.processes or resources.tasks or _room(resources, spmd.processes_per_host)
    return _set(resources, "processes", tasks=processes)


def _room(resources: Resources, per_host: int | None) -> int:
    """The number of processes that the job's resources have room for."""
    nodes, each = resources.nodes or 1, resources.cpus_per_task or 1
    if resources.cpus and not (resources.nodes and per_host):
        return resources.cpus // each
    return nodes * (per_host or (resources.cpus_per_node or 0) // each or 1)


def _with_hosts(resources: Resources, spmd: Spmd) -> Resources:
    per_host = _per_host(resources, spmd)
    nodes = round_up(resources.tasks or 1, per_host)
    # Told only of nodes and tasks, Slurm fills the first node and gives the last a single CPU.
    cpus = max(per_host * _cpus_per_process(resources, spmd), resources.cpus_per_node or 0)
    return _set(resources, "processes_per_host", nodes=nodes, cpus_per_node=cpus)


def _set(resources: Resources, cause: str, **needed: Any) -> Resources:
    for name, count in needed.items():
        if (asked := getattr(resources, name)) not in (None, count):
            message = f"the job's {cause} makes {name} {count}, but it asks for {asked}"
            raise UnsupportedFeature(message, [ELEMENTS[cause], name])
    return attrs.evolve(resources, **needed)


def _per_host(resources: Resources, spmd: Spmd) -> int:
    """The most processes on one host."""
    processes = resources.tasks or 1
    return min(processes, spmd.processes_per_host or round_up(processes, resources.nodes or 1))


def _cpus_per_process(resources: Resources, spmd: Spmd) -> int:
    of_job = (resources.cpus or 0) // (resources.tasks or 1)
    of_host = (resources.cpus_per_node or 0) // _per_host(resources, spmd)
    return resources.cpus_per_task or of_job or of_host or 1


def _threads(resources: Resources, spmd: Spmd) -> int | None:
    if not spmd.threads_from_cpus:
        return spmd.threads_per_process
    if resources.cpus_per_node:
        return resources.cpus_per_node
    if resources.nodes or resources.tasks == 1:
        return resources.total_cpus // (resources.nodes or 1)
    message = "the CPUs on each host are not known: give processes_per_host, nodes or cpus_per_node"
    raise UnsupportedFeature(message, [ELEMENTS["threads_per_process"]])
