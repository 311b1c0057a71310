"""What the service remembers. This is the only package with SQL in it.

`Store` has an object for each kind of thing, such as `store.jobs`. They all use one `Database`,
which is `sqlite` or `postgresql`. `records` has the values that go in and out, `migrations` the
schema, and `commits` the writes that carry a job's life.
"""

# Most of what is imported here is for the other packages.
# ruff: noqa: F401
# mypy: implicit-reexport

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from besgate.config import PostgresqlConfig
from besgate.model import ConfigError
from besgate.store import sqlite
from besgate.store.backups import BACKED_UP_AT, IS_BACKUP, Backups, copy_database
from besgate.store.commits import Counts, Events
from besgate.store.database import Topic, keep_to_epoch
from besgate.store.jobs import StoredJobs
from besgate.store.key_values import Backends, KeyValues, PluginRecords
from besgate.store.pending import Dependencies, Requests, StoredLeftovers, Strays
from besgate.store.records import (
    IN_FLIGHT,
    PURGED,
    START,
    VIA,
    ApplicantRow,
    Block,
    Commit,
    Delays,
    Dependency,
    Description,
    Inventory,
    JobRecord,
    NewJob,
    Removal,
    Request,
    Revision,
    Stray,
    TokenRecord,
    Trouble,
    User,
    is_barred,
)
from besgate.store.search import Clauses, Scope, Search
from besgate.store.secrets import SecretKey
from besgate.store.sqlite import Reserve, Sqlite, is_current
from besgate.store.users import StoredTokens, Users

if TYPE_CHECKING:
    from besgate.store.postgresql import Lease, Postgresql

Place = Path | PostgresqlConfig


def open_postgresql(config: PostgresqlConfig) -> "Postgresql":
    try:
        from besgate.store.postgresql import Postgresql
    except ImportError as error:
        raise ConfigError(
            f"PostgreSQL needs besgate's extra `postgresql`: pip install '.[postgresql]' ({error})"
        ) from None
    return Postgresql(config)


def migrate(place: Place, secret_key: SecretKey | None = None) -> None:
    """Create the tables or bring them up to date, in one transaction. A new database needs no
    key."""
    if isinstance(place, Path):
        sqlite.migrate(place, secret_key)
    else:
        with contextlib.closing(open_postgresql(place)) as database:
            database.migrate(secret_key)


class Store:
    def __init__(self, place: Place) -> None:
        self.lease: Lease | None = None
        """None with SQLite, where there are no replicas."""
        if isinstance(place, Path):
            self._database: Sqlite | Postgresql = Sqlite(place)
        else:
            self._database = shared = open_postgresql(place)
            self.lease = shared.lease
        self.jobs = StoredJobs(self._database)
        self.leftovers = StoredLeftovers(self._database)
        self.strays = Strays(self._database)
        self.events = Events(self._database)
        self.requests = Requests(self._database)
        self.dependencies = Dependencies(self._database)
        self.search = Search(self._database)
        self.users = Users(self._database)
        self.tokens = StoredTokens(self._database)
        self.key_values = KeyValues(self._database)
        self.backends = Backends(self.key_values)
        self.counts = Counts(self._database)
        self.backups = Backups(self._database)

    def plugin_records(self, secret_key: SecretKey) -> PluginRecords:
        return PluginRecords(self._database, secret_key)

    @property
    def last_write_failed(self) -> bool:
        return self._database.last_write_failed

    def require_room(self) -> None:
        self._database.require_room()

    def close(self) -> None:
        self._database.close()
