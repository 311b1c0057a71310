"""The BES faults, defined once for every port, for whole requests and for single activities."""

from http import HTTPStatus

from besgate.fronts.soap.activities import status
from besgate.fronts.soap.envelope import NotUnderstood, VersionMismatch
from besgate.fronts.soap.markup import escaped, leaf, written
from besgate.fronts.soap.names import SOAP11, Namespace
from besgate.hookspecs import SoapFault
from besgate.model import (
    BesgateError,
    InvalidRequest,
    JobInfo,
    NotAccepting,
    NotAuthenticated,
    NotAuthorized,
    UnknownFile,
    UnknownJob,
    UnsupportedFeature,
)

_CODES_IN_SOAP12 = {"Client": "Sender", "Server": "Receiver"}


class StateFault(BesgateError):
    """One of the two faults that carry an activity's status."""

    def __init__(self, name: str, message: str, job: JobInfo, substates: str) -> None:
        super().__init__(message)
        self.name, self.job, self.substates = name, job, substates


def request_fault(soap: Namespace, error: BesgateError) -> tuple[str, HTTPStatus]:
    """The fault of a whole request, and the HTTP status that goes with it."""
    if soap is SOAP11:  # on any other status, BES++ drops the faultstring
        return fault(error, "soap"), HTTPStatus.INTERNAL_SERVER_ERROR
    code = _code(error)
    text = (
        f"<env:Fault><env:Code><env:Value>env:{_CODES_IN_SOAP12.get(code, code)}</env:Value>"
        f'</env:Code><env:Reason><env:Text xml:lang="en">{escaped(str(error))}</env:Text>'
        f"</env:Reason>{_detail('env:Detail', error)}</env:Fault>"
    )
    return text, HTTPStatus.BAD_REQUEST if code == "Client" else HTTPStatus.INTERNAL_SERVER_ERROR


def fault(error: BesgateError, prefix: str = "bes") -> str:
    """In SOAP 1.1's form, which is also that of a single activity's."""
    return (
        f"<{prefix}:Fault><faultcode>soap:{_code(error)}</faultcode>"
        f"{leaf('faultstring', error)}{_detail('detail', error)}</{prefix}:Fault>"
    )


def _code(error: BesgateError) -> str:
    match error:
        case VersionMismatch():
            return "VersionMismatch"
        case NotUnderstood():
            return "MustUnderstand"
        case InvalidRequest() | UnsupportedFeature() | UnknownJob() | StateFault():
            return "Client"
        case NotAuthenticated() | NotAuthorized() | UnknownFile():
            return "Client"
    return "Server"


def _detail(holder: str, error: BesgateError) -> str:
    message = leaf("bes:Message", error)
    match error:
        case NotAuthenticated() | NotAuthorized():
            name, content = "NotAuthorizedFault", ""
        case NotAccepting():
            name, content = "NotAcceptingNewActivitiesFault", ""
        case UnsupportedFeature():
            name, content = "UnsupportedFeatureFault", _names("bes:Feature", error)
        case SoapFault():
            return f"<{holder}>{written(error.detail)}</{holder}>"
        case InvalidRequest():
            name = "InvalidRequestMessageFault"
            content = _names("bes:InvalidElement", error) + message
        case UnknownJob():
            name, content = "UnknownActivityIdentifierFault", message
        case StateFault():
            name, content = error.name, status(error.job, error.substates) + message
        case _:  # BES has no element for it
            return ""
    return f"<{holder}><bes:{name}>{content}</bes:{name}></{holder}>"


def _names(element: str, error: BesgateError) -> str:
    return "".join(leaf(element, name) for name in error.names)
