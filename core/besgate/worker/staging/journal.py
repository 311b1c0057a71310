"""What has been done of a job's staging, kept in its directory so that a restart can go on.

Each line is a step, as a JSON list. INDEX is an entry's place in `Job.staging`.

    in, out INDEX               the entry has been staged in, or out
    linked, by_plugin INDEX     how it came in, if we did not copy it
    placing, fetched INDEX NAME one of its files is about to get its name; has got it
    putting, put INDEX NAME     one of its files may be at the target; is there
    delivered                   every target has been staged out
    draft PATH                  a file that is to be removed if the job ends first
"""

import contextlib
import json
import os
from pathlib import Path

FORMAT = 1

Step = tuple[str | int, ...]


class Journal:
    def __init__(self, home: Path) -> None:
        self._path = home / f"staging.{FORMAT}.log"
        self.in_use = home / "staging.active"
        self.steps: set[Step] = set()
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError):  # cut short by a crash
                    self.steps.add(tuple(json.loads(line)))

    def __contains__(self, step: Step) -> bool:
        return step in self.steps

    def note(self, *step: str | int, durable: bool = False) -> None:
        with self._path.open("a") as file:
            file.write("\n" + json.dumps(step))
            if durable:
                file.flush()
                os.fsync(file.fileno())
        self.steps.add(step)
