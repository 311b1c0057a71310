"""What the engine counts, in memory. The front asks for `EngineMetrics` when they are wanted."""

import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from besgate.backend import BackendError, Deferred, Rejected, Unavailable
from besgate.engine.transaction import Transaction
from besgate.jobdir.roots import UNUSABLE
from besgate.model import Phase
from besgate.model.metrics import Histogram
from besgate.process.channel import Ineligible
from besgate.store import JobRecord
from besgate.worker.control import Effect
from besgate.worker.inspect import InspectionResult
from besgate.worker.submit import Receipt

T = TypeVar("T")

_KINDS = {Unavailable: "unavailable", Deferred: "deferred", Rejected: "rejected"}
_BY_GRAVITY = ("unavailable", "unknown", "deferred", "rejected")
_CALLS = ("submit", "poll", "cancel", "control", "postmortem", "inventory", "access_rules")
_INVENTORY_TASKS = ("nodes", "queues", "advertisement", "hides_jobs")


class Meters:
    """Every series of a backend is there from the start, or a rate would miss its first step."""

    def __init__(self) -> None:
        self.calls = {call: Histogram() for call in _CALLS}
        self.failures = {call: dict.fromkeys(_BY_GRAVITY, 0) for call in _CALLS}
        self.lag = Histogram()
        self.awaiting_directory: set[int] = set()
        self._began = time.time()
        self._ready_since: dict[int, float] = {}
        """For the jobs that had to wait for something else first."""

    async def timed(
        self, task: Callable[..., Any], arguments: Sequence[Any], work: Awaitable[T]
    ) -> T:
        if (call := _call_of(task.__name__, arguments)) is None:
            return await work
        began = time.monotonic()
        try:
            result = await work
        except Ineligible:
            raise  # no worker was started, so the scheduler was not asked
        except BackendError as error:
            self._count(call, began, [error])
            raise
        self._count(call, began, _errors_in(call, result))
        return result

    def _count(self, call: str, began: float, errors: Iterable[BackendError]) -> None:
        self.calls[call].observe(time.monotonic() - began)
        if kinds := {_KINDS.get(type(error), "unknown") for error in errors}:
            self.failures[call][min(kinds, key=_BY_GRAVITY.index)] += 1

    def note_waits(self, jobs: Iterable[JobRecord]) -> None:
        for job in jobs:
            if UNUSABLE in (job.reason or "") and not job.outcome:
                self.awaiting_directory.add(job.id)
            else:
                self.awaiting_directory.discard(job.id)

    def after_commit(self, changes: Transaction) -> None:
        self.note_waits(changes.changed.values())
        for job in changes.changed.values():
            was = changes.before[job.id].phase
            if job.phase is Phase.READY and was not in (Phase.READY, Phase.SUBMITTING):
                self._ready_since[job.id] = changes.now
            elif job.phase not in (Phase.READY, Phase.SUBMITTING):
                since = self._ready_since.pop(job.id, max(job.created_at, self._began))
                if was is Phase.SUBMITTING and job.native_id:
                    self.lag.observe(max(changes.now - since, 0))


def _call_of(task: str, arguments: Sequence[Any]) -> str | None:
    if task in _INVENTORY_TASKS:
        return "inventory"
    if task != "inspect_attempts":
        return task if task in _CALLS else None
    if any(inspection.cancel for inspection in arguments[0]):
        return "cancel"
    # Any other only looks at directories.
    return "postmortem" if any(inspection.postmortem for inspection in arguments[0]) else None


def _errors_in(call: str, result: Any) -> Iterator[BackendError]:
    """A task that takes a batch has an error for each member, rather than raise one."""
    if call == "cancel" and isinstance(result, Mapping):
        yield from map(BackendError, result.values())
    elif call in ("submit", "cancel", "control"):
        for answer in result:
            match answer:
                case Receipt(failure=failure, offered=True) | Effect(complaint=failure) if failure:
                    yield failure.error
                case InspectionResult(not_cancelled=str(problem)):
                    yield BackendError(problem)
