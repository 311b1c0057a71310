"""Who runs what, who gets a worker, and what happens when one fails."""

import grp
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from besgate import FileSystem, Staging
from besgate.model import FileError, NotAuthorized
from support import eventually, lines, sh
from support.fixtures import LOCAL
from support.service import BESGATE
from support.site import ANN, BEN, SERVICE, Site, directory, finish, gate_of, run_as, running, uid

pytestmark = pytest.mark.site

LAPSER = "bg-lapser"
"""No other test uses it, as they run beside these."""


@pytest.fixture(scope="module")
def site():
    os.chown(scratch := directory(mode=0o1770), 0, grp.getgrnam("bg-users").gr_gid)
    tables = {
        "backends.local": LOCAL | {"slots": 2},
        "site.recheck_interval": 0.5,
        "file_systems.SCRATCH": scratch,
    }
    with running(tables) as site:
        site.scratch = scratch
        yield site


def is_root(process):
    try:
        return 0 in (*process.uids(), *process.gids())
    except psutil.NoSuchProcess:
        return False


def test_only_the_launcher_is_root_and_it_has_no_way_to_the_network(site):
    finish(site.of(ANN), sh("true"))
    launcher = psutil.Process(site.process.pid)
    assert launcher.uids().effective == 0
    assert launcher.cmdline()[1:3] == ["-I", "-S"]
    assert launcher.net_connections("inet") == []
    assert [m.path for m in launcher.memory_maps() if "site-packages" in m.path] == []
    for process in launcher.children(recursive=True):
        # The launcher checks an account in a fork, which is root until it ends or is the worker.
        eventually(lambda process=process: not is_root(process))
    (listener,) = (
        c for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr.port == site.port
    )
    assert set(psutil.Process(listener.pid).uids()) == {uid(SERVICE)}


def test_a_worker_has_only_its_accounts_ids_and_nothing_of_the_services(site):
    finish(site.of(ANN), sh("true"))
    for worker in (workers := site.workers(ANN)):
        assert set(worker.uids()) == {uid(ANN)}
        status = dict(line.split(":", 1) for line in lines(Path(f"/proc/{worker.pid}/status")))
        assert set(map(int, status["Groups"].split())) == set(
            os.getgrouplist(ANN, worker.gids()[0])
        )
        assert int(status["CapPrm"], 16) == 0
        assert set(worker.environ()) == {"HOME", "USER", "LOGNAME", "SHELL", "PATH"}
        held = {str(link.readlink()) for link in Path(f"/proc/{worker.pid}/fd").iterdir()}
        # Its channel and its output; and if it has started a job, the ways to its monitor starter.
        expected = ["/dev/null", "socket", "socket"]
        if any(child.cmdline()[-1].endswith("monitor_starter.py") for child in worker.children()):
            expected += ["pipe", "socket"]
        assert sorted(name.partition(":")[0] for name in held) == sorted(expected)
    assert len(workers) == 2  # the engine's, and the front's for the output


@pytest.mark.parametrize(
    ("account", "cause"),
    [
        ("root", "system account"),
        ("nobody", "system account"),
        ("bg-system", "system account"),
        (SERVICE, "service's own"),
        ("bg-expired", "has expired"),
        ("bg-inactive", "has expired"),
        ("bg-nologin", "not a login shell"),
        ("bg-outsider", "not in the group bg-users"),
        ("bg-missing", "no such account"),
        ("--help", "no such account"),
    ],
)
def test_an_account_that_could_not_log_in_gets_no_worker(site, account, cause):
    client = site.client_for(site.add_user(f"as{account}", account=account))
    with pytest.raises(NotAuthorized, match=cause):
        client.submit(sh("true"))
    assert site.workers(account) == []


def test_a_locked_password_alone_is_no_obstacle(site):
    assert subprocess.check_output(["passwd", "--status", BEN], text=True).split()[1] == "L"
    assert finish(site.of(BEN), sh("true"))[0].outcome == "succeeded"


def test_the_services_admin_can_run_nothing(site):
    with pytest.raises(NotAuthorized, match="no account that may run jobs"):
        site.client.submit(sh("true"))


def test_an_account_that_expires_is_out_and_its_job_is_not_lost(site):
    gate, abandoned = gate_of(LAPSER), gate_of(LAPSER)
    job, other = (site.of(LAPSER).submit(each.job("exit 5")) for each in (gate, abandoned))
    site.reach(other.id, "Executing")
    subprocess.run(["chage", "--expiredate", "0", LAPSER], check=True)
    eventually(lambda: "has expired" in (site.client.get(job.id).reason or ""))
    with pytest.raises(NotAuthorized, match="has expired"):
        eventually(lambda: not site.of(LAPSER).info())
    assert finish(site.of(BEN), sh("true"))[0].outcome == "succeeded"  # in one of their two slots
    site.client.cancel(other.id)
    eventually(lambda: "may still be in the scheduler" in site.client.get(other.id).reason)
    assert site.client.get(other.id).state == "Running"
    gate.open()
    subprocess.run(["chage", "--expiredate", "-1", LAPSER], check=True)
    assert site.client.wait(other.id, 60).outcome == "cancelled"
    assert site.client.wait(job.id, 60).exit_code == 5


def test_a_worker_that_hangs_or_dies_affects_only_its_user(site):
    gate = gate_of(ANN)
    job = site.of(ANN).submit(gate.job("exit 6"))
    site.reach(job.id, "Executing")
    for worker in (workers := site.workers(ANN)):
        worker.send_signal(signal.SIGSTOP)
    assert finish(site.of(BEN), sh("echo fine"))[1] == "fine\n"
    stuck = site.of(ANN).submit(sh("echo once >>count; cat count"))
    eventually(lambda: site.client.get(stuck.id).attempts)
    assert site.of(BEN).output(next(site.of(BEN).jobs()).id) == b"fine\n"
    assert not site.client.get(stuck.id).state.ended
    for worker in workers:
        worker.kill()
    gate.open()
    assert site.of(ANN).wait(job.id, 60).exit_code == 6
    site.of(ANN).wait(stuck.id, 60)
    assert (site.of(ANN).output(stuck.id), gate.starts) == (b"once\n", 1)


@pytest.mark.parametrize(
    "spoil",
    ["ln -sfn \"1:$(printf '\\001')\" ../claim.1", "cd ..; f=$(echo local.bg*); ln -sfn $f $f"],
)
def test_a_job_that_spoils_its_directory_still_ends(site, spoil):
    assert site.of(BEN).wait(site.of(BEN).submit(sh(spoil)).id, 60).state.ended


def test_a_cancel_that_a_user_blocks_still_frees_the_slot():
    with running({"backends.local": LOCAL | {"slots": 1, "timeout": 0.3}}) as site:
        gate = gate_of(BEN)
        job = site.of(BEN).submit(gate.job())
        site.reach(job.id, "Executing")
        for worker in site.workers(BEN):
            worker.send_signal(signal.SIGSTOP)
        site.client.cancel(job.id)
        assert finish(site.of(ANN), sh("true"))[0].outcome == "succeeded"
        assert "no effect for 3 s" in site.client.get(job.id).reason
        gate.open()


def test_root_does_not_serve_a_sites_state_as_itself(site):
    assert "--service-user" in site.cli("serve", "--state", site.state).stderr


def test_a_scratch_directory_that_another_user_made_first_is_refused(site):
    assert run_as(BEN, "mkdir", "-m", "777", site.scratch / ANN).returncode == 0
    job = sh("true", file_systems=[FileSystem("SCRATCH", unique_id="x")])
    assert "belongs to another user" in finish(site.of(ANN), job)[0].reason


def test_any_account_gets_its_own_token_from_the_socket(site):
    def besgate(*arguments, account=BEN):
        return run_as(account, *BESGATE, *arguments)

    assert "you are unix:bg-ben" in besgate("login", site.socket).stderr
    assert besgate("run", "--", "id", "-un").stdout == f"{BEN}\n"
    token = besgate("token", "create").stdout.strip()
    assert site.client_for(token).whoami().accounts == (BEN,)
    assert "not in the group" in besgate("login", site.socket, account="bg-outsider").stderr


def test_user_commands_as_root_leave_no_file_of_roots(site):
    added = site.cli("user", "add", "bg-shared", "--state", site.state)
    assert site.client_for(added.stdout.strip()).whoami().accounts == ("bg-shared",)
    assert {path.stat().st_uid for path in site.state.iterdir()} == {uid(SERVICE)}
    assert site.audit("add user", name="bg-shared", account="bg-shared")


def test_workers_are_bounded_and_leave_when_idle():
    with running(
        {"backends.local": LOCAL, "site.max_workers": 1, "site.worker_idle_timeout": 1}
    ) as site:
        jobs = [site.of(account).submit(sh("true")) for account in (ANN, BEN)]

        def done():
            # One that has been told to go may still be there as its successor starts.
            counts.append(len(site.descendants("worker for")))
            return all(site.client.get(job.id).state.ended for job in jobs)

        counts = []
        eventually(done)
        assert {site.client.get(job.id).outcome for job in jobs} == {"succeeded"}
        assert counts.count(1) > 4 * counts.count(2)
        eventually(lambda: not site.descendants("worker for"))


def test_jobs_outlive_the_launcher_and_nothing_else_does():
    with running({"backends.local": LOCAL}) as site:
        gate = gate_of(ANN)
        job = site.of(ANN).submit(gate.job("exit 7"))
        site.reach(job.id, "Executing")
        others = [
            *site.descendants("serve"),
            *site.descendants("besgate.engine"),
            *site.workers(ANN),
        ]
        site.kill()
        assert (len(others), psutil.wait_procs(others, 30)[1]) == (3, [])
        gate.open()
        assert site.start().client.wait(job.id, 60).exit_code == 7
        assert site.stop() == 0


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda site: site.config.chmod(0o666), "writable by no one else"),
        (lambda site: site.state.symlink_to("/etc"), "must belong to bg-service"),
        (lambda site: site.config.write_text(""), "at least one"),
    ],
    ids=["open configuration", "someone else's directory", "local is off"],
)
def test_an_unsafe_start_is_refused(spoil, said):
    spoil(site := Site({"backends.local": LOCAL}))
    refused = site.cli_without_service(*site.serve_arguments)
    assert (refused.returncode, said in refused.stderr) == (1, True), refused.stderr


def test_transfers_run_as_the_user(site):
    (hers := directory(ANN) / "data").write_text("her data")
    os.chown(hers, uid(ANN), -1)
    entries = [Staging("in", source=hers.as_uri()), Staging("in", target=f"{hers.as_uri()}.copy")]
    job, _ = finish(site.of(ANN), sh("true", staging=entries))
    site.of(ANN).put(job.id, __file__, "uploaded")
    made = [Path(f"{hers}.copy"), *Path(job.directory).iterdir()]
    assert [path.stat().st_uid for path in made] == [uid(ANN)] * 3
    for secret in (hers, site.state / "client.toml"):
        for end in ("source", "target"):
            theft = sh("touch x", staging=[Staging("x", **{end: secret.as_uri()})])
            assert "Permission denied" in finish(site.of(BEN), theft)[0].reason
    inside = site.of(BEN).submit(sh("true", working_directory=str(hers.parent)))
    for attempt in (site.of(BEN).files, lambda number: site.of(BEN).put(number, __file__)):
        with pytest.raises(FileError, match="Permission denied"):
            attempt(inside.id)


def test_a_full_disk_ends_that_job_or_request_alone(site):
    small, big = directory(), directory() / "big"
    big.write_bytes(bytes(3_000_000))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m,mode=777", "small", small], check=True)
    inward = sh("true", working_directory=str(small), staging=[Staging("x", source=big.as_uri())])
    outward = sh(f"cp {big} x; exit 3", staging=[Staging("x", target=f"{small.as_uri()}/x")])
    jobs = [finish(site.of(ANN), job)[0] for job in (inward, outward)]
    assert [(job.outcome, job.exit_code) for job in jobs] == [("staging", None), ("staging", 3)]
    assert all("No space left on device" in job.reason for job in jobs)
    with pytest.raises(FileError, match="cannot write big: No space left on device"):
        site.of(ANN).put(jobs[0].id, big)
    assert list(small.iterdir()) == []
