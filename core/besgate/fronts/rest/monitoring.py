"""The paths that monitors and load balancers ask."""

from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from besgate.fronts.rest import problems
from besgate.http import requests as web
from besgate.model import ServiceUnavailable
from besgate.service.service import Service

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def routes(service: Service) -> list[Route]:
    handlers = {"/healthz": _health, "/readyz": _readiness, "/metrics": _metrics}
    return [Route(path, partial(handler, service)) for path, handler in handlers.items()]


async def _health(service: Service, _: Request) -> Response:
    if not service.healthy:
        return problems.from_error(ServiceUnavailable("the engine is not running"))
    return JSONResponse({"status": "ok"})


async def _readiness(service: Service, _: Request) -> Response:
    """In an outage the service still accepts jobs and answers, so it must get requests.

    It needs no credential, and so names no backend and repeats no message.
    """
    findings = await service.health.examine()
    if failing := [name for name, passes in findings.own.items() if not passes]:
        return JSONResponse({"status": "not_ready", "failing": failing}, 503)
    status = "ready" if all(findings.schedulers.values()) else "scheduler_outage"
    if findings.reading and any(b.awaiting_directory for b in findings.reading.backends.values()):
        status = "file_system_outage"
    return JSONResponse({"status": status, "failing": []})


async def _metrics(service: Service, request: Request) -> Response:
    try:
        async with web.caller(service, request, for_metrics=True) as caller:
            return Response(await service.metrics(caller), media_type=_PROMETHEUS_TEXT)
    except Exception as error:
        return problems.from_error(web.expected(error))
