"""A job's requirements as options of `qsub`: `q` for -q, and `l.select` for -l select."""

from besgate.backend import Layout, NativeOptions, as_options, check_forms, check_licences, round_up
from besgate.hookspecs import Dialect, Target, Translation, hookimpl, options_as_written, reads
from besgate.model import Job, Resources, UnsupportedFeature
from besgate_pbspro.directives import CHUNK_REQUEST, SIZE_OPTIONS, PbsDialect, read_sizes
from besgate_pbspro.settings import PbsSettings

_MIB = 1024 * 1024

_HONOURED = frozenset(
    {
        *("hosts", "operating_system"),
        *("queue", "project", "constraint", "wall_time", "exclusive", "native", "gpus_per_node"),
        *("nodes", "tasks", "tasks_per_node", "cpus", "cpus_per_node", "cpus_per_task"),
        *("memory", "memory_per_node", "memory_per_cpu", "priority"),
    }
)
_OF_THE_WHOLE_JOB = {"queue", "project", "wall_time", "priority", "licences", "named", "exclusive"}
_WORD = r"\w[\w.-]*"  # a queue with "@" would be another server's
_NATIVE = NativeOptions(
    refused={
        "C|e|f|j|J|k|N|o|q|r|S|v|V|z": "is besgate's to set",
        r"(?i)W\.(job_name|\w+_path(_list)?|variable_list|rerunable|array\w*|max_run_subjobs)": (
            "is besgate's to set"
        ),
        r"(?i:W\.user_list)|u": "would make it somebody else's job",
        r"(?i:W\.(block|interactive|pwd|forward_x11\w*))|G|I|X": "would block qsub",
        r"(?i)W\.(executable|argument_list)": "would run a command in place of the job script",
    },
    flags="h",
    valued=r"a|A|c|m|M|p|P|R|W\.\w+|l\.(select|nodes|walltime)",
    others=r"l\.\w[\w.-]*",
    lists=r"W\.\w+",
    modifiers={r"l\.place": r"\w[\w:=]*", r"select\.mpiprocs": r"[0-9]{1,9}"},
    harmless=r"m|M|l\.wd|select\.mpiprocs",
)


@hookimpl
def besgate_dialects() -> list[Dialect]:
    return [PbsDialect()]


@hookimpl
@reads("resources", "native", "rerunnable")
def besgate_jsdl_filter(job: Job, target: Target) -> Translation | None:
    if not isinstance(site := target.settings, PbsSettings):
        return None
    native = job.native.get("pbspro", {})
    return Translation(
        options=options_as_written(
            job,
            target,
            groups=[SIZE_OPTIONS],
            read=read_sizes,
            translate=lambda job: _options(job, target, site),
        ),
        honoured=_HONOURED
        | ({"disk", "disk_per_node"} if site.disk else set())
        | ({"gpu_type"} if site.gpu_type else set())
        | ({"licences"} if site.licences else set())
        | ({"architecture"} if site.architecture else set()),
        vetted=frozenset(native),
        harmless=_NATIVE.harmless_in(native),
    )


def _options(job: Job, target: Target, site: PbsSettings) -> dict[str, str]:
    wanted = job.resources
    constraint = f"{CHUNK_REQUEST}(:{CHUNK_REQUEST})*"
    check_forms(wanted, queue=_WORD, project=_WORD, gpu_type=_WORD, constraint=constraint)
    # Any other name could be one of PBS's own resources, such as `ncpus`.
    if site.licences:
        check_licences(wanted, site.licences)
    layout = Layout.of(wanted)
    native = job.native.get("pbspro", {})
    modifiers = _NATIVE.modifiers_in(native)
    # A chunk is what must lie on one node: a node's share, or else one task.
    count = layout.nodes or layout.tasks
    chunks: dict[tuple[str | None, int], int] = {(None, layout.tasks // count): count}
    if pinned := target.pinned_tasks(job):
        chunks = dict.fromkeys(pinned.items(), 1)
    select = (
        f"{copies}:{_chunk(wanted, layout, site, host, tasks, modifiers.get('select.mpiprocs'))}"
        for (host, tasks), copies in chunks.items()
    )
    arrangement = modifiers.get("l.place", count > 1 and ("scatter" if layout.nodes else "free"))
    values = {
        "q": wanted.queue,
        "P" if site.projects else "A": wanted.project,
        "r": "y" if job.rerunnable else "n",
        "l.select": "+".join(select),
        "l.place": ":".join(filter(None, (arrangement or "", "excl" if wanted.exclusive else ""))),
        "l.walltime": wanted.wall_time,
        "p": None if wanted.priority is None else str(wanted.priority),
        **{f"l.{name}": wanted.licences.get(name) for name in site.licences},
    }
    if native.keys() & {"l.select", "l.nodes"}:
        if clashes := sorted(wanted.requested() - _OF_THE_WHOLE_JOB):
            raise UnsupportedFeature("the job's native options have its chunks already", clashes)
        del values["l.select"]
    return _NATIVE.merged(as_options(values), native)


def _chunk(
    wanted: Resources,
    layout: Layout,
    site: PbsSettings,
    host: str | None,
    tasks: int,
    ranks: str | None,
) -> str:
    def share(total: int | None) -> str | None:
        return f"{round_up(total * tasks, layout.tasks * _MIB)}mb" if total else None

    resources = as_options(
        {
            "host": host,
            "ncpus": tasks * layout.cpus_per_task,
            "mpiprocs": ranks or tasks,
            "ompthreads": layout.cpus_per_task,
            "mem": share(layout.memory),
            "ngpus": wanted.gpus_per_node,
            **({site.disk: share(layout.disk)} if site.disk else {}),
            **({site.gpu_type: wanted.gpu_type} if site.gpu_type else {}),
        }
    )
    for request in filter(None, (wanted.constraint or "").split(":")):
        name, _, value = request.partition("=")
        if name.lower() in resources:
            raise UnsupportedFeature(f"{name} is already set by another field", ["constraint"])
        resources[name] = value
    return ":".join(f"{name}={value}" for name, value in resources.items())
