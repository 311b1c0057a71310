"""What is still to be seen to: dependencies, requests to the engine, strays and leftovers."""

from collections.abc import Collection, Sequence
from itertools import islice

import attrs

from besgate.model import Refusal, codec
from besgate.store.database import Repository, Table, from_json, to_json
from besgate.store.pieces import MOST_AT_ONCE, fair_pieces, run_in_pieces
from besgate.store.records import Dependency, LeftoverRow, Request, Stray

_DEPENDENCIES = Table("dependencies", Dependency)
_STRAYS = Table("strays", Stray)
_LEFTOVERS = Table("leftovers", LeftoverRow)


class Dependencies(Repository):
    def settled(self) -> list[Dependency]:
        """All that are settled, of a piece of the jobs that have any."""
        rows = "dependencies WHERE outcome IS NOT NULL"
        ids = list(islice(fair_pieces(self._database, "job_id", "awaited_id", rows), MOST_AT_ONCE))
        theirs = "WHERE job_id IN ? AND outcome <> ''"  # by the index of jobs
        return _DEPENDENCIES.select(self._database, theirs, ids) if ids else []

    def any_open(self, job_id: int) -> bool:
        query = "SELECT 1 FROM dependencies WHERE job_id = ? AND outcome IS NULL LIMIT 1"
        return bool(self._database.read(query, job_id))

    def forget(self, settled: Collection[Dependency]) -> None:
        pairs = [(each.job_id, each.awaited_id) for each in settled]
        with self._database.write() as write:
            write.run_many("DELETE FROM dependencies WHERE job_id = ? AND awaited_id = ?", pairs)


class Requests(Repository):
    def add(self, batch: Sequence[Request]) -> range:
        """Returns their numbers."""
        rows = [(r.backend, r.owner, to_json(codec.dump(r, defaults=False))) for r in batch]
        with self._database.write() as write:
            write.run_many("INSERT INTO requests (backend, owner, request) VALUES (?, ?, ?)", rows)
            last = write.value("SELECT max(number) FROM requests")
        return range(last + 1 - len(rows), last + 1)

    def open(self, backend: str) -> list[Request]:
        """A piece of every owner's, oldest first: any number of owners' may be held up."""
        unanswered = "requests WHERE backend = ? AND answered_at IS NULL"
        numbers = list(fair_pieces(self._database, "number", "owner", unanswered, backend))
        query = "SELECT number, request FROM requests WHERE number IN ? ORDER BY number"
        rows = self._database.read(query, numbers) if numbers else ()
        return [attrs.evolve(codec.load(from_json(r), Request), number=n) for n, r in rows]

    def all_answered(self, numbers: range) -> bool:
        query = "SELECT 1 FROM requests WHERE number BETWEEN ? AND ? AND answered_at IS NULL"
        return not self._database.read(f"{query} LIMIT 1", numbers[0], numbers[-1])

    def answers(self, numbers: range) -> dict[int, Refusal | None]:
        query = """
            SELECT number, refusal FROM requests
            WHERE number BETWEEN ? AND ? AND answered_at IS NOT NULL"""
        rows = self._database.read(query, numbers[0], numbers[-1])
        return {n: refusal and codec.load(from_json(refusal), Refusal) for n, refusal in rows}

    def forget(self, before: float) -> None:
        old = self._database.column("SELECT number FROM requests WHERE answered_at < ?", before)
        run_in_pieces(self._database, old, "DELETE FROM requests WHERE number IN ?")


class Strays(Repository):
    def of(self, backend: str) -> list[Stray]:
        return _STRAYS.select(self._database, "WHERE backend = ?", backend)

    def forget(self, tags: Sequence[str], now: float) -> None:
        """One stays if another replica has just had it watched for longer."""
        forget = "DELETE FROM strays WHERE tag = ? AND watch_until < ?"
        with self._database.write() as write:
            write.run_many(forget, [(tag, now) for tag in tags])


class StoredLeftovers(Repository):
    def after(self, after: int, owner: str | None, limit: int) -> list[LeftoverRow]:
        """Oldest first. With no owner, everyone's."""
        page = "id > ? ORDER BY id LIMIT ?"
        if owner is None:
            return _LEFTOVERS.select(self._database, f"WHERE {page}", after, limit)
        return _LEFTOVERS.select(self._database, f"WHERE owner = ? AND {page}", owner, after, limit)

    def get(self, ids: Sequence[int]) -> list[LeftoverRow]:
        return _LEFTOVERS.select(self._database, "WHERE id IN ?", list(ids))

    def homes_in(self, group: str) -> list[str]:
        query = "SELECT home FROM leftovers WHERE home > ? AND home < ?"
        return self._database.column(query, f"{group}/", f"{group}0")  # "0" follows "/"

    def forget(self, ids: Sequence[int]) -> None:
        run_in_pieces(self._database, ids, "DELETE FROM leftovers WHERE id IN ?")
