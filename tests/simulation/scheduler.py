"""A scheduler that does what a test tells it, and runs the real job scripts."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
from dataclasses import dataclass, field

from besgate.backend import Backend, BackendError, Deferred, Report, Unavailable, tag_of
from besgate.model import Action, Outcome, Phase

PROGRAM = 'echo "$BESGATE_SIMULATED" >&9; read -r status <&9; exit "$status"'
"""It says which job it is, and is told when and how to end."""

MISHAPS = ("down", "full", "lost reply", "late", "twice", "dropped")
"""What can become of a submission."""

_BECOMES = {
    Action.HOLD: Phase.HELD,
    Action.RELEASE: Phase.QUEUED,
    Action.SUSPEND: Phase.SUSPENDED,
    Action.RESUME: Phase.EXECUTING,
}


@dataclass
class Run:
    """One start of a job's program."""

    job: int
    tag: str
    status: int | None = None
    over: bool = False


@dataclass
class Entry:
    tag: str
    native_id: str
    script: str
    phase: Phase = Phase.QUEUED
    outcome: Outcome | None = None
    hosts: tuple[str, ...] = ()
    run: Run | None = None
    is_back: bool = False
    process: subprocess.Popen | None = field(default=None, repr=False)
    line: socket.socket | None = field(default=None, repr=False)


class Scheduler(Backend):
    id_variable = "ID"
    array_index, array_member_id = "$INDEX", "${ID:?}"

    def __init__(self, settings, capabilities):
        super().__init__(settings)
        self.capabilities = capabilities
        self.entries, self.on_the_way, self.runs, self.mishaps = [], [], [], []
        self.down, self.dropped = False, set()
        self._ids = itertools.count(1)

    def _answer(self):
        if self.down:
            raise Unavailable("the scheduler is down")

    def submit(self, submissions):
        return [self._submit(submission) for submission in submissions]

    def _submit(self, submission):
        mishap = "down" if self.down else self.mishaps.pop(0) if self.mishaps else None
        if mishap in ("down", "full"):
            return (Unavailable if mishap == "down" else Deferred)(mishap)
        for _ in range(2 if mishap == "twice" else 1):
            native_id, tag = str(next(self._ids)), submission.handle.tag
            entries = [
                Entry(tag_of(tag, index), self.member_id(native_id, index), submission.script)
                for index in range(1, (submission.array_size or 0) + 1)
            ] or [Entry(tag, native_id, submission.script)]
            if mishap == "dropped":
                self.dropped.update(entry.tag for entry in entries)
            else:
                (self.on_the_way if mishap == "late" else self.entries).extend(entries)
        return BackendError("timed out") if mishap in ("lost reply", "late") else native_id

    def member_id(self, array_id, index):
        return f"{array_id}_{index}"

    def find(self, handles):
        self._answer()
        tags = {handle.tag for handle in handles}
        return [
            Report(
                tag=e.tag, native_id=e.native_id, phase=e.phase, outcome=e.outcome, hosts=e.hosts
            )
            for e in self.entries
            if e.tag in tags
        ]

    poll = find

    def lost(self, missing):
        self._answer()
        return [handle for handle, unseen_for in missing.items() if unseen_for is not None]

    def _named(self, handles):
        self._answer()
        names = {(handle.tag, handle.native_id) for handle in handles}
        return [entry for entry in self.live if (entry.tag, entry.native_id) in names]

    def cancel(self, handles):
        for entry in self._named(handles):
            self.kill(entry, Outcome.CANCELLED)
        return [None] * len(handles)

    def control(self, action, handles):
        for entry in self._named(handles):
            entry.phase = _BECOMES[action]

    def nodes(self):
        return []

    queues = nodes

    # What a test does with it.

    @property
    def live(self):
        return [entry for entry in self.entries if entry.phase is not Phase.DONE]

    def having(self, *phases):
        return [entry for entry in self.entries if entry.phase in phases]

    def arrive(self):
        self.entries += self.on_the_way
        self.on_the_way.clear()

    def start(self, entry):
        """Returns once its program runs, or its script has declined to run that."""
        entry.line, theirs = socket.socketpair()
        with theirs:
            entry.process = subprocess.Popen(
                ["/bin/sh", "-c", '. "$0" 9<&0', entry.script],
                stdin=theirs,
                env={"ID": entry.native_id, "INDEX": entry.native_id.partition("_")[2]},
                start_new_session=True,
            )
        entry.phase, entry.hosts = Phase.EXECUTING, ("node",)
        if job := entry.line.recv(100):
            entry.run = Run(int(job), entry.tag)
            self.runs.append(entry.run)
        else:
            self._reap(entry, Outcome.EXIT_NONZERO)

    def finish(self, entry, status):
        entry.line.sendall(b"%d\n" % status)
        entry.run.status = status
        self._reap(entry, Outcome.EXIT_NONZERO if status else Outcome.SUCCEEDED)

    def kill(self, entry, outcome):
        if entry.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(entry.process.pid, signal.SIGKILL)
        self._reap(entry, outcome)

    def forget(self, entry):
        self.kill(entry, None)
        self.entries.remove(entry)

    def run_again(self, entry):
        """As one does that has come back from an older state."""
        self.entries.remove(entry)
        self.entries.append(Entry(entry.tag, entry.native_id, entry.script, is_back=True))

    def _reap(self, entry, outcome):
        if entry.process:
            entry.process.wait()
            entry.line.close()
        if entry.run:
            entry.run.over = True
        entry.phase, entry.outcome, entry.process = Phase.DONE, outcome, None
