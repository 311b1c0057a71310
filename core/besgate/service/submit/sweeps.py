"""A sweep's size, its members, and whether it can be stored as it came."""

import json
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

from besgate import jsdl
from besgate.jsdl import Reading, xml
from besgate.model import Job, TooLarge, codec
from besgate.model.staging import without_secrets
from besgate.service.submit.admission import Admission
from besgate.service.submit.rows import NewRow, OwnValues

MAX_BYTES = 128 * 1024 * 1024
"""The most that the descriptions of one request's jobs may come to."""

_SECRET_ELEMENTS = ("Credential", "Surroundings", "SecretEnvironment", "DefaultEnvironment")


def checked_size(request: Reading, limit: int) -> int | None:
    """The number of members, or None for a plain job."""
    if not request.sweep:
        return None
    if (count := request.sweep.size) > limit:
        shown = f"{count:,}" if count < 10**18 else "over 10^18"
        raise TooLarge(f"the sweep has {shown} members; the limit is {limit:,}", ["sweep"])
    check_bytes(estimated_bytes(request))
    return count


def estimated_bytes(request: Reading) -> int:
    """What is made anew for each member, in all, so that it can be refused before any is made."""
    each = codec.dump(request.job, defaults=False) | {"sweep": None, "surroundings": None}
    if request.job.sweep:  # its members share their script, and it is not read again
        each["script"] = None
    return len(json.dumps(each)) * (request.sweep.size if request.sweep else 1)


def check_bytes(total: int) -> None:
    if total > MAX_BYTES:
        raise TooLarge(f"the jobs' descriptions come to over {MAX_BYTES:,} bytes", ["sweep"])


def members(request: Reading, admission: Admission) -> Iterator[Reading]:
    """Those of a document are rewritten. The others come from a job that has been."""
    assert request.sweep
    for each in request.sweep.members():
        if isinstance(each, Job):
            member = Reading(each, request.is_jsdl, request.posix, request.refusal)
        else:
            member = jsdl.read_job(each, admission.extensions)
        member = member.bound_for(request.job.backend)
        yield member if request.document is None else admission.rewrite(member)[0]


class Members(Sequence[Job]):
    """A sweep's admitted members. Each is kept as a row that it shares, and its own values, which
    are pickled: as objects they would take four times the memory."""

    def __init__(self) -> None:
        self.rows, self._own, self._bytes = list[NewRow](), list[bytes](), 0
        self.varied = set[str]()
        """The fields in which any differs from its row."""

    def append(self, row: NewRow, own: OwnValues) -> None:
        self._bytes += len(packed := pickle.dumps(own))
        check_bytes(self._bytes)
        self.rows.append(row)
        self._own.append(packed)
        self.varied.update(own)

    def set_staging(self, index: int, job: Job) -> None:
        self._own[index] = pickle.dumps(pickle.loads(self._own[index]) | {"staging": job.staging})

    def own_values(self) -> Iterator[OwnValues]:
        return map(pickle.loads, self._own)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return self.rows[index].job_with(pickle.loads(self._own[index]))


def shows_secret(document: xml.Element) -> bool:
    """Whether it has a credential or secret variables, even if no member uses them."""
    return any(
        xml.local_name(element) in _SECRET_ELEMENTS
        or ("://" in (text := element.text or "") and without_secrets(text) != text)
        for element in document.iter()
    )
