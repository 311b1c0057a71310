"""The formats of the database. Each is a numbered file of SQL, and together they are the schema."""

import contextlib
import pwd
import re
from pathlib import Path

from besgate.model import ConfigError
from besgate.store.database import Connection, from_json, to_json
from besgate.store.secrets import SecretKey

_SCRIPTS = {path.stem: path for path in sorted(Path(__file__).parent.glob("[0-9]*.sql"))}
# Every release looks for the format in this table, so it keeps the name that it first had.
_VERSION_TABLE = """CREATE TABLE IF NOT EXISTS alembic_version (
    version_num VARCHAR(32) NOT NULL, CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num))"""
VERSION = "SELECT max(version_num) FROM alembic_version"


def is_newest(version: str, place: object) -> bool:
    """Whether a format is today's. Refuses a newer one."""
    if version not in _SCRIPTS:
        raise ConfigError(
            f"{place} was written by a newer version of besgate (format {version}; this one reads "
            f"up to {max(_SCRIPTS)}). It has been left as it is: upgrade besgate to use it"
        )
    return version == max(_SCRIPTS)


def upgrade(write: Connection, secret_key: SecretKey | None = None) -> None:
    """Create the tables, or bring them up to date. A new database needs no key."""
    write.run(_VERSION_TABLE)
    if (stored := write.value(VERSION) or "") and is_newest(stored, "the database"):
        return
    for version in (each for each in _SCRIPTS if each > stored):
        # One by one, as SQLite would commit before a script.
        for statement in re.sub("--.*", "", _SCRIPTS[version].read_text()).split(";")[:-1]:
            write.run(statement)
        if version == "0002" and stored:
            assert secret_key
            _seal_secrets(write, secret_key)
            _bind_accounts(write)
    write.run("DELETE FROM alembic_version")
    write.run("INSERT INTO alembic_version VALUES (?)", max(_SCRIPTS))


def _seal_secrets(write: Connection, secret_key: SecretKey) -> None:
    """The first format had webhooks, and the variables of a submitter's shell, in clear."""
    webhooks = write.read("SELECT key, value FROM plugin_records WHERE plugin = 'notify'")
    write.run_many(
        "UPDATE plugin_records SET value = 'null', sealed = ? WHERE plugin = 'notify' AND key = ?",
        [(secret_key.seal(from_json(value)), key) for key, value in webhooks],
    )
    with_variables = """
        SELECT id, coalesce(parent, id), outcome FROM jobs JOIN descriptions ON job_id = id
        WHERE CAST(description AS TEXT) LIKE '%"default_environment":%' ORDER BY id"""
    done = set()
    for job_id, whose, outcome in write.read(with_variables):
        own = "WHERE job_id = ?"
        description = from_json(write.value(f"SELECT description FROM descriptions {own}", job_id))
        variables = description["job"].pop("default_environment", None)
        if variables and "DefaultEnvironment" in description.get("document", ""):
            del description["document"]
        write.run(f"UPDATE descriptions SET description = ? {own}", to_json(description), job_id)
        if variables and not outcome and whose not in done:
            done.add(whose)
            sealed = secret_key.seal({"default_environment": variables})
            write.insert("surroundings", job_id=whose, sealed=sealed)


def _bind_accounts(write: Connection) -> None:
    """The first format knew accounts by name alone. One that is not found is bound at its next use,
    as the name service may be down."""
    in_use = write.column("SELECT account FROM jobs UNION SELECT account FROM tokens")
    for name in filter(None, in_use):
        with contextlib.suppress(KeyError):
            write.insert("accounts", name=name, uid=pwd.getpwnam(name).pw_uid, since=0)
