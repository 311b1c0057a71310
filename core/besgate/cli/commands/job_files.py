"""`besgate put`, `fetch`, `ls` and `start`: the files in a job's working directory."""

from itertools import product
from pathlib import Path, PurePosixPath

import click

from besgate.cli.copying import force_option, local_directory_option, print_copied
from besgate.cli.in_and_out import by_name_in_job, sources
from besgate.cli.output import format_size, json_option, print_json, print_table, warn
from besgate.cli.parameters import JobId
from besgate.cli.progress import progress_bars
from besgate.client import Client, transfers
from besgate.model import FileError, UnknownFile


@click.command("put")
@click.argument("job_id", metavar="ID", type=JobId())
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--to",
    metavar="DIRECTORY",
    default=".",
    help="Where to put them, relative to the job's working directory.",
)
@click.option("--start", is_flag=True, help="Then start a job that awaits its uploads.")
@force_option
@json_option
def put_command(
    job_id: int, paths: tuple[Path, ...], to: str, start: bool, force: bool, as_json: bool
) -> None:
    """Send files and directories to a job. Those that have not changed are skipped."""
    client = Client()
    wanted = {str(PurePosixPath(to, name)): path for name, path in by_name_in_job(paths).items()}
    with progress_bars() as progress:
        sent = transfers.put(client._remote(job_id), wanted, force, progress)
    print_copied("sent", sent, as_json)
    if start:
        client.start(job_id)


@click.command("fetch")
@click.argument("job_id", metavar="ID", type=JobId())
@click.argument("paths", nargs=-1)
@local_directory_option
@force_option
@json_option
def fetch_command(
    job_id: int, paths: tuple[str, ...], to: Path, force: bool, as_json: bool
) -> None:
    """Fetch a job's files and directories, by default all of them.

    Those that have not changed are skipped. Each member of a sweep gets a directory, named by its
    values.
    """
    client, got, problems = Client(), [], []
    with progress_bars() as progress:
        for (source, folder), path in product(sources(client, client.get(job_id)), paths or (".",)):
            try:
                got += client.fetch(
                    source, path, to / folder / path, force=force, progress=progress
                )
            except (UnknownFile, FileError) as error:
                problems.append(str(error) if source == job_id else f"job {source}: {error}")
    for problem in problems:
        warn(problem)
    if problems:
        raise SystemExit(1)
    print_copied("got", got, as_json)


@click.command("ls")
@click.argument("job_id", metavar="ID", type=JobId())
@click.argument("path", default=".")
@json_option
def ls_command(job_id: int, path: str, as_json: bool) -> None:
    """List the files in a job's working directory."""
    job = (client := Client()).get(job_id)
    files = client.files(job_id, path)
    if (members := job.member_ids) and sources(client, job)[0][0] != job_id:
        warn(f"these are the sweep's uploads; its members are jobs {members[0]} to {members[-1]}")
    if as_json:
        print_json(files)
        return
    rows = ((format_size(file.size), file.modified, file.path) for file in files)
    print_table(("SIZE", "MODIFIED", "FILE"), rows)


@click.command("start")
@click.argument("job_id", metavar="ID", type=JobId())
def start_command(job_id: int) -> None:
    """Start a job that was submitted with --await-uploads."""
    Client().start(job_id)
