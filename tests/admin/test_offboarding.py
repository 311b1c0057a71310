"""`besgate user offboard`: one command removes a person, and touches nobody else."""

import contextlib
import sqlite3
import subprocess

import pytest

from besgate.model import NotAuthenticated, NotAuthorized
from besgate.store import SecretKey, Store, migrate
from states import HERE
from support import eventually, lines, sh
from support.fixtures import LOCAL
from support.service import install_plugin

PLUGIN = """
    import os

    @hookimpl
    async def besgate_remove_user(is_theirs):
        with open(os.environ["REMOVED"], "a") as file:
            print(*filter(is_theirs, ("ann", "ben", "guest via ann")), file=file)
"""


def offboard(service, *words):
    where = "--config", service.config, "--state", service.state
    done = service.cli("user", "offboard", *words, *where, input="")
    assert done.returncode == 0, done.stderr
    return done


def test_their_jobs_and_tokens_end_and_plugins_are_told(start_service, tmp_path):
    environment = install_plugin(tmp_path, PLUGIN) | {"REMOVED": str(tmp_path / "removed")}
    service = start_service(environment=environment)
    ann, ben = (service.client_for(service.add_user(name)) for name in ("ann", "ben"))
    running, bens = ann.submit(sh("sleep 600")).id, ben.submit(sh("true", hold=True)).id
    sweep = ann.submit(sh("true", hold=True, sweep={"i": "1..2"})).id
    service.reach(running, "Executing")

    assert "cancel 2 jobs" in offboard(service, "ann", "--dry-run").stdout
    assert ann.get(running).substate == "Executing"
    offboard(service, "ann")
    outcomes = [service.client.wait(n, 60).outcome for n in (running, sweep, sweep + 1)]
    assert (outcomes, ben.get(bens).state) == (["cancelled"] * 3, "Pending")
    assert lines(tmp_path / "removed") == ["ann guest via ann"]
    with pytest.raises(NotAuthenticated):
        ann.info()
    with pytest.raises(NotAuthorized, match="barred"):
        service.client_for(service.add_user("ann")).info()


def test_identities_that_the_map_joins_go_together_though_the_service_is_down(start_service):
    rules = [{"identity": name, "owner": "ann"} for name in ("laptop", "desktop")]
    service = start_service({"backends.local": LOCAL, "plugins.map.rules": rules})
    laptop, desktop = map(service.client_for, map(service.add_user, ("laptop", "desktop")))
    job_id = desktop.submit(sh("true", hold=True)).id
    service.stop()
    assert "bar laptop and ann, cancel 1 jobs" in offboard(service, "laptop", "--dry-run").stdout
    assert "as soon as it runs" in offboard(service, "laptop").stderr
    assert service.start().client.wait(job_id, 60).outcome == "cancelled"
    eventually(lambda: [token.user for token in service.client.tokens()] == ["admin"])
    with pytest.raises(NotAuthenticated):
        laptop.info()


def test_a_restore_does_not_bring_them_back(start_service, tmp_path):
    environment = install_plugin(tmp_path, PLUGIN) | {"REMOVED": str(tmp_path / "removed")}
    if (service := start_service(environment=environment)).postgresql:
        pytest.skip("PostgreSQL is backed up with its own tools")
    ann = service.client_for(service.add_user("ann"))
    job_id, backup = ann.submit(sh("true", hold=True)).id, tmp_path / "backup"
    assert service.cli("backup", "--state", service.state, backup).returncode == 0
    offboard(service, "ann")
    eventually(lambda: lines(tmp_path / "removed"))
    service.stop()
    assert service.cli("restore", "--state", service.state, backup).returncode == 0
    assert service.start().client.wait(job_id, 60).outcome == "cancelled"
    eventually(lambda: len(lines(tmp_path / "removed")) == 2)
    with pytest.raises(NotAuthenticated):
        ann.info()
    with pytest.raises(NotAuthorized, match="barred"):
        service.client_for(service.add_user("ann")).info()


def test_an_upgrade_ties_the_first_formats_tokens_to_the_uids_of_that_day(tmp_path):
    subprocess.run(["tar", "-xf", HERE / "0001.tar.gz", "-C", tmp_path], check=True)
    with contextlib.closing(sqlite3.connect(path := tmp_path / "service/besgate.db")) as old, old:
        old.execute("UPDATE tokens SET account = iif(identity = 'ada', 'nobody-such', 'root')")
    migrate(path, SecretKey(path.parent))
    with contextlib.closing(Store(path)) as store:
        # The name service may have been down.
        assert (store.users.bind("nobody-such", 7000), store.users.bind("root", 7001)) == (0, None)
        assert {token.identity for token in store.tokens.of(None)} == {"ada"}


def test_an_account_with_a_new_uid_waits_until_its_former_holder_is_set_aside(new_place):
    with contextlib.closing(Store(new_place())) as store:
        users = store.users
        assert (users.bind("ann", 7000), users.bind("ann", 7001)) == (0, None)
        (removal,) = users.removals()
        users.finish(removal)
        assert (users.bind("ann", 7001), users.removals()) == (removal.at, [])
