"""Erases an ended job's secrets: its submitter's variables, and whatever the database's log has."""

import asyncio
from functools import partial
from pathlib import Path

from besgate.backend import BackendError
from besgate.engine.lane import Lane
from besgate.engine.rounds import Bell, PerAccount, grouped
from besgate.store import JobRecord
from besgate.worker.failures import Ineligible
from besgate.worker.tasks import Tasks

_REST_SECONDS = 0.1


async def erase_secrets(lane: Lane) -> None:
    bell, removals, jobs = Bell(), PerAccount(), lane.store.jobs
    lane.ledger.observers.append(
        lambda changes: bell.set() if any(j.outcome for j in changes.changed.values()) else None
    )
    while True:
        ended = jobs.ended_with_surroundings(lane.name)
        await removals.run(partial(_erase, lane), grouped(ended, lambda job: job.account))
        is_wiped = jobs.wipe_erased_secrets()
        await asyncio.sleep(_REST_SECONDS)
        await bell.sleep((lane.settings.max_poll_interval if ended else None) if is_wiped else 1)


async def _erase(lane: Lane, account: str, jobs: list[JobRecord]) -> None:
    """The row goes last, as it is what tells the next engine of the file."""
    homes = tuple(Path(job.home) for job in jobs)
    try:
        await lane.workers.user(account).call(Tasks.remove_variables, homes)
    except Ineligible:
        pass  # the file is for that account alone
    except BackendError as error:
        return lane.health.complain("remove the ended jobs' variables", account, error)
    return lane.store.jobs.erase_surroundings([job.id for job in jobs])
