"""Fits a job to its backend: to the site's settings for native options, and to the backend's file
systems, queues and nodes."""

from collections.abc import Generator, Iterator, Sequence

from besgate.hookspecs import Target, Translation, hookimpl, reads
from besgate.model import (
    Job,
    Node,
    Queue,
    Resources,
    ServiceUnavailable,
    UnsupportedFeature,
    suggest,
)

_MAX_PROBLEMS = 10

Shares = list[Translation]


@hookimpl(wrapper=True, tryfirst=True)
@reads("resources", "native")
def besgate_jsdl_filter(job: Job, target: Target) -> Generator[None, Shares, Shares]:
    """No filter sees a native option that is not allowed, and the settings have the last word."""
    _check_native(job, target)
    shares = yield
    if job.resources.named:
        shares = [*shares, _named_resources(job, target, shares)]
    if options := target.own_settings.options:
        shares = [*shares, Translation(options=options)]
    return shares


def _check_native(job: Job, target: Target) -> None:
    if job.native and (problems := list(_native_problems(job, target))):
        raise UnsupportedFeature("; ".join(problems[:_MAX_PROBLEMS]), ["native"])


def _native_problems(job: Job, target: Target) -> Iterator[str]:
    settings = target.own_settings
    for driver, options in job.native.items():
        for option in options:
            if option == "as_written":  # see `keep_as_written`
                continue
            if driver != target.driver and not target.forwards:
                yield f"{option!r} is for {driver}, but backend {target.name!r} is {target.driver}"
            elif not settings.allows_native(option):
                yield (
                    f"{option!r} is not among the native options that the site allows "
                    f"(allow_native: {', '.join(settings.allow_native or ()) or 'none'})"
                )


def _named_resources(job: Job, target: Target, shares: Shares) -> Translation:
    """The site's options for each of them. One that is set already becomes a list."""
    options = {key: value for share in shares if share for key, value in share.options.items()}
    known = target.own_settings.named_resources
    for name, value in job.resources.named.items():
        if name not in known:
            message = f"backend {target.name!r} has no resource {name!r}; {suggest(name, known)}"
            raise UnsupportedFeature(message, ["named"])
        for key, pattern in known[name].items():
            options[key] = ",".join(filter(None, (options.get(key), pattern.replace("{}", value))))
    return Translation(options=options, honoured=frozenset({"named"}))


@hookimpl
@reads("resources", "native", "file_systems", "relative_to", "staging", "substitutions")
def besgate_route(job: Job, target: Target, is_choice: bool) -> None:
    if target.forwards:  # and so no JSDL filter was asked
        _check_native(job, target)
    offered = target.own_settings.file_systems
    if offered is not None and (lacking := sorted({*job.file_system_names} - {*offered})):
        message = f"backend {target.name!r} has no file system {lacking[0]}"
        raise UnsupportedFeature(message, ["file_systems"])
    if not is_choice:
        return
    try:
        nodes = target.nodes
    except ServiceUnavailable:
        return  # nothing speaks against it, and it comes last
    if nodes:
        queues = _queues(job.resources, target.queues)
        names = {queue.name for queue in queues}
        usable = target.eligible_nodes(job) or nodes
        _check_size(job.resources, [n for n in usable if not n.queues or names & {*n.queues}])


def _queues(wanted: Resources, queues: Sequence[Queue]) -> Sequence[Queue]:
    """Those that the job may end up in."""
    if wanted.queue:
        names = {name.partition("@")[0] for name in wanted.queue.split(",")}
        if not (queues := [queue for queue in queues if queue.name in names]):
            raise UnsupportedFeature(f"it has no queue {wanted.queue!r:.80}", ["queue"])
    else:
        queues = [queue for queue in queues if queue.default] or queues
    seconds = wanted.wall_time or 0
    roomy = [queue for queue in queues if seconds <= (queue.max_wall_time or seconds)]
    if queues and not roomy:
        limit = max(queue.max_wall_time or 0 for queue in queues)
        raise UnsupportedFeature(f"{seconds} s is over its limit of {limit} s", ["wall_time"])
    return roomy


def _check_size(wanted: Resources, nodes: Sequence[Node]) -> None:
    """An amount that the scheduler does not give is taken to be enough."""
    for name, amount in (
        ("cpus_per_task", "cpus"),
        ("cpus_per_node", "cpus"),
        ("memory_per_node", "memory"),
        ("gpus_per_node", "gpus"),
    ):
        if least := getattr(wanted, name):
            nodes = [n for n in nodes if (has := getattr(n, amount)) is None or has >= least]
            if not nodes:
                raise UnsupportedFeature(f"none of its nodes has {least:,}", [name])
    if (wanted.nodes or 0) > len(nodes):
        raise UnsupportedFeature(f"only {len(nodes)} of its nodes would do", ["nodes"])
    memory = wanted.memory or (wanted.memory_per_cpu or 0) * wanted.total_cpus
    for name, total in (("cpus", wanted.total_cpus), ("memory", memory)):
        amounts = sorted((getattr(node, name) or total for node in nodes), reverse=True)
        if nodes and (most := sum(amounts[: wanted.nodes])) < total:
            raise UnsupportedFeature(f"the job needs {total:,}, and it has {most:,}", [name])
