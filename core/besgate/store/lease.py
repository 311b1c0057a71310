"""Which replica runs the engine, and how the replicas hear of each other's commits."""

import time
from collections.abc import AsyncIterator

import psycopg

from besgate.model import Phase
from besgate.model.errors import DatabaseUnavailable
from besgate.store.commits import watch_for
from besgate.store.database import CHANNEL, Topic
from besgate.store.postgresql import Postgresql, cause_of

_KEEP_UNCONFIRMED_SECONDS = 30 * 86400.0

# One clock decides, so the replicas' own may differ.
_NOW = "CAST(extract(epoch FROM clock_timestamp()) AS DOUBLE)"
_OURS = "epoch = ? AND holder IS NOT NULL"
_NOTE_UNCONFIRMED = f"""
    INSERT INTO unconfirmed (tag, backend, account, home, job_id, epoch, since)
    SELECT tag, backend, account, home, id, ?, ? FROM jobs
    WHERE outcome IS NULL AND phase = '{Phase.SUBMITTING}'"""
# A job that is past its run keeps its last tag, though it no longer uses it.
_GIVEN_UP = f"""
    SELECT tag, backend, account, home, ? FROM unconfirmed WHERE epoch = ? AND NOT EXISTS (
        SELECT 1 FROM jobs WHERE id = job_id AND jobs.tag = unconfirmed.tag
            AND phase NOT IN ('{Phase.STAGING_OUT}', '{Phase.DONE}'))"""


class Lease:
    """Taking it is a write, so it cannot change hands during a write that has checked the epoch."""

    def __init__(self, database: Postgresql) -> None:
        self._database, self.seconds = database, database.config.lease

    def seconds_left(self) -> float:
        return float(self._database.value(f"SELECT expires_at - {_NOW} FROM lease"))

    def epoch(self) -> int:
        return int(self._database.value("SELECT epoch FROM lease"))

    def take(self, holder: str) -> int | None:
        """Returns the new epoch, or None if another has the lease."""
        with self._database.write() as write:
            expired = f"SELECT epoch, holder FROM lease WHERE expires_at <= {_NOW} FOR UPDATE"
            if not (rows := write.read(expired)):
                return None
            ((epoch, last_holder),) = rows
            if last_holder:  # it has not let go, and may only be frozen
                forgotten = (now := time.time()) - _KEEP_UNCONFIRMED_SECONDS
                write.run("DELETE FROM unconfirmed WHERE since < ?", forgotten)
                write.run(_NOTE_UNCONFIRMED, epoch, now)
            take = f"UPDATE lease SET epoch = epoch + 1, holder = ?, expires_at = {_NOW} + ?"
            write.run(take, holder, self.seconds)
        return int(epoch + 1)

    def unconfirmed_jobs(self) -> set[int]:
        """The jobs that an engine of an earlier epoch would still submit if it woke."""
        return set(self._database.column("SELECT job_id FROM unconfirmed"))

    def renew(self, epoch: int) -> bool:
        """False if it is lost. As one statement, it waits for no write and cannot stall midway."""
        renew = f"UPDATE lease SET expires_at = {_NOW} + ? WHERE {_OURS} RETURNING epoch"
        return bool(self._database.read(renew, self.seconds, epoch))

    def release(self, epoch: int, watch_until: float) -> None:
        """Call this once the epoch's engine is dead. It may have woken first, and submitted
        attempts that a successor gave up long ago, so those become strays again."""
        with self._database.write() as write:
            write.run(f"UPDATE lease SET holder = NULL, expires_at = 0 WHERE {_OURS}", epoch)
            watch_for(write, write.read(_GIVEN_UP, watch_until, epoch))
            write.run("DELETE FROM unconfirmed WHERE epoch = ?", epoch)

    async def commits(self) -> AsyncIterator[Topic]:
        """The topics of others' commits, until the connection is lost. It begins with every topic,
        since commits may have been missed."""
        try:
            async with await psycopg.AsyncConnection.connect(
                autocommit=True, **self._database.parameters
            ) as connection:
                await connection.execute(f"LISTEN {CHANNEL}")
                for topic in Topic:
                    yield topic
                async for notice in connection.notifies():
                    if notice.payload != self._database.writer:
                        is_topic = notice.payload in set(Topic)
                        yield Topic(notice.payload) if is_topic else Topic.WORK
        except psycopg.Error as error:
            raise DatabaseUnavailable(cause_of(error)) from None
