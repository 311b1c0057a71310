"""A subscription, as the service keeps it."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Any, Self

import attrs
from attrs import define, field, frozen

from besgate.model import clock
from besgate_notify.values import Subscription


@frozen(kw_only=True)
class Wish:
    """Who wants what sent where. Equal wishes are one subscription, so a repeat is harmless."""

    owner: str
    url: str
    job: int | None = None
    members: bool = False
    ends_only: bool = False
    format: str = "webhook"
    parameters: str = field(default="", repr=False)
    """A SOAP consumer's ReferenceParameters, as XML."""

    @property
    def id(self) -> str:
        return hashlib.sha256(json.dumps(attrs.astuple(self)).encode()).hexdigest()[:20]


@define(kw_only=True)
class Record:
    id: str
    wish: Wish
    account: str | None
    """The owner's first. A bar on it keeps them out of the service, and so stops deliveries."""
    service_url: str
    secret: str = field(repr=False)
    key: str | None = field(repr=False)
    """Of the request that made it."""
    created_at: float
    expires_at: float
    cursor: int
    """Every wanted event up to this number has been delivered."""
    token_id: str | None = None
    is_limited: bool = False
    """A token for templates made it. Such a token sees only its own."""
    failures: int = 0
    failing_since: float | None = None
    last_error: str | None = None
    given_up: bool = False

    @classmethod
    def from_stored(cls, data: dict[str, Any]) -> Self:
        fields: dict[str, Any] = data | {"wish": Wish(**data["wish"])}
        return cls(**fields)

    @property
    def expired(self) -> bool:
        return self.expires_at <= clock.earliest()

    def forget_failures(self) -> None:
        self.failures, self.failing_since, self.last_error, self.given_up = 0, None, None, False

    def describe(self, *, with_secret: bool = False) -> Subscription:
        return Subscription(
            id=self.id,
            owner=self.wish.owner,
            url=self.wish.url,
            format=self.wish.format,
            job=self.wish.job,
            members=self.wish.members,
            ends_only=self.wish.ends_only,
            expires_at=datetime.fromtimestamp(self.expires_at, UTC),
            failures=self.failures,
            last_error=self.last_error,
            given_up=self.given_up,
            secret=self.secret if with_secret else None,
        )
