"""From a sweep, in either of its forms, to its members."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import attrs

from besgate.jsdl import Extensions, Reading
from besgate.model import (
    InvalidRequest,
    Job,
    Staging,
    Substitution,
    TooLarge,
    UnsupportedFeature,
    codec,
)
from besgate.model.job import PATH_FIELDS
from besgate.model.sweeps import PLACEHOLDER, lacks_step, size_of, values_of
from besgate.service.admission.submitted import Submitted, bound_for, job_of, with_job

MAX_BYTES = 128 * 1024 * 1024
"""The most that the descriptions of one request's jobs may come to."""

_MAX_FILLED = 2 * 1024 * 1024


def size(request: Submitted) -> int | None:
    """The number of members, or None for a plain job."""
    parameters = job_of(request).sweep
    if isinstance(request, Reading) and request.sweep:
        if parameters:
            raise InvalidRequest("a job can have one kind of sweep only", ["Sweep"])
        return request.sweep.size
    return math.prod(size_of(values_of(p)) for p in parameters.values()) if parameters else None


def check_size(request: Submitted, limit: int) -> None:
    if (count := size(request)) is None:
        return
    for name, values in job_of(request).sweep.items():
        if lacks_step(values):
            message = (
                f"sweep: {name}={values} needs a step, as FIRST..LAST:STEP, or list the values"
            )
            raise InvalidRequest(message, ["sweep"])
    if count > limit:
        shown = f"{count:,}" if count < 10**18 else "over 10^18"
        raise TooLarge(f"the sweep has {shown} members; the limit is {limit:,}", ["sweep"])
    check_bytes(estimated_bytes(request))


def estimated_bytes(request: Submitted) -> int:
    """What its members' descriptions will come to, so that it can be refused before any is made."""
    each = codec.dump(job_of(request), defaults=False) | {"sweep": None, "surroundings": None}
    return len(json.dumps(each)) * (size(request) or 1)


def check_bytes(total: int) -> None:
    if total > MAX_BYTES:
        raise TooLarge(f"the jobs' descriptions come to over {MAX_BYTES:,} bytes", ["sweep"])


def members(request: Submitted, extensions: Extensions) -> Iterator[Submitted]:
    """In a sweep by `Job.sweep`, the last parameter changes fastest."""
    if isinstance(request, Reading) and request.sweep:
        yield from (bound_for(request.job.backend, each) for each in request.members(extensions))
        return
    _check_placeholders(job := job_of(request))
    for values in itertools.product(*map(values_of, job.sweep.values())):
        yield with_job(request, _member(job, dict(zip(job.sweep, values, strict=True))))


def _check_placeholders(job: Job) -> None:
    """Refuse a placeholder where it would not be filled in, or would put a password in the
    environment, as each parameter is also a variable."""
    logins = [
        urlsplit(uri).netloc.rpartition("@")[0]
        for e in job.staging
        for uri in (e.source, e.target)
        if uri
    ]
    places = {
        **{name: getattr(job, name) for name in ("resources", "native", "extensions")},
        "staging": [logins, [entry.credential for entry in job.staging]],
    }
    for name, value in places.items():
        if found := job.sweep.keys() & PLACEHOLDER.findall(json.dumps(codec.dump(value))):
            where = "a login" if name == "staging" else name
            raise UnsupportedFeature(f"{{{min(found)}}} cannot be swept in {where}", [name])


def _member(job: Job, values: Mapping[str, str]) -> Job:
    longest = max(map(len, values.values()))

    def filled(text: str, values: Mapping[str, str] = values) -> str:
        if "{" not in text:
            return text
        if text.count("{") * longest > _MAX_FILLED:
            raise TooLarge("a text is too long once the sweep's values are in it", ["sweep"])
        return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)

    def transfer(entry: Staging) -> Staging:
        quoted = {name: quote(value) for name, value in values.items()}
        source, target = (uri and filled(uri, quoted) for uri in (entry.source, entry.target))
        return attrs.evolve(entry, file=filled(entry.file), source=source, target=target)

    def substitution(entry: Substitution) -> Substitution:
        tokens = {token: filled(text) for token, text in entry.tokens.items()}
        return attrs.evolve(entry, file=filled(entry.file), tokens=tokens)

    def at(place: str, text: str) -> str:
        if place not in job.patterns:
            return filled(text)
        return filled(text, {name: value.replace("$", "$$") for name, value in values.items()})

    texts: dict[str, Any] = {n: at(n, t) for n in ("name", *PATH_FIELDS) if (t := getattr(job, n))}
    changes: dict[str, Any] = dict(
        texts,
        arguments=list(map(filled, job.arguments)),
        environment={
            **values,
            **{n: at(f"environment.{n}", t) for n, t in job.environment.items()},
        },
        labels={name: filled(text) for name, text in job.labels.items()},
        staging=list(map(transfer, job.staging)),
        substitutions=list(map(substitution, job.substitutions)),
        sweep={},
        max_concurrent=None,
    )
    return Job(**vars(job) | changes)  # twice as quick as `attrs.evolve`
