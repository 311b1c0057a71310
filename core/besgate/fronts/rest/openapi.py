"""The OpenAPI document, derived from the operations and the attrs classes that they name."""

import enum
import inspect
import json
import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from http import HTTPStatus
from types import UnionType
from typing import Any

import attrs
from attrs import field, frozen

from besgate.client import tar
from besgate.fronts.problems import PROBLEM
from besgate.fronts.rest.parameters import BYTES, RANGE
from besgate.hookspecs import FilterTerm, Parameter, Reply, RestCall, RestOperation
from besgate.hookspecs.operations import API
from besgate.model import Job, codec
from besgate.model.checks import doc
from besgate.model.codec import Unit
from besgate.model.errors import PROBLEM_TYPE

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
# Logging in reads it, so no operation declares it.
_ON_BEHALF_OF = Parameter(
    "Besgate-On-Behalf-Of",
    "header",
    "Only from a portal: the user for whom it acts, who has jobs and limits of their own.",
    {"type": "string"},
    str,
)


@frozen(kw_only=True)
class Problem:
    """Why a request failed (RFC 9457)."""

    type: str = field(metadata=doc(f"For programs: {PROBLEM_TYPE}unknown-job, for example."))
    title: str
    status: int
    detail: str = field(metadata=doc("For people; complete by itself."))
    names: tuple[str, ...] = field(default=(), metadata=doc("The fields or elements at fault."))


def operation(
    described: Sequence[RestOperation], terms: Sequence[FilterTerm], version: str
) -> RestOperation:
    async def get_openapi(call: RestCall) -> Reply:
        return Reply(json.dumps(codec.dump(document(described, terms, version, call.url))))

    return RestOperation("openapi.json", get_openapi, None)


def document(
    described: Iterable[RestOperation], terms: Sequence[FilterTerm], version: str, base_url: str
) -> _Schema:
    components = _Components()
    paths: dict[str, _Schema] = {}
    for endpoint in (each for each in described if each.full_path.startswith(f"{API}/")):
        operations = paths.setdefault(endpoint.full_path, {})
        operations[endpoint.method.lower()] = operation = _operation(endpoint, components)
        operation["parameters"] += (_term(t) for t in terms if isinstance(t, endpoint.terms or ()))
    schemes = {name: {"type": "http", "scheme": name} for name in ("bearer", "basic")}
    return {
        "openapi": "3.1.0",
        "info": {"title": "besgate", "version": version},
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


def _operation(endpoint: RestOperation, components: "_Components") -> _Schema:
    kind = typing.get_type_hints(endpoint.handler).get("return", Reply)
    reply = components.of(kind) if attrs.has(kind) and kind is not Reply else {"type": "string"}
    if endpoint.media_type == "text/event-stream":
        reply = {}  # tools take it for the schema of each event
    elif endpoint.media_type in (BYTES, tar.MEDIA_TYPE):
        reply = _BINARY
    success = {endpoint.media_type: {"schema": reply}}
    responses = {str(endpoint.status): {"description": "Success", "content": success}}
    if RANGE in endpoint.parameters:
        responses[str(HTTPStatus.PARTIAL_CONTENT)] = {"description": "A range", "content": success}
    declared = {each.name for each in endpoint.parameters if each.place == "path"}
    names = (name for name in re.findall(r"\{(\w+)\}", endpoint.path) if name not in declared)
    parameters = [*(Parameter(name, "path", "Which one.") for name in names), *endpoint.parameters]
    parameters += [_ON_BEHALF_OF] if endpoint.permission else []
    problem = {PROBLEM: {"schema": components.of(Problem)}}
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
    if not endpoint.permission:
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

    def _field(self, member: "attrs.Attribute[Any]") -> _Schema:
        """One that takes `Any`, to check the value itself, says in `accepts` what will pass."""
        return self.of(member.metadata.get("accepts", member.type), member.metadata.get("doc", ""))
