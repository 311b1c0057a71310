"""Hands ready jobs to the scheduler: each owner's in order, fairly, and within the slots."""

import asyncio
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

import attrs
from attrs import define

from besgate.backend import BackendError, Capability, Deferred, Rejected, Unavailable, tag_of
from besgate.engine.backend_state import BackendState, mark_roots
from besgate.engine.slots import ArraySizes, OwnArrays, Slots, Unit
from besgate.engine.steps.outcome import Ending
from besgate.engine.transaction import Transaction, as_stored
from besgate.jobdir.orders import Order
from besgate.model import BesgateError, Launch, Outcome, Phase
from besgate.process.channel import Failure
from besgate.store import IN_FLIGHT, Block, Delays, Description, JobRecord, SecretKey
from besgate.store.attempts import is_in_array, new_tag, open_attempt
from besgate.store.records import grouped
from besgate.worker.submit import Receipt, submit, unoffered

_BATCH = 64
_GATHERING_SECONDS = 0.05
_MAX_NOTICES = 20
_EVERYONE = ""  # in place of a line
BARRED = "it waits because an administrator has barred its owner or its account"
_AFTER_EARLIER = "it waits until its owner's earlier jobs are submitted, as it may depend on them"


@define
class _BackOff:
    """Once it is over, a single job tries the way before any batch does."""

    owner: str
    seconds: float
    reason: str = ""
    until: float = 0.0


class Dispatcher:
    def __init__(self, backend: BackendState, secret_key: SecretKey) -> None:
        self._backend, self._secret_key = backend, secret_key
        self.wakeup = backend.room
        self._submitting = backend.submitting
        self._back_offs: dict[str, _BackOff] = {}
        """By line, as a scheduler's limit may be for one queue or one project."""
        self._turns = itertools.count(1)
        self._last_turn: dict[str, int] = {}
        has_arrays = Capability.ARRAYS in backend.capabilities
        self._arrays = ArraySizes(backend.settings.max_array_size if has_arrays else 1)
        self._own_arrays = OwnArrays(backend)
        backend.active.observers.append(self._after_commit)

    async def run(self) -> None:
        while True:
            now = time.monotonic()
            self._dispatch(now)
            waits = [pause.until - now for pause in self._back_offs.values() if pause.until > now]
            if BARRED in self._reasons.values():  # nothing wakes us when a bar is lifted
                waits.append(self._backend.settings.max_poll_interval)
            await self.wakeup.sleep(min(waits, default=None))

    @property
    def _reasons(self) -> Mapping[str, str]:
        return self._backend.delays[Phase.READY].reasons

    def _after_commit(self, changes: Transaction) -> None:
        jobs = changes.changed.values()
        may_have_share = self._reasons and self._backend.queueing  # as others start
        if may_have_share or any(job.phase not in IN_FLIGHT and not job.members for job in jobs):
            self.wakeup.set()
        ended = {job.owner for job in jobs if job.phase is Phase.DONE}
        for pause in self._back_offs.values():
            if pause.owner in ended:
                pause.until = 0  # that may have made room under a limit

    def _dispatch(self, now: float) -> None:
        backend = self._backend
        heads = backend.store.jobs.heads(backend.name, Phase.READY)
        wanted = {_EVERYONE, *(head.line for head in heads)}
        self._back_offs = {
            line: pause
            for line, pause in self._back_offs.items()
            if line in wanted or pause.owner in self._submitting
        }
        slots, reasons = Slots(backend, heads), dict[str, str]()
        # The intent is on disk before the scheduler hears of it, so a crash can be traced.
        with backend.active.transaction() as changes:
            chosen = self._choose(self._lines(heads, slots, now, reasons), slots, reasons)
            units = [_open_attempts(changes, unit) for unit in chosen]
        for owner, own in grouped(units, lambda unit: unit.jobs[0].owner).items():
            self._submitting.add(owner)
            backend.busy.update(job.tag for unit in own for job in unit.jobs)
            backend.spawn(self._submit_all(owner, own))
        for head in heads:  # a line that moves a little keeps its reason, which spares two writes
            earlier, is_moving = self._reasons.get(head.line), head.owner in self._submitting
            is_trying = self._back_offs.keys() & {_EVERYONE, head.line}
            if earlier and is_moving and (is_trying or earlier == slots.why_none_for(head)):
                reasons.setdefault(head.line, earlier)
        backend.note_delays(Phase.READY, Delays(reasons))

    def _lines(
        self, heads: Sequence[JobRecord], slots: Slots, now: float, reasons: dict[str, str]
    ) -> dict[str, list[JobRecord]]:
        """Each owner's next few jobs, from the lines that may go now. The others get `reasons`."""
        store, lines = self._backend.store, dict[str, list[JobRecord]]()
        bars = store.users.bars() if heads else frozenset()
        is_trying = _EVERYONE in self._back_offs and self._submitting
        owners = grouped(sorted(heads, key=_place), lambda head: head.owner)
        part_way = set().union(*self._backend.part_way.values())
        for head in heads:
            pause = self._back_offs.get(_EVERYONE) or self._back_offs.get(head.line)
            if pause and (pause.until > now or is_trying):
                reasons[head.line] = pause.reason
            elif slots.is_full_for(head):
                reasons[head.line] = slots.why_none_for(head)
            elif head.owner not in self._submitting:
                rival = next((job for job in owners[head.owner] if job is not head), None)
                size = _BATCH if bars else min(slots.room_for(head) + 1, _BATCH)
                if not (first := self._next_in_line(head, rival, size)):
                    reasons[head.line] = _AFTER_EARLIER
                for job in first:
                    if bars and job.is_barred(bars):
                        reasons[job.line] = BARRED
                    elif job.stop is None and job.parent not in part_way:
                        lines.setdefault(job.owner, []).append(job)
        return {owner: sorted(jobs, key=_place)[:_BATCH] for owner, jobs in lines.items()}

    def _next_in_line(self, head: JobRecord, rival: JobRecord | None, size: int) -> list[JobRecord]:
        """`rival` is the first in its owner's other lines. A job that may wait for another by name
        must not overtake that, or the scheduler would find nothing for it to wait for."""
        jobs, ordering = self._backend.store.jobs, self._backend.ordering
        first = jobs.line_of(head, size)
        if rival and ordering and jobs.descriptions([head.id])[head.id].options.keys() & ordering:
            return [job for job in first if _place(job) < _place(rival)]
        return first

    def _choose(
        self, lines: dict[str, list[JobRecord]], slots: Slots, reasons: dict[str, str]
    ) -> Iterator[Unit]:
        """The units to submit, each a job or an array. The owner with the least in flight comes
        first, and equals take turns."""
        while lines:
            owner = min(
                lines, key=lambda o: (slots.used_by(o), self._last_turn.get(o, 0), lines[o][0].id)
            )
            job, unit = lines[owner][0], None
            if room := slots.room_for(job):
                self._last_turn[owner] = next(self._turns)
                yield (unit := self._unit(job, room, slots.for_whole_array))
                if _EVERYONE in self._back_offs:
                    return
                slots.take(job, len(unit.jobs))
                del lines[owner][0]
            elif self._backend.queueing:
                reasons[job.line] = slots.why_none_for(job)
            else:  # with no scheduler to make room for a wide job, nothing may overtake it
                behind = (other.line for jobs in lines.values() for other in jobs)
                reasons.update(dict.fromkeys(behind, slots.why_none_for(job)))
                return
            is_trial = job.line in self._back_offs or job.array_key in self._arrays.untried
            if not unit or unit.is_array or is_trial:
                lines[owner] = [other for other in lines[owner] if other.line != job.line]
            if not lines[owner]:
                del lines[owner]

    def _unit(self, job: JobRecord, room: int, slots: int) -> Unit:
        """An array that can be cut gets `room` for so many jobs, and any other the `slots`."""
        if self._backend.settings.max_array_size > 1 and (own := self._own_arrays.of(job, slots)):
            return own
        size = min(self._arrays.limit(job.array_key), room)
        # A cancel that has just come may have taken the job itself out of the array.
        return Unit((size > 1 and self._backend.store.jobs.array_from(job, size)) or [job])

    async def _submit_all(self, owner: str, units: list[Unit]) -> None:
        for batch in _batches(units):
            # Some may have been cancelled, and even removed, while the batch before was sent.
            if left := [job for job in batch.jobs if self._backend.active.current(job)]:
                await self._submit(left, batch)
            self._backend.busy.difference_update(job.tag for job in batch.jobs)
        if self._backend.settings.coalesce:  # or jobs that pour in would make many small arrays
            await asyncio.sleep(_GATHERING_SECONDS)
        self._submitting.discard(owner)
        self.wakeup.set()

    async def _submit(self, batch: list[JobRecord], unit: Unit) -> None:
        """The batch is single jobs of one account, or the members of one array."""
        backend, is_array = self._backend, is_in_array(batch[0])
        receipts = await self._receipts(batch, unit)
        self._pace(batch, receipts)
        again = False
        if unit.indices:
            errors = (each.failure.error for each in receipts if each.failure and each.offered)
            if again := isinstance(next(errors, None), Rejected | Deferred):
                self._own_arrays.rule_out(batch[0])
        elif is_array:
            again = self._arrays.note(batch[0].array_key, receipts)
        else:
            for single, receipt in zip(batch, receipts, strict=True):
                self._arrays.note(single.array_key, [receipt])
        with backend.active.transaction() as changes:
            for sent, receipt in zip(batch, receipts, strict=True):
                if job := backend.active.current(sent):
                    _record(changes, job, receipt, again=again and receipt.offered)
                    leaves_gap = is_array and not receipt.offered
                    may_be_far_away = backend.forwards and job.doubts  # from an earlier try
                    if leaves_gap or (may_be_far_away and changes.changed.get(job.id, job).outcome):
                        changes.watch_for(job)
                    if receipt.warnings:
                        self._tell(changes, job.parent or job.id, receipt.warnings)
        if any(receipt.failure and receipt.failure.in_doubt for receipt in receipts):
            backend.wake(batch[0].account)

    def _tell(self, changes: Transaction, job_id: int, warnings: Sequence[str]) -> None:
        job = changes.changed.get(job_id) or self._backend.store.jobs.get([job_id])[job_id]
        notices = dict.fromkeys((*job.notices, *map(as_stored, warnings[:_MAX_NOTICES])))
        changes.update(job, notices=tuple(notices)[:_MAX_NOTICES])

    async def _receipts(self, batch: list[JobRecord], unit: Unit) -> Sequence[Receipt]:
        jobs, is_array = self._backend.store.jobs, is_in_array(batch[0])
        descriptions = jobs.descriptions([job.id for job in batch])
        sealed = jobs.surroundings(list({job.parent or job.id for job in batch}))
        orders, unopened, unseal = list[Order](), {}, cache(self._secret_key.open)
        try:
            await mark_roots(self._backend, batch)
        except BackendError as error:  # nothing has been sent, whatever its kind
            return [unoffered(Deferred(str(error)))] * len(batch)
        try:
            for job in batch:
                description = descriptions[job.id]
                if secret := sealed.get(job.parent or job.id):
                    try:
                        whole = {**description.job, **unseal(secret)}
                        description = attrs.evolve(description, job=whole)
                    except BesgateError as error:
                        unopened[job.id] = unoffered(Rejected(str(error)))
                        continue
                order = self._order(job, description)
                if unit.indices:
                    order = order._replace(has_own_index=True, throttle=unit.throttle)
                orders.append(_after(orders[0], order) if is_array and orders else order)
            answers = iter(await self._backend.for_each(batch[0].account, submit, orders))
        except BackendError as error:
            return [Receipt(failure=Failure.of(error))] * len(batch)
        return [unopened.get(job.id) or next(answers) for job in batch]

    def _order(self, job: JobRecord, description: Description) -> Order:
        return Order(
            tag=job.tag or "",
            account=job.account,
            jobdir=job.home,
            attempt=job.attempt,
            job=description.job,
            options=description.options,
            launch=Launch(**description.launch) if description.launch else None,
            reruns=max(self._backend.active.config.max_reruns - job.reruns, 0),
            public_id=job.parent or job.id,
            in_sweep=job.parent is not None,
        )

    def _pace(self, batch: Sequence[JobRecord], receipts: Sequence[Receipt]) -> None:
        """Back off after trouble. At a site, what one user's worker says stops only that user."""
        backend, first = self._backend, batch[0]
        errors = [receipt.failure.error if receipt.failure else None for receipt in receipts]
        outage = next((error for error in errors if isinstance(error, Unavailable)), None)
        if outage and backend.site_mode:
            backend.health.recheck.set()
        elif outage:
            backend.note_health(outage, first.account)
            self._back_off(_EVERYONE, "", outage)
            return
        self._back_offs.pop(_EVERYONE, None)
        tried = [
            (j, e) for j, e, r in zip(batch, errors, receipts, strict=True) if e or r.native_id
        ]
        tried = tried or [(job, BackendError("the backend has not tried")) for job in batch]
        troubles = {job.line: e for job, e in tried if e and not isinstance(e, Rejected)}
        for line in {job.line for job, _ in tried}:
            if line in troubles:
                self._back_off(line, first.owner, troubles[line])
            else:
                self._back_offs.pop(line, None)

    def _back_off(self, line: str, owner: str, error: BackendError) -> None:
        settings = self._backend.settings
        # However many lines are at a limit, the scheduler is not asked much more often.
        others = sum(pause.owner == owner for key, pause in self._back_offs.items() if key != line)
        pause = self._back_offs.setdefault(line, _BackOff(owner, settings.min_poll_interval))
        pause.seconds = min(2 * pause.seconds, settings.max_poll_interval)
        pause.until = time.monotonic() + pause.seconds + others * settings.min_poll_interval
        pause.reason = as_stored(f"it waits to be submitted, as the last try gave: {error}")


def _after(first: Order, order: Order) -> Order:
    """Without what it has in common with the first of its array, such as a long script."""
    if not first.job.keys() <= order.job.keys():
        return order
    own = {name: value for name, value in order.job.items() if value != first.job.get(name)}
    return order._replace(job=own, is_partial=True)


def _place(job: JobRecord) -> tuple[int, int]:
    return -job.priority, job.id


def _batches(units: Sequence[Unit]) -> Iterator[Unit]:
    """In the same order, with single jobs of one account together."""
    for account, run in itertools.groupby(units, lambda u: not u.is_array and u.jobs[0].account):
        together = list(run)
        yield from [Unit([unit.jobs[0] for unit in together])] if account else together


def _open_attempts(changes: Transaction, unit: Unit) -> Unit:
    tag, first = new_tag(), unit.jobs[0]
    if unit.is_array:
        indices = unit.indices or range(1, len(unit.jobs) + 1)
        tags = [tag_of(tag, str(index)) for index in indices]
    else:
        tags = [first.tag if first.tag and not is_in_array(first) else tag]
    opened = [
        # After a definite "not now", the attempt is still unused.
        changes.update(
            job,
            phase=Phase.SUBMITTING,
            attempt=open_attempt(job),
            tag=own,
            blocks=Block.TURN if unit.takes_turns else job.blocks,
            reason=None if job.blocks else job.reason,
        )
        for job, own in zip(unit.jobs, tags, strict=True)
    ]
    return attrs.evolve(unit, jobs=opened)


def _record(changes: Transaction, job: JobRecord, receipt: Receipt, *, again: bool) -> None:
    """With `again`, a rejection was of the array, and the job goes in another."""
    # A member of a script's array may have to wait for its turn again.
    unsent = partial(changes.block, job, job.blocks)
    match receipt.failure and receipt.failure.error:
        case None if receipt.native_id:
            changes.update(job, phase=Phase.QUEUED, native_id=receipt.native_id, reason=None)
        case None:
            unsent(reason=job.reason)
        case Rejected() if again:
            unsent(reason=job.reason)
        case Rejected() as error:
            changes.end_run(job, Ending(Outcome.REJECTED, str(error)))
        case Deferred() | Unavailable() as error:
            unsent(reason=str(error))
        case error:  # it may or may not have arrived: the poller finds out
            changes.update(job, doubts=job.doubts + 1, reason=str(error))
