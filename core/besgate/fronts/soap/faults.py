"""The BES faults, defined once for every port, for whole requests and for single activities."""

from http import HTTPStatus

from besgate.fronts.soap.activities import add_status
from besgate.fronts.soap.envelope import NotUnderstood, VersionMismatch
from besgate.fronts.soap.names import BES, SOAP11, SOAP12, Namespace
from besgate.hookspecs import SoapFault
from besgate.jsdl.xml import Element, add, split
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
from besgate.model.checks import printable

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_CODES_IN_SOAP12 = {"Client": "Sender", "Server": "Receiver"}


class StateFault(BesgateError):
    """One of the two faults that carry an activity's status."""

    def __init__(self, tag: str, message: str, job: JobInfo, substates: str) -> None:
        super().__init__(message)
        self.tag, self.job, self.substates = tag, job, substates


def add_fault(body: Element, soap: Namespace, error: BesgateError) -> HTTPStatus:
    """The fault of a whole request, and the HTTP status that goes with it."""
    fault, code = add(body, soap.Fault), _code(error)
    if soap is SOAP11:
        _fill(fault, error)
        return HTTPStatus.INTERNAL_SERVER_ERROR  # on any other, BES++ drops the faultstring
    add(add(fault, SOAP12.Code), SOAP12.Value, f"env:{_CODES_IN_SOAP12.get(code, code)}")
    add(add(fault, SOAP12.Reason), SOAP12.Text, printable(str(error))).set(_XML_LANG, "en")
    _add_detail(fault, SOAP12.Detail, error)
    return HTTPStatus.BAD_REQUEST if code == "Client" else HTTPStatus.INTERNAL_SERVER_ERROR


def add_activity_fault(response: Element, error: BesgateError) -> None:
    _fill(add(response, Namespace(split(response)[0]).Fault), error)


def _fill(fault: Element, error: BesgateError) -> None:
    add(fault, "faultcode", f"soap:{_code(error)}")
    add(fault, "faultstring", printable(str(error)))
    _add_detail(fault, "detail", error)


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


def _add_detail(fault: Element, tag: str, error: BesgateError) -> None:
    detail, message = add(fault, tag), printable(str(error))
    names = [printable(name) for name in error.names]
    match error:
        case NotAuthenticated() | NotAuthorized():
            add(detail, BES.NotAuthorizedFault)
        case NotAccepting():
            add(detail, BES.NotAcceptingNewActivitiesFault)
        case UnsupportedFeature():
            content = add(detail, BES.UnsupportedFeatureFault)
            for name in names:
                add(content, BES.Feature, name)
        case SoapFault():
            detail.append(error.detail)
        case InvalidRequest():
            content = add(detail, BES.InvalidRequestMessageFault)
            for name in names:
                add(content, BES.InvalidElement, name)
            add(content, BES.Message, message)
        case UnknownJob():
            add(add(detail, BES.UnknownActivityIdentifierFault), BES.Message, message)
        case StateFault():
            content = add(detail, error.tag)
            add_status(content, error.job, error.substates)
            add(content, BES.Message, message)
        case _:  # BES has no element for it
            fault.remove(detail)
