"""The metrics, in Prometheus's text format."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from attrs import frozen
from prometheus_client import CollectorRegistry, Metric, generate_latest

from besgate.model import Outcome, Phase, State
from besgate.model.metrics import BOUNDS, BackendMetrics, Histogram, Metrics

_DIRECTIONS = ("stage_in", "stage_out", "upload", "download")

_Series = Mapping[Any, float | Histogram]
"""By a tuple of the labels' values."""


def text_of(metrics: Metrics) -> bytes:
    (registry := CollectorRegistry()).register(_Collector(metrics))
    return generate_latest(registry)


@frozen(eq=False)
class _Collector:
    _metrics: Metrics

    def collect(self) -> Iterator[Metric]:
        yield from _of_the_state(self._metrics)
        yield from _of_this_service(self._metrics)
        if engine := self._metrics.health.engine:
            yield from _of_the_engine(engine.backends)


def _of_the_state(metrics: Metrics) -> Iterator[Metric]:
    """These are the same on every replica."""
    states, phases, ended = (
        Counter[tuple[str, ...]](dict.fromkeys(itertools.product(metrics.backends, values), 0))
        for values in (State, (each for each in Phase if each is not Phase.DONE), Outcome)
    )
    for backend, phase, state, jobs in metrics.unfinished:
        states[backend, state] += jobs
        phases[backend, phase] += jobs
    for backend, outcome, kept, ever in metrics.ended:
        states[backend, Outcome(outcome).state] += kept
        ended[backend, outcome] += ever
    yield _gauge("jobs", "Jobs that the service has.", "backend state", states)
    yield _gauge("unfinished_jobs", "Jobs that have not ended.", "backend phase", phases)
    yield _counter("jobs_ended", "Jobs that have ever ended.", "backend outcome", ended)
    up = {(name,): answers for name, answers in metrics.health.schedulers.items()}
    yield _gauge("scheduler_up", "Whether the scheduler answered when asked.", "backend", up)
    yield _gauge("accepting", "Whether new jobs are accepted.", "", {(): metrics.accepting})
    if at := metrics.backed_up_at:
        yield _gauge("backup_timestamp_seconds", "When the last backup was made.", "", {(): at})


def _of_this_service(metrics: Metrics) -> Iterator[Metric]:
    engine = metrics.health.engine
    checks = {(name,): passes for name, passes in metrics.health.checks.items()}
    yield _gauge("build_info", "The version.", "version", {(metrics.version,): 1})
    yield _gauge("check_ok", "Whether a check of readiness passes.", "check", checks)
    yield _gauge("engine_here", "Whether the engine runs here.", "", {(): bool(engine)})
    yield _counter("engine_starts", "Engines started here.", "", {(): metrics.engine_starts})
    free = metrics.state_free_bytes
    yield _gauge("state_free_bytes", "Room on the state's file system.", "", {(): free})
    # Each process has its own directions, so that a counter starts again only with its own.
    moved = {**dict.fromkeys(_DIRECTIONS[2:], 0), **metrics.traffic}
    if engine:
        moved |= {way: engine.traffic.get(way, 0) for way in _DIRECTIONS[:2]}
    series = {(way,): size for way, size in moved.items()}
    yield _counter("staging_bytes", "Bytes of users' files moved.", "direction", series)


def _of_the_engine(backends: Mapping[str, BackendMetrics]) -> Iterator[Metric]:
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
