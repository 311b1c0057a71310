"""What an expired job has left on the disk."""

from datetime import datetime

from attrs import field, frozen

from besgate.model.checks import doc
from besgate.model.units import Bytes

LEFTOVERS_PER_REQUEST = 1000


@frozen(kw_only=True)
class Leftover:
    """The directory of an expired job or sweep, with what that made and did not deliver."""

    id: int = field(metadata=doc("The job's."))
    name: str | None
    owner: str
    account: str
    path: str = field(metadata=doc("It has `work/`, `stdout` and `stderr`, or `members/`."))
    size: Bytes | None = field(metadata=doc("Of its files now; null if they cannot be measured."))
    ended_at: datetime


@frozen
class LeftoverList:
    """A page of leftovers, oldest first."""

    leftovers: tuple[Leftover, ...]
    next: int | None = field(metadata=doc("The `after` of the next page; null on the last."))
