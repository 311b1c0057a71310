"""Passing on what the service and the scheduler say as jobs are submitted."""

import contextlib
from collections.abc import Sequence

from besgate.cli.output import warn
from besgate.client import Client
from besgate.model import BesgateError, JobInfo, Outcome


class SubmitFeedback:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._told: set[tuple[int, str]] = set()
        self.jobs: dict[int, JobInfo] = {}
        """By id, as they were last seen. The first members of sweeps are among them."""

    def note(self, job: JobInfo) -> None:
        """Print those of its notices that are new."""
        self.jobs[job.id] = job
        for notice in job.notices:
            if (whole := job.parent or job.id, notice) not in self._told:
                self._told.add((whole, notice))
                warn(f"job {whole}: {notice}")

    def await_scheduler(self, ids: Sequence[int]) -> None:
        with contextlib.suppress(BesgateError):  # the jobs have been accepted all the same
            for job in self._client.submissions(*ids):
                self.note(job)

    def refusal(self, job_id: int) -> str | None:
        """The scheduler's words, if it has refused the job or one of the sweep's first members."""
        if refused := [part for part in self._parts(job_id) if part.outcome == Outcome.REJECTED]:
            which = f"job {job_id}"
            if refused[0].id != job_id:
                which = f"member {refused[0].id - job_id} of {which}"
            return f"{which} was rejected: {refused[0].reason}"
        return None

    def is_wholly_refused(self, job_id: int) -> bool:
        return {part.outcome for part in self._parts(job_id)} == {Outcome.REJECTED}

    def _parts(self, job_id: int) -> list[JobInfo]:
        if (job := self.jobs.get(job_id)) is None:
            return []
        return [self.jobs[member] for member in job.member_ids if member in self.jobs] or [job]
