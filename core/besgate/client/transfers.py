"""Sending and fetching files. One that has the same size and time at both ends is skipped."""

import contextlib
import errno
import os
import posixpath
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache, partial
from itertools import product, takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from attrs import frozen

from besgate.client import portability, tar
from besgate.client.download import ATTEMPTS, Copy, Download, Progress, members
from besgate.client.transport import CutOff, Transport
from besgate.client.wire import load
from besgate.model import (
    BesgateError,
    FileError,
    FileInfo,
    FileList,
    InvalidRequest,
    NewFile,
    ServiceUnavailable,
    TooLarge,
    UnknownFile,
    modes,
)
from besgate.model.staging import check_relative

T = TypeVar("T")

_PIECE = 1024 * 1024
_FILES_TO_SEND, _FILES_TO_FETCH = 10_000, 1000
_BYTES_IN_A_REQUEST = 64 * 1024 * 1024
_OUTPUTS = 200
_MAX_NAMED = 10
_SAME_SECONDS = 0.001


@frozen
class RemoteFiles:
    """The files of a job, or without one those of a user."""

    transport: Transport
    job_id: int | None = None
    user: str | None = None

    def listing(self, path: str) -> FileList:
        url = "/files/tree" if self.job_id is None else f"/jobs/{self.job_id:d}/files"

        def page(after: str | None) -> FileList:
            query = {"path": path, "user": self.user, "after": after}
            return load(self.transport.json("GET", url, query=query), FileList)

        with contextlib.suppress(TooLarge):  # an older service would refuse `after`
            return page(None)
        whole = page("")
        while whole.next:
            more = page(whole.next)
            whole = FileList(whole.files + more.files, whole.skipped + more.skipped, more.next)
        return whole

    def url(self, action: str) -> str:
        return f"/files/{action}" if self.job_id is None else f"/jobs/{self.job_id:d}/{action}"


class LocalFile(NamedTuple):
    path: str
    name: str
    """On the cluster."""
    status: os.stat_result
    modes: tuple[int, ...]
    """Those of the directories that were walked to reach it, and its own."""


def put(
    remote: RemoteFiles, wanted: Mapping[str, Path], force: bool, progress: Progress
) -> list[str]:
    """Each local file or tree to its path on the cluster. Either all are absolute, or none."""
    problems: list[str] = []
    changed = [
        pair
        for path, local in wanted.items()
        for pair in _to_send(remote, local, path, force, problems)
    ]
    for some in _for_requests(changed, lambda pair: pair[0].status.st_size, _FILES_TO_SEND):
        query = {"path": "/" if some[0][0].name.startswith("/") else None, "user": remote.user}
        body, headers = partial(_archive, some, progress), {"Content-Type": tar.MEDIA_TYPE}
        remote.transport.json("POST", remote.url("unpack"), query=query, body=body, headers=headers)
    _raise_for("sent", problems)
    return [file.name for file, _ in changed]


def _to_send(
    remote: RemoteFiles, local: Path, path: str, force: bool, problems: list[str]
) -> Iterator[tuple[LocalFile, NewFile]]:
    """Those that have changed. One that is newer there is added to the `problems`."""
    if remote.job_id:
        check_relative(path)
    if remote.job_id and path.partition("/")[0] == "~":
        raise InvalidRequest(
            f"{path} is not in the job's directory; `files put` sends to your home"
        )
    wanted, there = list(local_files(local, path)), {}
    with contextlib.suppress(UnknownFile):
        there = {file.path: file for file in remote.listing(path).files}
    copied = len(PurePosixPath(path).parts[:-1]) - _not_copied(path, local)
    above = tuple(folder.stat().st_mode & 0o777 for folder in local.parents[:copied])[::-1]
    for file in wanted:
        old = there.get(posixpath.normpath(file.name))
        executable = portability.is_executable(file.path, file.status)
        if old and _lead(file.status, old) < -_SAME_SECONDS and not force:
            problems.append(f"{file.name} is newer on the cluster, and is replaced only by force")
        elif not (old and _is_sent(file.status, executable, old)):
            # The modes of Windows say nothing of who may read.
            known = () if portability.SYSTEM == "win32" else above + file.modes
            yield file, NewFile(file.name, file.status.st_mtime, executable, known)


def fetch(
    remote: RemoteFiles, path: str, local: str | Path, force: bool, progress: Progress
) -> list[Path]:
    local = with_home(local) if isinstance(local, str) else local
    listing = remote.listing(path)
    misfits = portability.misfits(listing.files, path, local)
    wanted = tuple(file for file in listing.files if file not in misfits)
    copies, problems, above = [], [*listing.skipped, *misfits.values()], _not_copied(path, local)
    for file, place in destinations(wanted, path, local).items():
        copy = Copy(file, place, modes.parse(file.mode)[above:] if file.mode else ())
        try:
            if _is_to_fetch(copy, force):
                copies.append(copy)
        except FileError as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"cannot write {place}: {error.strerror}")
    download = Download(remote.transport, remote.url("pack"), remote.user, progress)
    for some in _for_requests(copies, lambda copy: copy.file.size, _FILES_TO_FETCH):
        download.get(some)
    _raise_for("fetched", problems + download.problems)
    return download.written


def _for_requests(files: Sequence[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """So that a request that must be sent again repeats little."""
    some, size = list[T](), 0
    for file in files:
        if some and (len(some) == most or size + size_of(file) > _BYTES_IN_A_REQUEST):
            yield some
            some, size = [], 0
        some.append(file)
        size += size_of(file)
    if some:
        yield some


def _raise_for(verb: str, problems: Sequence[str]) -> None:
    if problems:
        more = "; and more" if problems[_MAX_NAMED:] else ""
        raise FileError(f"not all was {verb}: {'; '.join(problems[:_MAX_NAMED])}{more}")


def _not_copied(path: str, local: Path) -> int:
    """How many of the first parts of a path on the cluster stand for no part of the local one.

    The last parts are each other's copies, and so are those before them that have the same names.
    """
    theirs = PurePosixPath(path).parts[:-1]
    pairs = zip(reversed(theirs), reversed(local.parts[:-1]), strict=False)
    return len(theirs) - len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def read_from(transport: Transport, url: str, offset: int) -> Iterator[bytes]:
    """A job's output, in pieces. A reply that is cut off is taken up where it ended."""
    for attempts_left in reversed(range(ATTEMPTS)):
        try:
            for piece in transport.stream("GET", url, query={"offset": offset}):
                offset += len(piece)
                yield piece
            return
        except CutOff:
            if not attempts_left:
                raise


def read_outputs(transport: Transport, ids: Sequence[int]) -> Iterator[tuple[int, str, bytes]]:
    """After a request that fails, the rest of its jobs are read one by one, up to any at fault."""
    for first in range(0, len(ids), _OUTPUTS):
        some, done, offset = ids[first : first + _OUTPUTS], 0, 0
        streams = list(product(some, ("stdout", "stderr")))
        names = [f"{job_id}/{stream}" for job_id, stream in streams]
        try:
            chunks = transport.stream("GET", "/output", query={"jobs": ",".join(map(str, some))})
            for member, content in members(chunks):
                if member.path not in names[done:]:
                    raise ServiceUnavailable(f"the service has sent {member.path!r:.200} unasked")
                done = names.index(member.path, done)
                for piece in content:
                    offset += len(piece)
                    yield *streams[done], piece
                done, offset = done + 1, 0
        except BesgateError:
            for job_id, stream in streams[done:]:
                for piece in read_from(transport, f"/jobs/{job_id}/output/{stream}", offset):
                    yield job_id, stream, piece
                offset = 0


def is_same(local: Path, remote: FileInfo) -> bool:
    return local.is_file() and _is_same(local.stat(), remote)


def _is_same(local: os.stat_result, remote: FileInfo) -> bool:
    return local.st_size == remote.size and abs(_lead(local, remote)) <= _SAME_SECONDS


def _lead(local: os.stat_result, remote: FileInfo) -> float:
    """By how many seconds the local file is the newer. One from before 1970 is sent as of then."""
    return (datetime.fromtimestamp(max(local.st_mtime, 0), UTC) - remote.modified).total_seconds()


def with_home(local: str) -> Path:
    """A shell leaves the `~` in `--to=~/x` alone, and so does Python."""
    return Path(local).expanduser() if Path(local).parts[:1] == ("~",) else Path(local)


def from_home(path: str) -> str:
    """A relative path on the cluster starts at the home directory, so `~/` adds nothing to it."""
    return (path[1:].lstrip("/") or ".") if path.partition("/")[0] == "~" else path


def last_part(path: Path) -> str:
    """The name that a copy gets. A link keeps its own, and `..` gives that directory's."""
    return Path(os.path.normpath(path.absolute())).name


def local_files(local: Path, name: str) -> Iterator[LocalFile]:
    """The regular files at or under `local`, if that is to be `name` on the cluster."""

    def walk(path: str, name: str, above: tuple[os.stat_result, ...]) -> Iterator[LocalFile]:
        try:
            status = os.stat(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            if not above:
                raise FileError(f"{path} does not exist") from None
            return  # inside a directory, broken links and special files are locks and sockets
        if stat.S_ISREG(status.st_mode):
            yield LocalFile(path, name, status, tuple(s.st_mode & 0o777 for s in (*above, status)))
        elif stat.S_ISDIR(status.st_mode):
            if status.st_ino and any(os.path.samestat(status, each) for each in above):
                raise FileError(f"{path} is a link that leads in a circle")
            folder = str(PurePosixPath(name, "x"))[:-1]
            for child in sorted(os.listdir(path)):
                yield from walk(os.path.join(path, child), folder + child, (*above, status))
        elif not above:
            raise FileError(f"{path} is not a regular file")

    return walk(str(local), name, ())


def _is_wider(copy: int, original: int) -> bool:
    return bool(copy & ~original & 0o077)


def _is_sent(local: os.stat_result, executable: bool, there: FileInfo) -> bool:
    is_wider = there.mode and _is_wider(modes.parse(there.mode)[-1], local.st_mode)
    return _is_same(local, there) and there.executable >= executable and not is_wider


def _archive(files: Sequence[tuple[LocalFile, NewFile]], progress: Progress) -> Iterator[bytes]:
    writer = tar.Writer((new, file.status.st_size) for file, new in files)
    for file, _ in files:
        sent = 0
        for piece in _content(file):
            yield from writer.wrap(piece)
            progress(file.name, sent := sent + len(piece), file.status.st_size)
    yield from writer.end()


def _content(file: LocalFile) -> Iterator[bytes]:
    try:
        with open(file.path, "rb", buffering=0) as content:
            left = file.status.st_size
            while left:
                if not (piece := content.read(min(left, _PIECE))):
                    raise FileError(f"{file.path} has become shorter while it was being sent")
                left -= len(piece)
                yield piece
    except OSError as error:  # within a request, it would pass for the network's
        raise FileError(f"cannot read {file.path}: {error.strerror}") from None


def destinations(files: tuple[FileInfo, ...], path: str, local: Path) -> Mapping[FileInfo, Path]:
    """Where each file goes. No name that the service gives can lead out of `local`."""
    top, root, places = PurePosixPath(path), local.resolve(), {}

    def checked(place: Path) -> Path:
        if not place.resolve().is_relative_to(root):
            raise FileError(f"{place} leads out of {local} by a symbolic link")
        return place

    @cache
    def folder_for(name: str) -> Path | None:
        folder = PurePosixPath(name)
        parts = folder.relative_to(top).parts if folder.is_relative_to(top) else ("..",)
        return checked(local.joinpath(*parts)) if all(map(_is_plain, parts)) else None

    for file in files:
        above, last = posixpath.split(file.path)
        if file.path == str(top):
            places[file] = local
        elif _is_plain(last) and (folder := folder_for(above)):
            places[file] = checked(place) if os.path.islink(place := folder / last) else place
        else:
            raise FileError(f"the file {file.path!r} can have no such name here")
    return places


def _is_plain(part: str) -> bool:
    """On Windows, one with a backslash or a drive is not."""
    return part not in ("", ".", "..") and os.path.basename(part) == part


def _is_to_fetch(copy: Copy, force: bool) -> bool:
    """One that is the same, but more open than its original, is put right here."""
    try:
        status = copy.place.stat()
    except FileNotFoundError:
        return True
    if stat.S_ISDIR(status.st_mode):
        raise FileError(f"{copy.place} is a directory here, and a file on the cluster")
    if not stat.S_ISREG(status.st_mode):
        return True
    if _lead(status, copy.file) > _SAME_SECONDS and not force:
        raise FileError(f"{copy.place} is newer here, and is replaced only by force")
    if not _is_same(status, copy.file):
        return True
    if copy.modes and _is_wider(status.st_mode, copy.modes[-1]):
        copy.place.chmod(status.st_mode & (copy.modes[-1] | 0o700))
    return False
