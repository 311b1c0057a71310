"""Staging in by a symbolic link. The original is only ever looked at."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from besgate.hookspecs import NoSuchFile, StagingSession, TransferError
from besgate.model import Creation, Staging
from besgate.worker import drafts
from besgate.worker.confinement import bounded, unfollowed
from besgate.worker.login import Login


def link(base: Path, entry: Staging, bounds: Sequence[Path] | None) -> bool:
    """Whether it made a link. It makes none where the name is the original already."""
    original, final = _original(entry), unfollowed(base, entry.file)
    if not bounded(original, bounds).exists():
        raise NoSuchFile
    if final.exists() and final.samefile(original):
        return False
    if final.is_dir() and not final.is_symlink():
        raise TransferError("a directory of that name is there already")
    if any(map(original.is_relative_to, (final, base / entry.file))):
        raise TransferError("the link would lead through itself")
    final.parent.mkdir(parents=True, exist_ok=True)
    if entry.creation is Creation.DONT_OVERWRITE and os.path.lexists(final):
        raise TransferError("the file exists already, and its flag is dontOverwrite")
    (draft := drafts.beside(final)).symlink_to(original)
    draft.replace(final)
    return True


def _original(entry: Staging) -> Path:
    path = Path(StagingSession.decoded(urlsplit(entry.source or "").path))
    if "\0" in str(path):
        raise NoSuchFile
    return Path(Login.current().home, *path.parts[2:]) if path.parts[1:2] == ("~",) else path
