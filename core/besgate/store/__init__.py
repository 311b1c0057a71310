"""What the service remembers. This is the only package with SQL in it."""

from besgate.store.backups import (
    BACKED_UP_AT,
    IS_BACKUP,
    RESTORED,
    Accepted,
    Restored,
    Sequel,
    copy_database,
    find_damage,
)
from besgate.store.database import Topic, keep_to_epoch
from besgate.store.jobs import Jobs
from besgate.store.opening import migrate, move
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
    Request,
    Revision,
    Stray,
    TokenRecord,
    Trouble,
    User,
    is_barred,
)
from besgate.store.reserve import Reserve
from besgate.store.search import Clauses, Scope, Search
from besgate.store.sqlite import is_current
from besgate.store.store import Store
from besgate.store.users import Removal
from besgate.store.vault import Vault

__all__ = [
    "BACKED_UP_AT",
    "IN_FLIGHT",
    "IS_BACKUP",
    "PURGED",
    "RESTORED",
    "START",
    "VIA",
    "Accepted",
    "ApplicantRow",
    "Block",
    "Clauses",
    "Commit",
    "Delays",
    "Dependency",
    "Description",
    "Inventory",
    "JobRecord",
    "Jobs",
    "NewJob",
    "Removal",
    "Request",
    "Reserve",
    "Restored",
    "Revision",
    "Scope",
    "Search",
    "Sequel",
    "Store",
    "Stray",
    "TokenRecord",
    "Topic",
    "Trouble",
    "User",
    "Vault",
    "copy_database",
    "find_damage",
    "is_barred",
    "is_current",
    "keep_to_epoch",
    "migrate",
    "move",
]
