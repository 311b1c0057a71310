"""Cancels attempts that were given up, wherever they still show in the scheduler."""

import asyncio
import contextlib
from functools import partial

from besgate.backend import BackendError, Capability, Handle
from besgate.engine.attempts import handle_of
from besgate.engine.lane import Lane
from besgate.engine.rounds import Bell, PerAccount, grouped
from besgate.model import Phase, clock
from besgate.store import Stray
from besgate.worker.failures import Ineligible
from besgate.worker.tasks import Tasks

_RECENT_EVENTS = 10_000
_SETTLING_SECONDS = 5.0  # after a start, by when it is known whether the scheduler hides jobs


async def cancel_strays(lane: Lane) -> None:
    bell, settings = Bell(), lane.settings
    lane.ledger.observers.append(lambda changes: bell.set() if changes.strays else None)
    pause, looks, cancels = settings.min_poll_interval, PerAccount(), PerAccount()
    while True:
        if not lane.store.strays.of(lane.name):
            # A replica that has lost the lease adds some of its own.
            await bell.sleep(settings.max_poll_interval if lane.store.lease else None)
            pause = settings.min_poll_interval
        strays = lane.store.strays.of(lane.name)
        by_viewer = grouped(strays, lambda stray: stray.account if lane.hides_jobs else None)
        await looks.run(partial(_look_for, lane, cancels), by_viewer)
        await asyncio.sleep(pause)
        pause = min(2 * pause, settings.max_poll_interval)


async def find_returned_jobs(lane: Lane) -> None:
    """A scheduler that comes back from an old state has jobs again that have ended here. Their
    scripts refuse to run, but one that it holds would stay for ever, and so becomes a stray."""
    store, after = lane.store, 0
    while Capability.LOSSES in lane.capabilities:
        last = store.events.last()
        ended = store.jobs.ended_between(lane.name, max(after, last - _RECENT_EVENTS), last)
        await asyncio.sleep(lane.settings.inventory_interval if after else _SETTLING_SECONDS)
        for viewer, jobs in grouped(ended, lambda j: lane.hides_jobs and j.account).items():
            with contextlib.suppress(Ineligible):
                reports = await lane.poll((handle_of(j, None) for j in jobs), viewer or None)
                if reports is None:
                    last = after
                    continue
                with lane.ledger.transaction() as changes:
                    for job in jobs:
                        if any(r.phase is Phase.HELD for r in reports.get(job.tag or "", ())):
                            changes.watch_for(job)
        after = last or 1


async def _look_for(
    lane: Lane, cancels: PerAccount, viewer: str | None, strays: list[Stray]
) -> None:
    """Poll as `viewer`, cancel the strays that show, and forget those whose time is up."""
    began = clock.earliest()
    try:
        if (reports := await lane.poll((handle_of(s, None) for s in strays), viewer)) is None:
            return
    except Ineligible:
        reports = {}
    live = [
        handle_of(stray, report.native_id)
        for stray in strays
        for report in reports.get(stray.tag, ())
        if report.needs_cancel
    ]
    seen = {handle.tag for handle in live}

    async def cancel(account: str, handles: list[Handle]) -> None:
        try:
            await lane.call(account, Tasks.cancel, tuple(handles))
        except Ineligible:
            seen.difference_update(handle.tag for handle in handles)  # their claims keep them idle
        except BackendError as error:
            lane.health.complain("cancel the strays", account, error)

    await cancels.run(cancel, grouped(live, lambda handle: handle.account))
    if gone := [s.tag for s in strays if s.watch_until < began and s.tag not in seen]:
        lane.store.strays.forget(gone, began)
