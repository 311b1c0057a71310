"""Jobs, their descriptions and their events."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import attrs
from sqlalchemy import ColumnElement, Connection, Select, bindparam, func, select

from besgate.model import Event, Outcome, Phase, State
from besgate.store.database import Database
from besgate.store.records import IN_FLIGHT, JOB_FIELDS, JobRecord, NewJob, Stray
from besgate.store.tables import (
    counters,
    descriptions,
    events,
    job_counts,
    jobs,
    labels,
    secrets,
    strays,
)

_ENGINE_FIELDS = (
    *("phase", "state", "substate", "reason", "attempt", "tag", "native_id", "doubts", "queue"),
    *("hosts", "verdict", "outcome", "exit_code", "usage", "started_at", "ended_at", "expires_at"),
)
_IDS_PER_QUERY = 10_000

# What a request or a pass of the engine runs is built once: building costs more than running.
_JOBS = select(*(jobs.c[name] for name in JOB_FIELDS))
_BY_ID = _JOBS.where(jobs.c.id == bindparam("id"))
_BY_IDS = _JOBS.where(jobs.c.id.in_(bindparam("ids", expanding=True)))
_BY_KEY = _JOBS.where(
    jobs.c.owner == bindparam("owner"), jobs.c.idempotency_key == bindparam("key")
)
_IN_PHASE = (jobs.c.backend == bindparam("backend")) & (jobs.c.phase == bindparam("phase"))
_NEXT_OWNER = select(func.min(jobs.c.owner)).where(_IN_PHASE, jobs.c.owner > bindparam("after"))
_OLDEST = (
    _JOBS.where(_IN_PHASE, jobs.c.owner == bindparam("owner"))
    .order_by(jobs.c.id)
    .limit(bindparam("limit"))
)
_UNFINISHED = jobs.c.outcome.is_(None)
_TO_STOP = _JOBS.where(
    jobs.c.backend == bindparam("backend"), jobs.c.stop.is_not(None), _UNFINISHED
)
_DESCRIPTION = select(descriptions.c.jsdl, descriptions.c.options).where(
    descriptions.c.job_id == bindparam("id")
)
_RESERVE_IDS = (
    counters.update()
    .where(counters.c.name == "job")
    .values(value=counters.c.value + bindparam("count"))
    .returning(counters.c.value)
)
_INSERT_JOB, _INSERT_DESCRIPTION = jobs.insert(), descriptions.insert()
_INSERT_EVENT = events.insert()
_COUNT = (
    job_counts.update()
    .where(job_counts.c.owner == bindparam("whose"))
    .values(
        jobs=job_counts.c.jobs + bindparam("more"),
        unfinished=job_counts.c.unfinished + bindparam("more_unfinished"),
    )
)
_UNFINISHED_COUNT = select(job_counts.c.unfinished).where(job_counts.c.owner == bindparam("owner"))
_UPDATE = jobs.update().where(jobs.c.id == bindparam("job"))


def _columns(record: JobRecord, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def _event(record: JobRecord, at: float) -> dict[str, Any]:
    return {"job_id": record.id, "at": at, **_columns(record, ("state", "substate", "reason"))}


def _count(write: Connection, owners: Iterable[str], *, total: int, unfinished: int) -> None:
    """Change the counts by so much for each time that an owner is named."""
    for owner, times in Counter(owners).items():
        change = {"whose": owner, "more": total * times, "more_unfinished": unfinished * times}
        if not write.execute(_COUNT, change).rowcount:
            write.execute(job_counts.insert(), {"owner": owner, "jobs": 0, "unfinished": 0})
            write.execute(_COUNT, change)


class Jobs:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._log_has_secrets = True  # as a process that crashed may have left it

    def _select(self, query: Select[Any], **parameters: Any) -> list[JobRecord]:
        return [JobRecord.of(row) for row in self._database.read(query, parameters)]

    # For the fronts. An `owner` of None stands for everyone.

    def add(self, batch: Sequence[NewJob]) -> list[JobRecord | None]:
        """Store jobs in one commit. For a key that its owner has used, the answer is that job, and
        for a job that is one too many, None."""
        answers: list[JobRecord | None] = []
        added = []
        by_key: dict[tuple[str, str | None], JobRecord] = {}
        with self._database.write() as write:
            unfinished = {
                owner: write.execute(_UNFINISHED_COUNT, {"owner": owner}).scalar() or 0
                for owner in {new.owner for new in batch}
            }
            last_id = write.execute(_RESERVE_IDS, {"count": len(batch)}).scalar_one()
            for job_id, new in enumerate(batch, start=last_id - len(batch) + 1):
                owner, key = new.owner, new.idempotency_key
                if key is not None and (owner, key) not in by_key:
                    for row in write.execute(_BY_KEY, {"owner": owner, "key": key}):
                        by_key[owner, key] = JobRecord.of(row)
                record = None if key is None else by_key.get((owner, key))
                if record is None and unfinished[owner] < new.max_unfinished:
                    by_key[owner, key] = record = new.record(job_id)
                    added.append((record, new))
                    unfinished[owner] += 1
                answers.append(record)
            if added:
                write.execute(_INSERT_JOB, [_columns(record, JOB_FIELDS) for record, _ in added])
                write.execute(
                    _INSERT_DESCRIPTION,
                    [
                        {"job_id": r.id, "jsdl": new.jsdl, "options": new.options}
                        for r, new in added
                    ],
                )
                write.execute(_INSERT_EVENT, [_event(r, r.created_at) for r, _ in added])
                _count(write, (record.owner for record, _ in added), total=1, unfinished=1)
            if rows := [
                {"job_id": record.id, "name": name, "value": value}
                for record, _ in added
                for name, value in record.labels.items()
            ]:
                write.execute(labels.insert(), rows)
            if rows := [{"job_id": r.id, "sealed": new.sealed} for r, new in added if new.sealed]:
                write.execute(secrets.insert(), rows)
        return answers

    def request_stop(self, ids: Sequence[int], outcome: Outcome) -> None:
        first: ColumnElement[bool] = jobs.c.stop.is_(None)
        if outcome is Outcome.CANCELLED:
            first |= jobs.c.phase == Phase.STAGING_OUT
        request = _UPDATE.where(_UNFINISHED, first).values(stop=outcome)
        with self._database.write() as write:
            write.execute(request, [{"job": job_id} for job_id in ids])

    def release(self, job_id: int) -> None:
        """End a job's wait for its uploads."""
        waiting = _UPDATE.where(jobs.c.phase == Phase.WAITING)
        with self._database.write() as write:
            write.execute(waiting.values(phase=Phase.STAGING_IN, reason=None), {"job": job_id})

    def get(self, ids: Sequence[int]) -> dict[int, JobRecord]:
        if len(ids) == 1:
            return {record.id: record for record in self._select(_BY_ID, id=ids[0])}
        return {
            record.id: record
            for start in range(0, len(ids), _IDS_PER_QUERY)
            for record in self._select(_BY_IDS, ids=ids[start : start + _IDS_PER_QUERY])
        }

    def by_key(self, owner: str, key: str) -> JobRecord | None:
        return next(iter(self._select(_BY_KEY, owner=owner, key=key)), None)

    def count(self, owner: str | None) -> int:
        query = select(func.sum(job_counts.c.jobs))
        query = query if owner is None else query.where(job_counts.c.owner == owner)
        return int(self._database.read(query)[0][0] or 0)

    def description(self, job_id: int) -> tuple[bytes, Mapping[str, str]] | None:
        """The effective JSDL, and the native options that the filters made of it."""
        rows = self._database.read(_DESCRIPTION, {"id": job_id})
        return (rows[0].jsdl, rows[0].options) if rows else None

    def history(self, job_id: int) -> list[Event]:
        query = select(events).where(events.c.job_id == job_id).order_by(events.c.number)
        return [
            Event(
                number=row.number,
                job=row.job_id,
                at=datetime.fromtimestamp(row.at, UTC),
                state=State(row.state),
                substate=row.substate,
                reason=row.reason,
            )
            for row in self._database.read(query)
        ]

    def last_event(self) -> int:
        return int(self._database.read(select(func.max(events.c.number)))[0][0] or 0)

    def ended_between(self, after_event: int, last_event: int) -> set[int]:
        query = select(events.c.job_id).where(
            events.c.number.between(after_event + 1, last_event),
            events.c.state.in_([state for state in State if state.ended]),
        )
        return {row.job_id for row in self._database.read(query)}

    def backends_in_use(self) -> set[str]:
        # The second condition is always true. It steers SQLite to the index of unfinished jobs.
        query = select(jobs.c.backend).where(_UNFINISHED, jobs.c.created_at > 0)
        return {row.backend for row in self._database.read(query)}

    # For the engine.

    def save(
        self,
        records: Sequence[JobRecord],
        visible: Sequence[JobRecord],
        abandoned: Sequence[Stray],
        now: float,
    ) -> None:
        """In one commit: the records, an event for each visible step, and the attempts to watch."""
        with self._database.write() as write:
            write.execute(_UPDATE, [{"job": r.id, **_columns(r, _ENGINE_FIELDS)} for r in records])
            _count(write, (r.owner for r in records if r.outcome), total=0, unfinished=-1)
            if ended := [{"job": r.id} for r in records if r.outcome and r.staged]:
                erase = secrets.delete().where(secrets.c.job_id == bindparam("job"))
                self._log_has_secrets |= write.execute(erase, ended).rowcount > 0
            if visible:
                write.execute(_INSERT_EVENT, [_event(step, now) for step in visible])
            if abandoned:
                write.execute(strays.insert(), [attrs.asdict(stray) for stray in abandoned])

    def owners_in(self, backend: str, phase: Phase) -> Iterator[str]:
        """One step through the index for each owner, however many jobs they have waiting."""
        owner, where = "", {"backend": backend, "phase": phase}
        while owner := self._database.read(_NEXT_OWNER, {**where, "after": owner})[0][0]:
            yield owner

    def oldest(self, backend: str, phase: Phase, owner: str, limit: int) -> list[JobRecord]:
        return self._select(_OLDEST, backend=backend, phase=phase, owner=owner, limit=limit)

    def wipe_erased_secrets(self) -> bool:
        """False if that must be tried again."""
        self._log_has_secrets = self._log_has_secrets and not self._database.empty_log()
        return not self._log_has_secrets

    def sealed(self, job_id: int) -> bytes | None:
        rows = self._database.read(select(secrets.c.sealed).where(secrets.c.job_id == job_id))
        return rows[0].sealed if rows else None

    def in_flight(self, backend: str) -> list[JobRecord]:
        return self._select(_JOBS.where(jobs.c.backend == backend, jobs.c.phase.in_(IN_FLIGHT)))

    def to_stop(self, backend: str) -> list[JobRecord]:
        return self._select(_TO_STOP, backend=backend)

    def overdue(self, created_before: float) -> list[int]:
        query = select(jobs.c.id).where(
            _UNFINISHED, jobs.c.created_at < created_before, jobs.c.stop.is_(None)
        )
        return [row.id for row in self._database.read(query)]

    def expired(self, now: float, limit: int) -> list[JobRecord]:
        due = _JOBS.where(jobs.c.expires_at.is_not(None), jobs.c.expires_at <= now)
        return self._select(due.order_by(jobs.c.expires_at).limit(limit))

    def keep_until(self, ids: Sequence[int], moment: float) -> None:
        with self._database.write() as write:
            write.execute(jobs.update().where(jobs.c.id.in_(ids)).values(expires_at=moment))

    def delete(self, ids: Sequence[int]) -> None:
        with self._database.write() as write:
            deleted = write.execute(jobs.delete().where(jobs.c.id.in_(ids)).returning(jobs.c.owner))
            _count(write, deleted.scalars().all(), total=-1, unfinished=0)

    def strays(self, backend: str) -> list[Stray]:
        rows = self._database.read(select(strays).where(strays.c.backend == backend))
        return [Stray(**row._asdict()) for row in rows]

    def forget_strays(self, tags: Sequence[str]) -> None:
        forget = strays.delete().where(strays.c.tag == bindparam("forgotten"))
        with self._database.write() as write:
            write.execute(forget, [{"forgotten": tag} for tag in tags])
