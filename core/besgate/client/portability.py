"""Where the files of Windows and macOS differ from a cluster's."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from besgate.model import FileInfo

SYSTEM = sys.platform

# Windows refuses some of these, and takes the others for devices, streams or other files.
_NOT_ON_WINDOWS = re.compile(
    r'[<>:"|?*\\\x00-\x1f]|[. ]\Z|\A(con(in\$|out\$)?|prn|aux|nul|(com|lpt)[1-9¹²³]) *(\.|\Z)',
    re.IGNORECASE,
)


def is_executable(file: str, status: os.stat_result) -> bool:
    if SYSTEM != "win32":
        return bool(status.st_mode & 0o100)
    with Path(file).open("rb") as content:  # there is no such bit
        return content.read(4).startswith((b"#!", b"\x7fELF"))


def misfits(files: Iterable[FileInfo], path: str, local: Path) -> dict[FileInfo, str]:
    """The files that cannot be kept here if `path` is fetched as `local`, each with the reason."""
    if SYSTEM not in ("win32", "darwin"):
        return {}
    found: dict[FileInfo, str] = {}
    taken: dict[str, str] = {}
    for file in files:
        parts = PurePosixPath(file.path).parts[len(PurePosixPath(path).parts) :] or (local.name,)
        folded = unicodedata.normalize("NFC", file.path).lower()
        if SYSTEM == "win32" and any(map(_NOT_ON_WINDOWS.search, parts)):
            found[file] = f"{file.path!r} is not a name that Windows allows"
        elif (first := taken.setdefault(folded, file.path)) != file.path:
            found[file] = f"{file.path!r} would replace {first!r} here"
    return found
