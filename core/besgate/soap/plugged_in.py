"""The plugins' operations, as port types."""

from collections.abc import Iterable, Iterator
from functools import partial

from lxml import etree

from besgate.hookspecs import JobFiles, SoapCall, SoapOperation
from besgate.jsdl.xml import Element
from besgate.service import unknown_job
from besgate.soap.activities import Identifier
from besgate.soap.attributes import Wanted, add_factory_attributes
from besgate.soap.exchange import Exchange, PortType
from besgate.soap.names import BES, Namespace


def port_types(operations: Iterable[object]) -> Iterator[PortType]:
    for operation in operations:
        if isinstance(operation, SoapOperation):
            handlers = {operation.name: partial(_call, operation)}
            yield PortType(operation.actions, Namespace(operation.namespace), handlers)


async def _call(operation: SoapOperation, exchange: Exchange) -> None:
    exchange.caller.require(operation.permission, f"call {operation.name}")

    async def factory_attributes(activities: bool, resources: bool) -> Element:
        holder = etree.Element("holder", nsmap={"bes": BES.uri})
        wanted = Wanted(activities=activities, resources=resources)
        return await add_factory_attributes(exchange, holder, wanted)

    def files(reference: Element) -> JobFiles:
        if (identifier := Identifier.read(reference)).job_id is None:
            raise unknown_job(identifier.text)
        return exchange.service.jobs.files(exchange.caller, identifier.job_id)

    call = SoapCall(
        request=exchange.request,
        response=exchange.response,
        factory_attributes=factory_attributes,
        files=files,
        attachments=exchange.attachments,
        attach=exchange.attached.append,
    )
    await operation.handler(call)
