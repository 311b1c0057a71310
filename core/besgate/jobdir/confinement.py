"""Reaching files without being led out of a job's directory or a user's roots; and their drafts."""

import contextlib
import hashlib
import os
import re
import stat
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from besgate.backend import Rejected
from besgate.model.paths import group_of

_FLUSH_SECONDS = 0.1

_DRAFT = re.compile(r"\.besgate-[0-9a-f]+\.part")
MAX_DEPTH = 64


def beside(path: Path, token: str | None = None) -> Path:
    """The name of a draft for the file. With a token, the same draft can be found again."""
    return path.with_name(f".besgate-{token or os.urandom(12).hex()}.part")


def beside_for(path: Path, purpose: str) -> Path:
    return beside(path, hashlib.sha256(os.fsencode(purpose)).hexdigest()[:24])


def is_draft(name: str) -> bool:
    return _DRAFT.fullmatch(name) is not None


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    with closing(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def flushing(path: Path) -> Iterator[None]:
    """Flush a file while it is being fetched, or the disk would begin only after the network."""

    def keep_up() -> None:
        while not done.wait(_FLUSH_SECONDS):
            with contextlib.suppress(FileNotFoundError):
                flush(path)

    done = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        flusher = thread.submit(keep_up)
        try:
            yield
        finally:
            done.set()
    flusher.result()  # the kernel reports a failure only once


def confined(
    base: Path, name: str, roots: Sequence[Path] = (), real: Callable[..., str] = os.path.realpath
) -> Path:
    """The path with every link resolved. It must be in one of `roots`, or with none, in `base`.

    `real` resolves directories. It may remember them, as `held` refuses a link that comes later.
    """
    folder, last = os.path.split(os.path.join(base, name))
    path = os.path.join(real(folder), last)
    path = os.path.realpath(path) if os.path.islink(path) else os.path.normpath(path)
    if any(f"{path}/".startswith(os.path.join(real(root), "")) for root in roots or [base]):
        return Path(path)
    bounds = ", ".join(map(str, roots or [base]))
    if any(map((base / name).is_relative_to, roots or [base])):
        raise Rejected(f"{name} leads out of {bounds} by a symbolic link")
    raise Rejected(f"{base / name} is outside the directories that the site allows: {bounds}")


def bounded(path: Path, bounds: Sequence[Path] | None) -> Path:
    """The path with every link resolved, which must be within a job's `bounds` if it has any."""
    if bounds is None:
        return path
    real = Path(os.path.realpath(path))
    for bound in bounds:
        # Links above a job's directory are the site's. Below, the job could have made them.
        above = Path(group_of(str(bound.parent)) or bound.parent).parent
        if real.is_relative_to(os.path.realpath(above) / bound.relative_to(above)):
            return real
    raise Rejected(f"{path} leads out of the files of your own jobs")


def unfollowed(base: Path, name: str, roots: Sequence[Path] = ()) -> Path:
    """As `confined`, but if the last part is a link, this is the link itself."""
    return confined(base, str(Path(name).parent), roots) / Path(name).name


@contextlib.contextmanager
def held(directory: Path, *, create: bool = False) -> Iterator[int]:
    """A descriptor for a `confined` directory. A link that a job has put in since is an error."""
    flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    descriptor = os.open("/", flags)
    try:
        for part in directory.parts[1:]:
            if create and not os.access(part, os.F_OK, dir_fd=descriptor):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(part, dir_fd=descriptor)
            above, descriptor = descriptor, os.open(part, flags, dir_fd=descriptor)
            os.close(above)
        yield descriptor
    finally:
        os.close(descriptor)


def opened(path: Path, flags: int, mode: int = 0o666) -> contextlib.AbstractContextManager[int]:
    """As `held`, for a `confined` regular file."""
    with held(path.parent, create=bool(flags & os.O_CREAT)) as folder:
        descriptor = os.open(path.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=folder)
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        return closing(descriptor)
    os.close(descriptor)
    raise Rejected(f"{path.name} is not a regular file")


def status_of(path: Path) -> os.stat_result:
    """As `held`, for a `confined` path."""
    with held(path.parent) as folder:
        return os.lstat(path.name, dir_fd=folder)


def _children(directory: Path) -> list[str]:
    with held(directory) as folder, closing(os.open(".", os.O_RDONLY, dir_fd=folder)) as readable:
        return sorted(os.listdir(readable))


def files_under(
    base: Path,
    name: str,
    skipped: list[str] | None = None,
    *,
    roots: Sequence[Path] = (),
    linked: Collection[Path] = (),
    after: str = "",
) -> Iterator[tuple[str, Path]]:
    """Each regular file under `name`: its relative name, and its path. They are in order, and
    begin `after` that relative name.

    Any other entry raises, unless there is a list to note it in as `skipped`.
    The job's `linked` inputs are no part of it, and are passed over in silence.
    """

    def walk(inner: tuple[str, ...], above: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
        whole = os.path.join(top, *inner).removeprefix("./")
        try:
            if (path := confined(base, whole, roots, real)).is_file():
                yield "/".join(inner) or ".", path
            elif path in above:
                raise Rejected(f"{whole} is a link that leads in a circle")
            elif path.is_dir():
                for child in _children(path):
                    if (parts := (*inner, child)) == last or parts < last[: len(parts)]:
                        continue
                    if not (is_draft(child) or (links and path / child in links)):
                        yield from walk(parts, (*above, path))
            elif not above or os.path.lexists(base / whole):  # or it has just been removed
                raise Rejected(f"{whole} is not a regular file")
        except (Rejected, PermissionError) as error:
            if skipped is None or not above:
                raise
            skipped.append(str(error) if type(error) is Rejected else f"{whole} cannot be read")

    top, last, real = str(Path(name)), Path(after).parts, cache(os.path.realpath)
    links = {Path(real(link.parent), link.name) for link in linked if os.path.islink(link)}
    return walk((), ())
