"""The interface that a scheduler's plugin implements, with its settings."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from typing import ClassVar, Generic, TypeVar

from attrs import field, frozen
from attrs.validators import ge, gt, optional

from besgate.backend.attempts import (
    BackendError,
    Handle,
    Inheritance,
    JobLines,
    Rejected,
    Report,
    Submission,
)
from besgate.model import Action, Allowance, Duration, Node, Queue


@frozen(kw_only=True)
class Settings:
    """The keys of a `[backends.NAME]` table. A driver subclasses this to add its own."""

    slots: int = field(default=5000, validator=gt(0))
    """How much may be in the scheduler at once; the rest waits in besgate. A job takes one slot
    unless a filter says more. A user's jobs that have not started get at most half."""
    min_poll_interval: Duration = field(default=0.5, validator=gt(0))
    """The pause between polls just after something changed. Submissions can quadruple it."""
    max_poll_interval: Duration = field(default=10.0, validator=gt(0))
    """What that pause grows to while nothing changes. It is also the longest back-off."""
    inventory_interval: Duration = field(default=60.0, validator=gt(0))
    """How often the nodes and queues are read."""
    access_interval: Duration = field(default=300.0, validator=gt(0))
    """How often the rules on who may use the queues are read."""
    grace: Duration = field(default=60.0, validator=ge(0))
    """How long a job may be unlisted, or its exit record invisible, before it is judged without."""
    timeout: Duration = field(default=60.0, validator=gt(0))
    """The time limit of one call to the scheduler."""
    allow_native: tuple[str, ...] | None = None
    """The native options that jobs may pass, as shell patterns: `["mail-*", "licenses"]`. By
    default, any that the driver takes; but only harmless ones where a ceiling, quota or template
    applies, and for confined users and shared accounts."""
    default_queue: str | None = None
    """The queue of the jobs that name none."""
    options: Mapping[str, str] = field(factory=dict)
    """Native options for every job, which replace any filter's: `{ qos = "portal" }`."""
    prologue: tuple[str, ...] = ()
    """Shell lines to run before each job's own `setup`."""
    named_resources: Mapping[str, Mapping[str, str]] = field(factory=dict)
    """Native options for each of a job's `named` resources, with its value in place of `{}`: `{
    fpga = { gres = "fpga:{}" } }`. An option that is set already gets it after a comma."""
    max_array_size: int = field(default=1000, validator=gt(0))
    """The most jobs in one native array. 1 sends each by itself; no other number binds a script's
    own array."""
    coalesce: bool = False
    """Whether a user's separate jobs that wait together, and are alike, go as one native array.
    They then share a name in the scheduler, and one that cancels its array there ends them all."""
    poll_by_user: bool | None = None
    """At a site: whether to poll as each user. By default, only if the scheduler hides jobs."""
    preference: float = 0
    """Of the backends that can take a job, the one with the highest gets it."""
    spill_at: int | None = field(default=None, validator=optional(gt(0)))
    """With this many jobs pending, the backend ranks after all that are not full."""
    routed: bool = True
    """If false, the backend gets only the jobs that name it."""
    file_systems: tuple[str, ...] | None = None
    """Which of the service's `file_systems` this backend's nodes have. By default, all."""

    def allows_native(self, name: str) -> bool:
        """Whether `allow_native` has the option, or is not set."""
        allowed = self.allow_native
        return allowed is None or any(fnmatchcase(name, pattern) for pattern in allowed)


@frozen(kw_only=True)
class Booking:
    """A reservation to make. Its times are in UTC, and in whole seconds."""

    tag: str
    """Its name in the scheduler: random, and of lower-case letters and digits, a letter first."""
    start: datetime
    """If this has just passed, the reservation starts as soon as it can."""
    end: datetime
    slots: int
    """The number of CPU cores, on any nodes."""
    users: tuple[str, ...]
    """The Unix accounts whose jobs may run in it."""
    queue: str | None = None


@frozen(kw_only=True)
class Booked:
    """What the scheduler says of one of its reservations. What it does not say is None."""

    tag: str
    native_id: str
    options: Mapping[str, str]
    """The native options that put a job in it."""
    queue: str | None = None
    """The queue that such a job must be in."""
    start: datetime | None = None
    end: datetime | None = None
    slots: int | None = None
    hosts: tuple[str, ...] = ()
    confirmed: bool = True
    """False while the scheduler has yet to decide."""


class Capability(enum.StrEnum):
    """What a backend can do beyond running a job. The conformance kit tests each that it has."""

    QUEUEING = "queueing"
    """A scheduler of its own keeps jobs waiting, so besgate may submit more than can run."""
    LISTING = "listing"
    """It finds jobs by tag, polls them in batches, and lists its nodes."""
    CANCELS = "cancels"
    """A job that is cancelled in the scheduler is never reported as SUCCEEDED. Without that, a job
    that exits with 0 after SIGTERM has the outcome `signal`, whatever the report says."""
    WALL_TIME_LIMIT = "wall_time_limit"
    """A job that is ended at its wall time has the outcome `time_limit`."""
    MEMORY_LIMIT = "memory_limit"
    """A job that is ended for its memory has the outcome `out_of_memory`."""
    USAGE = "usage"
    """The report of an ended job has its `usage`."""
    HOLD = "hold"
    """`Backend.control` holds and releases. Without that, a job that is to be held is taken out of
    the scheduler, and submitted again on its release."""
    SUSPEND = "suspend"
    """`Backend.control` suspends and resumes."""
    MODIFY = "modify"
    """`Backend.alter` changes the wall time of a job where it is."""
    ARRAYS = "arrays"
    """`Backend.submit` takes arrays."""
    OWN_INDICES = "own_indices"
    """An array can have `Submission.indices` and a throttle."""
    OWN_REQUEUE = "own_requeue"
    """A job that its owner requeues in the scheduler runs again, though it is not `rerunnable`.
    See `JobLines.requeued`."""
    LOSSES = "losses"
    """`Backend.lost` tells a waiting job that the scheduler has lost from one that was cancelled,
    and the first is submitted again."""
    RESERVATIONS = "reservations"
    """It has `Backend.reserve`, `reservations` and `unreserve`, for advance reservations."""


SettingsT = TypeVar("SettingsT", bound=Settings)


class Backend(ABC, Generic[SettingsT]):
    """A scheduler's driver, registered in the entry-point group `besgate.backends`.

    A backend keeps no state between calls, because each of the service's processes has its own
    instance, calls it from several threads and may be replaced at any time. A method that fails as
    a whole raises a `BackendError`. It never answers with a part of the truth: a job that is
    missing from a report is taken to be gone.

    At a site, a method marked "as the user" runs as the job's Unix account, and one marked "as the
    service" as the service's.
    """

    settings_class: ClassVar[type[Settings]] = Settings
    """The attrs class that the backend's table is read into, as `self.settings`."""
    id_variable: str = ""
    """The environment variable in which a running job finds its native id, if there is one.
    Without it, a job that the scheduler starts a second time never runs, even if `rerunnable`."""
    capabilities: frozenset[Capability] = frozenset()
    """What it can do beyond running a job. An instance may set its own, by its settings."""
    has_operators = True
    """With QUEUEING: whether the scheduler itself checks who may act on a job. At a site, the
    service's account then tries to cancel or control a job if its owner cannot."""
    operator_only: frozenset[Action] = frozenset()
    """The actions that the scheduler allows only its operators, and so the service only its
    administrators. MODIFY stands for giving a running job more wall time."""
    shares_files = True
    """Whether its jobs see the service's file systems as they run."""
    courier: str | None = None
    """For a scheduler that copies files to its nodes and back: the body of a shell function by
    which a node reaches the job's own directory, and so its claim. It is called with `link TEXT
    NAME`, which makes a symbolic link and fails if the name exists; `read NAME`, which exits with 2
    if there is no such file; `append NAME`, which takes standard input and may create the file; or
    `remove NAME`. Reading and appending follow links. See also `Submission.inputs`."""
    array_index: str
    """With ARRAYS: shell text for the index of the member that runs, such as `$TASK_ID`."""
    array_member_id: str
    """With ARRAYS: shell text for that member's native id, as `member_id` gives it."""
    index_variable: str
    """With OWN_INDICES: the variable in which a member finds its index. A sweep over just that
    name, as a script's array is, goes as one array with its own indices."""

    underlying_driver: tuple[str, Settings] | None = None
    """For a backend that is another way to reach some driver's scheduler: that driver's name and
    settings. Its JSDL filters, directives and native options then apply."""

    def __init__(self, settings: SettingsT, wake: Callable[[], None] = lambda: None) -> None:
        self.settings = settings
        self.wake = wake
        """Call this, from any thread, to have the engine poll soon."""

    @abstractmethod
    def submit(self, submissions: Sequence[Submission]) -> Sequence[str | BackendError | None]:
        """As the user: submit the jobs. Return for each, in order, its native id, its error, or
        None if it was not tried. `submit_each` does this with one call for each job. An id that is
        an `Accepted` brings the scheduler's warnings to the user."""

    @abstractmethod
    def find(self, handles: Sequence[Handle]) -> Sequence[Report]:
        """Report every job that has one of the handles' tags. The native ids may be unknown, as
        after a submission that gave no answer."""

    def poll(self, handles: Sequence[Handle]) -> Sequence[Report]:
        """Report the jobs that the scheduler still knows. Every handle has its native id.

        The number of calls must not grow with the batch. Include other jobs with the same tags,
        where that costs nothing. By default this is `find`; override it to add accounting records.
        """
        return self.find(handles)

    @abstractmethod
    def cancel(self, handles: Sequence[Handle]) -> Sequence[BackendError | None]:
        """As the user: end each job whose id and tag both match, and return for each None or its
        error. A job that is gone is no error. See also `has_operators`."""

    @abstractmethod
    def nodes(self) -> Sequence[Node]:
        """List every compute node."""

    @abstractmethod
    def queues(self) -> Sequence[Queue]:
        """List every queue."""

    def access_rules(self) -> Mapping[str, str]:
        """Ask the scheduler who may use its queues, in a number of calls that does not grow with
        the users. Return any texts, such as its output, under any names: only `allowances` reads
        them."""
        return {}

    def allowances(
        self, rules: Mapping[str, str], user: str, groups: Sequence[str]
    ) -> Mapping[str, Sequence[Allowance]]:
        """Work out from the `access_rules` how a Unix account may use each queue.

        A queue that is closed to it has no allowances; leave one out if that is not known. The
        first of the `groups` is the primary one. This is called for a client's request, so it must
        not reach the scheduler.
        """
        return {}

    def member_id(self, array_id: str, index: int) -> str:
        """With ARRAYS: a member's native id, from the one that `submit` gave for the array."""
        raise NotImplementedError

    def control(self, action: Action, handles: Sequence[Handle]) -> None:
        """Hold, release, suspend or resume these jobs in a few calls, as far as that can be done.

        A poll has just shown each with its id and tag, in the phase that the action starts from.
        Another poll says how each has fared, so raise only to pass on the scheduler's complaint.
        A hold must not end a job that has started meanwhile.
        """
        raise Rejected(f"{type(self).__name__} cannot {action} a job")

    def alter(self, handle: Handle, old: Mapping[str, str], new: Mapping[str, str]) -> bool:
        """With MODIFY: change a queued or running job's native options from `old` to `new`.

        Return False if that cannot all be done in place; `changed_options` helps to tell. A job
        that has not started is then submitted anew.
        """
        return False

    def reserve(self, booking: Booking) -> str:
        """As the service: make a reservation under the booking's tag, and give its native id."""
        raise Rejected(f"{type(self).__name__} cannot make advance reservations")

    def reservations(self) -> Sequence[Booked]:
        """As the service: list every reservation, except those that are being deleted."""
        return ()

    def unreserve(self, native_id: str) -> None:
        """As the service: delete a reservation with its jobs. One that is gone is no error."""
        raise Rejected(f"{type(self).__name__} cannot delete advance reservations")

    def postmortem(self, handle: Handle) -> Report | None:
        """As the user: report how a job ended, from the files that the scheduler left in its
        directory. Return None if they do not say."""
        return None

    def lost(self, missing: Mapping[Handle, float | None]) -> Iterable[Handle]:
        """With LOSSES, as the user: which of these the scheduler has lost, as in a crash.

        It took each, and has just ceased to list it. Each comes with the seconds since it was last
        known there, or None if nobody has been watching. Leave out any that a person may have
        cancelled.
        """
        return ()

    def last_messages(self, handle: Handle) -> str:
        """As the user: the lines in which the scheduler says why it ended a job, if its own command
        would have them in the job's log, and they are not there. They are added to it."""
        return ""

    def inheritance(self, submission: Submission) -> Inheritance:
        """As the user: what a job gets of `Submission.surroundings`, which it has. A script's
        `Dialect` has already taken out what its scheduler never passes on."""
        assert submission.surroundings
        return Inheritance.of(submission.surroundings, submission.environment)

    def job_lines(self, submission: Submission) -> JobLines:
        """As the user: what to add to the job script. Not with a `courier`."""
        return JobLines()

    def hides_jobs(self) -> str | None:
        """Say why the service's account cannot poll other accounts' jobs, or None if it can.

        A site then polls as each user. It does that anyway for any job that is missing from a poll,
        so a scheduler that merely leaves such jobs out is safe without this, and only slower.
        """
        return None

    def submit_files(self, submission: Submission) -> Mapping[str, str]:
        """Files that `submit` needs in the job's directory, by name. The service writes them."""
        return {}

    def diagnose(self) -> Iterable[str]:
        """For `besgate doctor`: what is missing on this machine, each with how to mend it."""
        return ()

    def native_specification(self, options: Mapping[str, str]) -> str:
        """The JSDL filters' options as this scheduler's DRMAA library takes them."""
        raise Rejected(f"{type(self).__name__} cannot write a DRMAA native specification")

    def preview(self, submission: Submission) -> Sequence[str]:
        """The command that `submit` would run, for `besgate check`. It must touch nothing."""
        return ()
