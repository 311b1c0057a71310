"""The one door: the service as one caller may use it.

Plugins import this in every process, so it loads nothing of the service's own.
"""

import math
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from besgate import jsdl
from besgate.model import (
    Action,
    CallerInfo,
    Change,
    Event,
    FileInfo,
    Job,
    JobInfo,
    Node,
    NotAuthorized,
    Permission,
    Queue,
    Result,
    ServiceInfo,
    Token,
    UsageTotal,
)
from besgate.model.access import Shell, TokenRequest
from besgate.model.listings import LeftoverList
from besgate.model.metrics import Metrics

if TYPE_CHECKING:
    from besgate.hookspecs import Element, FilterTerm, JobFiles
    from besgate.service.access.callers import Caller
    from besgate.service.files.job_files import Output
    from besgate.service.files.user_files import AccountFiles
    from besgate.service.service import Service

T = TypeVar("T")

Where = Mapping[str, str | Sequence[str]]
"""Filter terms, such as `{"state": ["pending", "running"], "project": "p7"}`."""

_Document = Job | bytes | jsdl.Reading
_Submission = _Document | Callable[[], _Document]
_NO_CHANGE = Change()


class Session:
    """The service as one caller may use it. The map, limits, permissions and audit are behind it.

    Its methods have the names and values of the `Client`'s, and are awaited on the
    front's event loop. Files go in and out as streams. A refusal is a `BesgateError`.
    """

    def __init__(self, _service: "Service", _caller: "Caller", /) -> None:
        self._service, self._proven = _service, _caller

    @property
    def _caller(self) -> "Caller":
        if self._proven.token and self._proven.token.metrics:
            raise NotAuthorized("this token can read only /metrics")
        return self._proven

    # Submitting, and waiting

    def read(self, document: "bytes | Element", charset: str | None = None) -> jsdl.Reading:
        """Read JSDL, JSON or a script, with every plugin's extensions, for `submit`."""
        hooks = self._service.hooks
        if not isinstance(document, bytes):
            return jsdl.read_job(document, hooks.job_extensions, hooks.sweep)
        return jsdl.read_description(document, charset, hooks.job_extensions, hooks.sweep)

    async def submit(self, job: _Document, *, key: str | None = None) -> JobInfo:
        """Submit a `Job` or a document. It is on disk when this returns."""
        return await self._service.submitting.submit(self._caller, self._reading(job), key)

    async def submit_all(
        self, jobs: Iterable[_Submission], *, key: str | None = None, first: int = 0
    ) -> list[Result]:
        """Each is accepted or refused by itself, also if it is a function that fails to give a job.
        Their keys are numbered from `first`."""
        readers = [partial(self._reading, job) for job in jobs]
        return await self._service.submitting.submit_all(self._caller, readers, key, first)

    async def submissions(self, *job_ids: int, wait: float = 5) -> list[JobInfo]:
        """The jobs once the scheduler has taken or refused them, or after `wait` seconds."""
        return await self._service.jobs.submissions(self._caller, job_ids, wait)

    async def get(self, job_id: int, *, wait: float = 0) -> JobInfo:
        """The job as it is now, or with `wait` once it has ended or so many seconds have passed."""
        if wait:
            await self._service.jobs.wait(self._caller, [job_id], wait)
        return self._service.jobs.get(self._caller, job_id)

    async def find(self, job_ids: Sequence[int], *, wait: float = 0) -> dict[int, JobInfo]:
        """As `get`, for many. Those that the caller may not see are left out."""
        if wait:
            await self._service.jobs.wait(self._caller, job_ids, wait)
        return await self._service.jobs.find(self._caller, job_ids)

    async def wait(self, job_id: int, timeout: float | None = None) -> JobInfo:
        """The job once it has ended. Raises `TimeoutError` at the timeout, or at a shutdown."""
        job = await self.get(job_id, wait=math.inf if timeout is None else timeout)
        if not job.state.ended:
            raise TimeoutError(f"job {job_id} is still {job.state}")
        return job

    async def watch(
        self,
        *job_ids: int,
        members: bool = False,
        after: int | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[tuple[list[Event], int | None]]:
        """Events as they happen, in batches, each with the `after` from which to go on. A batch is
        empty if none has come for a while. The last has None if the named jobs have all ended."""
        seconds = math.inf if timeout is None else timeout
        return await self._service.jobs.follow(self._caller, job_ids, members, after, seconds)

    # Looking at jobs

    async def jobs(
        self, where: Where | None = None, *, limit: int = 100, before: int | None = None
    ) -> list[JobInfo]:
        """A page of the caller's jobs, newest first, with ids below `before`."""
        return await self._search(where, self._service.queries.page, before, limit)

    async def job_ids(self, where: Where | None = None) -> list[int]:
        """The ids of all jobs that match, oldest first."""
        return await self._search(where, self._service.queries.ids)

    async def count(self) -> int:
        """How many jobs the caller sees."""
        return self._service.jobs.count(self._caller)

    async def events(self, job_id: int) -> tuple[Event, ...]:
        """Each change of the job's state so far."""
        return self._service.jobs.events(self._caller, job_id)

    async def description(self, job_id: int) -> Job:
        """The job as the service admitted it, without its secrets."""
        return await self._in_thread(self._service.jobs.description, job_id)

    async def document(self, job_id: int) -> bytes:
        """The same, as JSDL."""
        return await self._in_thread(self._service.jobs.document, job_id)

    def read_document(self, job_id: int) -> bytes:
        """As `document`, for an operation that reads many on a thread. A task cannot use it."""
        return self._service.jobs.document(self._caller, job_id)

    async def output(self, job_id: int, stream: str = "stdout") -> bytes:
        """All that the job has written to the stream so far."""
        return b"".join([piece async for piece in await self.read_output(job_id, stream)])

    async def read_output(
        self, job_id: int, stream: str = "stdout", *, offset: int = 0
    ) -> "Output":
        """The same from byte `offset` on, as pieces for `async for`. It has their `size`."""
        files = self._service.job_files(self._caller, job_id, "read output")
        return await files.output(stream, offset)

    async def usage(
        self, where: Where | None = None, *, by: Literal["owner", "project"] = "owner"
    ) -> tuple[UsageTotal, ...]:
        """What the jobs that match have used, summed for each owner or project."""
        return tuple(await self._search(where, self._service.queries.totals, by))

    async def report(self, term: str, value: str = "", *, where: Where | None = None) -> list[Any]:
        """The records of a report term, such as `node_status`."""
        return await self._search(where, self._service.queries.records, self.term(term), value)

    async def report_elements(self, where: Where, namespace: str, *, jobs: bool) -> "list[Element]":
        """The XML of the report terms in `where`. Without `jobs`, they cover none."""
        return await self._search(where, self._service.queries.elements, namespace, jobs)

    def term(self, name: str) -> "FilterTerm":
        """The filter term with that name, as in SOAP, or that key, as in REST."""
        return self._service.queries.term(name)

    # Controlling jobs

    async def cancel(self, job_id: int) -> JobInfo:
        """Ask for the job to be cancelled. Raises `WrongState` if it has ended in another way."""
        return await self._act(job_id, Action.CANCEL)

    async def hold(self, job_id: int) -> JobInfo:
        """Keep the job from starting, until `release`."""
        return await self._act(job_id, Action.HOLD)

    async def release(self, job_id: int) -> JobInfo:
        """Let a held job start."""
        return await self._act(job_id, Action.RELEASE)

    async def suspend(self, job_id: int) -> JobInfo:
        """Pause the running job's processes, until `resume`."""
        return await self._act(job_id, Action.SUSPEND)

    async def resume(self, job_id: int) -> JobInfo:
        """Let a suspended job go on."""
        return await self._act(job_id, Action.RESUME)

    async def requeue(
        self, job_id: int, change: Change | None = None, *, key: str | None = None
    ) -> JobInfo:
        """Ask for the job to be stopped and queued again."""
        return await self._act(job_id, Action.REQUEUE, change or _NO_CHANGE, key)

    async def modify(self, job_id: int, change: Change) -> JobInfo:
        """Change the job's resources, or when it is removed."""
        return await self._act(job_id, Action.MODIFY, change)

    async def purge(self, job_id: int) -> JobInfo:
        """Remove a job that has ended, with its own directory. Gives the job as it was."""
        return await self._act(job_id, Action.PURGE)

    async def control(
        self,
        action: Action | str,
        jobs: Iterable[int] | Where,
        change: Change | None = None,
        *,
        all_users: bool = False,
        dry_run: bool = False,
        key: str | None = None,
    ) -> list[Result]:
        """Do one thing to many jobs: those with these ids, or all that match these filter terms."""
        caller, queries, action = self._caller, self._service.queries, Action(action)
        if isinstance(jobs, Mapping):
            jobs = await self._search(jobs, queries.targets, caller, action, all_users)
        apply = partial(self._service.control.apply, caller, action, dry_run=dry_run)
        return await apply(list(jobs), change or _NO_CHANGE, key)

    async def leftovers(self, *, all_users: bool = False, after: int = 0) -> LeftoverList:
        """A page of what the caller's expired jobs made and did not deliver."""
        return await self._service.leftovers(self._caller).page(after, all_users)

    async def remove_leftovers(self, job_ids: Iterable[int]) -> list[Result]:
        """Remove what these expired jobs have left."""
        return await self._service.leftovers(self._caller).remove(list(job_ids))

    # Files

    def job_files(self, job_id: int) -> "JobFiles":
        """The job's working directory, for more than `files`, `put` and `fetch` do."""
        return self._service.job_files(self._caller, job_id, "read files")

    async def files(self, job_id: int, path: str = ".") -> tuple[FileInfo, ...]:
        """The regular files at or under a path in the job's working directory."""
        return (await self.job_files(job_id).list(path)).files

    async def put(self, job_id: int, content: AsyncIterator[bytes], path: str) -> FileInfo:
        """Write a file in the job's working directory."""
        return await self.job_files(job_id).write(path, content)

    async def fetch(self, job_id: int, path: str) -> AsyncIterator[bytes]:
        """A file of the job's working directory, in pieces."""
        found = await (files := self.job_files(job_id)).describe(path)
        return files.read(path, 0, found.size)

    async def start(self, job_id: int) -> JobInfo:
        """Tell a job that was submitted with `await_uploads` that all its files are there."""
        await self.job_files(job_id).start()
        return await self.get(job_id)

    def user_files(self, *, user: str | None = None) -> "AccountFiles":
        """The caller's files without a job, as `JobFiles` that also have `list_directory`,
        `make_directory` and `remove`."""
        return self._service.user_files(self._caller, user)

    # The service and its cluster

    async def nodes(
        self, where: Where | None = None, *, shown: Sequence[str] | None = None
    ) -> tuple[Node, ...]:
        """The compute nodes. `shown` has the fields by which `CompactResources` groups them."""
        return tuple(await self._search(where, self._service.queries.nodes, shown))

    async def queues(self, *, all: bool = False, user: str | None = None) -> tuple[Queue, ...]:  # noqa: A002
        """The queues that the caller may use, or with `all` every one."""
        queues = await self._in_thread(self._service.cluster.queues, user)
        return tuple(queue for queue in queues if all or queue.allowed is not False)

    async def info(self) -> ServiceInfo:
        """The service's version, and the health of its backends."""
        self.require(Permission.READ, "read about the service")
        return self._service.status.info()

    async def factory_attributes(self) -> "list[Element]":
        """What the plugins add to BES's factory attributes."""
        return await self._in_thread(lambda _: self._service.hooks.factory_attributes())

    async def metrics(self) -> Metrics:
        """The figures that `/metrics` shows. They are for observers."""
        return await self._service.status.metrics(self._proven)

    async def set_accepting(self, accepting: bool) -> ServiceInfo:
        """Start or stop accepting new jobs. This needs the admin role."""
        await self._service.submitting.set_accepting(self._caller, accepting)
        return self._service.status.info()

    @property
    def substates(self) -> str:
        """The XML namespace of the state model's sub-states."""
        return self._service.state_model.namespace

    # Identity

    def require(self, permission: Permission, action: str) -> None:
        """Raise `NotAuthorized` unless the caller has the permission. They read `action` in it."""
        self._caller.require(permission, action)

    async def whoami(self) -> CallerInfo:
        """Who the service takes the caller for, and what they may do."""
        return self._caller.info()

    async def is_on_cluster(self, shell: Shell, user: str | None, backend: str | None) -> bool:
        """Whether a job with this `user` and `backend` would get that shell's surroundings."""
        return self._service.cluster.has_shell(self._caller, shell, user, backend)

    async def create_token(self, **wanted: Any) -> Token:
        """A new token. It takes `label`, `lifetime`, `read_only`, `metrics` and `templates`."""
        return await self._service.tokens.issue(self._caller, TokenRequest(**wanted))

    async def tokens(self) -> tuple[Token, ...]:
        """The caller's tokens, without their secrets. An administrator gets everyone's."""
        return tuple(await self._in_thread(self._service.tokens.all))

    async def revoke_token(self, token_id: str) -> Token:
        """Revoke a token, and every token that was created with it."""
        return await self._service.tokens.revoke(self._caller, token_id)

    def _reading(self, job: _Submission) -> jsdl.Reading:
        job = job() if callable(job) else job
        if isinstance(job, Job):
            return jsdl.Reading(job=job)
        return self.read(job) if isinstance(job, bytes) else job

    async def _act(
        self, job_id: int, action: Action, change: Change = _NO_CHANGE, key: str | None = None
    ) -> JobInfo:
        return await self._service.control.apply_to_one(self._caller, action, job_id, change, key)

    async def _search(self, where: Where | None, work: Callable[..., T], *more: object) -> T:
        prepare = self._service.queries.prepare
        return await self._in_thread(lambda caller: work(prepare(caller, where or {}), *more))

    async def _in_thread(self, work: Callable[..., T], *more: object) -> T:
        """For what may take long, and must not hold up other requests."""
        caller = self._caller
        return await self._service.turns.in_thread(caller.name, partial(work, caller, *more))
