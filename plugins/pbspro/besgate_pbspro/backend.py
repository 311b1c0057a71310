"""Where PBS goes beyond POSIX's batch utilities.

It reads text, because `qstat -F json` can print invalid JSON, and some versions only one job.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence

import attrs

from besgate.backend import (
    BackendError,
    Booked,
    Booking,
    Capability,
    Deferred,
    Handle,
    PosixBatchBackend,
    Rejected,
    Submission,
    Unavailable,
    in_batches,
    read_count,
    read_size,
    read_stanzas,
    tag_of,
)
from besgate.model import Node, Outcome
from besgate_pbspro import reservations
from besgate_pbspro.settings import PbsSettings

_GONE = "Unknown Job Id|Job has finished"
_TERMINATED, _FINISHED = "91", "92"
# The JOB_EXEC_ codes that come after the start. Any other below zero is a failure to start.
_EXIT_CODES = {
    **dict.fromkeys((-28, -29), Outcome.TIME_LIMIT),
    **dict.fromkeys((-26, -27), Outcome.OUT_OF_MEMORY),
    **dict.fromkeys((-24, -25), Outcome.SIGNAL),  # for using more CPUs than it has
    **dict.fromkeys((-4, -5, -6, -14, -20), Outcome.NODE_FAILURE),
}


def _range(array: Submission) -> str:
    if not (indices := array.indices):
        return f"1-{array.array_size}"
    # A range needs two ends, so a single index is one whose step passes the second.
    first, last = indices[0], max(indices[-1], indices[0] + 1)
    step = indices[1] - first if indices[1:] else 2
    if tuple(range(first, last + 1, step)[: len(indices) + 1]) != indices:
        raise Rejected("PBS takes only evenly spaced indices")
    return f"{first}-{last}:{step}" + (f"%{array.throttle}" if array.throttle else "")


class PbsBackend(PosixBatchBackend[PbsSettings]):
    settings_class = PbsSettings
    id_variable = "PBS_JOBID"
    index_variable = "PBS_ARRAY_INDEX"
    array_index = "$PBS_ARRAY_INDEX"
    array_member_id = "${PBS_JOBID:?}"
    capabilities = PosixBatchBackend.capabilities | {Capability.RESERVATIONS}
    programs = (*PosixBatchBackend.programs, "pbsnodes", "pbs_rsub", "pbs_rstat", "pbs_rdel")
    # The server's default_qsub_arguments may have -V, which would copy the rest into the job.
    inherited_variables = "PBS_(CONF_FILE|DEFAULT|SERVER)|HOME|USER|LOGNAME|LD_LIBRARY_PATH"
    ended_states = ("F", "X")  # a subjob is X until its whole array has ended
    cancel_harmless = f"{_GONE}|finished array subjob"
    submit_errors = (
        (
            Unavailable,
            "cannot connect to server|pbsconf error|cannot initialize auth|[Ii]nvalid credential",
        ),
        (Deferred, r"would exceed .*limit|Maximum number of jobs"),
        (Rejected, "Unknown (?:queue|resource)|not enabled|Unauthorized|violates|Bad [UG]ID"),
        (Rejected, "[Ii]llegal|[Ii]nvalid|cannot be used|too long|[Dd]enied|[Rr]ejected"),
        (Rejected, "No default queue|not allowed|does not allow|exceeds server or queue size"),
    )
    refusal_statuses = (15136 % 256,)  # a site's hook has refused it, in words of its own
    message_prefix = "=>> PBS: "
    last_words = (
        (Outcome.TIME_LIMIT, r"=>> PBS: (job killed: (?:walltime|cput) .*)"),
        (Outcome.OUT_OF_MEMORY, r"=>> PBS: (job killed: v?mem .*)"),
        (Outcome.OUT_OF_MEMORY, r"Cgroup (?:mem|memsw|memory) limit exceeded"),
    )

    def preview(self, submission: Submission) -> Sequence[str]:
        qsub, *rest = super().preview(submission)
        return [qsub, "-f", *rest]  # or it would leave a daemon of its own behind

    def array_options(self, array: Submission) -> Mapping[str, str]:
        any_member = attrs.evolve(array.handle, tag=tag_of(array.label, "^array_index^"))
        # PBS insists that an array is rerunnable. A member that is not refuses a second start.
        return {"J": _range(array), "r": "y", "o": self.output_file(any_member).name}

    def submit_one(self, submission: Submission) -> str:
        if submission.array_size and "h" in submission.options:  # so they are sent one by one
            raise Rejected("PBS cannot release the members of a held array singly")
        try:
            return super().submit_one(submission)
        except Deferred as limit:
            # A job that is over the user's limit all by itself would hold up their others for ever.
            own = re.search(r"(per-user|user \S+) limit on resource", str(limit))
            if own and not self.ask("qselect", "-u", submission.handle.account).strip():
                raise Rejected(str(limit)) from None
            raise

    def alter(self, handle: Handle, old: Mapping[str, str], new: Mapping[str, str]) -> bool:
        return handle.index is None and super().alter(handle, old, new)  # qalter takes no subjob

    def describe(self, ids: Sequence[str], handles: Sequence[Handle]) -> Iterator[str]:
        for some in in_batches(ids):
            yield (listing := self._describe(some))
            jobs = read_stanzas(listing, r"Job Id: (\S+)")
            moved = {
                i for i, job in jobs if job.get("job_state") == "M" and not self.has_ended(job)
            }
            # Without -x, qstat follows a job to the server that has it now, if it can.
            if away := [native_id for native_id in some if native_id in moved]:
                with contextlib.suppress(BackendError):
                    yield self.ask("qstat", "-f", "-t", *away, harmless=_GONE)

    def _describe(self, ids: Sequence[str]) -> str:
        if self.settings.history:
            output = self.run([self.program("qstat"), "-x", "-f", "-t", *ids])
            # If there is none after all, -x lists not even the live jobs, and yet succeeds.
            if "not configured to maintain job history" not in output.stderr:
                return output.check(_GONE)
        return self.ask("qstat", "-f", "-t", *ids, harmless=_GONE)

    def member_attributes(self, listed: Mapping[str, str], index: str) -> Mapping[str, str] | None:
        if "array_index" in listed:
            return listed
        # A subjob has a record only from its start, and after its end only with history. For any
        # other, PBS shows the array's attributes, whose Exit_status is some other member's.
        if self.has_ended(listed):
            return None
        is_held = listed["job_state"] == "Q" and listed.get("Hold_Types", "n") != "n"
        return {**listed, "job_state": "H"} if is_held else listed

    def has_ended(self, job: Mapping[str, str]) -> bool:
        # A job that has moved to another server stays in state M here, even after its end.
        return super().has_ended(job) or (job["job_state"], job.get("substate")) == ("M", _FINISHED)

    def ending(self, job: Mapping[str, str]) -> tuple[Outcome | None, str]:
        if job["job_state"] == "M":  # only the other server learns how
            return None, f"PBS says: {job.get('comment', 'the job has ended on another server')}"
        status = read_count(job.get("Exit_status"))
        if job.get("substate") == _TERMINATED:
            outcome = Outcome.CANCELLED
        elif status is None:  # as when a dependency cannot be met
            outcome = Outcome.START_FAILURE
        elif status < 0:
            outcome = _EXIT_CODES.get(status, Outcome.START_FAILURE)
        elif status > 128:  # the job script itself exits only with 0 or 1
            outcome = Outcome.SIGNAL
        else:
            outcome = Outcome.EXIT_NONZERO if status else Outcome.SUCCEEDED
        fate = "was removed without having run" if status is None else "has ended"
        said = job.get("comment", f"the job {fate}")
        if (starts := read_count(job.get("run_count")) or 0) > 1:
            said += f", after {starts} starts"
        return outcome, f"PBS says: {said}" + (f" (Exit_status {status})" if status else "")

    def reserve(self, booking: Booking) -> str:
        options = reservations.options(booking)
        output = self.run_in_utc("pbs_rsub", *self.arguments(options))
        return reservations.identifier(output, self.submit_errors)

    def reservations(self) -> Sequence[Booked]:
        return list(reservations.listed(self.run_in_utc("pbs_rstat", "-f")))

    def unreserve(self, native_id: str) -> None:
        self.ask("pbs_rdel", native_id, harmless="Unknown Reservation Id")

    def nodes(self) -> Sequence[Node]:
        listing = self.ask("pbsnodes", "-a", harmless="Server has no node list")
        return [self._node(name, node) for name, node in read_stanzas(listing, r"(\S+)")]

    def _node(self, name: str, node: Mapping[str, str]) -> Node:
        def available(resource: str) -> str | None:
            return node.get(f"resources_available.{resource}")

        state = node.get("state", "unknown")
        return Node(
            name=name,
            online=not re.search("down|offline|unknown|[Ss]tale|maintenance|unresolvable", state),
            state=state,
            cpus=read_count(available("ncpus")),
            cpus_used=read_count(node.get("resources_assigned.ncpus")),
            memory=read_size(available("mem")),
            memory_used=read_size(node.get("resources_assigned.mem")),
            disk=read_size(available(self.settings.disk or "")),
            gpus=read_count(available("ngpus")) or 0,
            operating_system=(available("arch") or "").partition("_")[0] or None,  # linux_cpuset
            architecture=self.settings.architecture,
            queues=(node["queue"],) if "queue" in node else (),
        )
