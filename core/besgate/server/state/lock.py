"""The lock that keeps a state on a local disk to one service."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from besgate.model import ConfigError, locations

_LOCK_SECONDS = 2.0  # a service that has just been killed may hold the lock a moment longer


def unusable(state: Path, error: OSError) -> ConfigError:
    return ConfigError(f"cannot use {state} for the state: {error.strerror}")


@contextlib.contextmanager
def locked(state: Path, name: str = "service.lock") -> Iterator[None]:
    try:
        locations.make_private(state)
        lock = (state / name).open("a+")
    except OSError as error:
        raise unusable(state, error) from None
    with lock:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not _try_lock(lock.fileno()):
            if time.monotonic() > deadline:
                lock.seek(0)
                holder = lock.read() or "its engine"
                raise ConfigError(f"another service ({holder}) is already using {state}")
            time.sleep(0.05)
        lock.truncate(0)
        print(f"process {os.getpid()} on {os.uname().nodename}", end="", file=lock, flush=True)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
