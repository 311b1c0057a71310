"""Who a caller is, what they may do, and their tokens."""

import enum
from datetime import datetime
from pathlib import Path

from attrs import field, frozen

from besgate.model import checks
from besgate.model.checks import doc, flag, optional
from besgate.model.codec import Duration
from besgate.model.errors import InvalidRequest

_CENTURY = 100 * 366 * 86400
_lifetime = checks.rule(lambda time: 0 < time <= _CENTURY, "must be over 0, and at most 100 years")


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _at_most(length: int) -> checks.Validator:
    return checks.rule(lambda value: len(value or ()) <= length, f"is longer than {length}")


class Permission(enum.StrEnum):
    """What an operation needs of its caller."""

    READ = "read"
    SUBMIT = "submit"
    CONTROL = "control"
    MANAGE = "manage"


class Role(enum.StrEnum):
    """A caller's standing. If a site's map gives someone several, the latest in this list wins."""

    USER = "user"
    OBSERVER = "observer"
    ADMIN = "admin"


@frozen(kw_only=True)
class CallerInfo:
    """Who a caller is, and what they may do."""

    name: str = field(metadata=doc("The user's name, which is the `owner` of their jobs."))
    role: Role
    accounts: tuple[str, ...] = field(
        metadata=doc("The Unix accounts that their jobs may run as. The first is the default.")
    )
    permissions: tuple[Permission, ...]
    templates: tuple[str, ...] = field(
        metadata=doc("If there are any, the only applications that they may run.")
    )
    token_id: str | None = field(metadata=doc("If the credential is a token, its id."))
    on_cluster: bool = flag(
        "Whether the shell that the request describes is on the cluster itself."
    )


@frozen(kw_only=True)
class Shell:
    """Where a client runs, by its own word. That gains it nothing which it could not ask for."""

    account: str
    host: str
    boot_id: str
    via: str
    """How it reaches the service: by the `network`, by a `socket`, or as its `personal` one."""


@frozen(kw_only=True)
class TokenRequest:
    """A token to issue to the caller."""

    label: str | None = optional("What it is for.", [checks.text, _at_most(200)])
    lifetime: Duration | None = optional("By default, the longest that the site allows.", _lifetime)
    read_only: bool = False
    metrics: bool = flag("It can read `/metrics`, and nothing else.")
    templates: tuple[str, ...] = field(
        default=(),
        converter=checks.as_tuple,
        validator=[checks.names, _at_most(100)],
        metadata=doc("If there are any, the only applications that it may run."),
    )

    def __attrs_post_init__(self) -> None:
        if self.metrics and self.templates:
            raise InvalidRequest("a token is for metrics or for templates, not both", ["metrics"])


@frozen(kw_only=True)
class Token:
    """A token that the service has issued."""

    id: str
    user: str
    label: str | None
    read_only: bool
    metrics: bool = False
    templates: tuple[str, ...]
    created_at: datetime
    expires_at: datetime | None
    secret: str | None = optional(
        "The token itself, which is given only when it is issued.", secret=True
    )


@frozen(kw_only=True)
class DeviceFlow:
    """How to log in through an identity provider, by OAuth's device flow (RFC 8628)."""

    name: str
    client_id: str
    scope: str
    device_authorization_endpoint: str
    token_endpoint: str
    token: str = field(metadata=doc("Which of the provider's tokens this service takes."))
