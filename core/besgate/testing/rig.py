"""What each case of the backend suite is given."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import attrs
import pytest

from besgate.backend import Backend, Capability, Forwarder, Handle, read_tail
from besgate.client import Client
from besgate.jobdir.attempt_files import JobDirectory
from besgate.model import Job, JobInfo, Phase, UnsupportedFeature
from besgate.store import JobRecord
from besgate.store.attempts import handle_of
from besgate.testing.aids import Gate, eventually
from besgate.testing.scheduler import Scheduler
from besgate.testing.service import ServiceProcess

T = TypeVar("T")

_LEGAL = {("Pending", "Running"), ("Pending", "Cancelled")} | {
    ("Running", end) for end in ("Finished", "Failed", "Cancelled")
}
_HOSTS_SECONDS = 5  # by which a running job's hosts may lag behind its phase
_MAX_JOB_ID = 10_000  # far more than the whole suite submits
_TAIL_BYTES = 1000


@attrs.frozen
class Rig:
    scheduler: Scheduler
    service: ServiceProcess
    backend: Backend[Any]
    """The kit's own instance, to ask what the service's would."""
    gate: Gate
    remark: Callable[[str], None]
    """Adds to the case's line in the conformance report."""
    began: float = attrs.field(factory=time.time)

    @property
    def client(self) -> Client:
        return self.service.client

    @property
    def forwards(self) -> bool:
        return isinstance(self.backend, Forwarder)

    def has(self, capability: Capability) -> bool:
        return capability in self.backend.capabilities

    def needs(self, capability: Capability) -> None:
        if not self.has(capability):
            pytest.skip(f"the backend does not declare {capability}")

    @contextlib.contextmanager
    def needing(self, resource: str) -> Iterator[None]:
        """No capability demands that a filter honours a resource, if it is refused by name."""
        try:
            yield
        except UnsupportedFeature as refusal:
            if resource not in refusal.names:
                raise
            pytest.skip(f"the backend's filter does not honour `{resource}`")

    def refused(self, what: str) -> None:
        self.remark(f"the backend has no {what}, and correctly refuses")

    def until(self, awaited: str, condition: Callable[[], T | None]) -> T:
        return eventually(condition, self.scheduler.patience, awaited=awaited)

    def until_gone(self, *handles: Handle) -> None:
        awaited = "`poll` to stop reporting a job that was cancelled or taken back"
        eventually(
            lambda: not self.is_live(*handles), self.scheduler.patience, 0.5, awaited=awaited
        )

    def hosts(self, job: JobInfo) -> tuple[str, ...]:
        """Of a running job. There are none if the backend's reports do not give them."""
        if not self.has(Capability.LISTING):
            return ()
        handle = self.handle(job)
        self.until("`poll` to report EXECUTING", lambda: self.phase(job) is Phase.EXECUTING)
        deadline = time.monotonic() + _HOSTS_SECONDS
        while not any(r.tag == handle.tag and r.hosts for r in self.backend.poll([handle])):
            if time.monotonic() > deadline:
                return ()
            time.sleep(0.5)
        return self.until("the job's hosts", lambda: self.client.get(job.id).hosts)

    def run(self, job: Job | bytes, longer: float = 0) -> JobInfo:
        return self.ended(self.client.submit(job), longer)

    def ended(self, job: JobInfo, longer: float = 0) -> JobInfo:
        job = self.client.wait(job.id, self.scheduler.patience + longer)
        states = [state for state, _ in self.service.history(job.id)]
        assert {move for move in itertools.pairwise(states) if len(set(move)) > 1} <= _LEGAL
        return job

    def running(self, then: str = "exit 0", first: str = ":") -> JobInfo:
        job = self.client.submit(self.gate.job(then, first))
        self.gate.wait_for_start(seconds=self.scheduler.patience)
        return self.reach(job.id, "Executing")

    def waiting(self, count: int = 1) -> list[JobInfo]:
        job = self.scheduler.waiting(self.gate.job())
        ids = [self.client.submit(job).id for _ in range(count)]
        return [self.reach(job_id, "Queued", "Held") for job_id in ids]

    def reach(self, job_id: int, *substates: str) -> JobInfo:
        return self.service.reach(job_id, *substates, seconds=self.scheduler.patience)

    def describe_jobs(self) -> str:
        """How far each job of this case has got, to explain a failure."""
        with self.service.store() as store:
            jobs = store.jobs.get(range(1, _MAX_JOB_ID)).values()
        own = (job for job in jobs if job.created_at >= self.began)
        return "\n".join(line for job in own for line in self._describe(job))

    def _describe(self, job: JobRecord) -> Iterator[str]:
        yield f"job {job.id}: {job.phase}, native id {job.native_id}, reason: {job.reason}"
        if self.forwards or not job.attempt:
            return
        home = Path(job.home)
        traces = JobDirectory(home).files_of(job.attempt)
        if not traces.holder:
            yield f"  its script has taken no claim in {home}: has it run, and found `id_variable`?"
        elif not traces.started_at:
            yield "  its script has taken the claim, and left no start note"
        else:
            yield f"  start note: {traces.obstacle or 'empty, so the program has started'}"
        for path in (home / "stderr", *home.glob("scheduler.*.out")):
            if text := read_tail(path, _TAIL_BYTES).strip():
                yield f"  {path.name}: {text}"

    def handle(self, job: JobInfo) -> Handle:
        with self.service.store() as store:
            record = store.jobs.get([job.id])[job.id]
        return handle_of(record, record.native_id)

    def is_live(self, *handles: Handle) -> bool:
        tags = {handle.tag for handle in handles}
        return any(r.tag in tags and r.needs_cancel for r in self.backend.poll(handles))

    def phase(self, job: JobInfo) -> Phase | None:
        """As the scheduler has it."""
        handle = self.handle(job)
        return next((r.phase for r in self.backend.poll([handle]) if r.tag == handle.tag), None)
