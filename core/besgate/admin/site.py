"""The start of site mode: the little that is done as root, before the launcher takes over."""

import grp
import json
import os
import pwd
import re
import stat
import sys
from pathlib import Path
from typing import NoReturn

from besgate.config import Config
from besgate.model import ConfigError
from besgate.process import channel, launcher
from besgate.process.child import python_command
from besgate.process.launcher_client import MAX_CHECKS

_STATE_FILE = re.compile(
    r"besgate\.db(-wal|-shm)?|(service|engine)\.lock|audit\.(.+\.)?log|secret\.key|client\.toml"
    r"|postgresql\.id"
)


def hand_over(config: Config, file: Path | None, *arguments: str) -> NoReturn:
    """Become the launcher, and have it run `besgate.admin` as the service's account."""
    account = _service_account(config.service_user or "")
    has_password = config.postgresql and config.postgresql.has_password
    if file and has_password and file.stat().st_mode & 0o044:
        raise ConfigError(f"{file} has the database's password, so run: chmod 600 {file}")
    _check_group(config.site.group)
    _give_directory(config.state, account, 0o700)
    if config.server.socket and arguments[0] == "serve":
        _make_socket_directory(config.server.socket.parent, account)
    # On standard input, as the service's account need not be able to read the file.
    settings = os.memfd_create("configuration")
    os.write(settings, channel.encode(config))
    os.lseek(settings, 0, os.SEEK_SET)
    os.dup2(settings, 0)
    # The front and the engine each have their workers and their checks.
    tethers = 2 * (config.site.max_workers + MAX_CHECKS) + MAX_CHECKS
    tethers += config.staging.concurrency * len(config.backends)
    policy = launcher.LaunchRules(account.pw_name, config.site.min_uid, config.site.group, tethers)
    service = python_command("besgate.admin", *arguments)
    python = [sys.executable, "-I", "-S"]
    os.execv(sys.executable, [*python, launcher.__file__, json.dumps(policy), *service])


def _service_account(name: str) -> pwd.struct_passwd:
    if os.geteuid() != 0:
        raise ConfigError("--service-user needs root, to start a worker as each user")
    try:
        account = pwd.getpwnam(name)
    except KeyError:
        raise ConfigError(f"there is no account {name!r}; run: useradd --system {name}") from None
    if account.pw_uid == 0:
        raise ConfigError("--service-user must name an account other than root")
    return account


def _check_group(name: str | None) -> None:
    try:
        if name is not None:
            grp.getgrnam(name)
    except KeyError:
        raise ConfigError(f"site.group: there is no group {name!r}") from None


def _is_roots_alone(status: os.stat_result) -> bool:
    return status.st_uid == 0 and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _give_directory(path: Path, account: pwd.struct_passwd, mode: int) -> None:
    """Make it the account's. Root changes only one that nobody else can have put anything in."""
    mask = os.umask(0o022)
    path.mkdir(mode, parents=True, exist_ok=True)
    os.umask(mask)
    directory = os.open(path, os.O_PATH | os.O_DIRECTORY)
    status, here = os.fstat(directory), Path(f"/proc/self/fd/{directory}")
    if status.st_uid == account.pw_uid:
        return
    entries = list(here.iterdir()) if _is_roots_alone(status) and not path.is_symlink() else None
    if entries is None or not all(_STATE_FILE.fullmatch(entry.name) for entry in entries):
        raise ConfigError(f"{path} must belong to {account.pw_name}, or be a new directory")
    here.chmod(mode)
    for entry in entries:
        os.lchown(entry, account.pw_uid, account.pw_gid)
    os.chown(here, account.pw_uid, account.pw_gid)


def _make_socket_directory(path: Path, account: pwd.struct_passwd) -> None:
    if not (path.is_dir() and any(path.iterdir())):
        _give_directory(path, account, 0o755)


def refuse_as_root(state: Path) -> None:
    if os.geteuid() == 0 and state.exists() and state.stat().st_uid:
        raise ConfigError(f"{state} belongs to another account; name that with --service-user")
