"""Nothing outlasts the ids that it began with."""

import grp
import os
import subprocess

import pytest

from besgate.model import FileError, NotAuthenticated, UnknownJob
from support import eventually, sh
from support.fixtures import LOCAL
from support.service import BESGATE
from support.site import directory, finish, run_as, running

pytestmark = pytest.mark.site


def system(*command):
    subprocess.run(command, check=True)


def make(account, uid, *groups):
    where = "--home-dir", directory() / account, "--create-home", "--shell", "/bin/bash"
    system("useradd", "-l", *where, "-u", str(uid), "-G", ",".join(("bg-users", *groups)), account)


@pytest.fixture(scope="module")
def site():
    project = directory(mode=0o750)
    tables = {"backends.local": LOCAL, "files.roots": [project], "site.recheck_interval": "1h"}
    with running(tables) as site:
        site.project = project
        yield site


def cli(site, account, *words):
    return run_as(account, *BESGATE, *words, environment={"BESGATE_URL": f"unix:{site.socket}"})


def test_a_worker_ends_when_its_account_leaves_a_group(site):
    make("bg-mover", 7001, "bg-lab")
    (site.project / "data").write_text("the lab's")
    os.chown(site.project, 0, grp.getgrnam("bg-lab").gr_gid)
    files = site.of("bg-mover").user_files()
    assert files.list(str(site.project))
    (worker,) = site.workers("bg-mover")
    system("gpasswd", "-d", "bg-mover", "bg-lab")
    with pytest.raises(FileError, match="ermission denied"):
        files.list(str(site.project))
    eventually(lambda: worker not in site.workers("bg-mover"))


def test_an_idle_worker_ends_with_no_request():
    make("bg-idler", 7005, "bg-lab")
    with running({"backends.local": LOCAL, "site.recheck_interval": 0.2}) as site:
        site.of("bg-idler").user_files().list(".")
        assert site.workers("bg-idler")
        system("gpasswd", "-d", "bg-idler", "bg-lab")
        eventually(lambda: not site.workers("bg-idler"), 20)


def test_a_new_holder_of_a_name_gets_nothing_of_the_former(site):
    make("bg-name", 7002)
    added = site.of("bg-name")
    issued = site.client_for(cli(site, "bg-name", "token", "create").stdout.strip())
    ended = finish(issued, sh("echo private"))[0].id
    waiting = added.submit(sh("true", hold=True)).id
    system("userdel", "--force", "bg-name")
    make("bg-name", 7003)

    for client in (issued, added):
        with pytest.raises(NotAuthenticated):
            client.info()
    newcomer = site.client_for(cli(site, "bg-name", "token", "create").stdout.strip())
    assert (newcomer.whoami().name, list(newcomer.jobs())) == ("unix:bg-name", [])
    with pytest.raises(UnknownJob):
        newcomer.output(ended)
    assert finish(newcomer, sh("id -u"))[1] == "7003\n"

    site.client.release(waiting)
    eventually(lambda: "no such account" in (site.client.get(waiting).reason or ""))
    assert site.client.get(waiting).owner.startswith("bg-name#")


def test_offboarding_an_identity_removes_all_of_its_account(site):
    make("bg-leaver", 7004)
    added = site.of("bg-leaver")
    issued = site.client_for(cli(site, "bg-leaver", "token", "create").stdout.strip())
    ids = [client.submit(sh("sleep 600")).id for client in (added, issued)]
    site.reach(ids[0], "Executing")
    done = site.cli("user", "offboard", "-y", "unix:bg-leaver", *site.serve_arguments[1:5])
    assert done.returncode == 0, done.stderr
    assert [site.client.wait(n, 60).outcome for n in ids] == ["cancelled"] * 2
    eventually(lambda: not [token for token in site.client.tokens() if "leaver" in token.user])
    assert "barred" in cli(site, "bg-leaver", "whoami").stderr
