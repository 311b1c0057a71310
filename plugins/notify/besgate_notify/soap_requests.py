"""Reading WS-BaseNotification's requests. Elements are known by their local names."""

import math
import time
from collections.abc import Collection, Iterable

from lxml import etree

from besgate.hookspecs import Element, SoapCall, add_element, invalid_element, parse_time
from besgate.model import UnsupportedFeature
from besgate_notify.messages import BES, BESGATE, WSA
from besgate_notify.records import SubscriptionSpec

_SUBSCRIBE = (
    *("ConsumerReference", "Filter", "InitialTerminationTime", "SubscriptionPolicy"),
    *("Members", "EndsOnly"),
)
_EVENTING = ("http://schemas.xmlsoap.org/ws/2004/08/eventing", "http://www.w3.org/2011/03/ws-evt")
_NIL = "{http://www.w3.org/2001/XMLSchema-instance}nil"
_MAX_PARAMETERS = 8192


def children(parent: Element, known: Collection[str]) -> dict[str, Element]:
    """By name. Any that is not known is refused, and never dropped."""
    found: dict[str, Element] = {}
    for child in parent:
        if (name := _name(child)) not in known:
            where = f"in {_name(parent)} on line {child.sourceline}"
            raise UnsupportedFeature(f"not supported: {name:.100} {where}", [name[:100]])
        if found.setdefault(name, child) is not child:
            raise invalid_element(parent, f"can have one {name} at most")
    return found


def named(elements: Iterable[Element], name: str) -> list[Element]:
    return [element for element in elements if _name(element) == name]


def text(element: Element) -> str:
    return "".join(element.itertext()).strip()


def subscribe_parts(subscribe: Element, *others: str) -> dict[str, Element]:
    if etree.QName(subscribe).namespace in _EVENTING:
        message = "WS-Eventing is not supported; use WS-BaseNotification's Subscribe"
        raise UnsupportedFeature(message, ["WS-Eventing"])
    parts = children(subscribe, (*_SUBSCRIBE, *others))
    if "ConsumerReference" not in parts:
        raise invalid_element(subscribe, "needs a ConsumerReference")
    for name in parts.keys() & {"Filter", "SubscriptionPolicy"}:
        children(parts[name], known=())
    for name in parts.keys() & {"Members", "EndsOnly", "AllActivities"}:
        if len(parts[name]) or text(parts[name]):
            raise invalid_element(parts[name], "must be empty; leave it out to say no")
    return parts


def spec(parts: dict[str, Element], owner: str, job: int | None) -> SubscriptionSpec:
    consumer = children(parts["ConsumerReference"], ("Address", "ReferenceParameters", "Metadata"))
    if "Address" not in consumer:
        raise invalid_element(parts["ConsumerReference"], "needs an Address")
    return SubscriptionSpec(
        owner=owner,
        url=text(consumer["Address"]),
        job=job,
        members="Members" in parts,
        ends_only="EndsOnly" in parts,
        format="wsn",
        parameters=_parameters(consumer.get("ReferenceParameters")),
    )


def lifetime(termination: Element | None) -> float | None:
    """In seconds. A nil time asks for no end."""
    if termination is None:
        return None
    if termination.get(_NIL, "").strip() in ("true", "1"):
        return math.inf
    return parse_time(termination).timestamp() - time.time()


def job(call: SoapCall, parts: dict[str, Element]) -> int | None:
    """What a Subscribe of its own is about. None is all of the caller's, and is never assumed."""
    if "ActivityIdentifier" in parts and "AllActivities" in parts:
        raise invalid_element(
            call.request, "can have an ActivityIdentifier or AllActivities, not both"
        )
    if "AllActivities" in parts:
        return None
    if "ActivityIdentifier" in parts:
        return call.job(parts["ActivityIdentifier"]).id
    # It was sent to the activity's reference, which WS-Addressing has made into headers.
    reference = etree.Element(f"{{{BES}}}ActivityIdentifier")
    if ids := named(call.headers, "Id"):
        add_element(
            add_element(reference, f"{{{WSA}}}ReferenceParameters"),
            f"{{{BESGATE}}}Id",
            text(ids[0]),
        )
    elif (to := named(call.headers, "To")) and "/bes/activities/" in text(to[0]):
        add_element(reference, f"{{{WSA}}}Address", text(to[0]))
    else:
        problem = "needs an activity's reference in the headers, or an ActivityIdentifier"
        raise invalid_element(call.request, f"{problem}, or AllActivities")
    return call.job(reference).id


def _parameters(parameters: Element | None) -> str:
    if parameters is None:
        return ""
    for parameter in parameters:
        if etree.QName(parameter).namespace in (None, WSA):
            raise invalid_element(
                parameter, "becomes a SOAP header, and needs a namespace of its own"
            )
    written = etree.tostring(parameters, encoding="unicode", with_tail=False)
    if len(written) > _MAX_PARAMETERS:
        raise invalid_element(parameters, f"is longer than {_MAX_PARAMETERS} characters")
    return written


def _name(element: Element) -> str:
    return etree.QName(element).localname
