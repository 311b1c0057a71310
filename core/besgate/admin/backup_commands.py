"""`besgate backup` and `besgate restore`."""

import os
import pwd
from pathlib import Path
from typing import IO

import click

from besgate.admin.commands import names_a_state
from besgate.cli.output import warn
from besgate.model import ConfigError


@click.command()
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@names_a_state
def backup(file: Path, config: Path | None, state: Path | None) -> None:
    """Copy the service's database to a new FILE. The service may be running."""
    from besgate.admin.state import become_owner_of, find_state, require_state
    from besgate.state.backups import back_up

    found, target = find_state(config, state), file.absolute()
    if found.postgresql:
        raise ConfigError("back PostgreSQL up with its own tools, such as pg_dump")
    is_anothers = become_owner_of(found.state)
    require_state(found)
    if is_anothers and not os.access(target.parent, os.W_OK | os.X_OK):
        account = pwd.getpwuid(os.geteuid()).pw_name
        raise ConfigError(
            f"a backup is written as the service's account, {account}, which cannot write in "
            f"{target.parent}; name a directory that belongs to {account}"
        )
    back_up(found, target, warn)
    click.echo(f"Backed up the state in {found.state} to {file}")


@click.command()
@click.argument("file", type=click.File("rb"), required=False)
@click.option(
    "--audit-log",
    "logs",
    type=click.File("rb"),
    multiple=True,
    help="One that goes on after the backup, besides those in the state directory.",
)
@click.option("--no-hold", is_flag=True, help="Let the jobs that show no trace of a run go on.")
@click.option(
    "--first-id",
    type=click.IntRange(1, 2**52),
    help="For new jobs, if you know that none has had it. By default it is taken from the clock.",
)
@names_a_state
def restore(
    file: IO[bytes] | None,
    logs: tuple[IO[bytes], ...],
    no_hold: bool,
    first_id: int | None,
    config: Path | None,
    state: Path | None,
) -> None:
    """Go on from a backup, so that no id is used again and no job runs again.

    The service must be stopped. Without FILE, this works on a database that you have put back by
    other means, such as PostgreSQL's tools or a snapshot of the disk.
    """
    from besgate.admin.state import become_owner_of, find_state, require_state
    from besgate.state import backups

    found = find_state(config, state)
    if file and found.postgresql:
        raise ConfigError("restore PostgreSQL with its own tools, and then run this with no FILE")
    become_owner_of(found.state)
    if not file:
        require_state(found)
    report = backups.restore(found, file, logs, first_id, no_hold, warn)
    click.echo("\n".join(report))
