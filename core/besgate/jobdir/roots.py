"""The directory that has an account's jobs: telling "cannot be read" from "not there".

A file system that is away can look like an empty directory, so a root has a mark. Only where that
shows is a job's directory that is missing known to have been removed, or never made.
"""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from besgate.backend import Deferred, Rejected
from besgate.jobdir import paths
from besgate.jobdir.attempt_files import make_own_directory

MARK = ".besgate-jobs"
UNUSABLE = "it waits, as its directory cannot be used"
"""In the reason of every job that does so."""

_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EROFS)


def without_wait(reason: str | None) -> str | None:
    return (reason or "").partition(UNUSABLE)[0].rstrip("; ") or None


def top_of(home: Path) -> Path:
    """The entry of the root that has the home."""
    return Path(paths.group_of(str(home)) or home)


def away(root: Path) -> OSError:
    return OSError(
        f"{root} has lost its files, as when it is not mounted; "
        f"if they are gone for good, make an empty file {MARK} there"
    )


def check_not_away(home: Path) -> None:
    """Raise `OSError` if the home is missing, and the mark with it."""
    if not ((top := top_of(home)).exists() or top.with_name(MARK).exists()):
        raise away(top.parent)


def mark(root: Path, known: str | None, witnesses: Sequence[Path], site_mode: bool) -> str:
    """Make the root and its mark, unless it seems to be away, and return its mount point.

    `known` is what that was before. The `witnesses` are homes that have been made in it.
    """
    try:
        real = root.resolve()
        mount = next(str(path) for path in (real, *real.parents) if path.is_mount())
        if not (root / MARK).exists():
            shows = [top_of(home).exists() for home in witnesses]
            if not any(shows) and (shows or known not in (None, mount)):
                raise away(root)
            make_own_directory(root, site_mode)
            (root / MARK).touch(0o600)
    except OSError as error:
        raise Deferred(f"{UNUSABLE}: {error}") from None
    return mount


def check_writable(home: Path) -> None:
    try:
        check_not_away(home)
        with tempfile.TemporaryFile(dir=top_of(home).parent, buffering=0) as probe:
            probe.write(b"\n" * 8192)  # more than fits in an inode
            os.fsync(probe.fileno())
    except OSError as error:
        raise Deferred(f"{UNUSABLE}: {error}") from None


@contextlib.contextmanager
def preparing(home: Path) -> Iterator[None]:
    """An error is the job's own only if its root is in order. Otherwise the job waits."""
    try:
        check_not_away(home)
        yield
    except OSError as error:
        if error.errno in _PASSING:
            raise Deferred(f"{UNUSABLE}: {error}") from None
        check_writable(home)
        raise Rejected(f"cannot prepare the job's directory: {error}") from None


@contextlib.contextmanager
def waiting_on_failure(home: Path) -> Iterator[None]:
    """The same for a pass of staging, which puts its errors into words itself."""
    with preparing(home):
        try:
            yield
        except Rejected:
            check_writable(home)
            raise
