"""A job's files, as a plugin's operations reach them."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from besgate.model import FileInfo, FileList


class JobFiles(ABC):
    """One job's working directory, as far as the caller may use it. Paths are relative to it."""

    @abstractmethod
    async def list(self, path: str = ".", after: str | None = None) -> FileList:
        """The regular files at or under a path, up to 100,000. For more, give `after`: empty at
        first, and then each page's `next`."""

    @abstractmethod
    async def describe(self, path: str) -> FileInfo:
        """The size and time of a file. Raises unless it is a regular one."""

    @abstractmethod
    def read(self, path: str, start: int, end: int) -> AsyncIterator[bytes]:
        """The bytes from `start` up to `end`, in pieces. Call `describe` first; this raises if the
        file has changed since."""

    @abstractmethod
    async def write(
        self,
        path: str,
        content: AsyncIterator[bytes],
        *,
        modified: float | None = None,
        executable: bool = False,
        mode: str | None = None,
    ) -> FileInfo:
        """Replace a file. If `content` raises, nothing changes.

        `mode` is the original's, as in `FileInfo`. Without it, a new file is private.
        """

    @abstractmethod
    async def start(self) -> None:
        """Say that all uploads are there, so that a job with `await_uploads` may start."""
