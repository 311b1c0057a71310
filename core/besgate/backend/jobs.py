"""How a backend makes a running job like one that its scheduler's own command has submitted."""

from collections.abc import Mapping
from typing import Literal

from attrs import field, frozen

from besgate.model import Surroundings

# A shell keeps these up to date, so the job script's are not the submitter's.
_OF_THE_SHELL = ("PWD", "OLDPWD", "SHLVL", "_")

OUTPUT_UMASK = "besgate_output_umask"
"""If the job script exports this, the output files are made under it, whatever a profile sets."""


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
