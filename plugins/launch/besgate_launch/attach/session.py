"""Being attached to a job: its output comes down, and our input goes up."""

import base64
import contextlib
import io
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from typing import BinaryIO, Literal

from attrs import frozen

from besgate import Client, JobInfo, State
from besgate.model import ServiceUnavailable, WrongState

_READ_BYTES = 64 * 1024
_READS_AHEAD = 8
Stream = Literal["stdout", "stderr"]

_QUICKEST_POLL, _SLOWEST_POLL = 0.04, 1.0
_PATIENCE_SECONDS = 60


@frozen
class Typed:
    data: bytes
    is_last: bool


class Keyboard:
    """Our own standard input, read on a thread because Windows cannot poll it."""

    """A terminal, a pipe or a file. It has no buffer, whose lock would stop Python's exit."""

    def __init__(self, source: io.RawIOBase) -> None:
        self._source, self._is_terminal = source, source.isatty()
        self._reads = queue.Queue[bytes | OSError](_READS_AHEAD)
        threading.Thread(target=self._read_all, daemon=True).start()

    def take(self, seconds: float) -> Typed | None:
        """What has come, or None if nothing does in that time."""
        reads: list[bytes] = []
        with contextlib.suppress(queue.Empty):
            while len(reads) < _READS_AHEAD and all(reads):
                if isinstance(read := self._reads.get(not reads, seconds), OSError):
                    raise OSError(f"cannot read the standard input: {read.strerror or read}")
                reads.append(read)
        return Typed(b"".join(reads), is_last=not reads[-1]) if reads else None

    def _read_all(self) -> None:
        try:
            while data := self._read():
                self._reads.put(data)
            self._reads.put(b"")
        except OSError as error:
            self._reads.put(error)

    def _read(self) -> bytes:
        while (data := self._source.read(_READ_BYTES)) is None:  # it was left non-blocking
            time.sleep(0.05)
        if not self._is_terminal:
            return data
        if not (data or self._source.isatty()):  # a lost connection is not Ctrl-D
            raise OSError("the terminal has hung up")
        return data.replace(os.linesep.encode(), b"\n")


class JobOutput:
    def __init__(self, client: Client, job_id: int, sinks: Mapping[Stream, BinaryIO]) -> None:
        self._client, self._job_id, self._sinks = client, job_id, sinks
        self._offsets = dict.fromkeys(sinks, 0)

    def skip(self) -> None:
        for stream in self._sinks:
            self._offsets[stream] = sum(map(len, self._client.read_output(self._job_id, stream)))

    def copy(self) -> bool:
        """Whether there was any."""
        before = dict(self._offsets)
        for stream, sink in self._sinks.items():
            for chunk in self._client.read_output(self._job_id, stream, offset=before[stream]):
                sink.write(chunk)
                sink.flush()
                self._offsets[stream] += len(chunk)
        return self._offsets != before


class Input:
    """It has one piece on its way at a time, and sends that unchanged until it is taken."""

    def __init__(self, client: Client, job_id: int, keyboard: Keyboard, *, keep_open: bool) -> None:
        self._client, self._job_id, self._keyboard = client, job_id, keyboard
        self._sender, self._serial, self.keep_open = secrets.token_hex(12), 1, keep_open
        self.unsent: Typed | None = None
        self.is_over = False
        self.attempt: int | None = None
        """The one that has had some of it, or has refused it."""

    def send(self, seconds: float) -> bool:
        """Whether the job took any. If it did not, that much time has passed."""
        self.unsent = self.unsent or self._keyboard.take(seconds)
        if self.unsent is None:
            return False
        piece = {
            "sender": self._sender,
            "serial": self._serial,
            "data": base64.b64encode(self.unsent.data).decode(),
            "last": self.unsent.is_last and not self.keep_open,
        }
        receipt = self._client.request("POST", f"/jobs/{self._job_id}/input", piece)
        if not receipt["taken"]:
            time.sleep(seconds)
            return False
        self.is_over, self.unsent = self.unsent.is_last, None
        self._serial, self.attempt = self._serial + 1, receipt["attempt"]
        return True

    def give_up(self, attempt: int) -> None:
        self.is_over, self.unsent, self.attempt = True, None, attempt


class AttachSession:
    def __init__(
        self,
        client: Client,
        job_id: int,
        output: JobOutput,
        input_: Input,
        tell: Callable[[str], None],
    ) -> None:
        self._client, self._job_id, self._tell = client, job_id, tell
        self._output, self._input = output, input_
        self._told: str | None = None

    def run(self) -> JobInfo:
        """Until the job has ended, or an input that is to be kept open has all been taken."""
        pause, heard_at = _QUICKEST_POLL, time.monotonic()
        while True:
            try:
                # The state comes first, so that the output read after an end is all of it.
                job = self._client.get(self._job_id)
                self._follow(job)
                is_busy = self._output.copy()
                if job.state.ended or (self._input.is_over and self._input.keep_open):
                    return job
                is_busy |= self._send(job, _QUICKEST_POLL if is_busy else pause)
                pause = _QUICKEST_POLL if is_busy else min(1.15 * pause, _SLOWEST_POLL)
                heard_at = time.monotonic()
            except ServiceUnavailable:  # as when a restart cuts a reply off
                if time.monotonic() > heard_at + _PATIENCE_SECONDS:
                    raise
                time.sleep(_SLOWEST_POLL)

    def _follow(self, job: JobInfo) -> None:
        if self._input.attempt not in (None, job.attempts):
            message = f"job {job.id} was requeued, and its new run has none of your input"
            raise WrongState(f"{message}; attach again")
        if job.state is State.PENDING:
            state = ", ".join(filter(None, (job.substate, job.reason))) or job.state
            news = f"waiting for job {job.id} to start ({state})"
        elif job.state.ended:
            return
        else:
            is_stopped = job.substate in ("Suspended", "Requeued")
            news = f"job {job.id} is {job.substate}" if is_stopped else f"attached to job {job.id}"
        if news != self._told:
            self._tell(news)
            self._told = news

    def _send(self, job: JobInfo, seconds: float) -> bool:
        if self._input.is_over:
            time.sleep(seconds)
            return False
        try:
            return self._input.send(seconds)
        except WrongState as refusal:
            if self._input.keep_open:
                raise
            if self._input.unsent and self._input.unsent.data:
                self._tell(f"not all input was sent: {refusal}")
            self._input.give_up(job.attempts)
            return True
