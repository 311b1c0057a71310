"""SFTP. It serves `scp:` too, as OpenSSH's own scp has since 9.0. `/~/` starts a path at home."""

import contextlib
import io
import logging
import posixpath
import stat
from collections.abc import Iterator
from pathlib import Path

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from besgate.hookspecs import IsDirectory, NoSuchFile, Remote, Session, TransferError

_PORT = 22
_REQUESTS_IN_FLIGHT = 64

logging.getLogger("paramiko").setLevel(logging.CRITICAL)  # it logs what it then raises


class _Refusing(paramiko.MissingHostKeyPolicy):
    def missing_host_key(self, client: object, hostname: str, key: paramiko.PKey) -> None:
        raise TransferError(
            f"its host key ({key.fingerprint}) is not known; add it to ~/.ssh/known_hosts on the "
            "cluster, or give it as the credential's host_key"
        )


@contextlib.contextmanager
def _in_words() -> Iterator[None]:
    try:
        yield
    except paramiko.BadHostKeyException as error:
        raise TransferError(
            f"its host key ({error.key.fingerprint}) is not the known one"
        ) from None
    except paramiko.AuthenticationException:
        raise TransferError("the server refused the login") from None
    except (paramiko.SSHException, paramiko.ssh_exception.NoValidConnectionsError) as error:
        if "No authentication methods" in str(error):
            raise TransferError("the job has no credential, and the account no key") from None
        raise TransferError(str(error).strip() or "the connection broke", passing=True) from None
    except FileNotFoundError:
        raise NoSuchFile from None
    except OSError as error:
        if "Socket is closed" in str(error):
            raise TransferError("the server closed the connection", passing=True) from None
        raise


def connect(remote: Remote) -> Session:
    host, port, credential = remote.url.hostname or "", remote.url.port or _PORT, remote.credential
    client = paramiko.SSHClient()
    client.set_missing_host_key_policy(_Refusing())
    _trust(client, remote, host if port == _PORT else f"[{host}]:{port}")
    key = credential.private_key and _private_key(credential.private_key, credential.password)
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
        )
        return SftpSession(client, remote.timeout)


def _trust(client: paramiko.SSHClient, remote: Remote, name: str) -> None:
    """A key that comes with the job is the only one that counts."""
    files = remote.known_hosts, Path.home() / ".ssh/known_hosts", Path("/etc/ssh/ssh_known_hosts")
    lines = [f"{name} {remote.credential.host_key}"] if remote.credential.host_key else []
    for path in filter(None, files) if not lines else ():
        with contextlib.suppress(OSError):
            lines += path.read_text(errors="replace").splitlines()
    revoked = {
        line.split()[3] for line in lines if line.startswith("@revoked") and line.split()[3:]
    }
    for line in lines:
        # paramiko would give up on a whole file at a line such as @cert-authority.
        with contextlib.suppress(InvalidHostKey, paramiko.SSHException, ValueError):
            entry = None if line.startswith(("#", "@")) else HostKeyEntry.from_line(line.strip())
            if entry and entry.key and entry.key.get_base64() not in revoked:
                for known in entry.hostnames or ():
                    client.get_host_keys().add(known, entry.key.get_name(), entry.key)


def _private_key(text: str, passphrase: str | None) -> paramiko.PKey:
    for kind in (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey):
        with contextlib.suppress(paramiko.SSHException, ValueError):
            return kind.from_private_key(io.StringIO(text.strip() + "\n"), passphrase)
    raise TransferError("the private key cannot be read, or its passphrase is wrong")


class SftpSession(Session):
    def __init__(self, client: paramiko.SSHClient, timeout: float) -> None:
        self._client, self._sftp = client, client.open_sftp()
        if channel := self._sftp.get_channel():
            channel.settimeout(timeout)
        self._directories: set[str] = set()

    def _name(self, path: str) -> str:
        name = self.decoded(path)
        return f".{name[2:]}" if name.startswith("/~/") else name

    def fetch(self, path: str, into: Path) -> None:
        name = self._name(path)
        with _in_words():
            status = self._sftp.stat(name)
            if stat.S_ISDIR(mode := status.st_mode or stat.S_IFREG):
                raise IsDirectory
            if not stat.S_ISREG(mode):
                raise TransferError("it is not a regular file")
            with into.open("wb") as file:
                got = self._sftp.getfo(
                    name, file, max_concurrent_prefetch_requests=_REQUESTS_IN_FLIGHT
                )
        if got < (size := status.st_size or 0):
            raise TransferError(f"the server stopped {size - got:,} bytes short", passing=True)
        into.chmod(into.stat().st_mode | mode & 0o111)

    def put(self, file: Path, path: str) -> None:
        directory = posixpath.dirname(name := self._name(path))
        draft = posixpath.join(directory, self.draft_name(file))
        with _in_words():
            self._make(directory)
            self._sftp.put(str(file), draft)
            if self.exists(path):
                self._sftp.posix_rename(draft, name)  # OpenSSH's, which not all servers have
            else:
                self._sftp.rename(draft, name)

    def _make(self, directory: str) -> None:
        if directory not in self._directories and not self._has(directory):
            self._make(posixpath.dirname(directory))
            try:
                self._sftp.mkdir(directory)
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
