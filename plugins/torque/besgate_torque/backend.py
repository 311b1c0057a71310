"""Where Torque goes beyond POSIX's batch utilities.

It reads text, because one odd byte in any variable of a job breaks the XML of `qstat -x`.
"""

import itertools
import os
import pwd
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from besgate.backend import (
    Deferred,
    Handle,
    PosixBatchBackend,
    Rejected,
    Submission,
    Unavailable,
    in_batches,
    read_count,
    read_number,
    read_size,
    read_stanzas,
)
from besgate.model import Node, Outcome
from besgate_torque.settings import TorqueSettings

_FEW_JOBS = 4
_MAX_INDEX = 99_999
# The JOB_EXEC_ codes that come after the start. Any other below zero is a failure to start.
_EXIT_CODES = {
    -4: (Outcome.NODE_FAILURE, "its node's daemon was restarted"),
    -10: (Outcome.OUT_OF_MEMORY, "it exceeded its memory limit"),
    -11: (Outcome.TIME_LIMIT, "it exceeded its wall time"),
    -12: (Outcome.TIME_LIMIT, "it exceeded its CPU time"),
}


class TorqueBackend(PosixBatchBackend[TorqueSettings]):
    settings_class = TorqueSettings
    id_variable = "PBS_JOBID"
    index_variable = "PBS_ARRAYID"
    array_index = "$PBS_ARRAYID"
    array_member_id = "${PBS_JOBID:?}"
    programs = (*PosixBatchBackend.programs, "pbsnodes")
    inherited_variables = "PBS_(DEFAULT|SERVER)|HOME|USER|LOGNAME|LD_LIBRARY_PATH"
    ended_states = ("C",)
    cancel_harmless = "nonexistent job id|invalid state for job - (?:COMPLETE|EXITING)"
    submit_errors = (
        (
            Unavailable,
            "cannot connect to server|could not connect to trqauthd|[Ii]nvalid credential",
        ),
        (Deferred, "Maximum number of jobs"),
        (Rejected, "Unknown (?:queue|resource)|not enabled|Unauthorized|exceeds|Bad [UG]ID"),
        (Rejected, "[Ii]llegal|[Ii]nvalid|run as root|[Dd]enied|[Rr]ejected"),
        (Rejected, "No default queue|not allowed|does not allow|Bad Job Array Request"),
    )
    message_prefix = "=>> PBS: "
    last_words = (
        (Outcome.TIME_LIMIT, r"=>> PBS: (job killed: (?:walltime|p?cput) .*)"),
        (Outcome.OUT_OF_MEMORY, r"=>> PBS: (job killed: p?v?mem .*)"),
    )

    def output_umask(self, options: Mapping[str, str]) -> str:
        """`qsub` takes it for octal only if it begins with 0."""
        if re.fullmatch("0[0-7]{0,3}|[1-9][0-9]{0,2}", asked := options.get("W.umask", "")):
            return f"{int(asked, 8 if asked.startswith('0') else 10) & 0o377:03o}"
        return super().output_umask(options)

    def array_options(self, array: Submission) -> Mapping[str, str]:
        indices = array.indices or range(1, (array.array_size or 0) + 1)
        if len(indices) > (most := self.settings.idle_slot_limit):  # the rest would seem lost
            raise Rejected(f"Torque may not list more than {most} members of an array")
        if indices[-1] > _MAX_INDEX:
            raise Rejected(f"Torque takes no index over {_MAX_INDEX:,}")
        throttle = f"%{array.throttle}" if array.throttle else ""
        return {"t": ",".join(_ranges(indices)) + throttle}

    def output_file(self, handle: Handle) -> Path:
        asked = super().output_file(handle.submitted)
        return (
            asked.with_name(f"{asked.name}-{handle.index}") if handle.index is not None else asked
        )

    def member_attributes(self, listed: Mapping[str, str], index: str) -> Mapping[str, str]:
        own = {**listed, "Job_Name": listed.get("Job_Name", "").removesuffix(f"-{index}")}
        # A throttle holds a member back with a type of hold that has no letter.
        if listed["job_state"] == "H" and listed.get("Hold_Types") == "":
            own["job_state"] = "Q"
        return own

    def describe(self, ids: Sequence[str], handles: Sequence[Handle]) -> Iterator[str]:
        # A job that is hidden from its supposed owner is someone else's, with a reused id.
        own = {handle.account for handle in handles} == {pwd.getpwuid(os.getuid()).pw_name}
        gone = "Unknown (?:Job Id|Array ID)" + ("|Unauthorized Request" if own else "")
        # qstat connects anew for each id. The whole list is one request, but omits hidden jobs.
        if len(ids) > _FEW_JOBS:
            ids = sorted({re.sub(r"\[\d+\]", "[]", native_id) for native_id in ids})
        for some in [()] if own and len(ids) > _FEW_JOBS else in_batches(ids):
            yield self.ask("qstat", "-f", "-t", *some, harmless=gone)

    def ending(self, job: Mapping[str, str]) -> tuple[Outcome, str]:
        status = read_count(job.get("exit_status"))
        if status is None or "exec_host" not in job:
            return Outcome.CANCELLED, "Torque says that the job was deleted before it ran"
        if status < 0:
            outcome, cause = _EXIT_CODES.get(status, (Outcome.START_FAILURE, "it could not start"))
        elif status > 128:  # the job script itself exits only with 0 or 1
            outcome, cause = Outcome.SIGNAL, "it was deleted or killed"
        else:
            outcome, cause = Outcome.EXIT_NONZERO if status else Outcome.SUCCEEDED, "it exited"
        return outcome, f"Torque says that {cause} (exit_status {status})"

    def nodes(self) -> Sequence[Node]:
        listing = self.ask("pbsnodes", "-a", harmless="Server has no node list")
        return [_node(name, node) for name, node in read_stanzas(listing, r"(\S+)")]


def _ranges(indices: Sequence[int]) -> Iterator[str]:
    """Torque has no steps."""
    for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        first, *rest = (index for _, index in run)
        yield f"{first}-{rest[-1]}" if rest else str(first)


def _node(name: str, node: Mapping[str, str]) -> Node:
    state = node.get("state", "unknown")
    status = dict(re.findall(r"(\w+)=([^,]*)", node.get("status", "")))
    uname = status.get("uname", "").split()
    # Both of these count swap.
    total, free = read_size(status.get("totmem")), read_size(status.get("availmem"))
    # `0-1,4/117.head,2/118.head` gives each job's CPUs.
    held = re.findall(r"(\d+)(?:-(\d+))?", re.sub(r"/[^,]*", "", node.get("jobs", "")))
    return Node(
        name=name,
        online=not re.search("down|offline|unknown", state),
        state=state,
        cpus=read_count(node.get("np")),
        cpus_used=sum(int(last or first) - int(first) + 1 for first, last in held),
        load=read_number(status.get("loadave")),
        memory=read_size(status.get("physmem")),
        memory_used=max(total - free, 0) if total and free else None,
        gpus=read_count(node.get("gpus")) or 0,
        operating_system=status.get("opsys"),
        operating_system_version=uname[2] if len(uname) > 3 else None,
        architecture=uname[-1] if uname else None,
    )
