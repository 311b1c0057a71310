"""WS-BaseNotification: Subscribe, alone or inside CreateActivity, Renew and Unsubscribe."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

import attrs
from lxml import etree

from besgate.hookspecs import (
    ActivityOption,
    Element,
    SoapCall,
    SoapFault,
    SoapOperation,
    add_element,
    invalid_element,
)
from besgate.model import JobInfo, Permission
from besgate_notify import soap_requests as read
from besgate_notify.messages import BES, WSNT, WSNT_ACTIONS, add_subscription_reference, timestamp
from besgate_notify.records import SubscriptionRecord
from besgate_notify.subscriptions import SubscriptionOperations, UnknownSubscription

_BASE_FAULTS = "http://docs.oasis-open.org/wsrf/bf-2"
_UNKNOWN = "{http://docs.oasis-open.org/wsrf/r-2}ResourceUnknownFault"


class Producer:
    def __init__(self, subscriptions: SubscriptionOperations) -> None:
        self._subscriptions = subscriptions

    def operations(self) -> list[SoapOperation | ActivityOption]:
        own = (
            ("NotificationProducer", "Subscribe", self._subscribe, Permission.SUBMIT),
            ("SubscriptionManager", "Renew", self._renew, Permission.SUBMIT),
            ("SubscriptionManager", "Unsubscribe", self._unsubscribe, Permission.CONTROL),
        )
        return [
            ActivityOption(name="Subscribe", prepare=self._prepare),
            *(
                SoapOperation(
                    namespace=WSNT,
                    name=f"wsnt:{name}",
                    action_prefix=f"{WSNT_ACTIONS}/{port_type}",
                    handler=handler,
                    permission=permission,
                )
                for port_type, name, handler, permission in own
            ),
        ]

    def _prepare(self, subscribe: Element, call: SoapCall) -> Callable[[JobInfo], Awaitable[None]]:
        """Whatever can be refused is refused here, while there is no job yet."""
        options = [*call.request, *call.request.iterfind(f"{{{BES}}}ActivityDocument/*")]
        if len(read.named(options, "Subscribe")) > 1:
            raise invalid_element(call.request, "can have one Subscribe at most")
        key = next(map(read.text, read.named(options, "IdempotentActivityID")), None)
        parts = read.subscribe_parts(subscribe)
        self._subscriptions.check_ahead(spec := read.spec(parts, call.caller.name, None), key)
        expires_at = self._expiry(parts, "InitialTerminationTime")

        async def subscribe_to(job: JobInfo) -> None:
            complete = attrs.evolve(spec, job=job.id)
            # Requests that passed the limit side by side have their jobs now, and should not fail.
            self._subscriptions.check(complete, slack=2)
            await self._subscriptions.add(call.caller, complete, expires_at, key, call.url)

        return subscribe_to

    async def _subscribe(self, call: SoapCall) -> None:
        parts = read.subscribe_parts(call.request, "ActivityIdentifier", "AllActivities")
        self._subscriptions.check(spec := read.spec(parts, call.caller.name, read.job(call, parts)))
        expires_at = self._expiry(parts, "InitialTerminationTime")
        record, _ = await self._subscriptions.add(call.caller, spec, expires_at, None, call.url)
        add_subscription_reference(call.response, record)
        add_element(call.response, f"{{{WSNT}}}CurrentTime", _now())
        _add_termination_time(call.response, record)

    async def _renew(self, call: SoapCall) -> None:
        parts = read.children(call.request, ("TerminationTime", "SubscriptionId"))
        if "TerminationTime" not in parts:
            raise invalid_element(call.request, "needs a TerminationTime")
        record = self._addressed(call)
        record = await self._subscriptions.renew(record, self._expiry(parts, "TerminationTime"))
        _add_termination_time(call.response, record)
        add_element(call.response, f"{{{WSNT}}}CurrentTime", _now())

    async def _unsubscribe(self, call: SoapCall) -> None:
        read.children(call.request, ("SubscriptionId",))
        await self._subscriptions.remove(self._addressed(call))

    def _expiry(self, parts: dict[str, Element], name: str) -> float:
        return self._subscriptions.expiry(read.lifetime(parts.get(name)), name)

    def _addressed(self, call: SoapCall) -> SubscriptionRecord:
        if not (ids := read.named([*call.headers, *call.request], "SubscriptionId")):
            raise invalid_element(
                call.request, "needs a SubscriptionId, in the headers or as its child"
            )
        try:
            return self._subscriptions.get(call.caller, read.text(ids[0]))
        except UnknownSubscription as error:
            add_element(detail := etree.Element(_UNKNOWN), f"{{{_BASE_FAULTS}}}Timestamp", _now())
            raise SoapFault(str(error), detail) from None


def _now() -> str:
    return timestamp(datetime.now(UTC))


def _add_termination_time(response: Element, record: SubscriptionRecord) -> None:
    add_element(response, f"{{{WSNT}}}TerminationTime", timestamp(record.describe().expires_at))
