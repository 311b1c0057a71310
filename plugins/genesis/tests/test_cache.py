"""A SCRATCH with a unique id is a cache of what is staged into it."""

import os
import threading

import attrs
import pytest

from besgate import FileSystem, Staging
from support import eventually, servers, sh
from support.service import serving


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    tables = {"plugins.genesis": {"cache_size": 2500, "cache_for": "1h"}}
    tables["staging.hosts"] = ["127.0.0.1"]
    with serving(tmp_path_factory.mktemp("cache"), tables) as service:
        yield service


@pytest.fixture
def web():
    with servers.scripted() as server:
        server.answers = {f"/{name}": name.encode() * 1000 for name in "abcd"}
        yield server


@pytest.fixture
def client(service, request):
    return service.client_for(service.add_user(request.node.name))


def using(url, name="data", unique_id="x", job=None, **fields):
    entry = Staging(name, source=url, file_system="SCRATCH", **fields)
    wanted = {"staging": [entry], "file_systems": [FileSystem("SCRATCH", unique_id=unique_id)]}
    if job:
        return job(**wanted)
    return sh('head -c 1 "$1"', name, relative_to={"arguments.3": "SCRATCH"}, **wanted)


def run(client, job):
    ended = client.wait(client.submit(job).id, 60)
    assert ended.outcome == "succeeded", ended.reason
    return client.output(ended.id)


def test_fetched_once_also_by_jobs_that_start_together(service, client, web):
    go = threading.Event()
    web.answers["/slow"] = lambda request: (go.wait(60), request.reply(b"s"))
    job = using(f"{web.url}/slow", creation="dontOverwrite")
    together = [client.submit(job) for _ in range(3)]
    eventually(lambda: len(list(service.state.glob("jobs/*/staging.active"))) == 3)
    go.set()
    assert {client.wait(each.id, 60).outcome for each in together} == {"succeeded"}
    assert (run(client, job), web.hits["/slow"]) == (b"s", 1)
    assert run(client, using(f"{web.url}/a", creation="dontOverwrite")) == b"a"
    assert (run(service.client, job), web.hits["/slow"]) == (b"s", 2)  # another user's is their own


def test_evicted_by_size_and_age_but_never_while_in_use(service, client, web, gate):
    def cached():
        eventually(lambda: len(list(service.state.glob("jobs/*/staging.active"))) == 1)
        return sorted(path.name for path in scratch.glob("id-*/?"))

    scratch = service.state / "jobs/scratch" / client.whoami().name
    client.submit(using(f"{web.url}/a", "a", job=gate.job))
    gate.wait_for_start()
    run(client, using(f"{web.url}/b", "b", unique_id="y"))
    assert cached() == ["a", "b"]
    run(client, using(f"{web.url}/c", "c"))
    assert cached() == ["a", "c"]
    for record in scratch.glob("*/.besgate-cache/*"):
        os.utime(record, (0, 0))
    web.answers["/d"] = b"d"
    run(client, using(f"{web.url}/d", "d"))
    assert cached() == ["a", "d"]


def test_a_file_in_use_is_neither_deleted_nor_replaced(client, web, gate):
    holder = client.submit(using(f"{web.url}/a", job=gate.job))
    gate.wait_for_start()
    run(client, using(f"{web.url}/a", delete=True))
    assert "from another URI" in client.wait(client.submit(using(f"{web.url}/b")).id, 60).reason
    assert (run(client, using(f"{web.url}/a")), web.hits["/a"]) == (b"a", 1)
    gate.open()
    client.wait(holder.id, 60)


def test_a_directory_is_mended_or_replaced_and_keeps_what_a_job_wrote(service, client, web):
    def index(*names):
        links = "".join(f'<a href="{name}">' for name in names).encode()
        return lambda request: request.reply(links, Content_Type="text/html")

    def listing(path):
        job = using(f"{web.url}{path}", "d", creation="dontOverwrite")
        return attrs.evolve(job, arguments=["-c", 'touch "$1"/own; ls "$1"', "sh", "d"])

    web.answers |= {"/old/": index("1", "2"), "/old/1": b"1", "/new/": index("3"), "/new/3": b"3"}
    assert client.wait(client.submit(listing("/old/")).id, 60).outcome == "staging"
    web.answers["/old/2"] = b"2"
    assert run(client, listing("/old/")).split() == [b"1", b"2", b"own"]
    eventually(lambda: not list(service.state.glob("jobs/*/staging.active")))
    assert run(client, listing("/new/")).split() == [b"3", b"own"]
