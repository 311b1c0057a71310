"""Files that are copied before and after a job, and JSDL's named file systems that they are on."""

import enum
import re
from typing import Any
from urllib.parse import urlsplit

import attrs
from attrs import field, frozen

from besgate.model import checks
from besgate.model.checks import doc, flag, optional
from besgate.model.errors import InvalidRequest

CREDENTIAL_KINDS = ("password", "token", "private_key", "host_key", "proxy")
_KINDS = ("normal", "temporary", "spool")


class Creation(enum.StrEnum):
    """What a transfer does where a file exists already. The values are JSDL's."""

    OVERWRITE = "overwrite"
    DONT_OVERWRITE = "dontOverwrite"
    APPEND = "append"


def _secret(text: str) -> Any:
    return optional(text, checks.text, secret=True)


@frozen(kw_only=True)
class StagingCredential:
    """What the service logs in with for one transfer. No reply ever shows it."""

    user: str | None = _secret("A user name, or an access key's id.")
    password: str | None = _secret("A password, a secret access key, or a key's passphrase.")
    token: str | None = _secret("A bearer token, or a session token.")
    private_key: str | None = _secret("An SSH private key.")
    host_key: str | None = _secret("The server's SSH public key, as `TYPE BASE64`.")
    proxy: str | None = _secret("An X.509 proxy certificate with its key, in PEM.")

    @property
    def kinds(self) -> list[str]:
        """The names of the fields that are set, other than `user`."""
        return [kind for kind in CREDENTIAL_KINDS if getattr(self, kind)]


def check_relative(name: str) -> str:
    """A file's name within a job's directory or file system."""
    if not name or name.startswith("/") or ".." in name.split("/") or "\0" in name:
        raise InvalidRequest(f"{name!r:.200} must be a relative path with no `..`", ["file"])
    return name


def _relative(_: object, __: object, name: str) -> None:
    check_relative(name)


RELATIVE_FILE: list[checks.Validator] = [checks.required, checks.text, _relative]


def _uri(instance: object, member: "attrs.Attribute[str | None]", uri: str | None) -> None:
    """It may hold a password, so no message repeats it."""
    checks.text(instance, member, uri)
    if uri is None:
        return
    try:
        parts = urlsplit(uri)
        sound = bool(parts.scheme) and parts.port != 0 and not re.search(r'[<>"\t\r\n]', uri)
    except ValueError:
        sound = False
    if not sound:
        raise checks.invalid(member, "is not a URI with a scheme; write odd characters as %XX")
    if (":" in parts.netloc and "@" not in parts.netloc and "@" in uri) or "#" in uri:
        raise checks.invalid(member, "is ambiguous: write @ / ? # in a password or path as %XX")


def without_secrets(uri: str) -> str:
    """The URI with no login or query: a user name can be a token, and a query a signature."""
    head = uri.partition("?")[0]
    return re.sub(r"(?<=://)[^/]*@", "", head, count=1)


@frozen(kw_only=True)
class Staging:
    """A file or directory to copy in before the job, or out after it, or both."""

    file: str = field(
        kw_only=False,
        validator=RELATIVE_FILE,
        metadata=doc("A path in the working directory, or in the `file_system`."),
    )
    source: str | None = optional("The URI to copy it from, before the job.", _uri, secret=True)
    target: str | None = optional("The URI to copy it to, after the job.", _uri, secret=True)
    file_system: str | None = field(default=None, validator=checks.names)
    creation: Creation = field(
        default=Creation.OVERWRITE,
        converter=Creation,
        metadata=doc("What to do where a file is there already."),
    )
    delete: bool = flag("Remove it once the job has ended.")
    credential: StagingCredential | None = None
    link: bool = flag("Make a symbolic link to a `file:` source, and no copy.")

    def __attrs_post_init__(self) -> None:
        if (self.delete or self.link) and set(self.file.split("/")) <= {"", "."}:
            fate = "deleted" if self.delete else "replaced by a link"
            raise InvalidRequest(
                f"a whole file system or working directory is not {fate}", ["file"]
            )
        if self.link and urlsplit(self.source or "").scheme != "file":
            raise InvalidRequest(f"to be a link, {self.file} needs a file: source", ["link"])
        if self.link and (self.target or self.creation is Creation.APPEND):
            raise InvalidRequest(f"as a link, {self.file} takes no target and no append", ["link"])


def redacted(entry: Staging) -> Staging:
    """The entry as it may be stored, shown and logged."""
    source, target = (uri and without_secrets(uri) for uri in (entry.source, entry.target))
    if (source, target, None) == (entry.source, entry.target, entry.credential):
        return entry
    return attrs.evolve(entry, source=source, target=target, credential=None)


@frozen(kw_only=True)
class FileSystem:
    """A place that a job knows by name, and that the service finds for it."""

    name: str = field(
        kw_only=False,
        validator=[checks.required, checks.names],
        metadata=doc("HOME, ROOT, TMP, SCRATCH, or one of the site's."),
    )
    kind: str | None = optional(f"One of {', '.join(_KINDS)}.")
    unique_id: str | None = optional(
        "For SCRATCH: all your jobs with this id get the same directory.", checks.names
    )
    mount_point: str | None = optional(
        "Filled in by the service. A relative one is in the job's own directory.", checks.filled
    )

    def __attrs_post_init__(self) -> None:
        if self.kind not in (None, *_KINDS):
            message = f"a file system's kind is one of {', '.join(_KINDS)}, not {self.kind!r:.40}"
            raise InvalidRequest(message, ["file_systems"])
        if self.unique_id and self.name != "SCRATCH":
            raise InvalidRequest(f"{self.name} cannot have a unique id", ["file_systems"])
