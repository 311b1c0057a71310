"""Help for schedulers that are driven by commands: running those, and reading what they print."""

import contextlib
import errno
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from attrs import frozen

from besgate.backend.attempts import (
    Accepted,
    BackendError,
    Deferred,
    Rejected,
    Submission,
    Unavailable,
)

T = TypeVar("T")

_BATCH_SECONDS = 2.0
_PREFIXES = "bkmgtp"
_DIGITS = r"\d{1,20}(?!\d)"
_CLOCK = re.compile(rf"(?:({_DIGITS})-)?(?:(?:({_DIGITS}):)?({_DIGITS}):)?({_DIGITS})(?:\.\d+)?")


@frozen
class CommandOutput:
    """What a command that has ended left: its exit status and both streams."""

    program: str
    status: int
    stdout: str
    stderr: str

    @property
    def message(self) -> str:
        """What the command said, on one line, to serve as a reason."""
        lines = (self.stderr.strip() or self.stdout.strip()).splitlines()
        said = "; ".join(line.strip() for line in lines if line.strip())
        return said or f"{self.program} exited with status {self.status} and said nothing"

    def check(self, harmless: str = "(?!)") -> str:
        """Return `stdout`. If the command failed, raise `BackendError`, unless the regular
        expression `harmless` is found in every line of its complaint."""
        complaints = (self.stderr.strip() or self.stdout.strip()).splitlines() or [""]
        if self.status and not all(re.search(harmless, line) for line in complaints):
            raise BackendError(self.message)
        return self.stdout


def run_command(
    argv: Sequence[str],
    *,
    timeout: float,
    environment: Mapping[str, str],
    stdin: str = "",
    directory: Path | None = None,
) -> CommandOutput:
    """Run a command, with no shell and with a time limit that also ends its children."""
    program = Path(argv[0]).name
    try:
        process = subprocess.Popen(
            [argument.encode(errors="surrogateescape") for argument in argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**environment, "LC_ALL": "C"},
            cwd=directory,
            start_new_session=True,
        )
    except OSError as error:
        # One job's oversized options must not look like an outage, and so hold up everyone's.
        kind = Rejected if error.errno == errno.E2BIG else Unavailable
        raise kind(f"cannot run {argv[0]}: {error.strerror}") from None
    with process:
        try:
            streams = process.communicate(os.fsencode(stdin), timeout)
        except subprocess.TimeoutExpired as expiry:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            said = " ".join((expiry.stderr or b"").decode(errors="replace").split())
            message = f"{program} did not answer within {timeout:g} s"
            raise BackendError(f"{message}: {said}" if said else message) from None
    status = process.returncode
    del process  # it has a copy of the output, which for a large queue is tens of megabytes
    return CommandOutput(program, status, *(stream.decode(errors="replace") for stream in streams))


def submitted_id(
    output: CommandOutput,
    pattern: str,
    errors: Sequence[tuple[type[BackendError], str]],
    options: Mapping[str, str],
) -> str:
    """Return the id that a submit command printed: the group of `pattern`, which matches a line.
    It is an `Accepted`, whose warnings are the other lines.

    If the command failed, raise the first kind in `errors` whose pattern is in its message, or else
    a plain `BackendError`. Commands repeat what they refuse, and a queue's name must not pass for
    an outage. So `Deferred` and `Unavailable` are passed over if their pattern is also in one of
    the job's `options`.
    """
    id_line = re.compile(rf"^\s*{pattern}\s*$", re.MULTILINE)
    ids = set(id_line.findall(output.stdout))
    if len(ids) == 1 and not output.status:
        said = map(str.strip, f"{output.stderr}\n{id_line.sub('', output.stdout)}".splitlines())
        return Accepted(ids.pop(), filter(None, said))
    for kind, words in errors if output.status and not ids else ():
        echoed = kind in (Deferred, Unavailable) and any(
            re.search(words, v) for v in options.values()
        )
        if re.search(words, output.message) and not echoed:
            raise kind(output.message)
    raise BackendError(output.message)


def submit_each(
    submit: Callable[[Submission], str], submissions: Sequence[Submission], at_once: int = 1
) -> list[str | BackendError | None]:
    """`Backend.submit` for a scheduler that takes one job with each call, `at_once` at a time.

    `submit` returns a native id, or raises. Once the scheduler is slow, or fails in a way that
    would hit every job, the rest are left untried. The first job goes alone, to find that out.
    """
    answers: list[str | BackendError | None] = [None] * len(submissions)
    deadline = time.monotonic() + _BATCH_SECONDS

    def offer(index: int) -> None:
        nonlocal deadline
        if index and time.monotonic() > deadline:
            return
        try:
            answers[index] = submit(submissions[index])
        except BackendError as error:
            answers[index] = error
            deadline = deadline if isinstance(error, Rejected) else 0

    if submissions:
        offer(0)
    with ThreadPoolExecutor(at_once) as threads:
        list(threads.map(offer, range(1, len(submissions))))
    return answers


def in_batches(items: Sequence[T], size: int = 5000) -> Iterator[Sequence[T]]:
    """Split a list, such as of job ids, into slices that are short enough for a command line."""
    return (items[start : start + size] for start in range(0, len(items), size))


def read_number(text: str | None) -> float | None:
    """The number that the text begins with, or None."""
    number = re.match(rf"\s*(-?{_DIGITS}(?:\.\d+)?)", text or "")
    return float(number[1]) if number else None


def read_count(text: str | None) -> int | None:
    """The whole part of the number that the text begins with, or None."""
    number = read_number(text)
    return None if number is None else int(number)


def read_seconds(text: str | None) -> int | None:
    """The seconds in `90`, `01:30`, `100:00:00` or `2-12:00:00`, or None."""
    if not (clock := _CLOCK.fullmatch((text or "").strip())):
        return None
    days, hours, minutes, seconds = map(int, clock.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def read_size(text: str | None, unit: str = "b") -> int | None:
    """The bytes in `23.5G`, `512kb` or `5 Mbytes`, or None. Prefixes are powers of 1024, and a bare
    number has the `unit`, one of the letters of `bkmgtp`."""
    size = re.fullmatch(rf"({_DIGITS}(?:\.\d+)?) ?(?:([{_PREFIXES}])[a-z]*)?", (text or "").lower())
    return round(float(size[1]) * 1024 ** _PREFIXES.index(size[2] or unit)) if size else None


def read_stanzas(text: str, heading: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the name and the values of each record: a heading, then indented `key = value` lines.

    `heading` is a regular expression whose one group is the name. A line that begins with a tab
    continues the one before. Users' text comes late in a record and can hold line ends, so a key's
    first value is the real one.
    """
    _, *parts = re.split(rf"^{heading}$", text.replace("\n\t", ""), flags=re.MULTILINE)
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        yield name, dict(reversed(re.findall(r"^ +([\w.-]+) = (.*)$", body, re.MULTILINE)))


def read_tail(path: Path, size: int) -> str:
    """The last `size` bytes of a file as text. It is empty if no regular file is there."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - size, 0))
        return file.read(size).decode(errors="replace")
