"""What one user can take, and what a slow or silent client can hold."""

import base64
import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import psutil
import pytest

from besgate.model import OverLimit
from besgate.service.access import authorize
from support import eventually, sh
from support.service import http, install_plugin, serving
from support.soap import Soap, jsdl

PLUGIN = """
import asyncio

class Passwords(Authenticator):
    name, checks_passwords = "list", True
    async def authenticate(self, credential):
        await asyncio.sleep(0.1)
        return Identity(credential.user) if credential.secret == "right" else None

@hookimpl
def besgate_authenticators():
    return [Passwords()]
"""
FAILURES = 3


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    tables = {
        "server": {"client_timeout": 1, "authenticators": ["list", "token"]},
        "limits": {
            "requests_per_second": 3,
            "connections": 10,
            "unfinished_jobs": 4,
            "failed_logins_per_minute": FAILURES,
        },
        "plugins.map.rules": [
            {"identity": "list:*", "role": "observer"},
            {"identity": "portal", "portal": True},
        ],
    }
    with serving(root, tables, install_plugin(root, PLUGIN)) as service:
        yield service


def connect(service, source="127.0.0.1"):
    return contextlib.closing(HTTPConnection("127.0.0.1", service.port, 60, (source, 0)))


def get(link, token, path="/api/v1/me"):
    link.request(
        "GET", path, headers={"Authorization": token if " " in token else f"Bearer {token}"}
    )
    reply = link.getresponse()
    reply.text = reply.read().decode()
    return reply


def test_a_rate_allows_a_burst_and_then_a_steady_flow(monkeypatch):
    rate, now = authorize.Rate(4, 8), 100.0
    monkeypatch.setattr(authorize.time, "monotonic", lambda: now)
    for _ in range(4):
        rate.take("a", "")
    assert (rate.wait("a"), rate.wait("b")) == (2, 0)
    now += 2
    rate.take("a", "")
    assert rate.wait("a") == 2


def test_request_rate(service):
    hasty, calm = service.add_user("hasty"), service.add_user("calm")
    with connect(service) as link:
        refused = eventually(lambda: (reply := get(link, hasty)).status != 200 and reply, pause=0)
        assert (refused.status, refused.getheader("retry-after")) == (429, "1")
        assert "3 requests a second" in refused.text
        assert get(link, calm).status == 200
    client = service.client_for(hasty)
    assert {client.whoami().name for _ in range(3)} == {"hasty"}  # it waits as it is told


def test_unfinished_jobs(service, gate):
    token = service.add_user("portal")
    busy, other = (service.client_for(token, on_behalf_of=name) for name in ("busy", "other"))
    first = busy.submit(gate.job(), key="first")

    def submit(_):
        with contextlib.suppress(OverLimit):
            return busy.submit(gate.job())

    with ThreadPoolExecutor(8) as pool:
        assert len(list(filter(None, pool.map(submit, range(8))))) == 3
    with pytest.raises(
        OverLimit, match="busy via portal would have over 4 unfinished jobs"
    ) as refusal:
        busy.submit(gate.job())
    assert refusal.value.retry_after == 60
    assert busy.submit(gate.job(), key="first").id == first.id
    soap, header = Soap(service, "portal", token), {"Besgate-On-Behalf-Of": "busy"}
    document = f"<bes:ActivityDocument>{jsdl()}</bes:ActivityDocument>"
    body = f"<bes:CreateActivity>{document}</bes:CreateActivity>"
    reply = http("POST", soap.url, data=soap.envelope(body), headers=header)
    assert (reply.headers["retry-after"], "4 unfinished jobs" in reply.text) == ("60", True)
    other.submit(sh("true"))
    busy.cancel(first.id)
    busy.wait(first.id, 60)
    busy.submit(sh("true"))


def test_connections(service, gate):
    token, other = service.add_user("many"), service.add_user("few")
    job = service.client_for(token).submit(gate.job())
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(connect(service)) for _ in range(10)]
        for link in links:  # they wait, so that none is idle
            link.request(
                "GET",
                f"/api/v1/jobs/{job.id}?wait=60",
                headers={"Authorization": f"Bearer {token}"},
            )
        with connect(service) as extra:
            refused = get(extra, token)
            assert (refused.status, refused.getheader("retry-after")) == (429, "1")
            assert "10 connections" in refused.text
            assert get(extra, other).status == 200
    assert service.client_for(token).whoami().name == "many"


def basic(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def test_guessing_passwords_is_slowed_even_in_parallel_or_from_many_addresses(service):
    def guess(number):
        with connect(service, f"127.0.1.{number}") as link:
            return get(link, basic("ann", number)).status

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(guess, range(1, 9))) == [401] * FAILURES + [429] * 5
    with connect(service, "127.0.2.1") as link:
        refused = get(link, basic("ann", "right"))
        assert (refused.status, int(refused.getheader("retry-after")) > 1) == (429, True)
        assert get(link, basic("ben", "right")).status == 200
        tries = [get(link, basic(f"user{number}", "x")).status for number in range(FAILURES + 1)]
        assert tries == [401] * FAILURES + [429]
        assert get(link, basic("admin", service.token)).status == 200


def test_guesses_at_many_names_at_once_count_for_their_address(service):
    def guess(number):
        with connect(service, "127.0.4.1") as link:
            return get(link, basic(f"name{number}", "x")).status

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(guess, range(8))) == [401] * FAILURES + [429] * 5


def test_a_client_that_hangs_up_while_it_logs_in_is_not_counted_for_ever(service):
    headers = {"Authorization": basic("hasty", "right")}
    for _ in range(12):
        with connect(service, "127.0.5.1") as link:
            link.request("GET", "/api/v1/me", headers=headers)
    with connect(service, "127.0.5.1") as link:
        eventually(lambda: get(link, headers["Authorization"]).status == 200, 20, pause=0.5)


def test_failed_tokens_are_slowed_and_never_hold_up_a_valid_one(service):
    with connect(service, "127.0.3.1") as link:
        assert [get(link, "guess").status for _ in range(FAILURES + 1)] == [401] * FAILURES + [429]
        assert get(link, service.token).status == 200
    assert len(service.audit("failed login", address="127.0.3.1")) == FAILURES


def until_closed(link):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := link.recv(1 << 20):
            received += chunk
    return received


def test_silent_slow_and_idle_clients_are_let_go(service):
    sent = {
        b"": b"",
        b"GET /healthz HTTP/1.1\r\nHost: x": b"",
        b"POST /bes HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n<": b"stopped before its end",
        b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n": b"200 OK",
        b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\nGET /he": b"200 OK",
    }
    links = {start: socket.create_connection(("127.0.0.1", service.port), 30) for start in sent}
    for start, link in links.items():
        link.sendall(start)
    for start, link in links.items():
        with link:
            assert sent[start] in until_closed(link)


@pytest.mark.parametrize("piece", [b"x", b"x" * 30_000], ids=["a trickle", "a flood"])
def test_a_head_that_never_ends_is_cut_off(service, piece):
    with socket.create_connection(("127.0.0.1", service.port), 30) as link:
        link.sendall(b"GET /healthz HTTP/1.1\r\nX: ")
        with pytest.raises(ConnectionError):
            eventually(lambda: link.sendall(piece), 30)


def test_a_client_that_stops_reading_is_let_go(service):
    job = service.run(sh("head -c 30000000 /dev/zero"))
    with connect(service) as link:
        link.request(
            "GET",
            f"/api/v1/jobs/{job.id}/output/stdout",
            headers={"Authorization": f"Bearer {service.token}"},
        )
        reply, port = link.getresponse(), link.sock.getsockname()[1]
        front = psutil.Process(service.process.pid)
        eventually(lambda: all(c.raddr[1:] != (port,) for c in front.net_connections()))
        assert reply.status == 200


def test_a_crowd_of_strangers_does_not_keep_a_user_out(start_service):
    service = start_service({"server.client_timeout": 600})
    with contextlib.ExitStack() as stack:
        known, early = (stack.enter_context(connect(service, f"127.0.0.{n}")) for n in (1, 2))
        assert get(known, service.token).status == 200
        early.connect()
        crowd = [
            stack.enter_context(socket.create_connection(("127.0.0.1", service.port), 30))
            for _ in range(600)
        ]
        assert until_closed(crowd[0]) == b""
        assert [get(link, service.token).status for link in (known, early)] == [200, 200]
