"""Submit, control and cancel through DRMAA. The rest is asked of the scheduler's plugin, if any."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
from attrs import field, frozen

from besgate.backend import (
    Accepted,
    Backend,
    BackendError,
    Capability,
    CommandBackend,
    Deferred,
    Handle,
    Rejected,
    Report,
    Settings,
    Submission,
    Unavailable,
    open_driver,
    run_command,
)
from besgate.model import Action, Allowance, ConfigError, Node, Phase, Queue

_SESSION = Path(__file__).with_name("session.py")
# Some libraries copy their whole environment into the job.
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|PYTHONPATH|LD_LIBRARY_PATH|DRMAA_LIBRARY_PATH"
    r"|SGE_\w+|LSF_\w+|PBS_(CONF_FILE|DEFAULT|SERVER)|SLURM_CONF|CONDOR_CONFIG"
)
# A library that is linked with jemalloc cannot otherwise be loaded into a running process.
_TUNABLES = {"GLIBC_TUNABLES": "glibc.rtld.optional_static_tls=16384"}
_ERRORS = {"rejected": Rejected, "deferred": Deferred, "unavailable": Unavailable}
_OF_THE_LIBRARY = frozenset(
    {Capability.QUEUEING, Capability.CANCELS, Capability.HOLD, Capability.SUSPEND}
)
_OF_THE_PLUGINS_POLL = frozenset(
    {Capability.LISTING, Capability.USAGE, Capability.WALL_TIME_LIMIT, Capability.MEMORY_LIMIT}
)
_PHASES = {
    "queued_active": Phase.QUEUED,
    **dict.fromkeys(("system_on_hold", "user_on_hold", "user_system_on_hold"), Phase.HELD),
    "running": Phase.EXECUTING,
    **dict.fromkeys(
        ("system_suspended", "user_suspended", "user_system_suspended"), Phase.SUSPENDED
    ),
    **dict.fromkeys(("done", "failed"), Phase.DONE),
}


@frozen(kw_only=True)
class DrmaaSettings(Settings):
    library: Path | None = None
    """The C library, unless DRMAA_LIBRARY_PATH or the linker names it."""
    contact: str = ""
    """The session's contact string."""
    environment: Mapping[str, str] = field(factory=dict)
    """Variables for the library, and for the commands of the `scheduler` plugin."""
    scheduler: Mapping[str, Any] = field(factory=dict)
    """The `driver` of the scheduler behind the library, and that driver's own settings."""
    id_variable: str | None = None
    """The variable in which a job finds the id that DRMAA gave it. By default, that driver's."""


class DrmaaBackend(Backend[DrmaaSettings]):
    settings_class = DrmaaSettings

    def __init__(self, settings: DrmaaSettings, wake: Callable[[], None] = lambda: None) -> None:
        super().__init__(settings, wake)
        table = dict(settings.scheduler)
        self._scheduler = None
        self.id_variable = settings.id_variable or ""
        self.capabilities = _OF_THE_LIBRARY
        if table:
            driver = str(table.pop("driver", ""))
            self._scheduler = _open_scheduler(driver, table, settings)
            self.underlying_driver = driver, self._scheduler.settings
            # The library can do no more than its scheduler, whose plugin knows what that is.
            within_reach = _OF_THE_LIBRARY | _OF_THE_PLUGINS_POLL
            self.capabilities = self._scheduler.capabilities & within_reach
            self.operator_only = self._scheduler.operator_only - {Action.MODIFY}
            self.id_variable = self.id_variable or self._scheduler.id_variable
        if not re.fullmatch(r"[A-Za-z_]\w*", self.id_variable, re.ASCII):
            raise ConfigError(
                "a drmaa backend needs `scheduler.driver`, or else `id_variable`: the name of the "
                "variable in which a job finds its id, such as JOB_ID"
            )

    def _call(self, operation: str, items: Sequence[object]) -> list[tuple[str, str]]:
        """The answers to the first items. After a crash, the last says so."""
        settings = self.settings
        inherited = {name: text for name, text in os.environ.items() if _INHERITED.fullmatch(name)}
        library = {"DRMAA_LIBRARY_PATH": str(settings.library)} if settings.library else {}
        output = run_command(
            [sys.executable, "-P", str(_SESSION), operation, settings.contact],
            timeout=settings.timeout,
            environment={**inherited, **_TUNABLES, **library, **settings.environment},
            stdin=json.dumps(items),
        )
        answers = [tuple(json.loads(line)) for line in output.stdout.split("\n")[:-1]]
        if output.status and len(answers) < len(items):
            said = output.stderr.strip().rpartition("\n")[2]
            answers.append(("unknown", f"the DRMAA library crashed ({output.status}) {said}"))
        return answers

    def _template(self, submission: Submission) -> dict[str, object]:
        handle, options, scheduler = submission.handle, submission.options, self._scheduler
        if set(str(handle.directory)) & set("$:,\n"):
            raise Rejected(f"DRMAA cannot use a path with any of $ : , in it: {handle.directory}")
        output = handle.directory / "drmaa.out"
        if isinstance(scheduler, CommandBackend):
            output = scheduler.output_file(handle)  # for its postmortem
        return {
            "nativeSpecification": (
                scheduler.native_specification(options) if scheduler else " ".join(options.values())
            ),
            "jobName": submission.label,
            "remoteCommand": str(submission.script),
            "workingDirectory": str(handle.directory),
            "outputPath": f":{output}",
            "joinFiles": True,
        }

    def preview(self, submission: Submission) -> Sequence[str]:
        attributes = self._template(submission).items()
        return ["drmaa_run_job", *(f"{name}={value}" for name, value in attributes)]

    def submit(self, submissions: Sequence[Submission]) -> Sequence[str | BackendError | None]:
        results: dict[str, str | BackendError] = {}
        templates, by_tag = {}, {each.handle.tag: each for each in submissions}
        for submission in submissions:
            try:
                templates[submission.handle.tag] = self._template(submission)
            except Rejected as error:
                results[submission.handle.tag] = error
        answers = self._call("submit", list(templates.values())) if templates else []
        for tag, (kind, text) in zip(templates, answers, strict=False):
            if kind == "ok":
                results[tag] = Accepted(text, _notices(by_tag[tag]))
            else:
                results[tag] = _ERRORS.get(kind, BackendError)(text)
        return [results.get(submission.handle.tag) for submission in submissions]

    def find(self, handles: Sequence[Handle]) -> Sequence[Report]:
        return self._scheduler.find(handles) if self._scheduler else self._no_listing()

    def poll(self, handles: Sequence[Handle]) -> Sequence[Report]:
        if self._scheduler:
            return self._scheduler.poll(handles)
        return [
            Report(tag=handle.tag, native_id=handle.native_id or "", phase=_PHASES.get(state))
            for handle, state in self._for_each("status", handles)
        ]

    def cancel(self, handles: Sequence[Handle]) -> Sequence[BackendError | None]:
        live = {
            (report.tag, report.native_id) for report in self.poll(handles) if report.needs_cancel
        }
        self._for_each("cancel", [h for h in handles if (h.tag, h.native_id) in live])
        return [None] * len(handles)

    def control(self, action: Action, handles: Sequence[Handle]) -> None:
        self._for_each(action.value, handles)

    def _for_each(self, operation: str, handles: Sequence[Handle]) -> list[tuple[Handle, str]]:
        """The answers about those of the jobs that the library knows."""
        answers = self._call(operation, [handle.native_id for handle in handles]) if handles else []
        for kind, text in answers:
            if kind not in ("ok", "gone"):
                raise (Unavailable if kind == "unavailable" else BackendError)(text)
        pairs = zip(handles, answers, strict=True)
        return [(handle, text) for handle, (kind, text) in pairs if kind == "ok"]

    def _no_listing(self) -> tuple[()]:
        """DRMAA 1.0 lists nothing. An outage must show all the same."""
        for _, text in self._call("status", []):
            raise Unavailable(text)
        return ()

    def postmortem(self, handle: Handle) -> Report | None:
        return self._scheduler.postmortem(handle) if self._scheduler else None

    def hides_jobs(self) -> str | None:
        if self._scheduler:
            return self._scheduler.hides_jobs()
        return "a DRMAA library need not answer for other users' jobs"

    def nodes(self) -> Sequence[Node]:
        return self._scheduler.nodes() if self._scheduler else self._no_listing()

    def queues(self) -> Sequence[Queue]:
        return self._scheduler.queues() if self._scheduler else ()

    def access_rules(self) -> Mapping[str, str]:
        return self._scheduler.access_rules() if self._scheduler else {}

    def allowances(
        self, rules: Mapping[str, str], user: str, groups: Sequence[str]
    ) -> Mapping[str, Sequence[Allowance]]:
        return self._scheduler.allowances(rules, user, groups) if self._scheduler else {}

    def diagnose(self) -> Iterator[str]:
        yield from self._scheduler.diagnose() if self._scheduler else ()
        for _, text in self._call("status", []):
            yield f"{text}. Set the backend's `library`, and the `environment` that it needs"


def _notices(submission: Submission) -> Iterator[str]:
    """A job that is held for the script's name would start at once."""
    script = (submission.job and submission.job.script) or ""
    if re.search(r"\$\{?\w*JOB_?NAME\b", script):
        yield f"the scheduler knows the job as {submission.label}, and not by the script's variable"


def _open_scheduler(driver: str, table: Mapping[str, Any], outer: DrmaaSettings) -> Backend[Any]:
    scheduler = open_driver(driver, {"timeout": outer.timeout, **table}, path="scheduler")
    try:
        scheduler.native_specification({})
    except Rejected as refusal:
        raise ConfigError(f"scheduler.driver: {refusal}") from None
    if isinstance(scheduler, CommandBackend):  # its commands must reach the library's cluster
        environment = {**outer.environment, **scheduler.settings.environment}
        scheduler.settings = attrs.evolve(scheduler.settings, environment=environment)
    return scheduler
