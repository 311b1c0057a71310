"""What takes long stays off the event loop, and what is short stays on it."""

import json
import threading

import pytest

from besgate.fronts import serving
from besgate.hookspecs import Reply
from besgate.http import routing
from besgate.http.connections import Peer
from besgate.model import Job, codec
from besgate.service.access.authorize import Turns
from besgate.service.event_feed import FEW
from besgate.store import JobRecord

HELD = {"executable": "true", "hold": True}


def watch(monkeypatch, owner, name):
    """For each call, whether it was made on the event loop's thread."""
    on_loop, real = [], getattr(owner, name)

    def noted(*arguments):
        on_loop.append(threading.current_thread() is threading.main_thread())
        return real(*arguments)

    monkeypatch.setattr(owner, name, noted)
    return on_loop


@pytest.mark.parametrize("padding", [0, 100_000])
@pytest.mark.parametrize(("path", "body"), [("jobs", HELD), ("bulk/jobs", {"jobs": [HELD]})])
def test_a_long_body_is_parsed_on_a_thread(front, monkeypatch, path, body, padding):
    token, on_loop = front.add_user("ann"), watch(monkeypatch, codec, "parse_json")
    content = json.dumps(body).encode() + b" " * padding
    assert front.request("POST", f"/api/v1/{path}", token, content)[0] in (200, 201)
    assert on_loop == [not padding]


@pytest.mark.parametrize("count", [2, FEW + 1])
def test_many_jobs_are_read_and_encoded_on_a_thread(front, monkeypatch, count):
    token, encoded = front.add_user("ann"), watch(monkeypatch, serving, "_as_json")
    body = json.dumps({"jobs": [HELD] * count}).encode()
    _, reply = front.request("POST", "/api/v1/bulk/jobs", token, body)
    shown = watch(monkeypatch, JobRecord, "info")
    assert len(front.session(token).find([each["id"] for each in reply["results"]])) == count
    assert {*encoded, *shown} == {count <= FEW}


def test_many_events_come_in_short_batches_that_can_each_be_resumed(front):
    session = front.session(front.add_user("ann"))
    ids = [each.id for each in session.submit_all([Job("true", hold=True)] * (2 * FEW + 1))]

    async def collect(batches):
        return [(events, after) async for events, after in batches if events]

    batches = front.run(collect(session.watch(*ids, timeout=0)))
    assert [len(events) for events, _ in batches] == [FEW, FEW, 1]
    rest = front.run(collect(session.watch(*ids, after=batches[0][1], timeout=0)))
    assert [event.job for events, _ in rest for event in events] == ids[FEW:]


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [(b'{"ids": [%b1]}' % (b"[]," * 500_000), 413, "500,000"), (b'{"ids": [0]}', 400, "from 1 to")],
    ids=["lists", "id"],
)
def test_a_selection_is_refused_as_it_is_parsed(front, body, status, said):
    refusal = front.request("POST", "/api/v1/bulk/cancel", front.add_user("ann"), body)
    assert (refusal[0], said in refusal[1]["detail"]) == (status, True)


def test_a_stream_stops_once_its_client_has_left(front):
    peer, made = Peer(address="127.0.0.1"), []

    async def pieces():
        for number in range(10):
            made.append(number)
            yield b"piece"

    async def handler(_):
        return Reply(pieces())

    async def send(message):
        peer.closed = "body" in message

    router = routing.Router(front.service, {"/long": {"GET": handler}}, None)
    scope = {"method": "GET", "path": "/long", "query_string": b"", "headers": []}
    front.run(router(scope | {"state": {"peer": peer}}, None, send))
    assert made == [0, 1]


def test_soap_takes_the_callers_turns_only_once_it_knows_them(front, monkeypatch):
    taken, real = [], Turns.in_thread

    def noted(turns, user, work):
        taken.append((turns is front.service.turns, user))
        return real(turns, user, work)

    monkeypatch.setattr(Turns, "in_thread", noted)
    body = (
        b'<Envelope xmlns="http://schemas.xmlsoap.org/soap/envelope/"><Body>%b<GetActivityStatuses'
        b' xmlns="http://schemas.ggf.org/bes/2006/08/bes-factory"/></Body></Envelope>'
    ) % (b" " * 100_000)
    assert front.request("POST", "/bes", front.add_user("ann"), body)[0] == 200
    assert list(dict.fromkeys(taken)) == [(False, "127.0.0.1"), (True, "ann")]
