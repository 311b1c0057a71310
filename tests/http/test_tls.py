"""TLS, client certificates, and a real reverse proxy."""

import contextlib
import getpass
import shutil
import socket
import ssl
import subprocess
from datetime import UTC, datetime
from http.client import HTTPSConnection
from urllib.parse import quote

import pytest

from besgate import Client
from besgate.admin.certificates import certificate_faults
from besgate.builtin.revocation import honour_lists
from besgate.config import ServerConfig
from besgate.http.tls import Tls
from besgate.model import ConfigError, NotAuthenticated, NotAuthorized, ServiceUnavailable
from support import ROOT, eventually, missing, sh
from support.servers import listening, program
from support.service import free_port, http, isolated_environment, run_cli, serving
from support.soap import Soap, jsdl
from support.tls import DAY, Authority, TlsService

ME = getpass.getuser()
ANN, ANNS_NAME = "CN=Ann Lee,O=Lab,DC=org", "x509:/DC=org/O=Lab/CN=Ann Lee"
MAP = {"grid_mapfile": "grid-mapfile", "rules": [{"identity": "x509:/O=Any*", "accounts": [ME]}]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    (root := tmp_path_factory.mktemp("tls")).joinpath("grid-mapfile").write_text(
        f'"{ANNS_NAME[5:]}" {ME}\n'
    )
    return root


@pytest.fixture(scope="module")
def ca(root):
    return Authority(root)


@pytest.fixture(scope="module")
def service(root, ca):
    server = {
        "certificate": ca.server(root / "server.pem"),
        "client_ca": ca.path,
        "check_crls": True,
        "client_timeout": 2,
        "socket": root / "s",
        "proxies": [f"unix:{ME}", "127.0.0.3"],
        "certificate_header": "X-Client-Certificate",
    }
    tables = {"server": server, "plugins.map": MAP, "limits.failed_logins_per_minute": 1000}
    with serving(root, tables, kind=TlsService) as service:
        yield service


def test_bes_by_certificate_or_by_username_token(service, ca):
    by_certificate = Soap(service, verify=ca.path, cert=str(ca.client(ANN)))
    by_certificate.security = ""
    created = by_certificate.create(jsdl())
    assert created.texts("//wsa:Address")[0].startswith("https://127.0.0.1")
    assert service.client.wait(created.job_id, 60).owner == ANNS_NAME
    assert Soap(service, verify=ca.path).statuses(created.job_id).states == ["Finished"]


def test_a_subject_is_written_as_openssl_writes_it(service, ca):
    if not shutil.which("openssl"):
        missing("openssl")
    path = ca.client("E=a@lab.org,CN=Ann,UID=7,2.5.4.5=12,OU=People,L=Rome,ST=RM,C=IT,DC=org,O=Any")
    command = ["openssl", "x509", "-in", path, "-noout", "-subject", "-nameopt", "compat"]
    subject = subprocess.check_output(command, text=True).strip().removeprefix("subject=")
    assert service.client_for(None, certificate=path).whoami().name == f"x509:{subject}"


def test_one_attribute_cannot_pass_for_two(service, ca):
    forged = ca.client("O=Lab/CN=Ann Lee,DC=org")
    with pytest.raises(NotAuthorized, match="to no account"):
        service.client_for(None, certificate=forged).info()


def test_certificates_that_are_refused(service, ca, tmp_path):
    for path in (ca.client(ANN, lasts=-DAY), Authority(tmp_path).client(ANN)):
        with pytest.raises(ServiceUnavailable, match="may have refused your certificate"):
            service.client_for(None, certificate=path).info()
    eventually(lambda: "is refused: certificate has expired" in service.log)
    with pytest.raises(NotAuthenticated, match="credential is needed"):
        service.client_for(None).info()
    crossing = {"headers": {"Sec-Fetch-Site": "cross-site"}, "cert": str(ca.client(ANN))}
    assert http("GET", f"{service.url}/api/v1/me", verify=ca.path, **crossing).status_code == 401


def test_a_revocation_reaches_a_connection_that_is_open(service, ca):
    client = service.client_for(None, certificate=(path := ca.client(ANN)), patience=0)
    assert client.whoami().name == ANNS_NAME
    ca.revoke(path)
    with pytest.raises(ServiceUnavailable):
        eventually(lambda: not client.info())
    eventually(lambda: "is refused: certificate revoked" in service.log)


def test_a_new_certificate_is_taken_up_and_a_broken_one_is_not(service, ca, root):
    def shown():
        return ssl.get_server_certificate(("127.0.0.1", service.port))

    first = shown()
    (root / "server.pem").write_text("half a file")
    eventually(lambda: "TLS keeps what it had" in service.log)
    assert shown() == first
    ca.server(root / "server.pem")
    eventually(lambda: shown() != first)
    assert service.client_for(service.token).info().accepting


def test_the_client_checks_the_services_certificate(service):
    with pytest.raises(ConfigError, match=r"not trusted.*--ca.*BESGATE_CA"):
        Client(service.url, service.token).info()


def test_plain_http_to_the_tls_port_fails_at_once(service):
    with pytest.raises(ConfigError, match=f"expects TLS; use {service.url}$"):
        Client(service.url.replace("https", "http"), service.token).info()


def test_a_certificate_that_clients_refuse_is_named_on_both_sides(ca, tmp_path):
    path = ca.server(tmp_path / "s.pem", ["other.example.org"])
    url = f"https://localhost:{free_port()}"
    tables = {"server": {"certificate": path, "url": url}}
    with serving(tmp_path, tables, kind=TlsService) as service:
        client = Client(f"https://127.0.0.1:{service.port}", "token", ca=ca.path)
        assert "is for other.example.org, and not for localhost" in service.log
        assert f", as {url}, with backend" in service.log
        with pytest.raises(ConfigError, match=r"'127.0.0.1'\. Put a name that"):
            client.info()
        ca.server(path, not_after=datetime.now(UTC) - DAY)
        eventually(lambda: "s.pem expired on" in service.log)
        with pytest.raises(ConfigError, match=r"has expired\. Unless your clock"):
            client.info()
        examined = service.cli("doctor", *service.serve_arguments[1:])
        assert examined.returncode == 1
        assert f"FAILED  TLS: the certificate {path} expired on" in examined.stdout


@pytest.mark.parametrize(
    ("name", "host", "fits"),
    [
        ("hpc.example.org", "HPC.example.org:8642", True),
        ("*.example.org", "hpc.example.org", True),
        ("*.example.org", "a.hpc.example.org", False),
        ("*.example.org", "example.org", False),
        ("::1", "[0::1]", True),
        ("localhost", "127.0.0.1", False),
    ],
)
def test_which_hosts_a_certificate_is_for(ca, tmp_path, name, host, fits):
    server = ServerConfig(certificate=ca.server(tmp_path / "s.pem", [name]), url=f"https://{host}")
    assert len(list(certificate_faults(server))) == (0 if fits else 1)


def test_login_saves_a_token_that_works(service, ca, tmp_path):
    def log_in(piped, **variables):
        arguments = "login", service.url, "--ca", ca.path, "--with-token"
        return run_cli(*arguments, input=piped, environment=environment | variables).stderr

    environment, saved = isolated_environment(tmp_path), tmp_path / "config/besgate/client.toml"
    assert "token is not valid" in log_in("", BESGATE_TOKEN="wrong")
    assert "found no token" in log_in("", BESGATE_TOKEN=service.token, BESGATE_URL="https://other")
    assert not saved.exists()
    assert "you are admin;" in log_in(f"{service.token}\n", BESGATE_TOKEN="wrong")
    assert "admin" in run_cli("whoami", environment=environment).stdout


def test_a_handshake_that_never_comes_is_given_up(service):
    with (
        socket.create_connection(("127.0.0.1", service.port), 30) as silent,
        contextlib.suppress(ConnectionResetError),
    ):
        assert silent.recv(1) == b""


def test_login_with_a_certificate(service, ca, tmp_path):
    environment = isolated_environment(tmp_path)
    arguments = "login", service.url, "--ca", ca.path, "--certificate", ca.client(ANN)
    assert f"you are {ANNS_NAME}" in run_cli(*arguments, environment=environment).stderr
    assert ANNS_NAME in run_cli("whoami", environment=environment).stdout


def test_a_change_within_a_directory_of_authorities_is_noticed(ca, tmp_path):
    (folder := tmp_path / "authorities").mkdir()
    (folder / "hash.r0").write_text("old")
    server = ServerConfig(certificate=ca.server(tmp_path / "s.pem"), client_ca=folder)
    tls = Tls(server, False, honour_lists)
    assert not tls.is_stale
    (folder / "hash.r0").write_text("newer")
    assert tls.is_stale


def test_files_that_cannot_be_used_are_named(ca, tmp_path):
    good = ca.server(tmp_path / "good.pem")
    for files, said in (
        ({"certificate": tmp_path / "none"}, "cannot read .*none: No such file"),
        ({"certificate": ca.path}, "not both in PEM"),
        ({"certificate": good, "key": ca.client(ANN)}, "no pair"),
    ):
        with pytest.raises(ConfigError, match=said):
            Tls(ServerConfig(**files), False, honour_lists)


NGINX = """
daemon off; master_process off; pid {root}/nginx.pid; error_log stderr; events {{}}
http {{
  access_log off;
  client_body_temp_path {root}; proxy_temp_path {root}; fastcgi_temp_path {root};
  uwsgi_temp_path {root}; scgi_temp_path {root};
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_certificate {own}; ssl_certificate_key {own};
    ssl_client_certificate {ca}; ssl_verify_client optional;
    {location}
  }}
}}
"""


@pytest.fixture
def proxy(service, ca, root, tmp_path):
    """nginx, with the `location` of the site guide."""
    guide = (ROOT / "docs/site.md").read_text().partition("```nginx")[2].partition("```")[0]
    location, port = guide.replace("/run/besgate/besgate.sock", str(root / "s")), free_port()
    own = ca.server(tmp_path / "proxy.pem")
    (tmp_path / "conf").write_text(
        NGINX.format(root=tmp_path, port=port, own=own, ca=ca.path, location=location)
    )

    with listening([program("nginx"), "-e", "stderr", "-c", tmp_path / "conf"], port):
        yield f"https://127.0.0.1:{port}"


def forwarded(certificate):
    pem = certificate.read_text().partition("-----BEGIN PRIVATE")[0]
    return {
        "X-Client-Certificate": quote(pem),
        "X-Forwarded-For": "192.0.2.9",
        "X-Forwarded-Host": "hpc.example.org",
    }


def test_behind_a_proxy(service, ca, proxy):
    job = Client(proxy, ca=ca.path, certificate=ca.client(ANN)).submit(sh("true"))
    assert service.audit("submit", job=job.id, user=ANNS_NAME, address="127.0.0.1")
    assert f'location="{proxy}/bes"' in http("GET", f"{proxy}/bes?wsdl", verify=ca.path).text
    # Neither what a client tells the proxy, nor the proxy's own account on the socket.
    headers = forwarded(ca.client(ANN))
    assert http("GET", f"{proxy}/api/v1/me", verify=ca.path, headers=headers).status_code == 401
    reply = http(
        "POST",
        f"{proxy}/api/v1/jobs",
        verify=ca.path,
        auth=("admin", service.token),
        headers=headers,
        json={"executable": "true"},
    )
    assert reply.headers["location"].startswith(proxy)
    assert service.audit("submit", job=reply.json()["id"], address="127.0.0.1")


@pytest.mark.parametrize(
    ("source", "address", "host", "said"),
    [
        ("127.0.0.1", "127.0.0.1", "127.0.0.1", "credential is needed"),
        ("127.0.0.3", "192.0.2.9", "hpc.example.org", "not believed over TCP from this machine"),
    ],
)
def test_forwarded_headers_count_only_from_a_proxy(service, ca, source, address, host, said):
    def post(**more):
        context = ssl.create_default_context(cafile=ca.path)
        link = HTTPSConnection(
            "127.0.0.1", service.port, source_address=(source, 0), context=context
        )
        with contextlib.closing(link):
            link.request(
                "POST", "/api/v1/jobs", '{"executable": "true"}', forwarded(ca.client(ANN)) | more
            )
            return (reply := link.getresponse()).getheader("location"), reply.read().decode()

    assert said in post()[1]
    location, _ = post(Authorization=f"Bearer {service.token}")
    assert location.startswith(f"https://{host}")
    assert service.audit("submit", job=int(location.rpartition("/")[2]), address=address)
