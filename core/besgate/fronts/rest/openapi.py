"""The OpenAPI document, derived from the endpoints and the attrs classes that they name."""

import enum
import inspect
import typing
from collections.abc import Iterable, Mapping
from datetime import datetime
from http import HTTPStatus
from types import UnionType
from typing import Any

import attrs

from besgate.fronts.rest import problems
from besgate.fronts.rest.endpoint import BYTES, RANGE, Endpoint, Parameter
from besgate.hookspecs import FilterTerm
from besgate.model import Job, codec
from besgate.model.codec import Unit
from besgate.service.service import Service

_Schema = dict[str, Any]

_SCALARS: dict[type, _Schema] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    datetime: {"type": "string", "format": "date-time"},
}
_UNITS = {
    Unit.SECONDS: "Seconds, or in a request a string such as `1h30m`.",
    Unit.BYTES: "Bytes, or in a request a string such as `4G`.",
}
_BINARY = {"type": "string", "format": "binary"}
# The gate reads it, so no endpoint declares it.
_ON_BEHALF_OF = Parameter(
    "Besgate-On-Behalf-Of",
    "header",
    "Only from a portal: the user for whom it acts, who has jobs and limits of their own.",
    {"type": "string"},
    str,
)


def document(
    endpoints: Iterable[Endpoint], prefix: str, base_url: str, service: Service
) -> _Schema:
    components = _Components()
    paths: dict[str, _Schema] = {}
    for endpoint in endpoints:
        operations = paths.setdefault(prefix + endpoint.path, {})
        operations[endpoint.method.lower()] = operation = _operation(endpoint, components)
        operation["parameters"] += map(_term, endpoint.offered_terms(service))
    schemes = {name: {"type": "http", "scheme": name} for name in ("bearer", "basic")}
    return {
        "openapi": "3.1.0",
        "info": {"title": "besgate", "version": service.version},
        "servers": [{"url": base_url}],
        "security": [{name: []} for name in schemes],
        "paths": paths,
        "components": {"schemas": components.schemas, "securitySchemes": schemes},
    }


def _term(term: FilterTerm) -> _Schema:
    return {
        "name": term.key,
        "in": "query",
        "description": (inspect.getdoc(term) or "").partition("\n")[0],
        "schema": {"type": "array", "items": {"type": "string"}},
    }


def _operation(endpoint: Endpoint, components: "_Components") -> _Schema:
    reply = components.of(endpoint.reply) if attrs.has(endpoint.reply) else {"type": "string"}
    if endpoint.media_type == "text/event-stream":
        reply = {}  # tools take it for the schema of each event
    elif endpoint.media_type == BYTES:
        reply = _BINARY
    success = {endpoint.media_type: {"schema": reply}}
    responses = {str(endpoint.status): {"description": "Success", "content": success}}
    if RANGE in endpoint.parameters:
        responses[str(HTTPStatus.PARTIAL_CONTENT)] = {"description": "A range", "content": success}
    parameters = endpoint.parameters + (() if endpoint.anonymous else (_ON_BEHALF_OF,))
    problem = {problems.MEDIA_TYPE: {"schema": components.of(problems.Problem)}}
    operation = {
        "operationId": endpoint.handler.__name__,
        "summary": inspect.getdoc(endpoint.handler),
        "parameters": [
            {
                "name": parameter.name,
                "in": parameter.place,
                "required": parameter.place == "path",
                "description": parameter.description,
                "schema": parameter.schema,
            }
            for parameter in parameters
        ],
        "responses": responses | {"default": {"description": "Failure", "content": problem}},
    }
    if endpoint.anonymous:
        operation["security"] = []
    if endpoint.body is bytes:
        return operation | {"requestBody": {"content": {BYTES: {"schema": _BINARY}}}}
    if endpoint.body:
        content = {"application/json": {"schema": components.of(endpoint.body)}}
        if endpoint.body is Job:
            content["application/xml"] = {"schema": {"description": "A JSDL JobDefinition."}}
        is_needed = endpoint.body is Job or bool(
            components.schemas[endpoint.body.__name__]["required"]
        )
        return operation | {"requestBody": {"required": is_needed, "content": content}}
    return operation


class _Components:
    def __init__(self) -> None:
        self.schemas: dict[str, _Schema] = {}

    def of(self, annotation: Any, description: str = "") -> _Schema:
        bare, unit, optional = codec.unwrap(annotation)
        choices = [self._bare(bare)]
        choices += [{"type": "string"}] if unit else []
        choices += [{"type": "null"}] if optional else []
        schema = choices[0] if len(choices) == 1 else {"anyOf": choices}
        description = f"{description} {_UNITS[unit] if unit else ''}".strip()
        return schema | {"description": description} if description else schema

    def _bare(self, kind: Any) -> _Schema:
        origin, members = typing.get_origin(kind), typing.get_args(kind)
        if kind is Any:
            return {"description": "Any JSON value."}
        if origin is UnionType:
            return {"anyOf": [self.of(member) for member in members]}
        if origin is tuple:
            return {"type": "array", "items": self.of(members[0])}
        if origin is Mapping:
            return {"type": "object", "additionalProperties": self.of(members[1])}
        if issubclass(kind, enum.StrEnum):
            return {"type": "string", "enum": list(kind)}
        if not attrs.has(kind):
            return _SCALARS[kind]
        fields = attrs.fields(kind)
        self.schemas[kind.__name__] = {
            "type": "object",
            "description": inspect.getdoc(kind),
            "properties": {f.name: self._field(f) for f in fields},
            "required": [f.name for f in fields if f.default is attrs.NOTHING],
        }
        return {"$ref": f"#/components/schemas/{kind.__name__}"}

    def _field(self, field: "attrs.Attribute[Any]") -> _Schema:
        """One that takes `Any`, to check the value itself, says in `accepts` what will pass."""
        return self.of(field.metadata.get("accepts", field.type), field.metadata.get("doc", ""))
