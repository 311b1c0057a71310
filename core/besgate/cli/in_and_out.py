"""`--in`, `--link` and `--out`: local files that go with a job and come back, and staging."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

import attrs
import click
from attrs import frozen

from besgate.cli.copying import by_name
from besgate.cli.output import warn
from besgate.cli.progress import progress_bars
from besgate.client import Client
from besgate.client.transfers import from_home, is_same, last_part, local_files, put
from besgate.model import (
    BesgateError,
    FileError,
    Job,
    JobInfo,
    Staging,
    State,
    UnknownFile,
    WrongState,
)
from besgate.model.staging import check_relative
from besgate.model.sweeps import sweep_values

_WITH_URI = re.compile(r"(?:([^=:]+)=)?([a-z][a-z0-9+.-]+://.*)", re.DOTALL)


def transfer_options(command: Callable[..., Any]) -> Callable[..., Any]:
    inputs = click.option(
        "--in",
        "inputs",
        metavar="PATH | [NAME=]URI",
        multiple=True,
        help="A local file or directory to send before the job starts, or a URI for the "
        "service to fetch it from. Repeatable.",
    )
    outputs = click.option(
        "--out",
        "outputs",
        metavar="PATH | NAME=URI",
        multiple=True,
        help="A file or directory to bring back when the job has ended, or a URI for the "
        "service to deliver it to. Repeatable.",
    )
    links = click.option(
        "--link",
        "links",
        metavar="[NAME=]PATH",
        multiple=True,
        help="A file or directory on the cluster to link into the job's directory. A relative "
        "PATH starts at your home. Repeatable.",
    )

    @functools.wraps(command)
    def with_links(inputs: Sequence[str], links: Sequence[str], **others: Any) -> Any:
        return command(inputs=(*inputs, *map(_linked, links)), **others)

    return inputs(links(outputs(with_links)))


def _linked(text: str) -> Staging:
    name, equals, path = text.partition("=")
    if not equals or text.startswith(("/", "~")):  # no name does, so that `=` is the path's
        name, path = "", text
    original = PurePosixPath("/~", from_home(path))
    if not (path and (name := name or PurePosixPath(from_home(path)).name)):
        raise click.UsageError(f"--link takes PATH or NAME=PATH, not {text!r}")
    # Braces stay, for a sweep's {NAME}.
    uri = f"file://{quote(str(original), safe='/{}', errors='surrogateescape')}"
    return Staging(name, source=uri, link=True)


def by_name_in_job(paths: Iterable[Path]) -> dict[str, Path]:
    """A relative path stays as it is, so that a command line means the same there."""

    def name_in_job(path: Path) -> str:
        return last_part(path) if path.is_absolute() or ".." in path.parts else path.as_posix()

    return by_name(paths, name_in_job)


def sources(client: Client, job: JobInfo) -> list[tuple[int, Path]]:
    """The ids of the jobs to fetch files from, each with the local folder for its files.

    Where a sweep's members have directories of their own, that folder is named by each one's
    values, so that it means the same in every sweep. If those cannot name it, its id does.
    """
    if not job.members or (
        job.directory and client.get(job.member_ids[0]).directory == job.directory
    ):
        return [(job.id, Path())]
    sweep = client.description(job.id).sweep
    every = product(*map(sweep_values, sweep.values()))
    names = [_folder(dict(zip(sweep, values, strict=True))) for values in every]
    usable = {name.lower() for name in names if 0 < len(name) < 256 and not name.endswith(".")}
    if len(usable) != len(job.member_ids):
        names = [f"job-{member}" for member in job.member_ids]
    return list(zip(job.member_ids, map(Path, names), strict=True))


def _folder(values: Mapping[str, str]) -> str:
    """`7` for a plain index, and otherwise as `model=cubic,seed=7`."""
    if len(values) == 1 and re.fullmatch("[0-9]+", index := "".join(values.values())):
        return index
    return ",".join(f"{name}={quote(values[name], safe='+@')}" for name in sorted(values))


def _staged(text: str, end: str) -> Staging | None:
    if not (found := _WITH_URI.fullmatch(text)):
        return None
    path = found[2].partition("?")[0].partition("://")[2].partition("/")[2]
    name = found[1] or unquote(PurePosixPath(path).name) or "."
    uri: dict[str, Any] = {end: found[2]}
    return Staging(name, **uri)


@frozen
class InAndOut:
    """A job, with the local files to send before it starts and to bring back once it has ended."""

    job: Job | bytes
    uploads: Mapping[str, Path]
    downloads: Sequence[str] = ()

    @classmethod
    def plan(
        cls, job: Job | bytes, given: Sequence[str | Staging], outputs: Sequence[str]
    ) -> "InAndOut":
        inputs = [text for text in given if isinstance(text, str)]
        links = {entry.file: entry for entry in given if isinstance(entry, Staging)}
        if len(inputs) + len(links) < len(given):
            raise click.UsageError("two of --link have one name; give one as NAME=PATH")
        if "" in (*inputs, *outputs):
            raise click.UsageError("--in and --out cannot be empty")
        staged = [_staged(t, "source") for t in inputs], [_staged(t, "target") for t in outputs]
        uploads = [Path(text) for text, entry in zip(inputs, staged[0], strict=True) if not entry]
        downloads = [check_relative(t) for t, e in zip(outputs, staged[1], strict=True) if not e]
        if not isinstance(job, Job):
            if given or len(downloads) < len(outputs):
                raise click.UsageError("flags cannot change a JSDL file: put DataStaging in it")
            return cls(job, {}, downloads)
        if any(f"{{{name}}}" in path for name in job.sweep for path in downloads):
            raise click.UsageError(
                "--out takes no {NAME}: each member's files get their own folder"
            )
        program = Path(job.executable or "")
        is_local = (job.executable or "").startswith("./") and program.is_file()
        if (given or outputs) and is_local and not any(map(program.is_relative_to, links)):
            uploads.append(program)
        for name, path in (named := by_name_in_job(uploads)).items():
            list(local_files(path, name))  # a missing one is found before the job is
        entries = (*job.staging, *links.values(), *filter(None, (*staged[0], *staged[1])))
        waits = job.await_uploads or bool(uploads)
        return cls(attrs.evolve(job, staging=entries, await_uploads=waits), named, downloads)

    def with_digest(self) -> "InAndOut":
        """With the uploads' digest in the job, so that an idempotency key covers them too."""
        if not (self.uploads and isinstance(self.job, Job)):
            return self
        digest = hashlib.sha256()
        for name, file in sorted(self._files().items()):
            with file.open("rb") as content:
                digest.update(
                    f"{name!r}{hashlib.file_digest(content, 'sha256').hexdigest()}".encode()
                )
        annotations = (*self.job.annotations, f"uploads: sha256:{digest.hexdigest()}")
        return attrs.evolve(self, job=attrs.evolve(self.job, annotations=annotations))

    def _files(self) -> dict[str, Path]:
        files = (file for name, path in self.uploads.items() for file in local_files(path, name))
        return {file.name: Path(file.path) for file in files}

    def send(
        self, client: Client, job: JobInfo, *, start: bool = True, has_key: bool = False
    ) -> None:
        """With a key, `job` may be an earlier one, and an upload that was cut short goes on."""
        if self.uploads and job.state is State.CANCELLED and not job.started_at:
            raise WrongState(f"this key is that of job {job.id}, which was cancelled; use another")
        if not (self.uploads and "uploads" in job.waits_for):
            return
        try:
            with progress_bars() as progress:
                put(client._remote(job.id), self.uploads, force=False, progress=progress)
            if start:
                client.start(job.id)
        except BaseException:
            if has_key:
                warn(f"job {job.id} waits for its files: repeat the command, or cancel the job")
            else:
                with contextlib.suppress(BesgateError):
                    client.cancel(job.id)  # or it would wait for them for months
            raise

    def bring_back(self, client: Client, job: JobInfo) -> bool:
        """Fetch the downloads. Returns whether all of them came."""
        if not self.downloads:
            return True
        whole = True
        for path, (source, folder) in product(self.downloads, sources(client, job)):
            try:
                with progress_bars() as progress:
                    client.fetch(source, path, folder / path, progress=progress)
            except (UnknownFile, FileError) as error:
                warn(f"{error}; see `besgate ls {source}` and `besgate fetch {source}`")
                whole = False
        return whole

    def drop_copies(self, client: Client, job: JobInfo) -> None:
        """Remove from a private service's directory what the user has anyway, so that it can go."""
        sent = self._files()
        staging = self.job.staging if isinstance(self.job, Job) else ()
        links = [entry.file for entry in staging if entry.link]
        if not (sent or links or self.downloads):
            return
        for source, folder in {job.id: Path(), **dict(sources(client, job))}.items():
            directory = Path(client.get(source).directory)
            for file in client.files(source):
                theirs, ours = directory / file.path, sent.get(file.path, folder / file.path)
                if is_same(ours, file) and not ours.samefile(theirs):
                    theirs.unlink()
            for link in filter(Path.is_symlink, map(directory.joinpath, links)):
                link.unlink()
