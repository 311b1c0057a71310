"""A staging protocol for files that are kept compressed on the cluster.

A job gets the source `gzip:///data/reads.gz` unpacked, and such a target is packed.
"""

import gzip
import shutil
import zlib
from pathlib import Path
from urllib.parse import SplitResult

from besgate.hookspecs import (
    IsDirectory,
    NoSuchFile,
    Remote,
    StagingProtocol,
    StagingSession,
    TransferError,
    hookimpl,
)


class GzipSession(StagingSession):
    """It does not carry permissions over, so its copies are private."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def _path(self, path: str) -> Path:
        return self._remote.local_path(Path(self.decoded(path)))  # which raises unless it is theirs

    def fetch(self, path: str, into: Path) -> None:
        if (source := self._path(path)).is_dir():
            raise IsDirectory
        if not source.is_file():
            raise NoSuchFile
        into.touch()
        into.chmod(0o600)
        try:
            with gzip.open(source) as packed, into.open("wb") as plain:
                shutil.copyfileobj(packed, plain)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise TransferError("it is not a whole gzip file") from None

    def put(self, file: Path, path: str) -> None:
        (target := self._path(path)).parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(self.draft_name(file))
        try:
            draft.touch(0o600)
            with file.open("rb") as plain, gzip.open(draft, "wb") as packed:
                shutil.copyfileobj(plain, packed)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def exists(self, path: str) -> bool:
        return self._path(path).exists()

    def names(self, path: str) -> list[str]:
        return [entry.name for entry in self._path(path).iterdir()]


class Gzip(StagingProtocol):
    name = "gzip"

    def host(self, url: SplitResult) -> None:
        if url.netloc or not url.path.startswith("/"):
            raise ValueError("it must have the form gzip:///PATH")

    def open(self, remote: Remote) -> StagingSession:
        return GzipSession(remote)


@hookimpl
def besgate_staging_protocols() -> list[StagingProtocol]:
    return [Gzip()]
