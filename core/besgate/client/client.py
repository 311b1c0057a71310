"""`Client`: the REST API as methods that take and give the model's values."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, cast
from urllib.parse import quote

import attrs

from besgate.client import settings, transfers, wire
from besgate.client.connections import Connector
from besgate.client.download import Progress
from besgate.client.events import EventStream
from besgate.client.transfers import RemoteFiles
from besgate.client.transport import Transport
from besgate.client.user_files import UserFiles
from besgate.client.wire import Where, checked_id, load
from besgate.model import (
    Action,
    BesgateError,
    CallerInfo,
    Change,
    Event,
    FileInfo,
    InvalidRequest,
    Job,
    JobInfo,
    Node,
    Queue,
    Result,
    ServiceInfo,
    Template,
    Token,
    UsageTotal,
    codec,
)
from besgate.model.access import TokenRequest
from besgate.model.listings import LEFTOVERS_PER_REQUEST, Leftover
from besgate.model.status import refusal_of

Stream = Literal["stdout", "stderr"]

_JSON: dict[str, str | bytes] = {"Content-Type": "application/json"}
_PAGE = 500
_LONGEST_WAIT = 30.0


class Client:
    """A connection to one service. Threads may share it. Its errors are `BesgateError`s.

    With no `url`, it finds the service as the CLI does, and `service` picks one by its name in
    client.toml.

    `token` is sent as a bearer token, or with `user` as that user's password. A Unix socket needs
    neither, and nor does a client `certificate`, whose private key may be in the file
    `certificate_key`. `ca` replaces the system's certificate authorities. A portal names its user
    in `on_behalf_of`.

    `timeout` is how many seconds the service may stay silent within a request. Once the service
    has been reached, a request that fails, as during a restart, is tried again for up to
    `patience` seconds.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        service: str | None = None,
        user: str | None = None,
        ca: str | Path | None = None,
        certificate: str | Path | None = None,
        certificate_key: str | Path | None = None,
        on_behalf_of: str | None = None,
        timeout: float = 60.0,
        patience: float = 60.0,
    ) -> None:
        address = settings.find(service) if url is None else settings.Address(url=url)
        given = {"ca": ca, "certificate": certificate, "certificate_key": certificate_key}
        paths: dict[str, Any] = {name: Path(path) for name, path in given.items() if path}
        headers = wire.identity_headers(token or address.token, user, on_behalf_of)
        connector = Connector(attrs.evolve(address, **paths), timeout)
        self._transport = Transport(connector, headers, patience)
        self._longest_wait = min(_LONGEST_WAIT, timeout / 2)
        self._events = EventStream(self._transport, self._longest_wait)

    @property
    def url(self) -> str:
        """The service's URL."""
        return self._transport.url

    # Submitting, and waiting

    def submit(self, job: Job | bytes, *, key: str | None = None) -> JobInfo:
        """Submit a `Job`, or the bytes of a JSDL or JSON document.

        `key` is an idempotency key: the same job with the same key gives the first job again, and
        does not run twice.
        """
        job = wire.checked_job(job)
        body = job if isinstance(job, bytes) else wire.dump(job)
        kind = "application/json" if body is not job or codec.is_json(body) else "application/xml"
        headers = {"Content-Type": kind, **wire.key_header(key)}
        return load(self._transport.json("POST", "/jobs", body=body, headers=headers), JobInfo)

    def submit_all(self, jobs: Iterable[Job | bytes], *, key: str | None = None) -> list[Result]:
        """Submit any number of jobs, in few requests. Each is accepted or refused by itself."""
        checked = map(wire.checked_job, jobs)
        members = [job if isinstance(job, Job) else wire.as_text(job) for job in checked]
        results: list[Result] = []
        try:
            for batch in wire.batches(members):
                results += self._bulk("jobs", batch, key=key)
        except BesgateError as error:
            if not results:
                raise
            # The caller needs the ids of those that were accepted.
            results += [Result(None, refusal_of(error))] * (len(members) - len(results))
        return results

    def submissions(self, *job_ids: int, wait: float = 5) -> list[JobInfo]:
        """The jobs once the scheduler has taken or refused them, or after `wait` seconds.

        It does not wait for a job that waits in besgate. Each sweep's first 16 members follow it.
        """
        ids, deadline = list(map(checked_id, job_ids)), time.monotonic() + wait
        found: list[JobInfo] = []
        for start in range(0, len(ids), _PAGE):
            left = min(max(deadline - time.monotonic(), 0), self._longest_wait)
            query = {"jobs": ",".join(map(str, ids[start : start + _PAGE])), "wait": f"{left:.3f}"}
            reply = self._transport.json("GET", "/submissions", query=query, patience=left)
            found += load(reply["jobs"], tuple[JobInfo, ...])
        return found

    def get(self, job_id: int, *, wait: float = 0) -> JobInfo:
        """The job as it is now, or with `wait` once it has ended or so many seconds have passed."""
        return self._get(job_id, wait, patience=math.inf)

    def wait(self, job_id: int, timeout: float | None = None) -> JobInfo:
        """The job once it has ended, in any way. Raises `TimeoutError` after `timeout` seconds."""
        limit = math.inf if timeout is None else timeout
        job = self._get(job_id, limit, patience=limit)
        if not job.state.ended:
            raise TimeoutError(f"job {job_id} is still {job.state} after {timeout:g} s")
        return job

    def watch(
        self,
        *job_ids: int,
        members: bool = False,
        after: int | None = None,
        timeout: float | None = None,
    ) -> Iterator[Event]:
        """Events as they happen, for `timeout` seconds at most. None is lost to an outage.

        With ids, these are those jobs' events, from their start until they have ended. Without,
        they are the events of all your jobs from now on. `after` is the `number` of the last event
        that you have seen, and `members` adds the events of sweeps' members.
        """
        ids, seconds = list(map(checked_id, job_ids)), math.inf if timeout is None else timeout
        if after is None and not ids:  # now is at this call, not when the first is asked for
            after = self._events.cursor()
        batches = self._events.batches(ids, members=members, after=after, seconds=seconds)
        return (load(event, Event) for events, _ in batches for event in events)

    # Looking at jobs

    def jobs(self, where: Where | None = None) -> Iterator[JobInfo]:
        """Your jobs, newest first, fetched a page at a time. An administrator gets everyone's.

        `where` holds filter terms, such as `{"state": ["pending", "running"], "project": "p7"}`.
        """
        before = None
        while True:
            page = self._search("/jobs", where, limit=_PAGE, before=before)
            yield from load(page["jobs"], tuple[JobInfo, ...])
            if (before := page["next"]) is None:
                return

    def events(self, job_id: int) -> tuple[Event, ...]:
        """Each change of the job's state so far."""
        return load(self.request("GET", _path(job_id, "/events"))["events"], tuple[Event, ...])

    def description(self, job_id: int) -> Job:
        """The job as the service admitted it, without its secrets."""
        return load(self.request("GET", _path(job_id, "/description")), Job)

    def output(self, job_id: int, stream: Stream = "stdout") -> bytes:
        """All that the job has written to the stream so far."""
        return b"".join(self.read_output(job_id, stream))

    def read_output(
        self, job_id: int, stream: Stream = "stdout", *, offset: int = 0
    ) -> Iterator[bytes]:
        """What the job has written so far, from byte `offset` on, in pieces."""
        if stream not in ("stdout", "stderr"):
            raise InvalidRequest(f"there is no stream {stream!r}; expected stdout or stderr")
        return transfers.read_from(self._transport, _path(job_id, f"/output/{stream}"), offset)

    def read_outputs(self, job_ids: Iterable[int]) -> Iterator[tuple[int, Stream, bytes]]:
        """What many jobs have written so far, job by job and in few requests: each piece with its
        job's id and its stream."""
        pieces = transfers.read_outputs(self._transport, list(map(checked_id, job_ids)))
        return cast(Iterator[tuple[int, Stream, bytes]], pieces)

    def usage(
        self, where: Where | None = None, *, by: Literal["owner", "project"] = "owner"
    ) -> tuple[UsageTotal, ...]:
        """What the jobs that match `where` have used, summed for each owner or project."""
        return load(self._search("/usage", where, by=by)["totals"], tuple[UsageTotal, ...])

    def report(self, term: str, value: str = "", *, where: Where | None = None) -> list[Any]:
        """The records of a report term, such as `node_status`, as plain data."""
        return list(self._search(f"/reports/{quote(term, safe='')}", where, value=value)["records"])

    # Controlling jobs

    def cancel(self, job_id: int) -> JobInfo:
        """Ask for the job to be cancelled, without waiting for its end.

        Raises `WrongState` if it has already ended in another way.
        """
        return self._act(job_id, Action.CANCEL)

    def hold(self, job_id: int) -> JobInfo:
        """Keep the job from starting, until `release`. Raises `WrongState` if it has started."""
        return self._act(job_id, Action.HOLD)

    def release(self, job_id: int) -> JobInfo:
        """Let a held job start."""
        return self._act(job_id, Action.RELEASE)

    def suspend(self, job_id: int) -> JobInfo:
        """Pause the running job's processes, until `resume`."""
        return self._act(job_id, Action.SUSPEND)

    def resume(self, job_id: int) -> JobInfo:
        """Let a suspended job go on."""
        return self._act(job_id, Action.RESUME)

    def requeue(self, job_id: int, change: Change | None = None) -> JobInfo:
        """Ask for the job to be stopped and queued again, without waiting for that."""
        headers = _JSON | wire.key_header(None)
        return self._act(job_id, Action.REQUEUE, body=wire.dump(change or {}), headers=headers)

    def modify(self, job_id: int, change: Change) -> JobInfo:
        """Change the job's resources, or when it is removed."""
        return load(self.request("PATCH", _path(job_id), change), JobInfo)

    def purge(self, job_id: int) -> None:
        """Remove a job that has ended, with the directory that was made for it."""
        self.request("DELETE", _path(job_id))

    def control(
        self,
        action: Action | str,
        jobs: Iterable[int] | Where,
        change: Change | None = None,
        *,
        all_users: bool = False,
        dry_run: bool = False,
    ) -> list[Result]:
        """Do one thing to many jobs: those with these ids, or all that match these filter terms.

        A job that is refused has the error in its `Result`. `change` is for modify and requeue.
        `all_users` extends an administrator's filter to everyone's jobs. With `dry_run`, you get
        the results and nothing is done.
        """
        given = {"change": change, "all_users": all_users, "dry_run": dry_run}
        body = {name: value for name, value in given.items() if value}
        if isinstance(jobs, Mapping):
            return self._bulk(action, body, query=wire.filter_query(jobs, {}))
        return self._bulk(action, {**body, "ids": list(map(checked_id, jobs))})

    def leftovers(self, *, all_users: bool = False) -> Iterator[Leftover]:
        """What your expired jobs made and did not deliver, oldest first, with the sizes."""
        after = 0
        while True:
            page = self._search("/leftovers", None, after=after, all_users=str(all_users).lower())
            yield from load(page["leftovers"], tuple[Leftover, ...])
            if (after := page["next"]) is None:
                return

    def remove_leftovers(self, job_ids: Iterable[int]) -> list[Result]:
        """Remove what these expired jobs have left. One that is refused has the error."""
        ids, results = list(map(checked_id, job_ids)), list[Result]()
        for start in range(0, len(ids), LEFTOVERS_PER_REQUEST):
            body = wire.dump({"ids": ids[start : start + LEFTOVERS_PER_REQUEST]})
            reply = self._transport.json("POST", "/leftovers/remove", body=body, headers=_JSON)
            results += load(reply["results"], tuple[Result, ...])
        return results

    # Files

    def files(self, job_id: int, path: str = ".") -> tuple[FileInfo, ...]:
        """The regular files at or under a path in the job's working directory."""
        return self._remote(job_id).listing(path).files

    def put(
        self,
        job_id: int,
        local: str | Path,
        path: str | None = None,
        *,
        force: bool = False,
        progress: Progress = lambda *_: None,
    ) -> list[str]:
        """Send a file or a directory to `path` in the job's working directory.

        By default it keeps its name. Returns the files that were sent: unchanged ones are skipped.
        Without `force`, those that are newer there are left, and `FileError` then names them.
        `progress` is called with a file's name, the bytes of it that are done, and its size.
        """
        wanted = {path or transfers.last_part(Path(local)): Path(local)}
        return transfers.put(self._remote(job_id), wanted, force, progress)

    def fetch(
        self,
        job_id: int,
        path: str,
        local: str | Path,
        *,
        force: bool = False,
        progress: Progress = lambda *_: None,
    ) -> list[Path]:
        """Copy a file or a directory from the job's working directory to `local`.

        Returns the files that were written: unchanged ones are skipped. It fetches all that it can,
        and then raises `FileError` for the rest. Without `force`, the rest includes each file whose
        local copy is newer. `progress` is as for `put`.
        """
        return transfers.fetch(self._remote(job_id), path, local, force, progress)

    def start(self, job_id: int) -> JobInfo:
        """Tell a job that was submitted with `await_uploads` that all its files are there."""
        return self._act(job_id, "start")

    def user_files(self, *, user: str | None = None) -> UserFiles:
        """Your files on the cluster, without a job. `user` picks another of your Unix accounts."""
        return UserFiles(RemoteFiles(self._transport, user=user))

    # The service and its cluster

    def nodes(self, where: Where | None = None) -> tuple[Node, ...]:
        """The compute nodes, as the service last read them."""
        return load(self._search("/nodes", where)["nodes"], tuple[Node, ...])

    def queues(self, *, all: bool = False, user: str | None = None) -> tuple[Queue, ...]:  # noqa: A002
        """The queues that you may use, or with `all` every one.

        `user` picks another of your Unix accounts.
        """
        query = {"all": "true" if all else None, "user": user}
        return load(self._search("/queues", None, **query)["queues"], tuple[Queue, ...])

    def templates(self) -> tuple[Template, ...]:
        """The applications that the site has set up, for `Job.application`."""
        return load(self.request("GET", "/templates")["templates"], tuple[Template, ...])

    def info(self) -> ServiceInfo:
        """The service's version, and the health of its backends."""
        return load(self.request("GET", "/service"), ServiceInfo)

    def set_accepting(self, accepting: bool) -> ServiceInfo:
        """Start or stop accepting new jobs. This needs the admin role."""
        return load(self.request("PATCH", "/service", {"accepting": accepting}), ServiceInfo)

    # Identity

    def whoami(self) -> CallerInfo:
        """Who the service takes you for, and what you may do."""
        return load(self.request("GET", "/me"), CallerInfo)

    def create_token(
        self,
        *,
        label: str | None = None,
        lifetime: float | None = None,
        read_only: bool = False,
        metrics: bool = False,
        templates: Sequence[str] = (),
    ) -> Token:
        """A new token of yours. Its `secret` is given only this once.

        `lifetime` is in seconds, and by default the longest that the site allows. With `templates`,
        the token can run only those applications. With `metrics`, it reads only `/metrics`.
        """
        wanted = TokenRequest(
            label=label,
            lifetime=lifetime,
            read_only=read_only,
            metrics=metrics,
            templates=templates,
        )
        return load(self.request("POST", "/tokens", wanted), Token)

    def tokens(self) -> tuple[Token, ...]:
        """Your tokens, without their secrets. An administrator gets everyone's."""
        return load(self.request("GET", "/tokens")["tokens"], tuple[Token, ...])

    def revoke_token(self, token_id: str) -> Token:
        """Revoke a token, and every token that was created with it."""
        path = f"/tokens/{quote(token_id, safe='', errors='replace')}"
        return load(self.request("DELETE", path), Token)

    # The connection

    def request(self, method: str, path: str, body: object = None) -> Any:
        """Call any route under /api/v1, such as a plugin's, and get its reply as plain data.

        The body is plain data or an attrs value. After an outage, the request is sent again.
        """
        options = {} if body is None else {"body": wire.dump(body), "headers": _JSON}
        return self._transport.json(method, path, **options)

    def close(self) -> None:
        """Close its connections. A later request makes a new one."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get(self, job_id: int, wait: float, patience: float) -> JobInfo:
        if wait > 0:
            for _ in self._events.batches([checked_id(job_id)], seconds=wait, patience=patience):
                pass
        return load(self._transport.json("GET", _path(job_id), patience=patience), JobInfo)

    def _act(self, job_id: int, action: str, **options: Any) -> JobInfo:
        return load(self._transport.json("POST", _path(job_id, f"/{action}"), **options), JobInfo)

    def _bulk(
        self, path: str, body: object, key: str | None = None, **options: Any
    ) -> list[Result]:
        options |= {"body": wire.dump(body), "headers": _JSON | wire.key_header(key)}
        reply = self._transport.json("POST", f"/bulk/{quote(path, safe='')}", **options)
        return list(load(reply["results"], tuple[Result, ...]))

    def _search(self, path: str, where: Where | None, **parameters: object) -> Any:
        return self._transport.json("GET", path, query=wire.filter_query(where or {}, parameters))

    def _remote(self, job_id: int) -> RemoteFiles:
        return RemoteFiles(self._transport, checked_id(job_id))


def _path(job_id: int, rest: str = "") -> str:
    return f"/jobs/{checked_id(job_id)}{rest}"
