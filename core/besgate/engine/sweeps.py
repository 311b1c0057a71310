"""A sweep's own state, which follows from its members' in the commit that moves them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from besgate.engine.endings import Ending
from besgate.engine.rounds import grouped
from besgate.engine.transaction import Transaction
from besgate.model import Outcome, Phase, State
from besgate.store import IN_FLIGHT, Block, JobRecord, Jobs

_BY_GRAVITY = (State.FAILED, State.FINISHED, State.CANCELLED)


def by_state(counts: Mapping[str, int]) -> dict[str, int]:
    states = dict.fromkeys(map(str, State), 0)
    for key, count in counts.items():
        states[key if key in states else Outcome(key).state] += count
    return states


def agreed(values: Iterable[str | None]) -> str | None:
    """What all of a sweep's members have, if they have the same."""
    return distinct.pop() if len(distinct := set(values)) == 1 else None


def follow_members(changes: Transaction, jobs: Jobs) -> None:
    """Bring the sweeps up to date with the changes to their members."""
    moved = grouped(changes.changed.values(), lambda job: job.parent)
    if not (parents := [parent for parent in moved if parent]):
        return
    for sweep in jobs.get(parents).values():
        members = moved[sweep.id]
        if sweep.takes_turns:
            members = _pass_turns_on(changes, jobs, members)
            members = _take_turns_back(changes, jobs, sweep, members)
        _follow(changes, sweep, members)


def _pass_turns_on(changes: Transaction, jobs: Jobs, members: list[JobRecord]) -> list[JobRecord]:
    """Let one member go for each that has ended. Returns `members` together with those."""
    ended = [j for j in members if j.outcome and Block.TURN not in changes.before[j.id].blocks]
    if not ended:
        return members
    moved = {job.id: job for job in members}
    line = (moved.get(job.id, job) for job in jobs.awaiting_turn(ended[-1], len(members)))
    for job in [job for job in line if Block.TURN in job.blocks][: len(ended)]:
        # After a restore, one may be in the scheduler already.
        lift = changes.update if job.phase in IN_FLIGHT else changes.block
        moved[job.id] = lift(job, blocks=job.blocks & ~Block.TURN)
    return list(moved.values())


def is_throttled(job: JobRecord) -> bool:
    """Whether it is in an array of which the scheduler gives out the turns."""
    return job.phase in IN_FLIGHT and Block.TURN in job.blocks


def _take_turns_back(
    changes: Transaction, jobs: Jobs, sweep: JobRecord, members: list[JobRecord]
) -> list[JobRecord]:
    """Members that have left such an array get the turns that it has too few members to use. The
    scheduler does not count them, so any more would exceed the throttle."""
    if not any(is_throttled(changes.before[j.id]) and not is_throttled(j) for j in members):
        return members
    moved = {job.id: job for job in members}
    at_once = jobs.descriptions([sweep.id])[sweep.id].job.get("max_concurrent", 0)
    stored = {job.id: job for job in jobs.throttled(sweep.id, len(members) + at_once)}
    if sum(map(is_throttled, (stored | moved).values())) >= at_once:
        return members
    parts = (moved.get(job.id, job) for job in jobs.unfinished_parts(sweep) if job.parent)
    waits = grouped(
        (job for job in parts if not job.outcome),
        lambda job: Block.TURN in job.blocks and not is_throttled(job),
    )
    for job in waits.get(True, [])[: max(at_once - len(waits.get(False, [])), 0)]:
        moved[job.id] = changes.block(job, job.blocks & ~Block.TURN)
    return list(moved.values())


def _follow(changes: Transaction, stored: JobRecord, members: Sequence[JobRecord]) -> None:
    sweep, counts = changes.changed.get(stored.id, stored), Counter(stored.members)
    counts.subtract(_counted_as(changes.before[job.id]) for job in members)
    counts += Counter(map(_counted_as, members))
    fields: dict[str, Any] = {"members": dict(counts)}
    if not sweep.started_at and _has_begun(counts):
        fields["started_at"] = changes.now
    if revised := [job for job in members if job.id in changes.descriptions]:
        others = [sweep] if len(revised) < counts.total() else []
        fields["project"] = agreed(job.project for job in (*revised, *others))
        fields["queue"] = agreed(job.queue for job in (*revised, *others))
    # A sweep is held only until one of its members has been let go, or has begun.
    was_held = (job for job in members if changes.before[job.id].shown_phase is Phase.HELD)
    is_let_go = any(job.shown_phase not in (Phase.HELD, Phase.DONE) for job in was_held)
    if is_let_go or "started_at" in fields:
        sweep = changes.block(sweep, sweep.blocks & ~Block.RELEASE)
    if ending := _ending(stored, counts, members[-1]):
        changes.before.setdefault(sweep.id, stored)
        changes.finish(sweep.changed(**fields), ending)
    else:
        changes.update(sweep, **fields)


def _counted_as(member: JobRecord) -> str:
    return str(member.outcome or member.state)


def _has_begun(counts: Mapping[str, int]) -> bool:
    return bool(counts.keys() - {State.PENDING, Outcome.CANCELLED, Outcome.DEPENDENCY})


def _ending(sweep: JobRecord, counts: Mapping[str, int], last: JobRecord) -> Ending | None:
    """Success only if every member succeeded; or else the gravest of their outcomes."""
    if counts.keys() & {State.PENDING, State.RUNNING}:
        return None
    others = Counter({Outcome(key): n for key, n in counts.items() if key != Outcome.SUCCEEDED})
    if not others:
        return Ending(Outcome.SUCCEEDED, exit_code=0)
    if counts.keys() == {Outcome.DEPENDENCY}:
        return Ending(Outcome.DEPENDENCY, last.reason)
    gravest = min(others, key=lambda outcome: (_BY_GRAVITY.index(outcome.state), -others[outcome]))
    causes = ", ".join(f"{count} {outcome}" for outcome, count in others.most_common())
    reason = f"{others.total()} of {sum(counts.values())} members did not succeed: {causes}"
    return Ending(sweep.stop if sweep.stop in others and sweep.stop else gravest, reason)
