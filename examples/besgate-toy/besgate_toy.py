"""A besgate backend for the toy scheduler, which `tests/toy_scheduler.py` describes."""

import json
import urllib.error
import urllib.request
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from attrs import frozen

from besgate.backend import (
    Backend,
    BackendError,
    Capability,
    Handle,
    Rejected,
    Report,
    Settings,
    Submission,
    Unavailable,
    as_options,
    reports_about,
    submit_each,
    tag_of,
)
from besgate.hookspecs import Target, Translation, hookimpl, reads
from besgate.model import Job, Node, Outcome, Phase, Queue, Usage

LIVE = {"waiting": Phase.QUEUED, "running": Phase.EXECUTING}
ENDED = {
    "ok": Outcome.SUCCEEDED,
    "failed": Outcome.EXIT_NONZERO,
    "killed": Outcome.CANCELLED,
    "overdue": Outcome.TIME_LIMIT,
}


@hookimpl
@reads("resources")
def besgate_jsdl_filter(job: Job, target: Target) -> Translation | None:
    if target.driver != "toy":
        return None
    wanted = job.resources
    options = {"queue": wanted.queue, "seconds": wanted.wall_time, "cpus": wanted.total_cpus}
    return Translation(
        options=as_options(options),
        honoured=frozenset({"queue", "wall_time", "cpus", "cpus_per_task"}),
    )


@frozen(kw_only=True)
class ToySettings(Settings):
    url: str = "http://127.0.0.1:8700"


class ToyBackend(Backend[ToySettings]):
    settings_class = ToySettings
    id_variable = "TOY_JOB_ID"
    capabilities = frozenset(
        {Capability.QUEUEING, Capability.LISTING, Capability.WALL_TIME_LIMIT, Capability.USAGE}
    )

    def submit(self, submissions: Sequence[Submission]) -> Sequence[str | BackendError | None]:
        return submit_each(self.submit_one, submissions)

    def submit_one(self, submission: Submission) -> str:
        job = {**submission.options, "name": submission.label, "script": str(submission.script)}
        return str(self.call("/submit", job)["id"])

    def find(self, handles: Sequence[Handle]) -> Sequence[Report]:
        return reports_about(handles, map(report, self.call("/jobs")))

    def cancel(self, handles: Sequence[Handle]) -> Sequence[BackendError | None]:
        wanted = {(handle.tag, handle.native_id) for handle in handles}
        ids = [r.native_id for r in self.find(handles) if (r.tag, r.native_id) in wanted]
        self.call("/kill", ids)
        return [None] * len(handles)

    def nodes(self) -> Sequence[Node]:
        return [Node(name=name, cpus=cpus) for name, cpus in self.call("/cluster")["nodes"].items()]

    def queues(self) -> Sequence[Queue]:
        return [Queue(name=name) for name in self.call("/cluster")["queues"]]

    def call(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(self.settings.url + path, data, self.settings.timeout) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            # Only a definite answer may be Rejected or Unavailable. All else stays unknown.
            kinds = {HTTPStatus.BAD_REQUEST: Rejected, HTTPStatus.SERVICE_UNAVAILABLE: Unavailable}
            raise kinds.get(HTTPStatus(error.code), BackendError)(error.read().decode()) from None
        except OSError as error:
            refused = isinstance(getattr(error, "reason", None), ConnectionRefusedError)
            raise (Unavailable if refused else BackendError)(str(error)) from None


def report(job: dict[str, Any]) -> Report:
    outcome = ENDED.get(job["state"])
    return Report(
        tag=tag_of(job["name"]),
        native_id=job["id"],
        phase=Phase.DONE if outcome else LIVE.get(job["state"]),
        outcome=outcome,
        hosts=(job["node"],) if "node" in job else (),
        usage=Usage(wall_time=job.get("elapsed")),
    )
