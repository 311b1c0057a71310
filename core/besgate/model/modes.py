"""The permissions of copies, which are never more open than their originals.

They travel as text such as `750/640`: a file's, after those of the directories copied with it.
"""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from besgate.model.errors import InvalidRequest

HEADER = "Besgate-Mode"


def parse(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"0?[0-7]{3}(/0?[0-7]{3})*", text):
        raise InvalidRequest(f"{text!r:.60} is not permissions such as 640 or 750/640", [HEADER])
    return tuple(int(mode, 8) for mode in text.split("/"))


def of_draft(modes: Sequence[int], executable: bool) -> int:
    """What to create a copy with. Where the original's permissions are unknown, it is private."""
    return (modes[-1] if modes else 0) | 0o600 | 0o100 * executable


def of_directories(file: Path, modes: Sequence[int]) -> list[tuple[Path, int]]:
    """What to create the missing ones above a copy with, from the top down."""
    pairs = zip(file.parents, modes[-2::-1], strict=False)
    missing = takewhile(lambda pair: not pair[0].is_dir(), pairs)
    return [(folder, mode | 0o700) for folder, mode in missing][::-1]


def of_copy(draft: int, final: Path, original: int = 0o777) -> int:
    """For a draft that is about to become `final`. A file that it replaces limits it too."""
    wanted = final.stat().st_mode | draft & 0o100 if final.is_file() else draft
    return wanted & (original | 0o400 | draft & 0o100) & 0o777
