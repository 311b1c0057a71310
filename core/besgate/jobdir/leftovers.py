"""What stays of a job's directory once the job has expired: what it made and did not deliver.

Whoever copies a file into the directory or out of it notes that in `copies`. Such a file goes if
it is still as it was then. Nothing is inferred from times alone, as clocks jump.
"""

import contextlib
import json
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

from besgate.jobdir.attempt_files import remove_tree
from besgate.model.paths import MEMBERS

_COPIES = "copies"
_MOST_ATTEMPTS = 999  # so that a year is none
_STREAMS = ("stdout", "stderr")
_OWN = re.compile(
    r"""(.*\W)?bg[0-9a-f]{16}.*  # named by a tag, as a backend's files are
    | \.?(claim|tag|start|exit|spare|runs|pid|wall_time|requeued|refused|told|sealed|began)\.\d{1,9}
    | (stream|template|script)\.\d+ | run\.\d+\.\d+\.\w+
    | job\.\d+\.sh | staging\.(\d\.log|lock|active)
    | program\.sh | script | streams(\.sh)? | environment | secrets | profile\.out | copies | shared
    | local\.(log|suspend|suspended|wall_time|cancel) | 1:.+""",
    re.VERBOSE,
)
"""The names that `attempt_files` lists."""

_Copy = tuple[str, list[int]]
"""A path from the directory, and its `_version`."""


def _version(status: os.stat_result) -> list[int]:
    """A program can put back a file's time of modification, but not the last of these."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def note_copies(jobdir: Path, *paths: Path) -> None:
    """Each file, or each one in a tree, is elsewhere too. Without this note it merely stays."""
    with copying_out(jobdir, *paths):
        pass


@contextlib.contextmanager
def copying_out(jobdir: Path, *paths: Path) -> Iterator[None]:
    """As `note_copies` if the block succeeds, but for the files as they were before it."""
    real = cache(lambda folder: Path(os.path.realpath(folder)))
    top, found = f"{real(jobdir)}/", (real(path.parent) / path.name for path in paths)
    files = (each for path in found if f"{path}/".startswith(top) for each in files_in(path))
    lines = [json.dumps((str(file).removeprefix(top), _version(status))) for file, status in files]
    yield
    if lines:
        with contextlib.suppress(OSError), (jobdir / _COPIES).open("a") as log:
            log.writelines(f"\n{line}" for line in lines)


def files_in(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """All but the directories. No link is followed."""
    pending = [path]
    while pending:
        with contextlib.suppress(OSError):
            if stat.S_ISDIR((status := (path := pending.pop()).lstat()).st_mode):
                pending += path.iterdir()
            else:
                yield path, status


def keep_results(jobdir: Path, of_sweep: Iterable[_Copy] = ()) -> None:
    """Remove all else. It can be cut short, and done again."""
    jobdir, copies = Path(os.path.realpath(jobdir)), _read_copies(jobdir)
    of_uploads = copies if (jobdir / MEMBERS).is_dir() else of_sweep
    # Members get hard links to a sweep's uploads, and making one counts as a change.
    for name, version in (*copies, *((name, version[:-1]) for name, version in of_uploads)):
        with contextlib.suppress(OSError):
            status, folder = (file := jobdir / name).lstat(), file.parent
            # The job may have put a link to the originals in the place of their directory.
            is_within = folder.resolve() == folder and folder.is_relative_to(jobdir)
            if is_within and version in (_version(status), _version(status)[:-1]):
                file.unlink()
                while folder != jobdir:
                    folder.rmdir()
                    folder = folder.parent
    for entry in list(jobdir.iterdir()):
        status = entry.lstat()
        if not stat.S_ISDIR(status.st_mode):
            is_empty = not status.st_size and (entry.name in _STREAMS or entry.suffix == ".out")
            if is_empty or not stat.S_ISREG(status.st_mode) or _OWN.fullmatch(entry.name):
                entry.unlink()
        elif _is_own_directory(entry):
            remove_tree(entry)
        elif entry.name == MEMBERS:
            for member in list(entry.iterdir()):
                if _is_own_directory(member):
                    remove_tree(member)
                elif member.name.isdecimal() and member.is_dir() and not member.is_symlink():
                    keep_results(member, copies)
    if not any(files_in(jobdir)):
        for directory, _, _ in os.walk(jobdir, topdown=False):
            Path(directory).rmdir()  # which fails on one that could not be read


def _is_own_directory(path: Path) -> bool:
    """One that is named by a tag, or a feeder's."""
    if feeder := re.fullmatch(r"input\.(\d+)", path.name):
        return int(feeder[1]) <= _MOST_ATTEMPTS
    return bool(re.fullmatch(r"bg[0-9a-f]{16}(x\d+)?(\.d)?", path.name)) and not path.is_symlink()


def _read_copies(jobdir: Path) -> list[_Copy]:
    copies = []
    with contextlib.suppress(FileNotFoundError), (jobdir / _COPIES).open("rb") as log:
        for line in log:
            with contextlib.suppress(ValueError, TypeError):  # cut short by a crash
                name, version = json.loads(line)
                copies.append((str(name), list(version)))
    return copies


def tidy_group(group: Path, left: Collection[str]) -> None:
    """Remove the arrays of jobs that came together, once only those directories are there that are
    `left`. This fails if another of the group has just come."""
    entries = list((members := group / MEMBERS).iterdir())
    if all(str(entry) in left for entry in entries if entry.name.isdecimal()):
        for array in filter(_is_own_directory, entries):
            remove_tree(array)
        members.rmdir()
        group.rmdir()
