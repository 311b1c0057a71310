"""The tasks on jobs' directories: marking their root, and measuring, tidying and removing them."""

import contextlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from besgate.backend import BackendError, Rejected
from besgate.jobdir import confinement, inputs, leftovers, roots, shell
from besgate.jobdir.attempt_files import (
    check_not_squatted,
    make_own_directory,
    make_private_directory,
    remove_tree,
)
from besgate.jobdir.paths import group_of
from besgate.worker.context import Context
from besgate.worker.staging.orders import Journal, StagingOrder

log = logging.getLogger(__name__)


def mark_root(
    context: Context, _: str, root: Path, known: str | None, witnesses: tuple[Path, ...]
) -> str:
    return roots.mark(root, known, witnesses, context.site_mode)


def tidy(_: Context, order: StagingOrder, ran: bool) -> None:
    with contextlib.suppress(OSError):
        remove_staged(order, ran=ran)
        inputs.remove_shared(order.home, order.working_directory)


def remove_staged(order: StagingOrder, *, ran: bool) -> None:
    """A file stays if it is not this job's doing. All stay if an output was not delivered."""
    journal = Journal(order.home)
    if not journal.in_use.exists():
        return
    for step in journal.steps:
        if step[0] == "draft" and confinement.is_draft((draft := Path(str(step[1]))).name):
            with contextlib.suppress(OSError):
                draft.unlink()
    entries = list(enumerate(order.job.staging))
    undelivered = ran and any(e.target and ("out", i) not in journal for i, e in entries)
    for index, entry in entries if not undelivered else ():
        fetched = ("in", index) in journal and ("by_plugin", index) not in journal
        ours = ("linked", index) in journal if entry.link else fetched if entry.source else ran
        if not (entry.delete and ours):
            continue
        with contextlib.suppress(OSError, Rejected):
            path = confinement.unfollowed(order.checked_base(index), entry.file)
            if path.is_dir() and not path.is_symlink():
                remove_tree(path)
            else:
                path.unlink()
    journal.in_use.unlink(missing_ok=True)


def remove_variables(_: Context, homes: tuple[Path, ...]) -> None:
    for home in homes:
        try:
            for file in (shell.FILE, shell.SECRETS):
                (home / file).unlink(missing_ok=True)
            for copy in home.glob(f"members/*/{shell.SECRETS}"):  # for nodes to be sent
                copy.unlink(missing_ok=True)
        except NotADirectoryError:
            pass
        except OSError as error:
            raise BackendError(f"cannot remove a job's variables: {error}") from None


def remove_homes(
    context: Context, homes: Mapping[str, bool], left: tuple[str, ...] = ()
) -> Mapping[str, bool | None]:
    """Each wholly, or else but for its results. Returns whether anything of it stays, or None
    if its mount may be away. `left` has the homes in their groups that are only leftovers."""
    stays: dict[str, bool | None] = {}
    for name, wholly in homes.items():
        is_there = os.path.lexists(home := Path(name))
        try:
            if context.site_mode:
                check_not_squatted(home)
            (leftovers.keep_results if is_there and not wholly else _remove)(home)
            is_mounted = is_there or roots.top_of(home).with_name(roots.MARK).exists()
            stays[name] = os.path.lexists(home) if is_mounted else None
        except (OSError, RecursionError) as error:
            log.warning("%s has expired, but cannot be removed: %s", home, error)
            stays[name] = True
    for group in filter(None, set(map(group_of, homes))):
        with contextlib.suppress(OSError):
            if context.site_mode:
                check_not_squatted(Path(group))
            leftovers.tidy_group(Path(group), {*left, *homes})
    return stays


def _remove(path: Path) -> None:
    """It is renamed first: in a half-removed sweep, a late member might make its home again."""
    remove_tree(doomed := path.with_name(f".{path.name}.removed"))
    with contextlib.suppress(FileNotFoundError):
        path.rename(doomed)
    remove_tree(doomed)


def wall_up(context: Context, removed: tuple[Path, ...]) -> None:
    """Put a file in each one's place, or a late submission could make it anew with a free claim."""
    for home in removed:
        try:
            if home.is_dir():  # it has leftovers, and nothing can be submitted without this file
                make_private_directory(home / "program.sh")
            else:
                make_own_directory(home.parent, context.site_mode)  # a group goes with its last job
                with contextlib.suppress(FileExistsError):
                    home.touch(0o600, exist_ok=False)
        except OSError as error:
            log.warning("a late submission could make %s anew: %s", home, error)


def measure_homes(_: Context, homes: tuple[str, ...]) -> Mapping[str, int]:
    """Of those that are there. A file with several names counts once."""
    return {
        home: sum({s.st_ino: s.st_size for _, s in leftovers.files_in(Path(home))}.values())
        for home in filter(os.path.lexists, homes)
    }


def users_of(_: Context, homes: tuple[str, ...], used: Mapping[str, int]) -> Mapping[str, int]:
    """For each home that one of these paths is in, or leads into, the job that uses the path."""
    users: dict[Path, int] = {}
    for text, job_id in used.items():
        path = Path(text).expanduser()
        # Each part by itself, as the way may go through a home and on by a link there.
        for part in (path, *path.parents):
            real = Path(os.path.realpath(part))
            users |= dict.fromkeys((real, *real.parents), job_id)
    return {home: user for home in homes if (user := users.get(Path(os.path.realpath(home))))}
