"""JSDL to `Job` and back: the two walks over a document, by the tables of `vocabulary`.

Elements are read by name in any order, and none is passed over in silence. What is written is
valid by the official schemas, and reads back as the same job.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, Generic, TypeVar

import attrs
from attrs import frozen
from lxml import etree

from besgate.jsdl import forms, vocabulary, xml
from besgate.jsdl.forms import BESGATE, JSDL
from besgate.jsdl.vocabulary import APPLICATION, HPCPA, POSIX, PROJECT, RESOURCES, Section, Term
from besgate.jsdl.xml import Element, add
from besgate.model import InvalidRequest, Job, Limits, Resources, UnsupportedFeature, codec

T = TypeVar("T")
_MAX_NAMED = 20
_PREFIXES = {"jsdl": JSDL, "posix": POSIX, "hpcpa": HPCPA, "besgate": BESGATE}
_NO_LIMITS, _field = Limits(), cache(attrgetter)
_NOTHING: tuple[object, ...] = (None, (), {})
_PARTS: dict[str, Any] = {"resources": Resources, "limits": Limits}
_DEFINITION = Section("JobDefinition", [vocabulary.DESCRIPTION])
_CHANGED_RESOURCES = attrs.evolve(RESOURCES, parts=[*RESOURCES.parts, PROJECT])


class JobExtension(ABC, Generic[T]):
    """More children for JSDL's Resources, or another kind of program, and their JSON twin under
    `Job.extensions`."""

    name: str
    """Its key in `Job.extensions`."""
    value_class: type[T]
    """An attrs class. A job's JSON is checked against it."""
    tags: Collection[str]
    """The elements that it reads, each as `{namespace}name`."""
    program: str | None = None
    """An element that stands in place of POSIXApplication, and has that one's children too. The
    `tags` are then its other children, and `read` is given the element itself first."""

    @abstractmethod
    def read(self, elements: Sequence[Element], job: Job) -> Job:
        """The job with what these elements say, in its own fields or through `attach`."""

    @abstractmethod
    def write(self, value: T) -> Iterable[Element]:
        """Elements that `read` would make this value of."""

    def backend(self, value: T) -> str | None:
        """The one backend that this value makes sense on, if so. A job that names no backend then
        goes there, as if it had named it."""
        return None

    def value(self, job: Job) -> T:
        """The job's value. It has the class's defaults if the job has none."""
        data: Any = job.extensions.get(self.name, {})
        return codec.load(data, self.value_class, path=f"extensions.{self.name}")

    def attach(self, job: Job, value: T) -> Job:
        """The job with this value."""
        extensions = {**job.extensions, self.name: codec.dump(value, defaults=False)}
        return attrs.evolve(job, extensions={k: data for k, data in extensions.items() if data})


Extensions = Sequence[JobExtension[Any]]


class Draft:
    """A field is named as in `Term.field`. Its element is kept so that errors can give a line."""

    def __init__(self, extensions: Extensions = ()) -> None:
        self.extensions = extensions
        self.extension_elements: list[Element] = []
        self.values: dict[str, Any] = {}
        self.sources: dict[str, Element] = {}
        self.unsupported: dict[str, str] = {}
        self.program: Element | None = None
        """POSIXApplication, or the element that stands in its place."""

    def refuse(self, element: Element) -> None:
        if len(self.unsupported) < _MAX_NAMED:
            description = f"{xml.describe(element)} on line {element.sourceline}"
            self.unsupported.setdefault(xml.local_name(element), description)

    def keep(self, term: Term, source: Element) -> None:
        field, value = term.field, term.form.read(source, self.refuse)
        if term.many is list:
            self.values.setdefault(field, []).append(value)
        elif term.many is dict:
            entries = self.values.setdefault(field, {})
            if field == "native":
                entries = entries.setdefault(xml.required_attribute(source, "driver"), {})
            if entries.setdefault(name := xml.required_attribute(source, "name"), value) != value:
                raise xml.invalid(source, f"gives {name!r:.60} a second value")
        elif value in (None, ""):  # real documents use an empty element to mean nothing
            return
        elif (earlier := self.values.setdefault(field, value)) != value:
            self.values[field] = self._reconcile(field, earlier, value, source)
        self.sources.setdefault(field, source)

    def _reconcile(self, field: str, earlier: Any, later: Any, source: Element) -> Any:
        if field.startswith("limits.") or field == "resources.wall_time":
            return min(earlier, later)
        if field == "resources.memory_per_node":
            # The scheduler has one figure for what is needed and for what may be used.
            if (later < earlier) == (xml.local_name(source) == "MemoryLimit"):
                self.unsupported["MemoryLimit"] = "a MemoryLimit below IndividualPhysicalMemory"
            return max(earlier, later)
        other = self.sources[field]
        raise xml.invalid(source, f"contradicts {xml.local_name(other)} on line {other.sourceline}")

    def refusal(self) -> UnsupportedFeature | None:
        message = f"not supported: {'; '.join(self.unsupported.values())}"
        return UnsupportedFeature(message, self.unsupported) if self.unsupported else None

    def job(self) -> Job:
        """The job, with what its extensions read from their elements."""
        groups: dict[str, dict[str, Any]] = {"": {}, "resources": {}, "limits": {}}
        for path, value in self.values.items():
            group, _, field = path.rpartition(".")
            groups[group][field] = value
        try:
            parts = {name: kind(**groups[name]) for name, kind in _PARTS.items() if groups[name]}
            job = Job(**groups[""], **parts)
        except InvalidRequest as error:
            for path, source in self.sources.items():
                if path.rpartition(".")[2] in error.names:
                    raise xml.invalid(source, f"is not valid: {error}") from None
            raise
        for extension in self.extensions if self.extension_elements else ():
            tags = (*extension.tags, extension.program)
            if own := [element for element in self.extension_elements if element.tag in tags]:
                job = extension.read(own, job)
        return job


def _read_section(draft: Draft, parent: Element, section: Section) -> None:
    if section.namespace == POSIX:
        if draft.program is not None:
            raise xml.invalid(parent, "is a second program in one Application")
        draft.program = parent
    seen = set()
    for child in xml.children(parent):
        if (part := section.by_tag.get(child.tag)) is None:
            _read_foreign(draft, child, parent, section)
            continue
        # JSDL allows several projects. They must agree.
        if part.name in seen and not (isinstance(part, Term) and (part.many or part is PROJECT)):
            raise xml.invalid(child, "is given twice")
        seen.add(part.name)
        if isinstance(part, Section):
            _read_section(draft, child, part)
        else:
            draft.keep(part, child)
        if child.keys() and (system := (xml.attribute(child, "filesystemName") or "").strip()):
            _anchor(draft, child, part, system)


def _read_foreign(draft: Draft, child: Element, parent: Element, section: Section) -> None:
    """A child that the section does not list is an extension's, or else is refused."""
    for extension in draft.extensions:
        if section is APPLICATION and child.tag == extension.program:
            draft.extension_elements.append(child)
            return _read_section(draft, child, vocabulary.PROGRAM)
        at_home = parent.tag == extension.program if extension.program else section is RESOURCES
        if at_home and child.tag in extension.tags:
            return draft.extension_elements.append(child)
    return draft.refuse(child)


def _anchor(draft: Draft, element: Element, part: Term | Section, system: str) -> None:
    """Note that the value just read is a path in this file system."""
    if isinstance(part, Term) and part.form is forms.PATH:
        draft.values.setdefault(place := part.field, ".")
    elif part.name == "Argument":
        place = f"arguments.{len(draft.values['arguments']) - 1}"
    elif part.name == "Environment":
        place = f"environment.{xml.required_attribute(element, 'name')}"
    else:
        raise xml.invalid(element, "cannot have a filesystemName")
    draft.values.setdefault("relative_to", {})[place] = system
    draft.sources.setdefault("relative_to", element)


class Sweep(ABC):
    """A request that stands for many jobs."""

    size: int
    """How many. It is checked against the site's limit before any but the first is asked for."""
    fingerprint: object = None
    """For a document: JSON data that, with the first member, tells a repeat from another."""

    @abstractmethod
    def members(self) -> Iterator[Job | Element]:
        """Each as a job, or as a JobDefinition that need hold only until the next is asked for."""


@frozen
class Reading:
    """What was made of one document."""

    job: Job
    is_jsdl: bool = False
    posix: bool = False
    """Whether the document used POSIXApplication, so that it can be given back in that form."""
    refusal: UnsupportedFeature | None = None
    """What the document asked for beyond the job. Admission adds its own, to name all at once."""
    sweep: Sweep | None = None
    document: Element | None = None
    """If the `sweep` is in its JSDL, all of that. The other fields are then its first member's."""

    def with_job(self, job: Job) -> "Reading":
        return attrs.evolve(self, job=job)

    def bound_for(self, backend: str | None) -> "Reading":
        """With that backend, unless it names one itself."""
        if self.job.backend or not backend:
            return self
        return self.with_job(attrs.evolve(self.job, backend=backend))


def read_job(
    definition: Element,
    extensions: Extensions = (),
    sweep_of: Callable[[Element], Sweep | None] = lambda _: None,
) -> Reading:
    """Read a JobDefinition. The answer has its `job`, and a `refusal` if more was asked for."""
    if xml.split(definition) != (JSDL, "JobDefinition"):
        raise InvalidRequest(
            f"expected JobDefinition in namespace {JSDL}, not {xml.describe(definition)}",
            [xml.local_name(definition)],
        )
    if sweep := sweep_of(definition):
        member = next(sweep.members())
        first = Reading(member, True) if isinstance(member, Job) else read_job(member, extensions)
        return attrs.evolve(first, sweep=sweep, document=definition)
    draft = Draft(extensions)
    _read_section(draft, definition, _DEFINITION)
    if not draft.values.keys() & {"executable", "script", "application", "staging"}:
        raise draft.refusal() or InvalidRequest(
            f"JobDefinition on line {definition.sourceline} has no Executable: nothing to run",
            ["Executable"],
        )
    posix = draft.program is not None and xml.split(draft.program)[0] == POSIX
    return Reading(draft.job(), True, posix, draft.refusal())


def read_resources(element: Element) -> Resources:
    """A Resources element by itself, which says what to change in a job."""
    draft = Draft()
    draft.values["executable"] = "unused"
    _read_section(draft, element, _CHANGED_RESOURCES)
    job = draft.job()
    if refusal := draft.refusal():
        raise refusal
    if job != Job("unused", resources=job.resources):
        raise xml.invalid(element, "cannot change a job's file systems or its processes' limits")
    return job.resources


def read_description(
    content: bytes,
    charset: str | None = None,
    extensions: Extensions = (),
    sweep_of: Callable[[Element], Sweep | None] = lambda _: None,
) -> Reading:
    """A job from the bytes of a JSDL document, of its JSON twin, or of a script."""
    if codec.is_script(content):
        return Reading(job=Job(script=codec.script_text(content)))
    if codec.is_json(content):
        return Reading(job=codec.load(codec.parse_json(content), Job))
    return read_job(xml.parse(content, charset), extensions, sweep_of)


def write_job(job: Job, *, posix: bool = False, extensions: Extensions = ()) -> Element:
    """The JobDefinition. It uses HPCProfileApplication unless told, or forced, to use POSIX's."""
    posix = posix or job.limits != _NO_LIMITS or job.group is not None or bool(job.relative_to)
    used = [extension for extension in extensions if extension.name in job.extensions]
    kind = next((extension.program for extension in used if extension.program), None)
    namespace = POSIX if posix or kind else HPCPA
    standard = "POSIXApplication" if posix else "HPCProfileApplication"
    # SPMD's schema has no place for these but among the foreign elements at its end.
    last = [*vocabulary.LIMITS, vocabulary.GROUP] if kind else []
    # Only POSIXApplication has a place for the wall time.
    unused = vocabulary.WALL_TIME if posix and not kind else vocabulary.WALL_TIME_LIMIT

    def write(parent: Element, parts: Iterable[Term | Section]) -> None:
        for part in parts:
            if isinstance(part, Section):
                write(section := add(parent, f"{{{JSDL}}}{part.name}"), part.parts)
                if not len(section) and parent is not description:  # those may yet get children
                    parent.remove(section)
            elif (own := _field(part.field)(job)) not in _NOTHING and part is not unused:
                tag = f"{{{namespace if part.namespace == POSIX else part.namespace}}}{part.name}"
                for place, value, attributes in _occurrences(part, own):
                    part.form.write(element := add(parent, tag, **attributes), value)
                    if place in job.relative_to:
                        element.set("filesystemName", job.relative_to[place])

    definition = etree.Element(f"{{{JSDL}}}JobDefinition", nsmap=_PREFIXES)
    description = add(definition, f"{{{JSDL}}}JobDescription")
    write(description, vocabulary.DESCRIPTION.parts)
    _, application, resources = sections = description[:3]
    program = add(application, kind or f"{{{namespace}}}{standard}")
    write(program, (part for part in vocabulary.PROGRAM.parts if part not in last))
    for extension in used:
        (program if extension.program else resources).extend(extension.write(extension.value(job)))
    write(program, last)
    if not (len(program) or kind):  # a job that only copies files
        application.remove(program)
    for empty in [section for section in sections if not len(section)]:
        description.remove(empty)
    return definition


def _occurrences(term: Term, value: Any) -> Iterator[tuple[str, Any, dict[str, str]]]:
    """For each element to write: its place as `Job.relative_to` names it, its value, and its
    attributes."""
    if term.field == "native":
        for driver, options in value.items():
            yield from (("", v, {"driver": driver, "name": name}) for name, v in options.items())
    elif term.many is dict:
        yield from ((f"{term.field}.{name}", each, {"name": name}) for name, each in value.items())
    elif term.many is list:
        yield from ((f"{term.field}.{index}", each, {}) for index, each in enumerate(value))
    elif value is not False:
        yield term.field, value, {}


def element_names(fields: Iterable[str]) -> list[str]:
    """What JSDL calls these requirements, so that a refusal speaks the request's language."""
    return [vocabulary.ELEMENT_OF.get(field, field) for field in fields]
