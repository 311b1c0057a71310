"""Each protocol passes the kit against a real server."""

import contextlib
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import attrs
import boto3
import pytest

from besgate import Staging
from besgate.model import StagingCredential
from besgate.testing import FileServer, StagingSuite
from support import eventually, servers, sh
from support.samples import sample
from support.servers import ALICE, PASSWORD, WRONG, listening, program
from support.service import free_port
from support.site import ANN, directory, home
from support.tls import Authority


@pytest.fixture(scope="class")
def root(tmp_path_factory):
    (root := tmp_path_factory.mktemp("server")).joinpath("files").mkdir()
    return root


class TestFtp(StagingSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, root, ftp_server):
        with ftp_server(root / "files") as port:
            yield FileServer(f"ftp://127.0.0.1:{port}", root / "files", ALICE, WRONG)

    def test_a_file_that_stops_short(self, rig):
        rig.write("short", bytes(400))
        assert "600 bytes short" in rig.fails_before_it_runs(rig.entry("data", "source", "short"))


class TestFtps(StagingSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, root, ftp_server):
        ca, own, other = servers.certificates(root)
        with ftp_server(root / "files", own) as port, ftp_server(root / "files", other) as stranger:
            url, strange = (f"ftps://127.0.0.1:{number}" for number in (port, stranger))
            yield FileServer(url, root / "files", ALICE, WRONG, {"ca": ca.path}, strange)


def new_key(path):
    subprocess.run([program("ssh-keygen"), "-qt", "ed25519", "-N", "", "-f", path], check=True)
    return path.read_text(), path.with_suffix(".pub").read_text().strip()


@contextlib.contextmanager
def sshd(root):
    """On two ports. `known_hosts` has every port but the second."""
    files, ports = directory(ANN), (free_port(), free_port())
    Path("/run/sshd").mkdir(exist_ok=True)
    host_key = new_key(root / "host")[1]
    (root / "known_hosts").write_text(
        f"@cert-authority * {host_key}\n[127.0.0.?]:*,![*]:{ports[1]} {host_key}\n"
    )
    options = {
        "ListenAddress": "127.0.0.1",
        "HostKey": root / "host",
        "PidFile": "none",
        "AuthorizedKeysFile": "allowed",
        "Subsystem": "sftp internal-sftp",
    }
    command = [program("sshd"), "-D", "-f", "/dev/null", *(f"-p{port}" for port in ports)]
    with listening([*command, *(f"-o{name}={value}" for name, value in options.items())], ports[1]):
        yield files, ports, host_key


class TestSftp(StagingSuite):
    has_permissions = True

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, root):
        with sshd(root) as (files, ports, _):
            subprocess.run(["chpasswd"], input=f"{ANN}:{PASSWORD}\n", text=True, check=True)
            url, strange = (f"sftp://127.0.0.1:{port}{files}" for port in ports)
            right, wrong = (attrs.evolve(credential, user=ANN) for credential in (ALICE, WRONG))
            yield FileServer(
                url, files, right, wrong, {"known_hosts": root / "known_hosts"}, strange
            )

    def test_genesis_iis_sample(self, rig):
        rig.write("cat.sh", b"cat")
        rig.write("hostname.sh", b"from standard input")
        document = sample(23)
        for theirs, ours in {
            "sftp://127.0.0.1:18022/SFTP_TESTDIR": f"{rig.server.url}/{rig.folder}",
            "alice": ANN,
            "example-password": PASSWORD,
        }.items():
            document = document.replace(theirs, ours)
        job = rig.service.run(document.encode())
        assert job.outcome == "succeeded", job.reason
        files = rig.server.read(rig.folder)
        assert (files["cat-sftp.out"], files["cat-sftp.err"]) == (b"from standard input", b"")


class TestScp(StagingSuite):
    """By a key, with the host's key in the credential too, and a path from the home directory."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, root):
        with sshd(root) as (files, ports, host_key), contextlib.ExitStack() as stack:
            (other := root / "other").mkdir()
            _, (strange, _), _ = stack.enter_context(sshd(other))
            (private, public), (unknown, _) = new_key(root / "right"), new_key(root / "wrong")
            (home(ANN) / "allowed").write_text(public)
            right = StagingCredential(user=ANN, private_key=private, host_key=host_key)
            url, stranger = (
                f"scp://127.0.0.1:{port}/~/{files.name}" for port in (ports[1], strange)
            )
            yield FileServer(
                url, files, right, attrs.evolve(right, private_key=unknown), {}, stranger
            )


class Bucket(FileServer):
    def write(self, name, content):
        self.s3.put_object(Bucket="data", Key=name, Body=content)

    def read(self, prefix):
        listing = self.s3.list_objects_v2(Bucket="data", Prefix=f"{prefix}/")["Contents"]
        bodies = {
            e["Key"]: self.s3.get_object(Bucket="data", Key=e["Key"])["Body"] for e in listing
        }
        return {key.removeprefix(f"{prefix}/"): body.read() for key, body in bodies.items()}


class TestS3(StagingSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, root):
        port, (ca, own, _) = free_port(), servers.certificates(root)
        (certs := root / "certs").mkdir()
        key, end, certificate = own.read_text().partition("PRIVATE KEY-----\n-----BEGIN CERT")
        (certs / "private.key").write_text(key + end.partition("\n")[0] + "\n")
        (certs / "public.crt").write_text(end.partition("\n")[2] + certificate)
        variables = {"MINIO_ROOT_USER": "alice", "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(root)}
        variables |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CI_CD": "on"}
        command = [program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}"]
        with listening([*command, "--certs-dir", certs, root / "files"], port, env=variables):
            endpoint = f"https://127.0.0.1:{port}"
            bucket = Bucket(
                "s3://data", root, ALICE, WRONG, {"ca": ca.path}, query=f"?endpoint={endpoint}"
            )
            keys = {"aws_access_key_id": "alice", "aws_secret_access_key": PASSWORD}
            bucket.s3 = boto3.client(
                "s3", "us-east-1", endpoint_url=endpoint, verify=str(ca.path), **keys
            )
            bucket.s3.create_bucket(Bucket="data")
            yield bucket

    def test_a_server_that_nobody_vouches_for(self, rig, tmp_path):
        """The bucket is in the URI, and the server only in its query."""
        with servers.nginx(tmp_path, "https") as other:
            entry = Staging("data", source=f"s3://data/file?endpoint={other.url}", credential=ALICE)
            assert "certificate" in rig.fails_before_it_runs(entry)


class TestRsync(StagingSuite):
    has_permissions = True

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, root):
        (root / "secrets").touch(0o600)
        (root / "secrets").write_text(f"alice:{PASSWORD}\n")
        (root / "conf").write_text(
            f"use chroot = no\nreverse lookup = no\nlog file = {root}/log\n"
            f"[data]\npath = {root}/files\n"
            f"uid = {os.getuid()}\ngid = {os.getgid()}\nread only = no\n"
            f"auth users = alice\nsecrets file = {root}/secrets\n"
        )
        daemon = [program("rsync"), "--daemon", "--no-detach", f"--config={root}/conf"]
        with listening([*daemon, "--address=127.0.0.1", f"--port={(port := free_port())}"], port):
            yield FileServer(f"rsync://127.0.0.1:{port}/data", root / "files", ALICE, WRONG)

    def test_only_differences_travel(self, rig, root, tmp_path):
        old = random.Random(1).randbytes(5_000_000)
        (tmp_path / "big").write_bytes(old)
        rig.write("big", new := old[:1000] + b"changed" + old[1000:])
        (root / "log").write_text("")
        entry = rig.entry("big", "source", "big")
        job = rig.service.run(sh("true", working_directory=str(tmp_path), staging=[entry]))
        assert (job.outcome, (tmp_path / "big").read_bytes() == new) == ("succeeded", True)
        pattern = r"sent (\d+) bytes .* total size 5000007"
        sent = eventually(lambda: re.findall(pattern, (root / "log").read_text())[1:])
        assert max(map(int, sent)) < 100_000


def grid_authority(folder, name):
    """With a directory that trusts it, as Globus wants one."""
    ca, trusted = Authority(folder, name, rsa=True), folder / f"{name}-trusted"
    command = [program("openssl"), "x509", "-in", ca.path, "-noout", "-hash", "-subject"]
    digest, subject = subprocess.check_output(
        [*command, "-nameopt", "compat"], text=True
    ).splitlines()
    trusted.mkdir()
    shutil.copy(ca.path, trusted / f"{digest}.0")
    (trusted / f"{digest}.signing_policy").write_text(
        f"access_id_CA X509 '{subject.removeprefix('subject=')}'\n"
        "pos_rights globus CA:sign\ncond_subjects globus '\"*\"'\n"
    )
    return ca, trusted


class TestGridFtp(StagingSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        program("globus-url-copy")
        root, files = directory(), directory(ANN)
        (ca, trusted), (other, _) = grid_authority(root, "ca"), grid_authority(root, "other")
        (root / "grid-mapfile").write_text(f'"/CN=Ann" {ANN}\n')
        with contextlib.ExitStack() as stack:
            urls = []
            for issuer in (ca, other):
                (host := issuer.client("CN=localhost")).chmod(0o600)
                variables = {
                    "X509_USER_CERT": host,
                    "X509_USER_KEY": host,
                    "X509_CERT_DIR": trusted,
                }
                command = [program("globus-gridftp-server"), "-port", port := free_port()]
                command += ["-control-interface", "127.0.0.1", "-data-interface", "127.0.0.1"]
                command += ["-disable-usage-stats", "-log-level", "ERROR", "-logfile", root / "log"]
                stack.enter_context(
                    listening(command, port, env=variables | {"GRIDMAP": root / "grid-mapfile"})
                )
                urls.append(f"gsiftp://localhost:{port}{files}")
            right, wrong = (
                StagingCredential(proxy=ca.client(f"CN={n}").read_text()) for n in ("Ann", "Bob")
            )
            yield FileServer(urls[0], files, right, wrong, {"ca": trusted}, urls[1])
