"""What is asked of a scheduler beside the poll: usage that comes late, and its nodes, queues and
access rules. Those are kept in the store, so that no client's request reaches the scheduler."""

import asyncio
import contextlib
import logging
import time

import attrs

from besgate.backend import Backend, BackendError, Capability, Forwarder, Handle
from besgate.engine.backend_state import BackendState, Wakeup
from besgate.engine.transaction import Transaction
from besgate.model import codec
from besgate.store import IN_FLIGHT, Inventory
from besgate.store.attempts import handle_of
from besgate.worker import control

log = logging.getLogger(__name__)

_DRIFT = 0.05


async def take_inventory(backend: BackendState) -> None:
    """This is also the service's own check that the scheduler answers."""
    settings, stored = backend.settings, None
    while True:
        backend.health.recheck.clear()
        try:
            if backend.site_mode:
                backend.hides_jobs = bool(await backend.call(None, control.hides_jobs))
            nodes = await backend.call(None, control.nodes, backend.name)
            queues = await backend.call(None, control.queues, backend.name)
            advertised = None
            if backend.forwards:
                advertised = await backend.call(None, Forwarder.advertisement)
            inventory = Inventory(nodes, queues, advertised)
        except BackendError as error:
            backend.note_health(error)
            backend.health.recheck.set()  # an idle backend has no poll to show its recovery
        else:
            if not (stored and _is_much_the_same(stored, inventory)):
                backend.store.backends.set_inventory(backend.name, stored := inventory, time.time())
            if backend.health.polls_fail and backend.active.in_flight and not backend.hides_jobs:
                # The next poll will tell, unless the jobs are cancelled and there is none.
                backend.health.recheck.set()
            else:
                backend.note_health(None)
        due = time.monotonic() + settings.inventory_interval
        await backend.health.recheck.sleep(settings.inventory_interval)
        await asyncio.sleep(min(due - time.monotonic(), settings.max_poll_interval))


def _is_much_the_same(old: Inventory, new: Inventory) -> bool:
    """Load and memory drift even on an idle node, and that is not worth a commit."""

    def is_near(was: float | None, now: float | None, whole: float | None) -> bool:
        if was is None or now is None:
            return was is now
        return abs(was - now) <= _DRIFT * (whole or 0)

    if (old.queues, old.advertisement) != (new.queues, new.advertisement):
        return False
    return len(old.nodes) == len(new.nodes) and all(
        is_near(was.load, now.load, now.cpus)
        and is_near(was.memory_used, now.memory_used, now.memory)
        and attrs.evolve(was, load=now.load, memory_used=now.memory_used) == now
        for was, now in zip(old.nodes, new.nodes, strict=True)
    )


async def read_access_rules(backend: BackendState) -> None:
    """Jobs run without these, so a failure is no outage: the last rules stay, or none."""
    settings, cache, failing = backend.settings, backend.store.backends, False
    while True:
        try:
            rules = await backend.call(None, Backend.access_rules)
        except BackendError as error:
            if not failing:
                log.warning("cannot read who may use the queues of %s: %s", backend.name, error)
                last = cache.access_rules(backend.name) or {}
                cache.set_access_rules(backend.name, last, time.time())
            failing = True
            await asyncio.sleep(min(settings.access_interval, settings.inventory_interval))
        else:
            if rules != cache.access_rules(backend.name):
                cache.set_access_rules(backend.name, rules, time.time())
            failing = False
            await asyncio.sleep(settings.access_interval)


async def collect_late_usage(backend: BackendState) -> None:
    """Ask again for the usage of jobs that have ended without any. A scheduler may write its
    accounts only every 15 s or so, and no result should wait for that."""
    wakeup, awaited = Wakeup(), dict[int, tuple[Handle, float]]()

    def after_commit(changes: Transaction) -> None:
        for job in changes.changed.values():
            has_just_ended = job.ended_at and changes.before[job.id].phase in IN_FLIGHT
            if has_just_ended and job.started_at and job.native_id and not job.usage:
                deadline = time.monotonic() + backend.settings.grace
                awaited[job.id] = handle_of(job, job.native_id), deadline
                wakeup.set()

    if backend.forwards or not backend.capabilities >= {Capability.QUEUEING, Capability.USAGE}:
        return
    backend.active.observers.append(after_commit)
    while True:
        await wakeup.sleep(0 if awaited else None)
        await asyncio.sleep(backend.settings.max_poll_interval)
        began, asked, found = time.monotonic(), dict(awaited), {}
        ids = {(handle.tag, handle.native_id): job_id for job_id, (handle, _) in asked.items()}
        with contextlib.suppress(BackendError):
            for report in await backend.call(None, control.poll, (h for h, _ in asked.values())):
                if report.usage and (job_id := ids.get((report.tag, report.native_id))):
                    found[job_id] = codec.dump(report.usage)
        if found:
            backend.store.jobs.set_usage(found)
        for job_id, (_, deadline) in asked.items():
            if job_id in found or deadline < began:
                del awaited[job_id]
