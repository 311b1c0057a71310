"""Sending and fetching files. One that has the same size and time at both ends is skipped."""

import contextlib
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from attrs import frozen

from besgate.client import portability
from besgate.client.transport import CutOff, Transport
from besgate.client.wire import load
from besgate.model import (
    FileError,
    FileInfo,
    FileList,
    InvalidRequest,
    ServiceUnavailable,
    TooLarge,
    UnknownFile,
    modes,
)

Progress = Callable[[str, int, int], None]
"""Takes a file's name, how much of it has been sent, and its size."""

_ATTEMPTS = 5
"""How often a download that keeps being cut off is tried."""

_PIECE = 1024 * 1024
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

    def address(self, name: str) -> tuple[str, dict[str, str | None]]:
        """The URL and the query of a file's content."""
        if self.job_id is None:
            return "/files/content", {"path": name, "user": self.user}
        try:
            return f"/jobs/{self.job_id:d}/files/{quote(name)}", {}
        except UnicodeEncodeError:
            raise InvalidRequest(f"the name {name!r} is not text in UTF-8") from None


def put(remote: RemoteFiles, local: Path, path: str, force: bool, progress: Progress) -> list[str]:
    if remote.job_id and path.partition("/")[0] == "~":
        raise InvalidRequest(
            f"{path} is not in the job's directory; `files put` sends to your home"
        )
    wanted, there = list(local_files(local, path)), {}
    with contextlib.suppress(UnknownFile):
        there = {file.path: file for file in remote.listing(path).files}
    sent, problems, above = [], [], _not_copied(path, local)
    for file, name in wanted:
        old = there.get(posixpath.normpath(name))
        if old and _lead(file, old) < -_SAME_SECONDS and not force:
            problems.append(f"{name} is newer on the cluster, and is replaced only by force")
        elif _upload(remote, file, name, old, above, progress):
            sent.append(name)
    _raise_for("sent", problems)
    return sent


def fetch(
    remote: RemoteFiles, path: str, local: str | Path, force: bool, progress: Progress
) -> list[Path]:
    local = with_home(local) if isinstance(local, str) else local
    listing = remote.listing(path)
    misfits = portability.misfits(listing.files, path, local)
    wanted = tuple(file for file in listing.files if file not in misfits)
    changed, problems, above = [], [*listing.skipped, *misfits.values()], _not_copied(path, local)
    for file, place in destinations(wanted, path, local).items():
        try:
            if place.is_file() and _lead(place, file) > _SAME_SECONDS and not force:
                problems.append(f"{place} is newer here, and is replaced only by force")
            elif _download(remote, file, place, above, progress):
                changed.append(place)
        except (FileError, UnknownFile) as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"cannot write {place}: {error.strerror}")
    _raise_for("fetched", problems)
    return changed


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
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            for piece in transport.stream("GET", url, query={"offset": offset}):
                offset += len(piece)
                yield piece
            return
        except CutOff:
            if not attempts_left:
                raise


def is_same(local: Path, remote: FileInfo | None) -> bool:
    if remote is None or not local.is_file():
        return False
    return local.stat().st_size == remote.size and abs(_lead(local, remote)) <= _SAME_SECONDS


def _lead(local: Path, remote: FileInfo) -> float:
    """By how many seconds the local file is the newer. One from before 1970 is sent as of then."""
    return (
        datetime.fromtimestamp(max(local.stat().st_mtime, 0), UTC) - remote.modified
    ).total_seconds()


def with_home(local: str) -> Path:
    """A shell leaves the `~` in `--to=~/x` alone, and so does Python."""
    return Path(local).expanduser() if Path(local).parts[:1] == ("~",) else Path(local)


def from_home(path: str) -> str:
    """A relative path on the cluster starts at the home directory, so `~/` adds nothing to it."""
    return (path[1:].lstrip("/") or ".") if path.partition("/")[0] == "~" else path


def last_part(path: Path) -> str:
    """The name that a copy gets. A link keeps its own, and `..` gives that directory's."""
    return Path(os.path.normpath(path.absolute())).name


def local_files(local: Path, name: str, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, str]]:
    """The regular files at or under `local`, each with the name that it gets on the cluster."""
    if local.is_dir():
        if (real := local.resolve()) in above:
            raise FileError(f"{local} is a link that leads in a circle")
        for child in sorted(local.iterdir()):
            yield from local_files(child, str(PurePosixPath(name, child.name)), (*above, real))
    elif local.is_file():
        yield local, name
    elif not above:  # inside a directory, such things are editors' locks and sockets
        raise FileError(
            f"{local} {'is not a regular file' if local.exists() else 'does not exist'}"
        )


def _is_wider(copy: int, original: int) -> bool:
    return bool(copy & ~original & 0o077)


def _upload(
    remote: RemoteFiles,
    local: Path,
    name: str,
    there: FileInfo | None,
    above: int,
    progress: Progress,
) -> bool:
    status = local.stat()
    executable = portability.is_executable(local)
    is_wider = there and there.mode and _is_wider(modes.parse(there.mode)[-1], status.st_mode)
    if is_same(local, there) and there and there.executable >= executable and not is_wider:
        return False

    def pieces() -> Iterator[bytes]:
        sent = 0
        with local.open("rb") as file:
            while sent < status.st_size:
                if not (piece := file.read(min(status.st_size - sent, _PIECE))):
                    raise FileError(f"{local} has become shorter while it was being sent")
                yield piece
                progress(name, sent := sent + len(piece), status.st_size)

    local.open("rb").close()  # from within the request, its error would pass for the network's
    url, query = remote.address(name)
    query |= {"modified": f"{max(status.st_mtime, 0):.6f}", "executable": str(executable).lower()}
    headers = {"Content-Length": str(status.st_size)}
    if portability.SYSTEM != "win32":  # whose modes say nothing of who may read
        headers[modes.HEADER] = modes.describe(local, len(PurePosixPath(name).parts) - above)
    remote.transport.json("PUT", url, query=query, body=pieces, headers=headers)
    return True


def destinations(files: tuple[FileInfo, ...], path: str, local: Path) -> Mapping[FileInfo, Path]:
    """Where each file goes. No name that the service gives can lead out of `local`."""
    places = {}
    for file in files:
        name = PurePosixPath(file.path)
        parts = name.relative_to(path).parts if name.is_relative_to(path) else ("..",)
        places[file] = place = local.joinpath(*parts)
        if any(Path(part).name != part or part == ".." for part in parts):
            raise FileError(f"the file {file.path!r} can have no such name here")
        if not place.resolve().is_relative_to(local.resolve()):
            raise FileError(f"{place} leads out of {local} by a symbolic link")
    return places


def _download(
    remote: RemoteFiles, file: FileInfo, local: Path, above: int, progress: Progress
) -> bool:
    original = modes.parse(file.mode)[above:] if file.mode else ()
    if is_same(local, file):
        if original and _is_wider(mode := local.stat().st_mode, original[-1]):
            local.chmod(mode & (original[-1] | 0o700))
        return False
    if local.is_dir():
        raise FileError(f"{local} is a directory here, and a file on the cluster")
    for directory, mode in modes.of_directories(local, original):
        directory.mkdir(mode, parents=True, exist_ok=True)
    local.parent.mkdir(parents=True, exist_ok=True)
    url, query = remote.address(file.path)
    draft = local.with_name(f".besgate-{os.urandom(8).hex()}.part")
    try:
        draft.touch(modes.of_draft(original, file.executable))
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                with draft.open("wb") as written:
                    for piece in remote.transport.stream("GET", url, query=query):
                        written.write(piece)
                        progress(file.path, written.tell(), file.size)
                break
            except CutOff as error:
                if not attempts_left:
                    raise ServiceUnavailable(f"cannot get {file.path}: {error}") from None
        os.utime(draft, (file.modified.timestamp(),) * 2)
        if portability.SYSTEM != "win32":  # where a read-only file could never be replaced
            draft.chmod(modes.of_copy(draft.stat().st_mode, local, *original[-1:]))
        draft.replace(local)
    finally:
        draft.unlink(missing_ok=True)
    return True
