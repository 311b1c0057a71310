"""Accepting jobs: route, admit, make the rows, commit, and only then reply.

The scheduler is not on this path.
"""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import islice
from typing import Any

import attrs

from besgate.config import Config
from besgate.jsdl import Reading
from besgate.model import (
    BesgateError,
    InvalidRequest,
    Job,
    JobInfo,
    KeyConflict,
    NotAccepting,
    OverLimit,
    Permission,
    TooLarge,
    codec,
)
from besgate.model.job import DEPENDENCY_FIELDS
from besgate.model.staging import redacted
from besgate.process import login as forwarding
from besgate.registry import Hooks
from besgate.service.access.callers import Audit, Caller
from besgate.service.jobs.reading import job_info
from besgate.service.submit import surroundings, sweeps
from besgate.service.submit.admission import Admission
from besgate.service.submit.files import with_home
from besgate.service.submit.reach import reach_of
from besgate.service.submit.routing import Router, Standings
from besgate.service.submit.rows import Draft, RowMaker, describe, secret_fields, without_secrets
from besgate.service.submit.submitted import Submitted, job_of, with_job
from besgate.service.turns import Turns
from besgate.store import Description, JobRecord, NewJob, SecretKey, Store

MAX_KEY = 255
_Stored = list[JobRecord | None]
_CLOSED = "closed"
"""The store's fact that an administrator has stopped new jobs."""
_RETRY_SECONDS = 60
_LARGE_REQUESTS = 3
_OF_THE_WHOLE_SWEEP = (
    *("backend", "user", "hold", "await_uploads", *DEPENDENCY_FIELDS),
    *("secret_environment", "default_environment"),
)
_STREAM_FIELDS = ("stdout", "stderr")
_NONE = Description(job={})

_Add = Callable[[str, int], None]
"""Adds jobs to a backend's standing."""
_Confinement = Callable[[str], str | None]
"""Why the caller has no shell on an account, if they have none."""


def check_key(key: str | None) -> str | None:
    if key is not None and not (0 < len(key) <= MAX_KEY and key.isprintable()):
        raise InvalidRequest(f"an idempotency key is 1 to {MAX_KEY} printable characters")
    return key


def digest_of(request: Submitted, secret_key: SecretKey) -> str:
    """Of what was asked for, however it was spelt. Defaults are left out, as fields get added."""
    job = codec.dump(without_secrets(job_of(request)), defaults=False)
    job.pop("termination_time", None)  # given as a duration, it differs in each repeat
    document = request if isinstance(request, Reading) else None
    facts = [job, document.refusal.names if document and document.refusal else []]
    if document and document.sweep:
        facts.append(document.sweep.fingerprint)
    if variables := job_of(request).secret_environment:
        facts.append(secret_key.fingerprint(dict(variables)))
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


class GroupCommit:
    def __init__(self, store: Store, on_commit: Callable[[], None]) -> None:
        self._jobs, self._on_commit = store.jobs, on_commit
        self._waiting: list[tuple[Sequence[NewJob], asyncio.Future[_Stored]]] = []
        self._writer: asyncio.Task[None] | None = None

    async def add(self, jobs: Sequence[NewJob]) -> _Stored:
        """Returns once the jobs are on disk, with None for each whose owner has too many."""
        if not jobs:
            return []
        stored: asyncio.Future[_Stored] = asyncio.get_running_loop().create_future()
        self._waiting.append((jobs, stored))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all())
        return await asyncio.shield(stored)

    async def _write_all(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            try:
                every = [job for jobs, _ in batch for job in jobs]
                records = iter(await asyncio.to_thread(self._jobs.add, every))
            except Exception as error:
                for _, stored in batch:
                    stored.set_exception(error)
            else:
                self._on_commit()
                for jobs, stored in batch:
                    stored.set_result(list(islice(records, len(jobs))))


@attrs.frozen
class _Prepared:
    """A job that is ready to be stored, or the earlier one that its request repeats."""

    digest: str | None
    job: NewJob | JobRecord


class _Batch:
    """A request with many jobs, and how much it has asked for so far."""

    def __init__(self, limit: int) -> None:
        self.name, self._limit = secrets.token_hex(6), limit
        self._jobs = self._bytes = 0

    def count(self, request: Submitted) -> None:
        """A job that is later refused stays counted, as it has cost as much work."""
        self._jobs += sweeps.size(request) or 1
        if self._jobs > self._limit:
            raise TooLarge(f"with this one, the request has over {self._limit:,} jobs to run")
        self._bytes += sweeps.estimated_bytes(request)
        sweeps.check_bytes(self._bytes)


class Reception:
    def __init__(
        self,
        config: Config,
        store: Store,
        admission: Admission,
        hooks: Hooks,
        audit: Audit,
        on_commit: Callable[[], None],
    ) -> None:
        self._store, self._admission = store, admission
        self._commits = GroupCommit(store, on_commit)
        self._config, self._audit, self._secret_key = config, audit, SecretKey(config.state)
        self._drafter = RowMaker(hooks.state_model(config.jobs.state_model), hooks.gates_jobs)
        self._job_root = lru_cache(config.job_root)
        self._standings = Standings(store)
        self._router = Router(config, admission, self._standings.of)
        self._turns = Turns(_LARGE_REQUESTS)

    @property
    def accepting(self) -> bool:
        return not self._store.key_values.get(_CLOSED, bool)

    async def set_accepting(self, caller: Caller, accepting: bool) -> None:
        verb = "start" if accepting else "stop"
        caller.require(Permission.MANAGE, f"{verb} the accepting of jobs")
        await asyncio.to_thread(self._store.key_values.set, _CLOSED, None if accepting else True)
        self._audit.record(f"{verb} accepting", caller)

    async def submit(self, caller: Caller, request: Submitted, key: str | None) -> JobInfo:
        caller.require(Permission.SUBMIT, "submit jobs")
        with self._standings.adding() as add:
            prepare = partial(self._prepare, caller, request, check_key(key), add)
            # A plain job takes less time than a thread's round trip. A sweep or script may be long.
            if sweeps.size(request) is None and job_of(request).script is None:
                prepared = prepare()
            else:
                prepared = await self._turns.in_thread(caller.name, prepare)
            (answer,) = await self._commit(caller, [prepared])
        if isinstance(answer, BesgateError):
            raise answer
        return job_info(answer)

    async def submit_all(
        self,
        caller: Caller,
        readers: Sequence[Callable[[], Submitted]],
        key: str | None,
        first: int = 0,
    ) -> list[int | BesgateError]:
        """Each job's id, or why it has none. Each has its own reader, so that a job that is
        malformed fails alone. Their keys are numbered from `first`."""
        caller.require(Permission.SUBMIT, "submit jobs")
        if len(readers) > (limit := self._config.limits.jobs_per_request):
            raise TooLarge(f"the request has {len(readers):,} jobs; the limit is {limit:,}")
        with self._standings.adding() as add:
            prepare = partial(self._prepare_all, caller, readers, check_key(key), first, add)
            answers = await self._commit(caller, await self._turns.in_thread(caller.name, prepare))
        return [answer.id if isinstance(answer, JobRecord) else answer for answer in answers]

    def _prepare_all(
        self,
        caller: Caller,
        readers: Sequence[Callable[[], Submitted]],
        key: str | None,
        first: int,
        add: _Add,
    ) -> list[_Prepared | BesgateError]:
        batch = _Batch(self._config.limits.jobs_per_request)
        prepared: list[_Prepared | BesgateError] = []
        for index, read in enumerate(readers, first):
            try:
                prepared.append(
                    self._prepare(caller, read(), key and f"{key} #{index}", add, batch)
                )
            except BesgateError as refusal:
                prepared.append(refusal)
        return prepared

    def _prepare(
        self,
        caller: Caller,
        request: Submitted,
        key: str | None,
        add: _Add,
        batch: _Batch | None = None,
    ) -> _Prepared:
        caller.require_template(job_of(request))
        digest = digest_of(request, self._secret_key) if key else None
        # A repeat gets its first answer, even if the job would not be accepted now.
        if key and (earlier := self._store.jobs.by_key(caller.name, key)):
            return _Prepared(digest, earlier)
        if not self.accepting:
            raise NotAccepting("an administrator has stopped the service from accepting new jobs")

        route = self._router.route(request, caller, add)
        request = route.request
        request, notices = self._with_allowed_surroundings(caller, request)
        request, script = self._admission.read_script(request)
        sweeps.check_size(request, self._config.limits.jobs_per_request)
        if batch:
            batch.count(request)
        job = job_of(request)
        self._admission.check_termination(job.termination_time)
        dependencies = self._dependencies(caller, job)

        own: dict[str, Any] = {
            "idempotency_key": key,
            "request_digest": digest,
            "notices": (*notices, *script.notices),
        }
        confinement = cache(partial(self._admission.confinement, caller.submitter))
        if sweeps.size(request) is None:
            drafts = [self._draft(caller, request, confinement)]
            own |= self._lifetime(caller, drafts[0].admitted.job, drafts[0].account)
            batch_name = batch.name if batch else None
            records = partial(self._drafter.job, caller, drafts[0], batch=batch_name, **own)
            first: list[Description] = []
        else:
            drafts = _kept_apart(
                self._draft_members(caller, request, confinement), job, script.is_array
            )
            own |= self._lifetime(caller, job, drafts[0].account)
            records = partial(self._drafter.sweep, caller, job, drafts, **own)
            first = [_describe_sweep(request, drafts)]  # the sweep's row precedes its members'
        if not route.candidates:  # or else it was counted as it was routed
            add(drafts[0].admitted.backend, len(drafts))
        variables = secret_fields(drafts[0].admitted.job)
        new = NewJob(
            owner=caller.name,
            idempotency_key=key,
            records=records,
            descriptions=[*first, *(draft.description for draft in drafts)],
            sealed={
                position: self._secret_key.seal(draft.admitted.job.staging)
                for position, draft in enumerate(drafts, start=len(first))
                if _has_secrets(draft.admitted.job)
            },
            surroundings=self._secret_key.seal(variables) if variables else None,
            dependencies=dependencies,
            max_unfinished=self._config.limits.unfinished_jobs,
        )
        return _Prepared(digest, new)

    def _lifetime(self, caller: Caller, job: Job, account: str) -> dict[str, bool]:
        if (removes := self._config.jobs.remove_results) is None:
            # A forwarded job's account is the far side's to judge.
            removes = not forwarding.backend_of(account) and caller.shares(account)
        asked = job.termination_time is not None
        return {"has_termination": asked, "removes_results": asked or removes}

    def _with_allowed_surroundings(
        self, caller: Caller, request: Submitted
    ) -> tuple[Submitted, list[str]]:
        """Only admission tells where a job runs, and as whom, so the first is tried out."""
        if not (shell := (job := job_of(request)).surroundings):
            return request, []
        cause = surroundings.obstacle_for(caller, job, self._admission)
        if not cause:
            first, _ = self._admission.read_script(request)
            if sweeps.size(first):
                sweeps.check_size(first, self._config.limits.jobs_per_request)
                member = next(sweeps.members(first, self._admission.extensions))
                first, _ = self._admission.read_script(member)
            admitted, login = self._admission.admit(first, caller.submitter, caller.login)
            cause = surroundings.obstacle_at(admitted, login.user == shell.account, self._admission)
        if not cause:
            return request, []
        notice = f"the job has a login's environment, and not your shell's, as {cause}"
        return with_job(request, attrs.evolve(job, surroundings=None)), [notice]

    def _draft(self, caller: Caller, request: Submitted, confinement: _Confinement) -> Draft:
        admitted, login = self._admission.admit(request, caller.submitter, caller.login)
        description = describe(admitted, posix=isinstance(request, Reading) and request.posix)
        account, root = login.user, self._job_root(login.user, login.home)
        reach = None
        if why := confinement(account):
            self._admission.staging.check_addresses(job_of(request))
            asked = with_home(job_of(request))
            reach = reach_of(asked, admitted, root, partial(self._homes, caller), why)
        if admitted.forwarded:
            account = forwarding.account_of(admitted.backend, caller.name)
            root = self._config.state / "forwarded"
        return Draft(
            admitted=admitted,
            description=description,
            account=account,
            root=root,
            reach=reach,
        )

    def _homes(self, caller: Caller, ids: list[int]) -> list[str]:
        return [job.home for job in self._store.jobs.get(ids).values() if caller.owns(job)]

    def _draft_members(
        self, caller: Caller, request: Submitted, confinement: _Confinement
    ) -> list[Draft]:
        drafts: list[Draft] = []
        size = 0
        try:
            for member in sweeps.members(request, self._admission.extensions):
                if caller.is_limited:  # routing, and not the caller, has named its backend
                    caller.require_template(attrs.evolve(job_of(member), backend=None))
                draft = self._draft(caller, self._admission.read_script(member)[0], confinement)
                if drafts:
                    _check_alike(drafts[0].admitted.job, draft.admitted.job)
                size += len(repr(draft.description.job))
                sweeps.check_bytes(size)
                drafts.append(draft)
        except BesgateError as error:
            if drafts:  # a fault in the first member is most likely one of the whole sweep
                error.args = (f"member {len(drafts) + 1} of the sweep: {error}",)
            raise
        return drafts

    def _dependencies(self, caller: Caller, job: Job) -> list[tuple[int, str]]:
        awaited = sorted({(on, kind) for kind in DEPENDENCY_FIELDS for on in getattr(job, kind)})
        known = self._store.jobs.get([on for on, _ in awaited]) if awaited else {}
        for on, kind in awaited:
            if on not in known or not caller.owns(known[on]):
                raise InvalidRequest(f"{kind}: you have no job {on}; it may have expired", [kind])
        return awaited

    async def _commit(
        self, caller: Caller, jobs: Sequence[_Prepared | BesgateError]
    ) -> list[JobRecord | BesgateError]:
        """Store those that are new, and give each one's answer in its place."""
        sound = [each.job for each in jobs if isinstance(each, _Prepared)]
        stored = iter(await self._commits.add([job for job in sound if isinstance(job, NewJob)]))

        def answer(prepared: _Prepared) -> JobRecord | BesgateError:
            earlier = prepared.job if isinstance(prepared.job, JobRecord) else None
            if (record := earlier or next(stored)) is None:
                limit = self._config.limits.unfinished_jobs
                message = f"{caller.name} would have over {limit:,} unfinished jobs, the limit"
                return OverLimit(message, retry_after=_RETRY_SECONDS)
            if not caller.owns(record):
                return KeyConflict("that idempotency key was used with another of your credentials")
            if record.request_digest != prepared.digest:
                key = record.idempotency_key
                return KeyConflict(
                    f"the idempotency key {key!r} was used for another job, {record.id}"
                )
            # A repeat is logged too, as the front may have died before it logged the first.
            if isinstance(prepared.job, NewJob):
                description = prepared.job.descriptions[0]
            else:
                description = self._store.jobs.descriptions([record.id]).get(record.id, _NONE)
            facts = _for_a_restore(record, description.job)
            entries.append({**facts, "repeat": True if earlier else None})
            return record

        entries: list[dict[str, Any]] = []
        answers = [answer(each) if isinstance(each, _Prepared) else each for each in jobs]
        await asyncio.to_thread(self._audit.record_all, "submit", caller, entries)
        return answers


def _for_a_restore(job: JobRecord, fields: Mapping[str, Any]) -> dict[str, Any]:
    """With this in the audit log, a job that a backup lacks can be adopted."""
    streams = {name: fields[name] for name in _STREAM_FIELDS if name in fields}
    if patterns := [name for name in fields.get("patterns", ()) if name in streams]:
        streams["patterns"] = patterns
    if streams:
        streams["working_directory"] = job.directory
    return {
        "job": job.id,
        "members": job.members and sum(job.members.values()),
        "account": job.account,
        "reach": job.reach,
        "template_token": job.template_token,
        "backend": job.backend,
        "home": job.home,
        "directory": None if job.directory == f"{job.home}/work" else job.directory,
        "streams": None if job.members else streams or None,
        "has_targets": any("target" in entry for entry in fields.get("staging", ())) or None,
        "key": job.idempotency_key,
        "digest": job.request_digest,
    }


def _check_alike(first: Job, member: Job) -> None:
    if differing := [n for n in _OF_THE_WHOLE_SWEEP if getattr(first, n) != getattr(member, n)]:
        raise InvalidRequest(f"{differing[0]} must be the same for all members", differing)
    if member.sweep:
        raise InvalidRequest("a job can have one kind of sweep only", ["Sweep"])


def _kept_apart(drafts: list[Draft], whole: Job, is_array: bool) -> list[Draft]:
    members = [draft.admitted.job for draft in drafts]
    members = sweeps.kept_apart(members, is_array=is_array, in_turn=whole.max_concurrent == 1)
    for at, (draft, job) in enumerate(zip(drafts, members, strict=True)):
        if job is not draft.admitted.job:
            admitted = attrs.evolve(draft.admitted, job=job)
            description = describe(admitted, posix=draft.description.posix)
            drafts[at] = attrs.evolve(draft, admitted=admitted, description=description)
    return drafts


def _has_secrets(job: Job) -> bool:
    return any(redacted(entry) != entry for entry in job.staging)


def _describe_sweep(request: Submitted, members: Sequence[Draft]) -> Description:
    """As it was asked for. Where that may show a secret, its first member stands for it."""
    sweep = request.sweep if isinstance(request, Reading) else None
    if (sweep and sweep.shows_secret) or any(_has_secrets(each.admitted.job) for each in members):
        return members[0].description
    return Description(
        job=codec.dump(without_secrets(job_of(request)), defaults=False),
        posix=members[0].description.posix,
        document=sweep.document.decode() if sweep else None,
    )
