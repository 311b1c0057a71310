"""What the kit does not ask: the attributes' effects, and a library that misbehaves."""

import contextlib
import signal

import psutil
import pytest

from besgate import Job, Resources
from besgate.backend import Capability, open_driver
from besgate.model import ConfigError
from support import dialects, eventually, lines, sge, sh
from support.clusters import QUICK_POLLS
from support.service import isolated_environment, run_cli


@pytest.fixture(scope="module")
def cluster():
    with sge.cluster() as cluster:
        yield cluster


@pytest.fixture
def start(start_service, cluster, library):
    def start(**settings):
        table = QUICK_POLLS | {"library": library, "environment": cluster.environment, **settings}
        return start_service({"backends.drmaa": table})

    return start


@pytest.mark.sge
def test_a_script_is_read_as_for_the_scheduler_behind_the_library(start, tmp_path):
    service = start(scheduler={"driver": "sge", "memory": {"name": "h_data"}})
    line = "-N run -j y -t 4-5 -pe smp 2 -l h_data=1G"
    body = "echo $SGE_TASK_ID $NSLOTS $(ulimit -d) $JOB_NAME"
    job = service.run(dialects.script("#$", line, body=body, submit_directory=str(tmp_path)))
    logs = sorted(tmp_path.glob("run.o*"))
    assert [lines(log) for log in logs] == [[f"{i} 2 {2 * 2**20} run"] for i in (4, 5)]
    assert len({log.stem for log in logs}) == 1
    assert "knows the job as run.bg" in " ".join(job.notices)


@pytest.mark.sge
def test_attributes_and_the_native_specification(start, tmp_path):
    (tmp_path / "in").write_text("input")
    script = 'echo "$1 $A $PWD ${JOB_NAME%.*} $NSLOTS $SGE_ACCOUNT $(cat)"; echo oops >&2'
    job = Job(
        "sh",
        ["-c", script, "sh", "a  b"],
        name="named",
        environment={"A": "x,y"},
        working_directory=str(tmp_path),
        stdin="in",
        stdout="out",
        stderr="err",
        resources=Resources(cpus=3, project="p7"),
    )
    ended = start(scheduler={"driver": "sge"}).run(job)
    assert (ended.outcome, ended.hosts) == ("succeeded", ("localhost",))
    assert (tmp_path / "out").read_text() == f"a  b x,y {tmp_path} named 3 p7 input\n"
    assert (tmp_path / "err").read_text() == "oops\n"


@pytest.mark.sge
@pytest.mark.parametrize("fault", [signal.SIGSEGV, signal.SIGSTOP], ids=["crash", "hang"])
def test_a_crash_or_hang_in_the_library_loses_no_job(start, gate, fault):
    service = start(id_variable="JOB_ID", timeout=5)
    job = service.reach(service.client.submit(gate.job("exit 3")).id, "Executing")

    def strike():
        for child in psutil.Process(service.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if any(word.endswith("session.py") for word in child.cmdline()):
                    child.send_signal(fault)
        return "crashed" in service.log or "did not answer" in service.log

    eventually(strike, pause=0.01)
    gate.open()
    assert (service.client.wait(job.id, 60).exit_code, gate.starts) == (3, 1)
    assert service.run(sh("true")).outcome == "succeeded"


BROKEN_WAIT = """
import os, signal, subprocess, types
class Session:
    initialize = exit = lambda *_: None
    createJobTemplate = types.SimpleNamespace
    def runJob(self, job):
        subprocess.run([job.remoteCommand], env={**os.environ, "JOB_ID": "7"})
        return "7"
    def jobStatus(self, native_id):
        return "done"
    def wait(self, *_):
        %s
"""


@pytest.mark.parametrize(
    "fault",
    ["os.kill(os.getpid(), signal.SIGSEGV)", "dict(['select=1:ncpus=2'.split('=')])"],
    ids=["crash", "odd usage"],
)
def test_the_exit_code_does_not_depend_on_the_librarys_wait(start_service, tmp_path, fault):
    (tmp_path / "drmaa.py").write_text(BROKEN_WAIT % fault)
    table = QUICK_POLLS | {"id_variable": "JOB_ID", "environment": {"PYTHONPATH": str(tmp_path)}}
    job = start_service({"backends.drmaa": table}).run(sh("exit 3"))
    assert (job.outcome, job.exit_code, job.attempts) == ("exit_nonzero", 3, 1)


def test_it_claims_only_what_the_library_can_do():
    plugins = open_driver("sge", {}).capabilities
    own = open_driver("drmaa", {"scheduler": {"driver": "sge"}}).capabilities
    arrays = {Capability.ARRAYS, Capability.OWN_INDICES}
    assert plugins - own == {*arrays, Capability.MODIFY, Capability.RESERVATIONS}


def test_check_shows_the_attributes(tmp_path):
    (config := tmp_path / "site.toml").write_text("backends.drmaa.scheduler.driver = 'sge'")
    arguments = "check", "--config", config, "--name", "named", "--", "true"
    shown = run_cli(*arguments, environment=isolated_environment(tmp_path)).stdout
    assert "drmaa_run_job" in shown
    assert "jobName=named" in shown


def test_a_missing_library_is_diagnosed():
    backend = open_driver("drmaa", {"id_variable": "JOB_ID", "library": "/nonexistent.so"})
    (problem,) = backend.diagnose()
    assert "/nonexistent.so" in problem


@pytest.mark.parametrize(
    "settings",
    [{}, {"id_variable": "a;b"}, *({"scheduler": {"driver": d}} for d in ("no", "local"))],
)
def test_settings_that_cannot_work(settings):
    with pytest.raises(ConfigError):
        open_driver("drmaa", settings)
