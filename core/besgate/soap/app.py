"""The SOAP routes. The element in the body picks the operation; SOAPAction is not needed."""

from functools import partial
from http import HTTPStatus

from attrs import frozen
from lxml import etree
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from besgate import web
from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import InvalidRequest, codec
from besgate.service import Service
from besgate.soap import factory, faults, management, plugged_in, security, wsdl
from besgate.soap.envelope import Envelope
from besgate.soap.exchange import Exchange, Operation, PortType

_XML = "text/xml; charset=utf-8"


@frozen
class _Port:
    path: str
    wsdl: str
    schema: str
    port_types: tuple[PortType, ...]
    compat: bool = False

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
    every = (*own, *plugged_in.port_types(service.hooks.operations))
    ports = (
        _Port("/bes", "bes-factory.wsdl", "bes-factory.xsd", every),
        _Port("/bes/compat", "bes-factory.wsdl", "bes-factory-compat.xsd", every, compat=True),
        _Port("/bes/management", "bes-management.wsdl", "bes-management.xsd", own[1:]),
    )
    return [
        *(Route(p.path, partial(_serve, service, p), methods=["GET", "POST"]) for p in ports),
        Route("/bes/activities/{id}", partial(_serve, service, ports[0]), methods=["POST"]),
        *(Route(f"/schemas/{name}", partial(_file, text)) for name, text in wsdl.schemas().items()),
    ]


async def _file(content: bytes, _: Request) -> Response:
    return Response(content, media_type=_XML)


async def _serve(service: Service, port: _Port, request: Request) -> Response:
    base_url = web.base_url(request, service.config.server)
    if request.method != "POST":
        return await _file(wsdl.describe_port(port.wsdl, port.schema, base_url, port.path), request)
    envelope, port_type, status = Envelope(), port.port_types[0], HTTPStatus.OK
    headers = {}
    try:
        content = await web.read_body(request, service.config.server)
        envelope = Envelope.parse(content, web.charset(request))
        envelope.check_headers()
        async with web.caller(service, request, security.credential(envelope)) as caller:
            port_type, operation = port.find(envelope.operation)
            body = envelope.reply(port_type.action(f"{xml.local_name(envelope.operation)}Response"))
            exchange = Exchange(
                service=service,
                caller=caller,
                base_url=base_url,
                compat=port.compat,
                request=envelope.operation,
                response=xml.add(body, f"{envelope.operation.tag!s}Response"),
            )
            await operation(exchange)
    except Exception as error:
        body, headers = envelope.reply(port_type.action("Fault")), web.error_headers(error)
        status = faults.add_fault(body, envelope.soap, web.expected(error))
    reply = etree.tostring(body.getroottree(), encoding="utf-8", xml_declaration=True)
    return Response(reply, status, headers, media_type=envelope.media_type)
