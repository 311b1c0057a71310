"""Adding up a job's runs. `store.usage` does the same in SQL, for many jobs."""

from typing import Any

from besgate.store import JobRecord


def usage_so_far(job: JobRecord, seconds: float | None) -> dict[str, Any] | None:
    """Its last run and those before. That run took `seconds`, unless its scheduler says better."""
    total = {name: amount for name, amount in (job.usage or {}).items() if amount is not None}
    if seconds is not None:
        total.setdefault("wall_time", seconds)
    if {"wall_time", "cpus"} <= total.keys():
        total["core_time"] = total["wall_time"] * total["cpus"]
    for name, earlier in (job.earlier_usage or {}).items():
        if name in ("wall_time", "core_time", "cpu_time", "network"):
            total[name] = total.get(name, 0) + earlier
        else:
            total[name] = max(total.get(name, 0), earlier)
    return total or None
