"""A script runs byte for byte, whichever way it comes."""

import base64

import pytest

from besgate import Job
from besgate.jsdl import read_description
from besgate.model import BesgateError, InvalidRequest, KeyConflict
from support import dialects
from support.fixtures import DATABASES
from support.service import isolated_environment, run_cli, serving
from support.soap import XMLNS, Soap

# It prints itself. Every byte but NUL follows, and then U+FFFF, which XML cannot carry either.
SCRIPT = b'#!/bin/sh\n# caf\xe9 \x1b[1m\nexec cat "$0"\n' + bytes(range(1, 256)) + b"\xef\xbf\xbf"
TEXT = SCRIPT.decode(errors="surrogateescape")


def document(content, encoding="base64"):
    return f"""<jsdl:JobDefinition {XMLNS}><jsdl:JobDescription><jsdl:Application>
        <more:Script encoding="{encoding}">{content}</more:Script>
        </jsdl:Application></jsdl:JobDescription></jsdl:JobDefinition>"""


JSDL = document(base64.encodebytes(SCRIPT).decode())


@pytest.fixture(scope="module", params=DATABASES)
def service(request, tmp_path_factory):
    tables = {}
    if request.param == "postgresql":
        tables["postgresql.url"] = request.getfixturevalue("database_server").new_database()
    with serving(tmp_path_factory.mktemp("bytes"), tables) as service:
        yield service


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "job.sh").write_bytes(SCRIPT)
    return file


def test_every_way_in_runs_it_and_gives_it_back(service, file):
    client = service.client
    ids = [
        int(service.cli("submit", file, cwd=file.parent).stdout),
        service.http("POST", "/api/v1/jobs", data=SCRIPT).json()["id"],
        service.http("POST", "/api/v1/jobs", json={"script": TEXT}).json()["id"],
        *(each.id for each in client.submit_all([SCRIPT, Job(script=TEXT), JSDL.encode()])),
        Soap(service).create(JSDL).job_id,
    ]
    for job_id in ids:
        assert client.wait(job_id, 60).outcome == "succeeded"
        assert client.output(job_id) == SCRIPT
        assert client.description(job_id).script == TEXT
        given_back = service.http("GET", f"/api/v1/jobs/{job_id}/jsdl").content
        assert read_description(given_back).job.script == TEXT


def test_a_key_tells_scripts_apart_by_their_bytes(service):
    ways = (SCRIPT, Job(script=TEXT), JSDL.encode())
    assert len({service.client.submit(way, key="bytes").id for way in ways}) == 1
    with pytest.raises(KeyConflict):
        service.client.submit(SCRIPT.replace(b"caf\xe9", b"caf\xe8"), key="bytes")


@pytest.mark.slurm
def test_the_members_of_an_array_run_it(slurm_service):
    script = SCRIPT.replace(b"# caf", b"#SBATCH --array=1-2 # dur\xe9e\n# caf")
    sweep = slurm_service.run(script)
    assert [slurm_service.client.output(sweep.id + n) for n in (1, 2)] == [script] * 2


def test_check_and_a_run_with_no_service(file):
    def printed(*arguments):
        environment = isolated_environment(file.parent)
        done = run_cli(*arguments, file, environment=environment, text=False, cwd=file.parent)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert b"# caf\xe9 \x1b[1m\n" in printed("check")
    assert read_description(printed("check", "--jsdl")).job.script == TEXT
    assert read_description(printed("check", "--json")).job.script == TEXT
    assert printed("run", "--backend", "local") == SCRIPT


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("directive", "cause"),
    [
        (b"-J caf\xe9", "directives, name holds the byte 0xE9, which is not UTF-8"),
        (b"-p caf\xe9", "script: queue holds the byte 0xE9"),
        (b"--comment=\x1b[1m", "directives, native holds U\\+001B"),
    ],
)
def test_a_directive_with_such_a_value_is_refused_by_name(directive, cause):
    with pytest.raises(BesgateError, match=cause):
        dialects.read(read_description(b"#!/bin/sh\n#SBATCH %b\n" % directive).job, "slurm")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"#!/bin/sh\n\0", "script holds a NUL on line 2"),
        (rb'{"script": "#\ud800"}', "script holds the lone surrogate U\\+D800 on line 1"),
        (document("IwA=").encode(), "Script on line 2 .* holds a NUL"),
        (document("#!/bin/sh").encode(), "Script on line 2 is not base64"),
        (document("23", "hex").encode(), "can have the encoding base64, but not 'hex'"),
    ],
    ids=["nul", "surrogate", "encoded nul", "not base64", "encoding"],
)
def test_what_stands_for_no_script_is_refused(content, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read_description(content)
