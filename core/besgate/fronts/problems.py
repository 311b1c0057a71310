"""How a failure is told in HTTP: its status, its headers and its problem document."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from http import HTTPStatus

import attrs

from besgate.hookspecs import Reply
from besgate.hookspecs.operations import API
from besgate.model import BesgateError, OverLimit
from besgate.model.status import refusal_of

log = logging.getLogger(__name__)

PROBLEM = "application/problem+json"
_STATUSES = {
    "invalid-request": HTTPStatus.BAD_REQUEST,
    "not-authenticated": HTTPStatus.UNAUTHORIZED,
    "not-authorized": HTTPStatus.FORBIDDEN,
    "unknown-job": HTTPStatus.NOT_FOUND,
    "unknown-file": HTTPStatus.NOT_FOUND,
    "file-error": HTTPStatus.CONFLICT,
    "wrong-state": HTTPStatus.CONFLICT,
    "key-conflict": HTTPStatus.CONFLICT,
    "too-large": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "unsupported-feature": HTTPStatus.UNPROCESSABLE_ENTITY,
    "over-limit": HTTPStatus.TOO_MANY_REQUESTS,
    "not-accepting": HTTPStatus.SERVICE_UNAVAILABLE,
    "service-unavailable": HTTPStatus.SERVICE_UNAVAILABLE,
}
_CHALLENGE = {"www-authenticate": 'Basic realm="besgate", Bearer realm="besgate"'}
_NOTHING = f"there is nothing at this path; see {API}/openapi.json for REST, /bes?wsdl for SOAP"


def problem(
    status: HTTPStatus, detail: str, headers: Mapping[str, str] | None = None, **more: object
) -> Reply:
    """As RFC 9457 has it."""
    plain = {"type": "about:blank", "title": status.phrase, "status": status.value, "names": ()}
    text = json.dumps(plain | {"detail": detail} | more)
    return Reply(text, status, {"content-type": PROBLEM, **(headers or {})})


def expected(error: Exception, job: int | None = None) -> BesgateError:
    """The error for the client. One that we did not foresee is logged, and its text withheld."""
    if isinstance(error, BesgateError):
        return error
    log.error("a request failed", exc_info=error, extra={"job": job})
    return BesgateError("the service failed unexpectedly; its log has the cause")


def problem_of(error: BesgateError) -> Reply:
    codes = (getattr(kind, "code", "") for kind in type(error).__mro__)
    status = next(filter(None, map(_STATUSES.get, codes)), HTTPStatus.INTERNAL_SERVER_ERROR)
    headers = _CHALLENGE if status is HTTPStatus.UNAUTHORIZED else retry_after(error)
    title = error.code.replace("-", " ").capitalize()
    return problem(status, headers=headers, title=title, **attrs.asdict(refusal_of(error)))


def no_operation(method: str, allowed: Sequence[str]) -> Reply:
    """For a path at which only the `allowed` methods, if any, have an operation."""
    if not (methods := ", ".join(allowed)):
        return problem(HTTPStatus.NOT_FOUND, _NOTHING)
    detail = f"this path takes {methods}, not {method}"
    return problem(HTTPStatus.METHOD_NOT_ALLOWED, detail, {"allow": methods})


def retry_after(error: BesgateError) -> dict[str, str]:
    return (
        {"retry-after": str(math.ceil(error.retry_after))} if isinstance(error, OverLimit) else {}
    )
