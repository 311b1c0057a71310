"""The two commits that carry a job's life, the front's and the engine's.

Each keeps the counts of the jobs, as counting rows is slow. A sweep is counted by its members,
except in an owner's total, where it is one job.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
from sqlalchemy import Connection, Row, bindparam, func, select

from besgate.store import events, pending
from besgate.store.database import Repository
from besgate.store.pending import watch_for
from besgate.store.records import (
    JOB_FIELDS,
    NEW_ID,
    Commit,
    Description,
    JobRecord,
    NewJob,
    values_of,
)
from besgate.store.tables import (
    EVERY_UNFINISHED,
    JOBS,
    counters,
    descriptions,
    ended_counts,
    job_counts,
    jobs,
    labels,
    rows_of,
    secrets,
    surroundings,
)

_KIND = jobs.c["backend", "phase", "state"]
_UNFINISHED = (
    select(*_KIND, func.count())
    .where(EVERY_UNFINISHED, jobs.c.members.is_(None))
    .group_by(*reversed(list(_KIND)))
)
_ENDED = select(*ended_counts.c["backend", "outcome", "kept", "ever"])
_COUNT_ENDED = (
    ended_counts.update()
    .where(ended_counts.c.backend == bindparam("of"), ended_counts.c.outcome == bindparam("how"))
    .values(
        kept=ended_counts.c.kept + bindparam("more"), ever=ended_counts.c.ever + bindparam("new")
    )
)
_COUNT_OWNED = (
    job_counts.update()
    .where(job_counts.c.owner == bindparam("whose"))
    .values(
        jobs=job_counts.c.jobs + bindparam("more"),
        unfinished=job_counts.c.unfinished + bindparam("more_unfinished"),
    )
)
_UNFINISHED_OF = select(job_counts.c.unfinished).where(job_counts.c.owner == bindparam("owner"))
# What a request or a pass of the engine runs is built once: building costs more than running.
BY_KEY = JOBS.where(jobs.c.owner == bindparam("owner"), jobs.c.idempotency_key == bindparam("key"))
_RESERVE_IDS = (
    counters.update()
    .where(counters.c.name == "job")
    .values(value=counters.c.value + bindparam("count"))
    .returning(counters.c.value)
)
_INSERTS = {table: table.insert() for table in (jobs, descriptions, labels, secrets, surroundings)}
_UPDATE = jobs.update().where(jobs.c.id == bindparam("job"))
# The front may have set a termination time that the engine has not read.
_EXPIRE = _UPDATE.values(expires_at=func.coalesce(jobs.c.expires_at, bindparam("expiry")))
_REVISE = descriptions.update().where(descriptions.c.job_id == bindparam("job"))
_ERASE = secrets.delete().where(secrets.c.job_id == bindparam("job"))


def unfinished_of(write: Connection, owner: str) -> int:
    return write.execute(_UNFINISHED_OF, {"owner": owner}).scalar() or 0


def count_owned(
    write: Connection, owners: Iterable[str], *, total: int = 0, unfinished: int = 0
) -> None:
    """Change the counts by so much for each time that an owner is named."""
    for owner, times in Counter(owners).items():
        change = {"whose": owner, "more": total * times, "more_unfinished": unfinished * times}
        if not write.execute(_COUNT_OWNED, change).rowcount:
            write.execute(job_counts.insert(), {"owner": owner, "jobs": 0, "unfinished": 0})
            write.execute(_COUNT_OWNED, change)


def count_ended(write: Connection, ended: Iterable[JobRecord | Row[Any]], step: int) -> None:
    """A step of 1 as they end, and of -1 as they are removed."""
    kinds = Counter((job.backend, job.outcome) for job in ended if job.outcome and not job.members)
    for (backend, outcome), times in kinds.items():
        change = {"of": backend, "how": outcome, "more": step * times, "new": max(step, 0) * times}
        if not write.execute(_COUNT_ENDED, change).rowcount and step > 0:
            first = {"backend": backend, "outcome": outcome, "kept": times, "ever": times}
            write.execute(ended_counts.insert(), first)


class Counts(Repository):
    def unfinished(self) -> Sequence[Sequence[Any]]:
        """Backend, phase, state, and how many."""
        return self._database.read(_UNFINISHED)

    def ended(self) -> Sequence[Sequence[Any]]:
        """Backend, outcome, how many are still kept, and how many there have ever been."""
        return self._database.read(_ENDED)


def add(write: Connection, batch: Sequence[NewJob]) -> list[JobRecord | None]:
    answers: list[JobRecord | None] = []
    added: list[tuple[Sequence[JobRecord], NewJob]] = []
    by_key: dict[tuple[str, str | None], JobRecord] = {}
    unfinished = {owner: unfinished_of(write, owner) for owner in {n.owner for n in batch}}
    needed = sum(len(new.descriptions) for new in batch)
    next_id = write.execute(_RESERVE_IDS, {"count": needed}).scalar_one() - needed + 1
    for new in batch:
        owner, key, size = new.owner, new.idempotency_key, len(new.descriptions)
        if key is not None and (owner, key) not in by_key:
            for row in write.execute(BY_KEY, {"owner": owner, "key": key}):
                by_key[owner, key] = JobRecord.of(row)
        record = None if key is None else by_key.get((owner, key))
        runs = max(size - 1, 1)
        if record is None and unfinished[owner] + runs <= new.max_unfinished:
            added.append((records := _numbered(new.records, next_id), new))
            by_key[owner, key] = record = records[0]
            unfinished[owner] += runs
        next_id += size
        answers.append(record)
    insert(write, added)
    return answers


def _numbered(records: Sequence[JobRecord], first: int) -> list[JobRecord]:
    return [
        record.changed(
            id=first + position,
            parent=first if position else record.parent,
            home=record.home.replace(NEW_ID, str(first)),
            directory=record.directory.replace(NEW_ID, str(first)),
        )
        for position, record in enumerate(records)
    ]


def insert(write: Connection, added: Sequence[tuple[Sequence[JobRecord], NewJob]]) -> None:
    every = [record for records, _ in added for record in records]
    rows: dict[Any, list[dict[str, Any]]] = {
        jobs: rows_of(JOB_FIELDS, map(values_of, every)),
        descriptions: [
            {"job_id": record.id, "description": _as_stored(description)}
            for records, new in added
            for record, description in zip(records, new.descriptions, strict=True)
        ],
        labels: [
            {"job_id": record.id, "name": name, "value": value}
            for record in every
            for name, value in record.labels.items()
        ],
        secrets: [
            {"job_id": records[position].id, "sealed": sealed}
            for records, new in added
            for position, sealed in new.sealed.items()
        ],
        surroundings: [
            {"job_id": records[0].id, "sealed": new.surroundings}
            for records, new in added
            if new.surroundings
        ],
    }
    for table in filter(rows.__getitem__, rows):
        write.execute(_INSERTS[table], rows[table])
    for records, new in added:
        pending.add(write, records[0].id, new.dependencies)
    events.log_steps(write, every)
    count_owned(write, (job.owner for job in every if job.parent is None), total=1)
    count_owned(write, (job.owner for job in every if job.members is None), unfinished=1)


def _as_stored(description: Description) -> dict[str, Any]:
    return {
        name: value for name, value in attrs.asdict(description, recurse=False).items() if value
    }


def save(write: Connection, commit: Commit) -> bool:
    """Returns whether it has erased any secret."""
    by_columns: dict[tuple[str, ...], list[dict[str, Any]]] = defaultdict(list)
    for job in commit.changed.values():
        values = zip(JOB_FIELDS, values_of(commit.before[job.id]), values_of(job), strict=True)
        if row := {name: new for name, old, new in values if old != new and name != "expires_at"}:
            by_columns[tuple(row)].append({"job": job.id, **row})
    for rows in by_columns.values():
        write.execute(_UPDATE, rows)
    events.log_steps(write, commit.steps, commit.now)
    pending.answer(write, commit.answers, commit.now)
    watch_for(write, commit.strays)
    if revised := commit.descriptions.items():
        write.execute(_REVISE, [{"job": n, "description": _as_stored(new)} for n, new in revised])
    if not (ended := [job for job in commit.changed.values() if job.outcome]):
        return False
    write.execute(_EXPIRE, [{"job": job.id, "expiry": job.expires_at} for job in ended])
    count_owned(write, (job.owner for job in ended if job.members is None), unfinished=-1)
    count_ended(write, ended, 1)
    pending.settle(write, ended)
    staged = [{"job": job.id} for job in ended if job.has_staging]
    return bool(staged) and write.execute(_ERASE, staged).rowcount > 0
