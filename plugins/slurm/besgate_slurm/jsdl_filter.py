"""A job's requirements as options of `sbatch`, keyed by their long names."""

import re
from collections.abc import Mapping

import attrs

from besgate.backend import as_options, read_size, round_up
from besgate.hookspecs import NODE_REQUIREMENTS, Dialect, Target, Translation, hookimpl, reads
from besgate.model import Job, Resources, UnsupportedFeature
from besgate_slurm import command_line, host_lists
from besgate_slurm.directives import SlurmDialect

_MIB = 1024 * 1024

_HONOURED = NODE_REQUIREMENTS | {
    *("queue", "project", "qos", "constraint", "wall_time", "exclusive", "native"),
    *("nodes", "tasks", "tasks_per_node", "cpus", "cpus_per_node", "cpus_per_task"),
    *("gpus_per_node", "gpu_type"),
    *("memory", "memory_per_node", "memory_per_cpu", "disk", "disk_per_node"),
    *("priority", "licences"),
}
_REFUSED = {
    **dict.fromkeys(
        (
            *("partition", "account", "qos", "constraint", "time", "nodes", "ntasks"),
            *("cpus-per-task", "ntasks-per-node", "tasks-per-node", "mincpus", "mem"),
            *("mem-per-cpu", "tmp", "requeue", "job-name", "chdir", "input"),
            *("output", "error", "open-mode", "export", "export-file", "get-user-env", "array"),
            *("parsable", "quiet"),
        ),
        "is besgate's to set",
    ),
    **dict.fromkeys(("uid", "gid"), "would make it somebody else's job"),
    **dict.fromkeys(("test-only", "help", "usage", "version", "autocomplete"), "submits no job"),
    "cluster": "is spelt clusters here",
    "wait": "would block sbatch until the job ends",
    "wrap": "would run a command in place of the job script",
}
# What the fields cannot say, such as all of a node's memory, a range of nodes, and no time limit.
_BEYOND_FIELDS = {
    **dict.fromkeys(("mem", "mem-per-cpu", "tmp"), "(?i)0+([KMGT]B?)?"),
    "nodes": r"\d+[-,:kKmM][\d,:kKmM-]*",
    "ntasks-per-node": r"\d+",
    "time": "(?i)[0:-]+|-1|INFINITE|UNLIMITED",
}
_HARMLESS = {
    *("mail-type", "mail-user", "signal", "propagate", "kill-on-invalid-dep", "wait-all-nodes"),
    *("distribution", "gpu-bind", "mem-bind", "no-requeue", "clusters"),
}
_GPUS = r"(?:[\w.-]+:)?[0-9]{1,9}"
# The options that `besgate_count` reads, if they have these forms.
_COUNTED = {
    "gpus": f"{_GPUS}(?:,{_GPUS})*",
    "gpus-per-task": f"{_GPUS}(?:,{_GPUS})*",
    "mem-per-gpu": "(?i)[1-9][0-9]{0,8}(?:[KMGT]B?)?",
}


@hookimpl
def besgate_dialects() -> list[Dialect]:
    return [SlurmDialect()]


@hookimpl
@reads("resources", "native", "rerunnable")
def besgate_jsdl_filter(job: Job, target: Target) -> Translation | None:
    if target.driver != "slurm":
        return None
    wanted = job.resources
    if (wanted.priority or 0) > 0:
        raise UnsupportedFeature("Slurm lets a job's priority be lowered only", ["priority"])
    native = job.native.get("slurm", {})
    gpus = ":".join(filter(None, (wanted.gpu_type, str(wanted.gpus_per_node))))
    gpu_option, gpus = ("gpus-per-node", gpus) if "gres" in native else ("gres", f"gpu:{gpus}")
    values = {
        "partition": wanted.queue,
        "account": wanted.project,
        "qos": wanted.qos,
        "constraint": wanted.constraint,
        "time": wanted.wall_time and round_up(wanted.wall_time, 60),
        **_layout(wanted),
        gpu_option: wanted.gpus_per_node and gpus,
        "licenses": ",".join(f"{name}:{count}" for name, count in wanted.licences.items()),
        "nice": None if wanted.priority is None else str(-wanted.priority),
        "exclude": _excluded(job, target),
        "requeue": job.rerunnable,
        "exclusive": wanted.exclusive,
    }
    options = as_options(values)
    if native:
        _check_native(native, set(options), job.rerunnable)
    return Translation(
        options={**options, **native},
        honoured=_HONOURED,
        vetted=frozenset(native),
        harmless=frozenset({*(native.keys() & _HARMLESS), *_counted(native)}),
    )


@hookimpl
@reads("resources", "native")
def besgate_count(job: Job) -> Resources | None:
    if not (asked := _counted(job.native.get("slurm", {}))):
        return None
    wanted = job.resources
    in_all, per_task = (
        sum(int(part.rpartition(":")[2]) for part in asked.get(name, "0").split(","))
        for name in ("gpus", "gpus-per-task")
    )
    if in_all and per_task and not (wanted.tasks or wanted.cpus or wanted.tasks_per_node):
        wanted = attrs.evolve(wanted, tasks=max(round_up(in_all, per_task), wanted.nodes or 1))
    nodes = wanted.nodes or round_up(wanted.total_cpus, wanted.cpus_per_node or wanted.total_cpus)
    tasks = wanted.tasks or (wanted.cpus or 0) // (wanted.cpus_per_task or 1)
    tasks = tasks or nodes * (wanted.tasks_per_node or 1)
    gpus = max(in_all, per_task * tasks, (wanted.gpus_per_node or 0) * nodes)
    wanted = attrs.evolve(wanted, gpus_per_node=round_up(gpus, nodes) or None)
    memory = gpus * (read_size(asked.get("mem-per-gpu"), "m") or 0)
    return wanted.overlaid(Resources(memory=memory)) if memory else wanted


def _layout(wanted: Resources) -> dict[str, object]:
    """Slurm counts tasks, and memory by node or by CPU; JSDL also has totals for the whole job."""
    nodes, tasks, per_task = wanted.nodes, wanted.tasks, wanted.cpus_per_task
    if wanted.cpus and wanted.cpus_per_node:
        nodes = wanted.cpus // wanted.cpus_per_node
    if wanted.cpus and tasks:
        if wanted.cpus % tasks:
            message = f"Slurm cannot share {wanted.cpus} CPUs evenly between {tasks} tasks"
            raise UnsupportedFeature(message, ["cpus", "tasks"])
        per_task = wanted.cpus // tasks
    elif wanted.cpus:
        tasks = wanted.cpus // (per_task or 1)
    if nodes and tasks and tasks < nodes:  # sbatch would quietly take fewer nodes
        raise UnsupportedFeature(f"Slurm needs a task for each of {nodes} nodes", ["nodes"])

    def per_node(total: int | None, each: int | None) -> int:
        return max(round_up(total or 0, nodes or 1), each or 0)

    sizes = {
        "mem": per_node(wanted.memory, wanted.memory_per_node),
        "mem-per-cpu": wanted.memory_per_cpu or 0,
        "tmp": per_node(wanted.disk, wanted.disk_per_node),
    }
    if wanted.memory and not wanted.memory_per_node and not nodes and (tasks or 1) > 1:
        sizes |= {"mem": 0, "mem-per-cpu": round_up(wanted.memory, wanted.total_cpus)}
    return {
        "nodes": nodes,
        "ntasks": tasks,
        "ntasks-per-node": wanted.tasks_per_node,
        "cpus-per-task": per_task,
        "mincpus": wanted.cpus_per_node,
        **{name: f"{round_up(size, _MIB)}M" for name, size in sizes.items() if size},
    }


def _excluded(job: Job, target: Target) -> str | None:
    """Candidates are a set to choose from, whereas `--nodelist` would demand them all."""
    if (eligible := target.eligible_nodes(job)) is None:
        return None
    return host_lists.fold({node.name for node in target.nodes} - {node.name for node in eligible})


def _counted(native: Mapping[str, str]) -> dict[str, str]:
    return {n: text for n, text in native.items() if re.fullmatch(_COUNTED.get(n, "(?!)"), text)}


def _check_native(native: Mapping[str, str], taken: set[str], rerunnable: bool) -> None:
    refused = dict.fromkeys(taken, "is set by one of the job's fields") | _REFUSED
    for name, value in native.items():
        if name not in taken and re.fullmatch(_BEYOND_FIELDS.get(name, "(?!)"), value):
            continue
        if name == "requeue" and value and rerunnable:
            continue
        is_known = name in command_line.KNOWN
        # sbatch takes an abbreviation too.
        meant = sorted(n for n in refused if n == name or (n.startswith(name) and not is_known))
        if not re.fullmatch(r"[A-Za-z][\w.-]+", name, re.ASCII):
            problem = "is not the long name of an option, without its dashes"
        elif meant:
            problem = f"cannot be passed on, as --{meant[0]} {refused[meant[0]]}"
        elif not value and is_known and name not in command_line.FLAGS:
            problem = "needs a value"
        elif name == "mem-per-gpu" and taken & {"mem", "mem-per-cpu"}:
            problem = "cannot be combined with the job's own memory"
        else:
            continue
        raise UnsupportedFeature(f"{name!r} {problem}", ["native"])
