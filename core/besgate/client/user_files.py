"""`UserFiles`: a user's files on the cluster, without a job."""

from pathlib import Path
from typing import Any

from besgate.client import transfers
from besgate.client.download import Progress
from besgate.client.transfers import RemoteFiles, from_home
from besgate.client.wire import load
from besgate.model import Directory


class UserFiles:
    """Your files on the cluster. Get one from `Client.user_files`, and do not construct it.

    A `path` is a POSIX path on the cluster. If it is relative, it starts at your home.
    """

    def __init__(self, _remote: RemoteFiles, /) -> None:
        self._remote = _remote

    def put(
        self,
        local: str | Path,
        path: str | None = None,
        *,
        force: bool = False,
        progress: Progress = lambda *_: None,
    ) -> list[str]:
        """Send a file or a directory to `path`, as `Client.put` does to a job."""
        name = from_home(path) if path else transfers.last_part(Path(local))
        return transfers.put(self._remote, {name: Path(local)}, force, progress)

    def fetch(
        self,
        path: str,
        local: str | Path,
        *,
        force: bool = False,
        progress: Progress = lambda *_: None,
    ) -> list[Path]:
        """Copy a file or a directory to `local`, as `Client.fetch` does from a job."""
        return transfers.fetch(self._remote, from_home(path), local, force, progress)

    def list(self, path: str = ".") -> Directory:
        """What is in one directory, as `ls` shows it."""
        return load(self._request("GET", "/files", path), Directory)

    def mkdir(self, path: str) -> None:
        """Make a directory and any missing parents. It is no error if it exists."""
        self._request("PUT", "/files/directory", path)

    def remove(self, path: str, *, recursive: bool = False) -> None:
        """Remove a file, a link or a directory. One that is not empty needs `recursive`."""
        self._request("DELETE", "/files", path, recursive=str(recursive).lower())

    def _request(self, method: str, url: str, path: str, **more: str) -> Any:
        query = {"path": from_home(path), "user": self._remote.user, **more}
        return self._remote.transport.json(method, url, query=query)
