"""Waiting until the scheduler has taken or refused jobs that were just submitted."""

import time
from collections.abc import Sequence

from besgate.backend import Capability
from besgate.config import Config
from besgate.model import JobInfo, Phase
from besgate.service.access.callers import Caller
from besgate.service.jobs.reading import Jobs
from besgate.service.news import ENGINE, News
from besgate.store import Block, JobRecord, Store

_FIRST_MEMBERS = 16
"""How many of its members stand for a sweep. The rest may take minutes to submit."""
_LOOK_AGAIN_SECONDS = 0.25  # a scheduler's answer is an event, but a reason to wait is none


class Handover:
    def __init__(self, config: Config, store: Store, jobs: Jobs, news: News) -> None:
        self._store, self._jobs, self._news = store, jobs, news
        backends = {name: config.open_backend(name) for name in config.backends}
        self._queueing = {n for n, b in backends.items() if Capability.QUEUEING in b.capabilities}

    async def wait(self, caller: Caller, ids: Sequence[int], seconds: float) -> list[JobInfo]:
        """The jobs and each sweep's first members, once none is on its way to a scheduler."""
        shown, awaited = list(ids), list[int]()
        for job in (self._jobs.get(caller, job_id) for job_id in ids):
            shown += job.member_ids[:_FIRST_MEMBERS]
            awaited += job.member_ids[:_FIRST_MEMBERS] or [job.id]

        def is_over() -> bool:
            while awaited:
                job = self._store.jobs.get(awaited[-1:]).get(awaited[-1])
                if job and self._is_on_its_way(job):
                    return False
                awaited.pop()
            return True

        deadline = time.monotonic() + seconds
        while awaited and not self._news.closing and (left := deadline - time.monotonic()) > 0:
            await self._news.until(is_over, [ENGINE], min(left, _LOOK_AGAIN_SECONDS))
        found = self._jobs.find(caller, shown)
        return [found[job_id] for job_id in sorted(found)]

    def _is_on_its_way(self, job: JobRecord) -> bool:
        backends = self._store.backends
        if job.backend not in self._queueing or backends.problem(job.backend):
            return False
        if job.reason or job.stop:
            return False
        if job.phase is Phase.READY:
            return not backends.delays(job.backend, job.phase).of(job)
        if job.phase is Phase.STAGING_IN:  # which takes a moment, unless there are copies to make
            stored = self._store.jobs.descriptions([job.id]).get(job.id)
            staging = stored.job.get("staging", ()) if stored else ()
            return not any(entry.get("source") and not entry.get("link") for entry in staging)
        return job.phase is Phase.SUBMITTING or job.blocks == Block.ACTIVATION
