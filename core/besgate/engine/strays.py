"""Cancels attempts that were given up, wherever they still show in the scheduler."""

import asyncio
from functools import partial

from besgate.backend import BackendError, Handle
from besgate.engine.attempts import handle_of
from besgate.engine.lane import Lane
from besgate.engine.rounds import Bell, PerAccount, grouped
from besgate.model import clock
from besgate.store import Stray
from besgate.worker.failures import Ineligible
from besgate.worker.tasks import Tasks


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
