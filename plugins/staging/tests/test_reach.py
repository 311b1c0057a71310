"""What each protocol leaves out for a user with no shell, and stores that are not AWS."""

import os
import ssl

import pytest

from besgate.hookspecs import TransferError
from support import servers
from support.servers import ALICE, listening, program
from support.service import free_port
from support.transfers import server_at


@pytest.fixture
def web():
    with servers.scripted() as web:
        yield web


@pytest.mark.parametrize(
    "uri",
    [
        *(f"{scheme}://SERVER/a/b" for scheme in ("ftp", "ftps", "sftp", "scp", "rsync", "gsiftp")),
        "s3://bucket/b?endpoint=http://SERVER",
    ],
)
def test_no_protocol_connects_to_a_name_for_loopback(web, uri, tmp_path):
    uri = uri.replace("SERVER", f"localhost:{web.server_port}")
    with (
        server_at(uri, ALICE, confined=True) as (server, path),
        pytest.raises(TransferError, match="is a loopback address"),
    ):
        server.fetch(path, tmp_path / "b")
    assert web.connections == 0


@pytest.mark.parametrize("scheme", ["sftp", "scp", "gsiftp"])
def test_the_accounts_own_keys_are_not_lent(web, scheme, tmp_path):
    uri = f"{scheme}://127.0.0.1:{web.server_port}/b"
    with (
        server_at(uri, confined=True, hosts=("127.0.0.1",)) as (server, path),
        pytest.raises(TransferError, match="not yours"),
    ):
        server.fetch(path, tmp_path / "b")


def test_rsync_reaches_a_listed_host(tmp_path):
    ids = f"uid = {os.getuid()}\ngid = {os.getgid()}"
    (tmp_path / "conf").write_text(f"use chroot = no\n[data]\npath = {tmp_path}\n{ids}\n")
    daemon = [program("rsync"), "--daemon", "--no-detach", f"--config={tmp_path}/conf"]
    with listening([*daemon, "--address=127.0.0.1", f"--port={(port := free_port())}"], port):
        uri = f"rsync://localhost:{port}/data/conf"
        with server_at(uri, confined=True, hosts=("localhost",)) as (server, path):
            server.fetch(path, tmp_path / "copy")
    assert "[data]" in (tmp_path / "copy").read_text()


def test_an_object_is_sent_plain_to_the_bucket_as_it_is_spelt(web, tmp_path):
    ca, own, _ = servers.certificates(tmp_path)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(own)
    accept = web.get_request
    web.get_request = lambda: (tls.wrap_socket((new := accept())[0], server_side=True), new[1])
    (file := tmp_path / "result").write_text("result")
    uri = f"s3://My_Bucket/result?endpoint={web.url.replace('http', 'https')}"
    with server_at(uri, ALICE, ca=ca.path) as (server, path):
        server.put(file, path)
    assert web.answers == {"/My_Bucket/result": b"result"}
    assert not [name for name in web.last["/My_Bucket/result"].headers if "checksum" in name]


def test_ftp_makes_no_file_more_open(ftp_server, tmp_path):
    (there := tmp_path / "there").mkdir()
    for path, mode in ((there / "a", 0o640), (tmp_path / "a", 0o644), (tmp_path / "b", 0o600)):
        path.touch()
        path.chmod(mode)
    with ftp_server(there) as port, server_at(f"ftp://127.0.0.1:{port}", ALICE) as (server, _):
        for name in "ab":
            server.put(tmp_path / name, f"/{name}")
    assert [(there / name).stat().st_mode & 0o777 for name in "ab"] == [0o640, 0o600]
