"""Many jobs by their ids, in few requests."""

import contextlib
from collections.abc import Sequence

from besgate.client.client import Client
from besgate.model import BesgateError, JobInfo, UnknownJob, UnsupportedFeature

IDS_IN_A_URL = 200
"""By default, nginx refuses a request whose first line is over 8 KiB."""


def look_up_all(client: Client, ids: Sequence[int]) -> dict[int, JobInfo | BesgateError]:
    """One that does not exist has an `UnknownJob`."""
    found: dict[int, JobInfo | BesgateError] = {}
    with contextlib.suppress(UnsupportedFeature):  # a site can disable the term
        for first in range(0, len(ids) if len(ids) > 1 else 0, IDS_IN_A_URL):
            some = [f"{job_id:d}" for job_id in ids[first : first + IDS_IN_A_URL]]
            found |= {job.id: job for job in client.jobs({"activity_id": some})}
    for job_id in set(ids) - found.keys():
        try:
            found[job_id] = client.get(job_id)
        except UnknownJob as error:
            found[job_id] = error
    return {job_id: found[job_id] for job_id in ids}  # the term matches a scheduler's ids too


def get_all(client: Client, ids: Sequence[int]) -> list[JobInfo]:
    """Raises unless they all exist."""
    found, jobs = look_up_all(client, ids), []
    for job_id in ids:
        if isinstance(job := found[job_id], BesgateError):
            raise job
        jobs.append(job)
    return jobs
