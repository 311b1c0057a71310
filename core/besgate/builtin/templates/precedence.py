"""Which of a template and a job has its way, field by field."""

from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from besgate.model import FileSystem, Job, Limits, Resources, Trait

T = TypeVar("T", FileSystem, Limits)

_REPLACED = Job.fields_with(Trait.REPLACED)


def is_applied(template: Job, job: Job) -> bool:
    """Whether it has the template's command already, as a description that is sent again has."""
    command = job.executable, job.script, job.arguments[: len(template.arguments)]
    return template.has_program and command == (
        template.executable,
        template.script,
        template.arguments,
    )


def apply_template(template: Job, job: Job) -> Job:
    arguments = template.arguments
    if is_applied(template, job):
        lists = ("annotations", "setup", "staging", "substitutions")
        own: dict[str, Any] = {
            n: [e for e in getattr(job, n) if e not in getattr(template, n)] for n in lists
        }
        job, arguments = attrs.evolve(job, **own), ()
    replaced = {name: value for name in _REPLACED if (value := getattr(template, name))}
    fixed = (*template.environment, *template.secret_environment)
    lost = {*replaced, *(f"environment.{name}" for name in fixed)}
    systems = {system.name: system for system in job.file_systems}
    for system in template.file_systems:
        systems[system.name] = _overlaid(systems.get(system.name, system), system)
    if template.has_program:
        replaced |= {"executable": template.executable, "script": template.script}
    return attrs.evolve(
        job,
        **replaced,
        # What identifies the job is the user's.
        name=job.name or template.name,
        description=job.description or template.description,
        annotations=(*template.annotations, *job.annotations),
        labels={**template.labels, **job.labels},
        arguments=(*arguments, *job.arguments),
        environment={
            n: v for n, v in job.environment.items() if n not in template.secret_environment
        }
        | dict(template.environment),
        secret_environment={**job.secret_environment, **template.secret_environment},
        default_environment={**job.default_environment, **template.default_environment},
        patterns=(*template.patterns, *(place for place in job.patterns if place not in lost)),
        setup=(*template.setup, *job.setup),
        staging=(*job.staging, *template.staging),
        substitutions=(*job.substitutions, *template.substitutions),
        file_systems=systems.values(),
        relative_to={**_own_anchors(job, len(arguments), lost), **template.relative_to},
        resources=_resources(template.resources, job.resources),
        limits=_overlaid(job.limits, template.limits),
        native=_merged(job.native, template.native),
        extensions=_merged(job.extensions, template.extensions),
    )


def _own_anchors(job: Job, shift: int, lost: set[str]) -> dict[str, str]:
    """The file systems of those of the job's values that remain, under their new places."""
    anchors = {}
    for place, system in job.relative_to.items():
        if place.startswith("arguments."):
            place = f"arguments.{int(place.partition('.')[2]) + shift}"
        if place not in lost:
            anchors[place] = system
    return anchors


def _resources(template: Resources, job: Resources) -> Resources:
    return attrs.evolve(job.overlaid(template), project=job.project or template.project)


def _overlaid(under: T, over: T) -> T:
    values = attrs.asdict(over, recurse=False).items()
    return attrs.evolve(
        under, **{n: v for n, v in values if v not in (None, ()) and v is not False}
    )


def _merged(under: Any, over: Any) -> Any:
    if isinstance(under, Mapping) and isinstance(over, Mapping):
        return {**under, **{key: _merged(under.get(key), value) for key, value in over.items()}}
    if isinstance(under, list) and isinstance(over, list):
        return [*over, *(member for member in under if member not in over)]
    return over
