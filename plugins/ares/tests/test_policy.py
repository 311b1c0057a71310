"""Who may reserve what, and who may see, use and cancel a reservation."""

from datetime import timedelta

import pytest

from besgate import Resources
from besgate.model import InvalidRequest as Invalid
from besgate.model import KeyConflict, NotAuthorized, Role, UnknownJob, UnsupportedFeature
from besgate_ares import Reservations
from support import eventually, sh

pytestmark = [pytest.mark.slurm, pytest.mark.sge]

HOUR = timedelta(hours=1)


def job_in(reservation, **fields):
    return sh("true", extensions={"reservation": {"id": reservation.id}}, **fields)


def test_who_may_reserve(service, reservations_of, tomorrow):
    with pytest.raises(NotAuthorized, match="no rule of this site lets cy reserve"):
        reservations_of("cy").create(duration="1h")
    with pytest.raises(NotAuthorized, match="on backend 'grid'"):
        reservations_of("student-1").create(duration="1h", backend="grid")
    observer = service.client_for(service.add_user("watcher", Role.OBSERVER))
    with pytest.raises(NotAuthorized):
        Reservations(observer).create(duration="1h")
    made = Reservations(service.client).create(start=tomorrow, duration="1h")
    assert Reservations(observer).get(made.id).owner == "admin"
    assert service.audit("reserve", user="admin", id=made.id)


def test_how_much_how_long_and_how_far_ahead(reservations_of, tomorrow):
    def create(hours=0, duration="2h", slots=1):
        start = tomorrow + hours * HOUR
        return reservations_of("student-1").create(start=start, duration=duration, slots=slots)

    def refused(words, **request):
        with pytest.raises(UnsupportedFeature, match=words):
            create(**request)

    refused("4 slots at a time, and ask for 5", slots=5)
    refused("for 2:00:00, not 2:00:01", duration=7201)
    refused("7 days ahead", hours=7 * 24)
    first = create(slots=3)
    refused("beside the 3 that you have then", hours=-1, slots=2)
    create(hours=2, slots=4)
    refused("may hold 2 reservations", hours=10)
    reservations_of("student-1").cancel(first.id)
    assert create(hours=10).state == "Booked"


def test_the_window(ann, tomorrow):
    for words, start, end in [
        ("reversed", tomorrow, tomorrow - HOUR),
        ("the window is in the past", tomorrow - 50 * HOUR, tomorrow - 49 * HOUR),
        ("starts in the past", tomorrow - 50 * HOUR, tomorrow),
        ("start has no time zone", tomorrow.replace(tzinfo=None), tomorrow + HOUR),
        ("needs an end or a duration", tomorrow, None),
    ]:
        with pytest.raises(Invalid, match=words):
            ann.create(start=start, end=end)


def test_other_backends_refuse_by_name(ann):
    with pytest.raises(UnsupportedFeature, match="backend 'local' has no advance reservations"):
        ann.create(duration="1h", backend="local")
    with pytest.raises(UnsupportedFeature, match="there is no backend 'other'"):
        ann.create(duration="1h", backend="other")


def test_a_key_belongs_to_one_request_of_one_user(ann, reservations_of, tomorrow):
    request = {"start": tomorrow, "duration": "1h", "key": "k"}
    made = ann.create(**request)
    assert ann.create(**request).id == made.id
    assert reservations_of("ben").create(**request).id != made.id
    with pytest.raises(KeyConflict, match=made.id):
        ann.create(**request, slots=2)


def test_only_its_users_may_use_it_and_only_its_owner_cancel_it(
    service, ann, reservations_of, tomorrow
):
    made = ann.create(start=tomorrow, duration="1h", users=["ben"])
    clients = {name: service.client_for(token) for name, token in service.tokens.items()}
    for name in ("ann", "cy"):
        with pytest.raises(NotAuthorized, match=f"{name} is not among the users"):
            clients[name].submit(job_in(made))
    with pytest.raises(UnsupportedFeature, match="the service sets"):
        clients["cy"].submit(sh("true", labels={"ares.reservation": made.id}))
    job = clients["ben"].submit(job_in(made))
    assert reservations_of("ben").get(made.id).jobs == (job.id,)
    with pytest.raises(NotAuthorized, match="ann's to cancel"):
        reservations_of("ben").cancel(made.id)
    with pytest.raises(UnknownJob):
        reservations_of("cy").get(made.id)
    assert not reservations_of("cy").list()


def test_a_job_that_could_never_run_in_it_is_refused(service, ann, tomorrow):
    made = ann.create(start=tomorrow, duration="1h", slots=2)
    client = service.client_for(service.tokens["ann"])
    for words, fields in {
        "has 2 slots, and the job needs 3": {"resources": Resources(cpus_per_task=3)},
        "lasts 3600 s": {"resources": Resources(wall_time=3601)},
        "is in the queue 'batch'": {"resources": Resources(queue="other")},
        "is on backend 'slurm'": {"backend": "grid"},
    }.items():
        with pytest.raises(UnsupportedFeature, match=words):
            client.submit(job_in(made, **fields))
    with pytest.raises(UnsupportedFeature, match="there is no reservation 'none'"):
        client.submit(sh("true", extensions={"reservation": {"id": "none"}}))


def test_the_reservations_of_a_person_who_is_removed_are_cancelled(service, ann, tomorrow):
    leaver = Reservations(service.client_for(service.add_user("student-leaver")))
    kept = ann.create(start=tomorrow, duration="1h", users=["ann", "student-leaver"])
    made = leaver.create(start=tomorrow + 2 * HOUR, duration="1h")
    where = "--config", service.config, "--state", service.state
    assert service.cli("user", "offboard", "student-leaver", "--yes", *where).returncode == 0
    eventually(lambda: Reservations(service.client).get(made.id).state == "Cancelled")
    assert ann.get(kept.id).state == kept.state
