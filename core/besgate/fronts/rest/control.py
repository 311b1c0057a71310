"""The endpoints that control jobs, one or many."""

from functools import partial

from attrs import evolve, field, frozen

from besgate.fronts.rest.endpoint import JOB_ID, KEY, WAIT, Call, Endpoint, choice
from besgate.hookspecs import JobTerm
from besgate.model import (
    Action,
    Change,
    InvalidRequest,
    JobInfo,
    Result,
    State,
    TooLarge,
    WrongState,
)
from besgate.model.checks import MAX_NUMBER, doc
from besgate.model.status import refusal_of
from besgate.service.jobs.queries import MAX_REFERENCES, Query

_NO_CHANGE = Change()


@frozen(kw_only=True)
class JobSelection:
    """Which jobs to control, unless filter terms say that."""

    ids: tuple[int, ...] | None = None
    change: Change = field(default=_NO_CHANGE, metadata=doc("For `modify` and `requeue`."))
    all_users: bool = field(
        default=False, metadata=doc("An administrator's filter also matches other users' jobs.")
    )
    dry_run: bool = field(default=False, metadata=doc("Only say which jobs it would be done to."))


@frozen
class ResultList:
    """One for each job, in the order of the request or else of their ids."""

    results: tuple[Result, ...]


async def _apply(
    call: Call, action: Action, job_id: int, change: Change = _NO_CHANGE, key: str | None = None
) -> JobInfo:
    """The job as it was before."""
    before = call.service.jobs.find(call.caller, [job_id])
    refusals = await call.service.control.apply(call.caller, action, [job_id], change, key)
    for refusal in refusals.values():
        raise refusal
    return before[job_id]


async def cancel_job(call: Call, job_id: int, wait: float) -> JobInfo:
    """Cancel a job. The request is stored, and carried out as soon as the scheduler allows."""
    if (state := (await _apply(call, Action.CANCEL, job_id)).state) in (
        State.FINISHED,
        State.FAILED,
    ):
        raise WrongState(f"job {job_id} cannot be cancelled: it is already {state}")
    if wait:
        await call.service.jobs.wait(call.caller, [job_id], wait)
    return call.service.jobs.get(call.caller, job_id)


def _simple(action: Action, summary: str) -> Endpoint:
    async def handler(call: Call, job_id: int) -> JobInfo:
        await _apply(call, action, job_id)
        return call.service.jobs.get(call.caller, job_id)

    handler.__name__, handler.__doc__ = f"{action}_job", summary
    return Endpoint("POST", f"/jobs/{{id}}/{action}", handler, (JOB_ID,))


async def requeue_job(call: Call, job_id: int, idempotency_key: str | None) -> JobInfo:
    """End a job's attempt and make another, with changes if there are any."""
    await _apply(call, Action.REQUEUE, job_id, await call.json(Change), idempotency_key)
    return call.service.jobs.get(call.caller, job_id)


async def modify_job(call: Call, job_id: int) -> JobInfo:
    """Change a job's resources, or its termination time."""
    await _apply(call, Action.MODIFY, job_id, await call.json(Change))
    return call.service.jobs.get(call.caller, job_id)


async def purge_job(call: Call, job_id: int) -> JobInfo:
    """Remove a job that has ended, with its own directory."""
    return await _apply(call, Action.PURGE, job_id)


async def control_jobs(
    call: Call, query: Query, action: str, idempotency_key: str | None
) -> ResultList:
    """Do one thing to many jobs: those named, or all that the filter terms match."""
    service, selection = call.service, await call.json(JobSelection)
    if selection.ids is None:
        find = partial(service.queries.targets, call.caller, query, Action(action))
        ids = await service.queries.off_loop(partial(find, selection.all_users))
    elif call.request.query_params:
        raise InvalidRequest("give either ids or filter terms", ["ids"])
    elif len(ids := list(selection.ids)) > MAX_REFERENCES:
        raise TooLarge(f"the request names {len(ids):,} jobs; the limit is {MAX_REFERENCES:,}")
    elif not all(0 < job_id <= MAX_NUMBER for job_id in ids):
        raise InvalidRequest("ids must be whole numbers from 1 to 2^53", ["ids"])
    apply = partial(service.control.apply, dry_run=selection.dry_run)
    refusals = await apply(call.caller, Action(action), ids, selection.change, idempotency_key)
    return ResultList(
        tuple(Result(n, refusal_of(refusals[n]) if n in refusals else None) for n in ids)
    )


_ACTION = choice("action", "path", "What to do.", list(Action))

_ENDPOINTS = (
    Endpoint("POST", "/jobs/{id}/cancel", cancel_job, (JOB_ID, WAIT)),
    _simple(Action.HOLD, "Keep a job from starting."),
    _simple(Action.RELEASE, "Let a held job go on."),
    _simple(Action.SUSPEND, "Stop a running job's processes for now."),
    _simple(Action.RESUME, "Let a suspended job go on."),
    Endpoint("POST", "/jobs/{id}/requeue", requeue_job, (JOB_ID, KEY), body=Change),
    Endpoint("PATCH", "/jobs/{id}", modify_job, (JOB_ID,), body=Change),
    Endpoint("DELETE", "/jobs/{id}", purge_job, (JOB_ID,)),
    Endpoint(
        "POST", "/bulk/{action}", control_jobs, (_ACTION, KEY), body=JobSelection, terms=JobTerm
    ),
)
ENDPOINTS = tuple(evolve(endpoint, is_control=True) for endpoint in _ENDPOINTS)
