"""Faults from the field, staged on a real Slurm. The command never runs twice, and no false
success shows."""

import contextlib
from pathlib import Path

import pytest

from besgate import Resources
from support import eventually, lines, sh, slurm
from support.fixtures import SLURM

pytestmark = pytest.mark.slurm

TIMED_OUT = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"
UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


@pytest.fixture
def commands(tmp_path):
    return slurm.Wrappers(tmp_path / "bin")


@pytest.fixture
def own_cluster():
    with contextlib.ExitStack() as stack:
        yield lambda *settings, **options: stack.enter_context(slurm.cluster(*settings, **options))


@pytest.fixture
def serve(own_cluster, start_service, commands):
    # Asking for `own_cluster` first makes it outlive the service.
    def serve(cluster, environment=None, **settings):
        table = SLURM | {"commands": str(commands.directory)} | settings
        return start_service({"backends.slurm": table}, cluster.environment | (environment or {}))

    return serve


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def counted(runs):
    return lambda **fields: sh('echo ran >>"$1"; exit 3', runs, **fields)


def polls_pass(commands, count=3):
    before = commands.calls("squeue")
    eventually(lambda: commands.calls("squeue") >= before + count)


def health(service):
    return service.client.info().backends[0]


def test_a_submit_that_fails_although_slurm_took_the_job(serve, cluster, commands, counted, runs):
    commands.wrap("sbatch", f"real >/dev/null; {TIMED_OUT}")
    job = serve(cluster).run(counted())
    assert (job.exit_code, job.attempts, commands.calls("sbatch"), lines(runs)) == (
        3,
        1,
        1,
        ["ran"],
    )


def test_a_submit_that_hangs_and_never_arrives_is_made_again(
    serve, cluster, commands, counted, runs
):
    commands.wrap("sbatch", "once && sleep 600; real")
    job = serve(cluster, timeout=3).run(counted())
    assert (job.exit_code, job.attempts, lines(runs)) == (3, 2, ["ran"])


def test_a_submit_that_arrives_after_it_was_given_up(serve, cluster, commands, counted, runs):
    late = f"({UNTIL_GO}; real >late) >/dev/null 2>&1 &"
    commands.wrap("sbatch", f"if once; then {late} {TIMED_OUT}; fi; real")
    assert serve(cluster).run(counted(name="late")).attempts == 2
    (commands.directory / "go").touch()
    eventually(lambda: lines(commands.directory / "late") and not cluster.live("late"))
    assert lines(runs) == ["ran"]


def test_a_strange_message_is_not_tried_for_ever(serve, cluster, commands):
    commands.wrap("sbatch", "printf 'the moon is \\377 \\033 full' >&2; exit 1")
    job = serve(cluster).run(sh("true"))
    assert (job.outcome, job.attempts, "the moon is" in job.reason) == ("rejected", 5, True)


def test_a_refusal_by_the_sites_cli_filter_is_final(serve, own_cluster, commands):
    refusing = """
        function slurm_cli_setup_defaults() return slurm.SUCCESS end
        function slurm_cli_post_submit() return slurm.SUCCESS end
        function slurm_cli_pre_submit() slurm.log_error("name a project") return slurm.ERROR end
    """
    job = serve(own_cluster(cli_filter=refusing)).run(sh("true"))
    assert (job.outcome, commands.calls("sbatch")) == ("rejected", 1)
    assert "name a project" in job.reason


@pytest.mark.parametrize("words", ["Rate limit exceeded", "Protocol authentication error"])
def test_a_job_waits_out_a_passing_refusal(serve, cluster, commands, counted, runs, words):
    refuse = f"echo 'sbatch: error: Batch job submission failed: {words}' >&2; exit 1"
    commands.wrap("sbatch", f"[ $(grep -c sbatch calls) -gt 6 ] || {{ {refuse}; }}; real")
    job = serve(cluster).run(counted())
    assert (job.exit_code, job.attempts, lines(runs)) == (3, 1, ["ran"])


def test_death_between_submitting_and_storing_the_id(serve, cluster, commands, counted, runs):
    commands.wrap("sbatch", f"real >id; {UNTIL_GO}")
    service = serve(cluster)
    job = service.client.submit(counted())
    (native_id,) = eventually(lambda: lines(commands.directory / "id"))
    service.kill()
    (commands.directory / "go").touch()
    ended = service.start().client.wait(job.id, 60)
    assert (ended.exit_code, ended.native_id, lines(runs)) == (3, native_id, ["ran"])


@pytest.mark.parametrize(
    "prints", ['echo "quota 80 of 100 used"; echo "$(real);west"', "real >/dev/null"]
)
def test_a_sites_own_submit_output(serve, cluster, commands, counted, runs, prints):
    commands.wrap("sbatch", prints)
    job = serve(cluster).run(counted())
    assert (job.exit_code, job.attempts, lines(runs)) == (3, 1, ["ran"])


def test_the_services_environment_does_not_steer_slurm(serve, cluster):
    environment = {
        "SBATCH_PARTITION": "nosuchqueue",
        "SQUEUE_NAMES": "other",
        "SLURM_CLUSTERS": "x",
    }
    job = serve(cluster, environment).run(sh("true"))
    assert (job.outcome, bool(job.hosts)) == ("succeeded", True)


def test_an_outage_of_the_controller(serve, own_cluster, commands, gate, counted, runs):
    cluster = own_cluster()
    service = serve(cluster, grace=0.5)
    running = service.reach(service.client.submit(gate.job()).id, "Executing")
    cluster.stop()
    waiting = [service.client.submit(counted()) for _ in range(5)]
    eventually(lambda: not health(service).healthy)
    polls_pass(commands)
    assert "Unable to contact" in health(service).problem
    assert service.client.get(running.id) == running
    assert {service.client.get(job.id).state for job in waiting} == {"Pending"}
    gate.open()
    cluster.start()
    assert [service.client.wait(job.id, 100).exit_code for job in waiting] == [3] * 5
    assert service.client.wait(running.id, 100).outcome == "succeeded"
    assert (lines(runs), gate.starts) == (["ran"] * 5, 1)
    eventually(lambda: health(service).healthy)


@pytest.mark.parametrize("ended_by", ["its time limit", "the service's death"])
def test_a_submit_killed_while_the_controller_is_frozen(
    serve, own_cluster, commands, counted, runs, ended_by
):
    cluster = own_cluster()
    service = serve(cluster, timeout=2)
    with cluster.frozen():
        job = service.client.submit(counted(name="frozen"))
        eventually(lambda: commands.calls("sbatch"))
        if ended_by == "the service's death":
            service.kill()
            service.start()
        polls_pass(commands, 2)
        assert service.client.get(job.id).state == "Pending"
    assert service.client.wait(job.id, 100).exit_code == 3
    eventually(lambda: not cluster.live("frozen"))
    assert lines(runs) == ["ran"]


def test_a_job_that_is_not_listed_yet_is_not_submitted_again(serve, cluster, commands, gate):
    commands.wrap("squeue", "true")
    service = serve(cluster, grace=60)
    job = service.reach(service.client.submit(gate.job()).id, "Queued")
    polls_pass(commands, 5)
    assert service.client.get(job.id).state == "Pending"
    commands.restore("squeue")
    service.reach(job.id, "Executing")
    gate.open()
    assert (service.client.wait(job.id, 60).outcome, commands.calls("sbatch")) == ("succeeded", 1)


@pytest.mark.parametrize("accounting", [False, True], ids=["no accounting", "accounting"])
def test_jobs_that_end_and_are_forgotten_between_polls(serve, own_cluster, gate, accounting):
    cluster = own_cluster("MinJobAge=2", accounting=accounting)
    service = serve(cluster, allow_native=["hold"])
    farewell = "trap 'exit 0' TERM; echo $$ >started; sleep 600 & wait"
    jobs = {
        "exits": gate.job("exit 3"),
        "leaves no record": gate.job(),
        "is cancelled": sh(farewell),
        "never starts": sh("true", native={"slurm": {"hold": ""}}),
        "runs on": sh(farewell),
    }
    ids = {name: service.client.submit(job).id for name, job in jobs.items()}
    seen = {
        name: service.reach(job_id, "Held" if name == "never starts" else "Executing")
        for name, job_id in ids.items()
    }
    eventually(Path(seen["is cancelled"].directory, "started").exists)
    service.kill()
    for name in (".exit.1", "spare.1"):
        (record := Path(seen["leaves no record"].directory).with_name(name)).unlink(missing_ok=True)
        record.mkdir()
    gate.open()
    cluster.run("scancel", seen["is cancelled"].native_id, seen["never starts"].native_id)
    eventually(lambda: len(cluster.run("squeue", "-h", "-t", "all").splitlines()) == 1, 150)
    client = service.start().client
    ended = {name: client.wait(ids[name], 60) for name in list(jobs)[:-1]}
    assert {name: (job.outcome, job.exit_code) for name, job in ended.items()} == {
        "exits": ("exit_nonzero", 3),
        "leaves no record": ("succeeded", 0) if accounting else ("lost", None),
        "is cancelled": ("cancelled", None),
        "never starts": ("cancelled" if accounting else "start_failure", None),
    }
    assert client.get(ids["runs on"]).state == "Running"


def test_reads_never_reach_slurm_and_a_poll_is_one_call(serve, cluster, commands):
    service = serve(cluster, allow_native=["hold"])
    ids = [service.client.submit(sh("true", native={"slurm": {"hold": ""}})).id for _ in range(40)]
    for job_id in ids:
        service.reach(job_id, "Held")
    commands.wrap("squeue", f"echo $# >arguments; {UNTIL_GO}; real")
    assert eventually(lambda: lines(commands.directory / "arguments")) == ["6"]
    before = {name: commands.calls(name) for name in slurm.COMMANDS}
    assert [service.client.get(job_id).substate for job_id in ids] == ["Held"] * 40
    assert len(service.client.nodes()) == 2
    assert {name: commands.calls(name) for name in slurm.COMMANDS} == before
    assert before["sacct"] == 0
    (commands.directory / "go").touch()


@pytest.mark.parametrize("held", [False, True], ids=["free to start", "held"])
def test_a_cancel_during_the_submit(serve, cluster, commands, counted, runs, held):
    commands.wrap("sbatch", f"{UNTIL_GO}; real | tee id")
    service = serve(cluster, allow_native=["hold"])
    job = service.client.submit(
        counted(name="raced", native={"slurm": {"hold": ""}} if held else {})
    )
    eventually(lambda: commands.calls("sbatch"))
    service.client.cancel(job.id)
    assert service.client.wait(job.id, 60).state == "Cancelled"
    (commands.directory / "go").touch()
    (native_id,) = eventually(lambda: lines(commands.directory / "id"))
    eventually(lambda: cluster.show(native_id)["JobState"] in ("CANCELLED", "FAILED"))
    assert lines(runs) == []


def test_a_cancel_that_fails_is_sent_again(serve, cluster, commands, gate):
    commands.wrap("scancel", "once && exit 8; real")
    service = serve(cluster)
    job = service.client.submit(gate.job())
    gate.wait_for_start()
    service.reach(job.id, "Executing")
    service.client.cancel(job.id)
    assert (service.client.wait(job.id, 60).state, commands.calls("scancel")) == ("Cancelled", 2)


def test_an_unknown_state_is_logged_and_ignored(serve, cluster, commands, gate):
    service = serve(cluster, grace=0)
    job = service.reach(service.client.submit(gate.job()).id, "Executing")
    commands.wrap("squeue", "real | sed s/RUNNING/SOMETHING_NEW/")
    polls_pass(commands)
    assert service.client.get(job.id) == job
    assert service.log.count("'SOMETHING_NEW' is unknown") == 1
    gate.open()
    assert service.client.wait(job.id, 60).outcome == "succeeded"


@pytest.mark.parametrize("arrives", [True, False])
def test_an_exit_record_that_lags_behind_slurm(serve, cluster, commands, gate, arrives):
    """Slurm's COMPLETED counts only once the record has had its time."""
    service = serve(cluster, grace=100 if arrives else 1)
    job = service.reach(service.client.submit(gate.job()).id, "Executing")
    service.kill()
    gate.open()
    eventually(lambda: cluster.show(job.native_id)["JobState"] == "COMPLETED")
    record = Path(job.directory).parent / "exit.1"
    hidden = record.rename(record.with_name("hidden"))
    service.start()
    if arrives:
        polls_pass(commands)
        assert service.client.get(job.id).state == "Running"
        hidden.rename(record)
    ended = service.client.wait(job.id, 60)
    assert (ended.outcome, ended.exit_code, bool(ended.reason)) == ("succeeded", 0, not arrives)


@pytest.mark.parametrize("ours", ["runs second", "is held"])
def test_a_duplicate_that_wins_the_claim(serve, cluster, commands, gate, ours):
    claimed = 'until [ -L "$(dirname "${arguments[-1]}")/claim.1" ]; do sleep 0.05; done'
    hold = 'arguments=(--hold "${arguments[@]}");' if ours == "is held" else ""
    commands.wrap("sbatch", f"real >winner; {claimed}; {hold} real")
    service = serve(cluster)
    job = service.client.submit(gate.job("exit 3", name="twice"))
    (winner,) = eventually(lambda: lines(commands.directory / "winner"))
    eventually(lambda: service.client.get(job.id).native_id == winner)
    eventually(lambda: cluster.live("twice") == [winner])
    assert service.client.get(job.id).state == "Running"
    gate.open()
    assert (service.client.wait(job.id, 60).exit_code, gate.starts) == (3, 1)


def test_ids_that_are_reused_after_a_crash_of_the_controller(serve, own_cluster, counted, runs):
    cluster = own_cluster()
    service = serve(cluster, allow_native=["hold"], grace=15)
    held = [service.client.submit(counted(native={"slurm": {"hold": ""}})) for _ in range(3)]
    ours = [service.reach(job.id, "Held") for job in held]
    service.kill()
    cluster.forget_jobs()
    submit = ("sbatch", "--parsable", "--output=/dev/null", "--wrap=true")
    theirs = [cluster.run(*submit, *extra).strip() for extra in ([], [], ["--hold"])]
    assert theirs == sorted(job.native_id for job in ours)
    service.start().client.cancel(ours[2].id)
    ended = [service.client.wait(job.id, 100) for job in ours]
    # With nobody watching, they may as well have been cancelled before the crash.
    assert [job.outcome for job in ended] == ["start_failure", "start_failure", "cancelled"]
    assert ("never started" in ended[0].reason, lines(runs)) == (True, [])
    assert cluster.show(theirs[2])["JobState"] == "PENDING"


def waiting_jobs(service, counted):
    """A job, and the members of a sweep, once Slurm has each."""
    sweep = service.client.submit(counted(sweep={"N": ["1", "2", "3"]}))
    ids = [service.client.submit(counted()).id, *sweep.member_ids]
    return [eventually(lambda n=n: (job := service.client.get(n)).native_id and job) for n in ids]


CLOSED = "PartitionName=closed Nodes=ALL State=DOWN"


@pytest.mark.parametrize("told_by", ["the restart", "the accounts", "a cold start"])
def test_waiting_jobs_that_slurm_loses_run_and_a_cancelled_one_does_not(
    serve, own_cluster, counted, runs, told_by
):
    cluster = own_cluster(CLOSED, accounting=told_by != "the restart")
    service = serve(cluster, default_queue="closed")
    *lost, cancelled = waiting_jobs(service, counted)
    if told_by != "the restart":
        service.kill()
    cluster.run("scancel", cancelled.native_id)
    if told_by == "the restart":
        service.client.wait(cancelled.id, 60)
    else:
        accounts = "sacct", "-nPX", "-o", "JobID"
        eventually(lambda: lost[0].native_id in cluster.run(*accounts).split())
        eventually(lambda: "_[1-2]" in cluster.run(*accounts))
    cluster.forget_jobs(cold=told_by == "a cold start")
    cluster.run("scontrol", "update", "PartitionName=closed", "State=UP")
    client = (service if service.running else service.start()).client
    ended = [client.wait(job.id, 100) for job in lost]
    assert [(job.exit_code, job.attempts) for job in ended] == [(3, 2)] * 3
    last = client.wait(cancelled.id, 60)
    assert last.outcome == "cancelled" or "never started" in last.reason
    assert (last.attempts, lines(runs)) == (1, ["ran"] * 3)


def test_cancels_just_before_a_restart_are_no_losses(serve, own_cluster, commands, counted):
    cluster = own_cluster(CLOSED, "MinJobAge=2")
    service = serve(cluster, default_queue="closed")
    single, member, *_ = waiting_jobs(service, counted)
    commands.wrap("squeue", "exit 1")
    polls_pass(commands)
    cluster.run("scancel", single.native_id, member.native_id)
    with cluster.stopped():
        pass
    eventually(lambda: "CANCELLED" not in cluster.run("squeue", "-h", "-t", "all", "-o", "%T"), 150)
    commands.restore("squeue")
    for job in (service.client.wait(job.id, 60) for job in (single, member)):
        assert (job.attempts, "never started" in job.reason) == (1, True)


def test_a_job_is_submitted_again_three_times_at_most(serve, own_cluster, counted):
    cluster = own_cluster(CLOSED)
    service = serve(cluster, default_queue="closed")
    job = service.client.submit(counted())
    for attempt in range(1, 5):
        eventually(
            lambda n=attempt: (now := service.client.get(job.id)).attempts == n and now.native_id
        )
        cluster.forget_jobs()
    ended = service.client.wait(job.id, 60)
    assert (ended.outcome, ended.attempts) == ("start_failure", 4)


def test_twenty_jobs_under_a_limit_of_five(serve, own_cluster, gate):
    cluster = own_cluster("AccountingStorageEnforce=limits", accounting=True)
    cluster.run("sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=5")
    eventually(lambda: "MaxSubmitJobs=5(" in cluster.run("scontrol", "show", "assoc_mgr"))
    service = serve(cluster)
    jobs = [service.client.submit(gate.job(resources=Resources(wall_time=300))) for _ in range(20)]
    gate.wait_for_start(5)
    # Submissions run side by side, so which of the first few is refused varies.
    eventually(lambda: any("MaxSubmit" in (job.reason or "") for job in service.client.jobs()))
    assert health(service).healthy
    gate.open()
    ended = [service.client.wait(job.id, 100) for job in jobs]
    assert [(job.outcome, job.attempts, job.reason) for job in ended] == [
        ("succeeded", 1, None)
    ] * 20
    assert gate.starts == 20


def test_jobs_wait_while_slurms_queue_is_full(serve, own_cluster, commands, gate):
    service = serve(own_cluster("MaxJobCount=2", "MinJobAge=2"), timeout=1)
    jobs = [service.client.submit(gate.job()) for _ in range(3)]
    eventually(lambda: commands.calls("sbatch") > 8)
    assert any("sleeping and retrying" in (job.reason or "") for job in service.client.jobs())
    gate.open()
    assert [service.client.wait(job.id, 200).outcome for job in jobs] == ["succeeded"] * 3


def test_a_requeued_job_that_one_poll_omits_has_not_ended(serve, cluster, commands, gate):
    service = serve(cluster, grace=100)
    job = service.reach(service.client.submit(gate.job(rerunnable=True)).id, "Executing")
    gate.wait_for_start()
    release = cluster.requeue(job.native_id)
    commands.wrap("squeue", "true")
    polls_pass(commands)
    commands.restore("squeue")
    gate.open()
    release()
    assert (service.client.wait(job.id, 100).outcome, gate.starts) == ("succeeded", 2)


def test_a_job_in_doubt_that_removed_its_claim_is_not_run_again(serve, cluster, commands, runs):
    gone = 'while [ -e "${arguments[-1]}" ]; do sleep 0.05; done'
    commands.wrap("sbatch", f"real >/dev/null; {gone}; {TIMED_OUT}")
    job = serve(cluster, grace=0).run(sh('echo ran >>"$1"; rm -r "${PWD%/work}"', runs))
    assert (job.attempts, lines(runs)) == (1, ["ran"])
    assert job.outcome in ("succeeded", "lost")  # by whether Slurm still lists it


def test_a_renamed_job_is_still_followed_and_cancelled(serve, cluster, commands, gate):
    service = serve(cluster, grace=0)
    job = service.reach(service.client.submit(gate.job()).id, "Executing")
    cluster.run("scontrol", "update", f"JobId={job.native_id}", "JobName=step2")
    polls_pass(commands)
    service.client.cancel(job.id)
    assert service.client.wait(job.id, 60).state == "Cancelled"
    assert cluster.show(job.native_id)["JobState"] == "CANCELLED"


def test_cancels_go_out_together_and_reach_jobs_that_were_not_listed(serve, cluster, commands):
    service, held = serve(cluster, allow_native=["hold"], grace=100), {"slurm": {"hold": ""}}
    ids = [service.client.submit(sh("true", name="many", native=held)).id for _ in range(20)]
    service.reach(ids[-1], "Held")
    commands.wrap("squeue", f"{UNTIL_GO}; [ ! -e listed ] || real")
    before = commands.calls("squeue")
    for job_id in ids:
        service.client.cancel(job_id)
    assert commands.calls("squeue") - before <= 2  # one poll, and one round of cancels
    (commands.directory / "go").touch()
    assert {service.client.wait(job_id, 60).state for job_id in ids} == {"Cancelled"}
    (commands.directory / "listed").touch()
    eventually(lambda: not cluster.live("many"))


def test_a_job_that_slurm_holds_after_a_failed_launch_ends(serve, own_cluster, counted, runs):
    cluster = own_cluster("Prolog=/bin/false")
    job = serve(cluster).run(counted(name="unlaunched"))
    assert (job.outcome, lines(runs)) == ("start_failure", [])
    assert "launch failed" in job.reason
    eventually(lambda: not cluster.live("unlaunched"))
