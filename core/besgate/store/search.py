"""Finding jobs by conditions, at a cost that follows the narrowest clause rather than the table."""

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from attrs import fields_dict

from besgate.model import Between, Condition, Equals, HasKey, HasLabel, UsageTotal
from besgate.store.commits import AMOUNTS, IS_WHOLE, JOBS, USED
from besgate.store.database import HEAD_LENGTH, Repository
from besgate.store.records import JobRecord

Clauses = Sequence[Sequence[Condition]]
"""A job must meet one condition of each clause."""

_Sql = tuple[str, Sequence[object]]
"""Part of a statement, and its values."""

_PROBE_SIZES = (2_000, 50_000)
_INDEXED_BY_HEAD = ("name", "project", "queue", "native_id")
_COLUMNS = {name: name for name in JOBS.fields}
"""A name that a caller gives goes into a statement only by way of this."""


class Scope(enum.Enum):
    LISTED = enum.auto()
    """A sweep stands for its members, unless a clause asks for jobs by an id."""
    RUNS = enum.auto()
    """The members stand for their sweep."""
    CONTROLLED = enum.auto()
    """As RUNS, but a sweep that is asked for by its own id is found too."""


class Search(Repository):
    def newest(self, clauses: Clauses, limit: int, scope: Scope = Scope.LISTED) -> list[JobRecord]:
        where, values = self._where(clauses, scope)
        return JOBS.select(self._database, f"{where} ORDER BY id DESC LIMIT ?", *values, limit)

    def newest_ids(self, clauses: Clauses, limit: int, scope: Scope = Scope.LISTED) -> list[int]:
        where, values = self._where(clauses, scope)
        query = f"SELECT id FROM jobs {where} ORDER BY id DESC LIMIT ?"
        return self._database.column(query, *values, limit)

    def native_ids(self, clauses: Clauses) -> dict[int, str | float | None]:
        """The scheduler's id of each job that matches, by ours."""
        where, values = self._where(clauses, None)
        return dict(self._database.read(f"SELECT id, native_id FROM jobs {where}", *values))

    def count(self, clauses: Clauses) -> int:
        where, values = self._where(clauses, Scope.LISTED)
        return int(self._database.value(f"SELECT count(*) FROM jobs {where}", *values))

    def has_other_owners(self, account: str, owner: str) -> bool:
        """Whether anyone else has a job on that account. Two ranges, so that an index tells."""
        query = """SELECT EXISTS (SELECT 1 FROM jobs WHERE account = ? AND owner < ?)
            OR EXISTS (SELECT 1 FROM jobs WHERE account = ? AND owner > ?)"""
        return bool(self._database.value(query, account, owner, account, owner))

    def totals(self, clauses: Clauses, by: Literal["owner", "project"]) -> list[UsageTotal]:
        """Of the jobs that are kept, and of those that are gone."""
        where, values = self._where(clauses, Scope.RUNS)
        # Their labels and keys went with the jobs.
        left = ([each for each in c if isinstance(each, Equals | Between)] for c in clauses)
        past, past_values = _joined(" AND ", map(_any_of, left), empty="true")
        query = f"""
            SELECT name, count(*), sum(wall_time), sum(core_time), sum(cpu_time), count(cpu_time),
                max(max_memory)
            FROM (
                SELECT {_COLUMNS[by]} AS name, {USED} FROM jobs {where}
                UNION ALL SELECT {_COLUMNS[by]}, {AMOUNTS} FROM past_jobs WHERE {past}
            ) AS runs GROUP BY name ORDER BY name NULLS FIRST"""
        rows = self._database.read(query, *values, *past_values)
        return [UsageTotal(**dict(zip(fields_dict(UsageTotal), row, strict=True))) for row in rows]

    def _where(self, clauses: Clauses, scope: Scope | None) -> _Sql:
        """The database cannot know which clause is narrow, as that depends on the values. So each
        is counted through its index, up to a small number, and the search starts from the least."""
        tests = list(map(_any_of, clauses))
        candidates = [_joined(" UNION ALL ", map(_ids, _merged(clause))) for clause in clauses]
        for size in _PROBE_SIZES if clauses and all(clauses) else ():
            count = "(SELECT count(*) FROM ({} LIMIT ?) AS ids)"
            counts, values = _joined(", ", (_inside(count, ids, size) for ids in candidates))
            (found,) = self._database.read(f"SELECT {counts}", *values)
            if min(found) < size:
                narrowest = found.index(min(found))
                tests[narrowest] = _inside("id IN ({})", candidates[narrowest])
                break
        return _inside(
            "WHERE {}", _joined(" AND ", [(_within(scope, clauses), ()), (IS_WHOLE, ()), *tests])
        )


def _joined(word: str, parts: Iterable[_Sql], empty: str = "") -> _Sql:
    parts = list(parts)
    return word.join(text for text, _ in parts) or empty, [v for _, each in parts for v in each]


def _inside(template: str, part: _Sql, *later_values: object) -> _Sql:
    return template.format(part[0]), [*part[1], *later_values]


def _within(scope: Scope | None, clauses: Clauses) -> str:
    names = {each.name for clause in clauses for each in clause if isinstance(each, Equals)}
    if scope is Scope.LISTED:
        return "true" if names & {"id", "parent"} else "parent IS NULL"
    is_any = scope is None or (scope is Scope.CONTROLLED and "id" in names)
    return "true" if is_any else "members IS NULL"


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


def _any_of(clause: Sequence[Condition]) -> _Sql:
    return _inside("({})", _joined(" OR ", map(_test, _merged(clause)), empty="false"))


def _ids(condition: _Merged) -> _Sql:
    if isinstance(condition, HasLabel):
        return _inside("SELECT job_id FROM labels WHERE {}", _label_test(condition))
    return _inside("SELECT id FROM jobs WHERE {}", _test(condition))


def _test(condition: _Merged) -> _Sql:
    match condition:
        case HasLabel(name, value):  # `||` keeps each job from scanning the index for a bare name
            has_it = "EXISTS (SELECT 1 FROM labels WHERE job_id = jobs.id AND {})"
            test = ("labels.name || '' = ?", [name]) if value is None else _label_test(condition)
            return _inside(has_it, test)
        case HasKey(key, owner):
            return "owner = ? AND idempotency_key = ?", (owner, key)
        case Between(name, low, high):
            ends = [(f"{_COLUMNS[name]} >= ?", [low]), (f"{name} <= ?", [high])]
            given = (end for end in ends if end[1] != [None])
            return _joined(" AND ", given, empty=f"{name} IS NOT NULL")
        case (name, values) if name in _INDEXED_BY_HEAD:
            return _inside(f"{name} IS NOT NULL AND {{}}", _by_head(name, list(map(str, values))))
        case _:
            return _among(_COLUMNS[condition[0]], condition[1])


def _label_test(label: HasLabel) -> _Sql:
    given = (("labels.name", label.name), ("labels.value", label.value))
    return _joined(" AND ", (_by_head(name, [text]) for name, text in given if text is not None))


def _by_head(column: str, texts: Sequence[str]) -> _Sql:
    """For a column whose index has only its head."""
    if all(len(text) < HEAD_LENGTH for text in texts):
        return _among(f"head({column})", texts)
    return _joined(" AND ", [_among(f"head({column})", texts, "head(?)"), _among(column, texts)])


def _among(column: str, values: Sequence[object], each: str = "?") -> _Sql:
    return f"{column} IN ({', '.join([each] * len(values))})", values
