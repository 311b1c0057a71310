"""A user's files within the site's roots, for those who have a shell on the account."""

from pathlib import Path

from besgate.config import FilesConfig, for_account
from besgate.model import Directory, InvalidRequest, NotAuthorized, Permission
from besgate.service.access.audit import Audit
from besgate.service.access.callers import Caller
from besgate.service.admission.placement import Admission
from besgate.service.files.transfer import FileAccess, check_printable, for_the_client
from besgate.worker.files import Place
from besgate.worker.pool import Workers
from besgate.worker.tasks import Tasks

_ACTION = "use files without a job"


class UserFiles(FileAccess):
    def __init__(
        self,
        caller: Caller,
        user: str | None,
        config: FilesConfig,
        admission: Admission,
        workers: Workers,
        audit: Audit,
    ) -> None:
        if not config.roots:
            raise NotAuthorized(f"this site lets nobody {_ACTION}: its files.roots is empty")
        caller.require(Permission.SUBMIT, _ACTION)
        self._login = login = caller.login(user)
        if confinement := admission.confinement(caller.submitter, login.user):
            raise NotAuthorized(f"you may not {_ACTION}, as {confinement}")
        super().__init__(workers.user(login.user))
        self._caller, self._audit = caller, audit
        self._roots = tuple(for_account(root, login.user, login.home) for root in config.roots)

    def _place(self, name: str) -> Place:
        if not check_printable(name) or ".." in name.split("/"):
            raise InvalidRequest(f"{name!r:.200} must be a path with no `..`", ["path"])
        return Place(None, Path(self._login.home), name, self._roots)

    def _audit_change(self, action: str, place: Place) -> None:
        file = place.directory / place.name
        self._audit.record(action, self._caller, account=self._login.user, file=file)

    async def list_directory(self, path: str) -> Directory:
        with for_the_client():
            return await self._worker.call(Tasks.list_directory, self._place(path))

    async def make_directory(self, path: str) -> None:
        with for_the_client():
            await self._worker.call(Tasks.make_directory, place := self._place(path))
        self._audit_change("make directory", place)

    async def remove(self, path: str, *, recursive: bool) -> None:
        place = self._place(path)
        if recursive:  # first, since one that fails may have removed much
            self._audit_change("remove tree", place)
        with for_the_client():
            await self._worker.call(Tasks.remove_file, place, recursive)
        if not recursive:
            self._audit_change("remove", place)
