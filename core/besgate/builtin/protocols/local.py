"""Files that the user's account can reach on the service's machine."""

import os
import shutil
import stat
from pathlib import Path

from besgate.hookspecs import IsDirectory, NoSuchFile, Remote, StagingSession, TransferError


class LocalSession(StagingSession):
    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def _path(self, path: str) -> Path:
        return self._remote.local_path(Path(self.decoded(path)))

    def fetch(self, path: str, into: Path) -> None:
        source = self._path(path)
        try:
            mode = source.stat().st_mode
        except FileNotFoundError:
            raise NoSuchFile from None
        if stat.S_ISDIR(mode):
            raise IsDirectory
        if not stat.S_ISREG(mode):  # a pipe or a device might never end
            raise TransferError("it is not a regular file")
        into.unlink(missing_ok=True)
        into.touch(mode & 0o777 | 0o600)
        shutil.copyfile(source, into)
        into.chmod(into.stat().st_mode & (mode | 0o400))

    def directory_mode(self, path: str) -> int:
        return self._path(path).stat().st_mode & 0o777

    def make_directory(self, path: str, mode: int) -> None:
        self._path(path).mkdir(mode, parents=True, exist_ok=True)

    def put(self, file: Path, path: str) -> None:
        target = Path(os.path.realpath(self._path(path)))
        if target.exists() and not target.is_file():
            raise TransferError("what is there is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(self.draft_name(file))
        try:
            draft.touch(0o600)
            shutil.copyfile(file, draft)
            replaced = target.stat().st_mode if target.exists() else 0o777
            draft.chmod(file.stat().st_mode & replaced & 0o777 | 0o400)
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def exists(self, path: str) -> bool:
        return self._path(path).exists()

    def names(self, path: str) -> list[str]:
        return [entry.name for entry in self._path(path).iterdir()]
