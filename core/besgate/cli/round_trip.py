"""`--in` and `--out`: local files that go with a job and come back, and URIs to stage."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import attrs
import click
from attrs import frozen

from besgate.cli.output import progress_bars, warn
from besgate.client import Client
from besgate.client.files import local_files
from besgate.model import BesgateError, Job, JobInfo, Staging, UnknownFile
from besgate.model.staging import check_relative

_WITH_URI = re.compile(r"(?:([^=:]+)=)?([a-z][a-z0-9+.-]+://.*)", re.DOTALL)


def transfer_options(command: Callable[..., Any]) -> Callable[..., Any]:
    inputs = click.option(
        "--in",
        "inputs",
        metavar="PATH | [NAME=]URI",
        multiple=True,
        help="A file or directory to send first, or for the service to fetch. Repeatable.",
    )
    outputs = click.option(
        "--out",
        "outputs",
        metavar="PATH | NAME=URI",
        multiple=True,
        help="One to bring back afterwards, or for the service to deliver. Repeatable.",
    )
    return inputs(outputs(command))


def name_in_job(path: Path) -> str:
    """Its relative path, so that a command line means the same there. Otherwise its last part."""
    plain = not path.is_absolute() and ".." not in path.parts
    return path.as_posix() if plain else path.resolve().name


def _staged(text: str, end: str) -> Staging | None:
    if not (found := _WITH_URI.fullmatch(text)):
        return None
    name = found[1] or unquote(PurePosixPath(urlsplit(found[2]).path).name) or "."
    uri: dict[str, Any] = {end: found[2]}
    return Staging(name, **uri)


@frozen
class RoundTrip:
    job: Job | bytes
    uploads: Sequence[Path] = ()
    downloads: Sequence[str] = ()

    @classmethod
    def plan(cls, job: Job | bytes, inputs: Sequence[str], outputs: Sequence[str]) -> "RoundTrip":
        staged = [_staged(t, "source") for t in inputs], [_staged(t, "target") for t in outputs]
        uploads = [Path(text) for text, entry in zip(inputs, staged[0], strict=True) if not entry]
        downloads = [check_relative(t) for t, e in zip(outputs, staged[1], strict=True) if not e]
        if not isinstance(job, Job):
            if inputs or len(downloads) < len(outputs):
                raise click.UsageError("flags cannot change a JSDL file: put DataStaging in it")
            return cls(job, (), downloads)
        program = Path(job.executable or "")
        if (inputs or outputs) and (job.executable or "").startswith("./") and program.is_file():
            uploads.append(program)
        for path in uploads:
            list(local_files(path, name_in_job(path)))  # a missing one is found before the job is
        entries = (*job.staging, *filter(None, (*staged[0], *staged[1])))
        waits = job.await_uploads or bool(uploads)
        return cls(attrs.evolve(job, staging=entries, await_uploads=waits), uploads, downloads)

    def send(self, client: Client, job: JobInfo, *, start: bool = True) -> None:
        if not self.uploads:
            return
        try:
            with progress_bars() as progress:
                for path in self.uploads:
                    client.put(job.id, path, name_in_job(path), progress=progress)
            if start:
                client.start(job.id)
        except BaseException:
            with contextlib.suppress(BesgateError):
                client.cancel(job.id)  # or it would wait for them for months
            raise

    def bring_back(self, client: Client, job: JobInfo) -> bool:
        """Whether the job had them all."""
        whole = True
        for path in self.downloads:
            try:
                with progress_bars() as progress:
                    client.fetch(job.id, path, path, progress=progress)
            except UnknownFile as error:
                warn(f"{error}; `besgate ls {job.id}` shows what it has")
                whole = False
        return whole
