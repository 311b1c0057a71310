"""A job's files by REST, the client and the command line."""

import os
import pty
import random
import socket
from datetime import UTC, datetime
from pathlib import Path

import click
import pytest

from besgate import Job
from besgate.backend import Rejected
from besgate.cli.in_and_out import InAndOut
from besgate.client.transfers import destinations
from besgate.model import FileError, FileInfo, InvalidRequest, NewFile, NotAuthorized, UnknownFile
from besgate.worker import files
from support import eventually, servers, sh
from support.service import isolated_environment, run_cli

CONTENT = random.Random(3).randbytes(5_000_000)
ODD = "a b/%41?#&+é'\n.txt"


@pytest.fixture(scope="module")
def job(service, tmp_path_factory):
    (big := tmp_path_factory.mktemp("big") / "big").write_bytes(CONTENT)
    job = service.run(sh("ln -s /etc out; mkfifo pipe; ln -s . loop; ln -s big same; mkdir dir"))
    service.client.put(job.id, big)
    return job


def test_a_job_waits_for_its_uploads(service, tmp_path):
    (tmp_path / "program").write_text("#!/bin/sh\necho ran")  # as from Windows, with no mode
    job = service.client.submit(Job("./program", await_uploads=True, clean_environment=True))
    assert service.client.files(job.id) == ()
    service.client.put(job.id, tmp_path / "program")
    service.run(sh("true"))
    assert service.client.get(job.id).reason == "it waits for its uploads"
    for _ in range(2):
        service.client.start(job.id)
    assert service.client.wait(job.id, 60).outcome == "succeeded"
    assert service.client.output(job.id) == b"ran\n"


def test_a_waiting_job_can_be_cancelled(service):
    job = service.client.submit(sh("true", await_uploads=True))
    service.client.cancel(job.id)
    assert service.client.wait(job.id, 60).state == "Cancelled"
    assert service.client.start(job.id).state == "Cancelled"


def test_a_tree_there_and_back_and_only_what_has_changed(service, tmp_path):
    client, (here, back) = service.client, (tmp_path / "tree", tmp_path / "back")
    (here / "a b").mkdir(parents=True)
    files = {ODD: b"odd", "empty": b"", "tool": b"#!"}
    for name, content in files.items():
        (here / name).write_bytes(content)
    (here / "tool").chmod(0o755)
    job = client.submit(sh("true", await_uploads=True))
    assert len(client.put(job.id, here)) == len(client.fetch(job.id, "tree", back)) == 3
    assert {name: (back / name).read_bytes() for name in files} == files
    assert [name for name in files if os.access(back / name, os.X_OK)] == ["tool"]
    assert (client.put(job.id, here), client.fetch(job.id, "tree/", back)) == ([], [])
    (here / ODD).write_bytes(b"ODD")
    assert client.put(job.id, here) == [f"tree/{ODD}"]
    assert client.fetch(job.id, "./tree", back) == [back / ODD]


@pytest.mark.parametrize(
    ("header", "status", "part"),
    [
        ("bytes=1-3", 206, slice(1, 4)),
        ("bytes=2000000-", 206, slice(2_000_000, None)),
        ("bytes=-5", 206, slice(-5, None)),
        ("bytes=4999999-9999999", 206, slice(-1, None)),
        ("bytes=0-1,5-6", 200, slice(None)),
        ("bytes=5000000-", 416, None),
    ],
)
def test_ranges(service, job, header, status, part):
    reply = service.http("GET", f"/api/v1/jobs/{job.id}/files/big", headers={"Range": header})
    assert reply.status_code == status
    assert (
        reply.content == CONTENT[part]
        if part
        else reply.headers["content-range"] == "bytes */5000000"
    )


def test_a_range_of_a_file_that_has_changed_is_all_of_it(service, job):
    path = f"/api/v1/jobs/{job.id}/files/big"
    tag = service.http("GET", path, headers={"Range": "bytes=0-0"}).headers["etag"]
    statuses = [
        service.http("GET", path, headers={"Range": "bytes=0-0", "If-Range": t}).status_code
        for t in (tag, '"old"')
    ]
    assert statuses == [206, 200]


def test_nothing_leads_out_of_the_working_directory(service, job, tmp_path):
    client = service.client
    assert [file.path for file in client.files(job.id)] == ["big", "same"]
    for path, error, said in (
        ("out/passwd", FileError, "leads out"),
        ("../stdout", InvalidRequest, "no `..`"),
        ("/etc/passwd", InvalidRequest, "relative"),
        ("pipe", FileError, "not a regular file"),
        ("none", UnknownFile, "no file none"),
    ):
        with pytest.raises(error, match=said):
            client.files(job.id, path)
    for method, path, status in (
        *(("GET", name, 409) for name in ("out/passwd", "pipe", "dir")),
        *(("PUT", name, 409) for name in ("out/besgate-test", "dir", "big/inside")),
        *((method, "..%2Fstdout", 400) for method in ("GET", "PUT")),
        ("GET", "a%00b", 400),
    ):
        assert service.http(method, f"/api/v1/jobs/{job.id}/files/{path}").status_code == status, (
            path
        )


def test_a_directory_that_is_not_the_jobs_own_is_for_its_owner_alone(service, tmp_path):
    owner = service.client_for(service.add_user("homely", "admin"))
    job = owner.submit(sh("true", working_directory=str(tmp_path)))
    assert owner.files(job.id) == ()
    with pytest.raises(NotAuthorized, match="owner's alone"):
        service.client.files(job.id)


def test_an_upload_that_stops_short_changes_nothing(service, job):
    work = Path(job.directory)
    with socket.create_connection(("127.0.0.1", service.port)) as link:
        head = f"PUT /api/v1/jobs/{job.id}/files/big HTTP/1.1\r\nHost: x\r\n"
        head += "Content-Length: 9000000\r\n"
        link.sendall(
            f"{head}Authorization: Bearer {service.token}\r\n\r\n".encode() + bytes(3_000_000)
        )
        eventually(lambda: list(work.glob(".besgate-*")))
        assert [file.path for file in service.client.files(job.id)] == ["big", "same"]
        link.shutdown(socket.SHUT_WR)
        assert not link.recv(100).startswith(b"HTTP/1.1 2")
    eventually(lambda: not list(work.glob(".besgate-*")))
    assert (work / "big").read_bytes() == CONTENT


@pytest.mark.parametrize("name", ["../x", "d/../../x", "/etc/x", "other/x", "d/link/x"])
def test_a_service_cannot_make_the_client_write_elsewhere(tmp_path, name):
    (tmp_path / "link").symlink_to("/")
    file = FileInfo(path=name, size=0, modified=datetime.now(UTC), executable=False)
    with pytest.raises(FileError):
        destinations((file,), "d", tmp_path)


def test_the_round_trip_in_one_command_with_progress_bars(service, tmp_path):
    (tmp_path / "data.csv").write_bytes(CONTENT)
    (tmp_path / "analyse").write_text('#!/bin/sh\nmkdir results; cat "$1" extra | wc -c >results/n')
    terminal, other_end = pty.openpty()
    with servers.scripted() as web:
        web.answers["/extra"] = b"12"
        words = f"--in data.csv --in {web.url}/extra --out results/ --out results/n={web.url}/n"
        command = "run", "--clean-environment", *words.split(), "--", "./analyse", "data.csv"
        service.environment["TERM"] = "xterm"
        ran = service.cli(*command, cwd=tmp_path, capture_output=False, stderr=other_end)
    assert ran.returncode == 0
    assert (tmp_path / "results/n").read_bytes() == web.answers["/n"] == b"5000002\n"
    assert b"MiB" in os.read(terminal, 1 << 20)


def test_what_is_missing_is_said(service, tmp_path):
    before = len(list(service.client.jobs()))
    absent = service.cli("run", "--in", "none", "--", "true", cwd=tmp_path)
    assert (absent.returncode, "none does not exist" in absent.stderr) == (125, True)
    assert len(list(service.client.jobs())) == before
    unmade = service.cli("run", "--out", "none", "--", "true", cwd=tmp_path)
    assert (unmade.returncode, "has no file none" in unmade.stderr) == (125, True)


def test_put_ls_and_get(service, tmp_path):
    (tmp_path / "in").write_text("text")
    job = service.client.submit(sh("cp sub/in out", await_uploads=True))
    assert (
        "sent 1 file"
        in service.cli("put", job.id, "in", "--to", "sub", "--start", cwd=tmp_path).stderr
    )
    service.client.wait(job.id, 60)
    assert [row.split()[-1] for row in service.cli("ls", job.id).stdout.splitlines()] == [
        "FILE",
        "out",
        "sub/in",
    ]
    assert "got 2 files" in service.cli("fetch", job.id, "--to", "got", cwd=tmp_path).stderr
    assert (
        "nothing had changed"
        in service.cli("fetch", job.id, "out", "--to", "got", cwd=tmp_path).stderr
    )
    assert (tmp_path / "got/out").read_text() == "text"
    assert service.cli("fetch", job.id, "out", "--json", cwd=tmp_path).stdout == '[\n  "out"\n]\n'


def test_a_file_that_is_replaced_meanwhile_never_arrives_mixed(service, tmp_path):
    job = service.run(sh("head -c 60000000 /dev/zero >state; tr '\\0' x <state >next"))
    newer = Path(job.directory, "next")

    def replace(*_):
        if newer.exists():
            newer.replace(newer.with_name("state"))

    service.client.fetch(job.id, "state", tmp_path / "state", progress=replace)
    assert (tmp_path / "state").read_bytes().count(b"x") == 60_000_000


def test_fetch_gets_what_it_can_and_names_the_rest(service, job, tmp_path):
    (tmp_path / "same").write_text("my edits")
    with pytest.raises(
        FileError, match=r"out leads out.*pipe is not a regular.*same is newer here"
    ):
        service.client.fetch(job.id, ".", tmp_path)
    assert [(tmp_path / n).read_bytes() for n in ("big", "same")] == [CONTENT, b"my edits"]
    assert service.client.fetch(job.id, "same", tmp_path / "same", force=True) == [
        tmp_path / "same"
    ]


@pytest.mark.parametrize("inputs", [[""], ["/a/data", "/b/data"], ["http://[::1/x"]], ids=str)
def test_inputs_that_cannot_be_meant(inputs):
    with pytest.raises((click.UsageError, InvalidRequest)):
        InAndOut.plan(sh("true"), inputs, [])


def test_a_repeated_key_uploads_nothing_into_a_job_that_has_run(service, tmp_path):
    (tmp_path / "f").write_text("in ")
    command = "submit", "--key", "once", "--in", "f", "--", "sh", "-c", "printf out >>f"
    job = service.client.wait(int(service.cli(*command, cwd=tmp_path).stdout), 60)
    assert int(service.cli(*command, cwd=tmp_path).stdout) == job.id
    assert Path(job.directory, "f").read_text() == "in out"


def test_a_private_round_trip_leaves_no_copies(tmp_path):
    (tmp_path / "in").write_text("text")
    command = "run", "--in", "in", "--out", "d", "--", "sh", "-c", "mkdir d; cp in d/out"
    ran = run_cli(*command, environment=isolated_environment(tmp_path), cwd=tmp_path)
    assert (ran.returncode, (tmp_path / "d/out").read_text()) == (0, "text")
    assert list((tmp_path / "cache/besgate").iterdir()) == []


def test_every_directory_that_an_upload_makes_is_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(files.confinement, "flush", (flushed := []).append)
    place = files.NamedFile(None, tmp_path, "a/b/f")
    uploads = (files.Upload(NewFile("a/b/f"), "0" * 24), files.Upload(NewFile("a/b/g"), "1" * 24))
    files.write_drafts(place, uploads, b"")
    files.commit_drafts(place, uploads)
    assert sorted(flushed) == [tmp_path, tmp_path / "a", tmp_path / "a/b"]


def test_a_link_that_is_swapped_in_during_an_upload_is_not_followed(tmp_path):
    (work := tmp_path / "work").mkdir()
    (outside := tmp_path / "outside").write_text("kept")
    place, first = files.NamedFile(tmp_path, work, "f"), files.Upload(NewFile("f"), "0" * 24, 0, 5)
    files.write_drafts(place, (first,), b"first")
    (draft,) = work.iterdir()
    draft.unlink()
    draft.symlink_to(outside)
    for step in (
        lambda: files.write_drafts(place, (files.Upload(first.file, first.token, 1, 1),), b"x"),
        lambda: files.commit_drafts(place, (first,)),
    ):
        with pytest.raises(Rejected, match="symbolic links"):
            step()
    assert outside.read_text() == "kept"
