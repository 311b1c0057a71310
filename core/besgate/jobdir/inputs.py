"""A job's input files: a member's share of its sweep's uploads, and substitutions."""

import contextlib
import os
import posixpath
import re
import shutil
from pathlib import Path

from besgate.backend import Rejected
from besgate.jobdir import confinement
from besgate.jobdir.attempt_files import read_file
from besgate.jobdir.confinement import confined, files_under
from besgate.jobdir.leftovers import note_copies
from besgate.jobdir.shell import quote
from besgate.model import Job, paths

_MAX_TEMPLATE_BYTES = 64 * 1024 * 1024
_MAX_COPIED_BYTES = 64 * 1024 * 1024

_SHARED = "shared"
"""A file in a member's directory, from the moment that it has its copies."""

# What is there already stays. Each copy is renamed into place, as the job may be run again.
_SHARE = f"""\
draft=$3
share() {{
    [ -e "$1" ] && [ ! -L "$2" ] || return 0
    if [ ! -e "$2" ]; then
        large=$(find "$1" -type f -size +{_MAX_COPIED_BYTES}c) || return
        if [ "$large" ] && [ -d "$1" ]; then
            mkdir -m "$(stat -c %a "$1")" "$2" || [ -d "$2" ] || return
        else
            [ "$large" ] && chmod a-w "$1" && ln "$1" "$2" 2>/dev/null && return
            rm -rf "${{2%/*}}/$draft" && cp -pR "$1" "${{2%/*}}/$draft" || return
            mv -T "${{2%/*}}/$draft" "$2" && return
            rm -rf "${{2%/*}}/$draft"
        fi
    fi
    [ -e "$2" ] || return
    [ -d "$2" ] || return 0
    for each in "$1"/* "$1"/.[!.]* "$1"/..?*; do share "$each" "$2/${{each##*/}}" || return; done
}}
[ -d "$1" ] && [ -d "$2" ] && [ ! -e "$4/streams" ] || exit 0
case $2 in "$4"/*) rmdir "$2" 2>/dev/null ;; esac # one copy of it all is the quickest
[ ! -f "$1/$5" ] || [ -x "$1/$5" ] || chmod u+x "$1/$5"
share "$1" "$2" || exit
true >"$4/{_SHARED}"
"""


def sharing_command(jobdir: str, job: Job) -> str | None:
    """What a member runs as it starts, to get its sweep's uploads. So no one call pays for all.

    They are copies, which it may change. Only a large file is a hard link, and read-only.
    """
    if not (job.await_uploads and paths.group_of(jobdir)):
        return None
    uploads, own = paths.uploads_of_group(Path(jobdir)), paths.working_directory(jobdir, job)
    draft = confinement.beside_for(uploads, jobdir).name
    words = map(quote, (_SHARE, "sh", str(uploads), posixpath.normpath(own), draft, jobdir))
    program = Path(job.executable or "")  # this runs outside any sandbox
    upload = "" if program.is_absolute() or ".." in program.parts else str(program)
    return f"/bin/sh -c {' '.join(words)} {quote(upload)}"


def is_shared(jobdir: Path, name: str, file: Path) -> bool:
    """Whether a file in a member's working directory is its sweep's upload, and untouched."""
    with contextlib.suppress(OSError):
        if paths.group_of(str(jobdir)):
            theirs, ours = (paths.uploads_of_group(jobdir) / name).stat(), file.lstat()
            return os.path.samestat(theirs, ours) or (
                (ours.st_size, ours.st_mtime_ns) == (theirs.st_size, theirs.st_mtime_ns)
                # A program can put back a file's time of modification, but not this one.
                and ours.st_ctime_ns <= (jobdir / _SHARED).stat().st_mtime_ns
            )
    return False


def remove_shared(jobdir: Path, own: Path) -> None:
    """Once a member has ended, so that copies take space only while they are in use."""
    if own.is_relative_to(jobdir) and (jobdir / _SHARED).exists():
        for name, _ in files_under(paths.uploads_of_group(jobdir), ".", skipped=[]):
            file = Path(os.path.realpath(jobdir), own.relative_to(jobdir), name)
            if file.resolve() == file and is_shared(jobdir, name, file):
                file.unlink()


def share_uploads(jobdir: Path, job: Job) -> None:
    """For a member whose node gets a copy of its directory, and cannot see the sweep's."""
    job = paths.with_plain_paths(str(jobdir), job)
    uploads, own = paths.uploads_of_group(jobdir), paths.base_directory(jobdir, job)
    if own == uploads or not uploads.is_dir():
        return
    for name, source in files_under(uploads, ".", skipped=[]):
        mode = source.stat().st_mode & 0o555
        source.chmod(mode | 0o100 if Path(name) == Path(job.executable or "") else mode)
        (link := confined(own, name)).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            _link_or_copy(source, link)


def substitute(jobdir: Path, job: Job) -> None:
    """Always from the originals, so that doing it again changes nothing."""
    for index, substitution in enumerate(job.substitutions):
        path = confined(
            paths.base_directory(jobdir, job, substitution.file_system), substitution.file
        )
        if not (original := jobdir / f"template.{index}").exists():
            source = path
            if paths.group_of(str(jobdir)) and not (path.exists() or substitution.file_system):
                source = confined(paths.uploads_of_group(jobdir), substitution.file)
            if not source.is_file():
                raise Rejected(f"the job has no file {substitution.file} to substitute in")
            path.parent.mkdir(parents=True, exist_ok=True)
            _link_or_copy(source, original)
        content, status = read_file(original, 0, _MAX_TEMPLATE_BYTES)
        values = {token.encode(): value.encode() for token, value in substitution.tokens.items()}
        if b"\0" in content and not any(token in content for token in values):
            # Or every member of a sweep would run on the same input.
            raise Rejected(f"{substitution.file} is not UTF-8 text; save the file as UTF-8")
        growth = sum(content.count(token) * len(value) for token, value in values.items())
        if status.st_size + growth > _MAX_TEMPLATE_BYTES:
            raise Rejected(f"{substitution.file} would have over {_MAX_TEMPLATE_BYTES:,} bytes")
        draft = confinement.beside(path)
        draft.write_bytes(_replaced(content, values))
        is_program = Path(substitution.file) == Path(job.executable or "")
        draft.chmod(status.st_mode & 0o777 | 0o200 | 0o100 * is_program)
        draft.replace(path)
        note_copies(jobdir, path)


def _replaced(content: bytes, values: dict[bytes, bytes]) -> bytes:
    """In one pass and the longest first, so that no value is taken for a token."""
    tokens = b"|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    return re.sub(tokens, lambda token: values[token[0]], content)


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(source)
    except FileExistsError:
        raise
    except OSError:  # another file system, or one with no links
        shutil.copy(source, draft := confinement.beside(destination))
        draft.replace(destination)
