"""What makes a job of besgate's like one that its user gave to `qsub`.

Grid Engine is told a script's own name, indices, directory and output files, so that it can tell
them to the job. The tag is then in a soft request that every node meets, which `qstat` and the
accounting both keep.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from attrs import frozen

from besgate.backend import JobLines, Rejected, Submission
from besgate.model import Job, pattern_parts

INDEX = "SGE_TASK_ID"

# Grid Engine may start a shell that is called `sh` as a login shell.
_SHELL = "job-shell"
_UNWRITABLE = re.compile(r"[$,:\n]")
"""In a path, these mean something to qsub."""
_NAME = re.compile(r"(?!\d|(?i:none|all|template)$)(?:(?![/:@\\*?])[!-~]){1,500}")

# The site can forbid either, and the status then ends the job like any other.
_REQUEUED = """\
case $1 in 99) besgate_rule=reschedule ;; 100) besgate_rule=apperror ;; *) return 1 ;; esac
! grep -qx "forbid_$besgate_rule=1" "$SGE_JOB_SPOOL_DIR/config\""""


def script_of(submission: Submission) -> Job | None:
    """The job, if it is a script that `SgeDialect` has read."""
    job = submission.first_job
    return job if job and job.script and "SGE_O_WORKDIR" in job.environment else None


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def interpreter_name(script: str) -> str:
    """That of the program in its #! line, also by way of `env`."""
    found = re.match(r"#! *(?:\S*/env +)?(\S+)", script)
    return Path(found[1]).name if found else "bash"


def tagged(submission: Submission) -> tuple[str, Mapping[str, str]]:
    """The job's name and options, one of which has its tag."""
    name, options = submission.job_name, submission.options
    if not (script_of(submission) and name and is_name(name)):
        return submission.label, options
    wish = f"{options.get('soft.l.arch', '*')}|{submission.handle.tag}"
    return name, {**options, "soft.l.arch": wish}


def as_tasks(indices: Sequence[int]) -> range | None:
    """None unless -t can have them."""
    if not indices or indices[0] < 1:
        return None
    if isinstance(indices, range):
        return indices
    tasks = range(indices[0], indices[-1] + 1, (indices[1] - indices[0] if indices[1:] else 0) or 1)
    return tasks if len(tasks) == len(indices) and list(tasks) == list(indices) else None


def array(submission: Submission) -> Sequence[str]:
    if not submission.indices:
        return ("-t", f"1-{submission.array_size}") if submission.array_size else ()
    if not (tasks := as_tasks(submission.indices)):
        raise Rejected("Grid Engine's tasks are evenly spaced numbers from 1 up")
    throttle = ("-tc", str(submission.throttle)) if submission.throttle else ()
    return "-t", f"{tasks[0]}-{tasks[-1]}:{tasks.step}", *throttle


def submit_directory(submission: Submission) -> Path | None:
    """Where a shell on the cluster has submitted the script."""
    if not (submission.surroundings and (job := script_of(submission))):
        return None
    is_pattern = "environment.SGE_O_WORKDIR" in job.patterns
    return submission.working_directory if is_pattern else Path(job.environment["SGE_O_WORKDIR"])


@frozen
class Places:
    """The directories and files that qsub is given."""

    origin: Path
    """Where it runs."""
    arguments: Sequence[str]
    are_the_jobs: bool

    @classmethod
    def of(cls, submission: Submission, our_output: str) -> "Places":
        """The script's own, if qsub can be told them and could open them."""
        home, job, work = submission.handle.directory, submission.job, submission.working_directory
        # Relative, as the home's path may have any character.
        ours = cls(home, ("-cwd", "-j", "y", "-o", our_output, "-S", f"./{_SHELL}"), False)
        if not (job and work and script_of(submission) and submission.is_first_run):
            return ours
        origin = submit_directory(submission) or home
        if _UNWRITABLE.search(f"{home}{work}") or not all(map(_can_enter, (work, origin))):
            return ours
        is_joined, output = job.stderr == "/dev/stdout", _file(submission, job, "stdout")
        if not (output and (error := output if is_joined else _file(submission, job, "stderr"))):
            return ours
        errors = ("-j", "y") if is_joined else ("-j", "n", "-e", error)
        return cls(
            origin, ("-wd", str(work), *errors, "-o", output, "-S", f"{home}/{_SHELL}"), True
        )


def _can_enter(directory: Path) -> bool:
    return os.access(f"{directory}/.", os.X_OK)


def _file(submission: Submission, job: Job, stream: str) -> str | None:
    """In Grid Engine's patterns."""
    name, work = getattr(job, stream), submission.working_directory
    if name is None or not work or not job.append_output:
        return None
    login = submission.environment
    texts = {"name": job.name or "job", "directory": str(work)}
    texts |= {key: login[key] for key in ("HOME", "USER") if key not in job.environment}
    variables = {"array_id": "$JOB_ID", INDEX: "$TASK_ID"}
    variables = variables if submission.indices else {"native_id": "$JOB_ID"}
    path, counts = "", True
    for part in pattern_parts(name) if stream in job.patterns else [name]:
        if isinstance(part, str) or part.name in texts:
            text = part if isinstance(part, str) else texts[part.name]
            if _UNWRITABLE.search(text):
                return None
            path += text * counts
        elif part.name in ("if_directory", "end_if"):
            counts = part.name == "end_if" or os.path.isdir(work / path)  # noqa: PTH112
        elif part.name in variables and not part.width:
            path += variables[part.name] * counts
        else:
            return None
    file = work / path
    if path == os.devnull or (os.path.isfile(file) and os.access(file, os.W_OK)):  # noqa: PTH113
        return str(file)
    can_make = not os.path.lexists(file) and os.access(f"{file.parent}/.", os.W_OK)
    return str(file) if can_make else None


def link_shell(home: Path) -> None:
    try:
        with contextlib.suppress(FileExistsError):
            (home / _SHELL).symlink_to("/bin/sh")
    except OSError as error:
        raise Rejected(f"cannot prepare the job's directory: {error}") from None


def job_lines(submission: Submission, places: Places, *, has_own_path: bool) -> JobLines:
    first = [
        '[ -z "$BASH_VERSION" ] || set -o posix',  # as under the name `sh`
        "unset SHELL",
        '[ "$LC_ALL" != C ] || unset LC_ALL',  # a default request's -V copies it from qsub
    ]
    if has_own_path:  # the submitter's takes the place of the login's
        first.append(f'PATH="${{TMPDIR:+$TMPDIR:}}"{shlex.quote(submission.environment["PATH"])}')
    if not script_of(submission):
        return JobLines(first="\n".join(first))
    return JobLines(
        first="\n".join(first),
        start='export JOB_SCRIPT="$PWD/script"',
        requeued=_REQUEUED,
        passed_statuses="*",
        shares_streams=places.are_the_jobs,
    )
