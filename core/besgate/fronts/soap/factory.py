"""BES-Factory and BES-Management: creating, watching, ending and accepting activities."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import partial

from besgate.fronts.soap.activities import (
    Identifier,
    identifiers_in,
    job_ids,
    refusals_in,
    responses,
    status,
    unsupported,
)
from besgate.fronts.soap.attributes import factory_attributes, read_wanted
from besgate.fronts.soap.call import Call, operations
from besgate.fronts.soap.creation import create_activity
from besgate.fronts.soap.faults import StateFault, fault
from besgate.fronts.soap.markup import around, leaf
from besgate.fronts.soap.names import BES, MANAGEMENT
from besgate.hookspecs import ActivityOption, Session, SoapOperation
from besgate.jsdl import xml
from besgate.model import Action, BesgateError, JobInfo, NotAuthorized, State, TooLarge, UnknownJob
from besgate.model.errors import unknown_job

MAX_DOCUMENT_BYTES = 64 * 1024 * 1024

_TERMINATE_SECONDS = 5.0
_ROOT = re.compile(r"<[^\s>]+")


async def get_activity_statuses(call: Call) -> None:
    identifiers = await call.work(identifiers_in, call.request)
    jobs, substates = await call.session.find(job_ids(identifiers)), call.session.substates

    def content(identifier: Identifier, job: JobInfo | None) -> str:
        if job is None:
            return fault(unknown_job(identifier.text))
        if job.state is State.FAILED:  # clients look for the cause in a fault
            return status(job, substates) + fault(BesgateError(job.reason or f"{job.outcome}"))
        return status(job, substates)

    call.text = responses("bes:GetActivityStatusesResponse", call.url, identifiers, jobs, content)


async def terminate_activities(name: str, call: Call) -> None:
    """`name` is that of the element which says whether it has worked."""
    identifiers, session = await call.work(identifiers_in, call.request), call.session
    results = await session.control(Action.CANCEL, ids := job_ids(identifiers))
    refusals = await call.work(refusals_in, results)
    jobs = await session.find([n for n in ids if n not in refusals], wait=_TERMINATE_SECONDS)
    jobs |= await session.find([n for n in ids if n in refusals])

    def content(identifier: Identifier, job: JobInfo | None) -> str:
        if job is None:
            return leaf(name, False) + fault(unknown_job(identifier.text))
        if job.state is State.CANCELLED and job.id not in refusals:
            return leaf(name, True)
        refusal = refusals.get(job.id) or _not_terminated(job, session.substates)
        return leaf(name, False) + fault(refusal)

    call.text = responses("bes:TerminateActivitiesResponse", call.url, identifiers, jobs, content)


def _not_terminated(job: JobInfo, substates: str) -> StateFault:
    if job.state.ended:
        message = f"activity {job.id} cannot be terminated: it is already {job.state}"
        return StateFault("CantApplyOperationToCurrentStateFault", message, job, substates)
    message = f"activity {job.id} will be terminated as soon as its scheduler allows"
    return StateFault("OperationWillBeAppliedEventuallyFault", message, job, substates)


async def get_activity_documents(call: Call) -> None:
    identifiers = await call.work(identifiers_in, call.request)
    jobs = await call.session.find(ids := job_ids(identifiers))
    call.is_large = True  # even one document may be
    documents = await call.work(_documents, call.session, [each for each in ids if each in jobs])

    def content(identifier: Identifier, job: JobInfo | None) -> str:
        found = documents[job.id] if job else unknown_job(identifier.text)
        return _renamed(found.decode()) if isinstance(found, bytes) else fault(found)

    call.text = responses("bes:GetActivityDocumentsResponse", call.url, identifiers, jobs, content)


def _documents(session: Session, ids: Sequence[int]) -> dict[int, bytes | BesgateError]:
    documents, size = dict[int, bytes | BesgateError](), 0
    for job_id in ids:
        try:
            documents[job_id] = document = session.read_document(job_id)
        except (UnknownJob, NotAuthorized) as refusal:
            documents[job_id] = refusal.with_traceback(None)
            continue
        if (size := size + len(document)) > MAX_DOCUMENT_BYTES:
            raise TooLarge(
                f"the documents come to over {MAX_DOCUMENT_BYTES:,} bytes; ask for fewer"
            )
    return documents


def _renamed(document: str) -> str:
    """A JobDefinition as lxml wrote it, in BES's namespace as the schema has it. Its children stay
    JSDL's."""
    root = _ROOT.match(document)
    assert root
    prefix, declaration = "bes", ""
    if document.count("xmlns:bes=") != document.count(f'xmlns:bes="{BES.uri}"'):
        prefix = f"bes{secrets.token_hex(8)}"  # its author has given ours another meaning
        declaration = f' xmlns:{prefix}="{BES.uri}"'
    rest = document[root.end() : document.rindex("</")]
    return f"<{prefix}:JobDefinition{declaration}{rest}</{prefix}:JobDefinition>"


async def get_factory_attributes_document(call: Call) -> None:
    wanted = await call.work(read_wanted, call.session, call.request)
    document = await factory_attributes(call.session, call.url, wanted)
    call.text = around("bes:GetFactoryAttributesDocumentResponse", document)


async def _set_accepting(accepting: bool, call: Call) -> None:
    for element in await call.work(xml.children, call.request):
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
