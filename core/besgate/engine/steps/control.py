"""Carries out requests to hold, release, suspend, resume, requeue and modify jobs.

What the scheduler must do is left to `Steward`. Each job's requests are taken one at a time.
"""

import asyncio
import contextlib
import enum
import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from attrs import frozen

from besgate.backend import BackendError, Capability, Rejected
from besgate.engine.backend_state import Lane
from besgate.engine.rounds import Bell
from besgate.engine.transaction import Transaction
from besgate.model import (
    Action,
    BesgateError,
    NotAuthorized,
    Phase,
    ServiceUnavailable,
    UnknownJob,
    UnsupportedFeature,
    WrongState,
)
from besgate.store import IN_FLIGHT, START, Block, Description, JobRecord, Request
from besgate.store.attempts import handle_of, is_in_array
from besgate.store.records import grouped
from besgate.worker import tasks
from besgate.worker.control import STARTED, STARTS_FROM, Command, Effect
from besgate.worker.inspect import Inspection, InspectionResult

_TRIES_TO_WITHDRAW = 5
log = logging.getLogger(__name__)

_LOOK_AGAIN_SECONDS = 0.1
_ALTERATIONS_PER_CALL = 20
# The activation filters would have to see any other change first.
_IN_PLACE = {"wall_time", "priority"}


@frozen
class Errand:
    """A request, with its job as it was when the request was taken up."""

    request: Request
    job: JobRecord

    @property
    def action(self) -> Action:
        return Action(self.request.action)

    @property
    def changed(self) -> set[str]:
        """The fields of its resources that the request changes."""
        assert self.request.revision
        old, new = self.job.resources, self.request.revision.columns["resources"]
        return {name for name in {*old, *new} if old.get(name) != new.get(name)}


def has_started(request: Request, job: JobRecord) -> WrongState:
    advice = (
        "it can be suspended"
        if request.action == Action.HOLD
        else "only its wall time can change, unless it is requeued with the change"
    )
    return WrongState(f"cannot {request.action} job {job.id}: it has started, so {advice}")


def has_not_started(job: JobRecord) -> WrongState:
    return WrongState(f"cannot suspend job {job.id}: it has not started, but can be held")


class Steward:
    """The errands of each call are all of one account."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane

    async def ask_scheduler(self, errands: Sequence[Errand]) -> list[Errand]:
        """The errands have one action. Returns those that are better done by `withdraw`."""
        # The controller looks again at the request of a job that has moved on meanwhile.
        if not (errands := [errand for errand in errands if self._lane.ledger.current(errand.job)]):
            return []
        try:
            effects = await self._effects(errands)
        except BackendError as error:
            self._fail(errands, error)
            return []
        left = []
        with self._lane.ledger.transaction() as changes:
            for errand, effect in zip(errands, effects, strict=True):
                try:
                    if self._take_in(changes, errand, effect):
                        changes.answer(errand.request)
                    else:
                        left.append(errand)
                except BesgateError as refusal:
                    changes.answer(errand.request, refusal)
        return left

    async def _effects(self, errands: Sequence[Errand]) -> list[Effect]:
        """Act as the owner. For an administrator, the service does what the owner may not."""
        lane, first = self._lane, errands[0]
        stored = lane.store.jobs.descriptions([e.job.id for e in errands if e.request.revision])
        commands = [_command(errand, stored) for errand in errands]
        # Only a scheduler can vouch for a job. With none, the service would act on a user's files.
        may_operate = lane.site_mode and lane.has_operators and first.request.by_admin
        if may_operate and first.action in lane.operator_only - {Action.MODIFY}:
            return await self._call(None, first.action, commands)
        effects = await self._call(first.job.account, first.action, commands)
        if may_operate and (refused := [n for n, effect in enumerate(effects) if effect.complaint]):
            again = await self._call(None, first.action, [commands[n] for n in refused])
            for index, effect in zip(refused, again, strict=True):
                effects[index] = effect if effect.report or effect.let_go else effects[index]
        return effects

    async def _call(
        self, account: str | None, action: Action, commands: Sequence[Command]
    ) -> list[Effect]:
        task = tasks.control if account else tasks.control_as_operator
        return list(await self._lane.for_each(account, task, commands, action))

    def _take_in(self, changes: Transaction, errand: Errand, effect: Effect) -> bool:
        """True if it is done, and False if the job is to be withdrawn. Raises a refusal."""
        request, action, report = errand.request, errand.action, effect.report
        job = self._lane.ledger.current(errand.job)
        if job is None or report is None or report.phase in (None, Phase.DONE):
            if effect.let_go:
                return True
            problem = "it is ending, or its scheduler does not list it"
            raise WrongState(f"cannot {action} job {errand.job.id}: {problem}")
        job = changes.note_progress(job, report)
        if effect.altered and action is Action.REQUEUE:
            job = changes.update(job, attempt=job.attempt + 1, requeue_key=request.key)
        if effect.altered:
            if request.revision:
                changes.revise(job, request.revision, regate=False)
            return True
        if action is Action.MODIFY and not effect.complaint:
            if job.phase not in STARTED:
                return False
            if errand.job.phase not in STARTED:
                raise has_started(request, job)
            message = f"backend {job.backend!r} cannot make this change to a job that runs"
            raise UnsupportedFeature(message, sorted(errand.changed))
        if action is Action.HOLD and job.phase is not Phase.HELD:
            if job.phase in STARTED:
                raise has_started(request, job)
            return False
        if action is Action.SUSPEND and job.phase not in STARTED:
            raise has_not_started(job)
        if job.phase is STARTS_FROM.get(action, job.phase):
            said = effect.complaint.message if effect.complaint else "it took no notice"
            raise WrongState(f"the scheduler would not {action} job {job.id}: {said}")
        return True

    async def withdraw(self, errands: Sequence[Errand]) -> None:
        """Take the jobs back by taking their claims. Then it is safe to submit them anew."""
        lane = self._lane
        inspections = [
            Inspection(
                handle=handle_of(e.job, e.job.native_id), attempt=e.job.attempt, withdraw=True
            )
            for e in errands
        ]
        try:
            findings = await self._take_claims(errands[0].job.account, inspections)
        except BackendError as error:
            self._fail(errands, error)
            return
        with lane.ledger.transaction() as changes:
            for errand, evidence in zip(errands, findings, strict=True):
                request, job = errand.request, lane.ledger.current(errand.job)
                if job is None:
                    continue  # the controller looks at its request again
                if evidence.unreadable:
                    changes.answer(request, _unavailable(errand, evidence.unreadable))
                elif evidence.files.revoked:
                    self._take_back(changes, request, job)
                else:
                    changes.answer(request, has_started(request, job))

    async def _take_claims(
        self, account: str, inspections: Sequence[Inspection]
    ) -> Sequence[InspectionResult]:
        """This persists: a failed call may have taken some, and those jobs would queue in vain."""
        for _ in range(_TRIES_TO_WITHDRAW - 1):
            with contextlib.suppress(BackendError):
                findings = await self._lane.for_each(account, tasks.inspect_attempts, inspections)
                if not any(evidence.unreadable for evidence in findings):
                    return findings
            await asyncio.sleep(self._lane.settings.max_poll_interval)
        return await self._lane.for_each(account, tasks.inspect_attempts, inspections)

    def _take_back(self, changes: Transaction, request: Request, job: JobRecord) -> None:
        changes.watch_for(job)
        if request.revision:
            job = changes.revise(job, request.revision, regate=True)
        if request.action == Action.RELEASE:
            job = changes.update(job, phase=Phase.QUEUED)
        changes.start_over(job, Block.RELEASE if request.action == Action.HOLD else None)
        changes.answer(request)

    def _fail(self, errands: Sequence[Errand], error: BackendError) -> None:
        with self._lane.ledger.transaction() as changes:
            for errand in errands:
                refused = WrongState(f"cannot {errand.action} job {errand.job.id}: {error}")
                is_final = isinstance(error, Rejected)
                changes.answer(errand.request, refused if is_final else _unavailable(errand, error))


def _unavailable(errand: Errand, cause: object) -> ServiceUnavailable:
    return ServiceUnavailable(f"cannot {errand.action} job {errand.job.id} just now: {cause}")


def _command(errand: Errand, stored: Mapping[int, Description]) -> Command:
    job, revision = errand.job, errand.request.revision
    if revision is None:
        return Command(handle=handle_of(job, job.native_id))
    return Command(
        handle=handle_of(job, job.native_id),
        old=stored[job.id].options,
        new=revision.description.options,
        even_if_started=job.phase in STARTED,
        attempt=job.attempt,
        wall_time=revision.columns["resources"].get("wall_time"),
    )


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
