"""What a plugin is told of the service that it is in, and what its background work can reach."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from attrs import field, frozen

from besgate import jsdl
from besgate.backend import Booked, Booking
from besgate.hookspecs.states import StateModel
from besgate.jsdl import JobExtension, xml
from besgate.jsdl.xml import Element
from besgate.model import Condition, Event, Job, Phase, check_trusted, codec
from besgate.service.session import Session

T = TypeVar("T")


@frozen(kw_only=True)
class Site:
    """The service's configuration, as one plugin sees it."""

    file_systems: Sequence[str]
    """The names of the file systems that jobs can ask for."""
    state_model: StateModel
    """The one that the `jobs.state_model` setting picks."""
    _base: Path = field(alias="base")
    _name: str = field(alias="name")
    _table: Mapping[str, Any] = field(alias="table")
    _extensions: Callable[[], Sequence[JobExtension[Any]]] = field(alias="extensions")

    def settings(self, kind: type[T]) -> T:
        """The plugin's `[plugins.NAME]` table as an attrs class. A wrong key stops the start."""
        return codec.load(dict(self._table), kind, path=f"plugins.{self._name}")

    def path(self, written: Path, *, grants_access: bool = True) -> Path:
        """Where a path in the settings leads, from `~` or the configuration file's directory.

        If it `grants_access`, this raises `ConfigError` where anyone but root and the service could
        change it, or a directory's files. So ask again whenever you read it again.
        """
        path = self._base / written.expanduser()
        if grants_access:
            check_trusted(path)
        return path

    def parse_jsdl(self, content: bytes) -> tuple[Job, Element]:
        """For `besgate_load`: the job in a JSDL document, read with every plugin's extensions, and
        the document's root element."""
        reading = jsdl.read_job(root := xml.parse(content), self._extensions())
        if reading.refusal:
            raise reading.refusal
        return reading.job, root


class Calendar(ABC):
    """One backend's advance reservations. Each method calls the `Backend`'s of that name, as the
    service.

    Every call reaches the scheduler, so make none to answer a client's read. Any failure is a
    `BackendError`.
    """

    default_queue: str | None
    """The backend's `default_queue` setting."""

    @abstractmethod
    async def reserve(self, booking: Booking) -> str:
        """Make a reservation, and return its native id."""

    @abstractmethod
    async def reservations(self) -> Sequence[Booked]:
        """List the scheduler's reservations."""

    @abstractmethod
    async def unreserve(self, native_id: str) -> None:
        """Delete a reservation with its jobs. One that is gone is no error."""


class Context(ABC):
    """The running service, as one plugin's tasks and operations reach it.

    Use it on the event loop only, apart from `records`. A service may have several replicas, which
    share nothing but the records and the events. Any method raises `ServiceUnavailable` while the
    database is away.
    """

    sole_account: str | None
    """The Unix account that everyone's jobs run as. None at a site, where each has their own."""
    calendars: Mapping[str, Calendar | None]
    """By the name of each backend, the default one first. None for one without advance
    reservations."""

    @abstractmethod
    def records(self) -> Mapping[str, Any]:
        """All that this plugin has stored, by key, as it is now. Do not change it.

        It is cheap to ask again: the answer is the same object until a record changes.
        """

    @abstractmethod
    async def swap(
        self,
        key: str,
        old: Any,
        new: Any,
        *,
        given: Mapping[str, Any] | None = None,
        secret: bool = False,
    ) -> bool:
        """Replace a record if it still is `old`, and return whether it was.

        A record is plain JSON data, and None stands for no record. The change is on disk when this
        returns. With `given`, an earlier answer of `records`, no other record may have changed
        since then either. A `secret` record is stored sealed, and is missing from `records` while
        the service lacks the `secret.key` that it had.
        """

    @abstractmethod
    async def changed(self, since: Mapping[str, Any]) -> None:
        """Wait until the records differ from `since`, an answer of `records`, on any replica."""

    @abstractmethod
    def last_event(self) -> int:
        """The number of the newest event."""

    @abstractmethod
    def events(
        self, after: int, *, owner: str | None, jobs: Collection[int] = (), members: bool = False
    ) -> AsyncIterator[Event]:
        """The events past a number, in order and as they come: one owner's, or everyone's.

        With `jobs`, only theirs, and it stops once they have all ended. `members` adds the events
        of sweeps' members. An event is kept for 7 days after its job has been removed.
        """

    @abstractmethod
    def is_barred(self, name: str) -> bool:
        """Whether an administrator has barred this user."""

    def owners(self) -> Collection[str]:
        """The names that jobs have been or can be owned under, apart from portals' users. `*`
        is any text, as in `x509:*`. It reads the store, so ask only at the start."""
        return ("*",)

    @abstractmethod
    async def job_ids(self, *conditions: Condition) -> Sequence[int]:
        """The ids of everyone's jobs that meet all the conditions, in rising order, and at most the
        newest 400,000. A sweep's members are listed, and the sweep is not."""

    @abstractmethod
    async def cancel(self, job_ids: Sequence[int], phases: Collection[Phase], cause: str) -> None:
        """Have the engine cancel those of the jobs that are in these phases. The cause goes into
        the audit log."""

    @abstractmethod
    async def session(self, job_id: int) -> Session:
        """A session as the submitter of an unfinished job that has one of this plugin's extensions.

        It has no more rights than they had, and manages no tokens. Each call passes the map and the
        bars anew, and is audited under the plugin's name. Calls and streams are refused once the
        job has ended, or the token that it came with is revoked or has expired.
        """

    @abstractmethod
    def audit(self, action: str, **facts: object) -> None:
        """Add a line to the audit log. The facts are plain JSON data."""
