"""What stays of a job's directory once the job has expired: what it made and did not deliver.

Whoever copies a file into the directory or out of it notes that in `copies`. Such a file goes if
it is still as it was then. Nothing is inferred from times alone, as clocks jump.
"""

import contextlib
import json
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from besgate.worker.home import remove_tree
from besgate.worker.job_paths import MEMBERS

_COPIES = "copies"
_STREAMS = ("stdout", "stderr")
_OWN_DIRECTORY = re.compile(r"input\.\d|bg[0-9a-f]{16}")  # a feeder's, or named by a tag

_Copy = tuple[str, list[int]]
"""A path from the home, and its `_version`."""


def _version(status: os.stat_result) -> list[int]:
    """A program can put back a file's time of modification, but not the last of these."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def note_copies(home: Path, path: Path) -> None:
    """The file, or each one in the tree, is elsewhere too. Without this note it merely stays."""
    home, path = Path(os.path.realpath(home)), Path(os.path.realpath(path.parent), path.name)
    if path.is_relative_to(home):
        with contextlib.suppress(OSError), (home / _COPIES).open("a") as log:
            for file, status in _files(path):
                log.write("\n" + json.dumps((str(file.relative_to(home)), _version(status))))


def _files(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """All but the directories. No link is followed."""
    pending = [path]
    while pending:
        with contextlib.suppress(OSError):
            if stat.S_ISDIR((status := (path := pending.pop()).lstat()).st_mode):
                pending += path.iterdir()
            else:
                yield path, status


def size_of(home: Path) -> int | None:
    """None if it is not there. A file with several names counts once."""
    if not os.path.lexists(home):
        return None
    return sum({status.st_ino: status.st_size for _, status in _files(home)}.values())


def keep_results(home: Path, of_sweep: Iterable[_Copy] = ()) -> None:
    """Remove all else. It can be cut short, and done again."""
    home, copies = Path(os.path.realpath(home)), _read_copies(home)
    of_uploads = copies if (home / MEMBERS).is_dir() else of_sweep
    # Members get hard links to a sweep's uploads, and making one counts as a change.
    for name, version in (*copies, *((name, version[:-1]) for name, version in of_uploads)):
        with contextlib.suppress(OSError):
            status, folder = (file := home / name).lstat(), file.parent
            # The job may have put a link to the originals in the place of their directory.
            is_within = folder.resolve() == folder and folder.is_relative_to(home)
            if is_within and version in (_version(status), _version(status)[:-1]):
                file.unlink()
                while folder != home:
                    folder.rmdir()
                    folder = folder.parent
    for entry in list(home.iterdir()):
        status = entry.lstat()
        if not stat.S_ISDIR(status.st_mode):
            if not (entry.name in _STREAMS and stat.S_ISREG(status.st_mode) and status.st_size):
                entry.unlink()
        elif _OWN_DIRECTORY.match(entry.name):
            remove_tree(entry)
        elif entry.name == MEMBERS:
            for member in list(entry.iterdir()):
                if member.name.isdecimal() and not member.is_symlink():
                    keep_results(member, copies)
                else:
                    remove_tree(member)
    if not any(_files(home)):
        for directory, _, _ in os.walk(home, topdown=False):
            Path(directory).rmdir()  # which fails on one that could not be read


def _read_copies(home: Path) -> list[_Copy]:
    copies = []
    with contextlib.suppress(FileNotFoundError), (home / _COPIES).open("rb") as log:
        for line in log:
            with contextlib.suppress(ValueError, TypeError):  # cut short by a crash
                name, version = json.loads(line)
                copies.append((str(name), list(version)))
    return copies


def tidy_group(group: Path, left: Collection[str]) -> None:
    """Remove the arrays of jobs that came together, once only those homes are there that are
    `left`. This fails if another of the group has just come."""
    entries = list((members := group / MEMBERS).iterdir())
    if all(str(entry) in left for entry in entries if entry.name.isdecimal()):
        for array in (entry for entry in entries if not entry.name.isdecimal()):
            remove_tree(array)
        members.rmdir()
        group.rmdir()


def users_of(homes: Iterable[str], used: Mapping[str, int]) -> dict[str, int]:
    """For each home that one of these paths is in, or leads into, the job that uses the path."""
    users: dict[Path, int] = {}
    for text, job_id in used.items():
        path = Path(text).expanduser()
        # Each part by itself, as the way may go through a home and on by a link there.
        for part in (path, *path.parents):
            real = Path(os.path.realpath(part))
            users |= dict.fromkeys((real, *real.parents), job_id)
    return {home: user for home in homes if (user := users.get(Path(os.path.realpath(home))))}
