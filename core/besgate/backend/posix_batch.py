"""The base of a backend whose scheduler has POSIX's batch utilities, and lists in stanzas."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import ClassVar, TypeVar

from attrs import evolve, frozen

from besgate.backend.attempts import (
    OUTPUT_UMASK,
    Accepted,
    BackendError,
    Handle,
    Inheritance,
    JobLines,
    Rejected,
    Report,
    Submission,
    reports_about,
    tag_of,
)
from besgate.backend.command_backend import (
    CommandBackend,
    CommandSettings,
    read_count,
    read_seconds,
    read_size,
    read_stanzas,
    submitted_id,
)
from besgate.backend.interface import Capability
from besgate.backend.options import changed_options
from besgate.model import Action, Allowance, Outcome, Phase, Queue, Usage

_PHASES = {
    **dict.fromkeys("QWT", Phase.QUEUED),
    "H": Phase.HELD,
    "R": Phase.EXECUTING,
    **dict.fromkeys("SU", Phase.SUSPENDED),
}
_PLAIN = re.compile(r"\w[\w.-]*(?:,\w[\w.-]*)*")
_ALTERABLE = {"l.walltime", "p"}
_COPIED = ("HOME", "LANG", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ")  # by qsub, renamed
_OF_THE_ACCOUNT = ("HOME", "LOGNAME", "SHELL", "USER")
_SET_ON_THE_NODE = ("ENVIRONMENT", "NCPUS", "TMPDIR")
_NODES_DEFAULTS = re.compile(r"LANG|LC_\w+|LD_LIBRARY_PATH|TZ")  # sites often set these


@frozen(kw_only=True)
class PosixBatchSettings(CommandSettings):
    history: bool = True
    """Whether the server remembers ended jobs. Without that, their usage is not known."""


SettingsT = TypeVar("SettingsT", bound=PosixBatchSettings)


class PosixBatchBackend(CommandBackend[SettingsT]):
    """A backend for a scheduler that has POSIX's `qsub`, `qstat`, `qdel` and their kin.

    A subclass supplies what POSIX leaves open: arrays, ended jobs, errors' words and the nodes.
    """

    settings_class = PosixBatchSettings
    # A node may or may not enforce memory, and if it does, an allocation may just fail.
    capabilities = frozenset(
        {
            *(Capability.QUEUEING, Capability.LISTING, Capability.WALL_TIME_LIMIT),
            *(Capability.USAGE, Capability.ARRAYS, Capability.OWN_INDICES),
            *(Capability.HOLD, Capability.SUSPEND, Capability.MODIFY, Capability.CANCELS),
        }
    )
    operator_only = frozenset({Action.SUSPEND, Action.RESUME, Action.MODIFY})
    programs: ClassVar[Sequence[str]] = (
        *("qsub", "qstat", "qselect", "qdel"),
        *("qhold", "qrls", "qsig", "qalter"),
    )
    cancel_program = "qdel"
    control_commands = MappingProxyType(
        {
            Action.HOLD: ("qhold",),
            Action.RELEASE: ("qrls",),
            Action.SUSPEND: ("qsig", "-s", "suspend"),
            Action.RESUME: ("qsig", "-s", "resume"),
        }
    )
    submit_errors: ClassVar[Sequence[tuple[type[BackendError], str]]]
    """The kinds of error and the patterns that `submitted_id` looks for in `qsub`'s message."""
    refusal_statuses: ClassVar[Sequence[int]] = ()
    """The exit statuses with which `qsub` definitely refuses a job, whatever its words."""
    ended_states: ClassVar[Sequence[str]]
    """The values of `job_state` for a job that has ended."""

    @property
    def _stem(self) -> str:
        """What the names of the scheduler's variables begin with."""
        return self.id_variable.partition("_")[0]

    def __init__(self, settings: SettingsT, wake: Callable[[], None] = lambda: None) -> None:
        super().__init__(settings, wake)
        if not settings.history:
            self.capabilities -= {Capability.USAGE}

    @abstractmethod
    def describe(self, ids: Sequence[str], handles: Sequence[Handle]) -> Iterator[str]:
        """Yield the output of `qstat -f` for these ids, with ended jobs. An unknown id is no error,
        and other jobs may be listed too.

        An array's id, such as `7[].server`, stands for its members, such as `7[2].server`.
        """

    @abstractmethod
    def array_options(self, array: Submission) -> Mapping[str, str]:
        """The options that make a submission an array. They replace its other options by key.

        Raise `Rejected` if the scheduler cannot have its `indices`.
        """

    @abstractmethod
    def ending(self, job: Mapping[str, str]) -> tuple[Outcome | None, str]:
        """The outcome, if they say, and the reason in an ended job's attributes."""

    def has_ended(self, job: Mapping[str, str]) -> bool:
        """By a job's attributes."""
        return job["job_state"] in self.ended_states

    def preview(self, submission: Submission) -> Sequence[str]:
        options = {
            **submission.options,
            "N": submission.label,
            "S": "/bin/sh",
            "j": "oe",
            "o": self.output_file(submission.handle).name,  # a ":" would end a host's name
            **(self.array_options(submission) if submission.array_size else {}),
        }
        return [self.program("qsub"), *self.arguments(options), str(submission.script)]

    def submit_one(self, submission: Submission) -> str:
        # A site can have qsub take its own group for the job's.
        directory, group = submission.handle.directory, submission.group
        output = self.run(self.preview(submission), directory=directory, group=group)
        if output.status in self.refusal_statuses:
            raise Rejected(output.message)
        number = r"\d+\[\]" if submission.array_size else r"\d+"
        pattern = rf"({number}(?:\.[\w.-]+)?)"
        native_id = submitted_id(output, pattern, self.submit_errors, submission.options)
        return Accepted(native_id, (*native_id.warnings, *self._differences(submission, native_id)))

    def _differences(self, submission: Submission, native_id: str) -> Iterator[str]:
        """From a job of `qsub`'s, that show only now."""
        shell = submission.surroundings.environment if submission.surroundings else {}
        name = f"{self._stem}_{'SERVER' if shell.get(f'{self._stem}_SERVER') else 'DEFAULT'}"
        asked, server = re.split(r"[.:]", shell.get(name, ""))[0], native_id.split(".")[1:2]
        if asked and server and [asked] != server:
            yield f"the job has gone to the server {server[0]}, and ${name} names {asked:.80}"
        job = submission.first_job
        if job and self.index_variable in job.environment and not submission.indices:
            used = re.findall(f"{self._stem}_(?:JOBID|ARRAY_ID)", job.script or "")
            for variable in dict.fromkeys(used):
                yield (
                    f"the script uses ${variable}, and the scheduler does not have its array whole "
                    "and with its own indices"
                )

    def inheritance(self, submission: Submission) -> Inheritance:
        """A node sets its defaults first, then what `qsub` has sent, and then its own variables."""
        whole = super().inheritance(submission)
        shell, job = submission.surroundings, submission.first_job
        assert shell
        defaults, overrides = dict(whole.defaults), dict(whole.overrides)
        for name, value in whole.defaults.items():
            if _NODES_DEFAULTS.fullmatch(name):
                overrides[name] = value
        for name in whole.overrides:
            if name in _SET_ON_THE_NODE or name.startswith(f"{self._stem}_"):
                defaults[name] = overrides.pop(name) or ""
            elif name in _OF_THE_ACCOUNT and job and job.script:
                del overrides[name]
        overrides |= {f"{self._stem}_O_{name}": shell.environment.get(name) for name in _COPIED}
        if shell.host:
            overrides[f"{self._stem}_O_HOST"] = shell.host
        workdir = f"{self._stem}_O_WORKDIR"
        if directory := _submit_directory(submission, workdir):  # a login profile may go there
            overrides[workdir] = directory
        has_group = not ((job and job.script) or "W.group_list" in submission.options)
        return evolve(whole, defaults=defaults, overrides=overrides, has_group=has_group)

    def job_lines(self, submission: Submission) -> JobLines:
        """A node makes the output files before the login profile can widen the umask."""
        if submission.surroundings and submission.surroundings.umask is not None:
            return JobLines()
        return JobLines(first=f"export {OUTPUT_UMASK}={self.output_umask(submission.options)}")

    def output_umask(self, options: Mapping[str, str]) -> str:
        """The umask of the output files, as a word of shell. By default, the job's."""
        return '"$(umask)"'

    def member_id(self, array_id: str, index: int) -> str:
        return array_id.replace("[]", f"[{index}]")

    def alter(self, handle: Handle, old: Mapping[str, str], new: Mapping[str, str]) -> bool:
        if (changed := changed_options(old, new, _ALTERABLE)) is None:
            return False
        self.ask("qalter", *self.arguments(changed), handle.native_id or "")
        return True

    def find(self, handles: Sequence[Handle]) -> Sequence[Report]:
        ids = {handle.native_id for handle in handles if handle.native_id}
        if unnamed := [handle for handle in handles if not handle.native_id]:
            users = ",".join(sorted({handle.account for handle in unnamed}))
            selected = self.ask("qselect", "-u", users).split()
            # They can be long to list.
            with_arrays = any(handle.index is not None for handle in unnamed)
            ids.update(i for i in selected if i[0].isdecimal() and (with_arrays or "[" not in i))
        listings = self.describe(sorted(ids), handles) if ids else ()
        # A member that is asked for by itself and with its array is listed twice.
        reports = {r.native_id: r for listing in listings for r in self.reports(listing)}
        return reports_about(handles, reports.values())

    def reports(self, listing: str) -> Iterator[Report]:
        """The jobs in the output of `qstat -f`."""
        for native_id, job in read_stanzas(listing, r"Job Id: (\S+)"):
            if "job_state" not in job:
                raise BackendError(f"qstat's answer about job {native_id} is cut short")
            member = re.match(r"\d+\[(\d+)\]", native_id)
            if not member:
                yield self._report(native_id, job, None)
            elif own := self.member_attributes(job, member[1]):
                yield self._report(native_id, own, member[1])

    @abstractmethod
    def member_attributes(self, listed: Mapping[str, str], index: str) -> Mapping[str, str] | None:
        """Turn what `qstat -f` lists for an array's member into the attributes of a plain job, with
        its array's `Job_Name`.

        Return None if nothing is known of the member any more.
        """

    def _report(self, native_id: str, job: Mapping[str, str], index: str | None) -> Report:
        phase, outcome, reason = _PHASES.get(job["job_state"]), None, None
        if self.has_ended(job):
            phase, (outcome, reason) = Phase.DONE, self.ending(job)
        elif phase in (Phase.QUEUED, Phase.HELD):
            reason = job.get("comment", "the job is held" if phase is Phase.HELD else None)
        places = filter(None, job.get("exec_host", "").split("+"))
        hosts = tuple(dict.fromkeys(place.partition("/")[0] for place in places))
        return Report(
            tag=tag_of(job.get("Job_Name", ""), index),
            native_id=native_id,
            phase=phase,
            outcome=outcome,
            reason=reason,
            queue=job.get("queue"),
            hosts=hosts,
            usage=_usage(job) if outcome and hosts else None,
        )

    def _servers(self) -> list[Mapping[str, str]]:
        listing = self.ask("qstat", "-B", "-f")
        return [server for _, server in read_stanzas(listing, r"Server: (\S+)")]

    def hides_jobs(self) -> str | None:
        shown = all(server.get("query_other_jobs") == "True" for server in self._servers())
        return None if shown else "the server's query_other_jobs is not set"

    def queues(self) -> Sequence[Queue]:
        defaults = {server.get("default_queue") for server in self._servers()}
        return [
            Queue(
                name=name,
                default=name in defaults,
                open=queue.get("enabled") == queue.get("started") == "True",
                max_wall_time=read_seconds(queue.get("resources_max.walltime")),
            )
            for name, queue in read_stanzas(self.ask("qstat", "-Q", "-f"), r"Queue: (\S+)")
        ]

    def access_rules(self) -> Mapping[str, str]:
        return {"queues": self.ask("qstat", "-Q", "-f")}

    def allowances(
        self, rules: Mapping[str, str], user: str, groups: Sequence[str]
    ) -> Mapping[str, Sequence[Allowance]]:
        known: dict[str, list[Allowance]] = {}
        for name, queue in read_stanzas(rules["queues"], r"Queue: (\S+)"):
            lists = {key for key in queue if key.startswith("acl_") and queue[key] == "True"}
            if not lists:
                allowed = True
            elif lists == {"acl_user_enable"} and _PLAIN.fullmatch(queue.get("acl_users", "")):
                allowed = user in queue["acl_users"].split(",")
            else:
                continue  # the schedulers differ on groups, hosts, signs and patterns
            limit = read_seconds(queue.get("resources_max.walltime"))
            known[name] = [Allowance(max_wall_time=limit)] if allowed else []
        return known


def _submit_directory(submission: Submission, variable: str) -> str | None:
    job = submission.first_job
    if job and variable in job.environment and f"environment.{variable}" not in job.patterns:
        return job.environment[variable]
    return str(submission.working_directory) if submission.working_directory else None


def _usage(job: Mapping[str, str]) -> Usage:
    return Usage(
        wall_time=read_seconds(job.get("resources_used.walltime")),
        cpu_time=read_seconds(job.get("resources_used.cput")),
        cpus=read_count(job.get("resources_used.ncpus")),
        max_memory=read_size(job.get("resources_used.mem")) or None,
    )
