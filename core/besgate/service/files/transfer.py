"""Listing, reading and writing files through a user's worker, piece by piece."""

import asyncio
import contextlib
import secrets
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from besgate.backend import BackendError, Rejected
from besgate.hookspecs import JobFiles
from besgate.model import (
    FileError,
    FileInfo,
    FileList,
    InvalidRequest,
    ServiceUnavailable,
    TooLarge,
    UnknownFile,
    WrongState,
    modes,
    printable,
)
from besgate.process.channel import Missing
from besgate.service.access.callers import Caller
from besgate.worker import files
from besgate.worker.files import NamedFile, Upload, Version

if TYPE_CHECKING:
    from besgate.service.service import Service

_PIECE_BYTES = 2 * 1024 * 1024

Reader = Callable[[int, int], Awaitable[bytes]]
"""Takes an offset and a limit."""


@contextlib.asynccontextmanager
async def for_the_client() -> AsyncIterator[None]:
    """Turn a worker's errors into those that a client knows."""
    try:
        yield
    except Missing as error:
        raise UnknownFile(str(error)) from None
    except Rejected as error:
        raise FileError(str(error)) from None
    except BackendError as error:
        raise ServiceUnavailable(str(error)) from None


def check_printable(name: str) -> str:
    if name != printable(name):
        raise InvalidRequest("a file's name must be printable text", ["file"])
    return name


async def read_in_pieces(read: Reader, start: int, end: int) -> AsyncIterator[bytes]:
    """It stops early if the file does."""
    while (size := min(end - start, _PIECE_BYTES)) > 0:
        if not (piece := (await read(start, size))[:size]):
            return
        start += len(piece)
        yield piece


class FileAccess(JobFiles):
    """A subclass says where a file's name leads, and who may go there."""

    def __init__(self, service: "Service", caller: Caller, account: str) -> None:
        self._service, self._caller = service, caller
        self._call = for_the_client()(service.workers.user(account).call)
        self._described: dict[str, Version] = {}

    @abstractmethod
    def _place(self, name: str) -> NamedFile: ...

    @abstractmethod
    def _audit_change(self, action: str, place: NamedFile) -> None:
        """Write it in the audit log."""

    def _require_to_upload(self) -> None:
        """Raise unless the caller, who may read here, may also write."""

    def _links(self) -> tuple[Path, ...]:
        """The symbolic links that staging has made, which a listing treats as files."""
        return ()

    async def list(self, path: str = ".", after: str | None = None) -> FileList:
        """All of them; or with `after`, which begins empty, one page."""
        page = await self._call(files.list_files, self._place(path), self._links(), after or "")
        if page.next and after is None:
            raise TooLarge(f"{path} has over {len(page.files):,} files; list a part, or a page")
        return page

    async def start(self) -> None:
        raise WrongState("these files are no job's")

    async def describe(self, path: str) -> FileInfo:
        self._described[path] = await self._call(files.describe_file, self._place(path))
        return self._described[path].file

    def _reader(self, path: str) -> Reader:
        place, version = self._place(path), self._described[path]
        return lambda start, size: self._call(files.read_file, place, version, start, size)

    async def read(self, path: str, start: int, end: int) -> AsyncIterator[bytes]:
        """Read from the version of the file that `describe` last saw."""
        async for piece in read_in_pieces(self._reader(path), start, end):
            start += len(piece)
            yield piece
        if start < end:
            raise FileError(f"{path} has become shorter while it was being sent")

    async def write(
        self,
        path: str,
        content: AsyncIterator[bytes],
        *,
        modified: float | None = None,
        executable: bool = False,
        mode: str | None = None,
    ) -> FileInfo:
        self._require_to_upload()
        upload = Upload(
            place=self._place(path),
            token=secrets.token_hex(12),
            modified=modified,
            executable=executable,
            modes=() if mode is None else modes.parse(mode),
        )
        try:
            await self._write_draft(upload, content)
            written = await self._call(files.commit_upload, upload)
        except Exception:
            with contextlib.suppress(FileError, UnknownFile, ServiceUnavailable):
                await self._call(files.discard_upload, upload)
            raise
        self._audit_change("upload", upload.place)
        return written

    async def _write_draft(self, upload: Upload, content: AsyncIterator[bytes]) -> None:
        """One piece is written while the next comes in."""
        writing: asyncio.Task[None] | None = None
        offset = 0
        try:
            async for piece in _in_pieces(content):
                if writing:
                    await writing
                writing = asyncio.create_task(self._call(files.write_upload, upload, offset, piece))
                offset += len(piece)
        finally:
            if writing:
                await writing


async def _in_pieces(content: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """At least one, so that an empty file is made too."""
    parts, size = [], 0
    async for part in content:
        parts.append(part)
        if (size := size + len(part)) >= _PIECE_BYTES:
            yield b"".join(parts)
            parts, size = [], 0
    yield b"".join(parts)
