"""The audit log's file, which the front, the engine and the commands all add to."""

import contextlib
import json
import logging
import os
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from besgate.config import Config
from besgate.model import ServiceUnavailable, codec

log = logging.getLogger(__name__)

_READ_BY_A_RESTORE = {
    *("submit", "cancel", "modify", "purge", "expire", "mark root"),
    *("revoke token", "remove user", "offboard", "bar", "unbar"),
}


class AuditLog:
    def __init__(self, state: Path, *, by_host: bool = False) -> None:
        """On a network file system, hosts that append to one file overwrite each other's lines."""
        self._path = state / (f"audit.{os.uname().nodename}.log" if by_host else "audit.log")

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.state, by_host=bool(config.postgresql))

    def add(self, action: str, /, **details: object) -> None:
        """What is already done, such as a cancel on a full disk, stands if this fails."""
        with contextlib.suppress(ServiceUnavailable):
            self.add_all(action, [details])

    def add_all(self, action: str, details: Iterable[Mapping[str, object]]) -> None:
        """Entries that a restore relies on are on disk when this returns."""
        entries = ({"at": datetime.now(UTC), "action": action, **each} for each in details)
        given = ({k: v for k, v in entry.items() if v is not None} for entry in entries)
        if not (lines := "".join(f"{json.dumps(codec.dump(entry))}\n" for entry in given)):
            return
        try:
            # Opened each time, so that it can be rotated, and `besgate user` can write it too.
            file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            with os.fdopen(file, "ab") as appended:
                appended.write(lines.encode())
                appended.flush()
                if action in _READ_BY_A_RESTORE:
                    os.fsync(file)
        except OSError as error:
            log.error("cannot write %s (%s): %s", self._path, error.strerror, lines.rstrip())
            message = f"the service cannot write its audit log: {error.strerror}"
            raise ServiceUnavailable(message) from None
