"""What jobs have used in all their runs. A row of `past_jobs` keeps that once a job is gone."""

from typing import Any

from besgate.store.records import JobRecord


def _with_earlier(name: str, last: str) -> str:
    earlier = f"CAST(earlier_usage ->> '{name}' AS DOUBLE)"
    return f"coalesce({last} + {earlier}, {last}, {earlier}) AS {name}"


_WALL_TIME = "coalesce(CAST(usage ->> 'wall_time' AS DOUBLE), ended_at - started_at)"
_PEAK = "CAST(usage ->> 'max_memory' AS INTEGER)"
_EARLIER_PEAK = "CAST(earlier_usage ->> 'max_memory' AS INTEGER)"
AMOUNTS = "wall_time, core_time, cpu_time, max_memory"
USED = f"""{_with_earlier("wall_time", _WALL_TIME)},
    {_with_earlier("core_time", f"{_WALL_TIME} * CAST(usage ->> 'cpus' AS DOUBLE)")},
    {_with_earlier("cpu_time", "CAST(usage ->> 'cpu_time' AS DOUBLE)")},
    CASE WHEN {_EARLIER_PEAK} > {_PEAK} THEN {_EARLIER_PEAK}
        ELSE coalesce({_PEAK}, {_EARLIER_PEAK}) END AS max_memory"""
"""The `AMOUNTS` of a row of `jobs`. `past_jobs` has a column for each."""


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
