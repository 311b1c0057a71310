"""`besgate usage` and `besgate report`."""

import csv
import json
import re
import sys
from typing import Literal

import attrs
import click

from besgate.cli.filter_flags import Terms, selects_jobs
from besgate.cli.output import format_size, json_option, plain, print_json, print_table
from besgate.client import Client
from besgate.model import UsageTotal


@click.command("usage")
@click.option(
    "--by",
    type=click.Choice(["owner", "project"]),
    default="owner",
    help="Give one total for each owner (the default), or for each project.",
)
@selects_jobs
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, in seconds and bytes.")
def usage_command(
    by: Literal["owner", "project"], terms: Terms, as_json: bool, as_csv: bool
) -> None:
    """Sum the time and memory that jobs have used."""
    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both")
    totals = Client().usage(terms, by=by)
    if as_json:
        print_json(totals)
    elif as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([by, *list(attrs.fields_dict(UsageTotal))[1:]])
        for name, *sums in map(attrs.astuple, totals):
            writer.writerow([_inert(plain(name)), *(n and round(n, 3) for n in sums)])
    else:
        print_table(
            (by.upper(), "JOBS", "WALL HOURS", "CORE HOURS", "CPU HOURS", "MAX MEMORY"),
            (
                (
                    total.name or "(none)",
                    total.jobs,
                    *map(_hours, (total.wall_time, total.core_time, total.cpu_time)),
                    total.max_memory and format_size(total.max_memory),
                )
                for total in totals
            ),
        )


def _hours(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds / 3600:.2f}"


def _inert(cell: str) -> str:
    """A spreadsheet runs a cell that begins with one of these, and may split it at a separator."""
    return re.sub(r"(^|[,;])(?=[\s\"]*[=+@\uff1d\uff0b\uff20\uff0d-])", r"\1'", cell)


@click.command("report")
@click.argument("term", metavar="TERM[=VALUE]")
@selects_jobs
def report_command(term: str, terms: Terms) -> None:
    """Print a report, one record on each line.

    TERM is usage_record_format, node_status, or one that a plugin adds. The filters choose the
    jobs that it covers.
    """
    name, _, value = term.partition("=")
    for record in Client().report(name, value, where=terms):
        click.echo(plain(record) if isinstance(record, str) else json.dumps(record))
