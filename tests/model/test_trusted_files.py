"""A file that grants access is refused if others can change it, and a revocation list counts."""

import os
import pwd
import subprocess
from datetime import UTC, datetime

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from besgate.model import ConfigError, NotAuthenticated, NotAuthorized, check_trusted, own_files
from support import eventually, missing
from support.service import Service, run_cli, serving
from support.tls import DAY, Authority, TlsService

ME = pwd.getpwuid(os.getuid()).pw_name
EVERYONE = [{"identity": "x509:*", "accounts": [ME]}]
TEMPLATE = """<JobDefinition xmlns="http://schemas.ggf.org/jsdl/2005/11/jsdl"><JobDescription>
<Application><ApplicationName>a</ApplicationName></Application></JobDescription></JobDefinition>"""


@pytest.mark.parametrize(
    "opened",
    [
        *("besgate.toml", "service", "etc", "etc/grid-mapfile", "etc/ca.pem", "etc/host.pem"),
        *("etc/templates", "etc/templates/a.jsdl", "etc/known_hosts"),
        *("service/besgate.db", "service/secret.key", "service/audit.log"),
    ],
)
def test_the_service_does_not_start(tmp_path, opened):
    (etc := tmp_path / "etc").joinpath("templates").mkdir(parents=True)
    (etc / "templates/a.jsdl").write_text(TEMPLATE)
    for name in ("grid-mapfile", "known_hosts"):
        (etc / name).touch()
    ca = Authority(etc)
    tables = {
        "server": {"certificate": ca.server(etc / "host.pem"), "client_ca": ca.path},
        "staging.known_hosts": etc / "known_hosts",
        "plugins.map.grid_mapfile": etc / "grid-mapfile",
        "plugins.templates.directory": etc / "templates",
    }
    service = Service(tmp_path, tables)
    service.state.mkdir()
    (path := tmp_path / opened).touch()
    path.chmod(0o777)
    refused = run_cli(*service.serve_arguments, "--port", 0, environment=service.environment)
    assert (refused.returncode, f"chmod go-w {path}\n" in refused.stderr) == (1, True)


def test_every_link_and_directory_on_the_way_counts(tmp_path):
    for name in ("safe", "between", "sticky"):
        (tmp_path / name).mkdir()
    (tmp_path / "sticky").chmod(0o1777)
    (tmp_path / "sticky/file").touch()
    (tmp_path / "between/link").symlink_to("../sticky/file")
    (link := tmp_path / "safe/link").symlink_to(tmp_path / "between/link")
    (tmp_path / "safe/loop").symlink_to("loop")
    check_trusted(link.parent)
    with pytest.raises(ConfigError, match="others can write"):
        check_trusted(tmp_path / "sticky")  # where anyone could add a template
    (tmp_path / "between").chmod(0o777)
    with pytest.raises(ConfigError, match=f"others can write {tmp_path}/between"):
        check_trusted(link)


def test_owners_and_groups(tmp_path):
    if os.geteuid():
        missing("root, to give a file away")
    (file := tmp_path / "file").touch()
    file.chmod(0o664)
    check_trusted(file)  # the group is the owner's alone
    for ids, fault in (((0, 65534), "others can write"), ((65534, 0), "belongs to uid 65534")):
        os.chown(file, *ids)
        with pytest.raises(ConfigError, match=fault):
            check_trusted(file)


def test_besgates_own_directories_pass_under_any_umask(tmp_path):
    mask = os.umask(0)
    try:
        own_files.make_private(state := tmp_path / ".local/state/besgate")
    finally:
        os.umask(mask)
    check_trusted(state)
    assert state.is_dir()


def test_a_home_in_a_groups_directory_passes(tmp_path, monkeypatch):
    own_files.make_private(state := tmp_path / "lab/ann/.cache/besgate")
    (tmp_path / "lab").chmod(0o777)
    monkeypatch.setenv("HOME", str(tmp_path / "lab/ann"))
    check_trusted(state)
    state.parent.chmod(0o777)
    with pytest.raises(ConfigError, match=f"others can write {state.parent}"):
        check_trusted(state)


def test_a_mapfile_that_is_opened_later_maps_nobody(tmp_path):
    (mapfile := tmp_path / "grid-mapfile").write_text(f'"/CN=Ann" {ME}\n')
    ca = Authority(tmp_path)
    server = {"certificate": ca.server(tmp_path / "host.pem"), "client_ca": ca.path}
    tables = {"server": server, "plugins.map.grid_mapfile": mapfile}
    with serving(tmp_path, tables, kind=TlsService) as service:
        ann = service.client_for(None, certificate=ca.client("CN=Ann"))
        assert ann.whoami().accounts == (ME,)
        mapfile.chmod(0o666)
        with pytest.raises(NotAuthorized, match="no account"):
            ann.whoami()


def certificate_of(authority):
    return x509.load_pem_x509_certificate(authority.cert_pem.bytes())


def test_a_revocation_list_counts_unasked_and_ends_the_certificates_tokens(tmp_path):
    ca, parent = Authority(tmp_path), trustme.CA()
    withdrawn, sound = parent.create_child_ca(), parent.create_child_ca()
    (folder := tmp_path / "authorities").mkdir()
    (folder / "ca.pem").symlink_to(ca.path)
    unlisted = trustme.CA()
    for name, authority in (("parent.pem", parent), ("unlisted.pem", unlisted)):
        authority.cert_pem.write_to_path(folder / name)
    for file in list(folder.iterdir()):
        command = ["openssl", "x509", "-noout", "-hash", "-in", file]
        (folder / f"{subprocess.check_output(command, text=True).strip()}.0").symlink_to(file)
    past = datetime.now(UTC) - DAY
    entry = x509.RevokedCertificateBuilder(certificate_of(withdrawn).serial_number, past).build()
    key = serialization.load_pem_private_key(parent.private_key_pem.bytes(), None)
    stale = x509.CertificateRevocationListBuilder(
        certificate_of(parent).subject, past - DAY, past, [], [entry]
    ).sign(key, hashes.SHA256())
    (folder / "parent.crl").write_bytes(stale.public_bytes(serialization.Encoding.DER))

    server = {"certificate": ca.server(tmp_path / "host.pem"), "client_ca": folder}
    tables = {"server": server, "plugins.map.rules": EVERYONE}
    with serving(tmp_path, tables, kind=TlsService) as service:

        def is_let_in(token=None, **options):
            try:
                return bool(service.client_for(token, **options).whoami())
            except NotAuthenticated as refusal:
                assert "is revoked" in str(refusal)  # noqa: PT017
                return False

        def client_of(authority):
            bundle = authority.issue_cert("ann@example.org").private_key_and_cert_chain_pem
            bundle.write_to_path(path := tmp_path / "client.pem")
            return path

        admitted = [is_let_in(certificate=client_of(each)) for each in (withdrawn, sound, unlisted)]
        assert admitted == [False, True, True]

        ann, ben = ca.client("CN=Ann"), ca.client("CN=Ben")
        token = service.client_for(None, certificate=ann).create_token().secret
        ca.revoke(ann)
        eventually(lambda: not is_let_in(token))
        assert (is_let_in(certificate=ann), is_let_in(certificate=ben)) == (False, True)
