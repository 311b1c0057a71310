"""How an operation is declared, by the core and by plugins."""

import contextlib
import mimetypes
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, TypeVarTuple

from attrs import define, field, frozen

from besgate.hookspecs.identities import Credential
from besgate.hookspecs.terms import FilterTerm
from besgate.jsdl.xml import Element
from besgate.model import (
    BesgateError,
    CallerInfo,
    DeviceFlow,
    FileInfo,
    FileList,
    InvalidRequest,
    JobInfo,
    NewFile,
    Permission,
)
from besgate.model.metrics import Health
from besgate.service.session import Session, Where

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

API = "/api/v1"


class JobFiles(ABC):
    """One job's working directory, as far as the caller may use it. Paths are relative to it."""

    @abstractmethod
    async def list(self, path: str = ".", after: str | None = None) -> FileList:
        """The regular files at or under a path, up to 100,000. For more, give `after`: empty at
        first, and then each page's `next`."""

    @abstractmethod
    async def describe(self, path: str) -> FileInfo:
        """The size and time of a file. Raises unless it is a regular one."""

    @abstractmethod
    def read(self, path: str, start: int, end: int) -> AsyncIterator[bytes]:
        """The bytes from `start` up to `end`, in pieces. Call `describe` first; this raises if the
        file has changed since."""

    @abstractmethod
    async def write(
        self,
        path: str,
        content: AsyncIterator[bytes],
        *,
        modified: float | None = None,
        executable: bool = False,
    ) -> FileInfo:
        """Replace a file. If `content` raises, nothing changes. A new file is private."""

    @abstractmethod
    async def start(self) -> None:
        """Say that all uploads are there, so that a job with `await_uploads` may start."""

    async def describe_all(self, paths: Sequence[str]) -> Sequence[FileInfo]:
        """As `describe`, for up to 1,000 files."""
        raise NotImplementedError

    def read_all(self, paths: Sequence[str]) -> AsyncIterator[bytes]:
        """As `read`, for whole files, as if they were one. Their sizes say where each ends."""
        raise NotImplementedError

    async def write_all(self, parts: AsyncIterable[NewFile | bytes]) -> FileInfo | None:
        """Replace any number of files: each comes before the pieces of its content. Gives the last.
        If this raises, some may have been replaced, and none in part."""
        raise NotImplementedError


@frozen
class Reply:
    """An answer that is not JSON: a page, a file, a redirect or a stream."""

    content: bytes | str | AsyncIterable[bytes | str] = b""
    """If pieces stop with one of besgate's errors, the connection is cut. That the client has left
    is noticed at the next piece."""
    status: int = 200
    headers: Mapping[str, str] = field(factory=dict)
    """By their names in lower case. The `content-type` is by default the operation's."""


@frozen
class Parameter:
    """A value in a request's path, query or headers, which the handler gets by keyword."""

    name: str
    place: Literal["path", "query", "header"]
    description: str = ""
    schema: Mapping[str, Any] = {"type": "string"}
    """For the OpenAPI document. Without the value, the handler gets its `default`, or None."""
    parse: Callable[[str], Any] = str
    """Raise `InvalidRequest` in it to refuse the text."""
    keyword: str | None = field(default=None, kw_only=True)
    """What the handler calls it, if not by its name."""


class RestCall(ABC):
    """One request to a `RestOperation`."""

    session: Session
    """The caller's. An operation that needs no permission has one only within `log_in`."""
    id: str | None
    """What stood for `{id}` in the path."""
    path: Mapping[str, str]
    """What stood for each such name."""
    query: str
    """As it was sent."""
    body: Any
    """A value of the operation's `body` class, if it has one."""
    where: Where
    """The filter terms in the query, if the operation takes `terms`."""
    headers: Mapping[str, str]
    """By their names in lower case."""

    @property
    @abstractmethod
    def caller(self) -> CallerInfo:
        """Who sent it."""

    @property
    @abstractmethod
    def url(self) -> str:
        """The service's URL, as the caller reaches it."""

    @abstractmethod
    async def in_thread(self, work: Callable[[*Ts], T], /, *arguments: *Ts) -> T:
        """Do what would hold up other requests. Each user, or before a login each address, has
        one turn at a time."""

    @abstractmethod
    async def read(self) -> bytes:
        """The request's body, within `server.max_request_size`."""

    @abstractmethod
    def stream(self) -> AsyncIterator[bytes]:
        """A body of any length, for as long as it keeps coming."""

    @abstractmethod
    async def unpack(self, packaging: "SoapPackaging") -> "tuple[bytes, AsyncIterator[Attachment]]":
        """Split the body, within the limits of `read` for its first part."""

    @abstractmethod
    def log_in(
        self, credential: Credential | None = None, *, is_control: bool = False
    ) -> contextlib.AbstractAsyncContextManager[Session]:
        """For `async with`: turn a credential into a session, by default the request's own.

        It passes the site's authenticators, map, bars and limits, or raises. A `NotAuthorized` that
        leaves the block is audited.
        """

    @abstractmethod
    async def device_flows(self) -> Sequence[DeviceFlow]:
        """The identity providers at which a caller can log in."""

    @abstractmethod
    def is_alive(self) -> bool:
        """Whether the service has an engine, as `/healthz` says."""

    @abstractmethod
    async def health(self) -> Health:
        """What `/readyz` goes by. It names backends, so do not show it whole to strangers."""

    @abstractmethod
    def job(self, job_id: int, /) -> JobInfo:
        """Gives a job, or raises `UnknownJob` if the caller may not see it."""

    @abstractmethod
    def feeder_files(self, job_id: int, /) -> JobFiles | None:
        """The directory of a job's `Launch.feeder` in its latest attempt, or None if it has no
        feeder. Raises unless the caller is the job's owner, with a token that is not limited."""


@frozen
class RestOperation:
    """A route: `METHOD /api/v1/PATH`, or with a leading slash `METHOD /PATH`."""

    path: str
    """A segment such as `{id}` is any text, and a last `{path}` takes slashes too. So `/ui/{path}`
    owns that prefix. A path that another plugin or the core could answer stops the start."""
    handler: Callable[..., Awaitable[object]]
    """Takes the `RestCall` and the `parameters`, and returns an attrs value or a `Reply`. Under
    `/api/v1`, its name, docstring and return type go into the OpenAPI document."""
    permission: Permission | None = Permission.READ
    """What a caller needs. Every role has READ, and only an administrator has MANAGE. With None,
    anyone may call it."""
    method: str = field(default="GET", kw_only=True)
    body: type | None = field(default=None, kw_only=True)
    """An attrs class, which the request's JSON is checked against. With `bytes` or `Job`, the
    handler reads the body itself."""
    parameters: Sequence[Parameter] = field(default=(), kw_only=True)
    """Under `/api/v1`, any other in the query is refused."""
    terms: type[FilterTerm] | None = field(default=None, kw_only=True)
    """The kind of filter terms that its query may have as well."""
    status: int = field(default=200, kw_only=True)
    """Of a JSON answer. With 201, that has an `id` for the Location header."""
    media_type: str = field(default="application/json", kw_only=True)
    is_control: bool = field(default=False, kw_only=True)
    """It cancels jobs, or the like, and so gets in when the caller is at their limits."""
    on_error: Callable[[BesgateError], Reply] | None = field(default=None, kw_only=True)
    """Gives the answer to a failure, in place of a problem document."""

    @cached_property
    def full_path(self) -> str:
        """From the root."""
        return self.path if self.path.startswith("/") else f"{API}/{self.path}"

    @property
    def name(self) -> str:
        """What no two operations may share."""
        return self.path if self.method == "GET" else f"{self.method} {self.path}"

    @classmethod
    def static(cls, path: str, file: Path, media_type: str | None = None) -> Self:
        """Serve a file to anyone. It is read now, and by default its name gives its type."""
        reply, kind = Reply(file.read_bytes()), media_type or mimetypes.guess_type(file)[0]

        async def get_file(_: RestCall) -> Reply:
            return reply

        return cls(path, get_file, None, media_type=kind or "application/octet-stream")


@frozen
class Attachment:
    """A part of a message that travels beside its envelope."""

    content_id: str
    content: AsyncIterator[bytes]


@define(kw_only=True, slots=False)
class SoapCall:
    """One request to a `SoapOperation`."""

    session: Session
    caller: CallerInfo
    url: str
    """The service's URL, as the caller reaches it."""
    request: Element
    """The operation's element."""
    headers: Sequence[Element]
    """The elements in the envelope's Header."""
    response: Element
    """The empty element to fill. Its name is the operation's, with `Response` after it."""
    job: Callable[[Element], JobInfo]
    """Gives the job that an ActivityIdentifier names, or raises `UnknownJob`."""
    files: Callable[[Element], JobFiles]
    """Gives that job's files."""
    attachments: AsyncIterator[Attachment]
    """The request's attachments, as they arrive."""
    attach: Callable[[Attachment], None]
    """Adds an attachment to the reply. The operation's port must have a `packaging`."""
    _attributes: Callable[[bool, bool], Awaitable[Element]] = field(alias="factory_attributes")

    async def factory_attributes(self, *, activities: bool, resources: bool) -> Element:
        """The caller's FactoryResourceAttributesDocument, with or without each of its lists."""
        return await self._attributes(activities, resources)


@frozen(kw_only=True)
class SoapOperation:
    """An operation at the factory's address, or of a `SoapPort`."""

    namespace: str
    name: str
    """The name of its request's element. A prefix, as in `wsnt:Subscribe`, only tells it from
    another operation of that name."""
    action_prefix: str
    """The WS-Addressing action of each message is this, a slash, and the message's name."""
    handler: Callable[[SoapCall], Awaitable[None]]
    """Fills the call's `response`, or raises one of besgate's errors for a fault."""
    permission: Permission = Permission.READ
    is_control: bool = False
    """As a `RestOperation`'s."""

    @property
    def local_name(self) -> str:
        """The `name` without its prefix."""
        return self.name.rpartition(":")[2]


@frozen(kw_only=True)
class ActivityOption:
    """An element that CreateActivity takes beside the JSDL, in whatever namespace."""

    name: str
    prepare: Callable[[Element, SoapCall], Callable[[JobInfo], Awaitable[None]]]
    """Checks the element before the job is stored, and returns a function. That is called with the
    stored job, before the reply; and again if a request with an idempotency key is repeated."""


class SoapPackaging(ABC):
    """How a port's messages carry attachments."""

    @abstractmethod
    async def unpack(
        self, content_type: str, body: AsyncIterator[bytes], limit: int
    ) -> tuple[bytes, AsyncIterator[Attachment]]:
        """Split a request into its envelope, of `limit` bytes at most, and the attachments that
        follow. The caller has not been authenticated yet."""

    @abstractmethod
    def pack(
        self, envelope: bytes, media_type: str, attachments: Sequence[Attachment]
    ) -> tuple[str, AsyncIterator[bytes]]:
        """The content type and the body of a reply that has attachments."""


@frozen(kw_only=True)
class SoapPort:
    """Operations at an address of their own."""

    path: str
    """Such as `/bes/staging`."""
    operations: Sequence[SoapOperation]
    wsdl: Callable[[str], bytes]
    """Gives the port's WSDL document, from the service's URL."""
    schemas: Sequence[Path] = ()
    """Files to serve under `/schemas/`, beside the service's own. They can import
    `bes-factory.xsd`, which has the faults."""
    packaging: SoapPackaging | None = None
    """For a port with attachments."""

    @property
    def name(self) -> str:
        """What no two ports may share."""
        return self.path


class SoapFault(InvalidRequest):
    """Raise `SoapFault(message, detail)` for a fault whose detail element is not one of BES's."""

    code = "soap-fault"

    def __init__(self, message: str, detail: Element) -> None:
        super().__init__(message)
        self.detail = detail
