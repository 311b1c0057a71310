"""FTP, and FTP with explicit TLS. A path starts where the login does; `//` starts at the root."""

import contextlib
import ftplib
import posixpath
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from besgate.hookspecs import IsDirectory, NoSuchFile, Remote, StagingSession, TransferError

_PIECE = 1024 * 1024
_DISK_FULL = "452"
_NO_SUCH_COMMAND = ("500", "502")


class _Secured(ftplib.FTP_TLS):
    def ntransfercmd(
        self, cmd: str, rest: int | str | None = None
    ) -> tuple[socket.socket, int | None]:
        """Most servers insist that the data connection resumes the control connection's session."""
        data, size = ftplib.FTP.ntransfercmd(self, cmd, rest)
        session = getattr(self.sock, "session", None)
        return self.context.wrap_socket(data, server_hostname=self.host, session=session), size


@contextlib.contextmanager
def _in_words() -> Iterator[None]:
    try:
        yield
    except ftplib.Error as error:
        transient = not (isinstance(error, ftplib.error_perm) or str(error).startswith(_DISK_FULL))
        raise TransferError(f"the server says {error}", transient=transient) from None
    except UnicodeError:
        raise TransferError("a name is not in UTF-8") from None


def connect(remote: Remote) -> StagingSession:
    secure, credential = remote.url.scheme == "ftps", remote.credential
    ftp = _Secured(context=remote.tls_context()) if secure else ftplib.FTP()
    with _in_words():
        ftp.connect(remote.url.hostname or "", remote.url.port or ftplib.FTP_PORT, remote.timeout)
        ftp.login(_one_line(credential.user or ""), _one_line(credential.password or ""))
        if isinstance(ftp, _Secured):
            ftp.prot_p()
        return FtpSession(ftp)


def _one_line(text: str) -> str:
    if set(text) & set("\r\n"):
        raise TransferError("FTP cannot carry a line end in a name or password")
    return text


class FtpSession(StagingSession):
    def __init__(self, ftp: ftplib.FTP) -> None:
        self._ftp, self._home = ftp, ftp.pwd()
        self._directories: set[str] = set()

    def _whole(self, path: str) -> str:
        return posixpath.join(self._home, _one_line(self.decoded(path.removeprefix("/"))))

    def _size(self, name: str) -> int | None:
        self._ftp.voidcmd("TYPE I")
        try:
            return self._ftp.size(name)
        except ftplib.error_perm:
            return None

    def _enter(self, name: str) -> bool:
        try:
            self._ftp.cwd(name)
        except ftplib.error_perm:
            return False
        return True

    def _listing(self) -> list[str]:
        try:
            entries = self._ftp.mlsd()
            return [name for name, facts in entries if facts.get("type") not in ("cdir", "pdir")]
        except ftplib.error_perm as error:
            if not str(error).startswith(_NO_SUCH_COMMAND):
                raise
        return self._ftp.nlst("-a")  # without that, vsftpd and its like leave out dot files

    def fetch(self, path: str, into: Path) -> None:
        name = self._whole(path)
        with _in_words():
            size = self._size(name)
            if size is None and self._enter(name):
                raise IsDirectory
            try:
                with into.open("wb") as file:
                    self._ftp.retrbinary(f"RETR {name}", file.write, _PIECE)
            except ftplib.error_perm as error:
                # 550 is also what a file that may not be read gets.
                if str(error).startswith("550") and not self.exists(path):
                    raise NoSuchFile(f"the server says {error}") from None
                raise
        if size is not None and (got := into.stat().st_size) < size:
            raise TransferError(f"the server stopped {size - got:,} bytes short", transient=True)

    def put(self, file: Path, path: str) -> None:
        directory = posixpath.dirname(name := self._whole(path))
        draft = posixpath.join(directory, self.draft_name(file))
        with _in_words(), file.open("rb") as content:
            self._make(directory)
            try:
                self._ftp.storbinary(f"STOR {draft}", content, _PIECE)
                if mode := self._mode_for(file, name):
                    with contextlib.suppress(ftplib.error_perm):  # not every server has modes
                        self._ftp.voidcmd(f"SITE CHMOD {mode:o} {draft}")
                self._ftp.rename(draft, name)
            except ftplib.Error:
                with contextlib.suppress(ftplib.Error):
                    self._ftp.delete(draft)
                raise

    def _mode_for(self, file: Path, name: str) -> int | None:
        """That of the file that it replaces. A new one gets the server's, unless private."""
        lines: list[str] = []
        if self._size(name) is not None:
            with contextlib.suppress(ftplib.error_perm):
                self._ftp.retrlines(f"LIST {name}", lines.append)
        if len(lines) == 1 and (flags := re.match(r"-([-rwxsStT]{9})", lines[0])):
            return int("".join("0" if flag in "-ST" else "1" for flag in flags[1]), 2)
        return None if file.stat().st_mode & 0o044 else 0o600

    def _make(self, directory: str) -> None:
        if (
            directory not in self._directories
            and directory.strip("/")
            and not self._enter(directory)
        ):
            self._make(posixpath.dirname(directory))
            try:
                self._ftp.mkd(directory)
            except ftplib.error_perm:
                if not self._enter(directory):  # unless another job has just made it
                    raise
        self._directories.add(directory)

    def exists(self, path: str) -> bool:
        directory, name = posixpath.split(whole := self._whole(path))
        with _in_words():
            if self._size(whole) is not None:
                return True
            return self._enter(directory) and name in self._listing()

    def names(self, path: str) -> list[str]:
        with _in_words():
            self._ftp.cwd(self._whole(path))
            return self._listing()

    def close(self) -> None:
        self._ftp.close()
