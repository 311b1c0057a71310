"""The rules by themselves, with no service."""

import itertools
import time
from unittest import mock

import attrs
import pytest

from besgate import Job, Resources
from besgate.backend import Layout
from besgate.config import Config
from besgate.hookspecs import Applicant, Submitter
from besgate.model import ConfigError, InvalidRequest, UnsupportedFeature
from besgate_policy import pools
from besgate_policy.demand import Demand

GIB = 2**30
_ids = itertools.count(1)


def hooks_for(**table):
    return Config(plugins={"policy": table}).open_hooks()


def admitted(hooks, owner="alice", backend="local", **resources):
    job = Job("true", backend=backend, resources=Resources(**resources))
    return hooks.admit(job, Submitter(owner, owner), lambda job: job).resources


def refusal(hooks, **job):
    with pytest.raises(UnsupportedFeature) as caught:
        admitted(hooks, **job)
    return caught.value


def job(owner="alice", backend="local", lic=0, **resources):
    wanted = Resources(licences={"lic": lic} if lic else {}, **resources)
    return Applicant(id=next(_ids), owner=owner, account="unix", backend=backend, resources=wanted)


def obstacles(hooks, active, waiting):
    """One round, as the engine runs it."""
    (round_,) = hooks.activation_filters()
    for each in active:
        round_.count(each)
    return [round_.obstacle(each) or round_.count(each) for each in waiting]


def passes(hooks, active, waiting):
    return [obstacle is None for obstacle in obstacles(hooks, active, waiting)]


def test_only_quotas_and_licences_send_jobs_through_the_gate():
    assert admitted(hooks_for(), tasks=4, gpus_per_node=1) == Resources(tasks=4, gpus_per_node=1)
    assert not hooks_for().gates_jobs
    assert not hooks_for(ceilings=[{"cpus": 1}]).gates_jobs
    assert hooks_for(quotas=[{"per": "user", "jobs": 1}]).gates_jobs
    assert hooks_for(licences={"lic": 1}).counted_licences() == {"lic"}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"ceilings": [{"users": ["a"]}]}, r"policy.ceilings\[0\]: it limits nothing"),
        ({"ceilings": [{"cpu": 1}]}, "did you mean 'cpus'"),
        ({"ceilings": [{"wall_time": 0}]}, "'wall_time' must be >= 1"),
        ({"ceilings": [{"users": "a", "cpus": 1}]}, "users: expected a list"),
        ({"quotas": [{"jobs": 1}]}, r"quotas\[0\].per: is required"),
        ({"quotas": [{"per": "users", "jobs": 1}]}, "did you mean 'user'"),
        ({"licences": {"lic": -1}}, "licences.lic must be 0 or more"),
        ({"licences": {"two words": 1}}, "not 'two words'"),
    ],
)
def test_a_wrong_setting_is_named(table, message):
    with pytest.raises(ConfigError, match=message):
        hooks_for(**table)


def test_demand_agrees_with_the_backends_layout():
    fields = ("nodes", "tasks", "cpus", "cpus_per_node", "cpus_per_task")
    memories = (None, "memory", "memory_per_node", "memory_per_cpu")
    compared = 0
    for *counts, memory in itertools.product(*[(None, 1, 2, 6)] * len(fields), memories):
        try:
            sizes = {memory: 7} if memory else {}
            wanted = Resources(**dict(zip(fields, counts, strict=True)), **sizes)
            layout = Layout.of(wanted)
        except (InvalidRequest, UnsupportedFeature):
            continue
        demand = Demand.of(wanted)
        assert demand.cpus == layout.cpus
        assert (demand.nodes, demand.memory) == (layout.nodes or 0, layout.memory or 0)
        compared += 1
    assert compared > 500


@pytest.mark.parametrize(
    ("ceiling", "fits", "more"),
    [
        ({"wall_time": "1h"}, {}, {"wall_time": 3600}),
        ({"cpus": 6}, {"tasks": 2}, {"cpus_per_task": 3}),
        ({"cpus": 6}, {"nodes": 2}, {"cpus_per_node": 3}),
        ({"cpus": 5}, {"tasks": 2}, {"cpus": 5}),
        ({"nodes": 2}, {}, {"nodes": 2}),
        ({"nodes": 2}, {"cpus_per_node": 4}, {"tasks": 8}),
        ({"memory": "4G"}, {"cpus": 4}, {"memory_per_cpu": GIB}),
        ({"memory": "4G"}, {"nodes": 4}, {"memory_per_node": GIB}),
        ({"gpus": 4}, {"nodes": 2}, {"gpus_per_node": 2}),
        ({"priority": 0}, {}, {"priority": 0}),
    ],
)
def test_a_ceiling_holds_however_the_job_asks(ceiling, fits, more):
    hooks, ((field, most),) = hooks_for(ceilings=[ceiling]), more.items()
    assert getattr(admitted(hooks, **fits, **more), field) == most
    assert "over its ceiling of" in str(refusal(hooks, **fits, **{field: most + 1}))


def test_what_is_left_out_gets_the_lowest_ceiling():
    everyone = {"wall_time": "2h", "memory": "1G", "priority": -5, "nodes": 1}
    hooks = hooks_for(ceilings=[{"users": ["a*", "!admin"], "wall_time": "1h"}, everyone])
    filled = Resources(cpus=4, wall_time=3600, memory=GIB, priority=-5, nodes=1)
    assert admitted(hooks, cpus=4) == filled
    assert [admitted(hooks, owner).wall_time for owner in ("bob", "admin")] == [7200, 7200]
    assert admitted(hooks, memory_per_cpu=1).memory is None
    error = refusal(hooks, wall_time=3601, memory_per_node=2 * GIB)
    assert error.names == ("memory_per_node", "wall_time")


def test_the_scheduler_is_not_left_to_take_more_than_was_counted():
    hooks = hooks_for(ceilings=[{"nodes": 2, "gpus": 1}])
    assert admitted(hooks, tasks=8, gpus_per_node=1).nodes == 1
    assert admitted(hooks, tasks=2).nodes is None
    assert refusal(hooks, tasks=3).names == ("nodes",)
    assert refusal(hooks, exclusive=True).names == ("exclusive",)
    for ceiling in ({"wall_time": 1}, {"cpus": 1, "allow_exclusive": True}):
        assert admitted(hooks_for(ceilings=[ceiling]), exclusive=True).exclusive


def test_no_spelling_of_a_queue_or_project_escapes_its_rule():
    rule = {"backends": ["big"], "projects": ["Class*"], "queues": ["debug"], "wall_time": 60}
    hooks, named = hooks_for(ceilings=[rule]), {"backend": "big", "project": "class1"}
    for queue in ("debug", "long,debug", "long debug", "debug@node1"):
        assert admitted(hooks, backend="big", project="CLASS1", queue=queue).wall_time == 60
    for queue in (None, "d*", "@node1"):
        assert refusal(hooks, **named, queue=queue).names == ("queue",)
    assert refusal(hooks, backend=None, queue="debug").names == ("backend", "project")
    for other in ({"backend": "local"}, {"project": "staff"}, {"queue": "long"}):
        assert admitted(hooks, **named | other).wall_time is None


def test_a_job_that_could_never_run_is_refused():
    hooks = hooks_for(quotas=[{"per": "project", "cpus": 4}], licences={"lic": 2})
    assert admitted(hooks, project="p", cpus=4, licences={"lic": 2, "uncounted": 9})
    error = refusal(hooks, project="p", tasks=5, licences={"lic": 3})
    assert error.names == ("licences", "tasks")
    assert "needs 5 of the quota of 4 CPUs for project p" in str(error)
    assert "needs 3 of the licence lic, of which the site has 2" in str(error)
    assert refusal(hooks).names == ("project",)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"per": "user"}, [True, False, False, False]),
        ({"per": "project"}, [False, True, False, False]),
        ({"per": "queue"}, [False, False, True, False]),
        ({"per": "total"}, [False, False, False, False]),
        ({"per": "total", "users": ["alice"], "backends": ["local"]}, [True, False, False, True]),
    ],
)
def test_a_quota_is_counted_as_its_rule_says(rule, expected):
    hooks = hooks_for(quotas=[rule | {"jobs": 1}])
    same = {"owner": "alice", "project": "p", "queue": "a,b"}
    others = ({"owner": "bob"}, {"project": "q"}, {"queue": "c"}, {"backend": "far", "queue": "b"})
    assert passes(hooks, [job(**same)], [job(**same | other) for other in others]) == expected


def test_a_wide_job_is_overtaken_only_by_those_that_need_none_of_what_it_lacks():
    hooks = hooks_for(quotas=[{"per": "total", "gpus": 4, "jobs": 3}], licences={"lic": 3})
    waiting = [
        *(job(lic=3), job("bob", lic=1)),
        *(job(nodes=2, gpus_per_node=2), job("bob", gpus_per_node=1)),
        *(job(), job()),
    ]
    assert obstacles(hooks, [job(lic=1, gpus_per_node=1)], waiting) == [
        *["it waits for the licence lic, of which the site has 3"] * 2,
        *["it waits for the quota of 4 GPUs in total"] * 2,
        *[None] * 2,
    ]


def test_a_job_that_is_stuck_for_another_cause_keeps_nobody_from_a_licence():
    hooks = hooks_for(quotas=[{"per": "user", "jobs": 1}], licences={"lic": 2})
    waiting = [job(lic=2), job("bob", lic=3), job("bob", lic=1)]
    assert obstacles(hooks, [job(lic=1)], waiting) == [
        "it waits for the quota of 1 job for user alice",
        "it needs 3 of the licence lic, of which the site has 2, so it waits until the site "
        "raises that",
        None,
    ]


def test_a_job_that_needs_two_things_gets_them_from_two_endless_streams():
    hooks = hooks_for(quotas=[{"per": "user", "cpus": 2}], licences={"lic": 2})
    wide, active = job(cpus=2, lic=2), [job(), job("bob", lic=1)]
    for _ in range(10):
        del active[0]
        waiting = [wide, job(), job("bob", lic=1)]
        active += itertools.compress(waiting, passes(hooks, active, waiting))
        if wide in active:
            return
    pytest.fail("it starved")


def test_a_round_is_linear():
    hooks = hooks_for(quotas=[{"per": "user", "jobs": 2}], licences={"lic": 100})

    def cpu_seconds_for(count):
        waiting = [job(f"u{n // 4}", lic=n % 2) for n in range(count)]
        began = time.process_time()
        obstacles(hooks, [], waiting)
        return time.process_time() - began

    assert cpu_seconds_for(10_000) < 80 * cpu_seconds_for(500)  # linear is 20, quadratic 400


def test_the_shares_of_like_jobs_are_worked_out_once(monkeypatch):
    hooks, first = hooks_for(quotas=[{"per": "user", "gpus": 2}]), job(gpus_per_node=1)
    alike = [attrs.evolve(first, id=next(_ids)) for _ in range(9)]
    monkeypatch.setattr(pools, "shares", shares := mock.Mock(wraps=pools.shares))
    (each,) = hooks.activation_filters()
    each.count(first)
    assert [each.obstacle(other) for other in alike] == [None] * 9
    assert (shares.call_count, bool(each.obstacle(job(gpus_per_node=2)))) == (1, True)
