"""Jobs and their descriptions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from besgate.model import Outcome, Phase, State, clock
from besgate.store.commits import EVERY_UNFINISHED, IS_WHOLE, JOBS, JobCommits
from besgate.store.pieces import MOST_AT_ONCE, distinct, fair_pieces, run_in_pieces
from besgate.store.records import IN_FLIGHT, JOBS_PER_PIECE, ApplicantRow, Block, JobRecord


def _phase_in(*phases: Phase) -> str:
    return f"""phase IN ('{"', '".join(phases)}')"""


_IN_FLIGHT = _phase_in(*IN_FLIGHT)
_WANTING = (Phase.STAGING_IN, Phase.READY, Phase.SUBMITTING, Phase.QUEUED, Phase.EXECUTING)
_AWAITS_TURN = f"(blocks & {Block.TURN:d}) <> 0"
# SQLite uses a partial index only for a query that has the same literal.
_TO_ACTIVATE = f"blocks = {Block.ACTIVATION:d} AND phase = '{Phase.WAITING}' AND stop IS NULL"
_TO_STOP = "stop IS NOT NULL AND outcome IS NULL"
_IN_ORDER = "ORDER BY line, priority DESC, id LIMIT ?"
_APPLICANTS = f"SELECT {', '.join(ApplicantRow._fields)} FROM jobs WHERE {IS_WHOLE} AND"
# In a form that has no index, by which a database might go through the account's ended jobs too.
_UNFINISHED_ON_ACCOUNT = f"{EVERY_UNFINISHED} AND account || '' = ?"
_IS_LINKED = """EXISTS (
    SELECT 1 FROM jobs AS other WHERE other.id = jobs.linked_by AND other.outcome IS NULL)"""
_HAS_EXPIRED = """expires_at IS NOT NULL AND expires_at <= ?
    AND (expires_at <= ? OR created_at BETWEEN ? AND ?)"""


def _expiry_times(now: float) -> tuple[float, ...]:
    """For `_HAS_EXPIRED`. `now` is by the system's clock, which may have jumped. It is sure only of
    the jobs that began since then."""
    return now, clock.earliest(), clock.jumped_to(), now


class StoredJobs(JobCommits):
    def _select(self, where: str, *values: object) -> list[JobRecord]:
        return JOBS.select(self._database, f"WHERE {IS_WHOLE} AND {where}", *values)

    # For the fronts. An `owner` of None stands for everyone.

    def request_stop(self, ids: Sequence[int], outcome: Outcome, *, always: bool = False) -> None:
        """A sweep's members are stopped with it. `always` overrules any earlier request."""
        only_if = "true" if always else "stop IS NULL"
        if outcome is Outcome.CANCELLED:
            only_if += f" OR phase = '{Phase.STAGING_OUT}'"
        due = f"(outcome IS NULL AND ({only_if})) IS TRUE"  # which has no index
        # A sweep is first, for `stopping_sweeps`. The newest jobs are next, or they would start
        # as the earlier ones end.
        query = f"""SELECT id FROM jobs WHERE (id IN ? OR parent IN ?) AND {due}
            ORDER BY members IS NULL, id DESC"""
        ids = self._database.column(query, list(ids), list(ids))
        request = f"UPDATE jobs SET stop = ? WHERE {due} AND id IN ?"
        run_in_pieces(self._database, ids, request, outcome)

    def get(self, ids: Sequence[int]) -> dict[int, JobRecord]:
        ids = [n for n in ids if 0 < n < 2**63]  # a caller may name one that no column holds
        if len(ids) == 1:  # as for every read of a status, which a list would slow
            return {job.id: job for job in self._select("id = ?", ids[0])}
        return {job.id: job for job in self._select("id IN ?", ids)} if ids else {}

    def unfinished_parts(self, job: JobRecord, after: int = 0) -> Iterator[JobRecord]:
        """A sweep's unfinished members after an id, read as they are needed; then the job."""
        where = "parent = ? AND id > ? AND outcome IS NULL ORDER BY id LIMIT ?"
        while job.members and (members := self._select(where, job.id, after, JOBS_PER_PIECE)):
            yield from members
            after = members[-1].id
        yield job

    def awaiting_turn(self, after: JobRecord, limit: int) -> list[JobRecord]:
        """The members of a sweep that wait for their turn, from the one after `after` on."""
        where = f"parent = ? AND id > ? AND {_AWAITS_TURN} ORDER BY id LIMIT ?"
        return self._select(where, after.parent, after.id, limit)

    def throttled(self, sweep: int, limit: int) -> list[JobRecord]:
        """Some of a sweep's members that wait for their turn, or have it, in the scheduler."""
        where = f"parent = ? AND {_AWAITS_TURN} AND {_IN_FLIGHT} ORDER BY id DESC LIMIT ?"
        return self._select(where, sweep, limit)

    def last_pending(self, sweep: int) -> JobRecord | None:
        """Of a sweep's members."""
        # The cast keeps SQLite from going through all pending jobs by their index.
        where = "parent = ? AND CAST(state AS TEXT) = ? ORDER BY id DESC LIMIT ?"
        return next(iter(self._select(where, sweep, State.PENDING, 1)), None)

    def count(self, owner: str | None) -> int:
        """A sweep counts as one."""
        if owner is None:
            return int(self._database.value("SELECT sum(jobs) FROM job_counts") or 0)
        return self._database.value("SELECT jobs FROM job_counts WHERE owner = ?", owner) or 0

    def backends_in_use(self) -> set[str]:
        query = f"SELECT backend FROM jobs WHERE {EVERY_UNFINISHED} AND {IS_WHOLE}"
        return set(self._database.column(query))

    def unfinished_by_state(self, backend: str) -> Counter[State]:
        """Of the jobs that want a place in the backend's scheduler, or have one."""
        # One list of phases, with no OR around it, keeps SQLite from reading the ended jobs too.
        query = f"""
            SELECT phase, count(*) FROM jobs WHERE {_phase_in(Phase.WAITING, *_WANTING)}
                AND backend = ? AND (phase <> '{Phase.WAITING}' OR {_TO_ACTIVATE})
                AND {IS_WHOLE} GROUP BY phase"""
        counts: Counter[State] = Counter()
        for phase, jobs in self._database.read(query, backend):
            counts[State.RUNNING if phase == Phase.EXECUTING else State.PENDING] += jobs
        return counts

    def terminate_at(self, ids: Sequence[int], moment: float) -> None:
        """As their owner asks, so nothing of them is to stay."""
        asked = {"has_termination": True, "removes_results": True, "linked_by": None}
        self.set_lifetime(ids, expires_at=moment, **asked)

    def set_lifetime(self, ids: Sequence[int], **columns: object) -> None:
        JOBS.update(self._database, dict.fromkeys(ids, columns))

    def linked(self, ids: Sequence[int]) -> dict[int, int]:
        """For those whose removal waits for another job's end, that job."""
        query = f"SELECT id, linked_by FROM jobs WHERE id IN ? AND {_IS_LINKED}"
        return dict(self._database.read(query, list(ids)))

    def foreign_directories(self, account: str) -> dict[str, int]:
        """Where unfinished jobs run outside their own directories, each with one of those jobs."""
        query = f"""
            SELECT directory, min(id) FROM jobs WHERE {_UNFINISHED_ON_ACCOUNT}
                AND substr(directory, 1, length(home)) <> home GROUP BY directory"""
        return dict(self._database.read(query, account))

    def homes_in_use(self, account: str, prefix: str, limit: int, *, adopted: bool) -> list[str]:
        """Of unfinished jobs that a scheduler has had; `adopted` adds those from after a backup."""
        query = f"""
            SELECT home FROM jobs WHERE {_UNFINISHED_ON_ACCOUNT} AND substr(home, 1, ?) = ?
                AND (native_id IS NOT NULL OR (? AND (blocks & {Block.RETRACE:d}) <> 0)) LIMIT ?"""
        return self._database.column(query, account, len(prefix), prefix, adopted, limit)

    def local_staging(self, account: str) -> list[tuple[int, Sequence[Mapping[str, Any]]]]:
        """The unfinished jobs that may have a `file:` URI, with their staging."""
        query = f"""
            SELECT id FROM jobs WHERE {_UNFINISHED_ON_ACCOUNT} AND has_staging AND EXISTS (
                SELECT 1 FROM descriptions WHERE job_id IN (id, parent) AND (
                    lower(CAST(description AS TEXT)) LIKE '%"file:%'
                    OR lower(CAST(shared AS TEXT)) LIKE '%"file:%'))"""
        found = self.descriptions(self._database.column(query, account))
        return [(job_id, each.job.get("staging", ())) for job_id, each in found.items()]

    def existing(self, ids: Sequence[int]) -> set[int]:
        return set(self._database.column("SELECT id FROM jobs WHERE id IN ?", list(ids)))

    # For the engine.

    def set_usage(self, found: dict[int, Any]) -> None:
        """Of jobs whose runs have ended, by id."""
        JOBS.update(self._database, {job_id: {"usage": usage} for job_id, usage in found.items()})

    def heads(self, backend: str, phase: Phase) -> list[JobRecord]:
        """The first job of each line. It is one step through the index for each, however long."""
        heads, where = list[JobRecord](), f"backend = ? AND phase = ? AND line > ? {_IN_ORDER}"
        while head := self._select(where, backend, phase, heads[-1].line if heads else "", 1):
            heads += head
        return heads

    def line_of(self, head: JobRecord, limit: int) -> list[JobRecord]:
        """The first jobs of its line and phase: by priority, and then by age."""
        where = f"backend = ? AND phase = ? AND line = ? {_IN_ORDER}"
        return self._select(where, head.backend, head.phase, head.line, limit)

    def array_from(self, job: JobRecord, limit: int) -> list[JobRecord]:
        """A ready job, and the later ones that can be one array with it."""
        where = f"""backend = ? AND phase = ? AND line = ? AND priority = ? AND array_key = ?
            AND id >= ? AND stop IS NULL {_IN_ORDER}"""
        same = (job.backend, job.phase, job.line, job.priority, job.array_key)
        return self._select(where, *same, job.id, limit)

    def to_activate(self, skipped: Counter[str]) -> Iterator[list[ApplicantRow]]:
        """A piece of each owner's, after so many: by priority, and then by age. One in another
        phase was requeued with a change, and its old attempt is not over yet."""
        query = f"""{_APPLICANTS} {_TO_ACTIVATE} AND owner = ?
            ORDER BY priority DESC, id LIMIT ? OFFSET ?"""
        for owner in distinct(self._database, "owner", f"jobs WHERE {_TO_ACTIVATE}"):
            if rows := self._database.read(query, owner, JOBS_PER_PIECE, skipped[owner]):
                yield list(map(ApplicantRow._make, rows))

    def active(self, backends: list[str]) -> list[ApplicantRow]:
        """Those that have been activated, and whose run is not over."""
        query = f"{_APPLICANTS} backend IN ? AND {_phase_in(Phase.READY, *IN_FLIGHT)}"
        return list(map(ApplicantRow._make, self._database.read(query, backends)))

    def sealed(self, job_id: int) -> bytes | None:
        """The job's staging with its credentials, for the `SecretKey` to open."""
        return self._database.value("SELECT sealed FROM secrets WHERE job_id = ?", job_id) or None

    def surroundings(self, ids: Sequence[int]) -> dict[int, bytes]:
        """Of those jobs and sweeps that have any, for the `SecretKey` to open."""
        query = "SELECT job_id, sealed FROM surroundings WHERE job_id IN ?"
        return dict(self._database.read(query, list(ids)))

    def ended_with_surroundings(self, backend: str) -> list[JobRecord]:
        # No condition here has an index, by which a database might go through all jobs for these.
        ended = self._select("id IN (SELECT job_id FROM surroundings) AND ended_at > 0")
        return [job for job in ended if job.outcome and job.backend == backend]

    def erase_surroundings(self, ids: Sequence[int]) -> None:
        with self._database.write() as write:
            write.run("DELETE FROM surroundings WHERE job_id IN ?", list(ids))
        self._log_has_secrets = True

    def in_flight(self, backend: str) -> list[JobRecord]:
        return self._select(f"backend = ? AND {_IN_FLIGHT}", backend)

    def unfinished_runs(self, below: int) -> list[JobRecord]:
        """The unfinished jobs with a lower id, other than sweeps."""
        every = self._select(f"{EVERY_UNFINISHED} AND members IS NULL")
        return [job for job in every if job.id < below]

    def ended_between(self, backend: str, after: int, last: int, limit: int) -> list[JobRecord]:
        """Within the newest `limit` events between these numbers, in which a restore leaves a gap.
        Only those that a scheduler has had."""
        where = """id IN (SELECT job_id FROM (
            SELECT job_id, outcome FROM events WHERE number BETWEEN ? AND ?
            ORDER BY number DESC LIMIT ?) AS newest WHERE newest.outcome IS NOT NULL)"""
        ended = self._select(where, after + 1, last, limit)
        return [job for job in ended if job.backend == backend and job.tag and job.native_id]

    def to_stop(self, backend: str) -> list[JobRecord]:
        """A piece of each owner's that no scheduler has. A job that was stopped for its age has
        failed, and so still has its targets delivered."""
        rows = f"""jobs WHERE backend = ? AND {_TO_STOP} AND members IS NULL AND NOT {_IN_FLIGHT}
            AND (phase <> '{Phase.STAGING_OUT}' OR stop <> coalesce(verdict, ''))"""
        ids = islice(fair_pieces(self._database, "id", "owner", rows, backend), MOST_AT_ONCE)
        return list(self.get(list(ids)).values())

    def stops_in_flight(self, backend: str) -> dict[int, str]:
        query = f"SELECT id, stop FROM jobs WHERE backend = ? AND {_IN_FLIGHT} AND {_TO_STOP}"
        return dict(self._database.read(query, backend))

    def stopping_sweeps(self) -> list[JobRecord]:
        """A crash may have kept the request from reaching all of their members."""
        return self._select(f"backend > '' AND {_TO_STOP} AND members IS NOT NULL")  # by its index

    def overdue(self, created_before: float) -> list[int]:
        return self._unstopped("created_at < ?", created_before)

    def past_termination(self, now: float) -> list[int]:
        return self._unstopped(_HAS_EXPIRED, *_expiry_times(now))

    def _unstopped(self, where: str, *values: object) -> list[int]:
        query = f"SELECT id FROM jobs WHERE {where} AND outcome IS NULL AND stop IS NULL"
        return self._database.column(query, *values)

    def expired(self, now: float, limit: int) -> list[JobRecord]:
        where = f"{_HAS_EXPIRED} AND phase = ? AND NOT {_IS_LINKED} ORDER BY expires_at LIMIT ?"
        return self._select(where, *_expiry_times(now), Phase.DONE, limit)

    def apply_settings(self, keep_for: float | None, removes_results: bool | None) -> None:
        """Give what is not None to the jobs that have no termination time."""
        bound = "NOT has_termination AND parent IS NULL"
        these = f"({bound}) IS TRUE AND id IN ?"
        for value, change in (
            (keep_for, "expires_at = ended_at + ? WHERE expires_at + 0 IS NOT NULL AND"),
            (removes_results, "removes_results = ? WHERE"),
        ):
            if value is not None:
                ids = self._database.column(f"SELECT id FROM jobs WHERE {bound}")
                run_in_pieces(self._database, ids, f"UPDATE jobs SET {change} {these}", value)

    def next_expiry(self, now: float) -> float | None:
        query = "SELECT min(expires_at) FROM jobs WHERE expires_at > ?"
        moment: float | None = self._database.value(query, now)
        return moment
