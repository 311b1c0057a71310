"""The hooks."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from besgate.hookspecs import Context, JobExtension, Site, Submitter, Translation, hookimpl, reads
from besgate.model import Job, ServiceUnavailable, UnsupportedFeature
from besgate_ares import rest, soap
from besgate_ares.admission import LABEL, ReservationAdmission, ReservationExtension
from besgate_ares.operations import ReservationOperations
from besgate_ares.reconciler import Reconciler
from besgate_ares.records import ReservationRecords
from besgate_ares.settings import AresSettings

log = logging.getLogger(__name__)


class Ares:
    def __init__(self, settings: AresSettings) -> None:
        self._settings, self._reservations = settings, ReservationOperations(settings)
        self._extension = ReservationExtension()
        self._opened: ReservationAdmission | None = None

    def _admission(self) -> ReservationAdmission:
        """Not a property, as pluggy reads every attribute of a plugin."""
        if not self._opened:  # as in `besgate check`
            raise ServiceUnavailable("only a running service knows the job's reservation")
        return self._opened

    @hookimpl
    def besgate_job_extensions(self) -> list[JobExtension[Any]]:
        return [self._extension]

    @hookimpl
    def besgate_operations(self) -> list[object]:
        return [*rest.operations(self._reservations), soap.port(self._reservations)]

    @hookimpl
    def besgate_tasks(self, context: Context) -> list[Callable[[], Awaitable[None]]]:
        records = ReservationRecords(context)
        reconcilers = {
            backend: Reconciler(backend, calendar, records, context, self._settings)
            for backend, calendar in context.calendars.items()
            if calendar
        }
        for backend in {r.backend for r in records.by_id.values() if not r.state.is_over}:
            if backend not in reconcilers:
                log.warning("there are reservations on %r, which is not configured", backend)
        self._reservations.open(context, records, reconcilers)
        self._extension.records = records
        self._opened = ReservationAdmission(records, context, self._extension)
        return [reconciler.run for reconciler in reconcilers.values()]

    @hookimpl
    async def besgate_remove_user(self, is_theirs: Callable[[str], bool]) -> None:
        await self._reservations.cancel_all(is_theirs)

    @hookimpl
    @reads("labels", "resources", "backend", "user", all_with=("extensions",))
    def besgate_admit(self, job: Job, submitter: Submitter) -> Job | None:
        """Each job that names a reservation is judged anew, as that may have ended meanwhile."""
        if self._extension.name in job.extensions:
            return self._admission().admit(job, submitter)
        if LABEL in job.labels:
            message = f"the service sets {LABEL}; name a reservation in the extension of that name"
            raise UnsupportedFeature(message, ["labels"])
        if self._opened:
            self._opened.check_queue(job, submitter)
        return None

    @hookimpl
    @reads(all_with=("extensions",))
    def besgate_jsdl_filter(self, job: Job) -> Translation | None:
        return self._admission().translate(job) if self._extension.name in job.extensions else None


@hookimpl
def besgate_configure(site: Site) -> Ares:
    return Ares(site.settings(AresSettings))
