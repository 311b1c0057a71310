"""What a job does, and how it ends, is the same on every backend."""

import itertools
import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from besgate import Job, Limits, State
from besgate.model import WrongState
from support import eventually, lines, sh
from support.soap import Soap, shell_jsdl

LEGAL = {
    ("Pending", "Running"),
    ("Pending", "Cancelled"),
    *(("Running", end) for end in ("Finished", "Failed", "Cancelled")),
}


@pytest.fixture
def run(any_service):
    def run(job):
        ended = any_service.run(job)
        states = [state for state, _ in any_service.history(ended.id)]
        assert {move for move in itertools.pairwise(states) if len(set(move)) > 1} <= LEGAL
        assert (states[0], states[-1]) == ("Pending", ended.state)
        return ended

    return run


@pytest.fixture
def output_of(any_service, run):
    def output_of(job):
        ended = run(job)
        assert ended.outcome == "succeeded", (ended, any_service.client.output(ended.id, "stderr"))
        return any_service.client.output(ended.id).decode()

    return output_of


def test_jsdl_over_soap_gives_back_state_exit_code_and_output(any_service):
    soap = Soap(any_service)
    job_id = soap.create(shell_jsdl("echo out; echo err >&2; exit 3")).job_id
    eventually(lambda: soap.statuses(job_id).states == ["Finished"])
    assert soap.statuses(job_id).texts("//own:ExitCode") == ["3"]
    assert any_service.client.output(job_id) == b"out\n"
    assert any_service.client.output(job_id, "stderr") == b"err\n"


@pytest.mark.parametrize(
    ("script", "state", "outcome", "exit_code"),
    [
        ("exit 0", "Finished", "succeeded", 0),
        ("exit 99", "Finished", "exit_nonzero", 99),
        ("exit 125", "Finished", "exit_nonzero", 125),
        ("exit 127", "Finished", "exit_nonzero", 127),
        ("exit 255", "Finished", "exit_nonzero", 255),
        ("kill -SEGV $$", "Failed", "signal", 139),
        ("exit 137", "Failed", "signal", 137),
        ("kill -KILL $PPID; sleep 1", "Failed", "signal", None),
    ],
)
def test_endings(run, script, state, outcome, exit_code):
    job = run(sh(script))
    assert (job.state, job.outcome, job.exit_code) == (state, outcome, exit_code)
    assert bool(job.reason) == (outcome != "succeeded")


def test_a_job_keeps_its_facts(run):
    job = run(sh("true", name="facts", labels={"run": "7"}))
    assert (job.name, job.owner, job.labels, job.attempts) == ("facts", "admin", {"run": "7"}, 1)
    assert job.native_id.isdecimal()
    assert job.hosts
    assert job.parent is None
    assert job.created_at <= job.started_at <= job.ended_at
    assert abs(job.expires_at - job.ended_at - timedelta(days=30)) < timedelta(minutes=1)


@pytest.mark.parametrize(
    ("job", "cause", "exit_code"),
    [
        (Job("/no/such/program"), "/no/such/program does not exist", 127),
        (Job("no-such-program"), "no-such-program is neither in PATH", 127),
        (Job("/etc/passwd"), "/etc/passwd is not an executable", 126),
        (Job("/bin/sleep 1; id"), "/bin/sleep 1; id does not exist", 127),
        (sh("true", working_directory="/no/such/place"), "directory /no/such/place", None),
        (sh("true", stdin="absent"), "absent does not exist", None),
        (sh("true", stdout="/no/such/place/out"), "/no/such/place/out cannot be written", None),
        (sh("true", setup=["false"]), "setup line 1 (false) failed", None),
        (sh("true", setup=["exit 0"]), "setup line 1 (exit) failed or exited", None),
        (sh("true", setup=[":", "KEY=hush false"]), "setup line 2 failed or exited", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_job_that_cannot_start_says_why(run, job, cause, exit_code):
    ended = run(job)
    assert (ended.state, ended.outcome, ended.exit_code) == ("Failed", "start_failure", exit_code)
    assert cause in ended.reason


def test_paths_with_spaces_and_brackets(run, tmp_path):
    directory = tmp_path / "run 7 (copy)"
    directory.mkdir()
    (directory / "in [1].txt").write_text("input\n")
    (directory / "my log.txt").write_text("an earlier run's\n")
    streams = {"stdin": "in [1].txt", "stdout": "my log.txt", "stderr": "./my log.txt"}
    job = run(sh("pwd; cat >&2", working_directory=str(directory), **streams))
    assert job.directory == str(directory)
    assert lines(directory / "my log.txt") == [str(directory), "input"]


def test_setup_lines_shape_the_environment(output_of):
    job = sh('echo "$A $B"', environment={"A": "given"}, setup=["B=$A-too", "export B"])
    assert output_of(job) == "given given-too\n"


@pytest.mark.parametrize("clean", [True, False])
def test_nothing_of_the_services_environment_reaches_a_job(any_service, output_of, clean):
    seen = output_of(Job("env", clean_environment=clean))
    assert f"HOME={Path.home()}\n" in seen
    assert "XDG_STATE_HOME" in any_service.environment
    assert "XDG_STATE_HOME" not in seen


@pytest.mark.parametrize("clean", [True, False], ids=["sh", "login shell"])
def test_posix_limits_are_set_in_the_right_units(output_of, clean):
    wanted = {
        "FSIZE": ("file_size", 2**20),
        "CORE": ("core_dump", 0),
        "DATA": ("data_segment", 2**30),
        "MEMLOCK": ("locked_memory", 2**15),
        "NOFILE": ("open_files", 64),
        "STACK": ("stack_size", 2**22),
        "CPU": ("cpu_time", 100),
        "NPROC": ("processes", 3000),
        "AS": ("virtual_memory", 2**31),
    }
    code = (
        "import resource, sys\n"
        "for n in sys.argv[1:]: print(resource.getrlimit(getattr(resource, 'RLIMIT_' + n))[0])"
    )
    limits = Limits(**dict(wanted.values()))
    job = Job(sys.executable, ["-c", code, *wanted], limits=limits, clean_environment=clean)
    assert output_of(job).split() == [str(value) for _, value in wanted.values()]


def test_cpu_time_limit_names_its_signal(run):
    job = run(sh("while :; do :; done", limits=Limits(cpu_time=1, core_dump=0)))
    assert (job.outcome, "SIGXCPU" in job.reason) == ("signal", True)


def test_cancel_of_a_running_job(any_service, gate):
    client = any_service.client
    job = client.submit(gate.job(first="trap 'exit 0' TERM"))
    gate.wait_for_start()
    assert any_service.reach(job.id, "Executing").state is State.RUNNING
    assert client.cancel(job.id).cancel_requested
    ended = client.wait(job.id, 60)
    assert (ended.state, ended.outcome, ended.exit_code) == ("Cancelled", "cancelled", None)
    assert client.cancel(job.id) == ended


def test_cancel_ends_the_whole_process_tree(service, tmp_path):
    pids = tmp_path / "pids"
    stubborn = 'trap "" TERM; echo $$ >>"$0"; exec sleep 600'
    script = '(setsid sh -c "$2" "$1" &); sh -c "$2" "$1" & wait'
    job = service.client.submit(sh(script, pids, stubborn))
    eventually(lambda: len(lines(pids)) == 2)
    service.client.cancel(job.id)
    assert service.client.wait(job.id, 60).state == "Cancelled"
    assert not any(psutil.pid_exists(int(pid)) for pid in lines(pids))


def test_a_finished_job_cannot_be_cancelled(service):
    job = service.run(sh("true"))
    with pytest.raises(WrongState, match="already Finished"):
        service.client.cancel(job.id)


TRAPS = [
    *("'", '"', " ", "\n", "\r\n", "\t", "\\", "$(touch pwned)", "`id`", "${HOME}", "*", "; ", ","),
    *("%j", "%%", "\n#SBATCH --hold\n", "-n", "--", "=", "~", "!", "]]>", "&amp;", "<"),
    *("é", "e\u0301", "日本語", "🙂", "\u2028", "\x85", "\x7f", "\ufeff"),
]
text = st.lists(st.sampled_from(TRAPS) | st.text("abc.", max_size=2), max_size=5).map("".join)
file_name = text.map(lambda name: f"{name}f{name[:3]}")
variables = st.sampled_from(["A", "b_2", "IFS", "PS1", "RANDOM", "a.b", "SBATCH_HOLD"])

REPORT = """
import json, os, sys
print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]))
"""


@settings(max_examples=25)
@given(
    st.lists(text, max_size=6),
    st.dictionaries(variables, text),
    file_name,
    file_name,
    st.booleans(),
)
@example(["two words; *", ""], {"A": "x, y='z' \"q\" $HOME", "B": ""}, "run 7", "my log", True)
@example(TRAPS, {"A": "".join(TRAPS)}, "".join(TRAPS), "".join(TRAPS), False)
def test_text_reaches_the_program_byte_for_byte(
    any_service, tmp_path_factory, arguments, environment, directory, name, clean
):
    program = tmp_path_factory.mktemp("bin") / name
    program.write_text(f"#!{os.path.realpath(sys.executable)} -Xutf8\n{REPORT}")
    program.chmod(0o755)
    job = Job(
        str(program),
        arguments,
        name=name,
        environment=environment,
        working_directory=directory,
        stdout=name,
        clean_environment=clean,
    )
    ended = any_service.run(job)
    assert (ended.outcome, ended.name) == ("succeeded", name), ended.reason
    seen_arguments, seen_environment, seen_directory = json.loads(
        any_service.client.output(ended.id)
    )
    assert seen_arguments == arguments
    assert {variable: seen_environment.get(variable) for variable in environment} == environment
    assert (seen_directory, Path(seen_directory).name) == (ended.directory, directory)
    assert [path.name for path in Path(seen_directory).iterdir()] == [name]
    assert any_service.client.description(ended.id) == job


def test_a_warning_for_the_script_comes_though_a_signal_for_the_whole_job_follows(service):
    program = """
import os, signal, time
signal.signal(signal.SIGHUP, lambda *_: None)
signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
os.kill(os.getppid(), signal.SIGUSR1)
time.sleep(0.08)
os.killpg(0, signal.SIGHUP)
time.sleep(20)
os._exit(1)
"""
    assert service.run(Job(sys.executable, ["-c", program], clean_environment=True)).exit_code == 0


def test_signals_for_the_whole_job_come_once_however_close(service):
    program = """
import os, signal, time
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
    signal.signal(number, lambda number, _: print(signal.Signals(number).name, flush=True))
signal.signal(signal.SIGINT, lambda *_: os._exit(0))
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR2, signal.SIGHUP):
    time.sleep(0.05)
    os.killpg(0, number)
while True:  # this is passed on after any of those would be
    time.sleep(0.5)
    os.kill(os.getppid(), signal.SIGINT)
"""
    job = service.run(Job(sys.executable, ["-c", program], clean_environment=True))
    assert service.client.output(job.id).split() == [b"SIGUSR1", b"SIGUSR2", b"SIGUSR2", b"SIGHUP"]


@pytest.mark.slurm
def test_slurm_is_given_a_throttled_sweep_as_one_array(slurm_service, cluster, gate):
    client = slurm_service.client
    sweep = client.submit(gate.job(sweep={"i": ["a", "b", "c"]}, max_concurrent=1))
    gate.wait_for_start()
    ids = [eventually(lambda n=n: client.get(n).native_id) for n in sweep.member_ids]
    assert len({native_id.partition("_")[0] for native_id in ids}) == 1
    assert cluster.show(ids[-1])["ArrayTaskThrottle"] == "1"
    gate.open()
    assert (client.wait(sweep.id, 60).outcome, gate.starts) == ("succeeded", 3)
