"""The routes that control jobs, one or many, and remove what they have left."""

from functools import partial

from attrs import field, frozen

from besgate.fronts.rest.jobs import ResultList
from besgate.fronts.rest.parameters import JOB_ID, KEY, WAIT, choice, flag, number, route
from besgate.hookspecs import JobTerm, RestCall
from besgate.model import Action, Change, InvalidRequest, JobInfo
from besgate.model.checks import MAX_NUMBER, doc
from besgate.model.listings import LeftoverList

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

    def __attrs_post_init__(self) -> None:
        if not all(0 < job_id <= MAX_NUMBER for job_id in self.ids or ()):
            raise InvalidRequest("ids must be whole numbers from 1 to 2^53", ["ids"])


@frozen
class LeftoverSelection:
    """Which leftovers to remove, by the ids of their jobs."""

    ids: tuple[int, ...]


async def cancel_job(call: RestCall, job_id: int, wait: float) -> JobInfo:
    """Cancel a job. The request is stored, and carried out as soon as the scheduler allows."""
    job = await call.session.cancel(job_id)
    return await call.session.get(job_id, wait=wait) if wait else job


async def hold_job(call: RestCall, job_id: int) -> JobInfo:
    """Keep a job from starting."""
    return await call.session.hold(job_id)


async def release_job(call: RestCall, job_id: int) -> JobInfo:
    """Let a held job go on."""
    return await call.session.release(job_id)


async def suspend_job(call: RestCall, job_id: int) -> JobInfo:
    """Stop a running job's processes for now."""
    return await call.session.suspend(job_id)


async def resume_job(call: RestCall, job_id: int) -> JobInfo:
    """Let a suspended job go on."""
    return await call.session.resume(job_id)


async def requeue_job(call: RestCall, job_id: int, key: str | None) -> JobInfo:
    """End a job's attempt and make another, with changes if there are any."""
    return await call.session.requeue(job_id, call.body, key=key)


async def modify_job(call: RestCall, job_id: int) -> JobInfo:
    """Change a job's resources, or its termination time."""
    return await call.session.modify(job_id, call.body)


async def purge_job(call: RestCall, job_id: int) -> JobInfo:
    """Remove a job that has ended, with its own directory."""
    return await call.session.purge(job_id)


async def control_jobs(call: RestCall, action: str, key: str | None) -> ResultList:
    """Do one thing to many jobs: those named, or all that the filter terms match."""
    asked: JobSelection = call.body
    if asked.ids is not None and call.where:
        raise InvalidRequest("give either ids or filter terms", ["ids"])
    jobs = call.where if asked.ids is None else asked.ids
    results = await call.session.control(
        action, jobs, asked.change, all_users=asked.all_users, dry_run=asked.dry_run, key=key
    )
    return ResultList(tuple(results))


async def list_leftovers(call: RestCall, after: int, all_users: bool) -> LeftoverList:
    """List what your expired jobs made and did not deliver, with the sizes."""
    return await call.session.leftovers(all_users=all_users, after=after)


async def remove_leftovers(call: RestCall) -> ResultList:
    """Remove leftovers, except those that an unfinished job links to."""
    return ResultList(tuple(await call.session.remove_leftovers(call.body.ids)))


_ACTION = choice("action", "path", "What to do.", list(Action))
_AFTER = number("after", "Only those with a higher id.", 0, MAX_NUMBER, 0)
_ALL = flag("all_users", "Everyone's. This needs the admin role.")
_control = partial(route, is_control=True)

OPERATIONS = (
    _control("POST jobs/{id}/cancel", cancel_job, JOB_ID, WAIT),
    _control("POST jobs/{id}/hold", hold_job, JOB_ID),
    _control("POST jobs/{id}/release", release_job, JOB_ID),
    _control("POST jobs/{id}/suspend", suspend_job, JOB_ID),
    _control("POST jobs/{id}/resume", resume_job, JOB_ID),
    _control("POST jobs/{id}/requeue", requeue_job, JOB_ID, KEY, body=Change),
    _control("PATCH jobs/{id}", modify_job, JOB_ID, body=Change),
    _control("DELETE jobs/{id}", purge_job, JOB_ID),
    _control("POST bulk/{action}", control_jobs, _ACTION, KEY, body=JobSelection, terms=JobTerm),
    route("GET leftovers", list_leftovers, _AFTER, _ALL),
    route("POST leftovers/remove", remove_leftovers, body=LeftoverSelection),
)
