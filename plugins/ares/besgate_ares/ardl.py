"""ARDL to a request, and a reservation to ARDL. Elements are read by their local names."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from lxml import etree

from besgate.hookspecs import Element, add_element, invalid_element, parse_text, parse_xml
from besgate.model import InvalidRequest, UnsupportedFeature
from besgate_ares.values import Reservation, ReservationRequest

ARES = "urn:besgate:ares:1"
ARDL = "urn:besgate:ardl:1"
ROOT = "ReservationDefinition"

# The children of each element that has any, and the request's field for each of the others.
_CHILDREN = {
    ROOT: ("ReservationDescription",),
    "ReservationDescription": ("ReservationIdentification", "TimeWindow", "Resources"),
    "ReservationIdentification": ("ReservationName",),
    "TimeWindow": ("StartTime", "EndTime"),
    "Resources": ("ReservedSlotsCount", "UserName", "Backend", "QueueName"),
}
_FIELDS = {
    "ReservationName": "name",
    "StartTime": "start",
    "EndTime": "end",
    "ReservedSlotsCount": "slots",
    "UserName": "users",
    "Backend": "backend",
    "QueueName": "queue",
}
_ELEMENTS = {name: element for element, name in _FIELDS.items()} | {"key": "IdempotencyKey"}


def local_name(element: Element) -> str:
    return etree.QName(element).localname


def parse(text: str) -> Element:
    """The example in the specification uses the prefix `ardl`, and does not declare it."""
    text = re.sub(r"\A\ufeff?\s*<\?xml[^>]*\?>", "", text)  # it is decoded already
    text = re.sub(rf"\A\s*<ardl:{ROOT}(?=\s*>)", rf'\g<0> xmlns:ardl="{ARDL}"', text)
    return parse_xml(text.encode(errors="surrogatepass"))


def read(definition: Element, key: str | None) -> ReservationRequest:
    if local_name(definition) != ROOT:
        raise invalid_element(definition, f"is not an ARDL {ROOT}")
    values: dict[str, Any] = {}
    for leaf in _leaves(definition):
        name = _FIELDS[local_name(leaf)]
        value = _value(name, leaf)
        values[name] = (*values.get(name, ()), value) if name == "users" else value
    if "end" not in values:
        raise invalid_element(definition, "needs a TimeWindow with an EndTime")
    return ReservationRequest(**values, key=key)


def _leaves(parent: Element) -> Iterator[Element]:
    if any(text and text.strip() for text in (parent.text, *(child.tail for child in parent))):
        raise invalid_element(parent, "holds text where only elements belong")
    seen = set()
    for child in parent:
        if (name := local_name(child)) not in _CHILDREN[local_name(parent)]:
            place = f"on line {child.sourceline}, in {local_name(parent)}"
            raise UnsupportedFeature(f"not supported: {name} {place}", [name])
        if name in seen and name != "UserName":
            raise invalid_element(child, "is given twice")
        seen.add(name)
        yield from _leaves(child) if name in _CHILDREN else [child]


def _value(name: str, leaf: Element) -> object:
    text = parse_text(leaf)
    if name == "slots":
        if not re.fullmatch(r"[+-]?[0-9]{1,18}", text):
            raise invalid_element(leaf, f"needs a whole number, not {text!r:.60}")
        return int(text)
    try:
        return datetime.fromisoformat(text) if name in ("start", "end") else text
    except ValueError:
        raise invalid_element(
            leaf, f"needs a time, as 2030-03-21T11:00:00+01:00: {text!r:.60}"
        ) from None


@contextlib.contextmanager
def naming_elements() -> Iterator[None]:
    """Makes a refusal name ARDL's elements, in place of the request's fields."""
    try:
        yield
    except (InvalidRequest, UnsupportedFeature) as error:
        field, _, rest = (message := str(error)).partition(" ")
        if field in _ELEMENTS and field in error.names:
            message = f"{_ELEMENTS[field]} {rest}"
        raise type(error)(message, [_ELEMENTS.get(name, name) for name in error.names]) from None


def write(reservation: Reservation) -> Element:
    root = etree.Element(f"{{{ARDL}}}{ROOT}", nsmap={"ardl": ARDL})
    _fill(root, {element: getattr(reservation, name) for element, name in _FIELDS.items()})
    return root


def _fill(parent: Element, values: Mapping[str, object]) -> None:
    for name in _CHILDREN[local_name(parent)]:
        tag, value = f"{{{ARDL}}}{name}", values.get(name)
        if name in _CHILDREN:
            _fill(add_element(parent, tag), values)
        for each in filter(None, value if isinstance(value, tuple) else [value]):
            add_element(parent, tag, each.isoformat() if isinstance(each, datetime) else each)
