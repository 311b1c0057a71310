"""Inputs that are linked rather than copied. Whatever becomes of the job, the original stays."""

import os
import pwd
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
import pytest

from besgate import Job, Staging
from besgate.cli.in_and_out import transfer_options
from besgate.jsdl import read_job, write_job
from besgate.model import FileError, InvalidRequest
from support import eventually, sh


def linked(name, original, **options):
    return Staging(name, source=original.as_uri(), link=True, **options)


@pytest.fixture
def data(tmp_path):
    """A directory that must come through the test as it was."""

    def state():
        statuses = ((path, path.lstat()) for path in (data, *data.rglob("*")))
        return {path: (s.st_ino, s.st_mode, s.st_mtime_ns) for path, s in statuses}

    (data := tmp_path / "the data 100%").mkdir()
    (data / "inner").mkdir(0o500)
    (data / "file").write_text("content")
    before = state()
    yield data
    assert state() == before


@pytest.mark.parametrize("fate", ["purge", "expiry", "delete"])
def test_the_original_outlives_the_link(service, data, gate, fate):
    originals = {"dir": data, "in/file": data / "file"}
    staging = [linked(name, path, delete=fate == "delete") for name, path in originals.items()]
    end = datetime.now(UTC) + timedelta(seconds=2) if fate == "expiry" else None
    job = service.client.submit(gate.job(staging=staging, termination_time=end))
    links = [Path(job.directory, name) for name in originals]
    eventually(links[-1].is_symlink)
    assert [link.readlink() for link in links] == list(originals.values())
    gate.open()
    if fate == "purge":
        service.client.purge(service.client.wait(job.id, 60).id)
    eventually(lambda: not any(map(os.path.lexists, links)))


def test_links_are_neither_fetched_nor_delivered_nor_written_through(service, data, tmp_path):
    flags = "--link", data, "--link", f"one={data}/file", "--out", f".={tmp_path.as_uri()}/out"
    submitted = service.cli("submit", *flags, "--", "sh", "-c", "cat one the*/file >result")
    job = service.client.wait(int(submitted.stdout), 60)
    assert job.outcome == "succeeded", job.reason
    assert service.cli("fetch", job.id, "--to", tmp_path / "got").returncode == 0
    for copy in (tmp_path / "got", tmp_path / "out"):
        assert [(p.name, p.read_text()) for p in copy.iterdir()] == [("result", "content" * 2)]
    with pytest.raises(FileError, match="by a symbolic link"):
        service.client.put(job.id, tmp_path / "got/result", "one")


def test_a_link_to_where_the_job_runs_is_the_original(service, data):
    staging = [linked(name, data / name, delete=True) for name in ("file", "inner")]
    job = service.run(sh("cat file", working_directory=str(data), staging=staging))
    assert service.client.output(job.id) == b"content"


def test_a_link_from_home(service):
    staging = [Staging("home", source="file:///~", link=True)]
    job = service.run(sh("readlink home; rm home", staging=staging))
    assert service.client.output(job.id).decode().strip() == pwd.getpwuid(os.getuid()).pw_dir


def test_what_cannot_be_linked_fails_the_job(service, data):
    for entry, cause in [
        (linked("new", data / "none"), "there is no such file"),
        (linked("inner", data / "file"), "a directory of that name"),
        (linked("file", data / "inner", creation="dontOverwrite"), "exists already"),
    ]:
        job = service.run(sh("true", working_directory=str(data), staging=[entry]))
        assert (job.outcome, cause in job.reason) == ("staging", True), job.reason


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"source": None}, "needs a file: source"),
        ({"source": "https://example.org/a"}, "needs a file: source"),
        ({"target": "file:///b"}, "no target"),
        ({"creation": "append"}, "no append"),
        ({"file": "."}, "not replaced by a link"),
    ],
)
def test_what_a_link_cannot_be(fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        Staging(**{"file": "a", "source": "file:///a", "link": True} | fields)


def test_in_jsdl():
    job = Job("true", staging=[Staging("a", source="file:///a", link=True)])
    document = write_job(job)
    assert document.findtext(".//{*}DataStaging/{urn:besgate:jsdl:1}Link") == "true"
    assert read_job(document).job == job


@pytest.mark.parametrize(
    ("text", "name", "source"),
    [
        ("/data/year=2026/", "year=2026", "file:///data/year%3D2026"),
        ("in/ref=/a b", "in/ref", "file:///a%20b"),
        ("runs/{n}", "{n}", "file:///~/runs/{n}"),
        ("~/data", "data", "file:///~/data"),
    ],
)
def test_the_flag(text, name, source):
    command = click.command()(transfer_options(lambda inputs, outputs: inputs))
    (entry,) = command(["--link", text], standalone_mode=False)
    assert entry == Staging(name, source=source, link=True)
