"""The tasks on jobs' directories: marking their root, and measuring, tidying and removing them."""

import contextlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from besgate.backend import Backend, BackendError, Deferred, Rejected
from besgate.jobdir import confinement, inputs, leftovers, roots, shell
from besgate.jobdir.attempt_files import remove_tree
from besgate.model.own_files import make_private
from besgate.model.paths import group_of
from besgate.worker.staging.orders import Journal, StagingOrder

log = logging.getLogger(__name__)


def mark_root(_: Backend[Any], root: Path, known: str | None, witnesses: tuple[Path, ...]) -> str:
    """Make the root and its mark, unless it seems unmounted, and return its mount point.

    `known` is what that was before. The `witnesses` are directories that have been made in it.
    """
    try:
        real = root.resolve()
        mount = next(str(path) for path in (real, *real.parents) if path.is_mount())
        if not (root / roots.MARK).exists():
            shows = [roots.top_of(jobdir).exists() for jobdir in witnesses]
            if not any(shows) and (shows or known not in (None, mount)):
                raise roots.unmounted(root)
            roots.make_own(root)
            (root / roots.MARK).touch(0o600)
    except OSError as error:
        raise Deferred(f"{roots.UNUSABLE}: {error}") from None
    return mount


def tidy(order: StagingOrder, ran: bool) -> None:
    with contextlib.suppress(OSError):
        remove_staged(order, ran=ran)
        inputs.remove_shared(order.jobdir, order.working_directory)


def remove_staged(order: StagingOrder, *, ran: bool) -> None:
    """A file stays if it is not this job's doing. All stay if an output was not delivered."""
    journal = Journal(order.jobdir)
    if not journal.in_use.exists():
        return
    for step in journal:
        if step[0] == "draft" and confinement.is_draft((draft := Path(str(step[1]))).name):
            with contextlib.suppress(OSError):
                draft.unlink()
    entries = list(enumerate(order.job.staging))
    undelivered = ran and any(e.target and ("out", i) not in journal for i, e in entries)
    for index, entry in entries if not undelivered else ():
        fetched = ("in", index) in journal and not (entry.link or ("by_plugin", index) in journal)
        ours = (fetched or ("linked", index) in journal) if entry.source else ran
        if not (entry.delete and ours):
            continue
        with contextlib.suppress(OSError, Rejected):
            path = confinement.unfollowed(order.checked_base(index), entry.file)
            if path.is_dir() and not path.is_symlink():
                remove_tree(path)
            else:
                path.unlink()
    journal.in_use.unlink(missing_ok=True)


def remove_variables(jobdirs: tuple[Path, ...]) -> None:
    for jobdir in jobdirs:
        try:
            for file in (shell.FILE, shell.SECRETS):
                (jobdir / file).unlink(missing_ok=True)
            for copy in jobdir.glob(f"members/*/{shell.SECRETS}"):  # for nodes to be sent
                copy.unlink(missing_ok=True)
        except NotADirectoryError:
            pass
        except OSError as error:
            raise BackendError(f"cannot remove a job's variables: {error}") from None


def remove_directories(
    jobdirs: Mapping[str, bool], left: tuple[str, ...] = ()
) -> Mapping[str, bool | None]:
    """Each wholly, or else but for its results. Returns whether anything of it stays, or None
    if it may be unmounted. `left` has those in their groups that are only leftovers."""
    stays: dict[str, bool | None] = {}
    for name, wholly in jobdirs.items():
        is_there = os.path.lexists(jobdir := Path(name))
        try:
            roots.check_not_squatted(jobdir)
            (leftovers.keep_results if is_there and not wholly else _remove)(jobdir)
            is_mounted = is_there or roots.top_of(jobdir).with_name(roots.MARK).exists()
            stays[name] = os.path.lexists(jobdir) if is_mounted else None
        except (OSError, RecursionError) as error:
            log.warning("%s has expired, but cannot be removed: %s", jobdir, error)
            stays[name] = True
    for group in filter(None, set(map(group_of, jobdirs))):
        with contextlib.suppress(OSError):
            roots.check_not_squatted(Path(group))
            leftovers.tidy_group(Path(group), {*left, *jobdirs})
    return stays


def _remove(path: Path) -> None:
    """It is renamed first: in a half-removed sweep, a late member might make its own again."""
    remove_tree(doomed := path.with_name(f".{path.name}.removed"))
    with contextlib.suppress(FileNotFoundError):
        path.rename(doomed)
    remove_tree(doomed)


def leave_tombstones(removed: tuple[Path, ...]) -> None:
    """Put a file in each one's place, or a late submission could make it anew with a free claim."""
    for jobdir in removed:
        try:
            if jobdir.is_dir():  # it has leftovers, and nothing can be submitted without this file
                make_private(jobdir / "program.sh")
            else:  # its group may be gone too, as that goes with its last member
                roots.make_own(jobdir.parent)
                with contextlib.suppress(FileExistsError):
                    jobdir.touch(0o600, exist_ok=False)
        except OSError as error:
            log.warning("a late submission could make %s anew: %s", jobdir, error)


def measure_directories(jobdirs: tuple[str, ...]) -> Mapping[str, int]:
    """Of those that are there. A file with several names counts once."""
    return {
        jobdir: sum({s.st_ino: s.st_size for _, s in leftovers.files_in(Path(jobdir))}.values())
        for jobdir in filter(os.path.lexists, jobdirs)
    }


def users_of(jobdirs: tuple[str, ...], used: Mapping[str, int]) -> Mapping[str, int]:
    """For each directory that one of these paths is in, or leads into, the job that uses it."""
    users: dict[Path, int] = {}
    for text, job_id in used.items():
        path = Path(text).expanduser()
        # Each part by itself, as the way may go through a directory and on by a link there.
        for part in (path, *path.parents):
            real = Path(os.path.realpath(part))
            users |= dict.fromkeys((real, *real.parents), job_id)
    return {
        jobdir: user for jobdir in jobdirs if (user := users.get(Path(os.path.realpath(jobdir))))
    }
