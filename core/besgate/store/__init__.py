"""What the service remembers. This is the only package with SQL in it."""

from besgate.store.database import is_current, migrate
from besgate.store.records import (
    IN_FLIGHT,
    VIA,
    Inventory,
    JobRecord,
    NewJob,
    Stray,
    TokenRecord,
    User,
    is_barred,
)
from besgate.store.search import Clauses, Search
from besgate.store.store import Store
from besgate.store.vault import Vault

__all__ = [
    "IN_FLIGHT",
    "VIA",
    "Clauses",
    "Inventory",
    "JobRecord",
    "NewJob",
    "Search",
    "Store",
    "Stray",
    "TokenRecord",
    "User",
    "Vault",
    "is_barred",
    "is_current",
    "migrate",
]
