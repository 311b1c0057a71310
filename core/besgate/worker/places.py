"""Names within a job's directory or file system, which nothing may lead out of."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from besgate.backend import Rejected

MAX_DEPTH = 64

_DRAFT = re.compile(r"\.besgate-[0-9a-f]+\.part")


def confined(base: Path, name: str) -> Path:
    """With every symbolic link resolved."""
    root, path = Path(os.path.realpath(base)), Path(os.path.realpath(base / name))
    if not path.is_relative_to(root):
        raise Rejected(f"{name} leads out of {base} by a symbolic link")
    return path


def draft_beside(path: Path, token: str) -> Path:
    """Where a file is written until it is whole."""
    return path.with_name(f".besgate-{token}.part")


def is_draft(name: str) -> bool:
    return _DRAFT.fullmatch(name) is not None


def files_under(base: Path, name: str, *, strict: bool) -> Iterator[tuple[str, Path]]:
    """Each regular file's name from `name` on, and its path. With `strict`, all else raises."""

    def walk(inner: Path, above: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
        try:
            path = confined(base, str(name / inner))
            if path in above:
                raise Rejected(f"{name / inner} is a link that leads in a circle")
            if path.is_file():
                yield inner.as_posix(), path
            elif not path.is_dir():
                raise Rejected(f"{name / inner} is not a regular file")
            for child in sorted(path.iterdir()) if path.is_dir() else ():
                if not is_draft(child.name):
                    yield from walk(inner / child.name, (*above, path))
        except (Rejected, PermissionError):
            if strict or not above:
                raise

    return walk(Path(), ())


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
