"""Hands ready jobs to the scheduler: each owner's in order, fairly, and within the slots."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

import attrs
from attrs import define, frozen

from besgate.backend import BackendError, Capability, Deferred, Rejected, Unavailable, tag_of
from besgate.engine.arrays import ArraySizes, OwnArray, OwnArrays
from besgate.engine.attempts import handle_of, is_in_array, new_tag, open_attempt
from besgate.engine.endings import Ending
from besgate.engine.lane import Lane
from besgate.engine.rounds import grouped
from besgate.engine.transaction import Transaction, as_stored
from besgate.model import BesgateError, Launch, Outcome, Phase, Surroundings
from besgate.store import IN_FLIGHT, Block, Description, JobRecord, Vault
from besgate.worker.failures import Failure
from besgate.worker.submitting import Order, Receipt
from besgate.worker.tasks import Tasks

_BATCH = 16
_MAX_NOTICES = 20
_EVERYONE = ""  # in place of an account


@define
class _BackOff:
    """Once it is over, a single job tries the way before any batch does."""

    seconds: float
    until: float = 0.0


@frozen
class _Unit:
    """What goes to the scheduler as one: a job, or an array."""

    jobs: list[JobRecord]
    own: OwnArray | None = None

    @property
    def is_array(self) -> bool:
        return len(self.jobs) > 1 or self.own is not None


class Dispatcher:
    def __init__(self, lane: Lane, vault: Vault) -> None:
        self._lane, self._vault = lane, vault
        self.bell = lane.room
        self._submitting: set[str] = set()
        self._back_offs: dict[str, _BackOff] = {}
        self._barred_are_waiting = False
        self._turns = itertools.count(1)
        self._last_turn: dict[str, int] = {}
        has_arrays = Capability.ARRAYS in lane.capabilities
        self._arrays = ArraySizes(lane.settings.max_array_size if has_arrays else 1)
        self._own_arrays = OwnArrays(lane)
        lane.ledger.observers.append(self._after_commit)

    async def run(self) -> None:
        while True:
            now = time.monotonic()
            self._dispatch(now)
            waits = [pause.until - now for pause in self._back_offs.values() if pause.until > now]
            if self._barred_are_waiting:  # nothing rings when a bar is lifted
                waits.append(self._lane.settings.max_poll_interval)
            await self.bell.sleep(min(waits, default=None))

    def _after_commit(self, changes: Transaction) -> None:
        for job in changes.changed.values():
            if job.phase not in IN_FLIGHT:
                self.bell.set()
            if job.phase is Phase.DONE and job.account in self._back_offs:
                self._back_offs[job.account].until = 0  # that may have made room under a limit

    def _dispatch(self, now: float) -> None:
        lane = self._lane
        # The intent is on disk before the scheduler hears of it, so a crash can be traced.
        with lane.ledger.transaction() as changes:
            units = [_open_attempts(changes, unit) for unit in self._choose(now)]
        for owner, own in grouped(units, lambda unit: unit.jobs[0].owner).items():
            self._submitting.add(owner)
            lane.busy.update(job.tag for unit in own for job in unit.jobs)
            lane.spawn(self._submit_all(owner, own))

    def _choose(self, now: float) -> Iterator[_Unit]:
        """The units to submit, each a job or an array. The owner with the least in flight comes
        first, and equals take turns."""
        slots, used = self._lane.settings.slots, self._lane.ledger.used_slots()
        free = slots - used.total()
        lines = self._lines(now) if free > 0 or self._lane.queueing else {}
        while lines:
            owner = min(lines, key=lambda o: (used[o], self._last_turn.get(o, 0), lines[o][0].id))
            job = lines[owner].popleft()
            # With a scheduler behind them, slots only limit its load, so a user's first job is
            # let in even when others have taken them all.
            first = self._lane.queueing and not used[owner]
            if min(job.slots, slots) > free and not first:
                return  # nothing overtakes it, or a wide job might wait for ever
            self._last_turn[owner] = next(self._turns)
            unit = self._unit(job, free // len(lines), slots if first else free)
            yield unit
            if _EVERYONE in self._back_offs:
                return
            free -= job.slots * len(unit.jobs)
            used[owner] += job.slots * len(unit.jobs)
            if not lines[owner] or job.account in self._back_offs or unit.is_array:
                del lines[owner]

    def _unit(self, job: JobRecord, share: int, room: int) -> _Unit:
        """An array that can be cut gets its `share` of the slots, and any other all the `room`."""
        if self._lane.settings.max_array_size > 1 and (own := self._own_arrays.of(job, room)):
            return _Unit(list(own.members.values()), own)
        size = min(self._arrays.limit(job.array_key), share // job.slots)
        # A cancel that has just come may have taken the job itself out of the array.
        return _Unit((size > 1 and self._lane.store.jobs.array_from(job, size)) or [job])

    def _lines(self, now: float) -> dict[str, deque[JobRecord]]:
        """The first few jobs of each owner who may submit now."""
        paused = {account for account, pause in self._back_offs.items() if pause.until > now}
        if _EVERYONE in paused or (_EVERYONE in self._back_offs and self._submitting):
            return {}
        jobs, backend = self._lane.store.jobs, self._lane.name
        lines = {
            owner: deque(
                job
                for job in jobs.first(backend, Phase.READY, owner, _BATCH)
                if job.stop is None and job.account not in paused
            )
            for owner in jobs.owners_in(backend, Phase.READY)
            if owner not in self._submitting
        }
        bars = self._lane.store.users.bars() if lines else frozenset()
        self._barred_are_waiting = False
        for owner, line in lines.items():
            lines[owner] = deque(job for job in line if not (bars and job.is_barred(bars)))
            self._barred_are_waiting |= len(lines[owner]) < len(line)
        return {owner: line for owner, line in lines.items() if line}

    async def _submit_all(self, owner: str, units: list[_Unit]) -> None:
        singles = (unit.jobs[0] for unit in units if not unit.is_array)
        batches = map(_Unit, grouped(singles, lambda job: job.account).values())
        for batch in (*batches, *(unit for unit in units if unit.is_array)):
            # Some may have been cancelled, and even removed, while the batch before was sent.
            if left := [job for job in batch.jobs if self._lane.ledger.current(job)]:
                await self._submit(left, batch.own)
            self._lane.busy.difference_update(job.tag for job in batch.jobs)
        self._submitting.discard(owner)
        self.bell.set()

    async def _submit(self, batch: list[JobRecord], own: OwnArray | None) -> None:
        """The batch is single jobs of one account, or the members of one array."""
        lane, account = self._lane, batch[0].account
        is_array = is_in_array(batch[0])
        receipts = await self._receipts(account, batch, own)
        self._pace(account, receipts)
        again = False
        if own:
            errors = (each.failure.error for each in receipts if each.failure and each.offered)
            if again := isinstance(next(errors, None), Rejected | Deferred):
                self._own_arrays.rule_out(batch[0])
        elif is_array:
            again = self._arrays.note(batch[0].array_key, receipts)
        else:
            for single, receipt in zip(batch, receipts, strict=True):
                self._arrays.note(single.array_key, [receipt])
        with lane.ledger.transaction() as changes:
            for sent, receipt in zip(batch, receipts, strict=True):
                if job := lane.ledger.current(sent):
                    _record(changes, job, receipt, again=again and receipt.offered)
                    if is_array and not receipt.offered:
                        changes.watch_for(job)  # the gap that it has left
                    elif lane.forwards and job.doubts and changes.changed.get(job.id, job).outcome:
                        changes.watch_for(job)  # an earlier try may be there
                    if receipt.warnings:
                        self._tell(changes, job.parent or job.id, receipt.warnings)
        if any(receipt.failure and receipt.failure.in_doubt for receipt in receipts):
            lane.wake(account)

    def _tell(self, changes: Transaction, job_id: int, warnings: Sequence[str]) -> None:
        job = changes.changed.get(job_id) or self._lane.store.jobs.get([job_id])[job_id]
        notices = dict.fromkeys((*job.notices, *map(as_stored, warnings[:_MAX_NOTICES])))
        changes.update(job, notices=tuple(notices)[:_MAX_NOTICES])

    async def _receipts(
        self, account: str, batch: list[JobRecord], own: OwnArray | None
    ) -> Sequence[Receipt]:
        jobs, is_array = self._lane.store.jobs, is_in_array(batch[0])
        descriptions = jobs.descriptions([job.id for job in batch])
        sealed = jobs.surroundings(list({job.parent or job.id for job in batch}))
        orders, unopened = list[Order](), {}
        try:
            for job in batch:
                order = self._order(job, descriptions[job.id])
                if own:
                    order = attrs.evolve(order, has_own_index=True, throttle=own.throttle)
                if (secret := sealed.get(job.parent or job.id)) and not (is_array and orders):
                    try:
                        opened = self._vault.unseal(secret, Surroundings)
                    except BesgateError as error:
                        refusal = Failure.of(Rejected(str(error)))
                        unopened[job.id] = Receipt(failure=refusal, offered=False)
                        continue
                    order = attrs.evolve(order, surroundings=opened)
                orders.append(order)
            if orders:
                orders[0] = attrs.evolve(orders[0], witness=self._lane.witness(account))
            answers = iter(await self._lane.for_each(account, Tasks.submit, orders))
        except BackendError as error:
            return [Receipt(failure=Failure.of(error))] * len(batch)
        return [unopened.get(job.id) or next(answers) for job in batch]

    def _order(self, job: JobRecord, description: Description) -> Order:
        return Order(
            handle=handle_of(job, None),
            attempt=job.attempt,
            job=description.job,
            options=description.options,
            launch=Launch(**description.launch) if description.launch else None,
            reruns=max(self._lane.ledger.config.max_reruns - job.reruns, 0),
            public_id=job.parent or job.id,
            in_sweep=job.parent is not None,
        )

    def _pace(self, account: str, receipts: Sequence[Receipt]) -> None:
        """Back off after trouble. At a site, what one user's worker says stops only that user."""
        errors = (receipt.failure.error for receipt in receipts if receipt.failure)
        trouble = next((error for error in errors if not isinstance(error, Rejected)), None)
        if isinstance(trouble, Unavailable) and self._lane.site_mode:
            self._lane.health.recheck.set()
        elif isinstance(trouble, Unavailable):
            self._lane.note_health(trouble, account)
            self._back_off(_EVERYONE)
            return
        self._back_offs.pop(_EVERYONE, None)
        if trouble or not any(receipt.native_id or receipt.failure for receipt in receipts):
            self._back_off(account)
        else:
            self._back_offs.pop(account, None)

    def _back_off(self, account: str) -> None:
        settings = self._lane.settings
        pause = self._back_offs.setdefault(account, _BackOff(settings.min_poll_interval))
        pause.seconds = min(2 * pause.seconds, settings.max_poll_interval)
        pause.until = time.monotonic() + pause.seconds


def _open_attempts(changes: Transaction, unit: _Unit) -> _Unit:
    tag, first = new_tag(), unit.jobs[0]
    if unit.is_array:
        indices = unit.own.members if unit.own else range(1, len(unit.jobs) + 1)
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
            blocks=Block.TURN if unit.own and unit.own.takes_turns else job.blocks,
            reason=None if job.blocks else job.reason,
        )
        for job, own in zip(unit.jobs, tags, strict=True)
    ]
    return _Unit(opened, unit.own)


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
        case error:  # it may or may not have arrived: the follower finds out
            changes.update(job, doubts=job.doubts + 1, reason=str(error))
