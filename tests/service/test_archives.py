"""Many files, or many jobs' states or output, in one request."""

import contextlib
import gzip
import io
import json
import os
import random
import subprocess
import tarfile
from pathlib import Path

import pytest

from besgate import Client
from besgate.model import FileError, ServiceUnavailable
from support import sh
from support.proxy import Proxy

BIG = random.Random(5).randbytes(5_000_000)


def archive(*members):
    """Each is a name, the content, and any other fields of its header."""
    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w") as tar:
        for name, content, *fields in members:
            member = tarfile.TarInfo(name)
            for key, value in dict(*fields, size=len(content)).items():
                setattr(member, key, value)
            tar.addfile(member, io.BytesIO(content))
    return whole.getvalue()


def tree_at(top):
    files = (path for path in Path(top).rglob("*") if path.is_file())
    return {str(path.relative_to(top)): path.read_bytes() for path in files}


def write_tree(top, contents):
    for name, content in contents.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content)
    return top


def unpack(service, job, body, **query):
    return service.http("POST", f"/api/v1/jobs/{job.id}/unpack", data=body, params=query)


@pytest.fixture
def job(service):
    return service.client.submit(sh("true", await_uploads=True))


@pytest.fixture
def proxy(service):
    with contextlib.closing(Proxy(service.port)) as proxy:
        yield proxy


@pytest.mark.parametrize("own", [False, True], ids=["a job's", "a user's"])
def test_a_tree_takes_few_requests_and_each_upload_is_audited(service, job, proxy, tmp_path, own):
    contents = {f"d{n % 7}/{n}": b"%d" % n * (n % 5) for n in range(1100)} | {"d3/big": BIG}
    tree, client = write_tree(tmp_path / "tree", contents), Client(proxy.url, service.token)
    there = f"{service.root}/own/tree" if own else "tree"
    files, first = (client.user_files(), ()) if own else (client, (job.id,))
    assert len(files.put(*first, tree, there)) == len(contents)
    assert len(files.fetch(*first, there, tmp_path / "back")) == len(contents)
    assert tree_at(Path(job.directory, there)) == tree_at(tmp_path / "back") == contents
    assert len(proxy.requests) == 5  # two listings, one archive up and two down
    entries = map(json.loads, (service.state / "audit.log").read_text().splitlines())
    uploads = [e for e in entries if e["action"] == "upload"]
    named = [e["file"] for e in uploads if e.get("job") == (None if own else job.id)]
    assert sorted(named) == sorted(f"{there}/{name}" for name in contents)


def test_the_paths_of_one_command_share_an_archive(service, job, proxy, tmp_path):
    write_tree(tmp_path, contents := {"a": b"a", "b": b"b", "d/c": b"c"})
    options = {"environment": service.client_environment | {"BESGATE_URL": proxy.url}}
    (there := service.root / "shared").mkdir()
    for words in (("put", job.id), ("files", "put", "--to", there)):
        assert service.cli(*words, "a", "b", "d", cwd=tmp_path, **options).returncode == 0
    assert (tree_at(job.directory), tree_at(there)) == (contents, contents)
    assert proxy.count("/unpack") == 2
    (there / "other/a").mkdir(parents=True)
    ran = service.cli("files", "put", "--to", there / "other", "a", "b", cwd=tmp_path)
    assert (ran.returncode, "a is a directory" in ran.stderr) == (1, True)
    assert tree_at(there / "other") == {"b": b"b"}


@pytest.mark.parametrize("form", ["gnu", "pax", "ustar"])
def test_the_tar_program_writes_and_reads_them(service, job, tmp_path, form):
    long = f"d/{'é' * 40}/{'n' * 90}"
    tree = write_tree(tmp_path / "tree", {long: b"long", "d/tool": b"#!", "empty": b""})
    (tree / "d").chmod(0o750)
    (tree / "d/tool").chmod(0o4710)
    os.utime(tree / "d/tool", (5, 5))
    body = subprocess.check_output(["tar", "-c", f"--format={form}", "-C", tree, "."])
    assert unpack(service, job, body, path="in").json() == {"files": 3}
    paths = {"paths": [f"in/{name}" for name in tree_at(tree)]}
    reply = service.http("POST", f"/api/v1/jobs/{job.id}/pack", json=paths)
    subprocess.run(["tar", "-x", "-C", tmp_path], input=reply.content, check=True)
    for copy in (Path(job.directory, "in"), tmp_path / "in"):
        assert tree_at(copy) == tree_at(tree)
        assert [(copy / n).stat().st_mode & 0o7777 for n in ("d", "d/tool")] == [0o750, 0o710]
        assert (copy / "d/tool").stat().st_mtime == 5


BAD = {
    "no whole tar archive": b"",
    "stops before the end mark": archive(("f", BIG))[:4_000_000],
    "no tar archive after 0 files": b"text" * 200,
    "compressed": gzip.compress(archive(("f", b"x"))),
    "goes on after its end": archive(("f", b"x")) + b"more",
    "'../f' in the archive": archive(("../f", b"x")),
    "relative path": archive(("/f", b"x")),
    "printable text, not 'a\\x01'": archive(("f", b"x"), ("a\x01", b"x")),
    "'l' in the archive is not a regular": archive(("l", b"", {"type": tarfile.SYMTYPE})),
    "'h' in the archive is not a regular": archive(("h", b"", {"type": tarfile.LNKTYPE})),
    "impossible size or time": archive(("f", b"", {"pax_headers": {"mtime": "nan"}})),
    "sparse": archive(("f", b"", {"pax_headers": {"GNU.sparse.major": "1"}})),
    "malformed pax": archive(("x", b"0 a=b\n", {"type": tarfile.XHDTYPE})),
    "extended header of over": archive(("f", b"", {"pax_headers": {"comment": "x" * 70_000}})),
    "over 256 directories deep": archive(("d/" * 300 + "f", b"")),
    "over 4,096 characters": archive(("d/" * 3000 + "f", b"")),
}


@pytest.mark.parametrize("said", BAD)
def test_a_bad_archive_is_named_and_leaves_nothing(service, job, said):
    reply = unpack(service, job, BAD[said])
    assert reply.status_code in (400, 413)
    assert said in reply.json()["detail"]
    assert tree_at(job.directory) == {}


def test_every_file_passes_the_guards(service, tmp_path):
    (outside := tmp_path / "kept").write_text("kept")
    job = service.run(sh(f"ln -s '{tmp_path}' out; ln -s '{outside}' link; touch fine"))
    for name in ("out/kept", "link"):
        put = unpack(service, job, archive(("first", b"x"), (name, b"x")))
        got = service.http("POST", f"/api/v1/jobs/{job.id}/pack", json={"paths": ["fine", name]})
        for reply in (put, got):
            assert (reply.status_code, f"{name} leads out" in reply.text) == (409, True)
    for paths in (["fine", "../stdout"], [], ["fine"] * 1001):
        reply = service.http("POST", f"/api/v1/jobs/{job.id}/pack", json={"paths": paths})
        assert reply.status_code == 400
    assert (outside.read_text(), sorted(os.listdir(job.directory))) == (  # noqa: PTH208
        "kept",
        ["fine", "link", "out"],
    )


def test_a_file_that_goes_after_the_listing_costs_only_itself(service, job, proxy, tmp_path):
    contents = {str(n): b"x" for n in range(10)}
    service.client.put(job.id, write_tree(tmp_path / "tree", contents))
    proxy.lose_request, proxy.meanwhile = "/pack", Path(job.directory, "tree/4").unlink
    with pytest.raises(FileError, match=r"fetched: the job has no file tree/4$"):
        Client(proxy.url, service.token).fetch(job.id, "tree", tmp_path / "back")
    assert tree_at(tmp_path / "back").keys() == contents.keys() - {"4"}


def test_no_name_in_a_reply_chooses_where_a_file_goes(service, job, proxy, tmp_path):
    service.client.put(job.id, write_tree(tmp_path / "tree", {"f": b"x"}))
    reply = service.http("POST", f"/api/v1/jobs/{job.id}/pack", json={"paths": ["tree/f"]})
    for name in ("tree/other", "../f", f"{tmp_path}/f"):
        proxy.rewrite = {reply.content: archive((name, b"x"))}
        with pytest.raises(ServiceUnavailable):
            Client(proxy.url, service.token).fetch(job.id, "tree", tmp_path / "back")
    assert tree_at(tmp_path) == {"tree/f": b"x"}


def test_the_logs_of_a_sweep_take_few_requests(service, proxy):
    sweep = service.run(sh("echo out{i}; [ {i} = 2 ] || echo err{i} >&2", sweep={"i": "1..4"}))
    environment = service.client_environment | {"BESGATE_URL": proxy.url}
    for flags in ((), ("--follow",)):
        proxy.requests.clear()
        ran = service.cli("logs", *flags, sweep.id, environment=environment)
        assert ran.stdout.split() == ["out1", "out2", "out3", "out4"]
        assert ran.stderr.split() == ["err1", "err3", "err4"]
        assert len(proxy.requests) == 3


def test_status_and_wait_look_jobs_up_together(service, proxy):
    ids = [service.run(sh("true")).id for _ in range(3)]
    environment = service.client_environment | {"BESGATE_URL": proxy.url}
    for command in ("status", "wait"):
        ran = service.cli(command, "--json", *ids, environment=environment)
        assert [job["id"] for job in json.loads(ran.stdout)] == ids
    assert len(proxy.requests) == 2


def test_output_that_is_cut_off_goes_on_where_it_ended(service, proxy):
    ids = [service.run(sh(f"seq {n}000")).id for n in (1, 2, 3)]
    whole = service.http("GET", "/api/v1/output", params={"jobs": ",".join(map(str, ids))}).content
    proxy.rewrite = {whole[whole.index(b"\n2500\n") :]: b""}
    got = dict.fromkeys(ids, b"")
    for job_id, _, piece in Client(proxy.url, service.token).read_outputs(ids):
        got[job_id] += piece
    assert got == {job_id: service.client.output(job_id) for job_id in ids}
    assert [proxy.count(f"/jobs/{job_id}/") for job_id in ids] == [0, 0, 2]


def test_directories_are_no_more_open_than_their_entries(service, job):
    """That of `.` stands for the `path`, and one that is missing hides none above it."""
    private = {"type": tarfile.DIRTYPE, "mode": 0o700}
    body = archive((".", b"", private), ("./a", b"", private), ("./a/b/f", b"x"))
    assert unpack(service, job, body, path="in").json() == {"files": 1}
    made = [Path(job.directory, name) for name in ("in", "in/a")]
    assert [each.stat().st_mode & 0o777 for each in made] == [0o700, 0o700]
