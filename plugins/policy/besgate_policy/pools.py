"""Quotas and licences as one thing: pools, of which each active job holds a share."""

from collections.abc import Iterator
from typing import NamedTuple

from besgate.model import Resources
from besgate_policy.demand import Demand, in_words
from besgate_policy.rules import Per, Quota, Settings, Subject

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


def shares(settings: Settings, job: Subject, wanted: Resources) -> dict[Pool, int]:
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
