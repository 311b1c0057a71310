"""What the service remembers. This is the only package with SQL in it.

`Store` has an object for each kind of thing, such as `store.jobs`. They all use one `Database`,
which is `sqlite` or `postgresql`. `records` has the values that go in and out, `migrations` the
schema, and `commits` the writes that carry a job's life.
"""

# All that is imported here is for the other packages.
# ruff: noqa: F401
# mypy: implicit-reexport

from besgate.store.backups import BACKED_UP_AT, IS_BACKUP, copy_database
from besgate.store.database import Topic, keep_to_epoch
from besgate.store.jobs import StoredJobs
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
from besgate.store.sqlite import Reserve, is_current
from besgate.store.store import Store, migrate
