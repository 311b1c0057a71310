"""The files of a job that is forwarded. Uploads wait here to go with it; all else stays there."""

import posixpath
from pathlib import Path

import attrs

from besgate.backend import Handle
from besgate.engine.attempts import handle_of
from besgate.model import FileError, FileInfo, FileList, WrongState
from besgate.service.files.output import Output
from besgate.service.files.transfer import Reader, for_the_client
from besgate.service.files.working import WorkingFiles
from besgate.store import Block, JobRecord
from besgate.worker.files import Place
from besgate.worker.forwarding_tasks import ForwardingTasks
from besgate.worker.remote import Worker


def _far_handle(job: JobRecord) -> Handle | None:
    return handle_of(job, job.native_id) if job.native_id else None


async def far_output(worker: Worker, job: JobRecord, stream: str) -> Output:
    handle, backend = _far_handle(job), job.backend

    async def read(start: int, size: int) -> bytes:
        assert handle
        task = ForwardingTasks.read_far_output
        return await worker.call(task, backend, handle, stream, start, size)

    if handle is None:
        return Output(0, read)
    with for_the_client():
        end = await worker.call(ForwardingTasks.far_output_size, backend, handle, stream)
    return Output(end, read)


class FarFiles(WorkingFiles):
    _listed: FileInfo

    def _place(self, name: str) -> Place:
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
            return await self._worker.call(ForwardingTasks.list_far_files, backend, handle, name)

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
        task, backend, file = ForwardingTasks.read_far_file, self._job.backend, self._listed
        return lambda start, size: self._worker.call(task, backend, handle, file, start, size)
