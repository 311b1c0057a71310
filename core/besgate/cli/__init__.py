"""The `besgate` command. A subcommand's code is loaded only when it is used."""

import atexit
import contextlib
import gc
import os
import sys
from importlib import import_module
from typing import Any, cast

import click

from besgate.cli import platforms
from besgate.model import BesgateError, ConfigError, codec

_INTERRUPTED = 130
# Under each heading of `--help`: a module of `besgate.cli.commands`, and the commands in it.
_SECTIONS = {
    "Run jobs": {"submit": "run submit"},
    "Look at jobs": {"status": "status list logs", "wait": "wait watch", "usage": "usage report"},
    "Control jobs": {"control": "cancel hold release suspend resume requeue modify purge"},
    "Move files": {
        "job_files": "put fetch ls start",
        "user_files": "files",
        "leftovers": "leftovers",
    },
    "The cluster": {"cluster": "nodes queues templates accepting"},
    "Get access": {
        "connect": "connect disconnect",
        "login": "login logout",
        "token": "whoami token",
    },
    "Your shell": {"completion": "completion"},
}
_OWN_COMMANDS = {
    name: f"besgate.cli.commands.{module}"
    for modules in _SECTIONS.values()
    for module, names in modules.items()
    for name in names.split()
}


def _installed_commands() -> dict[str, Any]:
    from importlib.metadata import entry_points  # too slow for every `besgate status`

    return {entry.name: entry for entry in entry_points(group="besgate.commands")}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_OWN_COMMANDS, *sorted(_installed_commands().keys() - _OWN_COMMANDS.keys())]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {title: " ".join(each.values()).split() for title, each in _SECTIONS.items()}
        every = self.list_commands(ctx)
        sections["The server, and plugins"] = [name for name in every if name not in _OWN_COMMANDS]
        width = max(map(len, every))
        for title, names in sections.items():
            rows = [
                (name.ljust(width), command.get_short_help_str(formatter.width - width - 6))
                for name in names
                if (command := self.get_command(ctx, name)) and not command.hidden
            ]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            raise SystemExit(_INTERRUPTED) from None

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if module := _OWN_COMMANDS.get(cmd_name):
            return cast(click.Command, getattr(import_module(module), f"{cmd_name}_command"))
        if (entry := _installed_commands().get(cmd_name)) is None:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"no command {cmd_name!r}; {codec.suggest(cmd_name, self.list_commands(ctx))}")
        if entry.module.startswith("besgate.admin.") and not platforms.HAS_SERVER:
            return platforms.stand_in(cmd_name)
        try:
            return cast(click.Command, entry.load())
        except Exception as error:
            raise ConfigError(f"the command {cmd_name!r} failed to load: {error!r}") from None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--service", metavar="NAME", help="Use the service of this name in client.toml.")
@click.version_option(package_name="besgate", message="besgate %(version)s")
def besgate(service: str | None) -> None:
    """Run jobs on a cluster, or serve one to its users."""
    if service:  # so that a plain `Client()` finds it, in a plugin's command too
        os.environ["BESGATE_SERVICE"] = service


def main() -> None:
    # Collections among the imports, and the last one at exit, would take a quarter of a command.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from besgate.cli.output import warn

    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        # On Windows, click would expand ~, $NAME and * here, in words meant for the cluster.
        besgate(prog_name="besgate", windows_expand_args=False)
    except (BesgateError, OSError) as error:
        warn(str(error))
        sys.exit(1)
