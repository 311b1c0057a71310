"""Output that the test cluster cannot be made to print."""

import json
import os

import pytest

from besgate.backend import BackendError, CommandOutput
from besgate.model import Usage
from besgate_sge import replies
from support.recordings import handle, replaying


def record(failed, status, seconds=5, requests="NONE", task="NONE"):
    fields = ["0"] * 45
    fields[:6] = "all.q", "n1", "staff", "alice", "job.bg1", "7"
    fields[11:14] = str(failed), str(status), str(seconds)
    fields[39:42] = requests, "0", task
    return ":".join(fields) + "\n"


@pytest.mark.parametrize(
    ("line", "outcomes"),
    [
        (record(0, 0), ["succeeded"]),
        (record(0, 3, "select=1"), ["exit_nonzero"]),  # an odd figure costs only itself
        (record(100, 137), ["signal"]),
        (record(37, 137, 61, "-l h_rt=60,h_vmem=1G"), ["time_limit"]),
        (record(37, 137, 5, "-l h_rt=60,h_vmem=1G"), ["out_of_memory"]),
        (record(28, 0, 0), ["start_failure"]),
        (record(25, 99), []),  # it runs again
        (record(30, 100), []),  # it is parked
        (record(0, 0, task="1.n1"), []),
        (record(0, 0)[:-1], []),  # still being written
        ("# Version: 8.1.9\n", []),
    ],
)
def test_accounting(line, outcomes):
    assert [report.outcome for report in replies.accounting_reports(line)] == outcomes


@pytest.mark.parametrize(
    ("requests", "tag"),
    [
        ("-l arch=a|bg3", "bg1"),
        ("-l h_rt=5 -soft -l a=1,arch=lx*|bg2,z=1 -pe smp 2", "bg2"),
        ("-scope global -soft -l arch=*|bg2", "bg2"),  # Open Cluster Scheduler's
    ],
)
def test_the_tag_is_in_a_soft_request_or_else_in_the_name(requests, tag):
    assert [r.tag for r in replies.accounting_reports(record(0, 0, 5, requests))] == [tag]


def listing(*entries):
    jobs = "".join(
        f"<job_list><JB_job_number>7</JB_job_number><JB_name>a\x01.bg1</JB_name>"
        f"<state>{state}</state><queue_name>{place}</queue_name></job_list>"
        for state, place in entries
    )
    return f"Welcome!\n<?xml version='1.0'?><job_info>{jobs}</job_info>\nBye\n"


def test_a_job_on_several_nodes_is_one_report():
    (report,) = replies.queue_reports(listing(("hr", "q@n1"), ("hr", "q@n1"), ("hr", "q@n2")))
    assert (report.tag, report.phase, report.hosts) == ("bg1", "executing", ("n1", "n2"))


@pytest.mark.parametrize("text", ["", listing(("r", "q@n1"))[:-30]])
def test_a_list_that_is_cut_off_is_an_error_not_a_shorter_list(text):
    with pytest.raises(BackendError):
        list(replies.queue_reports(text))


def printed(text):
    return CommandOutput("qstat", 0, text, "")


@pytest.mark.parametrize("group", ["usage", "eusage"], ids=["9.0.0", "later"])
def test_open_cluster_schedulers_accounting(tmp_path, group):
    """The records are as its source writes them."""
    usage = {"rusage": {"ru_wallclock": 61, "ru_maxrss": 2048}, group: {"cpu": 5e-05}}
    run = {"job_number": 7, "task_number": 0, "job_name": "job.bg1", "qname": "q", "slots": 2}
    run |= {"hostname": "n1", "category": "-l h_rt=60", "failed": 37, "exit_status": 137}
    run |= {"submit_cmd_line": ":" * 50, "usage": usage}
    text = "".join(
        f"{json.dumps(r)}\n" for r in (run, run, run | {"pe_taskid": "1.n1", "slots": 1})
    )
    (common := tmp_path / "default/common").mkdir(parents=True)
    (common / "accounting").write_text(record(0, 0))
    os.utime(common / "accounting", (1, 1))
    (common / "accounting.jsonl").write_text(text[9:])
    backend = replaying("sge", printed(listing()), environment={"SGE_ROOT": str(tmp_path)})
    (report,) = backend.poll([handle("7", "bg1")])
    assert (report.outcome, report.queue, report.hosts) == ("time_limit", "q", ("n1",))
    assert report.usage == Usage(wall_time=61, cpu_time=5e-05, cpus=2, max_memory=2 << 20)


def request_set(scope, **requests):
    each = (
        "<qstat_l_requests><CE_name>{}</CE_name><CE_stringval>{}</CE_stringval></qstat_l_requests>"
    )
    hard = "".join(each.format(*request) for request in requests.items())
    return (
        f"<ulong_sublist><JRS_scope>{scope}</JRS_scope>"
        f"<JRS_hard_resource_list>{hard}</JRS_hard_resource_list></ulong_sublist>"
    )


@pytest.mark.parametrize(
    ("sets", "altered"),
    [
        (request_set(0, h_rt=60, h_vmem="1G", gpu=1), True),
        (request_set(0, h_rt=60, h_vmem="1G") + request_set(1, gpu=1), False),
        ("<requests_in_a_form_to_come/>", False),
    ],
    ids=["whole job", "master task", "unknown"],
)
def test_a_new_wall_time_drops_no_other_request(sets, altered):
    """Where it would, the job is submitted anew."""
    waiting = printed(listing(("qw", "")))
    details = printed(f"<job><JB_request_set_list>{sets}</JB_request_set_list></job>")
    backend = replaying("sge", waiting, details, printed(""), waiting)
    old = {"l.h_rt": "60", "l.h_vmem": "1G"}
    assert backend.alter(handle("7", "bg1"), old, old | {"l.h_rt": "90"}) == altered
    qalter = [command for command in backend.ran if command.startswith("qalter")]
    assert qalter == ["qalter -l h_rt=90 -l h_vmem=1G -l gpu=1 7"] * altered


@pytest.mark.parametrize(("then", "outcome"), [("qw", None), ("Eqw", "start_failure")])
def test_an_error_that_is_cleared_during_a_poll_ends_no_job(then, outcome):
    no_error = "job_number: 7\n"
    said = listing(("Eqw", "")), no_error, listing((then, "")), no_error
    backend = replaying("sge", *(CommandOutput("qstat", 0, text, "") for text in said))
    assert [report.outcome for report in backend.poll([handle("7", "bg1")])] == [outcome]


def test_a_cell_that_cannot_be_seen_is_diagnosed(tmp_path):
    backend = replaying("sge", environment={"SGE_ROOT": str(tmp_path), "SGE_CELL": "cell"})
    assert f"cannot see {tmp_path}/cell/common" in " ".join(backend.diagnose())
    (tmp_path / "cell/common").mkdir(parents=True)
    assert "cannot see" not in " ".join(backend.diagnose())
