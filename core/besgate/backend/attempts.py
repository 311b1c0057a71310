"""One attempt at a job, as it crosses the `Backend` interface: named, submitted and reported."""

import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

import attrs
from attrs import field, frozen

from besgate.model import Job, Outcome, Phase, Surroundings, Usage

_MEMBER_TAG = re.compile(r"(bg[0-9a-f]+)x([0-9]+)")
# A shell keeps these up to date, so the job script's are not the submitter's.
_OF_THE_SHELL = ("PWD", "OLDPWD", "SHLVL", "_")

OUTPUT_UMASK = "besgate_output_umask"
"""If the job script exports this, the output files are made under it, whatever a profile sets."""


class BackendError(Exception):
    """The result is unknown: after a time-out or a strange message, the call may have worked.

    Any other exception from a backend counts as this one.
    """


class Rejected(BackendError):
    """A definite refusal. The job fails, with the message as its reason."""


class Deferred(BackendError):
    """The user is at one of the scheduler's limits. That user's jobs wait."""


class Unavailable(BackendError):
    """The scheduler was not reached, so nothing happened. The call is tried again later."""


def _shared(text: str | None) -> str | None:
    """A poll can have a hundred thousand reports that say the same."""
    return text and sys.intern(str(text))


@frozen(kw_only=True)
class Handle:
    """One attempt at a job. Schedulers reuse ids, so a job is known by id and tag together."""

    tag: str
    """The attempt's random name: lower-case letters and digits, with a letter first."""
    native_id: str | None
    """The scheduler's id for the job, or None until it has given one."""
    account: str
    """The Unix account that the job runs as."""
    directory: Path
    """The job's own directory, which belongs to the account. A backend may keep files there."""

    @property
    def index(self) -> int | None:
        """Its index in its array, if it is a member of one. See `Submission.indices`."""
        return index_in(self.tag)

    @property
    def submitted(self) -> "Handle":
        """The handle that was given to `submit`: its array's, or else this one."""
        if not (member := _MEMBER_TAG.fullmatch(self.tag)):
            return self
        return attrs.evolve(self, tag=member[1], directory=self.directory.with_name(member[1]))


@frozen(kw_only=True)
class Submission:
    """A job to submit. The user's command and text are behind `script`, out of harm's way."""

    handle: Handle
    job_name: str | None
    """The user's own name for the job, which may be any text. Give the scheduler `label`."""
    script: Path
    """A POSIX sh script with no directives. It needs no arguments and no particular directory."""
    environment: Mapping[str, str]
    """All that the script may inherit, beside what the scheduler itself sets. The script sets
    any of these that it lacks, so a scheduler that passes nothing on needs to do nothing."""
    options: Mapping[str, str]
    """The native options that the JSDL filters chose."""
    array_size: int | None = None
    """For an array, the number of its members. Without `indices` there are two or more, with
    indices from 1."""
    indices: tuple[int, ...] = ()
    """With OWN_INDICES: the user's own, in order. If the scheduler cannot have these, reject the
    array; its members then come again with indices from 1."""
    throttle: int | None = None
    """With `indices`: the most members that may run at once."""
    job: Job | None = None
    """The job, with whole paths and without its surroundings. An array has its first member, if all
    have the same directory and streams. The script sees to all of it, so this is only for making
    what the scheduler says of the job true."""
    first_job: Job | None = None
    """`job`, but an array has its first member if all have one name, and all or none are
    scripts."""
    working_directory: Path | None = None
    """With `job`: where its program runs."""
    is_first_run: bool = True
    """If false, the job goes on in the output files of an earlier attempt."""
    surroundings: Surroundings | None = None
    """The submitter's. See `Backend.inheritance`; their variables may be secret."""
    group: str | None = None
    """The Unix group to submit as, if that is not the process's own. The script changes to it if
    the scheduler has not."""
    homes: tuple[Path, ...] = ()
    """With a `Backend.courier`: the job's own directory, or for an array that of each member."""
    inputs: tuple[str, ...] = ()
    """With a `Backend.courier`: the files and directories to copy from each of the `homes` to where
    `script` starts on the node. The script may leave a file `outputs` there, which names what to
    copy back, one on a line."""

    @property
    def label(self) -> str:
        """The job's name in the scheduler: the user's own made safe, a dot, and the tag."""
        safe = re.sub(r"[^A-Za-z0-9_-]+", "_", self.job_name or "job")[:40]
        return f"{safe if safe[0].isalpha() else 'job_' + safe}.{self.handle.tag}"


class Accepted(str):
    """The native id of a job that has been submitted, with what else the scheduler said."""

    warnings: tuple[str, ...]

    def __new__(cls, native_id: str, warnings: Iterable[str] = ()) -> "Accepted":
        accepted = super().__new__(cls, native_id)
        accepted.warnings = tuple(warnings)
        return accepted


@frozen(kw_only=True)
class Report:
    """What the scheduler says of one of its jobs."""

    tag: str
    """The tag in the job's name. See `tag_of`."""
    native_id: str
    phase: Phase | None
    """QUEUED, HELD, EXECUTING, SUSPENDED or DONE. None is a live job in a state unknown to us."""
    outcome: Outcome | None = None
    """With DONE: how the job ended, in the scheduler's view. A limit, a cancel or a lost node
    outranks the job's own exit record. Give SUCCEEDED only if the script exited with 0, as it
    counts where no record could be written."""
    decided_at: float | None = None
    """With DONE: when the scheduler ended the job, in seconds since 1970, and not later than its
    first signal. It lets an older exit record outrank a cancel or a lost node. Give it only if
    `Backend.postmortem` has a verdict for every job whose script the scheduler has signalled."""
    reason: str | None = field(default=None, converter=_shared)
    """Why the job waits or has ended, for people to read."""
    queue: str | None = field(default=None, converter=_shared)
    hosts: tuple[str, ...] = ()
    """The job's nodes, each once, under the names that `Backend.nodes` gives them."""
    usage: Usage | None = None
    """With DONE, what the job used."""
    lingers: bool = False
    """With DONE: the job is parked in a state that it will not leave, until it is cancelled."""
    restarts: int = 0
    """How often the scheduler has put the job back in its queue. Give it if that can happen to a
    job that is not `rerunnable`, which is then ended, unless `JobLines.requeued` held."""
    exit_code: int | None = None
    """With DONE, and only from a `Forwarder`. Any other job records its own."""
    directory: str | None = None
    """Only from a `Forwarder`: the job's working directory on the far side."""

    @property
    def needs_cancel(self) -> bool:
        """Whether the job stays in the scheduler unless something ends it."""
        return self.phase is not Phase.DONE or self.lingers


def tag_of(label: str, index: int | str | None = None) -> str:
    """The tag in a job's name, which is a `Submission.label`. For an array's member, give its index
    too: a number, or the scheduler's placeholder for it. The number 0 is no index, but "0" is."""
    return label.rpartition(".")[2] + (f"x{index}" if index else "")


def index_in(tag: str) -> int | None:
    return int(member[2]) if (member := _MEMBER_TAG.fullmatch(tag)) else None


def reports_about(handles: Iterable[Handle], reports: Iterable[Report]) -> list[Report]:
    """The reports that have one of the handles' tags, whatever their native ids."""
    tags = {handle.tag for handle in handles}
    return [report for report in reports if report.tag in tags]


@frozen(kw_only=True)
class Inheritance:
    """What a job's program gets of its submitter's `Surroundings`. The scheduler never sees it."""

    defaults: Mapping[str, str] = field(factory=dict, repr=False)
    """Variables to set unless the scheduler has."""
    overrides: Mapping[str, str | None] = field(factory=dict, repr=False)
    """Variables to set in any case, or with None to unset."""
    limits: Mapping[str, int] = field(factory=dict)
    """Soft limits, as `Surroundings.limits` has them. The node's hard limits bound them."""
    umask: int | None = None
    has_group: bool = True
    """Whether it runs in `Submission.group`."""
    profile: Literal["before", "after"] | None = "before"
    """Whether the login profile is read before these are set, after, or not at all."""

    @classmethod
    def of(cls, surroundings: Surroundings, login: Mapping[str, str]) -> "Inheritance":
        """All that the surroundings hold for the job. `login` is `Submission.environment`."""
        variables = surroundings.environment
        overrides: dict[str, str | None] = {
            name: variables[name] for name in surroundings.exported if name in variables
        }
        limits, umask = surroundings.limits, surroundings.umask
        if not surroundings.all_variables:
            return cls(overrides=overrides, limits=limits, umask=umask)
        overrides = {name: variables.get(name) for name in (*login, *_OF_THE_SHELL)}
        return cls(
            defaults={name: value for name, value in variables.items() if name not in overrides},
            overrides=overrides,
            limits=limits,
            umask=umask,
            profile="after" if surroundings.login else None,
        )


@frozen(kw_only=True)
class JobLines:
    """A backend's own lines of POSIX sh in the job script. Quote any user's text in them."""

    first: str = ""
    """Before all else, as to unset the variables that only the submit command needed."""
    start: str = ""
    """In the job's own directory, each time that the program is about to run. It may open
    descriptor 8, which the program does not get."""
    requeued: str = ""
    """The body of a function that succeeds if the job or its owner has asked the scheduler to run
    it again, which then needs no `rerunnable`. It is called when the job gets SIGTERM, and with
    the program's status when that has ended; the script then exits with that status. It can read
    `$besgate_claim`, which ends in a colon and the native id."""
    passed_statuses: str = "0"
    """A shell pattern for the statuses that the script exits with as they are. Schedulers act on
    some, so any other becomes 1."""
    shares_streams: bool = False
    """Whether the scheduler's output files are the job's own, which the login profile must not
    print to."""
