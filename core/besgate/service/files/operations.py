"""The ways to files: a job's output, its working directory, its feeder, and a user's own."""

from functools import partial

import attrs

from besgate.config import FilesConfig
from besgate.hookspecs import JobFiles
from besgate.model import WrongState
from besgate.service.access.audit import Audit
from besgate.service.access.callers import Caller
from besgate.service.admission.placement import Admission
from besgate.service.files.far import FarFiles, far_output
from besgate.service.files.output import Output, local_output
from besgate.service.files.user import UserFiles
from besgate.service.files.working import FeederFiles, WorkingFiles
from besgate.service.jobs.control import Control
from besgate.service.jobs.reading import Jobs
from besgate.store import JobRecord
from besgate.worker.forwarding import backend_of
from besgate.worker.pool import Workers


class Files:
    def __init__(
        self,
        config: FilesConfig,
        admission: Admission,
        jobs: Jobs,
        control: Control,
        workers: Workers,
        audit: Audit,
    ) -> None:
        self._config, self._admission, self._jobs = config, admission, jobs
        self._control, self._workers, self._audit = control, workers, audit

    async def output(self, caller: Caller, job_id: int, stream: str) -> Output:
        record = self._open(caller, job_id, "read output")
        if record.members:
            members = f"{record.id + 1} to {record.id + sum(record.members.values())}"
            raise WrongState(f"job {record.id} is a sweep; its members, {members}, have the output")
        worker = self._workers.user(record.account)
        if backend_of(record.account):
            return await far_output(worker, record, stream)
        return await local_output(worker, record, self._jobs.job_of(record), stream)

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

    def of_user(self, caller: Caller, user: str | None) -> UserFiles:
        return UserFiles(caller, user, self._config, self._admission, self._workers, self._audit)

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
