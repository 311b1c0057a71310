"""What admission and activation filters are given."""

from abc import ABC, abstractmethod

from attrs import frozen

from besgate.model import Resources


@frozen
class Submitter:
    """Whose job it is."""

    owner: str
    """The name that the job is owned under."""
    identity: str
    """The whole name that their credential proved; for a portal's user, `USER via PORTAL`."""
    account: str | None = None
    """The Unix account that their job runs as, unless its `user` names another."""
    shared_accounts: frozenset[str] = frozenset()
    """Those of their accounts on which they are not known to have a shell of their own."""


@frozen(kw_only=True)
class Applicant:
    """A job that an `ActivationFilter` counts, or decides on. Each member of a sweep is one."""

    id: int
    owner: str
    identity: str | None = None
    """Who submitted it, where the map gave them another name to own it under."""
    account: str
    backend: str
    resources: Resources


class ActivationFilter(ABC):
    """One round of deciding which jobs may go to their schedulers.

    Every active job is counted first. The waiting ones then come in their turn, and each that no
    filter has an obstacle for is counted too. A job is active until its run is over.
    """

    @abstractmethod
    def count(self, job: Applicant) -> None:
        """Note that the job is active."""

    @abstractmethod
    def obstacle(self, job: Applicant) -> str | None:
        """Why the job must go on waiting, or None. It is stored, so keep it from changing often."""
