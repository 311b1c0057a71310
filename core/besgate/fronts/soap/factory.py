"""BES-Factory and BES-Management: creating, watching, ending and accepting activities."""

from collections.abc import Mapping
from functools import partial

from besgate.fronts.soap.activities import (
    Identifier,
    add_status,
    job_ids,
    operations,
    read_identifiers,
    refusals_in,
    responses,
    unsupported,
)
from besgate.fronts.soap.attributes import get_factory_attributes_document
from besgate.fronts.soap.creation import create_activity
from besgate.fronts.soap.faults import StateFault, add_activity_fault
from besgate.fronts.soap.names import BES, MANAGEMENT
from besgate.hookspecs import ActivityOption, SoapCall, SoapOperation
from besgate.jsdl import xml
from besgate.jsdl.xml import add
from besgate.model import Action, BesgateError, JobInfo, NotAuthorized, State, TooLarge, UnknownJob
from besgate.model.errors import unknown_job

MAX_DOCUMENT_BYTES = 64 * 1024 * 1024

_TERMINATE_SECONDS = 5.0


async def get_activity_statuses(call: SoapCall) -> None:
    identifiers = _identifiers(call)
    jobs = await call.session.find(job_ids(identifiers))
    for response, identifier, job in responses(call, identifiers, jobs):
        if job is None:
            add_activity_fault(response, unknown_job(identifier.text))
            continue
        add_status(response, job, call.session.substates)
        if job.state is State.FAILED:  # where clients look for the cause
            add_activity_fault(response, BesgateError(job.reason or f"{job.outcome}"))


async def terminate_activities(tag: str, call: SoapCall) -> None:
    """`tag` is that of the element which says whether it has worked."""
    identifiers, session = _identifiers(call), call.session
    refusals = refusals_in(await session.control(Action.CANCEL, job_ids(identifiers)))
    jobs = await session.find(job_ids(identifiers))
    own = [job_id for job_id in jobs if job_id not in refusals]
    jobs |= await session.find(own, wait=_TERMINATE_SECONDS)
    for response, identifier, job in responses(call, identifiers, jobs):
        refusal = refusals.get(job.id) if job else unknown_job(identifier.text)
        terminated = job is not None and job.state is State.CANCELLED and not refusal
        add(response, tag, terminated)
        if refusal:
            add_activity_fault(response, refusal)
        elif job and not terminated:
            add_activity_fault(response, _not_terminated(job, call.session.substates))


def _not_terminated(job: JobInfo, substates: str) -> StateFault:
    if job.state.ended:
        message = f"activity {job.id} cannot be terminated: it is already {job.state}"
        return StateFault(BES.CantApplyOperationToCurrentStateFault, message, job, substates)
    message = f"activity {job.id} will be terminated as soon as its scheduler allows"
    return StateFault(BES.OperationWillBeAppliedEventuallyFault, message, job, substates)


async def get_activity_documents(call: SoapCall) -> None:
    identifiers = _identifiers(call)
    jobs, size = await call.session.find(job_ids(identifiers)), 0
    for response, identifier, job in responses(call, identifiers, jobs):
        try:
            if job is None:
                raise unknown_job(identifier.text)
            document = await call.session.document(job.id)
        except (UnknownJob, NotAuthorized) as refusal:
            add_activity_fault(response, refusal)
            continue
        if (size := size + len(document)) > MAX_DOCUMENT_BYTES:
            raise TooLarge(
                f"the documents come to over {MAX_DOCUMENT_BYTES:,} bytes; ask for fewer"
            )
        definition = xml.parse(document)
        definition.tag = BES.JobDefinition  # as the schema has it; the children stay JSDL's
        response.append(definition)


def _identifiers(call: SoapCall) -> list[Identifier]:
    return read_identifiers(xml.children(call.request))


async def _set_accepting(accepting: bool, call: SoapCall) -> None:
    for element in xml.children(call.request):
        raise unsupported(element)
    await call.session.set_accepting(accepting)


def factory(options: Mapping[str, ActivityOption], terminated: str) -> list[SoapOperation]:
    return operations(
        BES,
        "BESFactoryPortType",
        CreateActivity=partial(create_activity, options),
        GetActivityStatuses=get_activity_statuses,
        TerminateActivities=partial(terminate_activities, terminated),
        GetActivityDocuments=get_activity_documents,
        GetFactoryAttributesDocument=get_factory_attributes_document,
    )


MANAGING = operations(
    MANAGEMENT,
    "BESManagementPortType",
    StopAcceptingNewActivities=partial(_set_accepting, False),
    StartAcceptingNewActivities=partial(_set_accepting, True),
)
