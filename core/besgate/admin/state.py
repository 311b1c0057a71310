"""The state that a command means, and the checks that the commands make of it."""

import contextlib
import os
import pwd
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs

from besgate.admin.users import UserRegistry
from besgate.cli.output import warn
from besgate.client.settings import site_has_served
from besgate.config import SITE_STATE, Config, load_config
from besgate.model import ConfigError, own_files
from besgate.process import launcher
from besgate.process.login import Login
from besgate.service.access.callers import Audit
from besgate.state.opening import has_sqlite, open_state, read_mark
from besgate.store import Store

SITE_MODE = "site mode"
"""The stored key that says that the state was last served with --service-user."""
_LOCAL_HOST = "host of local jobs"


def find_state(config_file: Path | None, state: Path | None) -> Config:
    """For a command that works on a state. Root's default is the site's, if there is one."""
    if Login.current().user != "root":
        return load_config(config_file, state=state)
    if not (config_file or state) and own_files.SITE_CONFIG.exists():
        config_file = own_files.SITE_CONFIG
    config = load_config(config_file, state=state)
    if state or config.state != own_files.default_state_directory():
        return config
    if site_has_served() and not SITE_STATE.exists():
        raise ConfigError(
            f"this machine has a site's service, whose state is not in {SITE_STATE}; give the "
            "--config, and any --state, that it is started with"
        )
    is_a_sites = SITE_STATE.exists() or _is_for_a_site(config)
    return attrs.evolve(config, state=SITE_STATE) if is_a_sites else config


def _is_for_a_site(config: Config) -> bool:
    """By what only a site has. No key says so, as --service-user is a flag."""
    in_its_place = config.base == own_files.SITE_CONFIG.parent or config.state == SITE_STATE
    return Login.current().user == "root" and (in_its_place or config.site.group is not None)


@contextlib.contextmanager
def open_users(
    config_file: Path | None, state: Path | None, *, create: bool = False
) -> Iterator[tuple[UserRegistry, bool]]:
    """For `besgate user`. The second value says whether the state is a site's."""
    config, by = find_state(config_file, state), Login.current().user
    is_anothers = become_owner_of(config.state)
    exists = holds_a_state(config)
    if not (create or exists):
        raise no_state(config)
    awaits_a_site = _is_for_a_site(config) and not (config.state / own_files.CLIENT_FILE).exists()
    if not (state or config_file or exists or awaits_a_site):
        warn(f"warning: this begins a new state in {config.state}; for a site's, give --config")
    by = os.environ.get("SUDO_USER", by) if by == "root" else by
    with open_state(config, exclusive=False) as (_, store):
        site_mode = is_anothers or awaits_a_site or bool(store.key_values.get(SITE_MODE, bool))
        audit = Audit.of(config)
        yield UserRegistry(store, audit, f"unix:{by}"), site_mode


def require_state(config: Config) -> None:
    if not (holds_a_state(config) or config.postgresql):
        raise no_state(config)


def no_state(config: Config) -> ConfigError:
    return ConfigError(f"{config.state} holds no state; give the service's --config or --state")


def holds_a_state(config: Config) -> bool:
    return bool(has_sqlite(config) or read_mark(config.state))


def become_owner_of(state: Path) -> bool:
    """As root, become the account that owns the state, and say whether there was one to become.

    Root must neither leave files of its own in a site's state, nor trust what is there.
    """
    owner = state.stat().st_uid if os.geteuid() == 0 and state.exists() else 0
    if owner:
        launcher.become(pwd.getpwuid(owner))
    return bool(owner)


def keep_local_jobs_on_one_host(config: Config, store: Store) -> None:
    """They are known by their process ids, which mean something else on any other."""
    if not (local := {name for name in config.backends if config.driver(name) == "local"}):
        return
    there = store.key_values.set_once(_LOCAL_HOST, here := socket.gethostname())
    if there == here:
        return
    if local & store.jobs.backends_in_use() or (store.lease and store.lease.seconds_left() > 0):
        raise ConfigError(
            f"the backend {min(local)!r} runs its jobs on {there}, so every replica must run there"
        )
    store.key_values.set(_LOCAL_HOST, here)


def check_job_root(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise ConfigError(f"jobs.directory: cannot write in {path}: {error.strerror}") from None
