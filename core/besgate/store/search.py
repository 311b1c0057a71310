"""Finding jobs by conditions, at a cost that follows the narrowest clause rather than the table."""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from sqlalchemy import (
    ColumnElement,
    Select,
    Table,
    and_,
    exists,
    false,
    func,
    or_,
    select,
    true,
    union_all,
)

from besgate.model import Between, Condition, Equals, HasKey, HasLabel, UsageTotal
from besgate.store.database import Repository
from besgate.store.records import JobRecord
from besgate.store.tables import HEAD_LENGTH, INDEXED_BY_HEAD, JOBS, Head, jobs, labels, past_jobs
from besgate.store.usage import USED

Clauses = Sequence[Sequence[Condition]]
"""A job must meet one condition of each clause."""

_PROBE_SIZES = (2_000, 50_000)


class Scope(enum.Enum):
    LISTED = enum.auto()
    """A sweep stands for its members, unless a clause asks for jobs by an id."""
    RUNS = enum.auto()
    """The members stand for their sweep."""
    CONTROLLED = enum.auto()
    """As RUNS, but a sweep that is asked for by its own id is found too."""


class Search(Repository):
    def newest(self, clauses: Clauses, limit: int, scope: Scope = Scope.LISTED) -> list[JobRecord]:
        query = self._newest(JOBS.where(_within(scope, clauses)), clauses, limit)
        return [JobRecord.of(row) for row in self._database.read(query)]

    def newest_ids(self, clauses: Clauses, limit: int, scope: Scope = Scope.LISTED) -> list[int]:
        query = self._newest(select(jobs.c.id).where(_within(scope, clauses)), clauses, limit)
        return [row[0] for row in self._database.read(query)]

    def native_ids(self, clauses: Clauses) -> dict[int, str | float | None]:
        """The scheduler's id of each job that matches, by ours."""
        query = select(jobs.c.id, jobs.c.native_id).where(self._where(clauses))
        return {row.id: row.native_id for row in self._database.read(query)}

    def count(self, clauses: Clauses) -> int:
        query = select(func.count()).select_from(jobs).where(_within(Scope.LISTED, clauses))
        return int(self._database.value(query.where(self._where(clauses))))

    def has_other_owners(self, account: str, owner: str) -> bool:
        """Whether anyone else has a job on that account. Two ranges, so that an index tells."""
        sides = (jobs.c.owner < owner, jobs.c.owner > owner)
        tests = (exists().where(jobs.c.account == account, side) for side in sides)
        return any(self._database.read(select(*tests))[0])

    def totals(self, clauses: Clauses, by: Literal["owner", "project"]) -> list[UsageTotal]:
        """Of the jobs that are kept, and of those that are gone."""
        kept = select(jobs.c[by].label("name"), *USED)
        kept = kept.where(self._where(clauses), _within(Scope.RUNS, clauses))
        tests = (or_(false(), *(_test(c, past_jobs) for c in _merged(each))) for each in clauses)
        past = select(past_jobs.c[by], *(past_jobs.c[each.name] for each in USED)).where(*tests)
        every = union_all(kept, past).subquery().c
        query = select(
            every.name,
            func.count().label("jobs"),
            *(func.sum(every[n]).label(n) for n in ("wall_time", "core_time", "cpu_time")),
            func.count(every.cpu_time).label("jobs_with_cpu_time"),
            func.max(every.max_memory).label("max_memory"),
        )
        grouped = query.group_by(every.name).order_by(every.name.nulls_first())
        return [UsageTotal(**row._asdict()) for row in self._database.read(grouped)]

    def _newest(self, query: Select[Any], clauses: Clauses, limit: int) -> Select[Any]:
        return query.where(self._where(clauses)).order_by(jobs.c.id.desc()).limit(limit)

    def _where(self, clauses: Clauses) -> ColumnElement[bool]:
        """The database cannot know which clause is narrow, as that depends on the values. So each
        is counted through its index, up to a small number, and the search starts from the least."""
        tests = [or_(false(), *map(_test, _merged(clause))) for clause in clauses]
        if not (clauses and all(clauses)):
            return and_(true(), *tests)
        candidates = [union_all(*map(_ids, _merged(clause))) for clause in clauses]
        for size in _PROBE_SIZES:
            counts = [
                select(func.count()).select_from(ids.limit(size).subquery()).scalar_subquery()
                for ids in candidates
            ]
            (found,) = self._database.read(select(*counts))
            if min(found) < size:
                narrowest = list(found).index(min(found))
                tests[narrowest] = jobs.c.id.in_(candidates[narrowest])
                break
        return and_(*tests)


def _within(scope: Scope, clauses: Clauses) -> ColumnElement[bool]:
    names = {each.name for clause in clauses for each in clause if isinstance(each, Equals)}
    if scope is not Scope.LISTED:
        return true() if scope is Scope.CONTROLLED and "id" in names else jobs.c.members.is_(None)
    return true() if names & {"id", "parent"} else jobs.c.parent.is_(None)


_Merged = Between | HasKey | HasLabel | tuple[str, list[str | float]]


def _merged(clause: Sequence[Condition]) -> Iterator[_Merged]:
    """With the values of each field together, as there may be thousands."""
    values: dict[str, list[str | float]] = {}
    for condition in dict.fromkeys(clause):
        if isinstance(condition, Equals):
            values.setdefault(condition.name, []).append(condition.value)
        else:
            yield condition
    yield from values.items()


def _ids(condition: _Merged) -> Select[Any]:
    if isinstance(condition, HasLabel):
        return select(labels.c.job_id).where(_label_test(condition)).correlate(None)
    return select(jobs.c.id).where(_test(condition)).correlate(None)


def _test(condition: _Merged, table: Table = jobs) -> ColumnElement[bool]:
    match condition:
        case HasLabel() | HasKey() if table is past_jobs:  # they went with the job
            return false()
        case HasLabel():
            return exists().where(labels.c.job_id == jobs.c.id, _label_test(condition))
        case HasKey(key, owner):
            return (jobs.c.owner == owner) & (jobs.c.idempotency_key == key)
        case Between(name, low, high):
            column = table.c[name]
            above = column.is_not(None) if low is None else column >= low
            return above if high is None else above & (column <= high)
        case (name, values) if name in INDEXED_BY_HEAD:
            return table.c[name].is_not(None) & _among(table.c[name], list(map(str, values)))
        case _:
            return table.c[condition[0]].in_(condition[1])


def _label_test(label: HasLabel) -> ColumnElement[bool]:
    named = _among(labels.c.name, [label.name])
    return named if label.value is None else named & _among(labels.c.value, [label.value])


def _among(column: ColumnElement[str], texts: Sequence[str]) -> ColumnElement[bool]:
    """For a column whose index has only its `Head`."""
    if all(len(text) < HEAD_LENGTH for text in texts):
        return Head(column).in_(texts)
    return Head(column).in_(list(map(Head, texts))) & column.in_(texts)
