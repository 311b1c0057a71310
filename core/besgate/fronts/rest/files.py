"""The routes for a job's files, and for a user's own."""

import asyncio
import re
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from http import HTTPStatus
from itertools import product
from typing import cast

from attrs import field, frozen

from besgate.client import tar
from besgate.fronts.problems import problem
from besgate.fronts.rest.parameters import BYTES, JOB_ID, RANGE, USER, flag, job_ids, number, route
from besgate.hookspecs import JobFiles, Parameter, Reply, RestCall
from besgate.model import (
    Directory,
    FileInfo,
    FileList,
    InvalidRequest,
    JobInfo,
    NewFile,
    TooLarge,
    modes,
)
from besgate.model.checks import doc

_MAX_OUTPUTS = 200


async def list_job_files(call: RestCall, job_id: int, path: str, after: str | None) -> FileList:
    """List the files in a job's working directory."""
    return await call.session.job_files(job_id).list(path, after)


async def get_job_file(
    call: RestCall, job_id: int, path: str, span: str | None, version: str | None
) -> Reply:
    """Get a file from a job's working directory, or one range of it."""
    return await _send(call.session.job_files(job_id), path, span, version)


async def _send(files: JobFiles, path: str, span: str | None, version: str | None) -> Reply:
    found = await files.describe(path)
    size, tag = found.size, f'"{found.size}-{found.modified.timestamp():.3f}"'
    headers, status = {"accept-ranges": "bytes", "etag": tag}, HTTPStatus.OK
    start, end = 0, size
    if version in (None, tag) and (wanted := _range(span or "", size)):
        (start, end), status = wanted, HTTPStatus.PARTIAL_CONTENT
        if start >= end:
            status, detail = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, f"{path} has {size} bytes"
            return problem(status, detail, {"content-range": f"bytes */{size}"})
        headers["content-range"] = f"bytes {start}-{end - 1}/{size}"
    headers["content-length"] = str(end - start)
    return Reply(files.read(path, start, end), status, headers)


def _range(header: str, size: int) -> tuple[int, int] | None:
    """Any other form, such as several ranges, may be ignored (RFC 9110, 14.2)."""
    if not (found := re.fullmatch(r"bytes=(?!-$)([0-9]{0,19})-([0-9]{0,19})", header.strip())):
        return None
    first, last = found.groups()
    if not first:
        return max(size - int(last), 0), size
    if last and int(last) < int(first):
        return None
    return int(first), min(int(last) + 1, size) if last else size


async def put_job_file(
    call: RestCall,
    job_id: int,
    path: str,
    modified: float | None,
    executable: bool,
    mode: str | None,
) -> FileInfo:
    """Put a file in a job's working directory. The reply means that it is whole and in place."""
    files = call.session.job_files(job_id)
    return await _receive(files, NewFile(path, modified, executable, _modes(mode)), call.stream())


async def _receive(files: JobFiles, file: NewFile, content: AsyncIterator[bytes]) -> FileInfo:
    async def parts() -> AsyncIterator[NewFile | bytes]:
        yield file
        async for piece in content:
            yield piece

    return cast(FileInfo, await files.write_all(parts()))


@frozen
class Paths:
    """Which files to send."""

    paths: tuple[str, ...] = field(metadata=doc("Up to 1,000 regular files."))


@frozen
class Unpacked:
    """What an archive held."""

    files: int = field(metadata=doc("How many were written."))


async def pack_job_files(call: RestCall, job_id: int) -> Reply:
    """Get many files from a job's working directory, as a tar archive."""
    return await _pack(call.session.job_files(job_id), call.body.paths)


async def _pack(files: JobFiles, paths: Sequence[str]) -> Reply:
    found = await files.describe_all(paths)
    members = [
        (NewFile(f.path, f.modified.timestamp(), f.executable, _modes(f.mode)), f.size)
        for f in found
    ]
    return Reply(_archive(members, files.read_all(paths)))


def _modes(text: str | None) -> tuple[int, ...]:
    return () if text is None else modes.parse(text)


async def _archive(
    members: Iterable[tuple[NewFile, int]], contents: AsyncIterable[bytes]
) -> AsyncIterator[bytes]:
    writer = tar.Writer(members)
    async for content in contents:
        for piece in writer.wrap(content):
            yield piece
            await asyncio.sleep(0)  # many headers take long, and other requests wait
    for piece in writer.end():
        yield piece
        await asyncio.sleep(0)


async def unpack_job_files(call: RestCall, job_id: int, path: str) -> Unpacked:
    """Put a tar archive's files in a job's working directory. The reply means that all are whole
    and in place."""
    return await _unpack(call.session.job_files(job_id), path, call.stream())


async def _unpack(files: JobFiles, folder: str, archive: AsyncIterator[bytes]) -> Unpacked:
    reader = tar.Reader(folder)

    async def parts() -> AsyncIterator[NewFile | bytes]:
        async for chunk in archive:
            for part in reader.feed(chunk):
                yield part
        reader.close()

    await files.write_all(parts())
    return Unpacked(reader.files)


async def get_output_of_jobs(call: RestCall, jobs: list[int] | None) -> Reply:
    """Get what up to 200 jobs have written so far, as a tar archive of ID/stdout and ID/stderr.
    An empty stream is left out."""
    if not jobs:
        raise InvalidRequest("name the jobs, as in jobs=1,2", ["jobs"])
    if len(jobs) > _MAX_OUTPUTS:
        raise TooLarge(f"one request can get the output of {_MAX_OUTPUTS} jobs", ["jobs"])
    wanted, now = list(product(jobs, ("stdout", "stderr"))), time.time()
    outputs = [await call.session.read_output(*each) for each in wanted]
    members = [
        (NewFile(f"{job}/{stream}", now), output.size)
        for (job, stream), output in zip(wanted, outputs, strict=True)
        if output.size
    ]

    return Reply(_archive(members, (piece for output in outputs async for piece in output)))


async def start_job(call: RestCall, job_id: int) -> JobInfo:
    """Say that the uploads of a job with `await_uploads` are done. A repeat does no harm."""
    return await call.session.start(job_id)


@frozen
class ChangedPath:
    """What was made or removed."""

    path: str


async def list_user_directory(call: RestCall, path: str, user: str | None) -> Directory:
    """List one directory of yours, with its directories and links."""
    return await call.session.user_files(user=user).list_directory(path)


async def list_user_files(
    call: RestCall, path: str, user: str | None, after: str | None
) -> FileList:
    """List the regular files at or under a path of yours, at any depth."""
    return await call.session.user_files(user=user).list(path, after)


async def get_user_file(
    call: RestCall, path: str, user: str | None, span: str | None, version: str | None
) -> Reply:
    """Get a file of yours, or one range of it."""
    return await _send(call.session.user_files(user=user), path, span, version)


async def put_user_file(
    call: RestCall,
    path: str,
    user: str | None,
    modified: float | None,
    executable: bool,
    mode: str | None,
) -> FileInfo:
    """Write a file of yours. The reply means that it is whole and in place."""
    files = call.session.user_files(user=user)
    return await _receive(files, NewFile(path, modified, executable, _modes(mode)), call.stream())


async def pack_user_files(call: RestCall, user: str | None) -> Reply:
    """Get many files of yours, as a tar archive."""
    return await _pack(call.session.user_files(user=user), call.body.paths)


async def unpack_user_files(call: RestCall, path: str, user: str | None) -> Unpacked:
    """Write a tar archive's files under a path of yours. The reply means that all are whole and
    in place."""
    return await _unpack(call.session.user_files(user=user), path, call.stream())


async def make_user_directory(call: RestCall, path: str, user: str | None) -> ChangedPath:
    """Make a directory of yours, with those above it. A repeat does no harm."""
    await call.session.user_files(user=user).make_directory(path)
    return ChangedPath(path)


async def remove_user_file(
    call: RestCall, path: str, user: str | None, recursive: bool
) -> ChangedPath:
    """Remove a file, a link or a directory of yours."""
    await call.session.user_files(user=user).remove(path, recursive=recursive)
    return ChangedPath(path)


_TEXT = {"type": "string"}
_FILE = Parameter("path", "path", "From the working directory.", _TEXT, str)
_PART = Parameter("path", "query", "Only this file or directory.", _TEXT | {"default": "."}, str)
_INTO = Parameter("path", "query", "The directory to put them in.", _TEXT | {"default": "."}, str)
_JOBS = Parameter("jobs", "query", "Their ids, with commas between.", _TEXT, job_ids)
_IF_RANGE = Parameter("If-Range", "header", "An ETag.", _TEXT, str, keyword="version")
_MODIFIED = number("modified", "Its time, in Unix seconds.", 0, tar.LATEST, None, whole=False)
_EXECUTABLE = flag("executable", "Whether it is a program.")
_MODE = Parameter(
    modes.HEADER,
    "header",
    "The original's permissions, after those of any directories to make for it, as 750/640. "
    "Without it, a new file is private.",
    _TEXT,
    str,
    keyword="mode",
)
_AFTER = Parameter("after", "query", "For pages: empty, and then each `next`.", _TEXT, str)
_RECURSIVE = flag("recursive", "Also a directory's contents.")
# In the query, since a proxy would merge the slashes before an absolute path.
_OWN = (
    Parameter("path", "query", "Absolute, or from your home.", _TEXT | {"default": "."}, str),
    USER,
)

OPERATIONS = (
    route("GET jobs/{id}/files", list_job_files, JOB_ID, _PART, _AFTER),
    route(
        "GET jobs/{id}/files/{path}",
        get_job_file,
        JOB_ID,
        _FILE,
        RANGE,
        _IF_RANGE,
        media_type=BYTES,
    ),
    route(
        "PUT jobs/{id}/files/{path}",
        put_job_file,
        JOB_ID,
        _FILE,
        _MODIFIED,
        _EXECUTABLE,
        _MODE,
        body=bytes,
    ),
    route("POST jobs/{id}/pack", pack_job_files, JOB_ID, body=Paths, media_type=tar.MEDIA_TYPE),
    route("POST jobs/{id}/unpack", unpack_job_files, JOB_ID, _INTO, body=bytes),
    route("GET output", get_output_of_jobs, _JOBS, media_type=tar.MEDIA_TYPE),
    route("POST jobs/{id}/start", start_job, JOB_ID),
    route("GET files", list_user_directory, *_OWN),
    route("DELETE files", remove_user_file, *_OWN, _RECURSIVE),
    route("GET files/tree", list_user_files, *_OWN, _AFTER),
    route("PUT files/directory", make_user_directory, *_OWN),
    route("GET files/content", get_user_file, *_OWN, RANGE, _IF_RANGE, media_type=BYTES),
    route("PUT files/content", put_user_file, *_OWN, _MODIFIED, _EXECUTABLE, _MODE, body=bytes),
    route("POST files/pack", pack_user_files, USER, body=Paths, media_type=tar.MEDIA_TYPE),
    route("POST files/unpack", unpack_user_files, *_OWN, body=bytes),
)
