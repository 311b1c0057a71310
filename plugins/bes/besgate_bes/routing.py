"""Refuses the jobs that the far side could not take, as far as it has said."""

from collections.abc import Iterator
from urllib.parse import urlsplit

import attrs

from besgate.hookspecs import Submitter, Target, hookimpl, reads
from besgate.model import Job, NotAccepting, NotAuthorized, UnsupportedFeature
from besgate_bes.attributes import Offer
from besgate_bes.settings import BesSettings

# What JSDL itself can say, or is seen to before the job is forwarded.
_PLAIN_FIELDS = {
    *("executable", "arguments", "name", "description", "annotations", "environment"),
    *("application", "application_version", "working_directory", "stdin", "stdout", "stderr"),
    *("file_systems", "relative_to", "staging", "resources", "limits", "user", "group"),
    *("labels", "extensions", "backend", "hold", "termination_time"),
    *("after_success", "after_failure", "after_any"),
}
_OTHER_FIELDS = attrs.fields_dict(Job).keys() - _PLAIN_FIELDS
_PATHS = ("working_directory", "stdin", "stdout", "stderr")
_JUDGED_FIELDS = (
    *("executable", "application", "application_version", "annotations", "extensions"),
    *("file_systems", "relative_to", "staging", "resources"),
)
_PLAIN_RESOURCES = {
    *("project", "wall_time", "nodes", "cpus", "cpus_per_node", "memory", "memory_per_node"),
    *("disk", "disk_per_node", "hosts", "exclusive"),
    *("operating_system", "operating_system_version", "architecture"),
}
_PLAIN_EXTENSIONS = {"spmd", "genesis"}


@hookimpl
@reads(*_OTHER_FIELDS, *_PATHS, *_JUDGED_FIELDS)
def besgate_route(job: Job, target: Target, submitter: Submitter, is_choice: bool) -> None:
    if not isinstance(settings := target.settings, BesSettings):
        return
    if settings.credential_of(submitter.owner) is None:
        raise NotAuthorized(f"the site has no credential for {submitter.owner} at {target.name!r}")
    if settings.hop in job.annotations:
        message = f"a forwarding loop: the job has been sent to {settings.url} from here before"
        raise UnsupportedFeature(message, ["backend"])
    if not settings.besgate and (beyond := sorted(_beyond_jsdl(job))):
        raise UnsupportedFeature(f"backend {target.name!r} takes only standard JSDL", beyond)
    if is_choice and not settings.same_paths and (place := next(_local_paths(job), None)):
        message = "it does not have this cluster's files; name that backend if its own are meant"
        raise UnsupportedFeature(message, [place])
    if (advertised := target.advertisement) is not None:
        offer = Offer.read(advertised)
        for name, problem in () if offer.forwards else _shortfalls(job, offer):
            raise UnsupportedFeature(f"backend {target.name!r} {problem}", [name])
        if is_choice and not offer.accepting:
            raise NotAccepting(f"backend {target.name!r} is not accepting new jobs")


def _beyond_jsdl(job: Job) -> Iterator[str]:
    yield from (name for name in _OTHER_FIELDS if getattr(job, name))
    yield from job.resources.requested() - _PLAIN_RESOURCES - {*_said_by_spmd(job)}
    if job.resources.wall_time and "spmd" in job.extensions:  # only POSIXApplication has a place
        yield "wall_time"
    yield from job.extensions.keys() - _PLAIN_EXTENSIONS
    for entry in job.staging:
        if entry.link or {*(entry.credential.kinds if entry.credential else ())} - {"password"}:
            yield "staging"


def _said_by_spmd(job: Job) -> Iterator[str]:
    """The resources that admission has worked out from its counts, as the far side will."""
    counts = job.extensions.get("spmd", {})
    if counts.get("processes") or counts.get("processes_from_cpus"):
        yield "tasks"
    if counts.get("threads_per_process") and not counts.get("processes_from_cpus"):
        yield "cpus_per_task"


def _schemes(job: Job) -> list[str]:
    return [urlsplit(uri).scheme for e in job.staging for uri in (e.source, e.target) if uri]


def _local_paths(job: Job) -> Iterator[str]:
    """An executable's path is more likely to name software than data."""
    for name in _PATHS:
        path = getattr(job, name) or ""
        if path.startswith("/") and not path.startswith("/dev/") and name not in job.relative_to:
            yield name
    if "file" in _schemes(job):
        yield "staging"


def _shortfalls(job: Job, offer: Offer) -> Iterator[tuple[str, str]]:
    if offer.max_wall_time and (job.resources.wall_time or 0) > offer.max_wall_time:
        yield "wall_time", f"allows {offer.max_wall_time} s at most"
    if offer.file_systems is not None:
        for name in {*job.file_system_names} - offer.file_systems:
            yield "file_systems", f"has no file system {name}"
    if offer.schemes is not None:
        for scheme in {*_schemes(job)} - offer.schemes:
            yield "staging", f"does not stage by {scheme:.20}"
    if job.application and not job.has_program and offer.templates is not None:
        versions = {version for name, version in offer.templates if name == job.application}
        if not versions or job.application_version not in (None, *versions):
            named = " ".join(filter(None, (job.application, job.application_version)))
            yield "application", f"has no template for {named!r}"
