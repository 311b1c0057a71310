"""`besgate move-state`: from SQLite to PostgreSQL."""

import contextlib
from functools import partial
from pathlib import Path

from besgate.config import Config
from besgate.model import ConfigError
from besgate.state import opening
from besgate.state.audit_log import AuditLog
from besgate.store import Store, open_postgresql


def move_state(config: Config) -> tuple[int, Path]:
    """Returns the number of jobs, and where the SQLite file now is.

    At no point can a service start on both copies, or on a partial one. After a crash between any
    two of these steps, the command is run again.

    1. The directory gets its mark, so that none starts on SQLite.
    2. PostgreSQL commits the copy, with that mark.
    3. The SQLite file is set aside, and only then does one start on PostgreSQL.
    """
    if not (target := config.postgresql):
        raise ConfigError("there is nowhere to move to: give --config a file with postgresql.url")
    state = config.state
    if not opening.has_sqlite(config):
        raise ConfigError(f"{state} holds no SQLite database; name the service's with --state")
    with (
        opening.open_sqlite(config, exclusive=True) as held,
        # The engine of a service that was killed may need a moment more to notice.
        opening.locked(held.database.parent, "engine.lock"),
    ):
        mark = partial(opening.make_mark, state)
        with contextlib.closing(open_postgresql(target)) as database:
            database.copy_from(held.database, opening.STATE_ID, opening.read_mark(state), mark)
        with contextlib.closing(Store(target)) as store:
            jobs = store.jobs.count(None)
        kept = held.database.rename(state / f"{held.database.name}.moved")
    AuditLog.of(config).add("move state", jobs=jobs)
    return jobs, kept
