"""A state whose database is in PostgreSQL.

All replicas share its directory, which has the remaining files and a *mark*: a random id that the
database has too, so that neither is ever used with another's other half.
"""

import contextlib
import secrets
import socket
from pathlib import Path

from besgate.config import Config
from besgate.model import ConfigError, atomic, locations
from besgate.server.state.lock import unusable
from besgate.store import Store, Vault

MARK = "postgresql.id"
STATE_ID = "state id"
"""The store's fact that holds the same id as the mark."""
_LOCAL_HOST = "host of local jobs"


def read_mark(state: Path) -> str | None:
    try:
        return (state / MARK).read_text().strip()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unusable(state, error) from None


def make_mark(state: Path) -> str:
    """Returns the mark. One that is there already stays."""
    try:
        locations.make_private(state)
        atomic.create_file(state / MARK, f"{secrets.token_hex(16)}\n")
    except OSError as error:
        raise unusable(state, error) from None
    return read_mark(state) or ""


def has_sqlite(config: Config) -> bool:
    return config.database.exists() or any(config.state.glob(f"tenures/*/{config.database.name}"))


def refuse_if_marked(state: Path) -> None:
    if read_mark(state):
        raise ConfigError(
            f"the state in {state} belongs to a PostgreSQL database, as {MARK} there says; give "
            "--config with the file that has postgresql.url. If a move was cut short, run it again"
        )


def refuse_if_unmoved(config: Config) -> None:
    if has_sqlite(config):
        raise ConfigError(
            f"{config.state} has its jobs in SQLite; bring them along with `besgate move-state`"
        )


def pair(config: Config, store: Store) -> None:
    """Check that the directory and the database belong together, or mark new ones so.

    A replica with a directory of its own would have another key, and miss the others' files.
    """
    # Read before the fact, as a replica that starts beside us sets that before it writes the file.
    was_used = read_mark(config.state) and (config.state / locations.CLIENT_FILE).exists()
    if not (known := store.facts.get(STATE_ID, str)) and was_used:
        raise ConfigError(
            f"{config.state} has been used with another database than this empty one; check "
            f"postgresql.url, or remove {MARK} there to begin anew"
        )
    known = known or store.facts.set_once(STATE_ID, make_mark(config.state))
    if read_mark(config.state) != known:
        raise ConfigError(
            f"the database belongs to another state directory than {config.state}. All replicas "
            f"must share one. If that was lost, and this is to replace it, write {known} into "
            f"{config.state / MARK}"
        )
    # Made before anyone looks for it: a network file system may remember that a file was missing.
    with contextlib.suppress(OSError):
        Vault(config.state).make_key()


def keep_local_jobs_on_one_host(config: Config, store: Store) -> None:
    """They are known by their process ids, which mean something else on any other."""
    if not (local := {name for name in config.backends if config.driver(name) == "local"}):
        return
    there = store.facts.set_once(_LOCAL_HOST, here := socket.gethostname())
    if there == here:
        return
    if local & store.jobs.backends_in_use() or (store.lease and store.lease.seconds_left() > 0):
        raise ConfigError(
            f"the backend {min(local)!r} runs its jobs on {there}, so every replica must run there"
        )
    store.facts.set(_LOCAL_HOST, here)
