"""besgate's own port type: many activities at once, all further control, and leftovers."""

from typing import Any

from besgate import jsdl
from besgate.fronts.soap.activities import (
    Identifier,
    add_reference,
    add_status,
    job_ids,
    operations,
    parse_job_id,
    read_identifiers,
    refusals_in,
    responses,
    unsupported,
)
from besgate.fronts.soap.attributes import read_terms
from besgate.fronts.soap.creation import create_activities
from besgate.fronts.soap.faults import StateFault, add_activity_fault
from besgate.fronts.soap.names import ADVANCED_FILTER, BES, BESGATE, JSDL
from besgate.hookspecs import SoapCall
from besgate.jsdl import xml
from besgate.model import Action, BesgateError, Change, JobInfo, NotYetDone, WrongState, codec
from besgate.model.errors import unknown_job

_FILTERS = [namespace.AdvancedFilter for namespace in ADVANCED_FILTER]
_SWITCHES = BESGATE.AllUsers, BESGATE.DryRun
_CHANGES = {
    JSDL.Resources: ("resources", jsdl.read_resources),
    BESGATE.TerminationTime: ("termination_time", xml.moment),
    BESGATE.Elsewhere: ("elsewhere", xml.boolean),
}


async def control_activities(call: SoapCall) -> None:
    session, request = call.session, call.request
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
        [p for p in parts if p.tag not in (*_CHANGES, *_FILTERS, *_SWITCHES)]
    )
    if filters and identifiers:
        raise xml.invalid(request, "takes either ActivityIdentifiers or an AdvancedFilter")
    jobs = job_ids(identifiers) if identifiers else read_terms(session, filters)
    results = await session.control(
        action, jobs, Change(**changes), all_users=all_users, dry_run=dry_run
    )
    identifiers = identifiers or [Identifier(str(each.id), each.id, None) for each in results]
    refusals, substates = refusals_in(results), session.substates
    for response, identifier, job in responses(
        call, identifiers, await session.find(job_ids(identifiers))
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


async def get_leftovers(call: SoapCall) -> None:
    request = call.request
    for part in xml.children(request):
        raise unsupported(part)
    if (after := parse_job_id(request.get("after", "0").strip())) is None:
        raise xml.invalid(request, "needs a job's id as `after`")
    everyones = xml.boolean(request, request.get("allUsers", "false"))
    page = await call.session.leftovers(all_users=everyones, after=after)
    if page.next:
        call.response.set("next", str(page.next))
    for each in page.leftovers:
        element = xml.add(call.response, BESGATE.Leftover)
        add_reference(element, BESGATE.ActivityIdentifier, call.url, each.id)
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


async def remove_leftovers(call: SoapCall) -> None:
    identifiers = read_identifiers(xml.children(call.request))
    refusals = refusals_in(await call.session.remove_leftovers(job_ids(identifiers)))
    for response, identifier, _ in responses(call, identifiers, {}):
        if identifier.job_id is None:
            add_activity_fault(response, unknown_job(identifier.text))
        elif refusal := refusals.get(identifier.job_id):
            add_activity_fault(response, refusal)


OPERATIONS = operations(
    BESGATE,
    "ControlPortType",
    CreateActivities=create_activities,
    ControlActivities=control_activities,
    GetLeftovers=get_leftovers,
    RemoveLeftovers=remove_leftovers,
)
