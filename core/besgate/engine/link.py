"""The link between the front and its engine. The front starts it, wakes it, and replaces it."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections.abc import Callable

import psutil

from besgate.config import Config
from besgate.model import codec
from besgate.model.metrics import EngineMetrics
from besgate.process.channel import encode
from besgate.process.child import Child
from besgate.process.launcher import SOCKET

WAKE = b"."
"""Look into the store: there is something new."""
ASK = b"?"
"""Send an `EngineMetrics`, which comes as a line of JSON between the `WAKE` bytes."""
WIND_DOWN = b"!"
"""Submit no more."""
log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_ASK_EVERY_SECONDS = 60.0
_SILENCE_SECONDS = 120.0
"""An engine may rightly wait 30 s for the database, and then have 100,000 jobs to go through."""
_SILENT_ROUNDS = 8
_LOOK_AGAIN_SECONDS = 0.05
_FROZEN = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class Pause:
    """The pause before the next engine starts. It grows for as long as they are short-lived."""

    _seconds = _FIRST_PAUSE

    def after(self, lasted: float) -> float:
        doubled = min(2 * self._seconds, _LONGEST_PAUSE)
        self._seconds = _FIRST_PAUSE if lasted > _LONGEST_PAUSE else doubled
        return self._seconds


class EngineProcess:
    def __init__(self, config: Config, on_wake: Callable[[], None]) -> None:
        """`on_wake` is called when the engine has started, and whenever it has changed a job."""
        self._config, self._on_wake = config, on_wake
        self._kept = (SOCKET,) if config.site_mode else ()
        self._spare: Child | None = None
        self._spare_due, self._spare_pause = 0.0, Pause()
        self._child: Child | None = None
        self._answer: asyncio.Future[EngineMetrics | None] | None = None
        self._winding_down = False
        self.running, self.starts = False, 0
        self.runs_elsewhere = False
        """Whether another replica was last seen to have the lease."""

    def wake(self) -> None:
        """Say that there is new work in the store. A new engine looks for it unasked."""
        self._send(WAKE)

    def kill(self) -> None:
        """Another starts, and reads everything anew."""
        if self._child:
            self._child.kill()

    def _send(self, message: bytes) -> None:
        if self._child and not self._child.writer.is_closing():
            self._child.writer.write(message)

    async def read(self, seconds: float) -> EngineMetrics | None:
        """None if no engine runs here, or it does not answer in time."""
        return await self._ask(seconds) if self.running else None

    async def _ask(self, seconds: float) -> EngineMetrics | None:
        """All who ask before the answer has come share one question."""
        if self._answer is None:
            self._answer = asyncio.get_running_loop().create_future()
            self._send(ASK)
        await asyncio.wait([answer := self._answer], timeout=seconds)
        return answer.result() if answer.done() else None

    def _settle(self, metrics: EngineMetrics | None) -> None:
        if answer := self._answer:
            self._answer = None
            answer.set_result(metrics)

    def wind_down(self) -> None:
        """This engine and any later one are to submit no more."""
        self._winding_down = True
        self._send(WIND_DOWN)

    async def finish_submissions(self, deadline: float) -> None:
        """Wait for the submissions under way, so that the next start need not trace them."""
        while self.running:
            if (left := deadline - time.monotonic()) <= 0:
                log.warning("the engine has not finished its submissions; the next one traces them")
                return
            if (metrics := await self._ask(left)) and metrics.wound_down:
                return
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)

    @property
    def is_frozen(self) -> bool:
        """Whether a signal has stopped it. That is certain, so a replica need not wait it out."""
        with contextlib.suppress(psutil.Error):
            if self._child and self._child.process.returncode is None:
                return psutil.Process(self._child.process.pid).status() in _FROZEN
        return False

    async def keep_alive(self) -> None:
        pause = Pause()
        while True:
            began = time.monotonic()
            fate = await self.run_one()
            seconds = pause.after(time.monotonic() - began)
            log.error("%s; another starts in %g s", fate, seconds)
            await asyncio.sleep(seconds)

    async def keep_spare(self) -> None:
        """Keep an engine that has loaded its code and started its workers, and waits for an epoch.
        That takes seconds, which a takeover does not have. Call this often."""
        try:
            if self._spare and (status := self._spare.process.returncode) is not None:
                await self.drop_spare()
                self._put_off_spare(f"has ended with status {status}")
            elif not self._spare and time.monotonic() >= self._spare_due:
                self._spare_due = time.monotonic()
                self._spare = await self._start()
        except OSError as error:
            self._put_off_spare(f"cannot be started: {error}")

    def _put_off_spare(self, fate: str) -> None:
        seconds = self._spare_pause.after(time.monotonic() - self._spare_due)
        self._spare_due = time.monotonic() + seconds
        log.error("the spare engine %s; another starts in %g s", fate, seconds)

    async def _start(self) -> Child:
        ours = dict(os.environ)  # with PGPASSWORD
        child = await Child.start("besgate.engine", environment=ours, keep=self._kept)
        child.writer.write(encode(self._config))
        return child

    async def drop_spare(self) -> None:
        if spare := self._spare:
            self._spare = None
            spare.kill()
            await spare.wait()

    async def run_one(self, epoch: int | None = None) -> str:
        """Run one engine to its end, and return what became of it, for the log."""
        if self._spare and self._spare.process.returncode is not None:
            await self.drop_spare()
        try:
            child = self._spare or await self._start()
        except OSError as error:
            return f"the engine cannot be started: {error}"
        self._child, self._spare = child, None
        child.writer.write(encode(epoch) + WIND_DOWN * self._winding_down)
        self.starts += 1
        listening = asyncio.create_task(self._listen(child))
        silence = asyncio.create_task(self._until_silent())
        try:
            ended, _ = await asyncio.wait((listening, silence), return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            silence.cancel()
            self.running = False
            self._settle(None)
            child.kill()
            # One that hangs in the kernel may be slow to die, but it will do nothing more.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(child.wait(), _LONGEST_PAUSE)
        if listening not in ended:
            return f"the engine has ended, killed after {_SILENCE_SECONDS:g} s without an answer"
        listening.result()
        return f"the engine has ended with status {child.process.returncode}"

    async def _listen(self, child: Child) -> None:
        rest = b""
        with contextlib.suppress(OSError):
            while heard := await child.reader.read(65536):
                self.running = True
                *lines, rest = (rest.lstrip(WAKE) + heard).split(b"\n")
                for line in lines:
                    self._settle(codec.load(json.loads(line.lstrip(WAKE)), EngineMetrics))
                self._on_wake()

    async def _until_silent(self) -> None:
        """Return once the engine has stopped answering. The silence is counted in rounds, so that a
        time in which this process was frozen too counts as only one."""
        silent_rounds = 0
        while silent_rounds < _SILENT_ROUNDS:
            await asyncio.sleep(0 if silent_rounds else _ASK_EVERY_SECONDS)
            answer = await self._ask(_SILENCE_SECONDS / _SILENT_ROUNDS)
            silent_rounds = 0 if answer else silent_rounds + 1
