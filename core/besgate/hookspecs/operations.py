"""What a plugin can add to the REST and SOAP fronts."""

from collections.abc import Awaitable, Callable

from attrs import frozen

from besgate.jsdl.xml import Element
from besgate.model import InvalidRequest, Permission


@frozen
class RestOperation:
    """`GET /api/v1/NAME`."""

    name: str
    handler: Callable[[], object]
    """Returns an attrs value. Its name, docstring and return type go into the OpenAPI document."""
    permission: Permission = Permission.READ
    """What a caller needs. Every role has READ, and only an administrator has MANAGE."""


@frozen(kw_only=True)
class SoapCall:
    """One request to a `SoapOperation`."""

    request: Element
    """The operation's element."""
    response: Element
    """The empty element to fill. Its name is the operation's, with `Response` after it."""
    factory_attributes: Callable[[bool, bool], Awaitable[Element]]
    """Gives the caller's FactoryResourceAttributesDocument: with the activities? the resources?"""


@frozen(kw_only=True)
class SoapOperation:
    """An operation at the factory's address."""

    namespace: str
    name: str
    actions: str
    """The WS-Addressing action of each message is this, a slash, and the message's name."""
    handler: Callable[[SoapCall], Awaitable[None]]
    permission: Permission = Permission.READ


class SoapFault(InvalidRequest):
    """Raise `SoapFault(message, detail)` for a fault whose detail element is not one of BES's."""

    code = "soap-fault"

    def __init__(self, message: str, detail: Element) -> None:
        super().__init__(message)
        self.detail = detail
