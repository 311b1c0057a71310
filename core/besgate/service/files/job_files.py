"""A job's files: its output, its working directory and its feeder's, here or at another service."""

import os
import posixpath
from collections.abc import AsyncIterator, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from besgate.backend import Forwarder, Handle
from besgate.model import (
    FileError,
    FileList,
    InvalidRequest,
    NotAuthorized,
    Permission,
    Phase,
    WrongState,
    paths,
)
from besgate.model.staging import check_relative
from besgate.process.login import backend_of
from besgate.service.access.callers import Caller
from besgate.service.files import transfer
from besgate.service.files.transfer import FileAccess, Reader, check_printable
from besgate.store import Block, JobRecord
from besgate.store.attempts import handle_of
from besgate.worker import files, forwarding
from besgate.worker.files import NamedFile, Version
from besgate.worker.staging.orders import StagingOrder

if TYPE_CHECKING:
    from besgate.service.service import Service


def job_files(service: "Service", caller: Caller, job_id: int, action: str) -> "WorkingFiles":
    job = service.jobs.own_record(caller, job_id, action)
    caller.require_files_of(job)
    # The job may be from the first format, or from before they lost their shell.
    if job.reach is None and job.account in caller.accounts and caller.shares(job.account):
        job = job.changed(reach=())
    if backend_of(job.account):
        return (FarFiles if job.native_id else UnsentFiles)(service, caller, job)
    return WorkingFiles(service, caller, job)


def feeder_files(service: "Service", caller: Caller, job_id: int) -> "FeederFiles | None":
    """None if the job has no feeder."""
    files = FeederFiles(service, caller, job := service.jobs.record(caller, job_id))
    # Whoever writes a program's input can often run anything as its account.
    files.require_owner("reach its standard input")
    caller.login(job.account)
    return files if "feeder" in (service.jobs.description_of(job).launch or ()) else None


@attrs.frozen
class Output:
    """One of a job's streams, as far as it went when it was asked for."""

    size: int
    pieces: AsyncIterator[bytes]

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self.pieces


class WorkingFiles(FileAccess):
    def __init__(self, service: "Service", caller: Caller, job: JobRecord) -> None:
        super().__init__(service, caller, job.account)
        self._job = job

    async def output(self, stream: str, offset: int) -> Output:
        if stream not in ("stdout", "stderr") or offset < 0:
            raise InvalidRequest("give the stream stdout or stderr, and no negative offset")
        if (job := self._job).members:
            members = f"{job.run_ids[0]} to {job.run_ids[-1]}"
            raise WrongState(f"job {job.id} is a sweep; its members, {members}, have the output")
        end, read = await self._open_stream(stream)
        return Output(max(end - offset, 0), transfer.read_in_pieces(read, offset, end))

    async def _open_stream(self, stream: str) -> tuple[int, Reader]:
        """Its size so far, and how to read it."""
        record, home, call = self._job, self._job.home, self._call
        job = paths.with_plain_paths(home, self._service.jobs.job_of(record))
        path, named = Path(paths.stream_path(home, job, stream)), getattr(job, stream)
        place = named.removeprefix("/dev/") if named in ("/dev/stdout", "/dev/stderr") else stream
        file = Path(home), paths.bounds(home, record.reach, place), path
        # Where both streams go to one file, that file is the standard output.
        is_merged = stream == "stderr" and paths.shares_one_file(home, job)
        is_empty = is_merged or str(path) == os.devnull
        end = 0 if is_empty else await call(files.stream_size, *file, record.started_at is not None)
        return end, lambda start, size: call(files.read_stream, *file, start, size)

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

    def _facts(self, name: str) -> dict[str, object]:
        return {"job": self._job.id, "file": name}

    def _links(self) -> tuple[Path, ...]:
        job = self._service.jobs.job_of(self._job)
        return StagingOrder(jobdir=Path(self._job.home), job=job).links

    def _require_to_upload(self) -> None:
        self.require_owner("upload its files")
        job, backend = self._job, self._service.admission.backends.get(self._job.backend)
        runs_in_a_copy = backend and not (backend.shares_files or backend.forwards)
        if job.phase in (Phase.EXECUTING, Phase.SUSPENDED) and runs_in_a_copy:
            message = f"backend {job.backend!r} does not share the service's file system"
            raise WrongState(f"an upload cannot reach job {job.id} while it runs: {message}")

    def require_owner(self, action: str) -> None:
        caller = self._caller
        caller.require(Permission.SUBMIT, action)
        if caller.is_limited or caller.name != self._job.owner:
            raise NotAuthorized(f"only a job's owner may {action}, and not by a limited token")

    async def start(self) -> None:
        self.require_owner("start it")
        await self._service.control.start(self._caller, self._job)


class FeederFiles(WorkingFiles):
    """Those through which a plugin's operation reaches its feeder, in a running job."""

    _upload_action = "input"

    def _place(self, name: str) -> NamedFile:
        directory = Path(paths.feeder_directory(self._job.home, self._job.attempt))
        name = check_relative(check_printable(name))
        return NamedFile(Path(self._job.home), directory, name, bounds=(directory,))

    def _facts(self, name: str) -> dict[str, object]:
        return {"job": self._job.id}

    def _links(self) -> tuple[Path, ...]:
        return ()


class UnsentFiles(WorkingFiles):
    """Those of a job for another service. They are here until that has it."""

    async def _open_stream(self, stream: str) -> tuple[int, Reader]:
        async def read_nothing(start: int, size: int) -> bytes:
            return b""

        return 0, read_nothing

    def _place(self, name: str) -> NamedFile:
        """The job's `directory` is the far side's word, and means nothing on this machine."""
        return attrs.evolve(super()._place(name), directory=Path(self._job.home, "work"))

    def _runs_at_home(self) -> bool:
        """A template of the far side's may have chosen any directory."""
        job = self._service.jobs.job_of(self._job)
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


class FarFiles(UnsentFiles):
    """The same once the other service has the job, and is asked for them."""

    @property
    def _far_job(self) -> tuple[str, Handle]:
        """Its backend, and what that knows it by."""
        return self._job.backend, handle_of(self._job, self._job.native_id)

    async def _open_stream(self, stream: str) -> tuple[int, Reader]:
        backend, handle = self._far_job
        end = await self._call(Forwarder[Any].output_size, backend, handle, stream)
        return end, partial(self._call, Forwarder.read_output, backend, handle, stream)

    async def list(self, path: str = ".", after: str | None = None) -> FileList:
        return await self._call(forwarding.list_far_files, *self._far_job, self._place(path).name)

    async def _describe(self, place: NamedFile, paths: Sequence[str]) -> Iterable[Version]:
        names = [posixpath.normpath(path) for path in paths]
        listed = {f.path: f for f in (await self.list(posixpath.commonpath(names) or ".")).files}
        if unlisted := set(names) - listed.keys():
            raise FileError(f"{min(unlisted)} is not a regular file")
        return [Version(listed[name], "", "") for name in names]

    async def _read(self, some: tuple[Version, ...], start: int, size: int) -> bytes:
        size = min(size, some[0].file.size - start) if some[1:] else size
        return await self._call(Forwarder.read_file, *self._far_job, some[0].file, start, size)
