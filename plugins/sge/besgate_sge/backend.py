"""Which of Grid Engine's commands is run, and when. `replies` reads what they print."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import attrs

from besgate.backend import (
    Accepted,
    BackendError,
    Booked,
    Booking,
    Capability,
    CommandBackend,
    Handle,
    Inheritance,
    JobLines,
    Rejected,
    Report,
    Submission,
    changed_options,
    read_tail,
    reports_about,
    tag_of,
)
from besgate.model import Action, Allowance, Node, Phase, Queue
from besgate_sge import access, replies, reservations, submitting, surroundings
from besgate_sge.settings import SgeSettings

_UNEXPLAINED = "Grid Engine has put the job in an error state"
_EXPLAINED_JOBS = 100
"""`qstat -j` is costly, so a poll asks about no more."""
_ACCOUNTING_BYTES = 8 << 20
"""Some 20,000 records, or 7,000 in JSON. `qacct` would read the whole file, once for each job."""
_ALTERABLE = frozenset({"l.h_rt", "p", "q"})


class SgeBackend(CommandBackend[SgeSettings]):
    settings_class = SgeSettings
    id_variable = "JOB_ID"
    array_index = "$SGE_TASK_ID"
    index_variable = submitting.INDEX
    array_member_id = "${JOB_ID:?}.${SGE_TASK_ID:?}"
    # At h_vmem an allocation fails, which the job takes as it likes.
    capabilities = frozenset(
        {
            *(Capability.QUEUEING, Capability.LISTING, Capability.USAGE, Capability.ARRAYS),
            *(Capability.WALL_TIME_LIMIT, Capability.HOLD, Capability.SUSPEND, Capability.MODIFY),
            *(Capability.RESERVATIONS, Capability.OWN_INDICES, Capability.CANCELS),
        }
    )
    programs = (
        *("qsub", "qstat", "qdel", "qhold", "qrls", "qmod", "qalter", "qhost", "qconf"),
        *("qrsub", "qrstat", "qrdel"),
    )
    # A site's default request may have -V, which would copy the rest into the job.
    inherited_variables = r"SGE_(ROOT|CELL|CLUSTER_NAME|\w+_PORT)|HOME|USER|LOGNAME|LD_LIBRARY_PATH"
    ordering_options = ("hold_jid", "hold_jid_ad")
    cancel_program = "qdel"
    cancel_harmless = "does not exist|has deleted|for deletion|in deletion|The job .* of user"
    control_commands = MappingProxyType(
        {
            Action.HOLD: ("qhold", "-h", "u"),  # which its owner can release, whoever set it
            Action.RELEASE: ("qrls", "-h", "u"),
            Action.SUSPEND: ("qmod", "-sj"),
            Action.RESUME: ("qmod", "-usj"),
        }
    )

    _config = "", ""
    """What `qconf` last said of the cluster and of its queues."""
    _config_due = 0.0

    def arguments(self, options: Mapping[str, str]) -> Sequence[str]:
        hard = {name: value for name, value in options.items() if not name.startswith("soft.")}
        soft = {name.removeprefix("soft."): options[name] for name in options if name not in hard}
        of_two_words = [f"-{name} {hard.pop(name)}" for name in ("pe", "binding") if name in hard]
        return [
            *super().arguments(hard),
            *" ".join(of_two_words).split(),
            *(("-soft", *super().arguments(soft), "-hard") if soft else ()),
        ]

    def preview(self, submission: Submission) -> Sequence[str]:
        return self._qsub(submission, self._places(submission))

    def _places(self, submission: Submission) -> submitting.Places:
        tag = tag_of(submission.label, "$TASK_ID" if submission.array_size else None)
        ours = self.output_file(attrs.evolve(submission.handle, tag=tag))
        return submitting.Places.of(submission, ours.name)

    def _qsub(self, submission: Submission, places: submitting.Places) -> Sequence[str]:
        name, options = submitting.tagged(submission)
        return [
            *(self.program("qsub"), *self.arguments(options), *submitting.array(submission)),
            *("-terse", "-N", name, *places.arguments),
            # Whatever the site's default request says.
            *("-C", "", "-b", "n", "-sync", "n", "-now", "n"),
            str(submission.script),
        ]

    def submit_one(self, submission: Submission) -> str:
        home, places = submission.handle.directory, self._places(submission)
        if set(str(home)) & set("$\n"):
            raise Rejected(f"Grid Engine cannot use a path with a $ or a line end: {home}")
        submitting.link_shell(home)
        start = self._start_of(submission)
        output = self.run(
            self._qsub(submission, places), directory=places.origin, group=submission.group
        )
        accepted = replies.job_id(output, submission.options)
        notices = start.notices(submission, places.origin) if start else ()
        return Accepted(accepted, (*getattr(accepted, "warnings", ()), *notices))

    def inheritance(self, submission: Submission) -> Inheritance:
        return surroundings.inheritance(submission, self._start_of(submission))

    def job_lines(self, submission: Submission) -> JobLines:
        has_path = submission.surroundings and "PATH" in self.inheritance(submission).overrides
        return submitting.job_lines(
            submission, self._places(submission), has_own_path=bool(has_path)
        )

    def _start_of(self, submission: Submission) -> surroundings.Start | None:
        """For a script that comes from a shell on the cluster."""
        if not (submission.surroundings and submitting.script_of(submission)):
            return None
        if time.monotonic() >= self._config_due:
            pause = self.settings.min_poll_interval
            with contextlib.suppress(BackendError):  # qsub tells of an outage, a notice of the rest
                self._config = self.ask("qconf", "-sconf"), self.ask("qconf", "-sq", "*")
                pause = self.settings.access_interval
            self._config_due = time.monotonic() + pause
        return surroundings.Start.of(submission, self._common / "sge_request", *self._config)

    def member_id(self, array_id: str, index: int) -> str:
        return f"{array_id}.{index}"

    def alter(self, handle: Handle, old: Mapping[str, str], new: Mapping[str, str]) -> bool:
        changed = changed_options(old, new, _ALTERABLE)
        # An array has one set of requests. A job that runs takes a new h_rt, and keeps the old.
        if handle.index or changed is None or not self._is_waiting(handle):
            return False
        native_id = handle.native_id or ""
        if "l.h_rt" in changed:
            # -l replaces the whole list, which also has what the site has added to the job's own.
            requests = replies.hard_requests(self.ask("qstat", "-xml", "-j", native_id))
            if requests is None or any(n[2:] not in requests for n in old if n.startswith("l.")):
                return False  # -l would drop some
            if any(re.search(r"[,\s]", value) for value in requests.values()):
                return False  # -l would read several requests
            changed = {f"l.{name}": value for name, value in requests.items()} | changed
        output = self.run([self.program("qalter"), *self.arguments(changed), native_id])
        if "must be operator to increase" in output.message:
            return False  # anyone may submit it anew with that priority
        output.check()
        return self._is_waiting(handle)  # or else the change may have come too late

    def _is_waiting(self, handle: Handle) -> bool:
        return any(
            report.native_id == handle.native_id and report.phase in (Phase.QUEUED, Phase.HELD)
            for report in self.find([handle])
        )

    def find(self, handles: Sequence[Handle]) -> Sequence[Report]:
        users = ",".join(sorted({handle.account for handle in handles}))
        listing = self.ask("qstat", "-xml", "-r", "-g", "dt", "-s", "prs", "-u", users)
        return reports_about(handles, replies.queue_reports(listing))

    def poll(self, handles: Sequence[Handle]) -> Sequence[Report]:
        reports = self._explained(self.find(handles))
        if any(report.reason == _UNEXPLAINED for report in reports):
            reports = self._explained(self.find(handles))  # it may have been cleared meanwhile
        missing = {(h.tag, h.native_id) for h in handles} - {(r.tag, r.native_id) for r in reports}
        last_runs = {}
        # Accounting is optional. It only ever adds to what a job's own files say.
        with contextlib.suppress(OSError):
            records = read_tail(self._accounting, _ACCOUNTING_BYTES) if missing else ""
            last_runs = {(r.tag, r.native_id): r for r in replies.accounting_reports(records)}
        return [*reports, *(report for key, report in last_runs.items() if key in missing)]

    def _explained(self, reports: Sequence[Report]) -> list[Report]:
        parked = [report.native_id for report in reports if report.lingers]
        waiting = [report.native_id for report in reports if report.phase is Phase.QUEUED]
        numbers = dict.fromkeys(map(replies.job_number, parked + waiting))
        reasons = {}
        if ids := list(numbers)[:_EXPLAINED_JOBS]:
            with contextlib.suppress(BackendError):  # they may all have gone since
                reasons = replies.reasons(self.ask("qstat", "-j", ",".join(ids)))
        reports = [attrs.evolve(report, reason=_reason(report, reasons)) for report in reports]
        return [
            attrs.evolve(report, phase=Phase.QUEUED, outcome=None, lingers=False)
            if report.lingers and self._stays_parked(report)
            else report
            for report in reports
        ]

    def _stays_parked(self, report: Report) -> bool:
        """A script exits with 100 to keep its successors waiting, and deleting it would start them.
        So a job also stays until its reason is known."""
        reason = report.reason
        return self.settings.keep_parked or not reason or replies.is_parked_by_itself(reason)

    @property
    def _common(self) -> Path:
        variables = {**os.environ, **self.settings.environment}
        root = variables.get("SGE_ROOT", "/var/lib/gridengine")  # as Debian's commands assume
        return Path(root, variables.get("SGE_CELL", "default"), "common")

    @property
    def _accounting(self) -> Path:
        # Open Cluster Scheduler writes either form, and the other may be left from before.
        files = (self._common / "accounting", self._common / "accounting.jsonl")
        return max(files, key=lambda file: file.stat().st_mtime if os.access(file, os.R_OK) else 0)

    def reserve(self, booking: Booking) -> str:
        options = reservations.options(booking, self.settings)
        return reservations.number(self.run_in_utc("qrsub", *self.arguments(options)), options)

    def reservations(self) -> Sequence[Booked]:
        if not (numbers := reservations.numbers(self.ask("qrstat", "-xml", "-u", "*"))):
            return []
        details = self.run_in_utc("qrstat", "-xml", "-ar", ",".join(numbers))
        return list(reservations.listed(details.check()))

    def unreserve(self, native_id: str) -> None:
        self.ask("qrdel", native_id, harmless="does not exist")

    def nodes(self) -> Sequence[Node]:
        return replies.nodes(self.ask("qhost", "-xml", "-q"))

    def queues(self) -> Sequence[Queue]:
        hosts = self.ask("qhost", "-xml", "-q")
        return replies.queues(hosts, self._configurations(hosts))

    def _configurations(self, hosts: str) -> str:
        names = sorted({name for node in replies.nodes(hosts) for name in node.queues})
        return self.ask("qconf", "-sq", ",".join(names)) if names else ""

    def access_rules(self) -> Mapping[str, str]:
        queues = self._configurations(self.ask("qhost", "-xml", "-q"))
        cluster = self.ask("qconf", "-sconf") + self.ask("qconf", "-ssconf")
        names = access.list_names(queues, cluster)
        lists = self.ask("qconf", "-su", ",".join(names)) if names else ""
        return {"queues": queues, "cluster": cluster, "lists": lists}

    def allowances(
        self, rules: Mapping[str, str], user: str, groups: Sequence[str]
    ) -> Mapping[str, Sequence[Allowance]]:
        return access.allowances(rules, user, groups)

    def diagnose(self) -> Iterator[str]:
        yield from super().diagnose()
        if not os.access(self._accounting.parent, os.X_OK):
            yield (
                f"cannot see {self._accounting.parent}, where the accounting file says how jobs "
                "ended. Set SGE_ROOT and SGE_CELL in the backend's `environment`"
            )


def _reason(report: Report, reasons: Mapping[str, replies.Reasons]) -> str | None:
    if not (said := reasons.get(replies.job_number(report.native_id))):
        return report.reason
    if report.lingers:
        error = said.errors.get(report.native_id.partition(".")[2] or "1")
        if error and replies.is_parked_by_itself(error):
            return f"`qmod -cj {report.native_id}` runs it again, as it is parked: {error}"
        return error or _UNEXPLAINED
    return said.waiting if report.phase is Phase.QUEUED else report.reason
