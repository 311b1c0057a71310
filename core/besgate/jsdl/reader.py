"""JSDL to `Job`: the walk that reads a document by the tables of `vocabulary`.

Elements are read by name in any order, and none is passed over in silence.
"""

import base64
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping

import attrs
from attrs import frozen

from besgate.jsdl import elements, vocabulary, xml
from besgate.jsdl.draft import Draft, Extensions
from besgate.jsdl.vocabulary import (
    APPLICATION,
    JSDL,
    POSIX,
    PROJECT,
    RESOURCES,
    Form,
    Section,
    Term,
)
from besgate.jsdl.xml import Element
from besgate.model import FileSystem, InvalidRequest, Job, Resources, UnsupportedFeature, codec

_DEFINITION = Section("JobDefinition", [vocabulary.DESCRIPTION])
_CHANGED_RESOURCES = attrs.evolve(RESOURCES, parts=[*RESOURCES.parts, PROJECT])


def _read_section(draft: Draft, parent: Element, section: Section) -> None:
    seen = set()
    for child in xml.children(parent):
        namespace, name = xml.split(child)
        key = (POSIX if namespace in vocabulary.HPCPA_SPELLINGS else namespace, name)
        if (part := section.by_name.get(key)) is None:
            _read_foreign(draft, child, parent, section)
            continue
        # JSDL allows several projects. They must agree.
        if key in seen and not (isinstance(part, Term) and (part.many or part is PROJECT)):
            raise xml.invalid(child, "is given twice")
        seen.add(key)
        if isinstance(part, Section):
            _read_section(draft, child, part)
        elif part.form is Form.PROGRAM:
            _read_program(draft, child)
        elif part.form is not Form.REMARK:
            keep = draft.put if part.many is dict else draft.append if part.many else draft.set
            keep(part.field, _value(draft, child, part), child)
        if system := (xml.attribute(child, "filesystemName") or "").strip():
            _anchor(draft, child, part, system)


def _read_foreign(draft: Draft, child: Element, parent: Element, section: Section) -> None:
    """A child that the section does not list is an extension's, or else is refused."""
    for extension in draft.extensions:
        if section is APPLICATION and child.tag == extension.program:
            draft.extension_elements.append(child)
            return _read_program(draft, child)
        at_home = parent.tag == extension.program if extension.program else section is RESOURCES
        if at_home and child.tag in extension.tags:
            return draft.extension_elements.append(child)
    return draft.refuse_element(child)


def _read_program(draft: Draft, element: Element) -> None:
    if draft.program is not None:
        raise xml.invalid(element, "is a second program in one Application")
    draft.program = element
    _read_section(draft, element, vocabulary.PROGRAM)


def _anchor(draft: Draft, element: Element, part: Term | Section, system: str) -> None:
    """Note that the value just read is a path in this file system."""
    if isinstance(part, Term) and part.form is Form.PATH:
        draft.values.setdefault(place := part.field, ".")
    elif part.name == "Argument":
        place = f"arguments.{len(draft.values['arguments']) - 1}"
    elif part.name == "Environment":
        place = f"environment.{xml.required_attribute(element, 'name')}"
    else:
        raise xml.invalid(element, "cannot have a filesystemName")
    draft.values.setdefault("relative_to", {})[place] = system
    draft.sources.setdefault("relative_to", element)


def _value(draft: Draft, element: Element, term: Term) -> object:
    match term.form:
        case Form.TEXT:
            return xml.text(element)
        case Form.SCRIPT:
            return _script(element)
        case Form.PATH if element.get(vocabulary.XML_SPACE) == "preserve":
            return xml.text(element)
        case Form.NAME | Form.PATH:
            return xml.token(element)
        case Form.FLAG:
            return xml.boolean(element)
        case Form.SIGNED:
            return xml.integer(element)
        case Form.TIME:
            return xml.moment(element)
        case Form.WHOLE:
            if not (number := vocabulary.number(element)).is_integer():
                raise xml.invalid(element, f"needs a whole number, not {number}")
            return int(number)
        case Form.STRUCTURE:
            return _STRUCTURES[term.field](draft, element)
        case _:
            return vocabulary.choose(element, term.form)


def _script(element: Element) -> str:
    text = xml.text(element)
    if (encoding := xml.attribute(element, "encoding")) is None:
        return text
    if encoding != "base64":
        raise xml.invalid(element, f"can have the encoding base64, but not {encoding!r:.60}")
    try:
        content = base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise xml.invalid(element, "is not base64") from None
    return content.decode(errors="surrogateescape")


def _file_system(draft: Draft, element: Element) -> FileSystem:
    parts = Draft()
    _read_section(parts, element, vocabulary.FILE_SYSTEM)
    for name, description in parts.unsupported.items():
        draft.refuse(name, description)
    name, unique_id = xml.required_attribute(element, "name"), xml.attribute(element, "unique-id")
    with xml.blaming(element):
        return FileSystem(name, unique_id=(unique_id or "").strip() or None, **parts.values)


_STRUCTURES: Mapping[str, Callable[[Draft, Element], object]] = {
    "file_systems": _file_system,
    "staging": lambda draft, element: elements.read_staging(element, draft.refuse_element),
    "surroundings": lambda _, element: elements.read_surroundings(element),
    "sweep": lambda _, element: elements.read_parameter(element),
    "substitutions": lambda _, element: elements.read_substitution(element),
}


class Sweep(ABC):
    """A JSDL document that stands for many jobs."""

    size: int
    """How many. It is checked against the site's limit before any but the first is asked for."""
    fingerprint: object
    """Plain JSON data that, with the first member, tells a repeated request from another."""

    @abstractmethod
    def members(self) -> Iterator[Element]:
        """Each one's JobDefinition, which need hold only until the next is asked for."""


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
    """Set if the document is a parameter sweep. The other fields are then its first member's."""
    document: Element | None = None
    """With a `sweep`, the whole of it."""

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
    if xml.split(definition) != (JSDL, "JobDefinition"):
        raise InvalidRequest(
            f"expected JobDefinition in namespace {JSDL}, not {xml.describe(definition)}",
            [xml.local_name(definition)],
        )
    if sweep := sweep_of(definition):
        first = read_job(next(sweep.members()), extensions)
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
