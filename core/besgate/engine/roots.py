"""Marking an account's root of jobs before it is used. `worker.roots` says what the mark is for.

A root that has lost its mark is either away or was removed, as by a purge of scratch. It is marked
anew only if it is on the file system that it was on, and no unfinished job misses its files.
"""

from collections.abc import Sequence
from pathlib import Path

from besgate.engine.lane import Lane
from besgate.engine.transaction import as_stored
from besgate.store import JobRecord
from besgate.worker.roots import top_of
from besgate.worker.tasks import Tasks

_WITNESSES = 10


async def mark_roots(
    lane: Lane, jobs: Sequence[JobRecord], *, may_have_files: bool = False
) -> None:
    """The jobs are of one account. Raises `Deferred` if they must wait."""
    for root, job in {top_of(Path(job.home)).parent: job for job in jobs}.items():
        key = f"mount:{job.account}:{root}"
        if lane.forwards or (key in lane.marked and not lane.meters.awaiting_directory):
            continue
        known = lane.store.facts.get(key, str)
        # No job has files in a root that was never marked, even if a restore has it as in flight.
        homes = lane.store.jobs.homes_in_use(
            job.account, f"{root}/", _WITNESSES, adopted=bool(known)
        )
        witnesses = tuple(map(Path, (*homes, *([job.home] if known and may_have_files else ()))))
        mount = as_stored(await lane.call(job.account, Tasks.mark_root, root, known, witnesses))
        if mount != known:
            lane.audit("mark root", key=key, mount=mount)
            lane.store.facts.set(key, mount)
        lane.marked.add(key)
