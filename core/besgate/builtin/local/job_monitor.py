"""Run one job, hold it to its limits, and leave none of its processes behind.

    job_monitor.py SCRIPT WALL_SECONDS MEMORY_BYTES KILL_WAIT_SECONDS [NAME=VALUE]...

A limit of 0 is none. Standard input is the locked status file that `backend` describes. Every
running job has one, so it imports as little as it can, and nothing of besgate.
"""

import ctypes
import os
import signal
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    import psutil

_STATUS_FILE = 0
_PR_SET_CHILD_SUBREAPER = 36
_MEMORY_CHECK_SECONDS = 0.2
_TOUCH_SECONDS = 30
_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_LIBC = ctypes.CDLL(None)


class JobMonitor:
    def __init__(self, script: str, environment: dict[str, str]) -> None:
        # Signals arrive as bytes on a pipe, so that none is missed between two waits.
        self._signals, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGALRM, signal.SIGCONT):
            signal.signal(number, lambda *_: None)
        _adopt_orphans()
        os.write(_STATUS_FILE, b"%d\n" % os.getpid())
        self._wait_status: int | None = None
        self._script = os.posix_spawn(
            "/bin/sh",
            ["/bin/sh", script],
            {**environment, "LOCAL_JOB_ID": str(os.getpid())},
            setpgroup=0,  # so that the job's own `kill 0` does not reach us
            setsigdef=_CATCHABLE,
        )

    def watch(self, wall_time: int, memory: int) -> str:
        """Wait until the job ends, or has to be ended, and say which."""
        began, stopped_at = time.monotonic(), None
        touch_at = began + _TOUCH_SECONDS
        while True:
            self._reap()
            if os.access("local.suspend", os.F_OK) != (stopped_at is not None):
                began += time.monotonic() - stopped_at if stopped_at else 0
                stopped_at = None if stopped_at else time.monotonic()
                _set_suspended(stopped_at is not None)
            wall_time = _changed_wall_time() or wall_time
            if self._wait_status is not None:
                if os.WIFSIGNALED(self._wait_status):
                    return f"signal the job was killed by signal {os.WTERMSIG(self._wait_status)}"
                return "exit_nonzero" if self._wait_status else "succeeded"
            if wall_time and (stopped_at or time.monotonic()) >= began + wall_time:
                return f"time_limit the job reached its wall-time limit of {wall_time} s"
            if memory and (used := _memory_in_use(memory)) > memory:
                return (
                    f"out_of_memory the job used {used:,} bytes of memory; its limit is {memory:,}"
                )
            if time.monotonic() >= touch_at:
                touch_at += _TOUCH_SECONDS
                _touch()
            signals = self._pause(_MEMORY_CHECK_SECONDS if memory else 1)
            if signal.SIGTERM in signals or os.access("local.cancel", os.F_OK):
                return "cancelled the job's monitor process was told to end it"

    def end_all(self, kill_wait: float) -> None:
        deadline = time.monotonic() + kill_wait
        if self._reap():
            _signal_all(signal.SIGTERM, signal.SIGCONT)
        while self._reap():
            if time.monotonic() >= deadline:
                _signal_all(signal.SIGKILL)
            self._pause(0.05)

    def _pause(self, seconds: float) -> bytes:
        """Sleep until a signal comes or the time is up, and return the signals' numbers."""
        signal.setitimer(signal.ITIMER_REAL, seconds)
        return os.read(self._signals, 4096)

    def _reap(self) -> bool:
        """Collect the children that have ended, and say whether any is left."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._script:
                    self._wait_status = child[1]
        except ChildProcessError:
            return False
        return True


def _adopt_orphans() -> None:
    """On Linux, even a process that detaches itself then remains our descendant."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def _over_descendants(function: "Callable[[psutil.Process], int | None]") -> int:
    """Apply a function to each descendant that is still there, and add up the results."""
    import contextlib

    import psutil

    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += function(process) or 0
    return total


def _signal_all(*numbers: int) -> None:
    def send(process: "psutil.Process") -> None:
        for number in numbers:
            process.send_signal(number)

    _over_descendants(send)


def _set_suspended(suspended: bool) -> None:
    # Twice, for a process that was forked while its parent was being stopped.
    for _ in range(2):
        _signal_all(signal.SIGSTOP if suspended else signal.SIGCONT)
    try:
        if suspended:
            os.close(os.open("local.suspended", os.O_CREAT | os.O_NONBLOCK, 0o600))
        else:
            os.unlink("local.suspended")  # noqa: PTH108 (pathlib is slow to import)
    except OSError as error:
        sys.stderr.write(f"{error}\n")


def _touch() -> None:
    try:
        os.utime(_STATUS_FILE)
    except OSError:
        return


def _changed_wall_time() -> int | None:
    try:
        with os.fdopen(os.open("local.wall_time", os.O_RDONLY | os.O_NONBLOCK)) as file:
            return int(file.read(20))
    except (OSError, ValueError):
        return None


def _memory_in_use(limit: int) -> int:
    resident = _over_descendants(lambda process: process.memory_info().rss)
    if resident <= limit or sys.platform != "linux":
        return resident
    # Pages that forked processes share count once for each. The exact figure is slower to get.
    return _over_descendants(lambda process: process.memory_full_info().pss)


def main(script: str, wall_time: str, memory: str, kill_wait: str, *variables: str) -> None:
    began = os.times().elapsed
    monitor = JobMonitor(script, dict(variable.split("=", 1) for variable in variables))
    ending = monitor.watch(int(wall_time), int(memory))
    monitor.end_all(float(kill_wait))
    now = os.times()
    used = f"{now.elapsed - began:.2f} {now.children_user + now.children_system:.2f}"
    os.write(_STATUS_FILE, f"{ending}\n{used}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
