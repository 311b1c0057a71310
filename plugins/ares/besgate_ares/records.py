"""A reservation as the service stores it, and how the scheduler's answers change it."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Self

import attrs
from attrs import field, frozen

from besgate.backend import Booked
from besgate.hookspecs import Context
from besgate_ares.values import Reservation, ReservationState

_EARLY_SECONDS = 30  # the scheduler's clock may be ahead of ours
_PROBLEMS = "problems"  # which is no reservation's id


def utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def in_words(seconds: float) -> str:
    return f"{utc(seconds):%Y-%m-%d %H:%M:%S} UTC"


@frozen(kw_only=True)
class ReservationRecord:
    """Its times are Unix seconds."""

    id: str
    """Also its tag in the scheduler."""
    key: str | None
    fingerprint: str
    """Of the request."""
    owner: str
    name: str | None
    users: tuple[str, ...] = field(converter=tuple[str, ...])
    backend: str
    queue: str | None
    start: float
    end: float
    slots: int
    state: ReservationState = field(default=ReservationState.REQUESTED, converter=ReservationState)
    """Never ACTIVE, which only the clock tells from BOOKED."""
    reason: str | None = None
    over_at: float | None = None
    native_id: str | None = None
    options: Mapping[str, str] = field(factory=dict)
    hosts: tuple[str, ...] = field(default=(), converter=tuple[str, ...])
    unanswered: int = 0
    """Calls to make it whose result is unknown. Any of them may yet have its effect."""
    refusal: str | None = None
    """It stands once the scheduler is seen not to have the reservation from an earlier call."""

    def stored(self) -> dict[str, Any]:
        return attrs.asdict(self) | {"users": list(self.users), "hosts": list(self.hosts)}

    def state_at(self, now: float) -> ReservationState:
        if self.state is not ReservationState.BOOKED or now < self.start:
            return self.state
        return ReservationState.ACTIVE if now < self.end else ReservationState.ENDED

    def needs_watching(self, now: float) -> bool:
        return not self.state.is_over or bool(self.unanswered and now < self.end)

    def own_among(self, tagged: Sequence[Booked]) -> Booked | None:
        """Calls that overtook one another can leave several with its tag."""
        if self.state in (ReservationState.CANCELLED, ReservationState.REFUSED):
            return None
        return next((each for each in tagged if self.native_id in (None, each.native_id)), None)

    def given(self, booked: Booked | None, now: float) -> Self:
        """What becomes of it, now that the scheduler lists it like this, or not at all."""
        if self.state is ReservationState.CANCELLING:
            return self if booked else self._over(ReservationState.CANCELLED, self.reason, now)
        if booked:
            return self._as_listed(booked, now)
        if self.state is ReservationState.BOOKED and now < self.end - _EARLY_SECONDS:
            gone = f"it was deleted in the scheduler, before {in_words(now)}, not through besgate"
            return self._over(ReservationState.REMOVED, gone, now)
        if self.state is ReservationState.BOOKED:
            return self._over(ReservationState.ENDED, None, now)
        if self.state is ReservationState.REQUESTED and (cause := self._why_never(now)):
            return self._over(ReservationState.REFUSED, cause, now)
        return self

    def _why_never(self, now: float) -> str | None:
        if self.native_id:
            return "the scheduler took the request, and then dropped it"
        if now >= self.end:
            return "its time passed before the scheduler could be asked"
        return self.refusal

    def _as_listed(self, booked: Booked, now: float) -> Self:
        """The scheduler has the last word, as its operators can move or resize a reservation."""
        if not booked.confirmed:
            undecided = "the scheduler has yet to confirm it"
            return attrs.evolve(self, native_id=booked.native_id, reason=undecided)
        listed = attrs.evolve(
            self,
            state=ReservationState.BOOKED,
            reason=None,
            over_at=None,
            native_id=booked.native_id,
            options=dict(booked.options),
            queue=booked.queue or self.queue,
            start=booked.start.timestamp() if booked.start else self.start,
            end=booked.end.timestamp() if booked.end else self.end,
            slots=booked.slots or self.slots,
            hosts=booked.hosts,
        )
        return (
            listed if now < listed.end else listed._over(ReservationState.ENDED, None, listed.end)
        )

    def _over(self, state: ReservationState, reason: str | None, now: float) -> Self:
        return attrs.evolve(self, state=state, reason=reason, over_at=now)

    def describe(self, now: float, problem: str | None, jobs: Sequence[int] | None) -> Reservation:
        """`problem` is why the scheduler cannot be asked, if it cannot."""
        state = self.state_at(now)
        return Reservation(
            id=self.id,
            name=self.name,
            state=state,
            reason=self.reason if state.is_over else problem or self.reason,
            owner=self.owner,
            users=self.users,
            start=utc(self.start),
            end=utc(self.end),
            slots=self.slots,
            backend=self.backend,
            queue=self.queue,
            native_id=self.native_id,
            hosts=self.hosts,
            jobs=None if jobs is None else tuple(jobs),
        )


class ReservationRecords:
    """The stored records, which all replicas share. Any thread may read them."""

    def __init__(self, context: Context) -> None:
        self._context, self._writing = context, asyncio.Lock()
        self._known: tuple[Mapping[str, Any], Mapping[str, ReservationRecord]] = {}, {}

    @property
    def by_id(self) -> Mapping[str, ReservationRecord]:
        """The reservations by id. The mapping is replaced when one changes, and never changed."""
        before, records = self._known
        if (stored := self._context.records()) is not before:
            records = {
                key: records[key] if before.get(key) == data else ReservationRecord(**data)
                for key, data in stored.items()
                if key != _PROBLEMS
            }
            self._known = stored, records
        return records

    @property
    def problems(self) -> Mapping[str, str]:
        """By backend, why its scheduler could not be asked."""
        gone = {r.backend for r in self.by_id.values() if not r.state.is_over} - {
            backend for backend, calendar in self._context.calendars.items() if calendar
        }
        stored: dict[str, str] = self._context.records().get(_PROBLEMS, {})
        return stored | dict.fromkeys(gone, "its backend is no longer configured")

    def on(self, backend: str) -> list[ReservationRecord]:
        return [record for record in self.by_id.values() if record.backend == backend]

    async def add(self, make: Callable[[], ReservationRecord]) -> ReservationRecord:
        """Store the record that `make` gives. No record changes between its last call and the
        write."""
        async with self._writing:
            while True:
                stored, record = self._context.records(), make()
                if record == self.by_id.get(record.id) or await self._context.swap(
                    record.id, stored.get(record.id), record.stored(), given=stored
                ):
                    return record

    async def change(
        self, record_id: str, how: Callable[[ReservationRecord], ReservationRecord]
    ) -> ReservationRecord:
        return await self.add(lambda: how(self.by_id[record_id]))

    async def forget(self, record_id: str) -> None:
        await self._context.swap(record_id, self._context.records().get(record_id), None)

    async def set_problem(self, backend: str, problem: str | None) -> None:
        async with self._writing:
            old = self._context.records().get(_PROBLEMS)
            new = {name: text for name, text in ((old or {}) | {backend: problem}).items() if text}
            if new != (old or {}):
                await self._context.swap(_PROBLEMS, old, new or None)

    async def until(self, condition: Callable[[], object], seconds: float) -> None:
        """Wait until the condition holds, or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    stored = self._context.records()
                    if condition():
                        return
                    await self._context.changed(stored)
