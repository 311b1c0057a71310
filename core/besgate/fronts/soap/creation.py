"""Creating activities, one or many, with what BES's extensions put beside their JSDL."""

from collections.abc import Iterable, Mapping
from functools import partial

import attrs

from besgate.fronts.soap.activities import (
    add_reference,
    unsupported,
)
from besgate.fronts.soap.faults import add_activity_fault
from besgate.fronts.soap.names import BES, BESGATE
from besgate.hookspecs import ActivityOption, SoapCall
from besgate.jsdl import Reading, xml
from besgate.jsdl.xml import Element, add

# No known client shows which name to expect, so each that WS-ResourceLifetime has is accepted.
_TERMINATION = (
    *("TerminationTime", "InitialTerminationTime"),
    *("RequestedTerminationTime", "RequestedLifetimeDuration"),
)


async def create_activity(known: Mapping[str, ActivityOption], call: SoapCall) -> None:
    request = call.request
    documents = request.findall(BES.ActivityDocument)
    if len(documents) != 1:
        raise xml.invalid(request, f"needs one ActivityDocument in namespace {BES.uri}")
    parts = [
        p for p in (*xml.children(documents[0]), *xml.children(request)) if p is not documents[0]
    ]
    key, parts = _take_key(documents[0], parts)
    options = [part for part in parts if xml.local_name(part) in known]
    reading = _read(call, documents[0], [part for part in parts if part not in options])
    follow_ups = [known[xml.local_name(part)].prepare(part, call) for part in options]
    job = await call.session.submit(reading, key=key)
    add_reference(call.response, BES.ActivityIdentifier, call.url, job.id)
    for follow_up in follow_ups:
        await follow_up(job)


async def create_activities(call: SoapCall) -> None:
    key, documents = _take_key(call.request, xml.children(call.request))
    for document in documents:
        if document.tag != BES.ActivityDocument:
            raise unsupported(document)
    readers = [partial(_read, call, document, list(document)) for document in documents]
    for result in await call.session.submit_all(readers, key=key):
        response = add(call.response, BESGATE.Response)
        if result.error:
            add_activity_fault(response, result.error.exception)
        else:
            add_reference(response, BESGATE.ActivityIdentifier, call.url, result.id or "")


def _take_key(parent: Element, parts: Iterable[Element]) -> tuple[str | None, list[Element]]:
    """The idempotency key, and the other parts."""
    keys, others = set(), []
    for part in parts:
        match xml.local_name(part):
            case "IdempotentActivityID":
                # GFD.108 may make this an endpoint reference, whose text is then its address.
                keys.add("".join(part.itertext()).strip())
            case "IdempotentActivityIDLifetime":
                pass  # a key lasts as long as its job, which no client can tell from longer
            case _:
                others.append(part)
    if len(keys) > 1:
        raise xml.invalid(parent, "can have one IdempotentActivityID at most")
    return min(keys, default=None), others


def _read(call: SoapCall, document: Element, parts: Iterable[Element]) -> Reading:
    definitions, times = [], []
    for part in parts:
        if (name := xml.local_name(part)) == "JobDefinition":
            definitions.append(part)
        elif name not in _TERMINATION:
            raise unsupported(part)
        elif not xml.boolean(part, xml.attribute(part, "nil") or "false"):
            times.append(xml.moment(part))
    if len(definitions) != 1:
        raise xml.invalid(document, "needs one JobDefinition")
    reading = call.session.read(definitions[0])
    if len(times) + bool(reading.job.termination_time) > 1:
        raise xml.invalid(document, "can have one termination time at most")
    if not times:
        return reading
    return attrs.evolve(reading, job=attrs.evolve(reading.job, termination_time=times[0]))
