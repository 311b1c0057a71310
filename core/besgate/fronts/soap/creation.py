"""Creating activities, one or many, with what BES's extensions put beside their JSDL."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from besgate.fronts.soap.activities import reference, unsupported
from besgate.fronts.soap.call import Call
from besgate.fronts.soap.faults import fault
from besgate.fronts.soap.markup import around
from besgate.fronts.soap.names import BES
from besgate.hookspecs import ActivityOption, Session
from besgate.jsdl import Reading, xml
from besgate.jsdl.xml import Element
from besgate.model import Result

# No known client shows which name to expect, so each that WS-ResourceLifetime has is accepted.
_TERMINATION = (
    *("TerminationTime", "InitialTerminationTime"),
    *("RequestedTerminationTime", "RequestedLifetimeDuration"),
)

_Named = list[tuple[str, Element]]
"""Elements with their local names."""


async def create_activity(known: Mapping[str, ActivityOption], call: Call) -> None:
    key, document, parts, options = await call.work(_read_request, known, call.request)
    # What stands beside a JobDescription may be a sweep, whose cost its size does not show.
    call.is_large |= any(len(part) > 1 for name, part in parts if name == "JobDefinition")
    reading = await call.work(_read, call.session, document, parts)
    follow_ups = [known[name].prepare(part, call) for name, part in options]
    job = await call.session.submit(reading, key=key)
    named = reference("bes:ActivityIdentifier", call.url, job.id)
    call.text = [f"<bes:CreateActivityResponse>{named}</bes:CreateActivityResponse>"]
    for follow_up in follow_ups:
        await follow_up(job)


def _read_request(
    known: Mapping[str, ActivityOption], request: Element
) -> tuple[str | None, Element, _Named, _Named]:
    """The key, the ActivityDocument, the parts that are the job's, and the plugins' options."""
    beside = xml.children(request)
    documents = [part for part in beside if part.tag == BES.ActivityDocument]
    if len(documents) != 1:
        raise xml.invalid(request, f"needs one ActivityDocument in namespace {BES.uri}")
    beside.remove(document := documents[0])
    key, parts = _take_key(document, xml.children(document) + beside)
    options = [part for part in parts if part[0] in known]
    return key, document, [part for part in parts if part[0] not in known], options


async def create_activities(call: Call) -> None:
    key, readers = await call.work(_read_batch, call.session, call.request)

    def response(result: Result) -> str:
        if result.error:
            content = fault(result.error.exception, "besgate")
        else:
            content = reference("besgate:ActivityIdentifier", call.url, result.id or "")
        return f"<besgate:Response>{content}</besgate:Response>"

    results = await call.session.submit_all(readers, key=key)
    call.text = around("besgate:CreateActivitiesResponse", map(response, results))


def _read_batch(
    session: Session, request: Element
) -> tuple[str | None, Sequence[Callable[[], Reading]]]:
    def read(document: Element) -> Reading:
        return _read(session, document, [(xml.local_name(part), part) for part in document])

    key, documents = _take_key(request, xml.children(request))
    for _, document in documents:
        if document.tag != BES.ActivityDocument:
            raise unsupported(document)
    return key, [partial(read, document) for _, document in documents]


def _take_key(parent: Element, parts: Iterable[Element]) -> tuple[str | None, _Named]:
    """The idempotency key, and the other parts."""
    keys, others = set(), []
    for part in parts:
        match name := xml.local_name(part):
            case "IdempotentActivityID":
                # GFD.108 may make this an endpoint reference, whose text is then its address.
                keys.add(("".join(part.itertext()) if len(part) else part.text or "").strip())
            case "IdempotentActivityIDLifetime":
                pass  # a key lasts as long as its job, which no client can tell from longer
            case _:
                others.append((name, part))
    if len(keys) > 1:
        raise xml.invalid(parent, "can have one IdempotentActivityID at most")
    return keys.pop() if keys else None, others


def _read(session: Session, document: Element, parts: _Named) -> Reading:
    definitions, times = [], []
    for name, part in parts:
        if name == "JobDefinition":
            definitions.append(part)
        elif name not in _TERMINATION:
            raise unsupported(part)
        elif not xml.boolean(part, xml.attribute(part, "nil") or "false"):
            times.append(xml.moment(part))
    if len(definitions) != 1:
        raise xml.invalid(document, "needs one JobDefinition")
    reading = session.read(definitions[0])
    if len(times) + bool(reading.job.termination_time) > 1:
        raise xml.invalid(document, "can have one termination time at most")
    if not times:
        return reading
    return reading.with_job(reading.job.changed(termination_time=times[0]))
