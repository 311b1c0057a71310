"""A JSDL filter: `besgate submit --qos short` on the local backend, which has no QOS of its own."""

from besgate.hookspecs import Target, Translation, hookimpl, reads
from besgate.model import Job, UnsupportedFeature

SECONDS = {"short": 600, "long": 86400}


@hookimpl
@reads("resources")
def besgate_jsdl_filter(job: Job, target: Target) -> Translation | None:
    if target.driver != "local" or not (qos := job.resources.qos):
        return None
    if qos not in SECONDS:
        raise UnsupportedFeature(f"the QOS must be {' or '.join(SECONDS)}", ["qos"])
    limit = SECONDS[qos]
    if (job.resources.wall_time or 0) > limit:
        raise UnsupportedFeature(f"the QOS {qos} allows {limit} s", ["wall_time"])
    seconds = job.resources.wall_time or limit
    return Translation(options={"wall_time": str(seconds)}, honoured=frozenset({"qos"}))
