"""`transfer_files`, on a real HTCondor whose execute side cannot see the service's directories.

Gates lie where it can, as a test's window on the node.
"""

import contextlib
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from besgate import Job, Resources
from besgate.model import Change, FileSystem, Staging, UnsupportedFeature, WrongState
from support import Gate, eventually, lines, missing, sh
from support.clusters import QUICK_POLLS
from support.service import Service

pytestmark = pytest.mark.condor

HELD = {"condor": {"hold": "true"}}
ODD = 'it\'s a, $(b) \\ "c"; *'
# While the file `doubt` exists, a submission arrives twice and gets no answer.
SUBMIT = """#!/bin/sh
[ -e "$doubt" ] || exec {real} "$@"
{real} "$@" >>"$doubt" && {real} "$@" >>"$doubt"
while [ -e "$doubt" ]; do sleep 0.1; done
exit 1
"""


@pytest.fixture(scope="module")
def service(pool, hidden):
    (root := hidden / "condor 100% (it's a:b,c)").mkdir()
    real = shutil.which("condor_submit", path=pool.environment["PATH"])
    (hidden / "condor_submit").write_text(SUBMIT.format(real=real))
    (hidden / "condor_submit").chmod(0o755)
    environment = {"PATH": f"{hidden}:{pool.environment['PATH']}", "doubt": str(hidden / "doubt")}
    site = {"transfer_files": True, "allow_native": ["*"], "environment": environment}
    tables = {"backends.condor": QUICK_POLLS | site | {"grace": 5}, "jobs": {"max_reruns": 1}}
    with contextlib.closing(Service(root, tables, pool.environment)) as service:
        yield service.start()
        assert "Traceback" not in service.log


def with_uploads(service, job, directory):
    job = service.client.submit(job)
    service.client.put(job.id, directory, ".")
    return service.client.start(job.id)


def wait_until_gone(pool, native_id):
    eventually(lambda: not pool.run("condor_q", native_id, "-af", "ClusterId"), pause=0.2)


def test_files_go_to_a_node_that_cannot_see_them_and_come_back(service, hidden, tmp_path):
    (tmp_path / "in/empty").mkdir(parents=True)
    (tmp_path / "in" / ODD).write_text("uploaded\n")
    (hidden / "source").write_text("staged\n")
    script = """#!/bin/sh -e
        test -z "$(ls -A "$1")"
        cat - in/"$2" >"$3"/joined
        mkdir -p out/locked
        cp "$3"/joined out/locked/"$2
        "
        ln -s "$PWD/staged" out/alias
        ln -s nowhere out/dangling; ln -s ../in out/directory; mkfifo out/pipe
        ln -s "$4" out/outside; test -f out/outside
        chmod 0 out/locked
        mv in moved
        echo "$ID"; echo complaint >&2
        exit 3"""
    job = Job(
        script=script,
        arguments=[str(hidden), ODD, ".", str(tmp_path / "in" / ODD)],
        relative_to={"arguments.2": "SCRATCH"},
        environment={"ID": "${native_id}"},
        patterns=["environment.ID"],
        working_directory=ODD,
        stdin="staged",
        stderr=f"{ODD}.err",
        await_uploads=True,
        staging=[
            Staging("staged", source=(hidden / "source").as_uri()),
            Staging("joined", file_system="SCRATCH", target=(hidden / "target").as_uri()),
        ],
    )
    job = service.client.wait(with_uploads(service, job, tmp_path).id, 60)
    assert (job.outcome, job.exit_code) == ("exit_nonzero", 3), job.reason
    assert service.client.output(job.id) == f"{job.native_id}\n".encode()
    assert service.client.output(job.id, "stderr") == b"complaint\n"
    assert lines(hidden / "target") == ["staged", "uploaded"]
    work = Path(job.directory)
    assert work.is_relative_to(hidden)
    assert {p.name for p in (work / "out").iterdir()} == {"alias", "locked"}
    assert lines(work / "out/locked" / f"{ODD}\n        ") == ["staged", "uploaded"]
    assert (lines(work / "out/alias"), lines(work / "moved" / ODD)) == (["staged"], ["uploaded"])


def test_a_sweep_is_one_array_whose_members_change_only_their_own_copies(service, tmp_path):
    for name in ("kept", ODD):
        (tmp_path / name).write_text("shared\n")
    job = sh("sed -i s/shared/{i}/ it*; cat kept", sweep={"i": "1..3"}, await_uploads=True)
    sweep = service.client.wait(with_uploads(service, job, tmp_path).id, 60)
    members = [service.client.get(member) for member in sweep.member_ids]
    assert [member.outcome for member in members] == ["succeeded"] * 3
    assert len({member.native_id.partition(".")[0] for member in members}) == 1
    assert [lines(Path(m.directory, ODD)) for m in members] == [["1"], ["2"], ["3"]]
    assert service.client.output(members[2].id) == b"shared\n"
    assert lines(Path(sweep.directory, ODD)) == ["shared"]
    assert Path(members[0].directory, "kept").samefile(Path(sweep.directory, "kept"))


def test_an_evicted_rerunnable_job_is_requeued_and_then_finishes(service, pool, gate):
    first = "trap 'echo evicted; exit' TERM; echo started"
    job = service.client.submit(gate.job("echo done", first, rerunnable=True, stdout=ODD))
    job = service.reach(job.id, "Executing")
    eventually(lambda: service.client.output(job.id) == b"started\n")  # while it runs
    pool.run("condor_qedit", job.native_id, "Requirements", "false")
    pool.run("condor_vacate_job", job.native_id)
    assert service.reach(job.id, "Requeued").state == "Running"
    gate.open()
    pool.run("condor_qedit", job.native_id, "Requirements", "true")
    assert (service.client.wait(job.id, 60).outcome, gate.starts) == ("succeeded", 2)
    assert service.client.output(job.id) == b"started\nevicted\nstarted\ndone\n"


def test_any_other_evicted_job_never_runs_again(service, pool, tmp_path):
    """In one test, so that they all wait for HTCondor at once."""
    cases = {  # whether it is rerunnable, its outcome, words of its reason, and its starts
        "removed": (False, "preempted", "not rerunnable", 1),
        "restarted": (False, "start_failure", "not rerunnable", 1),
        "sealed": (True, "failed", "no exit record", 1),
        "spent": (True, "start_failure", "as often as the site allows", 2),
    }
    client, gates = service.client, {name: Gate(tmp_path, name) for name in cases}
    first = "trap 'echo evicted; exit' TERM"
    jobs = {n: client.submit(gates[n].job(first=first, rerunnable=cases[n][0])) for n in cases}
    for name, gate in gates.items():
        jobs[name] = service.reach(jobs[name].id, "Executing")
        gate.wait_for_start()
    # HTCondor counts a start only afterwards, and so may miss one. Then only the claim is left.
    pool.run("condor_qedit", jobs["restarted"].native_id, "Requirements=true", "PeriodicRemove=0")
    Path(jobs["sealed"].directory).with_name("sealed.1").touch()  # as if its result were stored
    pool.run("condor_vacate_job", *(job.native_id for job in jobs.values()))
    gates["spent"].wait_for_start(2)
    pool.run("condor_vacate_job", jobs["spent"].native_id)
    for name, (_, outcome, words, starts) in cases.items():
        ended = client.wait(jobs[name].id, 60)
        assert (ended.outcome, words in ended.reason, gates[name].starts) == (outcome, True, starts)
        assert client.output(ended.id) == b"evicted\n" * starts


def test_a_job_ends_without_waiting_for_chirp_to_carry_its_output(service, gate):
    size = 20_000_000  # which would take two minutes
    job = service.client.submit(gate.job(first=f"head -c {size} /dev/zero"))
    eventually(lambda: service.client.output(job.id))
    gate.open()
    assert service.client.wait(job.id, 60).outcome == "succeeded"
    assert len(service.client.output(job.id)) == size


def test_an_upload_to_a_running_job_is_refused(service, gate):
    job = service.reach(service.client.submit(gate.job()).id, "Executing")
    with pytest.raises(WrongState, match=r"while it runs: .* does not share"):
        service.client.put(job.id, __file__, "late")
    service.client.cancel(job.id)


def test_a_crash_during_a_submission_that_arrives_twice(service, pool, hidden, gate):
    (doubt := hidden / "doubt").touch()
    job = service.client.submit(gate.job("echo result >result", "echo once"))
    eventually(lambda: len(lines(doubt)) == 2)
    service.kill()
    copies = [line.partition(".")[0] for line in lines(doubt)]
    doubt.unlink()
    gate.open()
    for copy in copies:
        wait_until_gone(pool, copy)
    job = service.start().client.wait(job.id, 60)
    assert (job.outcome, job.attempts, gate.starts) == ("succeeded", 1, 1)
    assert service.client.output(job.id) == b"once\n"
    assert lines(Path(job.directory, "result")) == ["result"]


def test_a_copy_of_a_withdrawn_attempt_starts_in_vain(service, pool, gate):
    job = service.reach(service.client.submit(gate.job(native=HELD)).id, "Held")
    home = Path(job.directory).parent
    # With no tag, it is not taken for a stray and removed before it can start.
    late = [line for line in lines(home / "condor.sub") if not line.startswith(("hold", "+Bes"))]
    (home / "late.sub").write_text("\n".join(late) + "\n")
    service.client.modify(job.id, Change(resources=Resources(cpus=2)))
    gate.open()
    said = pool.run("env", "-C", home, "condor_submit", "-terse", "late.sub")
    ended = eventually(lambda: pool.run("condor_history", said.split()[0], "-af", "ExitCode"))
    assert (ended, gate.starts) == ("1\n", 0)
    assert service.client.wait(service.client.cancel(job.id).id, 60).state == "Cancelled"


def test_each_failure_says_why(service, pool, tmp_path):
    client = service.client
    no_chirp, no_input = (client.submit(Gate(tmp_path).job(native=HELD)) for _ in range(2))
    no_program = client.submit(Job("./absent", clean_environment=True))
    no_chirp, no_input = (service.reach(job.id, "Held") for job in (no_chirp, no_input))
    pool.run("condor_qedit", no_chirp.native_id, "WantIOProxy", "false")
    Path(no_input.directory).rmdir()
    pool.run("condor_release", no_chirp.native_id, no_input.native_id)
    for job, outcome, words in (
        (no_chirp, "start_failure", "cannot reach the job's directory through condor_chirp"),
        (no_input, "staging", "No such file"),
        (no_program, "start_failure", "./absent does not exist"),
    ):
        ended = client.wait(job.id, 60)
        assert ended.outcome == outcome, ended.reason
        assert words in ended.reason
    assert Gate(tmp_path).starts == 0


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("working_directory", {"working_directory": "/data"}),
        ("stdin", {"stdin": "/data/in"}),
        ("stdout", {"stdout": "../out"}),
        ("stderr", {"stderr": "${id}.err", "patterns": ["stderr"]}),
        ("file_systems", {"stdout": "out", "relative_to": {"stdout": "HOME"}}),
        ("file_systems", {"file_systems": [FileSystem("SCRATCH", unique_id="cache")]}),
        ("link", {"staging": [Staging("in", source="file:///data/in", link=True)]}),
    ],
    ids=str,
)
def test_what_needs_a_shared_file_system_is_refused_by_name(service, name, fields):
    with pytest.raises(UnsupportedFeature, match="share no file system") as refusal:
        service.client.submit(Job("true", **fields))
    assert refusal.value.names == (name,)


def test_an_interactive_job_is_refused_by_name(service):
    if not find_spec("besgate_launch"):
        missing("the launch plugin")
    with pytest.raises(UnsupportedFeature, match="'condor' does not share") as refusal:
        service.client.submit(Job("cat", extensions={"interactive": {"stdin": True}}))
    assert refusal.value.names == ("Interactive",)
