"""`besgate token` and `besgate whoami`."""

from typing import Any

import click

from besgate.cli.output import json_option, print_fields, print_json, print_table
from besgate.cli.parameters import token_options
from besgate.client import Client


@click.command("whoami")
@json_option
def whoami_command(as_json: bool) -> None:
    """Show who the service takes you for, and what you may do."""
    me = Client().whoami()
    if as_json:
        print_json(me)
        return
    lists = {
        name: ", ".join(getattr(me, name)) for name in ("accounts", "permissions", "templates")
    }
    print_fields({"owner": me.name, "role": me.role, **lists, "token": me.token_id})


@click.group("token")
def token_command() -> None:
    """Manage your tokens."""


@token_command.command("create")
@click.option("--label", help="A note of what the token is for.")
@token_options
@json_option
def create_token(as_json: bool, **wanted: Any) -> None:
    """Print a new token, for a script or another machine. It is shown only this once."""
    token = Client().create_token(**wanted)
    if as_json:
        print_json(token)
    else:
        click.echo(token.secret)


@token_command.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """List your tokens. An administrator gets everyone's."""
    tokens = Client().tokens()
    if as_json:
        print_json(tokens)
        return
    print_table(
        ("ID", "OWNER", "LABEL", "READ-ONLY", "METRICS", "TEMPLATES", "EXPIRES"),
        (
            (t.id, t.user, t.label, t.read_only, t.metrics, ",".join(t.templates), t.expires_at)
            for t in tokens
        ),
    )


@token_command.command("revoke")
@click.argument("token_id", metavar="ID")
def revoke_token(token_id: str) -> None:
    """Revoke a token, and every token that was created with it."""
    Client().revoke_token(token_id)
