"""A reservation that is a queue, as on PBS, where all jobs run as one account."""

from types import SimpleNamespace

import pytest

from besgate import Job, Resources
from besgate.hookspecs import Submitter
from besgate.model import NotAuthorized
from besgate_ares.plugin import Ares
from besgate_ares.records import ReservationRecord
from besgate_ares.settings import AresSettings

ANNS = ReservationRecord(
    id="r1",
    key=None,
    fingerprint="",
    owner="ann",
    name=None,
    users=["ann"],
    backend="pbs",
    queue="R12",
    start=0,
    end=2**40,
    slots=1,
    state="Booked",
    options={"q": "R12"},
)


def admit(user, queue):
    records = {ANNS.id: ANNS.stored()}
    context = SimpleNamespace(records=lambda: records, calendars={}, sole_account="shared")
    (plugin := Ares(AresSettings())).besgate_tasks(context)
    job = Job("true", backend="pbs", resources=Resources(queue=queue))
    return plugin.besgate_admit(job, Submitter(user, user, "shared"))


@pytest.mark.parametrize("queue", ["R12", "R12@head"])
def test_only_its_users_can_name_its_queue(queue):
    assert (admit("ann", queue), admit("ben", "workq"), admit("ben", None)) == (None, None, None)
    with pytest.raises(NotAuthorized, match="ben is not among the users of reservation r1"):
        admit("ben", queue)
