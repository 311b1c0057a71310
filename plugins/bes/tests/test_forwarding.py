"""One service in front of another, by REST and by each SOAP port, over a line that can fail."""

import ast
import contextlib
import getpass
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from lxml import etree

from besgate.backend import Handle, open_driver
from besgate.cli.job_output import copy_output
from besgate.model import (
    BesgateError,
    InvalidRequest,
    Job,
    NotAuthorized,
    Resources,
    Staging,
    StagingCredential,
    UnknownFile,
    UnknownJob,
    UnsupportedFeature,
    WrongState,
)
from support import eventually, missing, sh
from support.forwarding import secret_file, table_for
from support.proxy import Proxy
from support.servers import scripted
from support.service import Service, isolated_environment, run_cli, serving
from support.soap import validate
from support.tls import Authority, TlsService

WAYS = ["rest", "plain", "compat"]
CREATION = {"rest": "POST /api/v1/jobs ", "plain": ":CreateActivity>"}


def by(way):
    """Standard JSDL cannot ask for a clean environment."""
    return {"backend": way, "clean_environment": way == "rest"}


def settings_of(table):
    return {key: value for key, value in table.items() if key != "driver"}


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    tables = {"staging.schemes": ["file", "http"], "limits.failed_logins_per_minute": 1000}
    tables["plugins.map.rules"] = [{"identity": "gateway", "portal": True}]
    tables["staging.hosts"] = ["127.0.0.1"]
    with serving(tmp_path_factory.mktemp("far"), tables) as service:
        yield service


@pytest.fixture(scope="module")
def proxy(far):
    with contextlib.closing(Proxy(far.port)) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def careless(far):
    """Behind it, the far side does not say that it takes a repeat for the same job."""
    with contextlib.closing(Proxy(far.port)) as proxy:
        proxy.rewrite = {b"IdempotentActivityID": b"Other"}
        yield proxy


@pytest.fixture(scope="module")
def front(tmp_path_factory, far, proxy, careless):
    def credential(user, **more):
        return {"secret_file": str(secret_file(far, far.add_user(user), user)), **more}

    by_owner = [
        credential("physics", owners=["ann", "p-*"]),
        credential("gateway", owners=["bob"], on_behalf=True),
    ]
    by_password = [{**credential("site"), "user": "site"}]
    tables = {
        "backends.rest": table_for(far, proxy.url, besgate=True),
        "backends.plain": table_for(far, proxy.url, credentials=by_password, routed=False),
        "backends.compat": table_for(far, proxy.url, "/bes/compat", routed=False, batch_size=1),
        "backends.careless": table_for(far, careless.url, routed=False),
        "backends.mapped": table_for(far, besgate=True, credentials=by_owner, routed=False),
        "staging.schemes": [],  # so whatever is staged, the far side has staged
    }
    with contextlib.closing(Service(tmp_path_factory.mktemp("front"), tables)) as service:
        service.start()
        eventually(lambda: all(each.inventory_at for each in service.client.info().backends))
        yield service
        assert "Traceback" not in service.log, service.log


def test_a_script_of_any_bytes_is_forwarded_as_it_is(front):
    content = b'#!/bin/sh\n# caf\xe9 \x1b[0m\nexec cat "$0"\n'
    job = front.run(Job(script=content.decode(errors="surrogateescape"), **by("rest")))
    assert front.client.output(job.id) == content


@pytest.mark.parametrize("way", WAYS)
def test_states_and_exit_codes_come_back(front, far, gate, way):
    job = front.client.submit(gate.job("exit 3", **by(way), name="a <name> & $more"))
    killed = front.client.submit(sh("kill -SEGV $$", **by(way)))
    running = front.reach(job.id, "Executing")
    assert far.client.get(int(running.native_id)).name == "a <name> & $more"
    gate.open()
    ended = [front.client.wait(each.id, 60) for each in (job, killed)]
    assert [(each.state, each.outcome, each.exit_code) for each in ended] == [
        ("Finished", "exit_nonzero", 3),
        ("Failed", "signal", 139),
    ]


@pytest.mark.parametrize("way", WAYS)
def test_a_cancel_reaches_the_far_side(front, far, gate, way):
    job = front.reach(front.client.submit(gate.job(**by(way))).id, "Executing")
    gate.wait_for_start()  # a login profile that is cut short can leave its locks behind
    assert front.client.wait(front.client.cancel(job.id).id, 60).state == "Cancelled"
    assert far.client.get(int(job.native_id)).state == "Cancelled"


@pytest.mark.parametrize("way", ["rest", "plain"])
def test_the_far_side_stages_with_the_jobs_own_password(front, way):
    with scripted() as server:
        server.answers["/in"] = b"text"
        secret = StagingCredential(user="alice", password="s3cret")
        staging = [
            Staging("in", source=f"{server.url}/in", credential=secret),
            Staging("out", target=f"{server.url}/out"),
        ]
        job = front.run(sh("tr a-z A-Z <in >out", staging=staging, **by(way)))
        assert (job.outcome, server.answers.get("/out")) == ("succeeded", b"TEXT"), job.reason
        assert server.last["/in"].headers["Authorization"] == "Basic YWxpY2U6czNjcmV0"
    assert "s3cret" not in front.log + repr(front.client.description(job.id))


def test_files_go_to_a_besgate_and_come_back(front, far, tmp_path):
    (tmp_path / "in put").write_bytes(content := bytes(range(256)) * 10_000)
    script = 'mkdir d; cp "in put" "d/é #?%.bin"; echo out; echo err >&2'
    job = front.client.submit(sh(script, await_uploads=True))
    front.client.put(job.id, tmp_path / "in put", "in put")
    job = front.client.wait(front.client.start(job.id).id, 60)
    assert [front.client.output(job.id, s) for s in ("stdout", "stderr")] == [b"out\n", b"err\n"]
    front.client.fetch(job.id, "d", tmp_path / "back")
    assert [file.read_bytes() for file in (tmp_path / "back").rglob("é #?%.bin")] == [content]
    with pytest.raises(UnknownFile):
        front.client.files(job.id, "absent")
    with pytest.raises(WrongState):
        front.client.put(job.id, tmp_path / "in put", "late")

    def is_gone():
        with contextlib.suppress(UnknownJob):
            return not far.client.get(int(job.native_id))
        return True

    front.client.purge(job.id)
    eventually(is_gone)


def test_a_plain_service_gives_no_files(front):
    job = front.run(sh("echo out", **by("plain")))
    with pytest.raises(BesgateError, match="gives no files; stage them out"):
        front.client.output(job.id)
    ran = front.cli("run", "--backend", "plain", "--", "sh", "-c", "exit 3")
    assert (ran.returncode, "gives no files" in ran.stderr) == (3, True), ran.stderr
    assert " runs on backend plain " in ran.stderr


def test_output_is_followed_through_an_outage(front, proxy, gate):
    job = front.reach(front.client.submit(gate.job("echo out")).id, "Executing")
    proxy.lose_request, chunks = "/output/stdout", []
    with ThreadPoolExecutor() as pool:
        sink = lambda _, chunk: chunks.append(chunk)  # noqa: E731
        following = pool.submit(copy_output, front.client, job.id, sink, follow=True)
        eventually(lambda: proxy.lose_request is None)
        gate.open()
        assert (following.result(60).outcome, chunks) == ("succeeded", [b"out\n"])


def test_only_its_owner_reads_a_directory_that_was_not_made_for_the_job(front, tmp_path):
    (tmp_path / "private").touch()
    owner = front.client_for(front.add_user("olga", "admin"))
    ids = [owner.submit(sh("true", working_directory=d)).id for d in (str(tmp_path), None)]
    abroad, at_home = (owner.wait(each, 60).id for each in ids)
    assert [file.path for file in owner.files(abroad)] == ["private"]
    assert not front.client.files(at_home)
    with pytest.raises(NotAuthorized, match="its owner's alone"):
        front.client.files(abroad)


def test_a_guest_names_none_of_the_far_accounts_files(front, tmp_path):
    guest = front.client_for(front.add_user("guest"))
    entry = Staging("x", source=tmp_path.as_uri())
    for fields in ({"working_directory": str(tmp_path)}, {"staging": [entry]}):
        with pytest.raises(NotAuthorized, match="only the files of your own jobs"):
            guest.submit(sh("true", **fields))


def test_the_members_of_a_sweep_know_it_by_its_id_here(front):
    fields = {"environment": {"ID": "${id:6}$${id}"}, "patterns": ["environment.ID"]}
    job = front.run(sh("echo $ID {i}", sweep={"i": "1..2"}, **fields))
    assert front.client.output(job.member_ids[1]).decode() == f"{job.id:06}${{id}} 2\n"


def test_uploads_that_are_cut_off_are_finished_before_the_job_starts(front, proxy, gate, tmp_path):
    gate.open()
    (tmp_path / "in").write_text("text")
    job = front.client.submit(gate.job("cat first last", await_uploads=True))
    for name in ("first", "last"):
        front.client.put(job.id, tmp_path / "in", name)
    proxy.lose_request = "/unpack"
    job = front.client.wait(front.client.start(job.id).id, 60)
    assert (front.client.output(job.id), gate.starts, proxy.lose_request) == (b"texttext", 1, None)


def test_a_reference_that_has_become_another_jobs_is_left_alone(front, far, gate, tmp_path):
    """As when the far side has begun again with an empty state."""
    ended = front.run(sh("true", **by("plain")))
    running = front.reach(front.client.submit(gate.job(**by("plain"))).id, "Executing")
    driver = open_driver("bes", settings_of(table_for(far)))

    def heir_of(job):
        (kept,) = front.state.glob(f"forwarded/{job.id}-*/reference.*.xml")
        shutil.copy(kept, tmp_path / f"reference.old{job.id}.xml")
        names = {"tag": f"old{job.id}", "native_id": job.native_id, "account": "plain:ann"}
        return Handle(**names, directory=tmp_path)

    assert driver.poll([heir_of(ended)]) == []
    assert driver.cancel([heir_of(running)]) == [None]
    gate.open()
    assert front.client.wait(running.id, 60).outcome == "succeeded"


@pytest.mark.parametrize("way", ["rest", "plain"])
def test_one_bad_credential_hides_no_other_owners_jobs(front, far, careless, tmp_path, way):
    job = front.run(sh("true", **by(way)))
    there = far.client.get(int(job.native_id))
    tag = there.labels.get("besgate-tag") or "unknown"
    (wrong := tmp_path / "wrong").write_text("wrong")
    settings = settings_of(table_for(far, careless.url, besgate=way == "rest"))
    settings["credentials"].insert(0, {"owners": ["eve"], "secret_file": str(wrong)})
    handles = [
        Handle(tag=tag, native_id=None, account=f"far:{owner}", directory=tmp_path)
        for owner in ("eve", "ann")
    ]
    careless.rewrite[b"not-authenticated"] = b"over-limit"  # as after many failures
    try:
        reports = open_driver("bes", settings).poll(handles)
    finally:
        del careless.rewrite[b"not-authenticated"]
    assert [report.phase for report in reports] == [None, "done"][: 1 + (way == "rest")]


@pytest.mark.parametrize("user", [{}, {"user": "site"}])
@pytest.mark.parametrize("content", ["", "s3cret\nmore", "s3cret\x01"])
def test_a_spoilt_credential_is_named_and_not_shown(far, tmp_path, user, content):
    (path := tmp_path / "secret").write_text(content)
    table = table_for(far, credentials=[{"secret_file": str(path), **user}])
    (problem,) = open_driver("bes", settings_of(table)).diagnose()
    assert (str(path) in problem, "s3cret" in problem) == (True, False)


def test_a_parallel_job_goes_as_standard_jsdl(front, careless):
    counts = {"variation": "MPI", "processes": 2, "threads_per_process": 2}
    front.run(Job("true", extensions={"spmd": counts}, backend="careless"))
    (sent,) = (request for request in careless.requests if "SPMDApplication" in request[:4000])
    assert "<besgate:" not in sent


def test_what_is_sent_by_soap_is_valid(front, proxy, gate):
    job = gate.job(**by("plain"), name="n", annotations=["a"], resources=Resources(wall_time=60))
    running = front.client.submit(job)
    gate.wait_for_start()
    front.client.wait(front.client.cancel(running.id).id, 60)
    bodies = {
        ast.literal_eval(r.split(" ", 2)[2]) for r in [*proxy.requests] if "POST /bes" in r[:9]
    }
    envelopes = list(map(etree.fromstring, bodies))
    for envelope in envelopes:
        validate(envelope)
    assert len({envelope.find("{*}Body")[0].tag for envelope in envelopes}) == 6


@pytest.mark.parametrize("fault", ["lose_request", "lose_reply"])
@pytest.mark.parametrize("way", ["rest", "plain"])
def test_a_job_in_doubt_runs_once(front, proxy, gate, way, fault):
    setattr(proxy, fault, CREATION[way])
    gate.open()
    job = front.run(gate.job("exit 3", **by(way)))
    assert (job.exit_code, gate.starts, getattr(proxy, fault)) == (3, 1, None), job.reason


def test_without_idempotency_a_job_is_found_or_lost_but_never_sent_again(front, careless, gate):
    gate.open()
    careless.requests.clear()
    careless.lose_reply = CREATION["plain"]
    assert front.run(gate.job("exit 3", **by("careless"))).exit_code == 3
    careless.lose_request = CREATION["plain"]
    lost = front.run(gate.job(**by("careless")))
    assert (lost.outcome, "may or may not have got it" in lost.reason) == ("lost", True)
    assert (careless.count(CREATION["plain"]), gate.starts) == (2, 1)


def test_a_far_side_that_hangs_slows_no_other(front, careless):
    careless.flowing.clear()
    try:
        stuck = front.client.submit(sh("true", **by("careless")))
        assert front.run(sh("true")).outcome == "succeeded"
        assert front.client.get(stuck.id).state == "Pending"
    finally:
        careless.flowing.set()
    assert front.client.wait(stuck.id, 60).outcome == "succeeded"


def test_jobs_wait_while_the_far_side_accepts_none(front, far):
    far.client.set_accepting(False)
    try:
        jobs = [front.client.submit(sh("true", **by(way))) for way in ("rest", "plain")]
        for job in jobs:
            eventually(lambda job=job: "not accepting" in (front.client.get(job.id).reason or ""))
    finally:
        far.client.set_accepting(True)
    assert {front.client.wait(job.id, 60).outcome for job in jobs} == {"succeeded"}


@pytest.mark.parametrize("way", ["rest", "plain"])
def test_a_refusal_comes_in_the_far_sides_words(front, way):
    job = front.run(sh("true", **by(way), resources=Resources(architecture="sparc")))
    assert (job.outcome, job.attempts) == ("rejected", 1)
    assert job.reason.startswith("the far side says: cannot honour")


@pytest.mark.parametrize(
    ("way", "fields", "name"),
    [
        ("plain", {"rerunnable": True}, "rerunnable"),
        ("plain", {"resources": Resources(gpus_per_node=1)}, "gpus_per_node"),
        ("rest", {"staging": [Staging("f", source="ftp://127.0.0.1/f")]}, "staging"),
        ("rest", {"executable": None, "application": "blast"}, "application"),
        (
            "plain",
            {
                "resources": Resources(wall_time=60),
                "extensions": {"spmd": {"variation": "MPI", "processes": 2}},
            },
            "wall_time",
        ),
        ("rest", {"native": {"slurm": {"uid": "0"}}}, "native"),
    ],
)
def test_what_the_far_side_cannot_take_is_refused_here(front, way, fields, name):
    with pytest.raises(UnsupportedFeature) as refusal:
        front.client.submit(Job(**{"executable": "true", **fields}, backend=way))
    assert refusal.value.names == (name,)


def test_an_interactive_job_is_not_forwarded(front):
    if not find_spec("besgate_launch"):
        missing("the launch plugin")
    job = Job("cat", extensions={"interactive": {"stdin": True}}, backend="rest")
    with pytest.raises(UnsupportedFeature, match="'rest' does not share") as refusal:
        front.client.submit(job)
    assert refusal.value.names == ("Interactive",)


def test_a_job_that_was_sent_by_plain_bes_cannot_be_held(front, gate):
    job = front.reach(front.client.submit(gate.job(**by("plain"))).id, "Executing")
    with pytest.raises(UnsupportedFeature, match="suspend"):
        front.client.suspend(job.id)
    with pytest.raises(UnsupportedFeature, match="cannot hold a job that it has sent"):
        front.client.hold(job.id)
    gate.open()
    front.client.wait(job.id, 60)


def test_each_owner_goes_under_the_sites_credential_for_them(front, far):
    def owner_there(name):
        client = front.client_for(front.add_user(name))
        job = client.wait(client.submit(sh("echo mine", backend="mapped")).id, 60)
        assert client.output(job.id) == b"mine\n"
        return far.client.get(int(job.native_id)).owner

    assert list(map(owner_there, ("ann", "p-7", "bob"))) == ["physics"] * 2 + ["bob via gateway"]
    with pytest.raises(NotAuthorized, match="no credential for eve"):
        owner_there("eve")


def test_jobs_wait_for_a_credential_to_be_mended(front, far):
    secret = (path := far.root / "site").read_text()
    path.write_text("wrong")
    try:
        job = front.client.submit(sh("true", **by("plain")))
        eventually(lambda: "credential" in (front.client.get(job.id).reason or ""))
    finally:
        path.write_text(secret)
    assert front.client.wait(job.id, 60).outcome == "succeeded"
    assert secret.strip() not in front.log


def test_a_forwarding_loop_ends_in_a_refusal(tmp_path):
    with contextlib.closing(Proxy(None)) as mirror:
        credentials = [{"secret_file": str(tmp_path / "secret")}]
        table = table_for(None, mirror.url, besgate=True, credentials=credentials)
        with contextlib.closing(Service(tmp_path, {"backends.itself": table})) as service:
            mirror.far_port = service.port
            secret_file(service.start())
            job = service.run(sh("true"))
            assert (job.outcome, "a forwarding loop" in job.reason) == ("rejected", True)
            assert len(list(service.client.jobs())) == 1


def test_tls_with_the_sites_certificate(tmp_path):
    ca = Authority(tmp_path)
    server = {"certificate": ca.server(tmp_path / "server.pem"), "client_ca": ca.path}
    rules = [{"identity": "x509:/CN=Front", "accounts": [getpass.getuser()]}]
    credentials = [{"certificate": str(ca.client("CN=Front"))}]
    with serving(tmp_path, {"server": server, "plugins.map.rules": rules}, kind=TlsService) as far:
        for besgate in (True, False):
            settings = {"url": f"{far.url}/bes", "besgate": besgate, "credentials": credentials}
            assert list(open_driver("bes", settings | {"ca": str(ca.path)}).diagnose()) == []
            (problem,) = open_driver("bes", settings).diagnose()
            assert "self-signed certificate" in problem


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"url": "http://far.example.org/bes"}, "in clear"),
        ({"url": "https://me:secret@far.example.org/bes"}, "must have the form"),
        ({"credentials": []}, "at least one"),
        ({"credentials": [{"user": "me"}]}, "secret_file"),
        ({"credentials": [{"secret_file": "token"}]}, "absolute"),
        ({"credentials": [{"secret_file": "/token", "on_behalf": True}]}, "needs besgate"),
    ],
)
def test_wrong_settings_are_named(settings, cause):
    right = {"url": "https://far.example.org/bes", "credentials": [{"secret_file": "/token"}]}
    with pytest.raises(InvalidRequest, match=cause):
        open_driver("bes", right | settings)


def test_check_and_doctor(front, tmp_path):
    (file := tmp_path / "job.json").write_text('{"executable": "true"}')
    environment = isolated_environment(tmp_path)
    shown = run_cli("check", file, "--config", front.config, environment=environment).stdout
    assert "Backend rest would forward" in shown
    options = "--config", front.config, "--state", tmp_path / "state"
    examined = run_cli("doctor", *options, environment=environment)
    assert (examined.returncode, examined.stdout.count("it answers")) == (0, 5), examined.stdout
