"""A copy is never more open than its original, replaces nothing newer, and is made however many."""

import os
from pathlib import Path

import pytest

from besgate import Job, Staging
from besgate.model import FileError
from support import sh

SMALL_PAGES = "from besgate.worker import files\nfiles.MAX_LISTED = 4\n"
TREE = {"tree": 0o750, "tree/inner": 0o700, "tree/inner/open": 0o644, "tree/key": 0o400}
TREE |= {"tree/program": 0o700, "tree/group": 0o640}


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree/inner").mkdir(parents=True)
    for name, mode in TREE.items():
        (tmp_path / name).touch()
        (tmp_path / name).chmod(mode)
    return tmp_path / "tree"


def modes_in(folder):
    return {name: Path(folder, name).stat().st_mode & 0o777 for name in TREE}


def mode_of(path):
    return path.stat().st_mode & 0o777


@pytest.fixture
def there(service, request):
    return service.root / request.node.name[:40]


def test_a_users_files_keep_their_modes_both_ways(service, tree, there, tmp_path):
    def there_and_back():
        assert service.cli("files", "put", tree, "--to", there).returncode == 0
        assert service.cli("files", "fetch", there / "tree", "--to", back).returncode == 0

    back = tmp_path / "back"
    there_and_back()
    assert modes_in(there) == modes_in(back) == TREE
    assert mode_of(there) == mode_of(back) == 0o755
    (tree / "inner/open").chmod(0o600)
    there_and_back()
    assert modes_in(there) == modes_in(back) == TREE | {"tree/inner/open": 0o600}


@pytest.mark.parametrize("sweep", [(), ("--sweep", "i=1")])
def test_a_jobs_files_keep_their_modes_both_ways(service, tree, sweep):
    flags = *sweep, "--in", "tree", "--out", "out/tree", "--clean-environment"
    ran = service.cli(
        "run", *flags, "--", "sh", "-c", "mkdir -m 700 out; cp -pR tree out", cwd=tree.parent
    )
    out = tree.parent / ("1/out" if sweep else "out")
    assert (modes_in(out), mode_of(out)) == (TREE, 0o700), ran.stderr


def test_a_replaced_file_is_no_more_open_than_either(service, there, tmp_path):
    there.mkdir()
    for old, new, expected in ((0o644, 0o600, 0o600), (0o600, 0o644, 0o600), (0o664,) * 3):
        for file, mode in ((there / "f", old), (tmp_path / "f", new)):
            file.write_text(f"{file} {old}")
            file.chmod(mode)
        service.client.user_files().put(tmp_path / "f", f"{there}/f")
        assert mode_of(there / "f") == expected


def test_an_upload_that_does_not_say_its_mode_is_private(service, there):
    def put(name, **headers):
        url = "/api/v1/files/content"
        return service.http("PUT", url, params={"path": f"{there}/{name}"}, headers=headers)

    assert (put("a").ok, put("d/b", **{"Besgate-Mode": "710/640"}).ok) == (True, True)
    assert [mode_of(there / name) for name in ("a", "d", "d/b")] == [0o600, 0o710, 0o640]
    assert put("c", **{"Besgate-Mode": "4755"}).status_code == 400


def test_staging_keeps_modes_both_ways(service, tree, tmp_path):
    (work := tmp_path / "work").mkdir()
    for name in ("replaced", "appended"):
        (tmp_path / name).write_text("open")
    staging = [
        Staging("tree", source=f"file://{tree}", target=f"file://{tmp_path}/out/tree"),
        Staging("tree/key", target=f"file://{tmp_path}/replaced"),
        Staging("tree/key", target=f"file://{tmp_path}/appended", creation="append"),
        Staging("tree/key", target=f"file://{tmp_path}/begun", creation="append"),
        Staging("log", source=f"file://{tmp_path}/appended"),
        Staging("log", source=f"file://{tree}/key", creation="append"),
    ]
    ended = service.run(Job("true", working_directory=str(work), staging=staging))
    assert modes_in(work) == modes_in(tmp_path / "out") == TREE, ended.reason
    for name in ("replaced", "appended", "begun", "work/log"):
        assert mode_of(tmp_path / name) == 0o400, name


def test_a_backup_is_private(service, tmp_path):
    words = "backup", "--config", service.config, "--state", service.state, tmp_path / "backup"
    assert service.cli(*words).returncode == 0
    assert mode_of(tmp_path / "backup") == 0o600


def test_a_put_leaves_a_newer_file_unless_forced(service, there, tmp_path):
    (sent := tmp_path / "d").mkdir()
    for name in "ab":
        (sent / name).write_text("old")
        os.utime(sent / name, (5, 5))
    (there / "d").mkdir(parents=True)
    (there / "d/a").write_text("newer")
    kept = service.cli("files", "put", sent, "--to", there)
    assert (kept.returncode, "d/a is newer on the cluster" in kept.stderr) == (1, True)
    assert [(there / "d" / name).read_text() for name in "ab"] == ["newer", "old"]
    assert service.cli("files", "put", sent, "--to", there, "--force").returncode == 0
    assert (there / "d/a").read_text() == "old"

    job = service.run(sh("echo result >a"))
    with pytest.raises(FileError, match="a is newer on the cluster"):
        service.client.put(job.id, sent / "a")
    assert service.client.put(job.id, sent / "a", force=True) == ["a"]


def test_a_tilde_names_no_directory_here_or_in_a_job(service, tmp_path):
    job = service.run(sh("touch a"))
    at_home = service.client_environment | {"HOME": str(tmp_path)}
    assert service.cli("fetch", job.id, "--to=~/x", environment=at_home).returncode == 0
    assert (tmp_path / "x/a").exists()
    assert "`files put`" in service.cli("put", job.id, tmp_path / "x/a", "--to=~/x").stderr


@pytest.mark.timeout(1800)
def test_more_files_than_one_listing_holds_all_come_back(start_service, tmp_path):
    """With ALL_FAULTS, at the real limit, which takes some minutes."""
    count = 100_001 if os.environ.get("ALL_FAULTS") else 25
    (site := tmp_path / "site").mkdir()
    if count < 100_000:
        (site / "sitecustomize.py").write_text(SMALL_PAGES)
    service = start_service(environment={"PYTHONPATH": str(site)})
    names = {f"out/{('a', 'a-b', 'a/b', 'z')[n % 4]}/{n}" for n in range(count)}
    (tmp_path / "names").write_text("\n".join(names))
    script = f"mkdir -p out/a/b out/a-b out/z; xargs touch <'{tmp_path}/names'"
    flags = "--clean-environment", "--out", "out"
    ran = service.cli("run", *flags, "--", "sh", "-c", script, cwd=tmp_path, timeout=3000)
    assert ran.returncode == 0, ran.stderr
    files = (path for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert {str(path.relative_to(tmp_path)) for path in files} == names
    assert len(service.client.files(1)) == count
    assert service.http("GET", "/api/v1/jobs/1/files").status_code == 413
