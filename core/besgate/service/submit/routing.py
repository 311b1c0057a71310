"""Which backend gets a job that names none: of those that would admit it, the best placed."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import attrs
from attrs import frozen

from besgate.config import Config
from besgate.model import (
    BesgateError,
    InvalidRequest,
    NotAccepting,
    NotAuthorized,
    ServiceUnavailable,
    State,
    UnsupportedFeature,
)
from besgate.service.access.callers import Caller
from besgate.service.submit import sweeps
from besgate.service.submit.admission import Admission, AdmittedJob
from besgate.service.submit.submitted import Submitted, bound_for, job_of
from besgate.store import Inventory, Store

_RECOUNT_SECONDS = 1.0
# If no backend takes the job, the first of these that any has raised is the kind of the fault.
_REFUSALS = (NotAccepting, ServiceUnavailable, UnsupportedFeature, InvalidRequest, NotAuthorized)


@frozen(kw_only=True)
class Standing:
    """How well placed a backend is to take another job."""

    healthy: bool
    """It answers, and not all of its nodes are offline."""
    pending: int
    load: float
    """Pending jobs and busy CPUs, for each CPU that is online."""

    @classmethod
    def of(cls, inventory: Inventory | None, jobs: Counter[State], failing: bool = False) -> Self:
        nodes = inventory.nodes if inventory else ()
        online = [node for node in nodes if node.online]
        busy = max(sum(node.cpus_used or 0 for node in online), jobs[State.RUNNING])
        return cls(
            healthy=inventory is not None and not failing and bool(online or not nodes),
            pending=jobs[State.PENDING],
            load=(jobs[State.PENDING] + busy) / (sum(node.cpus or 1 for node in online) or 1),
        )


class Standings:
    """Jobs are counted in the store once a second. Those that are accepted in between are added,
    and so are those that are still on their way to the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._counted: dict[str, tuple[float, Counter[State]]] = {}
        self._unstored: dict[object, Counter[str]] = {}
        """For each request that is under way, its jobs by backend."""
        self._lock = threading.Lock()  # large requests are routed on threads

    def of(self, backend: str) -> Standing:
        known = self._store.backends
        failing = known.problem(backend) is not None
        return Standing.of(known.inventory(backend), self._counts(backend), failing)

    @contextlib.contextmanager
    def adding(self) -> Iterator[Callable[[str, int], None]]:
        """A function that adds jobs to a backend, for a block that ends once they are stored."""
        jobs = Counter[str]()

        def add(backend: str, count: int) -> None:
            with self._lock:
                jobs[backend] += count
                if backend in self._counted:
                    self._counted[backend][1][State.PENDING] += count

        with self._lock:
            self._unstored[add] = jobs
        try:
            yield add
        finally:
            with self._lock:
                del self._unstored[add]

    def _counts(self, backend: str) -> Counter[State]:
        with self._lock:
            due, counts = self._counted.get(backend, (0, Counter()))
            if (now := time.monotonic()) >= due:
                counts = self._store.jobs.unfinished_by_state(backend)
                counts[State.PENDING] += sum(jobs[backend] for jobs in self._unstored.values())
                self._counted[backend] = now + _RECOUNT_SECONDS, counts
            return counts


@frozen(kw_only=True)
class Candidate:
    """A backend that would take the job."""

    backend: str
    preference: float
    standing: Standing
    is_full: bool

    @property
    def rank(self) -> tuple[bool, bool, float, float]:
        return not self.standing.healthy, self.is_full, -self.preference, self.standing.load


@frozen
class Route:
    request: Submitted
    """It names its backend, if there was a choice or an extension implies one."""
    candidates: Sequence[Candidate] = ()
    """The best first."""
    refusals: dict[str, BesgateError] = attrs.Factory(dict)


class Router:
    def __init__(
        self, config: Config, admission: Admission, standing: Callable[[str], Standing]
    ) -> None:
        self._admission, self._standing = admission, standing
        self._jobs_per_request = config.limits.jobs_per_request
        self._choices = config.routed_backends
        self._choosing = threading.Lock()

    def route(
        self, request: Submitted, caller: Caller, add: Callable[[str, int], None] = lambda *_: None
    ) -> Route:
        """If there is a choice, `add` counts the jobs for their backend before the next one."""
        for extension in self._admission.extensions:
            if extension.name in (job := job_of(request)).extensions:
                request = bound_for(extension.backend(extension.value(job)), request)
        if len(self._choices) == 1 or job_of(request).backend:
            return Route(request)
        placements, refusals = dict[str, tuple[AdmittedJob, int]](), dict[str, BesgateError]()
        for name in self._choices:
            try:
                # A template that names a backend makes every try end there.
                admitted, size = self._try(bound_for(name, request), caller)
                placements[admitted.backend] = admitted, size
            except _REFUSALS as refusal:
                refusals[name] = refusal
        if not placements:
            raise _none_can(refusals)
        with self._choosing:
            candidates = (self._candidate(admitted) for admitted, _ in placements.values())
            ranked = sorted(candidates, key=lambda candidate: candidate.rank)
            add(best := ranked[0].backend, placements[best][1])
        return Route(bound_for(best, request), ranked, refusals)

    def _try(self, request: Submitted, caller: Caller) -> tuple[AdmittedJob, int]:
        """With the number of jobs. A sweep goes where its first member would."""
        admission = self._admission
        request, _ = admission.read_script(request)
        if size := sweeps.size(request):
            sweeps.check_size(request, self._jobs_per_request)
            request, _ = admission.read_script(next(sweeps.members(request, admission.extensions)))
        admitted, _ = admission.admit(request, caller.submitter, caller.login, is_choice=True)
        return admitted, size or 1

    def _candidate(self, admitted: AdmittedJob) -> Candidate:
        settings = self._admission.backends[admitted.backend].settings
        standing = self._standing(admitted.backend)
        return Candidate(
            backend=admitted.backend,
            preference=settings.preference + admitted.preference,
            standing=standing,
            is_full=settings.spill_at is not None and standing.pending >= settings.spill_at,
        )


def _none_can(refusals: dict[str, BesgateError]) -> BesgateError:
    errors = list(refusals.values())
    if len(set(map(str, errors))) == 1:
        return errors[0]
    kind = next(kind for kind in _REFUSALS if any(isinstance(error, kind) for error in errors))
    causes = " ".join(f"[{name}] {error}." for name, error in refusals.items())
    names = dict.fromkeys(name for error in errors for name in error.names)
    return kind(f"no backend can take the job. {causes}", names)
