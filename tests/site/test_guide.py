"""docs/site.md, from its configuration to its first remote job, on a real Slurm."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, eventually, slurm
from support.service import isolated_environment
from support.site import ANN, BEN, directory, run_as, uid
from support.tls import Authority

pytestmark = pytest.mark.site

GUIDE = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/site.md").read_text(), re.DOTALL)
UNIT = (ROOT / "examples/site/besgate.service").read_text()


def test_the_guide(tmp_path):
    root = directory()
    _, configure, doctor, _, on_the_node, on_a_laptop = GUIDE
    ca = Authority(root)
    pair = ca.server(tmp_path / "pair.pem")
    variables = {"CERTIFICATE": str(pair), "KEY": str(pair), "A_USER": ANN}

    def as_root(script):
        environment = isolated_environment(tmp_path) | variables
        done = subprocess.run(
            ["bash", "-ec", script], env=environment, cwd=ROOT, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    with slurm.cluster() as cluster, contextlib.ExitStack() as stack:
        as_root(configure.replace("useradd", "useradd --no-log-init"))
        config = Path("/etc/besgate/besgate.toml")
        text = (
            config.read_text()
            .replace("hpc-users", "bg-users")
            .replace("hpc.example.org", "localhost")
        )
        text = text.replace("/opt/slurm/etc/slurm.conf", cluster.environment["SLURM_CONF"])
        config.write_text(text.replace("# environment", "environment"))
        assert "polled for all users at once" in as_root(doctor)

        command = re.search(r"ExecStart=(.*)", UNIT)[1].replace("/opt/besgate", sys.prefix).split()
        service = stack.enter_context(subprocess.Popen(command))
        stack.callback(service.terminate)
        eventually(Path("/var/lib/besgate/client.toml").exists)

        ran = run_as(ANN, "bash", "-ec", on_the_node, environment={"XDG_CONFIG_HOME": str(root)})
        identity, token = ran.stdout.splitlines()
        assert identity.startswith(f"uid={uid(ANN)}("), ran.stderr
        laptop = {"TOKEN": token, "SSL_CERT_FILE": str(ca.path)}
        remote = on_a_laptop.replace("hpc.example.org", "localhost")
        assert run_as(BEN, "bash", "-ec", remote, environment=laptop).stdout == f"{identity}\n"

        as_root(f"besgate list | grep {ANN}; besgate user bar {ANN}")
        assert (
            "has barred the account"
            in run_as(BEN, "bash", "-ec", remote, environment=laptop).stderr
        )
    assert service.returncode == 0
