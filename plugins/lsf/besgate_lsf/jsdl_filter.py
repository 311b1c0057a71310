"""A job's requirements as options of `bsub`: `q` for -q, and `R.span` for -R span[...]."""

from collections.abc import Iterator, Mapping

from besgate.backend import Layout, NativeOptions, as_options, check_forms, check_licences, round_up
from besgate.hookspecs import Dialect, Target, Translation, hookimpl, options_as_written, reads
from besgate.model import Job, UnsupportedFeature
from besgate_lsf import command_line, requests
from besgate_lsf.directives import LsfDialect
from besgate_lsf.settings import LsfSettings

_MIB = 1024 * 1024
_HIGHEST_PRIORITY = 1000

_HONOURED = frozenset(
    {
        *("hosts", "operating_system", "architecture"),
        *("queue", "project", "qos", "constraint", "wall_time", "exclusive", "native"),
        *("nodes", "tasks", "tasks_per_node", "cpus", "cpus_per_node", "cpus_per_task"),
        *("gpus_per_node", "gpu_type"),
        *("memory", "memory_per_node", "memory_per_cpu", "disk", "disk_per_node"),
    }
)
_WORD = r"\w[\w.-]*"
_NATIVE = NativeOptions(
    # bsub also takes a value that is joined to a letter, as in -Jname.
    refused={
        r"cwd|env|eo?|is?|J(?!d$)\w*|o(?!utdir$)\w*|rn?|Zs": "is besgate's to set",
        r"[IK]\w*|tty|XF": "would block bsub",
        r"E\w*": "would run a command outside the job script",
        "h|V": "submits no job",
        "jsdl|jsdl_strict|json|pack|yaml": "would read jobs from a file that besgate cannot check",
    },
    flags=command_line.FLAGS,
    valued=rf"{command_line.VALUED}|R\.(?!select$)\w+",
    others="[A-Za-z][A-Za-z_]+",
    modifiers={
        r"n\.min": r"[1-9][0-9]{0,9}",
        "M": r"[0-9.]+[A-Za-z]{0,2}!?",
        r"gpu\.(?!num$|gmodel$)\w+|rusage\.(?!mem$|tmp$)\w+": r"[\w.!/-]+",
        r"R\.rusage": r"[^\[\]\s]+",
    },
    harmless=r"B|Jd|N|Ne|u|n\.min|gpu\.(j_exclusive|mode)",
)


@hookimpl
def besgate_dialects() -> list[Dialect]:
    return [LsfDialect()]


@hookimpl
@reads("resources", "native", "rerunnable")
def besgate_jsdl_filter(job: Job, target: Target) -> Translation | None:
    if not isinstance(site := target.settings, LsfSettings):
        return None
    native = job.native.get("lsf", {})
    return Translation(
        options=options_as_written(
            job,
            target,
            groups=requests.SIZE_OPTIONS,
            read=requests.read_sizes,
            translate=lambda job: _options(job, target, site),
        ),
        honoured=_HONOURED
        | ({"priority"} if site.max_user_priority else set())
        | ({"licences"} if site.licences else set()),
        vetted=frozenset(native),
        harmless=_NATIVE.harmless_in(native),
    )


def _options(job: Job, target: Target, site: LsfSettings) -> dict[str, str]:
    wanted = job.resources
    check_forms(
        wanted, queue=_WORD, project=_WORD, qos=_WORD, gpu_type=_WORD, constraint=r"[^\[\]]+"
    )
    # Any other name could be one of rusage's own words, such as `mem` or `duration`.
    if site.licences:
        check_licences(wanted, site.licences)
    layout = Layout.of(wanted)
    native = job.native.get("lsf", {})
    modifiers = _NATIVE.modifiers_in(native)
    if counted := [name for name in site.licences if f"rusage.{name}" in modifiers]:
        raise UnsupportedFeature(f"'rusage.{counted[0]}' is one of the licences", ["native"])
    fewest = int(modifiers.get("n.min", layout.cpus))
    eligible = target.eligible_nodes(job)
    some_hosts = eligible and len(eligible) < len(target.nodes)
    # Sizes carry their unit, as a bare number's is the site's LSF_UNIT_FOR_LIMITS.
    shares = layout.cpus if site.reserve_per_task else layout.nodes or 1
    sizes = {"mem": layout.memory, "tmp": layout.disk}
    rusage = (f"{name}={round_up(size, shares * _MIB)}MB" for name, size in sizes.items() if size)
    licences = (f"{name}={count}" for name, count in wanted.licences.items())
    gpus = as_options({"num": wanted.gpus_per_node, "gmodel": wanted.gpu_type})
    usage = ":".join((*rusage, *licences, *_members("rusage.", modifiers)))
    values = {
        "q": wanted.queue,
        "P": wanted.project,
        "sla": wanted.qos,
        "r" if job.rerunnable else "rn": True,
        "W": wanted.wall_time and round_up(wanted.wall_time, 60),
        "sp": _user_priority(wanted.priority, site.max_user_priority),
        "n": f"{fewest},{layout.cpus}" if fewest < layout.cpus else layout.cpus,
        "x": wanted.exclusive,
        "m": some_hosts and " ".join(node.name for node in eligible or ()),
        "M": modifiers.get("M", layout.memory and f"{round_up(layout.memory, _MIB)}MB"),
        "gpu": ":".join((*map("=".join, gpus.items()), *_members("gpu.", modifiers))),
        "R.select": wanted.constraint,
        "R.span": _span(layout),
        "R.rusage": ",".join(filter(None, (usage, modifiers.get("R.rusage")))),
    }
    if native.keys() & {"nnodes", "R"} and layout.cpus == 1:  # those say how many it needs
        del values["n"]
    return _NATIVE.merged(as_options(values), native)


def _members(prefix: str, modifiers: Mapping[str, str]) -> Iterator[str]:
    return (f"{n.removeprefix(prefix)}={v}" for n, v in modifiers.items() if n.startswith(prefix))


def _user_priority(priority: int | None, highest: int | None) -> int | None:
    """LSF's go from 1, and its default is half the highest. Rounding is away from that."""
    if priority is None or highest is None:
        return None
    default = highest // 2
    if priority < 0:
        return default - round_up(-priority * (default - 1), _HIGHEST_PRIORITY)
    return default + round_up(priority * (highest - default), _HIGHEST_PRIORITY)


def _span(layout: Layout) -> str | None:
    if layout.nodes == 1:
        return "hosts=1" if layout.cpus > 1 else None
    if layout.nodes:
        return f"ptile={layout.cpus // layout.nodes}"
    return f"block={layout.cpus_per_task}" if layout.cpus_per_task > 1 else None
