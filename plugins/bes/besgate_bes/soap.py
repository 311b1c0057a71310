"""Calling the BES-Factory port. Replies are read by local name, as products differ."""

import uuid
from collections.abc import Iterable
from http import HTTPStatus
from urllib.parse import urlsplit

from lxml import etree

from besgate.backend import BackendError
from besgate.hookspecs import Element, add_element
from besgate_bes.endpoint import CredentialUnusable, HttpEndpoint

BES = "http://schemas.ggf.org/bes/2006/08/bes-factory"
BESGATE = "urn:besgate:bes:1"

_SOAP = "http://schemas.xmlsoap.org/soap/envelope/"
_WSA = "http://www.w3.org/2005/08/addressing"
_WSS = "http://docs.oasis-open.org/wss/2004/01/oasis-200401-wss"
_WSSE = f"{_WSS}-wssecurity-secext-1.0.xsd"
_BASIC_PROFILE = "http://schemas.ogf.org/hpcp/2007/01/bp"
_OF_WS_SECURITY = {"FailedAuthentication", "InvalidSecurity", "InvalidSecurityToken"}
_MAX_REPLY_BYTES = 128 * 1024 * 1024


class Busy(BackendError):
    """By HTTP's word, the far side has not handled the request."""


class Fault(BackendError):
    """Of a request, or of one activity."""

    def __init__(self, fault: Element) -> None:
        self.words = text(fault, "faultstring") or text(fault, "Message") or "it gives no reason"
        features = ((each.text or "").strip() for each in fault.iter("{*}Feature"))
        if unnamed := [feature for feature in features if feature not in self.words]:
            self.words += f" ({', '.join(unnamed)})"
        super().__init__(f"the far side says: {self.words}")
        self.kinds = {etree.QName(each).localname for each in fault.iterfind("{*}detail/*")}
        self.code = (text(fault, "faultcode") or "").rpartition(":")[2]

    @property
    def is_unknown_activity(self) -> bool:
        return any(kind.endswith("ActivityIdentifierFault") for kind in self.kinds)


def text(parent: Element, name: str) -> str | None:
    """Of the first descendant with this local name."""
    return (parent.findtext(f".//{{*}}{name}") or "").strip() or None


def parse(document: bytes) -> Element:
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    root = etree.fromstring(document, parser)
    if root.getroottree().docinfo.internalDTD is not None:
        raise ValueError("it has a DTD")
    return root


def call(endpoint: HttpEndpoint, operation: str, children: Iterable[Element] = ()) -> Element:
    """Call an operation of BES-Factory, and return the element of the reply."""
    (request := etree.Element(f"{{{BES}}}{operation}")).extend(children)
    return send(endpoint, f"{BES}/BESFactoryPortType", request)


def send(endpoint: HttpEndpoint, port_type: str, request: Element) -> Element:
    operation = etree.QName(request).localname
    url, action = endpoint.settings.url, f"{port_type}/{operation}"
    envelope = etree.Element(f"{{{_SOAP}}}Envelope", nsmap={"s": _SOAP, "wsa": _WSA, "bes": BES})
    header = add_element(envelope, f"{{{_SOAP}}}Header")
    for name, value in (("To", url), ("Action", action), ("MessageID", uuid.uuid4().urn)):
        add_element(header, f"{{{_WSA}}}{name}", value)
    headers = {"Content-Type": "text/xml; charset=utf-8", "SOAPAction": f'"{action}"'}
    if endpoint.credential.user:
        _add_username_token(header, endpoint)
    else:
        headers |= endpoint.authorization
    add_element(envelope, f"{{{_SOAP}}}Body").append(request)
    target = urlsplit(url)._replace(scheme="", netloc="").geturl() or "/"
    with endpoint.request("POST", target, headers, etree.tostring(envelope)) as response:
        content, said = response.read(_MAX_REPLY_BYTES), f"HTTP {response.status} {response.reason}"
    try:
        reply = parse(content).find("{*}Body/*")
    except (etree.XMLSyntaxError, ValueError):
        reply = None
    if reply is not None and etree.QName(reply).localname == "Fault":
        if (fault := Fault(reply)).code in _OF_WS_SECURITY:
            raise CredentialUnusable(f"the site's credential is refused: {fault.words}")
        raise fault
    if response.status in (401, 403):
        raise CredentialUnusable(f"{url} refuses the site's credential: {said}")
    if response.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        raise Busy(f"{url} says: {said}")
    if reply is None or etree.QName(reply).localname != f"{operation}Response":
        raise BackendError(f"{url} does not answer {operation} as BES does: {said}")
    return reply


def _add_username_token(header: Element, endpoint: HttpEndpoint) -> None:
    token = add_element(add_element(header, f"{{{_WSSE}}}Security"), f"{{{_WSSE}}}UsernameToken")
    add_element(token, f"{{{_WSSE}}}Username", endpoint.credential.user)
    kind = f"{_WSS}-username-token-profile-1.0#PasswordText"
    add_element(token, f"{{{_WSSE}}}Password", endpoint.secret, Type=kind)


def factory_attributes(
    endpoint: HttpEndpoint, *, activities: bool = False, resources: bool = False
) -> Element:
    """It may have the lists that were not asked for."""
    wanted = etree.Element(f"{{{_BASIC_PROFILE}}}BasicFilter")
    add_element(wanted, f"{{{_BASIC_PROFILE}}}ActivityReferences", activities)
    add_element(wanted, f"{{{_BASIC_PROFILE}}}ContainedResources", resources)
    try:
        reply = call(endpoint, "GetFactoryAttributesDocument", [wanted])
    except Fault as fault:
        if "NotAuthorizedFault" in fault.kinds:
            raise CredentialUnusable(f"the site's credential is refused: {fault.words}") from None
        reply = call(endpoint, "GetFactoryAttributesDocument")  # the filter is optional
    if (document := reply.find("{*}FactoryResourceAttributesDocument")) is None:
        raise BackendError(f"{endpoint.settings.url} gives no factory attributes")
    return document
