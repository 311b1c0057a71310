"""The event stream, and what follows it."""

import contextlib
import itertools
import json
import os
import pty
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from besgate.model import InvalidRequest
from support import sh
from support.service import BESGATE


def messages(response):
    blocks = (block.splitlines() for block in response.text.split("\n\n") if block)
    return [dict(line.split(":", 1) for line in block) for block in blocks]


def test_the_stream_is_the_history_and_resumes_from_a_cursor(service):
    job = service.run(sh("exit 3"))
    history = service.client.events(job.id)
    assert tuple(service.client.watch(job.id)) == history
    assert (history[-1].outcome, history[-1].exit_code) == ("exit_nonzero", 3)

    cursor = {"Last-Event-ID": str(history[-2].number)}
    reply = service.http("GET", f"/api/v1/events?jobs={job.id}&after=0", headers=cursor)
    assert reply.headers["content-type"].startswith("text/event-stream")
    (last,) = (message for message in messages(reply) if message.get("data"))
    assert int(last["id"]) == json.loads(last["data"])["number"] == history[-1].number
    assert messages(reply)[-1]["event"].strip() == "end"
    assert list(service.client.watch(job.id, after=history[-1].number)) == []


def test_a_cursor_of_another_service_is_refused(service):
    with pytest.raises(InvalidRequest, match="no event 1000000000 yet"):
        next(service.client.watch(after=10**9))


def test_one_follows_ones_own_jobs_and_members_on_request(service):
    client = service.client_for(service.add_user("follower"))
    service.client.submit(sh("true"))
    sweep = client.wait(client.submit(sh("true", sweep={"i": "1..2"})).id, 60)
    for members, expected in ((False, {sweep.id}), (True, {sweep.id, *sweep.member_ids})):
        assert {
            event.job for event in client.watch(after=0, members=members, timeout=0)
        } == expected
    from_now = client.watch(timeout=0)
    later = client.submit(sh("true"))
    assert {event.job for event in from_now} == {later.id}


def test_nothing_is_lost_or_repeated_across_a_crash(start_service, gate):
    service = start_service()
    job = service.client.submit(gate.job())
    events = service.client.watch(job.id, timeout=100)
    seen = list(itertools.islice(events, 2))
    gate.wait_for_start()
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, events)
        service.kill()
        gate.open()
        service.start()
        assert (*seen, *rest.result()) == service.client.events(job.id)
    assert rest.result()[-1].outcome == "succeeded"


def test_watch(service):
    sweep = service.client.submit(sh("exit $((i == 2))", sweep={"i": "1..3"}))
    ours, theirs = pty.openpty()
    environment = service.client_environment | {"TERM": "xterm", "COLUMNS": "120", "NO_COLOR": "1"}
    with subprocess.Popen([*BESGATE, "watch", str(sweep.id)], stdout=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while piece := terminal.read(4096):  # Linux ends it with an error
                shown += piece
    assert all(words in shown.decode() for words in ("━", "3/3", "2 succeeded", "1 exit_nonzero"))

    lines = service.cli("watch", "--json", sweep.id).stdout.splitlines()
    assert [json.loads(line)["state"] for line in lines] == ["Pending", "Running", "Finished"]
