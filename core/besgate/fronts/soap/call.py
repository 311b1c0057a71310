"""A request as its handler gets it. What few handlers use is made only when it is asked for."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import cached_property
from typing import TypeVar, TypeVarTuple, cast

from lxml import etree

from besgate.fronts.serving import run
from besgate.fronts.soap import markup
from besgate.fronts.soap.activities import Identifier
from besgate.fronts.soap.attributes import Wanted, factory_attributes
from besgate.fronts.soap.blocks import encode
from besgate.fronts.soap.envelope import Envelope
from besgate.fronts.soap.names import Namespace
from besgate.hookspecs import Attachment, JobFiles, RestCall, SoapCall, SoapOperation
from besgate.jsdl.xml import Element
from besgate.model import CallerInfo, JobInfo
from besgate.model.errors import unknown_job

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Call(SoapCall):
    def __init__(
        self,
        http: RestCall,
        envelope: Envelope,
        attachments: AsyncIterator[Attachment],
        is_large: bool,
    ) -> None:
        self.session, self.request, self.headers = (
            http.session,
            envelope.operation,
            envelope.headers,
        )
        self.url, self.attachments, self.is_large, self._http = (
            http.url,
            attachments,
            is_large,
            http,
        )
        self.attached: list[Attachment] = []
        self.text: Iterable[str] | None = None
        """The whole response, from a handler that writes it in place of filling `response`. It may
        be made as it is taken, on any thread."""

    @cached_property
    def caller(self) -> CallerInfo:  # type: ignore[override]
        return self._http.caller

    @cached_property
    def response(self) -> Element:  # type: ignore[override]
        return etree.Element(f"{self.request.tag!s}Response", nsmap=markup.PREFIXES)

    def job(self, reference: Element, /) -> JobInfo:
        return self._http.job(_job_id(reference))

    def files(self, reference: Element, /) -> JobFiles:
        return self.session.job_files(_job_id(reference))

    def attach(self, attachment: Attachment, /) -> None:
        self.attached.append(attachment)

    async def factory_attributes(self, *, activities: bool, resources: bool) -> Element:
        wanted = Wanted(activities=activities, resources=resources)
        pieces = await factory_attributes(self.session, self.url, wanted)
        blocks = await encode(self._http, markup.around("holder", pieces, markup.DECLARATIONS))
        self.is_large |= len(blocks) > 1
        return (await self.work(lambda: etree.fromstring(b"".join(blocks))))[0]

    def work(self, work: Callable[[*Ts], T], *arguments: *Ts) -> Awaitable[T]:
        """Do something whose cost grows with the request."""
        return run(self._http, self.is_large, work, *arguments)

    def pieces(self) -> Iterator[str]:
        """The response, however the handler gave it."""
        yield from self.text or [markup.written(self.response)]


def _job_id(reference: Element) -> int:
    if (identifier := Identifier.read(reference)).job_id is None:
        raise unknown_job(identifier.text)
    return identifier.job_id


def operations(
    namespace: Namespace, port_type: str, **handlers: Callable[[Call], Awaitable[None]]
) -> list[SoapOperation]:
    return [
        SoapOperation(
            namespace=namespace.uri,
            name=name,
            action_prefix=f"{namespace.uri}/{port_type}",
            handler=cast(Callable[[SoapCall], Awaitable[None]], handler),
            is_control=name in ("TerminateActivities", "ControlActivities"),
        )
        for name, handler in handlers.items()
    ]
