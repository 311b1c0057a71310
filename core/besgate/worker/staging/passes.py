"""A job's sources before it runs, and its targets afterwards.

Each step can be done twice with the same result. An input comes from a plugin, or by a copy that is
renamed once it is whole.
"""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from urllib.parse import quote

import attrs
from attrs import frozen

from besgate.backend import Rejected
from besgate.hookspecs import IsDirectory, NoSuchFile, TransferError
from besgate.hookspecs.staging import StagingConfig
from besgate.jobdir import confinement, roots
from besgate.jobdir.confinement import MAX_DEPTH, bounded, confined, files_under, unfollowed
from besgate.jobdir.leftovers import copying_out, note_copies
from besgate.model import Creation, modes, paths
from besgate.model.staging import redacted
from besgate.registry import Hooks
from besgate.worker.directories import remove_staged
from besgate.worker.staging.orders import Journal, StagingOrder
from besgate.worker.staging.servers import Server, Servers

_EXISTS = "the file exists already, and its flag is dontOverwrite"
_MAX_NAMED = 5
_LOOK_AGAIN_SECONDS = 0.2
_hooks = cache(Hooks)


def stage_in(order: StagingOrder, config: StagingConfig) -> None:
    with roots.preparing(order.jobdir), _failing("prepare the job's directory"):
        roots.make_own(*paths.own_directories(order.jobdir, order.job))
        with _alone(order, config) as (journal, servers):
            journal.in_use.touch()
            for index, entry in enumerate(order.job.staging):
                if entry.source and ("in", index) not in journal:
                    with _failing(f"stage in {entry.file} from {redacted(entry).source}"):
                        try:
                            _stage_in(order, index, journal, servers)
                        finally:
                            note_copies(order.jobdir, order.base(entry) / entry.file)
                        journal.note("in", index)
            _make_program_executable(order)


@contextlib.contextmanager
def _alone(order: StagingOrder, config: StagingConfig) -> Iterator[tuple[Journal, Servers]]:
    """Lock the journal: the worker of an engine that was killed may need a moment to end."""
    os.environ.update({f"{scheme}_proxy": url for scheme, url in order.proxies.items()})
    servers, lock = Servers(_hooks().staging_protocols, config), order.jobdir / "staging.lock"
    with contextlib.closing(servers), _locked(lock, os.O_WRONLY | os.O_CREAT):
        yield Journal(order.jobdir), servers


def _stage_in(order: StagingOrder, index: int, journal: Journal, servers: Servers) -> None:
    entry, base, bounds = order.job.staging[index], order.checked_base(index), order.bounds(index)
    if not base.is_dir():
        raise TransferError(f"the directory {base} does not exist")
    server, path = servers.reach(entry.source or "", entry.credential, bounds)

    def fetch(overwrite: bool) -> None:
        creation = Creation.OVERWRITE if overwrite else entry.creation
        _Fetch(server, journal, index, base, creation).run(path, entry.file)

    systems = (each for each in order.job.file_systems if each.name == entry.file_system)
    if _hooks().stage_in(
        order.plugins,
        entry=entry,
        file_system=next(map(partial(attrs.evolve, mount_point=str(base)), systems), None),
        destination=(unfollowed if entry.link else confined)(base, entry.file),
        in_use=journal.in_use,
        local_path=partial(bounded, bounds=bounds),
        hand_over=partial(journal.note, "linked", index),
        fetch=fetch,
    ):
        journal.note("by_plugin", index)
    else:
        fetch(False)


def _make_program_executable(order: StagingOrder) -> None:
    """Few protocols carry a file's mode."""
    job = paths.with_plain_paths(str(order.jobdir), order.job)
    program = (order.working_directory / (job.executable or "")).resolve()
    copies = (entry for entry in job.staging if entry.source and not entry.link)
    staged = [confined(order.base(entry), entry.file) for entry in copies]
    uploads = [order.working_directory.resolve()] if job.await_uploads else []
    if program.is_file() and any(map(program.is_relative_to, (*staged, *uploads))):
        mode = program.stat().st_mode
        if not mode & 0o100:
            program.chmod(mode | 0o100)
            note_copies(order.jobdir, program)


def stage_out(order: StagingOrder, config: StagingConfig) -> None:
    """Every target is tried, whatever became of the others."""
    with (
        roots.preparing(order.jobdir),
        _failing("use the job's directory"),
        _alone(order, config) as (journal, servers),
    ):
        deadline, problems = time.monotonic() + order.grace, []
        begun = {step[1] for step in journal if step[:1] == ("put",)}
        if not (order.job.staging or ("delivered",) in journal):
            problems.append("a restore has lost its targets; its results are in its directory")
        for index, entry in enumerate(order.job.staging):
            if not entry.target or ("out", index) in journal:
                continue
            try:
                with _failing(f"stage out {entry.file} to {redacted(entry).target}"):
                    _await_file(base := order.checked_base(index), entry.file, deadline)
                    server, path = servers.reach(
                        entry.target, entry.credential, order.bounds(index)
                    )
                    delivery = _Delivery(server, journal, index, base, entry.creation)
                    # What an earlier pass has sent may have changed since.
                    noting = copying_out(order.jobdir, base / entry.file)
                    with contextlib.nullcontext() if index in begun else noting:
                        delivery.run(path, entry.file, order.links)
                    journal.note("out", index)
            except Rejected as problem:
                problems.append(str(problem))
        if problems:  # before tidying, which may free just enough room to pass
            roots.check_writable(order.jobdir)
        else:
            journal.note("delivered")
        remove_staged(order, ran=True)
        if problems:
            more = [f"and {len(problems) - _MAX_NAMED} more"] if len(problems) > _MAX_NAMED else []
            raise _Described("; ".join([*problems[:_MAX_NAMED], *more]))


def _await_file(base: Path, name: str, deadline: float) -> None:
    """A shared file system may show what a node wrote only later."""
    while not confined(base, name).exists():
        if time.monotonic() > deadline:
            raise TransferError("the job left no such file")
        time.sleep(_LOOK_AGAIN_SECONDS)


class _Described(Rejected):
    """It says already what could not be done, so an outer `_failing` lets it pass."""


@contextlib.contextmanager
def _failing(action: str) -> Iterator[None]:
    try:
        yield
    except _Described:
        raise
    except (TransferError, Rejected, OSError) as error:
        raise _Described(f"cannot {action}: {getattr(error, 'strerror', None) or error}") from None


@frozen
class _Transfer:
    server: Server
    journal: Journal
    index: int
    base: Path
    creation: Creation


class _Fetch(_Transfer):
    """The fetching of one entry's source, which may be a file or a tree."""

    def run(self, path: str, name: str) -> None:
        if self.creation is Creation.OVERWRITE:
            local = confined(self.base, name)
            local.parent.mkdir(parents=True, exist_ok=True)
            if self.server.synchronise(path, local, inward=True):
                return
        self._any(path, name, MAX_DEPTH)

    def _any(self, path: str, name: str, depth_left: int) -> None:
        if not path.endswith("/") and path:
            with contextlib.suppress(IsDirectory):
                return self._file(path, name)
        if not depth_left:
            raise TransferError(f"it has more than {MAX_DEPTH} levels of directories")
        children = sorted(self.server.do(lambda session: set(session.names(path))) - {".", ".."})
        mode = self.server.do(lambda session: session.directory_mode(path))
        confined(self.base, name).mkdir(mode | 0o700, parents=True, exist_ok=True)
        for child in children:
            if not child or "/" in child or "\0" in child:
                raise TransferError(f"its listing has {child!r:.200}, which is no file's name")
            try:
                self._any(_within(path, child), f"{name.removesuffix('/')}/{child}", depth_left - 1)
            except TransferError as error:
                raise TransferError(f"{child}: {error}") from None
        return None

    def _file(self, path: str, name: str) -> None:
        if ("fetched", self.index, name) in self.journal:
            return
        final = confined(self.base, name)
        # Beside it, unless it is the base itself, and so can only be a directory.
        folder = final if final == self.base.resolve() else final.parent
        folder.mkdir(parents=True, exist_ok=True)
        draft = confinement.beside_for(folder / "_", f"{self.journal.in_use} {self.index} {name}")
        if ("placing", self.index, name) not in self.journal:
            self._write_draft(path, name, draft, final)
        elif draft.exists():
            draft.replace(final)
        self.journal.note("fetched", self.index, name)

    def _write_draft(self, path: str, name: str, draft: Path, final: Path) -> None:
        self.journal.note("draft", str(draft))
        try:
            if self.creation is Creation.DONT_OVERWRITE and final.is_file():
                raise TransferError(_EXISTS)
            with confinement.flushing(draft):
                self.server.fetch(path, draft)
            if self.creation is Creation.OVERWRITE:
                confinement.flush(draft)
                # A file that was private stays so.
                draft.chmod(modes.of_copy(mode := draft.stat().st_mode, final, mode))
                draft.replace(final)
                return
            with _locked(final.parent):  # against another job that appends to it
                if final.exists():
                    self._put_after(final, draft)
                confinement.flush(draft)
                # From here on, a draft that is gone has been placed, and must not be again.
                self.journal.note("placing", self.index, name, durable=True)
                draft.replace(final)
        except Exception:
            draft.unlink(missing_ok=True)
            raise

    def _put_after(self, final: Path, draft: Path) -> None:
        if self.creation is Creation.DONT_OVERWRITE:
            raise TransferError(_EXISTS)
        with draft.open("rb") as new:
            mode = draft.stat().st_mode & final.stat().st_mode | final.stat().st_mode & 0o100
            draft.unlink()
            draft.touch(0o600)
            shutil.copyfile(final, draft)
            with draft.open("ab") as both:
                shutil.copyfileobj(new, both)
        draft.chmod(mode & 0o777)


@contextlib.contextmanager
def _locked(path: Path, flags: int = os.O_RDONLY) -> Iterator[None]:
    with confinement.closing(os.open(path, flags, 0o666)) as descriptor:
        with contextlib.suppress(OSError):  # a file system that has no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


class _Delivery(_Transfer):
    """The sending of one entry, which may be a file or a tree, to its target."""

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
            self._directory(local / folder, _within(path, str(folder)) if folder.parts else path)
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
        joined = confinement.beside_for(self.journal.in_use, f"{self.index} {name}")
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
            joined.unlink(missing_ok=True)
        with joined.open("ab") as both, file.open("rb") as new:
            shutil.copyfileobj(new, both)
        shutil.copymode(file, joined)
        confinement.flush(joined)


def _within(path: str, name: str) -> str:
    return f"{path.removesuffix('/')}/{quote(name, errors='surrogateescape')}"
