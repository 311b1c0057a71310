"""The directory that has an account's jobs: telling "cannot be read" from "not there".

A file system that is not mounted can look like an empty directory, so a root has a mark. Only where
that shows is a job's directory that is missing known to have been removed, or never made.
"""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from besgate.backend import Deferred, Rejected
from besgate.model import paths
from besgate.model.own_files import make_private

MARK = ".besgate-jobs"
UNUSABLE = "it waits, as its directory cannot be used"
"""In the reason of every job that does so."""

_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EROFS)

site_mode = False
"""Then a directory may be another user's. A worker sets it before its first task."""


def without_wait(reason: str | None) -> str | None:
    return (reason or "").partition(UNUSABLE)[0].rstrip("; ") or None


def top_of(jobdir: Path) -> Path:
    """The entry of the root that has the directory."""
    return Path(paths.group_of(str(jobdir)) or jobdir)


def unmounted(root: Path) -> OSError:
    return OSError(
        f"{root} has lost its files, as when it is not mounted; "
        f"if they are gone for good, make an empty file {MARK} there"
    )


def check_mounted(jobdir: Path) -> None:
    """Raise `OSError` if the directory is missing, and the mark with it."""
    if not ((top := top_of(jobdir)).exists() or top.with_name(MARK).exists()):
        raise unmounted(top.parent)


def check_not_squatted(path: Path) -> None:
    """Under a directory that others can write to, one of them may have got there first."""
    for entry in (path, *path.parents) if site_mode else ():
        with contextlib.suppress(FileNotFoundError):
            shared = entry.parent.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if shared and entry.lstat().st_uid not in (0, os.getuid()):
                raise PermissionError(f"{entry} belongs to another user")


def make_own(*directories: Path) -> None:
    for directory in directories:
        check_not_squatted(directory)
        make_private(directory)
        check_not_squatted(directory)


def check_writable(jobdir: Path) -> None:
    try:
        check_mounted(jobdir)
        with tempfile.TemporaryFile(dir=top_of(jobdir).parent, buffering=0) as probe:
            probe.write(b"\n" * 8192)  # more than fits in an inode
            os.fsync(probe.fileno())
    except OSError as error:
        raise Deferred(f"{UNUSABLE}: {error}") from None


@contextlib.contextmanager
def preparing(jobdir: Path) -> Iterator[None]:
    """An error is the job's own only if its root is in order. Otherwise the job waits."""
    try:
        check_mounted(jobdir)
        yield
    except Rejected:
        check_writable(jobdir)
        raise
    except OSError as error:
        if error.errno in _PASSING:
            raise Deferred(f"{UNUSABLE}: {error}") from None
        check_writable(jobdir)
        raise Rejected(f"cannot prepare the job's directory: {error}") from None
