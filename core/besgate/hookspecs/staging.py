"""Staging protocols. Their sessions run in a worker, as the user, and are killed at a cancel."""

import contextlib
import hashlib
import ipaddress
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import SplitResult, unquote

from attrs import field, frozen
from attrs.validators import gt

from besgate.model import Duration, FileSystem, Staging, StagingCredential

if TYPE_CHECKING:
    import ssl

T = TypeVar("T")

_LOCALHOST = ("127.0.0.1", "::1")


class ForbiddenAddress(PermissionError):
    """The address is loopback or link-local, and the site has not listed it.

    What listens on loopback, or on a link as a cloud's metadata does, trusts whoever can reach it.
    So the service does not connect there for a user.
    """


def _parsed(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host.strip("[]").partition("%")[0])
        return getattr(address, "ipv4_mapped", None) or address
    return None


def check_address(host: str, listed: Iterable[str]) -> None:
    """Raise `ForbiddenAddress` for a forbidden address. A name passes, as nothing is looked up.

    Of the hosts that are `listed`, only addresses and `localhost` count, and no pattern does.
    """
    # Linux takes the unspecified address for loopback.
    if not ((ip := _parsed(host)) and (ip.is_loopback or ip.is_link_local or ip.is_unspecified)):
        return
    entries = (each for name in listed for each in (_LOCALHOST if name == "localhost" else [name]))
    if ip not in map(_parsed, entries):
        kind = "link-local" if ip.is_link_local else "loopback"
        raise ForbiddenAddress(f"{ip} is a {kind} address, which the site has not listed")


def allowed_addresses(host: str, listed: Iterable[str]) -> list[str]:
    """Look a name up, and check all of its addresses. Connect to these, and not to the name, which
    may mean another by then."""
    found = [str(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    listed = list(listed)
    for address in found:
        check_address(address, listed)
    return found


class TransferError(Exception):
    """Why a transfer failed, in words. If it is `transient`, it is tried again in a new session,
    and no sooner than the seconds of `retry_after`."""

    def __init__(self, message: str, *, transient: bool = False, retry_after: float = 0) -> None:
        super().__init__(message)
        self.transient, self.retry_after = transient, retry_after


class NoSuchFile(TransferError):
    """The server says that the path does not exist. `said` is its own words for that."""

    def __init__(self, said: str = "") -> None:
        super().__init__(f"there is no such file ({said})" if said else "there is no such file")


class IsDirectory(TransferError):
    """What was to be fetched is a directory, which the service then lists."""

    def __init__(self) -> None:
        super().__init__("it is a directory")


@frozen(kw_only=True)
class StagingConfig:
    schemes: tuple[str, ...] | None = None
    """Those that jobs may use. By default, all that are installed; `[]` turns staging off."""
    hosts: tuple[str, ...] | None = None
    """Patterns such as `*.example.org` that a URI's or redirect's host must match, if any."""
    concurrency: int = field(default=16, validator=gt(0))
    """The most jobs of one backend that transfer at once. Each has its own process. As many again
    can be those of users who have no other transfer."""
    concurrency_per_user: int = field(default=4, validator=gt(0))
    """How many of those may be one user's."""
    timeout: Duration = field(default=60.0, validator=gt(0))
    """How long a server may be silent."""
    attempts: int = field(default=6, validator=gt(0))
    """How many times each file is tried."""
    first_pause: Duration = field(default=2.0, validator=gt(0))
    """The pause after a failed attempt. It doubles each time, up to a minute."""
    ca: Path | None = None
    """More authorities to trust, as a file or a directory that every user can read."""
    known_hosts: Path | None = None
    """A file of more SSH host keys."""
    commands: Path | None = None
    """The directory of `rsync` and `globus-url-copy`, if they are not in PATH."""


@frozen(kw_only=True)
class Remote:
    """A server to open a session with, and the site's `[staging]` settings."""

    url: SplitResult = field(repr=False)
    """The URI's scheme, host, port and query. It has no user, password or path."""
    credential: StagingCredential
    """The job's credential, with the user and password of the URI if that has them."""
    timeout: float
    """For how many seconds the server may be silent."""
    ca: Path | None
    """A file or directory of certificate authorities to trust beside the system's."""
    known_hosts: Path | None
    """The site's file of SSH host keys."""
    program_path: str
    """A `PATH` in which to look for the site's programs."""
    hosts: Sequence[str] | None
    """The site's `staging.hosts`."""
    confined: bool = False
    """Whether the user has no shell on the account. Then use nothing of the account's, such as its
    keys. The service checks each address that Python connects to; give another program only one
    from `allowed_addresses`."""
    local_path: Callable[[Path], Path] = Path
    """Pass any path that a URI names on this machine through it. It raises unless it is theirs."""

    def tls_context(self) -> "ssl.SSLContext":
        """A context that verifies the server by the system's authorities and the site's."""
        import ssl

        context = ssl.create_default_context()
        if self.ca:
            context.load_verify_locations(
                *((None, self.ca) if self.ca.is_dir() else (self.ca, None))
            )
        return context

    def check_host(self, host: str | None) -> None:
        """Call this before you go on to another host. It raises if the site does not allow that."""
        if not is_allowed(host, self.hosts):
            raise TransferError(f"the site does not allow staging with the host {host}")
        if host and self.confined:
            with contextlib.suppress(socket.gaierror):  # a proxy may know the name
                allowed_addresses(host, self.hosts or ())


def is_allowed(host: str | None, patterns: Sequence[str] | None) -> bool:
    name = (host or "").lower().removesuffix(".")
    return patterns is None or any(fnmatchcase(name, pattern.lower()) for pattern in patterns)


class StagingSession(ABC):
    """One connection, for all of a job's files on that server.

    Each `path` is the URI's, still percent-encoded. A lost connection or a time-out may be raised
    as it is, and counts as transient.
    """

    @abstractmethod
    def fetch(self, path: str, into: Path) -> None:
        """Copy a file from the server to `into`, which the service then renames into place. Raise
        `NoSuchFile`, `IsDirectory` or another `TransferError` unless all of it arrives."""

    @abstractmethod
    def put(self, file: Path, path: str) -> None:
        """Copy a file to the server, making its directories and replacing what is there. It must
        not show under `path` until it is whole: see `draft_name`."""

    @abstractmethod
    def exists(self, path: str) -> bool:
        """Whether a file is there."""

    @abstractmethod
    def names(self, path: str) -> Iterable[str]:
        """What a directory holds, as plain names. The service checks them."""

    def directory_mode(self, path: str) -> int:
        """A directory's permissions, which its copy then does not exceed. Override this and
        `make_directory` if your protocol has permissions, and keep to them in `fetch` and `put`."""
        return 0o777

    def make_directory(self, path: str, mode: int) -> None:  # noqa: B027
        """Make a missing directory with these permissions at most, before files are put in it."""

    def synchronise(self, path: str, local: Path, *, inward: bool) -> bool:
        """Bring a file or a whole directory up to date, if you have a better way than one by one.

        Return False if not. No file may show until it is whole, and no link may be made.
        """
        return False

    def close(self) -> None:  # noqa: B027
        """End the connection."""

    @staticmethod
    def decoded(path: str) -> str:
        """A `path` with its percent-encoding undone."""
        return unquote(path, errors="surrogateescape")

    @staticmethod
    def draft_name(file: Path) -> str:
        """A name to put a file under until it is whole. It is the same at each try."""
        return f".besgate-{hashlib.sha256(bytes(file)).hexdigest()[:24]}.part"


class StagingProtocol(ABC):
    """One URI scheme."""

    name: str
    """The scheme, such as `sftp`."""
    credentials: Collection[str] = ()
    """The fields of `StagingCredential` that it takes, beside `user`."""

    def host(self, url: SplitResult) -> str | None:
        """The host that the site's `staging.hosts` must allow for this URI, or None if it needs
        none. For a bad URI, raise `ValueError`."""
        if not url.hostname:
            raise ValueError("it has no host")
        return url.hostname

    @abstractmethod
    def open(self, remote: Remote) -> StagingSession:
        """Connect. Import your library here: every process of the service loads this module."""


@frozen(kw_only=True)
class StageIn:
    """One source that is about to be fetched."""

    entry: Staging
    file_system: FileSystem | None
    """The file system that the entry names, if any, with its whole mount point."""
    destination: Path
    """Where the job expects the file. For an entry that is a `link`, this is the link itself."""
    in_use: Path
    """A file that exists until the job has ended."""
    local_path: Callable[[Path], Path] = Path
    """As that of `Remote`."""
    hand_over: Callable[[], None] = type(None)
    """Call it once you have made the file, if the service is to delete it as the entry asks."""
    _fetch: Callable[[bool], None] = field(alias="fetch")
    _settings: Callable[[Any], Any] = field(alias="settings")

    def fetch(self, *, overwrite: bool = False) -> None:
        """Fetch the source as the service would. `overwrite` overrules the entry's `creation`."""
        self._fetch(overwrite)

    def settings(self, kind: type[T]) -> T:
        """The plugin's `[plugins.NAME]` table. Every user can read it, so keep secrets out."""
        settings: T = self._settings(kind)
        return settings
