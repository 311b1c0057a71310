"""How a job names a reservation, and is put in it."""

import time
from collections.abc import Collection, Iterator, Sequence

import attrs
from attrs import frozen
from lxml import etree

from besgate.hookspecs import (
    Context,
    Element,
    JobExtension,
    Submitter,
    Translation,
    invalid_element,
)
from besgate.model import HasLabel, Job, NotAuthorized, UnsupportedFeature
from besgate_ares.ardl import ARES
from besgate_ares.records import ReservationRecord, ReservationRecords
from besgate_ares.values import ReservationState

LABEL = "ares.reservation"
"""Every job in a reservation has it, which is how they are found."""

_TAG = f"{{{ARES}}}ReservationId"


def in_reservation(reservation_id: str) -> HasLabel:
    return HasLabel(LABEL, reservation_id)


def is_listed(
    record: ReservationRecord, user: str, accounts: Collection[str | None], site: Context
) -> bool:
    """Whether the user may run jobs in it. Where all share one account, their names decide."""
    if site.sole_account and user in record.users:
        return True
    return any(account in record.users for account in accounts)


@frozen(kw_only=True)
class ReservationId:
    id: str


class ReservationExtension(JobExtension[ReservationId]):
    name = "reservation"
    value_class = ReservationId
    tags = frozenset([_TAG])
    records: ReservationRecords | None = None
    """Once the service runs."""

    def backend(self, value: ReservationId) -> str | None:
        record = self.records.by_id.get(value.id) if self.records else None
        return record.backend if record else None

    def read(self, elements: Sequence[Element], job: Job) -> Job:
        element, *others = elements
        if others:
            raise invalid_element(others[0], "is given twice; a job runs in one reservation")
        if len(element) or not (text := (element.text or "").strip()):
            raise invalid_element(element, "needs a reservation's id as its text")
        return self.attach(job, ReservationId(id=text))

    def write(self, value: ReservationId) -> Iterator[Element]:
        element = etree.Element(_TAG, nsmap={"ares": ARES})
        element.text = value.id
        yield element


def _refusal(problem: str, *fields: str) -> UnsupportedFeature:
    return UnsupportedFeature(problem, fields or ["extensions"])


@frozen
class ReservationAdmission:
    """Admits the jobs that name a reservation. It only reads records, so any thread may ask."""

    _records: ReservationRecords
    _context: Context
    _extension: ReservationExtension

    def admit(self, job: Job, submitter: Submitter) -> Job:
        record = self._named_by(job)
        self._require_listed(record, job, submitter)
        state = record.state_at(time.time())
        if state not in (ReservationState.BOOKED, ReservationState.ACTIVE):
            cause = f": {record.reason}" if record.reason else ""
            raise _refusal(f"reservation {record.id} is {state}, and takes no jobs{cause}")
        if job.backend not in (None, record.backend):
            raise _refusal(f"reservation {record.id} is on backend {record.backend!r}", "backend")
        _check_fit(job, record)
        return job.changed(
            backend=record.backend,
            resources=attrs.evolve(job.resources, queue=self._queue(job, record)),
            labels={**job.labels, LABEL: record.id},
        )

    def check_queue(self, job: Job, submitter: Submitter) -> None:
        """On PBS a reservation is a queue, which a job can name without naming the reservation."""
        queue = (job.resources.queue or "").partition("@")[0]
        for record in self._records.on(job.backend or "") if queue else ():
            if record.options.get("q") == queue and not record.state.is_over:
                self._require_listed(record, job, submitter)

    def _require_listed(self, record: ReservationRecord, job: Job, submitter: Submitter) -> None:
        account = job.user or submitter.account
        if not is_listed(record, submitter.owner, [account], self._context):
            who = submitter.owner if self._context.sole_account else f"the account {account}"
            raise NotAuthorized(f"{who} is not among the users of reservation {record.id}")

    def _queue(self, job: Job, record: ReservationRecord) -> str | None:
        """It is set here, so that the site's other rules see the one that the job will be in."""
        calendar = self._context.calendars.get(record.backend)
        open_choices = None, calendar and calendar.default_queue, record.queue
        if record.queue and job.resources.queue not in open_choices:
            raise _refusal(f"reservation {record.id} is in the queue {record.queue!r}", "queue")
        return record.queue or job.resources.queue

    def translate(self, job: Job) -> Translation:
        record = self._named_by(job)
        for native in job.native.values():
            if clashes := sorted(record.options.keys() & native.keys()):
                raise _refusal(f"{clashes[0]!r} is set by the job's reservation", "native")
        return Translation(options=record.options)

    def _named_by(self, job: Job) -> ReservationRecord:
        wanted = self._extension.value(job).id
        if record := self._records.by_id.get(wanted):
            return record
        raise _refusal(f"there is no reservation {wanted!r:.80}; it may have expired")


def _check_fit(job: Job, record: ReservationRecord) -> None:
    """Slurm would take such a job, and then keep it waiting, or cut it short."""
    wanted, seconds = job.resources, round(record.end - record.start)
    if wanted.total_cpus > record.slots:
        problem = f"has {record.slots} slots, and the job needs {wanted.total_cpus}"
        raise _refusal(f"reservation {record.id} {problem}", "cpus")
    if (wanted.wall_time or 0) > seconds:
        problem = f"lasts {seconds} s, and the job asks for {wanted.wall_time} s"
        raise _refusal(f"reservation {record.id} {problem}", "wall_time")
