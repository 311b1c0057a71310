"""The directory that has an account's jobs: telling "cannot be read" from "not there".

A file system that is away can look like an empty directory, so a root has a mark. Only where that
shows is a job's directory that is missing known to have been removed, or never made.
"""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from besgate.backend import Deferred, Rejected
from besgate.worker import job_paths
from besgate.worker.home import make_own_directory

MARK = ".besgate-jobs"
UNUSABLE = "it waits, as its directory cannot be used"
"""In the reason of every job that does so."""

_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EROFS)


def without_wait(reason: str | None) -> str | None:
    return (reason or "").partition(UNUSABLE)[0].rstrip("; ") or None


def top_of(home: Path) -> Path:
    """The entry of the root that has the home."""
    return Path(job_paths.group_of(str(home)) or home)


def check_not_away(made: Path) -> None:
    """Raise `OSError` if a home that has been made is missing, and the mark with it."""
    top = top_of(made)
    if not (top.exists() or top.with_name(MARK).exists()):
        raise OSError(
            f"{top.parent} has lost its files, as when it is not mounted; "
            f"if they are gone for good, make an empty file {MARK} there"
        )


def check(home: Path, witness: Path | None = None, site_mode: bool = False) -> None:
    """Raise `OSError` unless the home's root is there, or is new and can be made.

    `witness` is a home that was made earlier. A root in which it is missing is not new, but away.
    """
    if (mark := top_of(home).with_name(MARK)).exists():
        return
    if witness and top_of(witness).parent == mark.parent:
        check_not_away(witness)
    make_own_directory(mark.parent, site_mode)
    mark.touch(0o600)


def _check_writable(home: Path, witness: Path | None, site_mode: bool) -> None:
    """As `check`, and a file can be written there now. Raises `Deferred`."""
    try:
        check(home, witness, site_mode)
        with tempfile.TemporaryFile(dir=top_of(home).parent, buffering=0) as probe:
            probe.write(b"\n" * 8192)  # more than fits in an inode
            os.fsync(probe.fileno())
    except OSError as error:
        raise Deferred(f"{UNUSABLE}: {error}") from None


@contextlib.contextmanager
def preparing(home: Path, witness: Path | None, site_mode: bool) -> Iterator[None]:
    """An error is the job's own only if its root is in order. Otherwise the job waits."""
    try:
        check(home, witness, site_mode)
        yield
    except OSError as error:
        if error.errno in _PASSING:
            raise Deferred(f"{UNUSABLE}: {error}") from None
        _check_writable(home, witness, site_mode)
        raise Rejected(f"cannot prepare the job's directory: {error}") from None


@contextlib.contextmanager
def waiting_on_failure(home: Path, witness: Path | None, site_mode: bool) -> Iterator[None]:
    """The same for a pass of staging, which puts its errors into words itself."""
    with preparing(home, witness, site_mode):
        try:
            yield
        except Rejected:
            _check_writable(home, witness, site_mode)
            raise
