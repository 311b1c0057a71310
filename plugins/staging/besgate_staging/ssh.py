"""SFTP. It serves `scp:` too, as OpenSSH's own scp has since 9.0. `/~/` starts a path at home."""

import contextlib
import io
import logging
import posixpath
import re
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

import paramiko

from besgate.hookspecs import IsDirectory, NoSuchFile, Remote, StagingSession, TransferError
from besgate_staging.host_keys import KnownKeys

_PORT = 22
_WINDOW = 8 * 1024 * 1024
"""What is asked for ahead. paramiko's own prefetch takes memory for all of a file."""

logging.getLogger("paramiko").setLevel(logging.CRITICAL)  # it logs what it then raises


@contextlib.contextmanager
def _in_words() -> Iterator[None]:
    try:
        yield
    except paramiko.AuthenticationException as error:
        if re.search("timeout|EOF", str(error)):  # paramiko has no other class for these
            raise TransferError("the connection broke during the login", transient=True) from None
        raise TransferError("the server refused the login") from None
    except (paramiko.SSHException, paramiko.ssh_exception.NoValidConnectionsError) as error:
        if "No authentication methods" in str(error):
            raise TransferError("the job has no credential, and the account no key") from None
        raise TransferError(str(error).strip() or "the connection broke", transient=True) from None
    except FileNotFoundError:
        raise NoSuchFile from None
    except OSError as error:
        if "Socket is closed" in str(error):
            raise TransferError("the server closed the connection", transient=True) from None
        raise


def connect(remote: Remote) -> StagingSession:
    host, port, credential = remote.url.hostname or "", remote.url.port or _PORT, remote.credential
    client = paramiko.SSHClient()
    known = KnownKeys(remote, host if port == _PORT else f"[{host}]:{port}")
    client.set_missing_host_key_policy(known)
    key = credential.private_key and _private_key(credential.private_key, credential.password)
    if remote.confined and not (key or credential.password):
        raise TransferError("the job has no credential, and the account's own keys are not yours")
    with _in_words():
        client.connect(
            host,
            port,
            credential.user,
            None if key else credential.password,
            pkey=key or None,
            look_for_keys=not (key or credential.password),
            allow_agent=False,
            timeout=remote.timeout,
            banner_timeout=remote.timeout,
            auth_timeout=remote.timeout,
            channel_timeout=remote.timeout,
            disabled_algorithms={"keys": known.other_algorithms},
        )
        # paramiko waits for the subsystem's first words with no limit.
        (watchdog := threading.Timer(remote.timeout, client.close)).start()
        try:
            return SftpSession(client, remote.timeout)
        finally:
            watchdog.cancel()


def _private_key(text: str, passphrase: str | None) -> paramiko.PKey:
    for kind in (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey):
        with contextlib.suppress(paramiko.SSHException, ValueError):
            return kind.from_private_key(
                io.StringIO(text.lstrip("\ufeff").strip() + "\n"), passphrase
            )
    raise TransferError("the private key cannot be read, or its passphrase is wrong")


class SftpSession(StagingSession):
    def __init__(self, client: paramiko.SSHClient, timeout: float) -> None:
        self._client, self._sftp = client, client.open_sftp()
        if channel := self._sftp.get_channel():
            channel.settimeout(timeout)
        self._directories: set[str] = set()

    def _name(self, path: str) -> str:
        name = self.decoded(path)
        return f".{name[2:]}" if f"{name}/".startswith("/~/") else name

    def fetch(self, path: str, into: Path) -> None:
        name = self._name(path)
        with _in_words():
            status = self._sftp.stat(name)
            if stat.S_ISDIR(mode := status.st_mode or stat.S_IFREG | 0o600):
                raise IsDirectory
            if not stat.S_ISREG(mode):
                raise TransferError("it is not a regular file")
            size = status.st_size or 0
            into.unlink(missing_ok=True)
            into.touch(mode & 0o777 | 0o600)
            with into.open("wb") as file, self._sftp.open(name, "rb") as source:
                for start in range(0, size, _WINDOW):
                    file.writelines(source.readv([(start, min(size - start, _WINDOW))]))
        if (got := into.stat().st_size) < size:
            raise TransferError(f"the server stopped {size - got:,} bytes short", transient=True)
        into.chmod(into.stat().st_mode & (mode | 0o400))

    def directory_mode(self, path: str) -> int:
        with _in_words():
            return (self._sftp.stat(self._name(path) or "/").st_mode or 0) & 0o777

    def make_directory(self, path: str, mode: int) -> None:
        with _in_words():
            self._make(self._name(path).rstrip("/"), mode)

    def put(self, file: Path, path: str) -> None:
        directory = posixpath.dirname(name := self._name(path))
        draft = posixpath.join(directory, self.draft_name(file))
        with _in_words():
            self._make(directory)
            earlier = self._sftp.stat(name) if self._has(name) else None
            mode = file.stat().st_mode & ((earlier and earlier.st_mode) or 0o777) & 0o777
            try:
                with self._sftp.open(draft, "wb") as empty, contextlib.suppress(OSError):
                    empty.chmod(mode | 0o600)
                self._sftp.put(str(file), draft)
                if not mode & 0o200:
                    with contextlib.suppress(OSError):
                        self._sftp.chmod(draft, mode)
                # Replacing is OpenSSH's extension, which not all servers have.
                (self._sftp.posix_rename if earlier else self._sftp.rename)(draft, name)
            except OSError as error:
                with contextlib.suppress(OSError):
                    if not isinstance(error, TimeoutError):
                        self._sftp.remove(draft)
                raise

    def _make(self, directory: str, mode: int = 0o777) -> None:
        if directory not in self._directories and not self._has(directory):
            self._make(posixpath.dirname(directory))
            try:
                self._sftp.mkdir(directory, mode)
            except OSError:
                if not self._has(directory):  # unless another job has just made it
                    raise
        self._directories.add(directory)

    def _has(self, name: str) -> bool:
        try:
            self._sftp.stat(name or ".")
        except FileNotFoundError:
            return False
        return True

    def exists(self, path: str) -> bool:
        with _in_words():
            return self._has(self._name(path))

    def names(self, path: str) -> list[str]:
        with _in_words():
            return self._sftp.listdir(self._name(path) or "/")

    def close(self) -> None:
        self._client.close()
