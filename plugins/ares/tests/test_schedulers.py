"""The service's records and the schedulers' own reservations stay in step."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import pytest

from besgate.model import ServiceUnavailable, UnsupportedFeature
from besgate_ares import Reservations
from support import eventually, sh

pytestmark = [pytest.mark.slurm, pytest.mark.sge]

each_backend = pytest.mark.parametrize("backend", ["slurm", "grid"])


def in_scheduler(service, backend):
    """The name, native id and start in UTC of each reservation that is to come."""
    if backend == "slurm":
        shown = service.slurm.run("env", "TZ=UTC0", "scontrol", "-o", "show", "reservations")
        found = re.findall(r"ReservationName=((\S+)) StartTime=(\S+)", shown)
        # Slurm lists one that has ended for a while longer.
        return [each for each in found if each[2] > datetime.now(UTC).isoformat()]
    shown = service.grid.run("env", "TZ=UTC0", "qrstat", "-xml", "-u", "*")
    found = re.findall(r"(?s)<id>(\d+)<.*?<name>(\w+)<.*?<start_time>(.*?)<", shown)
    return [(name, number, start) for number, name, start in found]


def entry(reservation):
    start = f"{reservation.start.astimezone(UTC):%Y-%m-%dT%H:%M:%S}"
    return reservation.id, reservation.native_id, start


def once(reservations, reservation, state):
    return eventually(
        lambda: (latest := reservations.get(reservation.id)).state == state and latest
    )


def submit(service, reservation, script="true"):
    job = sh(script, extensions={"reservation": {"id": reservation.id}})
    return service.client_for(service.tokens["ann"]).submit(job)


@pytest.mark.parametrize(("backend", "slots"), [("slurm", 32), ("grid", 16)])
def test_a_job_runs_inside_it_while_others_wait(service, ann, backend, slots):
    made = ann.create(duration="10m", slots=slots, backend=backend)
    assert (made.state, made.slots) == ("Active", slots)
    outsider = service.client.submit(sh("true", backend=backend))
    service.reach(outsider.id, "Queued")
    ended = service.client.wait(submit(service, made).id, 60)
    # `local` is free and comes first, and `grid` gets no job by routing alone.
    assert (ended.outcome, ended.backend) == ("succeeded", backend), ended.reason
    assert set(ended.hosts) <= set(made.hosts)
    assert ann.get(made.id).jobs == (ended.id,)
    assert service.client.get(outsider.id).substate == "Queued"
    service.client.cancel(outsider.id)
    with pytest.raises(UnsupportedFeature, match=f"{backend}' cannot make.* free for all"):
        ann.create(duration="5m", backend=backend)


@each_backend
def test_it_is_booked_for_the_right_hours_and_cancelled_with_its_jobs(
    service, ann, backend, tomorrow
):
    start = tomorrow.astimezone(timezone(timedelta(hours=5, minutes=45)))
    made = ann.create(start=start, duration="1h", backend=backend)
    assert (made.start, made.end) == (tomorrow, tomorrow + timedelta(hours=1))
    assert in_scheduler(service, backend) == [entry(made)]
    job = service.reach(submit(service, made).id, "Queued")
    assert ann.cancel(made.id).state == "Cancelled"
    assert service.client.wait(job.id, 60).outcome == "cancelled"
    eventually(lambda: not in_scheduler(service, backend))


@each_backend
def test_one_removed_behind_our_back(service, ann, backend, tomorrow):
    made, other = (ann.create(start=tomorrow, duration="1h", backend=backend) for _ in range(2))
    held = sh("true", hold=True, extensions={"reservation": {"id": made.id}})
    job = service.client_for(service.tokens["ann"]).submit(held)
    if backend == "slurm":
        service.slurm.run("scontrol", "delete", f"ReservationName={made.native_id}")
    else:
        service.grid.run("qrdel", made.native_id)
    assert "not through besgate" in once(ann, made, "Removed").reason
    assert service.client.wait(job.id, 60).outcome == "cancelled"
    with pytest.raises(UnsupportedFeature, match="is Removed, and takes no jobs"):
        submit(service, made)
    assert ann.get(other.id).state == "Booked"


def test_an_operators_change_shows_and_her_own_reservations_are_left_alone(service, ann, tomorrow):
    fields = "StartTime=now+2days", "Duration=10", "CoreCnt=1", "Users=root"
    service.slurm.run("scontrol", "create", "reservation", "ReservationName=bgrhers", *fields)
    made = ann.create(start=tomorrow, duration="1h", backend="slurm")
    service.slurm.run("scontrol", "update", f"ReservationName={made.id}", "Duration=120")
    eventually(lambda: ann.get(made.id).end == tomorrow + timedelta(hours=2))
    ann.cancel(made.id)
    assert [name for name, _, _ in in_scheduler(service, "slurm")] == ["bgrhers"]
    service.slurm.run("scontrol", "delete", "ReservationName=bgrhers")


def test_one_that_goes_a_moment_before_its_end_has_ended(service, reservations_of):
    made = reservations_of("gus").create(duration=25)
    assert made.backend == "grid"  # the first that he may reserve on
    service.grid.run("qrdel", made.native_id)
    assert once(reservations_of("gus"), made, "Ended").reason is None


def test_at_its_end_only_the_jobs_that_wait_are_cancelled(service, ann, gate):
    made = ann.create(duration="10m", backend="slurm")
    client = service.client_for(service.tokens["ann"])
    sweep = gate.job(
        first=": {i}", sweep={"i": "1..2"}, extensions={"reservation": {"id": made.id}}
    )
    client.submit(sweep)
    members = ann.get(made.id).jobs
    first = eventually(lambda: [i for i in members if client.get(i).substate == "Executing"])[0]
    (second,) = set(members) - {first}
    client.requeue(first)
    service.reach(first, "Requeued")
    service.reach(second, "Executing")
    eventually(lambda: service.slurm.run("squeue", "--noheader", "--states=pending"))
    service.slurm.run("scontrol", "update", f"ReservationName={made.id}", "EndTime=now+1")
    once(ann, made, "Ended")
    assert client.wait(first, 60).outcome == "cancelled"
    cancels = service.audit("cancel", reason=f"reservation {made.id} is Ended")
    assert [each["jobs"] for each in cancels] == [[first]]
    gate.open()
    client.wait(second, 60)


@each_backend
def test_a_queue_that_does_not_exist(ann, backend):
    with pytest.raises(UnsupportedFeature, match=r"Invalid partition|unknown queue"):
        ann.create(duration="1h", backend=backend, queue="absent")


def test_an_outage_is_not_a_removal(service, ann, tomorrow):
    before = ann.create(start=tomorrow, duration="1h", backend="slurm")
    down = "echo 'Unable to contact slurm controller (connect failure)' >&2; exit 1"
    service.wrappers.wrap("scontrol", down)
    try:
        during = ann.create(start=tomorrow, duration="1h", backend="slurm")
        assert (during.state, "connect failure" in during.reason) == ("Requested", True)
        assert ann.get(before.id).state == "Booked"
        assert ann.cancel(before.id).state == "Cancelling"
    finally:
        service.wrappers.restore("scontrol")
    once(ann, before, "Cancelled")
    assert [entry(once(ann, during, "Booked"))] == in_scheduler(service, "slurm")


def test_creation_is_exactly_once_across_a_crash(service, ann, tomorrow):
    """Slurm has made its one when the service dies. Grid Engine gets the call only long after."""
    wrappers = service.wrappers
    hang = "touch {}.hangs; until [ -e released ]; do sleep 0.1; done; exit 1"
    wrappers.wrap("scontrol", f"[ $1 = create ] || {{ real; exit; }}; real; {hang.format('slurm')}")
    wrappers.wrap("qrsub", f"printf '%s\\n' \"$@\" >late; {hang.format('grid')}")
    requests = [
        {"start": tomorrow, "duration": "1h", "backend": backend, "key": f"crash on {backend}"}
        for backend in ("slurm", "grid")
    ]
    impatient = Reservations(service.client_for(service.tokens["ann"], patience=0))
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(impatient.create, **request) for request in requests]
        eventually(lambda: len(list(wrappers.directory.glob("*.hangs"))) == 2)
        service.kill()
        assert all(isinstance(call.exception(), ServiceUnavailable) for call in calls)
    (wrappers.directory / "released").touch()
    wrappers.restore("scontrol")
    wrappers.restore("qrsub")

    service.start()
    eventually(lambda: [r.state for r in ann.list() if not r.state.is_over] == ["Booked"] * 2)
    late = (wrappers.directory / "late").read_text().splitlines()
    assert "granted" in service.grid.run("env", "TZ=UTC0", "qrsub", *late)
    for request in requests:
        made = ann.create(**request)
        eventually(lambda made=made: in_scheduler(service, made.backend) == [entry(made)])
