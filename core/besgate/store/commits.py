"""The commits that carry a job's life, and the event log and the counts that they keep in step.

The front adds a job, and the engine changes and removes it. A sweep is counted by its members,
except in an owner's total, where it is one job.
"""

import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import attrs
from msgspec import structs

from besgate.model import Event, Outcome, ServiceUnavailable, clock, codec
from besgate.store.database import Connection, Repository, Row, Table, from_json, to_json
from besgate.store.pieces import run_in_pieces, with_rests
from besgate.store.records import (
    NEW_ID,
    PIECE,
    Commit,
    Description,
    JobRecord,
    NewJob,
    grouped,
    pieces,
    weight_of,
)

NO_JOB = 0
"""The subject of an event that only marks where the numbers go on after a restore."""

# The second condition is always true. It steers SQLite to the index of unfinished jobs.
EVERY_UNFINISHED = "outcome IS NULL AND created_at > 0"

IS_WHOLE = "(parent IS NULL OR parent NOT IN (SELECT id FROM partial_sweeps))"
"""A row of `jobs` is no job while its sweep is only partly written."""
_GIVEN_UP, _ABANDONED_SECONDS = 0, 600

# The engine holds every job in flight in memory, so records share the values that most have alike.
_ALIKE = ("owner", "account", "backend", "array_key", "line")
JOBS = Table("jobs", JobRecord, **dict.fromkeys(_ALIKE, sys.intern))
_EVENTS = Table("(SELECT *, job_id AS job FROM events) AS events", Event)

_NOTHING_SHARED = Description(job={})
_PARTS = [part.name for part in attrs.fields(Description)]
_parts_of, _owner = attrgetter(*_PARTS), attrgetter("owner")
_RESERVE = "UPDATE counters SET value = value + ? WHERE name = 'job' RETURNING value"
_IN_EVENTS = ("parent", "owner", "state", "substate", "outcome", "exit_code", "reason")
_shown = attrgetter(*_IN_EVENTS)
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
_FILTERED_BY = """id, parent, exit_code, owner, account, backend, name, project, queue, native_id,
    state, substate, outcome, template_token, created_at, started_at, ended_at"""
_KEEP_USAGE = f"""
    INSERT INTO past_jobs ({_FILTERED_BY}, {AMOUNTS})
    SELECT {_FILTERED_BY}, {USED} FROM jobs WHERE id IN ? AND members IS NULL"""
_KEEP_LEFTOVERS = """
    INSERT INTO leftovers (id, owner, account, name, home, ended_at)
    SELECT id, owner, account, name, home, ended_at FROM jobs WHERE id IN ?"""


class JobCommits(Repository):
    """The part of `StoredJobs` that has events or counts to keep."""

    _log_has_secrets = True  # as a process that crashed may have left it

    def by_key(self, owner: str, key: str) -> JobRecord | None:
        wanted = "WHERE owner = ? AND idempotency_key = ?"
        is_used = self._database.read(f"SELECT 1 FROM jobs {wanted}", owner, key)  # a miss is quick
        found = JOBS.select(self._database, wanted, owner, key) if is_used else []
        return found[0] if found else None

    def unfinished(self, owner: str) -> int:
        return self._database.value("SELECT unfinished FROM job_counts WHERE owner = ?", owner) or 0

    def add(self, batch: Sequence[NewJob]) -> list[JobRecord | None]:
        """Store jobs in one commit, and return their records. A key that its owner has used gives
        the earlier job instead, and a job that is over its owner's limit gives None.

        One that has an id keeps it, as in a restore. A sweep has its own from `add_members`.
        """
        self._database.require_room()
        answers, added, unfinished = list[JobRecord | None](), list[_Ready](), {}
        keyed: dict[tuple[str, str | None], JobRecord] = {}
        ready = list(_with_descriptions(batch))
        with self._database.write() as write:
            needed = sum(not new.record.id for new in batch)
            last_id = write.value(_RESERVE, needed) - needed
            for owner, jobs in grouped((new.record for new in batch), _owner).items():
                unfinished[owner] = JobCommits(write).unfinished(owner)
                if keys := [job.idempotency_key for job in jobs if job.idempotency_key]:
                    used = JOBS.select(
                        write, "WHERE owner = ? AND idempotency_key IN ?", owner, keys
                    )
                    keyed |= {(owner, job.idempotency_key): job for job in used}
            for new, description in ready:
                job, key, runs = new.record, new.record.idempotency_key, len(new.record.run_ids)
                answer = keyed.get((job.owner, key)) if key else None
                is_new = answer is None and unfinished[job.owner] + runs <= new.max_unfinished
                if job.members:
                    _note_progress(write, job.id, time.time() if is_new else _GIVEN_UP)
                if is_new:
                    job_id = job.id or (last_id := last_id + 1)
                    keyed[job.owner, key] = answer = _numbered(job, job_id)
                    added.append((answer, description, new))
                    unfinished[job.owner] += runs
                answers.append(answer)
            _publish(write, added)
        return answers

    def add_members(self, sweep: NewJob, members: Iterable[NewJob]) -> None:
        """Store them in pieces, unseen until the sweep is added. It gets an id if it lacks one."""
        size = len(sweep.record.run_ids)
        with self._database.write() as write:
            first = sweep.record.id or write.value(_RESERVE, size + 1) - size
            write.insert("partial_sweeps", id=first, written_at=time.time())
        sweep.record = sweep.record.changed(id=first)
        numbered = enumerate(_with_descriptions(members, sweep.shared), first + 1)
        ready = ((_numbered(new.record, n, first), text, new) for n, (new, text) in numbered)
        for piece in pieces(ready, lambda each: weight_of(each[2]) + len(each[1]) // 1000):
            self._database.require_room()
            with self._database.write() as write:
                _note_progress(write, first, time.time())
                _insert(write, piece)

    def drop_partial_sweep(self) -> bool:
        """Delete a piece of one whose writer has failed or died. False if there is none."""
        abandoned = "SELECT min(id) FROM partial_sweeps WHERE written_at < ?"
        if not (first := self._database.value(abandoned, time.time() - _ABANDONED_SECONDS)):
            return False
        piece = "DELETE FROM jobs WHERE id IN (SELECT id FROM jobs WHERE parent = ? LIMIT ?)"
        give_up = f"UPDATE partial_sweeps SET written_at = {_GIVEN_UP} WHERE id = ?"
        with self._database.write() as write:
            if write.run(give_up, first).rowcount and not write.run(piece, first, PIECE).rowcount:
                write.run("DELETE FROM partial_sweeps WHERE id = ?", first)
        self._log_has_secrets = True
        return True

    def descriptions(self, ids: Sequence[int]) -> dict[int, Description]:
        return {n: _read(own, shared) for n, own, shared in self._stored_descriptions(ids)}

    def _stored_descriptions(self, ids: Iterable[int]) -> list[tuple[int, str, Description | None]]:
        """Each with what its sweep shares, if anything."""
        query = """
            SELECT id, description, CASE WHEN members IS NULL THEN parent ELSE id END
            FROM descriptions JOIN jobs ON id = job_id WHERE job_id IN ?"""
        rows, shared = self._database.read(query, list(ids)), {}
        if sweeps := list({sweep for *_, sweep in rows if sweep}):
            query = "SELECT job_id, shared FROM descriptions WHERE job_id IN ?"
            shared = {n: _read(text) for n, text in self._database.read(query, sweeps) if text}
        return [(job_id, own, shared.get(sweep)) for job_id, own, sweep in rows]

    def save(self, commit: Commit) -> None:
        changes = {job.id: _changes(commit.before[job.id], job) for job in commit.changed.values()}
        steps = [(job.id, commit.now, *_shown(job)) for job in commit.steps]
        revised = self._stored_descriptions(commit.descriptions) if commit.descriptions else ()
        texts = [(_revised(own, base, commit.descriptions[n]), n) for n, own, base in revised]
        with self._database.write() as write:
            JOBS.update(write, changes)
            write.insert_rows("events", ("job_id", "at", *_IN_EVENTS), steps)
            write.run_many(
                "UPDATE requests SET answered_at = ?, refusal = ? WHERE number = ?",
                [
                    (commit.now, no and to_json(codec.dump(no)), n)
                    for n, no in commit.answers.items()
                ],
            )
            watch_for(write, list(map(attrs.astuple, commit.strays)))
            write.run_many("UPDATE descriptions SET description = ? WHERE job_id = ?", texts)
            if ended := [job for job in commit.changed.values() if job.outcome]:
                self._end(write, ended)

    def _end(self, write: Connection, ended: Sequence[JobRecord]) -> None:
        # The front may have set a termination time that the engine has not read.
        expire = "UPDATE jobs SET expires_at = coalesce(expires_at, ?) WHERE id = ?"
        write.run_many(expire, [(job.expires_at, job.id) for job in ended])
        runs = [job for job in ended if job.members is None]
        owners = Counter(map(_owner, runs)).items()
        write.run_many(_COUNT_OWNED, [(owner, 0, -times) for owner, times in owners])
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
        orphan = "UPDATE events SET orphaned_at = ? WHERE job_id IN ?"
        remove = "DELETE FROM jobs WHERE id IN ? RETURNING owner, parent, backend, outcome, members"
        # The members go first, so that after a crash their sweep is still there to expire.
        members = self._database.column("SELECT id FROM jobs WHERE parent IN ?", list(ids))
        for piece in with_rests([*members, *ids]):
            with self._database.write() as write:
                write.run(orphan, clock.latest(), piece)
                write.run(_KEEP_USAGE, piece)
                write.run(_KEEP_LEFTOVERS, list({*left} & {*piece}))
                gone = write.read(remove, piece)
                listed = Counter(owner for owner, parent, *_ in gone if not parent).items()
                write.run_many(_COUNT_OWNED, [(owner, -times, 0) for owner, times in listed])
                kinds = Counter((backend, end) for *_, backend, end, sweep in gone if not sweep)
                write.run_many(
                    "UPDATE ended_counts SET kept = kept - ? WHERE backend = ? AND outcome = ?",
                    [(times, *kind) for kind, times in kinds.items()],
                )
        self._log_has_secrets = True  # any text of theirs may be one

    def wipe_erased_secrets(self) -> bool:
        """Wipe them from the database's log too. False if that must be tried again."""
        self._log_has_secrets = self._log_has_secrets and not self._database.empty_log()
        return not self._log_has_secrets


_Ready = tuple[JobRecord, str, NewJob]
"""A new job, after its numbered record and its description as that is stored."""


def _numbered(job: JobRecord, job_id: int, parent: int | None = None) -> JobRecord:
    number = str(parent or job_id)
    home, directory = job.home.replace(NEW_ID, number), job.directory.replace(NEW_ID, number)
    return structs.replace(job, id=job_id, parent=parent, home=home, directory=directory)


def _note_progress(write: Connection, sweep: int, written_at: float) -> None:
    note = f"UPDATE partial_sweeps SET written_at = ? WHERE id = ? AND written_at <> {_GIVEN_UP}"
    if not write.run(note, written_at, sweep).rowcount:
        raise ServiceUnavailable("a sweep has taken too long to store")


def _insert(write: Connection, added: Sequence[_Ready]) -> None:
    jobs, descriptions, news = zip(*added, strict=True)
    JOBS.insert(write, jobs)
    shared = [new.shared and to_json(_beyond(None, new.shared)) for new in news]
    rows = list(zip((job.id for job in jobs), descriptions, shared, strict=True))
    write.insert_rows("descriptions", ("job_id", "description", "shared"), rows)
    labels = [(job.id, *label) for job in jobs if job.labels for label in job.labels.items()]
    write.insert_rows("labels", ("job_id", "name", "value"), labels)
    sealed = [(job.id, new.sealed) for job, _, new in added if new.sealed]
    write.insert_rows("secrets", ("job_id", "sealed"), sealed)


def _publish(write: Connection, added: Sequence[_Ready]) -> None:
    """Add jobs and sweeps, with their first events and those of the members."""
    if not added:
        return
    _insert(write, added)
    ranges = list[list[int]]()
    for job, _, new in added:
        if job.members:
            write.run("DELETE FROM partial_sweeps WHERE id = ?", job.id)
        if new.surroundings:
            write.insert("surroundings", job_id=job.id, sealed=new.surroundings)
        if new.dependencies:
            query, awaited = "SELECT id, outcome FROM jobs WHERE id IN ?", new.dependencies
            outcomes: dict[int, Any] = dict(write.read(query, [on for on, _ in awaited]))
            # One that has been removed since the front saw it has left no outcome.
            rows = [(job.id, on, kind, outcomes.get(on, Outcome.LOST)) for on, kind in awaited]
            write.insert_rows("dependencies", ("job_id", "awaited_id", "kind", "outcome"), rows)
        follows = ranges and ranges[-1][1] + 1 == job.id
        ranges.append([ranges.pop()[0] if follows else job.id, job.run_ids[-1]])
    write.run_many(_LOG_NEW, ranges)
    for owner, jobs in grouped((job for job, *_ in added), _owner).items():
        write.run(_COUNT_OWNED, owner, len(jobs), sum(len(job.run_ids) for job in jobs))


def _with_descriptions(
    jobs: Iterable[NewJob], shared: Description | None = None
) -> Iterator[tuple[NewJob, str]]:
    """Each with the text that is stored. What like jobs have in common is worked out once."""
    last = None
    for new in jobs:
        if new.description is not last:
            parts = _beyond(shared or new.shared, last := new.description)
        yield new, to_json(parts | {"job": {**parts["job"], **new.own}})


def _beyond(shared: Description | None, description: Description) -> dict[str, Any]:
    """The parts in which it differs. A null takes one of the job's fields away."""
    base, job = shared or _NOTHING_SHARED, description.job
    parts = zip(_PARTS, _parts_of(description), _parts_of(base), strict=True)
    fields = {
        name: job.get(name) for name in {**base.job, **job} if job.get(name) != base.job.get(name)
    }
    return {name: part for name, part, usual in parts if part != usual} | {"job": fields}


def _revised(stored: str, shared: Description | None, new: Description) -> str:
    job = {**new.job, "script": _read(stored, shared).job.get("script")}
    return to_json(_beyond(shared, attrs.evolve(new, job=job)))


def _read(stored: str, shared: Description | None = None) -> Description:
    base, own = shared or _NOTHING_SHARED, from_json(stored)
    job = {name: v for name, v in {**base.job, **own["job"]}.items() if v is not None}
    return Description(**dict(zip(_PARTS, _parts_of(base), strict=True)) | own | {"job": job})


def _changes(before: JobRecord, job: JobRecord) -> dict[str, Any]:
    values = zip(JOBS.fields, structs.astuple(before), structs.astuple(job), strict=True)
    return {name: new for name, old, new in values if old != new and name != "expires_at"}


def watch_for(write: Connection, strays: Sequence[Row]) -> None:
    """An attempt can be given up more than once, and then keeps the later of its times."""
    write.run_many(_WATCH, strays)


class Counts(Repository):
    def unfinished(self) -> list[Row]:
        """Backend, phase, state, and how many."""
        return self._database.read(f"""
            SELECT backend, phase, state, count(*) FROM jobs
            WHERE {EVERY_UNFINISHED} AND members IS NULL AND {IS_WHOLE}
            GROUP BY state, phase, backend""")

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
        query = "SELECT number FROM events WHERE orphaned_at < ? AND number < ?"
        old = self._database.column(query, orphaned_before, self.last())
        run_in_pieces(self._database, old, "DELETE FROM events WHERE number IN ?")

    def _select(self, where: str, *values: object) -> list[Event]:
        return _EVENTS.select(self._database, f"WHERE {where} ORDER BY number", *values)
