"""Asks again for the usage of jobs that have ended without any. A scheduler may write its accounts
only every 15 s or so, and no result should wait for that."""

import asyncio
import contextlib
import time

from besgate.backend import BackendError, Capability, Handle
from besgate.engine.attempts import handle_of
from besgate.engine.lane import Lane
from besgate.engine.rounds import Bell
from besgate.engine.transaction import Transaction
from besgate.model import codec
from besgate.store import IN_FLIGHT
from besgate.worker.tasks import Tasks


async def collect_late_usage(lane: Lane) -> None:
    bell, awaited = Bell(), dict[int, tuple[Handle, float]]()

    def after_commit(changes: Transaction) -> None:
        for job in changes.changed.values():
            has_just_ended = job.ended_at and changes.before[job.id].phase in IN_FLIGHT
            if has_just_ended and job.started_at and job.native_id and not job.usage:
                deadline = time.monotonic() + lane.settings.grace
                awaited[job.id] = handle_of(job, job.native_id), deadline
                bell.set()

    if lane.forwards or not lane.capabilities >= {Capability.QUEUEING, Capability.USAGE}:
        return
    lane.ledger.observers.append(after_commit)
    while True:
        await bell.sleep(0 if awaited else None)
        await asyncio.sleep(lane.settings.max_poll_interval)
        began, asked, found = time.monotonic(), dict(awaited), {}
        ids = {(handle.tag, handle.native_id): job_id for job_id, (handle, _) in asked.items()}
        with contextlib.suppress(BackendError):
            for report in await lane.call(None, Tasks.poll, (h for h, _ in asked.values())):
                if report.usage and (job_id := ids.get((report.tag, report.native_id))):
                    found[job_id] = codec.dump(report.usage)
        if found:
            lane.store.jobs.set_usage(found)
        for job_id, (_, deadline) in asked.items():
            if job_id in found or deadline < began:
                del awaited[job_id]
