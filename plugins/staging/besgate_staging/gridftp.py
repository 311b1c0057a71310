"""GridFTP, through the site's `globus-url-copy`."""

import math
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from besgate.hookspecs import IsDirectory, NoSuchFile, Remote, StagingSession, TransferError
from besgate_staging import programs

_TRANSIENT = re.compile(
    r"Connection (refused|reset|timed out)|an end-of-file|Broken pipe|operation was aborted"
    r"|with an error 4\d\d|Unable to connect"
)


def connect(remote: Remote) -> StagingSession:
    return GridFtpSession(remote)


def _listed_name(entry: str) -> str:
    """A slash or a space follows each name, but some with odd characters come as whole URLs."""
    if entry.startswith("gsiftp://"):
        return unquote(entry.removesuffix("/").rpartition("/")[2], errors="surrogateescape")
    return entry[:-1]


class GridFtpSession(StagingSession):
    def __init__(self, remote: Remote) -> None:
        self._remote, self._variables, self._descriptors = remote, {}, []
        if remote.confined:
            if not remote.credential.proxy:
                raise TransferError("the job has no credential, and the account's own is not yours")
            # The client looks the name up itself, and opens data channels wherever it is told.
            if remote.url.hostname not in (remote.hosts or ()):
                raise TransferError("the site's staging.hosts must name this GridFTP server")
        if remote.ca and remote.ca.is_dir():
            self._variables["X509_CERT_DIR"] = str(remote.ca)
        if proxy := remote.credential.proxy:  # otherwise Globus looks for the account's own
            self._descriptors = [in_memory := os.memfd_create("proxy")]
            os.fchmod(in_memory, 0o600)
            os.write(in_memory, f"{proxy.strip()}\n".encode())
            self._variables["X509_USER_PROXY"] = f"/proc/self/fd/{in_memory}"

    def _url(self, path: str) -> str:
        encoded = quote(self.decoded(path), errors="surrogateescape")
        return f"gsiftp://{self._remote.url.netloc}{encoded}"

    def _globus(self, *arguments: str, timeout: float | None = None) -> str:
        done = programs.run(
            self._remote,
            ["globus-url-copy", *arguments],
            variables=self._variables,
            keep=self._descriptors,
            timeout=timeout,
        )
        if not done.returncode:
            return done.stdout
        said = programs.words(done)
        if "No such file or directory" in said and "gss" not in said.lower():
            raise NoSuchFile
        if "Is a directory" in said or "not a plain file" in said:
            raise IsDirectory
        raise TransferError(said, transient=bool(_TRANSIENT.search(said)))

    def _copy(self, *arguments: str) -> None:
        self._globus("-stall-timeout", str(math.ceil(self._remote.timeout)), *arguments)

    def fetch(self, path: str, into: Path) -> None:
        self._copy(self._url(path), into.as_uri())

    def put(self, file: Path, path: str) -> None:
        """The client has no way to rename, so a target shows as it grows."""
        self._copy("-create-dest", file.as_uri(), self._url(path))

    def exists(self, path: str) -> bool:
        directory, _, name = path.rpartition("/")
        try:
            return self.decoded(name) in self.names(directory)
        except NoSuchFile:
            return False

    def names(self, path: str) -> list[str]:
        url = self._url(path).removesuffix("/") + "/"
        lines = self._globus("-list", url, timeout=self._remote.timeout).split("\n")
        return [_listed_name(line[4:]) for line in lines if line.startswith("    ")]

    def close(self) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)
