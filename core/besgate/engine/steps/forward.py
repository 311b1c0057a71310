"""The engine's steps for a backend that hands its jobs to another service.

Nothing here can take a claim at the far side. So a job that may or may not have arrived is sent
again only under the same tag, and only to a service that takes that for the same job.
"""

from typing import Any

import attrs
from lxml import etree

from besgate import jsdl
from besgate.backend import Forwarder, Rejected, Report
from besgate.engine.backend_state import BackendState
from besgate.engine.steps import outcome
from besgate.engine.steps.dispatch import Dispatcher
from besgate.engine.steps.outcome import Ending
from besgate.engine.steps.poll import Poller
from besgate.engine.steps.stage import with_credentials
from besgate.engine.transaction import Transaction, as_stored
from besgate.jobdir.orders import Order
from besgate.jsdl import Extensions
from besgate.model import BesgateError, Job, Outcome, Phase, codec
from besgate.model.job import DEPENDENCY_FIELDS, PATH_FIELDS
from besgate.model.patterns import with_number
from besgate.process.login import resources_of
from besgate.store import Description, JobRecord, SecretKey
from besgate.store.attempts import MAX_DOUBTS

_HANDLED_HERE = ("backend", "hold", "surroundings", "termination_time", *DEPENDENCY_FIELDS)


class ForwardingDispatcher(Dispatcher):
    def __init__(
        self, backend: BackendState, secret_key: SecretKey, extensions: Extensions
    ) -> None:
        super().__init__(backend, secret_key)
        self._extensions = extensions

    def _order(self, job: JobRecord, description: Description) -> Order:
        fields = {name: v for name, v in description.job.items() if name not in _HANDLED_HERE}
        try:
            far = _with_id(codec.load(fields, Job), job.parent or job.id)
            far = attrs.evolve(far, resources=resources_of(description.options))
            far = with_credentials(far, self._backend.store.jobs.sealed(job.id), self._secret_key)
        except BesgateError as error:
            raise Rejected(str(error)) from None
        document = jsdl.write_job(
            attrs.evolve(far, await_uploads=False, labels={}),  # which JSDL has no place for
            posix=far.resources.wall_time is not None,  # the only standard place for that
            extensions=self._extensions,
        )
        order, text = super()._order(job, description), etree.tostring(document, encoding="unicode")
        return order._replace(job=codec.dump(far, defaults=False), jsdl=text)


def _with_id(job: Job, public_id: int) -> Job:
    """Fill our id into the patterns: the far side has other ids, and one for each member."""

    def filled(place: str, text: str) -> str:
        return with_number(text, "id", public_id) if place in job.patterns else text

    environment = {n: filled(f"environment.{n}", text) for n, text in job.environment.items()}
    streams: dict[str, Any] = {
        name: filled(name, path) for name in PATH_FIELDS if (path := getattr(job, name))
    }
    return attrs.evolve(job, environment=environment, **streams)


class ForwardingPoller(Poller):
    def __init__(self, backend: BackendState, forwarder: Forwarder[Any]) -> None:
        super().__init__(backend)
        self._forwarder = forwarder

    def _observe(self, changes: Transaction, job: JobRecord, reports: list[Report]) -> None:
        arrived = (report for report in reports if report.phase is not Phase.SUBMITTING)
        report = next((r for r in arrived if job.native_id in (None, r.native_id)), None)
        if report is None:
            return self._miss(changes, job)
        self._gone_since.pop(job.id, None)
        if report.phase is None:
            changes.update(job, reason=report.reason or job.reason)
            return None
        if job.native_id is None:
            job = changes.update(job, native_id=report.native_id, phase=Phase.QUEUED, reason=None)
        job = changes.update(job, directory=as_stored(report.directory or job.directory))
        if report.phase is not Phase.DONE:
            changes.note_progress(job, report)
            return None
        usage, queue = codec.dump(report.usage), report.queue or job.queue
        job = changes.update(job, hosts=report.hosts, queue=queue, usage=usage)
        return changes.end_run(job, _ending(changes, job, report))

    def _miss(self, changes: Transaction, job: JobRecord) -> None:
        if job.native_id is None and not job.stop and self._is_idempotent():
            # One that keeps failing is sent less often, so that its owner's other jobs get by.
            if job.doubts < MAX_DOUBTS or self._overdue(job):
                changes.update(job, phase=Phase.READY)
        elif (job.native_id is None and job.stop) or self._overdue(job):
            fate = "no longer lists the job"
            if job.native_id is None:
                fate = f"does not list the job, and may or may not have got it ({job.reason})"
            lost = Ending(Outcome.LOST, f"the far side {fate}")
            changes.watch_for(job)
            changes.finish(job, outcome.stopped(job.stop) if job.stop else lost)

    def _is_idempotent(self) -> bool:
        inventory = self._backend.store.backends.inventory(self._backend.name)
        advertised = inventory.advertisement if inventory else None
        return bool(advertised and self._forwarder.is_idempotent(advertised))


def _ending(changes: Transaction, job: JobRecord, report: Report) -> Ending:
    ending = Ending(report.outcome or Outcome.FAILED, report.reason)
    if ending.outcome is Outcome.CANCELLED and (stop := outcome.stop_of(job)):
        ending = outcome.stopped(stop)
    seconds = report.usage and report.usage.wall_time
    has_run = report.exit_code is not None or ending.outcome is Outcome.SUCCEEDED
    return attrs.evolve(
        ending,
        exit_code=report.exit_code,
        started_at=job.started_at or (changes.now - (seconds or 0) if has_run else None),
        restarts=changes.config.max_reruns,  # the far side has made those that it deserves
    )
