"""The time, for whatever deletes, cancels or gives up by it. The system's clock can jump.

A steady time goes on by the monotonic clock, from where the last service left it. It follows a
jump only once that has lasted. Until then, the true time is taken to be between the two.
"""

import contextlib
import math
import os
import time
from pathlib import Path

TICK_SECONDS = 60.0
"""How often a process must look, so as not to take two short jumps for a long one."""

_SMALL_SECONDS = 2 * TICK_SECONDS
_LASTING_SECONDS = 1800.0  # well within the hour for which a personal service idles
_FILE = "clock"


class Clock:
    """Its times are Unix seconds."""

    def __init__(self) -> None:
        self._steady = self._seen = time.time() - time.monotonic()
        """What to add to the monotonic clock: for the steady time, and for the system's."""
        self._seen_since = time.monotonic()

    def earliest(self) -> float:
        """A time that has surely come. Compare deadlines with it."""
        return min(self._read())

    def latest(self) -> float:
        """A time that is surely not past. Count deadlines from it."""
        return max(self._read())

    def jumped_to(self) -> float:
        """Where a jump ahead landed, while it is in doubt. What began later can be timed by the
        system's clock, whether that is right or wrong."""
        system, steady = self._read()
        return self._seen + self._seen_since if system > steady else math.inf

    def _read(self) -> tuple[float, float]:
        system, ticks = time.time(), time.monotonic()
        if abs(system - ticks - self._seen) > _SMALL_SECONDS:
            self._seen, self._seen_since = system - ticks, ticks
        is_small = abs(system - ticks - self._steady) <= _SMALL_SECONDS
        if is_small or ticks - self._seen_since >= _LASTING_SECONDS:
            self._steady = system - ticks
            return system, system
        return system, ticks + self._steady

    def resume(self, state: Path) -> None:
        """Go on from the last `save`. Time without a service cannot be told from a jump."""
        with contextlib.suppress(OSError, ValueError):
            self._steady = int((state / _FILE).read_text()) - time.monotonic()
            self._seen, self._seen_since = time.time() - time.monotonic(), time.monotonic()

    def save(self, state: Path) -> None:
        """In place, which needs no room on the disk."""
        with (
            contextlib.suppress(OSError),
            os.fdopen(os.open(state / _FILE, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file,
        ):
            file.write(f"{self._read()[1]:20.0f}\n")


clock = Clock()
