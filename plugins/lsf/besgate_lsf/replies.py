"""What LSF's commands print, as values. Pure functions."""

import json
import re
from collections.abc import Iterator, Mapping

from besgate.backend import (
    BackendError,
    CommandOutput,
    Deferred,
    Rejected,
    Report,
    Unavailable,
    read_count,
    read_number,
    read_seconds,
    read_size,
    submitted_id,
    tag_of,
)
from besgate.model import Allowance, Node, Outcome, Phase, Queue, Usage

BJOBS_FIELDS = (
    *("jobid", "job_name", "stat", "queue", "exec_host", "pend_reason", "exit_code"),
    *("exit_reason", "run_time", "cpu_used", "max_mem", "nalloc_slot"),
)

# The first that matches decides. bsub says "Job not submitted" after a broken exchange too.
SUBMIT_ERRORS: tuple[tuple[type[BackendError], str], ...] = (
    (BackendError, r"[Tt]imed? ?out|Failed in an LSF library call: (?!.*LIM)|End of file"),
    (BackendError, r"XDR|Internal library error|system call failed|[Pp]rotocol error"),
    (Unavailable, r"Connection refused|LIM is down|LSF is down|lsf\.conf|non-LSF host"),
    (Deferred, r"pending job (?:threshold|slots? threshold)|Pending job threshold"),
    (Rejected, r"Job not submitted|illegal option"),
)
_LIVE = {
    **dict.fromkeys(("PEND", "WAIT", "PROV"), Phase.QUEUED),
    "PSUSP": Phase.HELD,
    "RUN": Phase.EXECUTING,
    **dict.fromkeys(("USUSP", "SSUSP"), Phase.SUSPENDED),
}
_CAUSES = {
    r"RUNLIMIT|CPULIMIT|DEADLINE|WINDOW": Outcome.TIME_LIMIT,
    r"MEMLIMIT|SWAP": Outcome.OUT_OF_MEMORY,
    r"(?:FORCE_)?(?:OWNER|ADMIN)|BUCKET_KILL": Outcome.CANCELLED,
    r"PREEMPT|RC|LOAD": Outcome.PREEMPTED,
    r"CWD_NOTEXIST|PRE_EXEC_FAIL|ORPHAN_SYSTEM": Outcome.START_FAILURE,
    r"ZOMBIE": Outcome.NODE_FAILURE,
}
LAST_WORDS = tuple((outcome, rf"(?m)^TERM_(?:{cause}):.*") for cause, outcome in _CAUSES.items())
"""These stand in `EXIT_REASON`, and in the report that LSF adds to a job's output."""

FIXED_ONCE_RUNNING = "cannot be changed now|Cannot change job options for a running job"
"""What `bmod` says, unless the site lets running jobs change."""

_MACHINES = {"x86_64|x64|linux64": "x86_64", "ppc": "ppc64", "arm": "aarch64", "linux86": "i686"}
_QUEUE = re.compile(r"^QUEUE: (\S+)(.*?)(?=^QUEUE: |\Z)", re.M | re.S)


def job_id(bsub: CommandOutput, options: Mapping[str, str]) -> str:
    routine = r"Job <(\d+)> is submitted .*(?:\n *Job will be scheduled after .*)?"
    return submitted_id(bsub, routine, SUBMIT_ERRORS, options)


def job_reports(bjobs: CommandOutput) -> list[Report]:
    return [_report(record) for record in _records(bjobs)]


def job_names(bjobs: CommandOutput) -> list[str]:
    return [record.get("JOB_NAME", "") for record in _records(bjobs)]


def resumed_ids(text: str) -> set[str]:
    """From `bjobs -s -w`: a row for each job, and its reasons on indented lines."""
    jobs = re.findall(r"^(\d+)(.*)((?:\n .*)*)", text, re.MULTILINE)
    return {
        number + "".join(re.findall(r"\[\d+\]", row)[-1:])
        for number, row, reasons in jobs
        if "after being resumed" in reasons
    }


def _records(bjobs: CommandOutput) -> list[Mapping[str, str]]:
    """With no jobs, `bjobs` may fail, and may print no JSON."""
    start = re.search(r"^\{", bjobs.stdout, re.MULTILINE)  # notices can come first
    if not start and re.fullmatch(r"No (?:unfinished )?job found", bjobs.message):
        return []
    try:
        answer, _ = json.JSONDecoder(strict=False).raw_decode(
            bjobs.stdout[start.start() :] if start else ""
        )
        records = [{k: v for k, v in r.items() if isinstance(v, str)} for r in answer["RECORDS"]]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        problem = bjobs.message if bjobs.status else "bjobs did not answer in complete JSON"
        raise BackendError(problem) from None
    if bjobs.status and (records or not re.fullmatch(r"\s*(No .*job found\s*)?", bjobs.stderr)):
        raise BackendError(bjobs.message)
    return [record for record in records if "ERROR" not in record]


def _report(record: Mapping[str, str]) -> Report:
    job = {name: text for name, value in record.items() if (text := value.strip()) not in "-"}
    state, outcome, reason = job.get("STAT", ""), None, None
    if state == "DONE":
        outcome = Outcome.SUCCEEDED
    elif state == "EXIT":
        outcome, reason = _ending(job.get("EXIT_REASON", ""), read_count(job.get("EXIT_CODE")))
    elif state in ("PEND", "PSUSP"):
        reason = job.get("PEND_REASON", "").rstrip(";") or None
    places = filter(None, job.get("EXEC_HOST", "").split(":"))  # `4*a:b`
    hosts = tuple(dict.fromkeys(place.rpartition("*")[2] for place in places))
    usage = Usage(
        wall_time=_seconds(job.get("RUN_TIME")),
        cpu_time=_seconds(job.get("CPU_USED")),
        cpus=read_count(job.get("NALLOC_SLOT")),
        max_memory=read_size(job.get("MAX_MEM")) or None,
    )
    # The members of an array share its JOBID. The index is in the name.
    name, index = job.get("JOB_NAME", ""), None
    if member := re.fullmatch(r"(.*)\[(\d+)\]", name):
        name, index = member.groups()
    return Report(
        tag=tag_of(name, index),
        native_id=job.get("JOBID", "") + (f"[{index}]" if index else ""),
        phase=Phase.DONE if outcome else _LIVE.get(state),
        outcome=outcome,
        reason=reason,
        queue=job.get("QUEUE"),
        hosts=hosts,
        usage=usage if outcome and hosts else None,
    )


def _ending(cause: str, status: int | None) -> tuple[Outcome | None, str]:
    reason = f"LSF says: {cause or f'exit code {status}'}"
    if cause.startswith("TERM_REQUEUE"):  # it is on its way back to the queue
        return None, reason
    for outcome, pattern in LAST_WORDS:
        if re.match(pattern, cause):
            return outcome, reason
    # The job script itself exits only with 0 or 1.
    return Outcome.EXIT_NONZERO if status == 1 else Outcome.SIGNAL, reason


def _seconds(text: str | None) -> float | None:
    """`79 second(s)` or `00:01:19`, by the site's LSB_DISPLAY settings."""
    return read_seconds(text) if ":" in (text or "") else read_number(text)


def _table(text: str) -> dict[str, dict[str, str]]:
    """By host. The row of one that is down is short."""
    _, found, rest = text.partition("HOST_NAME")
    heading, *rows = (line.split() for line in (found + rest).splitlines() or [""])
    return {row[0]: dict(zip(heading, row, strict=False)) for row in rows if row}


def nodes(bhosts: str, lshosts: str, lsload: str) -> Iterator[Node]:
    builds, loads = _table(lshosts), _table(lsload)
    for name, host in _table(bhosts).items():
        build = builds.get(name, {})
        load = {key: value.lstrip("*") for key, value in loads.get(name, {}).items()}
        kind = build.get("type", "").lower()
        memory, free = read_size(build.get("maxmem")), read_size(load.get("mem"))
        yield Node(
            name=name,
            online=bool(re.fullmatch("ok|closed_(Full|Excl|Busy|cu_excl)", host.get("STATUS", ""))),
            state=host.get("STATUS"),
            cpus=read_count(host.get("MAX")) or read_count(build.get("ncpus")),
            cpus_used=read_count(host.get("NJOBS")),
            load=read_number(load.get("r1m")),
            memory=memory,
            memory_used=max(memory - free, 0) if memory and free is not None else None,
            disk=read_size(load.get("tmp")),
            operating_system="linux" if re.match("linux|x86_64", kind) else None,
            architecture=next((m for k, m in _MACHINES.items() if re.search(k, kind)), None),
        )


def allowances(text: str, user: str) -> Iterator[tuple[str, list[Allowance]]]:
    """From `bqueues -l`. It does not list the members of a group, such as `staff/`."""
    for queue, (_, body) in zip(queues(text), _QUEUE.findall(text), strict=True):
        listed = re.search(r"(?m)^USERS:(.*)", body)
        if not listed or "~" in listed[1]:
            continue
        if {"all", user} & set(listed[1].split()):
            yield queue.name, [Allowance(max_wall_time=queue.max_wall_time)]
        elif "/" not in listed[1]:
            yield queue.name, []


def queues(text: str) -> Iterator[Queue]:
    """From `bqueues -l`."""
    for name, body in _QUEUE.findall(text):
        # Default limits, if there are any, come before the maximum ones.
        limits = body.rpartition("MAXIMUM LIMITS")[2]
        minutes = None
        if table := re.search(r"^(.*)\bRUNLIMIT.*\n(.*)", limits, re.M):
            minutes = read_number(table[2][len(table[1]) :])
        yield Queue(
            name=name,
            default="This is the default queue" in " ".join(body.split()),
            open="Open:Active" in body,
            max_wall_time=round(minutes * 60) if minutes else None,
        )
