"""The client's connections."""

import contextlib
import signal
import socket
import subprocess
import sys
import threading

import pytest

from besgate import Client
from besgate.client import http1
from besgate.model import InvalidRequest, ServiceUnavailable

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


@contextlib.contextmanager
def answering(reply, *, hangs_up):
    """A client of a server that says this to every request, and a list of its connections."""

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connections.append(connection)
                    while connection.recv(65536):
                        connection.sendall(reply)
                        if hangs_up:
                            break

    connections = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        with Client(f"http://127.0.0.1:{listener.getsockname()[1]}", "t", patience=0) as client:
            yield client, connections
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("reply", "closes"),
    [
        (OK + b"CONTENT-LENGTH:  3 \r\n\r\n[1]", False),
        (b"HTTP/1.1 103 Early\r\nLink: x\r\n\r\n" + OK + b"Content-Length: 3\r\n\r\n[1]", False),
        (CHUNKED + b"1;x=y\r\n[\r\n2\r\n1]\r\n0\r\nTrailer: x\r\n\r\n", False),
        (OK + b"Connection: close\r\nContent-Length: 3\r\n\r\n[1]", True),
        (b"HTTP/1.0 200\n\n[1]", True),
    ],
)
def test_each_form_of_reply_that_a_proxy_may_give(reply, closes):
    with answering(reply, hangs_up=closes) as (client, connections):
        assert [client.request("GET", "/x") for _ in range(2)] == [[1], [1]]
        assert len(connections) == 1 + closes


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (b"", "closed without a reply"),
        (b"SSH-2.0-OpenSSH\r\n", "not HTTP"),
        (OK + b"Content-Le", "head is cut off"),
        (OK + b"A: b\r\n" * 300, "too long"),
        (OK + b"Content-Length: 4\r\n\r\n[1]", "was cut off"),
        (OK + b"Content-Length: -1\r\n\r\n[1]", "was cut off"),
        (CHUNKED + b"3\r\n[1]\r\n", "was cut off"),
        (CHUNKED + b"2\r\n[1]\r\n0\r\n\r\n", "was cut off"),
    ],
)
def test_a_broken_reply_is_never_taken_for_a_whole_one(reply, said):
    with (
        answering(reply, hangs_up=True) as (client, _),
        pytest.raises(ServiceUnavailable, match=said),
    ):
        client.request("GET", "/x")


@pytest.mark.parametrize("path", ["/a b", "/a\r\nX: y", "/é"])
def test_a_path_cannot_break_out_of_its_line(service, path):
    with pytest.raises(InvalidRequest, match="must be quoted"):
        service.client.request("GET", path)


def test_ctrl_c_while_a_connection_is_closed_is_not_lost(service, monkeypatch):
    """It would be if a finalizer closed it: Python drops what a finalizer raises."""

    def interrupted(connection):
        monkeypatch.undo()
        connection.close()
        signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr(http1.Connection, "close", interrupted)
    with pytest.raises(KeyboardInterrupt):
        service.client_for(service.token).get(10**9)


def test_an_everyday_command_loads_no_module_that_it_has_no_use_for(service):
    command = [sys.executable, "-X", "importtime", "-m", "besgate", "list"]
    ran = subprocess.run(command, env=service.client_environment, capture_output=True, check=True)
    loaded = {line.split()[-1] for line in ran.stderr.decode().splitlines()}
    assert "besgate.client.http1" in loaded
    assert loaded & {"asyncio", "email", "logging", "rich", "ssl", "tarfile"} == set()
