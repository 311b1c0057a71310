"""What Slurm's commands print, as values. Pure functions."""

import itertools
import logging
import re
from collections.abc import Iterator, Mapping
from functools import cache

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
from besgate.model import Node, Outcome, Phase, Queue, Usage
from besgate_slurm import host_lists

log = logging.getLogger(__name__)

# The first seven of each mean the same. Times are asked for in seconds since 1970.
SQUEUE_COLUMNS = (
    *("JobArrayID", "State", "NodeList", "Partition", "TimeUsed", "NumCPUs", "EndTime"),
    *("exit_code", "Reason", "Name", "STDIN", "RestartCnt", "WorkDir"),
)
SACCT_COLUMNS = (
    *("JobID", "State", "NodeList", "Partition", "Elapsed", "AllocCPUS", "End"),
    *("ExitCode", "JobName", "SubmitLine"),
)

_LIVE = {
    **dict.fromkeys(("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED"), Phase.QUEUED),
    "EXPEDITING": Phase.QUEUED,  # requeued, at the head of the queue
    **dict.fromkeys(("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"), Phase.HELD),
    **dict.fromkeys(("RUNNING", "RESIZING", "SIGNALING", "STAGE_OUT"), Phase.EXECUTING),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), Phase.SUSPENDED),
    "COMPLETING": None,  # on its way to an end or to a requeue, and it does not say which
    "REVOKED": None,  # another cluster of the federation has the job, or has ended it
}
REVOKED = "another cluster of the federation has the job"
_ENDED = {
    "COMPLETED": Outcome.SUCCEEDED,
    "FAILED": Outcome.EXIT_NONZERO,
    "CANCELLED": Outcome.CANCELLED,
    "TIMEOUT": Outcome.TIME_LIMIT,
    "DEADLINE": Outcome.TIME_LIMIT,
    "OUT_OF_MEMORY": Outcome.OUT_OF_MEMORY,
    "NODE_FAIL": Outcome.NODE_FAILURE,
    "BOOT_FAIL": Outcome.NODE_FAILURE,
    "PREEMPTED": Outcome.PREEMPTED,
}
_HELD = re.compile(r"JobHeld|JobHoldMaxRequeue|\bheld\b")

# While Slurm's queue is full, sbatch goes on trying until its time is up.
RETRYING = r"sleeping and retrying|temporarily disabled, retrying"
# The first that matches decides. Whatever matches none may have been submitted all the same.
SUBMIT_ERRORS: tuple[tuple[type[BackendError], str], ...] = (
    (Rejected, r"cli_filter plugin terminated"),  # whatever words the site's filter chose
    (BackendError, r"timed out|Zero Bytes|(?:send|receive|shutdown) failure|Unexpected message"),
    (Unavailable, r"connect(?:ion)? failure|find an address|configuration source|standby mode"),
    (Unavailable, r"[Mm]unge"),
    (Unavailable, r"[Aa]uthentication (?:error|credential)|Incompatible versions"),
    (Unavailable, r"Unable to process configuration file|Resource temporarily unavailable"),
    (Unavailable, r"[Ff]ailed to initialize|I/O error writing script"),
    (Deferred, r"MaxSubmit|GrpSubmit|submissions disabled|MaxJobCount limit|Rate limit exceeded"),
    (Deferred, RETRYING),
    (
        BackendError,
        r"failed: (?:Connection|Broken pipe|Transport|Network|No route|Interrupted|Bad file|Insane"
        r"|Header|Unexpected|Unable to process|\w+ would block|Slurm internal|Unknown error)",
    ),
    # The connection held, so any other cause is the controller's own answer.
    (Rejected, r"Batch job submission failed: |Error creating the reservation: "),
    # The rest is said before anything is sent.
    (Rejected, r"[Ii]nvalid|unrecognized option|is ambiguous|(?:allow|requires) an argument"),
    (Rejected, r"mutually exclusive|[Ii]ncompatible|Inconsistent|Cannot specify|one or the other"),
    (Rejected, r"not available|exceeds|[Dd]enied|(?:not|only) permitted|too long|not supported"),
    (Rejected, r"is not valid|can ?not be|must be|must also|needs? to|Too few|option processing"),
)
_INPUT = re.compile(r"/(bg[0-9a-f]+)\.in(?: |$)")
_JOB_ID = r"(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?"
# Without cgroups, only the job's Slurm output says that it was killed for its memory.
LAST_WORDS = (
    (Outcome.OUT_OF_MEMORY, r"(?i)error: (.*(?:exceeded (?:\w+ )?memory limit|oom[-_]kill ev).*)"),
    (Outcome.TIME_LIMIT, r"error: \*\*\* (JOB \d+ ON .* DUE TO TIME LIMIT)"),
    (Outcome.NODE_FAILURE, r"error: \*\*\* (JOB \d+ ON .* DUE TO NODE FAILURE)"),
    (Outcome.PREEMPTED, r"error: \*\*\* (JOB \d+ ON .* DUE TO PREEMPTION)"),
    (
        Outcome.CANCELLED,
        r"(?i)error: \*\*\* (JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO SIGNAL \w+)?) \*\*\*",
    ),
)
_OFFLINE = re.compile(r"DOWN|DRAIN|FAIL|FUTURE|INVAL|MAINT|NOT_RESPONDING|UNKNOWN|\*")


def verdict(log: str, number: str) -> tuple[Outcome, str] | None:
    """From a job's own log, which may tell of its steps and of other jobs too."""
    own = re.compile(rf"(?i)JOB {number} |StepId={number}\.batch")
    lines = "\n".join(filter(own.search, messages(log).splitlines()))
    for outcome, pattern in LAST_WORDS:
        if said := re.search(pattern, lines):
            return outcome, f"the scheduler says: {said[1]}"
    return None


def messages(log: str) -> str:
    """What slurmstepd has written, perhaps after a line that the program left open."""
    return "".join(re.findall(r"(?:slurmstepd\S*:|\[[\dT:.+-]+\]) error: .*\n", log))


def job_id(sbatch: CommandOutput, options: Mapping[str, str]) -> str:
    return submitted_id(sbatch, _JOB_ID, SUBMIT_ERRORS, options)


def queue_reports(text: str, separator: str) -> Iterator[tuple[Report, str]]:
    """Each with the job's directory."""
    for row in _rows(text, separator, len(SQUEUE_COLUMNS)):
        *shared, status, reason, name, stdin, restarts, directory = row
        signal, said = _signal(status, reason), "" if reason == "None" else reason
        report = _report(shared, _tagged(name, stdin), signal, said, read_count(restarts) or 0)
        yield report, directory


def accounting_reports(text: str, separator: str) -> Iterator[Report]:
    for *shared, code, name, command_line in _rows(text, separator, len(SACCT_COLUMNS)):
        yield _report(shared, _tagged(name, command_line), _signal(code), "")


def _tagged(name: str, with_input: str) -> str:
    """The tag. A job that an earlier release has submitted has it in its name."""
    return str((_INPUT.findall(with_input) or [name])[-1])


def _signal(exit_code: str, reason: str = "") -> int:
    """From `code:signal`, or from the raw wait status that squeue printed before 23.02."""
    signal = (read_count(exit_code.rpartition(":")[2]) or 0) & 0x7F
    # The controller gives the status 1 to a job that it fails itself, which reads as SIGHUP.
    is_own = reason and not reason.startswith(("RaisedSignal", "JobLaunchFailure"))
    return 0 if signal == 1 and is_own else signal


def _rows(text: str, separator: str, width: int) -> Iterator[list[str]]:
    """Every cell ends with the separator. A site's notices may stand before or after the rows."""
    if (cells := text.count(separator)) % width:
        raise BackendError("Slurm's list of jobs stops in the middle of a row")
    rows = re.finditer(f"(?s)(?:.*?{re.escape(separator)}){{{width}}}", text)
    for row in itertools.islice(rows, cells // width):
        first, *rest, _ = map(str.strip, row[0].split(separator))
        yield [first.rpartition("\n")[2], *rest]


def _report(shared: list[str], tagged: str, signal: int, reason: str, restarts: int = 0) -> Report:
    native_id, state, hosts, partition, elapsed, cpus, end = shared
    hosts = "" if hosts == "None assigned" else hosts
    usage = Usage(wall_time=read_seconds(elapsed), cpus=read_count(cpus))
    word = _state_word(state)
    phase, outcome = _LIVE.get(word), _ENDED.get(word)
    if outcome is Outcome.EXIT_NONZERO and signal:
        outcome, reason = Outcome.SIGNAL, f"Slurm says that the job was killed by signal {signal}"
    elif outcome:
        reason = f"Slurm says {state}{f': {reason}' if reason else ''}"
    elif phase is Phase.QUEUED and _HELD.search(reason):
        phase = Phase.HELD
    elif word == "REVOKED":
        reason = REVOKED
    return Report(
        tag=tag_of(tagged, native_id.partition("_")[2]),
        native_id=native_id,
        phase=Phase.DONE if outcome else phase,
        outcome=outcome,
        decided_at=read_count(end) if outcome else None,
        reason=reason or None,
        queue=partition or None,
        hosts=host_lists.expand(hosts),
        usage=usage if outcome and hosts else None,
        restarts=restarts,
    )


@cache
def _state_word(state: str) -> str:
    """`CANCELLED by 1000` and `OUT_OF_ME+` name states too. An unknown one is logged once."""
    word, known = state.partition(" ")[0], (*_LIVE, *_ENDED)
    if word.endswith("+") and len(full := [k for k in known if k.startswith(word[:-1])]) == 1:
        return full[0]
    if word not in known:
        log.warning("Slurm's job state %r is unknown; such jobs keep the state they had", state)
    return word


def records(text: str, first_key: str) -> Iterator[dict[str, str]]:
    """scontrol quotes nothing, and free text comes last, so a key's first value is the real one."""
    for line in text.splitlines():
        if line.startswith(f"{first_key}="):
            yield dict(reversed(re.findall(r"\b(\w+)=(.*?)(?=\s+\w+=|\s*$)", line)))


def nodes(text: str) -> list[Node]:
    return [_node(record) for record in records(text, "NodeName")]


def _node(record: dict[str, str]) -> Node:
    system, release, *_ = (*record.get("OS", "").split(), None, None)
    # Each is `gpu:2`, `gpu:a100:4` or `gpu:a100:4(S:0-1)`.
    gpus = re.findall(r"(?:^|,)gpu(?::[^:,(]+)*:(\d{1,9})(?=[,(]|$)", record.get("Gres", ""))
    return Node(
        name=record["NodeName"],
        online=not _OFFLINE.search(record.get("State", "").replace("POWERED_DOWN", "")),
        state=record.get("State"),
        cpus=read_count(record.get("CPUTot")),
        cpus_used=read_count(record.get("CPUAlloc")),
        load=read_number(record.get("CPULoad")),
        memory=read_size(record.get("RealMemory"), "m") or None,
        memory_used=read_size(record.get("AllocMem"), "m"),
        disk=read_size(record.get("TmpDisk"), "m") or None,
        gpus=sum(map(int, gpus)),
        operating_system=system,
        operating_system_version=release,
        architecture=record.get("Arch"),
        queues=tuple(filter(None, record.get("Partitions", "").split(","))),
    )


def partitions(text: str) -> list[Queue]:
    return [
        Queue(
            name=record["PartitionName"],
            default=record.get("Default") == "YES",
            open=record.get("State") == "UP",
            max_wall_time=read_seconds(record.get("MaxTime")),
            nodes=read_count(record.get("TotalNodes")),
        )
        for record in records(text, "PartitionName")
    ]
