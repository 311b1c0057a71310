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
"""The names that `home` lists."""

_Copy = tuple[str, list[int]]
"""A path from the home, and its `_version`."""


def _version(status: os.stat_result) -> list[int]:
    """A program can put back a file's time of modification, but not the last of these."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def note_copies(home: Path, path: Path) -> None:
    """The file, or each one in the tree, is elsewhere too. Without this note it merely stays."""
    with copying_out(home, path):
        pass


@contextlib.contextmanager
def copying_out(home: Path, path: Path) -> Iterator[None]:
    """As `note_copies` if the block succeeds, but for the files as they were before it."""
    home, path = Path(os.path.realpath(home)), Path(os.path.realpath(path.parent), path.name)
    files = _files(path) if path.is_relative_to(home) else ()
    lines = [json.dumps((str(file.relative_to(home)), _version(status))) for file, status in files]
    yield
    if lines:
        with contextlib.suppress(OSError), (home / _COPIES).open("a") as log:
            log.writelines(f"\n{line}" for line in lines)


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
    if not any(_files(home)):
        for directory, _, _ in os.walk(home, topdown=False):
            Path(directory).rmdir()  # which fails on one that could not be read


def _is_own_directory(path: Path) -> bool:
    """One that is named by a tag, or a feeder's."""
    if feeder := re.fullmatch(r"input\.(\d+)", path.name):
        return int(feeder[1]) <= _MOST_ATTEMPTS
    return bool(re.fullmatch(r"bg[0-9a-f]{16}(x\d+)?(\.d)?", path.name)) and not path.is_symlink()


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
        for array in filter(_is_own_directory, entries):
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
