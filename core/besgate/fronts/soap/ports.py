"""SOAP ports as routes. The element in the body picks the operation; SOAPAction is not needed."""

from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from http import HTTPStatus

from lxml import etree

from besgate.fronts.problems import retry_after
from besgate.fronts.soap import control, factory, faults, security, wsdl
from besgate.fronts.soap.activities import Identifier
from besgate.fronts.soap.attributes import Wanted, add_factory_attributes
from besgate.fronts.soap.envelope import Envelope
from besgate.fronts.soap.names import BES
from besgate.hookspecs import (
    ActivityOption,
    Attachment,
    Reply,
    RestCall,
    RestOperation,
    SoapCall,
    SoapOperation,
    SoapPort,
)
from besgate.hookspecs.operations import expected
from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import InvalidRequest, codec
from besgate.model.errors import unknown_job

_XML = "text/xml; charset=utf-8"


def routes(declared: Sequence[tuple[str, object]], own: str) -> Iterator[tuple[str, RestOperation]]:
    """For the core's ports, whose plugin is called `own`, and for those that plugins declare."""
    options = {each.name: each for _, each in declared if isinstance(each, ActivityOption)}
    # Clients such as BES++ know one address, so the factory's takes every other operation too.
    others = [*factory.MANAGING, *control.OPERATIONS]
    others += (each for _, each in declared if isinstance(each, SoapOperation))
    today, older = (
        [*factory.factory(options, tag), *others] for tag in (BES.Terminated, BES.Cancelled)
    )
    ports = [
        (own, main := _port("/bes", "bes-factory", "bes-factory", today)),
        (own, _port("/bes/compat", "bes-factory", "bes-factory-compat", older)),
        (own, _port("/bes/management", "bes-management", "bes-management", factory.MANAGING)),
        (own, _port("/bes/control", "besgate-control", "besgate-control", control.OPERATIONS)),
        *((plugin, each) for plugin, each in declared if isinstance(each, SoapPort)),
    ]
    for plugin, port in ports:
        yield plugin, RestOperation(port.path, partial(_describe, port), None, media_type=_XML)
        yield plugin, RestOperation(port.path, partial(_serve, port), None, method="POST")
    yield own, RestOperation("/bes/activities/{id}", partial(_serve, main), None, method="POST")
    schemas = {file.name: file for _, port in ports for file in port.schemas} | wsdl.schemas()
    for name, file in schemas.items():
        yield own, RestOperation.static(f"/schemas/{name}", file, _XML)


def _port(path: str, document: str, schema: str, operations: Sequence[SoapOperation]) -> SoapPort:
    describe = partial(wsdl.describe_port, f"{document}.wsdl", f"{schema}.xsd", path=path)
    return SoapPort(path=path, operations=operations, wsdl=describe)


async def _describe(port: SoapPort, call: RestCall) -> Reply:
    return Reply(port.wsdl(call.url))


async def _serve(port: SoapPort, call: RestCall) -> Reply:
    envelope, operation, status = Envelope(), port.operations[0], HTTPStatus.OK
    headers, attached = {}, list[Attachment]()
    try:
        envelope, attachments = await _read(port, call)
        envelope.check_headers()
        named = {xml.local_name(part) for part in envelope.body}
        is_control = any(each.is_control and each.local_name in named for each in port.operations)
        async with call.log_in(security.credential(envelope), is_control=is_control) as session:
            operation = _find(port, request := envelope.operation)
            session.require(operation.permission, f"call {operation.local_name}")
            body = envelope.reply(f"{operation.action_prefix}/{operation.local_name}Response")
            await operation.handler(
                SoapCall(
                    session=session,
                    caller=call.caller,
                    url=call.url,
                    headers=envelope.headers,
                    request=request,
                    response=xml.add(body, f"{request.tag!s}Response"),
                    factory_attributes=partial(_factory_attributes, call),
                    job=lambda reference: call.job(_job_id(reference)),
                    files=lambda reference: session.job_files(_job_id(reference)),
                    attachments=attachments,
                    attach=attached.append,
                )
            )
    except Exception as error:
        body, failure = envelope.reply(f"{operation.action_prefix}/Fault"), expected(error)
        status, headers = faults.add_fault(body, envelope.soap, failure), retry_after(failure)
    reply = etree.tostring(body.getroottree(), encoding="utf-8", xml_declaration=True)
    if attached and port.packaging and status is HTTPStatus.OK:
        content_type, parts = port.packaging.pack(reply, envelope.media_type, attached)
        return Reply(parts, headers={"content-type": content_type})
    return Reply(reply, status, {"content-type": envelope.media_type, **headers})


async def _read(port: SoapPort, call: RestCall) -> tuple[Envelope, AsyncIterator[Attachment]]:
    if port.packaging and call.headers.get("content-type", "").lower().startswith("multipart/"):
        content, attachments = await call.unpack(port.packaging)
        return Envelope.parse(content, None), attachments
    return Envelope.parse(await call.read(), call.charset), _no_attachments()


async def _no_attachments() -> AsyncIterator[Attachment]:
    for attachment in list[Attachment]():
        yield attachment


def _find(port: SoapPort, element: Element) -> SoapOperation:
    namespace, name = xml.split(element)
    for operation in port.operations:
        if (operation.namespace, operation.local_name) == (namespace, name):
            return operation
    homes = {operation.local_name: operation.namespace for operation in port.operations}
    hint = f"it belongs in {homes[name]}" if name in homes else codec.suggest(name, homes)
    raise InvalidRequest(f"{xml.describe(element)} is not an operation here; {hint}", [name])


def _job_id(reference: Element) -> int:
    if (identifier := Identifier.read(reference)).job_id is None:
        raise unknown_job(identifier.text)
    return identifier.job_id


async def _factory_attributes(call: RestCall, activities: bool, resources: bool) -> Element:
    holder = etree.Element("holder", nsmap={"bes": BES.uri})
    wanted = Wanted(activities=activities, resources=resources)
    return await add_factory_attributes(call.session, call.url, holder, wanted)
