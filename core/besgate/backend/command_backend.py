"""Schedulers that are driven by commands: running those, reading what they print, and a base."""

import contextlib
import errno
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import ClassVar, TypeVar

from attrs import field, frozen
from attrs.validators import gt

from besgate.backend.attempts import (
    Accepted,
    BackendError,
    Deferred,
    Handle,
    Rejected,
    Report,
    Submission,
    Unavailable,
)
from besgate.backend.interface import Backend, Settings
from besgate.model import Action, Outcome, Phase

T = TypeVar("T")

_BATCH_SECONDS = 2.0
_OUTPUT_TAIL_BYTES = 8192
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
            process_group=0,  # as a session of its own, it would get a share of the CPUs too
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
) -> Accepted:
    """Return the id that a submit command printed: the group of `pattern`, which matches a line.
    Its warnings are the other lines.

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


@frozen(kw_only=True)
class CommandSettings(Settings):
    commands: Path | None = None
    """The directory of the scheduler's commands, if they are not in PATH."""
    environment: Mapping[str, str] = field(factory=dict)
    """Variables for those commands, such as where the cluster's configuration is. Few of the
    service's own reach them, and at a site none."""
    concurrent_submits: int = field(default=3, validator=gt(0))
    """How many submit commands run at once for one user. That many jobs may change places in the
    scheduler's queue, unless one of them waits for others by their name."""


SettingsT = TypeVar("SettingsT", bound=CommandSettings)


class CommandBackend(Backend[SettingsT]):
    """A backend that runs a scheduler's commands, with a time limit and a known environment.

    A subclass writes `submit_one`, `find`, `nodes` and `queues`, and has `programs` and either
    `cancel_program` or `cancel_commands`. Every pattern here is a regular expression.
    """

    settings_class: ClassVar[type[Settings]] = CommandSettings
    programs: ClassVar[Sequence[str]]
    """The names of all the commands that it runs. `diagnose` looks for each."""
    inherited_variables: ClassVar[str] = ""
    """A pattern for the names of the service's environment variables that the commands get,
    besides PATH. Name none that acts as an option, or that a submit command copies into the job."""
    fixed_variables: ClassVar[Sequence[tuple[str, str]]] = ()
    """Names and values that those commands always get."""
    ordering_options: ClassVar[Sequence[str]] = ()
    """The options by which a job can wait for those of some name that were submitted before it."""
    cancel_program: ClassVar[str]
    """The one of `programs` that takes job ids and ends those jobs."""
    cancel_harmless: ClassVar[str] = "(?!)"
    """A pattern for the lines with which a cancel command fails for a job that is gone, or reports
    one that it has ended."""
    control_commands: ClassVar[Mapping[Action, Sequence[str]]] = {}
    """For each action that the scheduler has: one of `programs` and its options. Job ids are
    added."""
    message_prefix: ClassVar[str] = "(?!)"
    """A pattern for what begins the scheduler's own lines in a job's output."""
    last_words: ClassVar[Sequence[tuple[Outcome, str]]] = ()
    """Patterns for what the scheduler writes to `output_file` when it ends a job, each with the
    outcome that it means. The first that is found decides. Its match, or its group if it has one,
    is the reason."""

    @abstractmethod
    def submit_one(self, submission: Submission) -> str:
        """Submit one job and return its native id, or raise. See `submitted_id`."""

    def submit(self, submissions: Sequence[Submission]) -> Sequence[str | BackendError | None]:
        in_order = any(each.options.keys() & self.ordering_options for each in submissions)
        at_once = 1 if in_order else self.settings.concurrent_submits
        return submit_each(self.submit_one, submissions, at_once)

    def cancel(self, handles: Sequence[Handle]) -> Sequence[BackendError | None]:
        wanted = {(handle.tag, handle.native_id) for handle in handles}
        live = [r for r in self.find(handles) if (r.tag, r.native_id) in wanted and r.needs_cancel]
        self._ask_all(self.cancel_commands(live), self.cancel_harmless)
        return [None] * len(handles)

    def cancel_commands(self, jobs: Sequence[Report]) -> Iterable[Sequence[str]]:
        """The commands that end these jobs, each one of `programs` and its arguments. Override this
        if a command takes only one job, or depends on the job's phase."""
        return ([self.cancel_program, *ids] for ids in in_batches([j.native_id for j in jobs]))

    def control(self, action: Action, handles: Sequence[Handle]) -> None:
        if action not in self.control_commands:
            return super().control(action, handles)
        batches = in_batches([handle.native_id or "" for handle in handles])
        return self._ask_all([*self.control_commands[action], *ids] for ids in batches)

    def _ask_all(self, commands: Iterable[Sequence[str]], harmless: str = "(?!)") -> None:
        """All run before a complaint is raised, so that one job's trouble holds up no other."""
        outputs = [self.run([self.program(name), *arguments]) for name, *arguments in commands]
        for output in outputs:
            output.check(harmless)

    def output_file(self, handle: Handle) -> Path:
        """Where the scheduler is told to put the job script's own output."""
        return handle.submitted.directory / f"scheduler.{handle.tag}.out"

    def postmortem(self, handle: Handle) -> Report | None:
        output = read_tail(self.output_file(handle), _OUTPUT_TAIL_BYTES)
        for outcome, pattern in self.last_words:
            if said := re.search(pattern, output):
                return Report(
                    tag=handle.tag,
                    native_id=handle.native_id or "",
                    phase=Phase.DONE,
                    outcome=outcome,
                    reason=f"the scheduler says: {said[said.lastindex or 0]}",
                )
        return None

    def last_messages(self, handle: Handle) -> str:
        lines = read_tail(self.output_file(handle), _OUTPUT_TAIL_BYTES).splitlines()
        words = [self.message_prefix, *(pattern for _, pattern in self.last_words)]
        return "".join(f"{line}\n" for line in lines if any(re.search(w, line) for w in words))

    def arguments(self, options: Mapping[str, str]) -> Sequence[str]:
        """Options as the submit command takes them. By default `h` is `-h`, `q` is `-q VALUE`,
        and `l.mem` is `-l mem=VALUE`."""
        words: list[str] = []
        for name, value in options.items():
            letter, _, member = name.partition(".")
            words += filter(None, (f"-{letter}", "=".join(filter(None, (member, value)))))
        return words

    def native_specification(self, options: Mapping[str, str]) -> str:
        arguments = self.arguments(options)
        # Each library splits the text in its own way.
        if odd := [word for word in arguments if re.search(r"""[\s'"\\]""", word)]:
            raise Rejected(f"a DRMAA native specification cannot hold a space or quote: {odd[0]}")
        return " ".join(arguments)

    def program(self, name: str) -> str:
        """The first word of a command line: one of `programs`, in the site's `commands`
        directory."""
        return str(self.settings.commands / name) if self.settings.commands else name

    def run(
        self,
        argv: Sequence[str],
        *,
        stdin: str = "",
        directory: Path | None = None,
        variables: Mapping[str, str] | None = None,
        group: str | None = None,
    ) -> CommandOutput:
        """Run a command line that begins with `self.program(...)`, whatever its status. `group`
        is a `Submission.group`."""
        environment = {**self.environment, **(variables or {})}
        if group:
            # `sg` is setuid, and so loses these.
            lost = (
                f"{n}={environment[n]}" for n in ("LD_LIBRARY_PATH", "TMPDIR") if n in environment
            )
            argv = ["sg", group, "-c", shlex.join(["exec", "env", *lost, *argv])]
        return run_command(
            argv,
            timeout=self.settings.timeout,
            environment=environment,
            stdin=stdin,
            directory=directory,
        )

    def ask(self, name: str, *arguments: str, harmless: str = "(?!)") -> str:
        """Run one of `programs` and return its output. A failure raises, as in
        `CommandOutput.check`."""
        return self.run([self.program(name), *arguments]).check(harmless)

    @cached_property
    def environment(self) -> Mapping[str, str]:
        """The variables that the commands get."""
        inherited = re.compile(f"PATH|{self.inherited_variables}")
        own = {name: value for name, value in os.environ.items() if inherited.fullmatch(name)}
        return {**own, **dict(self.fixed_variables), **self.settings.environment}

    def run_in_utc(self, name: str, *arguments: str) -> CommandOutput:
        """Run one of `programs` that takes or prints local times, with UTC as its time zone. In
        most other zones, one hour of each year comes twice."""
        return self.run([self.program(name), *arguments], variables={"TZ": "UTC0"})

    def diagnose(self) -> Iterator[str]:
        path = self.environment.get("PATH", "")
        if absent := [p for p in self.programs if not shutil.which(self.program(p), path=path)]:
            yield (
                f"cannot find {', '.join(absent)} in {self.settings.commands or 'PATH'}. Install "
                "the scheduler's client, or set the backend's `commands` to its directory"
            )
