"""The commits that carry a job's life, and the event log and the counts that they keep in step.

The front adds a job, and the engine changes and removes it. A sweep is counted by its members,
except in an owner's total, where it is one job.
"""

import math
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import attrs

from besgate.model import Event, Outcome, State, clock, codec
from besgate.store.database import Connection, Repository, Row, Table, from_json, to_json
from besgate.store.records import NEW_ID, Commit, Description, JobRecord, NewJob

NO_JOB = 0
"""The subject of an event that only marks where the numbers go on after a restore."""

# The second condition is always true. It steers SQLite to the index of unfinished jobs.
EVERY_UNFINISHED = "outcome IS NULL AND created_at > 0"

_EMPTY: Mapping[str, Any] = {}
# The engine holds every job in flight in memory, so records share the values that most have alike.
JOBS = Table(
    "jobs",
    JobRecord,
    **dict.fromkeys(("owner", "account", "backend", "array_key", "line"), sys.intern),
    **dict.fromkeys(("labels", "resources"), lambda stored: from_json(stored) or _EMPTY),
)

_IN_EVENTS = ("parent", "owner", "state", "substate", "outcome", "exit_code", "reason")
_LOG_NEW = f"""
    INSERT INTO events (job_id, at, {", ".join(_IN_EVENTS)})
    SELECT id, created_at, {", ".join(_IN_EVENTS)} FROM jobs WHERE id BETWEEN ? AND ? ORDER BY id"""
_COUNT_OWNED = """
    INSERT INTO job_counts AS old (owner, jobs, unfinished) VALUES (?, ?, ?) ON CONFLICT (owner)
    DO UPDATE SET jobs = old.jobs + excluded.jobs, unfinished = old.unfinished + excluded.unfinished
"""
_COUNT_ENDED = """
    INSERT INTO ended_counts AS old (backend, outcome, kept, ever) VALUES (?, ?, ?, ?)
    ON CONFLICT (backend, outcome)
    DO UPDATE SET kept = old.kept + excluded.kept, ever = old.ever + excluded.ever"""
_WATCH = """
    INSERT INTO strays (tag, backend, account, home, watch_until) VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (tag) DO UPDATE SET watch_until = excluded.watch_until
    WHERE strays.watch_until < excluded.watch_until"""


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
_DOOMED = "(id IN ? OR parent IN ?)"
_FILTERED_BY = """id, parent, exit_code, owner, account, backend, name, project, queue, native_id,
    state, substate, outcome, template_token, created_at, started_at, ended_at"""
_KEEP_USAGE = f"""
    INSERT INTO past_jobs ({_FILTERED_BY}, {AMOUNTS})
    SELECT {_FILTERED_BY}, {USED} FROM jobs WHERE {_DOOMED} AND members IS NULL"""
_KEEP_LEFTOVERS = """
    INSERT INTO leftovers (id, owner, account, name, home, ended_at)
    SELECT id, owner, account, name, home, ended_at FROM jobs WHERE id IN ?"""


class JobCommits(Repository):
    """The part of `StoredJobs` that has events or counts to keep."""

    _log_has_secrets = True  # as a process that crashed may have left it

    def by_key(self, owner: str, key: str) -> JobRecord | None:
        found = JOBS.select(self._database, "WHERE owner = ? AND idempotency_key = ?", owner, key)
        return found[0] if found else None

    def add(self, batch: Sequence[NewJob]) -> list[JobRecord | None]:
        """Store jobs in one commit, and return their records. A key that its owner has used gives
        the earlier job instead, and a job that is over its owner's limit gives None."""
        self._database.require_room()
        answers: list[JobRecord | None] = []
        added: dict[int, NewJob] = {}
        keyed: dict[tuple[str, str | None], JobRecord] = {}
        needed = sum(len(new.records) for new in batch)
        reserve = "UPDATE counters SET value = value + ? WHERE name = 'job' RETURNING value"
        count = "SELECT unfinished FROM job_counts WHERE owner = ?"
        with self._database.write() as write:
            by_key = JobCommits(write).by_key
            next_id = write.value(reserve, needed) - needed + 1
            limited = {new.owner for new in batch if new.max_unfinished < math.inf}
            unfinished = Counter({owner: write.value(count, owner) or 0 for owner in limited})
            for new in batch:
                owner, key, runs = new.owner, new.idempotency_key, max(len(new.records) - 1, 1)
                job = None if key is None else keyed.get((owner, key)) or by_key(owner, key)
                if job is None and unfinished[owner] + runs <= new.max_unfinished:
                    added[next_id] = new
                    keyed[owner, key] = job = _numbered(new.records[0], next_id)
                    unfinished[owner] += runs
                answers.append(job)
                next_id += len(new.records)
            insert_jobs(write, added)
        return answers

    def save(self, commit: Commit) -> None:
        changes = {job.id: _changes(commit.before[job.id], job) for job in commit.changed.values()}
        steps = {name: [getattr(job, name) for job in commit.steps] for name in _IN_EVENTS}
        steps["job_id"] = [job.id for job in commit.steps]
        steps["at"] = [commit.now or job.created_at for job in commit.steps]
        with self._database.write() as write:
            JOBS.update(write, changes)
            write.insert_many("events", steps)
            write.run_many(
                "UPDATE requests SET answered_at = ?, refusal = ? WHERE number = ?",
                [
                    (commit.now, no and to_json(codec.dump(no)), n)
                    for n, no in commit.answers.items()
                ],
            )
            watch_for(write, list(map(attrs.astuple, commit.strays)))
            write.run_many(
                "UPDATE descriptions SET description = ? WHERE job_id = ?",
                [(_as_stored(new), job_id) for job_id, new in commit.descriptions.items()],
            )
            if ended := [job for job in commit.changed.values() if job.outcome]:
                self._end(write, ended)

    def _end(self, write: Connection, ended: Sequence[JobRecord]) -> None:
        # The front may have set a termination time that the engine has not read.
        expire = "UPDATE jobs SET expires_at = coalesce(expires_at, ?) WHERE id = ?"
        write.run_many(expire, [(job.expires_at, job.id) for job in ended])
        runs = [job for job in ended if job.members is None]
        _count_owned(write, -1, listed=(), unfinished=(job.owner for job in runs))
        kinds = Counter((job.backend, job.outcome) for job in runs)
        write.run_many(_COUNT_ENDED, [(*kind, times, times) for kind, times in kinds.items()])
        settle = "UPDATE dependencies SET outcome = ? WHERE awaited_id = ?"
        write.run_many(settle, [(job.outcome, job.id) for job in ended])
        if staged := [job.id for job in ended if job.has_staging]:
            erased = write.run("DELETE FROM secrets WHERE job_id IN ?", staged).rowcount
            self._log_has_secrets |= erased > 0

    def delete(self, ids: Sequence[int], left: Sequence[int] = ()) -> None:
        """A sweep's members go with it. Their usage stays, and for a while their events. Those
        that are `left` still have something in their directories."""
        doomed = (list(ids), list(ids))
        theirs = f"job_id IN (SELECT id FROM jobs WHERE {_DOOMED})"
        counted_by = "owner, parent, backend, outcome, members"
        with self._database.write() as write:
            write.run(f"UPDATE events SET orphaned_at = ? WHERE {theirs}", clock.latest(), *doomed)
            write.run(_KEEP_USAGE, *doomed)
            write.run(_KEEP_LEFTOVERS, list(left))
            gone = write.read(f"DELETE FROM jobs WHERE {_DOOMED} RETURNING {counted_by}", *doomed)
            listed = (owner for owner, parent, *_ in gone if not parent)
            _count_owned(write, -1, listed=listed, unfinished=())
            kinds = Counter((backend, outcome) for *_, backend, outcome, sweep in gone if not sweep)
            write.run_many(
                "UPDATE ended_counts SET kept = kept - ? WHERE backend = ? AND outcome = ?",
                [(times, *kind) for kind, times in kinds.items()],
            )
        self._log_has_secrets = True  # any text of theirs may be one

    def wipe_erased_secrets(self) -> bool:
        """Wipe them from the database's log too. False if that must be tried again."""
        self._log_has_secrets = self._log_has_secrets and not self._database.empty_log()
        return not self._log_has_secrets


def _numbered(job: JobRecord, job_id: int) -> JobRecord:
    home, directory = (path.replace(NEW_ID, str(job_id)) for path in (job.home, job.directory))
    return job.changed(id=job_id, home=home, directory=directory)


def insert_jobs(write: Connection, added: Mapping[int, NewJob]) -> None:
    """By the id that each is to have. A sweep's members get those that follow."""
    if not added:
        return
    every = [
        (first, n, job) for first in added for n, job in enumerate(added[first].records, first)
    ]
    ids = [n for _, n, _ in every]
    JOBS.insert(
        write,
        (job for _, _, job in every),
        id=ids,
        parent=[job.parent if n == first else first for first, n, job in every],
        home=[job.home.replace(NEW_ID, str(first)) for first, _, job in every],
        directory=[job.directory.replace(NEW_ID, str(first)) for first, _, job in every],
    )
    descriptions = [_as_stored(each) for new in added.values() for each in new.descriptions]
    write.insert_many("descriptions", {"job_id": ids, "description": descriptions})
    labels = [(n, *label) for _, n, job in every for label in job.labels.items()]
    write.run_many("INSERT INTO labels (job_id, name, value) VALUES (?, ?, ?)", labels)
    sealed = [(first + n, each) for first, new in added.items() for n, each in new.sealed.items()]
    write.run_many("INSERT INTO secrets (job_id, sealed) VALUES (?, ?)", sealed)
    for first, new in added.items():
        if new.surroundings:
            write.insert("surroundings", job_id=first, sealed=new.surroundings)
        for awaited, kind in new.dependencies:
            # One that has been removed since the front saw it has left no outcome.
            outcomes = write.column("SELECT outcome FROM jobs WHERE id = ?", awaited)
            outcome = outcomes[0] if outcomes else Outcome.LOST
            write.insert(
                "dependencies", job_id=first, awaited_id=awaited, kind=kind, outcome=outcome
            )
    write.run_many(_LOG_NEW, [(n, n + len(new.records) - 1) for n, new in added.items()])
    listed = (job.owner for first, n, job in every if n == first and job.parent is None)
    runs = (job.owner for _, _, job in every if job.members is None)
    _count_owned(write, 1, listed=listed, unfinished=runs)


def _as_stored(description: Description) -> str:
    fields = attrs.asdict(description, recurse=False)
    return to_json({name: value for name, value in fields.items() if value})


def _changes(before: JobRecord, job: JobRecord) -> dict[str, Any]:
    values = zip(JOBS.fields, JOBS.values_of(before), JOBS.values_of(job), strict=True)
    return {name: new for name, old, new in values if old != new and name != "expires_at"}


def _count_owned(
    write: Connection, step: int, *, listed: Iterable[str], unfinished: Iterable[str]
) -> None:
    """Change each of an owner's two counts by `step`, for each time that it names them."""
    jobs, runs = Counter(listed), Counter(unfinished)
    owners = jobs.keys() | runs.keys()
    write.run_many(_COUNT_OWNED, [(each, step * jobs[each], step * runs[each]) for each in owners])


def watch_for(write: Connection, strays: Sequence[Row]) -> None:
    """An attempt can be given up more than once, and then keeps the later of its times."""
    write.run_many(_WATCH, strays)


class Counts(Repository):
    def unfinished(self) -> list[Row]:
        """Backend, phase, state, and how many."""
        return self._database.read(f"""
            SELECT backend, phase, state, count(*) FROM jobs
            WHERE {EVERY_UNFINISHED} AND members IS NULL GROUP BY state, phase, backend""")

    def ended(self) -> list[Row]:
        """Backend, outcome, how many are still kept, and how many there have ever been."""
        return self._database.read("SELECT backend, outcome, kept, ever FROM ended_counts")


class Span(NamedTuple):
    """A job's owner, and the numbers of its first event and of its end."""

    owner: str
    first: int
    end: int | None


class Events(Repository):
    def last(self) -> int:
        return self._database.value("SELECT max(number) FROM events") or 0

    def first_after(self, number: int) -> int:
        query = "SELECT min(number) FROM events WHERE number > ?"
        return self._database.value(query, number) or number + 1

    def of(self, job_id: int) -> list[Event]:
        return self._select("job_id = ?", job_id)

    def spans(self, jobs: Collection[int]) -> dict[int, Span]:
        query = """
            SELECT job_id, owner, min(number), max(number) FILTER (WHERE outcome IS NOT NULL)
            FROM events WHERE job_id IN ? GROUP BY job_id, owner"""
        rows = self._database.read(query, list(set(jobs) - {NO_JOB}))
        return {job_id: Span(*span) for job_id, *span in rows}

    def subjects(self, first: int, last: int) -> list[Row]:
        """The job, its parent and its owner, of each event."""
        query = "SELECT job_id, parent, owner FROM events WHERE number BETWEEN ? AND ?"
        return self._database.read(query, first, last)

    def between(
        self, first: int, last: int, *, owner: str | None, jobs: Collection[int], members: bool
    ) -> list[Event]:
        """With no `owner`, everyone's; with no `jobs`, those of every job."""
        wanted = f"number BETWEEN ? AND ? AND job_id <> {NO_JOB}"
        values: list[object] = [first, last]
        if jobs:
            wanted += " AND (job_id IN ? OR parent IN ?)" if members else " AND job_id IN ?"
            values += [list(jobs)] * (2 if members else 1)
        elif not members:
            wanted += " AND parent IS NULL"
        if owner is not None:
            return self._select(f"{wanted} AND owner = ?", *values, owner)
        return self._select(wanted, *values)

    def forget(self, orphaned_before: float) -> None:
        # The newest stays, as it tells which number a cursor may have reached.
        old = "events WHERE orphaned_at < ? AND number < ?"
        self._database.delete_any(old, orphaned_before, self.last())

    def _select(self, where: str, *values: object) -> list[Event]:
        query = f"""
            SELECT number, job_id, parent, at, state, substate, outcome, exit_code, reason
            FROM events WHERE {where} ORDER BY number"""
        rows = self._database.read(query, *values)
        return [
            Event(
                number=number,
                job=job,
                parent=parent,
                at=datetime.fromtimestamp(at, UTC),
                state=State(state),
                substate=substate,
                outcome=outcome,
                exit_code=exit_code,
                reason=reason,
            )
            for number, job, parent, at, state, substate, outcome, exit_code, reason in rows
        ]
