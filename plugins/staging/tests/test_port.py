"""The SOAP staging port, through zeep and by hand."""

import asyncio
import random
from pathlib import Path

import pytest
import requests
import zeep
from zeep.wsse.username import UsernameToken

from besgate.model import InvalidRequest
from besgate_staging.mtom import Mtom
from besgate_staging.port import NAMESPACE, PORT
from support import sh
from support.service import http
from support.soap import Soap, reference

CONTENT = random.Random(1).randbytes(20_000_000) + b"\r\n--edge-"
MULTIPART = 'multipart/related; type="application/xop+xml"; boundary=edge; start="<root>"'
INCLUDE = '<xop:Include xmlns:xop="http://www.w3.org/2004/08/xop/include" href="cid:a%40b"/>'


def envelope(soap, operation, job, **children):
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in children.items())
    return soap.envelope(
        f"<{operation} xmlns='{NAMESPACE}'>{reference(job.id)}{inner}</{operation}>"
    )


def package(*parts, end=b"--edge--\r\n"):
    return b"".join(b"--edge\r\nContent-ID: <%s>\r\n\r\n%s\r\n" % part for part in parts) + end


def put(service, job, *attachments, name="data", **options):
    soap = Soap(service, path="/bes/staging")
    root = envelope(soap, "PutFile", job, FileName=name, Content=INCLUDE).encode()
    body = package((b"root", root), *attachments, **options)
    return http("POST", soap.url, data=body, headers={"Content-Type": MULTIPART})


@pytest.fixture
def job(service):
    return service.client.submit(sh("cat data small >both", await_uploads=True))


def test_a_whole_job_by_soap(service, job):
    assert put(service, job, (b"other", b"skipped"), (b"a@b", CONTENT)).status_code == 200
    with requests.Session() as session:
        session.trust_env = False
        wsdl, token = f"{service.url}/bes/staging?wsdl", UsernameToken("admin", service.token)
        port = zeep.Client(wsdl, wsse=token, transport=zeep.Transport(session=session)).service
        activity = {"Address": f"{service.url}/bes/activities/{job.id}"}
        assert port.PutFile(activity, "small", Content=b"\0inline").Size == 7
        port.StartActivity(activity)
        assert service.client.wait(job.id, 60).outcome == "succeeded"
        assert [file.FileName for file in port.ListFiles(activity)] == ["both", "data", "small"]
        assert port.GetFile(activity, "small").Content == b"\0inline"
    assert Path(job.directory, "both").read_bytes() == CONTENT + b"\0inline"
    soap = Soap(service, path="/bes/staging")
    reply = http("POST", soap.url, data=envelope(soap, "GetFile", job, FileName="data"))
    assert reply.headers["content-type"].startswith("multipart/related")
    assert b"\r\n\r\n" + CONTENT + b"\r\n--" in reply.content


def test_many_files_in_one_message(service, job):
    contents = {"inline": b"x", "d/big": CONTENT[-3_000_000:], "empty": b"", "last": b"\0last"}
    uploads = "".join(
        f"<Upload><FileName>{name}</FileName><Content>"
        f"{'eA==' if name == 'inline' else INCLUDE.replace('a%40b', name)}</Content></Upload>"
        for name in contents
    )
    soap = Soap(service, path="/bes/staging")
    root = soap.envelope(f"<PutFiles xmlns='{NAMESPACE}'>{reference(job.id)}{uploads}</PutFiles>")
    attachments = [(name.encode(), contents[name]) for name in ("last", "d/big", "empty")]
    body = package((b"root", root.encode()), *attachments)
    assert http("POST", soap.url, data=body, headers={"Content-Type": MULTIPART}).ok
    assert {name: Path(job.directory, name).read_bytes() for name in contents} == contents
    with requests.Session() as session:
        session.trust_env = False
        wsdl, token = f"{service.url}/bes/staging?wsdl", UsernameToken("admin", service.token)
        port = zeep.Client(wsdl, wsse=token, transport=zeep.Transport(session=session)).service
        activity = {"Address": f"{service.url}/bes/activities/{job.id}"}
        got = port.GetFiles(activity, list(contents))
    assert {each["File"].FileName: each["Content"] or b"" for each in got} == contents


@pytest.mark.parametrize(
    ("attachments", "options", "said"),
    [
        ([(b"a@b", b"half")], {"end": b""}, "stops before its closing boundary"),
        ([(b"a@b", b"whole"), (b"c", b"half")], {"end": b""}, "stops before its closing boundary"),
        ([(b"c", b"")], {}, "no such attachment"),
        ([(b"a@b>\r\nContent-Transfer-Encoding: base64\r\nX: <", b"eA==")], {}, "are binary"),
        ([(b"a@b", b"")], {"name": "../stdout"}, "relative path"),
    ],
)
def test_a_bad_upload_changes_nothing(service, job, attachments, options, said):
    reply = put(service, job, *attachments, **options)
    assert (reply.status_code, said in reply.text) == (500, True), reply.text
    assert list(Path(job.directory).parent.rglob("*.part")) == []
    assert service.client.files(job.id) == ()


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_message_reads_the_same_however_it_is_cut_into_pieces(size):
    async def read(message):
        async def pieces():
            for start in range(0, len(message), size):
                yield message[start : start + size]

        root, rest = await Mtom().unpack(MULTIPART, pieces(), 100)
        return root, [(a.content_id, b"".join([p async for p in a.content])) async for a in rest]

    message = package((b"root", b"<e/>"), (b"urn:a", b"\r\n--edg\r\n"), (b"b", b""))
    for start in (b"", b"\r\n", b"A preamble\r\n"):
        assert asyncio.run(read(start + message)) == (
            b"<e/>",
            [("urn:a", b"\r\n--edg\r\n"), ("b", b"")],
        )
    with pytest.raises(InvalidRequest, match="must be the first part"):
        asyncio.run(read(package((b"a", b""), (b"root", b"<e/>"))))


# What the job's owner, another user, an observer and an administrator get.
TABLE = {"PutFile": "Y-nn", "PutFiles": "Y-nn", "GetFile": "Y-nY", "GetFiles": "Y-nY"}
TABLE |= {"ListFiles": "Y-nY", "StartActivity": "Y-nn"}


def test_a_plain_message_cannot_name_an_attachment(service, job):
    soap = Soap(service, path="/bes/staging")
    message = envelope(soap, "PutFile", job, FileName="data", Content=INCLUDE)
    assert "has no such attachment" in http("POST", soap.url, data=message).text


def test_who_may(service):
    assert [operation.name for operation in PORT.operations] == list(TABLE)
    roles = {"owner": "user", "stranger": "user", "watcher": "observer", "boss": "admin"}
    tokens = {name: service.add_user(name, role) for name, role in roles.items()}
    job = service.client_for(tokens["owner"]).submit(sh("true", await_uploads=True))

    def attempt(operation, name):
        soap = Soap(service, name, tokens[name], path="/bes/staging")
        children = {"FileName": "f"} if operation in ("PutFile", "GetFile", "GetFiles") else {}
        children |= {"Content": "eA=="} if operation == "PutFile" else {}
        if operation == "PutFiles":
            children = {"Upload": "<FileName>f</FileName><Content>eA==</Content>"}
        reply = http("POST", soap.url, data=envelope(soap, operation, job, **children))
        faults = {"NotAuthorizedFault": "n", "UnknownActivityIdentifierFault": "-"}
        return (
            "Y" if reply.ok else next(mark for fault, mark in faults.items() if fault in reply.text)
        )

    assert {op: "".join(attempt(op, name) for name in roles) for op in TABLE} == TABLE


@pytest.mark.parametrize("boundary", ["", "a\rb", "é", "x" * 201])
def test_a_bad_boundary_is_named(boundary):
    unpacking = Mtom().unpack(f'multipart/related; boundary="{boundary}"', None, 1000)
    with pytest.raises(InvalidRequest, match="needs a boundary"):
        asyncio.run(unpacking)
