"""The backend's table."""

import contextlib
import hashlib
import ipaddress
import socket
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

from attrs import field, frozen
from attrs.validators import gt

from besgate.backend import Settings


@frozen(kw_only=True)
class RemoteCredential:
    """One of the site's, for the far side. Its files are read at each use."""

    owners: tuple[str, ...] = ("*",)
    """Whose jobs go under it, as shell patterns."""
    user: str | None = None
    """The name that goes with the password."""
    secret_file: Path | None = None
    """The user's password, or with no user a bearer token."""
    certificate: Path | None = None
    """A client certificate, as PEM."""
    key: Path | None = None
    """Its private key, unless that is in the same file."""
    on_behalf: bool = False
    """To a besgate that takes this credential for a portal's: say whose job it is."""

    def __attrs_post_init__(self) -> None:
        if not (self.secret_file or self.certificate):
            raise ValueError("a credential needs a secret_file or a certificate")
        if (self.user and not self.secret_file) or (self.key and not self.certificate):
            raise ValueError("a user needs a secret_file, and a key a certificate")
        for path in filter(None, (self.secret_file, self.certificate, self.key)):
            if not path.is_absolute():
                raise ValueError(f"{path} must be an absolute path")


@frozen(kw_only=True)
class BesSettings(Settings):
    url: str = ""
    """The far side's BES-Factory port. It must be https, except on loopback."""
    besgate: bool = False
    """Whether the far side is a besgate. Its REST interface is then used."""
    ca: Path | None = None
    """The authorities to trust, in place of the system's."""
    credentials: tuple[RemoteCredential, ...] = ()
    """A job goes under the first that has its owner. The very first reads the attributes too."""
    same_paths: bool = False
    """Whether a path means the same there as here. If not, a job with absolute paths or `file:`
    staging goes there only if it names the backend, or there is no other."""
    batch_size: int = field(default=200, validator=gt(0))
    """The most jobs that one request asks about."""

    def __attrs_post_init__(self) -> None:
        url = urlsplit(self.url)
        if url.scheme not in ("http", "https") or not url.hostname or url.username or url.port == 0:
            raise ValueError("url must have the form https://HOST[:PORT]/PATH")
        if url.scheme == "http" and not _is_loopback(url.hostname):
            raise ValueError("url needs https, or the credentials would cross the network in clear")
        if self.besgate and not self.url.endswith("/bes"):
            raise ValueError("a besgate's url ends in /bes")
        if not self.credentials:
            raise ValueError("it needs at least one table of credentials")
        if not self.besgate and any(each.on_behalf for each in self.credentials):
            raise ValueError("on_behalf needs besgate = true")

    def credential_of(self, owner: str) -> RemoteCredential | None:
        own = (c for c in self.credentials if any(fnmatchcase(owner, each) for each in c.owners))
        return next(own, None)

    @property
    def hop(self) -> str:
        """The annotation of every job that has gone this way. One that comes again is in a loop."""
        way = f"{socket.gethostname()} {self.url}"
        return f"besgate-via:{hashlib.sha256(way.encode()).hexdigest()[:16]}"


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
