"""What makes a job of besgate's like one that its user gave to `sbatch`.

Slurm is told the job's own name, directory and output files, so that it can tell them to the job.
The tag is in the name of the script's standard input, which `squeue` and `sacct` both keep.
"""

import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import attrs
from attrs import frozen

from besgate.backend import Handle, Inheritance, JobLines, Submission
from besgate.model import Job, pattern_parts
from besgate_slurm.variables import INDEX

_MAX_NAME_BYTES = 1024

# Slurm sets, unsets or acts on these on the node, so it must have them. None is ever secret.
_FOR_SLURM = re.compile(
    r"TMPDIR|(?:CUDA|ROCR)_VISIBLE_DEVICES|ZE_AFFINITY_MASK|GPU_DEVICE_ORDINAL"
    r"|CUDA_MPS_ACTIVE_THREAD_PERCENTAGE|OMPI_MCA_btl_openib_if_include"
    r"|SLURM_(?:(?:CPU|MEM)_BIND(?:_[A-Z]+)?|(?:GPUS|SHARDS)_ON_NODE|(?:JOB|STEP)_(?:GPUS|NICS))"
)
_ALWAYS_SET = re.compile(r"SLURMD?_.*|HOSTNAME|ENVIRONMENT")
_NEVER_PASSED = re.compile(r"SLURM_(?:UMASK|RLIMIT_\w+|CONF_SERVER)")

# Slurm writes why it ends a job before it sends SIGTERM. A program that has requeued itself may be
# gone by then, or have done so at its time limit, so Slurm is asked once it has ended.
# Slurm has the same words when it takes a launch to have failed, though the job runs. It then
# raises BatchFlag or gives that as the Reason, but may do neither early in a job on a cloud node.
_REQUEUED = """\
besgate_says() {{
    [ -s /dev/fd/8 ] || return
    [ $(wc -c </dev/fd/8) -ge $besgate_offset ] || besgate_offset=0
    tail -c +$((besgate_offset + 1)) /dev/fd/8 | tail -c 1000000 |
        grep -aq "JOB $SLURM_JOB_ID ON .* $1"
}}
case $1 in {statuses}) return 0 ;; esac
[ "$1" ] || besgate_says 'DUE TO JOB REQUEUE' || return
besgate_squeue=$(command -v squeue) || besgate_squeue={squeue}
set -- $("$besgate_squeue" -h -t all -O RestartCnt,BatchFlag,Reason -j "${{besgate_claim#*:}}")
[ "${{1:-0}}" -gt ${{SLURM_RESTART_COUNT:-0}} ] && [ "$2" = 1 ] || return
case $3 in launch*) return 1 ;; esac
for besgate_try in 1 2 3 4 5 6 7 8 9 10; do besgate_says 'CANCELLED AT' && break; sleep 1; done
besgate_says 'DUE TO TIME LIMIT' && return
besgate_says 'DUE TO JOB REQUEUE' || return
[ "$(ps -o etimes= -p $$ | tr -d ' ')" -gt 300 ] ||
    ! "${{besgate_squeue%squeue}}scontrol" show node $SLURMD_NODENAME | grep -q ' State=[^ ]*CLOUD'
"""


@frozen
class Streams:
    """The job's own output files, in Slurm's patterns. With no `error`, Slurm has one of ours."""

    output: str
    error: str | None

    @classmethod
    def of(cls, submission: Submission) -> "Streams | None":
        """None unless it is a script's, and Slurm could open them."""
        job = submission.job
        if not (job and job.script and submission.is_first_run):
            return None
        if not (output := _file(submission, job, "stdout")):
            return None
        if not (
            error := output if job.stderr == "/dev/stdout" else _file(submission, job, "stderr")
        ):
            return None
        return cls(output, None if error == os.devnull else error)


def _file(submission: Submission, job: Job, stream: str) -> str | None:
    if (name := getattr(job, stream)) in (None, os.devnull):
        return name and os.devnull
    texts = {"name": job.name or "job", "directory": str(submission.working_directory)}
    letters = {"SLURM_JOB_ID": "j", "node": "N", "SLURM_RESTART_COUNT": "r", "SLURM_JOB_SLUID": "S"}
    letters |= {"array_id": "A", INDEX: "a"} if submission.indices else {"native_id": "j"}
    if not {"USER", "HOME"} & job.environment.keys():
        own = submission.surroundings.environment if submission.surroundings else {}
        ours = {key: submission.environment[key] for key in ("USER", "HOME")}
        texts |= {key: value for key, value in ours.items() if own.get(key, value) == value}
    path = ""
    for part in pattern_parts(name) if stream in job.patterns else [name]:
        if isinstance(part, str) or (part.name in texts and not part.width):
            path += _literal(part if isinstance(part, str) else texts[part.name])
        elif part.name in letters and part.width <= 10:
            path += f"%{part.width if part.width > 1 else ''}{letters[part.name]}"
        else:
            return None
    path = os.path.join(_literal(str(submission.working_directory)), path)  # noqa: PTH118
    file = Path(path.replace("%%", "%"))
    folder_is_known = "%" not in path.rpartition("/")[0].replace("%%", "")
    if "\\" in path or not folder_is_known or directory(submission) != submission.working_directory:
        return None
    there = next(each for each in (file, *file.parents) if os.path.lexists(each))
    is_fit = there.is_file() if there == file else there.is_dir()
    return path if is_fit and os.access(there, os.W_OK) else None


def _literal(text: str) -> str:
    return text.replace("%", "%%")


def options(submission: Submission) -> dict[str, str]:
    """Those that besgate adds to the filters'."""
    home, job = submission.handle.directory, submission.job
    ours = _literal(str(home)) + ("/slurm-%A_%a.out" if submission.array_size else "/slurm-%j.out")
    files = {"output": ours}
    if streams := Streams.of(submission):
        files = {"output": streams.output, "error": streams.error or ours}
    name = submission.job_name or (job and job.executable and Path(job.executable).name) or "job"
    is_propagated = "propagate" in submission.options and not submission.surroundings
    return {
        **({"array": _array(submission)} if submission.array_size else {}),
        "parsable": "",
        "job-name": name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore"),
        "chdir": str(directory(submission)),
        **dict(list(files.items())[: len(set(files.values()))]),
        "open-mode": "append",  # a copy that may not run must not empty the files of one that has
        "export": "ALL",  # any other has Slurm read the login profile
        **({} if is_propagated else {"propagate": "NONE"}),  # this process's limits are nobody's
        "input": _literal(str(home / input_name(submission.handle))),
    }


def _array(submission: Submission) -> str:
    if not (indices := submission.indices):
        return f"1-{submission.array_size}"
    first, last = indices[0], indices[-1]
    step = indices[1] - first if indices[1:] else 1
    if all(later - earlier == step for earlier, later in itertools.pairwise(indices)):
        listed = f"{first}-{last}:{step}"
    else:
        listed = ",".join(map(str, indices))
    return f"{listed}%{submission.throttle}" if submission.throttle else listed


def input_name(handle: Handle) -> str:
    return f"{handle.tag}.in"


def directory(submission: Submission) -> Path:
    wanted = submission.working_directory
    return wanted if wanted and os.access(f"{wanted}/.", os.X_OK) else submission.handle.directory


def command(submission: Submission) -> Path:
    """The path that Slurm is given for the script, and shows as `Command`.

    Scripts find their own folder by it, or submit it again. Slurm has its copy by the time that the
    job starts, so from then on the path can lead to the user's script.
    """
    if not (submission.job and submission.job.script):
        return submission.script
    name = (original := _original(submission)) and original.name
    return submission.handle.directory / submission.handle.tag / (name or "script")


def prepare(submission: Submission) -> None:
    """Make what sbatch's options name. Only newer versions make an output file's folder."""
    if streams := Streams.of(submission):
        for name in filter(None, (streams.output, streams.error)):
            Path(name.replace("%%", "%")).parent.mkdir(parents=True, exist_ok=True)
    if (path := command(submission)) != submission.script:
        (folder := path.parent.with_suffix(".d")).mkdir(exist_ok=True)
        for link, target in ((folder / path.name, submission.script), (path.parent, folder)):
            link.unlink(missing_ok=True)
            link.symlink_to(target)


def _original(submission: Submission) -> Path | None:
    path = submission.surroundings and submission.surroundings.script_path
    return Path(path) if path and Path(path).name not in ("", "..") else None


def variables(submission: Submission) -> dict[str, str]:
    """Those that sbatch must have, in order to pass them on or to act on them."""
    passed = dict(submission.environment)
    if shell := submission.surroundings:
        names = shell.environment if shell.all_variables else shell.exported
        passed |= {
            name: shell.environment[name]
            for name in names
            if _FOR_SLURM.fullmatch(name) and name in shell.environment
        }
        passed |= {} if shell.umask is None else {"SLURM_UMASK": f"{shell.umask:04o}"}
    return passed


def inheritance(
    submission: Submission, whole: Inheritance, config: Mapping[str, str]
) -> Inheritance:
    """Whatever `--export` says, sbatch passes on the variables that are Slurm's."""
    assert submission.surroundings
    shell = submission.surroundings
    if whole.profile == "after":  # Slurm reads it first, and puts the variables on top
        kept = {n: value for n, value in whole.overrides.items() if value is not None}
        whole = attrs.evolve(
            whole, defaults={}, overrides={**whole.defaults, **kept}, profile="before"
        )
    slurms = {n: value for n, value in shell.environment.items() if n.startswith("SLURM_")}
    late = {n: v for n, v in whole.overrides.items() if v is not None and _ALWAYS_SET.fullmatch(n)}

    def is_ours(name: str) -> bool:
        return not (_FOR_SLURM.fullmatch(name) or _NEVER_PASSED.fullmatch(name))

    overrides = {n: value for n, value in whole.overrides.items() if is_ours(n) and n not in late}
    return attrs.evolve(
        whole,
        defaults={n: v for n, v in {**slurms, **late, **whole.defaults}.items() if is_ours(n)},
        overrides=overrides | ({"SLURM_SUBMIT_HOST": shell.host} if shell.host else {}),
        limits={n: v for n, v in whole.limits.items() if _propagates(n, submission, config)},
    )


def _propagates(limit: str, submission: Submission, config: Mapping[str, str]) -> bool:
    def lists(text: str) -> bool:
        return bool({"ALL", limit.upper()} & set(text.upper().replace("RLIMIT_", "").split(",")))

    if limit == "rss" or (limit == "as" and not config.get("VSizeFactor", "0").startswith("0")):
        return False  # Slurm sets it from the job's memory
    if (asked := submission.options.get("propagate")) is not None:
        return lists(asked or "ALL")
    if (exceptions := config.get("PropagateResourceLimitsExcept", "(null)")) != "(null)":
        return not lists(exceptions)
    return lists(config.get("PropagateResourceLimits", "ALL"))


def job_lines(
    submission: Submission, for_sbatch: Mapping[str, str], config: Mapping[str, str], squeue: str
) -> JobLines:
    """`for_sbatch` has the variables that are not for the job."""
    is_script = bool(submission.first_job and submission.first_job.script)
    streams = Streams.of(submission)
    statuses = "|".join(_requeue_statuses(config) if is_script else ()) or "none"
    can_requeue = "no-requeue" not in submission.options
    return JobLines(
        first="\n".join(_first(submission, for_sbatch)),
        start="\n".join(_start(submission, streams, config)),
        requeued=_REQUEUED.format(statuses=statuses, squeue=shlex.quote(squeue))
        if can_requeue
        else "",
        passed_statuses="*" if is_script else "0",
        shares_streams=streams is not None,
    )


def _first(submission: Submission, for_sbatch: Mapping[str, str]) -> Iterator[str]:
    names = {*for_sbatch, "LC_ALL", "SLURM_EXPORT_ENV", "SLURM_OPEN_MODE"}
    names -= {*variables(submission), "SLURM_CONF"}
    yield " ".join(["unset", *sorted(name for name in names if name.isidentifier())])
    if "PATH" in for_sbatch:
        ours = shlex.quote(f"{for_sbatch['PATH']}:")
        yield f"case $PATH in *{ours}*) PATH=${{PATH%%{ours}*}}${{PATH#*{ours}}} ;; esac"


def _start(
    submission: Submission, streams: Streams | None, config: Mapping[str, str]
) -> Iterable[str]:
    job = submission.job
    yield "exec 8>&2"
    if not (streams and streams.error):
        yield "true >/dev/fd/8; besgate_offset=0"  # so that a postmortem reads only the last run
    if streams and job:
        if not (job.append_output or config.get("JobFileAppend") in ("1", "Yes", "yes")):
            for descriptor, path in ((1, streams.output), (2, streams.error)):
                # A new file has what the site's TaskProlog has printed.
                is_new = f'[ ! -e streams ] && [ /dev/fd/{descriptor} -nt "$0" ] || '
                has_id = re.search(r"%\d*[jA]", (path or "").replace("%%", ""))
                yield f"{is_new if has_id else ''}true >/dev/fd/{descriptor}"
        for descriptor, stream in ((1, "stdout"), (2, "stderr"))[: 1 + bool(streams.error)]:
            if stream in job.patterns:  # Slurm's versions differ in what they make of a pattern
                yield f'ln -sfn -- "$(readlink /proc/$$/fd/{descriptor})" {stream}'
        yield "true >>streams"
    if streams and streams.error:
        yield "besgate_offset=$(wc -c </dev/fd/8)"
        note = log_note(submission.handle).name
        yield f'printf "%s %s %s" $SLURM_JOB_ID $besgate_offset "$(readlink /dev/fd/8)" >{note}'
    if (link := command(submission)) != submission.script:
        if original := _original(submission):
            yield shlex.join(["ln", "-sfn", "--", str(original.parent), str(link.parent)])
        else:
            yield f'ln -sfn -- "$PWD/script" {shlex.quote(str(link))}'


def log_note(handle: Handle) -> Path:
    """It has Slurm's number for the job, where its last run begins in its log, and that file."""
    return handle.directory / f"slurm.{handle.submitted.tag}.log"


def _requeue_statuses(config: Mapping[str, str]) -> Iterator[str]:
    """Those by which a script asks to be requeued at this site."""
    lists = ",".join(config.get(key, "") for key in ("RequeueExit", "RequeueExitHold"))
    for first, last in re.findall(r"(\d{1,3})(?:-(\d{1,3}))?", lists):
        yield from map(str, range(int(first), int(last or first) + 1))
