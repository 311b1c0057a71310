"""Output that the test cluster cannot be made to print."""

import pytest

from besgate.backend import (
    BackendError,
    CommandOutput,
    Deferred,
    Handle,
    Rejected,
    Unavailable,
    open_driver,
)
from besgate.model import Usage
from besgate_slurm import access, host_lists, replies
from support import lines

FAILED = "sbatch: error: Batch job submission failed: "


@pytest.mark.parametrize(
    "stdout",
    [
        "4711\n",
        "4711;west\n",
        "Submitted batch job 4711 on cluster west\n",
        "quota 80 of 100 used\n4711\n",
        "4711\r\nquota 80 of 100 used\r\n",
    ],
)
def test_submit_output_differs_by_site(stdout):
    assert replies.job_id(CommandOutput("sbatch", 0, stdout, "a warning"), {}) == "4711"


@pytest.mark.parametrize(
    ("status", "stdout", "stderr", "kind"),
    [
        (0, "quota 80 of 100 used", "", BackendError),
        (0, "80\n4711\n", "invalid quota", BackendError),
        (1, "4711\n", "invalid quota", BackendError),
        (1, "", FAILED + "Socket timed out on send/recv operation", BackendError),
        (1, "", FAILED + "Unable to contact slurm controller (receive failure)", BackendError),
        (1, "", FAILED + "Unable to contact slurm controller (connect failure)", Unavailable),
        (
            1,
            "",
            f"QOSMaxSubmitJobPerUserLimit\n{FAILED}Job violates accounting/QOS policy",
            Deferred,
        ),
        (
            1,
            "",
            f"QOSMaxWallDurationPerJobLimit\n{FAILED}Job violates accounting/QOS policy",
            Rejected,
        ),
        (1, "", FAILED + "Invalid account or account/partition combination specified", Rejected),
        (1, "", "sbatch: error: invalid partition specified: munge", Rejected),
        (1, "", "sbatch: error: timed out\nerror: cli_filter plugin terminated with", Rejected),
        (1, "", "sbatch: option '--extra' requires an argument", Rejected),
        (1, "", "sbatch: error: Incompatible begin and deadline time specification", Rejected),
        (1, "", FAILED + "No suitable topology unit found", Rejected),
        (1, "", FAILED + "Rate limit exceeded, please retry later", Deferred),
        (1, "", FAILED + "MaxJobCount limit reached", Deferred),
        (1, "", FAILED + "Protocol authentication error", Unavailable),
        (1, "", FAILED + "Invalid authentication credential", Unavailable),
        (1, "", FAILED + "Incompatible versions of client and server code", Unavailable),
        (1, "", FAILED + "Connection reset by peer", BackendError),
        (1, "", FAILED + "Message receive failure", BackendError),
    ],
)
def test_only_a_definite_answer_counts_as_one(status, stdout, stderr, kind):
    with pytest.raises(BackendError) as error:
        replies.job_id(CommandOutput("sbatch", status, stdout, stderr), {"partition": "munge"})
    assert error.type is kind


@pytest.mark.parametrize(
    ("state", "phase", "outcome"),
    [
        ("CANCELLED by 1000", "done", "cancelled"),
        ("OUT_OF_ME+", "done", "out_of_memory"),
        ("TIMEOUT", "done", "time_limit"),
        ("NODE_FAIL", "done", "node_failure"),
        ("PREEMPTED", "done", "preempted"),
        ("COMPLETING", None, None),
        ("EXPEDITING", "queued", None),
        ("SOMETHING_NEW", None, None),
    ],
)
def test_states_that_are_decorated_cut_short_or_new(state, phase, outcome):
    row = f"7|{state}|n1|long|1-00:00:01|4|1700000000|0:0|a.bg2|sbatch --input=/j/bg1.in /j/job|"
    text = f"a notice\n{row}\nanother\n"
    (report,) = replies.accounting_reports(text, "|")
    assert report.usage == (outcome and Usage(wall_time=86_401, cpus=4))
    assert report.decided_at == (outcome and 1_700_000_000)
    assert (report.native_id, report.tag, report.phase, report.outcome) == (
        "7",
        "bg1",
        phase,
        outcome,
    )


@pytest.mark.parametrize(
    ("exit_code", "reason", "outcome", "said"),
    [
        ("768", "NonZeroExitCode", "exit_nonzero", "NonZeroExitCode"),
        ("3:0", "NonZeroExitCode", "exit_nonzero", "NonZeroExitCode"),
        ("137:0", "NonZeroExitCode", "exit_nonzero", "NonZeroExitCode"),
        ("139", "JobLaunchFailure", "signal", "signal 11"),  # with a core dump
        ("0:9", "RaisedSignal:9(Killed)", "signal", "signal 9"),
        ("0:1", "RaisedSignal:1(Hangup)", "signal", "signal 1"),
        ("0:1", "BadConstraints", "exit_nonzero", "BadConstraints"),
    ],
)
def test_exit_codes_of_every_version(exit_code, reason, outcome, said):
    row = f"7|FAILED|n1|q|0:01|1|9|{exit_code}|{reason}|job|/j/bg7.in|0|/j|"
    ((report, _),) = replies.queue_reports(row, "|")
    assert (report.outcome, report.reason.endswith(said)) == (outcome, True)


def test_a_list_that_is_cut_off_is_an_error_not_a_shorter_list():
    with pytest.raises(BackendError):
        list(
            replies.queue_reports(
                "7|RUNNING|n1|q|0:01|1|N/A|0|None|job|/j/bg1.in|0|/j|\n8|RUNN", "|"
            )
        )


@pytest.mark.parametrize(
    ("said", "outcome"),
    [
        ("Detected 1 oom-kill event(s) in StepId=7.batch.", "out_of_memory"),
        ("*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", "preempted"),
        ("*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO JOB REQUEUE ***", None),
        ("*** JOB 7 ON n1 CANCELLED AT 2026-01-01 DUE to SIGNAL Terminated ***", "cancelled"),
    ],
)
def test_postmortem(said, outcome, tmp_path):
    (tmp_path / "slurm-7.out").write_text(f"Welcome!\n[2026-01-01T00:00:00.000] error: {said}\n")
    handle = Handle(tag="bg1", native_id="7", account="a", directory=tmp_path)
    report = open_driver("slurm", {}).postmortem(handle)
    assert (report and report.outcome) == outcome


def test_nodes_with_typed_gpus_compound_states_and_free_text():
    busy, drained = replies.nodes(
        "NodeName=g1 Arch=aarch64 CPUTot=64 Gres=gpu:a100:4(S:0-1),gpu:t4:1,mps:400 "
        "OS=Linux 5.14.0 #1 SMP RealMemory=1024 State=MIXED Partitions=a,b\n"
        "NodeName=g2 CPUTot=8 Gres=(null) State=IDLE+DRAIN Reason=bad disk State=IDLE [root@2026]\n"
    )
    assert (busy.gpus, busy.architecture, busy.operating_system_version) == (5, "arm", "5.14.0")
    assert (busy.online, busy.queues, busy.memory) == (True, ("a", "b"), 2**30)
    assert (drained.online, drained.state, drained.gpus) == (False, "IDLE+DRAIN", 0)


def test_partitions():
    (queue,) = replies.partitions("PartitionName=long Default=NO MaxTime=2-00:30:00 State=DRAIN\n")
    assert (queue.default, queue.open, queue.max_wall_time) == (False, False, 174_600)


def test_host_lists():
    assert host_lists.expand("a,r[1-2]n[08,10]") == ("a", "r1n08", "r1n10", "r2n08", "r2n10")
    names = ["login", "n8", "n9", "n10", "gpu01", "gpu02"]
    assert sorted(host_lists.expand(host_lists.fold(names))) == sorted(names)


def test_an_absurd_list_of_hosts_is_cut_short():
    assert len(host_lists.expand(f"r[1-{'9' * 5000}]n[1-99999]")) == 20_000
    assert host_lists.expand(f"{'n' * 20_000}[1-99999],{'[1-99999]' * 2000},n1") == ("n1",)


def test_a_long_word_in_a_record_does_not_take_hours():
    (record,) = replies.records(f"NodeName=n1 CPUTot=2 {'x' * 400_000}", "NodeName")
    assert record["NodeName"] == "n1"


@pytest.fixture
def stand_ins(tmp_path):
    """The backend, with these scripts for its commands. Each notes its arguments in NAME.calls."""

    def open_with(timeout=60, **scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" >>"$0.calls"\n{script}\n')
            (tmp_path / name).chmod(0o755)
        return open_driver("slurm", {"commands": str(tmp_path), "timeout": timeout})

    return open_with


def handles(ids, directory):
    return [Handle(tag=f"bg{n}", native_id=n, account="a", directory=directory) for n in ids]


def test_50000_jobs_take_a_few_calls_that_fit_a_command_line(stand_ins, tmp_path):
    ids = [f"{67_000_000 + number}_1000" for number in range(50_000)]
    assert list(stand_ins(squeue="", sacct="").poll(handles(ids, tmp_path))) == []
    (listing,), accounts = lines(tmp_path / "squeue.calls"), lines(tmp_path / "sacct.calls")
    assert [n for call in accounts for n in call.partition("--jobs=")[2].split(",")] == ids
    assert len(accounts) == 10
    assert max(map(len, [listing, *accounts])) < 128 * 1024  # Linux's limit for one argument
    # With no width, neither cuts a state short.
    assert ",State:|" in listing
    assert all("--parsable " in call and "%" not in call for call in accounts)


@pytest.mark.parametrize(
    ("sibling", "phase"), [("RUNNING", "executing"), ("COMPLETED", "done"), ("", None)]
)
def test_a_revoked_job_is_followed_on_its_own_cluster(stand_ins, tmp_path, caplog, sibling, phase):
    """With no answer from that cluster, the job is still live."""
    squeue = f"""for last; do :; done; separator=${{last##*:}}
        row() {{ printf "%s$separator" 7 $1 n1 q 0:01 1 9 0:0 None job /j/bg7.in 0 /j; echo; }}
        case "$* {sibling}" in *--federation*[A-Z]) row {sibling} ;; esac; row REVOKED"""
    (report,) = stand_ins(squeue=squeue).poll(handles(["7"], tmp_path))
    assert (report.phase, caplog.text) == (phase, "")


def test_a_move_that_fails_with_a_stale_errno_is_left_to_a_new_submission(stand_ins, tmp_path):
    move = *handles(["7"], tmp_path), {"partition": "a"}, {"partition": "b"}
    for stale in ("Resource temporarily unavailable", "No such file or directory"):
        assert not stand_ins(scontrol=f"echo {stale} for job 7 >&2; exit 1").alter(*move)
    with pytest.raises(BackendError, match="Invalid partition"):
        stand_ins(scontrol="echo Invalid partition name specified >&2; exit 1").alter(*move)


def test_a_relative_qos_has_shares_for_limits():
    qos = dict.fromkeys(access.LISTINGS["qos"], "")
    qos |= {"Name": "half", "Flags": "Relative", "MaxTRES": "cpu=50", "MaxJobsPU": "3"}
    rules = {
        "config": "AccountingStorageEnforce = limits",
        "partitions": "PartitionName=p MaxCPUsPerSocket=4",
        "qos": "|".join(qos.values()),
    }
    (allowance,) = access.allowances(rules, "ann", ["ann"])["p"]
    assert (allowance.max_cpus, allowance.max_running) == (None, 3)
    assert allowance.other_limits == {"MaxCPUsPerSocket": "4", "MaxTRES:cpu": "50%"}


def test_a_poll_has_a_time_limit(stand_ins, tmp_path):
    with pytest.raises(BackendError, match=r"squeue did not answer within 0\.2 s"):
        stand_ins(0.2, squeue="sleep 600").poll(handles(["7"], tmp_path))
