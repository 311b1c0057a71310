"""The plugins' operations, as endpoints."""

from functools import partial, wraps

from besgate.fronts.rest.endpoint import Call, Endpoint, Parameter
from besgate.hookspecs import RestCall, RestOperation
from besgate.service.service import Service

_ID = Parameter("id", "path", "Which one.", {"type": "string"}, str, keyword="name")


def endpoints(service: Service) -> list[Endpoint]:
    operations = service.hooks.operations
    return [_endpoint(each) for each in operations if isinstance(each, RestOperation)]


def _endpoint(operation: RestOperation) -> Endpoint:
    @wraps(operation.handler)  # whose name, docstring and return type OpenAPI shows
    async def handler(call: Call, name: str | None = None) -> object:
        service, caller = call.service, call.caller
        caller.require(operation.permission, f"{operation.method.lower()} {operation.path}")
        body: object = await call.json(operation.body) if operation.body else None
        return await operation.handler(
            RestCall(
                caller=caller.info(),
                id=name,
                body=body,
                job=partial(service.jobs.get, caller),
                feeder_files=partial(service.files.of_feeder, caller),
            )
        )

    path, parameters = f"/{operation.path}", (_ID,) if "{id}" in operation.path else ()
    return Endpoint(operation.method, path, handler, parameters, body=operation.body)
