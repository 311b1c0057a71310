"""The commands that work on the service's own machine.

`besgate --help` loads this module, so each command imports the server's code only when it runs.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import click

from besgate.cli.job_command import DescribesJob
from besgate.cli.origin import JobOrigin
from besgate.cli.output import json_option, print_json, print_table
from besgate.cli.parameters import Amount
from besgate.client import starting
from besgate.model import Job, check_trusted, own_files
from besgate.model.codec import Unit, script_bytes

_config_option = click.option(
    "--config",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The TOML file. Without one, every key has its default.",
)
_state_option = click.option(
    "--state",
    type=click.Path(path_type=Path, file_okay=False, readable=False),
    help="The directory of the database and, by default, of the jobs.",
)

_service_user_option = click.option(
    "--service-user",
    metavar="NAME",
    help="As root: serve a whole site. The service runs as NAME, and each job as its own user.",
)


def names_a_state(command: Callable[..., Any]) -> Callable[..., Any]:
    return _config_option(_state_option(command))


@click.command()
@names_a_state
@click.option("--port", type=click.IntRange(0, 65535), help="0 picks a free one.")
@click.option("--backend", metavar="DRIVER", help="The driver of the default backend.")
@_service_user_option
@click.option("--private", is_flag=True, hidden=True)
@click.option("--relay", is_flag=True, hidden=True)
def serve(
    config: Path | None,
    state: Path | None,
    port: int | None,
    backend: str | None,
    service_user: str | None,
    private: bool,
    relay: bool,
) -> None:
    """Run the service, until SIGTERM or Ctrl-C.

    Once it listens, it writes its address and an administrator's token to client.toml in the
    state directory. With neither --config nor --service-user it is your own, and allows every
    native option.
    """
    if relay:
        from besgate.personal.relay import main

        main()
    usual = own_files.default_state_directory()
    if not (config or state or service_user):  # before the slow imports
        starting.announce(usual)
    from besgate.admin import site
    from besgate.config import load_config

    if config:
        check_trusted(config)
    loaded = load_config(
        config,
        state=state,
        port=port,
        driver=backend,
        service_user=service_user,
        for_oneself=private or not (config or service_user),
    )
    if loaded.site_mode:
        site.hand_over(loaded, config, "serve")
    site.refuse_as_root(loaded.state)
    if loaded.state == usual:
        starting.announce(usual)
    from besgate.admin.serve import serve as run_service

    run_service(loaded, private=private)


@click.command(cls=DescribesJob)
@_config_option
@click.option("--backend", metavar="DRIVER", help="By default, the one that a script is for.")
@click.option("--json", "form", flag_value="json", help="Print only the job, as JSON.")
@click.option("--jsdl", "form", flag_value="jsdl", help="Print only the job, as JSDL.")
def check(
    job: Job | bytes, origin: JobOrigin, config: Path | None, backend: str | None, form: str | None
) -> None:
    """Show how a job is read and what would be submitted, or why it would not.

    This needs no service, and submits nothing.
    """
    from besgate.admin.preview import preview

    click.echo(script_bytes(preview(job, origin, config, backend, form)), nl=False)


@click.command()
@names_a_state
@click.option("--backend", metavar="DRIVER", help="The driver of the default backend.")
@click.option(
    "--timeout",
    type=Amount(Unit.SECONDS),
    default="2m",
    help="How long a test job, or an answer from the scheduler, may take.",
)
@_service_user_option
@click.option("--account", metavar="UNIX_NAME", help="With --service-user: who runs the test job.")
def doctor(
    config: Path | None,
    state: Path | None,
    backend: str | None,
    timeout: float,
    service_user: str | None,
    account: str | None,
) -> None:
    """Check the set-up, and say how to mend what fails.

    This runs one small job on each backend. It needs no service.
    """
    from besgate.admin import site
    from besgate.config import load_config
    from besgate.process.login import Login

    if config:
        check_trusted(config)
    loaded = load_config(config, state=state, driver=backend, service_user=service_user)
    if loaded.site_mode:
        if not account:
            raise click.UsageError("--service-user needs --account, a user to run the test job")
        site.hand_over(loaded, config, "doctor", str(timeout), account)
    site.refuse_as_root(loaded.state)
    from besgate.admin.doctor import report

    raise SystemExit(report(loaded, timeout, account or Login.current().user))


@click.command("move-state")
@names_a_state
def move_state(config: Path | None, state: Path | None) -> None:
    """Move a stopped service's SQLite database into the empty one at postgresql.url.

    Jobs may be running meanwhile. The next service picks them up.
    """
    from besgate.admin.move_state import move_state as move
    from besgate.admin.state import become_owner_of, find_state

    found = find_state(config, state)
    become_owner_of(found.state)
    jobs, kept = move(found)
    click.echo(f"Moved the state, with {jobs:,} jobs. You may delete the old file, {kept}")


@click.command()
@json_option
def plugins(as_json: bool) -> None:
    """List what is installed, and what each package provides."""
    from besgate.admin.provisions import provisions
    from besgate.config import Config

    provided = provisions(Config().open_hooks())
    if as_json:
        print_json(provided)
    else:
        print_table(("PACKAGE", "VERSION", "PROVIDES", "NAME"), map(attrs.astuple, provided))
