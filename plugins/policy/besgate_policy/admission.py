"""Holds one job to the ceilings, and refuses it if it could never be activated."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from besgate.hookspecs import Submitter
from besgate.model import Job, Resources, UnsupportedFeature
from besgate_policy.demand import Demand, fields_behind, in_words
from besgate_policy.pools import LICENCES, shares
from besgate_policy.rules import Ceiling, PolicyRule, PolicySettings, Subject

_GROWS_WITH_NODES = {"cpus", "nodes", "memory", "gpus"}
_ALL_TAKEN_BY_EXCLUSIVE = {"cpus", "gpus"}


class _Problem(NamedTuple):
    message: str
    fields: Sequence[str]


def admit(settings: PolicySettings, job: Job, submitter: Submitter, counted: Resources) -> Job:
    """The job, with nothing left open that a rule limits. Raises `UnsupportedFeature`.

    `counted` is its resources with what its native options add.
    """
    subject = _subject(job, submitter)
    rules = [rule for rule in (*settings.ceilings, *settings.quotas) if rule.covers(subject)]
    _refuse(*_left_open(rules, subject))
    ceilings = _lowest([rule for rule in rules if isinstance(rule, Ceiling)])
    filled = _filled(job.resources, counted, rules, ceilings)
    wanted, counted = attrs.evolve(job.resources, **filled), attrs.evolve(counted, **filled)
    problems = [*_over_ceilings(ceilings, counted), *_over_pools(settings, subject, counted)]
    added = {
        name for name in counted.requested() if getattr(counted, name) != getattr(wanted, name)
    }
    _refuse(
        *_uncountable(rules, wanted),
        *_spread_too_far(ceilings, wanted),
        *(
            _Problem(text, ["native" if n in added else n for n in names])
            for text, names in problems
        ),
    )
    return job.changed(resources=wanted)


def limit_on(settings: PolicySettings, job: Job, submitter: Submitter) -> str | None:
    subject = _subject(job, submitter)
    for kind, rules in (("ceiling", settings.ceilings), ("quota", settings.quotas)):
        if any(rule.covers(subject) for rule in rules):
            return f"a {kind} applies to the job"
    return None


def _subject(job: Job, submitter: Submitter) -> Subject:
    account = job.user or submitter.account
    return Subject.of(submitter.owner, submitter.identity, account, job.backend, job.resources)


def _refuse(*problems: _Problem) -> None:
    if problems:
        message = "; ".join(dict.fromkeys(problem.message for problem in problems))
        raise UnsupportedFeature(message, sorted({f for p in problems for f in p.fields}))


def _lowest(ceilings: Sequence[Ceiling]) -> dict[str, int]:
    lowest: dict[str, int] = {}
    for ceiling in ceilings:
        for measure, limit in ceiling.limits.items():
            lowest[measure] = min(limit, lowest.get(measure, limit))
    return lowest


def _filled(
    wanted: Resources, counted: Resources, rules: Sequence[PolicyRule], ceilings: Mapping[str, int]
) -> dict[str, Any]:
    """Values for the fields that the job leaves open."""
    demand, whole = Demand.of(wanted), Demand.of(counted)
    filled: dict[str, Any] = {
        measure: ceilings[measure]
        for measure in ("wall_time", "memory")
        if measure in ceilings and not whole[measure]
    }
    if wanted.priority is None and ceilings.get("priority", 0) < 0:
        filled["priority"] = ceilings["priority"]
    limited = {measure for rule in rules for measure in rule.limits} & _GROWS_WITH_NODES
    # GPUs that are counted for the whole job can bring more nodes, but no more GPUs.
    may_spread = whole.gpus > max(demand.gpus, 1) and limited - {"gpus"}
    if may_spread or (demand.tasks > 1 and limited):
        # Slurm would be free to take more nodes than were counted, each with its GPUs and memory.
        filled["nodes"] = demand.nodes or (1 if ceilings.get("nodes") == 1 else None)
    return filled


def _left_open(rules: Sequence[PolicyRule], job: Subject) -> Iterator[_Problem]:
    """What is chosen later cannot be held to a rule."""
    for field, is_missed in (
        ("backend", not job.backend and any(rule.backends for rule in rules)),
        ("project", not job.project and any(rule.by_project for rule in rules)),
        ("queue", not all(job.queues) and any(rule.by_queue for rule in rules)),
    ):
        if is_missed:
            yield _Problem(f"the site has rules by {field}, so the job must name its own", [field])


def _uncountable(rules: Sequence[PolicyRule], wanted: Resources) -> Iterator[_Problem]:
    strict = (rule for rule in rules if not rule.allow_exclusive)
    if wanted.exclusive and any(rule.limits.keys() & _ALL_TAKEN_BY_EXCLUSIVE for rule in strict):
        message = "the site limits this job's CPUs or GPUs, so it cannot have whole nodes"
        yield _Problem(message, ["exclusive"])


def _over_ceilings(ceilings: Mapping[str, int], wanted: Resources) -> Iterator[_Problem]:
    demand = Demand.of(wanted)
    for measure, limit in ceilings.items():
        if demand[measure] > limit:
            excess = f"{in_words(measure, demand[measure])}, over its ceiling of {limit:,}"
            yield _Problem(f"the job asks for {excess}", fields_behind(measure, wanted))


def _spread_too_far(ceilings: Mapping[str, int], wanted: Resources) -> Iterator[_Problem]:
    demand = Demand.of(wanted)
    if not demand.nodes and demand.tasks > ceilings.get("nodes", demand.tasks):
        message = (
            f"the job could be spread over {demand.tasks:,} nodes, and its ceiling is "
            f"{ceilings['nodes']:,}, so it must say how many it needs"
        )
        yield _Problem(message, ["nodes"])


def _over_pools(settings: PolicySettings, job: Subject, wanted: Resources) -> Iterator[_Problem]:
    for pool, share in shares(settings, job, wanted).items():
        if share > pool.size:
            fields = [LICENCES] if pool.measure == LICENCES else fields_behind(pool.measure, wanted)
            yield _Problem(f"the job could never run, as it needs {share:,} of {pool}", fields)
