"""Tables for people, and JSON for scripts."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

import click

from besgate.model import Event, JobInfo, codec

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def plain(value: object) -> str:
    """One line that cannot steer the terminal, whoever wrote it."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case datetime():
            return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(value))


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_SIZE_UNITS) - 1)
    return f"{size / 1024**power:.4g} {_SIZE_UNITS[power]}"


def warn(message: str) -> None:
    click.echo(f"besgate: {plain(message)}", err=True)


def warn_of(warnings: Iterable[str]) -> None:
    for warning in warnings:
        warn(f"warning: {warning}")


def print_json(value: object) -> None:
    click.echo(json.dumps(codec.dump(value), indent=2))


def print_fields(fields: Mapping[str, object]) -> None:
    shown = {name: plain(value) for name, value in fields.items() if plain(value)}
    width = max(map(len, shown)) + 2
    click.echo("\n".join(f"{name:{width}}{value}" for name, value in shown.items()))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    # In a pipe, a row must stay one line.
    Console(width=None if sys.stdout.isatty() else 100_000).print(table)


def state_of(job: JobInfo) -> str:
    detail = "cancelling" if job.cancel_requested and not job.state.ended else job.substate
    return f"{job.state} ({detail})" if detail else job.state


def change_of(event: Event) -> str:
    state = f"{event.state} ({event.substate})" if event.substate else event.state
    return plain(", ".join(filter(None, (state, event.reason))))


def members_of(job: JobInfo) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in (job.members or {}).items() if count)


def run_time(job: JobInfo) -> str | None:
    if job.started_at is None:
        return None
    elapsed = (job.ended_at or datetime.now(UTC)) - job.started_at
    return codec.format_duration(max(elapsed.total_seconds(), 0))


def summary(job: JobInfo) -> str:
    members = None if job.reason and job.state.ended else members_of(job)
    parts = (f"job {job.id}: {state_of(job)}", run_time(job), members, job.reason)
    return plain(", ".join(filter(None, parts)))


def print_jobs(jobs: Sequence[JobInfo], as_json: bool, *, many: bool) -> None:
    """In JSON, one job that was asked for is an object, and `many` are a list."""
    if not as_json:
        click.echo("".join(f"{summary(job)}\n" for job in jobs), nl=False)
    elif many or jobs:
        print_json(jobs if many else jobs[0])
