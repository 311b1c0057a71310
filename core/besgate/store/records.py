"""The rows, as values."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from attrs import field, fields, frozen
from attrs.converters import optional

from besgate.model import Node, Outcome, Phase, Queue, Role, State

IN_FLIGHT = (Phase.SUBMITTING, Phase.QUEUED, Phase.HELD, Phase.EXECUTING, Phase.SUSPENDED)
"""In which the scheduler has the job, or may have."""

VIA = " via "
"""Between a portal's user and the portal, in the name that their jobs are owned under."""


def is_barred(bars: Set[str], name: str) -> bool:
    return name in bars or name.partition(VIA)[2] in bars


@frozen(kw_only=True)
class JobRecord:
    """A row of `jobs`. The front creates it and may set `stop`; the engine changes the rest."""

    id: int
    owner: str
    account: str
    identity: str | None = None
    """Who submitted it, where the map gave them another name to own it under."""
    backend: str
    parent_id: int | None = None
    name: str | None = None
    project: str | None = None
    labels: Mapping[str, str] = field(factory=dict)
    idempotency_key: str | None = None
    request_digest: str | None = None
    slots: int = 1
    rerunnable: bool = False
    staged: bool = False
    """It has sources, targets or uploads."""
    stages_out: bool = False
    """It has targets, or files to delete."""
    home: str
    """The directory that the service makes for the job, with its scripts, claims and records."""
    directory: str
    """Where the program runs."""
    phase: Phase = field(converter=Phase)
    state: State = field(converter=State)
    substate: str | None = None
    reason: str | None = None
    attempt: int = 0
    tag: str | None = None
    """None while there is no open attempt."""
    native_id: str | None = None
    doubts: int = 0
    """How many submissions ended in a time-out or a strange message."""
    queue: str | None = None
    hosts: tuple[str, ...] = field(default=(), converter=tuple)
    stop: Outcome | None = field(default=None, converter=optional(Outcome))
    """A stored request to end the job, as the outcome that it will then have."""
    verdict: Outcome | None = field(default=None, converter=optional(Outcome))
    """The scheduler's, kept from when it was first seen, with its words in `reason`. While the job
    stages out, it is the outcome that the job will have."""
    outcome: Outcome | None = field(default=None, converter=optional(Outcome))
    exit_code: int | None = None
    usage: Mapping[str, Any] | None = None
    """The fields of a `Usage`."""
    created_at: float
    started_at: float | None = None
    ended_at: float | None = None
    expires_at: float | None = None

    def is_barred(self, bars: Set[str]) -> bool:
        return any(
            is_barred(bars, name) for name in (self.owner, self.account, self.identity or "")
        )

    @classmethod
    def of(cls, row: Sequence[Any]) -> "JobRecord":
        return cls(**dict(zip(JOB_FIELDS, row, strict=True)))


JOB_FIELDS = [member.name for member in fields(JobRecord)]


@frozen(kw_only=True)
class NewJob:
    """A job to be stored. `record` is called with its id, once that is known."""

    owner: str
    idempotency_key: str | None
    record: Callable[[int], JobRecord]
    jsdl: bytes
    options: Mapping[str, str]
    sealed: bytes | None = None
    """Its staging with the credentials, if it has any."""
    max_unfinished: float = math.inf
    """It is not stored if its owner has as many."""


@frozen(kw_only=True)
class Stray:
    """An attempt that can no longer run, and is cancelled if it shows before the time is up."""

    tag: str
    backend: str
    account: str
    home: str
    watch_until: float


@frozen
class Inventory:
    nodes: tuple[Node, ...]
    queues: tuple[Queue, ...]


@frozen(kw_only=True)
class User:
    name: str
    account: str | None
    role: Role = field(converter=Role)
    created_at: float


@frozen(kw_only=True)
class TokenRecord:
    id: str
    hash: str = field(repr=False)
    identity: str
    account: str | None = None
    claims: Mapping[str, Any] = field(factory=dict)
    role: Role = field(converter=Role)
    parent: str | None = None
    """The token that it was got with, and is revoked with."""
    label: str | None = None
    read_only: bool = False
    templates: tuple[str, ...] = field(default=(), converter=tuple)
    created_at: float
    expires_at: float | None = None
