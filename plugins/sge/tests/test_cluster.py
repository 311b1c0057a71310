"""The backend on a real Grid Engine, beyond what the kit asks of every scheduler."""

import contextlib
import re
import shlex

import attrs
import pytest

from besgate import Resources
from besgate.backend import Handle, open_driver
from besgate.model import Allowance
from besgate.testing.aids import lines
from support import eventually, sge, sh, workflow
from support.clusters import QUICK_POLLS
from support.members import check_control_of_one_member
from support.service import Service

pytestmark = pytest.mark.sge

GIB = 2**30
HELD = {"sge": {"h": ""}}


@pytest.fixture(scope="module")
def cluster():
    with sge.cluster() as cluster:
        complexes = cluster.directory / "setup/licensed"
        complexes.write_text(cluster.run("qconf", "-sc") + "seats seats INT <= YES YES 0 0\n")
        cluster.run("qconf", "-Mc", complexes)
        cluster.run("qconf", "-mattr", "exechost", "complex_values", "seats=2", "global")
        yield cluster


@pytest.fixture(scope="module")
def service(tmp_path_factory, cluster):
    site = {
        "allow_native": ["h"],
        "gpus": {"name": "gpu", "per": "job"},
        "licences": {"solver": {"name": "seats"}},
        "named_resources": {"stack": {"l.h_stack": "{}"}},
    }
    root = tmp_path_factory.mktemp("sge 100% (it's a:b,c)")
    with contextlib.closing(
        Service(root, {"backends.sge": QUICK_POLLS | site}, cluster.environment)
    ) as service:
        yield service.start()
        assert "Traceback" not in service.log


@pytest.mark.parametrize(
    ("wanted", "shown"),
    [
        ({"cpus": 4, "memory": 4 * GIB}, r"h_vmem=1024M.*smp range: 4"),
        ({"wall_time": 90, "queue": "all.q"}, r"h_rt=90.*hard_queue_list: +all\.q"),
        ({"project": "grant-7", "priority": -7}, r"account: +grant-7.*priority: +-7"),
        ({"gpus_per_node": 2, "named": {"stack": "16M"}}, r"gpu=2,h_stack=16M"),
        ({"exclusive": True, "constraint": "arch=lx-*"}, r"exclusive=true,arch=lx-\*"),
    ],
    ids=str,
)
def test_grid_engine_grants_what_was_asked_for(service, cluster, wanted, shown):
    job = service.client.submit(sh("true", resources=Resources(**wanted), native=HELD))
    job = service.reach(job.id, "Held")
    assert re.search(shown, cluster.run("qstat", "-j", job.native_id), re.DOTALL)
    cluster.run("qrls", job.native_id)
    ended = service.client.wait(job.id, 60)
    assert (ended.outcome, ended.queue, ended.hosts) == ("succeeded", "all.q", ("localhost",))
    assert ended.usage.cpus == wanted.get("cpus", 1)


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ({"queue": "nosuch"}, "nosuch"),
        ({"constraint": "nosuch"}, "unknown resource"),
        ({"constraint": "h_cpu=soon"}, "not a time value"),
        ({"constraint": "arch=(("}, "Parse error"),
    ],
    ids=str,
)
def test_a_refusal_fails_the_job_in_grid_engines_words(service, wanted, said):
    job = service.run(sh("true", resources=Resources(**wanted)))
    assert (job.outcome, job.attempts) == ("rejected", 1)
    assert said in job.reason


def test_a_job_that_cannot_start_yet_says_why(service):
    job = service.client.submit(sh("true", resources=Resources(gpus_per_node=3)))
    assert "gpu" in eventually(lambda: service.client.get(job.id).reason)
    assert service.client.wait(service.client.cancel(job.id).id, 60).state == "Cancelled"


def test_a_parked_job_fails_with_its_reason_and_leaves_the_queue(service, cluster):
    job = service.reach(service.client.submit(sh("true", native=HELD)).id, "Held")
    cluster.run("qalter", "-wd", "/nonexistent", job.native_id)
    cluster.run("qrls", job.native_id)
    ended = service.client.wait(job.id, 60)
    assert ended.outcome == "start_failure"
    assert "/nonexistent" in ended.reason
    eventually(lambda: "Eqw" not in cluster.run("qstat"))


def test_a_site_can_keep_parked_jobs_until_their_error_is_cleared(start_service, cluster, tmp_path):
    site = QUICK_POLLS | {"allow_native": ["h"], "keep_parked": True}
    service = start_service({"backends.sge": site}, cluster.environment)
    client, absent = service.client, tmp_path / "absent"
    job, unwanted = (
        service.reach(client.submit(sh("exit 3", native=HELD)).id, "Held") for _ in range(2)
    )
    for each in (job, unwanted):
        cluster.run("qalter", "-wd", absent, each.native_id)
        cluster.run("qrls", each.native_id)
    eventually(lambda: all(str(absent) in (each.reason or "") for each in client.jobs()))
    assert client.get(job.id).substate in ("Queued", "Requeued")  # if a poll saw it try to start
    assert cluster.run("qstat").count("Eqw") == 2
    assert client.wait(client.cancel(unwanted.id).id, 60).outcome == "cancelled"
    absent.mkdir()
    cluster.run("sh", "-c", f"qmod -cj {job.native_id} || true")  # it fails even when it works
    assert client.wait(job.id, 60).exit_code == 3


def test_each_parked_member_has_its_own_reason(service, cluster):
    sweep = service.client.submit(sh("true", native=HELD, sweep={"i": "1..2"}))
    members = [service.reach(member, "Held") for member in sweep.member_ids]
    number = members[0].native_id.partition(".")[0]
    cluster.run("qalter", "-o", "/nonexistent/$TASK_ID/out", number)
    cluster.run("qrls", number)
    for index, member in enumerate(members, 1):
        assert f"/nonexistent/{index}/" in service.client.wait(member.id, 60).reason


def test_control_of_one_member_leaves_the_others_alone(service, tmp_path):
    check_control_of_one_member(service, tmp_path, HELD)


def test_a_member_that_is_forced_to_restart_does_not_run_again(service, cluster, gate):
    sweep = service.client.submit(gate.job(sweep={"i": "1..2"}))
    gate.wait_for_start(2)
    member = service.reach(sweep.member_ids[0], "Executing")
    cluster.run("qmod", "-f", "-rj", member.native_id)
    record = rf":{member.native_id.partition('.')[0]}:sge:(\d+:){{4}}0:"  # of a run to its end
    accounting = cluster.directory / "default/common/accounting"
    eventually(lambda: gate.starts > 2 or re.search(record, "\n".join(lines(accounting))))
    assert gate.starts == 2
    assert "not rerunnable" in service.client.wait(member.id, 60).reason
    service.client.cancel(sweep.id)


def test_a_job_waits_for_a_licence(service, gate):
    """Both seats, which it would never get if it asked for two for each slot."""
    service.client.submit(gate.job(resources=Resources(cpus=2, licences={"solver": 2})))
    gate.wait_for_start()
    second = service.client.submit(sh("true", resources=Resources(licences={"solver": 1})))
    eventually(lambda: "seats" in (service.client.get(second.id).reason or ""))
    gate.open()
    assert service.client.wait(second.id, 60).outcome == "succeeded"


def test_what_an_ordinary_user_can_alter(cluster, tmp_path):
    user = cluster.run("printenv", "CLUSTER_USER").strip()
    as_user = [str(cluster.directory / "enter"), "-u", user]
    for name in ("qstat", "qalter"):
        (tmp_path / name).write_text(f'#!/bin/sh\nexec {shlex.join(as_user)} {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    backend = open_driver("sge", {"commands": str(tmp_path)})
    qsub = "qsub -terse -h -b y -N job.bg1 -p -9 -l h_rt=60,h_stack=16M true"
    native_id = cluster.run(*as_user, *qsub.split()).strip()
    handle = Handle(tag="bg1", native_id=native_id, account=user, directory=tmp_path)
    old, new = {"l.h_rt": "60", "p": "-9"}, {"l.h_rt": "90", "p": "-10", "q": "all.q"}
    assert backend.alter(handle, old, new)
    assert not backend.alter(handle, new, new | {"p": "0"})
    assert not backend.alter(handle, new, new | {"l.h_vmem": "1G"})
    assert not backend.alter(attrs.evolve(handle, tag="bg1x1"), old, new)
    shown = cluster.run("qstat", "-j", native_id)
    assert re.search(r"(?s)h_rt=90,h_stack=16M\n.*priority: +-10.*queue_list: +all\.q", shown), (
        shown
    )
    cluster.run("qdel", native_id)


def test_a_sites_default_request_applies_but_cannot_derail_a_job(service, cluster):
    defaults = cluster.directory / "default/common/sge_request"
    defaults.write_text("-V -sync y -b y -S /bin/false -cwd -A site\n")
    try:
        job = service.run(sh('printf %s "$SGE_ACCOUNT $XDG_STATE_HOME"'))
    finally:
        defaults.unlink()
    assert service.client.output(job.id) == b"site "


def test_nodes_and_queues(service):
    (node,) = eventually(service.client.nodes)
    assert (node.name, node.cpus, node.operating_system) == ("localhost", 16, "LINUX")
    assert node.memory > GIB
    (queue,) = service.client.queues()
    assert (queue.name, queue.open, queue.max_wall_time, queue.nodes) == ("all.q", True, None, 1)
    assert queue.allowed


def test_the_example_workflow(service, tmp_path):
    workflow.check(service, tmp_path)


def would_run(cluster, user, queue):
    become = f"setpriv --reuid={user} --regid={user} --clear-groups"
    verdict = cluster.run("sh", "-c", f"cd /; {become} qsub -w v -q {queue} -b y true 2>&1; :")
    return "found suitable queue" in verdict


def test_access_lists_are_read_as_grid_engine_applies_them(cluster):
    backend = open_driver("sge", {"environment": cluster.environment})
    crowd = ",".join(f"someone-{number}" for number in range(20))  # so that the line is folded
    cluster.run("qconf", "-au", f"{crowd},daemon,@bin", "staff")
    cluster.run("qconf", "-au", "bin", "barred")
    general = cluster.run("qconf", "-sq", "all.q")
    queues = {
        "in.q": {"user_lists": "staff", "h_rt": "1:00:00", "h_vmem": "2G"},
        "out.q": {"user_lists": "staff", "xuser_lists": "barred"},
        "varied.q": {"user_lists": "NONE,[localhost=staff]"},
    }
    for name, changes in queues.items():
        text = general
        for key, value in {"qname": name, **changes}.items():
            text = re.sub(rf"(?m)^{key} .*", f"{key} {value}", text)
        (file := cluster.directory / "setup" / name).write_text(text)
        cluster.run("qconf", "-Aq", file)
    try:
        rules = backend.access_rules()
        usable = {
            user: {name for name in ("all.q", "in.q", "out.q") if would_run(cluster, user, name)}
            for user in ("daemon", "bin", "sys")
        }
    finally:
        for name in queues:
            cluster.run("qconf", "-dq", name)
    known = {user: backend.allowances(rules, user, [user]) for user in usable}
    assert {user: set(filter(ways.get, ways)) for user, ways in known.items()} == usable
    assert list(map(len, usable.values())) == [3, 2, 1]
    assert known["bin"]["in.q"] == [Allowance(max_wall_time=3600, other_limits={"h_vmem": "2G"})]
    assert "varied.q" not in known["bin"]
