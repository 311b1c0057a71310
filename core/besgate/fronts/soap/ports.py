"""SOAP ports as routes. The element in the body picks the operation; SOAPAction is not needed."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial

from besgate.fronts.problems import expected, retry_after
from besgate.fronts.serving import SHORT_BODY, charset_of, run
from besgate.fronts.soap import control, factory, faults, security, wsdl
from besgate.fronts.soap.blocks import encode
from besgate.fronts.soap.call import Call
from besgate.fronts.soap.envelope import Envelope
from besgate.hookspecs import (
    ActivityOption,
    Attachment,
    Credential,
    Reply,
    RestCall,
    RestOperation,
    SoapOperation,
    SoapPort,
)
from besgate.jsdl import xml
from besgate.jsdl.xml import Element
from besgate.model import InvalidRequest, codec

_XML = "text/xml; charset=utf-8"
_UNREAD = Envelope()


def routes(declared: Sequence[tuple[str, object]], own: str) -> Iterator[tuple[str, RestOperation]]:
    """For the core's ports, whose plugin is called `own`, and for those that plugins declare."""
    options = {each.name: each for _, each in declared if isinstance(each, ActivityOption)}
    # Clients such as BES++ know one address, so the factory's takes every other operation too.
    others = [*factory.MANAGING, *control.OPERATIONS]
    others += (each for _, each in declared if isinstance(each, SoapOperation))
    today, older = (
        [*factory.factory(options, tag), *others] for tag in ("bes:Terminated", "bes:Cancelled")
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
        yield plugin, RestOperation(port.path, _server(port), None, method="POST")
    yield own, RestOperation("/bes/activities/{id}", _server(main), None, method="POST")
    schemas = {file.name: file for _, port in ports for file in port.schemas} | wsdl.schemas()
    for name, file in schemas.items():
        yield own, RestOperation.static(f"/schemas/{name}", file, _XML)


def _port(path: str, document: str, schema: str, operations: Sequence[SoapOperation]) -> SoapPort:
    describe = partial(wsdl.describe_port, f"{document}.wsdl", f"{schema}.xsd", path=path)
    return SoapPort(path=path, operations=operations, wsdl=describe)


async def _describe(port: SoapPort, call: RestCall) -> Reply:
    return Reply(port.wsdl(call.url))


def _server(port: SoapPort) -> Callable[[RestCall], Awaitable[Reply]]:
    by_tag = {f"{{{each.namespace}}}{each.local_name}": each for each in reversed(port.operations)}
    return partial(_serve, port, by_tag)


async def _serve(port: SoapPort, by_tag: Mapping[str, SoapOperation], http: RestCall) -> Reply:
    envelope, operation, is_large = _UNREAD, None, False
    try:
        if port.packaging and http.headers.get("content-type", "").lower().startswith("multipart/"):
            (content, attachments), charset = await http.unpack(port.packaging), None
        else:
            content, attachments, charset = await http.read(), _no_attachments(), charset_of(http)
        is_large = len(content) > SHORT_BODY
        envelope = await run(http, is_large, Envelope.parse, content, charset)
        credential = await run(http, is_large, _read_headers, envelope)
        named = by_tag.get(str(envelope.body[0].tag)) if len(envelope.body) == 1 else None
        async with http.log_in(credential, is_control=bool(named and named.is_control)) as session:
            if (operation := named) is None:
                raise _no_operation(port, envelope.operation)
            session.require(operation.permission, f"call {(name := operation.local_name)}")
            await operation.handler(call := Call(http, envelope, attachments, is_large))
            reply = envelope.reply(f"{operation.action_prefix}/{name}Response", call.pieces())
            blocks = await encode(http, reply, call.is_large)
    except Exception as error:
        fault, status = faults.request_fault(envelope.soap, failure := expected(error))
        reply = envelope.reply(f"{(operation or port.operations[0]).action_prefix}/Fault", [fault])
        headers = {"content-type": envelope.media_type, **retry_after(failure)}
        return _reply(await encode(http, reply, is_large), status, headers)
    if call.attached and port.packaging:
        kind, parts = port.packaging.pack(b"".join(blocks), envelope.media_type, call.attached)
        return Reply(parts, headers={"content-type": kind})
    return _reply(blocks, 200, {"content-type": envelope.media_type})


def _read_headers(envelope: Envelope) -> Credential | None:
    envelope.check_headers()
    return security.credential(envelope)


def _reply(blocks: Sequence[bytes], status: int, headers: Mapping[str, str]) -> Reply:
    if len(blocks) == 1:
        return Reply(blocks[0], status, headers)
    # With its length, it is not chunked.
    return Reply(
        _in_turn(blocks), status, {**headers, "content-length": str(sum(map(len, blocks)))}
    )


async def _in_turn(blocks: Sequence[bytes]) -> AsyncIterator[bytes]:
    for block in blocks:
        yield block
        await asyncio.sleep(0)  # a quick reader never makes the sending wait


async def _no_attachments() -> AsyncIterator[Attachment]:
    for attachment in list[Attachment]():
        yield attachment


def _no_operation(port: SoapPort, element: Element) -> InvalidRequest:
    name = xml.local_name(element)
    homes = {operation.local_name: operation.namespace for operation in port.operations}
    hint = f"it belongs in {homes[name]}" if name in homes else codec.suggest(name, homes)
    return InvalidRequest(f"{xml.describe(element)} is not an operation here; {hint}", [name])
