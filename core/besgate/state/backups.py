"""Backing a state up and restoring it, as its owner."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from besgate.config import Config
from besgate.jobdir.confinement import flush
from besgate.model import BesgateError, ConfigError
from besgate.state import opening
from besgate.state.audit_log import AuditLog, read_replay
from besgate.store import BACKED_UP_AT, SecretKey, Store, copy_database, migrate
from besgate.store.backups import find_damage

Warn = Callable[[str], None]


def back_up(config: Config, target: Path, warn: Warn) -> None:
    if os.path.lexists(target):
        raise ConfigError(f"{target} exists already, and a backup replaces nothing")
    with (
        opening.open_state(config, exclusive=False) as (config, store),
        _draft_in(target.parent) as draft,
    ):
        began = time.time()
        copy_database(config.database, draft)
        if damage := find_damage(draft):
            raise ConfigError(f"{config.database} is damaged, so no backup was made: {damage}")
        _put_in_place(draft, target)
        try:
            store.key_values.set(BACKED_UP_AT, began)
        except BesgateError as error:
            warn(f"warning: the backup is made, but the metrics will not show it: {error}")


def restore(
    config: Config,
    backup: IO[bytes] | None,
    logs: Sequence[IO[bytes]],
    first_id: int | None,
    resume: bool,
    warn: Warn,
) -> list[str]:
    """Returns what to tell the administrator. The files come open, as root drops its rights."""
    if not backup:
        with opening.open_state(config, exclusive=True) as (config, store):
            if store.lease and (left := store.lease.seconds_left()) > 0:
                raise ConfigError(f"a replica's lease has {left:.0f} s left; stop them all first")
            return _go_on(config, store, logs, first_id, resume, warn)
    opening.refuse_if_marked(config.state)
    with (
        opening.keep_others_out(config, is_shared=opening.looks_shared(config.state)) as config,
        _draft_in(config.state) as draft,
    ):
        with draft.open("wb") as copy:
            shutil.copyfileobj(backup, copy)
        if damage := find_damage(draft):
            raise ConfigError(f"{backup.name} is not a whole backup of besgate's: {damage}")
        migrate(draft, SecretKey(config.state))
        with contextlib.closing(Store(draft)) as store:
            report = _go_on(config, store, logs, first_id, resume, warn)
        if aside := _set_aside(config):
            report.append(f"The database that was there is now in {aside}.")
        _put_in_place(draft, config.database)
    return report


def _go_on(
    config: Config,
    store: Store,
    given: Sequence[IO[bytes]],
    first_id: int | None,
    resume: bool,
    warn: Warn,
) -> list[str]:
    now, backups = time.time(), store.backups
    horizon = backups.horizon()
    with contextlib.ExitStack() as stack:
        own = [stack.enter_context(path.open("rb")) for path in config.state.glob("audit*.log*")]
        replay = read_replay([*own, *given], since=horizon.time, last_id=horizon.last_id)
    unfinished = sum(row[-1] for row in store.counts.unfinished())
    restored = backups.go_on(now, replay, first_id, resume)
    if not (own or given):
        warn(
            "warning: there is no audit log, so jobs that were accepted after the backup are "
            "unknown, their idempotency keys are free, and tokens that were revoked since work "
            "again; if you have the log, restore again with --audit-log before you start "
            "the service"
        )
    secret_key = SecretKey(config.state)
    if sealed := sum(not secret_key.opens(each) for each in backups.sealed()):
        warn(
            f"warning: the secrets of {sealed} unfinished jobs or webhooks need the secret.key "
            f"that the service had; put it in {config.state} before you start, or they fail"
        )
    AuditLog.of(config).add("restore", first_id=restored.first_id)
    fate = "go on" if resume else "be held"
    return [
        f"New jobs get ids from {restored.first_id}.",
        f"The audit log was read from {datetime.fromtimestamp(horizon.time, UTC):%F %T} UTC on; "
        "for anything earlier, put the backup in place again.",
        f"Accepted after the backup, and to be adopted: {len(replay.accepted)}.",
        f"Unfinished in the backup: {unfinished}. The service will follow those that have started, "
        f"and the others will {fate}.",
    ]


@contextlib.contextmanager
def _draft_in(directory: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=".besgate-", dir=directory) as folder:
            (draft := Path(folder, "draft")).touch(0o600)
            yield draft
    except OSError as error:
        raise ConfigError(f"cannot write in {directory}: {error.strerror or error}") from None


def _set_aside(config: Config) -> Path | None:
    """Move the old database away, with its logs, which SQLite would apply to the new one."""
    parts = (Path(f"{config.database}{suffix}") for suffix in opening.SUFFIXES)
    if not (found := list(filter(Path.exists, parts))):
        return None
    aside = Path(tempfile.mkdtemp(prefix="replaced-", dir=config.state))
    for part in found:
        part.rename(aside / part.name)
    return aside


def _put_in_place(draft: Path, path: Path) -> None:
    flush(draft)
    draft.rename(path)
    flush(path.parent)
