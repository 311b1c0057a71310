"""Stops the jobs whose time is up, erases ended jobs' secrets, and removes those that expire."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from attrs import define, field, frozen

from besgate.backend import BackendError, Forwarder
from besgate.config import JobsConfig
from besgate.engine import removal
from besgate.engine.backend_state import BackendState, PerAccount, Wakeup
from besgate.model import Outcome, clock
from besgate.model.steady_clock import TICK_SECONDS
from besgate.process.channel import Ineligible
from besgate.process.login import backend_of
from besgate.process.pool import Workers
from besgate.state.audit_log import AuditLog
from besgate.store import JobRecord, Store
from besgate.store.attempts import handle_of
from besgate.store.records import grouped
from besgate.worker import directories

log = logging.getLogger(__name__)

_BATCH = 200
_SHORTEST_PAUSE = 0.1
_ORPHANED_EVENT_SECONDS = 7 * 86400.0
_OLD_ANSWER_SECONDS = 600.0
_RETRY_SECONDS = 3600.0
_SETTINGS = "lifetime settings"
"""The stored key of the `_Settings` that the stored jobs go by."""
_REST_SECONDS = 0.1


@frozen
class _Settings:
    keep_for: float
    remove_results: bool | None


@define
class Expiry:
    """One for all backends."""

    _store: Store
    _workers: Workers
    _audit: AuditLog
    _config: JobsConfig
    _on_change: Callable[[], None]
    """It writes past `ActiveJobs`, so it calls this for the others to look."""
    wakeup: Wakeup = field(factory=Wakeup)

    async def run(self) -> None:
        store, config = self._store, self._config
        removals, slow_round_due = PerAccount(), 0.0
        interval = min(config.keep_for / 2, config.give_up_after / 2, TICK_SECONDS)
        await self._apply_settings()
        while True:
            now, passed = time.time(), clock.earliest()
            doomed = {Outcome.CANCELLED: store.jobs.past_termination(now)}
            if time.monotonic() >= slow_round_due:
                slow_round_due = time.monotonic() + interval
                doomed[Outcome.TIME_LIMIT] = store.jobs.overdue(passed - config.give_up_after)
                for sweep in store.jobs.stopping_sweeps():
                    doomed.setdefault(sweep.stop or Outcome.CANCELLED, []).append(sweep.id)
                await asyncio.to_thread(store.events.forget, passed - _ORPHANED_EVENT_SECONDS)
                await asyncio.to_thread(store.requests.forget, passed - _OLD_ANSWER_SECONDS)
                while store.jobs.drop_partial_sweep():
                    await asyncio.sleep(_SHORTEST_PAUSE)
            for outcome, ids in doomed.items():
                if ids:
                    await asyncio.to_thread(store.jobs.request_stop, ids, outcome)
            began, expired = time.monotonic(), store.jobs.expired(time.time(), _BATCH)
            await removals.run(self._remove, grouped(expired, lambda job: job.account))
            if expired or any(doomed.values()):
                self._on_change()
            if len(expired) < _BATCH:
                # Looking for links goes through all unfinished jobs, so it must not be constant.
                await asyncio.sleep(_SHORTEST_PAUSE + min(4 * (time.monotonic() - began), 2))
                is_wiped = store.jobs.wipe_erased_secrets()
                until_next = (store.jobs.next_expiry(now) or math.inf) - time.time()
                await self.wakeup.sleep(min(until_next, interval if is_wiped else 1))

    async def _apply_settings(self) -> None:
        """A change holds for the stored jobs too. The commits are small, for a full disk."""
        new = _Settings(self._config.keep_for, self._config.remove_results)
        if (old := self._store.key_values.get(_SETTINGS, _Settings)) == new:
            return
        old = old or _Settings(new.keep_for, None)
        keep_for = None if new.keep_for == old.keep_for else new.keep_for
        removes = None if new.remove_results == old.remove_results else bool(new.remove_results)
        await asyncio.to_thread(self._store.jobs.apply_settings, keep_for, removes)
        self._store.key_values.set(_SETTINGS, new)

    async def _remove(self, account: str, jobs: list[JobRecord]) -> None:
        store, named = self._store, {"jobs": [job.id for job in jobs]}
        try:
            jobs = await self._unused(account, jobs)
            left = await self._remove_files(account, jobs) if jobs else []
        except Ineligible as refusal:
            log.warning("expired jobs leave their directories behind: %s", refusal, extra=named)
            self._audit.add("expire", jobs=(left := [job.id for job in jobs]))
        except BackendError as error:
            log.warning("cannot remove the expired jobs of %s yet: %r", account, error, extra=named)
            # Put off, or they would fill every batch, and no other job would be removed.
            store.jobs.set_lifetime(named["jobs"], expires_at=clock.earliest() + _RETRY_SECONDS)
            return
        await asyncio.to_thread(store.jobs.delete, [job.id for job in jobs], left)
        store.jobs.wipe_erased_secrets()

    async def _unused(self, account: str, jobs: list[JobRecord]) -> list[JobRecord]:
        """The others are put off until the job that links to them has ended."""
        if backend_of(account):
            return jobs
        worker, homes = self._workers.user(account), (job.home for job in jobs)
        users = await removal.users_of(self._store, worker, account, homes)
        for user, linked in grouped(jobs, lambda job: users.get(job.home)).items():
            if user:
                self._store.jobs.set_lifetime([job.id for job in linked], linked_by=user)
        return [job for job in jobs if job.home not in users]

    async def _remove_files(self, account: str, jobs: list[JobRecord]) -> list[int]:
        """Returns the ids of those that leave something behind."""
        store, worker = self._store, self._workers.user(account)
        # First: once their claims are gone, nothing else tells a restore that they have run.
        self._audit.add("expire", jobs=[job.id for job in jobs])
        if forwarder := backend_of(account):  # the far side has the results, and we only uploads
            runs = store.jobs.get([n for job in jobs if job.removes_results for n in job.run_ids])
            handles = tuple(handle_of(run, run.native_id) for run in runs.values() if run.native_id)
            try:
                if handles:
                    await worker.call(Forwarder.forget, forwarder, handles)
            except BackendError as error:
                if worker.broken:
                    raise
                log.warning("%d expired jobs stay at the far side: %s", len(handles), error)
            await removal.remove(store, worker, {job.home: True for job in jobs})
            return []
        stays = await removal.remove(store, worker, {job.home: job.removes_results for job in jobs})
        if away := [
            j for j in jobs if j.removes_results and j.started_at and stays.get(j.home) is None
        ]:
            raise BackendError(f"{away[0].home} is missing, as when it is not mounted")
        late = store.lease.unconfirmed_jobs() if store.lease else ()
        if homes := [Path(job.home) for job in jobs if any(n in job.run_ids for n in late)]:
            await worker.call(directories.leave_tombstones, tuple(homes))
        # One that has run, and whose directory cannot be seen, is listed once that is back.
        return [
            j.id for j in jobs if (j.started_at if stays.get(j.home) is None else stays[j.home])
        ]


async def erase_secrets(backend: BackendState) -> None:
    wakeup, removals, jobs = Wakeup(), PerAccount(), backend.store.jobs
    backend.active.wake_on(wakeup, lambda job: job.outcome)
    while True:
        ended = jobs.ended_with_surroundings(backend.name)
        await removals.run(partial(_erase, backend), grouped(ended, lambda job: job.account))
        is_wiped = jobs.wipe_erased_secrets()
        await asyncio.sleep(_REST_SECONDS)
        pause = backend.settings.max_poll_interval if ended else None
        await wakeup.sleep(pause if is_wiped else 1)


async def _erase(backend: BackendState, account: str, jobs: list[JobRecord]) -> None:
    """The row goes last, as it is what tells the next engine of the file."""
    homes = tuple(Path(job.home) for job in jobs)
    try:
        await backend.workers.user(account).call(directories.remove_variables, homes)
    except Ineligible:
        pass  # the file is for that account alone
    except BackendError as error:
        return backend.health.complain("remove the ended jobs' variables", account, error)
    return backend.store.jobs.erase_surroundings([job.id for job in jobs])
