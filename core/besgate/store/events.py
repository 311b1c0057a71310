"""The event log."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, bindparam, func, select

from besgate.model import Event, State
from besgate.store.database import Prepared, Repository
from besgate.store.records import JobRecord
from besgate.store.tables import events, rows_of

NO_JOB = 0
"""The subject of a row that only marks where the numbers go on after a restore."""

_COPIED = ("parent", "owner", "state", "substate", "outcome", "exit_code", "reason")
_COPY = attrgetter(*_COPIED)

_INSERT = events.insert()
_LAST = Prepared(select(func.max(events.c.number)))
_IN_WINDOW = events.c.number.between(bindparam("first"), bindparam("last"))
_SUBJECTS = select(events.c.job_id, events.c.parent, events.c.owner).where(_IN_WINDOW)


def log_steps(write: Connection, steps: Sequence[JobRecord], at: float | None = None) -> None:
    """Add an event for each record. Without `at`, its time is that of the job's creation."""
    if steps:
        values = ((job.id, at or job.created_at, *_COPY(job)) for job in steps)
        write.execute(_INSERT, rows_of(("job_id", "at", *_COPIED), values))


class Events(Repository):
    def last(self) -> int:
        return int(self._database.look_up(_LAST)[0][0] or 0)

    def first_after(self, number: int) -> int:
        query = select(func.min(events.c.number)).where(events.c.number > number)
        return int(self._database.value(query) or number + 1)

    def of(self, job_id: int) -> list[Event]:
        query = select(events).where(events.c.job_id == job_id).order_by(events.c.number)
        return list(map(_event, self._database.read(query)))

    def spans(self, jobs: Collection[int]) -> dict[int, Row[Any]]:
        """Each job's `owner`, and the numbers of its `first` event and of its `end`, if any."""
        query = select(
            events.c.job_id,
            events.c.owner,
            func.min(events.c.number).label("first"),
            func.max(events.c.number).filter(events.c.outcome.is_not(None)).label("end"),
        )
        grouped = query.where(events.c.job_id.in_(set(jobs) - {NO_JOB})).group_by(
            events.c.job_id, events.c.owner
        )
        return {row.job_id: row for row in self._database.read(grouped)}

    def subjects(self, first: int, last: int) -> Sequence[Row[Any]]:
        """The job, its parent and its owner, of each event."""
        return self._database.read(_SUBJECTS, {"first": first, "last": last})

    def between(
        self, first: int, last: int, *, owner: str | None, jobs: Collection[int], members: bool
    ) -> list[Event]:
        """With no `owner`, everyone's; with no `jobs`, those of every job."""
        wanted: ColumnElement[bool] = _IN_WINDOW & (events.c.job_id != NO_JOB)
        if jobs:
            named = events.c.job_id.in_(jobs)
            wanted &= named | events.c.parent.in_(jobs) if members else named
        elif not members:
            wanted &= events.c.parent.is_(None)
        if owner is not None:
            wanted &= events.c.owner == owner
        query = select(events).where(wanted).order_by(events.c.number)
        return list(map(_event, self._database.read(query, {"first": first, "last": last})))

    def forget(self, orphaned_before: float) -> None:
        # The newest stays, as it tells which number a cursor may have reached.
        old = (events.c.orphaned_at < orphaned_before) & (events.c.number < self.last())
        self._database.delete_any(events, old)


def _event(row: Row[Any]) -> Event:
    return Event(
        number=row.number,
        job=row.job_id,
        parent=row.parent,
        at=datetime.fromtimestamp(row.at, UTC),
        state=State(row.state),
        substate=row.substate,
        outcome=row.outcome,
        exit_code=row.exit_code,
        reason=row.reason,
    )
