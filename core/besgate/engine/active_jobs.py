"""One backend's jobs in flight: held in memory, and written to the store with their sweeps.

A transaction never spans an `await`, so at every `await` memory and disk agree. Whoever has waited
asks `current` for the job again, because another step may have moved it on.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from attrs import define, field

from besgate.config import JobsConfig
from besgate.engine.steps.outcome import Ending
from besgate.engine.transaction import Transaction, log_changes
from besgate.hookspecs import StateModel
from besgate.model import Outcome, Phase, State, clock
from besgate.store import IN_FLIGHT, Block, JobRecord, Store, StoredJobs
from besgate.store.records import agreed, grouped

_BY_GRAVITY = (State.FAILED, State.FINISHED, State.CANCELLED)
_RUNNING = (Phase.EXECUTING, Phase.SUSPENDED)


def follow_members(changes: Transaction, jobs: StoredJobs) -> None:
    """Bring the sweeps up to date with the changes to their members."""
    moved = grouped(changes.changed.values(), lambda job: job.parent)
    if not (parents := [parent for parent in moved if parent]):
        return
    for sweep in jobs.get(parents).values():
        members = {job.id: job for job in moved[sweep.id]}
        if sweep.takes_turns:  # those that are given a turn join `members`
            _pass_turns_on(changes, jobs, members)
            _take_turns_back(changes, jobs, sweep, members)
        _follow(changes, sweep, list(members.values()))


def _pass_turns_on(changes: Transaction, jobs: StoredJobs, moved: dict[int, JobRecord]) -> None:
    """Let one member go for each that has ended. After a restore, it may be in flight already."""
    had_turn = (job for job in moved.values() if Block.TURN not in changes.before[job.id].blocks)
    if ended := [job for job in had_turn if job.outcome]:
        line = (moved.get(job.id, job) for job in jobs.awaiting_turn(ended[-1], len(moved)))
        for job in [job for job in line if Block.TURN in job.blocks][: len(ended)]:
            moved[job.id] = changes.set_blocks(job, job.blocks & ~Block.TURN)


def is_throttled(job: JobRecord) -> bool:
    """Whether it is in an array of which the scheduler gives out the turns."""
    return job.phase in IN_FLIGHT and Block.TURN in job.blocks


def _take_turns_back(
    changes: Transaction, jobs: StoredJobs, sweep: JobRecord, moved: dict[int, JobRecord]
) -> None:
    """Members that have left such an array get the turns that it has too few members to use. The
    scheduler does not count them, so any more would exceed the throttle."""
    if not any(is_throttled(changes.before[j.id]) and not is_throttled(j) for j in moved.values()):
        return
    at_once = jobs.descriptions([sweep.id])[sweep.id].job.get("max_concurrent", 0)
    stored = {job.id: job for job in jobs.throttled(sweep.id, len(moved) + at_once)}
    if sum(map(is_throttled, (stored | moved).values())) >= at_once:
        return
    parts = (moved.get(job.id, job) for job in jobs.unfinished_parts(sweep) if job.parent)
    waits = grouped(
        (job for job in parts if not job.outcome),
        lambda job: Block.TURN in job.blocks and not is_throttled(job),
    )
    for job in waits.get(True, [])[: max(at_once - len(waits.get(False, [])), 0)]:
        moved[job.id] = changes.block(job, job.blocks & ~Block.TURN)


def _follow(changes: Transaction, stored: JobRecord, members: Sequence[JobRecord]) -> None:
    sweep, counts = changes.changed.get(stored.id, stored), Counter(stored.members)
    counts.subtract(_counted_as(changes.before[job.id]) for job in members)
    counts += Counter(map(_counted_as, members))
    fields: dict[str, Any] = {"members": dict(counts)}
    if not sweep.started_at and _has_begun(counts):
        fields["started_at"] = changes.now
    if revised := [job for job in members if job.id in changes.descriptions]:
        others = [sweep] if len(revised) < counts.total() else []
        fields["project"] = agreed(job.project for job in (*revised, *others))
        fields["queue"] = agreed(job.queue for job in (*revised, *others))
    # A sweep is held only until one of its members has been let go, or has begun.
    was_held = (job for job in members if changes.before[job.id].shown_phase is Phase.HELD)
    is_let_go = any(job.shown_phase not in (Phase.HELD, Phase.DONE) for job in was_held)
    if is_let_go or "started_at" in fields:
        sweep = changes.block(sweep, sweep.blocks & ~Block.RELEASE)
    if ending := _ending(stored, counts, members[-1]):
        changes.before.setdefault(sweep.id, stored)
        changes.finish(sweep.changed(**fields), ending)
    else:
        changes.update(sweep, **fields)


def _counted_as(member: JobRecord) -> str:
    return str(member.outcome or member.state)


def _has_begun(counts: Mapping[str, int]) -> bool:
    return bool(counts.keys() - {State.PENDING, Outcome.CANCELLED, Outcome.DEPENDENCY})


def _ending(sweep: JobRecord, counts: Mapping[str, int], last: JobRecord) -> Ending | None:
    """Success only if every member succeeded; or else the gravest of their outcomes."""
    if counts.keys() & {State.PENDING, State.RUNNING}:
        return None
    others = Counter({Outcome(key): n for key, n in counts.items() if key != Outcome.SUCCEEDED})
    if not others:
        return Ending(Outcome.SUCCEEDED, exit_code=0)
    if counts.keys() == {Outcome.DEPENDENCY}:
        return Ending(Outcome.DEPENDENCY, last.reason)
    gravest = min(others, key=lambda outcome: (_BY_GRAVITY.index(outcome.state), -others[outcome]))
    causes = ", ".join(f"{count} {outcome}" for outcome, count in others.most_common())
    reason = f"{others.total()} of {sum(counts.values())} members did not succeed: {causes}"
    return Ending(sweep.stop if sweep.stop in others and sweep.stop else gravest, reason)


@define
class SlotUse:
    by_owner: Counter[str] = field(factory=Counter)
    by_line: Counter[str] = field(factory=Counter)
    _halves_waiting: Counter[str] = field(factory=Counter)

    def add(self, job: JobRecord, slots: int) -> None:
        halves = 0 if job.phase in _RUNNING else 1 if job.phase is Phase.HELD else 2
        for counts, key, more in (
            (self.by_owner, job.owner, slots),
            (self.by_line, job.line, slots),
            (self._halves_waiting, job.line, halves * slots),
        ):
            counts[key] += more
            if not counts[key]:
                del counts[key]

    def waiting(self, line: str) -> float:
        """The slots of its jobs that have not started. A held job counts half: in full, it would
        keep out later jobs that can start; and not at all, held jobs could take every slot."""
        return self._halves_waiting[line] / 2

    def copy(self) -> "SlotUse":
        return SlotUse(self.by_owner.copy(), self.by_line.copy(), self._halves_waiting.copy())


class ActiveJobs:
    def __init__(
        self,
        backend: str,
        store: Store,
        model: StateModel,
        config: JobsConfig,
        gated: bool,
        submit_horizon: float,
    ) -> None:
        self._backend, self.store, self.config, self.gated = backend, store, config, gated
        self._begin = partial(
            Transaction, model=model, config=config, gated=gated, submit_horizon=submit_horizon
        )
        self.in_flight: dict[int, JobRecord] = {}
        self._use = SlotUse()
        self.out_of_reach: set[int] = set()
        """Jobs that cannot be followed or cancelled. They may never end, so they hold no slots."""
        self.to_requeue: set[int] = set()
        self.observers: list[Callable[[Transaction], None]] = [log_changes]
        """Called after each commit."""
        for job in store.jobs.in_flight(backend):
            self._remember(job)

    def wake_on(self, wakeup: asyncio.Event, test: Callable[[JobRecord], object]) -> None:
        """Set it after each commit that has changed such a job."""
        self.observers.append(
            lambda changes: wakeup.set() if any(map(test, changes.changed.values())) else None
        )

    def slot_use(self) -> SlotUse:
        use = self._use.copy()
        for job in map(self.in_flight.__getitem__, self.out_of_reach):
            use.add(job, -_slots(job))
        return use

    def current(self, job: JobRecord) -> JobRecord | None:
        """The job as it is now, if the same attempt is still in flight."""
        now = self.in_flight.get(job.id)
        return now if now and now.tag == job.tag else None

    def still_current(self, jobs: Iterable[JobRecord]) -> Iterator[JobRecord]:
        return filter(None, map(self.current, jobs))

    def stopping(self) -> list[JobRecord]:
        """Those in flight with a request to stop, which the front writes straight to the store."""
        stops, known = self.store.jobs.stops_in_flight(self._backend), self.in_flight
        for new in self.store.jobs.get([n for n in stops if known[n].stop != stops[n]]).values():
            known[new.id] = known[new.id].changed(stop=new.stop, expires_at=new.expires_at)
        return [known[job_id] for job_id in stops]

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Transaction]:
        yield (changes := self._begin(now=clock.latest()))
        if not (changes.changed or changes.answers or changes.strays):
            return
        follow_members(changes, self.store.jobs)
        self.store.jobs.save(changes)
        for job in changes.changed.values():
            self._remember(job)
        for observer in self.observers:
            observer(changes)

    def _remember(self, job: JobRecord) -> None:
        if before := self.in_flight.pop(job.id, None):
            self._use.add(before, -_slots(before))
        if job.phase in IN_FLIGHT:
            self.in_flight[job.id] = job
            self._use.add(job, _slots(job))
        else:
            self.out_of_reach.discard(job.id)
        if job.requeue:
            self.to_requeue.add(job.id)
        else:
            self.to_requeue.discard(job.id)


def _slots(job: JobRecord) -> int:
    """Members that wait behind their array's throttle would keep out jobs that could run."""
    is_idle = is_throttled(job) and job.phase not in _RUNNING
    return 0 if is_idle else job.slots
