"""Passing on how a job ended: its exit code, and which of a sweep's members did not succeed."""

import contextlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

import click

from besgate.cli.output import warn
from besgate.client import Client
from besgate.model import BesgateError, JobInfo, Outcome, UnsupportedFeature

OWN_FAILURE = 125
"""besgate failed, or the job has no code to give."""

TIMED_OUT = 124

_MAX_NAMED = 10


def exit_code(job: JobInfo) -> int:
    undelivered = job.outcome == Outcome.STAGING and not job.exit_code
    return OWN_FAILURE if job.exit_code is None or undelivered else job.exit_code


class ExitsWithJobsCode(click.Command):
    """Keeps one exit code for all of its own failures, so that every other is the job's."""

    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        with _own_failures():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _own_failures():
            return super().invoke(ctx)


@contextlib.contextmanager
def _own_failures() -> Iterator[None]:
    try:
        yield
    except click.ClickException as error:
        error.show()
        raise SystemExit(OWN_FAILURE) from None
    except BrokenPipeError:
        raise  # click ends quietly when the reader has left
    except (BesgateError, OSError) as error:
        warn(str(error))
        raise SystemExit(OWN_FAILURE) from None


def failed_members(client: Client, job: JobInfo) -> str:
    """Empty if there are none."""
    if not job.members or job.outcome == Outcome.SUCCEEDED:
        return ""
    failed = []
    with contextlib.suppress(UnsupportedFeature):  # a site can disable a term
        every = client.jobs({"parent": str(job.id), "outcome": "unsuccessful"})
        failed = list(islice(every, _MAX_NAMED + 1))
    named = ", ".join(map(_ending, reversed(failed[:_MAX_NAMED])))
    if len(failed) > _MAX_NAMED:
        return f"{named}, and more: `besgate list --parent {job.id} --outcome unsuccessful`"
    return named


def tell_failed_members(client: Client, job: JobInfo) -> None:
    if named := failed_members(client, job):
        warn(f"job {job.id}: failed members: {named}")


def _ending(member: JobInfo) -> str:
    exited = member.outcome == Outcome.EXIT_NONZERO
    return f"{member.id} ({f'exit code {member.exit_code}' if exited else member.outcome})"
