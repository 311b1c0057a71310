"""The operations, for both fronts: who may make, see and cancel which reservation."""

import hashlib
import math
import re
import secrets
import time
from collections.abc import Callable, Collection

import attrs

from besgate.hookspecs import Context
from besgate.model import (
    CallerInfo,
    InvalidRequest,
    KeyConflict,
    NotAuthorized,
    Role,
    ServiceUnavailable,
    UnknownJob,
    UnsupportedFeature,
)
from besgate_ares.admission import in_reservation, is_listed
from besgate_ares.records import ReservationRecord, ReservationRecords, in_words
from besgate_ares.settings import AresSettings, ReservationRule
from besgate_ares.values import Reservation, ReservationRequest, ReservationState

_ANSWER_SECONDS = 20.0  # below a client's time limit
_CLOCK_SKEW_SECONDS = 60
# To the schedulers, a comma, a space or a leading sign makes a name into more than one account.
_ACCOUNT = re.compile(r"\w[\w.@-]*", re.ASCII)


class ReservationOperations:
    """Its methods are for after `open`, which the service calls before the first request."""

    def __init__(self, settings: AresSettings) -> None:
        self._settings = settings

    def open(
        self, context: Context, records: ReservationRecords, reconciled: Collection[str]
    ) -> None:
        self._context, self._records, self._reconciled = context, records, reconciled

    async def create(self, caller: CallerInfo, request: ReservationRequest) -> Reservation:
        """It is still `Requested` if the scheduler has not answered. The service then goes on."""
        _require_whole_token(caller)
        known = self._records.by_id
        record = await self._records.add(
            lambda: self._repeated(caller, request) or self._new(caller, request)
        )
        if record.id not in known:
            facts = {"slots": record.slots, "users": record.users, "backend": record.backend}
            window = {"start": in_words(record.start), "end": in_words(record.end)}
            self._context.audit("reserve", user=caller.name, id=record.id, **facts, **window)
        record = await self._once_past(record, ReservationState.REQUESTED)
        if record.state is ReservationState.REFUSED:
            message = f"backend {record.backend!r} cannot make the reservation: {record.reason}"
            raise UnsupportedFeature(message)
        return await self._described(record)

    def _repeated(
        self, caller: CallerInfo, request: ReservationRequest
    ) -> ReservationRecord | None:
        for record in self._records.by_id.values():
            if request.key and (record.owner, record.key) == (caller.name, request.key):
                if record.fingerprint != _fingerprint(request):
                    message = f"that key was used for another request, which made {record.id}"
                    raise KeyConflict(message, ["key"])
                return record
        return None

    def _new(self, caller: CallerInfo, request: ReservationRequest) -> ReservationRecord:
        now = time.time()
        backend, rule = self._backend_for(caller, request.backend)
        start, end = _window(request, now)
        record = ReservationRecord(
            id=f"bgr{secrets.token_hex(6)}",
            key=request.key,
            fingerprint=_fingerprint(request),
            owner=caller.name,
            name=request.name,
            users=self._users(caller, request),
            backend=backend,
            queue=request.queue,
            start=start,
            end=end,
            slots=request.slots,
        )
        own = (r for r in self._records.by_id.values() if r.owner == caller.name)
        rule.check(record, [r for r in own if not r.state_at(now).is_over], now)
        return record

    def _backend_for(self, caller: CallerInfo, named: str | None) -> tuple[str, ReservationRule]:
        every = list(self._context.calendars)
        if named and named not in every:
            message = f"there is no backend {named!r}; there are {', '.join(every)}"
            raise UnsupportedFeature(message, ["backend"])
        candidates = [named] if named else every
        if not (able := [name for name in candidates if name in self._reconciled]):
            refusals = (f"backend {name!r} has no advance reservations" for name in candidates)
            raise UnsupportedFeature("; ".join(refusals), ["backend"])
        for name in able:
            if rule := self._settings.rule_for(caller, name):
                return name, rule
        where = " or ".join(map(repr, able))
        raise NotAuthorized(f"no rule of this site lets {caller.name} reserve on backend {where}")

    def _users(self, caller: CallerInfo, request: ReservationRequest) -> tuple[str, ...]:
        users = tuple(dict.fromkeys(request.users))
        if self._context.sole_account:
            return users or (caller.name,)
        if odd := [name for name in users if not _ACCOUNT.fullmatch(name)]:
            raise InvalidRequest(f"{odd[0]!r} is not the name of a Unix account", ["users"])
        if not (users or caller.accounts):
            raise InvalidRequest("you have no account that runs jobs, so name its users", ["users"])
        return users or caller.accounts[:1]

    async def status(self, caller: CallerInfo, reservation_id: str) -> Reservation:
        return await self._described(self._find(caller, reservation_id))

    def visible_to(self, caller: CallerInfo) -> list[Reservation]:
        now, problems = time.time(), self._records.problems
        records = sorted(self._records.by_id.values(), key=lambda r: (r.start, r.id))
        return [
            record.describe(now, problems.get(record.backend), None)
            for record in records
            if self._may_see(caller, record)
        ]

    async def cancel(self, caller: CallerInfo, reservation_id: str) -> Reservation:
        """One that is over stays as it is."""
        _require_whole_token(caller)
        record = self._find(caller, reservation_id)
        if caller.role is not Role.ADMIN and caller.name != record.owner:
            raise NotAuthorized(f"reservation {record.id} is {record.owner}'s to cancel")
        if not (record.state.is_over or record.backend in self._reconciled):
            raise ServiceUnavailable(f"its backend, {record.backend!r}, is no longer configured")
        if (cancelled := await self._records.change(record.id, _cancelling)) != record:
            self._context.audit("unreserve", user=caller.name, id=record.id, owner=record.owner)
        return await self._described(await self._once_past(cancelled, ReservationState.CANCELLING))

    async def cancel_all(self, is_theirs: Callable[[str], bool]) -> None:
        """Those that a person has made, and those that are for nobody else."""
        for record in self._records.by_id.values():
            goes = is_theirs(record.owner) or all(map(is_theirs, record.users))
            if goes and await self._records.change(record.id, _cancelling) != record:
                self._context.audit("unreserve", id=record.id, owner=record.owner)

    def _find(self, caller: CallerInfo, reservation_id: str) -> ReservationRecord:
        if (record := self._records.by_id.get(reservation_id)) and self._may_see(caller, record):
            return record
        message = f"you have no reservation {reservation_id!r:.80}; it may have expired"
        raise UnknownJob(message)  # the one fault that BES has for an unknown id

    def _may_see(self, caller: CallerInfo, record: ReservationRecord) -> bool:
        if caller.templates:
            return False
        if caller.role is not Role.USER or caller.name == record.owner:
            return True
        return is_listed(record, caller.name, caller.accounts, self._context)

    async def _once_past(
        self, record: ReservationRecord, state: ReservationState
    ) -> ReservationRecord:
        """The record once it has left this state; or as it is, if the scheduler is away or slow."""

        def latest() -> ReservationRecord:
            return self._records.by_id.get(record.id, record)

        if record.state is state and record.backend in self._reconciled:
            await self._records.until(
                lambda: latest().state is not state or record.backend in self._records.problems,
                _ANSWER_SECONDS,
            )
        return latest()

    async def _described(self, record: ReservationRecord) -> Reservation:
        jobs = await self._context.job_ids(in_reservation(record.id))
        return record.describe(time.time(), self._records.problems.get(record.backend), jobs)


def _require_whole_token(caller: CallerInfo) -> None:
    if caller.templates:
        raise NotAuthorized("this token can only run templates, and cannot change reservations")


def _fingerprint(request: ReservationRequest) -> str:
    return hashlib.sha256(repr(attrs.astuple(request)).encode()).hexdigest()


def _cancelling(record: ReservationRecord) -> ReservationRecord:
    if record.state_at(time.time()).is_over or record.state is ReservationState.CANCELLING:
        return record
    return attrs.evolve(record, state=ReservationState.CANCELLING, reason=None)


def _window(request: ReservationRequest, now: float) -> tuple[int, int]:
    start = math.floor(request.start.timestamp() if request.start else now)
    end = math.ceil(request.end.timestamp()) if request.end else start + (request.duration or 0)
    clock = f"it is now {in_words(now)}"
    if request.start and end <= start:
        message = f"the window is reversed or empty: it starts at {in_words(start)}"
        raise InvalidRequest(f"{message}, and ends at {in_words(end)}", ["start", "end"])
    if end <= now:
        message = f"the window is in the past: it ended at {in_words(end)}, and {clock}"
        raise InvalidRequest(message, ["end"])
    if start < now - _CLOCK_SKEW_SECONDS:
        message = f"the window starts in the past, at {in_words(start)}, and {clock}"
        raise InvalidRequest(message, ["start"])
    return start, end
