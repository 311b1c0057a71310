"""Jobs and their descriptions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Row, Select, Text, bindparam, cast, exists, func, select

from besgate.model import Outcome, Phase, State, clock
from besgate.store import writing
from besgate.store.database import Prepared, Repository
from besgate.store.records import (
    IN_FLIGHT,
    ApplicantRow,
    Block,
    Commit,
    Description,
    JobRecord,
    NewJob,
)
from besgate.store.tables import (
    EVERY_UNFINISHED,
    JOBS,
    TO_ACTIVATE,
    descriptions,
    events,
    job_counts,
    jobs,
    leftovers,
    secrets,
    surroundings,
)
from besgate.store.usage import keep_usage
from besgate.store.writing import BY_KEY

_IDS_PER_QUERY = 10_000

_WANTING = (Phase.STAGING_IN, Phase.READY, Phase.SUBMITTING, Phase.QUEUED, Phase.EXECUTING)

_IDS = bindparam("ids", type_=jobs.c.id.type, expanding=True)
_BY_ID = Prepared(JOBS.where(jobs.c.id == bindparam("id")))
_BY_KEY = Prepared(BY_KEY)
_BY_IDS = JOBS.where(jobs.c.id.in_(_IDS))
_IN_PHASE = (jobs.c.backend == bindparam("backend")) & (jobs.c.phase == bindparam("phase"))
_IN_ORDER = (
    JOBS.where(_IN_PHASE)
    .order_by(jobs.c.line, jobs.c.priority.desc(), jobs.c.id)
    .limit(bindparam("limit"))
)
_NEXT_HEAD = _IN_ORDER.where(jobs.c.line > bindparam("after"))
_FIRST = _IN_ORDER.where(jobs.c.line == bindparam("line"))
_SAME_ARRAY = _FIRST.where(
    jobs.c.priority == bindparam("priority"),
    jobs.c.id >= bindparam("id"),
    jobs.c.array_key == bindparam("key"),
    jobs.c.stop.is_(None),
)
_UNFINISHED = jobs.c.outcome.is_(None)
_AWAITS_TURN = jobs.c.blocks.bitwise_and(Block.TURN.value) != 0
_RUNS = jobs.c.members.is_(None)
_TO_STOP = JOBS.where(
    jobs.c.backend == bindparam("backend"), jobs.c.stop.is_not(None), _UNFINISHED, _RUNS
)
_APPLICANTS = select(*jobs.c[ApplicantRow._fields[:-1]], cast(jobs.c.resources, Text))
# One in another phase was requeued with a change, and its old attempt is not over yet.
_TO_ACTIVATE = _APPLICANTS.where(TO_ACTIVATE, jobs.c.phase == Phase.WAITING, jobs.c.stop.is_(None))
_ACTIVE = _APPLICANTS.where(EVERY_UNFINISHED, jobs.c.phase.in_((Phase.READY, *IN_FLIGHT)))
_DESCRIPTIONS = select(descriptions).where(descriptions.c.job_id.in_(_IDS))
_SURROUNDINGS = select(surroundings).where(surroundings.c.job_id.in_(_IDS))
# No condition here has an index, by which a database might go through all jobs to find these few.
_ENDED_WITH_SURROUNDINGS = JOBS.where(
    jobs.c.id.in_(select(surroundings.c.job_id)), jobs.c.ended_at > 0
)
_NEXT_EXPIRY = select(func.min(jobs.c.expires_at)).where(jobs.c.expires_at > bindparam("now"))
_USER = jobs.alias()
_IS_LINKED = exists().where(_USER.c.id == jobs.c.linked_by, _USER.c.outcome.is_(None))


def _has_account(account: str) -> ColumnElement[bool]:
    """In a form that has no index, by which a database might go through its ended jobs too."""
    return jobs.c.account + "" == account


def _has_expired(now: float) -> ColumnElement[bool]:
    """`now` is by the system's clock, which may have jumped."""
    began_since = jobs.c.created_at.between(clock.jumped_to(), now)
    is_sure = (jobs.c.expires_at <= clock.earliest()) | began_since
    return jobs.c.expires_at.is_not(None) & (jobs.c.expires_at <= now) & is_sure


class StoredJobs(Repository):
    _log_has_secrets = True  # as a process that crashed may have left it

    def _select(self, query: Select[Any], **parameters: Any) -> list[JobRecord]:
        return [JobRecord.of(row) for row in self._database.read(query, parameters)]

    def _by_ids(self, query: Select[Any], ids: Sequence[int]) -> Iterator[Row[Any]]:
        for start in range(0, len(ids), _IDS_PER_QUERY):
            yield from self._database.read(query, {"ids": ids[start : start + _IDS_PER_QUERY]})

    # For the fronts. An `owner` of None stands for everyone.

    def add(self, batch: Sequence[NewJob]) -> list[JobRecord | None]:
        """Store jobs in one commit, and return their records. A key that its owner has used gives
        the earlier job instead, and a job that is over its owner's limit gives None."""
        self._database.require_room()
        with self._database.write() as write:
            return writing.add(write, batch)

    def request_stop(self, ids: Sequence[int], outcome: Outcome) -> None:
        """A sweep's members are stopped with it."""
        first: ColumnElement[bool] = jobs.c.stop.is_(None)
        if outcome is Outcome.CANCELLED:
            first |= jobs.c.phase == Phase.STAGING_OUT
        with self._database.write() as write:
            for column in (jobs.c.id, jobs.c.parent):
                request = jobs.update().where(column == bindparam("job"), _UNFINISHED, first)
                write.execute(request.values(stop=outcome), [{"job": job_id} for job_id in ids])

    def get(self, ids: Sequence[int]) -> dict[int, JobRecord]:
        if len(ids) == 1:
            return {row[0]: JobRecord.of(row) for row in self._database.look_up(_BY_ID, id=ids[0])}
        return {row.id: JobRecord.of(row) for row in self._by_ids(_BY_IDS, ids)}

    def unfinished_parts(self, job: JobRecord) -> list[JobRecord]:
        """The job itself; or of a sweep, its members and then itself."""
        query = JOBS.where(jobs.c.parent == job.id, _UNFINISHED).order_by(jobs.c.id)
        members = self._select(query) if job.members else []
        return members if job.outcome else [*members, job]

    def awaiting_turn(self, after: JobRecord, limit: int) -> list[JobRecord]:
        """The members of a sweep that wait for their turn, from the one after `after` on."""
        query = JOBS.where(jobs.c.parent == after.parent, jobs.c.id > after.id, _AWAITS_TURN)
        return self._select(query.order_by(jobs.c.id).limit(limit))

    def throttled(self, sweep: int, limit: int) -> list[JobRecord]:
        """Some of a sweep's members that wait for their turn, or have it, in the scheduler."""
        query = JOBS.where(jobs.c.parent == sweep, _AWAITS_TURN, jobs.c.phase.in_(IN_FLIGHT))
        return self._select(query.order_by(jobs.c.id.desc()).limit(limit))

    def last_pending(self, sweep: int) -> JobRecord | None:
        """Of a sweep's members."""
        # The cast keeps SQLite from going through all pending jobs by their index.
        query = JOBS.where(jobs.c.parent == sweep, cast(jobs.c.state, Text) == State.PENDING.value)
        return next(iter(self._select(query.order_by(jobs.c.id.desc()).limit(1))), None)

    def by_key(self, owner: str, key: str) -> JobRecord | None:
        return next(map(JobRecord.of, self._database.look_up(_BY_KEY, owner=owner, key=key)), None)

    def count(self, owner: str | None) -> int:
        """A sweep counts as one."""
        query = select(func.sum(job_counts.c.jobs))
        query = query if owner is None else query.where(job_counts.c.owner == owner)
        return int(self._database.value(query) or 0)

    def descriptions(self, ids: Sequence[int]) -> dict[int, Description]:
        rows = self._by_ids(_DESCRIPTIONS, ids)
        return {row.job_id: Description(**row.description) for row in rows}

    def backends_in_use(self) -> set[str]:
        query = select(jobs.c.backend).where(EVERY_UNFINISHED)
        return {row.backend for row in self._database.read(query)}

    def unfinished_by_state(self, backend: str) -> Counter[State]:
        """Of the jobs that want a place in the backend's scheduler, or have one."""
        is_kept = (jobs.c.phase == Phase.WAITING) & (jobs.c.blocks == Block.ACTIVATION.value)
        wanting = (jobs.c.backend == backend) & (jobs.c.phase.in_(_WANTING) | is_kept)
        query = select(jobs.c.phase, func.count().label("jobs")).where(wanting)
        counts: Counter[State] = Counter()
        for row in self._database.read(query.group_by(jobs.c.phase)):
            counts[State.RUNNING if row.phase == Phase.EXECUTING else State.PENDING] += row.jobs
        return counts

    def terminate_at(self, ids: Sequence[int], moment: float) -> None:
        """As their owner asks, so nothing of them is to stay."""
        asked = {"has_termination": True, "removes_results": True, "linked_by": None}
        self.set_lifetime(ids, expires_at=moment, **asked)

    def set_lifetime(self, ids: Sequence[int], **columns: object) -> None:
        change = jobs.update().where(jobs.c.id == bindparam("job")).values(columns)
        self._database.commit(change, [{"job": job_id} for job_id in ids])

    def linked(self, ids: Sequence[int]) -> dict[int, int]:
        """For those whose removal waits for another job's end, that job."""
        query = select(jobs.c.id, jobs.c.linked_by).where(jobs.c.id.in_(_IDS), _IS_LINKED)
        return {row.id: row.linked_by for row in self._by_ids(query, ids)}

    def foreign_directories(self, account: str) -> dict[str, int]:
        """Where unfinished jobs run outside their own directories, each with one of those jobs."""
        start = func.substr(jobs.c.directory, 1, func.length(jobs.c.home))
        query = select(jobs.c.directory, func.min(jobs.c.id).label("user")).group_by(
            jobs.c.directory
        )
        query = query.where(EVERY_UNFINISHED, _has_account(account), start != jobs.c.home)
        return {row.directory: row.user for row in self._database.read(query)}

    def homes_in_use(self, account: str, prefix: str, limit: int, *, adopted: bool) -> list[str]:
        """Of unfinished jobs that a scheduler has had; `adopted` adds those from after a backup."""
        was_sent: ColumnElement[bool] = jobs.c.native_id.is_not(None)
        if adopted:
            was_sent |= jobs.c.blocks.op("&")(int(Block.RETRACE)) != 0
        within = func.substr(jobs.c.home, 1, len(prefix)) == prefix
        query = select(jobs.c.home).where(EVERY_UNFINISHED, _has_account(account), within, was_sent)
        return [row.home for row in self._database.read(query.limit(limit))]

    def local_staging(self, account: str) -> list[tuple[int, Sequence[Mapping[str, Any]]]]:
        """The unfinished jobs that may have a `file:` URI, with their staging."""
        has_one = cast(descriptions.c.description, Text).ilike('%"file:%')
        staged = select(jobs.c.id).where(
            EVERY_UNFINISHED, _has_account(account), jobs.c.has_staging
        )
        query = select(descriptions).where(descriptions.c.job_id.in_(staged), has_one)
        rows = self._database.read(query)
        return [(row.job_id, row.description["job"].get("staging", ())) for row in rows]

    def existing(self, ids: Sequence[int]) -> set[int]:
        return {row.id for row in self._by_ids(select(jobs.c.id).where(jobs.c.id.in_(_IDS)), ids)}

    # For the engine.

    def set_usage(self, found: dict[int, Any]) -> None:
        """Of jobs whose runs have ended, by id."""
        change = jobs.update().where(jobs.c.id == bindparam("job"))
        self._database.commit(change, [{"job": n, "usage": usage} for n, usage in found.items()])

    def save(self, commit: Commit) -> None:
        with self._database.write() as write:
            self._log_has_secrets |= writing.save(write, commit)

    def heads(self, backend: str, phase: Phase) -> list[JobRecord]:
        """The first job of each line. It is one step through the index for each, however long."""
        heads, where = list[JobRecord](), {"backend": backend, "phase": phase, "limit": 1}
        while head := self._select(_NEXT_HEAD, **where, after=heads[-1].line if heads else ""):
            heads += head
        return heads

    def line_of(self, head: JobRecord, limit: int) -> list[JobRecord]:
        """The first jobs of its line and phase: by priority, and then by age."""
        same = {name: getattr(head, name) for name in ("backend", "phase", "line")}
        return self._select(_FIRST, **same, limit=limit)

    def array_from(self, job: JobRecord, limit: int) -> list[JobRecord]:
        """A ready job, and the later ones that can be one array with it."""
        same = {name: getattr(job, name) for name in ("backend", "phase", "line", "priority")}
        return self._select(_SAME_ARRAY, **same, id=job.id, key=job.array_key, limit=limit)

    def to_activate(self) -> list[ApplicantRow]:
        return list(map(ApplicantRow._make, self._database.read(_TO_ACTIVATE)))

    def active(self) -> list[ApplicantRow]:
        """Those that have been activated, and whose run is not over."""
        return list(map(ApplicantRow._make, self._database.read(_ACTIVE)))

    def wipe_erased_secrets(self) -> bool:
        """Wipe them from the database's log too. False if that must be tried again."""
        self._log_has_secrets = self._log_has_secrets and not self._database.empty_log()
        return not self._log_has_secrets

    def sealed(self, job_id: int) -> bytes | None:
        """The job's staging with its credentials, for the `SecretKey` to open."""
        rows = self._database.read(select(secrets.c.sealed).where(secrets.c.job_id == job_id))
        return rows[0].sealed if rows else None

    def surroundings(self, ids: Sequence[int]) -> dict[int, bytes]:
        """Of those jobs and sweeps that have any, for the `SecretKey` to open."""
        return {row.job_id: row.sealed for row in self._by_ids(_SURROUNDINGS, ids)}

    def ended_with_surroundings(self, backend: str) -> list[JobRecord]:
        ended = self._select(_ENDED_WITH_SURROUNDINGS)
        return [job for job in ended if job.outcome and job.backend == backend]

    def erase_surroundings(self, ids: Sequence[int]) -> None:
        erase = surroundings.delete().where(surroundings.c.job_id == bindparam("job"))
        self._database.commit(erase, [{"job": job_id} for job_id in ids])
        self._log_has_secrets = True

    def in_flight(self, backend: str) -> list[JobRecord]:
        return self._select(JOBS.where(jobs.c.backend == backend, jobs.c.phase.in_(IN_FLIGHT)))

    def unfinished_runs(self, below: int) -> list[JobRecord]:
        """The unfinished jobs with a lower id, other than sweeps."""
        every = self._select(JOBS.where(EVERY_UNFINISHED, _RUNS))
        return [job for job in every if job.id < below]

    def ended_between(self, backend: str, after: int, last: int, limit: int) -> list[JobRecord]:
        """Within the newest `limit` events between these numbers, in which a restore leaves a gap.
        Only those that a scheduler has had."""
        between = select(events.c.job_id, events.c.outcome).where(
            events.c.number.between(after + 1, last)
        )
        newest = between.order_by(events.c.number.desc()).limit(limit).subquery()
        ends = select(newest.c.job_id).where(newest.c.outcome.is_not(None))
        ended = self._select(JOBS.where(jobs.c.id.in_(ends)))
        return [job for job in ended if job.backend == backend and job.tag and job.native_id]

    def to_stop(self, backend: str) -> list[JobRecord]:
        return self._select(_TO_STOP, backend=backend)

    def overdue(self, created_before: float) -> list[int]:
        return self._unstopped(jobs.c.created_at < created_before)

    def past_termination(self, now: float) -> list[int]:
        return self._unstopped(_has_expired(now))

    def _unstopped(self, condition: ColumnElement[bool]) -> list[int]:
        query = select(jobs.c.id).where(condition, _UNFINISHED, jobs.c.stop.is_(None))
        return [row.id for row in self._database.read(query)]

    def expired(self, now: float, limit: int) -> list[JobRecord]:
        due = JOBS.where(_has_expired(now), jobs.c.phase == Phase.DONE, ~_IS_LINKED)
        return self._select(due.order_by(jobs.c.expires_at).limit(limit))

    def apply_settings(
        self, after: int, limit: int, keep_for: float | None, removes_results: bool | None
    ) -> int | None:
        """Give what is not None to the next jobs that have no termination time. Returns the last
        one's id, or None at the end."""
        bound = ~jobs.c.has_termination & jobs.c.parent.is_(None) & (jobs.c.id > after)
        some = select(jobs.c.id).where(bound).order_by(jobs.c.id).limit(limit).subquery()
        with self._database.write() as write:
            last: int | None = write.scalar(select(func.max(some.c.id)))
            change = jobs.update().where(bound, jobs.c.id <= (last or 0))
            if keep_for is not None:
                ended = change.where(jobs.c.expires_at.is_not(None))
                write.execute(ended.values(expires_at=jobs.c.ended_at + keep_for))
            if removes_results is not None:
                write.execute(change.values(removes_results=removes_results))
        return last

    def next_expiry(self, now: float) -> float | None:
        moment: float | None = self._database.value(_NEXT_EXPIRY, now=now)
        return moment

    def delete(self, ids: Sequence[int], left: Sequence[int] = ()) -> None:
        """A sweep's members go with it. Their usage stays, and for a while their events. Those
        that are `left` still have something in their directories."""
        doomed = jobs.c.id.in_(ids) | jobs.c.parent.in_(ids)
        theirs = events.c.job_id.in_(select(jobs.c.id).where(doomed))
        with self._database.write() as write:
            write.execute(events.update().where(theirs).values(orphaned_at=clock.latest()))
            keep_usage(write, doomed)
            homes = select(*jobs.c[tuple(leftovers.c.keys())]).where(jobs.c.id.in_(left))
            write.execute(leftovers.insert().from_select(leftovers.c.keys(), homes))
            counted_by = jobs.c["owner", "parent", "backend", "outcome", "members"]
            gone = write.execute(jobs.delete().where(doomed).returning(*counted_by)).all()
            writing.count_owned(write, (row.owner for row in gone if not row.parent), total=-1)
            writing.count_ended(write, gone, -1)
        self._log_has_secrets = True  # any text of theirs may be one
