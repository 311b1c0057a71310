"""An rsync daemon, through the site's `rsync`. Of a file that is there, only differences travel."""

import math
import re
import tempfile
from pathlib import Path

from besgate.hookspecs import (
    IsDirectory,
    NoSuchFile,
    Remote,
    StagingSession,
    TransferError,
    allowed_addresses,
)
from besgate_staging import programs

_TRANSIENT = (10, 12, 30, 35)  # a socket, the stream, and two time-outs
_ESCAPED = re.compile(r"\\#([0-7]{3})")


def connect(remote: Remote) -> StagingSession:
    return RsyncSession(remote)


class RsyncSession(StagingSession):
    def __init__(self, remote: Remote) -> None:
        self._remote, user = remote, remote.credential.user
        if user and not re.fullmatch(r"[^\s/:@]+", user):
            raise TransferError("rsync cannot take that user name")
        server = remote.url.netloc
        if remote.confined:
            address = min(
                allowed_addresses(remote.url.hostname or "", remote.hosts or ()),
                key=lambda address: ":" in address,
            )
            server = (f"[{address}]" if ":" in address else address) + f":{remote.url.port or 873}"
        self._server = f"rsync://{f'{user}@' if user else ''}{server}"

    def _source(self, path: str) -> str:
        """The daemon would take these for a pattern."""
        name = self.decoded(path)
        return self._server + (
            re.sub(r"[*?[\\]", r"\\\g<0>", name) if set(name) & set("*?[") else name
        )

    def _rsync(self, *arguments: str) -> str:
        seconds = math.ceil(self._remote.timeout)
        done = programs.run(
            self._remote,
            [
                *("rsync", "--no-motd", "--8-bit-output", "--secluded-args", "--password-file=-"),
                *(f"--timeout={seconds}", f"--contimeout={seconds}", *arguments),
            ],
            stdin=f"{self._remote.credential.password or '-'}\n",
        )
        if done.returncode:
            said = programs.words(done).partition(" rsync error:")[0]
            if "No such file or directory" in said:
                raise NoSuchFile(said)
            transient = done.returncode in _TRANSIENT or bool(
                re.search("max connections|server greeting", said)
            )
            raise TransferError(said, transient=transient and "No space left" not in said)
        return done.stdout

    def _listing(self, source: str) -> list[tuple[bool, str]]:
        """Whether each is a directory, and its name."""
        lines = self._rsync("--list-only", "--copy-links", source).split("\n")
        rows = filter(None, (re.fullmatch(r"(\S)\S+ +\S+ \S+ \S+ (.*)", line) for line in lines))
        return [(row[1] == "d", _ESCAPED.sub(lambda e: chr(int(e[1], 8)), row[2])) for row in rows]

    def _is_directory(self, path: str) -> bool:
        return any(directory for directory, _ in self._listing(self._source(path)))

    def directory_mode(self, path: str) -> int:
        source = self._source(path).removesuffix("/") + "/"
        letters = self._rsync("--list-only", "--copy-links", source)[1:10]  # `.` comes first
        return sum(0o400 >> at for at, letter in enumerate(letters) if letter in "rwxst")

    def make_directory(self, path: str, mode: int) -> None:
        parent, _, name = self.decoded(path).rstrip("/").rpartition("/")
        if parent and name not in (".", ".."):  # or else it is the module itself
            with tempfile.TemporaryDirectory() as folder:
                (empty := Path(folder, name)).mkdir(mode)
                self._rsync("--dirs", "--mkpath", str(empty), f"{self._server}{parent}/")

    def synchronise(self, path: str, local: Path, *, inward: bool) -> bool:
        tree = "/" if (self._is_directory(path) if inward else local.is_dir()) else ""
        # What a link leads to is copied, so that none is ever made.
        options = ["--recursive", "--times", "--copy-links", "--executability", "--mkpath"]
        options.append("--ignore-times")  # its quick check misses a change within one second
        if tree and inward:  # rsync would make the topmost directory with the default mode
            local.mkdir(self.directory_mode(path) | 0o700, parents=True, exist_ok=True)
        elif tree:
            self.make_directory(path, local.stat().st_mode & 0o777 | 0o700)
        if inward:
            self._rsync(*options, self._source(path).removesuffix("/") + tree, f"{local}{tree}")
        else:
            there = self._server + self.decoded(path).removesuffix("/") + tree
            self._rsync(*options, "--exclude=.besgate-*.part", f"{local}{tree}", there)
        return True

    def fetch(self, path: str, into: Path) -> None:
        if self._is_directory(path):
            raise IsDirectory
        self._rsync("--copy-links", "--ignore-times", "--inplace", self._source(path), str(into))

    def put(self, file: Path, path: str) -> None:
        self._rsync("--mkpath", "--ignore-times", str(file), self._server + self.decoded(path))

    def exists(self, path: str) -> bool:
        try:
            return bool(self._listing(self._source(path)))
        except NoSuchFile:
            return False

    def names(self, path: str) -> list[str]:
        return [name for _, name in self._listing(self._source(path).removesuffix("/") + "/")]
