"""A job's working directory, for a client that puts, gets and lists its files."""

import contextlib
import itertools
import os
import posixpath
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from attrs import frozen

from besgate.backend import Rejected
from besgate.model import FileInfo, printable
from besgate.worker import home as homes
from besgate.worker import places
from besgate.worker.channel import Missing

MAX_LISTED = 100_000
_LATEST = 253402300799  # that `datetime` can hold


@frozen
class Place:
    home: Path
    directory: Path
    name: str

    @property
    def path(self) -> Path:
        return places.confined(self.directory, self.name)


@frozen(kw_only=True)
class Upload:
    place: Place
    token: str
    """Names the draft."""
    modified: float | None
    executable: bool


@contextlib.contextmanager
def in_words(verb: str, place: Place) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Missing(f"the job has no file {place.name}") from None
    except OSError as error:
        raise Rejected(f"cannot {verb} {place.name}: {error.strerror or error}") from None


def _info(name: str, status: os.stat_result) -> FileInfo:
    return FileInfo(
        path=posixpath.normpath(name),
        size=status.st_size,
        modified=datetime.fromtimestamp(min(max(status.st_mtime, 0), _LATEST), UTC),
        executable=bool(status.st_mode & 0o100),
    )


def listing(place: Place) -> tuple[FileInfo, ...]:
    if place.path == place.directory.resolve() and not place.path.exists():
        return ()  # the job has not started
    place.path.stat()
    found = []
    files = places.files_under(place.directory, place.name, strict=False)
    for inner, path in itertools.islice(files, MAX_LISTED + 1):
        with contextlib.suppress(FileNotFoundError):
            if inner == printable(inner):  # any other could not be asked for
                found.append(_info(f"{place.name}/{inner}", path.stat()))
    if len(found) > MAX_LISTED:
        raise Rejected(f"{place.name} has over {MAX_LISTED:,} files; list a part of it")
    return tuple(found)


def describe(place: Place) -> FileInfo:
    status = place.path.stat()
    if not place.path.is_file():
        raise Rejected(f"{place.name} is not a regular file")
    return _info(place.name, status)


def write(upload: Upload, offset: int, piece: bytes, site_mode: bool) -> None:
    place = upload.place
    if not offset:
        if place.directory.is_relative_to(place.home):
            homes.make_own_directory(place.directory, site_mode)
        if not place.directory.is_dir():
            raise Rejected(f"the working directory {place.directory} does not exist")
        if place.path.is_dir():
            raise Rejected(f"{place.name} is a directory")
        place.path.parent.mkdir(parents=True, exist_ok=True)
    with places.draft_beside(place.path, upload.token).open("r+b" if offset else "wb") as draft:
        draft.seek(offset)
        draft.write(piece)


def commit(upload: Upload) -> FileInfo:
    draft = places.draft_beside(path := upload.place.path, upload.token)
    if upload.executable:
        draft.chmod((mode := draft.stat().st_mode) | (mode & 0o444) >> 2)
    if upload.modified is not None:
        os.utime(draft, ns=(round(upload.modified * 1e6) * 1000,) * 2)
    places.flush(draft)
    draft.replace(path)
    return _info(upload.place.name, path.stat())
