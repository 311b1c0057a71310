"""besgate's own files: where they are, writing one whole, and checking who else could write it."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from besgate.model.errors import ConfigError

CLIENT_FILE = "client.toml"
SITE_CONFIG = Path("/etc/besgate/besgate.toml")
SITE_SOCKET = Path("/run/besgate/besgate.sock")


def replace_file(path: Path, content: str, mode: int = 0o600, *, durable: bool = False) -> None:
    """Write a file so that a reader sees all of the old one or all of the new one."""
    draft = f"{str(path).removesuffix(path.name)}.{path.name}.{os.urandom(6).hex()}"
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(content.encode(errors="surrogateescape"))
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.chmod(draft, mode)  # noqa: PTH101 (a `Path` takes longer to make than the file)
        os.replace(draft, path)  # noqa: PTH105
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise


def create_file(path: Path, content: str) -> None:
    """Durably and for its owner alone, unless it is there. Of several who try at once, one wins."""
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    replace_file(draft, content, durable=True)
    try:
        os.link(draft, path)
    except FileExistsError:
        pass
    finally:
        draft.unlink()


def user_directory(variable: str, fallback: str) -> Path:
    """besgate's folder in one of the XDG base directories."""
    return Path(os.environ.get(variable) or Path.home() / fallback) / "besgate"


def default_state_directory() -> Path:
    return user_directory("XDG_STATE_HOME", ".local/state")


def make_private(directory: Path) -> None:
    """Make it, and those above it that are missing, closed to others whatever the umask."""
    try:
        directory.mkdir(0o700, exist_ok=True)
    except FileNotFoundError:
        make_private(directory.parent)
        directory.mkdir(0o700, exist_ok=True)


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
