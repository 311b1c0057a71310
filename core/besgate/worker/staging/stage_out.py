"""Staging out, and tidying up. Each step can be done twice with the same result."""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path
from urllib.parse import quote

from attrs import frozen

from besgate.backend import Rejected
from besgate.hookspecs import NoSuchFile, TransferError
from besgate.jobdir import confinement
from besgate.jobdir.attempt_files import remove_tree
from besgate.jobdir.confinement import confined, files_under, unfollowed
from besgate.model import Creation
from besgate.worker.staging.orders import Journal, StagingOrder
from besgate.worker.staging.servers import Server


@frozen
class Delivery:
    """The sending of one entry, which may be a file or a tree, to its target."""

    server: Server
    journal: Journal
    index: int
    base: Path
    creation: Creation

    def run(self, path: str, name: str, linked: tuple[Path, ...]) -> None:
        local = confined(self.base, name)
        files = list(files_under(self.base, name, linked=linked))
        if local.is_file() and (path.endswith("/") or not path):
            path = _within(path, Path(name).name)
        if self.creation is Creation.OVERWRITE and self.server.synchronise(
            path, local, inward=False
        ):
            return
        for folder in sorted({folder for inner, _ in files for folder in Path(inner).parents}):
            there = _within(path, str(folder)) if folder.parts else path
            self._directory(local / folder, there)
        for inner, file in files:
            try:
                self._file(file, path if inner == "." else _within(path, inner), inner)
            except TransferError as error:
                raise error if inner == "." else TransferError(f"{inner}: {error}") from None

    def _directory(self, local: Path, path: str) -> None:
        mode = local.stat().st_mode & 0o777 | 0o700
        self.server.do(lambda session: session.make_directory(path, mode))

    def _file(self, file: Path, path: str, name: str) -> None:
        if ("put", self.index, name) in self.journal:
            return
        key = hashlib.sha256(os.fsencode(f"{self.index} {name}")).hexdigest()[:24]
        joined = confinement.beside(self.journal.in_use, key)
        # Once this is noted, what is at the target may be ours, so it is not looked at again.
        if (
            self.creation is not Creation.OVERWRITE
            and ("putting", self.index, name) not in self.journal
        ):
            if self.creation is Creation.APPEND:
                self._join(path, file, joined)
            elif self.server.do(lambda session: session.exists(path)):
                raise TransferError("the target exists already, and its flag is dontOverwrite")
            self.journal.note("putting", self.index, name, durable=True)
        whole = joined if self.creation is Creation.APPEND else file
        self.server.put(whole, path)
        self.journal.note("put", self.index, name, durable=whole is joined)
        joined.unlink(missing_ok=True)

    def _join(self, path: str, file: Path, joined: Path) -> None:
        """Few protocols can append, and none can say whether an append that was cut off arrived."""
        self.journal.note("draft", str(joined))
        try:
            joined.unlink(missing_ok=True)  # an earlier try may have left it read-only
            self.server.fetch(path, joined)
            joined.chmod(0o600)
        except NoSuchFile:
            with contextlib.suppress(FileNotFoundError):
                joined.unlink()
        with joined.open("ab") as both, file.open("rb") as new:
            shutil.copyfileobj(new, both)
        shutil.copymode(file, joined)
        confinement.flush(joined)


def _within(path: str, name: str) -> str:
    return f"{path.removesuffix('/')}/{quote(name, errors='surrogateescape')}"


def tidy(order: StagingOrder, *, ran: bool) -> None:
    """A file stays if it is not this job's doing. All stay if an output was not delivered."""
    journal = Journal(order.home)
    if not journal.in_use.exists():
        return
    for step in journal.steps:
        if step[0] == "draft" and confinement.is_draft((draft := Path(str(step[1]))).name):
            with contextlib.suppress(OSError):
                draft.unlink()
    entries = list(enumerate(order.job.staging))
    undelivered = ran and any(e.target and ("out", i) not in journal for i, e in entries)
    for index, entry in entries if not undelivered else ():
        fetched = ("in", index) in journal and ("by_plugin", index) not in journal
        ours = ("linked", index) in journal if entry.link else fetched if entry.source else ran
        if not (entry.delete and ours):
            continue
        with contextlib.suppress(OSError, Rejected):
            path = unfollowed(order.checked_base(index), entry.file)
            if path.is_dir() and not path.is_symlink():
                remove_tree(path)
            else:
                path.unlink()
    journal.in_use.unlink(missing_ok=True)
