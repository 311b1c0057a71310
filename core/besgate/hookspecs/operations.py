"""How an operation is declared, by the core and by plugins."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from attrs import field, frozen

from besgate.hookspecs.session import JobFiles
from besgate.jsdl.xml import Element
from besgate.model import CallerInfo, InvalidRequest, JobInfo, Permission


@frozen(kw_only=True)
class RestCall:
    """One request to a `RestOperation`."""

    caller: CallerInfo
    id: str | None
    """What stood for `{id}` in the path."""
    body: Any
    """A value of the operation's `body` class, if it has one."""
    job: Callable[[int], JobInfo]
    """Gives a job, or raises `UnknownJob` if the caller may not see it."""
    feeder_files: Callable[[int], JobFiles | None]
    """Gives the directory of a job's `Launch.feeder` in its latest attempt, or None if it has no
    feeder. Raises unless the caller is the job's owner, with a token that is not limited."""


@frozen
class RestOperation:
    """A route of the REST interface: `METHOD /api/v1/PATH`."""

    path: str
    """What follows `/api/v1/`. It may hold `{id}`."""
    handler: Callable[[RestCall], Awaitable[object]]
    """Returns an attrs value. Its name, docstring and return type go into the OpenAPI document."""
    permission: Permission = Permission.READ
    """What a caller needs. Every role has READ, and only an administrator has MANAGE."""
    method: str = field(default="GET", kw_only=True)
    body: type | None = field(default=None, kw_only=True)
    """An attrs class, which the request's JSON is checked against."""

    @property
    def name(self) -> str:
        """What no two operations may share."""
        return self.path if self.method == "GET" else f"{self.method} {self.path}"


@frozen
class Attachment:
    """A part of a message that travels beside its envelope."""

    content_id: str
    content: AsyncIterator[bytes]


@frozen(kw_only=True)
class SoapCall:
    """One request to a `SoapOperation`."""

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
