"""How one scheduler's directives, the comments at the top of a batch script, are read."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import define, evolve, field

from besgate.backend import Settings
from besgate.model import Job, Resources, Surroundings
from besgate.model.resources import with_totals
from besgate.model.sweeps import Loop, check_parameters, sweep_values

_MAX_LISTED = 100_000
_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10})(?::([0-9]{1,10}))?)?")
_BEFORE_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|\\.|(?!\s#).)*""")


def parse_integer(text: str, least: int = 1) -> int:
    """The whole number in a directive. Raises `ValueError` for any other text, or one below
    `least`."""
    if not re.fullmatch(r"[+-]?[0-9]{1,10}", text) or int(text) < least:
        raise ValueError(f"{text!r:.80} is not a whole number from {least} up")
    return int(text)


@define(kw_only=True)
class ScriptDraft:
    """What a script's directives have said so far. The submitted job's own fields will override it.

    A pattern is text in which placeholders such as `${native_id}` are filled in when the job
    starts, and `$$` is a dollar sign.
    """

    job: Job
    """The job as it was submitted, with its script."""
    settings: Settings | None
    """The settings of the job's backend, or None if that is not the dialect's own scheduler."""
    surroundings: Surroundings | None = None
    """Those that the job will have. The `export` methods keep this up to date."""
    fields: dict[str, Any] = field(factory=dict)
    """Values for the fields of `Job`, by name. A relative `working_directory` starts where the
    script was submitted, or else at `~`."""
    resources: dict[str, Any] = field(factory=dict)
    """Values for the fields of `Resources`, by name."""
    environment: dict[str, str] = field(factory=dict)
    """Variables for the job."""
    patterns: set[str] = field(factory=set)
    """The streams and variables whose values are patterns. `set_pattern` keeps this up to date."""
    native: dict[str, str] = field(factory=dict)
    """The directives that have no field, under the names that the JSDL filter takes."""
    interpreter: str | None = None
    """The program to run the script with, in place of the one in its #! line."""
    notices: list[str] = field(factory=list)
    """Remarks for the user, where something will not be as under the scheduler's own command."""
    notes: dict[str, Any] = field(factory=dict)
    """Whatever the dialect must remember from `read` until `finish`."""

    @property
    def name(self) -> str | None:
        """The name that the job will have."""
        return self.job.name or self.fields.get("name") or self.job.script_name

    @property
    def wanted(self) -> Resources:
        """The resources that the job will have: the directives', under the submitted job's."""
        return with_totals(Resources(**self.resources).overlaid(self.job.resources))

    @property
    def index_variable(self) -> str | None:
        """The name of the variable that tells a sweep's members apart, if it has just one."""
        names = list(self.job.sweep or self.fields.get("sweep", ()))
        return names[0] if len(names) == 1 else None

    @property
    def index_pattern(self) -> str | None:
        """The placeholder for that variable's value."""
        return self.index_variable and f"${{{self.index_variable}}}"

    @property
    def array_pattern(self) -> str:
        """The placeholder for the id of the job's array. On its own scheduler, that is true there
        or else is no job's."""
        return "${id}" if self.settings is None else "${array_id}"

    @property
    def has_directory(self) -> bool:
        """Whether the user has chosen where the job runs. If not, it runs in a new directory, where
        nobody would look for output files."""
        own = self.job.working_directory or self.job.submit_directory
        return bool(own or self.fields.get("working_directory"))

    @property
    def submit_directory(self) -> str:
        """A pattern for the directory that the script was submitted in. Scripts `cd` to that, so a
        working directory that the submitted job has takes its place."""
        if self.job.working_directory:
            return "${directory}"
        return (self.job.submit_directory or "").replace("$", "$$") or "${directory}"

    def set_pattern(self, place: str, pattern: str) -> None:
        """Give a pattern to a place: `stdin`, `stdout`, `stderr` or `environment.NAME`."""
        is_pattern = "$" in pattern.replace("$$", "")
        (self.patterns.add if is_pattern else self.patterns.discard)(place)
        values = self.environment if place.startswith("environment.") else self.fields
        value = pattern if is_pattern else pattern.replace("$$", "$")
        values[place.removeprefix("environment.")] = value

    def set_output(self, stream: str, path: str | None, default: str, suffix: str = "") -> None:
        """Send a stream to the file that a directive names. All three texts are patterns.

        If `path` is a directory, the file in it is named `default`; `suffix` ends the name in
        either case. With no `path` it is in the working directory, if the job `has_directory`.
        """
        if path is None:
            if self.has_directory:
                self.set_pattern(stream, default + suffix)
        elif re.fullmatch(r"/dev/(null|stdout|stderr)", path):
            self.set_pattern(stream, path)
        elif path.endswith("/"):
            self.set_pattern(stream, path + default + suffix)
        else:
            self.set_pattern(stream, f"{path}${{if_directory}}/{default}${{end_if}}{suffix}")

    def set_variables(self, **patterns: object) -> None:
        """Set the variables that the scheduler would, to patterns. One that a directive has set
        stays as it is, and None sets nothing."""
        for name, pattern in patterns.items():
            if pattern is not None and name not in (*self.environment, self.index_variable):
                self.set_pattern(f"environment.{name}", str(pattern))

    def export(self, entries: Iterable[str]) -> None:
        """Pass variables on to the job. Each entry is `NAME=VALUE`, or the name of one of the
        submitter's."""
        job = self.job
        for entry in filter(None, entries):
            name, equals, value = entry.partition("=")
            if equals:
                self.environment[name] = value
            elif shell := self.surroundings:
                self.surroundings = evolve(shell, exported=(*shell.exported, name))
            elif name not in {*job.environment, *job.secret_environment, *job.default_environment}:
                remedy = f"pass its value with `-e {name:.80}`"
                self.notices.append(f"the job has no shell's ${name:.80} to take; {remedy}")

    def export_all(self, option: str) -> None:
        """For an option that copies the submitter's whole environment. If their shell is on
        another machine, this tells them that the job will not have it."""
        if self.surroundings:
            self.surroundings = evolve(self.surroundings, all_variables=True)
        elif not self.job.default_environment:
            kind = "a clean" if self.job.clean_environment else "your login"
            self.notices.append(f"{option} gives the job {kind} environment, not a shell's")

    def export_none(self, option: str) -> None:
        """For an option that leaves the submitter's environment out, but for what `export`
        names."""
        if self.surroundings:
            self.surroundings = evolve(self.surroundings, all_variables=False)

    def notice_use(self, variable: str, remark: str) -> None:
        """If the script's commands use the variable, tell the user "the script uses $VARIABLE,
        which REMARK"."""
        lines = (self.job.script or "").split("\n")
        commands = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
        if re.search(rf"\b{variable}\b", commands):
            self.notices.append(f"the script uses ${variable}, which {remark}")

    @property
    def indices(self) -> Sequence[int]:
        """The values of `index_variable`, if they are all whole numbers, in order."""
        if not (name := self.index_variable):
            return ()
        values = sweep_values(check_parameters(self.job.sweep or self.fields["sweep"])[name])
        if isinstance(values, Loop):
            numbers = values.start, values.end, values.step
            if any(number != int(number) for number in numbers):
                return ()
            first, last, step = map(int, numbers)
            return range(first, last + 1, step) if step > 0 else range(first, last - 1, step)[::-1]
        are_whole = all(re.fullmatch(r"[0-9]{1,10}", value) for value in values)
        return sorted(map(int, values)) if are_whole else ()

    def set_array(self, variable: str, text: str) -> Sequence[range]:
        """Make the job a sweep, whose members find their index in that variable.

        `1,4-20:2%5` is 1 and every other index from 4 to 20, five at a time.
        """
        indices, percent, at_once = text.partition("%")
        ranges = []
        for part in indices.strip("[]").split(","):
            if not (found := _RANGE.fullmatch(part.strip())):
                raise ValueError(f"{text!r:.80} is not a list of indices such as 1-100 or 4-20:2")
            first, last, step = found[1], found[2] or found[1], found[3] or "1"
            ranges.append(range(int(first), int(last) + 1, parse_integer(step)))
        if not all(ranges):
            raise ValueError("a range of indices is empty")
        if len(ranges) == 1:
            values: Any = f"{ranges[0].start}..{ranges[0][-1]}:{ranges[0].step}"
        elif sum(map(len, ranges)) >= _MAX_LISTED:
            raise ValueError(f"a list of ranges must have under {_MAX_LISTED:,} indices")
        else:
            values = sorted({index for each in ranges for index in each})
        self.fields["sweep"] = {variable: values}
        if len(self.job.sweep) > 1:
            self.notices.append(
                "the job's sweep replaces the script's array, and has no single index "
                f"for ${variable} or for the names of files"
            )
        if percent:
            self.fields["max_concurrent"] = parse_integer(at_once, 0) or None
        return ranges


class Dialect(ABC):
    """Reads one scheduler's directives. Each must become part of the job or raise: none may be
    passed over."""

    name: str
    """The name of the scheduler's driver."""
    prefix: str
    """What a directive's line begins with, such as `#JOB`."""
    whole_script: bool = False
    """Whether the scheduler also reads the directives that follow the first command."""
    indented: bool = False
    """Whether the scheduler also reads the directives that are indented."""

    passes_on: frozenset[str] = frozenset()
    """What the scheduler's own command takes from the submitter's shell by default: any of
    "variables", "limits" and "umask"."""

    logs_in: bool = False
    """Whether a job that has all those variables reads the login profile too."""

    def options_in(
        self, variables: Mapping[str, str], draft: ScriptDraft
    ) -> Iterable[tuple[str, Sequence[str]]]:
        """Each of the submitter's variables that the scheduler's own command takes for an option:
        its name, and words for `read`. They follow the directives. Of a job that is no script,
        they can set only the resources and the native options."""
        return ()

    def words(self, text: str) -> Sequence[str]:
        """Split what follows the prefix. By default as a shell would, with nothing expanded."""
        uncommented = _BEFORE_COMMENT.match(text)
        return shlex.split(uncommented[0] if uncommented else "")

    @abstractmethod
    def read(self, words: Sequence[str], draft: ScriptDraft) -> None:
        """Put what one line says into the draft. Raise `ValueError` with the cause; the service
        adds which line it was."""

    @abstractmethod
    def finish(self, draft: ScriptDraft) -> None:
        """After the last line: add the scheduler's defaults, and the variables that scripts
        expect."""
