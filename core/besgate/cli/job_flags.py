"""A job as a command line: `FILE`, or `-- COMMAND...`, with a flag for each field."""

import math
import sys
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import click

from besgate.cli.common import Amount
from besgate.model import InvalidRequest, Job, Limits, Resources, codec, files

# Flags are named after their fields, except for these.
_SPELLINGS = {
    "annotations": ["--annotation"],
    "application_version": ["--application-version", "--app-version"],
    "labels": ["--label"],
    "environment": ["-e", "--env"],
    "hosts": ["--host"],
    "queue": ["-q", "--queue"],
    "wall_time": ["-t", "--wall-time"],
}
_NO_FLAG = ("file_systems", "relative_to", "staging", "extensions")
_COMMAND = "besgate.command"


def _fields() -> Iterator[tuple[str, "attrs.Attribute[Any]"]]:
    """Each field that has a flag, with the name of the part of the job that holds it."""
    parts = {"resources": Resources, "limits": Limits}
    for field in attrs.fields(Job):
        if field.name in parts:
            yield from ((field.name, inner) for inner in attrs.fields(parts[field.name]))
        elif field.kw_only and field.name not in _NO_FLAG:
            yield "", field


def _option(part: str, field: "attrs.Attribute[Any]") -> click.Option:
    flag = f"--{'limit-' if part == 'limits' else ''}{field.name.replace('_', '-')}"
    kind, unit, _ = codec.unwrap(field.type)
    settings: dict[str, Any] = {"type": Amount(unit) if unit else kind}
    if kind is bool:
        settings = {"is_flag": True}
    elif typing.get_origin(kind) is tuple:
        settings = {"multiple": True}
    elif typing.get_origin(kind) is Mapping:
        driver = "DRIVER:" if field.name == "native" else ""
        settings = {"multiple": True, "metavar": f"{driver}NAME=VALUE"}
    text = field.metadata["doc"] + (" Repeatable." if "multiple" in settings else "")
    return click.Option([*_SPELLINGS.get(field.name, [flag]), field.name], help=text, **settings)


class DescribesJob(click.Command):
    """Its callback gets `job`: a `Job`, or the bytes of a JSDL document, and `from_file`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        own = {parameter.name for parameter in self.params}
        self._job_fields = [(part, field) for part, field in _fields() if field.name not in own]
        self.params.append(click.Argument(["words"], nargs=-1, type=click.Path()))
        text = "One of `besgate templates`. The words after `--` are then its arguments."
        self.params.append(click.Option(["--app"], metavar="NAME", help=text))
        self.params += [_option(part, field) for part, field in self._job_fields]

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "FILE | -- COMMAND... | --app NAME -- ARGUMENT..."]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])

    def invoke(self, ctx: click.Context) -> Any:
        words, command = ctx.params.pop("words"), ctx.meta[_COMMAND]
        app = ctx.params.pop("app")
        if len(words) + bool(command or app) != 1:
            raise click.UsageError("give one FILE, a command after `--`, or --app", ctx)
        given = [(part, field, ctx.params.pop(field.name)) for part, field in self._job_fields]
        flags = [
            (p, f, value) for p, f, value in given if value not in (None, ()) and value is not False
        ]
        job: Job | bytes
        if app:
            job = Job(arguments=command, application=app)
        else:
            job = Job(command[0], command[1:]) if command else _read(words[0])
        if isinstance(job, Job):
            job = _with_flags(job, flags)
        elif flags:
            raise click.UsageError(
                f"flags cannot change a JSDL file: put {flags[0][1].name} in it", ctx
            )
        ctx.params.update(job=job, from_file=bool(words))
        return super().invoke(ctx)


def _read(name: str) -> Job | bytes:
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise InvalidRequest(
            f"cannot read {name}: {error.strerror} (to run a program, put `--` before it)"
        ) from None
    if content.startswith((b"#!", b"\x7fELF")):
        raise InvalidRequest(
            f"{name} is a program, not JSDL or JSON; to run it, put `--` before it"
        )
    return codec.load(files.parse_json(content), Job) if files.is_json(content) else content


def _with_flags(job: Job, flags: list[tuple[str, "attrs.Attribute[Any]", Any]]) -> Job:
    changes: dict[str, dict[str, Any]] = {"": {}, "resources": {}, "limits": {}}
    for part, field, value in flags:
        if field.name == "native":
            value = _native(job.native, value)
        elif typing.get_origin(field.type) is Mapping:
            value = {**getattr(job, field.name), **dict(_pair(field.name, text) for text in value)}
        changes[part][field.name] = math.ceil(value) if isinstance(value, float) else value
    return attrs.evolve(
        job,
        **changes[""],
        resources=attrs.evolve(job.resources, **changes["resources"]),
        limits=attrs.evolve(job.limits, **changes["limits"]),
    )


def _pair(field: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InvalidRequest(f"{_SPELLINGS[field][-1]} takes NAME=VALUE, not {text!r}")
    return name, value


def _native(earlier: Mapping[str, Mapping[str, str]], texts: tuple[str, ...]) -> object:
    native = {driver: dict(options) for driver, options in earlier.items()}
    for text in texts:
        name, _, value = text.partition("=")
        driver, colon, option = name.partition(":")
        if not colon:
            raise InvalidRequest(f"--native takes DRIVER:NAME=VALUE or DRIVER:NAME, not {text!r}")
        native.setdefault(driver, {})[option] = value
    return native
