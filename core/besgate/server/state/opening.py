"""Finding the state and opening it, whether it is on a local disk, shared, or in PostgreSQL."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs

from besgate.cli.output import warn
from besgate.config import SITE_STATE, Config, load_config
from besgate.model import ConfigError, locations
from besgate.server.site import become_owner_of
from besgate.server.state import replicated, shared
from besgate.server.state.lock import locked
from besgate.service import Audit, UserRegistry
from besgate.store import Reserve, Store, Vault, is_current, migrate
from besgate.worker.login import Login

SITE_MODE = "site mode"
"""The store's fact that the state was last served with --service-user."""


@contextlib.contextmanager
def open_state(
    config: Config, *, exclusive: bool, is_shared: bool = False
) -> Iterator[tuple[Config, Store]]:
    """Create or upgrade the state as needed. One from a newer version is not changed at all.

    It is treated as shared between hosts if it looks so, or if `is_shared` says so. The
    configuration that this gives knows where the database is.
    """
    with contextlib.ExitStack() as stack:
        if config.postgresql:
            replicated.refuse_if_unmoved(config)
            migrate(config.postgresql, Vault(config.state))
        else:
            replicated.refuse_if_marked(config.state)
            if exclusive and (reserve := Reserve(config.state)).is_low():
                reserve.give_up_half()  # a start writes other files too
            config = stack.enter_context(
                open_sqlite(config, exclusive=exclusive, is_shared=is_shared)
            )
            replicated.refuse_if_marked(config.state)  # by a move that we have waited for
            if exclusive:
                reserve.create()
        store = stack.enter_context(contextlib.closing(Store(config.store)))
        if config.postgresql:
            replicated.pair(config, store)
        yield config, store


@contextlib.contextmanager
def open_sqlite(config: Config, *, exclusive: bool, is_shared: bool = False) -> Iterator[Config]:
    with contextlib.ExitStack() as stack:
        if not (is_shared or shared.is_shared(config.state)):
            if not is_current(config.database) or exclusive:
                stack.enter_context(locked(config.state))
                migrate(config.database, Vault(config.state))
        elif not exclusive and (joined := shared.join(config)):
            config = joined
        else:
            if config.database.exists():  # from before it was shared, and perhaps still in use
                stack.enter_context(locked(config.state))
            config = stack.enter_context(shared.hold(config))
            migrate(config.database, Vault(config.state))
        yield config


@contextlib.contextmanager
def keep_others_out(config: Config) -> Iterator[Config]:
    """As `open_sqlite`, with no look at the database, which may be damaged."""
    with contextlib.ExitStack() as stack:
        is_shared = shared.is_shared(config.state)
        if config.database.exists() or not is_shared:
            stack.enter_context(locked(config.state))
        yield stack.enter_context(shared.hold(config)) if is_shared else config


def find_state(config_file: Path | None, state: Path | None) -> Config:
    """For a command that works on a state. Root's default is the site's, if there is one."""
    if Login.current().user != "root":
        return load_config(config_file, state=state)
    if not (config_file or state) and locations.SITE_CONFIG.exists():
        config_file = locations.SITE_CONFIG
    config = load_config(config_file, state=state)
    if state or config.state != locations.default_state_directory():
        return config
    if locations.site_has_served() and not SITE_STATE.exists():
        raise ConfigError(
            f"this machine has a site's service, whose state is not in {SITE_STATE}; give the "
            "--config, and any --state, that it is started with"
        )
    is_a_sites = SITE_STATE.exists() or _is_for_a_site(config)
    return attrs.evolve(config, state=SITE_STATE) if is_a_sites else config


def _is_for_a_site(config: Config) -> bool:
    """By what only a site has. No key says so, as --service-user is a flag."""
    in_its_place = config.base == locations.SITE_CONFIG.parent or config.state == SITE_STATE
    return Login.current().user == "root" and (in_its_place or config.site.group is not None)


def require_state(config: Config) -> None:
    if not (_holds_a_state(config) or config.postgresql):
        raise _no_state(config)


def _no_state(config: Config) -> ConfigError:
    return ConfigError(f"{config.state} holds no state; give the service's --config or --state")


def _holds_a_state(config: Config) -> bool:
    return bool(replicated.has_sqlite(config) or replicated.read_mark(config.state))


@contextlib.contextmanager
def open_users(
    config_file: Path | None, state: Path | None, *, create: bool = False
) -> Iterator[tuple[UserRegistry, bool]]:
    """For `besgate user`. The second value says whether the state is a site's."""
    config, by = find_state(config_file, state), Login.current().user
    is_anothers = become_owner_of(config.state)
    exists = _holds_a_state(config)
    if not (create or exists):
        raise _no_state(config)
    awaits_a_site = _is_for_a_site(config) and not (config.state / locations.CLIENT_FILE).exists()
    if not (state or config_file or exists or awaits_a_site):
        warn(f"warning: this begins a new state in {config.state}; for a site's, give --config")
    by = os.environ.get("SUDO_USER", by) if by == "root" else by
    with open_state(config, exclusive=False) as (_, store):
        site_mode = is_anothers or awaits_a_site or bool(store.facts.get(SITE_MODE, bool))
        audit = Audit.of(config)
        yield UserRegistry(store, audit, f"unix:{by}"), site_mode


def check_job_root(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise ConfigError(f"jobs.directory: cannot write in {path}: {error.strerror}") from None
