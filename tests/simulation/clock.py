"""Time that passes only when a test lets it, and then at once."""

import asyncio
import contextlib
import selectors
import sys
from unittest import mock

from besgate.model import clock

_EPOCH = 1_800_000_000


class Clock(selectors.SelectSelector):
    """It stands in for the module `time`, and for the wait of an event loop."""

    def __init__(self):
        super().__init__()
        self._now = 1000.0

    def monotonic(self):
        return self._now

    perf_counter = monotonic

    def time(self):
        return _EPOCH + self._now

    def sleep(self, seconds):
        self._now += seconds

    def select(self, timeout=None):
        self.sleep(timeout)
        return []

    @contextlib.contextmanager
    def loop(self):
        with contextlib.ExitStack() as stack:
            for name, module in list(sys.modules.items()):
                is_timed = name.startswith(("besgate.engine.", "besgate.worker.control"))
                if is_timed and hasattr(module, "time"):
                    stack.enter_context(mock.patch.object(module, "time", self))
            for name in ("earliest", "latest"):
                stack.enter_context(mock.patch.object(clock, name, self.time))
            loop = stack.enter_context(contextlib.closing(asyncio.SelectorEventLoop(self)))
            loop.time = self.monotonic
            yield loop
