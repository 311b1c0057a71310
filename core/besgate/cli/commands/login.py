"""`besgate login` and `besgate logout`."""

import os
import re
import socket
import ssl
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import attrs
import click

from besgate.cli.output import plain, warn
from besgate.cli.parameters import chosen_service, token_options, warn_of_overrides
from besgate.client import Client, connections, device_flow, saving, settings
from besgate.client.settings import Address
from besgate.client.wire import load
from besgate.model import ConfigError, DeviceFlow, NotAuthenticated, NotAuthorized, codec

_FILE = click.Path(exists=True, path_type=Path)


@click.command("login")
@click.argument("url", required=False)
@click.option("--provider", metavar="NAME", help="The identity provider, if there are several.")
@click.option("--user", metavar="NAME", help="Log in with this user's password instead.")
@click.option(
    "--with-token",
    is_flag=True,
    help="Save a token that you have instead, from standard input or else BESGATE_TOKEN.",
)
@click.option("--ca", type=_FILE, help="The certificate authority to trust for the service.")
@click.option("--certificate", type=_FILE, help="Log in with this client certificate instead.")
@click.option(
    "--certificate-key",
    "key",
    type=_FILE,
    help="The private key of --certificate, if that file lacks it.",
)
@token_options
def login_command(
    url: str | None,
    provider: str | None,
    user: str | None,
    with_token: bool,
    ca: Path | None,
    certificate: Path | None,
    key: Path | None,
    **wanted: Any,
) -> None:
    """Get a token, and save it in client.toml.

    On the service's machine this needs no URL, and asks nothing. From elsewhere, you approve the
    login in a browser.
    """
    if with_token and (provider or user or certificate or key or any(wanted.values())):
        raise click.UsageError("--with-token saves the token as it is, and goes only with --ca")
    name, address = _destination(url)
    address = attrs.evolve(address, ca=ca.absolute() if ca else address.ca)
    if not (certificate or user or provider):
        certificate, key = address.certificate, address.certificate_key
    if not device_flow.is_private(address.url):
        raise ConfigError(
            f"{address.url} is not https, and a login would cross the network in clear"
        )
    secret: str | None = None
    if with_token:
        secret = _given_token(address.url)
        owner, term = Client(address.url, secret, ca=address.ca).whoami().name, ""
    else:
        if user:
            secret = click.prompt(f"Password of {plain(user)}", hide_input=True, err=True)
        elif not (certificate or address.url.startswith(connections.UNIX)):
            secret = _from_a_provider(address, provider)
        client = Client(
            address.url,
            secret,
            user=user,
            ca=address.ca,
            certificate=certificate,
            certificate_key=key,
        )
        token = client.create_token(label=f"login on {socket.gethostname()}", **wanted)
        secret, owner, term = token.secret, token.user, f" until {plain(token.expires_at)}"
    path = saving.save(name, attrs.evolve(address, token=secret, user=owner))
    warn(f"you are {owner}{term}; {name} is the default in {path}")
    if address.token and address.token != secret:
        # Not revoked unasked: that would end the tokens that it was used to get.
        warn("the token that this replaces stays valid; see `besgate token list`")
    warn_of_overrides("BESGATE_URL", "BESGATE_TOKEN")


def _given_token(url: str) -> str:
    """Never an argument, which every user of the machine can see."""
    is_typed = sys.stdin.isatty()
    token = "" if is_typed else sys.stdin.readline().strip()
    if os.environ.get("BESGATE_URL", url).rstrip("/") == url.rstrip("/"):  # or it is another's
        token = token or os.environ.get("BESGATE_TOKEN", "")
    if not (token or is_typed):
        raise click.UsageError("--with-token found no token on standard input or in BESGATE_TOKEN")
    return token or str(click.prompt("Token", hide_input=True, err=True)).strip()


def _destination(url: str | None) -> tuple[str, Address]:
    """The service to log in to, and its name in the client's file, whose entry for it is kept."""
    name, known = chosen_service(), saving.saved()
    if name and name in known and not url:
        url = known[name].url
    if not (url := url or os.environ.get("BESGATE_URL")):
        if not (found := settings.site_service() or settings.configured()):
            raise click.UsageError("no service runs on this machine, so give its URL")
        url = found.url
    if url.startswith(connections.TUNNELLED):
        raise click.UsageError(f"{url} needs no login but ssh's own; see `besgate connect`")
    if not re.match(r"https?://|unix:/", url):
        url = f"unix:{url}" if url.startswith("/") else f"https://{url}"
    url = connections.Connector(Address(url=url), timeout=0).url
    name = name or next((name for name, address in known.items() if address.url == url), None)
    if not name:
        name = urlsplit(url).hostname or "site"
        name = url if name in known else name
    same = name in known and known[name].url == url
    return name, known[name] if same else Address(url=url)


def _from_a_provider(address: Address, provider: str | None) -> str:
    offer = Client(address.url, ca=address.ca).request("GET", "/login")["device_flows"]
    flows = {flow.name: flow for flow in load(offer, tuple[DeviceFlow, ...])}
    if not flows:
        raise NotAuthenticated(
            f"{address.url} has no identity provider. Use --user or --certificate, or run "
            "`besgate token create` on the service's machine and then log in with --with-token"
        )
    if (provider := provider or next(iter(flows))) not in flows:
        raise ConfigError(f"there is no provider {provider!r}; {codec.suggest(provider, flows)}")

    def show(page: str, code: str) -> None:
        warn(f"to log in, open {page} and confirm the code {code}")

    tls = connections.trusting(ssl.create_default_context(), address)
    return device_flow.log_in(flows[provider], tls, show)


@click.command("logout")
def logout_command() -> None:
    """Revoke the token in client.toml.

    Every token that was created with it is revoked too.
    """
    if not saving.saved():
        raise ConfigError("you are not logged in")
    name, address = saving.chosen(chosen_service())
    if not address.token:
        raise ConfigError(f"you are not logged in to {name}")
    client = Client(address.url, address.token, ca=address.ca, patience=0)
    try:
        me = client.whoami()
        if ":" not in me.name:
            click.confirm("Only an administrator can give you another token. Go on?", abort=True)
        if me.token_id:
            client.revoke_token(me.token_id)
    except (NotAuthenticated, NotAuthorized) as refusal:
        warn(f"the token is removed, but could not be revoked: {refusal}")
    saving.save(name, attrs.evolve(address, token=None, user=None), make_default=False)
