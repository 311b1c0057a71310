"""A job's requirements as options of `qsub`: `q` for -q, and `l.h_rt` for -l h_rt."""

import re
from collections.abc import Mapping

from besgate.backend import Layout, NativeOptions, as_options, check_forms, check_licences, round_up
from besgate.hookspecs import Dialect, Target, Translation, hookimpl, reads
from besgate.model import Job, Resources, UnsupportedFeature
from besgate_sge import command_line
from besgate_sge.directives import SgeDialect
from besgate_sge.settings import Complex, SgeSettings

_MIB = 1024 * 1024

_HONOURED = frozenset(
    {
        *("hosts", "operating_system", "architecture"),
        *("queue", "project", "constraint", "wall_time", "exclusive", "native"),
        *("nodes", "tasks", "tasks_per_node", "cpus", "cpus_per_node", "cpus_per_task"),
        *("memory", "memory_per_node", "memory_per_cpu", "priority", "licences"),
    }
)
_WORD = r"\w[\w.@*|-]*"
_QUEUE = r"[\w*?@!(\[][\w.@*?|&!()\[\]-]*"
_REQUEST = r"\w+(=[^\s,=]+)?"
_NATIVE = NativeOptions(
    refused={
        "b|C|cwd|e|hard|i|j|l|N|o|q|r|S|shell|soft|t|tc|terse|v|V|wd": "is besgate's to set",
        "help|verify": "submits no job",
        "now|sync": "would block qsub until the job starts or ends",
        "jsv": "would run a program as the job is submitted, which can change all of the job",
        "scope": "applies to the requests after it, and besgate does not keep their order",
        "@": "would read options from a file, which besgate cannot check",
    },
    flags=command_line.FLAGS,
    valued=rf"{command_line.VALUED}|soft\.q|(l|soft\.l)\.[\w.-]+",
    others=r"[A-Za-z]\w*|ac\.[\w.-]+",
    modifiers={
        "pe": r"[\w*?\[][\w.*?|!\[\]-]*",
        r"pe\.min": r"[1-9][0-9]{0,9}",
        r"pe\.open": "",
        "binding": r"(?:(?:env|pe|set) )?\w[\w:,]*",
    },
    harmless=r"m|M|notify|pe\.min",
)


@hookimpl
def besgate_dialects() -> list[Dialect]:
    return [SgeDialect()]


@hookimpl
@reads("resources", "native", "rerunnable")
def besgate_jsdl_filter(job: Job, target: Target) -> Translation | None:
    if not isinstance(site := target.settings, SgeSettings):
        return None
    wanted = job.resources
    check_forms(
        wanted,
        queue=f"{_QUEUE}(,{_QUEUE})*",
        project=_WORD,
        gpu_type=_WORD,
        constraint=f"{_REQUEST}(,{_REQUEST})*",
    )
    if (wanted.priority or 0) > 0:
        raise UnsupportedFeature("Grid Engine lets a job's priority be lowered only", ["priority"])
    layout = Layout.of(wanted)
    native = job.native.get("sge", {})
    modifiers = _NATIVE.modifiers_in(native)
    environment, nodes = (
        (modifiers["pe"], layout.nodes)
        if "pe" in modifiers
        else _parallel_environment(wanted, layout, site)
    )
    eligible = target.eligible_nodes(job)
    some_hosts = eligible and len(eligible) < len(target.nodes)
    values = {
        "q": wanted.queue,
        "P" if site.projects else "A": wanted.project,
        "r": "y" if job.rerunnable else "n",
        "p": None if wanted.priority is None else str(wanted.priority),
        "pe": _slots(environment, layout.cpus, modifiers),
        "binding": modifiers.get("binding"),
        "l.h_rt": wanted.wall_time,
        "l.hostname": some_hosts and "|".join(node.name for node in eligible or ()),
        f"l.{site.exclusive}": wanted.exclusive and "true",
        f"l.{site.gpu_type}": site.gpu_type and wanted.gpu_type,
    }
    honoured = _HONOURED | ({"gpu_type"} if site.gpu_type else set())
    for resource, total, unit, fields in (
        (site.memory, round_up(layout.memory or 0, _MIB), "M", {"memory"}),
        (site.disk, round_up(layout.disk or 0, _MIB), "M", {"disk", "disk_per_node"}),
        (site.gpus, (wanted.gpus_per_node or 0) * (nodes or 1), "", {"gpus_per_node"}),
    ):
        if resource and total:
            values[f"l.{resource.name}"] = f"{_share(total, resource, layout.cpus, nodes)}{unit}"
            honoured |= fields
    options = as_options(values) | _licences(wanted, site, layout.cpus, nodes)
    for request in filter(None, (wanted.constraint or "").split(",")):
        name, _, value = request.partition("=")
        if f"l.{name}" in options:
            raise UnsupportedFeature(f"{name} is already set by another field", ["constraint"])
        options[f"l.{name}"] = value or "true"
    if native.get("w") in ("p", "v"):
        raise UnsupportedFeature(f"-w {native['w']} submits no job", ["native"])
    options = _NATIVE.merged(options, native)
    for name in native.keys() & {"hold_jid", "hold_jid_ad"}:
        options[name] = _with_our_names(native[name])
    if "clear" in options:  # it undoes all that comes before it
        options = {"clear": "", **options}
    harmless = _NATIVE.harmless_in(native)
    if native.get("pe") == site.smp_environment:  # which takes no more nodes than were counted
        harmless |= {"pe"}
    return Translation(
        options=options, honoured=honoured, vetted=frozenset(native), harmless=harmless
    )


def _with_our_names(jobs: str) -> str:
    """A list of ids, names and patterns, with the names that `Submission.label` gives such jobs."""
    listed = jobs.split(",")
    for name in [job for job in listed if job and not job.isdecimal()]:
        safe = re.sub(r"[^A-Za-z0-9_*?-]+", "_", name)[:40]
        listed.append(f"{safe if safe[0].isalpha() or safe[0] in '*?' else 'job_' + safe}.bg*")
    return ",".join(listed)


def _parallel_environment(
    wanted: Resources, layout: Layout, site: SgeSettings
) -> tuple[str | None, int | None]:
    """Its name, and the number of nodes if it fixes that. It alone decides where slots go."""
    fixed = {slots: name for name, slots in site.fixed_environments.items()}
    if layout.cpus == 1:
        return None, 1
    if layout.nodes and layout.nodes > 1:
        each = layout.cpus // layout.nodes
        if each not in fixed:
            raise UnsupportedFeature(
                f"the site's fixed_environments have none with {each} slots on each node",
                sorted({"nodes", "cpus_per_node"} & wanted.requested()),
            )
        return fixed[each], layout.nodes
    # Free placement could split a task of several CPUs between nodes.
    if not layout.nodes and layout.cpus_per_task == 1 and site.mpi_environment:
        return site.mpi_environment, None
    if not layout.nodes and layout.cpus_per_task in fixed:
        return fixed[layout.cpus_per_task], layout.tasks
    return site.smp_environment, 1


def _slots(environment: str | None, slots: int, modifiers: Mapping[str, str]) -> str | None:
    """Native options can name the environment, and make the slots a range."""
    fewest = int(modifiers.get("pe.min", slots))
    if "pe.open" in modifiers:
        return environment and f"{environment} {min(fewest, slots)}-"
    return environment and f"{environment} {f'{fewest}-' if fewest < slots else ''}{slots}"


def _licences(
    wanted: Resources, site: SgeSettings, slots: int, nodes: int | None
) -> dict[str, str]:
    """They are never rounded up, as a job might then ask for more than the site has."""
    check_licences(wanted, site.licences)
    options = {}
    for name, count in wanted.licences.items():
        resource = site.licences[name]
        parts = {"slot": slots, "job": 1, "host": nodes}[resource.per]
        if not parts or count % parts:
            raise UnsupportedFeature(
                f"Grid Engine counts {name!r} for each {resource.per}, and cannot share {count} "
                f"evenly between {parts or 'an unknown number of'} {resource.per}s",
                ["licences"],
            )
        options[f"l.{resource.name}"] = str(count // parts)
    return options


def _share(total: int, resource: Complex, slots: int, nodes: int | None) -> int:
    return round_up(total, {"slot": slots, "job": 1, "host": nodes or 1}[resource.per])
