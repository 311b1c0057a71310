"""The audit log: the front, the engine and the commands all add to it, and a restore reads from it
what happened after the backup was made."""

import contextlib
import gzip
import json
import logging
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

from besgate.config import Config
from besgate.model import ConfigError, Phase, ServiceUnavailable, State, codec
from besgate.model.paths import member_directory
from besgate.store import PURGED, Block, Description, JobRecord, NewJob, Store
from besgate.store.attempts import new_tag
from besgate.store.backups import AuditReplay

log = logging.getLogger(__name__)

_READ_BY_A_RESTORE = {
    *("submit", "cancel", "modify", "purge", "expire", "mark root"),
    *("revoke token", "remove user", "offboard", "bar", "unbar"),
}
_as_json = json.JSONEncoder(default=codec.dump).encode
_TAIL_BYTES = 1 << 18
_ADOPTED = "it was accepted after the backup that was restored, so its description is lost"
_UNKNOWN = {"application": "unknown", "description": "Its description was lost."}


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
        head = {"at": codec.dump(datetime.now(UTC)), "action": action}
        entries = (head | {k: v for k, v in each.items() if v is not None} for each in details)
        if not (lines := "".join(f"{_as_json(entry)}\n" for entry in entries)):
            return
        try:
            # Opened each time, so that it can be rotated, and `besgate user` can write it too.
            with open(self._path, "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(lines.encode())
                file.flush()
                if action in _READ_BY_A_RESTORE:
                    os.fsync(file.fileno())
        except OSError as error:
            log.error("cannot write %s (%s): %s", self._path, error.strerror, lines.rstrip())
            message = f"the service cannot write its audit log: {error.strerror}"
            raise ServiceUnavailable(message) from None


def read_replay(logs: Sequence[IO[bytes]], *, since: float, last_id: int) -> AuditReplay:
    replay = AuditReplay()
    entries = (pair for file in logs for pair in _entries(file) if pair[0] >= since)
    for at, entry in sorted(entries, key=lambda pair: pair[0]):
        match entry:
            case {"action": "submit", "job": int(job_id), "home": str()} if job_id > last_id:
                replay.accepted[job_id] = replay.accepted.get(job_id) or _stand_in(entry, at)
                replay.last_id = max(replay.last_id, job_id + entry.get("members", 0))
            case {"action": "cancel", "job": int(job_id)}:
                replay.cancelled.append(job_id)
            case {"action": "cancel", "jobs": list(ids)}:
                replay.cancelled += ids
            case {"action": "purge", "job": int(job_id)}:
                replay.purged[job_id], replay.terminations[job_id] = at, PURGED
            case {"action": "modify", "job": int(job_id), "termination_time": str(until)}:
                replay.terminations[job_id] = datetime.fromisoformat(until).timestamp()
            case {"action": "expire", "jobs": list(ids)}:
                replay.purged |= dict.fromkeys(ids, at)
            case {"action": "mark root", "key": str(key), "mount": str(mount)}:
                replay.mounts[key] = mount
            case {"action": "revoke token", "revoked": str(token_id)}:
                replay.revoked.append(token_id)
            case {"action": "remove user", "name": str(name)}:
                replay.removed[name] = at
            case {"action": "offboard", "name": str(name)}:
                replay.offboarded[name], replay.barred[name] = at, True
            case {"action": "bar" | "unbar" as action, "name": str(name)}:
                replay.barred[name] = action == "bar"
    kept = sorted(replay.accepted.keys() - replay.purged.keys())
    replay.accepted = {job_id: replay.accepted[job_id] for job_id in kept}
    return replay


def is_behind(state: Path, store: Store) -> bool:
    """Whether the audit log ends with a job that the database lacks, as an old snapshot would."""
    tails = []
    for path in state.glob("audit*.log"):
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
            tails += file.readlines()
    # Read last, as another replica may be accepting jobs.
    horizon, last_id = store.backups.horizon(), store.backups.last_id()
    partial_sweeps = store.backups.partial_sweeps()
    for line in filter(lambda line: b'"submit"' in line, tails):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            at, entry = _entry(line)
            is_lacking = entry["job"] > last_id > 0 or entry["job"] in partial_sweeps
            if entry["action"] == "submit" and is_lacking and at > horizon.time:
                return True
    return False


def _entry(line: bytes) -> tuple[float, dict[str, Any]]:
    # A crash or a full disk cuts a line short, and the next entry then goes on from there.
    entry = json.loads(line[max(line.rfind(b'{"at":'), 0) :])
    return datetime.fromisoformat(entry["at"]).timestamp(), entry


def _entries(file: IO[bytes]) -> Iterator[tuple[float, dict[str, Any]]]:
    is_empty, has_entries = True, False
    try:
        for line in gzip.GzipFile(fileobj=file) if Path(file.name).suffix == ".gz" else file:
            is_empty = False
            with contextlib.suppress(ValueError, KeyError, TypeError):
                yield _entry(line)
                has_entries = True
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read {file.name}: {error}") from None
    if not (is_empty or has_entries):
        raise ConfigError(f"{file.name} is not an audit log of besgate's")


def _stand_in(entry: dict[str, Any], at: float) -> tuple[NewJob, Iterator[NewJob]]:
    """In flight with no attempt yet: the engine's `after_restore` finds which it has."""
    first, home, key, size = entry["job"], entry["home"], entry.get("key"), entry.get("members", 0)
    job = JobRecord(
        id=first,
        owner=entry["user"],
        account=entry["account"],
        reach=entry.get("reach"),
        template_token=entry.get("template_token"),
        backend=entry["backend"],
        line=entry["user"],
        home=home,
        directory=entry.get("directory", f"{home}/work"),
        stages_out=entry.get("has_targets", False),
        blocks=Block.RETRACE,
        phase=Phase.SUBMITTING,
        state=State.PENDING,
        created_at=at,
    )
    own = {"idempotency_key": key, "request_digest": entry.get("digest"), "notices": (_ADOPTED,)}
    if size:
        own |= {"members": {State.PENDING.value: size}, "blocks": Block(0), "phase": Phase.WAITING}
    # The streams say where its output is.
    description = Description(job=_UNKNOWN | ({} if size else entry.get("streams", {})))

    def member(number: int) -> NewJob:
        place = member_directory(home, number)
        where = {"home": place, "directory": entry.get("directory", f"{place}/work")}
        return NewJob(record=job.changed(tag=new_tag(), **where), description=description)

    record = job.changed(tag=None if size else new_tag(), **own)
    return NewJob(record=record, description=description), map(member, range(1, size + 1))
