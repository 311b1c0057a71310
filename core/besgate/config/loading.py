"""Start-up's `Config`: the file, under the command line's flags and over the mode's defaults."""

import re
from pathlib import Path
from typing import Any

import attrs

from besgate.config import Config
from besgate.model import ConfigError, InvalidRequest, check_trusted, codec, own_files

SITE_STATE = Path("/var/lib/besgate")

_OWN_RERUNS = 1000


def load_config(
    path: Path | None = None,
    *,
    state: Path | None = None,
    port: int | None = None,
    driver: str | None = None,
    service_user: str | None = None,
    for_oneself: bool = False,
) -> Config:
    """Read and check the file. The keyword arguments are the command line's, and win over it.

    A service `for_oneself` has no other users, and by default allows what a shell would.
    """
    try:
        written = codec.read_toml(path) if path else {}
        _check_keys(written)
        config = codec.load(written, Config)
        if service_user is not None:
            config = _for_a_site(attrs.evolve(config, service_user=service_user), written)
        base = path.absolute().parent if path else Path.cwd()
        config = attrs.evolve(_anchored(config, base), base=base)
        if state is not None:
            config = attrs.evolve(config, state=state.absolute())
        if port is not None:
            config = attrs.evolve(config, server=attrs.evolve(config.server, port=port))
        if driver is not None:
            config = _defaulting_to(config, driver, keep_others=path is not None)
        if for_oneself:
            config = _for_oneself(config, written)
        _check_backends(config)
    except InvalidRequest as error:
        raise ConfigError(f"{path}: {error}" if path else str(error)) from None
    return config


def _check_keys(written: dict[str, Any]) -> None:
    """`Config` also has fields that the file cannot set, and a hint must not offer those."""
    if "service_user" in written:
        raise InvalidRequest("service_user is not a key, but the flag --service-user")
    known = set(codec.keys(Config))
    for key in sorted(written.keys() - known):
        raise InvalidRequest(f"unknown key {key!r:.80}; {codec.suggest(key[:80], known)}")


def _for_a_site(config: Config, written: dict[str, Any]) -> Config:
    directory = config.jobs.directory or Path("~/.besgate/jobs")
    if directory.parts[:1] != ("~",) and "{account}" not in str(directory):
        raise InvalidRequest(
            "jobs.directory: at a site each account needs its own, so begin it with ~/ or put "
            "{account} in it"
        )
    return attrs.evolve(
        config,
        state=config.state if "state" in written else SITE_STATE,
        server=attrs.evolve(config.server, socket=config.server.socket or own_files.SITE_SOCKET),
        jobs=attrs.evolve(config.jobs, directory=directory),
        # Jobs on the login node itself are for the administrator to allow.
        backends=config.backends if "backends" in written else {},
    )


def _for_oneself(config: Config, written: dict[str, Any]) -> Config:
    reruns = config.jobs.max_reruns if "max_reruns" in written.get("jobs", ()) else _OWN_RERUNS
    return attrs.evolve(config, jobs=attrs.evolve(config.jobs, max_reruns=reruns), for_oneself=True)


def _anchored(table: Any, base: Path) -> Any:
    """With each relative path made absolute, in its tables too."""
    changes: dict[str, Any] = {}
    for key, value in attrs.asdict(table, recurse=False).items():
        if attrs.has(type(value)):
            changes[key] = _anchored(value, base)
        # In `jobs.directory`, `~` is the home of the account that a job runs as.
        elif isinstance(value, Path) and (key, value.parts[:1]) != ("directory", ("~",)):
            try:
                changes[key] = base / value.expanduser()
            except RuntimeError:
                raise InvalidRequest(f"{value}: there is no such home directory") from None
    return attrs.evolve(table, **changes)


def _defaulting_to(config: Config, driver: str, keep_others: bool) -> Config:
    backends = dict(config.backends) if keep_others else {}
    name = next((name for name in backends if config.driver(name) == driver), driver)
    backends.setdefault(name, {})
    jobs = attrs.evolve(config.jobs, default_backend=name)
    return attrs.evolve(config, backends=backends, jobs=jobs)


def _check_backends(config: Config) -> None:
    if not config.backends:
        raise InvalidRequest(
            "backends: there must be at least one: your scheduler's, or else [backends.local]"
        )
    if not config.routed_backends:
        raise InvalidRequest("backends: at least one must be routed")
    if (default := config.default_backend) not in config.backends:
        hint = codec.suggest(default, config.backends)
        raise InvalidRequest(f"jobs.default_backend: there is no backend {default!r}; {hint}")
    for name in config.backends:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
            raise InvalidRequest(f"backends: {name!r} is not a name of letters, digits and _.-")
        for system in config.open_backend(name).settings.file_systems or ():
            if system not in config.file_system_names:
                hint = codec.suggest(system, config.file_system_names)
                raise InvalidRequest(f"backends.{name}.file_systems: no {system!r}; {hint}")


def check_files(config: Config) -> None:
    """Those that grant access. TLS and the plugins check their own, whenever they read them."""
    state, staging = config.state, config.staging
    for path in (state, config.database, state / "secret.key", state / "audit.log"):
        check_trusted(path, entries=False)
    for path in filter(None, (staging.ca, staging.known_hosts, staging.commands)):
        check_trusted(path, entries=path != staging.commands)
