"""One backend's share of the engine: what its steps have in common, and how they call it.

Each step works in rounds, and sleeps until it is woken.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from besgate.backend import (
    Backend,
    BackendError,
    Capability,
    CommandBackend,
    Forwarder,
    Handle,
    Report,
    Settings,
)
from besgate.engine.active_jobs import ActiveJobs
from besgate.engine.meters import Meters
from besgate.engine.transaction import as_stored
from besgate.jobdir.roots import top_of
from besgate.model import Phase
from besgate.model.checks import printable
from besgate.model.metrics import BackendMetrics, EngineMetrics
from besgate.process.channel import Ineligible
from besgate.process.pool import Worker, Workers
from besgate.store import Delays, JobRecord, Trouble
from besgate.store.attempts import handle_of
from besgate.store.pieces import REST_SECONDS
from besgate.store.records import grouped
from besgate.worker import control
from besgate.worker.directories import mark_root
from besgate.worker.inspect import Inspection, InspectionResult, inspect_attempts

log = logging.getLogger(__name__)

_COMPLAINT_SECONDS = 300
_RETRIES_TO_FORGET = 3
_ROUND_SECONDS = 5.0
_WITNESSES = 10
_IN_LINE = (Phase.STAGING_IN, Phase.READY, Phase.STAGING_OUT)
K = TypeVar("K")
T = TypeVar("T")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")
Reports = dict[str, list[Report]]
"""By tag."""


class Wakeup(asyncio.Event):
    async def sleep(self, seconds: float | None, *, has_more: bool = False) -> None:
        """Wait until it is set, unless it has been since the last sleep. None sets no limit. A step
        that has done only a piece of its work rests briefly, whatever it has set meanwhile."""
        if has_more:
            self.clear()
            seconds = REST_SECONDS
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wait()
        self.clear()


class PerAccount:
    """Runs one piece of work at a time for each account. A round waits only briefly for them, so a
    worker that hangs holds up no other account's."""

    def __init__(self) -> None:
        self._running: dict[object, asyncio.Task[None]] = {}

    async def run(
        self, work: Callable[[K, list[T]], Coroutine[Any, Any, None]], groups: Mapping[K, list[T]]
    ) -> None:
        for account, members in groups.items():
            if account not in self._running:
                self._running[account] = task = asyncio.create_task(work(account, members))
                # Its failure is raised below, unless the engine has ended of the same by then.
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
        if self._running:
            await asyncio.wait(self._running.values(), timeout=_ROUND_SECONDS)
        for done in [account for account, task in self._running.items() if task.done()]:
            self._running.pop(done).result()


class BackendHealth:
    def __init__(self, backend: "BackendState") -> None:
        self._backend = backend
        self.recheck = Wakeup()
        """Set it to have the service see for itself, soon, whether the scheduler answers."""
        self.polls_fail = False
        """The service's own last poll has failed."""
        self.broken_at: dict[str, float] = {}
        """When each account's worker last failed. An answer from any user's worker clears it."""
        self._quiet_until: dict[tuple[str, str], float] = {}

    @property
    def user_workers_fail(self) -> bool:
        """At a site it takes two accounts, since a user can break their own worker.

        An old failure is forgotten. Its call would have been tried again by now if it were still
        needed, and otherwise nothing would ever show a recovery.
        """
        settings, enough = self._backend.settings, 2 if self._backend.site_mode else 1
        since = time.monotonic() - _RETRIES_TO_FORGET * max(settings.max_poll_interval, 1)
        return sum(at > since for at in self.broken_at.values()) >= enough

    def complain(self, action: str, account: str, problem: object, job: int | None = None) -> None:
        """Log it only once in a while, as one user's trouble must not fill the log."""
        if (now := time.monotonic()) > self._quiet_until.get((action, account), 0):
            self._quiet_until[action, account] = now + _COMPLAINT_SECONDS
            message = "cannot %s of %s, and will try again: %.1000r"
            fields = {"backend": self._backend.name, "job": job}
            log.warning(message, action, account, problem, extra=fields)


class BackendState:
    def __init__(
        self,
        name: str,
        driver: Backend[Any],
        active: ActiveJobs,
        workers: Workers,
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        audit: Callable[..., None],
        site_mode: bool,
    ) -> None:
        """`spawn` runs something alongside, so that one account's slow worker holds up no other."""
        self.name, self.active, self.store = name, active, active.store
        self.workers, self.spawn, self.audit = workers, spawn, audit
        self.settings: Settings = driver.settings
        self.capabilities = driver.capabilities
        self.operator_only, self.forwards = driver.operator_only, isinstance(driver, Forwarder)
        self.queueing = Capability.QUEUEING in driver.capabilities
        """Whether the backend is a scheduler, with a queue of its own."""
        self.has_operators = self.queueing and driver.has_operators
        """The scheduler checks who may act on a job, so the service's account may try."""
        self.site_mode = site_mode and not self.forwards
        """Then a user's worker speaks for that user's jobs alone, and never for the scheduler."""
        self.hides_jobs = self.site_mode
        """The service's account cannot see users' jobs. A site assumes so until it has asked."""
        has_own_indices = Capability.OWN_INDICES in driver.capabilities
        self.index_variable = driver.index_variable if has_own_indices else None
        """The backend's, if its arrays can have their users' own indices."""
        self.ordering = driver.ordering_options if isinstance(driver, CommandBackend) else ()
        """The backend's options with which a job can wait for earlier ones by their name."""
        self.would_activate: Callable[[Sequence[JobRecord]], bool] = lambda _: True
        """Whether the activation filters would let all these go now."""
        self.busy: set[str | None] = set()
        """The tags whose submission or inspection is under way. No second one starts meanwhile."""
        self.submitting: set[str] = set()
        """The owners whose jobs are being submitted."""
        self.activity = Wakeup()
        """It wakes the poller. See `wake`."""
        self.last_activity: dict[str | None, float] = {None: time.monotonic()}
        """By account. None is the backend as a whole."""
        self.room = Wakeup()
        """It wakes the dispatcher: a job may be ready, or a slot free."""
        self.part_way: dict[object, set[int]] = {}
        """By step: the sweeps of which it has let only a piece go. They may be one array."""
        self.marked: set[str] = set()
        """See `mark_roots`."""
        self.meters, self.health = Meters(), BackendHealth(self)
        self.delays = {phase: self.store.backends.delays(name, phase) for phase in _IN_LINE}
        self.meters.note_waits(active.in_flight.values())
        active.observers.append(self.meters.after_commit)

    def note_out_of_reach(self, job: JobRecord) -> None:
        """It cannot be followed or cancelled, so its slots go to others."""
        if job.id not in self.active.out_of_reach:
            self.active.out_of_reach.add(job.id)
            self.room.set()

    def note_part_way(self, step: object, sweeps: Iterable[int | None]) -> None:
        if self.part_way.get(step):
            self.room.set()
        self.part_way[step] = set(filter(None, sweeps))

    def wake(self, account: str | None) -> None:
        """Something has happened, so more is likely to: poll soon, and often for a while."""
        self.last_activity[account] = time.monotonic()
        self.activity.set()

    def note_delays(self, phase: Phase, delays: Delays) -> None:
        """Store why jobs wait, if that has changed."""
        if delays != self.delays[phase]:
            self.store.backends.set_delays(self.name, phase, delays)
            self.delays[phase] = delays

    async def call(
        self, account: str | None, task: Callable[[Forwarder[Any], *Ts], R], *arguments: *Ts
    ) -> R:
        """Have an account's worker, or else the service's, do a task on the backend."""
        worker = self._worker(account)
        work = worker.call(task, self.name, *arguments)
        try:
            result = await self.meters.timed(task, arguments, work)
        except BackendError as error:
            if account and worker.broken and not isinstance(error, Ineligible):
                self.health.broken_at[account] = time.monotonic()
            raise
        if account:
            self.health.broken_at.clear()
        return result

    async def poll(self, handles: Iterable[Handle], account: str | None = None) -> Reports | None:
        """Poll as an account, or else as the service. None if the scheduler failed to answer."""
        try:
            reports = await self.call(account, control.poll, iter(handles))
        except Ineligible:
            raise
        except BackendError as error:
            if account:
                self.health.complain("poll the jobs", account, error)
                self.health.recheck.set()
            else:
                self.health.polls_fail = True
                self.note_health(error)
            return None
        if not account:
            self.health.polls_fail = False
            self.note_health(None)
        return grouped(reports, lambda report: report.tag)

    async def for_each(
        self,
        account: str | None,
        task: Callable[[Forwarder[Any], tuple[T, ...], *Ts], Sequence[R]],
        members: Sequence[T],
        *more: *Ts,
    ) -> Sequence[R]:
        """As `call`, for a task that answers for each member of a batch."""
        answers = await self.call(account, task, tuple(members), *more)
        if len(answers) != len(members):
            raise BackendError(f"got {len(answers)} answers for a batch of {len(members)}")
        return answers

    async def inspect(self, account: str, each: Sequence[Inspection]) -> Sequence[InspectionResult]:
        return await self.for_each(account, inspect_attempts, each)

    def note_health(self, error: BackendError | None, account: str | None = None) -> None:
        """Store and log any change, after a call by an account's worker or the service's."""
        is_ours = self._worker(account).broken  # then the worker has failed, and not the scheduler
        trouble = Trouble(printable(str(error)), is_ours) if error else None
        if trouble == self.store.backends.trouble(self.name):
            return
        self.store.backends.set_trouble(self.name, trouble)
        change = "answers again"
        if trouble:
            change = f"{'cannot be called' if is_ours else 'does not answer'}: {trouble.words}"
            self.health.recheck.set()
        log.warning("the scheduler %s", change, extra={"backend": self.name})

    def _worker(self, account: str | None) -> Worker:
        return self.workers.user(account) if account else self.workers.of_backend(self.name)


def inspection_of(job: JobRecord, **asked: Any) -> Inspection:
    return Inspection(handle=handle_of(job, job.native_id), attempt=job.attempt, **asked)


def engine_metrics(
    backends: Mapping[str, BackendState], traffic: Mapping[str, int], winding_down: bool
) -> EngineMetrics:
    readings = {
        name: BackendMetrics(
            calls=backend.meters.calls,
            failures=backend.meters.failures,
            lag=backend.meters.lag,
            slots=backend.settings.slots,
            slots_used=backend.active.slot_use().by_owner.total(),
            user_workers_fail=backend.health.user_workers_fail,
            awaiting_directory=len(backend.meters.awaiting_directory),
        )
        for name, backend in backends.items()
    }
    wound_down = winding_down and not any(backend.submitting for backend in backends.values())
    return EngineMetrics(backends=readings, traffic=dict(traffic), wound_down=wound_down)


async def mark_roots(
    backend: BackendState, jobs: Sequence[JobRecord], *, may_have_files: bool = False
) -> None:
    """Mark the roots of one account's jobs before they are used. Raises `Deferred` if the jobs must
    wait. `jobdir.roots` says what the mark is for.

    A root that has lost its mark is either not mounted or was removed, as by a purge of scratch. It
    is marked anew only if it is on the same file system, and no unfinished job misses its files.
    """
    neighbours = {job.home.rpartition("/")[0]: job for job in jobs}.values()
    for root, job in {top_of(Path(job.home)).parent: job for job in neighbours}.items():
        key = f"mount:{job.account}:{root}"
        if backend.forwards or (key in backend.marked and not backend.meters.awaiting_directory):
            continue
        known = backend.store.key_values.get(key, str)
        # No job has files in a root that was never marked, even if a restore has it as in flight.
        homes = backend.store.jobs.homes_in_use(
            job.account, f"{root}/", _WITNESSES, adopted=bool(known)
        )
        witnesses = tuple(map(Path, (*homes, *([job.home] if known and may_have_files else ()))))
        mount = as_stored(await backend.call(job.account, mark_root, root, known, witnesses))
        if mount != known:
            backend.audit("mark root", key=key, mount=mount)
            backend.store.key_values.set(key, mount)
        backend.marked.add(key)
