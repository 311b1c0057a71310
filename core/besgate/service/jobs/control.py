"""Controlling jobs, one or many. The requests are stored, and the engine carries them out."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import attrs

from besgate.hookspecs import Submitter
from besgate.model import (
    Action,
    BesgateError,
    Change,
    InvalidRequest,
    Job,
    JobInfo,
    NotAuthorized,
    NotYetDone,
    Outcome,
    Permission,
    Result,
    ServiceUnavailable,
    State,
    TooLarge,
    WrongState,
    codec,
)
from besgate.model.errors import unknown_job
from besgate.model.status import refusal_of
from besgate.service.access.authorize import Turns
from besgate.service.access.callers import Caller
from besgate.service.event_feed import ENGINE
from besgate.service.jobs.queries import MAX_REFERENCES
from besgate.service.submit.rows import columns, describe
from besgate.service.submit.submit import check_key
from besgate.store import PURGED, START, JobRecord, Request, Revision
from besgate.store.records import pieces

if TYPE_CHECKING:
    from besgate.service.service import Service

Refusals = dict[int, BesgateError]
"""By job id."""

_ANSWER_SECONDS = 25.0  # below a client's time limit, or it would send the request again
_LARGE_REQUESTS = 2
_NO_CHANGE = Change()
_CHANGE_THE_WAIT = (Action.HOLD, Action.RELEASE, START)


@attrs.frozen
class _Order:
    """What a caller asks for, whichever piece of the jobs it is applied to."""

    caller: Caller
    action: str
    change: Change = _NO_CHANGE
    key: str | None = None
    deadline: float = attrs.Factory(lambda: time.monotonic() + _ANSWER_SECONDS)
    seen: set[int] = attrs.Factory(set)
    """The engine is asked once about a member, even if it and its sweep are in different pieces."""
    refusals: Refusals = attrs.Factory(dict)
    """Of those."""


class Control:
    def __init__(self, service: "Service") -> None:
        self._config, self._store, self._jobs = service.config.jobs, service.store, service.jobs
        self._admission, self._audit = service.admission, service.audit
        self._feed, self._wake_engine = service.feed, service.engine.wake
        self._turns = Turns(_LARGE_REQUESTS)

    async def apply_to_one(
        self, caller: Caller, action: Action, job_id: int, change: Change, key: str | None
    ) -> JobInfo:
        """The job as it is afterwards, or if it is purged as it was."""
        before = (await self._jobs.find(caller, [job_id])).get(job_id)
        (result,) = await self.apply(caller, action, [job_id], change, key)
        if result.error or not before:
            raise result.error.exception if result.error else unknown_job(job_id)
        if action is Action.CANCEL and before.state in (State.FINISHED, State.FAILED):
            raise WrongState(f"job {job_id} cannot be cancelled: it is already {before.state}")
        return before if action is Action.PURGE else self._jobs.get(caller, job_id)

    async def apply(
        self,
        caller: Caller,
        action: Action,
        ids: Sequence[int],
        change: Change,
        key: str | None,
        *,
        dry_run: bool = False,
    ) -> list[Result]:
        """On return a cancel has only been stored. Any other action has been carried out, except
        for the jobs among the refusals. A dry run gives those that need no word from the engine."""
        caller.require(Permission.CONTROL, f"{action} jobs")
        if len(ids) > MAX_REFERENCES:
            raise TooLarge(f"the request names {len(ids):,} jobs; the limit is {MAX_REFERENCES:,}")
        self._check(action, change)
        order, found = _Order(caller, action, change, key), dict[int, Result]()
        # The newest are stopped first, or they would start as the earlier ones make way.
        for piece in pieces(sorted(set(ids), reverse=action is not Action.RELEASE)):
            jobs, refusals = await asyncio.to_thread(self._own, order, piece)
            if not dry_run:
                refusals |= await self._carry_out(order, jobs)
            found.update(zip(piece, results(piece, refusals), strict=True))
        return [found[n] for n in ids]

    async def _carry_out(self, order: _Order, jobs: Sequence[JobRecord]) -> Refusals:
        action, until, refusals = order.action, order.change.termination_time, Refusals()
        if action is Action.CANCEL:
            jobs = [job for job in jobs if not job.outcome]
            await self._write(self._store.jobs.request_stop, jobs, Outcome.CANCELLED)
        elif action is Action.PURGE:
            refusals = await self._purge(jobs, order.deadline)
        elif action is not Action.MODIFY or order.change.resources != _NO_CHANGE.resources:
            refusals = await self._ask_engine(order, jobs)
        jobs = [job for job in jobs if isinstance(refusals.get(job.id), NotYetDone | None)]
        if until:
            await self._write(self._store.jobs.terminate_at, jobs, until.timestamp())
        entries = [{"job": job.id, "owner": job.owner, "termination_time": until} for job in jobs]
        with contextlib.suppress(ServiceUnavailable):  # it is done, and must work on a full disk
            await asyncio.to_thread(self._audit.record_all, action, order.caller, entries)
        return refusals

    async def start(self, caller: Caller, job: JobRecord) -> None:
        """End a job's wait for its uploads."""
        job = self._store.jobs.get([job.id]).get(job.id, job)
        for refusal in (await self._ask_engine(_Order(caller, START), [job])).values():
            if not isinstance(refusal, NotYetDone) and not job.outcome:
                raise refusal

    def _check(self, action: Action, change: Change) -> None:
        if action is Action.MODIFY and change == _NO_CHANGE:
            raise InvalidRequest("modify needs resources or a termination time to change")
        if action not in (Action.MODIFY, Action.REQUEUE) and change != _NO_CHANGE:
            raise InvalidRequest(f"{action} takes no change", ["change"])
        if action is Action.MODIFY and change.elsewhere:
            raise InvalidRequest("only requeue can move a job elsewhere", ["elsewhere"])
        if action is Action.REQUEUE and change.termination_time:
            raise InvalidRequest("only modify sets a termination time", ["termination_time"])
        self._admission.check_termination(change.termination_time)

    def _own(self, order: _Order, ids: Sequence[int]) -> tuple[list[JobRecord], Refusals]:
        """The jobs that the caller may do this to, and the refusals of the rest."""
        caller, action, records = order.caller, order.action, self._store.jobs.get(ids)
        refusals: Refusals = {n: unknown_job(n) for n in ids if n not in records}
        for job in records.values():
            try:
                caller.require_own(job)
                if action is not Action.CANCEL:
                    caller.require_to_steer(job)
            except NotAuthorized as no:
                refusals[job.id] = no if caller.sees(job, self._config) else unknown_job(job.id)
        if others := sorted(refusals.keys() & records.keys()):
            self._audit.record("refused", caller, reason=f"{action} of others' jobs", jobs=others)
        for job in records.values():
            if job.parent and (action is Action.PURGE or order.change.termination_time):
                message = f"job {job.id} is kept for as long as its sweep, job {job.parent}"
                refusals.setdefault(job.id, WrongState(message))
            elif action is Action.PURGE and not job.outcome:
                message = f"cannot purge job {job.id}: it is {job.state}; cancel it first"
                refusals.setdefault(job.id, WrongState(message))
        return [job for job in records.values() if job.id not in refusals], refusals

    async def _write(
        self, write: Callable[..., None], jobs: Sequence[JobRecord], value: object
    ) -> None:
        if jobs:
            await asyncio.to_thread(write, [job.id for job in jobs], value)
            self._wake_engine()

    async def _purge(self, jobs: Sequence[JobRecord], deadline: float) -> Refusals:
        """Make the jobs expire now, and wait for the engine to remove them."""
        await self._write(self._store.jobs.terminate_at, jobs, PURGED)
        left, refusals = {job.id for job in jobs}, Refusals()

        def all_are_gone() -> bool:
            for n, user in self._store.jobs.linked(list(left)).items():
                message = f"job {n} will be purged once job {user}, which links to it, has ended"
                refusals[n] = NotYetDone(message)
            left.intersection_update(self._store.jobs.existing(list(left)) - refusals.keys())
            return not left

        await self._feed.until(all_are_gone, [ENGINE], deadline - time.monotonic())
        return refusals | {n: _not_yet(Action.PURGE, n) for n in left}

    async def _ask_engine(self, order: _Order, jobs: Sequence[JobRecord]) -> Refusals:
        """Store a request for each job, or each member of a sweep, and wait for the answers."""
        caller, action, change = order.caller, order.action, order.change
        stored, is_admin = self._store.requests, Permission.MANAGE in caller.permissions
        request = partial(Request, action=action, by_admin=is_admin, key=check_key(order.key))
        revises = change.elsewhere or change.resources != _NO_CHANGE.resources
        runs, refusals = {job.id: list[int]() for job in jobs}, order.refusals
        wholes = (job for job in jobs if job.outcome or job.parent not in runs)
        parts = pieces(part for job in wholes for part in self._store.jobs.unfinished_parts(job))
        asked: list[tuple[range, list[int]]] = []

        def store_piece() -> bool:
            piece, requests = next(parts, []), []
            for job in piece:
                if job.parent in runs:
                    runs[job.parent].append(job.id)
                if job.id in order.seen:
                    continue
                order.seen.add(job.id)
                if job.members and not job.outcome and action not in _CHANGE_THE_WAIT:
                    continue  # a sweep itself never runs, and only shows what it waits for
                try:
                    new = self._revision(job, change) if revises and not job.outcome else None
                    requests.append(
                        request(job_id=job.id, backend=job.backend, owner=job.owner, revision=new)
                    )
                except BesgateError as refusal:
                    refusals[job.id] = refusal
            if requests:
                asked.append((stored.add(requests), [each.job_id for each in requests]))
            return bool(piece)

        try:
            while await self._turns.in_thread(caller.name, store_piece):
                pass
        finally:
            self._wake_engine()
        for numbers, ids in asked:
            is_answered = partial(stored.all_answered, numbers)
            await self._feed.until(is_answered, [ENGINE], order.deadline - time.monotonic())
            answers = await asyncio.to_thread(stored.answers, numbers)
            for number, job_id in zip(numbers, ids, strict=True):
                if number not in answers:
                    refusals[job_id] = _not_yet(action, job_id)
                elif answer := answers[number]:
                    refusals[job_id] = answer.exception
        verdicts = {n: _verdict(n, members or [n], refusals) for n, members in runs.items()}
        return {job_id: refusal for job_id, refusal in verdicts.items() if refusal}

    def _revision(self, job: JobRecord, change: Change) -> Revision:
        """The job with the change, admitted again as its owner's, whoever asks."""
        old = self._jobs.description_of(job)
        stored = codec.load(old.job, Job)
        avoided = job.hosts if change.elsewhere else () if change.resources.hosts else old.avoided
        admitted = self._admission.readmit(
            stored.changed(backend=job.backend),
            change.resources,
            Submitter(job.owner, job.identity or job.owner, job.account),
            avoiding=avoided,
        )
        admitted = attrs.evolve(admitted, job=admitted.job.changed(backend=stored.backend))
        kept = {"posix": old.posix, "submitter": old.submitter}
        new = describe(admitted, **kept, avoided=avoided, revision=old.revision + 1)
        new = attrs.evolve(new, job={**new.job, "script": None})
        group = job.home.rpartition("/")[0] if job.array_key else None
        user = job.owner, job.account
        return Revision(description=new, columns=columns(admitted, new, group, user))


def results(ids: Sequence[int], refusals: Refusals) -> list[Result]:
    return [Result(n, refusal_of(refusals[n]) if n in refusals else None) for n in ids]


def _not_yet(action: str, job_id: int) -> NotYetDone:
    return NotYetDone(f"the request to {action} job {job_id} is stored, but not carried out yet")


def _verdict(job_id: int, runs: Sequence[int], refusals: Refusals) -> BesgateError | None:
    """One answer for a job or a sweep. Members in the wrong state do not count, unless all are."""
    found = [refusals[run] for run in runs if run in refusals]
    grave = next((refusal for refusal in found if not isinstance(refusal, WrongState)), None)
    if (refusal := grave or (found[0] if len(found) == len(runs) else None)) and job_id not in runs:
        message = f"for {len(found):,} members of sweep {job_id}, such as: {refusal}"
        return type(refusal)(message, refusal.names)
    return refusal
