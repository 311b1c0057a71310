"""A minimal scheduler in a directory, behind each stand-in."""

import contextlib
import fcntl
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

_SHEPHERD = Path(__file__).parents[2] / "core/besgate/builtin/local/job_monitor.py"


def key_of(number, index):
    return str(number) if index is None else f"{number}[{index}]"


def read_array(text):
    """The indices and the throttle in such as `1,4-8:2%3`."""
    listed, _, throttle = text.partition("%")
    indices = []
    for part in listed.strip("[]").split(","):
        ends, _, step = part.partition(":")
        first, _, last = ends.partition("-")
        indices += range(int(first), int(last or first) + 1, int(step or 1))
    return indices, int(throttle or 0)


class Job:
    """A plain job, or a member of an array.

    `state` is queued, held, running, suspended or done. `ending` is then succeeded, exit_nonzero,
    signal, time_limit, out_of_memory or cancelled. `details` are what `Spool.submit` was given.
    """

    def __init__(self, folder):
        self._folder, self._status, self.key = folder, folder / "status", folder.name
        self.details = json.loads((folder / "details").read_text())
        self.number, self.index = self.details["number"], self.details["index"]
        self._submitted_at = (folder / "details").stat().st_mtime
        self.state = "held" if (folder / "held").exists() else "queued"
        self.ending, self.started, self._ended_at = None, False, None
        if self._status.exists():
            with self._status.open() as status:
                try:
                    fcntl.flock(status, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    self.state, self._ended_at = "done", self._status.stat().st_mtime
                except BlockingIOError:
                    self.state = "suspended" if (folder / "local.suspended").exists() else "running"
                pid, _, ending = status.read().partition("\n")
            self.started = pid != "-"
            self.ending = (ending.split() or ["signal"])[0] if self.state == "done" else None

    @property
    def seconds(self):
        return (self._ended_at or time.time()) - self._submitted_at if self.started else 0

    @property
    def wall_time(self):
        changed = self._folder / "local.wall_time"
        return int(changed.read_text()) if changed.exists() else self.details["wall_time"]

    @wall_time.setter
    def wall_time(self, seconds):
        self._write("local.wall_time", str(seconds))

    @property
    def resumed_at(self):
        resumed = self._folder / "resumed"
        return resumed.stat().st_mtime if resumed.exists() else 0

    def hold(self):
        (self._folder / "held").touch()

    def release(self):
        (self._folder / "held").unlink(missing_ok=True)
        if self.state == "held" and not (self.details["deferred"] or self.details["throttle"]):
            self.start()

    def start(self):
        _start(self._folder, self.details | {"wall_time": self.wall_time})

    def deliver_last_words(self):
        words, told = self.details["last_words"].get(self.ending), self._folder / "told"
        if words and self.started and not told.exists():
            with contextlib.suppress(FileNotFoundError), open(self.details["output"], "a") as file:  # noqa: PTH123
                file.write(f"{words}\n")
            told.touch()

    def suspend(self):
        (self._folder / "local.suspend").touch()
        self._signal_shepherd(signal.SIGCONT)  # which only wakes it

    def resume(self):
        (self._folder / "resumed").touch()
        (self._folder / "local.suspend").unlink(missing_ok=True)
        self._signal_shepherd(signal.SIGCONT)

    def cancel(self):
        if self.state in ("queued", "held"):
            self._write("status", "-\ncancelled\n")
        elif self.state != "done":
            self._signal_shepherd(signal.SIGTERM)

    def purge(self):
        (self._folder / "details").unlink(missing_ok=True)

    def _write(self, name, text):
        (draft := self._folder / f"draft-{os.getpid()}").write_text(text)
        draft.rename(self._folder / name)

    def _signal_shepherd(self, number):
        while not (pid := self._status.read_text().partition("\n")[0]):
            time.sleep(0.01)
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            os.kill(int(pid), number)


def _start(folder, details):
    """The shepherd is steered by files in its working directory."""
    variables = (f"{name}={value}" for name, value in details["environment"].items())
    limits = details["wall_time"], details["memory"], 1
    arguments = [sys.executable, "-P", _SHEPHERD, details["script"], *limits, *variables]
    with (draft := folder / "starting").open("w") as status, contextlib.chdir(folder):
        fcntl.flock(status, fcntl.LOCK_EX)
        draft.rename(folder / "status")
        streams = [
            (os.POSIX_SPAWN_DUP2, status.fileno(), 0),
            *((os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)),
        ]
        umask = os.umask(details["umask"])
        os.posix_spawn(
            sys.executable, list(map(str, arguments)), {}, file_actions=streams, setsid=True
        )
        os.umask(umask)


class Spool:
    def __init__(self, directory):
        self.directory = Path(directory)
        self._down = self.directory / "down"

    @property
    def down(self):
        return self._down.exists()

    @down.setter
    def down(self, down):
        self._down.touch() if down else self._down.unlink(missing_ok=True)

    @contextlib.contextmanager
    def turn(self):
        """One command's. There is no daemon, so throttled members start only now."""
        with (self.directory / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for marker in self.directory.glob("throttled-*"):
                number = int(marker.name.removeprefix("throttled-"))
                members = [job for job in self.jobs().values() if job.number == number]
                running = sum(job.state in ("running", "suspended") for job in members)
                waiting = [j for j in members if j.state == "queued" and not j.details["deferred"]]
                for job in waiting[: max(int(marker.read_text()) - running, 0)]:
                    job.start()
                if all(job.state == "done" for job in members):
                    marker.unlink()
            yield

    def jobs(self):
        """By key: `7`, or `7[2]` for a member."""
        found = []
        for details in self.directory.glob("*/details"):
            with contextlib.suppress(FileNotFoundError):  # it has just been purged
                found.append(job := Job(details.parent))
                job.deliver_last_words()
        return {job.key: job for job in sorted(found, key=lambda job: (job.number, job.index))}

    def submit(self, own, *, indices=(), held=False, **details):
        """Return the job's number. `own` is a function of that and a member's index, which gives
        the details `environment` and `output`.

        The others are `script`, `name`, `queue`, `wall_time`, `memory`, `umask`, `throttle`,
        `last_words` for the output by ending, and `deferred` for a job that is never to start.
        """
        for number in itertools.count(len(list(self.directory.glob("[0-9]*"))) + 1):
            with contextlib.suppress(FileExistsError):
                (self.directory / str(number)).mkdir()
                break
        for index in indices or [None]:
            (folder := self.directory / key_of(number, index)).mkdir(exist_ok=True)
            details |= {"number": number, "index": index, **own(number, index)}
            (folder / "draft").write_text(json.dumps(details))  # first, as it dates the submission
            if held:
                (folder / "held").touch()
            elif not (details["deferred"] or details["throttle"]):
                _start(folder, details)
            (folder / "draft").rename(folder / "details")
        if details["throttle"]:
            (self.directory / f"throttled-{number}").write_text(str(details["throttle"]))
        return number
