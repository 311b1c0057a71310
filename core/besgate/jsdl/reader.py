"""JSDL to `Job`: which children each part of a document may have, and the walk that reads them.

Elements are read by name in any order, and none is passed over in silence.
"""

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
from attrs import frozen

from besgate.jsdl import vocabulary, xml
from besgate.jsdl import vocabulary as words
from besgate.jsdl.draft import Draft, Extensions
from besgate.jsdl.elements import read_staging, read_surroundings
from besgate.jsdl.sweep import Sweep
from besgate.jsdl.vocabulary import BESGATE, HPCPA_SPELLINGS, JSDL, POSIX, Form, Term
from besgate.jsdl.xml import Element
from besgate.model import (
    FileSystem,
    InvalidRequest,
    Job,
    Resources,
    Substitution,
    UnsupportedFeature,
    codec,
)
from besgate.model.codec import is_script, script_text

_Handler = Callable[[Draft, Element], None]
_Section = Mapping[tuple[str, str], Term | _Handler]
"""How to read each child of an element, by its namespace and name."""


def read_section(draft: Draft, parent: Element, section: _Section) -> None:
    seen = set()
    for child in xml.children(parent):
        namespace, name = xml.split(child)
        key = (POSIX if namespace in HPCPA_SPELLINGS else namespace, name)
        if (handler := section.get(key)) is None:
            _read_foreign(draft, child, parent, section)
            continue
        if key in seen and name not in _REPEATABLE:
            raise xml.invalid(child, "is given twice")
        seen.add(key)
        if isinstance(handler, Term):
            draft.set(handler.field, _value(child, handler.form), child)
        else:
            handler(draft, child)
        if system := (xml.attribute(child, "filesystemName") or "").strip():
            _anchor(draft, child, handler, system)


def _read_foreign(draft: Draft, child: Element, parent: Element, section: _Section) -> None:
    """A child that the section does not list is an extension's, or else is refused."""
    for extension in draft.extensions:
        if section is _APPLICATION and child.tag == extension.program:
            draft.extension_elements.append(child)
            return _program(draft, child)
        at_home = parent.tag == extension.program if extension.program else section is _RESOURCES
        if at_home and child.tag in extension.tags:
            return draft.extension_elements.append(child)
    return draft.refuse_element(child)


def _anchor(draft: Draft, element: Element, handler: Term | _Handler, system: str) -> None:
    """Note that the value just read is a path in this file system."""
    if isinstance(handler, Term) and handler.form is Form.PATH:
        draft.values.setdefault(place := handler.field, ".")
    elif (name := xml.local_name(element)) == "Argument":
        place = f"arguments.{len(draft.values['arguments']) - 1}"
    elif name == "Environment":
        place = f"environment.{xml.required_attribute(element, 'name')}"
    else:
        raise xml.invalid(element, "cannot have a filesystemName")
    draft.values.setdefault("relative_to", {})[place] = system
    draft.sources.setdefault("relative_to", element)


def _value(element: Element, form: Form) -> Any:
    """None stands for an empty element, which real documents use to mean nothing."""
    match form:
        case Form.TEXT:
            return xml.text(element) or None
        case Form.SCRIPT:
            return _script(element) or None
        case Form.PATH if element.get(words.XML_SPACE) == "preserve":
            return xml.text(element) or None
        case Form.NAME | Form.PATH:
            return xml.token(element) or None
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
        case _:
            return vocabulary.choose(element, form)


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


def _section(*terms: Term, handlers: Iterable[tuple[str, str, _Handler]] = ()) -> _Section:
    by_term: _Section = {(term.namespace, term.name): term for term in terms}
    return {**by_term, **{(namespace, name): handler for namespace, name, handler in handlers}}


def _inside(section: _Section) -> _Handler:
    return lambda draft, element: read_section(draft, element, section)


def _listed(field: str, read: Callable[[Element], object] = xml.text) -> _Handler:
    return lambda draft, element: draft.append(field, read(element), element)


def _remark(_: Draft, element: Element) -> None:
    """A Description of a part is for the document's readers, and asks for nothing."""


def _program(draft: Draft, element: Element) -> None:
    if draft.program is not None:
        raise xml.invalid(element, "is a second program in one Application")
    draft.program = element
    read_section(draft, element, _PROGRAM)


def _file_system(draft: Draft, element: Element) -> None:
    parts = Draft()
    read_section(parts, element, _FILE_SYSTEM)
    for name, description in parts.unsupported.items():
        draft.refuse(name, description)
    name, unique_id = xml.required_attribute(element, "name"), xml.attribute(element, "unique-id")
    try:
        system = FileSystem(name, unique_id=(unique_id or "").strip() or None, **parts.values)
    except InvalidRequest as error:
        raise xml.invalid(element, f"is not valid: {error}") from None
    draft.append("file_systems", system, element)


def _staging(draft: Draft, element: Element) -> None:
    draft.append("staging", read_staging(element, draft.refuse_element), element)


def _keyed(field: str, read: Callable[[Element], object]) -> _Handler:
    return lambda draft, element: draft.put(field, element, read)


def _sweep_values(parameter: Element) -> str | list[str]:
    if not len(parameter):
        return xml.token(parameter)
    return [xml.text(value) for value in _own_children(parameter, "Value")]


def _substitution(element: Element) -> Substitution:
    tokens = {t.get("name", ""): xml.text(t) for t in _own_children(element, "Token")}
    try:
        return Substitution(element.get("file", ""), tokens, file_system=element.get("fileSystem"))
    except InvalidRequest as error:
        raise xml.invalid(element, f"is not valid: {error}") from None


def _own_children(parent: Element, name: str) -> list[Element]:
    if any(child.tag != f"{{{BESGATE}}}{name}" for child in xml.children(parent)):
        raise xml.invalid(parent, f"can hold only {name} elements")
    return list(parent)


_REPEATABLE = {
    *("Licence", "NamedResource", "Parameter", "Substitution", *words.DEPENDENCIES.values()),
    *("JobAnnotation", "JobProject", "Label", "Setup", "Argument", "Environment"),
    *(
        "HostName",
        "NativeOption",
        "DataStaging",
        "FileSystem",
        "Pattern",
        "SecretEnvironment",
        "DefaultEnvironment",
    ),
}

_IDENTIFICATION = _section(
    *words.IDENTIFICATION,
    words.PROJECT,
    handlers=[
        (JSDL, "JobAnnotation", _listed("annotations")),
        (BESGATE, "Label", _keyed("labels", xml.text)),
    ],
)
_PROGRAM = _section(
    *(words.EXECUTABLE, *words.PATHS, words.USER, words.GROUP),
    *(words.WALL_TIME_LIMIT, words.MEMORY_LIMIT, *words.LIMITS),
    handlers=[
        (POSIX, "Argument", _listed("arguments")),
        (POSIX, "Environment", _keyed("environment", xml.text)),
    ],
)
_APPLICATION = _section(
    *words.APPLICATION,
    handlers=[
        (JSDL, "Description", _remark),
        (POSIX, "POSIXApplication", _program),
        (POSIX, "HPCProfileApplication", _program),
        (BESGATE, "Surroundings", lambda d, e: d.set("surroundings", read_surroundings(e), e)),
        (BESGATE, "Setup", _listed("setup")),
        (BESGATE, "Pattern", _listed("patterns", xml.token)),
        (BESGATE, "SecretEnvironment", _keyed("secret_environment", xml.text)),
        (BESGATE, "DefaultEnvironment", _keyed("default_environment", xml.text)),
    ],
)
_HOSTS = _section(handlers=[(JSDL, "HostName", _listed("resources.hosts", xml.token))])
_SYSTEM = _section(
    words.SYSTEM_VERSION,
    handlers=[
        (JSDL, "OperatingSystemType", _inside(_section(words.SYSTEM))),
        (JSDL, "Description", _remark),
    ],
)
_FILE_SYSTEM = _section(
    Term(JSDL, "FileSystemType", "kind", Form.NAME),
    Term(JSDL, "MountPoint", "mount_point", Form.PATH),
    handlers=[(JSDL, "Description", _remark)],
)
_RESOURCES = _section(
    *(words.EXCLUSIVE, *words.QUANTITIES, words.WALL_TIME, *words.OWN_RESOURCES),
    *words.RESOURCE_ALIASES,
    handlers=[
        (JSDL, "CandidateHosts", _inside(_HOSTS)),
        (JSDL, "FileSystem", _file_system),
        (JSDL, "OperatingSystem", _inside(_SYSTEM)),
        (JSDL, "CPUArchitecture", _inside(_section(words.ARCHITECTURE))),
        (BESGATE, "Licence", _keyed("resources.licences", xml.integer)),
        (BESGATE, "NamedResource", _keyed("resources.named", xml.token)),
    ],
)
CHANGED_RESOURCES = {**_RESOURCES, **_section(words.PROJECT)}
_DESCRIPTION = _section(
    *words.DESCRIPTION,
    handlers=[
        (JSDL, "JobIdentification", _inside(_IDENTIFICATION)),
        (JSDL, "Application", _inside(_APPLICATION)),
        (JSDL, "Resources", _inside(_RESOURCES)),
        (JSDL, "DataStaging", _staging),
        (BESGATE, "NativeOption", lambda draft, e: draft.put("native", e, under="driver")),
        (BESGATE, "Parameter", _keyed("sweep", _sweep_values)),
        (BESGATE, "Substitution", _listed("substitutions", _substitution)),
        *((BESGATE, name, _listed(f, xml.integer)) for f, name in words.DEPENDENCIES.items()),
    ],
)
DEFINITION = _section(handlers=[(JSDL, "JobDescription", _inside(_DESCRIPTION))])


@frozen
class Reading:
    """What was made of one JSDL document."""

    job: Job
    posix: bool
    """Whether the document used POSIXApplication, so that it can be given back in that form."""
    refusal: UnsupportedFeature | None
    """What the document asked for beyond the job. Admission adds its own, to name all at once."""
    sweep: Sweep | None = None
    """Set if the document is a parameter sweep. The other fields are then its first member's."""

    def members(self, extensions: Extensions) -> Iterator["Reading"]:
        assert self.sweep
        for definition, substitutions in self.sweep.members():
            yield _read_one(definition, extensions, substitutions)


def read_job(definition: Element, extensions: Extensions = ()) -> Reading:
    if xml.split(definition) != (JSDL, "JobDefinition"):
        raise InvalidRequest(
            f"expected JobDefinition in namespace {JSDL}, not {xml.describe(definition)}",
            [xml.local_name(definition)],
        )
    if (sweep := Sweep.read(definition)) is None:
        return _read_one(definition, extensions, ())
    first, substitutions = sweep.first()
    return attrs.evolve(_read_one(first, extensions, substitutions), sweep=sweep)


def _read_one(
    definition: Element, extensions: Extensions, substitutions: Sequence[Substitution]
) -> Reading:
    draft = Draft(extensions)
    read_section(draft, definition, DEFINITION)
    for substitution in substitutions:
        draft.append("substitutions", substitution, definition)
    if not draft.values.keys() & {"executable", "script", "application", "staging"}:
        raise draft.refusal() or InvalidRequest(
            f"JobDefinition on line {definition.sourceline} has no Executable: nothing to run",
            ["Executable"],
        )
    posix = draft.program is not None and xml.split(draft.program)[0] == POSIX
    return Reading(draft.job(), posix, draft.refusal())


def read_resources(element: Element) -> Resources:
    """A Resources element by itself, which says what to change in a job."""
    draft = Draft()
    draft.values["executable"] = "unused"
    read_section(draft, element, CHANGED_RESOURCES)
    job = draft.job()
    if refusal := draft.refusal():
        raise refusal
    if job != Job("unused", resources=job.resources):
        raise xml.invalid(element, "cannot change a job's file systems or its processes' limits")
    return job.resources


def read_description(
    content: bytes, charset: str | None = None, extensions: Extensions = ()
) -> Job | Reading:
    """A job from the bytes of a JSDL document, of its JSON twin, or of a script."""
    if is_script(content):
        return Job(script=script_text(content))
    if codec.is_json(content):
        return codec.load(codec.parse_json(content), Job)
    return read_job(xml.parse(content, charset), extensions)
