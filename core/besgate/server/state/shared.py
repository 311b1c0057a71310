"""A state that other hosts may see: taking its next tenure, with the database, and keeping it."""

import contextlib
import fcntl
import filecmp
import logging
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import attrs
import psutil

from besgate.config import Config
from besgate.model import ConfigError, locations
from besgate.store import is_current
from besgate.tenure import BEAT_SECONDS, StateInUse, Tenure

log = logging.getLogger(__name__)

# Any other kind is taken to be a network's, which costs only some speed.
_LOCAL_FILE_SYSTEMS = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "jfs", "apfs"),
    *("tmpfs", "ramfs", "rootfs", "overlay"),
}
_JOURNALS = ("-journal", "-wal")


def is_shared(state: Path) -> bool:
    """A state that has had a tenure stays shared, as to the file server itself it looks local."""
    place = state.resolve()
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[path] for path in (place, *place.parents) if path in kinds), None)
    return bool(Tenure.newest(state) or (kind and kind not in _LOCAL_FILE_SYSTEMS))


def join(config: Config) -> Config | None:
    """Share the tenure of a service that runs on this host, where its locks on the database hold.

    None if there is no such service.
    """
    if (tenure := Tenure.newest(config.state)) and (holder := tenure.live_holder()):
        joined = attrs.evolve(config, tenure=tenure.number)
        if holder.is_here and is_current(joined.database):
            return joined
    return None


@contextlib.contextmanager
def hold(config: Config) -> Iterator[Config]:
    """Take the next tenure, and keep it for the block."""
    with contextlib.ExitStack() as stack:
        try:
            locations.make_private(config.state)
            tenure = Tenure.begin(config.state)
            stack.callback(tenure.end)
            stack.enter_context(_beating(tenure))
            _check_locks(tenure)
            held = attrs.evolve(config, tenure=tenure.number)
            _inherit(tenure, held.database, config.database)
        except OSError as error:
            raise ConfigError(f"cannot use {config.state} for the state: {error}") from None
        yield held


@contextlib.contextmanager
def _beating(tenure: Tenure) -> Iterator[None]:
    def beat() -> None:
        # It leaves only once it has served, or two hosts could keep taking it from each other.
        has_served = False
        while not done.wait(BEAT_SECONDS):
            try:
                if not tenure.beat():
                    log.error("another service has taken over the state, so this one stops")
                    os._exit(1)  # without answering anyone from a database that is out of date
                if has_served and tenure.is_asked_to_leave:
                    os.kill(os.getpid(), signal.SIGTERM)
                has_served = has_served or tenure.address is not None
            except OSError as error:
                log.error("cannot show that this service lives: %s", error)

    done, thread = threading.Event(), threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _check_locks(tenure: Tenure) -> None:
    with (tenure.directory / "engine.lock").open("a") as probe:
        try:
            fcntl.lockf(probe, fcntl.LOCK_EX)
        except OSError as error:
            raise ConfigError(
                f"{tenure.directory} cannot lock files even within one host ({error.strerror}), "
                "which the database needs; set `state` to a place on another file system"
            ) from None


def _inherit(tenure: Tenure, database: Path, unshared: Path) -> None:
    """Copy the newest database that there is, and remove the older ones.

    A predecessor that died while it made its own copy has none, and changed nothing.
    """
    predecessors = tenure.predecessors()
    sources = [*(each.directory / database.name for each in predecessors), unshared]
    if source := next(filter(Path.exists, sources), None):
        _copy(source, database)
    for directory in (tenure.directory, tenure.directory.parent):
        flush(directory)
    if not tenure.lasts():  # then a successor may be copying what we would remove
        raise StateInUse("another service has taken over the state")
    for predecessor in predecessors:
        shutil.rmtree(predecessor.directory, ignore_errors=True)
    for suffix in ("", *_JOURNALS, "-shm"):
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


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
