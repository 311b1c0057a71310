"""Room that is set aside on the state's disk, to stop and remove jobs when that is full.

It is lent for one commit at a time, or else a job that is filling the disk would take it.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_SIZE = 8 * 1024 * 1024
_PIECES = 64


class Reserve:
    """Only a service makes the file. Without it, nothing here has any effect."""

    def __init__(self, state: Path) -> None:
        self._path = state / "reserve"

    def create(self) -> None:
        """The next commit fills it."""
        with contextlib.suppress(OSError):
            self._path.touch(0o600)

    def make_room(self) -> None:
        """For a start, which writes other files too."""
        if self._is_low():
            self.give_up_half()

    def give_up_half(self) -> None:
        with contextlib.suppress(OSError):
            os.truncate(self._path, self._path.stat().st_size // 2)

    def has_room(self) -> bool:
        """Whether it is whole, with some room beside it."""
        if self._is_low():
            with self._locked():
                return self._fill()
        return True

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        if not self._is_low():
            yield
            return
        with self._locked():
            self.give_up_half()
            try:
                yield
            finally:
                self._fill()

    def _size(self) -> int:
        disk = os.statvfs(self._path)
        return min(_SIZE, disk.f_blocks * disk.f_frsize // 8 or _SIZE)

    def _is_low(self) -> bool:
        """A quota does not show here until a commit has failed, and half has been given up."""
        try:
            disk, size = os.statvfs(self._path), self._size()
            is_full = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < size // 8
            return is_full or self._path.stat().st_size < size
        except OSError:
            return False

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
            try:
                while file.tell() < size + size // 8:
                    file.write(os.urandom(size // _PIECES))
                os.fsync(file.fileno())
                is_whole = True
            finally:
                # One piece stays free, for the logs and the jobs' own records.
                file.truncate(
                    size if is_whole else max(min(file.tell(), size) - size // _PIECES, 0)
                )
        return is_whole
