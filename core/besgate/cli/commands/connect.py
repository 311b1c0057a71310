"""`besgate connect` and `besgate disconnect`."""

import contextlib

import attrs
import click

from besgate.cli.output import warn
from besgate.cli.parameters import warn_of_overrides
from besgate.client import Client, saving, settings, tunnel
from besgate.client.connections import TUNNELLED
from besgate.client.handshake import RelayReply, RelayRequest
from besgate.client.settings import Address
from besgate.client.ssh import SshTarget
from besgate.model import ConfigError, ServiceUnavailable


@click.command("connect")
@click.argument("name")
@click.argument("url", required=False)
@click.option(
    "--venv", metavar="DIR", help="The virtual environment on the cluster that has besgate."
)
@click.option(
    "--backend", metavar="DRIVER", help="The driver of the cluster's scheduler. It is remembered."
)
def connect_command(name: str, url: str | None, venv: str | None, backend: str | None) -> None:
    """Use a cluster through ssh, with a service of your own.

    URL is ssh://[USER@]HOST[:PORT], and HOST may be an alias in ssh's configuration. besgate and
    the scheduler's plugin must be installed on the cluster.

    The service is saved in client.toml as NAME, and becomes the default. To make it the default
    again later, give NAME alone.
    """
    url = _target(name, url, venv).url
    if backend:
        _ask(url, RelayRequest(backend=backend))
    with Client(url) as client:
        backends = client.info().backends
    path = saving.save(name, Address(url=url))
    default = next(each for each in backends if each.default)
    warn(f"jobs go to {default.driver} at {url}; {name} is the default in {path}")
    if default.problem:
        warn(f"warning: {default.problem}")
    warn_of_overrides("BESGATE_URL", "BESGATE_SERVICE", "BESGATE_TOKEN")


def _target(name: str, url: str | None, venv: str | None) -> SshTarget:
    if "://" in name or not name.isprintable() or not name:
        raise click.UsageError("give a name first, as in: besgate connect hpc ssh://HOST")
    if venv and not venv.isprintable():
        raise click.UsageError(f"--venv {venv!r} is not printable text")
    known = saving.saved().get(name)
    if known and not known.url.startswith("ssh:"):
        raise ConfigError(f"{name} is already the name of {known.url}; choose another")
    before = SshTarget.parse(known.url) if known else None
    if not (target := SshTarget.parse(url if "://" in url else f"ssh://{url}") if url else before):
        raise click.UsageError(f"{name} is new, so give its URL: ssh://[USER@]HOST[:PORT]")
    if before and attrs.evolve(before, venv=None) == target:
        target = before
    return target if venv is None else attrs.evolve(target, venv=venv.rstrip("/") or None)


@click.command("disconnect")
def disconnect_command() -> None:
    """Close the ssh connection, and stop your own service if it is idle.

    A service with unfinished jobs runs on, and this names them. Either way, the next command starts
    a new service, with any new settings or version.
    """
    url = settings.find().url
    if not url.startswith(TUNNELLED):
        raise ConfigError(f"{url} is not a service of `besgate connect`")
    try:
        reply = _ask(url, RelayRequest(stop=True))
    finally:
        if url != settings.PERSONAL:
            SshTarget.parse(url).hang_up()
    if reply.unfinished:
        more = reply.unfinished - len(reply.first_unfinished)
        jobs = ", ".join(map(str, reply.first_unfinished)) + (f" and {more:,} more" if more else "")
        warn(f"your service runs on for its unfinished jobs ({jobs}), and stops when idle")


def _ask(url: str, request: RelayRequest) -> RelayReply:
    with contextlib.closing(tunnel.to(url, request)) as way:
        try:
            return way.open().replied.result()
        except OSError as error:
            raise ServiceUnavailable(f"cannot reach {url}: {error}") from None
