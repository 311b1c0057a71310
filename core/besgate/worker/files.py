"""Files that a client puts, gets, lists and removes: a job's, its streams, or a user's own."""

import contextlib
import errno
import io
import itertools
import os
import posixpath
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import cache, cached_property
from pathlib import Path

from attrs import define, frozen

from besgate.backend import BackendError, Rejected
from besgate.jobdir import attempt_files, confinement, inputs, leftovers, roots
from besgate.jobdir.confinement import bounded, confined, files_under, held, opened, status_of
from besgate.model import Directory, DirectoryEntry, FileInfo, FileList, NewFile, modes, printable
from besgate.model.paths import Bounds
from besgate.process.channel import Missing

MAX_LISTED = 100_000
_MAX_SKIPPED = 100
_LATEST = 253402300799  # the last second that a `datetime` can hold
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}


@frozen
class NamedFile:
    """A file as a client has named it. For a task on many, the others differ only in name."""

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

    @cached_property
    def base(self) -> Path:
        if self.jobdir and self.has_run:
            roots.check_mounted(self.jobdir)
        return bounded(self.directory, self.bounds)

    @cached_property
    def _real(self) -> Callable[..., str]:
        return cache(os.path.realpath)

    def path(self, name: str | None = None) -> Path:
        return confined(self.base, name or self.name, self.roots, self._real)

    @contextlib.contextmanager
    def in_words(self, verb: str, name: str | None = None) -> Iterator[None]:
        """Turn the system's errors into messages for the user."""
        try:
            yield
        except FileNotFoundError:
            nowhere = "the job has no file" if self.jobdir else "there is no file"
            raise Missing(f"{nowhere} {name or self.name}") from None
        except OSError as why:
            raise Rejected(f"cannot {verb} {name or self.name}: {why.strerror or why}") from None


@frozen
class Version:
    """A file as it was when its download began."""

    file: FileInfo
    inode: str
    time: str


@define
class Upload:
    file: NewFile
    token: str
    """Names the draft."""
    offset: int = 0
    """Of the piece that comes with it, as is the size."""
    size: int = 0


def _modified(status: os.stat_result) -> datetime:
    return datetime.fromtimestamp(min(max(status.st_mtime, 0), _LATEST), UTC)


def _info(place: NamedFile, name: str, status: os.stat_result) -> FileInfo:
    parts = [name := posixpath.normpath(name)]
    while (above := posixpath.dirname(parts[0])) not in ("", parts[0]):
        parts.insert(0, above)
    found = (*(os.stat(os.path.join(place.directory, part)) for part in parts[:-1]), status)
    return FileInfo(
        path=name,
        size=status.st_size,
        modified=_modified(status),
        executable=bool(status.st_mode & 0o100),
        mode="/".join(f"{each.st_mode & 0o777:03o}" for each in found),
    )


def list_files(place: NamedFile, linked: tuple[Path, ...], after: str) -> FileList:
    """One page. A member's copies of its sweep's uploads are no part of it."""
    found, skipped, jobdir = list[FileInfo](), list[str](), place.jobdir
    with place.in_words("list"):
        if (top := place.path()) == place.directory.resolve() and not top.exists():
            return FileList(())  # the job has not started
        top.stat()
        for inner, path in files_under(
            place.directory, place.name, skipped, roots=place.roots, linked=linked, after=after
        ):
            if len(found) == MAX_LISTED:
                break
            name = f"{place.name}/{inner}"
            with contextlib.suppress(FileNotFoundError):
                if inner != printable(inner):
                    skipped.append(f"{name} has a name that is not printable UTF-8")
                elif not (jobdir and inner != "." and inputs.is_shared(jobdir, name, path)):
                    found.append(_info(place, name, status_of(path)))
                    after = inner
        else:
            after = ""
    return FileList(tuple(found), tuple(map(printable, skipped[:_MAX_SKIPPED])), after or None)


def describe_files(place: NamedFile, names: tuple[str, ...]) -> Iterable[Version]:
    for name in names:
        with place.in_words("read", name):
            if not (path := place.path(name)).is_file() and path.stat():
                raise Rejected(f"{name} is not a regular file")
            with opened(path, os.O_RDONLY) as file:  # so that a refusal comes before any reply
                status = os.fstat(file)
            yield Version(_info(place, name, status), str(status.st_ino), str(status.st_mtime_ns))


def read_files(place: NamedFile, versions: tuple[Version, ...], offset: int, limit: int) -> bytes:
    """As if they were one. Each may have grown since it was described, as a log does, but must be
    the same file."""
    pieces = []
    for version in versions:
        name, was = version.file.path, version.file.size
        size = limit if version is versions[-1] else was - offset
        with place.in_words("read", name), opened(place.path(name), os.O_RDONLY) as file:
            piece, status = os.pread(file, size, offset), os.fstat(file)
        untouched = str(status.st_mtime_ns) == version.time or status.st_size > was
        if not (str(status.st_ino) == version.inode and untouched and len(piece) == size):
            raise Rejected(f"{name} has changed while it was being sent")
        pieces.append(piece)
        offset, limit = 0, limit - size
    return b"".join(pieces)


def write_drafts(place: NamedFile, uploads: tuple[Upload, ...], content: bytes) -> None:
    with place.in_words("write"):
        if place.jobdir and not uploads[0].offset:
            if place.directory.is_relative_to(place.jobdir):
                roots.make_own(place.base)
            if not place.base.is_dir():
                raise Rejected(f"the working directory {place.directory} does not exist")
    pieces = io.BytesIO(content)
    for upload in uploads:
        with place.in_words("write", upload.file.path):
            _write_draft(place.path(upload.file.path), upload, pieces.read(upload.size))


def _write_draft(path: Path, upload: Upload, piece: bytes) -> None:
    if path.is_dir():
        raise Rejected(f"{upload.file.path} is a directory")
    for directory, mode in modes.of_directories(path, upload.file.modes):
        with held(directory.parent, create=True) as folder, contextlib.suppress(FileExistsError):
            os.mkdir(directory.name, mode, dir_fd=folder)
    mode = modes.of_draft(upload.file.modes, upload.file.executable)
    flags = os.O_WRONLY if upload.offset else os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with opened(confinement.beside(path, upload.token), flags, mode) as draft:
        written = 0
        while written < len(piece):
            written += os.pwrite(draft, piece[written:], upload.offset + written)
        # Both now, so that the disk takes many drafts at once, and the commits need not wait.
        os.posix_fadvise(draft, upload.offset, len(piece), os.POSIX_FADV_DONTNEED)
        if upload.file.modified is not None:
            os.utime(draft, ns=(round(upload.file.modified * 1e6) * 1000,) * 2)


def commit_drafts(place: NamedFile, uploads: tuple[Upload, ...]) -> FileInfo:
    """Describes the last."""
    paths, directories = [], set[Path]()
    for upload in uploads:
        with place.in_words("write", name := upload.file.path):
            draft = confinement.beside(path := place.path(name), upload.token)
            with opened(draft, os.O_RDONLY) as file, held(path.parent) as folder:
                was = os.fstat(file).st_mode
                if (mode := modes.of_copy(was, path, *upload.file.modes[-1:])) != was & 0o7777:
                    os.fchmod(file, mode)
                os.fsync(file)
                os.replace(draft.name, path.name, src_dir_fd=folder, dst_dir_fd=folder)
                status = os.fstat(file)
        paths.append(path)
        directories.update(path.parents[: name.count("/") + 1])  # each that it names may be new
    with place.in_words("write", name):
        for directory in directories:
            if os.access(directory, os.R_OK | os.W_OK):  # else it is unchanged, or cannot be opened
                confinement.flush(directory)
        if place.jobdir:
            leftovers.note_copies(place.jobdir, *paths)
        return _info(place, name, status)


def discard_drafts(place: NamedFile, uploads: tuple[Upload, ...]) -> None:
    for upload in uploads:
        with contextlib.suppress(OSError, Rejected):
            confinement.beside(place.path(upload.file.path), upload.token).unlink()


def list_directory(place: NamedFile) -> Directory:
    entries = []
    with place.in_words("list"):
        if stat.S_ISDIR((path := place.path()).stat().st_mode):
            with os.scandir(path) as scan:
                names = sorted(entry.name for entry in itertools.islice(scan, MAX_LISTED + 1))
        else:
            path, names = path.parent, [path.name]
        if len(names) > MAX_LISTED:
            raise Rejected(f"{place.name} has over {MAX_LISTED:,} entries")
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


def make_directory(place: NamedFile) -> None:
    with place.in_words("make"), held(place.path(), create=True):
        pass


def remove_file(place: NamedFile, recursive: bool) -> None:
    """A link is removed itself, wherever it leads."""
    named = place.directory / place.name
    path = Path(os.path.realpath(named.parent), named.name)
    for kept in (*place.roots, place.directory):
        if kept == named or Path(os.path.realpath(kept)).is_relative_to(path):
            raise Rejected(f"{kept} cannot be removed: it is your home or one of the site's roots")
    path = confinement.unfollowed(place.directory, place.name, place.roots)
    with place.in_words("remove"), held(path.parent) as folder:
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
