"""The far side, as one credential sees it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TypeVar

from attrs import frozen

from besgate.backend import Handle, Parcel, Report, in_batches
from besgate.model import Phase, State
from besgate_bes.endpoint import HttpEndpoint

T = TypeVar("T")

# Of besgate's two state models, and of UNICORE.
_PHASES = {
    "Held": Phase.HELD,
    "Suspended": Phase.SUSPENDED,
    **dict.fromkeys(("Queued", "Requeued", "Staging-In"), Phase.QUEUED),
}


def phase_of(state: State, substate: str | None) -> Phase:
    if state.ended:
        return Phase.DONE
    return _PHASES.get(substate or "", Phase.QUEUED if state is State.PENDING else Phase.EXECUTING)


@frozen
class Arrival:
    """A job that the far side has taken."""

    parcel: Parcel
    native_id: str
    is_held: bool
    """It cannot start there before `RemotePeer.release`."""


class RemotePeer(ABC):
    def __init__(self, endpoint: HttpEndpoint) -> None:
        self._endpoint = endpoint

    def _batches(self, members: Sequence[T]) -> Iterator[Sequence[T]]:
        return in_batches(members, self._endpoint.settings.batch_size)

    @abstractmethod
    def handshake(self) -> None:
        """Raise if nothing should be sent now. A failure of `send` may leave its job in doubt."""

    @abstractmethod
    def send(self, parcel: Parcel) -> Arrival:
        """The job is held there, if the far side and the credential allow that."""

    @abstractmethod
    def release(self, arrivals: Sequence[Arrival]) -> None:
        """Let these held jobs start."""

    @abstractmethod
    def reports(self, handles: Sequence[Handle]) -> list[Report]:
        """Report those that the far side has. A job that awaits `release` is SUBMITTING."""

    @abstractmethod
    def cancel(self, handles: Sequence[Handle]) -> None:
        """Cancel the jobs there. One that is gone is no error."""
