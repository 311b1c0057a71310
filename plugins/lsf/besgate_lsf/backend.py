"""Which of LSF's commands is run, and when. `replies` reads what they print."""

import contextlib
import itertools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType

import attrs

from besgate.backend import (
    Accepted,
    BackendError,
    Booked,
    Booking,
    Capability,
    CommandBackend,
    CommandOutput,
    Handle,
    Inheritance,
    Rejected,
    Report,
    Submission,
    changed_options,
    read_tail,
    reports_about,
    tag_of,
)
from besgate.model import Action, Allowance, Node, Phase, Queue
from besgate_lsf import replies, reservations, variables
from besgate_lsf.settings import LsfSettings

_ALTERABLE = {"W", "sp"}
_MAX_NAME = 4094
_TAIL_BYTES = 8192
_NEEDS_ID = r"\b(?:LSB_JOBID|blaunch|jsrun|mpirun|mpiexec)\b"


class LsfBackend(CommandBackend[LsfSettings]):
    settings_class = LsfSettings
    id_variable = "LSB_JOBID"
    index_variable = variables.INDEX
    array_index = "$LSB_JOBINDEX"
    array_member_id = "${LSB_JOBID:?}[${LSB_JOBINDEX:?}]"
    capabilities = frozenset(
        {
            *(Capability.QUEUEING, Capability.LISTING, Capability.USAGE, Capability.ARRAYS),
            *(Capability.WALL_TIME_LIMIT, Capability.MEMORY_LIMIT, Capability.OWN_INDICES),
            *(Capability.HOLD, Capability.SUSPEND, Capability.MODIFY, Capability.RESERVATIONS),
            Capability.CANCELS,
        }
    )
    programs = (
        *("bsub", "bjobs", "bkill", "bstop", "bresume", "bmod"),
        *("bhosts", "bqueues", "lshosts", "lsload"),
        *("brsvadd", "brsvs", "brsvdel"),
    )
    # bsub copies its whole environment into the job.
    inherited_variables = r"LSF_(ENVDIR|SERVERDIR|BINDIR|LIBDIR)|HOME|USER|LOGNAME"
    fixed_variables = (("LSB_NTRIES", "1"),)  # or the commands wait out an outage
    ordering_options = ("w",)
    cancel_program = "bkill"
    cancel_harmless = "already finished|No matching job|is being|Operation is in progress"
    control_commands = MappingProxyType(
        {
            **dict.fromkeys((Action.HOLD, Action.SUSPEND), ("bstop",)),
            **dict.fromkeys((Action.RELEASE, Action.RESUME), ("bresume",)),
        }
    )
    last_words = replies.LAST_WORDS

    def arguments(self, options: Mapping[str, str]) -> Sequence[str]:
        words: list[str] = []
        for name, value in options.items():
            section = name.removeprefix("R.")
            plain = section == name
            words += super().arguments({name: value} if plain else {"R": f"{section}[{value}]"})
        return words

    def submit_files(self, submission: Submission) -> Mapping[str, str]:
        """bsub's standard input. A command on its command line would be read by a shell."""
        path = shlex.quote(submission.environment["PATH"])
        script = shlex.quote(str(submission.script))
        return {"lsf.sh": f"#!/bin/sh\nunset LC_ALL LSB_NTRIES\nPATH={path}\nexec {script}\n"}

    def preview(self, submission: Submission) -> Sequence[str]:
        writer = submission.handle
        if submission.array_size:
            writer = attrs.evolve(writer, tag=tag_of(submission.label, "%I"))
        ours = {"J": _job_name(submission), "o": str(self.output_file(writer))}
        return [self.program("bsub"), *self.arguments({**submission.options, **ours})]

    def submit_one(self, submission: Submission) -> str:
        home = submission.handle.directory
        if set(str(home)) & set("%\n"):
            raise Rejected(f"LSF cannot write to a path with a % or a line end: {home}")
        script = self.submit_files(submission)["lsf.sh"]
        output = self.run(
            self.preview(submission), stdin=script, directory=home, group=submission.group
        )
        job_id = replies.job_id(output, submission.options)
        if submission.array_size and self._is_one_plain_job(job_id, submission):
            # It has no index, so it runs no member's script, even if it outlives this.
            with contextlib.suppress(BackendError):
                self.ask("bkill", job_id)
            raise Rejected(f"LSF took an array of {submission.array_size} for one job")
        said = job_id.warnings if isinstance(job_id, Accepted) else ()
        return Accepted(job_id, (*said, *_differences(submission)))

    def inheritance(self, submission: Submission) -> Inheritance:
        return variables.inheritance(super().inheritance(submission))

    def last_messages(self, handle: Handle) -> str:
        report = read_tail(self.output_file(handle), _TAIL_BYTES)
        return "".join(f"{line}\n" for line in re.findall(r"(?m)^TERM_\w+:.*", report))

    def _is_one_plain_job(self, job_id: str, array: Submission) -> bool:
        """LSF may read a range over its MAX_JOB_ARRAY_SIZE as part of the job's name."""
        try:
            return replies.job_names(self._bjobs(job_id)) == [_job_name(array)]
        except BackendError:
            return False  # it has been submitted, and this must not pass for a failure of that

    def member_id(self, array_id: str, index: int) -> str:
        return f"{array_id}[{index}]"

    def alter(self, handle: Handle, old: Mapping[str, str], new: Mapping[str, str]) -> bool:
        if (changed := changed_options(old, new, _ALTERABLE)) is None:
            return False
        output = self.run([self.program("bmod"), *self.arguments(changed), handle.native_id or ""])
        if output.status and re.search(replies.FIXED_ONCE_RUNNING, output.message):
            return False
        output.check()
        return True

    def _bjobs(self, *selection: str) -> CommandOutput:
        fields = " ".join(replies.BJOBS_FIELDS)
        return self.run([self.program("bjobs"), "-a", "-X", "-o", fields, "-json", *selection])

    def find(self, handles: Sequence[Handle]) -> Sequence[Report]:
        users = {handle.account for handle in handles}
        user = users.pop() if len(users) == 1 else "all"  # it takes only one
        reports = reports_about(handles, replies.job_reports(self._bjobs("-u", user)))
        if all(report.phase is not Phase.SUSPENDED for report in reports):
            return reports
        # A resumed job stays suspended until LSF's next turn. Only the reason tells it apart.
        suspended = self.run([self.program("bjobs"), "-s", "-w", "-u", user])
        resumed = replies.resumed_ids(suspended.stdout)
        return [
            attrs.evolve(report, phase=Phase.EXECUTING, reason="LSF is about to resume the job")
            if report.phase is Phase.SUSPENDED and report.native_id in resumed
            else report
            for report in reports
        ]

    def reserve(self, booking: Booking) -> str:
        options = self.arguments(reservations.options(booking))
        return reservations.name(self.run_in_utc("brsvadd", *options))

    def reservations(self) -> Sequence[Booked]:
        return list(reservations.listed(self.ask("brsvs", "-w", harmless=reservations.NONE)))

    def unreserve(self, native_id: str) -> None:
        try:
            self.ask("brsvdel", native_id)
        except BackendError:
            # The documentation does not give its words for one that is gone.
            if native_id in (booked.native_id for booked in self.reservations()):
                raise

    def nodes(self) -> Sequence[Node]:
        hosts = self.ask("bhosts", "-w", "-X")
        return list(replies.nodes(hosts, self.ask("lshosts", "-w"), self.ask("lsload", "-w")))

    def queues(self) -> Sequence[Queue]:
        return list(replies.queues(self.ask("bqueues", "-l")))

    def access_rules(self) -> Mapping[str, str]:
        return {"queues": self.ask("bqueues", "-l")}

    def allowances(
        self, rules: Mapping[str, str], user: str, groups: Sequence[str]
    ) -> Mapping[str, Sequence[Allowance]]:
        return dict(replies.allowances(rules["queues"], user))


def _job_name(submission: Submission) -> str:
    if not submission.indices:
        return submission.label + (f"[1-{submission.array_size}]" if submission.array_size else "")
    if not submission.indices[0]:
        raise Rejected("LSF's indices begin at 1")
    throttle = f"%{submission.throttle}" if submission.throttle else ""
    name = f"{submission.label}[{_listed(submission.indices)}]{throttle}"
    if len(name) > _MAX_NAME:
        raise Rejected(f"LSF takes no name of over {_MAX_NAME:,} characters, with its indices")
    return name


def _listed(indices: Sequence[int]) -> str:
    """Never a bare number, as the name would then be that of a member too."""
    first, last = indices[0], indices[-1]
    steps = {later - earlier for earlier, later in itertools.pairwise(indices)}
    if len(steps) > 1:
        return ",".join(map(str, indices))
    return f"{first}-{last}:{max(steps, default=1)}"


def _differences(submission: Submission) -> Iterator[str]:
    """From a job of `bsub`'s, that show only now."""
    job = submission.first_job
    is_member = job and "environment.LSB_JOBID" in job.patterns
    if job and is_member and not submission.indices and re.search(_NEEDS_ID, job.script or ""):
        yield (
            "the script needs $LSB_JOBID, which cannot name it, as LSF does not have its array "
            "whole and with its own indices"
        )
