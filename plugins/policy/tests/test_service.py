"""The plugin, through a real service."""

import pytest

from besgate import Change, Job, Resources
from besgate.model import UnsupportedFeature
from support import Gate, eventually, lines, sh
from support.service import install_plugin, serving
from support.soap import Soap, jsdl

FOR_A_LICENCE = "it waits for the licence lic, of which the site has 2"
POLICY = {
    "ceilings": [{"wall_time": "1h"}],
    "quotas": [{"users": ["bob*"], "per": "user", "jobs": 1}, {"per": "total", "gpus": 3}],
    "licences": {"lic": 2},
}
FAULTY_FILTER = """
    class Faulty(ActivationFilter):
        def count(self, job):
            pass

        def obstacle(self, job):
            if job.resources.project == "raise":
                raise RuntimeError("the ledger is away")
            return job.resources.project == "no text"

    @hookimpl
    def besgate_activation_filter():
        return Faulty()
"""
COUNTING_DRIVER = """
    from besgate import Resources

    @hookimpl
    def besgate_jsdl_filter(job):
        return Translation(honoured={"native"}, vetted={"gpus"}, harmless={"gpus"})

    @hookimpl
    def besgate_count(job):
        return job.resources.overlaid(Resources(gpus_per_node=int(job.native["local"]["gpus"])))
"""


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory):
    root = tmp_path_factory.mktemp("policy")
    tables = {
        "backends.local": {"slots": 16, "kill_wait": 60},
        "backends.narrow": {"driver": "local", "slots": 1, "routed": False},
        "plugins.policy": POLICY,
    }
    with serving(root, tables, install_plugin(root, FAULTY_FILTER + COUNTING_DRIVER)) as service:
        yield service


@pytest.fixture
def service(shared_service):
    yield shared_service
    shared_service.cancel_all()


@pytest.fixture
def gates(tmp_path, service):
    gates = [Gate(tmp_path, name) for name in ("first", "second")]
    yield gates
    for gate in gates:
        gate.open()


def licences(count):
    return Resources(licences={"lic": count})


def submit(service, job):
    return service.client.submit(job).id


def running(service, gate, resources, **fields):
    job_id = submit(service, gate.job(resources=resources, **fields))
    service.reach(job_id, "Executing")
    gate.wait_for_start()
    return job_id


def assert_waits(service, *ids, reason=FOR_A_LICENCE):
    def has_its_reason(job_id):
        job = service.client.get(job_id)
        assert not job.state.ended, job
        return job.reason == reason

    eventually(lambda: all(map(has_its_reason, ids)), 20)


def assert_succeed(service, *ids):
    assert [service.client.wait(n, 20).outcome for n in ids] == ["succeeded"] * len(ids)


def test_every_way_in_waits_for_a_licence_or_is_refused(service, gates):
    def by_soap(count):
        licence = f"<more:Licence name='lic'>{count}</more:Licence>"
        return Soap(service).create(jsdl(resources=licence))

    def by_rest(count):
        job = {"executable": "true", "resources": {"licences": {"lic": count}}}
        return service.http("POST", "/api/v1/jobs", json=job).json()

    running(service, gates[0], licences(2), backend="narrow")
    ids = [
        by_soap(1).job_id,
        by_rest(1)["id"],
        submit(service, sh("true", resources=licences(1))),
        int(service.cli("submit", "--licence", "lic=1", "--", "true").stdout),
    ]
    assert_waits(service, *ids)
    assert "cannot honour Licence: the job could never run" in by_soap(3).message
    assert "needs 3 of the licence lic" in by_rest(3)["detail"]
    gates[0].open()
    assert_succeed(service, *ids)


def test_a_ceiling_holds_for_bulk_sweeps_modify_and_requeue(service):
    client, too_long = service.client, Resources(wall_time=3601)
    jobs = [Job("true", hold=True), Job("true", resources=too_long, sweep={"i": "1..2"})]
    accepted, refused = client.submit_all(jobs)
    assert client.description(accepted.id).resources.wall_time == 3600
    assert refused.error.names == ("wall_time",)
    for change in (client.modify, client.requeue):
        with pytest.raises(UnsupportedFeature, match="3,601 seconds, over its ceiling of 3,600"):
            change(accepted.id, Change(resources=too_long))


def test_a_sweep_never_has_more_running_than_there_are_licences(service, gates, tmp_path):
    log = tmp_path / "log"
    notes = {"first": 'echo 1 >>"$LOG"', "then": 'echo -1 >>"$LOG"'}
    fields = {"sweep": {"i": "1..6"}, "environment": {"LOG": str(log)}, "resources": licences(1)}
    sweep = submit(service, gates[0].job(**notes, **fields))
    gates[0].wait_for_start(2)
    assert_waits(service, *range(sweep + 3, sweep + 7))
    gates[0].open()
    assert_succeed(service, sweep)
    steps = list(map(int, lines(log)))
    assert (len(steps), max(sum(steps[:n]) for n in range(12))) == (12, 2)


def test_a_user_at_their_quota_holds_up_nobody_else(service, gates):
    bob = service.client_for(service.add_user("bob"))
    bob.submit(gates[0].job(resources=licences(1)))
    second = bob.submit(sh("true", resources=licences(2))).id
    assert_waits(service, second, reason="it waits for the quota of 1 job for user bob")
    assert_succeed(service, submit(service, sh("true", resources=licences(1))))
    gates[0].open()
    assert_succeed(service, second)


def test_what_a_native_option_takes_counts_against_a_quota(service, gates):
    two = {"local": {"gpus": "2"}}
    running(service, gates[0], Resources(), native=two)
    second = submit(service, sh("true", native=two))
    assert_waits(service, second, reason="it waits for the quota of 3 GPUs in total")
    gates[0].open()
    assert_succeed(service, second)


def test_a_wide_job_keeps_its_turn_until_it_is_held_or_made_narrower(service, gates):
    client = service.client
    running(service, gates[0], licences(1))
    wide, small = (submit(service, sh("true", resources=licences(n))) for n in (2, 1))
    assert_waits(service, wide, small)
    client.hold(wide)
    assert_succeed(service, small)
    client.release(wide)
    assert_waits(service, wide)
    client.modify(wide, Change(resources=licences(1)))
    assert_succeed(service, wide)


def test_a_job_that_is_held_once_active_must_wait_for_its_licence_again(service, gates):
    client = service.client
    blocker = running(service, gates[0], Resources(), backend="narrow")
    held = submit(service, sh("true", resources=licences(2), backend="narrow"))
    eventually(lambda: not client.get(held).waits_for)
    client.hold(held)
    running(service, gates[1], licences(2))
    client.release(held)
    client.cancel(blocker)
    assert_waits(service, held)
    gates[1].open()
    assert_succeed(service, held)


def test_a_requeued_job_keeps_its_old_licences_until_that_run_is_over(service, gates):
    client, (stubborn, other) = service.client, gates
    requeued = running(service, stubborn, licences(2), first="trap '' TERM")
    client.requeue(requeued, Change(resources=licences(1)))
    waiting = submit(service, other.job(resources=licences(1)))
    assert_waits(service, waiting)
    assert client.get(requeued).attempts == 1
    stubborn.open()
    other.wait_for_start(seconds=20)


def test_a_job_that_is_requeued_with_more_waits_for_it(service, gates):
    requeued = running(service, gates[0], licences(1))
    holder = running(service, gates[1], licences(1))
    service.client.requeue(requeued, Change(resources=licences(2)))
    assert_waits(service, requeued)
    service.client.cancel(holder)
    gates[0].wait_for_start(2, seconds=20)


def test_licences_are_counted_across_a_crash_and_freed_by_a_failure(service, gates):
    holder = running(service, gates[0], licences(2), then="kill -9 $$")
    before = submit(service, sh("true", resources=licences(1)))
    service.kill()
    service.start()
    after = submit(service, sh("true", resources=licences(1)))
    assert_waits(service, before, after)
    gates[0].open()
    assert_succeed(service, before, after)
    assert service.client.get(holder).outcome == "signal"


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("raise", "RuntimeError('the ledger is away')"),
        ("no text", "TypeError('an obstacle must be text or None, not True')"),
    ],
)
def test_jobs_wait_while_a_sites_filter_fails(service, fault, error):
    engine = service.descendants("besgate.engine")
    trigger = submit(service, sh("true", resources=Resources(project=fault)))
    bystander = submit(service, sh("true"))
    assert_waits(service, trigger, bystander, reason=f"an activation filter failed: {error}")
    service.client.cancel(trigger)
    assert_succeed(service, bystander)
    assert service.descendants("besgate.engine") == engine != []
