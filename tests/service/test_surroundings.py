"""A job gets its submitter's surroundings, and nobody else does."""

import os
import sqlite3
import stat
from contextlib import closing

import attrs
import pytest

from besgate import Job
from besgate.model import Surroundings, codec
from besgate.model.surroundings import pack_variables
from besgate.process.login import Login
from support import eventually, sh
from support.service import install_plugin, serving

SECRET = "hunter2-of-the-shell"


def shell(**variables):
    whole = {"PATH": "/usr/bin:/bin", "KEY": SECRET, "BESGATE_TOKEN": "ours", **variables}
    return Surroundings(account=Login.current().user, variables=pack_variables(whole))


def output(service, job):
    ended = service.run(job)
    assert ended.outcome == "succeeded", ended.reason
    return service.client.output(ended.id)


def holding(root, text):
    found = []
    for path in root.rglob("*"):
        try:
            found += [path] if path.is_file() and text.encode() in path.read_bytes() else []
        except FileNotFoundError:
            continue
    return found


def test_the_program_gets_exactly_the_shells_variables(service):
    odd = {"a.b": "x y", "LATIN": os.fsdecode(b"caf\xe9"), "IFS": ":", "SHLVL": "9", "NONE": ""}
    odd |= {"BASH_FUNC_f%%": "() { echo '$x'\n}", "LD_PRELOAD": "", "-i": "1", "besgate_late": "z"}
    job = Job("/usr/bin/env", ["-0"], surroundings=shell(**odd), environment={"NONE": "the job's"})
    seen = dict(e.split("=", 1) for e in os.fsdecode(output(service, job)).split("\0")[:-1])
    assert seen.pop("LOCAL_JOB_ID").isdecimal()
    assert seen == {"PATH": "/usr/bin:/bin", "KEY": SECRET, **odd, "NONE": "the job's"}


def test_setup_lines_have_the_shells_functions_and_limits(service):
    surroundings = shell(**{"BASH_FUNC_module%%": '() { set -- "$2"; export LOADED="$1 $KEY"\n}'})
    surroundings = attrs.evolve(surroundings, limits={"nofile": 200, "core": 2**62})
    setup = [
        "module load gcc",
        "set -- its own",
        "BEFORE=$(ulimit -n); export BEFORE; ulimit -n 99",
    ]
    job = sh('echo "$LOADED $BEFORE $(ulimit -n)"', surroundings=surroundings, setup=setup)
    assert output(service, job) == f"gcc {SECRET} 200 99\n".encode()


def test_a_pattern_can_name_one_of_them(service, tmp_path):
    fields = {"stdout": "${PLACE}/out", "patterns": ["stdout"]}
    assert output(service, sh("echo here", surroundings=shell(PLACE=str(tmp_path)), **fields))
    assert (tmp_path / "out").read_text() == "here\n"


@pytest.mark.parametrize("sweep", [{}, {"i": "1..3"}], ids=["job", "sweep"])
@pytest.mark.parametrize("end", ["exit", "cancel"])
def test_they_are_in_one_private_file_until_the_job_ends(start_service, gate, sweep, end):
    service, surroundings = start_service(), shell()
    job = service.client.submit(gate.job(surroundings=surroundings, sweep=sweep), key="once")
    gate.wait_for_start(3 if sweep else 1)
    (file,) = holding(service.root, SECRET)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "BESGATE_TOKEN" not in file.read_text()
    assert holding(service.root, surroundings.variables) == []
    for shown in (job.id, *job.member_ids):
        assert service.client.description(shown).surroundings is None
    repeat = gate.job(surroundings=shell(OTHER="1"), sweep=sweep)
    assert service.client.submit(repeat, key="once").id == job.id
    with closing(sqlite3.connect(service.state / "besgate.db")) as database:
        ((sealed,),) = database.execute("SELECT sealed FROM surroundings")
    gate.open() if end == "exit" else service.client.cancel(job.id)
    service.client.wait(job.id, 60)
    eventually(lambda: not (file.exists() or holding(service.root, sealed.decode())))


def test_a_job_that_runs_again_has_them_again(service, tmp_path):
    script = '[ -e "$1" ] && exec echo "$KEY"; touch "$1"; exit 75'
    job = sh(script, tmp_path / "ran", surroundings=shell(), rerunnable=True)
    assert output(service, job) == f"{SECRET}\n".encode()


def test_a_job_is_not_run_without_them(start_service):
    service = start_service()
    job = service.client.submit(sh("true", surroundings=shell(), hold=True))
    service.stop()
    (service.state / "secret.key").unlink()
    service.start().client.release(job.id)
    ended = service.client.wait(job.id, 60)
    assert (ended.outcome, "secret.key" in ended.reason) == ("rejected", True)


def test_another_accounts_are_left_out(service):
    job = sh('echo "${KEY:-none}"', surroundings=attrs.evolve(shell(), account="somebody"))
    assert output(service, job) == b"none\n"
    assert "not your shell's" in service.client.submit(job).notices[0]


def test_a_confined_job_gets_none(tmp_path):
    plugin = """
        @hookimpl
        def besgate_launch():
            return Launch(sandbox=["/usr/bin/env"])
    """
    with serving(tmp_path, {}, install_plugin(tmp_path, plugin)) as service:
        assert output(service, sh('echo "${KEY:-none}"', surroundings=shell())) == b"none\n"


def test_a_group_that_is_not_the_accounts_is_refused(service):
    ended = service.run(sh("true", surroundings=attrs.evolve(shell(), group="nogroup")))
    assert (ended.outcome, "not in the job's group" in ended.reason) == ("rejected", True)


def test_no_error_shows_them(service):
    body = codec.dump(Job("true")) | {"surroundings": {"account": "a", "variables": f"{SECRET}!"}}
    reply = service.http("POST", "/api/v1/jobs", json=body)
    assert (reply.status_code, SECRET in reply.text) == (400, False)


def test_a_plugin_can_take_them_away(tmp_path):
    plugin = """
        import attrs

        @hookimpl
        def besgate_admit(job):
            return attrs.evolve(job, surroundings=None)
    """
    with serving(tmp_path, {}, install_plugin(tmp_path, plugin)) as service:
        assert output(service, sh('echo "${KEY:-none}"', surroundings=shell())) == b"none\n"
