"""Tables for people, and JSON for scripts."""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import zip_longest

import click

from besgate.model import Event, JobInfo, codec

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_GAP, _NARROWEST = "  ", 4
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
    """On a terminal, the widest columns are folded to fit. In a pipe, a row stays one line."""
    table = [list(headings), *([plain(cell) for cell in row] for row in rows)]
    widths = [max(map(_width, column), default=0) for column in zip_longest(*table, fillvalue="")]
    if sys.stdout.isatty():
        room = shutil.get_terminal_size().columns - len(_GAP) * (len(widths) - 1)
        while sum(widths) > room and max(widths) > _NARROWEST:
            widths[widths.index(max(widths))] -= 1
    head, *rest = ("\n".join(_lines(row, widths)) for row in table)
    click.echo("\n".join([click.style(head, bold=True), *rest]))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # some characters take two places, and some none

    return cell_len(text)


def _lines(row: Sequence[str], widths: Sequence[int]) -> Iterator[str]:
    for cells in zip_longest(*map(_folded, row, widths), fillvalue=""):
        padded = (cell + " " * (n - _width(cell)) for cell, n in zip(cells, widths, strict=False))
        yield _GAP.join(padded).rstrip()


def _folded(cell: str, width: int) -> Sequence[str]:
    if _width(cell) <= width:
        return (cell,)
    from rich.cells import chop_cells

    return [part for line in textwrap.wrap(cell, width) for part in chop_cells(line, width)]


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
