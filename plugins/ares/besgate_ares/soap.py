"""The ARES Factory port, at `/ares`."""

from collections.abc import Mapping
from pathlib import Path
from xml.sax.saxutils import escape

from besgate.hookspecs import (
    Element,
    SoapCall,
    SoapOperation,
    SoapPort,
    add_element,
    invalid_element,
)
from besgate.model import Permission
from besgate_ares import ardl
from besgate_ares.ardl import ARES, local_name
from besgate_ares.operations import ReservationOperations
from besgate_ares.values import Reservation

_HERE = Path(__file__).parent
_PATH = "/ares"
_WSA = "http://www.w3.org/2005/08/addressing"
_IDENTIFIER = "ReservationIdentifier"


def _parts(parent: Element, *required: str, optional: str = "") -> Mapping[str, Element]:
    parts = {}
    for child in parent:
        if (name := local_name(child)) not in (*required, optional) or name in parts:
            raise invalid_element(child, "is not expected here")
        parts[name] = child
    for name in required:
        if name not in parts:
            raise invalid_element(parent, f"needs a {name}")
    return parts


def _named(call: SoapCall) -> str:
    reference = _parts(call.request, _IDENTIFIER)[_IDENTIFIER]
    if not (text := reference.findtext("{*}ReferenceParameters/{*}ReservationId")):
        raise invalid_element(reference, "needs ReferenceParameters with a ReservationId")
    return text.strip()


def _add_reference(parent: Element, name: str, address: str, tag: str, value: object) -> None:
    reference = add_element(parent, f"{{{ARES}}}{name}")
    add_element(reference, f"{{{_WSA}}}Address", address)
    add_element(add_element(reference, f"{{{_WSA}}}ReferenceParameters"), tag, value)


def _add_identifier(call: SoapCall, reservation: Reservation) -> None:
    tag = f"{{{ARES}}}ReservationId"
    _add_reference(call.response, _IDENTIFIER, call.url + _PATH, tag, reservation.id)


def _add_status(call: SoapCall, reservation: Reservation) -> None:
    def own(parent: Element, name: str, content: object = None, **attributes: str) -> Element:
        return add_element(parent, f"{{{ARES}}}{name}", content, **attributes)

    status = own(call.response, "ReservationStatus", state=reservation.state.value)
    if reservation.reason:
        own(status, "Reason", reservation.reason)
    if reservation.hosts and not reservation.state.is_over:
        booked = own(status, "ReservedResources")
        own(booked, "NativeId", reservation.native_id)
        own(booked, "SlotsCount", reservation.slots)
        for host in reservation.hosts:
            own(booked, "HostName", host)
    for job in reservation.jobs or ():
        address = f"{call.url}/bes/activities/{job}"
        _add_reference(status, "ActivityIdentifier", address, "{urn:besgate:bes:1}Id", job)


def _wsdl(base_url: str) -> bytes:
    template = (_HERE / "ares.wsdl").read_text()
    return template.replace("{service}", escape(base_url, {'"': "&quot;"})).encode()


def port(reservations: ReservationOperations) -> SoapPort:
    async def create(call: SoapCall) -> None:
        parts = _parts(call.request, "ReservationDocument", optional="IdempotencyKey")
        definition = _parts(parts["ReservationDocument"], ardl.ROOT)[ardl.ROOT]
        key = (parts["IdempotencyKey"].text or "").strip() if "IdempotencyKey" in parts else None
        with ardl.naming_elements():
            reservation = await reservations.create(call.caller, ardl.read(definition, key))
        _add_identifier(call, reservation)
        _add_status(call, reservation)

    async def get_document(call: SoapCall) -> None:
        reservation = await reservations.status(call.caller, _named(call))
        add_element(call.response, f"{{{ARES}}}ReservationDocument").append(ardl.write(reservation))

    async def get_status(call: SoapCall) -> None:
        _add_status(call, await reservations.status(call.caller, _named(call)))

    async def get_active(call: SoapCall) -> None:
        _parts(call.request)
        for reservation in reservations.visible_to(call.caller):
            if not reservation.state.is_over:
                _add_identifier(call, reservation)

    async def cancel(call: SoapCall) -> None:
        _add_status(call, await reservations.cancel(call.caller, _named(call)))

    operations = [
        SoapOperation(
            namespace=ARES, name=name, action_prefix=ARES, handler=handler, permission=needed
        )
        for name, handler, needed in (
            ("CreateReservation", create, Permission.SUBMIT),
            ("GetReservationDocument", get_document, Permission.READ),
            ("GetReservationStatus", get_status, Permission.READ),
            ("GetActiveReservations", get_active, Permission.READ),
            ("CancelReservation", cancel, Permission.CONTROL),
        )
    ]
    schemas = [_HERE / "ares.xsd", _HERE / "ardl.xsd"]
    return SoapPort(path=_PATH, operations=operations, wsdl=_wsdl, schemas=schemas)
