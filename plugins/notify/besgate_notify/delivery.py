"""Delivery: a task for each subscription, on the one replica that delivers. It sends the events one
after another, and tries each until it is taken.

Requests make, renew and remove records. The tasks work on copies, and only their progress is
written back, so neither undoes the other's change.
"""

import asyncio
import contextlib
import copy
import logging
import random
import ssl
import time
from collections.abc import Callable, Coroutine
from typing import Any

import attrs
from attrs import define

from besgate.hookspecs import Context
from besgate.model import BesgateError, Event, ServiceUnavailable, clock
from besgate_notify import messages
from besgate_notify.posting import Undelivered, post
from besgate_notify.records import SubscriptionRecord, SubscriptionRecords
from besgate_notify.settings import NotifySettings

log = logging.getLogger(__name__)

_OUTAGE_SECONDS = 1
_SAVE_SECONDS = 1
"""Each write is an fsync, so cursors are saved this often, and not after each event."""


class EventSender:
    """It changes records in memory only, and so never waits for the disk."""

    def __init__(
        self, context: Context, settings: NotifySettings, tls: ssl.SSLContext, substates: str
    ) -> None:
        self._context, self._settings = context, settings
        self._tls, self._substates = tls, substates

    async def serve(self, record: SubscriptionRecord) -> None:
        """Returns once the job's end is delivered, or the subscription is given up or expired."""
        while not (record.given_up or record.expired):
            try:
                await self._follow(record)
                return
            except ServiceUnavailable:  # our own trouble, which is not to count against it
                await asyncio.sleep(_OUTAGE_SECONDS)
            except Exception:
                log.exception("subscription %s cannot be served", record.id)
                failure = Undelivered("the service failed unexpectedly; its log has the cause")
                await self._back_off(record, failure)

    async def _follow(self, record: SubscriptionRecord) -> None:
        spec = record.spec
        # Whether the owner may see a named job was settled when they subscribed.
        owner, jobs = (spec.owner, []) if spec.job is None else (None, [spec.job])
        events = self._context.events(record.cursor, owner=owner, jobs=jobs, members=spec.members)
        async for event in events:
            if (event.outcome or not spec.ends_only) and not await self._deliver(record, event):
                return
            record.cursor = event.number

    async def _deliver(self, record: SubscriptionRecord, event: Event) -> bool:
        while not (record.given_up or record.expired):
            try:
                await self._attempt(record, event)
            except Undelivered as failure:
                await self._back_off(record, failure)
            else:
                record.forget_failures()
                return True
        return False

    async def _attempt(self, record: SubscriptionRecord, event: Event) -> None:
        if any(map(self._context.is_barred, filter(None, (record.spec.owner, record.account)))):
            raise Undelivered("an administrator has barred its owner")
        try:
            destination = self._settings.destination(record.spec.url)
        except BesgateError as refusal:
            raise Undelivered(str(refusal)) from None
        if record.spec.format == "wsn":
            headers, body = messages.notify(record, event, self._substates)
        else:
            headers, body = messages.webhook(record, event)
        await post(
            destination, headers, body, self._tls, self._settings.timeout, self._settings.hosts
        )

    async def _back_off(self, record: SubscriptionRecord, failure: Undelivered) -> None:
        settings, now = self._settings, clock.earliest()
        record.failures, record.last_error = record.failures + 1, str(failure)
        record.failing_since = record.failing_since or clock.latest()
        if failure.final or now - record.failing_since >= settings.give_up_after:
            record.given_up = True
            log.warning(
                "giving up subscription %s of %r: %s", record.id, record.spec.owner, failure
            )
            return
        doubled = settings.first_pause * 2 ** min(record.failures - 1, 40)
        # The jitter keeps subscriptions that failed together from coming back together.
        pause = min(doubled, settings.max_pause) * random.uniform(0.75, 1)
        await asyncio.sleep(max(pause, min(failure.retry_after, settings.max_pause)))


@define
class _Delivery:
    own: SubscriptionRecord
    task: asyncio.Task[None]

    def serves(self, stored: SubscriptionRecord) -> bool:
        """One that was removed and asked for again has the same id, and another secret."""
        return stored.secret == self.own.secret

    def progress(self, stored: SubscriptionRecord | None) -> SubscriptionRecord | None:
        if not (stored and self.serves(stored)):
            return stored
        has_returned = self.task.done() and not self.task.cancelled()
        if has_returned and not (self.own.given_up or self.own.expired):
            return None  # its job's end is delivered. One given up stays, so its owner can see why
        return attrs.evolve(self.own, expires_at=stored.expires_at)


class Deliveries:
    def __init__(
        self, context: Context, serve: Callable[[SubscriptionRecord], Coroutine[Any, Any, None]]
    ) -> None:
        self._context, self._serve, self._records = context, serve, SubscriptionRecords(context)
        self._deliveries: dict[str, _Delivery] = {}

    async def run(self) -> None:
        save_at, is_failing = 0.0, False
        try:
            while True:
                try:
                    stored = self._context.records()
                    self._match_records()
                    if time.monotonic() >= save_at:
                        save_at = time.monotonic() + _SAVE_SECONDS
                        await self._save()
                        is_failing = False
                except ServiceUnavailable as error:  # a full disk must not end the deliveries
                    if not is_failing:
                        log.error("cannot save the subscriptions: %s", error)
                    is_failing = True
                    await asyncio.sleep(_SAVE_SECONDS)
                    continue
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(save_at - time.monotonic() if stored else None):
                        await self._context.changed(stored)
        finally:
            for each in self._deliveries.values():
                each.task.cancel()
            try:
                with contextlib.suppress(ServiceUnavailable):  # whoever is next then repeats some
                    await self._save()
            finally:
                self._deliveries.clear()

    def _match_records(self) -> None:
        records = self._records.by_id
        for key, each in list(self._deliveries.items()):
            if key in records and each.serves(records[key]):
                each.own.expires_at = records[key].expires_at
            else:
                self._deliveries.pop(key).task.cancel()
        for key in records.keys() - self._deliveries.keys():
            if not (records[key].given_up or records[key].expired):
                own = copy.copy(records[key])
                self._deliveries[key] = _Delivery(own, asyncio.create_task(self._serve(own)))

    async def _save(self) -> None:
        records = self._records.by_id
        for key, each in list(self._deliveries.items()):
            is_over = each.task.done()
            if is_over or each.own != records.get(key):
                await self._records.change(key, each.progress)
            if is_over:
                del self._deliveries[key]
        for key in [key for key, record in records.items() if record.expired]:
            await self._records.change(key, lambda now: None if now and now.expired else now)
