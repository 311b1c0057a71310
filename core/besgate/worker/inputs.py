"""The last touches to a job's input files, just before it is submitted."""

import contextlib
import re
import shutil
from pathlib import Path

from besgate.backend import Rejected
from besgate.model import Job
from besgate.worker import drafts, job_paths
from besgate.worker.confinement import confined, files_under
from besgate.worker.home import read_file
from besgate.worker.leftovers import note_copies

_MAX_TEMPLATE_BYTES = 64 * 1024 * 1024


def share_uploads(uploads: Path, home: Path, job: Job) -> None:
    """Give a member its sweep's files. They are hard links, so they are made read-only."""
    job = job_paths.with_plain_paths(str(home), job)
    own = Path(job_paths.working_directory(str(home), job))
    if own == uploads or not uploads.is_dir():
        return
    for name, source in files_under(uploads, ".", skipped=[]):
        mode = source.stat().st_mode & 0o555
        source.chmod(mode | 0o100 if Path(name) == Path(job.executable or "") else mode)
        (link := confined(own, name)).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            _link_or_copy(source, link)


def substitute(home: Path, job: Job) -> None:
    """Always from the originals, so that doing it again changes nothing."""
    plain = job_paths.with_plain_paths(str(home), job)
    bases = {
        "": job_paths.working_directory(str(home), plain),
        **job_paths.mount_points(str(home), job),
    }
    for index, substitution in enumerate(job.substitutions):
        path = confined(Path(bases[substitution.file_system or ""]), substitution.file)
        if not (original := home / f"template.{index}").exists():
            if not path.is_file():
                raise Rejected(f"the job has no file {substitution.file} to substitute in")
            _link_or_copy(path, original)
        content, status = read_file(original, 0, _MAX_TEMPLATE_BYTES)
        values = {token.encode(): value.encode() for token, value in substitution.tokens.items()}
        if b"\0" in content and not any(token in content for token in values):
            # Or every member of a sweep would run on the same input.
            raise Rejected(f"{substitution.file} is not UTF-8 text; save the file as UTF-8")
        growth = sum(content.count(token) * len(value) for token, value in values.items())
        if status.st_size + growth > _MAX_TEMPLATE_BYTES:
            raise Rejected(f"{substitution.file} would have over {_MAX_TEMPLATE_BYTES:,} bytes")
        draft = drafts.beside(path)
        draft.write_bytes(_replaced(content, values))
        draft.chmod(status.st_mode & 0o777 | 0o200)
        draft.replace(path)
        note_copies(home, path)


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
        shutil.copy(source, draft := drafts.beside(destination))
        draft.replace(destination)
