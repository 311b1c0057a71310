"""besgate's own port type: many activities at once, and all control beyond terminating."""

from functools import partial
from typing import Any

from besgate import jsdl
from besgate.fronts.soap.activities import (
    Identifier,
    add_status,
    job_ids,
    read_identifiers,
    responses,
)
from besgate.fronts.soap.attributes import read_terms
from besgate.fronts.soap.creation import create_activities
from besgate.fronts.soap.exchange import Exchange, PortType
from besgate.fronts.soap.faults import StateFault, add_activity_fault
from besgate.fronts.soap.leftovers import get_leftovers, remove_leftovers
from besgate.fronts.soap.names import ADVANCED_FILTER, BES, BESGATE, JSDL
from besgate.jsdl import xml
from besgate.model import Action, BesgateError, Change, JobInfo, NotYetDone, WrongState, codec
from besgate.service.access.callers import unknown_job

_FILTERS = [namespace.AdvancedFilter for namespace in ADVANCED_FILTER]
_SWITCHES = BESGATE.AllUsers, BESGATE.DryRun
_CHANGES = {
    JSDL.Resources: ("resources", jsdl.read_resources),
    BESGATE.TerminationTime: ("termination_time", xml.moment),
    BESGATE.Elsewhere: ("elsewhere", xml.boolean),
}


async def control_activities(exchange: Exchange) -> None:
    service, caller, request = exchange.service, exchange.caller, exchange.request
    if (word := request.get("action", "").strip()) not in set(Action):
        raise xml.invalid(request, f"needs an action; {codec.suggest(word[:40], map(str, Action))}")
    action, parts = Action(word), xml.children(request)
    changes: dict[str, Any] = {}
    for part in (part for part in parts if part.tag in _CHANGES):
        name, read = _CHANGES[str(part.tag)]
        if name in changes:
            raise xml.invalid(part, "is given twice")
        changes[name] = read(part)
    all_users, dry_run = (
        any(xml.boolean(part) for part in parts if part.tag == tag) for tag in _SWITCHES
    )
    filters = [part for part in parts if part.tag in _FILTERS]
    identifiers = read_identifiers(
        exchange, [p for p in parts if p.tag not in (*_CHANGES, *_FILTERS, *_SWITCHES)]
    )
    if filters and identifiers:
        raise xml.invalid(request, "takes either ActivityIdentifiers or an AdvancedFilter")
    if not identifiers:
        terms = [term for element in filters for term in read_terms(exchange, element)]
        query = service.queries.prepare(caller, terms)
        find = partial(service.queries.targets, caller, query, action, all_users)
        identifiers = [Identifier(str(n), n, None) for n in await service.queries.off_loop(find)]

    ids, substates = job_ids(identifiers), service.state_model.namespace
    refusals = await service.control.apply(caller, action, ids, Change(**changes), dry_run=dry_run)
    for response, identifier, job in responses(
        exchange, identifiers, service.jobs.find(caller, ids)
    ):
        if job:
            add_status(response, job, substates, BESGATE.ActivityStatus)
        if identifier.job_id is None:
            add_activity_fault(response, unknown_job(identifier.text))
        elif refusal := refusals.get(identifier.job_id):
            add_activity_fault(response, _as_fault(refusal, job, substates))


def _as_fault(refusal: BesgateError, job: JobInfo | None, substates: str) -> BesgateError:
    if job and isinstance(refusal, WrongState):
        return StateFault(BES.CantApplyOperationToCurrentStateFault, str(refusal), job, substates)
    if job and isinstance(refusal, NotYetDone):
        return StateFault(BES.OperationWillBeAppliedEventuallyFault, str(refusal), job, substates)
    return refusal


PORT_TYPE = PortType(
    f"{BESGATE.uri}/ControlPortType",
    BESGATE,
    {
        "CreateActivities": create_activities,
        "ControlActivities": control_activities,
        "GetLeftovers": get_leftovers,
        "RemoveLeftovers": remove_leftovers,
    },
)
