"""For tests that use the store without a service."""

import contextlib
from pathlib import Path

from besgate.store import Description, JobRecord, NewJob, open_postgresql
from besgate.store.sqlite import Sqlite


def database_at(place):
    return contextlib.closing(Sqlite(place) if isinstance(place, Path) else open_postgresql(place))


def columns_of(place):
    """By table and name: each column's type as SQLite spells it, and whether it may be null."""
    query = """
        SELECT tables.name, columns.name, columns.type, NOT "notnull"
        FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
        WHERE tables.type = 'table' AND tables.name <> 'sqlite_sequence'"""
    if not isinstance(place, Path):
        query = """
            SELECT table_name, column_name, upper(data_type), is_nullable = 'YES'
            FROM information_schema.columns WHERE table_schema = 'public'"""
    spelt, tables = {"BIGINT": "INTEGER", "DOUBLE PRECISION": "DOUBLE", "BYTEA": "BLOB"}, {}
    with database_at(place) as database:
        for table, name, kind, is_optional in database.read(query):
            tables.setdefault(table, {})[name] = spelt.get(kind, kind), bool(is_optional)
    return tables


def new_job(**fields):
    fixed = {"backend": "b", "home": "/h", "directory": "/h", "phase": "ready", "state": "Pending"}
    fields = fixed | {"owner": "ann", "account": "ann", "created_at": 1.5} | fields
    record = JobRecord(id=0, **{"line": fields["owner"]} | fields)
    return NewJob(record=record, description=Description(job={"odd": "\0\ud800"}))
