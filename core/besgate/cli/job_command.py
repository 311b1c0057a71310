"""A command that takes a job: `FILE`, `SCRIPT -- ARGUMENT...` or `-- COMMAND...`, with flags."""

import contextlib
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from besgate.cli import warnings
from besgate.cli.job_flags import INSTEAD, fields_with_flags, given, option_for, with_flags
from besgate.cli.origin import JobOrigin
from besgate.cli.output import warn_of
from besgate.model import InvalidRequest, Job, codec, printable

_COMMAND = "besgate.command"
"""The key in click's `meta` for the words after `--`."""


class DescribesJob(click.Command):
    """Its function gets `job`, which is a `Job` or the bytes of a JSDL document, and `origin`."""

    takes_many = False
    """If set, the function also gets `more`: those two for each file after the first."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        own = {parameter.name for parameter in self.params}
        self._job_fields = [
            (part, field) for part, field in fields_with_flags() if field.name not in own
        ]
        self.params.append(click.Argument(["words"], nargs=-1, type=click.Path()))
        text = "Run this one of `besgate templates`, with the words after `--` as its arguments."
        self.params.append(click.Option(["--app"], metavar="NAME", help=text))
        text = (
            "Run in this existing directory. A relative one starts at the current directory, "
            "or at home unless you are on the cluster itself."
        )
        self.params.append(click.Option(["-D", "--chdir"], metavar="DIRECTORY", help=text))
        self.params += [option_for(part, field) for part, field in self._job_fields]

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [
            "[OPTIONS]",
            f"FILE{'...' * self.takes_many} | SCRIPT -- ARGUMENT... | -- COMMAND...",
        ]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[split + 1 :]
        if "--" not in args and not ctx.resilient_parsing and (meant := self._meant(ctx, args)):
            line = f"{ctx.command_path} {shlex.join(meant)}"
            raise click.UsageError(f"a program and arguments come after `--`: {line}", ctx)
        try:
            return super().parse_args(ctx, args[:split])
        except click.NoSuchOption as error:
            if ours := INSTEAD.get(error.option_name):
                message = f"there is no {error.option_name}; use {ours}"
                raise click.UsageError(message, ctx) from None
            raise

    def _meant(self, ctx: click.Context, args: list[str]) -> list[str] | None:
        """The arguments with `--` put in, if they plainly lack it."""
        parser = self.make_parser(ctx)
        parser.allow_interspersed_args = False
        try:
            found = parser.parse_args(list(args))[0]
        except click.UsageError:
            return None
        if not isinstance(words := found.get("words"), tuple) or not words or "help" in found:
            return None
        at = len(args) - len(words)
        if isinstance(found.get("app"), str):
            return [*args[:at], "--", *words]
        head = b""
        with contextlib.suppress(OSError):
            if Path(words[0]).is_file():  # a pipe can be read only once
                with Path(words[0]).open("rb") as file:
                    head = file.read(4096)
        if codec.is_script(head):
            has_arguments = words[1:] and not (self.takes_many or words[1].startswith("-"))
            return [*args[: at + 1], "--", *words[1:]] if has_arguments else None
        is_program = not (head and _is_job(head)) and shutil.which(words[0])
        return [*args[:at], "--", *words] if is_program else None

    def invoke(self, ctx: click.Context) -> Any:
        words, command = ctx.params.pop("words"), ctx.meta[_COMMAND]
        app, chdir = ctx.params.pop("app"), ctx.params.pop("chdir")
        if not (words or command or app) or (words and app) or (words[1:] and not self.takes_many):
            raise click.UsageError("give one FILE, a command after `--`, or --app", ctx)
        flags = given((part, f, ctx.params.pop(f.name)) for part, f in self._job_fields)
        if chdir == "":
            raise click.UsageError("--chdir needs a directory", ctx)
        contents = list(map(_read, words))
        if command and not all(map(codec.is_script, contents)):
            raise click.UsageError("only a script takes arguments after `--`", ctx)
        jobs = [_job(name, content, command) for name, content in zip(words, contents, strict=True)]
        if not words:
            jobs = [
                Job(arguments=command, application=app) if app else Job(command[0], command[1:])
            ]
        if (flags or chdir) and not all(isinstance(job, Job) for job in jobs):
            changed = flags[0][1].name if flags else "working_directory"
            raise click.UsageError(f"flags cannot change a JSDL file: put {changed} in it", ctx)
        first, *more = (with_flags(job, flags) if isinstance(job, Job) else job for job in jobs)
        if isinstance(first, Job) and any(field.name == "sweep" for _, field, _ in flags):
            warn_of(warnings.in_sweep(first))
        origin, *others = [
            JobOrigin(chdir, not codec.is_script(content), _path_of(name))
            for name, content in zip(words, contents, strict=True)
        ] or [JobOrigin(chdir, is_document=False)]
        ctx.params.update(job=first, origin=origin)
        if self.takes_many:
            ctx.params["more"] = list(zip(more, others, strict=True))
        return super().invoke(ctx)


def _read(name: str) -> bytes:
    hint = "a program, and a script's arguments, come after `--`"
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read {name}: {error.strerror} ({hint})") from None
    if not _is_job(content):
        raise InvalidRequest(f"{name} is not JSDL, JSON or a script with a #! line ({hint})")
    return content


def _path_of(name: str) -> str | None:
    """None for what a job could not find again, such as a pipe."""
    if name == "-" or not Path(name).is_file():
        return None
    path = str(Path(name).absolute())
    return path if path == printable(path) else None


def _is_job(content: bytes) -> bool:
    return codec.unpadded(content)[:1] in "<#" or codec.is_json(content)


def _job(name: str, content: bytes, arguments: list[str]) -> Job | bytes:
    if codec.is_script(content):
        own_name = None if name == "-" else printable(Path(name).name)
        return Job(script=codec.script_text(content), script_name=own_name, arguments=arguments)
    return codec.load(codec.parse_json(content), Job) if codec.is_json(content) else content
