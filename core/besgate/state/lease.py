"""The lock on a state that several hosts can see. It relies on no file lock, and on no clock.

Each service holds a lease: the directory `tenures/N`, with a copy of the database of its own.

    holder.json   which process has it
    pulse/        the heartbeat, touched every second. Its removal ends the lease, for good
    leave         not empty once someone has asked the holder to stop
    outdated      not empty once the next command is to replace the holder
    no-jobs       not empty if the holder stopped with no unfinished job
    address       where a personal service listens, once it is ready

A successor ends the lease first, and then copies the database. The holder commits first, and then
checks that its lease lasts. So whatever it acknowledges is in the copy, and one that was only
frozen wakes up with files that nobody reads. The heartbeat says when a takeover is due, but a
wrong guess costs only a restart.
"""

import errno
import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Literal, Self, get_args

import attrs
from attrs import frozen

from besgate.model import ConfigError, own_files

BEAT_SECONDS = 1.0
Mark = Literal["leave", "outdated", "no-jobs"]

_FOLDER = "tenures"
_LAPSE_SECONDS = 15.0
_LEAST_WATCH_SECONDS = 3.0  # another host's clock may be far behind ours


class StateInUse(ConfigError):
    pass


@frozen
class Holder:
    host: str
    machine: str
    """The boot and the pid namespace, in which a pid means one process. Host names can repeat."""
    pid: int

    @classmethod
    def current(cls) -> Self:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = Path("/proc/self/ns/pid").readlink()
        return cls(os.uname().nodename, f"{boot} {namespace}", os.getpid())

    @property
    def is_here(self) -> bool:
        return self.machine == self.current().machine

    @property
    def has_exited(self) -> bool:
        """False for one on another host, where there is no telling."""
        try:
            return self.is_here and ") Z " in Path(f"/proc/{self.pid}/stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return True

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


@frozen
class StateLease:
    directory: Path

    @classmethod
    def all(cls, state: Path) -> list[Self]:
        """Newest first. The newest is never removed, so the numbers only grow."""
        found = (cls(path) for path in state.glob(f"{_FOLDER}/*") if path.name.isdecimal())
        return sorted(found, key=lambda each: each.number, reverse=True)

    @classmethod
    def newest(cls, state: Path) -> Self | None:
        return next(iter(cls.all(state)), None)

    @classmethod
    def of(cls, database: Path) -> Self | None:
        """The lease that a database is in. It goes by the path, as the files may be gone."""
        folder = database.parent
        return cls(folder) if folder.parent.name == _FOLDER and folder.name.isdecimal() else None

    @classmethod
    def begin(cls, state: Path) -> Self:
        """Take the next lease for this process, and end all before it."""
        (state / _FOLDER).mkdir(0o700, exist_ok=True)
        last = cls.newest(state)
        if last and (holder := last.live_holder()):
            raise StateInUse(f"another service ({holder}) is already using {state}")
        own = cls(state / _FOLDER / str(last.number + 1 if last else 1))
        # The number is also free when it has been used and cleared away since we looked.
        if not (own._create() and cls.newest(state) == own):
            raise StateInUse(f"another service has just begun to use {state}")
        for earlier in own.predecessors():
            earlier.end()
        return own

    def _create(self) -> bool:
        draft = Path(tempfile.mkdtemp(dir=self.directory.parent, prefix="."))
        try:
            (draft / "pulse").mkdir(0o700)
            for mark in get_args(Mark):  # from the start, as NFS remembers that one was absent
                (draft / mark).touch()
            holder = json.dumps(attrs.asdict(Holder.current()))
            own_files.replace_file(draft / "holder.json", holder, durable=True)
            draft.rename(self.directory)  # atomic, and refused if that is there and not empty
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
            return False
        return True

    @property
    def number(self) -> int:
        return int(self.directory.name)

    @property
    def state(self) -> Path:
        return self.directory.parents[1]

    def predecessors(self) -> list[Self]:
        return [each for each in self.all(self.state) if each.number < self.number]

    def live_holder(self) -> Holder | None:
        """Its holder, if alive. For another host's, this waits for a beat, or for the lapse."""
        if not (record := self._read("holder.json")):
            return None
        holder = Holder(**json.loads(record))
        if holder.has_exited or (first := self._last_beat()) is None:
            return None
        left = _LAPSE_SECONDS - max(time.time() - first, 0)
        if holder.is_here and left > 0:
            return holder
        deadline = time.monotonic() + max(left, _LEAST_WATCH_SECONDS)
        while (latest := self._last_beat()) == first and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 10)
        return None if latest in (first, None) else holder

    def _last_beat(self) -> float | None:
        with _UnlessGone():
            opened = os.open(self._heartbeat, os.O_RDONLY)  # NFS may answer a stat from its cache
            try:
                return os.fstat(opened).st_mtime
            finally:
                os.close(opened)
        return None

    def beat(self) -> bool:
        """Touch the heartbeat. False if the lease has ended."""
        with _UnlessGone():
            os.utime(self._heartbeat, (now := time.time(), now))
            return True
        return False

    def lasts(self) -> bool:
        with _UnlessGone():
            self._heartbeat.chmod(0o700)  # a change, which no cache can answer for the server
            return True
        return False

    def end(self) -> None:
        with _UnlessGone():
            self._heartbeat.rmdir()

    def mark(self, name: Mark) -> None:
        with _UnlessGone(), (self.directory / name).open("a") as mark:
            mark.write("yes")

    def has_mark(self, name: Mark) -> bool:
        return bool(self._read(name))

    def publish(self, address: Path) -> None:
        own_files.replace_file(self.directory / "address", str(address))

    @property
    def address(self) -> Path | None:
        return Path(text) if (text := self._read("address")) else None

    @property
    def _heartbeat(self) -> Path:
        return self.directory / "pulse"

    def _read(self, name: str) -> str | None:
        with _UnlessGone():
            return (self.directory / name).read_text()
        return None


class _UnlessGone:
    """Suppresses the error for a file that is gone, which on NFS may be a stale handle."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.ESTALE)
