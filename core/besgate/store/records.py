"""The values that go into the store and come out of it."""

import enum
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from datetime import UTC, datetime
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from attrs import field, frozen
from msgspec import Struct, structs

from besgate.model import JobInfo, Node, Outcome, Phase, Queue, Refusal, Role, State, Usage

K = TypeVar("K")
T = TypeVar("T")

IN_FLIGHT = (Phase.SUBMITTING, Phase.QUEUED, Phase.HELD, Phase.EXECUTING, Phase.SUSPENDED)
"""The phases in which the scheduler has the job, or may have."""

PURGED = 0.0
"""The expiry of a job that is to go now, whatever any clock says."""

PIECE = 2000
"""About how many rows a commit has, of work that takes many."""
JOBS_PER_PIECE = 500
"""How many stored jobs it changes, as each has events and many indexes."""

VIA = " via "
"""Between a portal's user and the portal, in the name that their jobs are owned under."""


class Block(enum.IntFlag):
    """What a job waits for before it may go to its scheduler. The values are stored."""

    UPLOADS = 1
    RELEASE = 2
    DEPENDENCIES = 4
    STAGE_IN = 8
    ACTIVATION = 16
    TURN = 32
    RETRACE = 64
    """Since a restore, only its directory can tell which attempt it has in flight."""

    @property
    def phase(self) -> Phase:
        """Inputs are fetched once nothing else is missing, and activation comes last."""
        if self & ~(Block.STAGE_IN | Block.ACTIVATION) or self == Block.ACTIVATION:
            return Phase.WAITING
        return Phase.STAGING_IN if self else Phase.READY

    @property
    def reason(self) -> str | None:
        causes = [cause for block, cause in _AWAITED.items() if block in self]
        return f"it waits for {' and '.join(causes)}" if causes else None


_AWAITED = {
    Block.UPLOADS: "its uploads",
    Block.RELEASE: "its release",
    Block.DEPENDENCIES: "the jobs that it depends on",
    Block.TURN: "its turn in the sweep",
}


def is_barred(bars: Set[str], name: str) -> bool:
    return name in bars or name.partition(VIA)[2] in bars


class JobRecord(Struct, frozen=True, kw_only=True, gc=False):
    """A row of `jobs`. The front creates it, and may set `stop` and `expires_at`; the engine
    changes the rest."""

    id: int
    owner: str
    account: str
    identity: str | None = None
    """Who submitted it, where the map gave them another name to own it under."""
    reach: Sequence[str] | None = None
    """None if its submitter has a shell on the account. Otherwise, what it may reach beyond its own
    files: paths that are its owner's, and places that the site set, as `stdout` or `staging.2`."""
    template_token: str | None = None
    """See `Caller.template_token`."""
    backend: str
    parent: int | None = None
    members: Mapping[str, int] | None = None
    """For a sweep, which never runs itself: how many are in each state, or have each outcome."""
    takes_turns: bool = False
    """For a sweep: only so many members are let go, and then one for each that ends."""
    name: str | None = None
    notices: tuple[str, ...] = ()
    project: str | None = None
    labels: Mapping[str, str] = {}
    idempotency_key: str | None = None
    request_digest: str | None = None
    slots: int = 1
    priority: int = 0
    resources: Mapping[str, Any] = {}
    """The fields of its `Resources` that are set."""
    array_key: str | None = None
    """Jobs with the same key can be one native array."""
    line: str
    """It is the same for an owner's jobs that ask for much the same, and so wait for the same."""
    rerunnable: bool = False
    has_staging: bool = False
    """It has sources, targets or uploads."""
    stages_out: bool = False
    """It has targets, or files to delete."""
    home: str
    """The directory that the service makes for the job, with its scripts, claims and records."""
    directory: str
    """Where the program runs."""
    blocks: Block = Block(0)
    phase: Phase
    state: State
    substate: str | None = None
    reason: str | None = None
    attempt: int = 0
    tag: str | None = None
    """None while there is no open attempt."""
    native_id: str | None = None
    doubts: int = 0
    """Its unknown submits: how many ended in a time-out or a strange message."""
    reruns: int = 0
    """How often it has been run again, other than on request."""
    requeue: bool = False
    """Its attempt is to be ended, and another made."""
    requeue_key: str | None = None
    """The idempotency key of the last request for that."""
    queue: str | None = None
    hosts: tuple[str, ...] = ()
    stop: Outcome | None = None
    """A stored request to end the job, as the outcome that it will then have."""
    verdict: Outcome | None = None
    """The scheduler's ending, as it was seen. One that outranks the exit record stays, with its
    words in `reason`. While the job stages out, it is the outcome that the job will have."""
    verdict_at: float | None = None
    """The `Report.decided_at` of the scheduler's verdict."""
    outcome: Outcome | None = None
    exit_code: int | None = None
    usage: Mapping[str, Any] | None = None
    """The fields of a `Usage`, of its last run."""
    earlier_usage: Mapping[str, Any] | None = None
    """The same of the runs before, added up, and with their `core_time`."""
    created_at: float
    started_at: float | None = None
    ended_at: float | None = None
    expires_at: float | None = None
    """A member has none, and goes with its sweep. `PURGED` if it is to go at once."""
    has_termination: bool = False
    """Its owner has chosen that time, so no setting changes it."""
    removes_results: bool = False
    linked_by: int | None = None
    """The job whose end its removal waits for."""

    @property
    def shown_phase(self) -> Phase:
        """The phase that clients are to see. The state model turns it into a state."""
        if self.members is not None and self.started_at:
            return Phase.EXECUTING
        return Phase.HELD if Block.RELEASE in self.blocks else self.phase

    def changed(self, **changes: Any) -> "JobRecord":
        return structs.replace(self, **changes)

    @property
    def run_ids(self) -> range:
        """The ids of the jobs that run: its own, or those of its members, which follow it."""
        size = sum((self.members or {}).values())
        return range(self.id + bool(self.members), self.id + 1 + size)

    def usage_so_far(self, seconds: float | None) -> dict[str, Any] | None:
        """Its last run and those before. That took `seconds`, unless its scheduler says better."""
        total = {name: amount for name, amount in (self.usage or {}).items() if amount is not None}
        if seconds is not None:
            total.setdefault("wall_time", seconds)
        if {"wall_time", "cpus"} <= total.keys():
            total["core_time"] = total["wall_time"] * total["cpus"]
        for name, earlier in (self.earlier_usage or {}).items():
            if name in ("wall_time", "core_time", "cpu_time", "network"):
                total[name] = total.get(name, 0) + earlier
            else:
                total[name] = max(total.get(name, 0), earlier)
        return total or None

    def info(self) -> JobInfo:
        """As clients see it."""
        info = JobInfo.__new__(JobInfo)  # so that the fields which both have are copied in bulk
        vars(info).update(
            zip(_ALSO_SHOWN, _also_shown(self), strict=True),
            outcome=self.outcome and str(self.outcome),
            members=by_state(self.members) if self.members else None,
            attempts=self.attempt,
            waits_for=_awaited(self.phase, self.blocks),
            cancel_requested=self.stop is Outcome.CANCELLED,
            usage=self._shown_usage(),
            created_at=_moment(self.created_at),
            started_at=_moment(self.started_at),
            ended_at=_moment(self.ended_at),
            expires_at=_moment(self.ended_at if self.expires_at == PURGED else self.expires_at),
        )
        return info

    def _shown_usage(self) -> Usage | None:
        used, began, ended = self.usage, self.started_at, self.ended_at
        if self.earlier_usage:
            used = self.usage_so_far(ended - began if began and ended else None)
        return (
            Usage(**{name: n for name, n in used.items() if name != "core_time"}) if used else None
        )

    def is_barred(self, bars: Set[str]) -> bool:
        return any(
            is_barred(bars, name) for name in (self.owner, self.account, self.identity or "")
        )


_ALSO_SHOWN = [name for name in JobInfo.__annotations__ if name in JobRecord.__struct_fields__]
_also_shown = attrgetter(*_ALSO_SHOWN)


@frozen(kw_only=True)
class Description:
    """A job as it was admitted, without its secrets, and what the filters made of it."""

    job: Mapping[str, Any]
    """The fields of its `Job` that are set."""
    options: Mapping[str, str] = field(factory=dict)
    launch: Mapping[str, Any] = field(factory=dict)
    posix: bool = False
    """Whether its JSDL is to be written with POSIXApplication."""
    document: str | None = None
    """A sweep's own JSDL, which `Job` cannot hold."""
    avoided: tuple[str, ...] = field(default=(), converter=tuple)
    """The nodes that the options keep it off, since a requeue."""
    revision: int = 0
    submitter: Mapping[str, Any] | None = None
    """If the job has an extension: who sent it, so that the extension's plugin can act as them."""


NEW_ID = "\x01"
"""In a new job's paths, stands for its id, or its sweep's. No job can hold this character."""


class NewJob(Struct, kw_only=True, gc=False):
    """A job to be stored, a sweep, or one of its members."""

    record: JobRecord
    """The store gives it its id and its parent. Its paths may hold `NEW_ID`."""
    description: Description
    own: Mapping[str, Any] = {}
    """Fields of its job that replace the description's, which like jobs then share."""
    shared: Description | None = None
    """For a sweep: it and its members are stored as their differences from this."""
    sealed: bytes | None = None
    """The staging with its credentials, if there are any."""
    surroundings: bytes | None = None
    """Those, and the other `SECRET_FIELDS` that it has, sealed."""
    dependencies: Sequence[tuple[int, str]] = ()
    """Each job that it waits for, and the field of `Job` that names it."""
    max_unfinished: float = math.inf
    """It is not stored if its owner would then have more."""


def weight_of(job: object) -> int:
    """Roughly how many rows it makes."""
    return 1 + (len(job.record.labels) + len(job.dependencies) if isinstance(job, NewJob) else 0)


class ApplicantRow(NamedTuple):
    """What the activation filters need of a job. Each round reads all of them, so it is light."""

    id: int
    owner: str
    account: str
    backend: str
    identity: str | None
    priority: int
    reason: str | None
    resources: str
    """As JSON."""

    @classmethod
    def of(cls, job: JobRecord) -> "ApplicantRow":
        return cls._make([*attrgetter(*cls._fields[:-1])(job), json.dumps(job.resources)])


@frozen
class LeftoverRow:
    """A directory in which an expired job has left results."""

    id: int
    owner: str
    account: str
    name: str | None
    home: str
    ended_at: float


@frozen(kw_only=True)
class Dependency:
    """A row of `dependencies` whose awaited job has ended."""

    job_id: int
    awaited_id: int
    kind: str
    """The field of `Job` that names it, such as "after_success"."""
    outcome: Outcome = field(converter=Outcome)


@frozen(kw_only=True)
class Revision:
    """A job's description after a change, less its script: all of a sweep's may be changed."""

    description: Description
    columns: Mapping[str, Any]
    """The fields of `JobRecord` that follow from it."""


@frozen(kw_only=True)
class Request:
    """Something that the engine is to do to a job."""

    number: int = 0
    job_id: int
    owner: str = ""
    backend: str
    action: str
    """An `Action`, or START."""
    by_admin: bool = False
    key: str | None = None
    revision: Revision | None = None


START = "start"
"""The action that ends a job's wait for its uploads."""


@frozen(kw_only=True)
class Commit:
    """All that one of the engine's transactions writes."""

    now: float
    changed: dict[int, JobRecord] = field(factory=dict)
    before: dict[int, JobRecord] = field(factory=dict)
    """Each changed job as it was. Only the columns that differ are written."""
    steps: list[JobRecord] = field(factory=list)
    """A job as it was at each change that clients can see. Each becomes an event."""
    strays: list["Stray"] = field(factory=list)
    descriptions: dict[int, Description] = field(factory=dict)
    answers: dict[int, Refusal | None] = field(factory=dict)
    """By the request's number. None says that it was carried out."""


@frozen(kw_only=True)
class Stray:
    """An attempt that can no longer run, and is cancelled if it shows before the time is up."""

    tag: str
    backend: str
    account: str
    home: str
    watch_until: float


@frozen
class Trouble:
    """Why the last call to a scheduler failed."""

    words: str
    is_ours: bool
    """Our own worker failed, which says nothing of the scheduler."""


@frozen
class Delays:
    """Why the jobs in one phase of one backend wait."""

    reasons: Mapping[str, str] = field(factory=dict)
    """By line."""
    under_way: tuple[int, ...] = ()
    """The jobs in those lines that do not wait."""

    def of(self, job: JobRecord) -> str | None:
        return None if job.id in self.under_way else self.reasons.get(job.line)


@frozen
class Inventory:
    nodes: tuple[Node, ...]
    queues: tuple[Queue, ...] = ()
    advertisement: str | None = None


@frozen
class Removal:
    """A person who has gone: an administrator said so, or their account's name has a new uid."""

    name: str
    at: float
    has_new_uid: bool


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
    metrics: bool = False
    templates: tuple[str, ...] = field(default=(), converter=tuple)
    created_at: float
    expires_at: float | None = None


@cache
def _awaited(phase: Phase, blocks: Block) -> tuple[str, ...]:
    if phase in IN_FLIGHT:
        return ("release",) if phase is Phase.HELD else ()
    if blocks == Block.ACTIVATION:  # which comes last
        return ("activation",)
    return tuple(str(block.name).lower() for block in blocks & ~(Block.STAGE_IN | Block.ACTIVATION))


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def by_state(counts: Mapping[str, int]) -> dict[str, int]:
    states = dict.fromkeys(map(str, State), 0)
    for key, count in counts.items():
        states[key if key in states else Outcome(key).state] += count
    return states


def agreed(values: Iterable[str | None]) -> str | None:
    """What all of a sweep's members have, if they have the same."""
    return distinct.pop() if len(distinct := set(values)) == 1 else None


def pieces(members: Iterable[T], weigh: Callable[[T], int] | None = None) -> Iterator[list[T]]:
    """Each is little enough for one commit, which every other writer has to wait for."""
    piece, weight = list[T](), 0
    for member in members:
        piece.append(member)
        if (weight := weight + (weigh(member) if weigh else PIECE // JOBS_PER_PIECE)) >= PIECE:
            yield piece
            piece, weight = [], 0
    if piece:
        yield piece


def grouped(members: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups
