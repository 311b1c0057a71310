"""JSDL's FileSystem and filesystemName."""

from pathlib import Path

import pytest

from besgate import Client, FileSystem, Job
from besgate.model import InvalidRequest
from besgate.process.login import Login
from support import sh
from support.fixtures import LOCAL
from support.soap import Soap, jsdl


def in_scratch(script, unique_id):
    systems = [FileSystem("SCRATCH", unique_id=unique_id)]
    return sh(
        script,
        working_directory="in/here",
        relative_to={"working_directory": "SCRATCH"},
        file_systems=systems,
    )


def test_each_kind_of_value(start_service, tmp_path):
    mounts = {"GRID": f"{tmp_path}/{{account}}", "BIN": "/bin"}
    service, login = (
        start_service({"file_systems": mounts, "backends.local": LOCAL}),
        Login.current(),
    )
    (grid := tmp_path / login.user).mkdir()
    (grid / "in").write_text("input")
    program = """<posix:Argument>-c</posix:Argument>
      <posix:Argument>printf '%s|' "$0" "$@" "$S" "$PWD" "$(cat)"</posix:Argument>
      <posix:Argument filesystemName="HOME">$a b</posix:Argument>
      <posix:Argument filesystemName="ROOT">/etc</posix:Argument>
      <posix:Argument>plain</posix:Argument>
      <posix:Input filesystemName="GRID">in</posix:Input>
      <posix:Output filesystemName="GRID">out</posix:Output>
      <posix:WorkingDirectory filesystemName="TMP"/>
      <posix:Environment name="S" filesystemName="SCRATCH"/>"""
    document = jsdl(program, "<jsdl:FileSystem name='GRID'/>", executable="sh")
    soap = Soap(service)
    created = soap.create(
        document.replace("<posix:Executable", "<posix:Executable filesystemName='BIN'")
    )
    job = service.client.wait(created.job_id, 60)
    home, etc, plain, scratch, *rest = service.client.output(job.id).decode().split("|")
    assert (home, etc, plain, rest) == (
        f"{login.home}/$a b",
        "/etc",
        "plain",
        ["/tmp", "input", ""],
    )
    assert Path(scratch).is_dir()
    assert Path(scratch).parent.parent == service.state / "jobs"
    assert ((grid / "out").exists(), job.directory) == (True, "/tmp")
    assert soap.documents(job.id).texts("//jsdl:FileSystem[@name='GRID']/jsdl:MountPoint") == [
        str(grid)
    ]
    assert service.run(service.client.description(job.id)).outcome == "succeeded"


@pytest.mark.parametrize("mapped", [False, True])
def test_scratch_with_an_id_lasts_across_one_users_jobs(start_service, tmp_path, mapped):
    mounts = {"SCRATCH": str(tmp_path / "fast")} if mapped else {}
    service = start_service({"file_systems": mounts, "backends.local": LOCAL})
    bob = Client(service.url, service.add_user("bob"))

    def count(client, unique_id):
        job = client.wait(client.submit(in_scratch("echo >>runs; wc -l <runs", unique_id)).id, 60)
        assert (
            Path(job.directory)
            .resolve()
            .is_relative_to(mounts.get("SCRATCH", service.state / "jobs"))
        )
        return int(client.output(job.id))

    runs = [
        (service.client, "../../.."),
        (service.client, "../../.."),
        (bob, "../../.."),
        (bob, ".."),
    ]
    assert [count(*run) for run in runs] == [1, 2, 1, 1]


@pytest.mark.parametrize(
    ("resources", "fault", "said"),
    [
        ("<jsdl:FileSystem name='GRID'/>", "UnsupportedFeatureFault", "no file system 'GRID'"),
        (
            "<jsdl:FileSystem name='TMP'><jsdl:MountPoint>/x</jsdl:MountPoint></jsdl:FileSystem>",
            "UnsupportedFeatureFault",
            "is at /tmp",
        ),
        (
            "<jsdl:FileSystem name='TMP'><jsdl:DiskSpace/></jsdl:FileSystem>",
            "UnsupportedFeatureFault",
            "DiskSpace",
        ),
        ("<jsdl:FileSystem name='TMP'/>" * 2, "InvalidRequestMessageFault", "twice"),
        ("<jsdl:FileSystem name='TMP' unique-id='x'/>", "InvalidRequestMessageFault", "unique id"),
        (
            f"<jsdl:FileSystem name='SCRATCH' unique-id='{'é' * 99}'/>",
            "InvalidRequestMessageFault",
            "too long",
        ),
        ("<jsdl:FileSystem/>", "InvalidRequestMessageFault", "name"),
        (
            "<more:Queue filesystemName='TMP'>q</more:Queue>",
            "InvalidRequestMessageFault",
            "filesystemName",
        ),
    ],
    ids=range(8),
)
def test_refusals(soap, resources, fault, said):
    reply = soap.create(jsdl(resources=resources))
    assert (reply.faults, said in reply.message) == ([fault], True), reply.message


def test_a_place_that_the_job_does_not_have():
    with pytest.raises(InvalidRequest, match=r"arguments\.1"):
        Job("ls", ["a"], relative_to={"arguments.1": "HOME"})
