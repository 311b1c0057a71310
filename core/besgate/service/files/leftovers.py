"""Listing and removing what expired jobs have left."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from besgate.backend import BackendError
from besgate.engine import grouped, removal
from besgate.model import (
    BesgateError,
    FileError,
    Leftover,
    NotAuthorized,
    Permission,
    Role,
    TooLarge,
    UnknownJob,
    WrongState,
)
from besgate.model.leftovers import LEFTOVERS_PER_REQUEST, LeftoverList
from besgate.service.access.audit import Audit
from besgate.service.access.callers import Caller
from besgate.service.files.transfer import for_the_client
from besgate.store import Store
from besgate.worker.pool import Workers
from besgate.worker.tasks import Tasks


class Leftovers:
    def __init__(self, store: Store, workers: Workers, audit: Audit) -> None:
        self._store, self._workers, self._audit = store, workers, audit

    async def page(self, caller: Caller, after: int, everyones: bool) -> LeftoverList:
        """One that is not on the disk is left out, and not forgotten: its mount may be away."""
        _require_whole_access(caller)
        if everyones:
            caller.require(Permission.MANAGE, "list everyone's leftovers")
        owner = None if everyones else caller.name
        rows = self._store.leftovers.after(after, owner, LEFTOVERS_PER_REQUEST)
        sizes: dict[str, int | None] = {}
        for account, own in grouped(rows, lambda row: row.account).items():
            homes = tuple(row.home for row in own)
            try:
                _require_account(caller, account)
                sizes |= await self._workers.user(account).call(Tasks.measure_homes, homes)
            except (BackendError, NotAuthorized):
                sizes |= dict.fromkeys(homes)
        shown = tuple(_shown(row, sizes[row.home]) for row in rows if row.home in sizes)
        return LeftoverList(shown, rows[-1].id if len(rows) == LEFTOVERS_PER_REQUEST else None)

    async def remove(self, caller: Caller, ids: Sequence[int]) -> dict[int, BesgateError]:
        """Returns the refusals, by id."""
        _require_whole_access(caller)
        caller.require(Permission.CONTROL, "remove leftovers")
        if len(ids) > LEFTOVERS_PER_REQUEST:
            raise TooLarge(f"one request can remove {LEFTOVERS_PER_REQUEST:,} leftovers", ["ids"])
        rows = self._store.leftovers.get([n for n in ids if 0 < n < 2**63])
        rows = [row for row in rows if caller.role is Role.ADMIN or row.owner == caller.name]
        refusals: dict[int, BesgateError] = {
            n: UnknownJob(
                f"you have no leftovers of job {n}; `purge` is for one that is still kept"
            )
            for n in set(ids) - {row.id for row in rows}
        }
        for account, own in grouped(rows, lambda row: row.account).items():
            try:
                _require_account(caller, account)
                with for_the_client():
                    refusals |= await self._remove(caller, account, own)
            except BesgateError as refusal:
                refusals |= {row.id: refusal for row in own}
        return refusals

    async def _remove(
        self, caller: Caller, account: str, rows: Sequence[Any]
    ) -> dict[int, BesgateError]:
        store, worker = self._store, self._workers.user(account)
        users = await removal.users_of(store, worker, account, (row.home for row in rows))
        left = await removal.remove(
            store, worker, {r.home: True for r in rows if r.home not in users}
        )
        refusals: dict[int, BesgateError] = {}
        for row in rows:
            if row.home in users:
                message = f"job {users[row.home]} links to {row.home}, and has not ended"
                refusals[row.id] = WrongState(message)
            elif left.get(row.home):
                refusals[row.id] = FileError(f"cannot remove all of {row.home}; see the log")
        if gone := [row.id for row in rows if row.id not in refusals]:
            self._audit.record("remove leftovers", caller, jobs=gone)
            await asyncio.to_thread(store.leftovers.forget, gone)
        return refusals


def _require_whole_access(caller: Caller) -> None:
    if caller.template_token:
        raise NotAuthorized("this token can only run templates, and cannot reach leftovers")


def _require_account(caller: Caller, account: str) -> None:
    if caller.role is not Role.ADMIN:
        caller.login(account)


def _shown(row: Any, size: int | None) -> Leftover:
    return Leftover(
        id=row.id,
        name=row.name,
        owner=row.owner,
        account=row.account,
        path=row.home,
        size=size,
        ended_at=datetime.fromtimestamp(row.ended_at, UTC),
    )
