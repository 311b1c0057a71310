"""Carries out the front's requests to hold, release, suspend, resume, requeue and modify jobs.

What the scheduler must do is left to `Steward`. Each job's requests are taken one at a time.
"""

import enum
import logging
from collections import deque
from collections.abc import Iterator

from besgate.backend import Capability
from besgate.engine.attempts import is_in_array
from besgate.engine.lane import Lane
from besgate.engine.rounds import Bell, grouped
from besgate.engine.steward import Errand, Steward, has_not_started, has_started
from besgate.engine.transaction import Transaction
from besgate.model import (
    Action,
    BesgateError,
    NotAuthorized,
    Phase,
    UnknownJob,
    UnsupportedFeature,
    WrongState,
)
from besgate.store import IN_FLIGHT, START, Block, JobRecord, Request
from besgate.worker.controlling import STARTED

log = logging.getLogger(__name__)

_LOOK_AGAIN_SECONDS = 0.1
_ALTERATIONS_PER_CALL = 20
# The activation filters would have to see any other change first.
_IN_PLACE = {"wall_time", "priority"}


class _Way(enum.Enum):
    """How the `Steward` is to go about a request."""

    SCHEDULER = enum.auto()
    WITHDRAWAL = enum.auto()


class Controller:
    def __init__(self, lane: Lane) -> None:
        self._lane, self._steward = lane, Steward(lane)
        self.bell = Bell()
        self._busy_accounts: set[str] = set()
        self._open: dict[int, deque[Request]] = {}
        """The requests that have no answer yet, by job."""
        self._last_read = 0
        lane.ledger.observers.append(self._after_commit)

    def _after_commit(self, changes: Transaction) -> None:
        if not changes.answers:
            return
        for job_id in [n for n, line in self._open.items() if line[0].number in changes.answers]:
            self._open[job_id].popleft()
            if not self._open[job_id]:
                del self._open[job_id]

    async def run(self) -> None:
        while True:
            with self._lane.ledger.transaction() as changes:
                errands = list(self._take(changes))
            for account, own in grouped(errands, lambda pair: pair[1].job.account).items():
                self._busy_accounts.add(account)
                self._lane.busy.update(errand.job.tag for _, errand in own)
                self._lane.spawn(self._run_errands(account, own))
            await self.bell.sleep(_LOOK_AGAIN_SECONDS if self._open else None)

    def _take(self, changes: Transaction) -> Iterator[tuple[_Way, Errand]]:
        """Answer each job's next request, or yield it as an errand for the steward."""
        lane = self._lane
        for request in lane.store.requests.open(lane.name, after=self._last_read):
            self._open.setdefault(request.job_id, deque()).append(request)
            self._last_read = request.number
        in_flight = lane.ledger.in_flight
        due = [n for n in self._open if not (n in in_flight and self._is_changing(in_flight[n]))]
        jobs = lane.store.jobs.get(due) if due else {}
        for job_id in due:
            request = self._open[job_id][0]
            try:
                if job_id not in jobs:
                    raise UnknownJob(f"job {job_id} has been removed")
                way = self._carry_out(changes, request, jobs[job_id])
            except BesgateError as refusal:
                changes.answer(request, refusal)
            except Exception:  # or each new engine would die of the same stored request
                log.exception("cannot %s the job", request.action, extra={"job": job_id})
                changes.answer(request, BesgateError("the service failed; its log has the cause"))
            else:
                if way:
                    yield way, Errand(request, jobs[job_id])
                else:
                    changes.answer(request)

    def _is_changing(self, job: JobRecord) -> bool:
        is_between = job.phase is Phase.SUBMITTING or job.requeue
        return is_between or job.tag in self._lane.busy or job.account in self._busy_accounts

    def _carry_out(self, changes: Transaction, request: Request, job: JobRecord) -> _Way | None:
        """Do what needs only a commit. Otherwise return the way in which the steward must."""
        action, revision = request.action, request.revision
        if action == START:
            if Block.UPLOADS in job.blocks:
                changes.block(job, job.blocks & ~Block.UPLOADS)
            return None
        if request.key and request.key == job.requeue_key:
            return None
        if job.ended_at or job.stop:
            fate = f"is already {job.state}" if job.outcome else "is coming to its end"
            raise WrongState(f"cannot {action} job {job.id}: it {fate}")
        if revision:
            stored = self._lane.store.jobs.descriptions([job.id])[job.id]
            if stored.revision + 1 != revision.description.revision:
                raise WrongState(f"another request has just changed job {job.id}; try again")
            if self._lane.forwards and job.tag and job.phase not in IN_FLIGHT:
                changes.watch_for(job)  # the far side may hold it as it was, under this tag
                job = changes.start_over(job)
        if action in (Action.SUSPEND, Action.RESUME):
            self._require_suspension(request, job)
        if action == Action.REQUEUE and self._requeues_in_place(request, job):
            return _Way.SCHEDULER
        if action == Action.REQUEUE:
            job = changes.revise(job, revision, regate=True) if revision else job
            changes.update(job, requeue=job.phase in IN_FLIGHT, requeue_key=request.key)
            return None
        if job.phase in IN_FLIGHT:
            return self._way(request, job)
        if action == Action.SUSPEND:
            raise has_not_started(job)
        if revision:
            changes.revise(job, revision, regate=True)
        elif action == Action.HOLD and not (job.members and job.started_at):
            changes.block(job, job.blocks | Block.RELEASE)
        elif action == Action.RELEASE and Block.RELEASE in job.blocks:
            changes.block(job, job.blocks & ~Block.RELEASE)
        return None

    def _requeues_in_place(self, request: Request, job: JobRecord) -> bool:
        """The far side does that if it can: forwarded anew, the job would not find its files."""
        lane = self._lane
        changed = Errand(request, job).changed if request.revision and lane.ledger.gated else set()
        can = lane.forwards and Capability.MODIFY in lane.capabilities
        return can and job.phase in IN_FLIGHT and changed <= _IN_PLACE

    def _require_suspension(self, request: Request, job: JobRecord) -> None:
        lane = self._lane
        if Capability.SUSPEND not in lane.capabilities:
            raise UnsupportedFeature(f"backend {lane.name!r} cannot suspend jobs", [request.action])
        self._require_operator(request, Action(request.action), f"{request.action} job {job.id}")

    def _require_operator(self, request: Request, action: Action, deed: str) -> None:
        if action in self._lane.operator_only and not request.by_admin:
            raise NotAuthorized(f"on backend {self._lane.name!r}, only an administrator may {deed}")

    def _way(self, request: Request, job: JobRecord) -> _Way | None:
        can_hold = Capability.HOLD in self._lane.capabilities
        if self._lane.forwards and not can_hold:  # and so it cannot be taken back either
            message = f"backend {self._lane.name!r} cannot {request.action} a job that it has sent"
            raise UnsupportedFeature(message, [request.action])
        match request.action:
            case Action.HOLD if not can_hold:
                if job.phase in STARTED:
                    raise has_started(request, job)
                return _Way.WITHDRAWAL
            case Action.RELEASE if not can_hold:
                return _Way.WITHDRAWAL if job.phase is Phase.HELD else None
            case Action.MODIFY:
                return self._way_to_modify(request, job)
        return _Way.SCHEDULER

    def _way_to_modify(self, request: Request, job: JobRecord) -> _Way | None:
        assert request.revision
        lane, changed = self._lane, Errand(request, job).changed
        if not changed:
            return None
        can_alter = Capability.MODIFY in lane.capabilities
        if job.phase not in STARTED:
            in_place = _IN_PLACE if lane.ledger.gated else {*_IN_PLACE, "queue"}
            # Members go in one batch that way, rather than with a call for each.
            is_simple = changed <= in_place and not is_in_array(job)
            is_simple |= lane.forwards and job.started_at is not None  # its files are there
            return _Way.SCHEDULER if can_alter and is_simple else _Way.WITHDRAWAL
        if changed - {"wall_time"}:
            raise has_started(request, job)
        if not can_alter:
            message = f"backend {lane.name!r} cannot change the wall time of a job that runs"
            raise UnsupportedFeature(message, ["wall_time"])
        old = job.resources.get("wall_time")
        new = request.revision.columns["resources"]["wall_time"]
        if old and new > old:
            self._require_operator(request, Action.MODIFY, "give a running job more time")
        return _Way.SCHEDULER

    async def _run_errands(self, account: str, errands: list[tuple[_Way, Errand]]) -> None:
        withdrawals = [errand for way, errand in errands if way is _Way.WITHDRAWAL]
        native = (errand for way, errand in errands if way is _Way.SCHEDULER)
        for (action, _), batch in grouped(native, lambda e: (e.action, e.request.by_admin)).items():
            size = _ALTERATIONS_PER_CALL if action is Action.MODIFY else len(batch)
            for start in range(0, len(batch), size):
                withdrawals += await self._steward.ask_scheduler(batch[start : start + size])
        if withdrawals:
            await self._steward.withdraw(withdrawals)
        self._lane.busy.difference_update(errand.job.tag for _, errand in errands)
        self._busy_accounts.remove(account)
        self._lane.wake(account)
        self.bell.set()
