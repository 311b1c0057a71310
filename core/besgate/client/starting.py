"""Letting a client wait for the service that `besgate serve &` has only just begun to start.

The service holds a lock on a file that it touches at once, and writes its address when it listens.
"""

import contextlib
import functools
import os
import sys
import time
from pathlib import Path

from besgate.model import own_files

_MARK = "serving"
_HEAD_START = 0.5  # for a service whose Python was started in the same instant as ours
_LONGEST_HEAD_START = 3.0
_LONGEST_START = 60.0
_PAUSE = 0.02


@functools.cache
def announce(state: Path) -> None:
    """For the rest of this process's life. A state that cannot be used is reported elsewhere."""
    with contextlib.suppress(OSError):
        own_files.make_private(state)
        mark = os.open(state / _MARK, os.O_RDWR | os.O_CREAT, 0o600)
        for _ in range(3):  # a client holds it for an instant, as it looks
            if _lock(mark, exclusive=True):
                os.utime(mark)
                return
            time.sleep(_PAUSE)


def wait(state: Path, *, head_start: bool) -> None:
    """Until the service listens, or there is none."""
    patience = time.monotonic()
    if sys.platform == "linux" and head_start:  # which takes longer on a busy machine
        load = os.getloadavg()[0] / (os.cpu_count() or 1)
        patience += min(_HEAD_START * max(load, 1), _LONGEST_HEAD_START)
    while True:
        if (began := _began(state)) is None:
            if time.monotonic() >= patience:
                return
        elif _listens_since(state, began) or abs(time.time() - began) > _LONGEST_START:
            return
        time.sleep(_PAUSE)


def _began(state: Path) -> float | None:
    with contextlib.suppress(OSError), (state / _MARK).open("rb") as mark:
        if not _lock(mark.fileno(), exclusive=False):
            return os.fstat(mark.fileno()).st_mtime
    return None


def _listens_since(state: Path, began: float) -> bool:
    with contextlib.suppress(OSError):
        return (state / own_files.CLIENT_FILE).stat().st_mtime >= began
    return False


def _lock(descriptor: int, *, exclusive: bool) -> bool:
    if sys.platform == "linux":
        import fcntl

        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
