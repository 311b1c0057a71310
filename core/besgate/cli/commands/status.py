"""`besgate status`, `list` and `logs`."""

import functools
import itertools
from collections.abc import Callable

import click

from besgate.cli import job_output
from besgate.cli.commands.cluster import print_service
from besgate.cli.filter_flags import Terms, selects_jobs
from besgate.cli.outcomes import failed_members
from besgate.cli.output import (
    change_of,
    format_size,
    json_option,
    members_of,
    plain,
    print_fields,
    print_jobs,
    print_json,
    print_table,
    run_time,
    state_of,
    summary,
    warn,
)
from besgate.cli.parameters import JobId
from besgate.client import Client
from besgate.client.look_up import get_all
from besgate.model import JobInfo, Outcome, ServiceInfo, State, Usage
from besgate.model.codec import format_duration


@click.command("status")
@click.argument("ids", metavar="[ID]...", nargs=-1, type=JobId())
@json_option
def status_command(ids: tuple[int, ...], as_json: bool) -> None:
    """Show jobs in detail, or with no ID the service.

    For a job, that includes why it waits and its history.
    """
    client = Client()
    if not ids:
        return print_service(client, client.info(), as_json)
    jobs = get_all(client, ids)
    if as_json:
        return print_jobs(jobs, as_json, many=len(ids) > 1)
    info = functools.cache(client.info)
    for index, job in enumerate(jobs):
        click.echo("\n" if index else "", nl=False)
        usage = job.usage or Usage()
        print_fields(
            {
                "id": job.id,
                "name": job.name,
                "state": state_of(job),
                "outcome": job.outcome,
                "exit code": job.exit_code,
                "reason": job.reason,
                "members": members_of(job),
                "failed members": failed_members(client, job),
                "member of": job.parent,
                "owner": job.owner,
                "project": job.project,
                "backend": job.backend,
                "native id": job.native_id,
                "queue": job.queue,
                "hosts": ", ".join(job.hosts),
                "cpu time": usage.cpu_time and format_duration(usage.cpu_time),
                "max memory": usage.max_memory and format_size(usage.max_memory),
                "directory": job.directory,
                "labels": ", ".join(f"{name}={value}" for name, value in job.labels.items()),
                "created": job.created_at,
                "started": job.started_at,
                "ended": job.ended_at,
                "expires": _expiry(info, job),
            }
        )
        if job.notices:
            click.echo("\n  ".join(["notices", *map(plain, job.notices)]))
        click.echo("history")
        for event in client.events(job.id):
            click.echo(f"  {plain(event.at)}  {change_of(event)}")
    return None


def _expiry(info: Callable[[], ServiceInfo], job: JobInfo) -> str:
    """When it goes, and what of it."""
    if job.parent:
        return "with its sweep"
    when = plain(job.expires_at) or f"{format_duration(info().keep_for or 0)} after its end"
    if job.linked_by:
        when = f"once job {job.linked_by}, which links to it, has ended"
    if job.removes_results:
        return f"{when}: its record goes, and its own directory with all its results and output"
    return f"{when}: its record and inputs go; what it made and did not deliver stays"


@click.command("list")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=1),
    default=50,
    help="Show at most so many jobs. By default, 50.",
)
@click.option("-a", "--all", "everything", is_flag=True, help="Show every job, however many.")
@selects_jobs
@json_option
def list_command(limit: int, everything: bool, terms: Terms, as_json: bool) -> None:
    """List your jobs, newest first.

    A job must match every filter. Repeat a flag to accept any of several values.
    """
    every_job = Client().jobs(terms)
    jobs = list(itertools.islice(every_job, None if everything else limit))
    if as_json:
        print_json(jobs)
    else:
        print_table(
            ("ID", "NAME", "OWNER", "STATE", "OUTCOME", "EXIT", "CREATED", "TIME"),
            (
                (
                    j.id,
                    j.name,
                    j.owner,
                    state_of(j),
                    j.outcome,
                    j.exit_code,
                    j.created_at,
                    run_time(j),
                )
                for j in jobs
            ),
        )
    if next(every_job, None):
        warn(f"these are the newest {limit}; --all shows the rest")
    if not as_json and "failed" in map(
        str.lower, terms.get("state", []) + terms.get("outcome", [])
    ):
        warn("a job that exits with an error is Finished; `--outcome unsuccessful` lists those too")


@click.command("logs")
@click.argument("job_id", metavar="ID", type=JobId())
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job has ended.")
@json_option
def logs_command(job_id: int, follow: bool, as_json: bool) -> None:
    """Print a job's output.

    Its standard error goes to standard error. A sweep's output is printed member by member. For
    a job that has not run, it says why. With --json, each line is an object with `stream` and
    `text`.
    """
    sink = job_output.as_json_lines() if as_json else job_output.to_own_streams
    job = job_output.copy_output(Client(), job_id, sink, follow=follow)
    if job.outcome == Outcome.START_FAILURE or not (job.started_at or job.state is State.FINISHED):
        warn(summary(job))
