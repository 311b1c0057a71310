import contextlib
import sys
from pathlib import Path

import pytest

from support import servers
from support.service import free_port


@pytest.fixture(scope="session")
def ftp_server():
    """pyftpdlib, which gives its port. With a certificate, it insists on TLS."""

    @contextlib.contextmanager
    def start(directory, certificate=""):
        script, port = Path(__file__).with_name("ftp_server.py"), free_port()
        command = [sys.executable, script, port, directory, servers.PASSWORD, certificate]
        with servers.listening(command, port):
            yield port

    return start
