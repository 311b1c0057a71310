"""Secret variables reach the program, and are nowhere else in clear."""

import contextlib
import json
import sqlite3
import subprocess

import pytest
from lxml import etree

from besgate import Job, jsdl
from besgate.model import InvalidRequest, KeyConflict, codec
from besgate.store import SecretKey, Store, migrate
from states import HERE
from support import eventually, sh

SECRET = "it's hush-$HOME\n4711"
TRACE = b"hush-"
# In capitals, so that the output is no copy of it.
SHOW = 'printf %s "$KEY" | tr a-z A-Z'


def holders(*directories):
    def has_it(path):
        with contextlib.suppress(FileNotFoundError):
            return path.is_file() and TRACE in path.read_bytes()
        return False

    return [path for each in directories for path in each.rglob("*") if has_it(path)]


@pytest.mark.parametrize("flag", ["--secret-env", "-e"])
def test_a_variable_from_the_shell_is_in_no_reply_log_or_backup(start_service, tmp_path, flag):
    service = start_service()
    words = "submit", "--hold", "--clean-environment", flag, "KEY", "--", "sh", "-c", SHOW
    submitted = service.cli(*words, environment=service.client_environment | {"KEY": SECRET})
    job_id = int(submitted.stdout)
    backup = service.cli("backup", "--state", service.state, tmp_path / "backup")
    assert backup.returncode == 0, backup.stderr
    assert holders(tmp_path) == []
    assert "hush-" not in json.dumps(codec.dump(service.client.description(job_id)))

    service.client.release(job_id)
    service.client.wait(job_id, 60)
    assert service.client.output(job_id).decode() == SECRET.upper()
    eventually(lambda: not holders(tmp_path))


def test_the_members_of_a_sweep_get_those_of_a_document(service):
    job = sh(SHOW, secret_environment={"KEY": SECRET}, sweep={"i": "1..3"})
    sweep = service.run(etree.tostring(jsdl.write_job(job)))
    outputs = [service.client.output(sweep.id + n).decode() for n in (1, 2, 3)]
    assert outputs == [SECRET.upper()] * 3
    assert not service.client.description(sweep.id).secret_environment
    eventually(lambda: not holders(service.state))


def test_jobs_of_one_request_keep_their_own(service):
    jobs = [sh(SHOW, secret_environment={"KEY": value}) for value in "ab"]
    ids = [service.client.wait(each.id, 60).id for each in service.client.submit_all(jobs)]
    assert list(map(service.client.output, ids)) == [b"A", b"B"]


def test_a_key_is_for_one_value(service):
    def submit(seed):
        return service.client.submit(sh("true", secret_environment={"SEED": seed}), key="seed").id

    assert submit("1") == submit("1")
    with pytest.raises(KeyConflict):
        submit("2")


def test_which_value_wins_and_names_that_a_shell_cannot_set(service):
    job = Job(
        "printenv",
        ["A", "B", "C", "odd.name", "USER"],
        environment={"A": "plain"},
        secret_environment={"A": "secret", "B": "secret", "odd.name": "secret", "OUT": "o"},
        default_environment=dict.fromkeys(("A", "B", "C", "odd.name", "USER"), "default"),
        stdout="${OUT}.txt",
        patterns=["stdout"],
    )
    ended = service.run(job)
    *seen, user = service.client.output(ended.id).decode().split()
    assert (seen, user != "default") == (["plain", "secret", "default", "secret"], True)
    assert list(service.state.glob(f"jobs/{ended.id}-*/work/o.txt"))


def test_a_malformed_one_is_not_repeated():
    with pytest.raises(InvalidRequest, match="secret_environment") as refusal:
        codec.load({"executable": "a", "secret_environment": {"KEY": [SECRET]}}, Job)
    assert "hush-" not in str(refusal.value)


def test_a_purge_leaves_nothing_in_the_databases_log(start_service):
    service = start_service()
    service.run(sh("true"))  # after which the log has been emptied once
    job = service.run(sh("true", environment={"KEY": SECRET}))
    assert holders(service.state)
    service.client.purge(job.id)
    eventually(lambda: not holders(service.state), 20)


def test_an_upgrade_seals_what_the_first_format_had_in_clear(tmp_path):
    subprocess.run(["tar", "-xf", HERE / "0001.tar.gz", "-C", tmp_path], check=True)
    database, secret_key = tmp_path / "service/besgate.db", SecretKey(tmp_path / "service")
    with contextlib.closing(sqlite3.connect(database)) as old, old:
        change = "json_set(description, '$.job.default_environment', json_object('KEY', ?))"
        old.execute(f"UPDATE descriptions SET description = {change}", [SECRET])
        webhook = json.dumps({"secret": SECRET})
        old.execute("INSERT INTO plugin_records VALUES ('notify', 'a', ?)", [webhook])
        waiting = "SELECT id FROM jobs WHERE outcome IS NULL AND parent IS NULL"
        unfinished = [job_id for (job_id,) in old.execute(waiting)]
    migrate(database, secret_key)
    assert holders(tmp_path) == []
    with contextlib.closing(Store(database)) as store:
        assert store.plugin_records(secret_key).all("notify") == {"a": {"secret": SECRET}}
        sealed = store.jobs.surroundings(range(1000))
    kept = {"default_environment": {"KEY": SECRET}}
    assert {n: secret_key.open(each) for n, each in sealed.items()} == dict.fromkeys(
        unfinished, kept
    )
