"""A sweep's size, its members, and whether it can be stored as it came."""

import json
from collections.abc import Iterator

import attrs

from besgate import jsdl
from besgate.jsdl import Extensions, Reading, xml
from besgate.model import Job, TooLarge, codec
from besgate.model.staging import without_secrets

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
    """What its members' descriptions will come to, so that it can be refused before any is made."""
    each = codec.dump(request.job, defaults=False) | {"sweep": None, "surroundings": None}
    return len(json.dumps(each)) * (request.sweep.size if request.sweep else 1)


def check_bytes(total: int) -> None:
    if total > MAX_BYTES:
        raise TooLarge(f"the jobs' descriptions come to over {MAX_BYTES:,} bytes", ["sweep"])


def members(request: Reading, extensions: Extensions) -> Iterator[Reading]:
    assert request.sweep
    for each in request.sweep.members():
        if isinstance(each, Job):
            yield attrs.evolve(request, job=each, sweep=None).bound_for(request.job.backend)
        else:
            yield jsdl.read_job(each, extensions).bound_for(request.job.backend)


def shows_secret(document: xml.Element) -> bool:
    """Whether it has a credential or secret variables, even if no member uses them."""
    return any(
        xml.local_name(element) in _SECRET_ELEMENTS
        or ("://" in (text := element.text or "") and without_secrets(text) != text)
        for element in document.iter()
    )
