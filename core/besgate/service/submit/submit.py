"""Accepting jobs: route, admit, make the rows, commit, and only then reply.

The scheduler is not on this path.
"""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice, starmap
from typing import TYPE_CHECKING, Any

import attrs
from lxml import etree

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
    Result,
    TooLarge,
    Trait,
    codec,
)
from besgate.model.job import DEPENDENCY_FIELDS, MAX_KEY
from besgate.model.staging import redacted
from besgate.model.status import refusal_of
from besgate.process.login import Login, account_of
from besgate.service.access.authorize import Turns
from besgate.service.access.callers import Caller
from besgate.service.submit import sweeps
from besgate.service.submit.admission import AdmittedJob
from besgate.service.submit.files import places_of, reach_of, with_home
from besgate.service.submit.routing import Add, BackendChooser, Choice, Standings
from besgate.service.submit.rows import NewRow, RowMaker, describe, secret_fields, without_secrets
from besgate.store import Description, JobRecord, NewJob, SecretKey
from besgate.store.users import CLOSED

if TYPE_CHECKING:
    from besgate.service.service import Service

_Stored = list[JobRecord | None]
_RETRY_SECONDS = 60
_LARGE_REQUESTS = 3
_OF_THE_WHOLE_SWEEP = Job.fields_with(Trait.SWEEP_WIDE)
_STREAM_FIELDS = ("stdout", "stderr")
_NONE = Description(job={})

_Prepared = NewJob | JobRecord | BesgateError
"""A job that is ready to be stored, the earlier one that its request repeats, or its refusal."""


def check_key(key: str | None) -> str | None:
    if key is not None and not (0 < len(key) <= MAX_KEY and key.isprintable()):
        raise InvalidRequest(f"an idempotency key is 1 to {MAX_KEY} printable characters")
    return key


def digest_of(request: Reading, secret_key: SecretKey) -> str:
    """Of what was asked for, however it was spelt. Defaults are left out, as fields get added."""
    job = codec.dump(without_secrets(request.job), defaults=False)
    job.pop("termination_time", None)  # given as a duration, it differs in each repeat
    facts = [job, request.refusal.names if request.refusal else []]
    if request.sweep:
        facts.append(request.sweep.fingerprint)
    if variables := request.job.secret_environment:
        facts.append(secret_key.fingerprint(dict(variables)))
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


class GroupCommit:
    def __init__(self, service: "Service") -> None:
        self._jobs, self._engine, self._feed = service.store.jobs, service.engine, service.feed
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
                self._engine.wake()
                self._feed.wake()
                for jobs, stored in batch:
                    stored.set_result(list(islice(records, len(jobs))))


class _Batch:
    """A request with many jobs, and how much it has asked for so far."""

    def __init__(self, limit: int) -> None:
        self.name, self._limit = secrets.token_hex(6), limit
        self._jobs = self._bytes = 0

    def count(self, request: Reading) -> None:
        """A sweep that is refused at a later member stays counted, as it has cost as much work."""
        self._jobs += request.sweep.size if request.sweep else 1
        if self._jobs > self._limit:
            raise TooLarge(f"with this one, the request has over {self._limit:,} jobs to run")
        self._bytes += sweeps.estimated_bytes(request)
        sweeps.check_bytes(self._bytes)


class Submitting:
    def __init__(self, service: "Service") -> None:
        config, store = service.config, service.store
        self._store, self._admission, self._hooks = store, service.admission, service.hooks
        self._commits = GroupCommit(service)
        self._config, self._audit, self._secret_key = config, service.audit, SecretKey(config.state)
        self._rows = RowMaker(service.state_model, service.hooks.gates_jobs)
        self._job_root = lru_cache(config.job_root)
        self._standings = Standings(store)
        self._chooser = BackendChooser(config, service.admission, self._standings.of)
        self._turns = Turns(_LARGE_REQUESTS)

    @property
    def accepting(self) -> bool:
        return not self._store.users.is_closed()

    async def set_accepting(self, caller: Caller, accepting: bool) -> None:
        verb = "start" if accepting else "stop"
        caller.require(Permission.MANAGE, f"{verb} the accepting of jobs")
        await asyncio.to_thread(self._store.key_values.set, CLOSED, None if accepting else True)
        self._audit.record(f"{verb} accepting", caller)

    async def submit(self, caller: Caller, request: Reading, key: str | None) -> JobInfo:
        caller.require(Permission.SUBMIT, "submit jobs")
        with self._standings.adding() as add:
            prepare = partial(self._prepare, caller, request, check_key(key), add, None)
            # A plain job takes less time than a thread's round trip. A sweep or script may be long.
            if not (request.sweep or request.job.sweep or request.job.script):
                prepared = prepare()
            else:
                prepared = await self._turns.in_thread(caller.name, prepare)
            (answer,) = await self._commit(caller, [prepared])
        if isinstance(answer, BesgateError):
            raise answer
        return answer.info()

    async def submit_all(
        self,
        caller: Caller,
        readers: Sequence[Callable[[], Reading]],
        key: str | None,
        first: int,
    ) -> list[Result]:
        """Each has its own reader, so that a job that is malformed fails alone."""
        caller.require(Permission.SUBMIT, "submit jobs")
        if len(readers) > (limit := self._config.limits.jobs_per_request):
            raise TooLarge(f"the request has {len(readers):,} jobs; the limit is {limit:,}")
        batch, key = _Batch(limit), check_key(key)

        def prepare(index: int, read: Callable[[], Reading]) -> _Prepared:
            try:
                return self._prepare(caller, read(), key and f"{key} #{index}", add, batch)
            except BesgateError as refusal:
                return refusal

        with self._standings.adding() as add:
            every = starmap(prepare, enumerate(readers, first))
            prepared = await self._turns.in_thread(caller.name, lambda: list(every))
            answers = await self._commit(caller, prepared)
        return [
            Result(a.id) if isinstance(a, JobRecord) else Result(None, refusal_of(a))
            for a in answers
        ]

    def _prepare(
        self, caller: Caller, request: Reading, key: str | None, add: Add, batch: _Batch | None
    ) -> _Prepared:
        caller.require_template(request.job)
        digest = digest_of(request, self._secret_key) if key else None
        # A repeat gets its first answer, even if the job would not be accepted now.
        if key and (earlier := self._store.jobs.by_key(caller.name, key)):
            return _conflict(caller, earlier, digest) or earlier
        if not self.accepting:
            raise NotAccepting("an administrator has stopped the service from accepting new jobs")

        choice = self._chooser.route(request, caller, add)
        request, job = choice.request, choice.request.job
        if batch:
            batch.count(request)
        if job.termination_time:
            self._admission.check_termination(job.termination_time)
        dependencies = self._dependencies(caller, job)
        rows = [self._row(caller, choice.first, choice.admitted, choice.login)]
        own = {"idempotency_key": key, "request_digest": digest, "notices": choice.notices}
        if choice.size is None:
            lifetime = self._lifetime(caller, choice.admitted.job, rows[0])
            records = [
                self._rows.job(caller, rows[0], batch.name if batch else None, own | lifetime)
            ]
            descriptions = [rows[0].description]
        else:
            rows = self._member_rows(caller, choice, rows)
            lifetime = self._lifetime(caller, job, rows[0])
            records = self._rows.sweep(caller, job, rows, own | lifetime)
            descriptions = [_describe_sweep(request, rows), *(row.description for row in rows)]
        if any(row.admitted.job.extensions for row in rows):
            descriptions[0] = attrs.evolve(descriptions[0], submitter=caller.as_stored())
        variables = secret_fields(choice.admitted.job)
        return NewJob(
            owner=caller.name,
            idempotency_key=key,
            records=records,
            descriptions=descriptions,
            sealed={
                position: self._secret_key.seal(row.admitted.job.staging)
                for position, row in enumerate(rows, start=len(records) - len(rows))
                if _has_secrets(row.admitted.job)
            },
            surroundings=self._secret_key.seal(variables) if variables else None,
            dependencies=dependencies,
            max_unfinished=self._config.limits.unfinished_jobs,
        )

    def _lifetime(self, caller: Caller, job: Job, row: NewRow) -> dict[str, Any]:
        if (removes := self._config.jobs.remove_results) is None:
            # A forwarded job's account is the far side's to judge.
            removes = not row.admitted.forwarded and caller.shares(row.account)
        end = job.termination_time
        return {
            "has_termination": bool(end),
            "removes_results": bool(end) or removes,
            "expires_at": end and end.timestamp(),
        }

    def _row(self, caller: Caller, request: Reading, admitted: AdmittedJob, login: Login) -> NewRow:
        account, root = login.user, self._job_root(login.user, login.home)
        reach: tuple[str, ...] | None = None
        if why := self._chooser.confinement(caller.submitter, account):
            reach = ()
            if any(places_of(request.job)) or any(places_of(admitted.job)):
                self._admission.staging.check_addresses(request.job)
                asked, homes = with_home(request.job), partial(self._homes, caller)
                reach = reach_of(asked, admitted.job, admitted.forwarded, root, homes, why)
        if admitted.forwarded:
            account = account_of(admitted.backend, caller.name)
            root = self._config.state / "forwarded"
        return NewRow(admitted, describe(admitted, posix=request.posix), account, root, reach)

    def _homes(self, caller: Caller, ids: list[int]) -> list[str]:
        return [job.home for job in self._store.jobs.get(ids).values() if caller.owns(job)]

    def _member_rows(self, caller: Caller, choice: Choice, rows: list[NewRow]) -> list[NewRow]:
        """`rows` has the first member's, which routing has admitted."""
        admission, submitter, size = self._admission, caller.submitter, 0
        members = sweeps.members(choice.request, admission.extensions)
        for number in range(1, (choice.size or 0) + 1):
            try:
                member = next(members)
                if caller.is_limited:  # routing, and not the caller, has named its backend
                    caller.require_template(attrs.evolve(member.job, backend=None))
                if number > 1:
                    member, _ = admission.rewrite(member)
                    admitted, login = admission.admit(member, submitter, caller.login)
                    rows.append(self._row(caller, member, admitted, login))
                    _check_alike(choice.admitted.job, admitted.job, member)
                sweeps.check_bytes(size := size + len(repr(rows[-1].description.job)))
            except BesgateError as error:
                if number > 1:  # a fault in the first member is most likely one of the whole sweep
                    error.args = (f"member {number} of the sweep: {error}",)
                raise
        jobs, in_turn = [row.admitted.job for row in rows], choice.request.job.max_concurrent == 1
        for at, job in enumerate(self._hooks.admit_sweep(jobs, choice.is_array, in_turn)):
            if job is not (row := rows[at]).admitted.job:
                admitted = attrs.evolve(row.admitted, job=job)
                description = describe(admitted, posix=row.description.posix)
                rows[at] = attrs.evolve(row, admitted=admitted, description=description)
        return rows

    def _dependencies(self, caller: Caller, job: Job) -> list[tuple[int, str]]:
        awaited = sorted({(on, kind) for kind in DEPENDENCY_FIELDS for on in getattr(job, kind)})
        known = self._store.jobs.get([on for on, _ in awaited]) if awaited else {}
        for on, kind in awaited:
            if on not in known or not caller.owns(known[on]):
                raise InvalidRequest(f"{kind}: you have no job {on}; it may have expired", [kind])
        return awaited

    async def _commit(
        self, caller: Caller, jobs: Sequence[_Prepared]
    ) -> list[JobRecord | BesgateError]:
        """Store those that are new, and give each one's answer in its place."""
        stored = iter(await self._commits.add([job for job in jobs if isinstance(job, NewJob)]))
        answers = [_answer(caller, j, next(stored)) if isinstance(j, NewJob) else j for j in jobs]
        entries = []
        for job, answer in zip(jobs, answers, strict=True):
            if isinstance(job, JobRecord):  # the front may have died before it logged the first
                description = self._store.jobs.descriptions([job.id]).get(job.id, _NONE)
                entries.append({**_for_a_restore(job, description.job), "repeat": True})
            elif isinstance(job, NewJob) and isinstance(answer, JobRecord):
                entries.append(_for_a_restore(answer, job.descriptions[0].job))
        await asyncio.to_thread(self._audit.record_all, "submit", caller, entries)
        return answers


def _answer(caller: Caller, job: NewJob, stored: JobRecord | None) -> JobRecord | BesgateError:
    if stored is None:
        message = f"{caller.name} would have over {job.max_unfinished:,} unfinished jobs, the limit"
        return OverLimit(message, retry_after=_RETRY_SECONDS)
    return _conflict(caller, stored, job.records[0].request_digest) or stored


def _conflict(caller: Caller, stored: JobRecord, digest: str | None) -> KeyConflict | None:
    """Unless the job that has a request's key is the one that it asks for."""
    if not caller.owns(stored):
        return KeyConflict("that idempotency key was used with another of your credentials")
    if stored.request_digest != digest:
        key = stored.idempotency_key
        return KeyConflict(f"the idempotency key {key!r} was used for another job, {stored.id}")
    return None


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


def _check_alike(first: Job, member: Job, asked: Reading) -> None:
    if differing := [n for n in _OF_THE_WHOLE_SWEEP if getattr(first, n) != getattr(member, n)]:
        raise InvalidRequest(f"{differing[0]} must be the same for all members", differing)
    if member.sweep or asked.sweep:
        raise InvalidRequest("a job can have one kind of sweep only", ["Sweep"])


def _has_secrets(job: Job) -> bool:
    return any(redacted(entry) != entry for entry in job.staging)


def _describe_sweep(request: Reading, members: Sequence[NewRow]) -> Description:
    """As it was asked for. Where that may show a secret, its first member stands for it."""
    whole, jobs = request.document, (each.admitted.job for each in members)
    if (whole is not None and sweeps.shows_secret(whole)) or any(map(_has_secrets, jobs)):
        return members[0].description
    return Description(
        job=codec.dump(without_secrets(request.job), defaults=False),
        posix=members[0].description.posix,
        document=None if whole is None else etree.tostring(whole, encoding=str, with_tail=False),
    )
