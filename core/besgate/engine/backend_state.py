"""One backend's share of the engine: what its steps have in common, and how they call it."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from attrs import define, field

from besgate.backend import BackendError, Capability, Handle, Report, Settings
from besgate.engine.active_jobs import ActiveJobs
from besgate.engine.meters import Meters
from besgate.engine.rounds import Wakeup
from besgate.engine.transaction import as_stored
from besgate.jobdir.roots import top_of
from besgate.model import Action, Phase
from besgate.model.checks import printable
from besgate.process.channel import Ineligible
from besgate.process.pool import Worker, Workers
from besgate.store import Delays, JobRecord, Store, Trouble
from besgate.store.records import grouped
from besgate.worker.tasks import Tasks

log = logging.getLogger(__name__)

_COMPLAINT_SECONDS = 300
_RETRIES_TO_FORGET = 3
T = TypeVar("T")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")
Reports = dict[str, list[Report]]
"""By tag."""
_WITNESSES = 10


class BackendHealth:
    def __init__(self, backend: str, settings: Settings, site_mode: bool, store: Store) -> None:
        self._backend, self._settings, self._site_mode = backend, settings, site_mode
        self._store = store
        self.recheck = Wakeup()
        """Set it to have the service see for itself, soon, whether the scheduler answers."""
        self.polls_fail = False
        """The service's own last poll has failed."""
        self._broken_at: dict[str, float] = {}
        """The accounts whose workers have failed since any user's last answered."""
        self._quiet_until: dict[tuple[str, str], float] = {}

    def note_scheduler(self, error: BackendError | None, *, is_ours: bool) -> None:
        """Store and log any change. `is_ours` says that the worker failed, not the scheduler."""
        trouble = Trouble(printable(str(error)), is_ours) if error else None
        if trouble == self._store.backends.trouble(self._backend):
            return
        self._store.backends.set_trouble(self._backend, trouble)
        change = "answers again"
        if trouble:
            change = f"{'cannot be called' if is_ours else 'does not answer'}: {trouble.words}"
            self.recheck.set()
        log.warning("the scheduler %s", change, extra={"backend": self._backend})

    def note_user_worker(self, account: str, *, works: bool) -> None:
        if works:
            self._broken_at.clear()
        else:
            self._broken_at[account] = time.monotonic()

    @property
    def user_workers_fail(self) -> bool:
        """At a site it takes two accounts, since a user can break their own worker.

        An old failure is forgotten. Its call would have been tried again by now if it were still
        needed, and otherwise nothing would ever show a recovery.
        """
        since = time.monotonic() - _RETRIES_TO_FORGET * max(self._settings.max_poll_interval, 1)
        return sum(at > since for at in self._broken_at.values()) >= (2 if self._site_mode else 1)

    def complain(self, action: str, account: str, problem: object, job: int | None = None) -> None:
        """Log it only once in a while, as one user's trouble must not fill the log."""
        if (now := time.monotonic()) > self._quiet_until.get((action, account), 0):
            self._quiet_until[action, account] = now + _COMPLAINT_SECONDS
            message = "cannot %s of %s, and will try again: %.1000r"
            fields = {"backend": self._backend, "job": job}
            log.warning(message, action, account, problem, extra=fields)


@define(kw_only=True)
class BackendState:
    name: str
    settings: Settings
    site_mode: bool
    """Then a user's worker speaks for that user's jobs alone, and never for the scheduler."""
    capabilities: frozenset[Capability]
    operator_only: frozenset[Action]
    hides_jobs: bool
    """The service's account cannot see users' jobs. A site assumes so until it has asked."""
    forwards: bool
    index_variable: str | None = None
    """The backend's, if its arrays can have their users' own indices."""
    ordering_options: Sequence[str] = ()
    """The backend's, with which a job can wait for earlier ones by their name."""
    would_activate: Callable[[Sequence[JobRecord]], bool] = lambda _: True
    """Whether the activation filters would let all these go now."""
    audit: Callable[..., None] = lambda *_, **__: None
    store: Store
    active: ActiveJobs
    workers: Workers
    spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
    """Run something alongside, so that one account's slow worker holds up no other account."""
    busy: set[str | None] = field(factory=set)
    """The tags whose submission or inquiry is under way. No second one starts meanwhile."""
    activity: Wakeup = field(factory=Wakeup)
    """It wakes the poller. See `wake`."""
    last_activity: dict[str | None, float] = field(factory=lambda: {None: time.monotonic()})
    """By account. None is the backend as a whole."""
    room: Wakeup = field(factory=Wakeup)
    """It wakes the dispatcher: a job may be ready, or a slot free."""
    marked: set[str] = field(factory=set)
    """See `roots`."""
    meters: Meters = field(factory=Meters)
    health: BackendHealth = field(init=False)
    _delays: dict[Phase, Delays] = field(factory=dict, init=False)

    def __attrs_post_init__(self) -> None:
        self.health = BackendHealth(self.name, self.settings, self.site_mode, self.store)
        self.meters.note_waits(self.active.in_flight.values())

    def wake(self, account: str | None) -> None:
        """Something has happened, so more is likely to: poll soon, and often for a while."""
        self.last_activity[account] = time.monotonic()
        self.activity.set()

    def delays(self, phase: Phase) -> Delays:
        if phase not in self._delays:
            self._delays[phase] = self.store.backends.delays(self.name, phase)
        return self._delays[phase]

    def note_delays(self, phase: Phase, delays: Delays) -> None:
        """Store why jobs wait, if that has changed."""
        if delays != self.delays(phase):
            self.store.backends.set_delays(self.name, phase, delays)
            self._delays[phase] = delays

    @property
    def queueing(self) -> bool:
        """Whether the backend is a scheduler, with a queue of its own."""
        return Capability.QUEUEING in self.capabilities

    async def call(
        self, account: str | None, task: Callable[[Any, str, *Ts], R], *arguments: *Ts
    ) -> R:
        """Have an account's worker, or else the service's, do a task on the backend."""
        worker = self._worker(account)
        work = worker.call(task, self.name, *arguments)
        try:
            result = await self.meters.timed(task, arguments, work)
        except BackendError as error:
            if account and worker.broken and not isinstance(error, Ineligible):
                self.health.note_user_worker(account, works=False)
            raise
        if account:
            self.health.note_user_worker(account, works=True)
        return result

    async def poll(self, handles: Iterable[Handle], account: str | None = None) -> Reports | None:
        """Poll as an account, or else as the service. None if the scheduler failed to answer."""
        try:
            reports = await self.call(account, Tasks.poll, iter(handles))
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
        task: Callable[[Tasks, str, tuple[T, ...], *Ts], Sequence[R]],
        members: Sequence[T],
        *more: *Ts,
    ) -> Sequence[R]:
        """As `call`, for a task that answers for each member of a batch."""
        answers = await self.call(account, task, tuple(members), *more)
        if len(answers) != len(members):
            raise BackendError(f"got {len(answers)} answers for a batch of {len(members)}")
        return answers

    def note_health(self, error: BackendError | None, account: str | None = None) -> None:
        """Record how a call has just gone, which an account's worker or the service's has made."""
        self.health.note_scheduler(error, is_ours=self._worker(account).broken)

    def _worker(self, account: str | None) -> Worker:
        return self.workers.user(account) if account else self.workers.of_backend(self.name)


# Marking an account's root of jobs before it is used. `worker.roots` says what the mark is for.
#
# A root that has lost its mark is either away or was removed, as by a purge of scratch. It is
# marked anew only if it is on the file system that it was on, and no unfinished job misses its
# files.


async def mark_roots(
    backend: BackendState, jobs: Sequence[JobRecord], *, may_have_files: bool = False
) -> None:
    """The jobs are of one account. Raises `Deferred` if they must wait."""
    for root, job in {top_of(Path(job.home)).parent: job for job in jobs}.items():
        key = f"mount:{job.account}:{root}"
        if backend.forwards or (key in backend.marked and not backend.meters.awaiting_directory):
            continue
        known = backend.store.key_values.get(key, str)
        # No job has files in a root that was never marked, even if a restore has it as in flight.
        homes = backend.store.jobs.homes_in_use(
            job.account, f"{root}/", _WITNESSES, adopted=bool(known)
        )
        witnesses = tuple(map(Path, (*homes, *([job.home] if known and may_have_files else ()))))
        mount = as_stored(await backend.call(job.account, Tasks.mark_root, root, known, witnesses))
        if mount != known:
            backend.audit("mark root", key=key, mount=mount)
            backend.store.key_values.set(key, mount)
        backend.marked.add(key)
