"""The files in a job's working directory, and those of its feeder."""

from collections.abc import Callable
from pathlib import Path

from besgate.hookspecs import JobFiles
from besgate.model import Job, NotAuthorized, Permission
from besgate.model.staging import check_relative
from besgate.service.access.audit import Audit
from besgate.service.access.callers import Caller
from besgate.service.files.transfer import FileAccess, check_printable
from besgate.service.jobs.control import Control
from besgate.store import JobRecord
from besgate.worker import job_paths
from besgate.worker.files import Place
from besgate.worker.pool import Workers
from besgate.worker.staging.orders import StagingOrder


class WorkingFiles(FileAccess, JobFiles):
    def __init__(
        self,
        caller: Caller,
        job: JobRecord,
        description: Callable[[], Job],
        workers: Workers,
        audit: Audit,
        control: Control,
    ) -> None:
        super().__init__(workers.user(job.account))
        self._caller, self._job, self._description = caller, job, description
        self._audit, self._control = audit, control

    def _place(self, name: str) -> Place:
        caller, job = self._caller, self._job
        name, bounds = check_relative(check_printable(name)), job_paths.bounds(job.home, job.reach)
        # A job can run in a home directory, which is not the job's to show.
        if not self._runs_at_home():
            if caller.name != job.owner or caller.is_limited:
                raise NotAuthorized(f"job {job.id} runs in a directory that is its owner's alone")
            if bounds and not any(map(Path(job.directory).is_relative_to, bounds)):
                raise NotAuthorized(f"job {job.id} runs in a directory that is not yours alone")
        has_run = job.started_at is not None
        return Place(Path(job.home), Path(job.directory), name, bounds=bounds, has_run=has_run)

    def _runs_at_home(self) -> bool:
        """Whether the job runs in a directory that was made for it."""
        return Path(self._job.directory).is_relative_to(self._job.home)

    def _audit_change(self, action: str, place: Place) -> None:
        self._audit.record(action, self._caller, job=self._job.id, file=place.name)

    def _links(self) -> tuple[Path, ...]:
        return StagingOrder(home=Path(self._job.home), job=self._description()).links

    def _require_to_upload(self) -> None:
        self._require_to_change("upload its files")
        self._control.require_open_to_uploads(self._job)

    def _require_to_change(self, action: str) -> None:
        caller = self._caller
        caller.require(Permission.SUBMIT, action)
        if caller.is_limited or caller.name != self._job.owner:
            raise NotAuthorized(f"only a job's owner may {action}, and not by a limited token")

    async def start(self) -> None:
        self._require_to_change("start it")
        await self._control.start(self._caller, self._job)


class FeederFiles(WorkingFiles):
    """Those through which a plugin's operation reaches its feeder, in a running job."""

    def require_owner(self) -> None:
        """Whoever writes a program's input can often run anything as its account."""
        self._require_to_change("reach its standard input")

    def _place(self, name: str) -> Place:
        directory = Path(job_paths.feeder_directory(self._job.home, self._job.attempt))
        name = check_relative(check_printable(name))
        return Place(Path(self._job.home), directory, name, bounds=(directory,))

    def _audit_change(self, action: str, place: Place) -> None:
        self._audit.record("input", self._caller, job=self._job.id)

    def _links(self) -> tuple[Path, ...]:
        return ()
