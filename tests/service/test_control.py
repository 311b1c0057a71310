"""Control, bulk requests and lifetimes through each front. The kit has each backend's share."""

import json
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import zeep

from besgate import Change, Job, Resources, Staging
from besgate.backend import Handle, Report
from besgate.model import Action, InvalidRequest, Phase, UnknownJob, UnsupportedFeature, WrongState
from besgate.worker.control import Command, control
from support import eventually, lines, sh
from support.moody import Moods
from support.soap import FILTER_NAMESPACES, jsdl, shell_jsdl

HOLD = "<more:Hold>true</more:Hold>"


def running(service, gate, **fields):
    job = service.client.submit(gate.job(**fields))
    gate.wait_for_start()
    return service.reach(job.id, "Executing")


def after(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


def test_a_suspended_job_stands_still_and_a_new_wall_time_holds(service, gate, tmp_path):
    job = running(service, gate, resources=Resources(wall_time=600))
    program = psutil.Process(int(lines(tmp_path / "gate.starts")[0]))
    service.client.suspend(job.id)
    eventually(lambda: program.status() == psutil.STATUS_STOPPED)
    assert service.client.suspend(job.id).substate == "Suspended"
    service.client.resume(job.id)
    service.client.modify(job.id, Change(resources=Resources(wall_time=1)))
    assert service.client.wait(job.id, 60).outcome == "time_limit"
    substates = [substate for _, substate in service.history(job.id)]
    assert substates[-4:] == ["Executing", "Suspended", "Executing", None]


def test_a_resume_succeeds_though_the_job_ends_before_the_next_poll(start_service, gate, tmp_path):
    moods = Moods(tmp_path)
    service = start_service({"backends.hpc": {"driver": "moody"}}, moods.environment)
    job = service.client.suspend(running(service, gate).id)
    program = psutil.Process(int(lines(tmp_path / "gate.starts")[0]))
    eventually(lambda: program.status() == psutil.STATUS_STOPPED)
    gate.open()
    with moods.being("linger"):
        service.client.resume(job.id)
    assert service.client.wait(job.id, 60).outcome == "succeeded"


@pytest.mark.parametrize(
    ("action", "phases", "let_go"),
    [
        (Action.RELEASE, [Phase.HELD, Phase.DONE], True),
        (Action.RELEASE, [Phase.HELD, None], True),
        (Action.RELEASE, [Phase.HELD], True),
        (Action.RESUME, [Phase.SUSPENDED], True),
        (Action.RELEASE, [Phase.DONE], False),
        (Action.RELEASE, [], False),
        (Action.SUSPEND, [Phase.EXECUTING, Phase.DONE], False),
    ],
)
def test_a_job_was_let_go_only_if_it_was_first_seen_waiting(action, phases, let_go):
    polls = iter([Report(tag="t", native_id="1", phase=phase)] for phase in phases)
    backend = SimpleNamespace(poll=lambda _: next(polls, []), control=lambda *_: None)
    command = Command(handle=Handle(tag="t", native_id="1", account="a", directory=Path()))
    (effect,) = control(backend, (command,), action)
    assert effect.let_go is let_go


def test_a_modify_that_changes_nothing_does_no_harm(service, gate):
    job = running(service, gate, resources=Resources(cpus=1))
    assert service.client.modify(job.id, Change(resources=Resources(cpus=1))) == job


def test_a_job_that_only_copies_is_held_too(start_service, tmp_path):
    service = start_service({"backends.local": {}, "staging.concurrency_per_user": 1})
    (source := tmp_path / "source").write_text("x")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        stuck = Staging("f", source=f"http://127.0.0.1:{silent.getsockname()[1]}/f")
        copy = Staging("f", source=source.as_uri(), target=(tmp_path / "target").as_uri())
        ahead, held, behind = (
            service.client.submit(Job(staging=[entry]))
            for entry in (stuck, copy, Staging("f", source=source.as_uri()))
        )
        service.client.hold(held.id)
        service.client.cancel(ahead.id)
        service.client.wait(behind.id, 60)
    assert (service.client.get(held.id).substate, (tmp_path / "target").exists()) == ("Held", False)
    assert service.client.wait(service.client.release(held.id).id, 60).outcome == "succeeded"


def test_a_suspended_job_can_be_cancelled(service, gate):
    job = service.client.suspend(running(service, gate).id)
    assert service.client.wait(service.client.cancel(job.id).id, 60).state == "Cancelled"


def test_a_repeated_requeue_runs_the_job_once_more_only(service, gate):
    job = running(service, gate)
    path, key = f"/api/v1/jobs/{job.id}/requeue", {"Idempotency-Key": "once"}
    assert service.http("POST", path, headers=key).ok
    gate.wait_for_start(2)
    assert service.http("POST", path, headers=key).ok
    gate.open()
    assert (service.client.wait(job.id, 60).attempts, gate.starts) == (2, 2)
    assert ("Running", "Requeued") in service.history(job.id)


def test_a_cancel_outranks_a_requeue(service, gate):
    job = running(service, gate, first="trap '' TERM")
    service.client.requeue(job.id)
    assert service.client.wait(service.client.cancel(job.id).id, 60).state == "Cancelled"


def test_control_outlives_a_crash(own_service, gate):
    client = own_service.client
    held = client.submit(sh("true", hold=True))
    job = running(own_service, gate, first="trap '' TERM" if held.backend == "local" else ":")
    client.requeue(job.id)
    own_service.kill()
    own_service.start()
    gate.wait_for_start(2)
    gate.open()
    assert (client.wait(job.id, 60).outcome, gate.starts) == ("succeeded", 2)
    assert (client.get(held.id).substate, client.get(held.id).attempts) == ("Held", 0)


def test_priority_orders_one_users_jobs(start_service, gate, tmp_path):
    service = start_service({"backends.local": {"slots": 1}})
    running(service, gate)
    order, client = tmp_path / "order", service.client
    jobs = [
        client.submit(sh('echo $1 >>"$2"', name, order, resources=Resources(priority=priority)))
        for name, priority in (("low", -1), ("raised", None), ("plain", None), ("high", 5))
    ]
    client.modify(jobs[1].id, Change(resources=Resources(priority=9)))
    gate.open()
    client.wait(jobs[0].id, 60)
    assert lines(order) == ["raised", "high", "plain", "low"]


def test_a_held_job_fetches_nothing_until_it_is_released(service, tmp_path):
    source = tmp_path / "input"
    job = service.client.submit(
        sh("cat in", hold=True, staging=[Staging("in", source=source.as_uri())])
    )
    assert (job.substate, job.waits_for, job.reason) == (
        "Held",
        ("release",),
        "it waits for its release",
    )
    source.write_text("late")
    service.client.wait(service.client.release(job.id).id, 60)
    assert service.client.output(job.id) == b"late"


@pytest.mark.parametrize(
    ("action", "change", "error", "words"),
    [
        ("modify", Change(), InvalidRequest, "needs resources"),
        ("hold", Change(elsewhere=True), InvalidRequest, "takes no change"),
        ("modify", Change(elsewhere=True), InvalidRequest, "only requeue"),
        ("modify", Change(termination_time=after(-1)), InvalidRequest, "in the future"),
        ("modify", Change(termination_time=after(1e8)), InvalidRequest, "at most 30d"),
        ("modify", Change(resources=Resources(queue="q")), UnsupportedFeature, "queue"),
        ("modify", Change(resources=Resources(tasks=99)), UnsupportedFeature, "99 slots"),
        ("modify", Change(resources=Resources(cpus=3)), InvalidRequest, "tasks: the change contra"),
        ("suspend", None, WrongState, "can be held"),
        ("explode", None, InvalidRequest, "no action 'explode'"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(service, action, change, error, words):
    job = service.client.submit(
        wanted := sh("true", hold=True, resources=Resources(tasks=2, cpus_per_task=1))
    )

    def ask():
        raise service.client.control(action, [job.id], change)[0].error.exception

    with pytest.raises(error, match=words):
        ask()
    assert (service.client.get(job.id), service.client.description(job.id)) == (job, wanted)
    service.client.cancel(job.id)


def test_a_job_that_has_ended_is_not_run_again(service):
    job = service.run(sh("true"))
    results = service.client.control("requeue", [job.id, 2**40])
    assert [type(result.error.exception) for result in results] == [WrongState, UnknownJob]


def test_a_filter_reaches_only_ones_own_jobs_and_must_be_given(service):
    clients = [service.client_for(service.add_user(name)) for name in ("bulk-one", "bulk-two")]
    job = sh("true", hold=True, labels={"set": "filtered"})
    mine, theirs = ([result.id for result in c.submit_all([job] * 2)] for c in clients)
    with pytest.raises(InvalidRequest, match="name the jobs"):
        clients[0].control("cancel", {})
    assert [r.id for r in clients[0].control("cancel", {"label": "set=filtered"})] == mine
    assert [clients[0].wait(job_id, 60).state for job_id in mine] == ["Cancelled"] * 2
    assert not any(clients[1].get(job_id).cancel_requested for job_id in theirs)
    clients[1].control("cancel", theirs)


def test_each_job_of_a_batch_fares_by_itself(service):
    latin = '<?xml version="1.0" encoding="ISO-8859-1"?>' + shell_jsdl("echo é")
    batch = [sh("echo a"), b"<broken", latin.encode("latin-1"), Job("x", backend="none")]
    results = service.client.submit_all(batch, key="batch")
    assert [bool(result.error) for result in results] == [False, True, False, True]
    assert service.client.submit_all(batch, key="batch") == results
    jobs = [service.client.wait(result.id, 60) for result in results if result.id]
    assert [service.client.output(job.id).decode() for job in jobs] == ["a\n", "é\n"]
    group = Path(jobs[0].directory).parents[2]
    service.client.purge(jobs[0].id)
    assert service.client.output(jobs[1].id)
    service.client.purge(jobs[1].id)
    assert not group.exists()


def test_by_soap(service, soap):
    label = "<more:Label name='set'>soap</more:Label>"
    documents = [jsdl(identification=label, rest=HOLD)] * 2 + [jsdl(resources="<unknown/>")]
    content = "".join(f"<bes:ActivityDocument>{d}</bes:ActivityDocument>" for d in documents)
    created = soap.call("own:CreateActivities", content)
    first, second = map(int, created.texts("//own:Id"))
    assert created.faults == ["UnsupportedFeatureFault"]

    longer = "<jsdl:Resources><more:WallTime>77</more:WallTime></jsdl:Resources>"
    assert soap.control("modify", first, more=longer).faults == []
    assert service.client.description(first).resources.wall_time == 77
    assert soap.control("purge", first, 2**40).faults == [
        "CantApplyOperationToCurrentStateFault",
        "UnknownActivityIdentifierFault",
    ]
    matching = (
        f"<AdvancedFilter xmlns='{FILTER_NAMESPACES[0]}'><Label>set=soap</Label></AdvancedFilter>"
    )
    assert soap.control("release", more=matching).texts("//own:Id") == [str(first), str(second)]
    assert [service.client.wait(n, 60).exit_code for n in (first, second)] == [0, 0]
    assert soap.control("purge", more=matching).faults == []
    assert soap.statuses(first).faults == ["UnknownActivityIdentifierFault"]
    assert soap.control("release").faults == ["InvalidRequestMessageFault"]


def test_the_wsdl_is_enough_for_a_client(service):
    job = service.client.submit(sh("true", hold=True))
    client = zeep.Client(f"{service.url}/bes/control?wsdl")
    client.transport.session.auth = "admin", service.token
    reference = {"Address": f"{service.url}/bes/activities/{job.id}"}
    (response,) = client.service.ControlActivities(ActivityIdentifier=[reference], action="release")
    assert (response.Fault, service.client.wait(job.id, 60).exit_code) == (None, 0)


def test_bes_termination_time(service, soap):
    assert b"SupportsLifetimes" in soap.attributes().content
    soon = "<TerminationTime xmlns='urn:any'>PT0.5S</TerminationTime>"
    job_id = soap.create(jsdl(rest=HOLD), soon).job_id
    eventually(lambda: soap.statuses(job_id).faults == ["UnknownActivityIdentifierFault"])
    _, last = service.client.watch(job_id)
    assert (last.state, last.reason) == ("Cancelled", "its termination time has come")
    past = "<own:TerminationTime>2001-01-01T00:00:00Z</own:TerminationTime>"
    assert "in the future" in soap.create(jsdl(), past).message


def test_a_job_that_ends_keeps_its_termination_time(service):
    moment = after(3600).replace(microsecond=0)
    assert service.run(sh("true", termination_time=moment)).expires_at == moment


def test_by_the_cli(service, tmp_path):
    def cli(*arguments):
        done = service.cli(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (file := tmp_path / "job.json").write_text('{"executable": "true", "clean_environment": true}')
    flags = "--hold", "--label", "set=cli", "--termination-time", "2d", "--priority", "-3"
    first, second = map(int, cli("submit", file, file, *flags).split())
    assert json.loads(cli("modify", first, "-t", "2m", "--json"))["substate"] == "Held"
    assert service.client.description(first).resources == Resources(wall_time=120, priority=-3)
    assert cli("release", "--label", "set=cli") == "release: done for 2 of 2 jobs\n"
    service.client.wait(second, 60)
    refused = service.cli("hold", second)
    assert (refused.returncode, "is already Finished" in refused.stderr) == (1, True)
    assert "name jobs by their ids" in service.cli("cancel").stderr
