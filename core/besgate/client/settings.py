"""Which service a client talks to, and with which credential."""

import os
from collections.abc import Mapping
from pathlib import Path

import attrs
from attrs import field, frozen

from besgate.client import starting
from besgate.model import ConfigError, InvalidRequest, ServiceUnavailable, codec, own_files

UNNAMED = "default"
"""The one service of a file that is a copy of what `besgate serve` writes."""

PERSONAL = "personal:"
"""The URL of the account's personal service, on the cluster itself."""

_FILES = ("ca", "certificate", "certificate_key")


@frozen(kw_only=True)
class Address:
    url: str
    token: str | None = field(default=None, repr=False)
    user: str | None = None
    ca: Path | None = None
    certificate: Path | None = None
    certificate_key: Path | None = None


@frozen(kw_only=True)
class Services:
    default: str | None = None
    services: Mapping[str, Address] = field(factory=dict)

    def choose(self, service: str | None, path: Path) -> tuple[str, Address]:
        name = service or self.default or next(iter(self.services), UNNAMED)
        if name not in self.services:
            raise ConfigError(
                f"{path} has no service {name!r}; {codec.suggest(name, self.services)}"
            )
        return name, self.services[name]


def config_file() -> Path:
    return own_files.user_directory("XDG_CONFIG_HOME", ".config") / own_files.CLIENT_FILE


def chosen_file() -> Path:
    return Path(os.environ.get("BESGATE_CONFIG") or config_file())


def configured(service: str | None = None) -> Address | None:
    """The service that the user has chosen: by name, in the environment, or in their file."""
    service = service or os.environ.get("BESGATE_SERVICE")
    if not service and (url := os.environ.get("BESGATE_URL")):
        given = {name: os.environ.get(f"BESGATE_{name.upper()}") for name in ("token", *_FILES)}
        knows_us = url.startswith(("unix:", "ssh:", PERSONAL))
        if not (given["token"] or given["certificate"] or knows_us):
            raise ConfigError("BESGATE_URL is set, but BESGATE_TOKEN is not")
        return codec.load({"url": url, **{k: v for k, v in given.items() if v}}, Address)
    path = chosen_file()
    if service:
        return read(path, service)
    return _with_given_token(read(path)) if path != config_file() or path.exists() else None


def personal_config_file() -> Path:
    """It is there once the account has a personal service."""
    return config_file().with_name("personal.toml")


def own_service() -> Address | None:
    """The account's personal one, or else the one that a plain `besgate serve` last started."""
    if personal_config_file().exists():
        return _with_given_token(Address(url=PERSONAL))
    state = own_files.default_state_directory()
    starting.wait(state, head_start=not own_files.SITE_SOCKET.is_socket())
    path = state / own_files.CLIENT_FILE
    return _with_given_token(read(path)) if path.exists() else None


def site_has_served() -> bool:
    """Since the machine started. The socket goes with the service, but its directory stays."""
    return own_files.SITE_SOCKET.parent.is_dir()


def site_service() -> Address | None:
    """The one that the site runs on this machine."""
    here = own_files.SITE_SOCKET.is_socket()
    return _with_given_token(Address(url=f"unix:{own_files.SITE_SOCKET}")) if here else None


def refuse_if_site_is_down(otherwise: str) -> None:
    """For when no service was reached. Where a site has one, the user surely meant that."""
    # Unlike `Path.exists`, this does not raise if the directory is closed to users.
    if os.access(own_files.SITE_CONFIG, os.F_OK) or site_has_served():
        raise ServiceUnavailable(
            f"this machine's service is down: nothing answers at {own_files.SITE_SOCKET}. Try "
            f"again later, or tell its administrator. {otherwise}"
        )


def _with_given_token(address: Address) -> Address:
    """Whoever sets a token must not act as the file's user, who may be the administrator."""
    token = os.environ.get("BESGATE_TOKEN")
    return attrs.evolve(address, token=token, user=None) if token else address


def find(service: str | None = None) -> Address:
    if address := configured(service) or own_service() or site_service():
        return address
    refuse_if_site_is_down("To use another, run `besgate login URL`")
    raise ConfigError(
        "no service is configured: run `besgate login URL` or `besgate connect NAME ssh://HOST`, "
        "set BESGATE_URL and BESGATE_TOKEN, or start one with `besgate serve`"
    )


def read(path: Path, service: str | None = None) -> Address:
    return read_all(path).choose(service, path)[1]


def read_all(path: Path) -> Services:
    data = codec.read_toml(path)
    try:
        if "url" in data:
            named = Services(services={UNNAMED: codec.load(data, Address)})
        else:
            named = codec.load(data, Services)
    except InvalidRequest as error:
        raise ConfigError(f"{path}: {error}") from None

    def anchored(address: Address) -> Address:
        paths = {key: getattr(address, key) for key in _FILES if getattr(address, key)}
        whole = {key: path.absolute().parent / p.expanduser() for key, p in paths.items()}
        return attrs.evolve(address, **whole)

    return attrs.evolve(named, services={n: anchored(a) for n, a in named.services.items()})
