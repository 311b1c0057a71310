"""The store as a whole: one database, and an object for each kind of thing in it."""

from pathlib import Path
from typing import TYPE_CHECKING

from besgate.store.backups import Backups
from besgate.store.census import Census
from besgate.store.database import Database
from besgate.store.dependencies import Dependencies
from besgate.store.events import Events
from besgate.store.facts import Backends, Facts
from besgate.store.jobs import Jobs
from besgate.store.leftovers import Leftovers
from besgate.store.opening import Place, open_postgresql
from besgate.store.plugin_records import PluginRecords
from besgate.store.requests import Requests
from besgate.store.search import Search
from besgate.store.sqlite import Sqlite
from besgate.store.strays import Strays
from besgate.store.users import Tokens, Users
from besgate.store.vault import Vault

if TYPE_CHECKING:
    from besgate.store.lease import Lease


class Store:
    def __init__(self, place: Place) -> None:
        self.lease: Lease | None = None
        """None with SQLite, where there are no replicas."""
        if isinstance(place, Path):
            self._database: Database = Sqlite(place)
        else:
            self._database = shared = open_postgresql(place)
            from besgate.store import lease

            self.lease = lease.Lease(shared)
        self.jobs = Jobs(self._database)
        self.leftovers = Leftovers(self._database)
        self.strays = Strays(self._database)
        self.events = Events(self._database)
        self.requests = Requests(self._database)
        self.dependencies = Dependencies(self._database)
        self.search = Search(self._database)
        self.users = Users(self._database)
        self.tokens = Tokens(self._database)
        self.facts = Facts(self._database)
        self.backends = Backends(self.facts)
        self.census = Census(self._database)
        self.backups = Backups(self._database)

    def plugin_records(self, vault: Vault) -> PluginRecords:
        return PluginRecords(self._database, vault)

    @property
    def last_write_failed(self) -> bool:
        return self._database.last_write_failed

    def require_room(self) -> None:
        self._database.require_room()

    def close(self) -> None:
        self._database.close()
