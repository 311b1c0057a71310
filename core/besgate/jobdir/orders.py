"""What a job's scripts are made from: the engine's order, and what the worker adds to it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from besgate.backend import Handle, Inheritance, JobLines, Rejected
from besgate.model import InvalidRequest, Job, Launch, codec, paths
from besgate.process.login import Login

_KINDS: dict[str, Any] = {member.name: member.type for member in attrs.fields(Job)}


class Order(NamedTuple):
    """An attempt to submit. If its tag is a member's, so are all in its batch, of one array."""

    tag: str
    account: str
    jobdir: str
    attempt: int
    job: Any
    """A `Job` as plain data. The engine passes thousands on, and so does not look into them."""
    options: Mapping[str, str]
    launch: Launch | None = None
    reruns: int = 0
    """How often the scheduler may start it again, if it is rerunnable."""
    public_id: int = 0
    """The id that its user was given: its own, or its sweep's."""
    in_sweep: bool = False
    has_own_index: bool = False
    """Whether the index in its handle is its user's."""
    throttle: int | None = None
    jsdl: str = ""
    """For a forwarder."""
    is_partial: bool = False
    """Its `job` has only the fields in which it differs from the first of its array."""

    @property
    def handle(self) -> Handle:
        directory = Path(self.jobdir)
        return Handle(tag=self.tag, native_id=None, account=self.account, directory=directory)

    @property
    def variables_directory(self) -> str:
        """Where its variables are kept: a sweep has one file for all members."""
        return (self.in_sweep and paths.group_of(self.jobdir)) or self.jobdir

    def load_job(self, first: Job | None = None) -> Job:
        """`first` is what a partial one is added to."""
        try:
            if first and self.is_partial:
                return first.changed(**{n: codec.load(v, _KINDS[n]) for n, v in self.job.items()})
            return codec.load(self.job, Job)
        except (InvalidRequest, KeyError) as error:
            raise Rejected(f"the job's stored description is damaged: {error}") from None


class Setting(NamedTuple):
    """What the scripts depend on, beside their jobs."""

    login: Login
    native_id: str = ""
    array_index: str = "1"
    """This and `native_id` are shell text."""
    lines: JobLines = JobLines()
    inheritance: Inheritance | None = None
    variables: str = ""
    """With an `inheritance`: the path of the file that has it, which an array's members share."""
    group: str | None = None
