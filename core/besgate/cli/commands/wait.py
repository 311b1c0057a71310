"""`besgate wait` and `besgate watch`. Both follow the event stream."""

import json
import math
import sys
import time

import click

from besgate.cli.outcomes import TIMED_OUT, ExitsWithJobsCode, exit_code, tell_failed_members
from besgate.cli.output import change_of, json_option, plain, print_jobs
from besgate.cli.parameters import Amount, JobId
from besgate.cli.progress import status_line, sweep_bars
from besgate.client import Client
from besgate.client.look_up import IDS_IN_A_URL, get_all
from besgate.model import Event, codec
from besgate.model.codec import Unit

_timeout_option = click.option(
    "--timeout", type=Amount(Unit.SECONDS), help="Give up after this long, with exit code 124."
)


@click.command("wait", cls=ExitsWithJobsCode)
@click.argument("ids", metavar="ID...", nargs=-1, required=True, type=JobId())
@_timeout_option
@json_option
def wait_command(ids: tuple[int, ...], timeout: float | None, as_json: bool) -> None:
    """Wait until jobs have ended.

    The exit code is that of the first job that did not succeed. It is 125 if that job has no exit
    code, or if besgate failed.
    """
    client = Client() if timeout is None else Client(patience=timeout)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    jobs = get_all(client, ids)
    unfinished = list(dict.fromkeys(job.id for job in jobs if not job.state.ended))
    with status_line() as show:
        for first in range(0, len(unfinished), IDS_IN_A_URL):
            some = unfinished[first : first + IDS_IN_A_URL]
            shown_at = -math.inf
            for event in client.watch(*some, timeout=deadline - time.monotonic()):
                if sys.stderr.isatty() and (not some[1:] or time.monotonic() > shown_at + 0.2):
                    show(client.get(event.job))
                    shown_at = time.monotonic()
    latest = {job.id: job for job in get_all(client, unfinished)}
    jobs = [latest.get(job.id, job) for job in jobs]
    print_jobs(jobs, as_json, many=len(ids) > 1)
    for job in jobs:
        if job.state.ended and not as_json:
            tell_failed_members(client, job)
    if not all(job.state.ended for job in jobs):
        raise SystemExit(TIMED_OUT)
    raise SystemExit(next(filter(None, map(exit_code, jobs)), 0))


@click.command("watch")
@click.argument("ids", metavar="[ID]...", nargs=-1, type=JobId())
@click.option("--members", is_flag=True, help="Also print the events of sweeps' members.")
@click.option("--after", type=click.IntRange(min=0), help="Start after the event with this number.")
@_timeout_option
@json_option
def watch_command(
    ids: tuple[int, ...], members: bool, after: int | None, timeout: float | None, as_json: bool
) -> None:
    """Print jobs' changes of state as they happen.

    With IDs, it prints those jobs' events from their start until they have ended. Without, it
    prints those of all your jobs from now on. On a terminal, each sweep that you name has a
    progress bar. With --json, each line is an event.
    """
    client = Client()
    has_bars = sys.stdout.isatty() and not as_json and after is None
    sweeps = [job for job in get_all(client, ids) if job.members] if has_bars else []
    unfinished = set(ids)
    with sweep_bars(sweeps) as (advance, write):
        for event in client.watch(
            *ids, members=members or bool(sweeps), after=after, timeout=timeout
        ):
            advance(event)
            if event.state.ended:
                unfinished.discard(event.job)
            if members or not event.parent or event.job in ids:
                write(json.dumps(codec.dump(event)) if as_json else _line(event))
    if timeout is not None and not all(j.state.ended for j in get_all(client, [*unfinished])):
        raise SystemExit(TIMED_OUT)


def _line(event: Event) -> str:
    return f"{plain(event.at)}  job {event.job}: {change_of(event)}"
