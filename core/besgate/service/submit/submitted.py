"""A job as it was submitted: as a `Job`, or as a JSDL document, whose reading holds the `Job`."""

import attrs

from besgate.jsdl import Reading
from besgate.model import Job

Submitted = Job | Reading


def job_of(request: Submitted) -> Job:
    return request if isinstance(request, Job) else request.job


def with_job(request: Submitted, job: Job) -> Submitted:
    return job if isinstance(request, Job) else attrs.evolve(request, job=job)


def bound_for(backend: str | None, request: Submitted) -> Submitted:
    """The request with that backend, unless it names one itself."""
    if (job := job_of(request)).backend or not backend:
        return request
    return with_job(request, attrs.evolve(job, backend=backend))
