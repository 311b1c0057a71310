"""`Job` to JSDL that is valid by the official schemas, and reads back as the same job."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

from lxml import etree

from besgate.jsdl import vocabulary
from besgate.jsdl.forms import BESGATE, JSDL
from besgate.jsdl.reader import Extensions
from besgate.jsdl.vocabulary import HPCPA, POSIX, Section, Term
from besgate.jsdl.xml import Element, add
from besgate.model import Job, Limits

_PREFIXES = {"jsdl": JSDL, "posix": POSIX, "hpcpa": HPCPA, "besgate": BESGATE}
_NO_LIMITS = Limits()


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
            elif part is not unused:
                _term(parent, job, part, namespace if part.namespace == POSIX else part.namespace)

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


def _term(parent: Element, job: Job, term: Term, namespace: str) -> None:
    for place, value, attributes in _occurrences(term, attrgetter(term.field)(job)):
        term.form.write(element := add(parent, f"{{{namespace}}}{term.name}", **attributes), value)
        if place in job.relative_to:
            element.set("filesystemName", job.relative_to[place])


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
    elif value is not None and value is not False:
        yield term.field, value, {}
