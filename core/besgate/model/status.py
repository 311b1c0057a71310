"""Where a job is in its life, and what can be done to it once it has been submitted."""

import enum
from collections.abc import Mapping
from datetime import datetime

from attrs import field, frozen

from besgate.model import checks
from besgate.model.checks import doc, flag, optional, printable
from besgate.model.codec import Bytes, Duration
from besgate.model.errors import PROBLEM_TYPE, BesgateError, from_problem
from besgate.model.resources import Resources, as_resources


class State(enum.StrEnum):
    """The five states of OGSA-BES."""

    PENDING = "Pending"
    RUNNING = "Running"
    FINISHED = "Finished"
    FAILED = "Failed"
    CANCELLED = "Cancelled"

    @property
    def ended(self) -> bool:
        """Whether it is Finished, Failed or Cancelled."""
        return self not in (State.PENDING, State.RUNNING)


class Phase(enum.StrEnum):
    """What the engine knows of a job. A state model turns it into what clients see."""

    WAITING = "waiting"
    STAGING_IN = "staging_in"
    READY = "ready"
    SUBMITTING = "submitting"
    QUEUED = "queued"
    HELD = "held"
    EXECUTING = "executing"
    SUSPENDED = "suspended"
    STAGING_OUT = "staging_out"
    DONE = "done"


class Outcome(enum.StrEnum):
    """How a job ended. The set is open, so `JobInfo.outcome` is a plain string."""

    SUCCEEDED = "succeeded"
    EXIT_NONZERO = "exit_nonzero"
    SIGNAL = "signal"
    TIME_LIMIT = "time_limit"
    OUT_OF_MEMORY = "out_of_memory"
    NODE_FAILURE = "node_failure"
    PREEMPTED = "preempted"
    CANCELLED = "cancelled"
    REJECTED = "rejected"
    START_FAILURE = "start_failure"
    STAGING = "staging"
    DEPENDENCY = "dependency"
    LOST = "lost"
    FAILED = "failed"

    @property
    def state(self) -> State:
        """The state of a job that has ended so. One that exits with any code is Finished."""
        if self in (Outcome.SUCCEEDED, Outcome.EXIT_NONZERO):
            return State.FINISHED
        return State.CANCELLED if self is Outcome.CANCELLED else State.FAILED


@frozen(kw_only=True)
class Usage:
    """What a job used, as far as its scheduler says."""

    wall_time: Duration | None = None
    cpu_time: Duration | None = None
    cpus: int | None = optional("The CPUs that it was given.")
    max_memory: Bytes | None = optional("Its peak resident memory.")
    disk: Bytes | None = optional("The disk space that it took.")
    network: Bytes | None = optional("What it sent and received.")


@frozen(kw_only=True, slots=False)  # with slots, it takes twice as long to make
class JobInfo:
    """A job as the service last knew it."""

    id: int
    name: str | None
    state: State
    substate: str | None = field(metadata=doc("The state model's refinement, such as Queued."))
    outcome: str | None = field(metadata=doc(f"How it ended: {', '.join(Outcome)}, or another."))
    exit_code: int | None = field(metadata=doc("128 plus a signal's number for death by signal."))
    reason: str | None = field(metadata=doc("Why it waits, or how it ended, for people."))
    owner: str = field(metadata=doc("The user who submitted it."))
    account: str = field(metadata=doc("The Unix account that it runs as."))
    project: str | None = field(metadata=doc("The project that it is charged to."))
    backend: str
    native_id: str | None = field(metadata=doc("The scheduler's id for it."))
    queue: str | None = field(metadata=doc("Its queue, as the scheduler says or as it asked."))
    hosts: tuple[str, ...] = field(metadata=doc("The nodes that it runs on, or ran on."))
    directory: str = field(metadata=doc("Its working directory. If forwarded, it may be empty."))
    parent: int | None = field(metadata=doc("The sweep that it is a member of."))
    members: Mapping[str, int] | None = field(
        default=None, hash=False, metadata=doc("For a sweep: its members in each state.")
    )
    labels: Mapping[str, str] = field(hash=False)
    attempts: int = field(metadata=doc("How often it was sent to the scheduler."))
    waits_for: tuple[str, ...] = optional(
        "What it waits for: uploads, release, dependencies, turn, activation.", default=()
    )
    notices: tuple[str, ...] = optional(
        "Warnings about its script, such as what had to be changed to run it.", default=()
    )
    cancel_requested: bool
    usage: Usage | None = field(metadata=doc("Of all its runs."))
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    expires_at: datetime | None = field(metadata=doc("When its record and inputs are removed."))
    removes_results: bool = flag("Whether what it made and did not deliver is removed then too.")
    linked_by: int | None = optional(
        "A job that links to its directory, and so holds up its removal."
    )

    @property
    def member_ids(self) -> range:
        """The ids of a sweep's members, in the order of its values. Empty for any other job."""
        return range(self.id + 1, self.id + 1 + sum((self.members or {}).values()))


@frozen(kw_only=True)
class UsageTotal:
    """What one owner's or project's jobs used. A sum is null if nothing of it is known."""

    name: str | None = field(metadata=doc("The owner or project; null for jobs in no project."))
    jobs: int
    wall_time: Duration | None = field(metadata=doc("The sum over all runs that have ended."))
    core_time: Duration | None = field(metadata=doc("Wall time times CPUs, where both are known."))
    cpu_time: Duration | None
    jobs_with_cpu_time: int = field(metadata=doc("How many jobs `cpu_time` is the sum of."))
    max_memory: Bytes | None = field(metadata=doc("The highest peak of any one job."))


@frozen(kw_only=True)
class Event:
    """One visible change of a job's state."""

    number: int = field(metadata=doc("Higher for each later event, of whichever job."))
    job: int
    parent: int | None = optional("The sweep that the job is in.")
    at: datetime
    state: State
    substate: str | None
    outcome: str | None = None
    exit_code: int | None = None
    reason: str | None


class Action(enum.StrEnum):
    """What `Client.control` can do to jobs."""

    CANCEL = "cancel"
    HOLD = "hold"
    RELEASE = "release"
    SUSPEND = "suspend"
    RESUME = "resume"
    REQUEUE = "requeue"
    MODIFY = "modify"
    PURGE = "purge"


@frozen(kw_only=True)
class Change:
    """What `modify` or `requeue` changes. All that is not given stays as it is."""

    resources: Resources = field(
        default=Resources(), converter=as_resources, metadata=doc("The fields to replace.")
    )
    termination_time: datetime | None = optional("When the job is to be removed.", checks.zoned)
    elsewhere: bool = flag("For `requeue`: avoid the nodes that the job runs on now.")


@frozen
class Refusal:
    """Why a request for many jobs failed for one of them. Its fields are a problem document's."""

    type: str = field(metadata=doc("The kind of error, as `urn:besgate:problem:CODE`."))
    detail: str
    names: tuple[str, ...] = ()

    @property
    def exception(self) -> BesgateError:
        """What the same request would have raised, had it been for this job alone."""
        return from_problem(self.type, self.detail, self.names)


def refusal_of(error: BesgateError) -> Refusal:
    names = tuple(map(printable, error.names))
    return Refusal(PROBLEM_TYPE + error.code, printable(str(error)), names)


@frozen
class Result:
    """What became of one job in a request for many."""

    id: int | None = field(metadata=doc("Null for a job that was not accepted."))
    error: Refusal | None = None
