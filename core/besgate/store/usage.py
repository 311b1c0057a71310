"""What jobs have used in all their runs. A row of `past_jobs` keeps that once a job is gone."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, case, cast, func, select

from besgate.store.records import JobRecord
from besgate.store.tables import Number, jobs, past_jobs


def _with_earlier(name: str, last: ColumnElement[Any]) -> ColumnElement[Any]:
    earlier = jobs.c.earlier_usage[name].as_float()
    return func.coalesce(last + earlier, last, earlier).label(name)


_WALL_TIME = func.coalesce(
    jobs.c.usage["wall_time"].as_float(), jobs.c.ended_at - jobs.c.started_at
)
_LAST_PEAK, _EARLIER_PEAK = (
    cast(column["max_memory"].as_string(), Number) for column in jobs.c["usage", "earlier_usage"]
)
USED = (
    _with_earlier("wall_time", _WALL_TIME),
    _with_earlier("core_time", _WALL_TIME * jobs.c.usage["cpus"].as_float()),
    _with_earlier("cpu_time", jobs.c.usage["cpu_time"].as_float()),
    case(
        (_EARLIER_PEAK > _LAST_PEAK, _EARLIER_PEAK), else_=func.coalesce(_LAST_PEAK, _EARLIER_PEAK)
    ).label("max_memory"),
)
"""Of a row of `jobs`, as the last columns of `past_jobs`."""


def keep_usage(write: Connection, doomed: ColumnElement[bool]) -> None:
    names = past_jobs.c.keys()
    runs = select(*jobs.c[tuple(names[: -len(USED)])], *USED).where(
        doomed, jobs.c.members.is_(None)
    )
    write.execute(past_jobs.insert().from_select(names, runs))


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
