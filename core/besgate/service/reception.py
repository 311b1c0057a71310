"""Accepting a job: admit, commit, and only then reply. The scheduler is not on this path."""

import asyncio
import hashlib
import json
import secrets
import time

import attrs
from lxml import etree

from besgate import jsdl
from besgate.config import Config
from besgate.engine import first_status
from besgate.jsdl import Reading
from besgate.model import (
    InvalidRequest,
    Job,
    KeyConflict,
    NotAccepting,
    OverLimit,
    Permission,
    Phase,
    codec,
)
from besgate.registry import Hooks
from besgate.service.admission import Admission
from besgate.service.audit import Audit
from besgate.service.callers import Caller
from besgate.service.intake import Intake
from besgate.store import JobRecord, NewJob, Store, Vault
from besgate.worker.home import with_plain_paths, working_directory

_MAX_KEY = 255
_CLOSED = "closed"
_FIRST_PHASES = (Phase.WAITING, Phase.STAGING_IN, Phase.READY)
_RETRY_SECONDS = 60


class Reception:
    def __init__(
        self,
        config: Config,
        store: Store,
        admission: Admission,
        intake: Intake,
        hooks: Hooks,
        audit: Audit,
    ) -> None:
        self._store, self._admission, self._intake = store, admission, intake
        self._config, self._audit = config, audit
        model, self._vault = hooks.state_model(config.jobs.state_model), Vault(config.state)
        self._first_status = {phase: first_status(model, phase) for phase in _FIRST_PHASES}
        self._extensions = hooks.job_extensions

    @property
    def accepting(self) -> bool:
        return not self._store.facts.get(_CLOSED, bool)

    async def set_accepting(self, accepting: bool) -> None:
        await asyncio.to_thread(self._store.facts.set, _CLOSED, None if accepting else True)

    async def accept(self, caller: Caller, request: Job | Reading, key: str | None) -> JobRecord:
        caller.require(Permission.SUBMIT, "submit jobs")
        caller.require_template(request if isinstance(request, Job) else request.job)
        if key is None:
            return await self._store_new(caller, request, None, None)
        if not (0 < len(key) <= _MAX_KEY and key.isprintable()):
            raise InvalidRequest(f"an idempotency key is 1 to {_MAX_KEY} printable characters")
        digest = _digest(request)
        # A repeat gets its first answer, even if the job would not be accepted now.
        record = self._store.jobs.by_key(caller.name, key)
        record = record or await self._store_new(caller, request, key, digest)
        if record.request_digest != digest:
            raise KeyConflict(f"the idempotency key {key!r} was used for another job, {record.id}")
        return record

    async def _store_new(
        self, caller: Caller, request: Job | Reading, key: str | None, digest: str | None
    ) -> JobRecord:
        if not self.accepting:
            raise NotAccepting("an administrator has stopped the service from accepting new jobs")
        placement = self._admission.admit(request, caller.name, caller.login)
        login, limit = placement.login, self._config.limits.active_jobs
        root = self._config.job_root(login.user, login.home)
        job, posix = _shown(placement.job), isinstance(request, Reading) and request.posix
        staged = bool(job.staging) or job.await_uploads
        phase = Phase.WAITING if job.await_uploads else Phase.STAGING_IN if staged else Phase.READY

        def record(job_id: int) -> JobRecord:
            # Ids start again if the state is ever replaced, and old claims must not apply then.
            home = f"{root}/{job_id}-{secrets.token_hex(4)}"
            return JobRecord(
                id=job_id,
                owner=caller.name,
                account=login.user,
                identity=None if caller.proven_name == caller.name else caller.proven_name,
                backend=placement.backend,
                name=job.name,
                project=job.resources.account,
                queue=job.resources.queue,
                labels=dict(job.labels),
                idempotency_key=key,
                request_digest=digest,
                slots=placement.translation.slots or 1,
                rerunnable=job.rerunnable,
                home=home,
                directory=working_directory(home, with_plain_paths(home, job)),
                staged=staged,
                stages_out=any(e.target or e.delete for e in job.staging),
                phase=phase,
                state=self._first_status[phase].state,
                substate=self._first_status[phase].substate,
                reason="it waits for its uploads" if job.await_uploads else None,
                created_at=round(time.time(), 3),  # as it is shown, so that a filter finds it
            )

        document = jsdl.write_job(job, posix=posix, extensions=self._extensions)
        new = NewJob(
            owner=caller.name,
            idempotency_key=key,
            record=record,
            jsdl=etree.tostring(document, encoding="utf-8"),
            options=dict(placement.translation.options),
            sealed=self._vault.seal(whole)
            if (whole := placement.job.staging) != job.staging
            else None,
            max_unfinished=limit,
        )
        if (stored := await self._intake.add(new)) is None:
            message = f"{caller.name} has {limit:,} unfinished jobs, which is the limit"
            raise OverLimit(message, retry_after=_RETRY_SECONDS)
        self._audit.record("submit", caller, job=stored.id, account=stored.account)
        return stored


def _shown(job: Job) -> Job:
    """Without its secrets."""
    return attrs.evolve(job, staging=[entry.shown for entry in job.staging]) if job.staging else job


def _digest(request: Job | Reading) -> str:
    """Of what was asked for, however it was spelt. Defaults are left out, as fields get added."""
    job = _shown(request if isinstance(request, Job) else request.job)
    refused = [] if isinstance(request, Job) or not request.refusal else request.refusal.names
    canonical = json.dumps([codec.dump(job, defaults=False), refused], sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()
