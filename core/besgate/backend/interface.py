"""The interface that a scheduler's plugin implements."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

from besgate.backend.attempts import Handle, Report, Submission
from besgate.backend.errors import BackendError, Rejected
from besgate.backend.jobs import Inheritance, JobLines
from besgate.backend.reservations import Booked, Booking
from besgate.backend.settings import Settings
from besgate.model import Action, Allowance, Node, Queue


class Capability(enum.StrEnum):
    """What a backend can do beyond running a job. The conformance kit tests each that it has."""

    QUEUEING = "queueing"
    """A scheduler of its own keeps jobs waiting, may refuse them, and may be unreachable."""
    LISTING = "listing"
    """It finds jobs by tag, polls them in batches, and lists its nodes."""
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
    id_variable: str
    """The environment variable in which a running job finds its native id."""
    capabilities: frozenset[Capability] = frozenset()
    """What it can do beyond running a job. An instance may set its own, by its settings."""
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
        error. A job that is gone is no error. The service tries too, if the user cannot."""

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
