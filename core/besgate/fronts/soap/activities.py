"""How activities are named in requests and replies, and how their status is written."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from lxml import etree

from besgate.fronts.soap.markup import escaped, leaf, written
from besgate.fronts.soap.names import BES, BESGATE
from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import BesgateError, JobInfo, Result, State, TooLarge, UnsupportedFeature

MAX_IDENTIFIERS = 10_000

_REFERENCES = BES.ActivityIdentifier, BESGATE.ActivityIdentifier
# ARC's client rebuilds a reference with a JobID of its own.
_ID_PARAMETERS = ("Id", "JobID")
_ID_IN_ADDRESS = re.compile(r"/bes/(?:activities/)?([^/]+)/?$")
_PLAIN_URL = re.compile(r"https?://[\w.-]{1,255}(?::[0-9]{1,5})?(?:/[\w.~/-]{0,999})?", re.ASCII)


def parse_job_id(text: str) -> int | None:
    return int(text) if len(text) <= 18 and text.isascii() and text.isdigit() else None


def unsupported(element: Element) -> UnsupportedFeature:
    message = f"not supported: {xml.describe(element)} on line {element.sourceline}"
    return UnsupportedFeature(message, [xml.local_name(element)])


class Identifier(NamedTuple):
    """An ActivityIdentifier as a client sent it. Clients rewrite them, so little is assumed."""

    text: str
    job_id: int | None
    address: str | None

    @classmethod
    def read(cls, element: Element) -> "Identifier":
        address, text = "", None
        for part in element:
            name = xml.local_name(part)
            if name == "Address":
                address = xml.token(part)
            elif name == "ReferenceParameters":
                text = _id_among(part)
        if text is None:
            text = last[1] if (last := _ID_IN_ADDRESS.search(address[-256:])) else address
        return cls(text, parse_job_id(text), address if _PLAIN_URL.fullmatch(address) else None)


def _id_among(parameters: Element) -> str | None:
    for parameter in parameters:
        if xml.local_name(parameter) in _ID_PARAMETERS:
            return xml.token(parameter)
    return None


def reference(name: str, base_url: str, job_id: int | str, address: str | None = None) -> str:
    """Some clients know a job by its address, and some by its first parameter, so it has both."""
    number, shown = (job_id, job_id) if isinstance(job_id, int) else ("", escaped(job_id))
    address = escaped(address or f"{base_url}/bes/activities/{number}")
    return (
        f"<{name}><wsa:Address>{address}</wsa:Address><wsa:ReferenceParameters>"
        f"<besgate:Id>{shown}</besgate:Id></wsa:ReferenceParameters></{name}>"
    )


def status(job: JobInfo, substates: str, name: str = "bes:ActivityStatus") -> str:
    # The sub-state is first, because some clients read no further.
    parts = _substate(substates, job.substate) if job.substate else ""
    parts += leaf("besgate:ExitCode", job.exit_code) + leaf("besgate:Outcome", job.outcome)
    parts += leaf("besgate:Reason", job.reason)
    if job.members:
        counts = "".join(f' {State(state)}="{count:d}"' for state, count in job.members.items())
        parts += f"<besgate:Members{counts}/>"
    return f'<{name} state="{job.state}">{parts}</{name}>'


@lru_cache
def _substate(namespace: str, name: str) -> str:
    """Both are a plugin's words, which lxml checks."""
    return written(etree.Element(f"{{{namespace}}}{name}"))


def read_identifiers(references: Sequence[Element]) -> list[Identifier]:
    if len(references) > MAX_IDENTIFIERS:
        raise TooLarge(
            f"the request names {len(references):,} activities; the limit is {MAX_IDENTIFIERS:,}"
        )
    for each in references:
        if each.tag not in _REFERENCES:
            raise unsupported(each)
    return [Identifier.read(each) for each in references]


def identifiers_in(request: Element) -> list[Identifier]:
    return read_identifiers(xml.children(request))


def job_ids(identifiers: Sequence[Identifier]) -> list[int]:
    return [identifier.job_id for identifier in identifiers if identifier.job_id is not None]


def refusals_in(results: Sequence[Result]) -> dict[int | None, BesgateError]:
    return {result.id: result.error.exception for result in results if result.error}


def responses(
    name: str,
    base_url: str,
    identifiers: Iterable[Identifier],
    jobs: Mapping[int, JobInfo],
    content: Callable[[Identifier, JobInfo | None], str],
) -> Iterator[str]:
    """The element `name`, with one Response for each identifier. They are in the request's order,
    as some clients pair them by index."""
    own = name.partition(":")[0]
    yield f"<{name}>"
    for each in identifiers:
        job = jobs.get(each.job_id or 0)
        named = reference(
            f"{own}:ActivityIdentifier", base_url, job.id if job else each.text, each.address
        )
        yield f"<{own}:Response>{named}{content(each, job)}</{own}:Response>"
    yield f"</{name}>"
