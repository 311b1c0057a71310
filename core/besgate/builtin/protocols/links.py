"""Inputs that are linked to their `file:` sources, and not copied."""

import os
import pwd
from pathlib import Path
from urllib.parse import urlsplit

from besgate.hookspecs import NoSuchFile, StageIn, StagingSession, TransferError
from besgate.model import Creation


def link(transfer: StageIn) -> None:
    entry, final = transfer.entry, transfer.destination
    if not transfer.local_path(original := _original(entry.source or "")).exists():
        raise NoSuchFile
    if final.exists() and final.samefile(original):
        return  # and it is not handed over, as the original must never be deleted
    if final.is_dir() and not final.is_symlink():
        raise TransferError("a directory of that name is there already")
    way = (Path(os.path.realpath(step.parent), step.name) for step in (original, *original.parents))
    if final in way:
        raise TransferError("the link would lead through itself")
    final.parent.mkdir(parents=True, exist_ok=True)
    if entry.creation is Creation.DONT_OVERWRITE and os.path.lexists(final):
        raise TransferError("the file exists already, and its flag is dontOverwrite")
    draft = final.with_name(StagingSession.draft_name(transfer.in_use / entry.file))
    draft.unlink(missing_ok=True)  # a pass that was killed may have left it
    draft.symlink_to(original)
    draft.replace(final)
    transfer.hand_over()


def _original(source: str) -> Path:
    path = Path(StagingSession.decoded(urlsplit(source).path))
    if "\0" in str(path):
        raise NoSuchFile
    return Path(_home(), *path.parts[2:]) if path.parts[1:2] == ("~",) else path


def _home() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:  # as in a container that is given an arbitrary uid
        return os.environ.get("HOME", "/")
