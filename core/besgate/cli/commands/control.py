"""The commands that do something to jobs: to those named, or to all that filters match."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

import click

from besgate.cli.filter_flags import Terms, pairs, selects_jobs, where_option
from besgate.cli.job_flags import resource_options, resources_from
from besgate.cli.output import (
    json_option,
    members_of,
    plain,
    print_jobs,
    print_json,
    state_of,
    warn,
)
from besgate.cli.parameters import JobId, Moment
from besgate.client import Client
from besgate.model import Action, Change, JobInfo, Result, State

_CANCEL_SECONDS = 5.0
_MAX_SHOWN = 20
_MAX_IDS = 50_000
_DESTRUCTIVE = (Action.CANCEL, Action.PURGE, Action.REQUEUE)


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        json_option,
        click.option("-y", "--yes", is_flag=True, help="Do not ask, even on a terminal."),
        click.option(
            "--dry-run", is_flag=True, help="Only show the jobs that it would be done to."
        ),
        click.option(
            "--all-users",
            is_flag=True,
            help="For an administrator: filters also match other users' jobs.",
        ),
        click.argument("ids", metavar="[ID]...", nargs=-1, type=JobId()),
    ):
        command = option(command)
    return command


def _control(action: Action, terms: Terms, change: Change | None, flags: Mapping[str, Any]) -> None:
    """If one job is refused, the action is still done to the others."""
    ids, as_json, dry_run = flags["ids"], flags["as_json"], flags["dry_run"]
    if bool(ids) == bool(terms):
        raise click.UsageError("name jobs by their ids, or else choose them with filters")
    client = Client()
    control = partial(client.control, action, change=change, all_users=flags["all_users"])
    destroys = action in _DESTRUCTIVE or (change and change.termination_time)
    asks = terms and destroys and not (dry_run or flags["yes"]) and _is_on_terminal()
    if asks and (shown := _accepted(control(terms, dry_run=True))):
        _list(client, shown, err=True)
        if not click.confirm(f"{action} {_count(shown)}?", err=True):
            raise SystemExit(1)
        # Time has passed: none that was not shown, and none that has stopped matching.
        agreed = sorted({*shown} & {*_accepted(control(terms, dry_run=True))})
        batches = (agreed[start : start + _MAX_IDS] for start in range(0, len(agreed), _MAX_IDS))
        results = [result for batch in batches for result in control(batch)]
    else:
        results = control(ids or terms, dry_run=bool(dry_run or asks))
    problems = [result.error.detail for result in results if result.error]
    done = _accepted(results)
    if dry_run or terms or action is Action.PURGE or len(ids) > _MAX_SHOWN:
        if as_json:
            print_json(results)
        elif dry_run:
            _list(client, done, err=False)
            click.echo(f"{action}: would be done for {_count(done)}")
        else:
            click.echo(f"{action}: done for {len(done):,} of {len(results):,} jobs")
    else:
        deadline = time.monotonic() + (_CANCEL_SECONDS if action is Action.CANCEL else 0)
        jobs = [client.get(job_id, wait=deadline - time.monotonic()) for job_id in done]
        missed = _missed(jobs) if action is Action.CANCEL else {}
        print_jobs([job for job in jobs if job.id not in missed], as_json, many=len(ids) > 1)
        problems += missed.values()
    for problem in problems:
        warn(problem)
    raise SystemExit(1 if problems else 0)


def _is_on_terminal() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))


def _accepted(results: Sequence[Result]) -> list[int]:
    return [result.id for result in results if result.id and not result.error]


def _count(ids: Sequence[int]) -> str:
    return f"{len(ids):,} job{'' if len(ids) == 1 else 's'}"


def _list(client: Client, ids: Sequence[int], *, err: bool) -> None:
    for job in map(client.get, ids[:_MAX_SHOWN]):
        facts = (f"job {job.id} of {job.owner}: {state_of(job)}", job.name, members_of(job))
        click.echo(plain(", ".join(filter(None, facts))), err=err)
    if more := ids[_MAX_SHOWN:]:
        click.echo(f"and {len(more):,} more, up to job {max(more)}", err=err)


def _missed(jobs: list[JobInfo]) -> Mapping[int, str]:
    """A message for each job that ended by itself before the cancel reached it."""
    return {
        job.id: f"job {job.id} cannot be cancelled: it is already {job.state}"
        for job in jobs
        if job.state in (State.FINISHED, State.FAILED)
    }


def _simple(action: Action, summary: str) -> click.Command:
    @click.command(action.value, help=f"{summary}\n\nGive their ids, or filters that choose them.")
    @selects_jobs
    @_shared_options
    def command(terms: Terms, **flags: Any) -> None:
        _control(action, terms, None, flags)

    return command


cancel_command = _simple(Action.CANCEL, "Cancel jobs.")
hold_command = _simple(Action.HOLD, "Keep jobs from starting.")
release_command = _simple(Action.RELEASE, "Release jobs that are held.")
suspend_command = _simple(Action.SUSPEND, "Pause running jobs, until they are resumed.")
resume_command = _simple(Action.RESUME, "Resume jobs that are suspended.")
purge_command = _simple(Action.PURGE, "Remove jobs that have ended, with their directories.")


@click.command("requeue")
@where_option
@click.option("--elsewhere", is_flag=True, help="Avoid the nodes that the job runs on now.")
@resource_options
@_shared_options
def requeue_command(where: tuple[str, ...], elsewhere: bool, **flags: Any) -> None:
    """Stop jobs and queue them again.

    Give their ids, or choose them with --where. The resource flags change what they ask for.
    """
    change = Change(resources=resources_from(flags), elsewhere=elsewhere)
    _control(Action.REQUEUE, pairs(where), change, flags)


@click.command("modify")
@where_option
@click.option(
    "--termination-time", type=Moment(), help="When to remove the job: a date, or a time from now."
)
@resource_options
@_shared_options
def modify_command(where: tuple[str, ...], termination_time: datetime | None, **flags: Any) -> None:
    """Change jobs' resources, or when they are removed.

    Give their ids, or choose them with --where. Once a job runs, the wall time is the only resource
    that can change.
    """
    change = Change(resources=resources_from(flags), termination_time=termination_time)
    _control(Action.MODIFY, pairs(where), change, flags)
