"""`besgate submit` and `besgate run`."""

import contextlib
import signal
from functools import cache, partial

import attrs
import click

from besgate.cli import job_output, shell, warnings
from besgate.cli.in_and_out import InAndOut, transfer_options
from besgate.cli.job_command import DescribesJob
from besgate.cli.origin import JobOrigin
from besgate.cli.outcomes import OWN_FAILURE, ExitsWithJobsCode, exit_code, tell_failed_members
from besgate.cli.output import json_option, print_json, summary, warn, warn_of
from besgate.cli.private_service import default_driver, private_service
from besgate.cli.submissions import SubmitFeedback
from besgate.client import Client, settings
from besgate.model import (
    FileError,
    Job,
    JobInfo,
    Result,
    ServiceUnavailable,
    Staging,
    State,
    UnsupportedFeature,
    WrongState,
)
from besgate.model.status import refusal_of

_CANCEL_SECONDS = 30


class _Run(ExitsWithJobsCode, DescribesJob):
    pass


class _Submit(DescribesJob):
    takes_many = True


@click.command("submit", cls=_Submit)
@click.option(
    "--key",
    help="An idempotency key. Repeating the command with it submits nothing new, and finishes "
    "an upload that was cut short.",
)
@transfer_options
@json_option
def submit_command(
    job: Job | bytes,
    more: list[tuple[Job | bytes, JobOrigin]],
    origin: JobOrigin,
    key: str | None,
    inputs: tuple[str | Staging, ...],
    outputs: tuple[str, ...],
    as_json: bool,
) -> None:
    """Submit a job, and print its id.

    FILE is a batch script, JSDL or JSON, and `-` reads it from standard input. Flags override a
    script's directives.

    On the cluster itself, a script or a command runs in the current directory, with your shell's
    surroundings. From anywhere else, or with --in, --link or --out, it runs in a new directory;
    --chdir or a directive names another.

    It waits up to 5 seconds for the scheduler's answer. If that is a refusal, it prints the
    scheduler's words in place of an id, and exits with 1.

    Several files go together. Each gets a line of output: its id, or `-` if it was refused.
    """
    if more and (inputs or outputs):
        raise click.UsageError("--in, --link and --out are for one job")
    if (in_and_out := InAndOut.plan(job, inputs, outputs)).downloads:
        raise click.UsageError("submit does not wait, so --out needs a URI; or use `besgate fetch`")
    client, in_and_out = Client(), in_and_out.with_digest() if key else in_and_out
    on_cluster = cache(partial(shell.is_on_cluster, client))
    placed = origin.applied_to(in_and_out.job, on_cluster, moves_files=bool(inputs or outputs))
    if more:
        others = [its_origin.applied_to(each, on_cluster) for each, its_origin in more]
        return _submit_all(client, [placed, *others], key, as_json)
    if not origin.is_document:
        warn_of(warnings.unsent_files(placed, in_and_out))
    submitted = client.submit(placed, key=key)
    (feedback := SubmitFeedback(client)).note(submitted)
    start = not (isinstance(job, Job) and job.await_uploads)
    in_and_out.send(client, submitted, start=start, has_key=bool(key))
    try:
        feedback.await_scheduler([submitted.id])
    finally:  # after Ctrl-C too, as the job goes on
        if as_json:
            print_json(feedback.jobs[submitted.id])
        elif not feedback.is_wholly_refused(submitted.id):
            click.echo(submitted.id)
    if refusal := feedback.refusal(submitted.id):
        warn(refusal)
        raise SystemExit(1)
    return None


def _submit_all(client: Client, jobs: list[Job | bytes], key: str | None, as_json: bool) -> None:
    results, feedback = client.submit_all(jobs, key=key), SubmitFeedback(client)
    try:
        feedback.await_scheduler([result.id for result in results if result.id])
        results = [_with_refusal(result, feedback) for result in results]
    finally:
        if as_json:
            print_json(results)
        else:
            for result in results:
                goes_on = result.id and not feedback.is_wholly_refused(result.id)
                click.echo(result.id if goes_on else "-")
    for number, result in enumerate(results, start=1):
        if result.error:
            warn(f"file {number}: {result.error.detail}")
    raise SystemExit(any(result.error for result in results))


def _with_refusal(result: Result, feedback: SubmitFeedback) -> Result:
    refusal = feedback.refusal(result.id) if result.id else None
    return Result(result.id, refusal_of(UnsupportedFeature(refusal))) if refusal else result


@click.command("run", cls=_Run)
@click.option(
    "--backend", help="The backend to run on. With no service, the driver to start one with."
)
@transfer_options
def run_command(
    job: Job | bytes,
    origin: JobOrigin,
    backend: str | None,
    inputs: tuple[str | Staging, ...],
    outputs: tuple[str, ...],
) -> None:
    """Run a job, print its output, and exit with its code.

    FILE is a batch script, JSDL or JSON, and `-` reads it from standard input. The job itself does
    not get this command's standard input. Ctrl-C cancels the job.

    If you have configured no service, this uses one that runs on this machine, or else starts a
    private one for this job.

    On the cluster itself, a script or a command runs in the current directory, with your shell's
    surroundings. From anywhere else, or with --in, --link or --out, it runs in a new directory;
    --chdir or a directive names another.

    The exit code 125 means that besgate failed, or that the job ended with no code of its own.
    """
    for name in ("SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    in_and_out = InAndOut.plan(job, inputs, outputs)
    job = in_and_out.job
    with contextlib.ExitStack() as stack:
        if client := Client() if settings.configured() else _service_here():
            where, private = client.url, None
            if backend and not isinstance(job, Job):
                raise click.UsageError("flags cannot change a JSDL file: put backend in it")
        else:
            if not backend:
                settings.refuse_if_site_is_down("To run without it, give --backend")
            driver = backend or default_driver(job)
            client, private = stack.enter_context(private_service(driver))
            where = "a private service"
        if isinstance(job, Job):
            job = attrs.evolve(job, backend=backend or job.backend)
        on_cluster = partial(shell.is_on_cluster, client)
        job = origin.applied_to(job, on_cluster, moves_files=bool(inputs or outputs))
        if not origin.is_document:
            warn_of(warnings.unsent_files(job, in_and_out))
        submitted = client.submit(job)
        directory = f"in {submitted.directory}, " if submitted.directory else ""
        warn(f"job {submitted.id} runs {directory}on backend {submitted.backend} of {where}")
        (feedback := SubmitFeedback(client)).note(submitted)
        in_and_out.send(client, submitted)
        feedback.note(ended := _follow(client, submitted.id, feedback))
        if ended.state is not State.FINISHED or ended.exit_code is None:
            warn(summary(ended))
        if ended.members and (refusal := feedback.refusal(ended.id)):
            warn(refusal)
        tell_failed_members(client, ended)
        whole = in_and_out.bring_back(client, ended)
        if private and ended.directory.startswith(f"{private}/"):
            in_and_out.drop_copies(client, ended)
    raise SystemExit(exit_code(ended) or (0 if whole else OWN_FAILURE))


def _service_here() -> Client | None:
    """A service that the user chose must answer. One that is merely on this machine need not."""
    for address in filter(None, (settings.own_service(), settings.site_service())):
        client = Client(address.url, address.token)
        with contextlib.suppress(ServiceUnavailable):
            client.info()
            return client
    return None


def _follow(client: Client, job_id: int, feedback: SubmitFeedback) -> JobInfo:
    try:
        feedback.await_scheduler([job_id])
        try:
            return job_output.copy_output(client, job_id, job_output.to_own_streams, follow=True)
        except FileError as error:  # the job runs all the same
            warn(f"no output can be shown: {error}")
            return client.wait(job_id)
    except (KeyboardInterrupt, BrokenPipeError):
        with contextlib.suppress(WrongState):
            client.cancel(job_id)
        warn(summary(client.get(job_id, wait=_CANCEL_SECONDS)))
        raise
