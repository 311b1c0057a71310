"""The plugins' operations, as port types."""

from collections.abc import Iterable, Iterator
from functools import partial

from lxml import etree

from besgate.fronts.soap.activities import Identifier
from besgate.fronts.soap.attributes import Wanted, add_factory_attributes
from besgate.fronts.soap.exchange import Exchange, PortType
from besgate.fronts.soap.names import BES, Namespace
from besgate.hookspecs import SoapCall, SoapOperation
from besgate.jsdl.xml import Element
from besgate.service.access.callers import unknown_job


def port_types(operations: Iterable[object]) -> Iterator[PortType]:
    for operation in operations:
        if isinstance(operation, SoapOperation):
            handlers = {operation.local_name: partial(_call, operation)}
            yield PortType(operation.action_prefix, Namespace(operation.namespace), handlers)


async def _call(operation: SoapOperation, exchange: Exchange) -> None:
    exchange.caller.require(operation.permission, f"call {operation.local_name}")
    await operation.handler(call_of(exchange))


def call_of(exchange: Exchange) -> SoapCall:
    async def factory_attributes(activities: bool, resources: bool) -> Element:
        holder = etree.Element("holder", nsmap={"bes": BES.uri})
        wanted = Wanted(activities=activities, resources=resources)
        return await add_factory_attributes(exchange, holder, wanted)

    def job_id(reference: Element) -> int:
        if (identifier := Identifier.read(reference)).job_id is None:
            raise unknown_job(identifier.text)
        return identifier.job_id

    service = exchange.service
    return SoapCall(
        caller=exchange.caller.info(),
        url=exchange.base_url,
        headers=exchange.headers,
        request=exchange.request,
        response=exchange.response,
        factory_attributes=factory_attributes,
        job=lambda reference: service.jobs.get(exchange.caller, job_id(reference)),
        files=lambda reference: service.files.of_job(exchange.caller, job_id(reference)),
        attachments=exchange.attachments,
        attach=exchange.attached.append,
    )
