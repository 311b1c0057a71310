"""The control port's operations on what expired jobs have left."""

from besgate.fronts.soap.activities import add_reference, job_ids, read_identifiers, responses
from besgate.fronts.soap.exchange import Exchange
from besgate.fronts.soap.faults import add_activity_fault
from besgate.fronts.soap.names import BESGATE
from besgate.jsdl import xml
from besgate.model import codec
from besgate.service.access.callers import unknown_job
from besgate.service.jobs.reading import parse_job_id


async def get_leftovers(exchange: Exchange) -> None:
    request = exchange.request
    for part in xml.children(request):
        raise exchange.refuse(part)
    if (after := parse_job_id(request.get("after", "0").strip())) is None:
        raise xml.invalid(request, "needs a job's id as `after`")
    everyones = xml.boolean(request, request.get("allUsers", "false"))
    page = await exchange.service.leftovers.page(exchange.caller, after, everyones)
    if page.next:
        exchange.response.set("next", str(page.next))
    for each in page.leftovers:
        element = xml.add(exchange.response, BESGATE.Leftover)
        add_reference(element, BESGATE.ActivityIdentifier, exchange.base_url, each.id)
        for tag, value in (
            (BESGATE.Name, each.name),
            (BESGATE.Owner, each.owner),
            (BESGATE.Account, each.account),
            (BESGATE.Path, each.path),
            (BESGATE.Size, each.size),
            (BESGATE.Ended, codec.dump(each.ended_at)),
        ):
            if value is not None:
                xml.add(element, tag, value)


async def remove_leftovers(exchange: Exchange) -> None:
    identifiers = read_identifiers(exchange, xml.children(exchange.request))
    refusals = await exchange.service.leftovers.remove(exchange.caller, job_ids(identifiers))
    for response, identifier, _ in responses(exchange, identifiers, {}):
        if identifier.job_id is None:
            add_activity_fault(response, unknown_job(identifier.text))
        elif refusal := refusals.get(identifier.job_id):
            add_activity_fault(response, refusal)
