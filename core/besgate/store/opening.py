"""Choosing the database. psycopg is an extra, and is loaded only where it is used."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from besgate.config import PostgresqlConfig
from besgate.model import ConfigError
from besgate.store import sqlite
from besgate.store.vault import Vault

if TYPE_CHECKING:
    from besgate.store.postgresql import Postgresql

Place = Path | PostgresqlConfig


def open_postgresql(config: PostgresqlConfig) -> "Postgresql":
    try:
        from besgate.store.postgresql import Postgresql
    except ImportError as error:
        raise ConfigError(
            f"PostgreSQL needs besgate's extra `postgresql`: pip install '.[postgresql]' ({error})"
        ) from None
    return Postgresql(config)


def migrate(place: Place, vault: Vault | None = None) -> None:
    """Create the tables or bring them up to date, in one transaction. A new database needs no
    vault."""
    if isinstance(place, Path):
        sqlite.migrate(place, vault)
    else:
        with contextlib.closing(open_postgresql(place)) as database:
            database.migrate(vault)


def move(
    source: Path, target: PostgresqlConfig, key: str, earlier: str | None, mark: Callable[[], str]
) -> None:
    """See `moving.move`."""
    with contextlib.closing(open_postgresql(target)) as database:
        from besgate.store import moving

        moving.move(source, database, key, earlier, mark)
