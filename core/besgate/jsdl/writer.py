"""`Job` to JSDL that is valid by the official schemas, and reads back as the same job."""

from collections.abc import Iterable
from operator import attrgetter

from lxml import etree

from besgate.jsdl import vocabulary as words
from besgate.jsdl.reader import Extensions
from besgate.jsdl.staging import write_staging
from besgate.jsdl.vocabulary import BESGATE, HPCPA, JSDL, POSIX, Form, Term
from besgate.jsdl.xml import Element, add
from besgate.model import FileSystem, Job, Limits

_PREFIXES = {"jsdl": JSDL, "posix": POSIX, "hpcpa": HPCPA, "besgate": BESGATE}
_NO_LIMITS = Limits()


def write_job(job: Job, *, posix: bool = False, extensions: Extensions = ()) -> Element:
    """The JobDefinition. It uses HPCProfileApplication unless told, or forced, to use POSIX's."""
    posix = posix or job.limits != _NO_LIMITS or job.group is not None or bool(job.relative_to)
    definition = etree.Element(f"{{{JSDL}}}JobDefinition", nsmap=_PREFIXES)
    description = add(definition, f"{{{JSDL}}}JobDescription")
    _identification(add(description, f"{{{JSDL}}}JobIdentification"), job)
    _application(add(description, f"{{{JSDL}}}Application"), job, posix)
    _resources(resources := add(description, f"{{{JSDL}}}Resources"), job, posix)
    for extension in extensions:
        if extension.name in job.extensions:
            resources.extend(extension.write(extension.value(job)))
    for empty in [part for part in description if not len(part)]:
        description.remove(empty)
    for entry in job.staging:
        write_staging(description, entry)
    _terms(description, job, words.DESCRIPTION)
    for driver, options in job.native.items():
        for name, value in options.items():
            add(description, f"{{{BESGATE}}}NativeOption", value, driver=driver, name=name)
    return definition


def _terms(parent: Element, job: Job, terms: Iterable[Term], namespace: str | None = None) -> None:
    for term in terms:
        value = attrgetter(term.field)(job)
        if value is None or value is False:
            continue
        tag = f"{{{namespace or term.namespace}}}{term.name}"
        if term.form in (Form.COUNT, Form.AMOUNT, Form.ALLOWANCE):
            add(add(parent, tag), f"{{{JSDL}}}Exact", value)
        elif term.form is Form.PATH:
            spacing = {words.XML_SPACE: "preserve"} if value != value.strip() else {}
            add(parent, tag, value, **spacing, **_anchor(job, term.field))
        else:
            add(parent, tag, value)


def _anchor(job: Job, place: str) -> dict[str, str]:
    return {"filesystemName": job.relative_to[place]} if place in job.relative_to else {}


def _identification(parent: Element, job: Job) -> None:
    _terms(parent, job, words.IDENTIFICATION)
    for annotation in job.annotations:
        add(parent, f"{{{JSDL}}}JobAnnotation", annotation)
    _terms(parent, job, [words.PROJECT])
    for name, value in job.labels.items():
        add(parent, f"{{{BESGATE}}}Label", value, name=name)


def _application(parent: Element, job: Job, posix: bool) -> None:
    _terms(parent, job, words.APPLICATION)
    for line in job.setup:
        add(parent, f"{{{BESGATE}}}Setup", line)
    namespace, kind = (POSIX, "POSIXApplication") if posix else (HPCPA, "HPCProfileApplication")
    program = add(parent, f"{{{namespace}}}{kind}")
    _terms(program, job, [words.EXECUTABLE], namespace)
    for index, argument in enumerate(job.arguments):
        add(program, f"{{{namespace}}}Argument", argument, **_anchor(job, f"arguments.{index}"))
    _terms(program, job, words.PATHS, namespace)
    for name, value in job.environment.items():
        anchor = _anchor(job, f"environment.{name}")
        add(program, f"{{{namespace}}}Environment", value, name=name, **anchor)
    if posix:
        _terms(program, job, [words.WALL_TIME_LIMIT, *words.LIMITS])
    _terms(program, job, [words.USER, words.GROUP], namespace)
    if not len(program):  # a job that only copies files
        parent.remove(program)


def _resources(parent: Element, job: Job, posix: bool) -> None:
    wanted = job.resources
    if wanted.hosts:
        hosts = add(parent, f"{{{JSDL}}}CandidateHosts")
        for host in wanted.hosts:
            add(hosts, f"{{{JSDL}}}HostName", host)
    for file_system in job.file_systems:
        _file_system(add(parent, f"{{{JSDL}}}FileSystem", name=file_system.name), file_system)
    _terms(parent, job, [words.EXCLUSIVE])
    if wanted.operating_system or wanted.operating_system_version:
        system = add(parent, f"{{{JSDL}}}OperatingSystem")
        if wanted.operating_system:
            _terms(add(system, f"{{{JSDL}}}OperatingSystemType"), job, [words.SYSTEM])
        _terms(system, job, [words.SYSTEM_VERSION])
    if wanted.architecture:
        _terms(add(parent, f"{{{JSDL}}}CPUArchitecture"), job, [words.ARCHITECTURE])
    _terms(parent, job, words.QUANTITIES)
    if not posix:
        _terms(parent, job, [words.WALL_TIME])
    _terms(parent, job, words.OWN_RESOURCES)


def _file_system(element: Element, system: FileSystem) -> None:
    if system.unique_id:
        element.set(words.UNIQUE_ID, system.unique_id)
    for name, text in (("FileSystemType", system.kind), ("MountPoint", system.mount_point)):
        if text:
            add(element, f"{{{JSDL}}}{name}", text)
