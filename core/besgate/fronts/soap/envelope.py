"""SOAP 1.1 and 1.2 envelopes, and their WS-Addressing headers."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from besgate.fronts.soap.markup import DECLARATIONS, leaf
from besgate.fronts.soap.names import SOAP11, SOAP12, WSA, WSSE, Namespace
from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import InvalidRequest, TooLarge

MAX_PARTS = 1000

_VERSIONS: dict[object, Namespace] = {SOAP11.Envelope: SOAP11, SOAP12.Envelope: SOAP12}
_XML_DECLARATION = "<?xml version='1.0' encoding='utf-8'?>\n"
_STARTS = {
    SOAP11: ("soap", f"{_XML_DECLARATION}<soap:Envelope{DECLARATIONS}>"),
    SOAP12: ("env", f'{_XML_DECLARATION}<env:Envelope{DECLARATIONS} xmlns:env="{SOAP12.uri}">'),
}
_OUR_ROLES = {
    None,
    "http://schemas.xmlsoap.org/soap/actor/next",
    f"{SOAP12.uri}/role/next",
    f"{SOAP12.uri}/role/ultimateReceiver",
}
_REPLY_ON_THIS_CONNECTION = (None, f"{WSA.uri}/anonymous", f"{WSA.uri}/none")


class VersionMismatch(InvalidRequest):
    """The envelope is of no SOAP version that we speak."""


class NotUnderstood(InvalidRequest):
    """A header must be understood, and is not."""


class Envelope:
    """A request. An empty one stands for one that could not be read."""

    def __init__(
        self,
        soap: Namespace = SOAP11,
        headers: Sequence[Element] = (),
        body: Sequence[Element] = (),
    ) -> None:
        self.soap, self.headers, self.body = soap, headers, body
        self.by_tag = first_by_tag(headers)
        """The headers."""

    @classmethod
    def parse(cls, content: bytes, charset: str | None) -> "Envelope":
        root = xml.parse(content, charset)
        if (soap := _VERSIONS.get(root.tag)) is None:
            kind = VersionMismatch if xml.local_name(root) == "Envelope" else InvalidRequest
            message = f"expected a SOAP 1.1 or 1.2 Envelope, not {xml.describe(root)}"
            raise kind(message, [xml.local_name(root)])
        headers, body = list[Element](), list[Element]()
        for part in root:
            if (tag := part.tag) == soap.Body:
                body += islice(part, MAX_PARTS + 1)
            elif tag == soap.Header:
                headers += islice(part, MAX_PARTS + 1)
            if len(headers) + len(body) > MAX_PARTS:
                raise TooLarge(f"the Header and the Body hold more than {MAX_PARTS:,} elements")
        headers = [header for header in headers if _role(header, soap) in _OUR_ROLES]
        return cls(soap, headers, body)

    def check_headers(self) -> None:
        for header in self.headers:
            if (tag := header.tag) == WSSE.Security:
                continue
            understood = xml.split(header)[0] == WSA.uri
            if not understood and xml.boolean(header, header.get(self.soap.mustUnderstand, "0")):
                message = f"the header {xml.describe(header)} must be understood, and is not"
                raise NotUnderstood(message, [xml.local_name(header)])
            if tag in (WSA.ReplyTo, WSA.FaultTo):
                address = header.findtext(WSA.Address)
                if (address and address.strip()) not in _REPLY_ON_THIS_CONNECTION:
                    raise xml.invalid(header, "must be anonymous: replies use the same connection")

    @property
    def operation(self) -> Element:
        if len(self.body) != 1:
            message = f"the SOAP Body must hold one element, not {len(self.body)}"
            raise InvalidRequest(message, ["Body"])
        return self.body[0]

    def reply(self, action: str, body: Iterable[str]) -> Iterator[str]:
        """The envelope around a body. It has addressing headers if the request had."""
        own, start = _STARTS[self.soap]
        if WSA.Action in self.by_tag:
            headers = leaf("wsa:Action", action)
            if (message_id := self.by_tag.get(WSA.MessageID)) is not None:
                headers += leaf("wsa:RelatesTo", (message_id.text or "").strip())
            start += f"<{own}:Header>{headers}</{own}:Header>"
        yield f"{start}<{own}:Body>"
        yield from body
        yield f"</{own}:Body></{own}:Envelope>"

    @property
    def media_type(self) -> str:
        return f"{'text/xml' if self.soap is SOAP11 else 'application/soap+xml'}; charset=utf-8"


def first_by_tag(elements: Iterable[Element]) -> dict[object, Element]:
    """Several times quicker than `find`."""
    found: dict[object, Element] = {}
    for element in elements:
        found.setdefault(element.tag, element)
    return found


def _role(header: Element, soap: Namespace) -> str | None:
    return header.get(soap.actor, header.get(soap.role)) if header.keys() else None
