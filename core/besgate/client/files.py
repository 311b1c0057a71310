"""Sending and fetching a job's files. One whose size and time are the same is left alone."""

import os
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from besgate.client.transport import CutOff, Transport
from besgate.model import FileError, FileInfo, InvalidRequest, ServiceUnavailable

Progress = Callable[[str, int, int], None]
"""Takes a file's name, how much of it has been sent, and its size."""

_PIECE = 1024 * 1024
_ATTEMPTS = 5


def _url(job_id: int, name: str) -> str:
    try:
        return f"/jobs/{job_id:d}/files/{quote(name)}"
    except UnicodeEncodeError:
        raise InvalidRequest(f"the name {name!r} is not text in UTF-8") from None


def is_same(local: Path, remote: FileInfo | None) -> bool:
    if remote is None or not local.is_file():
        return False
    status = local.stat()
    apart = datetime.fromtimestamp(status.st_mtime, UTC) - remote.modified
    return status.st_size == remote.size and abs(apart.total_seconds()) <= 0.001


def is_newer(local: Path, remote: FileInfo) -> bool:
    return local.is_file() and local.stat().st_mtime > remote.modified.timestamp() + 0.001


def last_part(path: Path) -> str:
    """Of a link its own name, and of `..` that directory's."""
    return Path(os.path.normpath(path.absolute())).name


def local_files(local: Path, name: str, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, str]]:
    """Each with the name that it gets in the job."""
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


def upload(
    transport: Transport,
    job_id: int,
    local: Path,
    name: str,
    there: FileInfo | None,
    progress: Progress,
) -> bool:
    status = local.stat()
    executable = bool(status.st_mode & 0o100)
    if is_same(local, there) and there and there.executable >= executable:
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
    query = {"modified": f"{max(status.st_mtime, 0):.6f}", "executable": str(executable).lower()}
    headers = {"Content-Length": str(status.st_size)}
    transport.json("PUT", _url(job_id, name), query=query, body=pieces, headers=headers)
    return True


def destinations(files: tuple[FileInfo, ...], path: str, local: Path) -> Mapping[FileInfo, Path]:
    """Where each file goes. No name that the service gives can lead out of `local`."""
    places = {}
    for file in files:
        name = PurePosixPath(file.path)
        parts = name.relative_to(path).parts if name.is_relative_to(path) else ("..",)
        places[file] = place = local.joinpath(*parts)
        if any(Path(part).name != part or part == ".." for part in parts):
            raise FileError(f"the job's file {file.path!r} can have no such name here")
        if not place.resolve().is_relative_to(local.resolve()):
            raise FileError(f"{place} leads out of {local} by a symbolic link")
    return places


def download(
    transport: Transport, job_id: int, file: FileInfo, local: Path, progress: Progress
) -> bool:
    if is_same(local, file):
        return False
    if local.is_dir():
        raise FileError(f"{local} is a directory here, and a file in the job")
    local.parent.mkdir(parents=True, exist_ok=True)
    draft = local.with_name(f".besgate-{os.urandom(8).hex()}.part")
    try:
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                with draft.open("wb") as written:
                    for piece in transport.stream("GET", _url(job_id, file.path)):
                        written.write(piece)
                        progress(file.path, written.tell(), file.size)
                break
            except CutOff as error:
                if not attempts_left:
                    raise ServiceUnavailable(f"cannot get {file.path}: {error}") from None
        if file.executable:
            draft.chmod((mode := draft.stat().st_mode) | (mode & 0o444) >> 2)
        os.utime(draft, (file.modified.timestamp(),) * 2)
        draft.replace(local)
    finally:
        draft.unlink(missing_ok=True)
    return True
