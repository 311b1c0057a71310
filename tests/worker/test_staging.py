"""Staging in a job's life: its order, its faults, restarts, and its credentials."""

import contextlib
import sqlite3
import threading
from pathlib import Path

import pytest

from besgate import FileSystem, Job, Staging
from besgate.jsdl import read_job, write_job
from besgate.model import InvalidRequest, StagingCredential, UnsupportedFeature
from besgate.model.staging import redacted
from support import eventually, servers, sh
from support.fixtures import LOCAL
from support.service import serving
from support.soap import Soap, jsdl, official_schema

SETTINGS = {
    "attempts": 3,
    "first_pause": 0.05,
    "concurrency_per_user": 2,
    "schemes": ["file", "http"],
    "hosts": ["127.0.0.[12]"],
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    tables = {"staging": SETTINGS, "backends.local": LOCAL | {"grace": 0.5}}
    with serving(tmp_path_factory.mktemp("staging"), tables) as service:
        yield service


@pytest.fixture
def web():
    """`web.hold(path, content)` sends half, and the rest once `web.go` is set."""
    with servers.scripted() as server:
        server.go = threading.Event()

        def hold(path, content):
            def answer(request):
                request.reply(content[: len(content) // 2], announced=len(content))
                server.go.wait(120)
                request.wfile.write(content[len(content) // 2 :])

            server.answers[path] = answer

        server.hold = hold
        yield server
        server.go.set()


def names_in(job):
    return sorted(path.name for path in Path(job.directory).iterdir())


def test_in_before_and_out_after_with_a_staged_program(service, web):
    web.answers |= {"/program": b"#!/bin/sh\ntr a-z A-Z <in/data >result; exit 3", "/data": b"abc"}
    staging = [
        Staging("bin/program", source=f"{web.url}/program"),
        Staging("in/data", source=f"{web.url}/data", delete=True),
        Staging("result", target=f"{web.url}/result", delete=True),
    ]
    job = service.run(Job("bin/program", staging=staging, clean_environment=True))
    assert (job.state, job.exit_code, web.answers["/result"]) == ("Finished", 3, b"ABC")
    assert [file.path for file in service.client.files(job.id)] == ["bin/program"]
    assert [step for step in service.history(job.id) if step[1] not in (None, "Queued")] == [
        ("Pending", "Stage-In"),
        ("Running", "Executing"),
        ("Running", "Stage-Out"),
    ]
    assert web.connections == 2


def test_a_job_can_be_nothing_but_copies_and_use_a_file_system(service, web):
    web.answers["/a"] = b"a"
    entry = Staging("d/a", source=f"{web.url}/a", target=f"{web.url}/b", file_system="SCRATCH")
    job = service.run(Job(staging=[entry]))
    assert (job.outcome, job.native_id, web.answers["/b"]) == ("succeeded", None, b"a")
    assert (Path(job.directory).parent / "scratch/d/a").exists()


def test_a_failed_stage_in_shows_running_and_then_failed(service, web):
    job = service.run(sh("true", staging=[Staging("data", source=f"{web.url}/none")]))
    assert service.history(job.id) == [("Pending", "Stage-In"), ("Running", None), ("Failed", None)]
    assert job.reason.startswith(f"cannot stage in data from {web.url}/none: there is no such file")


def test_the_profiles_state_model(start_service, web, gate):
    service = start_service({"jobs.state_model": "gfd135", "backends.local": LOCAL})
    web.answers["/a"] = b"a"
    job = service.client.submit(
        gate.job(staging=[Staging("a", source=f"{web.url}/a", target=f"{web.url}/b")])
    )
    service.reach(job.id, "Executing")
    assert (
        Soap(service)
        .statuses(job.id)
        .find("//bes:ActivityStatus/*")[0]
        .tag.endswith("/fs}Executing")
    )
    gate.open()
    service.client.wait(job.id, 60)
    running = [("Running", name) for name in ("Staging-In", "Queued", "Executing", "Staging-Out")]
    assert service.history(job.id) == [("Pending", None), *running, ("Finished", None)]


@pytest.mark.parametrize(
    ("ending", "outcome", "code"), [("exit 0", "staging", 0), ("kill -9 $$", "signal", 137)]
)
def test_a_failed_stage_out_keeps_the_output_and_delivers_the_rest(
    service, web, ending, outcome, code
):
    web.answers["/refused"] = lambda request: request.reply(b"", 401)
    staging = [
        Staging(name, target=f"{web.url}/{name}", delete=True)
        for name in ("refused", "absent", "fine")
    ]
    job = service.run(sh(f"echo 1 | tee refused fine; {ending}", staging=staging))
    assert (job.state, job.outcome, job.exit_code) == ("Failed", outcome, code)
    assert "/refused: the server says 401" in job.reason
    assert "/absent: the job left no such file" in job.reason
    assert (names_in(job), web.answers["/fine"]) == (["fine", "refused"], b"1\n")


def test_a_silent_server_is_named_and_an_output_that_shows_late_is_waited_for(start_service, web):
    web.hold("/slow", b"slow")
    service = start_service(
        {"staging": {"timeout": 2, "attempts": 1}, "backends.local": LOCAL | {"grace": 60}}
    )
    stalled = service.run(Job(staging=[Staging("a", source=f"{web.url}/slow")]))
    assert stalled.reason.endswith("the server was silent for 2 s")
    job = service.client.submit(sh("true", staging=[Staging("late", target=f"{web.url}/late")]))
    service.reach(job.id, "Stage-Out")
    eventually(Path(job.directory).with_name("staging.lock").exists)
    Path(job.directory, "late").touch()
    assert service.client.wait(job.id, 60).outcome == "succeeded"


@pytest.mark.parametrize("faults", [2, 3])
def test_a_transfer_that_stops_short_is_tried_again_a_few_times(service, web, faults):
    def answer(request):
        whole = web.hits["/data"] > faults
        request.reply(bytes(1000 if whole else 400), announced=1000)

    web.answers["/data"] = answer
    job = service.run(sh("wc -c <data", staging=[Staging("data", source=f"{web.url}/data")]))
    assert web.hits["/data"] == 3
    if faults == 2:
        assert service.client.output(job.id) == b"1000\n"
    else:
        assert job.reason.endswith("/data: the server stopped 600 bytes short (tried 3 times)")
        assert (job.native_id, names_in(job)) == (None, [])


def test_transfers_are_bounded_hold_up_no_other_job_and_stop_at_a_cancel(service, web):
    web.hold("/slow", bytes(10_000_000))
    jobs = [
        service.client.submit(sh("true", staging=[Staging("data", source=f"{web.url}/slow")]))
        for _ in range(3)
    ]
    eventually(lambda: web.hits["/slow"] == 2)
    assert service.run(sh("true")).outcome == "succeeded"
    assert web.hits["/slow"] == 2
    (draft,) = names_in(jobs[0])
    assert draft.endswith(".part")
    service.client.cancel(jobs[0].id)
    assert service.client.wait(jobs[0].id, 60).state == "Cancelled"
    eventually(lambda: web.hits["/slow"] == 3 and not names_in(jobs[0]))
    web.go.set()
    assert {service.client.wait(job.id, 60).outcome for job in jobs[1:]} == {"succeeded"}
    assert names_in(jobs[0]) == []


def test_a_restart_goes_on_and_appends_nothing_twice(start_service, web, tmp_path):
    service, _ = start_service(), (tmp_path / "log").write_text("old ")
    web.answers |= {"/first": b"first ", "/total": b"remote "}
    web.hold("/second", b"second")

    def put_and_hang(request):
        if request.command == "GET":
            return request.reply(web.answers["/total"])
        web.answers["/total"], web.answers["/out"] = request.body, request.body
        return web.go.wait(120)

    web.answers["/out"] = put_and_hang
    staging = [
        *(Staging("log", source=f"{web.url}/{n}", creation="append") for n in ("first", "second")),
        Staging("log", target=f"{web.url}/out", creation="append"),
    ]
    job = service.client.submit(sh("true", staging=staging, working_directory=str(tmp_path)))
    eventually(lambda: web.hits["/second"])
    service.kill()
    assert (tmp_path / "log").read_text() == "old first "
    web.answers["/second"] = b"second"
    service.start()
    eventually(lambda: isinstance(web.answers["/out"], bytes))
    service.kill()  # the server has it, and has not said so
    assert service.start().client.wait(job.id, 60).outcome == "succeeded"
    assert (web.answers["/out"], web.hits["/first"]) == (b"remote old first second", 1)
    assert list(tmp_path.glob(".besgate*")) == []


def test_a_file_that_is_there_is_neither_overwritten_nor_deleted_unasked(service, web, tmp_path):
    web.answers["/a"], _ = b"new", (tmp_path / "a").write_text("mine")
    entry = Staging("a", source=f"{web.url}/a", creation="dontOverwrite", delete=True)
    job = service.run(sh("true", working_directory=str(tmp_path), staging=[entry]))
    assert "exists already" in job.reason
    eventually(lambda: not list(service.state.glob(f"jobs/{job.id}-*/staging.active")))
    assert (tmp_path / "a").read_text() == "mine"


def test_no_link_or_listing_leads_out(service, web, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("s")
    (work := tmp_path / "work").mkdir()
    (work / "link").symlink_to(outside)
    index = b'<a href="../">up</a><a href="..%2Fescaped">x</a>'
    web.answers |= {"/a": b"a", "/dir/": lambda r: r.reply(index, Content_Type="text/html")}
    for entry, said in (
        (Staging("link/a", source=f"{web.url}/a"), "leads out of"),
        (Staging("link/secret", target=f"{web.url}/b"), "leads out of"),
        (Staging(".", target=f"{web.url}/c/"), "leads out of"),
        (Staging("dir", source=f"{web.url}/dir/"), "'../escaped', which is no file's name"),
    ):
        assert said in service.run(sh("true", working_directory=str(work), staging=[entry])).reason
    assert ([path.name for path in outside.iterdir()], len(web.answers)) == (["secret"], 2)


def test_credentials_are_sealed_then_erased_and_never_follow_a_redirect(service, web, gate):
    def sealed():
        with contextlib.closing(sqlite3.connect(service.state / "besgate.db")) as database:
            return [row[0] for row in database.execute("SELECT sealed FROM secrets")]

    with servers.scripted("127.0.0.2") as other:
        other.answers["/a"] = web.answers["/b"] = b"x"
        web.answers["/a"] = lambda request: request.reply(b"", 302, Location=f"{other.url}/a")
        inside = web.url.replace("//", "//ann:hunter%402@")
        staging = [
            Staging("a", source=f"{web.url}/a", credential=StagingCredential(token="t0ken-t0ken")),
            Staging("b", source=f"{inside}/b?signature=s1gned"),
            Staging("b", target=f"{inside}/none?signature=s1gned", creation="append"),
        ]
        web.answers["/none"] = lambda request: request.reply(b"", 403)
        job = service.client.submit(gate.job(staging=staging), key="k")
        gate.wait_for_start()
    assert web.last["/a"].headers["authorization"] == "Bearer t0ken-t0ken"
    assert other.last["/a"].headers["authorization"] is None
    assert web.last["/b"].headers["authorization"] == "Basic YW5uOmh1bnRlckAy"
    assert web.last["/b"].path == "/b?signature=s1gned"
    (ciphertext,) = sealed()
    kept = [path.read_text("latin-1") for path in service.state.rglob("*") if path.is_file()]
    gate.open()
    reason = service.client.wait(job.id, 60).reason
    assert "403" in reason
    shown = [
        service.http("GET", f"/api/v1/jobs/{job.id}/{p}").text for p in ("jsdl", "description")
    ]
    everything = "".join([*kept, *shown, reason, service.log])
    assert [word for word in ("t0ken-t0ken", "hunter", "s1gned") if word in everything] == []
    files = list(service.state.glob("besgate.db*"))
    eventually(lambda: all(ciphertext[:60] not in path.read_bytes() for path in files))


def test_a_redirect_cannot_leave_the_allowed_hosts(service, web):
    web.answers["/a"] = lambda request: request.reply(b"", 302, Location="http://127.0.0.9:1/")
    job = service.run(sh("true", staging=[Staging("a", source=f"{web.url}/a")]))
    assert job.reason.endswith("does not allow staging with the host 127.0.0.9")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"source": "https://127.0.0.1/a"}, "scheme https; this service has file, http"),
        ({"target": "http://u:hunter2@127.0.0.9/a"}, "host 127.0.0.9"),
        (
            {"source": "file:///a", "credential": StagingCredential(password="hunter2")},
            "takes none",
        ),
        ({"source": "file://host/a"}, "file:///PATH"),
        ({"file_system": "NOSUCH"}, "no file system"),
    ],
)
def test_what_cannot_be_staged_is_refused_at_once(service, fields, said):
    with pytest.raises((UnsupportedFeature, InvalidRequest), match=said) as refusal:
        service.client.submit(sh("true", staging=[Staging("a", **fields)]))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "fields",
    [
        *({"file": name} for name in ("../a", "a/../../b", "/etc/passwd", "")),
        {"file": "./", "delete": True},
        *({"source": f"ftp://u:{word}@host/a"} for word in ("hunter2/x", "1/hunter2", "hunter2#")),
        {"source": "hunter2"},
    ],
    ids=str,
)
def test_a_bad_entry_is_refused_without_its_secret(fields):
    with pytest.raises(InvalidRequest) as refusal:
        Staging(**{"file": "a"} | fields)
    assert "hunter2" not in str(refusal.value)


def test_jsdl_carries_all_of_it():
    credential = StagingCredential(
        user="u", password="p", token="t", private_key="k", host_key="h", proxy="x"
    )
    entry = Staging(
        "a",
        source="ftp://h/a",
        target="ftp://h/b",
        file_system="SCRATCH",
        creation="append",
        delete=True,
        credential=credential,
    )
    for job in (
        Job(staging=[entry]),
        Job(
            "x", staging=[redacted(entry)], await_uploads=True, file_systems=[FileSystem("SCRATCH")]
        ),
    ):
        assert read_job(write_job(job)).job == job
    official_schema().assertValid(write_job(job))


def test_the_schemes_are_advertised(service):
    attributes = Soap(service).attributes()
    assert attributes.texts("//own:Protocol/@scheme") == ["file", "http"]
    assert attributes.texts("//own:Protocol[@scheme='http']/*") == ["password", "token"]
    assert "urn:besgate:staging:http" in attributes.texts("//bes:BESExtension")
    assert service.client.info().staging == {"file": (), "http": ("password", "token")}
    source = "<jsdl:Source><jsdl:URI>gopher://h/a</jsdl:URI></jsdl:Source>"
    rest = f"<jsdl:DataStaging><jsdl:FileName>a</jsdl:FileName>{source}</jsdl:DataStaging>"
    assert Soap(service).create(jsdl(rest=rest)).texts("//bes:Feature") == ["DataStaging"]


def test_expiry_removes_only_what_the_service_made(start_service, tmp_path):
    service = start_service(
        {"jobs": {"keep_for": 0.5, "remove_results": True}, "backends.local": LOCAL}
    )
    (work := tmp_path / "work").mkdir()
    entry = Staging("kept", source=Path(__file__).as_uri())
    service.client.submit(sh("true", working_directory=str(work), staging=[entry]))
    service.client.submit(sh(f"ln -s {work} link", staging=[entry]))
    eventually(lambda: not list(service.client.jobs()))
    assert [path.name for path in (service.state / "jobs").iterdir()] == [".besgate-jobs"]
    assert (work / "kept").exists()


def test_a_secret_in_the_wrong_form_is_not_repeated(service, web):
    for entry in ("http://u:hunter2@h", {"file": "a", "credential": "u:hunter2"}):
        reply = service.http("POST", "/api/v1/jobs", json={"staging": [entry]})
        assert (reply.status_code, "hunter2" in reply.text) == (400, False)
    credential = StagingCredential(token="hunter2\nhunter3")
    job = service.run(Job(staging=[Staging("a", source=f"{web.url}/a", credential=credential)]))
    assert (job.outcome, "hunter" in job.reason) == ("staging", False)


@pytest.mark.parametrize("creation", ["overwrite", "append"])
def test_a_private_file_stays_private(service, tmp_path, creation):
    for name in ("in", "out"):
        (tmp_path / name).touch(0o600)
    ends = {"source": Path(__file__).as_uri(), "target": (tmp_path / "out").as_uri()}
    job = Job(staging=[Staging("in", creation=creation, **ends)], working_directory=str(tmp_path))
    assert service.run(job).outcome == "succeeded"
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_a_job_that_is_given_up_for_its_age_still_delivers(start_service, web):
    service = start_service({"jobs.give_up_after": 8, "backends.local": LOCAL})
    job = service.run(
        sh("echo some >out; sleep 600", staging=[Staging("out", target=f"{web.url}/out")])
    )
    assert (job.outcome, web.answers["/out"]) == ("time_limit", b"some\n")
