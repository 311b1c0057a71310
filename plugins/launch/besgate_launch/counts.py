"""Between a parallel job's counts and its resources."""

from typing import Any

import attrs

from besgate.backend import round_up
from besgate.model import Job, Resources, UnsupportedFeature
from besgate_launch.spmd import ELEMENTS, Spmd

_THREADS = "OMP_NUM_THREADS"


def with_counts(job: Job, spmd: Spmd) -> Job:
    """The job, asking for what its processes need. Doing this again changes nothing."""
    resources = _with_processes(job.resources, spmd)
    if spmd.processes_per_host:
        resources = _with_hosts(resources, spmd)
    if spmd.processes_from_cpus and resources.total_cpus != resources.tasks:
        counts = {"tasks", "cpus", "cpus_per_node", "cpus_per_task"} & job.resources.requested()
        message = f"{resources.tasks} processes are not one for each of {resources.total_cpus} CPUs"
        raise UnsupportedFeature(message, [ELEMENTS["processes"], *sorted(counts)])
    environment = dict(job.environment)
    threads = _threads(resources, spmd)
    given = job.secret_environment.get(_THREADS, str(threads))
    if threads and environment.setdefault(_THREADS, given) != str(threads):
        message = f"each process has {threads} threads, but {_THREADS} is set to something else"
        raise UnsupportedFeature(message, [ELEMENTS["threads_per_process"], "environment"])
    return attrs.evolve(job, resources=resources, environment=environment)


def for_launcher(job: Job, spmd: Spmd) -> dict[str, int | None]:
    """The values of a launcher's placeholders."""
    resources = with_counts(job, spmd).resources  # a later plugin may have contradicted them
    return {
        "processes": resources.tasks,
        "cpus_per_process": _cpus_per_process(resources, spmd),
        "threads_per_process": _threads(resources, spmd) or 1,
        "processes_per_host": _per_host(resources, spmd),
        "nodes": resources.nodes,
    }


def _with_processes(resources: Resources, spmd: Spmd) -> Resources:
    if spmd.threads_per_process and not spmd.processes_from_cpus:
        resources = _set(resources, "threads_per_process", cpus_per_task=spmd.threads_per_process)
    processes = spmd.processes or resources.tasks or _room(resources, spmd.processes_per_host)
    return _set(resources, "processes", tasks=processes)


def _room(resources: Resources, per_host: int | None) -> int:
    """The number of processes that the job's resources have room for."""
    nodes, each = resources.nodes or 1, resources.cpus_per_task or 1
    if resources.cpus and not (resources.nodes and per_host):
        return resources.cpus // each
    return nodes * (per_host or (resources.cpus_per_node or 0) // each or 1)


def _with_hosts(resources: Resources, spmd: Spmd) -> Resources:
    per_host = _per_host(resources, spmd)
    nodes = round_up(resources.tasks or 1, per_host)
    # Told only of nodes and tasks, Slurm fills the first node and gives the last a single CPU.
    cpus = max(per_host * _cpus_per_process(resources, spmd), resources.cpus_per_node or 0)
    return _set(resources, "processes_per_host", nodes=nodes, cpus_per_node=cpus)


def _set(resources: Resources, cause: str, **needed: Any) -> Resources:
    for name, count in needed.items():
        if (asked := getattr(resources, name)) not in (None, count):
            message = f"the job's {cause} makes {name} {count}, but it asks for {asked}"
            raise UnsupportedFeature(message, [ELEMENTS[cause], name])
    return attrs.evolve(resources, **needed)


def _per_host(resources: Resources, spmd: Spmd) -> int:
    """The most processes on one host."""
    processes = resources.tasks or 1
    return min(processes, spmd.processes_per_host or round_up(processes, resources.nodes or 1))


def _cpus_per_process(resources: Resources, spmd: Spmd) -> int:
    of_job = (resources.cpus or 0) // (resources.tasks or 1)
    of_host = (resources.cpus_per_node or 0) // _per_host(resources, spmd)
    return resources.cpus_per_task or of_job or of_host or 1


def _threads(resources: Resources, spmd: Spmd) -> int | None:
    if not spmd.threads_from_cpus:
        return spmd.threads_per_process
    if resources.cpus_per_node:
        return resources.cpus_per_node
    if resources.nodes or resources.tasks == 1:
        return resources.total_cpus // (resources.nodes or 1)
    message = "the CPUs on each host are not known: give processes_per_host, nodes or cpus_per_node"
    raise UnsupportedFeature(message, [ELEMENTS["threads_per_process"]])
