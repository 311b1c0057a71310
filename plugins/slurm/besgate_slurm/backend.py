"""Which of Slurm's commands is run, and when. `replies` reads what they print."""

import contextlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from errno import EDQUOT, ENOSPC, EROFS, ESTALE, errorcode
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

import attrs

from besgate.backend import (
    BackendError,
    Booked,
    Booking,
    Capability,
    CommandBackend,
    CommandSettings,
    Deferred,
    Handle,
    Inheritance,
    JobLines,
    Rejected,
    Report,
    Submission,
    Unavailable,
    changed_options,
    in_batches,
    read_tail,
    reports_about,
)
from besgate.model import Action, Allowance, Node, Phase, Queue
from besgate_slurm import access, losses, replies, reservations, submitting
from besgate_slurm.variables import INDEX

_ALTERABLE = {"time": "TimeLimit", "partition": "Partition", "nice": "Nice"}
_LOG_TAIL_BYTES = 1 << 20


class SlurmBackend(CommandBackend[CommandSettings]):
    id_variable = "SLURM_JOB_ID"
    array_index = "$SLURM_ARRAY_TASK_ID"
    array_member_id = "${SLURM_ARRAY_JOB_ID:?}_${SLURM_ARRAY_TASK_ID:?}"
    index_variable = INDEX
    capabilities = frozenset(
        {
            *(Capability.OWN_INDICES, Capability.OWN_REQUEUE, Capability.LOSSES),
            *(Capability.QUEUEING, Capability.LISTING, Capability.USAGE, Capability.ARRAYS),
            *(Capability.WALL_TIME_LIMIT, Capability.MEMORY_LIMIT, Capability.CANCELS),
            *(Capability.HOLD, Capability.SUSPEND, Capability.MODIFY, Capability.RESERVATIONS),
        }
    )
    operator_only = frozenset({Action.SUSPEND, Action.RESUME, Action.MODIFY})
    programs = ("sbatch", "squeue", "sacct", "scancel", "scontrol", "sacctmgr")
    # sbatch copies them all into the job, and takes many of Slurm's as options.
    inherited_variables = (
        r"SLURM_(?:CONF\w*|SACK_SOCKET)|LD_LIBRARY_PATH|KRB5\w+|HOME|USER|LOGNAME|TZ"
    )
    ordering_options = ("dependency",)
    cancel_program = "scancel"
    cancel_harmless = "already complet|Invalid job id"
    control_commands = MappingProxyType(
        {
            Action.HOLD: ("scontrol", "uhold"),  # which its owner can release, whoever set it
            Action.RELEASE: ("scontrol", "release"),
            Action.SUSPEND: ("scontrol", "suspend"),
            Action.RESUME: ("scontrol", "resume"),
        }
    )
    last_words = replies.LAST_WORDS

    _config: Mapping[str, str] = MappingProxyType({})
    _config_due = 0.0
    _config_problem = ""

    def submit_files(self, submission: Submission) -> Mapping[str, str]:
        return {submitting.input_name(submission.handle): ""}

    def preview(self, submission: Submission) -> Sequence[str]:
        options = {**submission.options, **submitting.options(submission)}
        options.pop("clusters", None)  # which can only be this one
        script = submitting.command(submission)
        return [self.program("sbatch"), *self.arguments(options), str(script)]

    def inheritance(self, submission: Submission) -> Inheritance:
        whole = super().inheritance(submission)
        return submitting.inheritance(submission, whole, self._config_for(submission))

    def job_lines(self, submission: Submission) -> JobLines:
        config = self._config_for(submission)
        return submitting.job_lines(submission, self.environment, config, self._squeue)

    @cached_property
    def _squeue(self) -> str:
        return shutil.which(self.program("squeue"), path=self.environment.get("PATH")) or "squeue"

    def _config_for(self, submission: Submission) -> Mapping[str, str]:
        """Slurm's configuration as it was last read, if that bears on the job."""
        if not _needs_config(submission):
            return {}
        if time.monotonic() >= self._config_due:
            try:
                self._config = _settings(self.ask("scontrol", "show", "config"))
                pause = self.settings.access_interval
            except BackendError as error:
                self._config_problem, pause = str(error), self.settings.min_poll_interval
            self._config_due = time.monotonic() + pause
        return self._config

    def arguments(self, options: Mapping[str, str]) -> Sequence[str]:
        return [f"--{name}={value}" if value else f"--{name}" for name, value in options.items()]

    def output_file(self, handle: Handle) -> Path:
        return handle.submitted.directory / f"slurm-{handle.native_id}.out"

    def submit_one(self, submission: Submission) -> str:
        home = submission.handle.directory
        if "\\" in str(home):
            raise Rejected(f"Slurm cannot write to a path with a backslash: {home}")
        if _needs_config(submission) and not self._config:
            raise Unavailable(f"cannot read Slurm's configuration: {self._config_problem}")
        clusters, ours = submission.options.get("clusters"), self._config.get("ClusterName")
        if clusters and not {"all", ours} & set(clusters.split(",")):
            raise Rejected(f"the job is for the cluster {clusters}, and this one is {ours}")
        job, dependency = submission.job, submission.options.get("dependency", "").lower()
        is_member = submission.array_size or (job and INDEX in job.environment)
        if "aftercorr" in dependency and is_member and not submission.indices:
            raise Rejected("aftercorr needs the array's own indices, which Slurm could not have")
        variables = submitting.variables(submission)
        variables["PATH"] = ":".join(
            filter(None, (self.environment.get("PATH"), variables["PATH"]))
        )
        try:
            submitting.prepare(submission)
        except OSError as error:
            kind = Deferred if error.errno in (ENOSPC, EDQUOT, EROFS, ESTALE) else Rejected
            raise kind(f"cannot prepare the job's directory: {error}") from None
        try:
            output = self.run(
                self.preview(submission),
                directory=submitting.directory(submission),
                variables=variables,
                group=submission.group,
            )
        except BackendError as error:
            is_full = re.search(replies.RETRYING, str(error))
            raise Deferred(str(error)) if is_full else error from None
        return replies.job_id(output, submission.options)

    def postmortem(self, handle: Handle) -> Report | None:
        if not (note := re.fullmatch(r"(?s)(\d+) +(\d+) (.+)", _note(handle))):
            return super().postmortem(handle)
        ended = Report(tag=handle.tag, native_id=handle.native_id or "", phase=Phase.DONE)
        log = Path(note[3])
        if not log.is_file():
            return ended  # which leaves open whether Slurm has signalled it
        size = log.stat().st_size
        run = read_tail(log, min(size - int(note[2]) * (size >= int(note[2])), _LOG_TAIL_BYTES))
        verdict = replies.verdict(run, note[1])
        return verdict and attrs.evolve(ended, outcome=verdict[0], reason=verdict[1])

    def last_messages(self, handle: Handle) -> str:
        if _note(handle):
            return ""
        return replies.messages(read_tail(self.output_file(handle), _LOG_TAIL_BYTES))

    def member_id(self, array_id: str, index: int) -> str:
        return f"{array_id}_{index}"

    def alter(self, handle: Handle, old: Mapping[str, str], new: Mapping[str, str]) -> bool:
        if (changed := changed_options(old, new, _ALTERABLE)) is None:
            return False
        fields = (f"{_ALTERABLE[name]}={value}" for name, value in changed.items())
        try:
            self.ask("scontrol", "update", f"JobId={handle.native_id}", *fields)
        except BackendError as error:
            # Without accounting, the controller fails a move with whatever its errno last held.
            if "partition" in changed and any(os.strerror(n) in str(error) for n in errorcode):
                return False
            raise
        return True

    def find(self, handles: Sequence[Handle]) -> Sequence[Report]:
        reports = self._queued(handles)
        if not any(report.reason == replies.REVOKED for report in reports):
            return reports
        # The record here stays REVOKED even after the job's end. Its own cluster knows more.
        own = (r for r in self._queued(handles, "--federation") if r.reason != replies.REVOKED)
        return list({(r.tag, r.native_id): r for r in (*reports, *own)}.values())

    def _listing(self, handles: Sequence[Handle], *scope: str) -> Iterable[tuple[Report, str]]:
        # By user, as a list of ids would be unbounded, and one unknown id is an error.
        users = ",".join(sorted({handle.account for handle in handles}))
        separator = _separator()
        columns = ",".join(f"{column}:{separator}" for column in replies.SQUEUE_COLUMNS)
        every = ("--all", "--array", "--states=all", *scope)
        options = (*every, "--noheader", f"--user={users}", f"--Format={columns}")
        return replies.queue_reports(self._list("squeue", *options), separator)

    def _queued(self, handles: Sequence[Handle], *scope: str) -> Sequence[Report]:
        tags, reports, others = {handle.tag for handle in handles}, [], {}
        for report, directory in self._listing(handles, *scope):
            if report.tag in tags:
                reports.append(report)
            else:
                others[report.native_id] = report, directory
        # A job of format 1 has its tag only in its name. Once renamed, it is known by its id and
        # its directory, which is random.
        for handle in handles:
            if handle.native_id in others:
                report, directory = others[handle.native_id]
                if str(handle.submitted.directory) == directory:
                    reports.append(attrs.evolve(report, tag=handle.tag))
        return reports

    def poll(self, handles: Sequence[Handle]) -> Sequence[Report]:
        reports = self.find(handles)
        listed = {report.native_id: report.tag for report in reports}
        missing = [handle for handle in handles if listed.get(handle.native_id or "") != handle.tag]
        # Accounting is optional, and lags. It only ever adds to what a job's own files say.
        with contextlib.suppress(BackendError):
            return [*reports, *self._accounted(missing)]
        return reports

    def _accounted(self, handles: Sequence[Handle]) -> Sequence[Report]:
        last_runs = self._last_runs([handle.native_id or "" for handle in handles])
        return [r for r in reports_about(handles, last_runs) if not losses.is_unended(r)]

    def _last_runs(self, ids: Sequence[str]) -> Iterable[Report]:
        separator, last_runs = _separator(), {}
        for some in in_batches(ids):
            text = self._list(
                *("sacct", "--allocations", "--duplicates", "--noheader", "--parsable"),
                f"--delimiter={separator}",
                f"--format={','.join(replies.SACCT_COLUMNS)}",
                f"--jobs={','.join(some)}",
            )
            for report in replies.accounting_reports(text, separator):
                if report.reason != replies.REVOKED:
                    last_runs[report.tag, report.native_id] = report
        return last_runs.values()

    def lost(self, missing: Mapping[Handle, float | None]) -> Iterable[Handle]:
        config = _settings(self._list("scontrol", "show", "config"))
        listed = {losses.array_tag(report.tag) for report, _ in self._listing(list(missing))}
        gone = {h: seconds for h, seconds in missing.items() if h.submitted.tag not in listed}
        accounted: Iterable[Report] = ()
        with contextlib.suppress(BackendError):
            accounted = self._last_runs(sorted({losses.number(handle) for handle in gone}))
        waiting = set(losses.waiting_tags(accounted))
        return [h for h in gone if h.tag in waiting or losses.by_restart(h, gone[h], config)]

    def _list(self, name: str, *arguments: str) -> str:
        command = [self.program(name), *arguments]
        return self.run(command, variables={"SLURM_TIME_FORMAT": "%s"}).check()

    def reserve(self, booking: Booking) -> str:
        fields = reservations.fields(booking, self.settings.default_queue)
        return reservations.name(self.run_in_utc("scontrol", "create", "reservation", *fields))

    def reservations(self) -> Sequence[Booked]:
        listing = self.run_in_utc("scontrol", "--oneliner", "show", "reservations")
        return list(reservations.listed(listing.check()))

    def unreserve(self, native_id: str) -> None:
        # Slurm keeps a reservation that has jobs, even waiting ones.
        self.ask("scancel", f"--reservation={native_id}", harmless=self.cancel_harmless)
        self.ask("scontrol", "delete", f"ReservationName={native_id}", harmless="is invalid")

    def hides_jobs(self) -> str | None:
        private = re.search(
            r"(?m)^PrivateData\s*=.*\bjobs\b", self.ask("scontrol", "show", "config")
        )
        return "Slurm's PrivateData includes jobs" if private else None

    def nodes(self) -> Sequence[Node]:
        # Without --all, those that are only in hidden or restricted partitions would be left out.
        return replies.nodes(self.ask("scontrol", "--all", "--oneliner", "show", "nodes"))

    def queues(self) -> Sequence[Queue]:
        return replies.partitions(self._partitions())

    def _partitions(self) -> str:
        # Without --all, those that this account's own groups may not use would be left out.
        return self.ask("scontrol", "--all", "--oneliner", "show", "partitions")

    def access_rules(self) -> Mapping[str, str]:
        config = self.ask("scontrol", "show", "config")
        rules = {"config": config, "partitions": self._partitions()}
        if access.setting(config, "AccountingStorageType").endswith("slurmdbd"):
            cluster = f"cluster={access.setting(config, 'ClusterName')}"
            for listing, columns in access.LISTINGS.items():
                rules[listing] = self.ask(
                    *("sacctmgr", "--noheader", "--parsable2", "show", listing),
                    *([] if listing == "qos" else [cluster]),
                    f"format={','.join(columns)}",
                )
        return rules

    def allowances(
        self, rules: Mapping[str, str], user: str, groups: Sequence[str]
    ) -> Mapping[str, Sequence[Allowance]]:
        return access.allowances(rules, user, groups)


def _settings(text: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+) *= (.*)", text))


def _needs_config(submission: Submission) -> bool:
    is_script = submission.first_job and submission.first_job.script
    return bool(is_script or submission.surroundings or "clusters" in submission.options)


def _note(handle: Handle) -> str:
    return read_tail(submitting.log_note(handle), _LOG_TAIL_BYTES)


def _separator() -> str:
    """A job's name can hold any character, so the separator is one that nobody can foresee."""
    return f"|{secrets.token_hex(4)}|"
