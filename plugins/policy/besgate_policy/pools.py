"""Quotas and licences as pools, of which each active job holds a share. Waiting jobs must fit."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from besgate.hookspecs import ActivationFilter, Applicant
from besgate.model import Resources
from besgate_policy.demand import Demand, in_words
from besgate_policy.rules import Per, PolicySettings, Quota, Subject

LICENCES = "licences"

_WIDTHS = {per: width for width, per in enumerate(Per)}


class Pool(NamedTuple):
    """They sort from the narrowest to the widest, with the licences last."""

    width: int
    rule: int
    measure: str
    name: str
    size: int

    def __str__(self) -> str:
        if self.measure == LICENCES:
            return f"the licence {self.name}, of which the site has {self.size:,}"
        return f"the quota of {in_words(self.measure, self.size)} {self.name}"


def shares(settings: PolicySettings, job: Subject, wanted: Resources) -> dict[Pool, int]:
    """What the job holds of each pool while it is active."""
    demand = Demand.of(wanted)
    held = {
        Pool(_WIDTHS[quota.per], number, measure, holder, size): demand[measure]
        for number, quota in enumerate(settings.quotas)
        if quota.covers(job)
        for holder in _holders(quota, job)
        for measure, size in quota.limits.items()
        if demand[measure]
    }
    for name, count in wanted.licences.items():
        if name in settings.licences:
            held[Pool(len(_WIDTHS), 0, LICENCES, name, settings.licences[name])] = count
    return held


def _holders(quota: Quota, job: Subject) -> Iterator[str]:
    match quota.per:
        case Per.USER:
            yield f"for user {job.user}"
        case Per.ACCOUNT:
            yield f"for account {job.account}"
        case Per.PROJECT:
            yield f"for project {job.project or '(none)'}"
        case Per.QUEUE:
            yield from (f"for queue {name or '(none)'}" for name in quota.queues_of(job))
        case Per.TOTAL:
            yield "in total"


class PoolFilter(ActivationFilter):
    """Each pool has a line. A job stands only in that of the narrowest pool that it lacks, so one
    that is over its user's quota keeps nobody from a licence. Nobody overtakes in a line."""

    def __init__(self, settings: PolicySettings, previous: "PoolFilter | None" = None) -> None:
        self._settings = settings
        self._taken: Counter[Pool] = Counter()
        self._lined_up: set[Pool] = set()
        self._lines_led: dict[int, set[Pool]] = {}
        """For each job that is first in a line: that pool, and those it was first for before."""
        self._led_before: Mapping[int, set[Pool]] = previous._lines_led if previous else {}
        self._last: dict[object, tuple[Resources, dict[Pool, int]]] = {}
        """Each submitter's last job's resources and shares, as the next is mostly alike."""

    def count(self, job: Applicant) -> None:
        self._taken.update(self._shares(job))

    def obstacle(self, job: Applicant) -> str | None:
        needed = self._shares(job)
        for pool, share in needed.items():
            if share > pool.size:  # it has shrunk since the job was admitted, and forms no line
                return f"it needs {share:,} of {pool}, so it waits until the site raises that"
        lacking = [
            pool
            for pool, share in needed.items()
            if pool in self._lined_up or self._taken[pool] + share > pool.size
        ]
        if not lacking:
            return None
        if (awaited := min(lacking)) not in self._lined_up:
            self._lead_line(job, awaited, needed)
        return f"it waits for {awaited}"

    def _lead_line(self, job: Applicant, awaited: Pool, needed: Mapping[Pool, int]) -> None:
        """It keeps the room that it has already waited for in narrower pools. Otherwise two
        streams of small jobs could send it from one line to the other for ever."""
        self._lined_up.add(awaited)
        won = {pool for pool in self._led_before.get(job.id, ()) if pool < awaited}
        self._taken.update({pool: needed.get(pool, 0) for pool in won})
        self._lines_led[job.id] = {*won, awaited}

    def _shares(self, job: Applicant) -> dict[Pool, int]:
        who = job.owner, job.identity, job.account, job.backend
        if who not in self._last or self._last[who][0] is not job.resources:
            subject = Subject.of(*who, job.resources)
            self._last[who] = job.resources, shares(self._settings, subject, job.resources)
        return self._last[who][1]
