"""Delivery: a subscription's events one after another, each tried until it is taken."""

import asyncio
import logging
import random
import ssl

from besgate.hookspecs import Context
from besgate.model import BesgateError, Event, ServiceUnavailable, clock
from besgate_notify import messages
from besgate_notify.posting import Undelivered, post
from besgate_notify.records import Record
from besgate_notify.settings import Settings

log = logging.getLogger(__name__)

_OUTAGE_SECONDS = 1


class Courier:
    """It changes records in memory only, and so never waits for the disk."""

    def __init__(
        self, context: Context, settings: Settings, tls: ssl.SSLContext, substates: str
    ) -> None:
        self._context, self._settings = context, settings
        self._tls, self._substates = tls, substates

    async def serve(self, record: Record) -> None:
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

    async def _follow(self, record: Record) -> None:
        wish = record.wish
        # Whether the owner may see a named job was settled when they subscribed.
        owner, jobs = (wish.owner, []) if wish.job is None else (None, [wish.job])
        events = self._context.events(record.cursor, owner=owner, jobs=jobs, members=wish.members)
        async for event in events:
            if (event.outcome or not wish.ends_only) and not await self._deliver(record, event):
                return
            record.cursor = event.number

    async def _deliver(self, record: Record, event: Event) -> bool:
        while not (record.given_up or record.expired):
            try:
                await self._attempt(record, event)
            except Undelivered as failure:
                await self._back_off(record, failure)
            else:
                record.forget_failures()
                return True
        return False

    async def _attempt(self, record: Record, event: Event) -> None:
        if any(map(self._context.is_barred, filter(None, (record.wish.owner, record.account)))):
            raise Undelivered("an administrator has barred its owner")
        try:
            destination = self._settings.destination(record.wish.url)
        except BesgateError as refusal:
            raise Undelivered(str(refusal)) from None
        if record.wish.format == "wsn":
            headers, body = messages.notify(record, event, self._substates)
        else:
            headers, body = messages.webhook(record, event)
        await post(
            destination, headers, body, self._tls, self._settings.timeout, self._settings.hosts
        )

    async def _back_off(self, record: Record, failure: Undelivered) -> None:
        settings, now = self._settings, clock.earliest()
        record.failures, record.last_error = record.failures + 1, str(failure)
        record.failing_since = record.failing_since or clock.latest()
        if failure.final or now - record.failing_since >= settings.give_up_after:
            record.given_up = True
            log.warning(
                "giving up subscription %s of %r: %s", record.id, record.wish.owner, failure
            )
            return
        doubled = settings.first_pause * 2 ** min(record.failures - 1, 40)
        # The jitter keeps subscriptions that failed together from coming back together.
        pause = min(doubled, settings.max_pause) * random.uniform(0.75, 1)
        await asyncio.sleep(max(pause, min(failure.retry_after, settings.max_pause)))
