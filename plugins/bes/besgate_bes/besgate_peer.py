"""Another besgate, by its REST interface, which has all that a job can say and do."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from http.client import HTTPResponse
from urllib.parse import quote, urlsplit

import attrs

from besgate import Client
from besgate.backend import BackendError, Deferred, Handle, Parcel, Rejected, Report
from besgate.model import (
    Action,
    BesgateError,
    Change,
    ConfigError,
    FileInfo,
    FileList,
    JobInfo,
    Node,
    NotAccepting,
    NotAuthenticated,
    NotAuthorized,
    Outcome,
    OverLimit,
    Phase,
    Queue,
    Resources,
    ServiceUnavailable,
    UnknownFile,
    UnknownJob,
    WrongState,
)
from besgate_bes import merging
from besgate_bes.endpoint import CredentialUnusable
from besgate_bes.peer import Arrival, RemotePeer, phase_of

_TAG = "besgate-tag"
"""The label for it. It is the idempotency key as well."""


class BesgatePeer(RemotePeer):
    @contextlib.contextmanager
    def _client(self) -> Iterator[Client]:
        settings, credential = self._endpoint.settings, self._endpoint.credential
        try:
            with Client(
                settings.url.removesuffix("/bes"),
                self._endpoint.secret,
                user=credential.user,
                ca=settings.ca,
                certificate=credential.certificate,
                certificate_key=credential.key,
                on_behalf_of=self._endpoint.on_behalf_of,
                timeout=settings.timeout,
                patience=0,
            ) as client:
                yield client
        except UnknownFile:
            raise
        except BesgateError as error:
            raise _translated(error) from None

    def handshake(self) -> None:
        with self._client() as client:
            if not client.info().accepting:
                raise Deferred("the far side is not accepting new jobs")

    def send(self, parcel: Parcel) -> Arrival:
        job, tag = parcel.job, parcel.handle.tag
        with self._client() as client:
            job = attrs.evolve(
                job,
                labels={**job.labels, _TAG: tag},
                annotations=(*job.annotations, self._endpoint.settings.hop),
                await_uploads=parcel.uploads is not None,
                hold=parcel.uploads is None,  # or else the wait for its uploads holds it
            )
            try:
                there = client.submit(job, key=tag)
            except NotAuthorized as refusal:
                if "hold" not in refusal.names:  # which a token for templates cannot ask for
                    raise
                there = client.submit(attrs.evolve(job, hold=False), key=tag)
            if parcel.uploads and "uploads" in there.waits_for:
                try:
                    client.put(there.id, parcel.uploads, ".")
                except BesgateError as error:
                    if isinstance(_translated(error), Rejected):
                        client.cancel(there.id)
                    raise
        return Arrival(parcel, str(there.id), is_held=_is_held(there))

    def release(self, arrivals: Sequence[Arrival]) -> None:
        with self._client() as client:
            for arrival in arrivals:
                if arrival.parcel.uploads:
                    client.start(int(arrival.native_id))
            ids = [int(each.native_id) for each in arrivals if not each.parcel.uploads]
            for result in client.control(Action.RELEASE, ids) if ids else ():
                if result.error:
                    raise result.error.exception

    def _jobs(self, client: Client, handles: Sequence[Handle]) -> dict[str, JobInfo]:
        """By tag."""
        found = (
            job
            for batch in self._batches(handles)
            for job in client.jobs({"idempotency_key": [handle.tag for handle in batch]})
        )
        return {job.labels[_TAG]: job for job in found if _TAG in job.labels}

    def _ids(self, client: Client, handles: Sequence[Handle]) -> list[int]:
        """An id may be another job's by now, if the far side has begun again with a new state."""
        jobs = self._jobs(client, handles)
        return [jobs[handle.tag].id for handle in handles if handle.tag in jobs]

    def reports(self, handles: Sequence[Handle]) -> list[Report]:
        with self._client() as client:
            jobs = self._jobs(client, handles)
        return [_report(handle, jobs[handle.tag]) for handle in handles if handle.tag in jobs]

    def cancel(self, handles: Sequence[Handle]) -> None:
        self.control(Action.CANCEL, handles, harmless=(WrongState, UnknownJob))

    def control(
        self,
        action: Action,
        handles: Sequence[Handle],
        resources: Resources | None = None,
        harmless: tuple[type[BesgateError], ...] = (UnknownJob,),
    ) -> None:
        with self._client() as client:
            ids = self._ids(client, handles)
            change = None if resources is None else Change(resources=resources)
            for result in client.control(action, ids, change) if ids else ():
                if result.error and not isinstance(result.error.exception, harmless):
                    raise result.error.exception

    def nodes(self) -> Sequence[Node]:
        with self._client() as client:
            return merging.nodes(client.nodes(), client.info())

    def queues(self) -> Sequence[Queue]:
        with self._client() as client:
            return merging.queues(client.queues(all=True), client.info())

    def list_files(self, handle: Handle, path: str) -> FileList:
        with self._client() as client:
            return FileList(client.files(self._id(client, handle), path))

    def output_size(self, handle: Handle, stream: str) -> int:
        with self._get(handle, f"output/{stream}", {}) as response:
            return response.length or 0

    def read_output(self, handle: Handle, stream: str, offset: int, limit: int) -> bytes:
        with self._get(handle, f"output/{stream}?offset={offset}", {}) as response:
            return response.read(limit)

    def read_file(self, handle: Handle, file: FileInfo, offset: int, limit: int) -> bytes:
        span = {"Range": f"bytes={offset}-{offset + limit - 1}"}
        with self._get(handle, f"files/{quote(file.path)}", span) as response:
            # It may have grown since it was listed, as a log does, but must be the same one.
            size, _, modified = response.getheader("etag", "0").strip('"').partition("-")
            if int(size) <= file.size and modified != f"{file.modified.timestamp():.3f}":
                raise Rejected(f"{file.path} has changed while it was being sent")
            return response.read(limit)

    def _id(self, client: Client, handle: Handle) -> int:
        if ids := self._ids(client, [handle]):
            return ids[0]
        raise Rejected("the far side no longer has the job; it may have expired there")

    @contextlib.contextmanager
    def _get(self, handle: Handle, path: str, headers: Mapping[str, str]) -> Iterator[HTTPResponse]:
        """The client has no way to ask for a size, or for a part."""
        endpoint = self._endpoint
        root = urlsplit(endpoint.settings.url).path.removesuffix("/bes")
        with self._client() as client:
            target = f"{root}/api/v1/jobs/{self._id(client, handle)}/{path}"
        with endpoint.request("GET", target, {**endpoint.authorization, **headers}) as response:
            if response.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
                raise BackendError(f"the far side says: HTTP {response.status} {response.reason}")
            yield response


def _translated(error: BesgateError) -> BackendError:
    match error:
        case NotAuthenticated() | ConfigError():
            return CredentialUnusable(f"the site's credential cannot be used: {error}")
        case NotAccepting() | OverLimit():
            return Deferred(f"the far side says: {error}")
        case _ if isinstance(error, ServiceUnavailable) or type(error) is BesgateError:
            return BackendError(str(error))
    return Rejected(f"the far side says: {error}")


def _is_held(job: JobInfo) -> bool:
    return not {"uploads", "release"}.isdisjoint(job.waits_for)


def _report(handle: Handle, job: JobInfo) -> Report:
    is_arriving = handle.native_id is None and _is_held(job)  # a later hold was asked for
    outcome = next((each for each in Outcome if each == job.outcome), Outcome.FAILED)
    return Report(
        tag=handle.tag,
        native_id=str(job.id),
        phase=Phase.SUBMITTING if is_arriving else phase_of(job.state, job.substate),
        outcome=outcome if job.outcome else None,
        reason=job.reason,
        queue=job.queue,
        hosts=job.hosts,
        usage=job.usage,
        exit_code=job.exit_code,
        directory=job.directory,
    )
