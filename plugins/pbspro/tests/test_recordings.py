"""The backend, on transcripts of a real OpenPBS."""

import attrs
import pytest

from besgate.backend import BackendError, CommandOutput, Deferred, Rejected, Unavailable
from besgate.model import Usage
from support.recordings import (
    handle,
    in_full,
    listed_jobs,
    outputs,
    replaying,
    step,
    steps,
    submission,
    submit,
)


def report(scenario, native_id):
    reply = step(f"pbspro/{scenario}", f"qstat -x -f {native_id}")
    (found,) = replaying("pbspro").reports(reply.stdout)
    return found


@pytest.mark.parametrize(
    ("scenario", "number", "phase", "outcome", "reason"),
    [
        ("status-queued", 1, "queued", None, "Queue not started"),
        ("status-held", 2, "held", None, "held"),
        ("status-running", 3, "executing", None, ""),
        ("status-suspended", 4, "suspended", None, ""),
        ("status-finished-0", 0, "done", "succeeded", "finished"),
        ("status-finished-nonzero", 5, "done", "exit_nonzero", "Exit_status 3"),
        ("status-signal", 6, "done", "signal", "137"),
        ("status-walltime", 7, "done", "time_limit", "exceeded resource walltime"),
        ("cancel-queued", 8, "done", "cancelled", "terminated"),
        ("cancel-running", 9, "done", "cancelled", "terminated by alice"),
        ("dependencies", 77, "done", "start_failure", "without having run"),
    ],
)
def test_states(scenario, number, phase, outcome, reason):
    found = report(scenario, f"{number}.head")
    assert (found.native_id, found.phase, found.outcome) == (f"{number}.head", phase, outcome)
    assert reason in (found.reason or "")


def test_where_it_ran_and_what_it_used():
    found = report("status-walltime", "7.head")
    assert (found.queue, found.hosts) == ("workq", ("node01",))
    assert found.usage == Usage(wall_time=8, cpu_time=0, cpus=1, max_memory=5836 * 1024)


def test_odd_variables_do_not_spoil_a_listing():
    assert report("environment", "186.head").outcome == "succeeded"


def test_without_history_the_live_jobs_are_asked_for_again():
    no_history = step("pbspro/history-off", "qstat -x -f -F json 191.head")
    backend = replaying("pbspro", no_history, step("pbspro/status-running", "qstat -x -f 3.head"))
    assert [r.phase for r in backend.poll([handle("3.head", "running")])] == ["executing"]


def test_a_job_that_has_moved_to_another_server_is_followed_to_its_end():
    """The records of state M are as OpenPBS's source makes them."""

    def moved(substate):
        fields = f"Job_Name = running\n    job_state = M\n    substate = {substate}"
        return CommandOutput("qstat", 0, f"Job Id: 3.head\n    {fields}\n", "")

    def poll(*replies):
        backend = replaying("pbspro", *replies)
        (found,) = backend.poll([handle("3.head", "running")])
        return found.phase, found.outcome, backend.ran[1:]

    followed = ["qstat -f -t 3.head"]
    there = step("pbspro/status-running", "qstat -x -f 3.head")
    assert poll(moved(94), there) == ("executing", None, followed)
    assert poll(moved(94), outputs("pbspro/server-down", "qstat")[1]) == (None, None, followed)
    assert poll(moved(92)) == ("done", None, [])


def test_an_unknown_job_is_gone_but_an_outage_is_an_error():
    unknown = step("pbspro/status-mixed", "qstat -x 99999.head")
    assert replaying("pbspro", unknown).poll([handle("99999.head")]) == []
    down = outputs("pbspro/server-down", "qstat")[1]
    with pytest.raises(BackendError, match="cannot connect"):
        replaying("pbspro", down).poll([handle("192.head")])


def test_cancelling_what_has_just_gone_is_no_error():
    running = step("pbspro/status-running", "qstat -x -f 3.head")
    job = handle("3.head", "running")
    gone = step("pbspro/status-mixed", "qdel 10.head 99999.head 11.head")
    assert replaying("pbspro", running, gone).cancel([job]) == [None]
    with pytest.raises(BackendError):
        replaying("pbspro", running, step("pbspro/server-down", "qdel 192.head")).cancel([job])


def test_submits():
    answers = [s["output"] for s in steps("pbspro/rejections") if s["argv"][0] == "qsub"]
    for answer in (a for a in answers if "script file" not in a.stderr):
        result = submit("pbspro", answer)
        assert type(result) is Rejected if answer.status else result == answer.stdout.strip()
    assert type(submit("pbspro", step("pbspro/server-down", "qsub"))) is Unavailable


def test_nodes():
    backend = replaying("pbspro", step("pbspro/nodes", "pbsnodes -a"), architecture="x86_64")
    busy, offline, down = backend.nodes()
    assert (busy.online, busy.cpus, busy.cpus_used, busy.memory) == (True, 16, 2, 16 << 30)
    assert (busy.operating_system, busy.architecture) == ("LINUX", "x86_64")
    assert (offline.online, offline.gpus, down.online) == (False, 2, False)


def test_who_may_use_the_queues():
    backend = replaying("pbspro", step("pbspro/queues", "qstat -Q -f"))
    rules = backend.access_rules()
    alices, bobs = (backend.allowances(rules, user, [user]) for user in ("alice", "bob"))
    assert [name for name in alices if not alices[name]] == ["private"]
    assert len(bobs["private"]) == 1
    assert alices["short"][0].max_wall_time == 600


def test_queues():
    replies = step("pbspro/version", "qstat -B -f"), step("pbspro/queues", "qstat -Q -f")
    queues = {queue.name: queue for queue in replaying("pbspro", *replies).queues()}
    assert [name for name, queue in queues.items() if queue.default] == ["workq"]
    assert {name for name, queue in queues.items() if not queue.open} == {"stopped", "closed"}
    assert queues["short"].max_wall_time == 600


@pytest.mark.parametrize(("others", "kind"), [("", Rejected), ("7.head\n", Deferred)])
def test_a_job_waits_at_its_users_limit_only_if_others_can_make_room(others, kind):
    limit = "qsub: would exceed user alice's limit on resource ncpus in queue workq"
    answers = CommandOutput("qsub", 38, "", limit), CommandOutput("qselect", 0, others, "")
    assert type(submit("pbspro", *answers)) is kind


def test_a_hooks_own_words_are_a_refusal():
    assert type(submit("pbspro", CommandOutput("qsub", 32, "", "qsub: Name a project"))) is Rejected


def members(command):
    """As text, under a name that has a tag."""
    jobs = listed_jobs(outputs("pbspro/arrays", *command.split())[0])
    return {native_id: job | {"Job_Name": "job.bg1"} for native_id, job in jobs.items()}


def test_members_are_found_without_their_ids():
    selected = step("pbspro/find-by-tag", "qselect -N bg-array")
    backend = replaying("pbspro", selected, in_full(members("-f -t 32[].head")))
    found = backend.find([handle(None, "bg1x1"), handle(None, "bg1x2")])
    assert backend.ran[1] == "qstat -x -f -t 49[].head"
    assert [(r.tag, r.native_id, r.outcome, r.hosts) for r in found] == [
        ("bg1x1", "32[1].head", "succeeded", ("node01",)),
        ("bg1x2", "32[2].head", "exit_nonzero", ("node01",)),
    ]


def test_a_member_without_a_record_does_not_take_on_its_arrays_ending():
    array = members("-f -t 32[].head")["32[].head"]
    jobs = {native_id: array | job for native_id, job in members("-t 85[].head").items()}
    assert jobs["85[2].head"].items() >= {"job_state": "X", "Exit_status": "0"}.items()
    found = replaying("pbspro", in_full(jobs)).poll(
        [handle(f"85[{n}].head", f"bg1x{n}") for n in "12"]
    )
    assert [(r.native_id, r.phase) for r in found] == [("85[1].head", "queued")]


def test_the_members_of_a_held_array_are_held():
    array = members("-f 32[].head")["32[].head"]
    member = array | members("-t 32[].head")["32[2].head"]
    (found,) = replaying("pbspro").reports(in_full({"32[2].head": member}).stdout)
    assert (member["job_state"], found.phase) == ("Q", "held")


def test_the_reason_tells_of_a_restart():
    (rerun,) = listed_jobs(outputs("pbspro/control", "json")[-1]).values()
    assert "after 2 starts" in replaying("pbspro").ending(rerun | {"Exit_status": "1"})[1]


def test_an_array_is_submitted():
    backend = replaying("pbspro", step("pbspro/arrays", "qsub -q stopped -J 1-3"))
    (array_id,) = backend.submit([submission(3, r="n")])
    assert backend.member_id(array_id, 2) == "85[2].head"
    output = backend.output_file(handle("85[2].head", "bg1x2")).name
    assert backend.ran[0].replace("^array_index^", "2") == (
        f"qsub -f -r y -N job.bg1 -S /bin/sh -j oe -o {output} -J 1-3 job.sh"
    )


def test_an_array_that_is_too_large_or_held_is_refused():
    too_large = step("pbspro/arrays", "qsub -h -J 1-10001")
    assert type(submit("pbspro", too_large, size=10001)) is Rejected
    assert type(submit("pbspro", size=2, h="")) is Rejected


def test_alterations():
    old, job = {"l.walltime": "600", "q": "a"}, handle("22.head", "bg1")
    denied, done = outputs("pbspro/control", "qalter", "walltime=1200")
    backend = replaying("pbspro", done, denied)
    assert backend.alter(job, old, old | {"l.walltime": "1200", "p": "-5"})
    assert not backend.alter(job, old, old | {"q": "b"})
    assert not backend.alter(job, old, {"q": "a"})
    assert not backend.alter(handle("32[1].head", "bg1x1"), old, old | {"l.walltime": "1200"})
    assert backend.ran == ["qalter -l walltime=1200 -p -5 22.head"]
    with pytest.raises(BackendError, match="Unauthorized"):
        backend.alter(job, old, old | {"l.walltime": "1200"})


def test_whether_the_server_hides_jobs():
    server = step("pbspro/version", "qstat -B -f")
    assert replaying("pbspro", server).hides_jobs() is None
    closed = attrs.evolve(server, stdout=server.stdout.replace("query_other_jobs", "other"))
    assert "query_other_jobs" in replaying("pbspro", closed).hides_jobs()
