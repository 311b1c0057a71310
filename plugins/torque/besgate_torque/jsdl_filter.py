"""A job's requirements as options of `qsub`: `q` for -q, and `l.nodes` for -l nodes."""

from collections.abc import Iterator

from besgate.backend import Layout, NativeOptions, as_options, check_forms, round_up
from besgate.hookspecs import (
    NODE_REQUIREMENTS,
    Dialect,
    Target,
    Translation,
    hookimpl,
    options_as_written,
    reads,
)
from besgate.model import Job, UnsupportedFeature
from besgate_torque.directives import SIZE_OPTIONS, TorqueDialect, read_sizes
from besgate_torque.settings import TorqueSettings

_MIB = 1024 * 1024

# Torque has no exclusive execution, quality of service or count of licences: those are Moab's.
_HONOURED = NODE_REQUIREMENTS | {
    *("queue", "project", "constraint", "wall_time", "native", "gpus_per_node", "gpu_type"),
    *("nodes", "tasks", "tasks_per_node", "cpus", "cpus_per_node", "cpus_per_task"),
    *("memory", "memory_per_node", "memory_per_cpu", "disk", "disk_per_node", "priority"),
}
_WORD = r"\w[\w.-]*"  # a queue with "@" would be another server's
_OF_THE_WHOLE_JOB = {
    "queue",
    "project",
    "wall_time",
    "priority",
    "named",
    "memory",
    "disk_per_node",
}
_NATIVE = NativeOptions(
    refused={
        "b|C|d|e|F|j|k|N|o|q|r|S|t|v|V|w|z": "is besgate's to set",
        r"(?i)W\.(job_name|\w+_path(_list)?|variable_list|rerunable|job_array\w*)": (
            "is besgate's to set"
        ),
        r"(?i:W\.(user_list|proxy_user))|P|u": "would make it somebody else's job",
        r"(?i:W\.interactive)|I|x|X": "would block qsub",
        r"(?i:l\.(pro|epi)logue)|T": "would run a script outside the job script",
        "D": "would hide the job's directory from it",
    },
    flags="E|f|h|n",
    valued=r"a|c|i|K|L|m|M|p|W\.\w+|l\.(nodes|walltime)",
    others=r"l\.\w[\w.-]*",
    lists=r"W\.\w+",
    harmless="m|M",
)


@hookimpl
def besgate_dialects() -> list[Dialect]:
    return [TorqueDialect()]


@hookimpl
@reads("resources", "native", "rerunnable")
def besgate_jsdl_filter(job: Job, target: Target) -> Translation | None:
    if not isinstance(site := target.settings, TorqueSettings):
        return None
    native = job.native.get("torque", {})
    return Translation(
        options=options_as_written(
            job,
            target,
            groups=[SIZE_OPTIONS],
            read=read_sizes,
            translate=lambda job: _options(job, target, site),
        ),
        honoured=_HONOURED,
        vetted=frozenset(native),
        harmless=_NATIVE.harmless_in(native),
    )


def _options(job: Job, target: Target, site: TorqueSettings) -> dict[str, str]:
    wanted = job.resources
    check_forms(
        wanted, queue=_WORD, project=_WORD, gpu_type=_WORD, constraint=f"{_WORD}(:{_WORD})*"
    )
    layout = Layout.of(wanted)
    gpus = wanted.gpus_per_node and f"gpus={wanted.gpus_per_node}"
    extras = "".join(f":{part}" for part in (gpus, wanted.gpu_type, wanted.constraint) if part)
    pinned = target.pinned_tasks(job)
    groups = pinned.items() if pinned else _groups(layout, site)
    nodes = (f"{which}:ppn={tasks * layout.cpus_per_task}{extras}" for which, tasks in groups)
    values = {
        "q": wanted.queue,
        "A": wanted.project,
        "r": "y" if job.rerunnable else "n",
        "l.nodes": "+".join(nodes),
        "l.walltime": wanted.wall_time,
        "p": None if wanted.priority is None else str(wanted.priority),
        "l.mem": layout.memory and f"{round_up(layout.memory, _MIB)}mb",
        "l.file": layout.disk and f"{round_up(layout.disk, (layout.nodes or 1) * _MIB)}mb",
    }
    native = job.native.get("torque", {})
    if "l.nodes" in native:
        if clashes := sorted(wanted.requested() - _OF_THE_WHOLE_JOB):
            raise UnsupportedFeature("the job's native options have its nodes already", clashes)
        del values["l.nodes"]
    return _NATIVE.merged(as_options(values), native)


def _groups(layout: Layout, site: TorqueSettings) -> Iterator[tuple[int, int]]:
    """So many nodes with so many tasks each. Torque cannot be left to place them."""
    room = max((site.cpus_per_node or layout.cpus) // layout.cpus_per_task, 1)
    each = layout.tasks // layout.nodes if layout.nodes else min(room, layout.tasks)
    full, rest = divmod(layout.tasks, each)
    yield full, each
    if rest:
        yield 1, rest
