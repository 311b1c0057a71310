"""Accepting jobs: route, admit, make the rows, commit, and only then reply.

The scheduler is not on this path.
"""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import islice, starmap
from operator import attrgetter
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
    ServiceUnavailable,
    TooLarge,
    Trait,
    codec,
)
from besgate.model.job import DEPENDENCY_FIELDS, MAX_KEY, SECRET_FIELDS
from besgate.model.status import refusal_of
from besgate.process.login import account_of
from besgate.service.access.authorize import Turns
from besgate.service.access.callers import Caller, who
from besgate.service.submit import sweeps
from besgate.service.submit.files import places_of, reach_of, with_home
from besgate.service.submit.routing import BackendChooser, Choice
from besgate.service.submit.rows import (
    NewRow,
    OwnValues,
    RowMaker,
    SharedAdmission,
    differences,
    has_credentials,
    secret_fields,
    without_secrets,
)
from besgate.store import Description, JobRecord, NewJob, SecretKey
from besgate.store.records import pieces, weight_of
from besgate.store.users import CLOSED

if TYPE_CHECKING:
    from besgate.service.service import Service

_RETRY_SECONDS = 60
_LARGE_REQUESTS = 3
_FEW_ENTRIES = 100
_OF_THE_WHOLE_SWEEP = Job.fields_with(Trait.SWEEP_WIDE)
_extensions = attrgetter("job.extensions")

_Prepared = NewJob | JobRecord | BesgateError
"""A job that is ready to be stored, the earlier one that its request repeats, or its refusal."""
_Answers = list[JobRecord | BesgateError]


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
    """Requests that arrive together share one commit, and one write to the audit log."""

    def __init__(self, service: "Service") -> None:
        self._jobs, self._audit = service.store.jobs, service.audit
        self._engine, self._feed = service.engine, service.feed
        self._waiting: list[tuple[Caller, Sequence[_Prepared], asyncio.Future[_Answers]]] = []
        self._writer: asyncio.Task[None] | None = None

    def add(self, caller: Caller, jobs: Sequence[_Prepared]) -> asyncio.Future[_Answers]:
        """Done once those that are new are on disk, with each one's answer in its place."""
        answers: asyncio.Future[_Answers] = asyncio.get_running_loop().create_future()
        self._waiting.append((caller, jobs, answers))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all())
        return answers

    async def _write_all(self) -> None:
        while self._waiting:
            batch = next(pieces(self._waiting, lambda request: sum(map(weight_of, request[1]))))
            del self._waiting[: len(batch)]
            every = [(caller, job) for caller, jobs, _ in batch for job in jobs]
            try:
                answers = iter(await asyncio.to_thread(self._write, every))
                for _, jobs, future in batch:
                    own = list(islice(answers, len(jobs)))
                    if not future.cancelled():
                        future.set_result(own)
            except Exception as error:
                for future in (future for *_, future in batch if not future.done()):
                    future.set_exception(error)
            self._engine.wake()
            self._feed.wake()

    def _write(self, every: Sequence[tuple[Caller, _Prepared]]) -> _Answers:
        new = [job for _, job in every if isinstance(job, NewJob)]
        stored, answers, entries = iter(self._jobs.add(new) if new else ()), _Answers(), []
        for caller, job in every:
            answer = _answer(caller, job, next(stored)) if isinstance(job, NewJob) else job
            answers.append(answer)
            if isinstance(job, JobRecord):  # the front may have died before it logged the first
                fields = self._jobs.descriptions([job.id]).get(job.id, Description(job={})).job
                entries.append(_for_a_restore(caller, job, fields) | {"repeat": True})
            elif isinstance(job, NewJob) and isinstance(answer, JobRecord):
                entries.append(_for_a_restore(caller, answer, {**job.description.job, **job.own}))
        self._audit.add_all("submit", entries)
        return answers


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
        self._rows = RowMaker(service.state_model, service.hooks.gates_jobs, self._secret_key)
        self._job_root = lru_cache(config.job_root)
        unfinished, problem = store.jobs.unfinished_by_state, store.backends.problem
        rank = partial(service.hooks.rank, unfinished=unfinished, problem=problem)
        self._chooser = BackendChooser(config, service.admission, rank)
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
        job, unstored = request.job, ExitStack()
        prepare = partial(self._prepare, caller, unstored, request, check_key(key), None)
        # A small job takes less time than a thread's round trip. A script may make a sweep.
        is_small = job.entries + len(job.arguments) + len(job.labels) < _FEW_ENTRIES
        with unstored:
            if is_small and not (request.sweep or job.sweep or job.script or job.extensions):
                prepared = prepare()
            else:
                prepared = await self._turns.in_thread(caller.name, prepare)
            (answer,) = await self._commits.add(caller, [prepared])
        if isinstance(answer, BesgateError):
            raise answer
        return answer.info()

    async def submit_all(
        self, caller: Caller, readers: Sequence[Callable[[], Reading]], key: str | None, first: int
    ) -> list[Result]:
        """Each has its own reader, so that a job that is malformed fails alone."""
        caller.require(Permission.SUBMIT, "submit jobs")
        if len(readers) > (limit := self._config.limits.jobs_per_request):
            raise TooLarge(f"the request has {len(readers):,} jobs; the limit is {limit:,}")
        batch, key, unstored, answers = _Batch(limit), check_key(key), ExitStack(), _Answers()

        def prepare(index: int, read: Callable[[], Reading]) -> _Prepared:
            try:
                return self._prepare(caller, unstored, read(), key and f"{key} #{index}", batch)
            except BesgateError as refusal:
                return refusal

        every = pieces(starmap(prepare, enumerate(readers, first)), weight_of)
        try:
            while piece := await self._turns.in_thread(caller.name, lambda: next(every, None)):
                answers += await self._commits.add(caller, piece)
                unstored.close()
        except ServiceUnavailable as outage:
            if not answers:
                raise
            answers += [outage] * (len(readers) - len(answers))  # the others have been stored
        finally:
            unstored.close()
        return [
            Result(a.id) if isinstance(a, JobRecord) else Result(None, refusal_of(a))
            for a in answers
        ]

    def _prepare(
        self,
        caller: Caller,
        unstored: ExitStack,
        request: Reading,
        key: str | None,
        batch: _Batch | None,
    ) -> _Prepared:
        caller.require_template(request.job)
        digest = digest_of(request, self._secret_key) if key else None
        # A repeat gets its first answer, even if the job would not be accepted now.
        if key and (earlier := self._store.jobs.by_key(caller.name, key)):
            return _conflict(caller, earlier, digest) or earlier
        if not self.accepting:
            raise NotAccepting("an administrator has stopped the service from accepting new jobs")

        choice = self._chooser.route(request, caller, unstored)
        request, job = choice.request, choice.request.job
        if batch:
            batch.count(request)
        if job.termination_time:
            self._admission.check_termination(job.termination_time)
        dependencies = self._dependencies(caller, job)
        row = self._row(caller, choice.shared, bool(choice.size))
        own = {"idempotency_key": key, "request_digest": digest, "notices": choice.notices}
        own |= self._lifetime(caller, job if choice.size else row.job, row)
        limit, has_extensions = self._config.limits.unfinished_jobs, bool(row.job.extensions)
        if not choice.size:
            new = self._rows.job(row, choice.own, batch.name if batch else None, **own)
        elif self._store.jobs.unfinished(caller.name) + choice.size > limit:
            raise _over_limit(caller, limit)  # before all the work
        else:
            members = self._members(caller, choice)
            has_extensions = "extensions" in members.varied or any(map(_extensions, members.rows))
            record, each = self._rows.sweep(job, members, **own)
            description = _describe_sweep(request, members)
            new = NewJob(record=record, description=description, shared=row.description)
            self._store.jobs.add_members(new, each)
        if has_extensions:
            new.description = attrs.evolve(new.description, submitter=caller.as_stored())
        if variables := secret_fields(row.job):
            new.surroundings = self._secret_key.seal(variables)
        new.dependencies, new.max_unfinished = dependencies, limit
        return new

    def _lifetime(self, caller: Caller, job: Job, row: NewRow) -> dict[str, Any]:
        if (removes := self._config.jobs.remove_results) is None:
            # A forwarded job's account is the far side's to judge.
            removes = not row.admitted.forwarded and caller.shares(row.record.account)
        end = job.termination_time
        return {
            "has_termination": bool(end),
            "removes_results": bool(end) or removes,
            "expires_at": end and end.timestamp(),
        }

    def _row(self, caller: Caller, shared: SharedAdmission, is_member: bool) -> NewRow:
        if shared.row:
            return shared.row
        asked, admitted, login = shared.request.job, shared.admitted, shared.login
        account, root = login.user, self._job_root(login.user, login.home)
        reach: tuple[str, ...] | None = None
        if why := shared.confinement:
            reach = ()
            if any(places_of(asked)) or any(places_of(admitted.job)):
                self._admission.staging.check_addresses(asked)
                asked, homes = with_home(asked), partial(self._homes, caller)
                reach = reach_of(asked, admitted.job, admitted.forwarded, root, homes, why)
        if admitted.forwarded:
            account = account_of(admitted.backend, caller.name)
            root = self._config.state / "forwarded"
        shared.row = self._rows.row(caller, shared, root, is_member, account=account, reach=reach)
        return shared.row

    def _homes(self, caller: Caller, ids: list[int]) -> list[str]:
        return [job.home for job in self._store.jobs.get(ids).values() if caller.owns(job)]

    def _members(self, caller: Caller, choice: Choice) -> sweeps.Members:
        """Routing has admitted the first. The others share the latest admission if they can."""
        shared, members, is_limited = choice.shared, sweeps.Members(), caller.is_limited
        row = first = self._row(caller, shared, True)
        base = OwnValues()  # what the admission's job has beyond the row's
        try:
            for member in sweeps.members(choice.request, self._admission):
                if is_limited:  # routing, and not the caller, has named its backend
                    caller.require_template(member.job.changed(backend=None))
                if member.sweep or member.job.sweep:
                    raise InvalidRequest("a job can have one kind of sweep only", ["Sweep"])
                if (own := shared.own_values(member) if members else {}) is None:
                    shared, own = self._chooser.admit(member, caller), {}
                    other = self._row(caller, shared, True)
                    differing = differences(first.job, other.job)
                    if wide := [name for name in _OF_THE_WHOLE_SWEEP if name in differing]:
                        raise InvalidRequest(f"{wide[0]} must be the same for all members", wide)
                    row = row if row.serves_for(other) else other
                    base = differences(row.job, other.job)
                    base = {n: base[n] for n in base.keys() - SECRET_FIELDS}  # the sweep has those
                members.append(row, base | own if base else own)
        except BesgateError as error:
            if members:  # a fault in the first member is most likely one of the whole sweep
                error.args = (f"member {len(members) + 1} of the sweep: {error}",)
            raise
        in_turn = choice.request.job.max_concurrent == 1
        for index, job in self._hooks.admit_sweep(members, choice.is_array, in_turn):
            members.set_staging(index, job)
        return members

    def _dependencies(self, caller: Caller, job: Job) -> list[tuple[int, str]]:
        awaited = sorted({(on, kind) for kind in DEPENDENCY_FIELDS for on in getattr(job, kind)})
        known = self._store.jobs.get([on for on, _ in awaited]) if awaited else {}
        for on, kind in awaited:
            if on not in known or not caller.owns(known[on]):
                raise InvalidRequest(f"{kind}: you have no job {on}; it may have expired", [kind])
        return awaited


def _answer(caller: Caller, job: NewJob, stored: JobRecord | None) -> JobRecord | BesgateError:
    if stored is None:
        return _over_limit(caller, job.max_unfinished)
    return _conflict(caller, stored, job.record.request_digest) or stored


def _over_limit(caller: Caller, limit: float) -> OverLimit:
    message = f"{caller.name} would have over {limit:,} unfinished jobs, the limit"
    return OverLimit(message, retry_after=_RETRY_SECONDS)


def _conflict(caller: Caller, stored: JobRecord, digest: str | None) -> KeyConflict | None:
    """Unless the job that has a request's key is the one that it asks for."""
    if not caller.owns(stored):
        return KeyConflict("that idempotency key was used with another of your credentials")
    if stored.request_digest != digest:
        key = stored.idempotency_key
        return KeyConflict(f"the idempotency key {key!r} was used for another job, {stored.id}")
    return None


def _for_a_restore(caller: Caller, job: JobRecord, fields: Mapping[str, Any]) -> dict[str, Any]:
    """With this in the audit log, a job that a backup lacks can be adopted."""
    streams = {name: fields[name] for name in ("stdout", "stderr") if name in fields}
    if patterns := [name for name in fields.get("patterns", ()) if name in streams]:
        streams["patterns"] = patterns
    if streams:
        streams["working_directory"] = job.directory
    return who(caller) | {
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


def _describe_sweep(request: Reading, members: sweeps.Members) -> Description:
    """As it was asked for. Where that may show a secret, its first member stands for it."""
    whole, first = request.document, members.rows[0]
    jobs = members if "staging" in members.varied else {id(r): r.job for r in members.rows}.values()
    if (whole is not None and sweeps.shows_secret(whole)) or any(map(has_credentials, jobs)):
        return first.description
    return Description(
        job=codec.dump(without_secrets(request.job), defaults=False),
        posix=first.description.posix,
        document=None if whole is None else etree.tostring(whole, encoding=str, with_tail=False),
    )
