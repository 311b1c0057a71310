"""How activities are named in requests and replies, and how their status is written."""

import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence

from attrs import frozen

from besgate.fronts.soap.names import BES, BESGATE, WSA, Namespace
from besgate.hookspecs import SoapCall, SoapOperation
from besgate.jsdl import xml
from besgate.jsdl.xml import Element, add
from besgate.model import BesgateError, JobInfo, Result, TooLarge, UnsupportedFeature

MAX_IDENTIFIERS = 10_000

# ARC's client rebuilds a reference with a JobID of its own.
_ID_PARAMETERS = ("Id", "JobID")
_ID_IN_ADDRESS = re.compile(r"/bes/(?:activities/)?([^/]+)/?$")
_PLAIN_URL = re.compile(r"https?://[\w.-]{1,255}(?::[0-9]{1,5})?(?:/[\w.~/-]{0,999})?", re.ASCII)


def parse_job_id(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def unsupported(element: Element) -> UnsupportedFeature:
    message = f"not supported: {xml.describe(element)} on line {element.sourceline}"
    return UnsupportedFeature(message, [xml.local_name(element)])


def operations(
    namespace: Namespace, port_type: str, **handlers: Callable[[SoapCall], Awaitable[None]]
) -> list[SoapOperation]:
    return [
        SoapOperation(
            namespace=namespace.uri,
            name=name,
            action_prefix=f"{namespace.uri}/{port_type}",
            handler=handler,
            is_control=name in ("TerminateActivities", "ControlActivities"),
        )
        for name, handler in handlers.items()
    ]


@frozen
class Identifier:
    """An ActivityIdentifier as a client sent it. Clients rewrite them, so little is assumed."""

    text: str
    job_id: int | None
    address: str | None

    @classmethod
    def read(cls, reference: Element) -> "Identifier":
        address, text = "", None
        for part in reference:
            name = xml.local_name(part)
            if name == "Address":
                address = xml.token(part)
            elif name == "ReferenceParameters":
                ours = (p for p in part if xml.local_name(p) in _ID_PARAMETERS)
                text = next(map(xml.token, ours), None)
        if text is None:
            text = last[1] if (last := _ID_IN_ADDRESS.search(address[-256:])) else address
        return cls(text, parse_job_id(text), address if _PLAIN_URL.fullmatch(address) else None)


def add_reference(
    parent: Element, tag: str, base_url: str, job_id: int | str, address: str | None = None
) -> None:
    """Some clients know a job by its address, and some by its first parameter, so it has both."""
    reference = add(parent, tag)
    own_address = f"{base_url}/bes/activities/{job_id if isinstance(job_id, int) else ''}"
    add(reference, WSA.Address, address or own_address)
    add(add(reference, WSA.ReferenceParameters), BESGATE.Id, job_id)


def add_status(
    parent: Element, job: JobInfo, substates: str, tag: str = BES.ActivityStatus
) -> None:
    status = add(parent, tag, state=job.state.value)
    if job.substate:  # first, because some clients read no further
        add(status, f"{{{substates}}}{job.substate}")
    for tag, value in (
        (BESGATE.ExitCode, job.exit_code),
        (BESGATE.Outcome, job.outcome),
        (BESGATE.Reason, job.reason),
    ):
        if value is not None:
            add(status, tag, value)
    if job.members:
        add(status, BESGATE.Members, **{state: str(n) for state, n in job.members.items()})


def read_identifiers(references: Sequence[Element]) -> list[Identifier]:
    if len(references) > MAX_IDENTIFIERS:
        raise TooLarge(
            f"the request names {len(references):,} activities; the limit is {MAX_IDENTIFIERS:,}"
        )
    for reference in references:
        if reference.tag not in (BES.ActivityIdentifier, BESGATE.ActivityIdentifier):
            raise unsupported(reference)
    return [Identifier.read(reference) for reference in references]


def job_ids(identifiers: Sequence[Identifier]) -> list[int]:
    return [identifier.job_id for identifier in identifiers if identifier.job_id is not None]


def refusals_in(results: Sequence[Result]) -> dict[int | None, BesgateError]:
    return {result.id: result.error.exception for result in results if result.error}


def responses(
    call: SoapCall, identifiers: Sequence[Identifier], jobs: Mapping[int, JobInfo]
) -> Iterator[tuple[Element, Identifier, JobInfo | None]]:
    """One Response for each identifier, in the request's order: some clients pair them by index."""
    own = Namespace(xml.split(call.response)[0])
    for identifier in identifiers:
        response, job = add(call.response, own.Response), jobs.get(identifier.job_id or 0)
        name = job.id if job else identifier.text
        add_reference(response, own.ActivityIdentifier, call.url, name, identifier.address)
        yield response, identifier, job
