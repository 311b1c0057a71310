"""A subscription as the service stores it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, Self

import attrs
from attrs import define, field, frozen

from besgate.hookspecs import Context
from besgate.model import clock
from besgate_notify.values import Subscription

_STORED_SPEC = "wish"  # the key that stored records have


@frozen(kw_only=True)
class SubscriptionSpec:
    """Who wants what sent where. Equal specs are one subscription, so a repeat is harmless."""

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
class SubscriptionRecord:
    id: str
    spec: SubscriptionSpec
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
        fields = dict(data)
        return cls(spec=SubscriptionSpec(**fields.pop(_STORED_SPEC)), **fields)

    def stored(self) -> dict[str, Any]:
        fields = attrs.asdict(self)
        fields[_STORED_SPEC] = fields.pop("spec")
        return fields

    @property
    def expired(self) -> bool:
        return self.expires_at <= clock.earliest()

    def forget_failures(self) -> None:
        self.failures, self.failing_since, self.last_error, self.given_up = 0, None, None, False

    def describe(self, *, with_secret: bool = False) -> Subscription:
        return Subscription(
            id=self.id,
            owner=self.spec.owner,
            url=self.spec.url,
            format=self.spec.format,
            job=self.spec.job,
            members=self.spec.members,
            ends_only=self.spec.ends_only,
            expires_at=datetime.fromtimestamp(self.expires_at, UTC),
            failures=self.failures,
            last_error=self.last_error,
            given_up=self.given_up,
            secret=self.secret if with_secret else None,
        )


class SubscriptionRecords:
    """The stored records, which all replicas share."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._stored: Mapping[str, Any] = {}
        self._records: Mapping[str, SubscriptionRecord] = {}

    @property
    def by_id(self) -> Mapping[str, SubscriptionRecord]:
        """As they are now. They are for reading: see `change`."""
        if (stored := self._context.records()) is not self._stored:
            self._records = {
                key: self._records[key]
                if self._stored.get(key) == data
                else SubscriptionRecord.from_stored(data)
                for key, data in stored.items()
            }
            self._stored = stored
        return self._records

    async def change(
        self, key: str, how: Callable[[SubscriptionRecord | None], SubscriptionRecord | None]
    ) -> None:
        """None is no record. `how` is asked again if another has changed it meanwhile."""
        while True:
            old = self._context.records().get(key)
            record = how(old and SubscriptionRecord.from_stored(old))
            new = record and record.stored()
            if new == old or await self._context.swap(key, old, new, secret=True):
                return
