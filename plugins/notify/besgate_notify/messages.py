"""What is sent for an event: a signed webhook, or a wsnt:Notify."""

import json
from datetime import datetime

import attrs
from lxml import etree

from besgate.hookspecs import Element, add_element
from besgate.model import Event, printable
from besgate_notify.records import SubscriptionRecord
from besgate_notify.signatures import sign

SOAP = "http://schemas.xmlsoap.org/soap/envelope/"
WSA = "http://www.w3.org/2005/08/addressing"
WSNT = "http://docs.oasis-open.org/wsn/b-2"
WSNT_ACTIONS = "http://docs.oasis-open.org/wsn/bw-2"
BES = "http://schemas.ggf.org/bes/2006/08/bes-factory"
BESGATE = "urn:besgate:bes:1"
NOTIFY = "urn:besgate:notify:1"

_PREFIXES = {"soap": SOAP, "wsa": WSA, "wsnt": WSNT, "bes": BES, "besgate": BESGATE}
_ACTION = f"{WSNT_ACTIONS}/NotificationConsumer/Notify"

Message = tuple[dict[str, str], bytes]
"""Headers and a body."""


def webhook(record: SubscriptionRecord, event: Event) -> Message:
    payload = {
        "type": "job.ended" if event.outcome else "job.changed",
        "timestamp": event.at,
        "subscription": record.id,
        "data": attrs.asdict(event),
    }
    body = json.dumps(payload, default=timestamp).encode()
    signed = sign(record.secret, _message_id(record, event), body)
    return {"Content-Type": "application/json", **signed}, body


def notify(record: SubscriptionRecord, event: Event, substates: str) -> Message:
    """`substates` is the namespace of the site's state model."""
    envelope = etree.Element(f"{{{SOAP}}}Envelope", nsmap=_PREFIXES | {"notify": NOTIFY})
    header = add_element(envelope, f"{{{SOAP}}}Header")
    add_element(header, f"{{{WSA}}}To", record.spec.url)
    add_element(header, f"{{{WSA}}}Action", _ACTION)
    add_element(header, f"{{{WSA}}}MessageID", f"{NOTIFY}:{_message_id(record, event)}")
    if record.spec.parameters:
        for parameter in list(etree.fromstring(record.spec.parameters)):
            parameter.set(f"{{{WSA}}}IsReferenceParameter", "true")
            header.append(parameter)

    content = add_element(add_element(envelope, f"{{{SOAP}}}Body"), f"{{{WSNT}}}Notify")
    message = add_element(content, f"{{{WSNT}}}NotificationMessage")
    add_subscription_reference(message, record)
    address = f"{record.service_url}/bes/activities/{event.job}"
    _add_reference(message, "ProducerReference", address, f"{{{BESGATE}}}Id", event.job)
    _add_status(add_element(message, f"{{{WSNT}}}Message"), event, substates)
    add_element(content, f"{{{NOTIFY}}}Event", number=str(event.number), at=timestamp(event.at))
    headers = {"Content-Type": "text/xml; charset=utf-8", "SOAPAction": f'"{_ACTION}"'}
    return headers, etree.tostring(envelope, encoding="utf-8", xml_declaration=True)


def add_subscription_reference(parent: Element, record: SubscriptionRecord) -> None:
    address, parameter = f"{record.service_url}/bes", f"{{{NOTIFY}}}SubscriptionId"
    _add_reference(parent, "SubscriptionReference", address, parameter, record.id)


def timestamp(moment: datetime) -> str:
    """As the REST API writes one."""
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _message_id(record: SubscriptionRecord, event: Event) -> str:
    return f"{record.id}-{event.number}"


def _add_reference(parent: Element, name: str, address: str, parameter: str, value: object) -> None:
    reference = add_element(parent, f"{{{WSNT}}}{name}")
    add_element(reference, f"{{{WSA}}}Address", address)
    add_element(add_element(reference, f"{{{WSA}}}ReferenceParameters"), parameter, value)


def _add_status(parent: Element, event: Event, substates: str) -> None:
    status = add_element(parent, f"{{{BES}}}ActivityStatus", state=event.state.value)
    if event.substate:
        add_element(status, f"{{{substates}}}{event.substate}")
    details = {"ExitCode": event.exit_code, "Outcome": event.outcome, "Reason": event.reason}
    for name, value in details.items():
        if value is not None:
            add_element(status, f"{{{BESGATE}}}{name}", printable(str(value)))
