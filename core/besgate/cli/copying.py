"""What the commands that send and fetch files share, for a job's files and for a user's own."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import click

from besgate.cli.output import print_json, warn
from besgate.client.transfers import with_home
from besgate.model import FileError, UnknownFile

T = TypeVar("T")

local_directory_option = click.option(
    "--to",
    type=click.Path(file_okay=False),
    callback=lambda _, __, text: with_home(text),
    default=".",
    help="The directory to put them in. By default, the current one.",
)
force_option = click.option("--force", is_flag=True, help="Also replace files that are newer.")


def by_name(paths: Iterable[T], name_of: Callable[[T], str]) -> dict[str, T]:
    """Each path by the name that its copy gets. Two with one name are a mistake."""
    named: dict[str, T] = {}
    for path in paths:
        if named.setdefault(name := name_of(path), path) != path:
            raise click.UsageError(f"{named[name]} and {path} would both be named {name}")
    return named


def for_each(paths: Iterable[T], act: Callable[[T], None]) -> None:
    """One that fails does not stop the rest, and the command then exits with 1."""
    failed = False
    for path in paths:
        try:
            act(path)
        except (UnknownFile, FileError) as error:
            warn(str(error))
            failed = True
    if failed:
        raise SystemExit(1)


def print_copied(verb: str, files: Sequence[str | Path], as_json: bool) -> None:
    if as_json:
        print_json(files)
    elif files:
        warn(f"{verb} {len(files):,} file{'' if len(files) == 1 else 's'}")
    else:
        warn("nothing had changed")
