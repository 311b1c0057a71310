"""What a user asks for. JSDL, JSON and CLI flags are three spellings of `Job`."""

import enum
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import chain
from operator import attrgetter
from pathlib import PurePath
from typing import Any, ClassVar

import attrs
from attrs import field, frozen

from besgate.model import checks
from besgate.model.checks import as_tuple, doc
from besgate.model.codec import Seconds, script_bytes
from besgate.model.errors import InvalidRequest, TooLarge
from besgate.model.patterns import parts
from besgate.model.resources import Limits, Resources, as_limits, as_resources
from besgate.model.staging import FileSystem, Staging
from besgate.model.surroundings import Surroundings
from besgate.model.sweeps import Substitution, check_parameters

# Linux starts no program with a longer argument or variable, or with more than 2 MiB of them.
MAX_STRING_BYTES = 128 * 1024 - 1
MAX_COMMAND_BYTES = 1024 * 1024
MAX_SCRIPT_BYTES = 1024 * 1024
MAX_ARGUMENTS = 50_000
MAX_ENTRIES = 50_000
MAX_KEY = 255
MAX_LABELS = 1000
MAX_LABEL_BYTES = 16 * 1024  # every list of jobs carries them

STREAMS = ("stdin", "stdout", "stderr")

# The second form is how bash passes a function on, such as `module`.
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*|BASH_FUNC_[A-Za-z0-9_.:-]+(?:%%|\(\))")

_FILE_NAME = re.compile(r"[\w./~+-]{1,255}\.\w{1,10}")

# No scheduler takes a NUL, and these surrogates stand for no byte.
_NOT_IN_SCRIPTS = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")

_WARNING_SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "ALRM", "XCPU", "URG", "CONT")


class Trait(enum.Flag):
    """What a field of `Job` is. Each field states its own."""

    NONE = 0
    PATH = enum.auto()
    """It names a file, from the working directory or a file system."""
    DEPENDENCY = enum.auto()
    """It has the ids of jobs to wait for."""
    SECRET = enum.auto()
    """It is stored sealed, once for a whole sweep, and is in no reply."""
    SWEEP_WIDE = enum.auto()
    """All members of a sweep must have the same."""
    IN_JOB_SCRIPT = enum.auto()
    """Jobs that differ in it cannot be one array."""
    REPLACED = enum.auto()
    """A template's value replaces the job's."""
    FOR_TEMPLATES = enum.auto()
    """A token for templates may set it, as it lets a job run or overwrite nothing."""
    SANDBOXED = enum.auto()
    """It is only recorded, or chooses resources, or acts within a sandbox and its directory."""
    OWN_VALUE = enum.auto()
    """Jobs that differ only in it can share an admission, unless a plugin `reads` it."""


# What a token for templates may set, a sandbox allows too.
_HARMLESS = Trait.FOR_TEMPLATES | Trait.SANDBOXED
_OWN = _HARMLESS | Trait.OWN_VALUE
_OWN_PATH = Trait.PATH | Trait.REPLACED | Trait.OWN_VALUE


def _as_entries(entries: Iterable[Staging]) -> tuple[Staging, ...]:
    entries = tuple(entries)
    if entries and not all(isinstance(entry, Staging) for entry in entries):
        raise InvalidRequest("staging must hold Staging values", ["staging"])
    return entries


def _as_systems(systems: Iterable[FileSystem]) -> tuple[FileSystem, ...]:
    return tuple(systems)


def _as_substitutions(substitutions: Iterable[Substitution]) -> tuple[Substitution, ...]:
    return tuple(substitutions)


def _as_sweep(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    return {} if parameters == {} else check_parameters(parameters)


def _as_signal(name: str | None) -> str | None:
    if name is None:
        return None
    if (short := str(name).upper().removeprefix("SIG")) not in _WARNING_SIGNALS:
        message = f"warning_signal must be one of {', '.join(_WARNING_SIGNALS)}, not {name!r:.80}"
        raise InvalidRequest(message, ["warning_signal"])
    return short


def _as_ids(ids: Any) -> tuple[Any, ...]:
    """One may stand alone. The validator refuses what is no id, by the field's name."""
    is_many = type(ids) is tuple or (isinstance(ids, Iterable) and not isinstance(ids, str | bytes))
    return tuple(ids) if is_many else () if ids is None else (ids,)


def _script(_: object, member: "attrs.Attribute[Any]", script: Any) -> None:
    if script is None:
        return
    if isinstance(script, PurePath) or (isinstance(script, str) and _FILE_NAME.fullmatch(script)):
        fix = f"in Python, give Path({str(script)!r}).read_text()"
        raise checks.invalid(member, f"is a script's text, and not its file's name; {fix}")
    checks.required(_, member, script)
    if not script:
        raise checks.invalid(member, "must not be empty")
    if ("\0" in script or not script.isascii()) and (bad := _NOT_IN_SCRIPTS.search(script)):
        line = script.count("\n", 0, bad.start()) + 1
        what = "a NUL" if bad[0] == "\0" else f"the lone surrogate U+{ord(bad[0]):04X}"
        raise checks.invalid(member, f"holds {what} on line {line}")
    _at_most(MAX_SCRIPT_BYTES, len(script_bytes(script)), "bytes in its script")


def _at_most(limit: int, size: int, what: str) -> None:
    if size > limit:
        raise TooLarge(f"the job has {size:,} {what}; the limit is {limit:,}")


def _about(traits: Trait, text: str) -> dict[str, Any]:
    return {**doc(text), "traits": traits}


def _optional(traits: Trait, text: str, check: checks.Validator) -> Any:
    return field(default=None, validator=check, metadata=_about(traits, text))


def _text(traits: Trait, text: str) -> Any:
    return _optional(traits, text, checks.filled)


def _name(traits: Trait, text: str) -> Any:
    return _optional(traits, text, checks.names)


def _flag(traits: Trait, text: str) -> Any:
    return field(default=False, metadata=_about(traits, text))


def _mapping(traits: Trait, text: str, check: checks.Validator | None = None) -> Any:
    about, is_shown = _about(traits, text), Trait.SECRET not in traits
    return field(factory=dict, hash=False, repr=is_shown, validator=check, metadata=about)


def _ids(text: str) -> Any:
    about = _about(Trait.DEPENDENCY | Trait.SWEEP_WIDE | _HARMLESS, text)
    return field(default=(), converter=_as_ids, validator=checks.counts, metadata=about)


# Without slots it is quicker to make, and a sweep makes thousands.
@frozen(kw_only=True, slots=False, field_transformer=checks.with_units)
class Job:
    """A program to run. Its text is never evaluated; only `setup` and `script` are code."""

    executable: str | None = field(
        kw_only=False,
        default=None,
        validator=checks.filled,
        metadata=_about(
            Trait.PATH | Trait.REPLACED | Trait.SANDBOXED,
            "A path, or a name to find in PATH and then in the working directory.",
        ),
    )
    arguments: tuple[str, ...] = field(
        kw_only=False,
        default=(),
        converter=checks.as_tuple,
        validator=checks.text,
        metadata=_about(_OWN, "The program's arguments."),
    )
    script: str | None = _optional(
        Trait.SANDBOXED, "In place of an executable: a script's text, run by its #! line.", _script
    )
    script_name: str | None = _text(
        Trait.NONE, "The script's file name, which names a job that has no name."
    )
    submit_directory: str | None = _text(
        Trait.NONE,
        "Where a script runs, and its relative paths start, unless a working directory is given.",
    )
    ignore_directives: bool = _flag(
        Trait.SANDBOXED, "Ignore the scheduler's directives in the script."
    )
    name: str | None = _text(_OWN, "The job's name.")
    description: str | None = _text(_OWN, "A description of the job, for people.")
    annotations: tuple[str, ...] = field(
        default=(),
        converter=checks.as_tuple,
        validator=checks.text,
        metadata=_about(_OWN, "Free text that is kept with the job."),
    )
    labels: Mapping[str, str] = _mapping(
        _OWN, "Free names and values that are kept with the job.", checks.names
    )
    application: str | None = _name(
        _HARMLESS,
        "The application that the job runs. If the site has a template of this name, it applies.",
    )
    application_version: str | None = _name(
        Trait.REPLACED | _HARMLESS, "The version of that application."
    )
    environment: Mapping[str, str] = _mapping(
        Trait.OWN_VALUE | Trait.SANDBOXED, "Environment variables.", checks.text
    )
    secret_environment: Mapping[str, str] = _mapping(
        Trait.SECRET | Trait.SWEEP_WIDE | Trait.SANDBOXED,
        "Variables that are sealed until the job ends, and never given back.",
        checks.text,
    )
    default_environment: Mapping[str, str] = _mapping(
        Trait.SECRET | Trait.SWEEP_WIDE | Trait.SANDBOXED,
        "Secret variables to set unless the scheduler or login profile sets them.",
        checks.text,
    )
    clean_environment: bool = _flag(
        Trait.REPLACED | Trait.IN_JOB_SCRIPT | Trait.SANDBOXED, "Do not read the login profile."
    )
    surroundings: Surroundings | None = _optional(
        Trait.SECRET,
        "The environment, limits, umask and group of the shell that submits it.",
        attrs.validators.optional(attrs.validators.instance_of(Surroundings)),
    )
    setup: tuple[str, ...] = field(
        default=(),
        converter=checks.as_tuple,
        validator=checks.text,
        metadata=_about(Trait.SANDBOXED, "Shell lines to run first, such as `module load gcc`."),
    )
    working_directory: str | None = _text(
        _OWN_PATH,
        "An existing absolute path, or a relative one to create in the job's own directory.",
    )
    stdin: str | None = _text(_OWN_PATH, "The file to read standard input from.")
    stdout: str | None = _text(_OWN_PATH, "The file to write standard output to.")
    stderr: str | None = _text(_OWN_PATH, "The file to write standard error to.")
    append_output: bool = _flag(
        Trait.REPLACED | Trait.SANDBOXED, "Add to the output files, where they exist already."
    )
    patterns: tuple[str, ...] = field(
        default=(),
        converter=checks.as_tuple,
        validator=checks.names,
        metadata=_about(
            Trait.SANDBOXED,
            "Where to fill in placeholders such as ${native_id}: `stdin`, `stdout`, `stderr` "
            "or `environment.NAME`.",
        ),
    )
    file_systems: tuple[FileSystem, ...] = field(
        default=(),
        converter=_as_systems,
        metadata=_about(Trait.NONE, "The named file systems that the job needs."),
    )
    relative_to: Mapping[str, str] = _mapping(
        Trait.NONE,
        "The file system that a value is a path in, by the value's place: `executable`, "
        "`working_directory`, a stream, `arguments.INDEX` or `environment.NAME`.",
        checks.names,
    )
    staging: tuple[Staging, ...] = field(
        default=(),
        converter=_as_entries,
        metadata=_about(Trait.SANDBOXED, "Files to copy in before the job, and out after it."),
    )
    await_uploads: bool = _flag(
        Trait.SWEEP_WIDE | Trait.SANDBOXED, "Wait for uploads, until the job is told to start."
    )
    hold: bool = _flag(Trait.SWEEP_WIDE | Trait.SANDBOXED, "Wait until the job is released.")
    after_success: tuple[int, ...] = _ids("Wait until these jobs of yours have succeeded.")
    after_failure: tuple[int, ...] = _ids(
        "Wait until these jobs of yours have ended without succeeding."
    )
    after_any: tuple[int, ...] = _ids("Wait until these jobs of yours have ended, in whatever way.")
    sweep: Mapping[str, Any] = field(
        factory=dict,
        hash=False,
        converter=_as_sweep,
        metadata={
            **_about(
                Trait.SANDBOXED,
                "Run once for each combination of values, which replace {NAME}. "
                "Each name has a list, or a range such as `1..100` or `0..1:0.25`.",
            ),
            "accepts": Mapping[str, tuple[str | float, ...] | str],
        },
    )
    max_concurrent: int | None = _optional(
        Trait.SANDBOXED,
        "The most members of the sweep that may be under way at once.",
        checks.positive,
    )
    substitutions: tuple[Substitution, ...] = field(
        default=(),
        converter=_as_substitutions,
        metadata=_about(
            Trait.SANDBOXED, "Text to replace in the job's own copies of files, before it runs."
        ),
    )
    termination_time: datetime | None = _optional(
        _HARMLESS, "When the job is removed, and cancelled if it has not ended.", checks.zoned
    )
    resources: Resources = field(
        default=Resources(),
        converter=as_resources,
        metadata=_about(_HARMLESS, "What the job needs."),
    )
    limits: Limits = field(
        default=Limits(),
        converter=as_limits,
        metadata=_about(_HARMLESS, "Limits on each process."),
    )
    rerunnable: bool = _flag(
        Trait.REPLACED | Trait.IN_JOB_SCRIPT | _HARMLESS,
        "Run it again after a node failure or pre-emption, or if it exits with 75.",
    )
    warning_time: Seconds | None = _optional(
        Trait.REPLACED | Trait.IN_JOB_SCRIPT,
        "Send the program a signal this long before its wall time is up.",
        checks.positive,
    )
    warning_signal: str | None = field(
        default=None,
        converter=_as_signal,
        metadata=_about(
            Trait.REPLACED | Trait.IN_JOB_SCRIPT, "The signal to warn it with. By default, USR1."
        ),
    )
    backend: str | None = _name(
        Trait.REPLACED | Trait.SWEEP_WIDE | Trait.SANDBOXED,
        "The backend to run on, where the service has several.",
    )
    native: Mapping[str, Mapping[str, str]] = _mapping(
        Trait.NONE, "Scheduler options by driver and name; a flag's value is empty.", checks.names
    )
    user: str | None = _name(
        Trait.REPLACED | Trait.SWEEP_WIDE | Trait.SANDBOXED,
        "The Unix account to run as, if you have several.",
    )
    group: str | None = _name(
        Trait.REPLACED | Trait.SANDBOXED,
        "The Unix group to run as, which must be the account's own.",
    )
    extensions: Mapping[str, Any] = _mapping(
        Trait.NONE, "What plugins add to a job, by their names."
    )

    def __attrs_post_init__(self) -> None:
        if not (self.has_program or self.application or self.staging):
            message = "executable is required, or a script, or an application"
            raise InvalidRequest(message, ["executable"])
        if self.executable and self.script:
            raise InvalidRequest("a job has an executable or a script, not both", ["script"])
        if not (self.submit_directory or "/").startswith("/"):
            raise InvalidRequest("submit_directory must be absolute", ["submit_directory"])
        variables = []
        for table in (self.environment, self.secret_environment, self.default_environment):
            for name, value in table.items():
                if not VARIABLE_NAME.fullmatch(name):
                    message = f"environment: {name[:80]!r} is not a variable's name"
                    raise InvalidRequest(message, ["environment"])
                variables.append(f"{name}={value}")
        directory = self.working_directory or ""
        if not directory.startswith("/") and ".." in directory.split("/"):
            raise InvalidRequest(
                "a relative working_directory must stay inside the job's directory",
                ["working_directory"],
            )
        self._check_size(variables)
        if self.file_systems or self.relative_to:
            self._check_file_systems()
        for place in self.patterns:
            self._check_pattern(place)

    @classmethod
    def fields_with(cls, trait: Trait) -> tuple[str, ...]:
        """The names of the fields that have it."""
        return tuple(each.name for each in attrs.fields(cls) if trait in each.metadata["traits"])

    @property
    def has_program(self) -> bool:
        """False for a job that only copies files, or whose template has not been applied."""
        return bool(self.executable or self.script)

    @property
    def file_system_names(self) -> list[str]:
        """The names of the file systems that it declares, and of those that it merely uses."""
        files: list[Staging | Substitution] = [*self.staging, *self.substitutions]
        used = (*self.relative_to.values(), *(file.file_system for file in files))
        return list(dict.fromkeys(filter(None, (*used, *(s.name for s in self.file_systems)))))

    def changed(self, **changes: Any) -> "Job":
        """As `attrs.evolve`, but quicker: the fields that stay are not checked again."""
        job, values = object.__new__(Job), vars(self) | changes
        object.__setattr__(job, "__dict__", values)
        for name, value in changes.items():
            if (member := _FIELDS.get(name)) is None:
                raise TypeError(f"a job has no field {name!r}")
            if member.converter:
                values[name] = value = member.converter(value)
            if member.validator:
                member.validator(job, member, value)
        job.__attrs_post_init__()
        return job

    def without_secret_fields(self) -> "Job":
        if not any(getattr(self, name) for name in SECRET_FIELDS):
            return self
        return self.changed(secret_environment={}, default_environment={}, surroundings=None)

    def _check_pattern(self, place: str) -> None:
        text = getattr(self, place) if place in STREAMS else None
        if place.startswith("environment."):
            text = self.environment.get(place.removeprefix("environment."))
        try:
            if text is None:
                raise ValueError(f"the job has no stream or variable {place:.80}")
            list(parts(text))
        except ValueError as error:
            raise InvalidRequest(f"patterns: {error}", ["patterns"]) from None

    def _check_file_systems(self) -> None:
        names = [system.name for system in self.file_systems]
        if len(set(names)) < len(names):
            raise InvalidRequest("file_systems names one twice", ["file_systems"])
        places = {
            *(name for name in PATH_FIELDS if getattr(self, name)),
            *(f"arguments.{index}" for index in range(len(self.arguments))),
            *(f"environment.{name}" for name in self.environment),
        }
        if stray := sorted(set(self.relative_to) - places):
            raise InvalidRequest(f"relative_to: the job has no {stray[0]:.80}", ["relative_to"])

    @property
    def entries(self) -> int:
        """How many its lists and tables have in all, other than its arguments and labels."""
        return sum(map(len, filter(None, (*_lists_of(self), *self.native.values()))))

    def _check_size(self, variables: Iterable[str]) -> None:
        sizes = [
            len(text.encode()) for text in (self.executable or "", *self.arguments, *variables)
        ]
        _at_most(MAX_ENTRIES, self.entries, "entries in its lists")
        _at_most(MAX_ARGUMENTS, len(self.arguments), "arguments")
        if labels := self.labels:
            _at_most(MAX_LABELS, len(labels), "labels")
            _at_most(
                MAX_LABEL_BYTES, len("".join(chain(*labels.items())).encode()), "bytes of labels"
            )
        _at_most(4096, len((self.name or "").encode()), "bytes in its name")
        _at_most(MAX_STRING_BYTES, max(sizes), "bytes in one argument or variable")
        _at_most(MAX_COMMAND_BYTES, sum(sizes), "bytes of arguments and variables")


_FIELDS: Mapping[str, Any] = attrs.fields_dict(Job)
PATH_FIELDS = Job.fields_with(Trait.PATH)
DEPENDENCY_FIELDS = Job.fields_with(Trait.DEPENDENCY)
SECRET_FIELDS = Job.fields_with(Trait.SECRET)
_lists_of = attrgetter(
    *("annotations", "setup", "resources.hosts", "file_systems", "staging", "substitutions"),
    *("environment", "secret_environment", "default_environment", "patterns", *DEPENDENCY_FIELDS),
)


@frozen(kw_only=True)
class Launch:
    """The job runs `launcher sandbox container program`. Each word is quoted, so it stays text."""

    DIRECTORY: ClassVar[str] = "\x01"
    """In any word, stands for the job's working directory. No job can hold this character."""

    launcher: tuple[str, ...] = field(default=(), converter=as_tuple)
    """Starts the job's processes, as `mpiexec -n 8` does."""
    sandbox: tuple[str, ...] = field(default=(), converter=as_tuple)
    """The job's own variables and `setup` lines then take effect only inside it."""
    container: tuple[str, ...] = field(default=(), converter=as_tuple)
    """The program is looked for inside it."""
    feeder: tuple[str, ...] = field(default=(), converter=as_tuple)
    """Runs beside all that, until the program ends, and its output is the standard input. Each
    attempt gives it a new directory to run in, which `RestCall.feeder_files` reaches. It gets
    nothing of the job's variables, `setup` or limits. It needs `Target.shares_files`."""
