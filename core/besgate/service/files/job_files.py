"""A job's files: its output, its working directory and its feeder's, here or at another service."""

import posixpath
from collections.abc import Callable
from functools import partial
from pathlib import Path

import attrs

from besgate.backend import Handle
from besgate.config import FilesConfig
from besgate.hookspecs import JobFiles
from besgate.jobdir import paths
from besgate.model import (
    FileError,
    FileInfo,
    FileList,
    InvalidRequest,
    Job,
    NotAuthorized,
    Permission,
    WrongState,
)
from besgate.model.staging import check_relative
from besgate.process.login import backend_of
from besgate.process.pool import Worker, Workers
from besgate.service.access.callers import Audit, Caller
from besgate.service.files.transfer import (
    FileAccess,
    Output,
    Reader,
    check_printable,
    for_the_client,
    local_output,
)
from besgate.service.files.user_files import AccountFiles
from besgate.service.jobs.control import Control
from besgate.service.jobs.reading import JobReader
from besgate.service.submit.admission import Admission
from besgate.store import Block, JobRecord
from besgate.store.attempts import handle_of
from besgate.worker import tasks
from besgate.worker.files import NamedFile
from besgate.worker.staging.orders import StagingOrder


class WorkingFiles(FileAccess):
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

    def _place(self, name: str) -> NamedFile:
        caller, job = self._caller, self._job
        name, bounds = check_relative(check_printable(name)), paths.bounds(job.home, job.reach)
        # A job can run in a home directory, which is not the job's to show.
        if not self._runs_at_home():
            if caller.name != job.owner or caller.is_limited:
                raise NotAuthorized(f"job {job.id} runs in a directory that is its owner's alone")
            if bounds and not any(map(Path(job.directory).is_relative_to, bounds)):
                raise NotAuthorized(f"job {job.id} runs in a directory that is not yours alone")
        has_run = job.started_at is not None
        return NamedFile(Path(job.home), Path(job.directory), name, bounds=bounds, has_run=has_run)

    def _runs_at_home(self) -> bool:
        """Whether the job runs in a directory that was made for it."""
        return Path(self._job.directory).is_relative_to(self._job.home)

    def _audit_change(self, action: str, place: NamedFile) -> None:
        self._audit.record(action, self._caller, job=self._job.id, file=place.name)

    def _links(self) -> tuple[Path, ...]:
        return StagingOrder(jobdir=Path(self._job.home), job=self._description()).links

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

    def _place(self, name: str) -> NamedFile:
        directory = Path(paths.feeder_directory(self._job.home, self._job.attempt))
        name = check_relative(check_printable(name))
        return NamedFile(Path(self._job.home), directory, name, bounds=(directory,))

    def _audit_change(self, action: str, place: NamedFile) -> None:
        self._audit.record("input", self._caller, job=self._job.id)

    def _links(self) -> tuple[Path, ...]:
        return ()


def _far_handle(job: JobRecord) -> Handle | None:
    return handle_of(job, job.native_id) if job.native_id else None


async def far_output(worker: Worker, job: JobRecord, stream: str) -> Output:
    handle, backend = _far_handle(job), job.backend

    async def read(start: int, size: int) -> bytes:
        assert handle
        task = tasks.read_far_output
        return await worker.call(task, backend, handle, stream, start, size)

    if handle is None:
        return Output(0, read)
    with for_the_client():
        end = await worker.call(tasks.far_output_size, backend, handle, stream)
    return Output(end, read)


class FarFiles(WorkingFiles):
    _listed: FileInfo

    def _place(self, name: str) -> NamedFile:
        """The job's `directory` is the far side's word, and means nothing on this machine."""
        return attrs.evolve(super()._place(name), directory=Path(self._job.home, "work"))

    def _runs_at_home(self) -> bool:
        """A template of the far side's may have chosen any directory."""
        job = self._description()
        is_placed = (
            "working_directory" in job.relative_to
            or Path(job.working_directory or "").is_absolute()
        )
        return job.has_program and not (job.application or is_placed)

    def _links(self) -> tuple[Path, ...]:
        return ()

    def _require_to_upload(self) -> None:
        super()._require_to_upload()
        if Block.UPLOADS not in self._job.blocks:
            message = "is for another service, and so takes files only while it awaits uploads"
            raise WrongState(f"job {self._job.id} {message}")

    async def list(self, path: str = ".", after: str | None = None) -> FileList:
        if (handle := _far_handle(self._job)) is None:
            return await super().list(path, after)
        name, backend = self._place(path).name, self._job.backend
        with for_the_client():
            return await self._worker.call(tasks.list_far_files, backend, handle, name)

    async def describe(self, path: str) -> FileInfo:
        if _far_handle(self._job) is None:
            return await super().describe(path)
        for file in (await self.list(path)).files:
            if file.path == posixpath.normpath(path):
                self._listed = file
                return file
        raise FileError(f"{path} is not a regular file")

    def _reader(self, path: str) -> Reader:
        if (handle := _far_handle(self._job)) is None:
            return super()._reader(path)
        task, backend, file = tasks.read_far_file, self._job.backend, self._listed
        return lambda start, size: self._worker.call(task, backend, handle, file, start, size)


class Files:
    def __init__(
        self,
        config: FilesConfig,
        admission: Admission,
        jobs: JobReader,
        control: Control,
        workers: Workers,
        audit: Audit,
    ) -> None:
        self._config, self._admission, self._jobs = config, admission, jobs
        self._control, self._workers, self._audit = control, workers, audit

    async def output(self, caller: Caller, job_id: int, stream: str, offset: int) -> Output:
        if stream not in ("stdout", "stderr") or offset < 0:
            raise InvalidRequest("give the stream stdout or stderr, and no negative offset")
        record = self._open(caller, job_id, "read output")
        if record.members:
            members = f"{record.id + 1} to {record.id + sum(record.members.values())}"
            raise WrongState(f"job {record.id} is a sweep; its members, {members}, have the output")
        worker = self._workers.user(record.account)
        if backend_of(record.account):
            whole = await far_output(worker, record, stream)
        else:
            whole = await local_output(worker, record, self._jobs.job_of(record), stream)
        return attrs.evolve(whole, start=offset)

    def of_job(self, caller: Caller, job_id: int) -> JobFiles:
        record = self._open(caller, job_id, "read files")
        kind = FarFiles if backend_of(record.account) else WorkingFiles
        job = partial(self._jobs.job_of, record)
        return kind(caller, record, job, self._workers, self._audit, self._control)

    def of_feeder(self, caller: Caller, job_id: int) -> JobFiles | None:
        """None if the job has no feeder."""
        record = self._jobs.record(caller, job_id)
        job = partial(self._jobs.job_of, record)
        files = FeederFiles(caller, record, job, self._workers, self._audit, self._control)
        files.require_owner()
        caller.login(record.account)
        return files if "feeder" in (self._jobs.description_of(record).launch or ()) else None

    def of_user(self, caller: Caller, user: str | None) -> AccountFiles:
        return AccountFiles(caller, user, self._config, self._admission, self._workers, self._audit)

    def _open(self, caller: Caller, job_id: int, action: str) -> JobRecord:
        record = self._jobs.own_record(caller, job_id, action)
        caller.require_files_of(record)
        # The job may be from the first format, or from before they lost their shell.
        if (
            record.reach is None
            and record.account in caller.accounts
            and caller.shares(record.account)
        ):
            return attrs.evolve(record, reach=())
        return record
