"""A file is written under another name until it is whole, and then renamed."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from besgate.model import modes

_FLUSH_SECONDS = 0.1

_DRAFT = re.compile(r"\.besgate-[0-9a-f]+\.part")


def beside(path: Path, token: str | None = None) -> Path:
    """The name of a draft for the file. With a token, the same draft can be found again."""
    return path.with_name(f".besgate-{token or os.urandom(12).hex()}.part")


def is_draft(name: str) -> bool:
    return _DRAFT.fullmatch(name) is not None


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def flushing(path: Path) -> Iterator[None]:
    """Flush a file while it is being fetched, or the disk would begin only after the network."""

    def keep_up() -> None:
        while not done.wait(_FLUSH_SECONDS):
            try:
                flush(path)
            except FileNotFoundError:
                continue
            except OSError as error:  # the kernel reports it only once
                failures.append(error)

    done, failures = threading.Event(), list[OSError]()
    (thread := threading.Thread(target=keep_up)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    if failures:
        raise failures[0]


def replace(final: Path, draft: Path) -> None:
    """Rename the draft into place. A file that was private stays so."""
    draft.chmod(modes.of_copy(mode := draft.stat().st_mode, final, mode))
    draft.replace(final)
