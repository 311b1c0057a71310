"""Which of HTCondor's commands is run, and when. `replies` reads what they print."""

import contextlib
import json
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType

import attrs

from besgate.backend import (
    BackendError,
    Capability,
    CommandBackend,
    Handle,
    Rejected,
    Report,
    Submission,
    changed_options,
    in_batches,
    reports_about,
    tag_of,
)
from besgate.model import Action, Node, Outcome, Queue
from besgate_condor import replies, transfer
from besgate_condor.settings import CondorSettings

_HISTORY_DEPTH = 20_000
_JOB_FORMAT = ("-json", "-attributes", ",".join(replies.JOB_ATTRIBUTES))
_JOBS_PER_CONSTRAINT = 2500
"""A constraint is one argument, which Linux limits to 128 KiB."""
_CLUSTER_SPAN = 1_000_000
"""More than any ProcId."""
_ALTERABLE = {"+BesgateSeconds": "BesgateSeconds", "priority": "JobPrio"}

_WRAPPER = """\
#!/bin/bash
{first}# HTCondor signals only its own child, and all of the job must have the chance to tidy up.
# Job control gives it a process group, and keeps it from ignoring SIGINT.
set -m
{script} &
set +m
trap 'stopped=1; kill -s TERM -- -$!' TERM
wait $! && exit
wait
exit 1
"""


class CondorBackend(CommandBackend[CondorSettings]):
    settings_class = CondorSettings
    id_variable = "BESGATE_CONDOR_CLUSTER"
    array_index = "$((${BESGATE_CONDOR_PROCESS:?} + 1))"
    array_member_id = "${BESGATE_CONDOR_CLUSTER:?}.${BESGATE_CONDOR_PROCESS:?}"
    capabilities = frozenset(
        {
            *(Capability.QUEUEING, Capability.LISTING, Capability.USAGE, Capability.ARRAYS),
            *(Capability.WALL_TIME_LIMIT, Capability.MEMORY_LIMIT, Capability.CANCELS),
            *(Capability.HOLD, Capability.SUSPEND, Capability.MODIFY),
        }
    )
    programs = (
        *("condor_submit", "condor_q", "condor_history", "condor_rm", "condor_status"),
        *("condor_hold", "condor_release", "condor_suspend", "condor_continue", "condor_qedit"),
    )
    inherited_variables = r"CONDOR_CONFIG|_(?i:condor)_\w+|HOME|USER|LOGNAME|LD_LIBRARY_PATH"
    # A factory creates an array's members late, and until then they would seem to be gone.
    fixed_variables = (("_CONDOR_SUBMIT_FACTORY_JOBS_BY_DEFAULT", "false"),)
    cancel_program = "condor_rm"
    cancel_harmless = (
        "Couldn't find/remove all jobs|marked for removal|no jobs in the queue|not found|^$"
    )
    control_commands = MappingProxyType(
        {
            Action.RELEASE: ("condor_release",),
            Action.SUSPEND: ("condor_suspend",),
            Action.RESUME: ("condor_continue",),
        }
    )
    last_words = ((Outcome.START_FAILURE, transfer.OUT_OF_REACH),)

    def __init__(self, settings: CondorSettings, wake: Callable[[], None] = lambda: None) -> None:
        super().__init__(settings, wake)
        if settings.transfer_files:
            self.shares_files, self.courier = False, transfer.COURIER

    def submit_files(self, submission: Submission) -> Mapping[str, str]:
        index = "$INT(besgate_index)" if submission.array_size else None
        output = self.output_file(
            attrs.evolve(submission.handle, tag=tag_of(submission.label, index))
        )
        commands = {
            "besgate_index": "$(Process) + 1",
            "universe": "vanilla",
            "job_max_vacate_time": "30",
            **submission.options,
            "+BesgateTag": f'"{submission.handle.tag}"',
            **({"+BesgateIndex": index} if index else {}),
            "batch_name": submission.label,
            "executable": "condor.sh",
            "output": output.name,
            "error": output.name,
            "environment": f'"{self.id_variable}=$(Cluster) BESGATE_CONDOR_PROCESS=$(Process)"',
            "getenv": "false",
            "should_transfer_files": "no",
            "transfer_executable": "false",
        }
        queue = f"queue {submission.array_size or 1}"
        wrapper = _WRAPPER.format(first="", script=shlex.quote(str(submission.script)))
        if self.settings.transfer_files:
            commands |= transfer.commands(submission, output.name)
            queue = transfer.queue(submission)
            wrapper = _WRAPPER.format(first=transfer.PACKING, script=f"sh {submission.script.name}")
        if odd := [name for name, value in commands.items() if not (name + value).isprintable()]:
            raise Rejected(f"the option {odd[0]!r} is not on one line")  # a site's filter's, say
        lines = (f"{name} = {value}\n" for name, value in commands.items())
        return {"condor.sub": f"{''.join(lines)}{queue}\n", "condor.sh": wrapper}

    def native_specification(self, options: Mapping[str, str]) -> str:
        raise Rejected("HTCondor's jobs need the condor backend, which tags them; not drmaa")

    def preview(self, submission: Submission) -> Sequence[str]:
        return [self.program("condor_submit"), "-terse", "condor.sub"]

    def submit_one(self, submission: Submission) -> str:
        home = submission.handle.directory
        if set(str(home)) & set("$\n"):
            raise Rejected(f"HTCondor cannot use a path with a $ or a line end: {home}")
        output = self.run(self.preview(submission), directory=home)
        return replies.job_id(output, submission.options)

    def member_id(self, array_id: str, index: int) -> str:
        return f"{array_id}.{index - 1}"

    def control(self, action: Action, handles: Sequence[Handle]) -> None:
        if action is not Action.HOLD:
            super().control(action, handles)
            return
        for some in in_batches(handles, _JOBS_PER_CONSTRAINT):
            # A hold kills a job that runs, so the schedd itself must pass over those.
            idle = f"JobStatus == 1 && {_constraint(some)}"
            self.ask("condor_hold", "-constraint", idle, harmless="Couldn't find/hold all jobs")

    def alter(self, handle: Handle, old: Mapping[str, str], new: Mapping[str, str]) -> bool:
        if (changed := changed_options(old, new, _ALTERABLE)) is None:
            return False
        edits = (f"{_ALTERABLE[name]}={value}" for name, value in changed.items())
        # A running job's limits are checked by its shadow, which has its own copy of the ad.
        self.ask("condor_qedit", "-forward", handle.native_id or "", *edits)
        return True

    def find(self, handles: Sequence[Handle]) -> Sequence[Report]:
        owners = ",".join(map(json.dumps, sorted({handle.account for handle in handles})))
        ours = f"BesgateTag =!= undefined && member(Owner, {{{owners}}})"
        listing = self.ask("condor_q", "-allusers", "-constraint", ours, *_JOB_FORMAT)
        return reports_about(handles, replies.job_reports(listing))

    def poll(self, handles: Sequence[Handle]) -> Sequence[Report]:
        reports = list(self.find(handles))
        listed = {(report.tag, report.native_id) for report in reports}
        missing = [handle for handle in handles if (handle.tag, handle.native_id) not in listed]
        # The history is optional. It only ever adds to what a job's own files say.
        with contextlib.suppress(BackendError):
            for some in in_batches(missing, _JOBS_PER_CONSTRAINT):
                reports += self._history(some)
        return reports

    def _history(self, handles: Sequence[Handle]) -> Sequence[Report]:
        listing = self.ask(
            *("condor_history", "-constraint", _constraint(handles)),
            *("-match", str(len(handles)), "-scanlimit", str(_HISTORY_DEPTH), *_JOB_FORMAT),
        )
        return reports_about(handles, replies.job_reports(listing))

    def nodes(self) -> Sequence[Node]:
        attributes = ",".join(replies.SLOT_ATTRIBUTES)
        return list(replies.nodes(self.ask("condor_status", "-json", "-attributes", attributes)))

    def queues(self) -> Sequence[Queue]:
        return ()

    def diagnose(self) -> Iterator[str]:
        yield from super().diagnose()
        if os.getuid() == 0:
            yield "HTCondor runs no job as root. Start the service as an ordinary user"


def _constraint(handles: Sequence[Handle]) -> str:
    """A ClassAd expression for these jobs. The first test is short, and rules most others out."""
    ids = [(handle.native_id or "").partition(".") for handle in handles]
    # An id can come from the job's claim, which its owner can write.
    jobs = [(int(c), int(p or 0)) for c, _, p in ids if c.isdecimal() and (p or "0").isdecimal()]
    clusters = ",".join(map(str, sorted({cluster for cluster, _ in jobs})))
    numbers = ",".join(str(cluster * _CLUSTER_SPAN + process) for cluster, process in jobs)
    return (
        f"member(ClusterId, {{{clusters}}}) && "
        f"member(ClusterId * {_CLUSTER_SPAN} + ProcId, {{{numbers}}})"
    )
