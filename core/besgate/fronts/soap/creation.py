"""Creating activities, one or many, with what BES's extensions put beside their JSDL."""

from collections.abc import Iterable
from functools import partial

import attrs

from besgate import jsdl
from besgate.fronts.soap.activities import add_reference
from besgate.fronts.soap.exchange import Exchange
from besgate.fronts.soap.faults import add_activity_fault
from besgate.fronts.soap.names import BES, BESGATE
from besgate.fronts.soap.plugged_in import call_of
from besgate.hookspecs import ActivityOption
from besgate.jsdl import Reading, xml
from besgate.jsdl.xml import Element, add

# No known client shows which name to expect, so each that WS-ResourceLifetime has is accepted.
_TERMINATION = (
    *("TerminationTime", "InitialTerminationTime"),
    *("RequestedTerminationTime", "RequestedLifetimeDuration"),
)


async def create_activity(exchange: Exchange) -> None:
    request, service = exchange.request, exchange.service
    documents = request.findall(BES.ActivityDocument)
    if len(documents) != 1:
        raise xml.invalid(request, f"needs one ActivityDocument in namespace {BES.uri}")
    parts = [
        p for p in (*xml.children(documents[0]), *xml.children(request)) if p is not documents[0]
    ]
    key, parts = _take_key(documents[0], parts)
    known = {o.name: o for o in service.hooks.operations if isinstance(o, ActivityOption)}
    options = [part for part in parts if xml.local_name(part) in known]
    reading = _read(exchange, documents[0], [part for part in parts if part not in options])
    sequels = [known[xml.local_name(part)].prepare(part, call_of(exchange)) for part in options]
    job = await service.reception.submit(exchange.caller, reading, key)
    add_reference(exchange.response, BES.ActivityIdentifier, exchange.base_url, job.id)
    for replay in sequels:
        await replay(job)


async def create_activities(exchange: Exchange) -> None:
    key, documents = _take_key(exchange.request, xml.children(exchange.request))
    for document in documents:
        if document.tag != BES.ActivityDocument:
            raise exchange.refuse(document)
    readers = [partial(_read, exchange, document, list(document)) for document in documents]
    for answer in await exchange.service.reception.submit_all(exchange.caller, readers, key):
        response = add(exchange.response, BESGATE.Response)
        if isinstance(answer, int):
            add_reference(response, BESGATE.ActivityIdentifier, exchange.base_url, answer)
        else:
            add_activity_fault(response, answer)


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


def _read(exchange: Exchange, document: Element, parts: Iterable[Element]) -> Reading:
    definitions, times = [], []
    for part in parts:
        if (name := xml.local_name(part)) == "JobDefinition":
            definitions.append(part)
        elif name not in _TERMINATION:
            raise exchange.refuse(part)
        elif not xml.boolean(part, xml.attribute(part, "nil") or "false"):
            times.append(xml.moment(part))
    if len(definitions) != 1:
        raise xml.invalid(document, "needs one JobDefinition")
    reading = jsdl.read_job(definitions[0], exchange.service.hooks.job_extensions)
    if len(times) + bool(reading.job.termination_time) > 1:
        raise xml.invalid(document, "can have one termination time at most")
    if not times:
        return reading
    return attrs.evolve(reading, job=attrs.evolve(reading.job, termination_time=times[0]))
