"""Carries out requests to hold, release, suspend, resume, requeue and modify jobs.

Each job's requests are taken one at a time. `Controller` does what needs only a commit, and
`ControlCaller` what needs the scheduler or the job's directory.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence

from attrs import frozen

from besgate.backend import BackendError, Capability, Rejected
from besgate.engine.backend_state import BackendState, Wakeup, inspection_of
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
from besgate.store.records import JOBS_PER_PIECE, grouped
from besgate.worker.control import STARTED, STARTS_FROM, Command, Effect, control
from besgate.worker.inspect import InspectionResult

log = logging.getLogger(__name__)

_TRIES_TO_WITHDRAW = 5
_LOOK_AGAIN_SECONDS = 0.1
_ALTERATIONS_PER_CALL = 20
# The activation filters would have to see any other change first.
_IN_PLACE = {"wall_time", "priority"}


@frozen
class ControlCall:
    """A request, with its job as it was when the request was taken up."""

    request: Request
    job: JobRecord
    withdraws: bool = False
    """The job is to be taken back, with no need to ask the scheduler first."""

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


class ControlCaller:
    """The calls of each batch are all of one account."""

    def __init__(self, backend: BackendState) -> None:
        self._backend = backend

    async def ask_scheduler(self, calls: Sequence[ControlCall]) -> list[ControlCall]:
        """The calls have one action. Returns those that are better done by `withdraw`."""
        # The controller looks again at the request of a job that has moved on meanwhile.
        if not (calls := [call for call in calls if self._backend.active.current(call.job)]):
            return []
        try:
            effects = await self._effects(calls)
        except BackendError as error:
            self._fail(calls, error)
            return []
        left = []
        with self._backend.active.transaction() as changes:
            for call, effect in zip(calls, effects, strict=True):
                try:
                    if self._take_in(changes, call, effect):
                        changes.answer(call.request)
                    else:
                        left.append(call)
                except BesgateError as refusal:
                    changes.answer(call.request, refusal)
        return left

    async def _effects(self, calls: Sequence[ControlCall]) -> list[Effect]:
        """Act as the owner. For an administrator, the service does what the owner may not."""
        backend, first = self._backend, calls[0]
        stored = backend.store.jobs.descriptions([e.job.id for e in calls if e.request.revision])
        commands = [_command(call, stored) for call in calls]

        async def act_as(account: str | None, batch: list[Command]) -> list[Effect]:
            return list(await backend.for_each(account, control, batch, first.action, not account))

        # Only a scheduler can vouch for a job. With none, the service would act on a user's files.
        may_operate = backend.site_mode and backend.has_operators and first.request.by_admin
        if may_operate and first.action in backend.operator_only - {Action.MODIFY}:
            return await act_as(None, commands)
        effects = await act_as(first.job.account, commands)
        if may_operate and (refused := [n for n, effect in enumerate(effects) if effect.complaint]):
            again = await act_as(None, [commands[n] for n in refused])
            for index, effect in zip(refused, again, strict=True):
                effects[index] = effect if effect.report or effect.let_go else effects[index]
        return effects

    def _take_in(self, changes: Transaction, call: ControlCall, effect: Effect) -> bool:
        """True if it is done, and False if the job is to be withdrawn. Raises a refusal."""
        request, action, report = call.request, call.action, effect.report
        job = self._backend.active.current(call.job)
        if job is None or report is None or report.phase in (None, Phase.DONE):
            if effect.let_go:
                return True
            problem = "it is ending, or its scheduler does not list it"
            raise WrongState(f"cannot {action} job {call.job.id}: {problem}")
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
            if call.job.phase not in STARTED:
                raise has_started(request, job)
            message = f"backend {job.backend!r} cannot make this change to a job that runs"
            raise UnsupportedFeature(message, sorted(call.changed))
        if action is Action.HOLD and job.phase is not Phase.HELD:
            if job.phase in STARTED:
                raise has_started(request, job)
            return False
        if action is Action.SUSPEND and job.phase not in STARTED:
            raise has_not_started(job)
        if job.phase is STARTS_FROM.get(action, job.phase):
            said = effect.complaint.error if effect.complaint else "it took no notice"
            raise WrongState(f"the scheduler would not {action} job {job.id}: {said}")
        return True

    async def withdraw(self, calls: Sequence[ControlCall]) -> None:
        """Take the jobs back by taking their claims. Then it is safe to submit them anew."""
        backend = self._backend
        try:
            findings = await self._take_claims([call.job for call in calls])
        except BackendError as error:
            self._fail(calls, error)
            return
        with backend.active.transaction() as changes:
            for call, evidence in zip(calls, findings, strict=True):
                request, job = call.request, backend.active.current(call.job)
                if job is None:
                    continue  # the controller looks at its request again
                if evidence.unreadable:
                    changes.answer(request, _unavailable(call, evidence.unreadable))
                elif evidence.files.revoked:
                    self._take_back(changes, request, job)
                else:
                    changes.answer(request, has_started(request, job))

    async def _take_claims(self, jobs: Sequence[JobRecord]) -> Sequence[InspectionResult]:
        """This persists: a failed call may have taken some, and those jobs would queue in vain."""
        account, inspections = jobs[0].account, [inspection_of(job, withdraw=True) for job in jobs]
        for _ in range(_TRIES_TO_WITHDRAW - 1):
            with contextlib.suppress(BackendError):
                findings = await self._backend.inspect(account, inspections)
                if not any(evidence.unreadable for evidence in findings):
                    return findings
            await asyncio.sleep(self._backend.settings.max_poll_interval)
        return await self._backend.inspect(account, inspections)

    def _take_back(self, changes: Transaction, request: Request, job: JobRecord) -> None:
        changes.watch_for(job)
        if request.revision:
            job = changes.revise(job, request.revision, regate=True)
        if request.action == Action.RELEASE:
            job = changes.update(job, phase=Phase.QUEUED)
        changes.start_over(job, Block.RELEASE if request.action == Action.HOLD else None)
        changes.answer(request)

    def _fail(self, calls: Sequence[ControlCall], error: BackendError) -> None:
        with self._backend.active.transaction() as changes:
            for call in calls:
                refused = WrongState(f"cannot {call.action} job {call.job.id}: {error}")
                is_final = isinstance(error, Rejected)
                changes.answer(call.request, refused if is_final else _unavailable(call, error))


def _unavailable(call: ControlCall, cause: object) -> ServiceUnavailable:
    return ServiceUnavailable(f"cannot {call.action} job {call.job.id} just now: {cause}")


def _command(call: ControlCall, stored: Mapping[int, Description]) -> Command:
    job, revision = call.job, call.request.revision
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


class Controller:
    def __init__(self, backend: BackendState) -> None:
        self._backend, self._caller = backend, ControlCaller(backend)
        self.wakeup = Wakeup()
        self._busy_accounts: set[str] = set()

    async def run(self) -> None:
        backend = self._backend
        while True:
            requests = backend.store.requests.open(backend.name)
            with backend.active.transaction() as changes:
                calls = list(self._take(changes, requests))
            has_more = len(requests) >= JOBS_PER_PIECE and bool(changes.answers)
            let_go = changes.changed.values() if has_more else ()
            backend.note_part_way(self, (job.parent for job in let_go))
            for account, own in grouped(calls, lambda call: call.job.account).items():
                self._busy_accounts.add(account)
                self._backend.busy.update(call.job.tag for call in own)
                self._backend.spawn(self._make_calls(account, own))
            pause = _LOOK_AGAIN_SECONDS if requests else None
            await self.wakeup.sleep(pause, has_more=has_more)

    def _take(self, changes: Transaction, requests: list[Request]) -> Iterator[ControlCall]:
        """Answer each job's next request, or yield it as a call that is to be made."""
        in_flight, lines = self._backend.active.in_flight, grouped(requests, lambda r: r.job_id)
        due = [n for n in lines if not (n in in_flight and self._is_changing(in_flight[n]))]
        jobs = self._backend.store.jobs.get(due)
        for job_id in due:
            request = lines[job_id][0]
            try:
                if job_id not in jobs:
                    raise UnknownJob(f"job {job_id} has been removed")
                if call := self._carry_out(changes, ControlCall(request, jobs[job_id])):
                    yield call
                else:
                    changes.answer(request)
            except BesgateError as refusal:
                changes.answer(request, refusal)
            except Exception:  # or each new engine would die of the same stored request
                log.exception("cannot %s the job", request.action, extra={"job": job_id})
                changes.answer(request, BesgateError("the service failed; its log has the cause"))

    def _is_changing(self, job: JobRecord) -> bool:
        is_between = job.phase is Phase.SUBMITTING or job.requeue
        return is_between or job.tag in self._backend.busy or job.account in self._busy_accounts

    def _carry_out(self, changes: Transaction, call: ControlCall) -> ControlCall | None:
        """Do what needs only a commit. Otherwise return the call that is to be made."""
        request, job = call.request, call.job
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
            stored = self._backend.store.jobs.descriptions([job.id])[job.id]
            if stored.revision + 1 != revision.description.revision:
                raise WrongState(f"another request has just changed job {job.id}; try again")
            if self._backend.forwards and job.tag and job.phase not in IN_FLIGHT:
                changes.watch_for(job)  # the far side may hold it as it was, under this tag
                job = changes.start_over(job)
        if action in (Action.SUSPEND, Action.RESUME):
            if Capability.SUSPEND not in self._backend.capabilities:
                raise UnsupportedFeature(f"backend {job.backend!r} cannot suspend jobs", [action])
            self._require_operator(request, Action(action), f"{action} job {job.id}")
        if action == Action.REQUEUE and self._requeues_in_place(request, job):
            return call
        if action == Action.REQUEUE:
            job = changes.revise(job, revision, regate=True) if revision else job
            changes.update(job, requeue=job.phase in IN_FLIGHT, requeue_key=request.key)
            return None
        if job.phase in IN_FLIGHT:
            return self._call_for(request, job)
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
        backend = self._backend
        is_gated = request.revision and backend.active.gated
        changed = ControlCall(request, job).changed if is_gated else set()
        can = backend.forwards and Capability.MODIFY in backend.capabilities
        return can and job.phase in IN_FLIGHT and changed <= _IN_PLACE

    def _require_operator(self, request: Request, action: Action, deed: str) -> None:
        if action in self._backend.operator_only and not request.by_admin:
            raise NotAuthorized(
                f"on backend {self._backend.name!r}, only an administrator may {deed}"
            )

    def _call_for(self, request: Request, job: JobRecord) -> ControlCall | None:
        can_hold = Capability.HOLD in self._backend.capabilities
        if self._backend.forwards and not can_hold:  # and so it cannot be taken back either
            message = f"backend {job.backend!r} cannot {request.action} a job that it has sent"
            raise UnsupportedFeature(message, [request.action])
        if request.action == Action.MODIFY:
            return self._call_to_modify(request, job)
        withdraws = request.action in (Action.HOLD, Action.RELEASE) and not can_hold
        if withdraws and request.action == Action.HOLD and job.phase in STARTED:
            raise has_started(request, job)
        if withdraws and request.action == Action.RELEASE and job.phase is not Phase.HELD:
            return None
        return ControlCall(request, job, withdraws)

    def _call_to_modify(self, request: Request, job: JobRecord) -> ControlCall | None:
        assert request.revision
        backend, changed = self._backend, ControlCall(request, job).changed
        if not changed:
            return None
        can_alter = Capability.MODIFY in backend.capabilities
        if job.phase not in STARTED:
            in_place = _IN_PLACE if backend.active.gated else {*_IN_PLACE, "queue"}
            # Members go in one batch that way, rather than with a call for each.
            is_simple = changed <= in_place and not is_in_array(job)
            is_simple |= backend.forwards and job.started_at is not None  # its files are there
            return ControlCall(request, job, withdraws=not (can_alter and is_simple))
        if changed - {"wall_time"}:
            raise has_started(request, job)
        if not can_alter:
            message = f"backend {backend.name!r} cannot change the wall time of a job that runs"
            raise UnsupportedFeature(message, ["wall_time"])
        old = job.resources.get("wall_time")
        new = request.revision.columns["resources"]["wall_time"]
        if old and new > old:
            self._require_operator(request, Action.MODIFY, "give a running job more time")
        return ControlCall(request, job)

    async def _make_calls(self, account: str, calls: list[ControlCall]) -> None:
        withdrawals = [call for call in calls if call.withdraws]
        native = (call for call in calls if not call.withdraws)
        for (action, _), batch in grouped(native, lambda e: (e.action, e.request.by_admin)).items():
            size = _ALTERATIONS_PER_CALL if action is Action.MODIFY else len(batch)
            for start in range(0, len(batch), size):
                withdrawals += await self._caller.ask_scheduler(batch[start : start + size])
        if withdrawals:
            await self._caller.withdraw(withdrawals)
        self._backend.busy.difference_update(call.job.tag for call in calls)
        self._busy_accounts.remove(account)
        self._backend.wake(account)
        self.wakeup.set()
