"""`besgate user`, which works on the state itself, whether or not the service is running."""

import pwd
import re
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import click

from besgate.admin.commands import names_a_state
from besgate.cli.output import json_option, print_json, print_table, warn
from besgate.cli.parameters import token_options
from besgate.model import Role
from besgate.model.access import TokenRequest

_SERVICE_SECONDS = 5


def _is_account(name: str) -> bool:
    try:
        return pwd.getpwnam(name).pw_name == name
    except (KeyError, ValueError):
        return False


def _named(_: object, __: object, name: str) -> str:
    if not name:
        raise click.BadParameter("it is empty")
    return name


@click.group()
def user() -> None:
    """Manage who may use the service. Changes take effect at once."""


@user.command("add")
@click.argument("name")
@click.option(
    "--account",
    metavar="UNIX_NAME",
    help="Whom the jobs run as. The default is you, or at a site the account NAME.",
)
@click.option("--role", type=click.Choice([role.value for role in Role]), default="user")
@token_options
@names_a_state
def add_user(
    name: str,
    account: str | None,
    role: str,
    lifetime: float | None,
    read_only: bool,
    metrics: bool,
    templates: tuple[str, ...],
    config: Path | None,
    state: Path | None,
) -> None:
    """Add a user, and print their token. It is shown only this once."""
    from besgate.admin.client_file import ADMIN
    from besgate.admin.state import open_users
    from besgate.process.login import Login

    if name == ADMIN:
        raise click.BadParameter(f"{ADMIN} is the user that `serve` makes", param_hint="NAME")
    wanted = TokenRequest(
        lifetime=lifetime, read_only=read_only, metrics=metrics, templates=templates
    )
    role = Role.OBSERVER if metrics and role == Role.USER else role
    with open_users(config, state, create=True) as (users, site_mode):
        own = Login.current().user
        if account is None and not (site_mode and role != Role.USER):
            account = name if site_mode else own
        if account and account != own and not _is_account(account):
            raise click.BadParameter(f"there is no account {account!r}", param_hint="--account")
        if site_mode and account and _is_account(account):
            users.bind(account, pwd.getpwnam(account).pw_uid)
        sharing = [other.name for other in users.all() if account and other.account == account]
        token = users.add(name, account, Role(role), wanted)
    if not site_mode and account != own:
        warn(f"warning: without --service-user, a service that runs as {own} refuses {name}")
    elif not (site_mode or sharing):
        sharing = ["the service itself"]
    if sharing and role != Role.OBSERVER:
        others = ", ".join(sharing[:5]) + (" and others" if len(sharing) > 5 else "")
        warn(
            f"warning: {name} shares the account {account} with {others}. Their jobs can read and "
            "change all that this account can, one another's files and tokens included"
        )
    click.echo(token)


@user.command("list")
@names_a_state
@json_option
def list_users(config: Path | None, state: Path | None, as_json: bool) -> None:
    """List the users that were added, and every name that is barred."""
    from besgate.admin.state import open_users

    with open_users(config, state) as (users, _):
        added, bars = users.all(), users.bars()
    rows: list[tuple[object, ...]] = [
        (
            *(each.name, each.account, each.role),
            datetime.fromtimestamp(each.created_at, UTC),
            each.name in bars or each.account in bars,
        )
        for each in added
    ]
    rows += [(name, None, None, None, True) for name in bars if all(u.name != name for u in added)]
    if as_json:
        keys = ("name", "account", "role", "created_at", "barred")
        print_json([dict(zip(keys, row, strict=True)) for row in rows])
    else:
        print_table(("USER", "ACCOUNT", "ROLE", "CREATED", "BARRED"), rows)


@user.command("remove")
@click.argument("name")
@names_a_state
def remove_user(name: str, config: Path | None, state: Path | None) -> None:
    """Remove a user, or revoke all tokens of an identity such as unix:alice.

    Their jobs go on, and they can be added again. For a person who leaves, use `offboard`.
    """
    from besgate.admin.state import open_users

    with open_users(config, state) as (users, _):
        users.remove(name)


@user.command("offboard")
@click.argument("name", callback=_named)
@click.option("--dry-run", is_flag=True, help="Only say what would be done.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@names_a_state
def offboard_user(
    name: str, dry_run: bool, yes: bool, config: Path | None, state: Path | None
) -> None:
    """Remove a person: bar them, and end their jobs, tokens, webhooks and reservations.

    NAME is a Unix account, a user or an identity. Their files and finished jobs stay.
    """
    from besgate.admin.state import find_state, open_users
    from besgate.hookspecs import Identity

    loaded = find_state(config, state)
    with open_users(config, state) as (users, site_mode):
        if not (users.is_known(name) or _is_account(name) or ":" in name):
            warn(f"warning: {name!r} is no account, and has no token and no job")
        names = [name]
        if site_mode and (proven := re.fullmatch("(?:unix|pam):(.+)", name)):
            names.append(proven[1])  # or they would come in by the other
        hooks = loaded.open_hooks()
        owners = {grant.owner for grant in hooks.map(Identity(name)) if grant.owner} - {*names}
        jobs = len(users.unfinished_jobs(both := [*names, *owners]))
        plan = f"bar {' and '.join(both)}, cancel {jobs:,} jobs, and end their tokens and webhooks"
        if not loaded.plugins.get("map"):
            plan += ", with those of anyone whom the service's map gives the same owner"
        if dry_run:
            click.echo(f"This would {plan}.")
            return
        if sys.stdin.isatty() and not yes:
            click.confirm(f"This will {plan}. Go on?", abort=True, err=True)
        for each in names:
            users.offboard(each)
        deadline = time.monotonic() + _SERVICE_SECONDS
        while users.is_leaving() and time.monotonic() < deadline:
            time.sleep(0.1)
        if users.is_leaving():
            warn(f"{name} is barred. The service will do the rest as soon as it runs")


@user.command("bar")
@click.argument("name")
@names_a_state
def bar_user(name: str, config: Path | None, state: Path | None) -> None:
    """Refuse every request of a user, an identity or a Unix account, and hold their waiting jobs.

    Jobs that the scheduler already has go on, until you cancel them.
    """
    from besgate.admin.state import open_users

    with open_users(config, state) as (users, _):
        users.bar(name)
        if not (users.is_known(name) or _is_account(name)):
            warn(f"warning: {name!r} is barred, but is no account, and has no token and no job")


@user.command("unbar")
@click.argument("name")
@names_a_state
def unbar_user(name: str, config: Path | None, state: Path | None) -> None:
    """Lift a bar."""
    from besgate.admin.state import open_users

    with open_users(config, state) as (users, _):
        users.unbar(name)
