"""The `[plugins.policy]` table, and which jobs each of its rules is for."""

import enum
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Self

from attrs import field, frozen
from attrs.validators import ge, optional

from besgate.model import Bytes, Resources, Seconds

_WILDCARD = re.compile(r"[*?\[!|&]")
REALMS = ("", "unix:", "pam:")
"""Before an account's name, each of these names its holder, however they log in."""


@frozen(kw_only=True)
class Subject:
    """What rules know a job by. A part is empty where the job leaves it to be chosen."""

    user: str
    identity: str
    account: str
    backend: str
    project: str
    queues: tuple[str, ...]
    """It may end up in any of them."""

    @classmethod
    def of(
        cls,
        owner: str,
        identity: str | None,
        account: str | None,
        backend: str | None,
        resources: Resources,
    ) -> Self:
        listed = "" if _WILDCARD.search(resources.queue or "") else resources.queue or ""
        queues = {name.partition("@")[0] for name in re.split(r"[,\s]+", listed)}
        return cls(
            user=owner,
            identity=identity or owner,
            account=account or "",
            backend=backend or "",
            project=(resources.project or "").lower(),  # Slurm does not mind an account's case
            queues=tuple(sorted(queues)),
        )


def _matches(name: str, patterns: Sequence[str], *, also: str = "", account: str = "") -> bool:
    """It is `also` known by another name. An account counts only where it is written out. Neither
    exempts it."""
    if not (patterns and name):
        return True
    wanted = [pattern for pattern in patterns if not pattern.startswith("!")] or ["*"]
    exempt = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
    holders = [realm + account for realm in REALMS if account]
    return any(
        fnmatchcase(name, p) or fnmatchcase(also or name, p) or p in holders for p in wanted
    ) and not any(fnmatchcase(name, p) for p in exempt)


def _limit(minimum: int) -> Any:
    return field(default=None, validator=optional(ge(minimum)))


@frozen(kw_only=True)
class PolicyRule:
    measures: ClassVar[tuple[str, ...]]
    """The fields that are limits. `Demand` has each under the same name."""

    users: tuple[str, ...] = ()
    """Shell patterns for the job's owner. A portal's user is `USER via PORTAL`."""
    accounts: tuple[str, ...] = ()
    """Likewise for the Unix account that it runs as."""
    backends: tuple[str, ...] = ()
    """Likewise for its backend's name."""
    projects: tuple[str, ...] = ()
    """Likewise for its project, in any case of letters."""
    queues: tuple[str, ...] = ()
    """Likewise for its queue. A job that lists several counts in each."""
    allow_exclusive: bool = False
    """Whether an `exclusive` job may pass a limit on CPUs or GPUs, by what it asks for."""

    def __attrs_post_init__(self) -> None:
        if not self.limits:
            raise ValueError(f"it limits nothing; give it one of {', '.join(self.measures)}")

    @property
    def limits(self) -> dict[str, int]:
        return {name: n for name in self.measures if (n := getattr(self, name)) is not None}

    @property
    def by_project(self) -> bool:
        return bool(self.projects)

    @property
    def by_queue(self) -> bool:
        return bool(self.queues)

    def queues_of(self, job: Subject) -> list[str]:
        return [name for name in job.queues if _matches(name, self.queues)]

    def covers(self, job: Subject) -> bool:
        """What the job leaves open could be anything, and so matches every pattern."""
        return (
            _matches(job.user, self.users, also=job.identity, account=job.account)
            and _matches(job.account, self.accounts)
            and _matches(job.backend, self.backends)
            and _matches(job.project, [pattern.lower() for pattern in self.projects])
            and bool(self.queues_of(job))
        )


@frozen(kw_only=True)
class Ceiling(PolicyRule):
    """The most that one job may ask for."""

    measures = ("wall_time", "cpus", "nodes", "memory", "gpus", "priority")

    wall_time: Seconds | None = _limit(1)
    """The longest wall time."""
    cpus: int | None = _limit(1)
    """The most CPUs of the whole job."""
    nodes: int | None = _limit(1)
    """The most nodes."""
    memory: Bytes | None = _limit(1)
    """The most memory of the whole job."""
    gpus: int | None = _limit(0)
    """The most GPUs of the whole job."""
    priority: int | None = _limit(-1000)
    """The highest priority."""


class Per(enum.StrEnum):
    """From the narrowest to the widest."""

    USER = "user"
    ACCOUNT = "account"
    PROJECT = "project"
    QUEUE = "queue"
    TOTAL = "total"


@frozen(kw_only=True)
class Quota(PolicyRule):
    """The most that may be active at once."""

    measures = ("jobs", "cpus", "gpus")

    per: Per
    """What is counted separately."""
    jobs: int | None = _limit(0)
    """The most active jobs."""
    cpus: int | None = _limit(0)
    """The most CPUs that they have together."""
    gpus: int | None = _limit(0)
    """The most GPUs that they have together."""

    @property
    def by_project(self) -> bool:
        return bool(self.projects) or self.per is Per.PROJECT

    @property
    def by_queue(self) -> bool:
        return bool(self.queues) or self.per is Per.QUEUE


def _licences(_: object, __: object, counts: Mapping[str, int]) -> None:
    Resources(licences=dict.fromkeys(counts, 1))  # raises for a name that no job could ask for
    for name, count in counts.items():
        if count < 0:
            raise ValueError(f"licences.{name} must be 0 or more, not {count}")


@frozen(kw_only=True)
class PolicySettings:
    ceilings: tuple[Ceiling, ...] = ()
    quotas: tuple[Quota, ...] = ()
    licences: Mapping[str, int] = field(factory=dict, validator=_licences)
    """How many there are of each licence that besgate counts itself."""
