"""Sweeps by `Job.sweep`: a member for each combination of values, with those in place of {NAME}."""

import itertools
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any
from urllib.parse import quote, urlsplit

import attrs

from besgate.hookspecs import Sweep, hookimpl, reads
from besgate.model import (
    SWEEP_PLACEHOLDER,
    InvalidRequest,
    Job,
    Loop,
    Staging,
    Substitution,
    TooLarge,
    Trait,
    UnsupportedFeature,
    sweep_values,
)

_MAX_FILLED = 2 * 1024 * 1024
_PATHS = Job.fields_with(Trait.PATH)


@hookimpl
@reads(all_with=("sweep",))
def besgate_sweep(job: Job | None) -> Sweep | None:
    return ValueSweep(job) if job and job.sweep else None


class ValueSweep(Sweep):
    def __init__(self, job: Job) -> None:
        self._job, self._values = job, list(map(sweep_values, job.sweep.values()))
        for (name, written), values in zip(job.sweep.items(), self._values, strict=True):
            if isinstance(values, Loop) and _lacks_step(written, values):
                remedy = "needs a step, as FIRST..LAST:STEP, or list the values"
                raise InvalidRequest(f"sweep: {name}={written} {remedy}", ["sweep"])
        self.size = math.prod(v.size if isinstance(v, Loop) else len(v) for v in self._values)

    def members(self) -> Iterator[Job]:
        """The last parameter changes fastest."""
        _check_placeholders(job := self._job)
        for values in itertools.product(*self._values):
            yield _member(job, dict(zip(job.sweep, values, strict=True)))


def _lacks_step(written: str, loop: Loop) -> bool:
    """Whether it is a range for which the default step, 1, is unlikely to be what was meant."""
    if ":" in written:
        return False
    return "e" in written.lower() or (Fraction(loop.end) - Fraction(loop.start)).denominator > 1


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
        "staging": [logins, [attrs.astuple(e.credential) for e in job.staging if e.credential]],
    }
    for name, value in places.items():
        if found := job.sweep.keys() & SWEEP_PLACEHOLDER.findall(repr(value)):
            where = "a login" if name == "staging" else name
            raise UnsupportedFeature(f"{{{min(found)}}} cannot be swept in {where}", [name])


def _member(job: Job, values: Mapping[str, str]) -> Job:
    longest = max(map(len, values.values()))

    def filled(text: str, values: Mapping[str, str] = values) -> str:
        if "{" not in text:
            return text
        if text.count("{") * longest > _MAX_FILLED:
            raise TooLarge("a text is too long once the sweep's values are in it", ["sweep"])
        return SWEEP_PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)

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

    texts: dict[str, Any] = {n: at(n, t) for n in ("name", *_PATHS) if (t := getattr(job, n))}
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
