"""Errors as RFC 9457 problem documents."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from attrs import field, frozen
from starlette.responses import Response

from besgate.http import requests as web
from besgate.model import (
    BesgateError,
    FileError,
    InvalidRequest,
    KeyConflict,
    NotAccepting,
    NotAuthenticated,
    NotAuthorized,
    OverLimit,
    ServiceUnavailable,
    TooLarge,
    UnknownFile,
    UnknownJob,
    UnsupportedFeature,
    WrongState,
    codec,
)
from besgate.model.checks import doc
from besgate.model.errors import PROBLEM_TYPE
from besgate.model.status import refusal_of

MEDIA_TYPE = "application/problem+json"

_STATUSES: dict[type[BesgateError], HTTPStatus] = {
    InvalidRequest: HTTPStatus.BAD_REQUEST,
    NotAuthenticated: HTTPStatus.UNAUTHORIZED,
    NotAuthorized: HTTPStatus.FORBIDDEN,
    UnknownJob: HTTPStatus.NOT_FOUND,
    UnknownFile: HTTPStatus.NOT_FOUND,
    FileError: HTTPStatus.CONFLICT,
    WrongState: HTTPStatus.CONFLICT,
    KeyConflict: HTTPStatus.CONFLICT,
    TooLarge: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    UnsupportedFeature: HTTPStatus.UNPROCESSABLE_ENTITY,
    OverLimit: HTTPStatus.TOO_MANY_REQUESTS,
    NotAccepting: HTTPStatus.SERVICE_UNAVAILABLE,
    ServiceUnavailable: HTTPStatus.SERVICE_UNAVAILABLE,
    BesgateError: HTTPStatus.INTERNAL_SERVER_ERROR,
}
_CHALLENGE = {"www-authenticate": 'Basic realm="besgate", Bearer realm="besgate"'}


@frozen(kw_only=True)
class Problem:
    """Why a request failed (RFC 9457)."""

    type: str = field(metadata=doc(f"For programs: {PROBLEM_TYPE}unknown-job, for example."))
    title: str
    status: int
    detail: str = field(metadata=doc("For people; complete by itself."))
    names: tuple[str, ...] = field(default=(), metadata=doc("The fields or elements at fault."))

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return Response(json.dumps(codec.dump(self)), self.status, headers, MEDIA_TYPE)


def from_error(error: BesgateError) -> Response:
    status = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    refusal = refusal_of(error)
    problem = Problem(
        type=refusal.type,
        title=error.code.replace("-", " ").capitalize(),
        status=status.value,
        detail=refusal.detail,
        names=refusal.names,
    )
    return problem.response(
        _CHALLENGE if status is HTTPStatus.UNAUTHORIZED else web.error_headers(error)
    )


def from_status(
    status: HTTPStatus, detail: str, headers: Mapping[str, str] | None = None
) -> Response:
    problem = Problem(type="about:blank", title=status.phrase, status=status.value, detail=detail)
    return problem.response(headers)
