"""Each job has a monitor: a detached process that outlives the service and enforces the limits.

The monitor's pid is the job's native id. The two talk through one file in the job's directory,
`local.TAG`, which is locked for as long as the job lives. The monitor writes its pid there when
it starts. When the job has ended it adds two lines: "OUTCOME REASON", and "WALL_TIME CPU_TIME".

Three more files there steer it. It keeps the job stopped while `local.suspend` exists, and shows
that by `local.suspended`. `local.wall_time` replaces the limit that it was started with.

A personal service may move to another host, where neither the lock nor the pid means anything. So
`local.host` links to the host's name, the monitor keeps touching its file, and `local.cancel`
ends the job.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO

import psutil
from attrs import field, frozen
from attrs.validators import gt

from besgate.backend import (
    Backend,
    BackendError,
    Capability,
    Handle,
    Rejected,
    Report,
    Settings,
    Submission,
    Unavailable,
    changed_options,
    read_number,
    submit_each,
)
from besgate.model import Action, Duration, Node, Outcome, Phase, Queue, Usage

_MONITOR = Path(__file__).with_name("job_monitor.py")
_SILENCE_SECONDS = 300
_ITS_OWN_DOING = (errno.ENOENT, errno.EACCES, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENXIO)


@frozen(kw_only=True)
class LocalSettings(Settings):
    slots: int = field(default=os.cpu_count() or 1, validator=gt(0))
    min_poll_interval: Duration = field(default=0.02, validator=gt(0))
    max_poll_interval: Duration = field(default=1.0, validator=gt(0))
    grace: Duration = field(default=2.0, validator=gt(0))
    kill_wait: Duration = field(default=3.0, validator=gt(0))
    """How long a job that is being ended has between SIGTERM and SIGKILL."""


class _Starter:
    """Our end of a `monitor_starter`, which is started when there is none."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end, self._turn = on_end, threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self, directory: Path, arguments: Sequence[str], *files: IO[bytes]) -> str:
        """Returns the monitor's pid. After an `OSError`, none has started."""
        request = os.fsencode("\0".join((str(directory), *arguments)))
        with self._turn:
            socket.send_fds(link := self._link(), [request], [file.fileno() for file in files])
            reply = ""
            with contextlib.suppress(OSError):
                reply = link.recv(4096).decode()
        if not reply:
            raise BackendError("the process that starts jobs has ended")
        if not reply.isdecimal():
            raise OSError(reply)
        return reply

    def _link(self) -> socket.socket:
        if not self._running or self._running[0].poll() is not None:
            ours, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-S", str(_MONITOR.with_name("monitor_starter.py"))],
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE,
                    cwd="/",
                    # A worker is killed with its group, which a new monitor has yet to leave.
                    process_group=0,
                    # Our order, in which no other Python's psutil comes first. The job has its own.
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                )
            self._running = process, ours
            threading.Thread(target=self._listen, args=self._running, daemon=True).start()
        return self._running[1]

    def _listen(self, process: subprocess.Popen[bytes], link: socket.socket) -> None:
        assert process.stdout
        while os.read(process.stdout.fileno(), 4096):
            self._on_end()
        with self._turn, link, process:
            pass


class LocalBackend(Backend[LocalSettings]):
    settings_class = LocalSettings
    id_variable = "LOCAL_JOB_ID"
    capabilities = frozenset(
        {
            Capability.LISTING,
            Capability.CANCELS,
            Capability.WALL_TIME_LIMIT,
            Capability.MEMORY_LIMIT,
            Capability.USAGE,
            Capability.SUSPEND,
            Capability.MODIFY,
        }
    )

    def submit(self, submissions: Sequence[Submission]) -> Sequence[str | BackendError | None]:
        return submit_each(self._start, submissions)

    def preview(self, submission: Submission) -> Sequence[str]:
        return [sys.executable, "-P", str(_MONITOR), *self._arguments(submission)]

    def _arguments(self, submission: Submission) -> Sequence[str]:
        limits = (submission.options.get(name, "0") for name in ("wall_time", "memory"))
        variables = (f"{name}={value}" for name, value in submission.environment.items())
        return [str(submission.script), *limits, str(self.settings.kill_wait), *variables]

    @cached_property
    def _starter(self) -> _Starter:
        return _Starter(self.wake)

    def _start(self, submission: Submission) -> str:
        directory = submission.handle.directory
        try:
            for order in (
                "suspend",
                "suspended",
                "wall_time",
                "cancel",
                "host",
            ):  # an earlier attempt's
                (directory / f"local.{order}").unlink(missing_ok=True)
            (directory / "local.host").symlink_to(os.uname().nodename)
            with (
                _status_file(submission.handle).open("wb", buffering=0) as status,
                (directory / "local.log").open("ab") as log,
            ):
                fcntl.flock(status, fcntl.LOCK_EX)  # the lock goes with the descriptor
                return self._starter.start(directory, self._arguments(submission), status, log)
        except OSError as error:
            raise Unavailable(f"cannot start a process: {error}") from None

    def find(self, handles: Sequence[Handle]) -> Sequence[Report]:
        return [report for handle in handles if (report := _report(handle))]

    def cancel(self, handles: Sequence[Handle]) -> Sequence[BackendError | None]:
        for handle in handles:
            if not (report := _report(handle)) or report.phase is Phase.DONE:
                continue
            if report.hosts in ((), (os.uname().nodename,)):
                _end_session(int(report.native_id))
            else:
                (handle.directory / "local.cancel").touch()
        return [None] * len(handles)

    def control(self, action: Action, handles: Sequence[Handle]) -> None:
        for handle in handles:
            with _steering(handle):
                if action is Action.SUSPEND:
                    (handle.directory / "local.suspend").touch()
                elif action is Action.RESUME:
                    (handle.directory / "local.suspend").unlink(missing_ok=True)

    def alter(self, handle: Handle, old: Mapping[str, str], new: Mapping[str, str]) -> bool:
        if not changed_options(old, new, {"wall_time"}):
            return False
        with _steering(handle):
            (draft := handle.directory / ".local.wall_time").write_text(new["wall_time"])
            draft.replace(handle.directory / "local.wall_time")
        return True

    def hides_jobs(self) -> str:
        return "a local job's state is in its user's own directory"

    def nodes(self) -> Sequence[Node]:
        system, memory = os.uname(), psutil.virtual_memory()
        node = Node(
            name=system.nodename,
            cpus=self.settings.slots,
            load=os.getloadavg()[0],
            memory=memory.total,
            memory_used=memory.total - memory.available,
            disk=shutil.disk_usage(tempfile.gettempdir()).total,
            operating_system=system.sysname,
            operating_system_version=system.release,
            architecture=system.machine,
        )
        return [node]

    def queues(self) -> Sequence[Queue]:
        return []


@contextlib.contextmanager
def _steering(handle: Handle) -> Iterator[None]:
    """The monitor looks at its files every second. SIGCONT, which is harmless, has it look now."""
    try:
        yield
    except OSError as error:
        raise Rejected(f"cannot write to the job's directory: {error.strerror}") from None
    with contextlib.suppress(OSError, ValueError):
        if _host(handle) == os.uname().nodename:
            os.kill(int(handle.native_id or ""), signal.SIGCONT)


def _status_file(handle: Handle) -> Path:
    return handle.directory / f"local.{handle.tag}"


def _report(handle: Handle) -> Report | None:
    try:
        with _status_file(handle).open(errors="replace") as status:
            try:
                fcntl.flock(status, fcntl.LOCK_SH | fcntl.LOCK_NB)
                phase = Phase.DONE
            except BlockingIOError:
                is_suspended = (handle.directory / "local.suspended").exists()
                phase = Phase.SUSPENDED if is_suspended else Phase.EXECUTING
            pid, ending, used, *_ = (*status.read().split("\n"), "", "")
            silence = time.time() - os.fstat(status.fileno()).st_mtime
    except OSError as error:
        if error.errno not in _ITS_OWN_DOING:
            raise
        return _by_process(handle)  # what one job does to its files must not fail everyone's poll
    if not (native_id := pid if pid.isdecimal() else handle.native_id):
        return None
    host = _host(handle)
    if host != os.uname().nodename and phase is Phase.DONE and not ending:
        phase = Phase.EXECUTING if silence < _SILENCE_SECONDS else phase
    word, _, reason = ending.strip().partition(" ")
    wall_time, _, cpu_time = used.partition(" ")
    usage = Usage(wall_time=read_number(wall_time), cpu_time=read_number(cpu_time))
    return Report(
        tag=handle.tag,
        native_id=native_id,
        phase=phase,
        outcome=Outcome(word) if phase is Phase.DONE and word in set(Outcome) else None,
        reason=reason or None,
        hosts=(host,),
        usage=usage if used else None,
    )


def _host(handle: Handle) -> str:
    with contextlib.suppress(OSError):
        return str((handle.directory / "local.host").readlink())
    return os.uname().nodename


def _by_process(handle: Handle) -> Report | None:
    """It may be running though its directory is away, or has been removed."""
    with contextlib.suppress(psutil.Error, ValueError):
        children = psutil.Process(int(pid := handle.native_id or "")).children()
        if any(Path(word).parent == handle.directory for word in _words_of(children)):
            return Report(tag=handle.tag, native_id=pid, phase=None)
    return None


def _words_of(processes: Sequence[psutil.Process]) -> Iterator[str]:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            yield from process.cmdline()


def _end_session(leader: int) -> None:
    """The lock is held, so the session still exists and its id cannot have been reused."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if (monitor := psutil.Process(leader)).status() != psutil.STATUS_ZOMBIE:
            monitor.terminate()
            return
    # Someone killed the monitor, and the job ran on without it.
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)
