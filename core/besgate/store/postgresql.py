"""A PostgreSQL database, which several replicas may share, and copying a SQLite one into it."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import LockNotAvailable
from sqlalchemy import (
    Connection,
    Executable,
    NullPool,
    Row,
    Table,
    create_engine,
    func,
    inspect,
    select,
    text,
)
from sqlalchemy.exc import DBAPIError

from besgate.config import PostgresqlConfig
from besgate.model import ConfigError, InvalidRequest, ServiceUnavailable
from besgate.model.errors import DatabaseUnavailable, Superseded
from besgate.store.database import BUSY_SECONDS, Database, Topic, is_newest, own_epoch, upgrade
from besgate.store.secrets import SecretKey
from besgate.store.sqlite import Sqlite
from besgate.store.tables import from_json, key_values, metadata, to_json

log = logging.getLogger(__name__)

T = TypeVar("T")

CHANNEL = "besgate"
"""Every commit is announced on it, by the writer's name or as the engine's."""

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
_END_STALLED = text(f"""
    SELECT pid, pg_terminate_backend(pid)
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND (classid, objid, objsubid) = (0, {_LOCK}, 1)
        AND datname = current_database() AND wait_event_type = 'Client'
        AND state_change < clock_timestamp() - make_interval(secs => :seconds)
""")
_EPOCH = text("SELECT epoch FROM lease")
# The highest ever given out, which a row may no longer have.
_NUMBERED = text("SELECT name, seq FROM sqlite_sequence WHERE seq > 0")
_GO_ON_FROM = text("SELECT setval(pg_get_serial_sequence(:name, 'number'), :seq)")


class Postgresql(Database):
    """A connection is made when all others are busy, and made again when it has been lost."""

    def __init__(self, config: PostgresqlConfig) -> None:
        self.config, self.writer = config, secrets.token_hex(8)
        try:
            written = conninfo_to_dict(config.url)
        except psycopg.Error:  # whose message may quote the password
            raise ConfigError("postgresql.url is not a URL that libpq can read") from None
        self.parameters: dict[str, Any] = _DEFAULTS | written | {"client_encoding": "utf8"}
        self._engine = create_engine(
            "postgresql+psycopg://",
            connect_args=self.parameters,
            isolation_level="AUTOCOMMIT",
            poolclass=NullPool,
            hide_parameters=True,
            json_serializer=to_json,
            json_deserializer=from_json,
            use_native_hstore=False,
        )
        self._idle: list[Connection] = []
        self._writing = threading.Lock()
        self._no_attempt_before = 0.0
        self.problem: str | None = None
        """Why the last connection could not be made. Clients are not told, as it names hosts."""

    def _connect(self) -> Connection:
        if (began := time.monotonic()) >= self._no_attempt_before:
            try:
                connection = self._engine.connect()
            except DBAPIError as error:
                # Reads run on the event loop, which must not spend all its time on a dead host.
                self._no_attempt_before = 2 * time.monotonic() - began
                if not self.problem:
                    log.error("the database cannot be reached: %s", cause_of(error))
                self.problem = cause_of(error)
            else:
                connection.exec_driver_sql(
                    _SESSION.format(milliseconds=round(self.config.lease * 1000))
                )
                if self.problem:
                    log.info("the database answers again")
                self.problem = None
                return connection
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
                    except (DBAPIError, psycopg.Error):
                        if is_new or not _is_lost(connection):
                            raise
                    else:
                        yield connection, result
                        return
                finally:
                    self._put_back(connection)
        except (DBAPIError, psycopg.Error) as error:
            raise _expected(error) or error from None

    def _put_back(self, connection: Connection) -> None:
        with contextlib.suppress(DBAPIError):
            if not _is_lost(connection):
                connection.rollback()  # which sends nothing after a read or a commit
                self._idle.append(connection)
                return
        connection.invalidate()
        connection.close()

    def read(
        self, query: Executable, parameters: Mapping[str, Any] | None = None
    ) -> Sequence[Row[Any]]:
        with self._connection(lambda each: each.execute(query, parameters).all()) as (_, rows):
            return rows

    @contextlib.contextmanager
    def write(self) -> Iterator[Connection]:
        ours = own_epoch.get()
        with (
            self._writing,
            self._noting_failure(),
            self._connection(self._begin) as (connection, _),
        ):
            if ours is not None and connection.scalar(_EPOCH) != ours:
                raise Superseded("another replica has taken over the engine")
            yield connection
            connection.commit()

    def _begin(self, connection: Connection) -> None:
        """Wait for the write lock. A frozen holder would keep it for ever, so end its session."""
        begin = _BEGIN.format(writer=self.writer if own_epoch.get() is None else Topic.ENGINE)
        deadline = time.monotonic() + BUSY_SECONDS + self.config.lease
        while True:
            try:
                connection.exec_driver_sql(begin)
                return
            except DBAPIError as error:
                if not isinstance(error.orig, LockNotAvailable) or time.monotonic() > deadline:
                    raise
            connection.rollback()
            for stalled in connection.execute(_END_STALLED, {"seconds": self.config.lease}):
                log.warning("ended database session %d, which had stalled in a write", stalled.pid)

    def announce(self, write: Connection, topic: Topic) -> None:
        write.exec_driver_sql(f"NOTIFY {CHANNEL}, '{topic}'")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Turn failures into a `ConfigError` with the whole cause, which clients never get."""
        try:
            ((encoding,),) = self.read(text("SHOW server_encoding"))
            if encoding != "UTF8":
                raise ConfigError(f"the database has the encoding {encoding}, and must have UTF8")
            yield
        except ServiceUnavailable as error:
            raise ConfigError(f"cannot use the database: {self.problem or error}") from None
        except DBAPIError as error:
            raise ConfigError(f"cannot set up the database: {cause_of(error)}") from None

    def migrate(self, secret_key: SecretKey | None) -> None:
        with self.setting_up():
            if self.read(text("SELECT to_regclass('alembic_version')"))[0][0]:
                ((version,),) = self.read(text("SELECT max(version_num) FROM alembic_version"))
                if is_newest(version, "the database"):
                    return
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
                    if present := inspect(write).get_table_names():
                        stored = select(key_values.c.value).where(key_values.c.key == key)
                        if (
                            earlier
                            and key_values.name in present
                            and write.scalar(stored) == earlier
                        ):
                            return
                        raise ConfigError(
                            "the PostgreSQL database is not empty, so nothing was moved"
                        )
                    upgrade(write)
                    for table in metadata.sorted_tables:
                        _copy(table, read, write)
                    for row in read.execute(_NUMBERED):
                        write.execute(_GO_ON_FROM, row._asdict())
                    write.execute(key_values.insert(), {"key": key, "value": mark()})
            except InvalidRequest as error:
                raise ConfigError(f"nothing was moved, as {error}") from None


def _is_lost(connection: Connection) -> bool:
    driver = None if connection.invalidated else connection.connection.driver_connection
    return driver is None or bool(driver.closed)


def cause_of(error: Exception) -> str:
    """The first line, as the others may quote a row."""
    return str(getattr(error, "orig", error)).partition("\n")[0]


def _expected(error: Exception) -> Exception | None:
    """Our own error for it, unless it is a bug."""
    match getattr(error, "orig", error):
        case psycopg.DataError():
            return InvalidRequest(f"the database cannot take a value: {cause_of(error)}")
        # The second is what a standby server says to a write, and a limit on idle time to anyone.
        case psycopg.OperationalError() | psycopg.InternalError():
            return DatabaseUnavailable(f"the service cannot use its database: {cause_of(error)}")
    return None


def _copy(table: Table, read: Connection, write: Connection) -> None:
    """The values go as SQLite has them, since PostgreSQL reads those forms too."""
    write.execute(table.delete())  # the rows that a new database begins with
    name, columns = sql.Identifier(table.name), map(sql.Identifier, table.c.keys())
    into = sql.SQL("COPY {} ({}) FROM STDIN").format(name, sql.SQL(", ").join(columns))
    with write.connection.cursor() as cursor, cursor.copy(into) as copy:  # type: ignore[attr-defined]
        for row in read.exec_driver_sql(str(select(table).compile(read))):
            copy.write_row(row)
    count = select(func.count()).select_from(table)
    if (copied := write.scalar(count)) != (present := read.scalar(count)):
        raise ConfigError(f"nothing was moved, as {table.name} got {copied} of {present} rows")
    write.exec_driver_sql(f"ANALYZE {table.name}")
