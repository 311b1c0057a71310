"""Opening a state and keeping others out of it: on a local disk, shared, or in PostgreSQL.

With PostgreSQL, all replicas share the directory, which has the remaining files and a *mark*: a
random id that the database has too, so that neither is ever used with another's other half.
"""

import contextlib
import fcntl
import filecmp
import logging
import os
import secrets
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import attrs
import psutil

from besgate.config import Config
from besgate.jobdir.confinement import flush
from besgate.model import ConfigError, own_files
from besgate.state.lease import BEAT_SECONDS, StateInUse, StateLease
from besgate.store import Reserve, SecretKey, Store, is_current, migrate

log = logging.getLogger(__name__)

_LOCK_SECONDS = 2.0  # a service that has just been killed may hold the lock a moment longer
# Any other kind is taken to be a network's, which costs only some speed.
_LOCAL_FILE_SYSTEMS = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "jfs", "apfs"),
    *("tmpfs", "ramfs", "rootfs", "overlay"),
}
_JOURNALS = ("-journal", "-wal")
SUFFIXES = (*_JOURNALS, "-shm", "")
"""Of the files that make up a SQLite database. Its own comes last."""
MARK = "postgresql.id"
STATE_ID = "state id"
"""The stored key that holds the same id as the mark."""


@contextlib.contextmanager
def _using(state: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = error.filename or state
        raise ConfigError(f"cannot use {path} for the state: {error.strerror}") from None


@contextlib.contextmanager
def locked(state: Path, name: str = "service.lock") -> Iterator[None]:
    with _using(state):
        own_files.make_private(state)
        lock = (state / name).open("a+")
    with lock:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                lock.seek(0)
                holder = lock.read() or "its engine"
                raise ConfigError(f"another service ({holder}) is already using {state}")
            time.sleep(0.05)
        lock.truncate(0)
        print(f"process {os.getpid()} on {os.uname().nodename}", end="", file=lock, flush=True)
        yield


def looks_shared(state: Path) -> bool:
    """A state that has had a lease stays shared, as to the file server itself it looks local."""
    place = state.resolve()
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[path] for path in (place, *place.parents) if path in kinds), None)
    return bool(StateLease.newest(state) or (kind and kind not in _LOCAL_FILE_SYSTEMS))


def _join(config: Config) -> Config | None:
    """Share the lease of a service that runs on this host, where its locks on the database hold.

    None if there is no such service.
    """
    if (state_lease := StateLease.newest(config.state)) and (holder := state_lease.live_holder()):
        joined = attrs.evolve(config, lease_directory=state_lease.directory)
        if holder.is_here and is_current(joined.database):
            return joined
    return None


@contextlib.contextmanager
def keep_others_out(config: Config, *, is_shared: bool) -> Iterator[Config]:
    """By the lock, and where several hosts may see the state, by taking the next lease.

    It does not look into the database, which may be damaged.
    """
    with contextlib.ExitStack() as stack:
        # In a shared state, this one is from before it was shared, and perhaps still in use.
        if config.database.exists() or not is_shared:
            stack.enter_context(locked(config.state))
        if not is_shared:
            yield config
            return
        with _using(config.state):
            own_files.make_private(config.state)
            state_lease = StateLease.begin(config.state)
            stack.callback(state_lease.end)
            stack.enter_context(_beating(state_lease))
            _check_locks(state_lease)
            held = attrs.evolve(config, lease_directory=state_lease.directory)
            _inherit(state_lease, held.database, config.database)
        yield held


@contextlib.contextmanager
def _beating(state_lease: StateLease) -> Iterator[None]:
    def beat() -> None:
        # It leaves only once it has served, or two hosts could keep taking it from each other.
        has_served = False
        while not done.wait(BEAT_SECONDS):
            try:
                if not state_lease.beat():
                    log.error("another service has taken over the state, so this one stops")
                    os._exit(1)  # without answering anyone from a database that is out of date
                if has_served and state_lease.has_mark("leave"):
                    os.kill(os.getpid(), signal.SIGTERM)
                has_served = has_served or state_lease.address is not None
            except OSError as error:
                log.error("cannot show that this service lives: %s", error)

    done, thread = threading.Event(), threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _check_locks(state_lease: StateLease) -> None:
    with (state_lease.directory / "engine.lock").open("a") as probe:
        try:
            fcntl.lockf(probe, fcntl.LOCK_EX)
        except OSError as error:
            raise ConfigError(
                f"{state_lease.directory} cannot lock files even within one host "
                f"({error.strerror}), which the database needs; set `state` to a place on another "
                "file system"
            ) from None


def _inherit(state_lease: StateLease, database: Path, unshared: Path) -> None:
    """Copy the newest database that there is, and remove the older ones.

    A predecessor that died while it made its own copy has none, and changed nothing.
    """
    predecessors = state_lease.predecessors()
    sources = [*(each.directory / database.name for each in predecessors), unshared]
    if source := next(filter(Path.exists, sources), None):
        _copy(source, database)
    for directory in (state_lease.directory, state_lease.directory.parent):
        flush(directory)
    if not state_lease.lasts():  # then a successor may be copying what we would remove
        raise StateInUse("another service has taken over the state")
    for predecessor in predecessors:
        shutil.rmtree(predecessor.directory, ignore_errors=True)
    for suffix in reversed(SUFFIXES):
        Path(f"{unshared}{suffix}").unlink(missing_ok=True)


def _copy(source: Path, database: Path) -> None:
    """Copy until the files have not changed meanwhile. They are then what a crash would leave,
    and SQLite recovers from that."""
    draft = database.with_suffix(".draft")
    copies = {source: draft} | {Path(f"{source}{s}"): Path(f"{database}{s}") for s in _JOURNALS}
    while True:
        with contextlib.ExitStack() as undo:  # a failed copy must not use up a full quota
            for original, copy in copies.items():
                undo.callback(copy.unlink, missing_ok=True)
                if original == source or original.exists():
                    shutil.copy(original, copy)
                    flush(copy)
            if all(_is_same(original, copy) for original, copy in copies.items()):
                undo.pop_all()
                draft.rename(database)
                return


def _is_same(original: Path, copy: Path) -> bool:
    if not (original.exists() and copy.exists()):
        return original.exists() == copy.exists()
    filecmp.clear_cache()
    return filecmp.cmp(original, copy, shallow=False)


def read_mark(state: Path) -> str | None:
    with _using(state), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return (state / MARK).read_text().strip()
    return None


def make_mark(state: Path) -> str:
    """Returns the mark. One that is there already stays."""
    with _using(state):
        own_files.make_private(state)
        own_files.create_file(state / MARK, f"{secrets.token_hex(16)}\n")
    return read_mark(state) or ""


def has_sqlite(config: Config) -> bool:
    return config.database.exists() or any(config.state.glob(f"tenures/*/{config.database.name}"))


def refuse_if_marked(state: Path) -> None:
    if read_mark(state):
        raise ConfigError(
            f"the state in {state} belongs to a PostgreSQL database, as {MARK} there says; give "
            "--config with the file that has postgresql.url. If a move was cut short, run it again"
        )


def pair(config: Config, store: Store) -> None:
    """Check that the directory and the database belong together, or mark new ones so.

    A replica with a directory of its own would have another key, and miss the others' files.
    """
    # Read before the stored id, which a replica that starts beside us sets before the file.
    was_used = read_mark(config.state) and (config.state / own_files.CLIENT_FILE).exists()
    if not (known := store.key_values.get(STATE_ID, str)) and was_used:
        raise ConfigError(
            f"{config.state} has been used with another database than this empty one; check "
            f"postgresql.url, or remove {MARK} there to begin anew"
        )
    known = known or store.key_values.set_once(STATE_ID, make_mark(config.state))
    if read_mark(config.state) != known:
        raise ConfigError(
            f"the database belongs to another state directory than {config.state}. All replicas "
            f"must share one. If that was lost, and this is to replace it, write {known} into "
            f"{config.state / MARK}"
        )
    # Made before anyone looks for it: a network file system may remember that a file was missing.
    with contextlib.suppress(OSError):
        SecretKey(config.state).make_key()


@contextlib.contextmanager
def open_state(
    config: Config, *, exclusive: bool, is_shared: bool = False
) -> Iterator[tuple[Config, Store]]:
    """Create or upgrade the state as needed. One from a newer version is not changed at all.

    It is treated as shared between hosts if it looks so, or if `is_shared` says so. The
    configuration that this gives knows where the database is.
    """
    if config.postgresql:
        if has_sqlite(config):
            raise ConfigError(
                f"{config.state} has its jobs in SQLite; bring them along with `besgate move-state`"
            )
        migrate(config.postgresql, SecretKey(config.state))
        with contextlib.closing(Store(config.postgresql)) as store:
            pair(config, store)
            yield config, store
        return
    refuse_if_marked(config.state)
    if exclusive and (reserve := Reserve(config.state)).is_low():
        reserve.give_up_half()  # a start writes other files too
    with open_sqlite(config, exclusive=exclusive, is_shared=is_shared) as config:
        refuse_if_marked(config.state)  # by a move that we have waited for
        if exclusive:
            reserve.create()
        with contextlib.closing(Store(config.database)) as store:
            yield config, store


@contextlib.contextmanager
def open_sqlite(config: Config, *, exclusive: bool, is_shared: bool = False) -> Iterator[Config]:
    if is_shared := is_shared or looks_shared(config.state):
        as_it_is = None if exclusive else _join(config)
    else:
        as_it_is = config if is_current(config.database) and not exclusive else None
    if as_it_is:
        yield as_it_is
        return
    with keep_others_out(config, is_shared=is_shared) as held:
        migrate(held.database, SecretKey(config.state))
        yield held
