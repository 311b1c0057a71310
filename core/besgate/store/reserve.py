"""Room that is set aside on the state's disk, to stop and remove jobs when that is full.

It is lent a little at a time, as a job that is filling the disk takes all that it can.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_SIZE = 8 * 1024 * 1024
_PIECES = 64
_LENT_PIECES = 4


class Reserve:
    """Only a service makes the file. Without it, nothing here has any effect."""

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
