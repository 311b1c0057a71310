"""BES-Management: whether the service accepts new activities."""

from functools import partial

from besgate.fronts.soap.exchange import Exchange, PortType
from besgate.fronts.soap.names import MANAGEMENT
from besgate.jsdl import xml


async def _set_accepting(accepting: bool, exchange: Exchange) -> None:
    for element in xml.children(exchange.request):
        raise exchange.refuse(element)
    await exchange.service.reception.set_accepting(exchange.caller, accepting)


PORT_TYPE = PortType(
    f"{MANAGEMENT.uri}/BESManagementPortType",
    MANAGEMENT,
    {
        "StopAcceptingNewActivities": partial(_set_accepting, False),
        "StartAcceptingNewActivities": partial(_set_accepting, True),
    },
)
