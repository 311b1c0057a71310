"""Why jobs wait in besgate. The engine stores that once for each line, and not with every job."""

import time
from collections.abc import Iterable
from functools import cache

from besgate.model import Phase, State
from besgate.store import IN_FLIGHT, JobRecord, Store

_MOMENT_SECONDS = 2.0
"""A job that is younger is on its way, unless something is known to be in it."""
_OTHERWISE = {
    Phase.WAITING: "it waits for the site's activation filters",
    Phase.STAGING_IN: "its inputs are being staged",
    Phase.READY: "it waits for besgate to submit it",
    Phase.SUBMITTING: "it waits for the scheduler to answer its submission",
}


def explained(store: Store, jobs: Iterable[JobRecord]) -> list[JobRecord]:
    """The jobs, with what now keeps each one waiting in its `reason`."""
    delays, problem = cache(store.backends.delays), cache(store.backends.problem)
    old = time.time() - _MOMENT_SECONDS

    def reason(job: JobRecord) -> str | None:
        if job.members:
            last = job.members.get(State.PENDING) and store.jobs.last_pending(job.id)
            if job.reason or not last or last.phase in IN_FLIGHT:
                return job.reason
            return (cause := reason(last)) and f"member {last.id - job.id}: {cause}"
        cause = None
        if job.phase in (Phase.READY, Phase.SUBMITTING) and (words := problem(job.backend)):
            cause = f"it waits for backend {job.backend}: {words}"
        elif job.phase in (Phase.READY, Phase.STAGING_IN, Phase.STAGING_OUT):
            cause = delays(job.backend, job.phase).of(job)
        if not cause:
            return job.reason or (_OTHERWISE.get(job.phase) if job.created_at < old else None)
        return f"{job.reason}; {cause}" if job.reason and job.reason not in cause else cause

    reasons = ((job, reason(job)) for job in jobs)
    return [job if text == job.reason else job.changed(reason=text) for job, text in reasons]
