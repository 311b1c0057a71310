"""`besgate attach`."""

import io
import sys

import click

from besgate import BesgateError, Client, JobInfo, Outcome, State
from besgate_launch.attach.session import AttachSession, Input, JobOutput, Keyboard

_OWN_FAILURE = 125


class _ExitsWithJobsCode(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.show()
            raise SystemExit(_OWN_FAILURE) from None


@click.command(cls=_ExitsWithJobsCode)
@click.argument("job_id", metavar="ID", type=int)
@click.option("--keep-open", is_flag=True, help="At the end of input, detach and exit with 0.")
@click.option("--no-replay", is_flag=True, help="Leave out what the job has written until now.")
def attach(job_id: int, keep_open: bool, no_replay: bool) -> None:
    """Connect to the standard input and output of an interactive job, and exit with its code.

    The job must have been submitted with `-x interactive.stdin=true`. It gets a pipe, and no
    terminal. Ctrl-D ends its input. Ctrl-C detaches, and leaves it running. The exit code 125 means
    that besgate failed, or that the job ended with no code of its own.
    """
    try:
        client = Client()
        job = _stay(client, job_id, keep_open, no_replay)
    except BrokenPipeError:
        raise  # click ends quietly when the reader has left
    except (BesgateError, OSError) as error:
        _tell(str(error))
        raise SystemExit(_OWN_FAILURE) from None
    if not job.state.ended:
        return
    if job.state is not State.FINISHED:
        _tell(f"job {job_id}: {job.state}, {job.reason or job.outcome}")
    undelivered = job.outcome == Outcome.STAGING and not job.exit_code
    raise SystemExit(_OWN_FAILURE if job.exit_code is None or undelivered else job.exit_code)


def _stay(client: Client, job_id: int, keep_open: bool, no_replay: bool) -> JobInfo:
    if client.request("GET", f"/jobs/{job_id}/input")["closed"]:
        _tell(f"the input of job {job_id} is closed, so you only get its output")
    output = JobOutput(client, job_id, {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer})
    if no_replay:
        output.skip()
    if sys.stdin is None:
        raise OSError("there is no standard input to pass on")
    source = getattr(sys.stdin.buffer, "raw", None)
    assert isinstance(source, io.RawIOBase)
    if source.isatty():
        end = "Ctrl-Z, Enter" if sys.platform == "win32" else "Ctrl-D"
        _tell(f"{end} {'detaches' if keep_open else 'ends the input'}; Ctrl-C detaches at once")
    input_ = Input(client, job_id, Keyboard(source), keep_open=keep_open)
    try:
        return AttachSession(client, job_id, output, input_, _tell).run()
    except KeyboardInterrupt:
        lost = ", and may not have got the last of your input" if input_.unsent else ""
        _tell(f"detached; job {job_id} goes on{lost}")
        raise


def _tell(message: str) -> None:
    """Escaped, since a job's `reason` must not steer the terminal."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
    click.echo(f"besgate: {shown}", err=True)
