"""The REST API, its OpenAPI document, and the Python client."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from openapi_schema_validator import validate as validate_instance
from openapi_spec_validator import validate as validate_document

from besgate import Client
from besgate.fronts.rest import OPERATIONS, openapi
from besgate.model import KeyConflict, ServiceUnavailable, UnknownJob
from support import eventually, sh
from support.service import free_port, http
from support.soap import jsdl

JOBS = "/api/v1/jobs"


def problem(response):
    assert response.headers["content-type"] == "application/problem+json"
    document = response.json()
    assert document["status"] == response.status_code
    return document


def test_a_job_from_json(service):
    created = service.http("POST", JOBS, json={"executable": "/bin/echo", "arguments": ["hi"]})
    path = f"{JOBS}/{created.json()['id']}"
    assert (created.status_code, created.headers["location"]) == (201, service.url + path)
    job = service.http("GET", f"{path}?wait=60").json()
    assert (job["state"], job["substate"], job["outcome"], job["exit_code"]) == (
        "Finished",
        None,
        "succeeded",
        0,
    )
    assert Path(job["directory"]).is_dir()
    assert service.http("GET", f"{path}/output/stdout?offset=1").content == b"i\n"
    assert service.http("GET", f"{path}/output/stdout?offset=99").content == b""


@pytest.mark.parametrize(
    "body",
    [
        jsdl().encode(),
        jsdl().encode("utf-16"),
        *('\r\n{"executable": "/bin/true"}'.encode(e) for e in ("utf-8-sig", "utf-16")),
    ],
    ids=range(4),
)
def test_the_content_decides_how_a_job_is_read(service, body):
    mislabelled = {"Content-Type": "application/x-www-form-urlencoded"}  # as curl sends it
    job_id = service.http("POST", JOBS, data=body, headers=mislabelled).json()["id"]
    assert service.client.description(job_id).executable == "/bin/true"


def test_amounts_may_have_units(service):
    body = {"executable": "true", "resources": {"wall_time": "1h30m", "memory": "1.5M"}}
    wanted = service.client.description(
        service.http("POST", JOBS, json=body).json()["id"]
    ).resources
    assert (wanted.wall_time, wanted.memory) == (5400, 3 * 2**19)


def test_an_idempotency_key(service):
    first = service.client.submit(sh("true"), key="clé 1")
    assert service.client.submit(sh("true"), key="clé 1").id == first.id
    with pytest.raises(KeyConflict, match=f"another job, {first.id}"):
        service.client.submit(sh("false"), key="clé 1")


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("", 400, "empty"),
        ('{"executable": "tr', 400, "not valid"),
        ("[]", 400, "expected a table"),
        ("{}", 400, "executable is required"),
        ('{"executable": "a", "argumnts": []}', 400, "did you mean 'arguments'"),
        ('{"executable": "a", "queue": "q"}', 400, "did you mean 'resources.queue'"),
        ('{"executable": "a", "arguments": "abc"}', 400, "arguments: expected a list"),
        ('{"executable": "a", "arguments": [1]}', 400, "arguments[0]: expected a string"),
        ('{"executable": "a", "arguments": ["\\u0000"]}', 400, "U+0000"),
        ('{"executable": "a", "labels": {"\\ud800": ""}}', 400, "U+D800"),
        ('{"executable": "a", "executable": "b"}', 400, "given twice"),
        ('{"executable": "a", "resources": {"cpus": 2.9}}', 400, "resources.cpus"),
        ('{"executable": "a", "resources": {"cpus": true}}', 400, "resources.cpus"),
        ('{"executable": "a", "resources": {"wall_time": NaN}}', 400, "resources.wall_time"),
        ('{"executable": "a", "resources": {"memory": "4"}}', 400, "with a unit"),
        ('{"executable": "a", "resources": {"queue": "q"}}', 422, "queue"),
        ('{"executable": "a", "user": "nobody"}', 403, "nobody"),
        ("[" * 100_000, 413, "nested too deeply"),
        (" " * 9_000_000, 413, "8,388,608 bytes"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_bad_job_gets_a_problem_that_names_the_cause(service, body, status, cause):
    response = service.http("POST", JOBS, data=body)
    assert (response.status_code, cause in problem(response)["detail"]) == (status, True), (
        response.text
    )


def test_the_size_limit_also_holds_without_a_content_length(service):
    assert service.http("POST", JOBS, data=iter([b" " * 2**20] * 9)).status_code == 413


def test_a_body_that_is_cut_off_creates_nothing(service):
    body = json.dumps({"executable": "true", "name": "cut off"})
    head = f"POST {JOBS} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {service.token}\r\n"
    head += "Content-Length: 999\r\n\r\n"
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        connection.sendall((head + body).encode())
        connection.shutdown(socket.SHUT_WR)
        connection.recv(4096)
    service.run(sh("true"))
    assert "cut off" not in [job.name for job in service.client.jobs()]


@pytest.mark.parametrize(
    ("method", "path", "status", "cause"),
    [
        ("GET", f"{JOBS}/999999999", 404, "no job 999999999"),
        ("GET", f"{JOBS}/abc", 404, "no job 'abc'"),
        ("GET", f"{JOBS}/{'9' * 30}/events", 404, "no job"),
        ("POST", f"{JOBS}/0/cancel", 404, "no job 0"),
        ("GET", f"{JOBS}/1/output/stdot", 400, "did you mean 'stdout'"),
        ("GET", f"{JOBS}?limit=0", 400, "from 1 to 1000"),
        ("GET", f"{JOBS}?limt=5", 400, "did you mean 'limit'"),
        ("GET", f"{JOBS}/1?wait=nan", 400, "wait must be"),
        ("DELETE", JOBS, 405, "POST, GET"),
        ("GET", "/nowhere", 404, "openapi.json"),
    ],
)
def test_a_bad_address_gets_a_problem_too(service, method, path, status, cause):
    response = service.http(method, path)
    assert (response.status_code, cause in problem(response)["detail"]) == (status, True)


def test_pages_neither_skip_nor_repeat_while_jobs_arrive(service):
    token = service.add_user("pager")
    client = Client(service.url, token)
    ids = [client.submit(sh("true")).id for _ in range(6)]
    first = service.http("GET", f"{JOBS}?limit=3", token).json()
    client.submit(sh("true"))
    second = service.http("GET", f"{JOBS}?limit=3&before={first['next']}", token).json()
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == ids[::-1]
    assert second["next"] is None


def test_the_client_pages_through_everything(start_service, gate):
    client = start_service({"backends.local": {"slots": 1}}).client
    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(lambda _: client.submit(gate.job()).id, range(501)))
    assert [job.id for job in client.jobs()] == sorted(ids, reverse=True)


def test_large_binary_output_comes_back_whole(service):
    job = service.run(sh("head -c 3000000 /dev/urandom | tee copy"))
    assert service.client.output(job.id) == Path(job.directory, "copy").read_bytes()


def test_output_that_is_no_plain_file_reads_as_empty(service):
    job = service.run(sh("rm out; mkfifo out", stdout="out", stderr="/dev/zero"))
    assert (service.client.output(job.id), service.client.output(job.id, "stderr")) == (b"", b"")


def test_replies_follow_the_openapi_document(service):
    document = http("GET", f"{service.url}/api/v1/openapi.json").json()
    validate_document(document)
    job_id, checked = service.run(sh("true")).id, 0
    for path, methods in document["paths"].items():
        content = methods.get("get", {}).get("responses", {}).get("200", {}).get("content", {})
        if "application/json" in content:
            schema = content["application/json"]["schema"] | {"components": document["components"]}
            query = {"path": service.config} if path.startswith("/api/v1/files") else {}
            reply = service.http("GET", path.format(id=job_id, term="node_status"), params=query)
            if reply.status_code not in (404, 409):  # a plugin's, for something else
                validate_instance(reply.json(), schema)
                checked += 1
    assert checked >= 14  # plugins add their own


def test_the_openapi_document_asks_for_no_more_than_the_service_does(service):
    paths = http("GET", f"{service.url}/api/v1/openapi.json").json()["paths"]
    bodies = (paths[f"/api/v1/{name}"]["post"]["requestBody"] for name in ("tokens", "jobs"))
    assert [body["required"] for body in bodies] == [False, True]
    events = paths["/api/v1/events"]["get"]["responses"]["200"]["content"]
    assert events == {"text/event-stream": {"schema": {}}}


def test_the_openapi_document_needs_no_database():
    document = openapi.document(OPERATIONS, [], "1.2", "http://localhost")
    assert document["info"]["version"] == "1.2"


@pytest.fixture
def described(service):
    return http("GET", f"{service.url}/api/v1/openapi.json").json()


def operations(document):
    return {o["operationId"]: o for path in document["paths"].values() for o in path.values()}


def test_files_and_output_are_described_as_binary(described):
    binary = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    by_id = operations(described)
    assert by_id["get_job_output"]["responses"]["200"]["content"] == binary
    for name in ("job_file", "user_file"):
        assert by_id[f"put_{name}"]["requestBody"]["content"] == binary
        replies = by_id[f"get_{name}"]["responses"]
        assert (replies["200"]["content"], replies["206"]["content"]) == (binary, binary)


def test_jsdl_comes_as_text(service, described):
    reply = service.http("GET", f"{JOBS}/{service.client.submit(sh('true')).id}/jsdl")
    content = operations(described)["get_job_jsdl"]["responses"]["200"]["content"]
    assert list(content) == [reply.headers["content-type"]] == ["text/xml"]


def test_only_what_plugins_fill_in_has_no_type(described):
    schemas = described["components"]["schemas"]
    untyped = {
        f"{name}.{key}"
        for name, schema in schemas.items()
        for key, member in schema["properties"].items()
        if "Any JSON value" in json.dumps(member)
    }
    assert untyped == {"Job.extensions", "Report.records"}
    assert schemas["JobBatch"]["properties"]["jobs"]["items"] == {
        "anyOf": [{"$ref": "#/components/schemas/Job"}, {"type": "string"}]
    }
    validate_instance({"a": [1, 0.5, "x"], "b": "1..3"}, schemas["Job"]["properties"]["sweep"])


def test_a_portal_finds_its_header_wherever_a_credential_is_needed(described):
    without = [
        name
        for name, operation in operations(described).items()
        if "Besgate-On-Behalf-Of" not in [each["name"] for each in operation["parameters"]]
    ]
    assert without == ["get_login_options"]


def test_operation_ids_follow_one_pattern(described):
    ids = [
        (path, method, operation["operationId"])
        for path, methods in described["paths"].items()
        for method, operation in methods.items()
    ]
    assert len(operations(described)) == len(ids)
    verbs = {"get": ("get_", "list_", "follow_"), "put": ("put_", "make_"), "patch": ("modify_",)}
    for path, method, name in ids:
        assert name.startswith(verbs.get(method, "")), name
        assert "_job" in name or not path.startswith(JOBS), name


def test_a_switch_in_the_query_is_a_boolean(service):
    paths = http("GET", f"{service.url}/api/v1/openapi.json").json()["paths"]
    schemas = {
        each["name"]: each["schema"] for each in paths["/api/v1/queues"]["get"]["parameters"]
    }
    assert schemas["all"] == {"type": "boolean", "default": False}
    replies = (service.http("GET", f"/api/v1/queues?all={word}") for word in ("true", "yes"))
    assert [reply.status_code for reply in replies] == [200, 400]


def test_the_client_raises_the_services_errors(service, gate):
    with pytest.raises(UnknownJob, match="no job"):
        service.client.get(10**9)
    with pytest.raises(TimeoutError, match="still"):
        service.client.wait(service.client.submit(gate.job()).id, 0.1)
    with pytest.raises(ServiceUnavailable, match="Connection refused"):
        Client(f"http://127.0.0.1:{free_port()}", "token").info()


def test_a_wait_rides_out_a_restart(start_service, gate):
    service = start_service()
    client = service.client
    job = client.submit(gate.job("exit 3"))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.wait, job.id, 100)
        gate.wait_for_start()
        assert service.stop() == 0
        gate.open()
        service.start()
        assert waiting.result().exit_code == 3


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n" + b"x" * 400, "cut off"),
        (
            b"HTTP/1.1 404 Not Found\r\nContent-Length: 6\r\n\r\n<html>",
            "does not answer as besgate",
        ),
    ],
)
def test_the_client_takes_no_broken_reply_for_a_whole_one(reply, cause):
    def answer():
        for _ in range(5 if cause == "cut off" else 1):
            with listener.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer).start()
        with pytest.raises(ServiceUnavailable, match=cause):
            Client(f"http://127.0.0.1:{listener.getsockname()[1]}", "token").output(1)


def test_events_are_numbered_in_order(service, gate):
    job = service.client.submit(gate.job())
    eventually(lambda: service.client.get(job.id).started_at)
    gate.open()
    service.client.wait(job.id, 60)
    assert service.history(job.id) == [
        ("Pending", None),
        ("Pending", "Queued"),
        ("Running", "Executing"),
        ("Finished", None),
    ]
    numbers = [event.number for event in service.client.events(job.id)]
    assert numbers == sorted(set(numbers))
    assert service.client.description(job.id) == gate.job()


def test_streams_that_are_named_by_device_are_the_jobs_own(service):
    job = service.run(sh("echo out; echo err >&2", stdout="/dev/stdout", stderr="/dev/stdout"))
    assert service.client.output(job.id) == b"out\nerr\n"
