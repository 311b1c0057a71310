"""Getting files by archives. Each is written to the place that was chosen for it beforehand, so
nothing in an archive can lead anywhere else."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from besgate.client import portability, tar, wire
from besgate.client.transport import CutOff, Transport
from besgate.model import (
    FileError,
    FileInfo,
    InvalidRequest,
    NewFile,
    ServiceUnavailable,
    TooLarge,
    UnknownFile,
    modes,
)

Progress = Callable[[str, int, int], None]
"""Takes a file's name, how much of it has been sent, and its size."""

ATTEMPTS = 5
"""How often a download that keeps being cut off is tried."""


class Copy(NamedTuple):
    file: FileInfo
    place: Path
    modes: tuple[int, ...]
    """The original's, after those of the directories that are copied with it."""


def members(chunks: Iterable[bytes]) -> Iterator[tuple[NewFile, Iterator[bytes]]]:
    """The files in a reply, each with its content, which can be read until the next comes."""
    reader = tar.Reader()

    def parts() -> Iterator[NewFile | bytes]:
        for chunk in chunks:
            with _understood():
                yield from reader.feed(chunk)
        with _understood():
            reader.close()

    def content() -> Iterator[bytes]:
        while reader.left:
            yield cast(bytes, next(every))

    for part in (every := parts()):
        if isinstance(part, NewFile):
            yield part, content()


@contextlib.contextmanager
def _understood() -> Iterator[None]:
    """Through some proxies, a reply that is cut off shows only in its archive."""
    try:
        yield
    except (InvalidRequest, TooLarge) as error:
        raise CutOff(f"the service's reply is not understood: {error}") from None


class Download:
    def __init__(
        self, transport: Transport, url: str, user: str | None, progress: Progress
    ) -> None:
        self._transport, self._url, self._user, self._progress = transport, url, user, progress
        self.written: list[Path] = []
        self.problems: list[str] = []

    def get(self, copies: Sequence[Copy], attempts: int = ATTEMPTS) -> None:
        """One file can fail a whole request, so the rest is then asked for in halves."""
        waiting = deque(copies)
        try:
            self._receive(waiting)
        except (FileError, UnknownFile, CutOff) as error:
            if len(copies) > 1:
                rest, half = list(waiting), len(waiting) // 2
                for some in filter(None, (rest[:half], rest[half:])):
                    self.get(some)
            elif not isinstance(error, CutOff):
                self.problems.append(str(error))
            elif waiting and attempts == 1:
                raise ServiceUnavailable(f"cannot get {copies[0].file.path}: {error}") from None
            elif waiting:
                self.get(copies, attempts - 1)

    def _receive(self, waiting: deque[Copy]) -> None:
        body = wire.dump({"paths": [copy.file.path for copy in waiting]})
        query, headers = {"user": self._user}, {"Content-Type": "application/json"}
        chunks = self._transport.stream("POST", self._url, query=query, body=body, headers=headers)
        for member, content in members(chunks):
            if not waiting or member.path != waiting[0].file.path.lstrip("/"):
                raise ServiceUnavailable(f"the service has sent {member.path!r:.200} unasked")
            try:
                self._write(copy := waiting[0], member, content)
                self.written.append(copy.place)
            except OSError as error:
                self.problems.append(f"cannot write {copy.place}: {error.strerror}")
            waiting.popleft()
        if waiting:
            raise ServiceUnavailable(f"the service has not sent {waiting[0].file.path}")

    def _write(self, copy: Copy, member: NewFile, content: Iterator[bytes]) -> None:
        file, place, original = copy
        if not (folder := place.parent).is_dir():
            for directory, mode in modes.of_directories(place, original):
                directory.mkdir(mode, parents=True, exist_ok=True)
            folder.mkdir(parents=True, exist_ok=True)
        draft = os.path.join(folder, f".besgate-{os.urandom(8).hex()}.part")
        mode = modes.of_draft(original, file.executable)
        try:
            with open(draft, "xb", opener=partial(os.open, mode=mode)) as written:
                done, mode = 0, os.fstat(written.fileno()).st_mode
                for piece in content:
                    self._progress(file.path, done := done + written.write(piece), file.size)
            os.utime(draft, (member.modified or 0,) * 2)
            if portability.SYSTEM != "win32":  # where a read-only file could never be replaced
                os.chmod(draft, modes.of_copy(mode, place, *original[-1:]))
            os.replace(draft, place)
        except BaseException:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
            raise
