"""A job's own directory: where the job script and the engine meet.

work/           the default working directory
scratch/        SCRATCH, unless the site or a unique id puts it elsewhere
stdout, stderr  the default streams; or links to those whose names are patterns
program.sh      the user's command, quoted
script          the user's script, if the job has one
job.N.sh        what the scheduler runs for attempt N
claim.N         a symbolic link to "FORMAT:NATIVE_ID": the one job that may run attempt N;
                the id is "-" if the engine has given the attempt up, "-+" if it did so to make
                another, and "--" if a restore fenced it; a job that is not told its id puts "@"
                and a random word
tag.N           the tag of that job, for a service that was restored from a backup
script.N        the process of its job script, which keeps this file locked
start.N         what stopped the program from starting; empty once it has started, and missing if
                there was no room for it
streams         exists once the streams are this job's, and has the path of its standard error
environment     the submitter's variables, until the job ends; a sweep has one for all members
secrets         the job's secret variables, likewise
profile.out     what the login profile printed, if the scheduler's output file is the job's own
exit.N          "FORMAT STATUS [TERM]", renamed into place when the program has ended
spare.N         room for that record, taken before the program starts, in case the disk is full
copies          the files that are elsewhere too, as inputs or delivered; see `leftovers`
staging.*       what has been staged so far; see `worker.staging.orders`
input.N/        where a plugin's feeder runs, if the job has one; see `shell.connect`
runs.N          a byte for each time that the scheduler has started attempt N, if it is rerunnable
run.N.K.NAME    for the Kth run that the scheduler has started over: when it last wrote NAME
pid.N           the program's process, if it is to get a warning signal
wall_time.N     the wall time that this warning goes by, once that has been changed
requeued.N      the job or its owner has asked the scheduler to start attempt N again
refused.N       the scheduler started or queued it again unasked, and it is not rerunnable
told.N          the scheduler's last messages have been added to the job's log
sealed.N        the result is stored, so attempt N may not run again
shared          a member has its copies of the sweep's uploads; see `inputs`
template.I      the original of the file that substitution I changes

Where the nodes get only a copy of this directory, as `no_shared_files` describes, there are also:

FORMAT:ID       what the claim leads to if this job holds it, as a node can read files but not links
began.N         a symbolic link that only the first start can make, unless the job is rerunnable
stream.D        a link to the file of descriptor D, by which the node adds to it
streams.sh      names those files to the node

A sweep's members, or jobs that came in one request, are in GROUP/members/NUMBER. Their native
arrays have directories beside them, named by tag, with one job script for all members. A sweep's
own directory is GROUP.
"""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import stat
from pathlib import Path

from attrs import frozen

from besgate.model.own_files import make_private, replace_file

FORMAT = "1"
"""The version of claims and exit records, which outlive an upgrade of the service."""

ANONYMOUS = "@"
"""What a claim's holder begins with if the job was not told its native id."""

_REVOKED = "-"
WITHDRAWN = "-+"
"""A claim that tells even a later engine to make another attempt."""
FENCE = "--"
"""The claim of an attempt that may never have been made."""
_MAX_NOTE = 4096


@frozen(kw_only=True)
class ExitRecord:
    status: int
    terminated: bool
    """The job was sent SIGTERM while the program ran, so a status of 0 need not mean success."""
    at: float
    is_spare: bool = False
    """It is in the room that was kept for it, as no new file could be written."""


@frozen(kw_only=True)
class AttemptFiles:
    """What one attempt has left in the job's directory."""

    holder: str | None = None
    """The native id that holds the claim."""
    is_anonymous: bool = False
    """The claim names no job, so if the scheduler has several copies, `holder` may be any."""
    revoked: bool = False
    """The engine holds the claim: the attempt never ran, and never will."""
    withdrawn: bool = False
    """The engine took it in order to make another attempt."""
    started_at: float | None = None
    obstacle: str | None = None
    """What stopped the program from starting."""
    exit: ExitRecord | None = None
    restarts: int = 0
    """How often the scheduler has started the attempt again unasked."""
    earlier_seconds: float = 0
    """For how long it is known to have run before the scheduler last started it."""
    requeued: bool = False
    """It is to be started again on request, so what its last run recorded is no result."""
    refused: bool = False
    """The scheduler started it again unasked, and it is not rerunnable."""

    @property
    def is_claimed(self) -> bool:
        return self.revoked or self.holder is not None


class JobDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    def take_claim(self, attempt: int, holder: str = _REVOKED) -> None:
        """Take it if it is free. Ask `files_of` who has it, as NFS may misreport this call."""
        if self._holder(attempt) is not None:
            return
        make_private(self.path)
        with contextlib.suppress(FileExistsError):
            (self.path / f"claim.{attempt}").symlink_to(f"{FORMAT}:{holder}")

    def fences_after(self, attempt: int) -> int:
        """How many attempts in a row are fenced, from the next one on."""
        return next(n for n in itertools.count() if self._holder(attempt + n + 1) != FENCE)

    def _holder(self, attempt: int) -> str | None:
        try:
            return str((self.path / f"claim.{attempt}").readlink()).partition(":")[2]
        except FileNotFoundError:
            return None

    def seal(self, attempt: int) -> None:
        (self.path / f"sealed.{attempt}").touch()

    def refuse(self, attempt: int) -> None:
        with contextlib.suppress(OSError):  # only a restore needs it
            (self.path / f"refused.{attempt}").touch()

    def is_running(self, attempt: int) -> bool:
        """Whether its job script is known to live. Not where hosts do not share their locks."""
        with contextlib.suppress(OSError):
            note = os.open(self.path / f"script.{attempt}", os.O_RDONLY | os.O_NONBLOCK)
            try:
                fcntl.flock(note, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            finally:
                os.close(note)
        return False

    def add_to_log(self, attempt: int, text: str) -> None:
        """Once for each attempt, and only to a standard error that the program has had."""
        with contextlib.suppress(OSError):
            if path := read_file(self.path / "streams", 0, _MAX_NOTE)[0]:
                (self.path / f"told.{attempt}").touch(exist_ok=False)
                with os.fdopen(
                    os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), "w"
                ) as log:
                    log.write(text)

    def set_wall_time(self, attempt: int, seconds: int) -> None:
        replace_file(self.path / f"wall_time.{attempt}", str(seconds))

    def files_of(self, attempt: int) -> AttemptFiles:
        if (holder := self._holder(attempt)) is None:
            return AttemptFiles()
        if holder in (_REVOKED, WITHDRAWN, FENCE):
            return AttemptFiles(revoked=True, withdrawn=holder == WITHDRAWN)
        # In this order, an exit record is never paired with a start note that is older than it.
        record = self._record("exit", attempt) or self._record("spare", attempt)
        obstacle, started_at = self._note(f"start.{attempt}")
        requeued = (self.path / f"requeued.{attempt}").exists()
        return AttemptFiles(
            holder=holder,
            started_at=started_at,
            obstacle=obstacle or None,
            exit=None if requeued else record,
            restarts=len(self._note(f"runs.{attempt}")[0][1:]),
            earlier_seconds=self._earlier_seconds(attempt),
            requeued=requeued,
            refused=(self.path / f"refused.{attempt}").exists(),
        )

    def _earlier_seconds(self, attempt: int) -> float:
        """A run that was killed outright counts up to its last output."""
        seconds = 0.0
        for run in (f"run.{attempt}.{number}" for number in itertools.count()):
            if not (self.path / f"{run}.start").exists():
                break
            at = {file.suffix: file.stat().st_mtime for file in self.path.glob(f"{run}.*")}
            seconds += (at.get(".exit") or at.get(".requeued") or max(at.values())) - at[".start"]
        return seconds

    def _record(self, name: str, attempt: int) -> ExitRecord | None:
        text, at = self._note(f"{name}.{attempt}")
        if not (at and (said := re.fullmatch(rf"{FORMAT} (\d{{1,3}}) ?(TERM)?\n+", text))):
            return None
        status, is_spare = int(said[1]), name == "spare"
        return ExitRecord(status=status, terminated=bool(said[2]), at=at, is_spare=is_spare)

    def tag(self, attempt: int) -> str | None:
        return self._note(f"tag.{attempt}")[0].strip() or None

    def _note(self, name: str) -> tuple[str, float | None]:
        try:
            content, status = read_file(self.path / name, 0, _MAX_NOTE)
        except FileNotFoundError:
            return "", None
        return content.decode(errors="replace"), status.st_mtime


def remove_tree(path: Path) -> None:
    for directory, names, _ in os.walk(path) if not path.is_symlink() else ():
        # Jobs leave read-only trees, such as package caches, whose entries cannot be unlinked.
        for child in (Path(directory, name) for name in names):
            if not child.is_symlink():
                with contextlib.suppress(OSError):
                    child.chmod(0o700)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path)


def read_file(path: Path, offset: int, limit: int) -> tuple[bytes, os.stat_result]:
    """A pipe or a device reads as empty: it might never answer, or never end."""
    if not stat.S_ISREG((status := path.stat()).st_mode):
        return b"", status
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.pread(descriptor, limit, offset), os.fstat(descriptor)
    finally:
        os.close(descriptor)
