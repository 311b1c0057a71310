"""Keeps one scheduler's reservations in step with the records. Nothing else calls it.

A record is on disk before the scheduler hears of it, and its id is the reservation's name there.
Each round starts from the scheduler's list, so after a crash or a lost answer it adopts what was
made, and asks again for what was not. A call that takes effect late makes a spare, and a later
round deletes that. A reservation with any other name is never touched.
"""

import logging
import time
from collections.abc import Sequence

from attrs import evolve

from besgate.backend import BackendError, Booked, Booking, Rejected, Unavailable
from besgate.hookspecs import Calendar, Context
from besgate.model import Condition, Equals, Phase, ServiceUnavailable, State, clock, printable
from besgate_ares.admission import in_reservation
from besgate_ares.records import ReservationRecord, ReservationRecords, utc
from besgate_ares.settings import AresSettings
from besgate_ares.values import ReservationState

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0
_MAX_UNANSWERED = 3
_UNSETTLED = (ReservationState.REQUESTED, ReservationState.CANCELLING)
_WAITING = set(Phase) - {Phase.EXECUTING, Phase.SUSPENDED, Phase.STAGING_OUT, Phase.DONE}


class Reconciler:
    def __init__(
        self,
        backend: str,
        calendar: Calendar,
        records: ReservationRecords,
        context: Context,
        settings: AresSettings,
    ) -> None:
        self._backend, self._calendar, self._records = backend, calendar, records
        self._context, self._settings = context, settings

    async def run(self) -> None:
        while True:
            await self._reconcile_and_wait()

    async def _reconcile_and_wait(self) -> None:
        """A new request or cancel ends the rest, whichever replica has taken it."""
        known = self._unsettled()
        try:
            await self._reconcile()
        except ServiceUnavailable as error:  # as when the disk is full
            log.error("cannot keep the reservations of backend %r: %s", self._backend, error)
        except Exception:
            log.exception("cannot keep the reservations of backend %r", self._backend)
        await self._records.until(lambda: self._unsettled() - known, self._pause())

    def _unsettled(self) -> set[tuple[str, ReservationState]]:
        return {(r.id, r.state) for r in self._records.on(self._backend) if r.state in _UNSETTLED}

    def _pause(self) -> float:
        now, pauses = time.time(), [self._settings.poll_interval]
        for record in self._records.on(self._backend):
            if record.state in _UNSETTLED:
                pauses.append(_RETRY_SECONDS)
            elif record.state is ReservationState.BOOKED and now < record.end:
                pauses.append(record.end - now)
        return min(pauses)

    async def _reconcile(self) -> None:
        now, problem = clock.earliest(), None
        try:
            watching = any(record.needs_watching(now) for record in self._records.on(self._backend))
            if watching and await self._round():
                await self._round()
        except BackendError as error:
            problem = printable(f"the scheduler cannot be asked just now: {error}")
            if self._backend not in self._records.problems:
                log.warning("reservations of backend %r: %s", self._backend, problem)
        await self._records.set_problem(self._backend, problem)
        for record in self._records.on(self._backend):
            is_old = record.over_at and record.over_at + self._settings.keep_for < now
            if is_old and not record.needs_watching(now):
                await self._records.forget(record.id)

    async def _round(self) -> bool:
        """Returns whether the scheduler did something, which its next list will show."""
        listed: dict[str, list[Booked]] = {}
        for booked in await self._calendar.reservations():
            listed.setdefault(booked.tag, []).append(booked)
        records = self._records.on(self._backend)
        return any([await self._settle(record, listed.get(record.id, [])) for record in records])

    async def _settle(self, before: ReservationRecord, tagged: Sequence[Booked]) -> bool:
        own = before.own_among(tagged)
        # One that the scheduler has dropped is over in any case, and the time only says why.
        is_dropped = not own and before.state is ReservationState.BOOKED
        now = clock.latest() if is_dropped else clock.earliest()
        await self._end_jobs(before, before.given(own, now))
        record = await self._records.change(before.id, lambda latest: latest.given(own, now))
        if record.state is not before.state:
            facts = {"owner": record.owner, "native_id": record.native_id, "reason": record.reason}
            self._context.audit(f"reservation {record.state.lower()}", id=record.id, **facts)
        keep = None if record.state is ReservationState.CANCELLING else own
        deleted = [await self._delete(record, each) for each in tagged if each is not keep]
        if record.state is ReservationState.REQUESTED and not record.native_id:
            return await self._reserve(record)
        return any(deleted)

    async def _end_jobs(self, before: ReservationRecord, after: ReservationRecord) -> None:
        """Slurm would hold a waiting job for ever. One that runs on is the scheduler's affair."""
        if before.state is ReservationState.CANCELLING:
            phases = _WAITING | {Phase.EXECUTING, Phase.SUSPENDED}
        elif before.state is ReservationState.BOOKED and after.state.is_over:
            phases = _WAITING
        else:
            return
        for state in (State.PENDING, State.RUNNING):  # one that is requeued stays Running
            conditions: list[Condition] = [in_reservation(before.id), Equals("state", state)]
            job_ids = await self._context.job_ids(*conditions)
            await self._context.cancel(job_ids, phases, f"reservation {before.id} is {after.state}")

    async def _delete(self, record: ReservationRecord, booked: Booked) -> bool:
        try:
            await self._calendar.unreserve(booked.native_id)
        except BackendError as error:
            reason = printable(f"the scheduler has yet to delete {booked.native_id}: {error}")
            if record.state is ReservationState.CANCELLING:
                await self._records.change(record.id, lambda latest: evolve(latest, reason=reason))
            else:
                log.warning("a spare of reservation %s: %s", record.id, reason)
            return False
        return True

    async def _reserve(self, record: ReservationRecord) -> bool:
        sole_account = self._context.sole_account
        booking = Booking(
            tag=record.id,
            start=utc(record.start),
            end=utc(record.end),
            slots=record.slots,
            users=(sole_account,) if sole_account else record.users,
            queue=record.queue,
        )
        # It counts as unanswered until it is answered, for a crash in between.
        await self._records.change(record.id, lambda r: evolve(r, unanswered=r.unanswered + 1))
        native_id = refusal = reason = None
        unanswered = record.unanswered
        try:
            native_id = await self._calendar.reserve(booking)
        except Rejected as error:
            refusal = printable(str(error))
        except Unavailable as error:
            reason = printable(f"it will be asked for again: {error}")
        except BackendError as error:
            reason, unanswered = printable(f"it will be asked for again: {error}"), unanswered + 1
            if unanswered >= _MAX_UNANSWERED:
                refusal = printable(f"the scheduler was asked {unanswered} times: {error}")
        await self._records.change(
            record.id,
            lambda latest: evolve(
                latest, native_id=native_id, refusal=refusal, reason=reason, unanswered=unanswered
            ),
        )
        return bool(native_id or refusal)
