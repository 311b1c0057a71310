"""What a released version has stored is opened whole, and its jobs are finished."""

import contextlib
import json
import os
import sqlite3
import subprocess
from importlib.resources import files

import pytest

from besgate import Job
from besgate.process.login import Login
from states import HERE, KEYED, PLACEHOLDER, install_spool, new_root, swap_root
from support import lines
from support.service import Service

ARCHIVES = sorted(HERE.glob("*.tar.gz"))
PHASES = {
    *("waiting", "staging_in", "ready", "submitting", "queued", "held"),
    *("executing", "suspended", "staging_out", "done"),
}


def test_each_format_has_its_archive():
    migrations = (files("besgate.store") / "migrations").glob("[0-9]*.sql")
    assert [path.name for path in ARCHIVES] == sorted(f"{m.stem}.tar.gz" for m in migrations)


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda archive: archive.name)
def upgraded(request, tmp_path_factory):
    """Today's service on an old state and its configuration, and what the archive says of it."""
    with new_root() as root:
        service = Service(root, {}, install_spool(tmp_path_factory.mktemp("plugins")))
        subprocess.run(["tar", "--no-same-owner", "-xpf", request.param, "-C", root], check=True)
        swap_root(root, PLACEHOLDER, os.fsencode(root))
        with contextlib.closing(sqlite3.connect(service.state / "besgate.db")) as old, old:
            assert {phase for (phase,) in old.execute("SELECT phase FROM jobs")} == PHASES
            for table in ("jobs", "users", "tokens"):
                old.execute(f"UPDATE {table} SET account = ?", [Login.current().user])
        (root / "spool/open").touch()
        with contextlib.closing(service):
            yield service.start(), json.loads((root / "facts.json").read_text())
        assert "Traceback" not in service.log, service.log


def test_every_job_is_finished_and_has_run_once(upgraded):
    service, facts = upgraded
    client, ids = service.client, facts["ids"]
    client.release(ids["held"])
    client.release(ids["awaits_release"])
    client.start(ids["awaits_uploads"])
    outcomes = {name: client.wait(job_id, 60).outcome for name, job_id in ids.items()}
    assert outcomes == {n: n if n in ("cancelled", "exit_nonzero") else "succeeded" for n in ids}
    ran = [*ids.keys() - {"cancelled", "sweep"}, "sweep1", "sweep2", "sweep3"]
    assert sorted(lines(service.root / "ran")) == sorted(ran)
    assert client.output(ids["staging_in"]) == b"staging_in\nstaged in\n"
    assert client.output(ids["awaits_uploads"]) == b"awaits_uploads\nuploaded\n"
    assert (service.root / "spool/target").read_text() == "staged out\n"


def test_results_keys_ids_and_tokens_are_kept(upgraded):
    service, facts = upgraded
    client, first = service.client, facts["ids"]["succeeded"]
    assert client.output(first) == b"succeeded\n"
    assert client.get(facts["ids"]["exit_nonzero"]).exit_code == 3
    assert [job.id for job in client.jobs({"label": "é=ü"})] == [first]
    states = dict.fromkeys(event.state for event in client.events(first))
    assert list(states) == ["Pending", "Running", "Finished"]

    assert client.description(facts["keyed"]) == KEYED
    assert client.submit(KEYED, key="first").id == facts["keyed"]
    assert client.submit(Job("true", hold=True)).id == facts["keyed"] + 1
    assert service.client_for(facts["token"]).whoami().name == "ada"
