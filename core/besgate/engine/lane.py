"""One backend's share of the engine: what its parts have in common, and how they call it."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar, TypeVarTuple

from attrs import define, field

from besgate.backend import BackendError, Capability, Handle, Report, Settings
from besgate.engine.health import BackendHealth
from besgate.engine.ledger import Ledger
from besgate.engine.meters import Meters
from besgate.engine.rounds import Bell, grouped
from besgate.model import Action, Phase
from besgate.store import Delays, JobRecord, Store
from besgate.worker.failures import Ineligible
from besgate.worker.pool import Workers
from besgate.worker.remote import Worker
from besgate.worker.tasks import Tasks

T = TypeVar("T")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")
Reports = dict[str, list[Report]]
"""By tag."""


@define(kw_only=True)
class Lane:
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
    ledger: Ledger
    workers: Workers
    spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
    """Run something alongside, so that one account's slow worker holds up no other account."""
    busy: set[str | None] = field(factory=set)
    """The tags whose submission or inquiry is under way. No second one starts meanwhile."""
    activity: Bell = field(factory=Bell)
    """It wakes the follower. See `wake`."""
    last_activity: dict[str | None, float] = field(factory=lambda: {None: time.monotonic()})
    """By account. None is the backend as a whole."""
    room: Bell = field(factory=Bell)
    """It wakes the dispatcher: a job may be ready, or a slot free."""
    marked: set[str] = field(factory=set)
    """See `roots`."""
    meters: Meters = field(factory=Meters)
    health: BackendHealth = field(init=False)
    _delays: dict[Phase, Delays] = field(factory=dict, init=False)

    def __attrs_post_init__(self) -> None:
        self.health = BackendHealth(self.name, self.settings, self.site_mode, self.store)
        self.meters.note_waits(self.ledger.in_flight.values())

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
