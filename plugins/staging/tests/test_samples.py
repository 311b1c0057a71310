"""Other products' documents that stage by FTP."""

import re

import attrs
import pytest

from besgate.jsdl import read_description
from support import servers, shared
from support.soap import Soap


def sample(number):
    (path,) = shared("standards/jsdl").glob(f"{number}-*.jsdl")
    return re.sub(r"<\?xml.*?\?>", "", path.read_text(encoding="utf-8-sig"))


@pytest.mark.parametrize(
    ("number", "outputs"),
    [
        (11, {"sampledata/fzj_unicore.txt": "ftp"}),
        (15, {f"public/output/file-purestaging-{n}.txt": t for n, t in ((1, "http"), (2, "ftp"))}),
        (16, {"public/output/stdout.txt": "ftp"}),
    ],
)
def test_samples_that_stage(service, ftp_server, tmp_path, number, outputs):
    for name in ("sampledata/sample1.txt", "public/input/file.txt", "public/input-file.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("ftp")
    with ftp_server(tmp_path) as port, servers.scripted() as web:
        web.answers["/test_data/download/helloworld.txt"] = b"http"
        web.answers["/test_data/download/concat.sh"] = b'#!/bin/sh\ncat "$@"'
        document = sample(number)
        for theirs, ours in {
            "18021": str(port),
            "http://127.0.0.1:18080": web.url,
            "example-password": servers.PASSWORD,
            "anonymous:anonymous": "alice:s3cret%20p%40ss%3Aw%2Frd",
        }.items():
            document = document.replace(theirs, ours)
        job = service.client.wait(Soap(service).create(document).job_id, 60)
    assert job.outcome == "succeeded", job.reason
    assert {name: (tmp_path / name).read_text() for name in outputs} == outputs
    assert b"s3cret" not in Soap(service).documents(job.id).content


def test_genesis_iis_sftp_sample_is_accepted_with_its_credentials(service):
    job = read_description(sample(23).encode()).job
    assert {(e.source or e.target)[:5] for e in job.staging} == {"sftp:"}
    assert {entry.credential.password for entry in job.staging} == {"example-password"}
    service.client.cancel(service.client.submit(attrs.evolve(job, await_uploads=True)).id)
