"""The two commits that carry a job's life: the front's that adds it, and the engine's."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import attrs
from sqlalchemy import Connection, bindparam, func

from besgate.store import census, dependencies, events, requests
from besgate.store.columns import rows_of
from besgate.store.records import (
    JOB_FIELDS,
    Commit,
    Description,
    JobRecord,
    NewJob,
    values_of,
)
from besgate.store.strays import watch_for
from besgate.store.tables import JOBS, counters, descriptions, jobs, labels, secrets, surroundings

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


def add(write: Connection, batch: Sequence[NewJob]) -> list[JobRecord | None]:
    answers: list[JobRecord | None] = []
    added: list[tuple[Sequence[JobRecord], NewJob]] = []
    by_key: dict[tuple[str, str | None], JobRecord] = {}
    unfinished = {owner: census.unfinished_of(write, owner) for owner in {n.owner for n in batch}}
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
            added.append((records := new.records(next_id), new))
            by_key[owner, key] = record = records[0]
            unfinished[owner] += runs
        next_id += size
        answers.append(record)
    insert(write, added)
    return answers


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
        dependencies.add(write, records[0].id, new.dependencies)
    events.log_steps(write, every)
    census.count_owned(write, (job.owner for job in every if job.parent is None), total=1)
    census.count_owned(write, (job.owner for job in every if job.members is None), unfinished=1)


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
    requests.answer(write, commit.answers, commit.now)
    watch_for(write, commit.strays)
    if revised := commit.descriptions.items():
        write.execute(_REVISE, [{"job": n, "description": _as_stored(new)} for n, new in revised])
    if not (ended := [job for job in commit.changed.values() if job.outcome]):
        return False
    write.execute(_EXPIRE, [{"job": job.id, "expiry": job.expires_at} for job in ended])
    census.count_owned(write, (job.owner for job in ended if job.members is None), unfinished=-1)
    census.count_ended(write, ended, 1)
    dependencies.settle(write, ended)
    staged = [{"job": job.id} for job in ended if job.has_staging]
    return bool(staged) and write.execute(_ERASE, staged).rowcount > 0
