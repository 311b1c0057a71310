"""The SOAP routes. The element in the body picks the operation; SOAPAction is not needed."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from http import HTTPStatus

from attrs import frozen
from lxml import etree
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from besgate.config import ServerConfig
from besgate.fronts.soap import control, factory, faults, management, plugged_in, security, wsdl
from besgate.fronts.soap.envelope import Envelope
from besgate.fronts.soap.exchange import Exchange, Operation, PortType
from besgate.hookspecs import Attachment, SoapPackaging, SoapPort
from besgate.http import requests as web
from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import InvalidRequest, codec
from besgate.service.service import Service

_XML = "text/xml; charset=utf-8"
_CONTROL = ("TerminateActivities", "ControlActivities")


@frozen
class _Port:
    path: str
    describe: Callable[[str], bytes]
    """Gives the WSDL for the service's URL."""
    port_types: tuple[PortType, ...]
    compat: bool = False
    packaging: SoapPackaging | None = None

    def find(self, element: Element) -> tuple[PortType, Operation]:
        namespace, name = xml.split(element)
        for port_type in self.port_types:
            if name in port_type.operations and namespace == port_type.namespace.uri:
                return port_type, port_type.operations[name]
        homes = {name: p.namespace.uri for p in self.port_types for name in p.operations}
        hint = f"it belongs in {homes[name]}" if name in homes else codec.suggest(name, homes)
        raise InvalidRequest(f"{xml.describe(element)} is not an operation here; {hint}", [name])


def routes(service: Service) -> list[Route]:
    # Clients such as BES++ know one address, so the factory's takes every other operation too.
    own = factory.PORT_TYPE, management.PORT_TYPE
    every = (*own, control.PORT_TYPE, *plugged_in.port_types(service.hooks.operations))
    plugged = [port for port in service.hooks.operations if isinstance(port, SoapPort)]
    schemas = {file.name: file.read_bytes() for port in plugged for file in port.schemas}
    schemas |= wsdl.schemas()
    ports = (
        _own_port("/bes", "bes-factory.wsdl", "bes-factory.xsd", every),
        _own_port("/bes/compat", "bes-factory.wsdl", "bes-factory-compat.xsd", every),
        _own_port("/bes/management", "bes-management.wsdl", "bes-management.xsd", own[1:]),
        _own_port(
            "/bes/control", "besgate-control.wsdl", "besgate-control.xsd", (control.PORT_TYPE,)
        ),
        *map(_plugins_port, plugged),
    )
    return [
        *(Route(p.path, partial(_serve, service, p), methods=["GET", "POST"]) for p in ports),
        Route("/bes/activities/{id}", partial(_serve, service, ports[0]), methods=["POST"]),
        *(Route(f"/schemas/{name}", partial(_file, text)) for name, text in schemas.items()),
    ]


def _own_port(path: str, document: str, schema: str, port_types: tuple[PortType, ...]) -> _Port:
    def describe(base_url: str) -> bytes:
        return wsdl.describe_port(document, schema, base_url, path)

    return _Port(path, describe, port_types, compat=path.endswith("compat"))


def _plugins_port(port: SoapPort) -> _Port:
    port_types = tuple(plugged_in.port_types(port.operations))
    return _Port(port.path, port.wsdl, port_types, packaging=port.packaging)


async def _no_attachments() -> AsyncIterator[Attachment]:
    for attachment in list[Attachment]():
        yield attachment


async def _read(
    port: _Port, request: Request, server: ServerConfig
) -> tuple[Envelope, AsyncIterator[Attachment]]:
    content_type = request.headers.get("content-type", "")
    if not (port.packaging and content_type.lower().startswith("multipart/")):
        content = await web.read_body(request, server)
        return Envelope.parse(content, web.charset(request)), _no_attachments()
    async with web.in_good_time(server):
        body = web.stream_body(request, server)
        content, rest = await port.packaging.unpack(content_type, body, server.max_request_size)
    return Envelope.parse(content, None), rest


async def _file(content: bytes, _: Request) -> Response:
    return Response(content, media_type=_XML)


async def _serve(service: Service, port: _Port, request: Request) -> Response:
    base_url = web.base_url(request, service.config.server)
    if request.method != "POST":
        return await _file(port.describe(base_url), request)
    envelope, port_type, status = Envelope(), port.port_types[0], HTTPStatus.OK
    headers, attached = {}, list[Attachment]()
    try:
        envelope, attachments = await _read(port, request, service.config.server)
        envelope.check_headers()
        credential = security.credential(envelope)
        is_control = any(xml.local_name(part) in _CONTROL for part in envelope.body)
        async with web.caller(service, request, credential, is_control=is_control) as caller:
            port_type, operation = port.find(envelope.operation)
            body = envelope.reply(port_type.action(f"{xml.local_name(envelope.operation)}Response"))
            exchange = Exchange(
                service=service,
                caller=caller,
                base_url=base_url,
                compat=port.compat,
                headers=envelope.headers,
                request=envelope.operation,
                response=xml.add(body, f"{envelope.operation.tag!s}Response"),
                attachments=attachments,
                attached=attached,
            )
            await operation(exchange)
    except Exception as error:
        body, headers = envelope.reply(port_type.action("Fault")), web.error_headers(error)
        status = faults.add_fault(body, envelope.soap, web.expected(error))
    reply = etree.tostring(body.getroottree(), encoding="utf-8", xml_declaration=True)
    if attached and port.packaging and status is HTTPStatus.OK:
        content_type, parts = port.packaging.pack(reply, envelope.media_type, attached)
        return web.Streamed(parts, headers={"content-type": content_type})
    return Response(reply, status, headers, media_type=envelope.media_type)
