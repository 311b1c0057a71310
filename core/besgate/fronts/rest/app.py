"""The REST routes: authenticate, parse, call the endpoint, and write its answer or its problem."""

import inspect
import json
from collections.abc import Mapping, Sequence
from functools import partial
from http import HTTPStatus

from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from besgate.fronts.rest import monitoring, openapi, plugged_in, problems
from besgate.fronts.rest.api import ENDPOINTS, PREFIX
from besgate.fronts.rest.endpoint import Call, Endpoint
from besgate.http import requests as web
from besgate.model import ConfigError, codec
from besgate.service.jobs.reading import parse_job_id
from besgate.service.service import Service

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


class _AnyPath(PathConvertor):
    regex = "(?s:.*)"  # a file's name can have a line end


register_url_convertor("besgate_path", _AnyPath())


def routes(service: Service) -> list[Route]:
    """The last of them answers every path that is left."""
    by_path: dict[str, dict[str, Endpoint]] = {}
    every = [*ENDPOINTS, *plugged_in.endpoints(service)]
    for endpoint in every:
        if endpoint.method in by_path.get(endpoint.path, ()):
            raise ConfigError(f"a plugin's operation has the path {endpoint.path}, which is taken")
        by_path.setdefault(endpoint.path, {})[endpoint.method] = endpoint
    return [
        *(
            Route(
                PREFIX + path.replace("{path}", "{path:besgate_path}"),
                partial(_serve, service, endpoints),
                methods=_METHODS,
            )
            for path, endpoints in by_path.items()
        ),
        Route(f"{PREFIX}/openapi.json", partial(_openapi, service, every)),
        *monitoring.routes(service),
        Route("/{path:besgate_path}", _not_found, methods=_METHODS),
    ]


def _json(value: object, status: int = 200) -> Response:
    return Response(json.dumps(codec.dump(value)), status, media_type="application/json")


async def _serve(service: Service, endpoints: Mapping[str, Endpoint], request: Request) -> Response:
    if (endpoint := endpoints.get(request.method)) is None:
        allowed = ", ".join(endpoints)
        detail = f"this path takes {allowed}, not {request.method}"
        return problems.from_status(HTTPStatus.METHOD_NOT_ALLOWED, detail, {"allow": allowed})
    try:
        if endpoint.anonymous:
            return _json(await endpoint.handler(service))
        async with web.caller(service, request, is_control=endpoint.is_control) as caller:
            call = Call(service, caller, request)
            handle = partial(endpoint.handler, call, **endpoint.arguments(call))
            if not inspect.iscoroutinefunction(endpoint.handler):
                return await service.queries.off_loop(lambda: _json(handle()))
            reply = await handle()
    except Exception as error:
        names_a_job = endpoint.path.startswith("/jobs/{id}")
        job = parse_job_id(request.path_params["id"]) if names_a_job else None
        return problems.from_error(web.expected(error, job))
    if isinstance(reply, Response):
        # A job's output is anyone's text, which a browser must not take for a page of ours.
        reply.headers.setdefault("content-type", endpoint.media_type)
        reply.headers["x-content-type-options"] = "nosniff"
        return reply
    response = _json(reply, endpoint.status)
    if endpoint.status == HTTPStatus.CREATED:
        base = web.base_url(request, service.config.server)
        response.headers["location"] = f"{base}{PREFIX}{endpoint.path}/{reply.id}"
    return response


async def _openapi(service: Service, endpoints: Sequence[Endpoint], request: Request) -> Response:
    base = web.base_url(request, service.config.server)
    return _json(openapi.document(endpoints, PREFIX, base, service))


async def _not_found(_: Request) -> Response:
    detail = (
        f"there is nothing at this path; see {PREFIX}/openapi.json for REST, /bes?wsdl for SOAP"
    )
    return problems.from_status(HTTPStatus.NOT_FOUND, detail)
