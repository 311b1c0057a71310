"""A SCRATCH with a unique id, as a cache of what is staged into it.

Each such directory has a folder of records, one for each name that was staged. A record is also
the lock on its file. Its time is when that was last used.
"""

import contextlib
import fcntl
import hashlib
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from besgate.hookspecs import StageIn

_RECORDS = ".besgate-cache"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def _mount_point(transfer: StageIn) -> Path:
    assert transfer.file_system
    return Path(transfer.file_system.mount_point or "").resolve()


@contextlib.contextmanager
def _locked(path: Path, flags: int = 0) -> Iterator[tuple[IO[str], dict[str, Any]]]:
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
        file.seek(0)
        try:
            record = dict(json.load(file))
        except (ValueError, TypeError):
            record = {}  # it is new, evicted, or was cut short by a crash
        yield file, record


def _rewrite(file: IO[str], record: dict[str, Any] | None) -> None:
    file.truncate(0)
    file.write(json.dumps(record) if record else "")
    file.flush()


def _users(record: dict[str, Any]) -> list[str]:
    return [marker for marker in record.get("users", ()) if Path(marker).exists()]


def fetch_once(transfer: StageIn) -> None:
    """A job that starts with another waits here for that one's fetch."""
    mount, destination = _mount_point(transfer), transfer.destination
    (records := mount / _RECORDS).mkdir(exist_ok=True)
    name = str(destination.relative_to(mount))
    # With its query, which may name the file, and as a digest, as that may be a secret too.
    source = _digest(transfer.entry.source or "")
    with _locked(records / _digest(name)) as (file, record):
        if record.get("source") != source or not destination.exists():
            ours = bool(record)
            _rewrite(file, record and record | {"source": None})
            transfer.fetch(ours)
            parts = destination.rglob("*") if destination.is_dir() else [destination]
            record["size"] = sum(part.lstat().st_size for part in parts if not part.is_dir())
        users = sorted({*_users(record), str(transfer.in_use)})
        _rewrite(file, record | {"name": name, "source": source, "users": users})


def evict(transfer: StageIn, max_age: float, max_size: int) -> None:
    """Over all of this owner's ids, least recently used first. Nothing in use is ever removed."""
    found = []
    for path in _mount_point(transfer).parent.glob(f"*/{_RECORDS}/*"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            found.append((path.stat().st_mtime, int(json.loads(path.read_text())["size"]), path))
    total = sum(size for _, size, _ in found)
    for used_at, size, path in sorted(found):
        if total <= max_size and time.time() - used_at <= max_age:
            break
        with contextlib.suppress(OSError), _locked(path, fcntl.LOCK_NB) as (file, record):
            if record and not _users(record) and _remove(path.parents[1], record["name"]):
                _rewrite(file, None)
                total -= size


def _remove(mount: Path, name: str) -> bool:
    if mount not in (cached := (mount / name).resolve()).parents:
        return False
    if cached.is_dir():
        shutil.rmtree(cached)
    else:
        cached.unlink(missing_ok=True)
    return True
