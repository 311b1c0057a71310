"""`/api/v1/reservations`."""

from lxml import etree

from besgate.hookspecs import RestCall, RestOperation
from besgate.model import Permission
from besgate_ares import ardl
from besgate_ares.operations import ReservationOperations
from besgate_ares.values import Document, Reservation, ReservationList, ReservationRequest


def operations(reservations: ReservationOperations) -> list[RestOperation]:
    async def list_reservations(call: RestCall) -> ReservationList:
        """List those that you own or may use. Administrators and observers get everyone's."""
        return ReservationList(tuple(reservations.visible_to(call.caller)))

    async def create_reservation(call: RestCall) -> Reservation:
        """Make an advance reservation."""
        return await reservations.create(call.caller, call.body)

    async def create_reservation_from_ardl(call: RestCall) -> Reservation:
        """Make the advance reservation that an ARDL document describes."""
        document: Document = call.body
        with ardl.naming_elements():
            request = ardl.read(ardl.parse(document.ardl), document.key)
            return await reservations.create(call.caller, request)

    async def get_reservation(call: RestCall) -> Reservation:
        """Get a reservation, with its nodes and its jobs."""
        return await reservations.status(call.caller, call.id or "")

    async def get_reservation_ardl(call: RestCall) -> Document:
        """Get a reservation as an ARDL document."""
        root = ardl.write(await get_reservation(call))
        return Document(etree.tostring(root, encoding="unicode", pretty_print=True))

    async def cancel_reservation(call: RestCall) -> Reservation:
        """Cancel a reservation, and the jobs in it."""
        return await reservations.cancel(call.caller, call.id or "")

    submit, control = Permission.SUBMIT, Permission.CONTROL
    return [
        RestOperation("reservations", list_reservations),
        RestOperation(
            "reservations", create_reservation, submit, method="POST", body=ReservationRequest
        ),
        RestOperation(
            "reservations/ardl", create_reservation_from_ardl, submit, method="POST", body=Document
        ),
        RestOperation("reservations/{id}", get_reservation),
        RestOperation("reservations/{id}", cancel_reservation, control, method="DELETE"),
        RestOperation("reservations/{id}/ardl", get_reservation_ardl),
    ]
