"""The default database: one file, with room set aside for when its disk is full."""

import contextlib
import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from besgate.model import ConfigError, ServiceUnavailable
from besgate.model.errors import Superseded
from besgate.state.lease import StateLease
from besgate.store.database import BUSY_SECONDS, Connection, Database, Row
from besgate.store.migrations import VERSION, is_newest, upgrade
from besgate.store.secrets import SecretKey

_SIZE = 8 * 1024 * 1024
_PIECES = 64
_LENT_PIECES = 4
_LOG_BYTES = 256 * 1024
_FULL = (
    "the disk or quota of the service's state is full, so no job is accepted; make room with "
    "`besgate cancel`, `purge` or `leftovers --remove`"
)


class Reserve:
    """Room that is set aside on the state's disk, to stop and remove jobs when that is full.

    It is lent a little at a time, as a job that is filling the disk takes all that it can. Only a
    service makes the file. Without it, nothing here has any effect.
    """

    def __init__(self, state: Path) -> None:
        self._path = state / "reserve"

    def create(self) -> None:
        with contextlib.suppress(OSError):
            self._path.touch(0o600)
            self.has_room()

    def is_low(self) -> bool:
        """A quota does not show here until a commit has failed, and half has been given up."""
        try:
            disk, size = os.statvfs(self._path), self._size()
            is_full = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < size // 8
            return is_full or self._path.stat().st_size < size
        except OSError:
            return False

    def has_room(self) -> bool:
        """Whether it is whole, or can be made so, with some room beside it."""
        if self.is_low():
            with self._locked():
                return self._fill()
        return True

    def give_up_half(self) -> None:
        with contextlib.suppress(OSError):
            os.truncate(self._path, self._path.stat().st_size // 2)

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        with self._locked():
            amount = self._size() // _PIECES * _LENT_PIECES
            with contextlib.suppress(OSError):
                os.truncate(self._path, max(self._path.stat().st_size - amount, 0))
            yield
            self._fill()

    def _size(self) -> int:
        disk = os.statvfs(self._path)
        return min(_SIZE, disk.f_blocks * disk.f_frsize // 8 or _SIZE)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Or one process would take back the room that another has just made."""
        with self._path.open("rb") as file:
            with contextlib.suppress(OSError):  # a file system that has no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _fill(self) -> bool:
        """It goes past its size, to prove the room beside it. Zeros might take up none."""
        size, is_whole = self._size(), False
        with contextlib.suppress(OSError), self._path.open("ab", buffering=0) as file:
            before = file.tell()
            try:
                while file.tell() < size + size // 8:
                    file.write(os.urandom(size // _PIECES))
                os.fsync(file.fileno())
                is_whole = True
            finally:  # on a full disk it leaves a piece, for the logs and the jobs' own records
                file.truncate(min(size, max(before, file.tell() - size // _PIECES)))
        return is_whole


class Sqlite(Database):
    """Each thread reads through a connection of its own.

    In a state lease it may be on a network file system, and only the holder's host opens it.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._state_lease = path, StateLease.of(path)
        self._log = path.with_name(f"{path.name}-wal")
        self._reserve = Reserve(path.parents[2] if self._state_lease else path.parent)
        self._readers: dict[int, Connection] = {}
        self._writer, self._reads = self._connect(), 0
        self._writing = threading.Lock()

    def _connect(self) -> Connection:
        # No implicit transactions: a read sees the latest commit, and `write` begins its own.
        driver = sqlite3.connect(
            self._path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        # A write-ahead log needs shared memory, which only a local disk is sure to give.
        driver.execute(f"PRAGMA journal_mode = {'TRUNCATE' if self._state_lease else 'WAL'}")
        for pragma in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
            driver.execute(f"PRAGMA {pragma}")
        return Connection(driver)

    def read(self, sql: str, *values: object) -> list[Row]:
        if (thread := threading.get_ident()) not in self._readers:
            self._readers[thread] = self._connect()
        # A read drops the interpreter's lock too briefly for others to take it, and restarts their
        # wait for it. So a thread that reads on and on would keep the event loop out.
        self._reads += 1
        if not self._reads % 16 and threading.current_thread() is not threading.main_thread():
            time.sleep(1e-5)
        return self._readers[thread].read(sql, *values)

    @contextlib.contextmanager
    def write(self) -> Iterator[Connection]:
        try:
            # The driver commits at the end of its block, or rolls back.
            with self._writing, self._noting_failure(), self._room(), self._writer.driver:
                self._writer.run("BEGIN IMMEDIATE")
                self._check_lease()  # so that a successor's copy races one commit at most
                yield self._writer
            self._check_lease()  # else that copy may lack this one
        except sqlite3.OperationalError as error:
            raise self._cannot_write(error) from None

    @contextlib.contextmanager
    def _room(self) -> Iterator[None]:
        with contextlib.ExitStack() as loan:
            for _ in range(4):  # a job that is filling the disk may take the room first
                if not self._reserve.is_low() or self._rewind_log():
                    break
                loan.close()
                loan.enter_context(self._reserve.lent())
            yield

    def _rewind_log(self) -> bool:
        """Whether the next commit can go at the log's start, and needs no new room there."""
        with contextlib.suppress(OSError, sqlite3.OperationalError):
            with self._log.open("r+b") as log:
                os.posix_fallocate(log.fileno(), 0, _LOG_BYTES)
            ((busy, frames, copied),) = self._writer.read("PRAGMA wal_checkpoint")
            return bool(not busy and frames == copied)
        return False

    def _cannot_write(self, error: sqlite3.OperationalError) -> ServiceUnavailable:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            self._reserve.give_up_half()  # for the next try
        return ServiceUnavailable(f"the service cannot write its state: {error}")

    def require_room(self) -> None:
        if not self._reserve.has_room():
            raise ServiceUnavailable(_FULL)

    def _check_lease(self) -> None:
        if self._state_lease and not self._state_lease.lasts():
            raise Superseded("another service has taken over this one's state")

    def empty_log(self) -> bool:
        if not self._reserve.has_room():  # the log's room would be gone for good
            return False
        with self._writing:
            self._writer.run("PRAGMA busy_timeout = 0")
            try:
                return not self._writer.value("PRAGMA wal_checkpoint(TRUNCATE)")
            except sqlite3.OperationalError as error:
                raise self._cannot_write(error) from None
            finally:
                self._writer.run(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")

    def close(self) -> None:
        for connection in (*self._readers.values(), self._writer):
            connection.driver.close()


def is_current(path: Path) -> bool:
    """Whether the file is there in today's format. Refuses a newer one, and changes nothing."""
    if not path.exists():
        return False
    # Even a read-only connection leaves log files behind, unless told that there is no log.
    mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    if StateLease.of(path):
        mode = "mode=rw"  # it is our own copy, and may have half a commit to roll back
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as peek:
            if not peek.execute("SELECT 1 FROM sqlite_master").fetchone():
                return False
            version = str(peek.execute(VERSION).fetchone()[0])
    except sqlite3.Error as error:
        raise ConfigError(f"{path} cannot be read as besgate's database: {error}") from None
    return is_newest(version, path)


def migrate(path: Path, secret_key: SecretKey | None) -> None:
    if is_current(path):
        return
    try:
        path.touch(0o600)
        with contextlib.closing(Sqlite(path)) as database, database.write() as write:
            upgrade(write, secret_key)
    except (OSError, sqlite3.Error) as error:
        raise ConfigError(f"cannot set up {path}: {error}") from None
