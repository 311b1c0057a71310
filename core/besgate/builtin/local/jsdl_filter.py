"""What one machine can honour of a job's resources."""

from besgate.hookspecs import NODE_REQUIREMENTS, Target, Translation, hookimpl, reads
from besgate.model import Job, UnsupportedFeature

_CPUS = {"tasks", "tasks_per_node", "cpus", "cpus_per_node", "cpus_per_task"}
_MEMORY = {"memory", "memory_per_node", "memory_per_cpu"}
_DISK = {"disk", "disk_per_node"}
# There is nothing to charge here, so the account is honoured by being kept with the job.
# And the service's own order of dispatch is the only queue, so it honours the priority.
_OTHERS = {"project", "priority", "wall_time", "nodes", "exclusive"}
_HONOURED = NODE_REQUIREMENTS | _CPUS | _MEMORY | _DISK | _OTHERS


@hookimpl
@reads("resources")
def besgate_jsdl_filter(job: Job, target: Target) -> Translation | None:
    if target.driver != "local":
        return None
    wanted = job.resources

    def within(fields: set[str], amount: int, available: int | None, unit: str) -> None:
        if available is not None and amount > available:
            raise UnsupportedFeature(
                f"the job needs {amount:,} {unit}, and backend {target.name!r} has {available:,}",
                sorted(fields & wanted.requested()),
            )

    by_cpu = (wanted.memory_per_cpu or 0) * wanted.total_cpus
    memory = max(wanted.memory or 0, wanted.memory_per_node or 0, by_cpu)
    disk = max(wanted.disk or 0, wanted.disk_per_node or 0)
    target.eligible_nodes(job)
    within({"nodes"}, wanted.nodes or 1, 1, "nodes")
    within(_CPUS, wanted.total_cpus, target.settings.slots, "slots")
    if memory:
        within(_MEMORY, memory, target.nodes[0].memory, "bytes of memory")
    if disk:
        within(_DISK, disk, target.nodes[0].disk, "bytes of temporary disk")

    limits = {"wall_time": wanted.wall_time, "memory": memory}
    return Translation(
        options={name: str(limit) for name, limit in limits.items() if limit},
        honoured=_HONOURED,
        slots=target.settings.slots if wanted.exclusive else wanted.total_cpus,
    )
