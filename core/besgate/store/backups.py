"""Copying a database that is in use, and making an old copy safe to serve.

After the copy was made, the service gave out numbers and ran jobs that the copy knows nothing of.
What can be mended without the jobs' directories is mended here. The engine's `after_restore` does
the rest, before it starts anything.
"""

import contextlib
import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path

from attrs import define, field, frozen

from besgate.model import ConfigError, Outcome, State
from besgate.store.commits import JOBS, NO_JOB, Events
from besgate.store.database import BUSY_SECONDS, Connection, Repository
from besgate.store.jobs import StoredJobs
from besgate.store.key_values import KeyValues
from besgate.store.records import NewJob, Removal
from besgate.store.users import StoredTokens, Users, begin_removal, revoke

BACKED_UP_AT = "backed up at"
IS_BACKUP = "is a backup"
"""The key that only the copy has, which keeps it from being served as it is."""
RESTORED = "restored"
"""The key of a `Restored`, until the engine has looked at the unfinished jobs."""

# No service gives out a million numbers a second, so the clock is ahead of all that any has given:
# also after an earlier restore, of this backup or another. That stays below 2**53 until 2255.
_NUMBERS_A_SECOND = 1_000_000
_CLOCKS_DIFFER_SECONDS = 60


@frozen(kw_only=True)
class Horizon:
    """Up to where the backup knows what has happened."""

    time: float
    """Nothing that happened before this is missing from it."""
    last_id: int


@frozen(kw_only=True)
class Restored:
    """What a restore leaves for the engine's `after_restore`."""

    horizon: Horizon
    """The backup's own. It is kept because a restore changes the rows that it is read from, and
    may be repeated with more of the audit log."""
    first_id: int
    """Of the jobs that are accepted from now on."""
    resume: bool
    """Whether a job may run unasked if it has left no trace of having run."""


@define(kw_only=True)
class AuditReplay:
    """What the audit log says has happened after the backup. A float is the time of that."""

    accepted: dict[int, tuple[NewJob, Iterable[NewJob]]] = field(factory=dict)
    """What stands for each job that the backup lacks, and for its members."""
    cancelled: list[int] = field(factory=list)
    purged: dict[int, float] = field(factory=dict)
    """Jobs that were purged, or have expired."""
    terminations: dict[int, float] = field(factory=dict)
    """When jobs are to go with all that they made, as their owners have asked."""
    revoked: list[str] = field(factory=list)
    """Tokens, by id."""
    removed: dict[str, float] = field(factory=dict)
    """Users, by name."""
    offboarded: dict[str, float] = field(factory=dict)
    barred: dict[str, bool] = field(factory=dict)
    mounts: dict[str, str] = field(factory=dict)
    """The file systems of the roots of jobs, by their keys in `KeyValues`."""
    last_id: int = 0


def copy_database(source: Path, copy: Path) -> None:
    """The copy is as of one commit. With a write-ahead log, making it holds up no writer."""
    try:
        with (
            contextlib.closing(sqlite3.connect(source, timeout=BUSY_SECONDS)) as live,
            contextlib.closing(sqlite3.connect(copy, isolation_level=None)) as made,
        ):
            live.backup(made)
            made.execute("PRAGMA journal_mode = DELETE")  # so that it is one file
            made.execute("INSERT OR REPLACE INTO facts VALUES (?, 'true')", [IS_BACKUP])
    except sqlite3.Error as error:
        raise ConfigError(f"cannot copy {source} to {copy.parent}: {error}") from None


def find_damage(copy: Path) -> str | None:
    try:
        with contextlib.closing(sqlite3.connect(copy)) as made:
            (verdict,) = made.execute("PRAGMA integrity_check(1)").fetchone()
            made.execute("SELECT version_num FROM alembic_version, counters")
    except sqlite3.Error as error:
        return str(error)
    return None if verdict == "ok" else str(verdict)


class Backups(Repository):
    def last_id(self) -> int:
        return int(self._database.value("SELECT value FROM counters WHERE name = 'job'"))

    def partial_sweeps(self) -> list[int]:
        return self._database.column("SELECT id FROM partial_sweeps")

    def horizon(self) -> Horizon:
        if restored := KeyValues(self._database).get(RESTORED, Restored):
            return restored.horizon
        # A sweep that was being written has its ids, and yet was accepted after the backup.
        last_id = min([self.last_id() + 1, *self.partial_sweeps()]) - 1
        return Horizon(time=self._known_until(), last_id=last_id)

    def _known_until(self) -> float:
        at = self._database.value("SELECT at FROM events ORDER BY number DESC LIMIT 1")
        return 0.0 if at is None else float(at) - _CLOCKS_DIFFER_SECONDS

    def sealed(self) -> list[bytes]:
        tables = ("secrets", "surroundings", "plugin_records")
        query = " UNION ALL ".join(f"SELECT sealed FROM {table}" for table in tables)
        return list(filter(None, self._database.column(query)))

    def go_on(
        self, now: float, replay: AuditReplay, first_id: int | None, resume: bool
    ) -> Restored:
        """Make the copy fit to serve, in one commit: skip lost numbers, and replay the log."""
        by_clock, last_id = int(now * _NUMBERS_A_SECOND), max(self.last_id(), replay.last_id)
        if now < self._known_until():
            raise ConfigError("this machine's clock is behind the backup's; set it first")
        if first_id is not None and first_id <= last_id:
            raise ConfigError(f"--first-id must be over {last_id}, which has been given out")
        first_id = first_id or max(by_clock, last_id + 1)
        restored = Restored(horizon=self.horizon(), first_id=first_id, resume=resume)
        with self._database.write() as write:
            write.run("UPDATE counters SET value = ? WHERE name = 'job'", first_id - 1)
            _skip_events(write, by_clock, now)
            write.run("DELETE FROM requests")  # each may have been carried out since
            _add_accepted(write, replay.accepted)
            _do_again(write, replay)
            KeyValues(write).set(IS_BACKUP, None)
            KeyValues(write).set(RESTORED, restored)
        return restored


def _skip_events(write: Connection, number: int, now: float) -> None:
    """The newest row says how far a cursor may have got, so one stands for all that were lost."""
    number = max(number, Events(write).last() + 1)
    mark = {"job_id": NO_JOB, "owner": "", "state": State.PENDING, "at": now, "orphaned_at": now}
    write.insert("events", number=number, **mark)
    write.number_after("events", number)


def _add_accepted(
    write: Connection, accepted: Mapping[int, tuple[NewJob, Iterable[NewJob]]]
) -> None:
    write.run("DELETE FROM jobs WHERE parent IN (SELECT id FROM partial_sweeps)")
    write.run("DELETE FROM partial_sweeps")
    kept = StoredJobs(write).existing(list(accepted))  # the restore may be a repeat
    # A key belongs to the last job that had it. Any earlier one had expired by then.
    free_key = "UPDATE jobs SET idempotency_key = NULL WHERE owner = ? AND idempotency_key = ?"
    last = {(new.record.owner, new.record.idempotency_key): n for n, (new, _) in accepted.items()}
    for job, members in (accepted[job_id] for job_id in sorted(accepted.keys() - kept)):
        if last[job.record.owner, job.record.idempotency_key] != job.record.id:
            job.record = job.record.changed(idempotency_key=None)
        write.run(free_key, job.record.owner, job.record.idempotency_key)
        if job.record.members:
            StoredJobs(write).add_members(job, members)
        StoredJobs(write).add([job])


def _do_again(write: Connection, replay: AuditReplay) -> None:
    stopped = [*replay.cancelled, *replay.purged]
    StoredJobs(write).request_stop(stopped, Outcome.CANCELLED, always=True)
    asked = {"has_termination": True, "removes_results": True}
    JOBS.update(write, {n: {"expires_at": at, **asked} for n, at in replay.terminations.items()})
    JOBS.update(write, {n: {"expires_at": at} for n, at in replay.purged.items()})
    for key, mount in replay.mounts.items():
        KeyValues(write).set(key, mount)
    for token_id in replay.revoked:
        StoredTokens(write).remove(token_id)
    for name, at in replay.removed.items():
        revoke(write, "identity = ? AND created_at < ?", name, at)
        write.run("DELETE FROM users WHERE name = ? AND created_at < ?", name, at)
    for name, at in replay.offboarded.items():
        begin_removal(write, Removal(name, at, has_new_uid=False))
    for name, is_barred in replay.barred.items():
        Users(write).set_barred(name, is_barred)
