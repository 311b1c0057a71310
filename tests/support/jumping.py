"""A service's own clock, which a test can set ahead or back. The machine's is left alone."""

from pathlib import Path

from support import missing

DAY = 86400


class JumpingClock:
    def __init__(self, directory):
        libraries = [*Path("/usr/lib").glob("*/faketime/libfaketime.so.1")]
        if not libraries:
            missing("libfaketime")
        self._file = directory / "clock offset"
        self.set(0)
        self.environment = {
            "LD_PRELOAD": str(libraries[0]),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }

    def set(self, seconds_ahead):
        (draft := self._file.with_suffix(".new")).write_text(f"{seconds_ahead:+d}\n")
        draft.replace(self._file)
