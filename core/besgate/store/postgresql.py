"""PostgreSQL, which replicas may share: connections, the lease on the engine, and copying in."""

import contextlib
import logging
import secrets
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import LockNotAvailable
from psycopg.types.string import TextLoader

from besgate.config import PostgresqlConfig
from besgate.model import ConfigError, InvalidRequest, Phase, ServiceUnavailable
from besgate.model.errors import DatabaseUnavailable, Superseded
from besgate.store.commits import watch_for
from besgate.store.database import (
    BUSY_SECONDS,
    CHANNEL,
    Connection,
    Database,
    Row,
    Topic,
    own_epoch,
)
from besgate.store.key_values import KeyValues
from besgate.store.migrations import VERSION, is_newest, upgrade
from besgate.store.secrets import SecretKey
from besgate.store.sqlite import Sqlite

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOCK = int.from_bytes(b"besg") >> 1
_LOOK_FOR_STALLED_MS = 500
# A host that vanishes says nothing, and a connection to it would wait for ever.
_DEFAULTS = {
    "fallback_application_name": "besgate",
    "connect_timeout": 3,
    "keepalives_idle": 5,
    "keepalives_interval": 1,
    "keepalives_count": 3,
    "tcp_user_timeout": 8000,
}
_SESSION = """
    SET lock_timeout = {milliseconds};
    SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off'
"""
# The level is named, as each statement must see what was committed while we waited for the lock.
_BEGIN = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = {_LOOK_FOR_STALLED_MS};
    SELECT pg_advisory_xact_lock({_LOCK});
    SET LOCAL lock_timeout = {BUSY_SECONDS * 1000};
    NOTIFY {CHANNEL}, '{{writer}}'
"""
# The server's own time limits miss a client that stops within a pipeline, or within a reply.
_END_STALLED = f"""
    SELECT pid, pg_terminate_backend(pid)
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND (classid, objid, objsubid) = (0, {_LOCK}, 1)
        AND datname = current_database() AND wait_event_type = 'Client'
        AND state_change < clock_timestamp() - make_interval(secs => ?)
"""
# `jobs` comes first, as others refer to it.
_TABLES = """
    SELECT relname FROM pg_class WHERE relkind IN ('r', 'p') AND pg_table_is_visible(oid)
        AND relnamespace <> 'pg_catalog'::regnamespace ORDER BY relname <> 'jobs'
"""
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


class Postgresql(Database):
    """A connection is made when all others are busy, and made again when it has been lost."""

    def __init__(self, config: PostgresqlConfig) -> None:
        self.config, self.writer = config, secrets.token_hex(8)
        try:
            written = conninfo_to_dict(config.url)
        except psycopg.Error:  # whose message may quote the password
            raise ConfigError("postgresql.url is not a URL that libpq can read") from None
        self.parameters: dict[str, Any] = _DEFAULTS | written | {"client_encoding": "utf8"}
        self._idle: list[Connection] = []
        self._writing, self.lease = threading.Lock(), Lease(self)
        self._no_attempt_before = 0.0
        self.problem: str | None = None
        """Why the last connection could not be made. Clients are not told, as it names hosts."""

    def _connect(self) -> Connection:
        if (began := time.monotonic()) >= self._no_attempt_before:
            try:
                driver = psycopg.connect(autocommit=True, **self.parameters)
            except psycopg.Error as error:
                # Reads run on the event loop, which must not spend all its time on a dead host.
                self._no_attempt_before = 2 * time.monotonic() - began
                if not self.problem:
                    log.error("the database cannot be reached: %s", cause_of(error))
                self.problem = cause_of(error)
            else:
                driver.adapters.register_loader("json", TextLoader)
                driver.execute(_SESSION.format(milliseconds=round(self.config.lease * 1000)))
                if self.problem:
                    log.info("the database answers again")
                self.problem = None
                return Connection(driver)
        raise DatabaseUnavailable("the service cannot reach its database just now")

    @contextlib.contextmanager
    def _connection(self, first: Callable[[Connection], T]) -> Iterator[tuple[Connection, T]]:
        """A connection, and the result of `first` on it. An idle one may have been closed by the
        server, and then `first` is tried on the next."""
        try:
            while True:
                try:
                    connection, is_new = self._idle.pop(), False
                except IndexError:
                    connection, is_new = self._connect(), True
                try:
                    try:
                        result = first(connection)
                    except psycopg.Error:
                        if is_new or not connection.driver.closed:
                            raise
                    else:
                        yield connection, result
                        return
                finally:
                    self._put_back(connection)
        except psycopg.DataError as error:
            raise InvalidRequest(f"the database cannot take a value: {cause_of(error)}") from None
        # The second is what a standby server says to a write, and a limit on idle time to anyone.
        except (psycopg.OperationalError, psycopg.InternalError) as error:
            message = f"the service cannot use its database: {cause_of(error)}"
            raise DatabaseUnavailable(message) from None

    def _put_back(self, connection: Connection) -> None:
        try:
            connection.driver.rollback()  # which sends nothing after a read or a commit
            self._idle.append(connection)
        except psycopg.Error:  # it has been lost
            connection.driver.close()

    def read(self, sql: str, *values: object) -> list[Row]:
        with self._connection(lambda each: each.read(sql, *values)) as (_, rows):
            return rows

    @contextlib.contextmanager
    def write(self) -> Iterator[Connection]:
        ours = own_epoch.get()
        with (
            self._writing,
            self._noting_failure(),
            self._connection(self._begin) as (connection, _),
        ):
            if ours is not None and connection.value("SELECT epoch FROM lease") != ours:
                raise Superseded("another replica has taken over the engine")
            yield connection
            connection.driver.commit()

    def _begin(self, connection: Connection) -> None:
        """Wait for the write lock. A frozen holder would keep it for ever, so end its session."""
        begin = _BEGIN.format(writer=self.writer if own_epoch.get() is None else Topic.ENGINE)
        deadline = time.monotonic() + BUSY_SECONDS + self.config.lease
        while True:
            try:
                connection.driver.execute(begin)
                return
            except LockNotAvailable:
                if time.monotonic() > deadline:
                    raise
            connection.driver.rollback()
            for pid in connection.column(_END_STALLED, self.config.lease):
                log.warning("ended database session %d, which had stalled in a write", pid)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().driver.close()

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Turn failures into a `ConfigError` with the whole cause, which clients never get."""
        try:
            if (encoding := self.value("SHOW server_encoding")) != "UTF8":
                raise ConfigError(f"the database has the encoding {encoding}, and must have UTF8")
            yield
        except ServiceUnavailable as error:
            raise ConfigError(f"cannot use the database: {self.problem or error}") from None
        except (psycopg.Error, sqlite3.Error) as error:
            raise ConfigError(f"cannot set up the database: {cause_of(error)}") from None

    def migrate(self, secret_key: SecretKey | None) -> None:
        with self.setting_up():
            has_tables = self.value("SELECT to_regclass('alembic_version')")
            if not (has_tables and is_newest(self.value(VERSION), "the database")):
                with self.write() as write:
                    upgrade(write, secret_key)

    def copy_from(
        self, source: Path, key: str, earlier: str | None, mark: Callable[[], str]
    ) -> None:
        """Copy all of a SQLite file in one transaction, and store what `mark` gives under `key`.

        If the mark of an `earlier` run is here, that run got to its commit, and nothing is done.
        """
        with self.setting_up(), contextlib.closing(Sqlite(source)) as old:
            if not old.empty_log():  # so that the one file is all of it
                raise ConfigError(f"something else is using {source}, so nothing was moved")
            try:
                with old.write() as read, self.write() as write:  # the first keeps writers out
                    values = KeyValues(write)
                    if present := write.column(_TABLES):
                        if earlier and "facts" in present and values.get(key, str) == earlier:
                            return
                        raise ConfigError(
                            "the PostgreSQL database is not empty, so nothing was moved"
                        )
                    upgrade(write)
                    _copy(read, write)
                    values.set(key, mark())
            except InvalidRequest as error:
                raise ConfigError(f"nothing was moved, as {error}") from None


def cause_of(error: Exception) -> str:
    """The first line, as the others may quote a row."""
    return str(error).partition("\n")[0]


def _copy(read: Connection, write: Connection) -> None:
    """The values go as SQLite has them, since PostgreSQL reads those forms too."""
    for table in write.column(_TABLES):
        write.run(f"DELETE FROM {table}")  # the rows that a new database begins with
        rows = read.run(f"SELECT * FROM {table}")
        columns = ", ".join(name for name, *_ in rows.description)
        with write.driver.cursor().copy(f"COPY {table} ({columns}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
        count = f"SELECT count(*) FROM {table}"
        if (copied := write.value(count)) != (present := read.value(count)):
            raise ConfigError(f"nothing was moved, as {table} got {copied} of {present} rows")
        write.run(f"ANALYZE {table}")
    # The highest numbers ever given out, which a row may no longer have.
    for table, last in read.read("SELECT name, seq FROM sqlite_sequence WHERE seq > 0"):
        write.number_after(table, last)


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
