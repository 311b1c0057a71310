"""Listing, reading and writing files through a user's worker, piece by piece."""

import asyncio
import contextlib
import io
import secrets
from abc import abstractmethod
from bisect import bisect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, cast

from besgate.backend import BackendError, Rejected
from besgate.hookspecs import JobFiles
from besgate.model import (
    FileError,
    FileInfo,
    FileList,
    InvalidRequest,
    NewFile,
    ServiceUnavailable,
    TooLarge,
    UnknownFile,
    WrongState,
    printable,
)
from besgate.process.channel import Missing
from besgate.service.access.callers import Caller
from besgate.worker import files
from besgate.worker.files import NamedFile, Upload, Version

if TYPE_CHECKING:
    from besgate.service.service import Service

_PIECE_BYTES = 2 * 1024 * 1024
_FILE_BYTES = 8 * 1024
"""What a file counts for in a piece, beside its content."""
_MAX_DESCRIBED = 1000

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
        raise InvalidRequest(f"a file's name must be printable text, not {name!r:.200}", ["file"])
    return name


async def read_in_pieces(read: Reader, start: int, end: int) -> AsyncIterator[bytes]:
    while (size := min(end - start, _PIECE_BYTES)) > 0:
        if not (piece := (await read(start, size))[:size]):
            raise FileError("the file has become shorter while it was being sent")
        start += len(piece)
        yield piece


class FileAccess(JobFiles):
    """A subclass says where a file's name leads, and who may go there."""

    _upload_action = "upload"

    def __init__(self, service: "Service", caller: Caller, account: str) -> None:
        self._service, self._caller = service, caller
        self._call = for_the_client()(service.workers.user(account).call)
        self._described: dict[str, Version] = {}

    @abstractmethod
    def _place(self, name: str) -> NamedFile: ...

    @abstractmethod
    def _facts(self, name: str) -> dict[str, object]:
        """What the audit log says of a change to the file."""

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
        return (await self.describe_all([path]))[0]

    async def describe_all(self, paths: Sequence[str]) -> Sequence[FileInfo]:
        if not 0 < len(paths) <= _MAX_DESCRIBED:
            raise InvalidRequest(f"name from 1 to {_MAX_DESCRIBED:,} files at once", ["paths"])
        place, *_ = map(self._place, paths)  # each is checked, and the first stands for all
        self._described.update(zip(paths, await self._describe(place, paths), strict=True))
        return [self._described[path].file for path in paths]

    async def _describe(self, place: NamedFile, paths: Sequence[str]) -> Iterable[Version]:
        return await self._call(files.describe_files, place, tuple(paths))

    def read(self, path: str, start: int, end: int) -> AsyncIterator[bytes]:
        return self.read_all([path], start, end)

    def read_all(
        self, paths: Sequence[str], start: int = 0, end: int | None = None
    ) -> AsyncIterator[bytes]:
        versions = tuple(self._described[path] for path in paths)
        *starts, total = accumulate((version.file.size for version in versions), initial=0)

        def read(offset: int, size: int) -> Awaitable[bytes]:
            first, after = bisect(starts, offset) - 1, bisect(starts, offset + size - 1)
            return self._read(versions[first:after], offset - starts[first], size)

        return read_in_pieces(read, start, total if end is None else end)

    async def _read(self, some: tuple[Version, ...], start: int, size: int) -> bytes:
        return await self._call(files.read_files, self._place(some[0].file.path), some, start, size)

    async def write(
        self,
        path: str,
        content: AsyncIterator[bytes],
        *,
        modified: float | None = None,
        executable: bool = False,
    ) -> FileInfo:
        async def parts() -> AsyncIterator[NewFile | bytes]:
            yield NewFile(path, modified, executable)
            async for piece in content:
                yield piece

        return cast(FileInfo, await self.write_all(parts()))

    async def write_all(self, parts: AsyncIterable[NewFile | bytes]) -> FileInfo | None:
        """One piece is written while the next comes in."""
        self._require_to_upload()
        writing: asyncio.Task[FileInfo | None] | None = None
        uploads: tuple[Upload, ...] = ()
        try:
            async for following, content, whole in _to_write(parts):
                if writing:
                    await writing
                place, *_ = (self._place(upload.file.path) for upload in following)
                uploads = following
                writing = asyncio.create_task(self._write_piece(place, uploads, content, whole))
            return await writing if writing else None
        except Exception:
            if writing:
                await asyncio.gather(writing, return_exceptions=True)
                with contextlib.suppress(ServiceUnavailable):
                    await self._call(files.discard_drafts, place, uploads)
            raise

    async def _write_piece(
        self, place: NamedFile, uploads: tuple[Upload, ...], content: bytes, whole: int
    ) -> FileInfo | None:
        await self._call(files.write_drafts, place, uploads, content)
        # First, since a commit that fails may have replaced some of the files.
        self._audit(self._upload_action, *(upload.file.path for upload in uploads[:whole]))
        return await self._call(files.commit_drafts, place, uploads[:whole]) if whole else None

    def _audit(self, action: str, *names: str) -> None:
        with contextlib.suppress(ServiceUnavailable):
            self._service.audit.record_all(action, self._caller, map(self._facts, names))


async def _to_write(
    parts: AsyncIterable[NewFile | bytes],
) -> AsyncIterator[tuple[tuple[Upload, ...], bytes, int]]:
    """Cut and joined into pieces. Each comes after its files, and before how many of them end."""
    uploads, content = list[Upload](), io.BytesIO()
    async for part in parts:
        if isinstance(part, NewFile):
            uploads.append(Upload(part, secrets.token_hex(12)))
        else:
            uploads[-1].size += content.write(part)
        if content.tell() + len(uploads) * _FILE_BYTES >= _PIECE_BYTES:
            yield tuple(uploads), content.getvalue(), len(uploads) - 1
            last, content = uploads[-1], io.BytesIO()
            uploads = [Upload(last.file, last.token, last.offset + last.size)]
    if uploads:
        yield tuple(uploads), content.getvalue(), len(uploads)
