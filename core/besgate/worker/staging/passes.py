"""A job's sources before it runs, and its targets afterwards."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import attrs

from besgate.backend import Rejected
from besgate.hookspecs import TransferError
from besgate.jobdir import paths, roots
from besgate.jobdir.attempt_files import make_own_directories
from besgate.jobdir.confinement import confined
from besgate.jobdir.leftovers import copying_out, note_copies
from besgate.model import Creation, Staging
from besgate.model.staging import redacted
from besgate.process.channel import TaskContext
from besgate.registry import Hooks
from besgate.worker.directories import remove_staged
from besgate.worker.staging.orders import Journal, Rules, StagingOrder
from besgate.worker.staging.servers import Servers
from besgate.worker.staging.transfers import Delivery, Fetch, link

_MAX_NAMED = 5
_LOOK_AGAIN_SECONDS = 0.2


def stage_in(context: TaskContext, order: StagingOrder, rules: Rules) -> None:
    with roots.waiting_on_failure(order.jobdir):
        _Pass(context, order, rules).stage_in(context.site_mode)


def stage_out(context: TaskContext, order: StagingOrder, rules: Rules) -> None:
    with roots.waiting_on_failure(order.jobdir):
        _Pass(context, order, rules).stage_out()


class _Pass:
    def __init__(self, context: TaskContext, order: StagingOrder, rules: Rules) -> None:
        self._order, self._rules, self._hooks = order, rules, Hooks()
        self._servers = Servers(self._hooks.staging_protocols, rules, context.staged)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[Journal]:
        """Lock the journal: the worker of an engine that was killed may need a moment to end."""
        with (
            contextlib.closing(self._servers),
            (self._order.jobdir / "staging.lock").open("a") as lock,
        ):
            with contextlib.suppress(OSError):  # a file system that has no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield Journal(self._order.jobdir)

    def stage_in(self, site_mode: bool) -> None:
        order = self._order
        with _failing("prepare the job's directory"):
            make_own_directories(order.jobdir, order.job, site_mode)
            with self._alone() as journal:
                journal.in_use.touch()
                for index, entry in enumerate(order.job.staging):
                    if entry.source and ("in", index) not in journal:
                        with _failing(f"stage in {entry.file} from {redacted(entry).source}"):
                            try:
                                self._stage_in(journal, index, entry, entry.source)
                            finally:
                                note_copies(order.jobdir, order.base(entry) / entry.file)
                            journal.note("in", index)
                self._make_program_executable()

    def _stage_in(self, journal: Journal, index: int, entry: Staging, source: str) -> None:
        base, bounds = self._order.checked_base(index), self._order.bounds(index)
        if not base.is_dir():
            raise TransferError(f"the directory {base} does not exist")
        if entry.link:
            if link(base, entry, bounds):
                journal.note("linked", index)
            return
        server, path = self._servers.reach(source, entry.credential, bounds)

        def fetch(overwrite: bool) -> None:
            creation = Creation.OVERWRITE if overwrite else entry.creation
            Fetch(server, journal, index, base, creation).run(path, entry.file)

        systems = (each for each in self._order.job.file_systems if each.name == entry.file_system)
        if self._hooks.stage_in(
            self._rules.plugins,
            entry=entry,
            file_system=next(map(partial(attrs.evolve, mount_point=str(base)), systems), None),
            destination=confined(base, entry.file),
            in_use=journal.in_use,
            fetch=fetch,
        ):
            journal.note("by_plugin", index)
        else:
            fetch(False)

    def _make_program_executable(self) -> None:
        """Few protocols carry a file's mode."""
        order = self._order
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

    def stage_out(self) -> None:
        """Every target is tried, whatever became of the others."""
        order, problems = self._order, []
        deadline = time.monotonic() + order.grace
        with _failing("use the job's directory"), self._alone() as journal:
            begun = {step[1] for step in journal.steps if step[:1] == ("put",)}
            if not (order.job.staging or ("delivered",) in journal):
                problems.append("a restore has lost its targets; its results are in its directory")
            for index, entry in enumerate(order.job.staging):
                if not entry.target or ("out", index) in journal:
                    continue
                try:
                    with _failing(f"stage out {entry.file} to {redacted(entry).target}"):
                        _await_file(base := order.checked_base(index), entry.file, deadline)
                        server, path = self._servers.reach(
                            entry.target, entry.credential, order.bounds(index)
                        )
                        delivery = Delivery(server, journal, index, base, entry.creation)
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
            raise Rejected("; ".join([*problems[:_MAX_NAMED], *more]))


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
