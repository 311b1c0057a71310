"""With no scheduler's plugin behind it, all that a job can ask for is a native specification."""

from besgate.backend import NativeOptions
from besgate.hookspecs import Target, Translation, hookimpl, reads
from besgate.model import Job

_COUNTS = ("nodes", "tasks", "cpus", "cpus_per_node", "cpus_per_task")
_NATIVE = NativeOptions(valued="specification")


@hookimpl
@reads("resources", "native")
def besgate_jsdl_filter(job: Job, target: Target) -> Translation | None:
    if target.driver != "drmaa":
        return None
    options = _NATIVE.merged({}, job.native.get("drmaa", {}))
    one_cpu = _COUNTS if job.resources.total_cpus == 1 else ()  # as any scheduler gives unasked
    return Translation(options=options, honoured=frozenset({"native", *one_cpu}))
