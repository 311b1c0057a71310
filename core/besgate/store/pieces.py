"""Work on many jobs is done a piece at a time, with a commit for each and a rest after it. So no
request keeps the write lock, or an event loop, from others for long."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from besgate.store.database import Database
from besgate.store.records import JOBS_PER_PIECE, pieces

REST_SECONDS = 0.02
"""SQLite's waiters form no queue. They try now and then, and must find the lock free."""
MOST_AT_ONCE = 3 * JOBS_PER_PIECE
"""Of `fair_pieces`, for work that is sure to be done in its round. The rest then moves up."""


def with_rests(keys: Sequence[int]) -> Iterator[list[int]]:
    for number, piece in enumerate(pieces(keys)):
        if number:
            time.sleep(REST_SECONDS)
        yield piece


def distinct(database: Database, column: str, rows: str, *values: object) -> Iterator[Any]:
    """Of `rows`, which is a table and a WHERE. It is one step through an index for each value."""
    least = f"SELECT min({column}) FROM {rows}"
    found = database.value(least, *values)
    while found is not None:
        yield found
        found = database.value(f"{least} AND {column} > ?", *values, found)


def fair_pieces(database: Database, key: str, by: str, rows: str, *values: object) -> Iterator[int]:
    """The lowest keys of `rows`: a piece for each value of `by`, so that none waits for another's
    backlog. There may be more if it gives as many as `JOBS_PER_PIECE`."""
    first = f"SELECT {key} FROM {rows} AND {by} = ? ORDER BY {key} LIMIT ?"
    for value in distinct(database, by, rows, *values):
        yield from database.column(first, *values, value, JOBS_PER_PIECE)


def run_in_pieces(database: Database, keys: Sequence[int], sql: str, *values: object) -> None:
    """The statement's last value is a piece of the keys. With none, there is no commit."""
    for piece in with_rests(keys):
        with database.write() as write:
            write.run(sql, *values, piece)
