"""Files that a client puts, gets, lists and removes: a job's, its streams, or a user's own."""

import contextlib
import errno
import itertools
import os
import posixpath
import shutil
import stat
from collections.abc import Callable
from datetime import UTC, datetime
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from attrs import frozen

from besgate.backend import BackendError, Rejected
from besgate.jobdir import attempt_files, confinement, inputs, leftovers, roots
from besgate.jobdir.confinement import bounded, confined, files_under, held, opened, status_of
from besgate.model import Directory, DirectoryEntry, FileInfo, FileList, modes, printable
from besgate.model.paths import Bounds
from besgate.process.channel import Missing

Task = TypeVar("Task", bound=Callable[..., Any])

MAX_LISTED = 100_000
_MAX_SKIPPED = 100
_LATEST = 253402300799  # the last second that a `datetime` can hold
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}


@frozen
class NamedFile:
    """A file as a client has named it."""

    jobdir: Path | None
    """The job's, if the file is a job's."""
    directory: Path
    name: str
    roots: tuple[Path, ...] = ()
    """What it must be within, if that is not `directory`."""
    bounds: Bounds = None
    """What `directory` itself must be within."""
    has_run: bool = False
    """Then the job's directory has been made."""

    @property
    def path(self) -> Path:
        return confined(bounded(self.directory, self.bounds), self.name, self.roots)


@frozen
class Version:
    """A file as it was when its download began."""

    file: FileInfo
    inode: str
    time: str


@frozen(kw_only=True)
class Upload:
    place: NamedFile
    token: str
    """Names the draft."""
    modified: float | None
    executable: bool
    modes: tuple[int, ...] = ()
    """The original's, after those of its directories."""


def _in_words(verb: str) -> Callable[[Task], Task]:
    """For a task on a file or an upload: turn the system's errors into messages for the user."""

    def decorate(task: Task) -> Task:
        @wraps(task)
        def worded(subject: NamedFile | Upload, *more: object) -> object:
            place = subject.place if isinstance(subject, Upload) else subject
            try:
                if place.jobdir and place.has_run:
                    roots.check_mounted(place.jobdir)
                return task(subject, *more)
            except FileNotFoundError:
                nowhere = "the job has no file" if place.jobdir else "there is no file"
                raise Missing(f"{nowhere} {place.name}") from None
            except OSError as error:
                raise Rejected(f"cannot {verb} {place.name}: {error.strerror or error}") from None

        return cast(Task, worded)

    return decorate


def _modified(status: os.stat_result) -> datetime:
    return datetime.fromtimestamp(min(max(status.st_mtime, 0), _LATEST), UTC)


def _info(place: NamedFile, name: str, status: os.stat_result) -> FileInfo:
    return FileInfo(
        path=posixpath.normpath(name),
        size=status.st_size,
        modified=_modified(status),
        executable=bool(status.st_mode & 0o100),
        mode=modes.describe(place.directory / name, len(Path(name).parts)),
    )


@_in_words("list")
def list_files(place: NamedFile, linked: tuple[Path, ...], after: str) -> FileList:
    """One page. A member's copies of its sweep's uploads are no part of it."""
    if place.path == place.directory.resolve() and not place.path.exists():
        return FileList(())  # the job has not started
    place.path.stat()
    found, skipped = list[FileInfo](), list[str]()
    for inner, path in files_under(
        place.directory, place.name, skipped, roots=place.roots, linked=linked, after=after
    ):
        if len(found) == MAX_LISTED:
            break
        name = f"{place.name}/{inner}"
        with contextlib.suppress(FileNotFoundError):
            if inner != printable(inner):
                skipped.append(f"{name} has a name that is not printable UTF-8")
            elif not (place.jobdir and inner != "." and inputs.is_shared(place.jobdir, name, path)):
                found.append(_info(place, name, status_of(path)))
                after = inner
    else:
        after = ""
    return FileList(tuple(found), tuple(map(printable, skipped[:_MAX_SKIPPED])), after or None)


@_in_words("read")
def describe_file(place: NamedFile) -> Version:
    if not stat.S_ISREG(status_of(path := place.path).st_mode):
        raise Rejected(f"{place.name} is not a regular file")
    with opened(path, os.O_RDONLY) as file:  # so that a refusal comes before any reply
        status = os.fstat(file)
    return Version(_info(place, place.name, status), str(status.st_ino), str(status.st_mtime_ns))


@_in_words("read")
def read_file(place: NamedFile, version: Version, offset: int, limit: int) -> bytes:
    """The file may have grown since it was described, as a log does, but must be the same one."""
    with opened(place.path, os.O_RDONLY) as file:
        piece, status = os.pread(file, limit, offset), os.fstat(file)
    untouched = str(status.st_mtime_ns) == version.time or status.st_size > version.file.size
    if not (str(status.st_ino) == version.inode and untouched):
        raise Rejected(f"{place.name} has changed while it was being sent")
    return piece


@_in_words("write")
def write_upload(upload: Upload, offset: int, piece: bytes) -> None:
    place = upload.place
    if place.jobdir and not offset:
        if place.directory.is_relative_to(place.jobdir):
            roots.make_own(bounded(place.directory, place.bounds))
        if not place.directory.is_dir():
            raise Rejected(f"the working directory {place.directory} does not exist")
    if not offset and place.path.is_dir():
        raise Rejected(f"{place.name} is a directory")
    for directory, mode in () if offset else modes.of_directories(place.path, upload.modes):
        with held(directory.parent, create=True) as folder, contextlib.suppress(FileExistsError):
            os.mkdir(directory.name, mode, dir_fd=folder)
    mode = modes.of_draft(upload.modes, upload.executable)
    flags = os.O_WRONLY if offset else os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with (
        opened(confinement.beside(place.path, upload.token), flags, mode) as descriptor,
        open(descriptor, "wb", closefd=False) as draft,
    ):
        draft.seek(offset)
        draft.write(piece)
        # This starts the writing to disk, which the commit would otherwise wait for in full.
        os.posix_fadvise(draft.fileno(), offset, len(piece), os.POSIX_FADV_DONTNEED)


@_in_words("write")
def commit_upload(upload: Upload) -> FileInfo:
    draft = confinement.beside(path := upload.place.path, upload.token)
    with opened(draft, os.O_RDONLY) as file, held(path.parent) as folder:
        os.fchmod(file, modes.of_copy(os.fstat(file).st_mode, path, *upload.modes[-1:]))
        if upload.modified is not None:
            os.utime(file, ns=(round(upload.modified * 1e6) * 1000,) * 2)
        os.fsync(file)
        os.replace(draft.name, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        info = _info(upload.place, upload.place.name, os.fstat(file))
    if upload.place.jobdir:
        leftovers.note_copies(upload.place.jobdir, upload.place.path)
    return info


@_in_words("remove")
def discard_upload(upload: Upload) -> None:
    confinement.beside(upload.place.path, upload.token).unlink(missing_ok=True)


@_in_words("list")
def list_directory(place: NamedFile) -> Directory:
    if stat.S_ISDIR((path := place.path).stat().st_mode):
        with os.scandir(path) as scan:
            names = sorted(entry.name for entry in itertools.islice(scan, MAX_LISTED + 1))
    else:
        path, names = path.parent, [path.name]
    if len(names) > MAX_LISTED:
        raise Rejected(f"{place.name} has over {MAX_LISTED:,} entries")
    entries = []
    with held(path) as folder:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                entries.append(_entry(folder, name))
    return Directory(printable(str(path)), tuple(entries))


def _entry(folder: int, name: str) -> DirectoryEntry:
    status = os.lstat(name, dir_fd=folder)
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
    return DirectoryEntry(
        name=printable(name),
        kind=kind,
        size=status.st_size,
        modified=_modified(status),
        mode=stat.filemode(status.st_mode),
        target=printable(os.readlink(name, dir_fd=folder)) if kind == "link" else None,
    )


@_in_words("make")
def make_directory(place: NamedFile) -> None:
    with held(place.path, create=True):
        pass


@_in_words("remove")
def remove_file(place: NamedFile, recursive: bool) -> None:
    """A link is removed itself, wherever it leads."""
    named = place.directory / place.name
    path = Path(os.path.realpath(named.parent), named.name)
    for kept in (*place.roots, place.directory):
        if kept == named or Path(os.path.realpath(kept)).is_relative_to(path):
            raise Rejected(f"{kept} cannot be removed: it is your home or one of the site's roots")
    path = confinement.unfollowed(place.directory, place.name, place.roots)
    with held(path.parent) as folder:
        if not stat.S_ISDIR(os.lstat(path.name, dir_fd=folder).st_mode):
            os.unlink(path.name, dir_fd=folder)
        elif recursive:
            shutil.rmtree(path.name, dir_fd=folder)
        else:
            try:
                os.rmdir(path.name, dir_fd=folder)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise
                raise Rejected(f"{place.name} is not empty; ask for a recursive removal") from None


def stream_size(jobdir: Path, bounds: Bounds, path: Path, has_run: bool) -> int:
    return _read_stream(jobdir, bounded(path, bounds), 0, 0, has_run)[1]


def read_stream(jobdir: Path, bounds: Bounds, path: Path, offset: int, limit: int) -> bytes:
    return _read_stream(jobdir, bounded(path, bounds), offset, limit, has_run=True)[0]


def _read_stream(
    jobdir: Path, path: Path, offset: int, limit: int, has_run: bool
) -> tuple[bytes, int]:
    """A piece of one of the job's streams, and the stream's size so far."""
    try:
        if has_run:
            roots.check_mounted(jobdir)
        if (jobdir / "streams").exists():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                content, status = attempt_files.read_file(path, offset, limit)
                return content, status.st_size if stat.S_ISREG(status.st_mode) else 0
    except OSError as error:
        raise BackendError(f"cannot read {path}: {error.strerror or error}") from None
    return b"", 0
