"""Slots, order and fairness, on the local backend."""

import math

import pytest

from besgate import Client, Resources
from besgate.model import UnsupportedFeature
from besgate.store import NewJob
from besgate.store.records import NEW_ID
from support import Gate, lines, sh
from support.fixtures import LOCAL


@pytest.fixture
def with_slots(start_service):
    return lambda slots: start_service({"backends.local": LOCAL | {"slots": slots}})


def note(word, path, **fields):
    return sh('echo $1 >>"$2"', word, path, **fields)


def test_jobs_run_in_order_within_the_slots(with_slots, gate, tmp_path):
    client, order = with_slots(1).client, tmp_path / "order"
    client.submit(gate.job())
    waiting = [client.submit(note(number, order)) for number in range(20)]
    gate.wait_for_start()
    assert {(job.state, job.native_id) for job in map(client.get, (j.id for j in waiting))} == {
        ("Pending", None)
    }
    gate.open()
    client.wait(waiting[-1].id, 60)
    assert lines(order) == [str(number) for number in range(20)]


def test_nothing_overtakes_a_wide_job(with_slots, gate, tmp_path):
    client, order = with_slots(2).client, tmp_path / "order"
    client.submit(gate.job(f"echo first >>'{order}'"))
    client.submit(note("wide", order, resources=Resources(exclusive=True)))
    narrow = client.submit(note("narrow", order))
    gate.wait_for_start()
    gate.open()
    client.wait(narrow.id, 60)
    assert lines(order) == ["first", "wide", "narrow"]


def test_a_free_slot_goes_to_the_user_who_has_least(with_slots, gate, tmp_path):
    service, other_gate = with_slots(2), Gate(tmp_path, "other")
    greedy, modest = service.client, Client(service.url, service.add_user("modest"))
    greedy.submit(other_gate.job())
    backlog = [greedy.submit(gate.job()) for _ in range(5)]
    gate.wait_for_start()
    late = modest.submit(sh("true"))
    other_gate.open()
    assert modest.wait(late.id, 60).outcome == "succeeded"
    assert greedy.get(backlog[-1].id).state == "Pending"


def test_a_waiting_job_is_cancelled_without_ever_running(with_slots, gate, tmp_path):
    service = with_slots(1)
    service.client.submit(gate.job())
    waiting = service.client.submit(note("ran", tmp_path / "ran"))
    service.client.cancel(waiting.id)
    assert service.client.wait(waiting.id, 60).attempts == 0
    gate.open()
    service.run(sh("true"))
    assert service.history(waiting.id) == [("Pending", None), ("Cancelled", None)]
    assert not (tmp_path / "ran").exists()


def test_named_backends_have_their_own_slots(start_service, gate):
    one = LOCAL | {"driver": "local", "slots": 1}
    service = start_service({"backends.a": one, "backends.b": one})
    assert service.client.submit(gate.job()).backend == "a"
    assert service.run(sh("true", backend="b")).backend == "b"
    with pytest.raises(UnsupportedFeature, match="no backend 'c'"):
        service.client.submit(sh("true", backend="c"))


@pytest.mark.parametrize(
    "wanted",
    [
        {"queue": "short"},
        {"qos": "high", "constraint": "fast", "gpus_per_node": 1},
        {"nodes": 2},
        {"cpus": 9},
        {"memory": 2**50},
        {"disk": 2**52},
        {"hosts": ["elsewhere"]},
        {"operating_system": "WINNT"},
        {"architecture": "sparc"},
    ],
    ids=",".join,
)
def test_what_one_machine_cannot_honour_is_refused_by_name(service, wanted):
    with pytest.raises(UnsupportedFeature) as refusal:
        service.client.submit(sh("true", resources=Resources(**wanted)))
    assert set(refusal.value.names) == set(wanted)
    assert all(name in str(refusal.value) for name in wanted)


def test_50000_waiting_jobs_do_not_come_before_anothers_first(with_slots, gate):
    service = with_slots(1)
    running = service.client.submit(gate.job())
    gate.wait_for_start()
    with service.store() as store:
        like = store.jobs.get([running.id])[running.id]
        (description,) = store.jobs.descriptions([running.id]).values()

        def record(number):
            fresh = {
                "phase": "ready",
                "state": "Pending",
                "tag": None,
                "native_id": None,
                "started_at": None,
            }
            return like.changed(id=0, home=f"{like.home}-{number}", idempotency_key=None, **fresh)

        new = NewJob(record=record(NEW_ID), description=description)
        backlog = store.jobs.add([new] * 50_000)
    first = Client(service.url, service.add_user("newcomer")).submit(sh("true"))
    gate.open()
    try:
        ended = service.client.wait(first.id, 60)
    finally:
        service.stop()  # rather than cancel them all
    with service.store() as store:
        others = store.jobs.get([job.id for job in backlog[:100]]).values()
    assert [
        job.id for job in others if (job.started_at or math.inf) < ended.started_at.timestamp()
    ] == []
