"""The version of the stored format, and bringing a database up to today's."""

from pathlib import Path

from sqlalchemy import Connection

from besgate.model import ConfigError
from besgate.store.vault import Vault

_MIGRATIONS = Path(__file__).with_name("migrations")


def is_newest(version: str, place: object) -> bool:
    """Whether a format is today's. Refuses a newer one."""
    known = sorted(script.stem for script in (_MIGRATIONS / "versions").glob("[0-9]*.py"))
    if version not in known:
        raise ConfigError(
            f"{place} was written by a newer version of besgate (format {version}; this one reads "
            f"up to {known[-1]}). It has been left as it is: upgrade besgate to use it"
        )
    return version == known[-1]


def upgrade(write: Connection, vault: Vault | None = None) -> None:
    """Create the tables, or bring them up to date."""
    # Alembic takes longer to import than the rest of a start-up does.
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    config.attributes.update(connection=write, vault=vault)
    command.upgrade(config, "head")
