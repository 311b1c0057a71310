"""What the store asks of a database. `sqlite` and `postgresql` each provide it."""

import contextlib
import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, Connection, Executable, Row, Table, literal, select
from sqlalchemy.exc import OperationalError

from besgate.model import ServiceUnavailable

if TYPE_CHECKING:
    from besgate.store.prepared import Prepared

BUSY_SECONDS = 30
"""For how long a write waits for its turn."""

own_epoch: ContextVar[int | None] = ContextVar("own_epoch", default=None)


def keep_to_epoch(epoch: int | None) -> None:
    """Have this task's writes raise `Superseded` once the lease has left that epoch. The tasks
    that it starts from now on inherit this, and so do their threads."""
    own_epoch.set(epoch)


class Topic(enum.StrEnum):
    """What a commit means to the other replicas."""

    WORK = "work"
    """A front has made it, so the engine may have something to do."""
    ENGINE = "engine"
    """The engine has made it, so there may be news for clients."""
    RECORDS = "records"
    """A plugin's records have changed."""


class Database(ABC):
    """Any thread may use it. What cannot be done just now raises `ServiceUnavailable`."""

    last_write_failed = False

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (ServiceUnavailable, OperationalError):
            self.last_write_failed = True
            raise
        self.last_write_failed = False

    @abstractmethod
    def read(
        self, query: Executable, parameters: Mapping[str, Any] | None = None
    ) -> Sequence[Row[Any]]:
        """The rows, as of the latest commit."""

    def look_up(self, prepared: "Prepared", **values: object) -> Sequence[Sequence[Any]]:
        """As `read`, but faster where the database allows."""
        return self.read(prepared.query, values)

    @abstractmethod
    def write(self) -> AbstractContextManager[Connection]:
        """A transaction that is on disk by the time the block has ended.

        There is one at a time among all processes. So what it reads stays true until it ends, and
        the numbers that it gives out are in the order of the commits.
        """

    def require_room(self) -> None:  # noqa: B027
        """Raise if what room is left must be kept for stopping and removing jobs."""

    def delete_any(self, table: Table, condition: ColumnElement[bool]) -> None:
        """It looks first, so that an idle service makes no commit."""
        if self.read(select(literal(1)).select_from(table).where(condition).limit(1)):
            with self.write() as write:
                write.execute(table.delete().where(condition))

    @abstractmethod
    def announce(self, write: Connection, topic: Topic) -> None:
        """Tell any other replicas of the write, once it is committed."""

    @abstractmethod
    def empty_log(self) -> bool:
        """Drop the copies of deleted rows, where we can. False if that must be tried again."""

    @abstractmethod
    def close(self) -> None: ...
