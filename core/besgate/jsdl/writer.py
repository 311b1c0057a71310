"""`Job` to JSDL that is valid by the official schemas, and reads back as the same job."""

import base64
from collections.abc import Iterable
from operator import attrgetter

from lxml import etree

from besgate.jsdl import vocabulary as words
from besgate.jsdl.draft import Extensions
from besgate.jsdl.elements import write_staging, write_surroundings
from besgate.jsdl.vocabulary import BESGATE, HPCPA, JSDL, POSIX, Form, Term
from besgate.jsdl.xml import Element, add
from besgate.model import FileSystem, Job, Limits, printable
from besgate.model.codec import script_bytes

_PREFIXES = {"jsdl": JSDL, "posix": POSIX, "hpcpa": HPCPA, "besgate": BESGATE}
_NO_LIMITS = Limits()


def write_job(job: Job, *, posix: bool = False, extensions: Extensions = ()) -> Element:
    """The JobDefinition. It uses HPCProfileApplication unless told, or forced, to use POSIX's."""
    posix = posix or job.limits != _NO_LIMITS or job.group is not None or bool(job.relative_to)
    definition = etree.Element(f"{{{JSDL}}}JobDefinition", nsmap=_PREFIXES)
    description = add(definition, f"{{{JSDL}}}JobDescription")
    _identification(add(description, f"{{{JSDL}}}JobIdentification"), job)
    used = [extension for extension in extensions if extension.name in job.extensions]
    kind = next((extension.program for extension in used if extension.program), None)
    application = add(description, f"{{{JSDL}}}Application")
    _application(application, job, posix, kind)
    _resources(resources := add(description, f"{{{JSDL}}}Resources"), job, posix and not kind)
    for extension in used:
        parent = application[-1] if extension.program else resources
        parent.extend(extension.write(extension.value(job)))
    if kind:  # SPMD's schema has no place for these but among the foreign elements at its end
        _terms(application[-1], job, [*words.LIMITS, words.GROUP])
    for empty in [part for part in description if not len(part)]:
        description.remove(empty)
    for entry in job.staging:
        write_staging(description, entry)
    _terms(description, job, words.DESCRIPTION)
    for driver, options in job.native.items():
        for name, value in options.items():
            add(description, f"{{{BESGATE}}}NativeOption", value, driver=driver, name=name)
    for field, name in words.DEPENDENCIES.items():
        for job_id in getattr(job, field):
            add(description, f"{{{BESGATE}}}{name}", job_id)
    _sweep(description, job)
    return definition


def _sweep(parent: Element, job: Job) -> None:
    for name, values in job.sweep.items():
        is_range = isinstance(values, str)
        parameter = add(parent, f"{{{BESGATE}}}Parameter", values if is_range else None, name=name)
        for value in () if is_range else values:
            add(parameter, f"{{{BESGATE}}}Value", value)
    for substitution in job.substitutions:
        system = {"fileSystem": substitution.file_system} if substitution.file_system else {}
        element = add(parent, f"{{{BESGATE}}}Substitution", file=substitution.file, **system)
        for token, value in substitution.tokens.items():
            add(element, f"{{{BESGATE}}}Token", value, name=token)


def _terms(parent: Element, job: Job, terms: Iterable[Term], namespace: str | None = None) -> None:
    for term in terms:
        value = attrgetter(term.field)(job)
        if value is None or value is False:
            continue
        tag = f"{{{namespace or term.namespace}}}{term.name}"
        if term.form in (Form.COUNT, Form.AMOUNT, Form.ALLOWANCE):
            add(add(parent, tag), f"{{{JSDL}}}Exact", value)
        elif term.form is Form.SCRIPT and value != printable(value):
            add(parent, tag, base64.b64encode(script_bytes(value)).decode(), encoding="base64")
        elif term.form is Form.PATH:
            spacing = {words.XML_SPACE: "preserve"} if value != value.strip() else {}
            add(parent, tag, value, **spacing, **_anchor(job, term.field))
        else:
            add(parent, tag, value.isoformat() if term.form is Form.TIME else value)


def _anchor(job: Job, place: str) -> dict[str, str]:
    return {"filesystemName": job.relative_to[place]} if place in job.relative_to else {}


def _identification(parent: Element, job: Job) -> None:
    _terms(parent, job, words.IDENTIFICATION)
    for annotation in job.annotations:
        add(parent, f"{{{JSDL}}}JobAnnotation", annotation)
    _terms(parent, job, [words.PROJECT])
    for name, value in job.labels.items():
        add(parent, f"{{{BESGATE}}}Label", value, name=name)


def _application(parent: Element, job: Job, posix: bool, kind: str | None) -> None:
    _terms(parent, job, words.APPLICATION)
    if job.surroundings:
        write_surroundings(parent, job.surroundings)
    for line in job.setup:
        add(parent, f"{{{BESGATE}}}Setup", line)
    for place in job.patterns:
        add(parent, f"{{{BESGATE}}}Pattern", place)
    for name, value in job.secret_environment.items():
        add(parent, f"{{{BESGATE}}}SecretEnvironment", value, name=name)
    for name, value in job.default_environment.items():
        add(parent, f"{{{BESGATE}}}DefaultEnvironment", value, name=name)
    namespace = POSIX if posix or kind else HPCPA
    standard = "POSIXApplication" if posix else "HPCProfileApplication"
    program = add(parent, kind or f"{{{namespace}}}{standard}")
    _terms(program, job, [words.EXECUTABLE], namespace)
    for index, argument in enumerate(job.arguments):
        add(program, f"{{{namespace}}}Argument", argument, **_anchor(job, f"arguments.{index}"))
    _terms(program, job, words.PATHS, namespace)
    for name, value in job.environment.items():
        anchor = _anchor(job, f"environment.{name}")
        add(program, f"{{{namespace}}}Environment", value, name=name, **anchor)
    if posix and not kind:
        _terms(program, job, [words.WALL_TIME_LIMIT, *words.LIMITS])
    _terms(program, job, [words.USER] if kind else [words.USER, words.GROUP], namespace)
    if not (len(program) or kind):  # a job that only copies files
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
    for tag, amounts in (("Licence", wanted.licences), ("NamedResource", wanted.named)):
        for name, amount in amounts.items():
            add(parent, f"{{{BESGATE}}}{tag}", amount, name=name)


def _file_system(element: Element, system: FileSystem) -> None:
    if system.unique_id:
        element.set(words.UNIQUE_ID, system.unique_id)
    for name, text in (("FileSystemType", system.kind), ("MountPoint", system.mount_point)):
        if text:
            add(element, f"{{{JSDL}}}{name}", text)
