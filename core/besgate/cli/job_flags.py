"""A flag for each field of a job, and the job as those flags change it."""

import contextlib
import json
import math
import os
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

import attrs
import click

from besgate.cli.parameters import Amount, JobId, Moment
from besgate.model import InvalidRequest, Job, Limits, Resources, codec

# Flags are named after their fields, except for these.
_SPELLINGS = {
    "annotations": ["--annotation"],
    "application_version": ["--app-version"],
    "labels": ["--label"],
    "environment": ["-e", "--env"],
    "extensions": ["-x", "--extension"],
    "hosts": ["--host"],
    "licences": ["--licence", "--license"],
    "named": ["--resource"],
    "patterns": ["--pattern"],
    "project": ["--project", "--account"],
    "queue": ["-q", "--queue"],
    "secret_environment": ["--secret-env"],
    "wall_time": ["-t", "--wall-time"],
}
INSTEAD = {
    **dict.fromkeys(("--partition", "-p"), "--queue"),
    **dict.fromkeys(("--gpus", "--gres", "-G"), "--gpus-per-node N, and perhaps --gpu-type"),
    **dict.fromkeys(
        ("--array", "-a"),
        "--sweep i=FIRST..LAST, with {i} in the command. For a script, name its scheduler's "
        "variable for the index in place of i",
    ),
    **dict.fromkeys(("--time", "--walltime"), "--wall-time, with a unit such as 10m"),
    **dict.fromkeys(("--job-name", "-J"), "--name"),
    **dict.fromkeys(("--output", "-o"), "--stdout"),
    **dict.fromkeys(("--ntasks", "-n"), "--tasks"),
    **dict.fromkeys(("--nodelist", "-w"), "--host"),
    **dict.fromkeys(("--dependency", "-d"), "--after-success, --after-failure or --after-any"),
    **dict.fromkeys(("--licenses", "-L"), "--licence"),
    **dict.fromkeys(("--mail-type", "--mail-user", "--exclude"), "--native DRIVER:NAME=VALUE"),
    "--error": "--stderr",
    "--input": "--stdin, or --in to send a file",
    "--mem": "--memory-per-node",
    "--mem-per-cpu": "--memory-per-cpu",
    "--ntasks-per-node": "--tasks-per-node",
    "--tmp": "--disk-per-node",
    "--nice": "--priority",
    "--export": "--env NAME or --env NAME=VALUE",
    "--requeue": "--rerunnable",
    "--signal": "--warning-signal and --warning-time",
    "--wrap": "-- sh -c COMMAND",
    "--wait": "`besgate run`",
    "--working-directory": "--chdir",
    "--application": "--app",
    "-A": "--project",
    "-C": "--constraint",
    "-N": "--nodes",
    "-c": "--cpus-per-task",
}
"""Flags that people bring from a scheduler's command or from JSON, and ours for the same."""

_FORMS = {
    "environment": "NAME[=VALUE]",
    "extensions": "NAME.KEY=VALUE",
    "licences": "NAME[=COUNT]",
    "native": "DRIVER:NAME=VALUE",
    "secret_environment": "NAME[=VALUE]",
    "sweep": "NAME=FIRST..LAST|A,B",
}
_VARIABLES = ("environment", "secret_environment")
_NO_FLAG = (
    *("file_systems", "relative_to", "staging", "substitutions"),
    *("script", "script_name", "submit_directory", "default_environment", "surroundings"),
    *("application", "working_directory"),  # --app and --chdir
)

_Flag = tuple[str, "attrs.Attribute[Any]", Any]
"""The part of the job (`resources`, `limits` or none), the field in it, and the flag's value."""
_VALUE = re.compile(r"""[^\S\n]*(?:"([^"]*)"|'([^']*)'|([^,\n]*?))[^\S\n]*(?:,\s*|\n|\Z)""")
_DOTS = re.compile(r"[^/]\.\.|\.\.[^/]|\u2026")  # but for a path's `..`
_OTHER_RANGE = re.compile(r"(-?[\d.]+) *[-:\u2013] *([\d.]+)(:[\d.]+)?(?:%\d+)?")


def fields_with_flags() -> Iterator[tuple[str, "attrs.Attribute[Any]"]]:
    """Each field that has a flag, with the name of the part of the job that holds it."""
    parts = {"resources": Resources, "limits": Limits}
    for field in attrs.fields(Job):
        if field.name in parts:
            yield from ((field.name, inner) for inner in attrs.fields(parts[field.name]))
        elif field.kw_only and field.name not in _NO_FLAG:
            yield "", field


def option_for(part: str, field: "attrs.Attribute[Any]") -> click.Option:
    flag = f"--{'limit-' if part == 'limits' else ''}{field.name.replace('_', '-')}"
    kind, unit, _ = codec.unwrap(field.type)
    settings: dict[str, Any] = {"type": Amount(unit) if unit else kind}
    if kind is bool:
        settings = {"is_flag": True}
    elif typing.get_origin(kind) is tuple:
        settings = {"multiple": True, "type": JobId() if int in typing.get_args(kind) else str}
    elif typing.get_origin(kind) is Mapping:
        settings = {"multiple": True, "metavar": _FORMS.get(field.name, "NAME=VALUE")}
    elif kind is datetime:
        settings = {"type": Moment()}
    text = field.metadata["doc"]
    text += " NAME alone passes yours, as a secret." * (field.name in _VARIABLES)
    text += " Repeatable." if "multiple" in settings else ""
    return click.Option([*_SPELLINGS.get(field.name, [flag]), field.name], help=text, **settings)


def resource_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each resource, which `resources_from` then reads."""
    options = [option_for("resources", field) for field in reversed(attrs.fields(Resources))]
    vars(command).setdefault("__click_params__", []).extend(options)
    return command


def resources_from(values: Mapping[str, Any]) -> Resources:
    flags = given(("resources", field, values[field.name]) for field in attrs.fields(Resources))
    return with_flags(Job("any"), flags).resources


def given(flags: Iterable[_Flag]) -> list[_Flag]:
    """Those that are on the command line."""
    return [
        (p, f, value) for p, f, value in flags if value not in (None, ()) and value is not False
    ]


def with_flags(job: Job, flags: list[_Flag]) -> Job:
    changes: dict[str, dict[str, Any]] = {"": {}, "resources": {}, "limits": {}}
    for part, field, value in flags:
        if field.name in _VARIABLES:
            job = _with_variables(job, field.name, value)
            continue
        earlier = getattr(getattr(job, part) if part else job, field.name)
        if field.name == "native":
            value = _native(earlier, value)
        elif field.name == "extensions":
            value = _extensions(earlier, value)
        elif typing.get_origin(field.type) is Mapping:
            pairs = dict(_pair(field.name, text) for text in value)
            if field.name == "sweep" and len(pairs) < len(value):
                raise InvalidRequest("--sweep has a name twice; give all its values in one list")
            value = {**earlier, **pairs}
        changes[part][field.name] = math.ceil(value) if isinstance(value, float) else value
    return attrs.evolve(
        job,
        **changes[""],
        resources=attrs.evolve(job.resources, **changes["resources"]),
        limits=attrs.evolve(job.limits, **changes["limits"]),
    )


def _with_variables(job: Job, field: str, texts: Iterable[str]) -> Job:
    """A value that is taken from the shell is a secret, whichever flag names it."""
    plain, secret = dict(job.environment), dict(job.secret_environment)
    for name, equals, value in (text.partition("=") for text in texts):
        if not (equals or name in os.environ):
            flag = _SPELLINGS[field][-1]
            raise InvalidRequest(f"{flag} {name!r:.80} is not set here; set it, or give NAME=VALUE")
        chosen, other = (plain, secret) if equals and field == "environment" else (secret, plain)
        chosen[name] = value if equals else os.environ[name]
        other.pop(name, None)
    return attrs.evolve(job, environment=plain, secret_environment=secret)


def _pair(field: str, text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if field == "licences" and (not equals or (value.isascii() and value.isdecimal())):
        return name, int(value[:19] or 1)
    if not equals or field == "licences":
        flag = _SPELLINGS.get(field, [f"--{field}"])[-1]
        raise InvalidRequest(f"{flag} takes {_FORMS.get(field, 'NAME=VALUE')}, not {text!r}")
    return name, sweep_values(name, value) if field == "sweep" else value


def _extensions(earlier: Mapping[str, Any], texts: tuple[str, ...]) -> object:
    """A value is JSON if it can be read so, and else text."""
    extensions = dict(earlier)
    for text in texts:
        path, value = _pair("extensions", text)
        name, dot, key = path.partition(".")
        if not dot:
            raise InvalidRequest(f"--extension takes NAME.KEY=VALUE, not {text!r}")
        with contextlib.suppress(ValueError):
            value = json.loads(str(value))
        extensions[name] = {**extensions.get(name, {}), key: value}
    return extensions


def _native(earlier: Mapping[str, Mapping[str, str]], texts: tuple[str, ...]) -> object:
    native = {driver: dict(options) for driver, options in earlier.items()}
    for text in texts:
        name, _, value = text.partition("=")
        driver, colon, option = name.partition(":")
        if not colon:
            raise InvalidRequest(f"--native takes DRIVER:NAME=VALUE or DRIVER:NAME, not {text!r}")
        native.setdefault(driver, {})[option] = value
    return native


def sweep_values(name: str, text: str) -> str | list[str]:
    """A range, or a list. A value in quotes is taken as it is."""
    text = text.strip()
    found = [match for match in _VALUE.finditer(text) if match[0] or text[-1:] in ("", ",")]
    bare = [match[3] for match in found if match[3] is not None]
    if len(bare) == len(found) == 1 and re.match(r"[+-]?\d[^/]*\.\.[^/]*\Z", text):
        return re.sub(r"\s*(\.\.|:)\s*", r"\1", text)
    for value in bare:
        if problem := _problem(
            value, is_alone=len(found) == 1, among_numbers=any(map(str.isdecimal, bare))
        ):
            hint = f"""If that is meant as a value, quote it: '{name}="{value:.40}"'"""
            raise InvalidRequest(f"--sweep {name}: {problem}. {hint}", ["sweep"])
    return [match[match.lastindex or 0] for match in found]


def _problem(value: str, *, is_alone: bool, among_numbers: bool) -> str | None:
    if not value:
        return "a value is empty; look for a stray comma, or a space outside quotes"
    if _DOTS.search(value):
        return f"{value!r:.60} is not a range of numbers that stands alone, as 1..100 or 0..1:0.25"
    if (is_alone or among_numbers) and _OTHER_RANGE.fullmatch(value):
        return f"{value!r:.60} is not a range; write FIRST..LAST or FIRST..LAST:STEP, by itself"
    if any(value.count(left) != value.count(right) for left, right in ("()", "[]", "{}")):
        return f"{value!r:.60} has half a pair of brackets; a list is A,B with none"
    if is_alone and re.search(r"[*?[({;\s]", value):
        return f"{value!r:.60} is one value, and is not expanded; list the values with commas"
    return None
