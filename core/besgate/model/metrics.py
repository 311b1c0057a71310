"""What the service has counted and found. None of it has a user's name, or any of their text."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import define, field, frozen

BOUNDS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 60.0, 300.0, 1800.0, 10800.0)
"""The upper bounds of a histogram's buckets, in seconds."""


@define
class Histogram:
    counts: list[int] = field(factory=lambda: [0] * (len(BOUNDS) + 1))
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds


@frozen(kw_only=True)
class BackendMetrics:
    calls: Mapping[str, Histogram]
    failures: Mapping[str, Mapping[str, int]]
    """By call, and then by the kind of error."""
    lag: Histogram
    """From when a job is ready until the scheduler has it."""
    slots: int
    slots_used: int
    user_workers_fail: bool
    awaiting_directory: int


@frozen(kw_only=True)
class EngineMetrics:
    backends: Mapping[str, BackendMetrics]
    traffic: Mapping[str, int]
    wound_down: bool
    """It submits no more, and has recorded the answer to every submission."""


@frozen(kw_only=True)
class Health:
    checks: Mapping[str, bool]
    """Whether each part of the service works, by the name of its check."""
    schedulers: Mapping[str, bool]
    """Whether each answered its last call. Empty if the database cannot say."""
    engine: EngineMetrics | None
    """If the engine runs here."""


@frozen(kw_only=True)
class Metrics:
    health: Health
    version: str
    accepting: bool
    backends: Sequence[str]
    unfinished: Sequence[Sequence[Any]]
    """A backend, a phase and a state, with their number of jobs."""
    ended: Sequence[Sequence[Any]]
    """A backend and an outcome, with how many such jobs are kept, and how many there ever were."""
    backed_up_at: float | None
    engine_starts: int
    state_free_bytes: int
    traffic: Mapping[str, int]
    """The bytes of users' files that the front has moved, by direction."""
