"""Webhooks, from a real service to real receivers."""

import json
import time

import pytest
from openapi_spec_validator import validate

from besgate.model import BesgateError, NotAuthorized, OverLimit, Role, UnknownJob
from besgate.store import SecretKey
from besgate_notify import Subscriptions, verify
from support import eventually, sh
from support.fixtures import LOCAL


@pytest.fixture
def client(notifier, request):
    """Each test has a user of its own, with the test's name."""
    return notifier.client_for(notifier.add_user(request.node.name[-30:].strip("_")))


@pytest.fixture
def hooks(client):
    return Subscriptions(client)


def history(client, job):
    return client.request("GET", f"/jobs/{job}/events")["events"]


def listed(hooks, subscription):
    return next((each for each in hooks.list() if each.id == subscription.id), None)


def test_one_job_from_its_first_event_to_its_end(client, hooks, receiver):
    job = client.wait(client.submit(sh("exit 3")).id, 60).id
    made = hooks.add(f"{receiver.url}/in/one?a=b", job)
    eventually(lambda: not hooks.list())
    posts = receiver.posts["/in/one?a=b"]
    payloads = [verify(made.secret, *post) for post in posts]
    assert [payload["data"] for payload in payloads] == history(client, job)
    assert [payload["type"] for payload in payloads[-2:]] == ["job.changed", "job.ended"]
    assert len({post.headers["webhook-id"] for post in posts}) == len(posts)


def test_own_jobs_from_now_on(notifier, client, hooks, receiver):
    client.wait(client.submit(sh("true")).id, 60)
    hooks.add(f"{receiver.url}/in/all")
    hooks.add(f"{receiver.url}/in/ends", members=True, ends_only=True)
    notifier.run(sh("true"))  # another user's
    sweep = client.wait(client.submit(sh("true {i}", sweep={"i": "1..3"})).id, 60)
    hooks.add(f"{receiver.url}/in/sweep", sweep.id, members=True, ends_only=True)
    eventually(lambda: receiver.events("/in/all") == history(client, sweep.id))
    for path in ("/in/ends", "/in/sweep"):
        eventually(lambda path=path: sweep.id in (e["job"] for e in receiver.events(path)))
        assert sorted(e["job"] for e in receiver.events(path)) == [sweep.id, *sweep.member_ids]


def test_who_may_do_what(notifier, client, hooks, receiver):
    url = f"{receiver.url}/in/rights"
    made, other = hooks.add(url), Subscriptions(notifier.client_for(notifier.add_user("other")))
    assert other.list() == ()
    with pytest.raises(BesgateError, match="you have no subscription"):
        other.remove(made.id)
    with pytest.raises(UnknownJob):
        other.add(url, client.submit(sh("true")).id)
    for token in notifier.add_user("ro", read_only=True), notifier.add_user("o", Role.OBSERVER):
        onlooker = Subscriptions(notifier.client_for(token))
        assert onlooker.list() == ()
        with pytest.raises(NotAuthorized):
            onlooker.add(url)
    limited = Subscriptions(notifier.client_for(client.create_token(templates=["count"]).secret))
    assert limited.list() == ()
    with pytest.raises(NotAuthorized, match="single jobs"):
        limited.add(url)
    admin = Subscriptions(notifier.client)
    assert listed(admin, made).secret is None
    admin.remove(made.id)
    assert hooks.list() == ()
    assert notifier.http("DELETE", f"/api/v1/subscriptions/{made.id}").status_code == 404


def test_repeats_limits_and_expiry(notifier, client, hooks, receiver):
    body = {"url": f"{receiver.url}/in/0", "key": "k" * 16}
    first, again = (client.request("POST", "/subscriptions", body) for _ in range(2))
    assert first["secret"] == again["secret"] is not None
    for wrong, cause in (
        ({"url": f"{receiver.url}/out"}, "allow-list"),
        ({"lifetime": "2d"}, "lifetime .* 86400 s"),
        ({"job": 10**30}, "job"),
        ({"key": "short"}, "key"),
    ):
        with pytest.raises(BesgateError, match=cause):
            client.request("POST", "/subscriptions", body | wrong)
    for number in range(1, 8):
        hooks.add(f"{receiver.url}/in/{number}")
    with pytest.raises(OverLimit, match="allows 8"):
        hooks.add(f"{receiver.url}/in/8")
    renewed = hooks.add(body["url"], lifetime=0.2)
    assert (renewed.id, renewed.secret) == (first["id"], None)
    eventually(lambda: len(hooks.list()) == 7)
    assert hooks.add(body["url"]).secret not in (None, first["secret"])
    validate(document := notifier.http("GET", "/api/v1/openapi.json").json())
    assert set(document["paths"]["/api/v1/subscriptions"]) == {"get", "post"}


def test_bad_receivers_slow_nobody(client, hooks, receiver, tls_receivers):
    def endless(head, piece):
        def answer(handler):
            handler.wfile.write(head)
            while True:
                handler.wfile.write(piece * 1000)

        return answer

    elsewhere = f"{receiver.url}/in/elsewhere"
    receiver.answers |= {
        "/in/silent": lambda handler: handler.hang(),
        "/in/body": endless(b"HTTP/1.1 200 OK\r\n\r\n", b"more"),
        "/in/interim": endless(b"", b"HTTP/1.1 102 Processing\r\n\r\n"),
        "/in/garbage": lambda handler: handler.wfile.write(b"\x1b[2J\r\n\r\n"),
        "/in/moved": lambda handler: handler.answer(307, location=elsewhere),
        "/in/gone": lambda handler: handler.answer(410),
    }
    known, stranger = tls_receivers
    errors = {
        f"{receiver.url}/in/interim": "no status in its first 32768 bytes",
        f"{receiver.url}/in/garbage": "not HTTP",
        f"{receiver.url}/in/moved": "HTTP 307",
        f"{receiver.url}/in/gone": "HTTP 410",
        stranger.url: "certificate is not trusted",
    }
    silent = hooks.add(f"{receiver.url}/in/silent")
    bad = {hooks.add(url): error for url, error in errors.items()}
    hooks.add(f"{receiver.url}/in/body")
    hooks.add(f"{known.url}/good")
    events = history(client, client.wait(client.submit(sh("true")).id, 60).id)
    eventually(lambda: known.events("/good") == receiver.events("/in/body") == events)
    eventually(lambda: receiver.closed["/in/body"] == len(events))
    for made, error in bad.items():
        assert error in eventually(lambda made=made: listed(hooks, made).last_error)
        assert listed(hooks, made).given_up == ("410" in error)
        hooks.remove(made.id)
    assert not receiver.posts["/in/elsewhere"]
    assert not stranger.posts
    assert (len(receiver.posts["/in/silent"]), receiver.closed["/in/silent"]) == (1, 0)
    hooks.remove(silent.id)
    eventually(lambda: receiver.closed["/in/silent"])


def test_pauses_grow_to_a_bound(client, hooks, receiver):
    times = []

    def answer(handler):
        times.append(time.monotonic())
        if len(times) == 1:
            handler.answer(429, retry_after="86400")
        else:
            handler.answer(500 if len(times) < 6 else 200)

    receiver.answers["/in/flaky"] = answer
    hooks.add(f"{receiver.url}/in/flaky", client.submit(sh("true")).id, ends_only=True)
    eventually(lambda: not hooks.list())
    assert len({post.headers["webhook-id"] for post in receiver.posts["/in/flaky"]}) == 1
    assert len(times) == 6
    for place, least in enumerate((0.2, 0.03, 0.06, 0.12, 0.15)):
        assert times[place + 1] - times[place] > least - 0.005


def test_a_barred_user_gets_nothing(notifier, client, hooks, receiver, gate):
    job, name = client.submit(gate.job()).id, client.whoami().name
    made = hooks.add(f"{receiver.url}/in/barred", job, ends_only=True)
    with notifier.store() as store:
        store.users.set_barred(name, True)
        gate.open()
        admin = Subscriptions(notifier.client)
        assert "barred" in eventually(lambda: listed(admin, made).last_error)
        assert not receiver.posts["/in/barred"]
        store.users.set_barred(name, False)
    eventually(lambda: receiver.posts["/in/barred"])


def test_the_commands(notifier, receiver):
    url = f"{receiver.url}/in/cli"
    assert "needs a unit" in notifier.cli("notify", "add", url, "--lifetime=5").stderr
    name, secret = notifier.cli("notify", "add", url, "--ends-only", "--lifetime=1h").stdout.split()
    listing = notifier.cli("notify", "list").stdout
    (row,) = (line for line in listing.splitlines() if line.startswith(name))
    assert url in row
    assert "all jobs, ends only" in row
    assert secret.startswith("whsec_")
    assert secret not in listing
    assert notifier.cli("notify", "remove", name).returncode == 0
    assert name not in {
        s["id"] for s in json.loads(notifier.cli("notify", "list", "--json").stdout)
    }


def test_a_crash_loses_nothing(start_service, receiver):
    """It also restarts with a shorter allow-list, and a shorter patience."""
    allow = [f"{receiver.url}/crash", f"{receiver.url}/withdrawn"]
    settings = {"allow": allow, "timeout": 600, "first_pause": 0.02, "max_pause": 0.1}
    service = start_service({"backends.local": LOCAL, "plugins.notify": settings})
    hooks, posts = Subscriptions(service.client), receiver.posts["/crash"]
    receiver.answers["/crash"] = lambda h: h.hang() if len(posts) in (10, 11) else h.answer(200)
    receiver.answers["/withdrawn"] = lambda handler: handler.hang()
    sweep = service.client.submit(sh("true {i}", sweep={"i": "1..8"}))
    made, withdrawn = (hooks.add(url, sweep.id, members=True) for url in allow)
    eventually(lambda: len(posts) == 10 and receiver.posts["/withdrawn"])
    with service.store() as store:
        ninth = receiver.events("/crash")[8]["number"]
        records = store.plugin_records(SecretKey(service.state))
        eventually(lambda: records.all("notify")[made.id]["cursor"] == ninth)
    service.kill()

    text = service.config.read_text().replace(f', "{allow[1]}"', "")
    service.config.write_text(text.replace('"timeout" = 600', "timeout = 2, give_up_after = 0.3"))
    service.start()  # The eleventh post times out, which is the first failure, and is tried again.
    eventually(lambda: not listed(hooks, made))
    sent = [verify(made.secret, *post)["data"] for post in posts]
    events = [e for job in (sweep.id, *sweep.member_ids) for e in history(service.client, job)]
    events.sort(key=lambda event: event["number"])
    assert sent == [*events[:10], events[9], *events[9:]]

    stopped = eventually(lambda: (now := listed(hooks, withdrawn)).given_up and now)
    assert "allow-list" in stopped.last_error
    assert stopped.failures > 1
    assert len(receiver.posts["/withdrawn"]) == 1


def test_asking_again_resumes(client, hooks, receiver):
    url, job = f"{receiver.url}/in/back", client.wait(client.submit(sh("true")).id, 60).id
    receiver.answers["/in/back"] = lambda handler: handler.answer(410)
    made = hooks.add(url, job)
    eventually(lambda: listed(hooks, made).given_up)
    del receiver.answers["/in/back"]
    hooks.add(url, job)
    eventually(lambda: not hooks.list())
    assert receiver.events("/in/back")[1:] == history(client, job)


def test_a_subscription_is_sealed_at_rest(notifier, hooks, receiver):
    made = hooks.add(f"{receiver.url}/in/a-path-that-is-a-key")
    stored = b"".join(path.read_bytes() for path in notifier.state.iterdir() if path.is_file())
    assert made.id.encode() in stored or notifier.postgresql
    assert made.secret.encode() not in stored
    assert b"a-path-that-is-a-key" not in stored


def test_the_webhooks_of_a_person_who_is_removed_end(notifier, hooks, receiver):
    kept = hooks.add(f"{receiver.url}/in/stays")
    Subscriptions(notifier.client_for(notifier.add_user("leaver"))).add(f"{receiver.url}/in/goes")
    where = "--config", notifier.config, "--state", notifier.state
    assert notifier.cli("user", "offboard", "leaver", "--yes", *where).returncode == 0

    def owners():
        listed = notifier.client.request("GET", "/subscriptions")["subscriptions"]
        return {each["owner"] for each in listed}

    eventually(lambda: "leaver" not in owners())
    assert kept.owner in owners()
