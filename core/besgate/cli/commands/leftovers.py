"""`besgate leftovers`."""

import click

from besgate.cli.output import format_size, json_option, print_json, print_table, warn
from besgate.cli.parameters import JobId
from besgate.client import Client


@click.command("leftovers")
@click.argument("ids", metavar="[ID]...", nargs=-1, type=JobId())
@click.option("--remove", is_flag=True, help="Remove those of the named jobs, or with --all, all.")
@click.option("-a", "--all", "everything", is_flag=True, help="With --remove: all that are listed.")
@click.option("--all-users", is_flag=True, help="Everyone's. This is for administrators.")
@json_option
def leftovers_command(
    ids: tuple[int, ...], remove: bool, everything: bool, all_users: bool, as_json: bool
) -> None:
    """List or remove what expired jobs have left.

    That is what a job made and did not deliver. `besgate files fetch PATH` gets it.
    """
    if remove and bool(ids) == everything:
        raise click.UsageError("--remove needs either the jobs' ids or --all")
    client, named = Client(), set(ids)
    found = [each for each in client.leftovers(all_users=all_users) if not ids or each.id in named]
    problems = [f"there are no leftovers of job {n}" for n in sorted(named - {f.id for f in found})]
    if remove:
        results = client.remove_leftovers(each.id for each in found)
        problems += [result.error.detail for result in results if result.error]
        found = [each for each, result in zip(found, results, strict=True) if not result.error]
    if as_json:
        print_json(found)
    else:
        if found:
            print_table(
                ("ID", "NAME", "OWNER", "ENDED", "SIZE", "PATH"),
                (
                    (f.id, f.name, f.owner, f.ended_at, f.size and format_size(f.size), f.path)
                    for f in found
                ),
            )
        total = format_size(sum(each.size or 0 for each in found))
        click.echo(f"{'removed' if remove else 'in all'}: {total}, of {len(found):,} jobs")
    for problem in problems:
        warn(problem)
    raise SystemExit(1 if problems else 0)
