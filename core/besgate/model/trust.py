"""Checking who can write a file that grants access."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from besgate.model.errors import ConfigError


def check_trusted(path: Path, *, entries: bool = True) -> None:
    """Raise `ConfigError` if anyone but root and this account could change what `path` leads to, or
    a directory's `entries`. What is not there is left for its reader to report."""
    if sys.platform == "win32":  # only the service has such files
        raise NotImplementedError
    paths = [path.absolute()]
    with contextlib.suppress(OSError):
        paths += (e for e in paths[0].iterdir() if e.name[0] != ".") if entries else ()
    owners = {0, os.geteuid(), Path("/").stat().st_uid}  # which in a user namespace is not 0
    itself = Path(os.path.realpath(path))
    given = set(_own_directories()) - {itself}
    for step in dict.fromkeys(s for each in paths for s in _steps(each, set()) if s not in given):
        with contextlib.suppress(OSError):
            if fault := _fault(step, owners, is_above=step != itself):
                raise ConfigError(
                    f"{path} grants access, so it must be root's or the service's, and writable by "
                    f"no one else; but {fault}"
                )


def _own_directories() -> Iterator[Path]:
    """Whoever can change the way to an account's home has the account already, and a researcher
    cannot mend the group's directory that it is in."""
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        if path := os.environ.get(name):
            yield from _steps(Path(path).absolute(), set())


def _steps(path: Path, links: set[Path]) -> Iterator[Path]:
    """Every directory, link and file that is passed in opening the path."""
    for part in (*reversed(path.parents), path):
        yield (step := Path(os.path.realpath(part.parent), part.name))
        with contextlib.suppress(OSError):
            if step not in links and step.is_symlink():
                links.add(step)
                yield from _steps(step.parent / step.readlink(), links)


def _fault(path: Path, owners: set[int], is_above: bool) -> str | None:
    status = path.lstat()
    mode = status.st_mode
    if status.st_uid not in owners:
        return f"{path} belongs to uid {status.st_uid}"
    if stat.S_ISLNK(mode) or stat.S_ISCHR(mode):
        return None
    if is_above and stat.S_ISDIR(mode) and mode & stat.S_ISVTX:  # as /tmp is
        return None
    if mode & stat.S_IWOTH or (mode & stat.S_IWGRP and not _has_private_group(path, status)):
        return f"others can write {path}. Run: chmod go-w {path}"
    return None


def _has_private_group(path: Path, status: os.stat_result) -> bool:
    """Many systems give each account a group of its own, and a umask of 002. With an ACL, the
    group's bits stand for others as well."""
    if sys.platform == "win32":
        raise NotImplementedError
    import grp  # Windows has neither, and the client imports this module
    import pwd

    with contextlib.suppress(OSError):
        if "system.posix_acl_access" in os.listxattr(path):
            return False
    try:
        group, owner = grp.getgrgid(status.st_gid), pwd.getpwuid(status.st_uid).pw_name
    except KeyError:
        return False
    return {group.gr_name, *group.gr_mem} == {owner}
