"""vsftpd has no MLSD, and insists that TLS sessions are resumed."""

import subprocess
from pathlib import Path

import attrs
import pytest

from besgate.testing import FileServer, StagingSuite
from support import servers
from support.service import free_port
from support.site import BEN, directory


class TestVsftpd(StagingSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        root, files, port = directory(), directory(BEN), free_port()
        ca, own, _ = servers.certificates(root)
        subprocess.run(["chpasswd"], input=f"{BEN}:{servers.PASSWORD}\n", text=True, check=True)
        Path("/etc/pam.d/files").write_text(
            "auth required pam_unix.so nodelay\naccount required pam_unix.so\n"
        )
        settings = {
            **dict.fromkeys(("listen", "local_enable", "write_enable", "ssl_enable"), "YES"),
            **dict.fromkeys(
                ("anonymous_enable", "seccomp_sandbox", "isolate", "isolate_network"), "NO"
            ),
            "listen_address": "127.0.0.1",
            "listen_port": port,
            "rsa_cert_file": own,
            "pam_service_name": "files",
            "secure_chroot_dir": directory(),
        }
        (root / "conf").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        right, wrong = (attrs.evolve(each, user=BEN) for each in (servers.ALICE, servers.WRONG))
        with servers.listening([servers.program("vsftpd"), root / "conf"], port):
            yield FileServer(
                f"ftps://127.0.0.1:{port}/{files}", files, right, wrong, {"ca": ca.path}
            )

    def test_dot_files_are_not_left_out(self, rig):
        rig.write("tree/.hidden", b"")
        assert rig.run("test -e d/.hidden", rig.entry("d", "source", "tree")).exit_code == 0
