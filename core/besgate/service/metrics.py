"""The metrics, in Prometheus's text format. No label has a user's name, or any of their text."""

import itertools
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from attrs import frozen
from prometheus_client import CollectorRegistry, Metric, generate_latest

from besgate.config import Config
from besgate.engine.meters import BOUNDS, BackendReading, Histogram
from besgate.model import Outcome, Phase, State
from besgate.service.health import Findings
from besgate.store import BACKED_UP_AT, Store

_DIRECTIONS = ("stage_in", "stage_out", "upload", "download")

_Series = Mapping[Any, float | Histogram]
"""By a tuple of the labels' values."""


@frozen(kw_only=True, eq=False)
class Scrape:
    config: Config
    store: Store
    findings: Findings
    version: str
    accepting: bool
    engine_starts: int
    traffic: Mapping[str, int]
    """The front's own."""

    def text(self) -> bytes:
        (registry := CollectorRegistry()).register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_the_state()
        yield from self._of_this_service()
        if reading := self.findings.reading:
            yield from _of_the_engine(reading.backends)

    def _of_the_state(self) -> Iterator[Metric]:
        """These are the same on every replica."""
        backends, counts = self.config.backends, self.store.counts
        states, phases, ended = (
            Counter[tuple[str, ...]](dict.fromkeys(itertools.product(backends, values), 0))
            for values in (State, (each for each in Phase if each is not Phase.DONE), Outcome)
        )
        for backend, phase, state, jobs in counts.unfinished():
            states[backend, state] += jobs
            phases[backend, phase] += jobs
        for backend, outcome, kept, ever in counts.ended():
            states[backend, Outcome(outcome).state] += kept
            ended[backend, outcome] += ever
        yield _gauge("jobs", "Jobs that the service has.", "backend state", states)
        yield _gauge("unfinished_jobs", "Jobs that have not ended.", "backend phase", phases)
        yield _counter("jobs_ended", "Jobs that have ever ended.", "backend outcome", ended)
        up = {(name,): answers for name, answers in self.findings.schedulers.items()}
        yield _gauge("scheduler_up", "Whether the scheduler answered when asked.", "backend", up)
        yield _gauge("accepting", "Whether new jobs are accepted.", "", {(): self.accepting})
        if at := self.store.key_values.get(BACKED_UP_AT, float):
            yield _gauge("backup_timestamp_seconds", "When the last backup was made.", "", {(): at})

    def _of_this_service(self) -> Iterator[Metric]:
        reading = self.findings.reading
        checks = {(name,): passes for name, passes in self.findings.own.items()}
        yield _gauge("build_info", "The version.", "version", {(self.version,): 1})
        yield _gauge("check_ok", "Whether a check of readiness passes.", "check", checks)
        yield _gauge("engine_here", "Whether the engine runs here.", "", {(): bool(reading)})
        yield _counter("engine_starts", "Engines started here.", "", {(): self.engine_starts})
        free = shutil.disk_usage(self.config.state).free
        yield _gauge("state_free_bytes", "Room on the state's file system.", "", {(): free})
        # Each process has its own directions, so that a counter starts again only with its own.
        moved = {**dict.fromkeys(_DIRECTIONS[2:], 0), **self.traffic}
        if reading:
            moved |= {way: reading.traffic.get(way, 0) for way in _DIRECTIONS[:2]}
        series = {(way,): size for way, size in moved.items()}
        yield _counter("staging_bytes", "Bytes of users' files moved.", "direction", series)


def _of_the_engine(backends: Mapping[str, BackendReading]) -> Iterator[Metric]:
    each = backends.items()
    yield _family(
        "histogram",
        "scheduler_call_seconds",
        "How long calls to the scheduler took. A batch is one call.",
        "backend call",
        {(name, call): times for name, of in each for call, times in of.calls.items()},
    )
    yield _counter(
        "scheduler_call_failures",
        "Calls to the scheduler that failed, in whole or in part.",
        "backend call kind",
        {
            (name, call, kind): count
            for name, of in each
            for call, kinds in of.failures.items()
            for kind, count in kinds.items()
        },
    )
    yield _family(
        "histogram",
        "dispatch_lag_seconds",
        "From when a job was ready until the scheduler had it.",
        "backend",
        {(name,): of.lag for name, of in each},
    )
    yield _gauge("slots", "The backend's slots.", "backend", {(n,): of.slots for n, of in each})
    waiting = {(name,): of.awaiting_directory for name, of in each}
    meaning = "Jobs that wait because their directories cannot be read or written."
    yield _gauge("jobs_awaiting_directory", meaning, "backend", waiting)
    used = {(name,): of.slots_used for name, of in each}
    yield _gauge("slots_used", "Slots of the jobs in the scheduler.", "backend", used)


def _gauge(name: str, meaning: str, labels: str, series: _Series) -> Metric:
    return _family("gauge", name, meaning, labels, series)


def _counter(name: str, meaning: str, labels: str, series: _Series) -> Metric:
    return _family("counter", name, meaning, labels, series)


def _family(kind: str, name: str, meaning: str, labels: str, series: _Series) -> Metric:
    family = Metric(name := f"besgate_{name}", meaning, kind)
    for values, value in series.items():
        own = dict(zip(labels.split(), map(str, values), strict=True))
        if not isinstance(value, Histogram):
            family.add_sample(f"{name}_total" if kind == "counter" else name, own, value)
            continue
        for bound, count in zip((*BOUNDS, "+Inf"), itertools.accumulate(value.counts), strict=True):
            family.add_sample(f"{name}_bucket", own | {"le": str(bound)}, count)
        family.add_sample(f"{name}_count", own, sum(value.counts))
        family.add_sample(f"{name}_sum", own, value.total)
    return family
