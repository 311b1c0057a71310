"""Keeping an output file that is named by a job's id from replacing an earlier job's.

Such a name is meant to be new, but ids repeat: each service counts from 1, as its scheduler does.
"""

from collections.abc import Callable, Iterator

from besgate.model import Job, patterns
from besgate.worker import job_paths
from besgate.worker.shell import quote

_NATIVE_IDS = {"native_id", "native_number"}
_IDS = {"id", "array_id", *_NATIVE_IDS}

_FIRST = "besgate_copy=1 besgate_suffix="
_NEXT = "besgate_copy=$((besgate_copy + 1)); besgate_suffix=.$besgate_copy"
_FILE = '"$besgate_file$besgate_suffix"'


def make_unused(
    job: Job, home: str, stream: str, expand: Callable[[str], str], has_own_index: bool
) -> Iterator[str]:
    """Shell lines that add `.2`, `.3` and so on to `$besgate_file`, if that must be a new file.

    They then set `besgate_new_STREAM`. `expand` makes a word of shell of a pattern.
    """
    pattern = getattr(job, stream)
    # The files of a script's own array are replaced, as they would be under its scheduler.
    names = _placeholders(job, pattern) - ({"array_id"} if has_own_index else set())
    if job.append_output or not names & _IDS:
        return
    path = pattern.partition("${if_directory}")[0]
    always = _placeholders(job, path + pattern.rpartition("${end_if}")[2]) & _IDS
    yield "if true; then" if always else f"if [ -d {expand(path)} ]; then"
    yield _FIRST
    group = job_paths.group_of(home)
    if group and not names & {*_NATIVE_IDS, *job.environment}:
        # Several of a sweep's members may write to this file, so the first chooses for the rest.
        yield f'besgate_link={quote(group)}/output.$(printf %s "$besgate_file" | cksum | tr " " .)'
        yield f"while [ -f {_FILE} ]; do {_NEXT}; done"
        yield 'ln -s -- "suffix$besgate_suffix" "$besgate_link" 2>/dev/null'
        yield 'besgate_suffix=$(readlink "$besgate_link"); besgate_suffix=${besgate_suffix#suffix}'
    else:
        yield f"until (set -C; true >{_FILE}) 2>/dev/null || [ ! -f {_FILE} ]; do {_NEXT}; done"
    yield f"besgate_file={_FILE} besgate_new_{stream}=1"
    yield "fi"


def has_id(job: Job, pattern: str) -> bool:
    return bool(_placeholders(job, pattern) & _IDS)


def _placeholders(job: Job, pattern: str) -> set[str]:
    """With those in the variables that it names."""
    names = _names(pattern)
    inner = (job.environment[name] for name in names if f"environment.{name}" in job.patterns)
    return names.union(*map(_names, inner))


def _names(pattern: str) -> set[str]:
    return {part.name for part in patterns.parts(pattern) if not isinstance(part, str)}
