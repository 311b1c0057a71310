"""A user's files without a job: within the site's roots, and only for whom a job would do too."""

import json
import os
import pwd

import pytest

from besgate.config import Config, load_config
from besgate.hookspecs import Submitter
from besgate.model import ConfigError, FileError, InvalidRequest, NotAuthorized, UnknownFile
from besgate.service.submit.admission import Admission
from support import ROOT
from support.service import install_plugin, serving

ME = pwd.getpwuid(os.getuid())
ODD = "a b%41?#&+é'\n.txt"
PLUGIN = """
import attrs

@hookimpl
def besgate_admit(job, submitter):
    if submitter.owner == "menu":
        raise UnsupportedFeature("you run only our programs", ["executable"])
    if submitter.owner == "wrapped":
        return attrs.evolve(job, executable="/opt/gatekeeper")
    raise UnsupportedFeature("name your project", ["project"])

@hookimpl
def besgate_launch(submitter):
    return Launch(sandbox=["/bin/false"]) if submitter.identity.startswith("guest via") else None
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    for name in (ME.pw_name, "shared", "outside"):
        (root / name).mkdir()
    (root / "outside/secret").write_text("secret")
    tables = {
        "files.roots": [f"{root}/{{account}}", root / "shared"],
        "plugins.map.rules": [{"identity": "gateway", "portal": True}],
    }
    with serving(root, tables, install_plugin(root, PLUGIN)) as service:
        yield service


@pytest.fixture
def files(service):
    return service.client.user_files()


@pytest.fixture
def there(service, tmp_path):
    (there := service.root / ME.pw_name / tmp_path.name).mkdir()
    return there


def test_a_tree_there_and_back_and_only_what_has_changed(service, files, there, tmp_path):
    (here := tmp_path / "tree/inner").mkdir(parents=True)
    contents = {ODD: b"odd", "empty": b"", "big": os.urandom(3_000_000)}
    for name, content in contents.items():
        (here / name).write_bytes(content)
    remote, back = f"{there}/new/tree", tmp_path / "back"
    assert len(files.put(here.parent, remote)) == len(files.fetch(remote, back)) == 3
    for copy in (there / "new/tree/inner", back / "inner"):
        assert {path.name: path.read_bytes() for path in copy.iterdir()} == contents
    assert (files.put(here.parent, remote), files.fetch(remote, back)) == ([], [])
    assert len(service.audit("upload", file=f"{remote}/inner/big", account=ME.pw_name)) == 1
    asked = {"params": {"path": f"{remote}/inner/{ODD}"}, "headers": {"Range": "bytes=1-"}}
    assert service.http("GET", "/api/v1/files/content", **asked).content == b"dd"


def test_a_listing_is_one_directory_as_ls_shows_it(service, files, there):
    files.mkdir(f"{there}/dir/deeper")
    files.mkdir(f"{there}/dir/deeper")
    (there / ".file").write_text("four")
    (there / ".file").chmod(0o640)
    (there / "link").symlink_to("nowhere")
    os.mkfifo(there / "pipe")
    listed = files.list(str(there))
    assert [(entry.name, entry.kind, entry.target) for entry in listed.entries] == [
        (".file", "file", None),
        ("dir", "directory", None),
        ("link", "link", "nowhere"),
        ("pipe", "other", None),
    ]
    (file,) = files.list(f"{there}/.file").entries
    assert (listed.path, file.size, file.mode) == (str(there), 4, "-rw-r-----")
    assert service.audit("make directory", file=f"{there}/dir/deeper")
    with pytest.raises(FileError, match="Not a directory"):
        files.mkdir(f"{there}/.file")
    with pytest.raises(UnknownFile, match="there is no file"):
        files.list(f"{there}/none")


def test_contents_go_only_when_asked_and_never_through_a_link(service, files, there):
    (there / "dir/empty").mkdir(parents=True)
    for link in (there / "dir/out", there / "out"):
        link.symlink_to(service.root / "outside")
    with pytest.raises(FileError, match="is not empty; ask for a recursive"):
        files.remove(f"{there}/dir")
    files.remove(f"{there}/dir/empty")
    files.remove(f"{there}/out/", recursive=True)
    files.remove(f"{there}/dir", recursive=True)
    assert list(there.iterdir()) == []
    assert (service.root / "outside/secret").exists()
    assert service.audit("remove", file=f"{there}/dir/empty")
    assert service.audit("remove tree", file=f"{there}/dir")
    with pytest.raises(UnknownFile):
        files.remove(f"{there}/dir")
    with pytest.raises(FileError, match="one of the site's roots"):
        files.remove(f"{service.root}/shared/.", recursive=True)


@pytest.mark.parametrize(
    ("path", "error", "cause"),
    [
        ("{root}/outside/secret", FileError, "outside the directories that the site allows: /"),
        ("{root}/shared-not/secret", FileError, "outside the directories"),
        ("{there}/out/secret", FileError, "by a symbolic link"),
        ("{there}/../../outside/secret", InvalidRequest, "no `..`"),
        ("{there}/a\0b", InvalidRequest, "printable"),
    ],
)
def test_nothing_leads_out_of_the_roots(service, files, there, tmp_path, path, error, cause):
    (there / "out").symlink_to(outside := service.root / "outside")
    path = path.format(root=service.root, there=there)
    for act in (files.list, files.mkdir, files.remove, lambda path: files.fetch(path, tmp_path)):
        with pytest.raises(error, match=cause):
            act(path)
    for method in ("GET", "PUT"):
        reply = service.http(method, "/api/v1/files/content", params={"path": path})
        assert cause in reply.json()["detail"]
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("secret", "secret")]


def test_a_link_may_lead_to_another_root(service, files, there, tmp_path):
    (service.root / "shared/data").write_text("data")
    (there / "shared").symlink_to(service.root / "shared")
    (there / "out").symlink_to(service.root / "outside")
    with pytest.raises(FileError, match=r"not all was fetched: .*/out leads out"):
        files.fetch(str(there), tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["shared", "data"]


def test_only_for_those_whose_jobs_could(service, there):
    portal = service.add_user("gateway")
    for client, user, cause in [
        (service.client_for(portal, on_behalf_of="bob"), None, "not known to be your own shell"),
        (service.client_for(portal, on_behalf_of="guest"), None, "run in a sandbox"),
        (service.client_for(service.add_user("menu")), None, "only our programs"),
        (service.client_for(service.add_user("wrapped")), None, "chooses what your jobs run"),
        (service.client, "another", "may not run as another"),
    ]:
        with pytest.raises(NotAuthorized, match=cause):
            client.user_files(user=user).list(str(there))


def test_a_site_of_templates_alone_confines_everyone():
    templates = {"directory": str(ROOT / "examples/templates"), "only": True}
    config = Config(plugins={"templates": templates})
    admission = Admission(config, config.open_hooks(), lambda _: None)
    assert "only its templates' programs" in admission.confinement(Submitter("a", "a"), "a")


def test_no_roots_turn_it_off(start_service):
    with pytest.raises(NotAuthorized, match=r"files\.roots is empty"):
        start_service({"files.roots": []}).client.user_files().list()


@pytest.mark.parametrize("root", ["", "data", "~ann", "/a/../b", "/scratch/{user}", "/p/$USER"])
def test_a_wrong_root_stops_the_start(tmp_path, root):
    (tmp_path / "c.toml").write_text(f"files.roots = {json.dumps(['~/ok', root])}")
    with pytest.raises(ConfigError, match="roots: ") as refusal:
        load_config(tmp_path / "c.toml")
    assert repr(root) in str(refusal.value)


def test_the_commands(service, there, tmp_path):
    def cli(*words):
        return service.cli("files", *words, cwd=tmp_path)

    (tmp_path / "data").write_text("data")
    (there / ".hidden").touch()
    (there / "link").symlink_to("in/data")
    assert cli("mkdir", there / "empty").returncode == 0
    sent = cli("put", "data", "--to", there / "in", "--json")
    assert json.loads(sent.stdout) == [f"{there}/in/data"]
    rows = [line.strip().split("  ") for line in cli("ls", there).stdout.splitlines()[1:]]
    assert [(row[0][0], row[-1].strip()) for row in rows] == [
        ("d", "empty"),
        ("d", "in"),
        ("l", "link -> in/data"),
    ]
    got = cli("fetch", there / "none", there / "in", "--to", "back")
    assert (got.returncode, (tmp_path / "back/in/data").read_text()) == (1, "data")
    assert cli("rm", "-r", there).returncode == 0
    assert not there.exists()
