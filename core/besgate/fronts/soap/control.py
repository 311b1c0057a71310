"""besgate's own port type: many activities at once, all further control, and leftovers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from besgate import jsdl
from besgate.fronts.soap.activities import (
    Identifier,
    identifiers_in,
    job_ids,
    parse_job_id,
    read_identifiers,
    reference,
    refusals_in,
    responses,
    status,
    unsupported,
)
from besgate.fronts.soap.attributes import read_terms
from besgate.fronts.soap.call import Call, operations
from besgate.fronts.soap.creation import create_activities
from besgate.fronts.soap.faults import StateFault, fault
from besgate.fronts.soap.markup import around, leaf
from besgate.fronts.soap.names import ADVANCED_FILTER, BESGATE, JSDL
from besgate.hookspecs import Session
from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import Action, BesgateError, Change, JobInfo, NotYetDone, WrongState, codec
from besgate.model.errors import unknown_job

_FILTERS = [namespace.AdvancedFilter for namespace in ADVANCED_FILTER]
_SWITCHES = BESGATE.AllUsers, BESGATE.DryRun
_FEW = 100
_CHANGES = {
    JSDL.Resources: ("resources", jsdl.read_resources),
    BESGATE.TerminationTime: ("termination_time", xml.moment),
    BESGATE.Elsewhere: ("elsewhere", xml.boolean),
}


class _Order(NamedTuple):
    action: Action
    identifiers: Sequence[Identifier]
    where: dict[str, list[str]]
    change: Change
    all_users: bool
    dry_run: bool


async def control_activities(call: Call) -> None:
    session = call.session
    order = await call.work(_read_order, session, call.request)
    results = await session.control(
        order.action,
        job_ids(order.identifiers) if order.identifiers else order.where,
        order.change,
        all_users=order.all_users,
        dry_run=order.dry_run,
    )
    call.is_large |= len(results) > _FEW  # a short filter can select very many
    identifiers = order.identifiers or (Identifier(str(r.id), r.id, None) for r in results)
    refusals, substates = await call.work(refusals_in, results), session.substates
    jobs = await session.find([result.id for result in results if result.id is not None])

    def content(identifier: Identifier, job: JobInfo | None) -> str:
        shown = status(job, substates, "besgate:ActivityStatus") if job else ""
        if identifier.job_id is None:
            return fault(unknown_job(identifier.text), "besgate")
        if refusal := refusals.get(identifier.job_id):
            return shown + fault(_as_fault(refusal, job, substates), "besgate")
        return shown

    call.text = responses("besgate:ControlActivitiesResponse", call.url, identifiers, jobs, content)


def _read_order(session: Session, request: Element) -> _Order:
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
    where = read_terms(session, filters)
    return _Order(action, identifiers, where, Change(**changes), all_users, dry_run)


def _as_fault(refusal: BesgateError, job: JobInfo | None, substates: str) -> BesgateError:
    if job and isinstance(refusal, WrongState):
        return StateFault("CantApplyOperationToCurrentStateFault", str(refusal), job, substates)
    if job and isinstance(refusal, NotYetDone):
        return StateFault("OperationWillBeAppliedEventuallyFault", str(refusal), job, substates)
    return refusal


async def get_leftovers(call: Call) -> None:
    request = call.request
    for part in await call.work(xml.children, request):
        raise unsupported(part)
    if (after := parse_job_id(request.get("after", "0").strip())) is None:
        raise xml.invalid(request, "needs a job's id as `after`")
    everyones = xml.boolean(request, request.get("allUsers", "false"))
    page = await call.session.leftovers(all_users=everyones, after=after)

    def leftovers() -> Iterator[str]:
        for each in page.leftovers:
            yield "<besgate:Leftover>"
            yield reference("besgate:ActivityIdentifier", call.url, each.id)
            yield leaf("besgate:Name", each.name)
            yield leaf("besgate:Owner", each.owner)
            yield leaf("besgate:Account", each.account)
            yield leaf("besgate:Path", each.path)
            yield leaf("besgate:Size", each.size)
            yield leaf("besgate:Ended", codec.dump(each.ended_at))
            yield "</besgate:Leftover>"

    more = f' next="{page.next:d}"' if page.next else ""
    call.text = around("besgate:GetLeftoversResponse", leftovers(), more)


async def remove_leftovers(call: Call) -> None:
    identifiers = await call.work(identifiers_in, call.request)
    results = await call.session.remove_leftovers(job_ids(identifiers))
    refusals = await call.work(refusals_in, results)

    def content(identifier: Identifier, _: object) -> str:
        if identifier.job_id is None:
            return fault(unknown_job(identifier.text), "besgate")
        return fault(refusal, "besgate") if (refusal := refusals.get(identifier.job_id)) else ""

    call.text = responses("besgate:RemoveLeftoversResponse", call.url, identifiers, {}, content)


OPERATIONS = operations(
    BESGATE,
    "ControlPortType",
    CreateActivities=create_activities,
    ControlActivities=control_activities,
    GetLeftovers=get_leftovers,
    RemoveLeftovers=remove_leftovers,
)
