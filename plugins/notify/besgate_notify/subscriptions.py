"""The subscriptions: who may have and see which."""

from collections.abc import Callable

import attrs

from besgate.hookspecs import Context
from besgate.model import (
    CallerInfo,
    InvalidRequest,
    NotAuthorized,
    OverLimit,
    Permission,
    Role,
    UnknownJob,
    clock,
)
from besgate_notify.records import SubscriptionRecord, SubscriptionRecords, SubscriptionSpec
from besgate_notify.settings import NotifySettings
from besgate_notify.signatures import new_secret


class UnknownSubscription(UnknownJob):
    code = "unknown-subscription"


class SubscriptionOperations:
    """Its methods are for after `open`, which the service calls before the first request."""

    def __init__(self, settings: NotifySettings) -> None:
        self._settings = settings

    def open(self, context: Context) -> None:
        self._context, self._records = context, SubscriptionRecords(context)

    def visible_to(self, caller: CallerInfo) -> list[SubscriptionRecord]:
        records = (record for record in self._records.by_id.values() if _may_see(caller, record))
        return sorted(records, key=lambda record: record.created_at)

    def get(self, caller: CallerInfo, subscription_id: str) -> SubscriptionRecord:
        if (record := self._records.by_id.get(subscription_id)) and _may_see(caller, record):
            return record
        message = f"you have no subscription {subscription_id!r:.80}; it may have ended"
        raise UnknownSubscription(message)

    def expiry(self, lifetime: float | None, name: str) -> float:
        """`name` is what the request calls the lifetime."""
        longest = self._settings.max_lifetime
        if lifetime is not None and not 0 < lifetime <= longest:
            message = f"{name} must end in the future, and within this site's {longest:.0f} s"
            raise InvalidRequest(message, [name])
        return clock.latest() + (lifetime or longest)

    def check(self, spec: SubscriptionSpec, *, slack: int = 1) -> None:
        """Raises if the subscription would be refused."""
        self._check(spec, lambda record: record.spec == spec, slack)

    def check_ahead(self, spec: SubscriptionSpec, key: str | None) -> None:
        """The same, for a job that is yet to be made. Only its key can tell a repeat."""

        def is_repeat_of(record: SubscriptionRecord) -> bool:
            return bool(key) and key == record.key and attrs.evolve(record.spec, job=None) == spec

        self._check(spec, is_repeat_of, slack=1)

    def _check(
        self, spec: SubscriptionSpec, is_repeat_of: Callable[[SubscriptionRecord], bool], slack: int
    ) -> None:
        self._settings.destination(spec.url)
        own = [
            r for r in self._records.by_id.values() if r.spec.owner == spec.owner and not r.expired
        ]
        limit = self._settings.max_per_user
        if len(own) >= limit * slack and not any(map(is_repeat_of, own)):
            message = f"this site allows {limit} subscriptions for each user; remove one of yours"
            raise OverLimit(message, retry_after=60)

    async def add(
        self,
        caller: CallerInfo,
        spec: SubscriptionSpec,
        expires_at: float,
        key: str | None,
        service_url: str = "",
    ) -> tuple[SubscriptionRecord, bool]:
        """Makes or renews a checked subscription, and says whether this request made it."""
        if caller.templates and spec.job is None:
            raise NotAuthorized("this token can run only templates, and subscribe to single jobs")
        record = new = SubscriptionRecord(
            id=spec.id,
            spec=spec,
            account=next(iter(caller.accounts), None),
            service_url=service_url,
            secret=new_secret(),
            key=key,
            is_limited=bool(caller.templates),
            token_id=caller.token_id,
            created_at=clock.latest(),
            expires_at=expires_at,
            cursor=self._context.last_event() if spec.job is None else 0,
        )

        def add_or_renew(stored: SubscriptionRecord | None) -> SubscriptionRecord:
            nonlocal record
            record = _renewed(stored, expires_at) if stored and not stored.expired else new
            return record

        await self._records.change(spec.id, add_or_renew)
        return record, record is new or (key is not None and key == record.key)

    async def renew(self, record: SubscriptionRecord, expires_at: float) -> SubscriptionRecord:
        await self._records.change(
            record.id, lambda stored: stored and _renewed(stored, expires_at)
        )
        return _renewed(record, expires_at)

    async def remove(self, record: SubscriptionRecord) -> None:
        await self._records.change(record.id, lambda _: None)

    async def remove_all(self, is_theirs: Callable[[str], bool]) -> None:
        for record in self._records.by_id.values():
            if is_theirs(record.spec.owner) or is_theirs(record.account or ""):
                await self.remove(record)


def _renewed(record: SubscriptionRecord, expires_at: float) -> SubscriptionRecord:
    """One that was given up goes on from where it stopped."""
    record = attrs.evolve(record, expires_at=expires_at)
    if record.given_up:
        record.forget_failures()
    return record


def _may_see(caller: CallerInfo, record: SubscriptionRecord) -> bool:
    """A URL can hold a secret of its own, which is not for a limited token to read."""
    is_its_own = record.is_limited and record.token_id in (None, caller.token_id)
    if Permission.SUBMIT not in caller.permissions or (caller.templates and not is_its_own):
        return False
    return not record.expired and (caller.role is Role.ADMIN or caller.name == record.spec.owner)
