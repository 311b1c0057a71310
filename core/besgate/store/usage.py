"""What jobs have used in all their runs. A row of `past_jobs` keeps that once a job is gone."""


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
