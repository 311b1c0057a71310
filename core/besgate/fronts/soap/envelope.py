"""SOAP 1.1 and 1.2 envelopes, and their WS-Addressing headers."""

from attrs import frozen
from lxml import etree

from besgate.fronts.soap.names import BES, BESGATE, SOAP11, SOAP12, WSA, WSSE, XSI, Namespace
from besgate.jsdl import xml
from besgate.jsdl.xml import Element, add
from besgate.model import InvalidRequest

_PREFIXES = {
    "soap": SOAP11.uri,  # also in a 1.2 reply, as BES's per-activity faults are 1.1's
    "wsa": WSA.uri,
    "bes": BES.uri,
    "besgate": BESGATE.uri,
    "xsi": XSI.uri,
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


@frozen
class Envelope:
    """A request. The default stands for one that could not be read."""

    soap: Namespace = SOAP11
    headers: tuple[Element, ...] = ()
    body: tuple[Element, ...] = ()

    @classmethod
    def parse(cls, content: bytes, charset: str | None) -> "Envelope":
        root = xml.parse(content, charset)
        soap = next((s for s in (SOAP11, SOAP12) if root.tag == s.Envelope), None)
        if soap is None:
            kind = VersionMismatch if xml.local_name(root) == "Envelope" else InvalidRequest
            message = f"expected a SOAP 1.1 or 1.2 Envelope, not {xml.describe(root)}"
            raise kind(message, [xml.local_name(root)])
        headers = (
            header
            for header in root.iterfind(f"{soap.Header}/*")
            if header.get(soap.actor, header.get(soap.role)) in _OUR_ROLES
        )
        return cls(soap, tuple(headers), tuple(root.iterfind(f"{soap.Body}/*")))

    def header(self, tag: str) -> Element | None:
        return next((header for header in self.headers if header.tag == tag), None)

    def check_headers(self) -> None:
        for header in self.headers:
            understood = header.tag == WSSE.Security or xml.split(header)[0] == WSA.uri
            if not understood and xml.boolean(header, header.get(self.soap.mustUnderstand, "0")):
                message = f"the header {xml.describe(header)} must be understood, and is not"
                raise NotUnderstood(message, [xml.local_name(header)])
            if header.tag in (WSA.ReplyTo, WSA.FaultTo):
                address = header.findtext(WSA.Address)
                if (address and address.strip()) not in _REPLY_ON_THIS_CONNECTION:
                    raise xml.invalid(header, "must be anonymous: replies use the same connection")

    @property
    def operation(self) -> Element:
        if len(self.body) != 1:
            message = f"the SOAP Body must hold one element, not {len(self.body)}"
            raise InvalidRequest(message, ["Body"])
        return self.body[0]

    def reply(self, action: str) -> Element:
        """The empty Body of a reply. It has addressing headers if the request had."""
        prefixes = _PREFIXES if self.soap is SOAP11 else {**_PREFIXES, "env": SOAP12.uri}
        root = etree.Element(self.soap.Envelope, nsmap=prefixes)
        if self.header(WSA.Action) is not None:
            headers = add(root, self.soap.Header)
            add(headers, WSA.Action, action)
            if (message_id := self.header(WSA.MessageID)) is not None:
                add(headers, WSA.RelatesTo, (message_id.text or "").strip())
        return add(root, self.soap.Body)

    @property
    def media_type(self) -> str:
        return f"{'text/xml' if self.soap is SOAP11 else 'application/soap+xml'}; charset=utf-8"
