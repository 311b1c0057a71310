"""What goes onto a connection."""

import socket

import pytest


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_pipelined_replies_keep_their_order_though_a_head_waits_for_its_body(service, method):
    lines = [f"{method} /{path} HTTP/1.1\r\nHost: h\r\n" for path in ("healthz", "no", "healthz")]
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        connection.sendall(("\r\n".join(lines) + "Connection: close\r\n\r\n").encode())
        replies = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"200", b"404", b"200"]
    assert [reply.endswith(b"\r\n\r\n") for reply in replies] == [method == "HEAD"] * 3
