"""A far side that is busy, or that forgets its jobs at the worst moment."""

import contextlib

import pytest

from besgate.model import Change, Job, Resources
from support import eventually, sh
from support.forwarding import secret_file, table_for
from support.proxy import Proxy
from support.service import Service, serving

CREATION = {"rest": "POST /api/v1/jobs ", "plain": ":CreateActivity>"}
RELEASE = {"rest": "/bulk/release", "plain": 'action="release"'}
WAYS = list(CREATION)
TEMPLATE = """<JobDefinition xmlns="http://schemas.ggf.org/jsdl/2005/11/jsdl"><JobDescription>
  <Application><ApplicationName>nothing</ApplicationName>
    <POSIXApplication xmlns="http://schemas.ggf.org/jsdl/2005/11/jsdl-posix">
      <Executable>true</Executable>
    </POSIXApplication>
  </Application>
</JobDescription></JobDefinition>"""


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    (templates := tmp_path_factory.mktemp("templates")).joinpath("a.jsdl").write_text(TEMPLATE)
    tables = {"plugins.templates.directory": str(templates)}
    with serving(tmp_path_factory.mktemp("far"), tables) as service:
        yield service


@pytest.fixture(scope="module")
def line(far):
    with contextlib.closing(Proxy(far.port)) as proxy:
        yield proxy


@pytest.fixture
def proxy(line):
    yield line
    line.busy, line.rewrite, line.meanwhile = {}, {}, lambda: None


@pytest.fixture(scope="module")
def front(tmp_path_factory, far, line):
    token = far.add_user("limited", templates=("nothing",))
    limited = [{"secret_file": str(secret_file(far, token, "limited"))}]
    tables = {}
    for way in WAYS:
        settings = {"url": line.url, "besgate": way == "rest"}
        tables[f"backends.{way}"] = table_for(far, **settings)
        tables[f"backends.limited-{way}"] = table_for(far, **settings, credentials=limited)
    with contextlib.closing(Service(tmp_path_factory.mktemp("front"), tables)) as service:
        service.start()
        eventually(lambda: all(each.inventory_at for each in service.client.info().backends))
        yield service
        assert "Traceback" not in service.log, service.log


def by(way):
    return {"backend": way, "clean_environment": way == "rest"}


def run_and_forget(far):
    """The far side runs what it may, and then knows no job and no idempotency key."""
    for job in list(far.client.jobs()):
        if job.waits_for:
            far.client.cancel(job.id)
        far.client.wait(job.id, 60)
        far.client.purge(job.id)


@pytest.mark.parametrize("request_", [CREATION, RELEASE], ids=["creation", "release"])
@pytest.mark.parametrize("way", WAYS)
def test_a_job_waits_for_a_busy_far_side(front, proxy, gate, way, request_):
    gate.open()
    proxy.busy[request_[way]] = 7
    job = front.run(gate.job("exit 3", **by(way)))
    assert (job.exit_code, gate.starts, proxy.busy[request_[way]]) == (3, 1, 0), job.reason


def test_so_it_does_if_the_far_side_knows_no_idempotency(front, proxy, gate):
    gate.open()
    proxy.rewrite[b"IdempotentActivityID"] = b"Other"
    proxy.busy[CREATION["plain"]] = 7
    job = front.run(gate.job("exit 3", **by("plain")))
    assert (job.exit_code, gate.starts, job.attempts) == (3, 1, 1), job.reason


@pytest.mark.parametrize("way", WAYS)
def test_a_job_that_cannot_arrive_keeps_no_other_back(front, proxy, way):
    proxy.busy["unwanted"] = 10_000
    stuck = front.client.submit(sh("true", name="unwanted", **by(way)))
    eventually(lambda: "503" in (front.client.get(stuck.id).reason or ""))
    assert front.run(sh("true", **by(way))).outcome == "succeeded"
    assert front.client.wait(front.client.cancel(stuck.id).id, 60).outcome == "cancelled"


@pytest.mark.parametrize("way", WAYS)
def test_a_job_that_is_forgotten_on_arrival_runs_once(front, far, proxy, gate, way):
    gate.open()
    proxy.lose_reply, proxy.meanwhile = CREATION[way], lambda: run_and_forget(far)
    job = front.run(gate.job("exit 3", **by(way)))
    assert (job.exit_code, gate.starts, proxy.lose_reply) == (3, 1, None), job.reason


@pytest.mark.parametrize("way", WAYS)
def test_a_job_that_has_run_and_is_forgotten_is_not_sent_again(front, far, proxy, gate, way):
    gate.open()
    proxy.lose_reply, proxy.meanwhile = RELEASE[way], lambda: run_and_forget(far)
    job = front.run(gate.job(**by(way)))
    assert (job.outcome, gate.starts) == ("lost", 1)
    assert "may have run it" in job.reason


@pytest.mark.parametrize("fault", ["lose_request", "lose_reply"])
@pytest.mark.parametrize("way", WAYS)
def test_a_release_in_doubt_is_seen_through(front, proxy, gate, way, fault):
    gate.open()
    setattr(proxy, fault, RELEASE[way])
    job = front.run(gate.job("exit 3", **by(way)))
    assert (job.exit_code, gate.starts, getattr(proxy, fault)) == (3, 1, None), job.reason


def test_a_job_that_is_changed_on_its_way_leaves_no_copy(front, far, proxy, gate):
    gate.open()
    proxy.lose_reply, proxy.meanwhile = CREATION["rest"], lambda: far.client.set_accepting(False)
    try:
        job = front.client.submit(gate.job(name="changed", **by("rest")))
        eventually(lambda: "not accepting" in (front.client.get(job.id).reason or ""))
        front.client.modify(job.id, Change(resources=Resources(wall_time=120)))
    finally:
        far.client.set_accepting(True)
    assert (front.client.wait(job.id, 60).outcome, gate.starts) == ("succeeded", 1)
    copies = [far.client.wait(each.id, 60) for each in far.client.jobs({"job_name": "changed"})]
    assert [each.outcome for each in copies] == ["succeeded", "cancelled"]


@pytest.mark.parametrize("way", WAYS)
def test_a_token_for_templates_forwards_them_though_it_can_hold_none(front, way):
    job = front.run(Job(application="nothing", backend=f"limited-{way}"))
    assert job.outcome == "succeeded", job.reason
