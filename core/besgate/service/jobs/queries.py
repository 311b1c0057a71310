"""Filter terms at work: what a caller's terms select, among what the caller may see."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, TypeGuard

import attrs
from attrs import define, frozen

from besgate.config import Config
from besgate.hookspecs import Element, FilterTerm, JobTerm, NodeTerm, ReportTerm, Selection
from besgate.model import (
    Action,
    BesgateError,
    Between,
    Condition,
    ConfigError,
    Equals,
    HasKey,
    InvalidRequest,
    JobInfo,
    Node,
    NotAuthorized,
    Role,
    State,
    TooLarge,
    UnsupportedFeature,
    UsageTotal,
    codec,
)
from besgate.service.access.callers import Caller
from besgate.service.jobs.reading import explained
from besgate.service.session import Where
from besgate.store import Clauses, JobRecord, Scope, Search, Store

log = logging.getLogger(__name__)

MAX_VALUES = 5_000
MAX_RANGES = 100
MAX_REFERENCES = 400_000
MAX_REPORTED_JOBS = 10_000

_MAX_RUNNING = 1_000_000
_NAME_JOBS = ("owner", "account", "id", "parent")
_SHOWN_OF_A_NODE = (
    *("backend", "online", "cpus", "memory", "disk", "gpus", "queues"),
    *("operating_system", "operating_system_version", "architecture"),
)
_HINT = "narrow the filter, as with DateTimeRange or ActivityIdRange"


@frozen
class Query:
    """A caller's terms, checked."""

    visible: Clauses
    """What the caller may see."""
    clauses: Clauses
    """These include `visible`."""
    asked: Clauses
    """The terms' own."""
    views: Sequence[tuple[NodeTerm, str]]
    reports: Sequence[tuple[ReportTerm, str]]


@contextlib.contextmanager
def _naming(term: FilterTerm) -> Iterator[None]:
    try:
        yield
    except BesgateError:
        raise
    except (ValueError, OverflowError) as error:
        raise InvalidRequest(f"{term.name} is not valid: {error}", [term.name]) from None
    except TypeError as error:  # the term's own mistake, such as a condition on no field
        message = f"a plugin's filter term {term.name} failed: {error}"
        log.error("%s", message, exc_info=error)
        raise BesgateError(message, [term.name]) from None


class Queries:
    def __init__(
        self,
        config: Config,
        store: Store,
        terms: Sequence[FilterTerm],
        nodes: Callable[[], Sequence[Node]],
    ) -> None:
        self._config, self._store, self._search, self._nodes = config, store, store.search, nodes
        self.by_name = {name: term for term in terms for name in (term.name, term.key)}
        for name in set(config.jobs.disabled_terms) - self.by_name.keys():
            hint = codec.suggest(name, (term.name for term in terms))
            raise ConfigError(f"jobs.disabled_terms: there is no term {name!r}; {hint}")
        disabled = [self.by_name[name] for name in config.jobs.disabled_terms]
        self.terms = [term for term in terms if term not in disabled]

    def term(self, name: str) -> FilterTerm:
        """The term with that name, as in SOAP, or that key, as in REST."""
        if (term := self.by_name.get(name)) not in self.terms or term is None:
            hint = codec.suggest(name[:80], (term.name for term in self.terms))
            problem = "is disabled here" if term else f"is unknown; {hint}"
            raise UnsupportedFeature(f"the filter term {name!r:.80} {problem}", [name[:80]])
        return term

    def prepare(self, caller: Caller, where: Where) -> Query:
        values: list[tuple[FilterTerm, str]] = []
        for name, texts in where.items():
            if not (texts := [texts] if isinstance(texts, str) else texts):  # it would select all
                raise InvalidRequest(f"the filter term {name!r} has no values", [name])
            values += [(self.term(name), text) for text in texts]
        if len(values) > MAX_VALUES:
            raise TooLarge(f"the filter has {len(values):,} terms; the limit is {MAX_VALUES:,}")
        by_term: dict[FilterTerm, list[Condition]] = {}
        for term, value in values:
            if isinstance(term, JobTerm):
                with _naming(term):
                    asked = (_as_asked_by(caller, each) for each in term.conditions(value))
                    by_term.setdefault(term, []).extend(asked)
        owner = caller.visible_owner(self._config.jobs)
        for term, conditions in by_term.items():
            separate = not all(isinstance(condition, Equals) for condition in conditions)
            if separate and sum(given is term for given, _ in values) > MAX_RANGES:
                raise TooLarge(f"{term.name} is given over {MAX_RANGES} times", [term.name])
            if owner:
                _refuse_other_people(caller, term, conditions, self._search)
        reports = [(term, value) for term, value in values if isinstance(term, ReportTerm)]
        for term, count in Counter(term for term, _ in reports).items():
            if count > 1:
                raise InvalidRequest(f"{term.name} is given twice", [term.name])
        views = dict.fromkeys((term, value) for term, value in values if isinstance(term, NodeTerm))
        visible = [*_only("owner", owner), *_only("template_token", caller.template_token)]
        clauses = [self._one_job_for_each_id(clause, visible) for clause in by_term.values()]
        return Query(visible, [*clauses, *visible], [*by_term.values()], list(views), reports)

    def _one_job_for_each_id(self, clause: list[Condition], visible: Clauses) -> list[Condition]:
        """Schedulers' ids repeat, and look like ours. One means the newest job that has it, unless
        it has also been given as ours, and is the id of a job that the caller may see."""
        if not (native := {c.value for c in clause if _tests(c, "native_id")}):
            return clause
        found = self._search.native_ids([clause, *visible])
        ours = {c.value for c in clause if _tests(c, "id")} & found.keys()
        newest = {found[job_id]: job_id for job_id in sorted(found)}
        meant = (newest[text] for text in native - set(map(str, ours)) if text in newest)
        return [
            *(c for c in clause if not _tests(c, "native_id")),
            *(Equals("id", n) for n in meant),
        ]

    def page(self, query: Query, before: int | None, limit: int) -> list[JobInfo]:
        """Newest first."""
        older = [] if before is None else [[Between("id", None, before - 1)]]
        jobs = self._search.newest([*query.clauses, *older], limit)
        return [job.info() for job in explained(self._store, jobs)]

    def ids(self, query: Query, scope: Scope = Scope.LISTED) -> list[int]:
        """Oldest first."""
        ids = self._search.newest_ids(query.clauses, MAX_REFERENCES + 1, scope)
        if len(ids) > MAX_REFERENCES:
            raise TooLarge(
                f"over {MAX_REFERENCES:,} activities match, which is the limit; {_HINT}, or where "
                "they are only listed, turn ActivityReferences off with a BasicFilter"
            )
        return ids[::-1]

    def targets(self, query: Query, caller: Caller, action: Action, all_users: bool) -> list[int]:
        """The jobs that match, are the caller's to control, and are not past the action.

        A scheduler's id matches none. An administrator gets other users' jobs only by asking for
        all users, or by naming the users or the jobs.
        """
        if not query.asked or query.views or query.reports:
            raise InvalidRequest("name the jobs, or give filter terms that select jobs")
        if all_users and caller.role is not Role.ADMIN:
            raise NotAuthorized(f"only an administrator may {action} all users' jobs")
        asked = [[c for c in clause if not _tests(c, "native_id")] for clause in query.asked]
        names_them = any(all(_tests(c, *_NAME_JOBS) for c in clause) for clause in asked)
        own = _only(
            "owner",
            None if caller.role is Role.ADMIN and (all_users or names_them) else caller.name,
        )
        states = [Equals("state", s) for s in State if s.ended == (action is Action.PURGE)]
        scope = Scope.LISTED if action is Action.PURGE else Scope.CONTROLLED
        return self.ids(attrs.evolve(query, clauses=[*asked, states, *own, *query.visible]), scope)

    def totals(self, query: Query, by: Literal["owner", "project"]) -> list[UsageTotal]:
        return self._search.totals(query.clauses, by)

    def nodes(self, query: Query, shown: Sequence[str] | None) -> Sequence[Node]:
        nodes = self._nodes()
        for term, value in query.views:
            with _naming(term):
                nodes = term.nodes(value, nodes, shown or _SHOWN_OF_A_NODE)
        return nodes

    def elements(self, query: Query, namespace: str, jobs: bool = True) -> list[Element]:
        selection = self._selection(query if jobs else attrs.evolve(query, clauses=[[]]))
        elements: list[Element] = []
        for term, value in query.reports:
            with _naming(term):
                elements += term.elements(value, selection, namespace)
        return elements

    def records(self, query: Query, term: FilterTerm, value: str) -> list[object]:
        if not isinstance(term, ReportTerm):
            raise InvalidRequest(f"{term.name} is not a report, but a parameter", [term.name])
        with _naming(term):
            return list(term.records(value, self._selection(query)))

    def _selection(self, query: Query) -> Selection:
        return _Selection(self._config.server.name, self._search, self._nodes, query)


@define(slots=False)
class _Selection(Selection):
    service: str
    _search: Search
    _nodes: Callable[[], Sequence[Node]]
    _query: Query

    def jobs(self) -> Sequence[JobInfo]:
        records = self._search.newest(self._query.clauses, MAX_REPORTED_JOBS + 1, Scope.RUNS)
        if len(records) > MAX_REPORTED_JOBS:
            raise TooLarge(
                f"a report can cover {MAX_REPORTED_JOBS:,} jobs, and more match; {_HINT}"
            )
        return [record.info() for record in reversed(records)]

    def running(self) -> Sequence[JobInfo]:
        return [record.info() for record in self._running(self._query.visible)]

    def nodes(self) -> Sequence[Node]:
        nodes = self._nodes()
        if all(node.cpus_used is not None for node in nodes if node.online):
            return nodes
        # Where the backend does not say, the service's own jobs are all that is known.
        slots: Counter[tuple[str, str]] = Counter()
        for job in self._running([]):
            slots.update({(job.backend, host): job.slots for host in job.hosts})
        return [
            attrs.evolve(node, cpus_used=slots[node.backend, node.name])
            if node.cpus_used is None
            else node
            for node in nodes
        ]

    def _running(self, clauses: Clauses) -> Iterable[JobRecord]:
        running = [Equals("state", State.RUNNING)]
        return reversed(self._search.newest([running, *clauses], _MAX_RUNNING, Scope.RUNS))


def _tests(condition: Condition, *fields: str) -> TypeGuard[Equals]:
    return isinstance(condition, Equals) and condition.name in fields


def _only(name: str, value: str | None) -> Clauses:
    return [[Equals(name, value)]] if value else []


def _as_asked_by(caller: Caller, condition: Condition) -> Condition:
    """Two users can have the same key, so even an administrator means their own."""
    return HasKey(condition.key, caller.name) if isinstance(condition, HasKey) else condition


def _refuse_other_people(
    caller: Caller, term: FilterTerm, conditions: Iterable[Condition], search: Search
) -> None:
    """Refuse a filter for jobs that the caller cannot all see: a partial answer would mislead."""
    own = {"owner": [caller.name], "account": caller.accounts}
    for condition in dict.fromkeys(conditions):
        if not (isinstance(condition, Equals) and condition.name in own):
            continue
        name, value = condition.name, str(condition.value)
        if (
            caller.template_token
            or value not in own[name]
            or (name == "account" and search.has_other_owners(value, caller.name))
        ):
            message = f"{term.name} names {value!r:.80}, which has jobs that you may not see"
            raise NotAuthorized(message, [term.name])
