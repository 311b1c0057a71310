"""Many files in one body, as a tar archive. The REST front reads and writes them by this too.

`tarfile` makes and parses the headers. Its own streams block, and take an extended header of any
size into memory, so these two only wrap and unwrap the pieces that they are given.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, dropwhile
from typing import TYPE_CHECKING

from besgate.model import InvalidRequest, NewFile, TooLarge

if TYPE_CHECKING:
    from tarfile import TarInfo

MEDIA_TYPE = "application/x-tar"
LATEST = 2**33
"""The latest time that a file can be given, in Unix seconds."""

_BLOCK = 512
_LEAST_SENT = 128 * 1024
_MAX_EXTENDED = 64 * 1024
_MAX_NAME, _MAX_DEPTH = 4096, 256
_MAX_DIRECTORIES = 16 * 1024 * 1024
"""In bytes of their names, with 100 more for each."""
_UNKNOWN_MODE = "BESGATE.unknown_mode"
_USED = ("path", "size", "mtime", _UNKNOWN_MODE)
_RECORD = re.compile(rb"([0-9]{1,6}) ([^=\n]{1,256})=")
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")


class Writer:
    """Takes the files with their sizes, and then their contents, run together and cut anywhere."""

    def __init__(self, files: Iterable[tuple[NewFile, int]]) -> None:
        self._files, self._last = iter(files), ""
        self._left = self._padding = 0
        self._ready, self._size = list[bytes](), 0

    def wrap(self, content: bytes) -> Iterator[bytes]:
        """The archive's next pieces. What is too little to send is kept for the next call."""
        start = 0
        while start < len(content):
            if not self._left:
                yield from self._add(self._begin(*next(self._files)))
            taken = content[start : start + self._left]
            start, self._left = start + len(taken), self._left - len(taken)
            yield from self._add(taken)

    def end(self) -> Iterator[bytes]:
        for empty in self._files:
            yield from self._add(self._begin(*empty))
        yield b"".join((*self._ready, bytes(self._padding + 2 * _BLOCK)))

    def _add(self, part: bytes) -> Iterator[bytes]:
        self._ready.append(part)
        self._size += len(part)
        if self._size >= _LEAST_SENT:
            yield b"".join(self._ready)  # which does not copy a large part that is alone
            self._ready, self._size = [], 0

    def _begin(self, file: NewFile, size: int) -> bytes:
        import tarfile  # too slow for every `besgate status`

        member = tarfile.TarInfo(folder := file.path.lstrip("/"))
        member.size, member.mtime = size, min(max(file.modified or 0, 0), LATEST)
        member.mode = (file.modes[-1] if file.modes else 0o600) | 0o100 * file.executable
        member.pax_headers = {} if file.modes else {_UNKNOWN_MODE: "1"}
        members = [member]
        for mode in file.modes[-2::-1]:
            if not (folder := posixpath.dirname(folder)) or self._last.startswith(f"{folder}/"):
                break
            members.append(above := tarfile.TarInfo(folder))
            above.type, above.mode, above.mtime = tarfile.DIRTYPE, mode, int(member.mtime)
        if re.search("[\ud800-\udfff]", file.path):
            raise InvalidRequest(f"the name {file.path!r} is not text in UTF-8")
        headers = [each.tobuf(tarfile.PAX_FORMAT, "utf-8") for each in reversed(members)]
        self._last = member.name
        padding, self._left, self._padding = self._padding, size, -size % _BLOCK
        return b"".join((bytes(padding), *headers))


class Reader:
    """Takes an archive, cut anywhere. Gives each file, and then the pieces of its content.

    The files' paths begin with `folder`. Anything wrong is an `InvalidRequest`.
    """

    def __init__(self, folder: str = ".") -> None:
        self.files = 0
        self.left = 0
        """How many bytes of the latest file are yet to come."""
        self._folder = "" if folder in ("", ".") else folder
        self._buffer, self._at, self._padding, self._has_ended = b"", 0, 0, False
        self._extended: dict[str, str] = {}
        self._directories: dict[str, int] = {}
        self._directory_bytes = 0

    def feed(self, chunk: bytes) -> Iterator[NewFile | bytes]:
        self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        while self._at < len(self._buffer):
            if self.left:
                piece = self._buffer[self._at : self._at + self.left]
                self._at, self.left = self._at + len(piece), self.left - len(piece)
                yield piece
            elif self._has_ended:
                if self._buffer[self._at :].strip(b"\0"):
                    raise InvalidRequest("the archive goes on after its end")
                self._at = len(self._buffer)
            elif found := self._next_header():
                if file := self._take(*found):
                    self.files += 1
                    yield file
            elif not self._has_ended:
                return

    def close(self) -> None:
        if not self._has_ended:
            self._refuse_if_compressed(self._buffer)
            raise InvalidRequest("the body is no whole tar archive: it stops before the end mark")

    def _refuse_if_compressed(self, start: bytes) -> None:
        if not self.files and start.startswith(_COMPRESSED):
            raise InvalidRequest("the archive is compressed; send a plain tar archive")

    def _next_header(self) -> "tuple[TarInfo, bytes] | None":
        """With the content of an extended one. None until all that has come, and at the end."""
        import tarfile

        start = self._at + self._padding
        if len(block := self._buffer[start : start + _BLOCK]) < _BLOCK:
            return None
        if block == bytes(_BLOCK):
            self._at, self._has_ended = start, True
            return None
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        except tarfile.HeaderError as error:
            self._refuse_if_compressed(block)
            where = f"after {self.files:,} files"
            raise InvalidRequest(f"the body is no tar archive {where}: {error}") from None
        is_extended = header.type in (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME)
        size = header.size if is_extended else 0
        if not 0 <= size <= _MAX_EXTENDED:
            raise TooLarge(f"the archive has an extended header of over {_MAX_EXTENDED:,} bytes")
        if (end := start + _BLOCK + size) > len(self._buffer):
            return None
        self._at, self._padding = end, -size % _BLOCK
        return header, self._buffer[end - size : end]

    def _take(self, header: "TarInfo", content: bytes) -> NewFile | None:
        import tarfile

        if header.type == tarfile.XHDTYPE:
            self._extended |= _records(content)
        elif header.type == tarfile.GNUTYPE_LONGNAME:
            self._extended["path"] = content.rstrip(b"\0").decode(errors="surrogateescape")
        elif header.type != tarfile.XGLTYPE:
            extended, self._extended = self._extended, {}
            name = _checked_name(extended.get("path", header.name))
            if header.type in (tarfile.REGTYPE, tarfile.AREGTYPE):
                return self._file(name, header, extended)
            if not header.isdir():
                raise InvalidRequest(
                    f"{name!r:.200} in the archive is not a regular file or a directory; "
                    "GNU tar sends what links lead to with --dereference --hard-dereference"
                )
            self._directories[name] = header.mode & 0o777
            self._directory_bytes += len(name) + 100
            if self._directory_bytes > _MAX_DIRECTORIES:
                raise TooLarge("the archive has too many directories; send it in parts")
        return None

    def _file(self, name: str, header: "TarInfo", extended: dict[str, str]) -> NewFile:
        try:
            size = int(extended.get("size", header.size))
            modified = float(extended.get("mtime", header.mtime))
        except ValueError:
            size, modified = -1, 0
        if size < 0 or not modified <= LATEST:
            raise InvalidRequest(f"{name!r:.200} in the archive has an impossible size or time")
        self.left, self._padding = size, -size % _BLOCK
        known = () if _UNKNOWN_MODE in extended else (*self._modes_above(name), header.mode & 0o777)
        path = posixpath.join(self._folder, name)
        return NewFile(path, max(modified, 0), bool(header.mode & 0o100), known)

    def _modes_above(self, name: str) -> list[int]:
        """From the highest directory that has an entry. That of `.` is for the `folder`."""
        names = [".", *accumulate(name.split("/")[:-1], "{}/{}".format)]
        described = dropwhile(lambda each: each not in self._directories, names)
        return [self._directories.get(each, 0o777) for each in described]


def _checked_name(name: str) -> str:
    if len(name) > _MAX_NAME:
        raise TooLarge(f"a name in the archive has over {_MAX_NAME:,} characters")
    if name.count("/") > _MAX_DEPTH:
        raise TooLarge(f"{name!r:.200} in the archive is over {_MAX_DEPTH} directories deep")
    if not name or name.startswith("/") or ".." in name.split("/"):
        raise InvalidRequest(f"{name!r:.200} in the archive must be a relative path with no `..`")
    return posixpath.normpath(name)


def _records(content: bytes) -> dict[str, str]:
    """Those of a pax header that matter here. Each is `LENGTH KEY=VALUE` and a newline."""
    records, start = {}, 0
    while start < len(content):
        found = _RECORD.match(content, start)
        if not found or not found.end() < (start := start + int(found[1])) <= len(content):
            raise InvalidRequest("the archive has a malformed pax header")
        if (key := found[2].decode(errors="replace")).startswith("GNU.sparse."):
            raise InvalidRequest("the archive has a sparse file; make it without --sparse")
        if key in _USED:
            records[key] = content[found.end() : start - 1].decode(errors="surrogateescape")
    return records
