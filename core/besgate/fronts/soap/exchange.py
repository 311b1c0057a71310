"""One SOAP request on its way through an operation."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence

from attrs import frozen

from besgate.fronts.soap.names import Namespace
from besgate.hookspecs import Attachment
from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import UnsupportedFeature
from besgate.service.access.callers import Caller
from besgate.service.service import Service


@frozen(kw_only=True)
class Exchange:
    service: Service
    caller: Caller
    base_url: str
    compat: bool
    """Whether to speak the older BES schema."""
    headers: Sequence[Element]
    request: Element
    """The operation's element."""
    response: Element
    """The empty element that the operation fills."""
    attachments: AsyncIterator[Attachment]
    """The request's, as they arrive."""
    attached: list[Attachment]
    """What the operation attaches to the reply."""

    def refuse(self, element: Element) -> UnsupportedFeature:
        message = f"not supported: {xml.describe(element)} on line {element.sourceline}"
        return UnsupportedFeature(message, [xml.local_name(element)])


Operation = Callable[[Exchange], Awaitable[None]]


@frozen
class PortType:
    actions: str
    """What the WS-Addressing action of each message begins with."""
    namespace: Namespace
    operations: Mapping[str, Operation]

    def action(self, message: str) -> str:
        return f"{self.actions}/{message}"
