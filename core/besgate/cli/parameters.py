"""The kinds of argument and flag that several commands take, and the choice of a service."""

import contextlib
import itertools
import os
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import click
from click.shell_completion import CompletionItem

from besgate.cli.output import plain, warn
from besgate.client import Client
from besgate.model import BesgateError, codec

user_option = click.option(
    "--user", metavar="ACCOUNT", help="Act as this one of your Unix accounts, and not the default."
)


class JobId(click.ParamType):  # type: ignore[type-arg]  # generic only in the newest click
    name = "id"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not (str(value).isascii() and str(value).isdecimal() and len(str(value)) < 19):
            self.fail(f"{value!r} is not a job's id, which is a whole number", param, ctx)
        return int(value)

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        try:
            client = Client(service=ctx.find_root().params.get("service"), timeout=2, patience=0)
            recent = list(itertools.islice(client.jobs(), 100))
        except BesgateError:
            return []
        return [
            CompletionItem(str(job.id), help=f"{job.state} {plain(job.name)}")
            for job in recent
            if str(job.id).startswith(incomplete)
        ]


class Amount(click.ParamType):  # type: ignore[type-arg]  # generic only in the newest click
    def __init__(self, unit: codec.Unit) -> None:
        self.unit = unit
        self.name = "time" if unit is codec.Unit.SECONDS else "size"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            return (_time if self.unit is codec.Unit.SECONDS else codec.parse_size)(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _time(text: str) -> float:
    """A bare number means minutes to some schedulers and seconds to others, so it is refused."""
    seconds = codec.parse_duration(text)
    if seconds and (number := text.strip()).replace(".", "").isdecimal():
        raise ValueError(f"{text!r} needs a unit; write it as {number}s, {number}m or {number}h")
    return seconds


class Moment(click.ParamType):  # type: ignore[type-arg]  # generic only in the newest click
    name = "when"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> datetime:
        with contextlib.suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(str(value))
            return moment.replace(tzinfo=moment.tzinfo or UTC)
        with contextlib.suppress(ValueError, OverflowError):
            return datetime.now(UTC) + timedelta(seconds=_time(str(value)))
        problem = "is neither a date, as 2026-01-31T12:00Z, nor a time from now, as 2d"
        raise click.BadParameter(f"{value!r} {problem}", ctx, param)


def token_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option(
            "--template",
            "templates",
            metavar="NAME",
            multiple=True,
            help="The token can run only this application. Repeat it for several.",
        ),
        click.option("--read-only", is_flag=True, help="The token can change nothing."),
        click.option("--metrics", is_flag=True, help="The token can read only /metrics."),
        click.option(
            "--lifetime", type=Amount(codec.Unit.SECONDS), help="How long the token lasts."
        ),
    ):
        command = option(command)
    return command


def chosen_service() -> str | None:
    """`besgate --service NAME` sets this too."""
    return os.environ.get("BESGATE_SERVICE") or None


def warn_of_overrides(*variables: str) -> None:
    """For a command that has just written the client's file."""
    for variable in filter(os.environ.get, variables):
        warn(f"warning: {variable} is set, and comes before that file")
