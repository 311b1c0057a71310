"""What must be remembered of an attempt, as files in its job's directory."""

import os
from pathlib import Path

from besgate.backend import Handle


def released(handle: Handle) -> Path:
    """Has the job's id at the far side, from just before the job was allowed to start there."""
    return handle.directory / f"released.{handle.tag}"


def declined(handle: Handle) -> Path:
    """Is there if the far side has said that it is too busy to take the job."""
    return handle.directory / f"declined.{handle.tag}"


def reference(handle: Handle) -> Path:
    """Has the activity's reference, which can be kilobytes of XML."""
    return handle.directory / f"reference.{handle.tag}.xml"


def write(note: Path, content: bytes = b"") -> None:
    """It is whole, and on disk, when this returns."""
    note.parent.mkdir(0o700, parents=True, exist_ok=True)
    with (draft := note.with_name(f"{note.name}.part")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(note)
    directory = os.open(note.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
