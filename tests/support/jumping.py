"""A service's own clock, which a test can set ahead or back. The machine's is left alone."""

import subprocess
from pathlib import Path

from support import missing
from support.servers import program

DAY = 86400

# libfaketime 0.9.10 shifts monotonic deadlines even when told not to, and `time.sleep` then fails.
_TRUE_SLEEP = """
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>
int clock_nanosleep(int clock, int flags, const void *time, void *left) {
    return syscall(SYS_clock_nanosleep, clock, flags, time, left) ? errno : 0;
}
"""


def preload(directory, library):
    """The value of LD_PRELOAD for this build of libfaketime."""
    if not (found := list(Path("/usr/lib").glob(f"*/faketime/{library}"))):
        missing("libfaketime: apt-get install libfaketime")
    compiler = [program("gcc"), "-shared", "-fPIC", "-xc", "-"]
    sleep = directory / "sleep.so"
    subprocess.run([*compiler, "-o", sleep], input=_TRUE_SLEEP, text=True, check=True)
    return f"{sleep} {found[0]}"


class JumpingClock:
    def __init__(self, directory):
        self._file = directory / "clock offset"
        self.set(0)
        self.environment = {
            "LD_PRELOAD": preload(directory, "libfaketime.so.1"),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }

    def set(self, seconds_ahead):
        (draft := self._file.with_suffix(".new")).write_text(f"{seconds_ahead:+d}\n")
        draft.replace(self._file)
