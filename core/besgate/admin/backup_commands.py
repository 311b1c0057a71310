"""`besgate backup` and `besgate restore`."""

from pathlib import Path
from typing import IO

import click

from besgate.admin.commands import names_a_state
from besgate.cli.output import warn


@click.command()
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@names_a_state
def backup(file: Path, config: Path | None, state: Path | None) -> None:
    """Copy the service's database to a new FILE. The service may be running."""
    from besgate.admin.backups import back_up
    from besgate.admin.state import find_state

    back_up(found := find_state(config, state), file.absolute(), warn)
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
    from besgate.admin import backups
    from besgate.admin.state import find_state

    report = backups.restore(find_state(config, state), file, logs, first_id, no_hold, warn)
    click.echo("\n".join(report))
