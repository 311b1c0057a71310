"""Web servers that are busy, slow to prepare a file, choosy, or behind a proxy."""

import select
import socket
import time
from email.utils import formatdate

import pytest

from besgate import Staging
from besgate.hookspecs import TransferError
from support import servers, sh
from support.soap import XMLNS
from support.transfers import server_at


@pytest.fixture
def web():
    with servers.scripted() as web:
        yield web


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr("besgate.worker.staging.servers.time.sleep", (pauses := []).append)
    return pauses


def fetched(url, tmp_path):
    with server_at(url) as (server, path):
        server.fetch(path, tmp_path / "input")
    return (tmp_path / "input").read_bytes()


def at_first(web, status, **headers):
    def answer(request):
        web.answers["/x"] = b"data"
        request.reply(b"please wait", status, **headers)

    web.answers["/x"] = answer
    return f"{web.url}/x"


def test_a_file_that_is_being_prepared_is_waited_for(web, pauses, tmp_path):
    assert fetched(at_first(web, 202), tmp_path) == b"data"


@pytest.mark.parametrize("status", [202, 204, 206])
def test_a_success_without_the_whole_file_is_no_input(web, pauses, tmp_path, status):
    web.answers["/x"] = lambda request: request.reply(b"", status)
    with pytest.raises(TransferError, match=f"the server says {status}"):
        fetched(f"{web.url}/x", tmp_path)


@pytest.mark.parametrize("as_date", [False, True])
def test_the_wait_that_a_server_asks_for_is_kept(web, pauses, tmp_path, as_date):
    wait = formatdate(time.time() + 90, usegmt=True) if as_date else "90"
    assert fetched(at_first(web, 429, Retry_After=wait), tmp_path) == b"data"
    assert pauses == [pytest.approx(90, abs=20)]


def test_a_wait_of_days_fails_by_name(web, pauses, tmp_path):
    with pytest.raises(TransferError, match=r"503 .* a wait of 200,000 s"):
        fetched(at_first(web, 503, Retry_After="200000"), tmp_path)


def test_a_request_says_who_sends_it(web, tmp_path):
    web.answers["/x"] = b"data"
    fetched(f"{web.url}/x", tmp_path)
    assert web.last["/x"].headers["User-Agent"].startswith("besgate/")


def test_the_services_proxy_is_used(start_service, tmp_path, monkeypatch, web):
    """The proxy is on an address that a guest could not stage from."""

    def tunnel(request):
        tunnels.append((request.path, request.headers["Proxy-Authorization"]))
        with socket.create_connection(("127.0.0.1", int(secure.url.rpartition(":")[2]))) as far:
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            ends, request.close_connection = (
                {far: request.connection, request.connection: far},
                True,
            )
            while data := (ready := select.select(list(ends), [], [])[0][0]).recv(65536):
                ends[ready].sendall(data)

    tunnels = []
    monkeypatch.setattr(web.RequestHandlerClass, "do_CONNECT", tunnel, raising=False)
    (root := tmp_path / "nginx").mkdir()
    with servers.nginx(root, "https") as secure, servers.scripted("127.0.0.2") as proxy:
        (root / "files/a").write_text("tunnelled ")
        proxy.answers[f"{web.url}/b"] = b"proxied"
        named = proxy.url.replace("//", "//u:p@")
        service = start_service(
            {"staging": {"ca": secure.settings["ca"], "hosts": ["127.0.0.1"]}},
            {"https_proxy": named, "http_proxy": named, "no_proxy": ""},
        )
        guest = service.client_for(service.add_user("guest"))
        staging = [
            Staging("a", source=f"{secure.url}/a", credential=secure.credential),
            Staging("b", source=f"{web.url}/b"),
        ]
        job = guest.wait(guest.submit(sh("cat a b", staging=staging)).id, 60)
    assert (job.reason, guest.output(job.id)) == (None, b"tunnelled proxied")
    assert (tunnels, web.connections) == ([(secure.url.removeprefix("https://"), "Basic dTpw")], 0)


def test_a_credential_in_the_profiles_older_namespace(service):
    document = f"""<jsdl:JobDefinition {XMLNS}><jsdl:JobDescription><jsdl:DataStaging>
      <jsdl:FileName>a</jsdl:FileName>
      <Credential xmlns="http://schemas.ogf.org/hpcp/2007/01/ac"><wsse:UsernameToken>
        <wsse:Username>u</wsse:Username><wsse:Password>p</wsse:Password>
      </wsse:UsernameToken></Credential>
      <jsdl:Source><jsdl:URI>URL</jsdl:URI></jsdl:Source>
    </jsdl:DataStaging></jsdl:JobDescription></jsdl:JobDefinition>"""
    with servers.scripted() as web:
        web.answers["/a"] = b"a"
        assert service.run(document.replace("URL", f"{web.url}/a").encode()).outcome == "succeeded"
    assert web.last["/a"].headers["Authorization"] == "Basic dTpw"
