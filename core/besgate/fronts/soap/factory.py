"""BES-Factory: creating, watching and ending activities."""

from besgate.fronts.soap.activities import (
    Identifier,
    add_status,
    job_ids,
    read_identifiers,
    responses,
)
from besgate.fronts.soap.attributes import get_factory_attributes_document
from besgate.fronts.soap.creation import create_activity
from besgate.fronts.soap.exchange import Exchange, PortType
from besgate.fronts.soap.faults import StateFault, add_activity_fault
from besgate.fronts.soap.names import BES
from besgate.jsdl import xml
from besgate.jsdl.xml import add
from besgate.model import Action, BesgateError, JobInfo, NotAuthorized, State, TooLarge, UnknownJob
from besgate.service.access.callers import unknown_job

MAX_DOCUMENT_BYTES = 64 * 1024 * 1024

_TERMINATE_SECONDS = 5.0


async def get_activity_statuses(exchange: Exchange) -> None:
    identifiers = _identifiers(exchange)
    jobs = exchange.service.jobs.find(exchange.caller, job_ids(identifiers))
    for response, identifier, job in responses(exchange, identifiers, jobs):
        if job is None:
            add_activity_fault(response, unknown_job(identifier.text))
            continue
        add_status(response, job, exchange.service.state_model.namespace)
        if job.state is State.FAILED:  # where clients look for the cause
            add_activity_fault(response, BesgateError(job.reason or f"{job.outcome}"))


async def terminate_activities(exchange: Exchange) -> None:
    identifiers, operations = _identifiers(exchange), exchange.service.jobs
    refusals = await exchange.service.control.apply(
        exchange.caller, Action.CANCEL, job_ids(identifiers)
    )
    jobs = operations.find(exchange.caller, job_ids(identifiers))
    own = [job_id for job_id in jobs if job_id not in refusals]
    jobs |= await operations.wait(exchange.caller, own, _TERMINATE_SECONDS)
    for response, identifier, job in responses(exchange, identifiers, jobs):
        refusal = refusals.get(job.id) if job else unknown_job(identifier.text)
        terminated = job is not None and job.state is State.CANCELLED and not refusal
        add(response, BES.Cancelled if exchange.compat else BES.Terminated, terminated)
        if refusal:
            add_activity_fault(response, refusal)
        elif job and not terminated:
            add_activity_fault(
                response, _not_terminated(job, exchange.service.state_model.namespace)
            )


def _not_terminated(job: JobInfo, substates: str) -> StateFault:
    if job.state.ended:
        message = f"activity {job.id} cannot be terminated: it is already {job.state}"
        return StateFault(BES.CantApplyOperationToCurrentStateFault, message, job, substates)
    message = f"activity {job.id} will be terminated as soon as its scheduler allows"
    return StateFault(BES.OperationWillBeAppliedEventuallyFault, message, job, substates)


async def get_activity_documents(exchange: Exchange) -> None:
    identifiers, operations = _identifiers(exchange), exchange.service.jobs
    jobs, size = operations.find(exchange.caller, job_ids(identifiers)), 0
    for response, identifier, job in responses(exchange, identifiers, jobs):
        try:
            if job is None:
                raise unknown_job(identifier.text)
            document = operations.document(exchange.caller, job.id)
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


def _identifiers(exchange: Exchange) -> list[Identifier]:
    return read_identifiers(exchange, xml.children(exchange.request))


PORT_TYPE = PortType(
    f"{BES.uri}/BESFactoryPortType",
    BES,
    {
        "CreateActivity": create_activity,
        "GetActivityStatuses": get_activity_statuses,
        "TerminateActivities": terminate_activities,
        "GetActivityDocuments": get_activity_documents,
        "GetFactoryAttributesDocument": get_factory_attributes_document,
    },
)
