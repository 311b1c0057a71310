"""What is still to be seen to: dependencies, requests to the engine, strays and leftovers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs
from sqlalchemy import Connection, Row, bindparam, func, select, text

from besgate.model import Outcome, Refusal, codec
from besgate.store.database import Repository
from besgate.store.records import Dependency, JobRecord, Request, Stray
from besgate.store.tables import dependencies, jobs, leftovers, requests, strays

_SETTLED = select(dependencies).where(dependencies.c.outcome.is_not(None))
_SETTLE = dependencies.update().where(dependencies.c.awaited_id == bindparam("ended"))
_OUTCOME = select(jobs.c.outcome).where(jobs.c.id == bindparam("id"))
_OPEN_DEPENDENCIES = (
    select(dependencies.c.job_id)
    .where(dependencies.c.job_id == bindparam("id"), dependencies.c.outcome.is_(None))
    .limit(1)
)
_OPEN_REQUESTS = (
    select(requests.c.number, requests.c.request)
    .where(requests.c.backend == bindparam("backend"), requests.c.answered_at.is_(None))
    .where(requests.c.number > bindparam("after"))
    .order_by(requests.c.number)
)
_ANSWER = requests.update().where(requests.c.number == bindparam("asked"))
# An attempt can be given up more than once. As text, since each dialect has its own builder.
_WATCH = text("""
    INSERT INTO strays (tag, backend, account, home, watch_until)
    VALUES (:tag, :backend, :account, :home, :watch_until)
    ON CONFLICT (tag) DO UPDATE SET watch_until = excluded.watch_until
    WHERE strays.watch_until < excluded.watch_until
""")


def add(write: Connection, job_id: int, awaited: Iterable[tuple[int, str]]) -> None:
    for awaited_id, kind in awaited:
        # One that has been removed since the front saw it has left no outcome.
        (outcome,) = write.execute(_OUTCOME, {"id": awaited_id}).first() or (Outcome.LOST,)
        row = {"job_id": job_id, "awaited_id": awaited_id, "kind": kind, "outcome": outcome}
        write.execute(dependencies.insert(), row)


def settle(write: Connection, ended: Sequence[JobRecord]) -> None:
    write.execute(_SETTLE, [{"ended": job.id, "outcome": job.outcome} for job in ended])


class Dependencies(Repository):
    def settled(self) -> list[Dependency]:
        return [Dependency(**row._asdict()) for row in self._database.read(_SETTLED)]

    def any_open(self, job_id: int) -> bool:
        return bool(self._database.read(_OPEN_DEPENDENCIES, {"id": job_id}))

    def forget(self, settled: Collection[Dependency]) -> None:
        row = dependencies.delete().where(
            dependencies.c.job_id == bindparam("job"), dependencies.c.awaited_id == bindparam("on")
        )
        pairs = [{"job": each.job_id, "on": each.awaited_id} for each in settled]
        self._database.commit(row, pairs)


def answer(write: Connection, answers: Mapping[int, Refusal | None], now: float) -> None:
    rows = [{"asked": n, "answered_at": now, "refusal": codec.dump(r)} for n, r in answers.items()]
    if rows:
        write.execute(_ANSWER, rows)


class Requests(Repository):
    def add(self, batch: Sequence[Request]) -> range:
        """Returns their numbers."""
        rows = [{"backend": r.backend, "request": codec.dump(r, defaults=False)} for r in batch]
        with self._database.write() as write:
            write.execute(requests.insert(), rows)
            last = write.execute(select(func.max(requests.c.number))).scalar_one()
        return range(last + 1 - len(rows), last + 1)

    def open(self, backend: str, after: int) -> list[Request]:
        rows = self._database.read(_OPEN_REQUESTS, {"backend": backend, "after": after})
        return [attrs.evolve(codec.load(row.request, Request), number=row.number) for row in rows]

    def all_answered(self, numbers: range) -> bool:
        among = requests.c.number.between(numbers[0], numbers[-1])
        unanswered = select(requests.c.number).where(among, requests.c.answered_at.is_(None))
        return not self._database.read(unanswered.limit(1))

    def answers(self, numbers: range) -> dict[int, Refusal | None]:
        query = select(requests.c.number, requests.c.refusal).where(
            requests.c.number.between(numbers[0], numbers[-1]), requests.c.answered_at.is_not(None)
        )
        rows = self._database.read(query)
        return {row.number: row.refusal and codec.load(row.refusal, Refusal) for row in rows}

    def forget(self, answered_before: float) -> None:
        self._database.delete_any(requests, requests.c.answered_at < answered_before)


def watch_for(write: Connection, given_up: Sequence[Stray]) -> None:
    """One that is watched for already keeps the later of the two times."""
    if given_up:
        write.execute(_WATCH, codec.dump(given_up))


class Strays(Repository):
    def of(self, backend: str) -> list[Stray]:
        rows = self._database.read(select(strays).where(strays.c.backend == backend))
        return [Stray(**row._asdict()) for row in rows]

    def forget(self, tags: Sequence[str], now: float) -> None:
        """One stays if another replica has just had it watched for longer."""
        is_over = strays.c.watch_until < now
        forget = strays.delete().where(strays.c.tag == bindparam("forgotten"), is_over)
        self._database.commit(forget, [{"forgotten": tag} for tag in tags])


class StoredLeftovers(Repository):
    def after(self, after: int, owner: str | None, limit: int) -> Sequence[Row[Any]]:
        """Oldest first. With no owner, everyone's."""
        query = select(leftovers).where(leftovers.c.id > after)
        query = query if owner is None else query.where(leftovers.c.owner == owner)
        return self._database.read(query.order_by(leftovers.c.id).limit(limit))

    def get(self, ids: Sequence[int]) -> Sequence[Row[Any]]:
        return self._database.read(select(leftovers).where(leftovers.c.id.in_(ids)))

    def homes_in(self, group: str) -> list[str]:
        within = (leftovers.c.home > f"{group}/") & (leftovers.c.home < f"{group}0")  # after "/"
        return [row.home for row in self._database.read(select(leftovers.c.home).where(within))]

    def forget(self, ids: Sequence[int]) -> None:
        self._database.delete_any(leftovers, leftovers.c.id.in_(ids))
