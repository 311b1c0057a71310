"""The default limits are above what users bring, and agree with each other."""

import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import attrs
import pytest

from besgate import Job
from besgate.backend import Settings
from besgate.client import client, future, look_up, wire
from besgate.config import Config
from besgate.fronts.rest import parameters
from besgate.fronts.soap.activities import MAX_IDENTIFIERS
from besgate.http import connections
from besgate.jsdl.xml import MAX_TAGS
from besgate.model.job import MAX_COMMAND_BYTES, MAX_SCRIPT_BYTES
from besgate.model.surroundings import MAX_VARIABLES_BYTES
from besgate.process.channel import MAX_LINE
from besgate.service.jobs import queries
from besgate.service.submit import sweeps
from support import eventually, sh
from support.service import install_plugin
from support.soap import reference
from support.sweeps import read

FULL_SIZE = bool(os.environ.get("ALL_FAULTS"))
LIMITS, SERVER, STAGING, BACKEND = Config().limits, Config().server, Config().staging, Settings()
SWEEP, ARRAY, ID = LIMITS.jobs_per_request, 10_000, 99_999_999


def script(size):
    return "#!/bin/sh\n" + "echo 'a line of \"forty\" bytes, or near'\n" * (size // 40)


NEEDS = {
    "a sweep of 100,000": (100_000, SWEEP),
    "the largest sweep, with a script of 10 KB": (
        sweeps.estimated_bytes(read(Job(script=script(10_000), sweep={"i": f"1..{SWEEP}"}))),
        sweeps.MAX_BYTES,
    ),
    "the largest sweep, sent whole to a worker": (2 * sweeps.MAX_BYTES, MAX_LINE),
    "that and ten large arrays unfinished": (SWEEP + 10 * ARRAY, LIMITS.unfinished_jobs),
    "selecting every unfinished job, and its sweep": (
        2 * LIMITS.unfinished_jobs,
        queries.MAX_REFERENCES,
    ),
    "naming every selected job": (
        len(json.dumps({"ids": [ID] * queries.MAX_REFERENCES})),
        SERVER.max_request_size,
    ),
    "a large array's usage records": (ARRAY, queries.MAX_REPORTED_JOBS),
    "naming its members in SOAP": (ARRAY, MAX_IDENTIFIERS),
    "their bytes": (MAX_IDENTIFIERS * len(reference(ID)), SERVER.max_request_size),
    "their tags": (MAX_IDENTIFIERS * reference(ID).count("<"), MAX_TAGS),
    "watching 1,000 jobs by their ids": (1000, parameters._MAX_JOBS),
    "their URL": (
        len(urlencode({"jobs": ",".join([str(ID)] * parameters._MAX_JOBS)})) + 8192,
        connections._MAX_HEAD_BYTES,
    ),
    "the largest job": (
        MAX_SCRIPT_BYTES + MAX_COMMAND_BYTES + MAX_VARIABLES_BYTES,
        SERVER.max_request_size // 2,
    ),
    "the client's batch": (wire.BATCH_JOBS, LIMITS.jobs_per_request),
    "its bytes": (2 * wire.BATCH_BYTES, SERVER.max_request_size),
    "the client's page of submissions": (client._PAGE, parameters._MAX_JOBS),
    "the futures' look-up": (look_up.IDS_IN_A_URL, queries.MAX_VALUES),
    "the futures' cancel": (future._IDS_IN_A_REQUEST, queries.MAX_REFERENCES),
    "hundreds of waiting clients": (900, LIMITS.connections),
    "all of them connecting at once": (LIMITS.connections, connections._BACKLOG),
    "each of them asking every two seconds": (LIMITS.connections / 2, LIMITS.requests_per_second),
    "a full array within a line's share": (BACKEND.max_array_size, BACKEND.slots // 2),
    "several users' transfers": (4 * STAGING.concurrency_per_user, STAGING.concurrency),
}


@pytest.mark.parametrize(("needed", "limit"), NEEDS.values(), ids=NEEDS)
def test_there_is_room_for(needed, limit):
    assert needed <= limit


def test_scripts_beyond_one_requests_size_are_submitted_and_a_repeat_adds_none(start_service):
    service = start_service()
    count, size = (2000, 10_000) if FULL_SIZE else (20, 500_000)
    jobs = [Job(script=script(size), hold=True, name=f"job{n}") for n in range(count)]
    first = service.client.submit_all(jobs, key="many")
    assert [service.client.get(result.id).name for result in first] == [job.name for job in jobs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "BATCH_JOBS", 7)
        assert service.client.submit_all(jobs, key="many") == first


def test_the_ids_of_accepted_jobs_are_given_though_a_later_request_fails(
    start_service, monkeypatch
):
    service = start_service({"server.max_request_size": "8K"})
    monkeypatch.setattr(wire, "BATCH_JOBS", 1)
    first, large = service.client.submit_all([sh("true"), Job(script=script(9000))])
    assert (first.id, large.id, "larger than the limit" in large.error.detail) == (1, None, True)


@pytest.mark.skipif(not FULL_SIZE, reason="it takes a minute; set ALL_FAULTS=1")
def test_six_large_arrays_are_accepted_and_cancelled_by_their_state(start_service):
    service = start_service()
    user = service.client_for(service.add_user("many"))
    sweep = Job(script=script(4096), sweep={"i": f"1..{ARRAY}"}, hold=True)
    ids = [user.submit(sweep).id for _ in range(6)]
    results = user.control("cancel", {"state": "pending"})
    assert (len(results) >= 6 * ARRAY, {result.error for result in results}) == (True, {None})
    assert {user.wait(job_id, 600).members["Cancelled"] for job_id in ids} == {ARRAY}


_DAWDLING = """
import time

@hookimpl
def besgate_admit(job):
    time.sleep(0.2)
"""


def test_simultaneous_users_do_not_overshoot_spill_at(start_service, tmp_path, gate):
    first = {"driver": "local", "slots": 1, "preference": 1, "spill_at": 2}
    tables = {"backends.first": first, "backends.second": {"driver": "local", "slots": 1}}
    service = start_service(tables, install_plugin(tmp_path, _DAWDLING))
    eventually(lambda: all(each.inventory_at for each in service.client.info().backends))
    service.client.submit(attrs.evolve(gate.job(), backend="first"))
    gate.wait_for_start()
    users = [service.client_for(service.add_user(f"user{n}")) for n in range(3)]
    with ThreadPoolExecutor(len(users)) as threads:
        sweeps = threads.map(lambda user: user.submit(gate.job(sweep={"i": "1..2"})), users)
        assert Counter(sweep.backend for sweep in sweeps) == {"first": 1, "second": 2}
