"""What the service's own account can learn of the jobs in flight.

At a site, that poll serves every user, so nothing that one user says may go into it. A native id is
such a thing, until the scheduler itself has shown the service that id with the job's tag. And a
scheduler may hide jobs, so one that the service does not see is only gone if its user agrees.
"""

from collections.abc import Sequence

from attrs import frozen

from besgate.engine.attempts import handle_of
from besgate.engine.lane import Lane, Reports
from besgate.store import JobRecord


@frozen
class Survey:
    covered: Sequence[JobRecord]
    """The jobs for which the reports are the whole truth."""
    reports: Reports
    unseen: Sequence[JobRecord]
    """Those that must be polled as their users."""


class Surveyor:
    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._proven_ids: dict[int, str | None] = {}
        self._missed: set[int] = set()

    def has_missed(self, job: JobRecord) -> bool:
        """Whether the scheduler has shown it to the service, and its last list did not."""
        return job.id in self._missed

    def forget(self, job: JobRecord) -> None:
        self._proven_ids.pop(job.id, None)

    async def survey(self, jobs: Sequence[JobRecord]) -> Survey | None:
        """None if the scheduler failed to answer."""
        lane = self._lane
        if lane.hides_jobs:
            return Survey((), {}, jobs)
        if lane.site_mode and not await self._prove_ids(jobs):
            return None
        asked = [job for job in jobs if not lane.site_mode or self._is_proven(job)]
        reports = await lane.poll(handle_of(job, job.native_id) for job in asked) if asked else {}
        if reports is None:
            return None
        covered = {job.id: job for job in asked if not lane.site_mode or _shows(reports, job)}
        self._missed = {job.id for job in asked} - covered.keys()
        return Survey([*covered.values()], reports, [job for job in jobs if job.id not in covered])

    async def _prove_ids(self, jobs: Sequence[JobRecord]) -> bool:
        unproven = [job for job in jobs if job.native_id and not self._is_proven(job)]
        found = await self._lane.poll(handle_of(job, None) for job in unproven) if unproven else {}
        for job in unproven:
            if found and _shows(found, job) and self._lane.ledger.current(job):
                self._proven_ids[job.id] = job.native_id
        return found is not None

    def _is_proven(self, job: JobRecord) -> bool:
        return job.native_id is not None and self._proven_ids.get(job.id) == job.native_id


def _shows(reports: Reports, job: JobRecord) -> bool:
    return any(report.native_id == job.native_id for report in reports.get(job.tag or "", ()))
