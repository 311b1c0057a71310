"""A user's files without a job: those within the site's roots, and what expired jobs have left."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from besgate.backend import BackendError
from besgate.config import for_account
from besgate.engine import removal
from besgate.jobdir import roots
from besgate.model import (
    BesgateError,
    Directory,
    FileError,
    InvalidRequest,
    Leftover,
    NotAuthorized,
    Permission,
    Result,
    Role,
    TooLarge,
    UnknownJob,
    WrongState,
)
from besgate.model.listings import LEFTOVERS_PER_REQUEST, LeftoverList
from besgate.process.pool import Worker
from besgate.service.access.callers import Caller
from besgate.service.files.transfer import FileAccess, check_printable, for_the_client
from besgate.service.jobs.control import Refusals, results
from besgate.store.records import LeftoverRow, grouped
from besgate.worker import directories, files
from besgate.worker.files import NamedFile

if TYPE_CHECKING:
    from besgate.service.service import Service

_ACTION = "use files without a job"


class AccountFiles(FileAccess):
    def __init__(self, service: "Service", caller: Caller, user: str | None) -> None:
        if not (allowed := service.config.files.roots):
            raise NotAuthorized(f"this site lets nobody {_ACTION}: its files.roots is empty")
        caller.require(Permission.SUBMIT, _ACTION)
        self._login = login = caller.login(user)
        if confinement := service.admission.confinement(caller.submitter, login.user):
            raise NotAuthorized(f"you may not {_ACTION}, as {confinement}")
        super().__init__(service, caller, login.user)
        self._roots = tuple(for_account(root, login.user, login.home) for root in allowed)

    def _place(self, name: str) -> NamedFile:
        if not check_printable(name) or ".." in name.split("/"):
            raise InvalidRequest(f"{name!r:.200} must be a path with no `..`", ["path"])
        return NamedFile(None, Path(self._login.home), name, self._roots)

    def _facts(self, name: str) -> dict[str, object]:
        return {"account": self._login.user, "file": Path(self._login.home, name)}

    async def list_directory(self, path: str) -> Directory:
        return await self._call(files.list_directory, self._place(path))

    async def make_directory(self, path: str) -> None:
        await self._call(files.make_directory, self._place(path))
        self._audit("make directory", path)

    async def remove(self, path: str, *, recursive: bool) -> None:
        place = self._place(path)
        if recursive:  # first, since one that fails may have removed much
            self._audit("remove tree", path)
        await self._call(files.remove_file, place, recursive)
        if not recursive:
            self._audit("remove", path)


class LeftoverFiles:
    def __init__(self, service: "Service", caller: Caller) -> None:
        if caller.template_token:
            raise NotAuthorized("this token can only run templates, and cannot reach leftovers")
        self._service, self._store, self._caller = service, service.store, caller

    async def page(self, after: int, everyones: bool) -> LeftoverList:
        """One that is not on the disk is left out, and not forgotten: its mount may be away."""
        if everyones:
            self._caller.require(Permission.MANAGE, "list everyone's leftovers")
        owner = None if everyones else self._caller.name
        rows = self._store.leftovers.after(after, owner, LEFTOVERS_PER_REQUEST)
        sizes: dict[str, int | None] = {}
        for account, own in grouped(rows, lambda row: row.account).items():
            homes = tuple(row.home for row in own)
            try:
                worker = self._worker_for(account)
                sizes |= await worker.call(directories.measure_directories, homes)
            except (BackendError, NotAuthorized):
                sizes |= dict.fromkeys(homes)
        shown = tuple(_shown(row, sizes[row.home]) for row in rows if row.home in sizes)
        return LeftoverList(shown, rows[-1].id if len(rows) == LEFTOVERS_PER_REQUEST else None)

    async def remove(self, ids: Sequence[int]) -> list[Result]:
        caller = self._caller
        caller.require(Permission.CONTROL, "remove leftovers")
        if len(ids) > LEFTOVERS_PER_REQUEST:
            raise TooLarge(f"one request can remove {LEFTOVERS_PER_REQUEST:,} leftovers", ["ids"])
        rows = self._store.leftovers.get([n for n in ids if 0 < n < 2**63])
        rows = [row for row in rows if caller.role is Role.ADMIN or row.owner == caller.name]
        refusals: Refusals = {
            n: UnknownJob(
                f"you have no leftovers of job {n}; `purge` is for one that is still kept"
            )
            for n in set(ids) - {row.id for row in rows}
        }
        for account, own in grouped(rows, lambda row: row.account).items():
            try:
                refusals |= await self._remove(account, own)
            except BesgateError as refusal:
                refusals |= {row.id: refusal for row in own}
        return results(ids, refusals)

    @for_the_client()
    async def _remove(self, account: str, rows: Sequence[LeftoverRow]) -> Refusals:
        store, worker = self._store, self._worker_for(account)
        users = await removal.users_of(store, worker, account, (row.home for row in rows))
        unused = {row.home: True for row in rows if row.home not in users}
        left = await removal.remove(store, worker, unused)
        refusals: Refusals = {}
        for row in rows:
            if row.home in users:
                message = f"job {users[row.home]} links to {row.home}, and has not ended"
                refusals[row.id] = WrongState(message)
            elif left.get(row.home) is None:  # also if the worker has said nothing of it
                root = roots.top_of(Path(row.home)).parent
                refusals[row.id] = FileError(str(roots.unmounted(root)))
            elif left[row.home]:
                refusals[row.id] = FileError(f"cannot remove all of {row.home}; see the log")
        if gone := [row.id for row in rows if row.id not in refusals]:
            self._service.audit.record("remove leftovers", self._caller, jobs=gone)
            await asyncio.to_thread(store.leftovers.forget, gone)
        return refusals

    def _worker_for(self, account: str) -> Worker:
        """It raises unless they still have the account, or are an administrator."""
        if self._caller.role is not Role.ADMIN:
            self._caller.login(account)
        return self._service.workers.user(account)


def _shown(row: LeftoverRow, size: int | None) -> Leftover:
    return Leftover(
        id=row.id,
        name=row.name,
        owner=row.owner,
        account=row.account,
        path=row.home,
        size=size,
        ended_at=datetime.fromtimestamp(row.ended_at, UTC),
    )
