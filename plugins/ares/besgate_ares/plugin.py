"""The hooks."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from besgate.hookspecs import Context, JobExtension, Site, Submitter, Translation, hookimpl
from besgate.model import Job, ServiceUnavailable, UnsupportedFeature
from besgate_ares import rest, soap
from besgate_ares.admission import LABEL, Door, ReservationExtension
from besgate_ares.operations import Desk
from besgate_ares.reconciler import Keeper
from besgate_ares.records import Book
from besgate_ares.settings import Settings

log = logging.getLogger(__name__)


class Ares:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._desk = settings, Desk(settings)
        self._extension = ReservationExtension()
        self._opened: Door | None = None

    def _door(self) -> Door:
        """Not a property, as pluggy reads every attribute of a plugin."""
        if not self._opened:  # as in `besgate check`
            raise ServiceUnavailable("only a running service knows the job's reservation")
        return self._opened

    @hookimpl
    def besgate_job_extensions(self) -> list[JobExtension[Any]]:
        return [self._extension]

    @hookimpl
    def besgate_operations(self) -> list[object]:
        return [*rest.operations(self._desk), soap.port(self._desk)]

    @hookimpl
    def besgate_tasks(self, context: Context) -> list[Callable[[], Awaitable[None]]]:
        book = Book(context)
        keepers = {
            backend: Keeper(backend, calendar, book, context, self._settings)
            for backend, calendar in context.calendars.items()
            if calendar
        }
        for backend in {r.backend for r in book.records.values() if not r.state.is_over}:
            if backend not in keepers:
                log.warning("there are reservations on %r, which is not configured", backend)
        self._desk.open(context, book, keepers)
        self._extension.book = book
        self._opened = Door(book, context, self._extension)
        return [keeper.run for keeper in keepers.values()]

    @hookimpl
    async def besgate_remove_user(self, is_theirs: Callable[[str], bool]) -> None:
        await self._desk.cancel_all(is_theirs)

    @hookimpl
    def besgate_admit(self, job: Job, submitter: Submitter) -> Job | None:
        if self._extension.name in job.extensions:
            return self._door().admit(job, submitter)
        if LABEL in job.labels:
            message = f"the service sets {LABEL}; name a reservation in the extension of that name"
            raise UnsupportedFeature(message, ["labels"])
        if self._opened:
            self._opened.check_queue(job, submitter)
        return None

    @hookimpl
    def besgate_jsdl_filter(self, job: Job) -> Translation | None:
        return self._door().translate(job) if self._extension.name in job.extensions else None


@hookimpl
def besgate_configure(site: Site) -> Ares:
    return Ares(site.settings(Settings))
