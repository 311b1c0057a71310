"""The endpoints that take filter terms."""

from typing import Any, Literal

from attrs import field, frozen

from besgate.fronts.rest.endpoint import Call, Endpoint, Parameter, choice, number
from besgate.hookspecs import JobTerm, NodeTerm, ReportTerm
from besgate.model import InvalidRequest, JobInfo, Node, UsageTotal
from besgate.model.checks import MAX_NUMBER, doc
from besgate.service.jobs.queries import Query

_SHOWN_OF_A_NODE = (
    *("backend", "online", "cpus", "memory", "disk", "gpus", "queues"),
    *("operating_system", "operating_system_version", "architecture"),
)


@frozen
class JobList:
    """A page of jobs, newest first."""

    jobs: tuple[JobInfo, ...]
    next: int | None = field(metadata=doc("The `before` of the next page; null on the last."))


@frozen
class NodeList:
    """The nodes of every backend."""

    nodes: tuple[Node, ...]


@frozen
class UsageList:
    """Sums, by name."""

    totals: tuple[UsageTotal, ...]


@frozen
class Report:
    """What a report term gives."""

    records: tuple[Any, ...]


def list_jobs(call: Call, query: Query, limit: int, before: int | None) -> JobList:
    """List your jobs. An administrator gets everyone's."""
    jobs = call.service.queries.page(query, before, limit + 1)
    return JobList(tuple(jobs[:limit]), jobs[limit - 1].id if len(jobs) > limit else None)


def list_nodes(call: Call, query: Query) -> NodeList:
    """List the compute nodes, as they were last read."""
    return NodeList(tuple(call.service.queries.nodes(query, _SHOWN_OF_A_NODE)))


def get_usage(call: Call, query: Query, by: Literal["owner", "project"]) -> UsageList:
    """Sum what your jobs used. An administrator gets everyone's."""
    return UsageList(tuple(call.service.queries.totals(query, by)))


def get_report(call: Call, query: Query, term: str, value: str) -> Report:
    """Get a report, such as `node_status` or `usage_record_format`."""
    queries = call.service.queries
    if not isinstance(report := queries.term(term), ReportTerm):
        raise InvalidRequest(f"{report.name} is not a report, but a parameter", [report.name])
    return Report(tuple(queries.records(query, report, value)))


_LIMIT = number("limit", "The most jobs in a page.", 1, 10_000, 100)
_BEFORE = number("before", "Only jobs with a lower id.", 0, MAX_NUMBER, None)
_BY = choice("by", "query", "What to sum by.", ("owner", "project"))
_TERM = Parameter("term", "path", "The report's name.", {"type": "string"}, str)
_VALUE = Parameter("value", "query", "The term's value.", {"type": "string", "default": ""}, str)

ENDPOINTS = (
    Endpoint("GET", "/jobs", list_jobs, (_LIMIT, _BEFORE), terms=JobTerm),
    Endpoint("GET", "/nodes", list_nodes, terms=NodeTerm),
    Endpoint("GET", "/usage", get_usage, (_BY,), terms=JobTerm),
    Endpoint("GET", "/reports/{term}", get_report, (_TERM, _VALUE), terms=JobTerm),
)
