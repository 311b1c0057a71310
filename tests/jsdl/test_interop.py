"""Other products' JSDL documents, and requests as real clients send them."""

import http.client
import re
import socket
from datetime import UTC, datetime

import pytest

from besgate import Resources
from besgate.builtin.jsdl_sweep import besgate_sweep
from besgate.config import Config, StagingConfig
from besgate.jsdl import read_description, read_job
from besgate.model import UnsupportedFeature
from besgate.process.login import Login
from besgate.service.submit.admission import Admission
from support import servers, sh, shared
from support.filters import SUBMITTER, admitted
from support.samples import path_of, sample
from support.soap import Reply, Soap

UNSUPPORTED, INVALID = "UnsupportedFeatureFault", "InvalidRequestMessageFault"

# By number: how the job ends, and what its output or its reason holds.
RUN = {
    1: ("succeeded", "hello world\n"),
    2: ("succeeded", ""),
    4: ("start_failure", "stdin does not exist"),
    17: ("start_failure", "sleep 20; echo job is run by `whoami`"),
    25: ("start_failure", "/home/alice/temp"),
    33: ("succeeded", ":"),
}
# By number: the fault, and a word that it must have.
REFUSED = {
    3: ("NotAuthorizedFault", "nobody"),
    5: (UNSUPPORTED, "Sleep"),
    6: (INVALID, "Executable"),
    13: (UNSUPPORTED, "OperatingSystem"),
    18: (UNSUPPORTED, "MPIApplication"),
    19: (UNSUPPORTED, "MyProxy"),
    27: (UNSUPPORTED, "property"),
    28: (INVALID, "not well-formed"),
    30: (UNSUPPORTED, "Queue"),
    31: (UNSUPPORTED, "CandidateHost"),
    32: (INVALID, "URI"),
    **dict.fromkeys((7, 8, 24), (UNSUPPORTED, "SPMDApplication")),
    10: (UNSUPPORTED, "scheme test"),
    21: (INVALID, "names no part"),
    14: (UNSUPPORTED, "InlineData"),
    22: (UNSUPPORTED, "rns"),
    26: (UNSUPPORTED, "rns"),
    29: (UNSUPPORTED, "URI"),
}
# By number: each member's output.
SWEPT = {
    9: [f"The quick brown {animal} jumps over the lazy dog" for animal in ("cat", "dog", "bird")],
    34: ["0.0 run-8.dat", "0.25 run-10.dat", "0.75 run-11.dat", "1.0 run-12.dat"],
    35: [f"{a} {rest}" for a in ("a1", "a2") for rest in ("1 C", "2 C", "3 C", "B c1", "B c2")],
    36: [f"T={kelvin}, again {kelvin}" for kelvin in (280, 300, 320)],
}
# By number: the schemes of its transfers, and their passwords. The staging plugin's tests run them.
STAGED = {
    11: ({"ftp"}, {"example-password"}),
    15: ({"http", "ftp"}, set()),
    16: ({"http", "ftp"}, set()),
    23: ({"sftp"}, {"example-password"}),
}
# By number: what its job has, that running it does not show.
READ = {
    1: {"arguments": ("hello world",), "stdout": None},
    2: {"arguments": ("10",), "resources": Resources(cpus=1, project="SleepProject")},
    3: {"user": "nobody", "group": "agroup", "resources": Resources()},
    25: {"executable": "hostname", "stdout": "hostname.out"},
    33: {"resources": Resources(project="Manhattan")},
}


def test_every_sample_has_a_test():
    marks = (mark for test in globals().values() for mark in getattr(test, "pytestmark", ()))
    tested = {number for mark in marks if mark.args[:1] == ("number",) for number in mark.args[1]}
    present = {path for path in shared("standards/jsdl").rglob("*") if path.suffix != ".md"}
    assert present == set(map(path_of, tested))


def read(number):
    return read_description(path_of(number).read_bytes(), sweep_of=besgate_sweep)


@pytest.mark.parametrize("number", READ)
def test_samples_are_read_as_their_authors_meant(number):
    job = read(number).job
    assert {name: getattr(job, name) for name in READ[number]} == READ[number]


@pytest.mark.parametrize("number", STAGED)
def test_samples_that_stage_are_refused_where_their_scheme_is_not_offered(number):
    job, (schemes, passwords) = read(number).job, STAGED[number]
    uris = [uri for entry in job.staging for uri in (entry.source, entry.target) if uri]
    assert {uri.partition(":")[0] for uri in uris} == schemes
    assert {entry.credential.password for entry in job.staging if entry.credential} == passwords
    config = Config(backends={"local": {}}, staging=StagingConfig(schemes=("http",)))
    admission = Admission(config, config.open_hooks(), lambda _: None)
    with pytest.raises(UnsupportedFeature, match="ftp"):
        admission.admit(job, SUBMITTER, lambda _: Login.current())


@pytest.mark.parametrize("number", [5])
def test_unicores_application_runs_where_it_has_a_template(number, tmp_path):
    template = re.sub(
        r"Argument>10</([\w-]+):Argument", r"Executable>sleep</\1:Executable", sample(5)
    )
    (tmp_path / "sleep.jsdl").write_text(template)
    config = Config(backends={"local": {}}, plugins={"templates": {"directory": str(tmp_path)}})
    Admission(config, hooks := config.open_hooks(), lambda _: None)
    job = admitted(hooks, read(number).job)
    assert (job.executable, job.arguments) == ("sleep", ("10",))


@pytest.mark.parametrize("number", [10])
def test_a_match_of_two_nodes_sweeps_the_first(number):
    members = (read_job(each).job for each in read(number).sweep.members())
    sources = [[entry.source for entry in job.staging] for job in members]
    assert sources == [["test://foo1", "test://foo3"], ["test://foo2", "test://foo3"]]


@pytest.mark.parametrize("number", RUN)
def test_samples_that_run(service, soap, number):
    job = service.client.wait(soap.create(sample(number)).job_id, 100)
    outcome, said = RUN[number]
    assert job.outcome == outcome
    assert said in (job.reason or service.client.output(job.id).decode())
    assert soap.documents(job.id).faults == []


@pytest.mark.parametrize("number", REFUSED)
def test_samples_that_are_refused(service, soap, number):
    reply = soap.create(sample(number))
    fault, word = REFUSED[number]
    assert (reply.faults, reply.texts("//faultcode")) == ([fault], ["soap:Client"])
    assert word in reply.message
    assert "example-password" not in reply.content.decode() + service.log


def with_own(document, element):
    """With one of besgate's elements at the end of its JobDescription."""
    own = f"<{element} xmlns='urn:besgate:jsdl:1'>true</{element}>"
    return re.sub(r"(?=</[\w:]*JobDescription>)", own, document)


@pytest.mark.parametrize("number", SWEPT)
def test_samples_that_sweep(service, soap, number):
    clean = "<CleanEnvironment xmlns='urn:besgate:jsdl:1'>true</CleanEnvironment>"
    document = re.sub(r"(?=</jsdl:Application>)", clean, sample(number))
    with servers.scripted() as server:
        server.answers = {"/input.txt": b"T=TEMPERATURE, again TEMPERATURE"}
        created = soap.create(document.replace("http://127.0.0.1:18080", server.url))
        sweep = service.client.wait(created.job_id, 100)
    outputs = [service.client.output(member).decode().strip() for member in sweep.member_ids]
    assert (sweep.outcome, outputs) == ("succeeded", SWEPT[number])
    assert soap.statuses(sweep.id).texts("//own:Members/@Finished") == [str(len(outputs))]
    assert b"Assignment" in soap.documents(sweep.id).content


@pytest.mark.parametrize("number", [20])
def test_genesis_sweep_of_1000(service, soap, number):
    sweep = service.client.get(soap.create(with_own(sample(number), "Hold")).job_id)
    names = [job.name for job in service.client.jobs({"parent": str(sweep.id)})]
    assert names[::-1] == [f"ls-{index}" for index in range(1, 1001)]
    assert service.client.description(sweep.member_ids[-1]).arguments == ("1000",)
    assert soap.terminate(sweep.id).texts("//bes:Terminated") == ["true"]
    assert service.client.get(sweep.id).members["Cancelled"] == 1000


@pytest.mark.parametrize("number", [12])
def test_unicores_credentials(service, soap, number):
    with servers.scripted() as server:
        server.answers = {f"/{name}.txt": b"x" for name in ("foo", "bar", "spam")}
        created = soap.create(sample(number).replace("http://127.0.0.1:18080", server.url))
        assert service.client.wait(created.job_id, 60).outcome == "succeeded"
    sent = [server.last[path].headers["authorization"] for path in server.answers]
    assert sent == ["Basic YWxpY2U6ZXhhbXBsZS1wYXNzd29yZA==", "Bearer 123", None]
    assert b"example-password" not in soap.documents(created.job_id).content


@pytest.mark.slurm
def test_arcs_queue_name_and_qcgs_project_reach_slurm(slurm_service, cluster):
    soap, client = Soap(slurm_service), slurm_service.client
    assert "q1" in client.wait(soap.create(sample(30)).job_id, 60).reason
    charged = client.wait(soap.create(sample(33)).job_id, 60)
    assert cluster.show(charged.native_id)["Account"].lower() == "manhattan"


@pytest.fixture(scope="module")
def alice(service):
    return service.add_user("alice")


@pytest.fixture
def replay(service, alice):
    """Sends a capture as it is, but for the password, the activity's id and the time."""

    def replay(name, job_id=42, expires=None):
        head, body = shared(f"standards/captures/{name}.http").read_bytes().split(b"\r\n\r\n", 1)
        body = re.sub(
            rb"(?<=[>/])42<", b"%d<" % job_id, body.replace(b"example-password", alice.encode())
        )
        expires = expires or datetime.now(UTC).isoformat()
        body = re.sub(rb"(?<=<wsu:Expires>)[^<]*", expires.encode(), body)
        head = re.sub(rb"Content-Length: \d+", b"Content-Length: %d" % len(body), head)
        with socket.create_connection(("127.0.0.1", service.port)) as connection:
            connection.sendall(head + b"\r\n\r\n" + body)
            response = http.client.HTTPResponse(connection)
            response.begin()
            return Reply(response.status, response.read())

    return replay


@pytest.mark.parametrize(
    "name", ["bespp-status", "bespp-status-address-only", "bespp-status-mangled-epr", "zeep-status"]
)
def test_captured_create_and_status(service, replay, name):
    job = service.client.wait(replay("zeep-create").job_id, 60)
    assert (job.owner, replay(name, job.id).states) == ("alice", ["Finished"])


@pytest.mark.parametrize("name", ["bespp-terminate", "zeep-terminate"])
def test_captured_terminate(replay, name):
    assert replay(name, replay("bespp-create").job_id).texts("//bes:Terminated") == ["true"]


def test_captured_sweep(service, replay):
    sweep = service.client.wait(service.client.cancel(replay("bespp-create-sweep").job_id).id, 60)
    assert (sweep.owner, sweep.state, len(sweep.member_ids)) == ("alice", "Cancelled", 1000)


def test_captured_create_with_qualified_attributes(service, replay):
    job_id = replay("bespp-create-qualified-attributes").job_id
    job = service.client.description(job_id)
    assert (job.arguments, job.environment, job.resources.cpus) == (
        ("a & b ", ""),
        {"FOO": "bar"},
        2,
    )
    assert replay("bespp-documents", job_id).texts("//hpcpa:Environment/@name") == ["FOO"]


@pytest.mark.parametrize(
    ("name", "resources"), [("bespp-factory", 1), ("zeep-factory-basicfilter", 0)]
)
def test_captured_factory_attributes(service, replay, name, resources):
    ours, theirs = replay("zeep-create").job_id, service.client.submit(sh("true")).id
    reply = replay(name)
    listed = set(map(int, reply.texts("//bes:ActivityReference//own:Id")))
    assert (ours in listed, theirs in listed) == (True, False)
    assert len(reply.find("//bes:ContainedResource")) == resources


@pytest.mark.parametrize(
    ("name", "fault", "word"),
    [
        ("zeep-documents-wsa-digest", "NotAuthorizedFault", "stores only its hash"),
        ("zeep-stop", "NotAuthorizedFault", "only an administrator"),
    ],
)
def test_captures_that_are_refused(replay, name, fault, word):
    reply = replay(name)
    assert (reply.status, reply.faults, word in reply.message) == (500, [fault], True)


def test_an_expired_message_is_refused(replay):
    assert "expired" in replay("bespp-factory", expires="2020-01-01T00:00:00Z").message
