"""For tests that use the store without a service."""

import contextlib
from pathlib import Path

from besgate.store import Description, JobRecord, NewJob
from besgate.store.sqlite import Sqlite
from besgate.store.store import open_postgresql


def database_at(place):
    return contextlib.closing(Sqlite(place) if isinstance(place, Path) else open_postgresql(place))


def new_job(**fields):
    fixed = {"backend": "b", "home": "/h", "directory": "/h", "phase": "ready", "state": "Pending"}
    fields = fixed | {"owner": "ann", "account": "ann", "created_at": 1.5} | fields
    return NewJob(
        owner=fields["owner"],
        idempotency_key=fields.get("idempotency_key"),
        records=[JobRecord(id=0, **fields)],
        descriptions=[Description(job={"odd": "\0\ud800"})],
    )
