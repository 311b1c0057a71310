"""`besgate files`: a user's files on the cluster, without a job."""

import posixpath
from pathlib import Path, PurePosixPath

import click

from besgate.cli.copying import (
    by_name,
    for_each,
    force_option,
    local_directory_option,
    print_copied,
)
from besgate.cli.output import format_size, json_option, print_json, print_table
from besgate.cli.parameters import user_option
from besgate.cli.progress import progress_bars
from besgate.client import Client
from besgate.client.transfers import from_home, last_part, put
from besgate.model import FileError, UnknownFile


@click.group("files")
def files_command() -> None:
    """Work with your files on the cluster, without a job. A relative path there starts at home."""


@files_command.command("ls")
@click.argument("path", default=".")
@click.option("-a", "--all", "everything", is_flag=True, help="Also list hidden files.")
@user_option
@json_option
def ls_command(path: str, everything: bool, user: str | None, as_json: bool) -> None:
    """List a directory. With --json, hidden files are always listed."""
    directory = Client().user_files(user=user).list(path)
    if as_json:
        print_json(directory)
        return
    rows = (
        (e.mode, format_size(e.size), e.modified, f"{e.name} -> {e.target}" if e.target else e.name)
        for e in directory.entries
        if everything or not e.name.startswith(".") or e.name == PurePosixPath(path).name
    )
    print_table(("MODE", "SIZE", "MODIFIED", "NAME"), rows)


@files_command.command("mkdir")
@click.argument("paths", nargs=-1, required=True)
@user_option
def mkdir_command(paths: tuple[str, ...], user: str | None) -> None:
    """Make directories, and any missing parents."""
    for_each(paths, Client().user_files(user=user).mkdir)


@files_command.command("put")
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True))
@click.option("--to", metavar="DIRECTORY", default=".", help="Where to put them. Default: home.")
@force_option
@user_option
@json_option
def put_command(
    paths: tuple[str, ...], to: str, force: bool, user: str | None, as_json: bool
) -> None:
    """Send files and directories. Those that have not changed are skipped."""
    files, sent = Client().user_files(user=user), list[str]()
    named = by_name(paths, lambda path: last_part(Path(path)))
    wanted = {from_home(posixpath.join(to or ".", n)): Path(path) for n, path in named.items()}
    with progress_bars() as progress:

        def send(*names: str) -> None:
            sent.extend(put(files._remote, {n: wanted[n] for n in names}, force, progress))

        try:
            send(*wanted)
        except (UnknownFile, FileError):  # so that one that fails does not stop the rest
            for_each(wanted, send)
    print_copied("sent", sent, as_json)


@files_command.command("fetch")
@click.argument("paths", nargs=-1, required=True)
@local_directory_option
@force_option
@user_option
@json_option
def fetch_command(
    paths: tuple[str, ...], to: Path, force: bool, user: str | None, as_json: bool
) -> None:
    """Fetch files and directories. Those that have not changed are skipped."""
    files, got = Client().user_files(user=user), list[Path]()
    named = by_name(paths, lambda path: PurePosixPath(from_home(path)).name)
    with progress_bars() as progress:

        def get(name: str) -> None:
            got.extend(files.fetch(named[name], to / name, force=force, progress=progress))

        for_each(named, get)
    print_copied("got", got, as_json)


@files_command.command("rm")
@click.argument("paths", nargs=-1, required=True)
@click.option("-r", "--recursive", is_flag=True, help="Also remove directories that are not empty.")
@user_option
def rm_command(paths: tuple[str, ...], recursive: bool, user: str | None) -> None:
    """Remove files, links and empty directories."""
    files = Client().user_files(user=user)
    for_each(paths, lambda path: files.remove(path, recursive=recursive))
