"""On a Grid Engine whose settings are not tuned for besgate."""

import contextlib
import re

import pytest

from support import eventually, sge, sh
from support.clusters import QUICK_POLLS
from support.service import Service

pytestmark = pytest.mark.sge


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with sge.cluster() as cluster:
        text = cluster.run("qconf", "-sconf").replace("\\\n", "")
        text = re.sub(r"(?m)^reporting_params .*", "reporting_params flush_time=00:00:15", text)
        text = re.sub(r"(?m)^max_aj_tasks .*", "max_aj_tasks 3", text)
        (file := tmp_path_factory.mktemp("configuration") / "global").write_text(text)
        cluster.run("qconf", "-Mconf", file)
        tables = {"backends.sge": QUICK_POLLS | {"grace": 60}}
        root = tmp_path_factory.mktemp("sge")
        with contextlib.closing(Service(root, tables, cluster.environment)) as service:
            yield service.start()
            assert "Traceback" not in service.log


def test_a_sweep_beyond_the_largest_array_runs_and_gets_its_usage_late(service):
    sweep = service.run(sh("true", sweep={"i": "1..5"}))
    assert sweep.outcome == "succeeded", sweep.reason
    arrays = {service.client.get(member).native_id.split(".")[0] for member in sweep.member_ids}
    assert len(arrays) > 1
    eventually(lambda: service.client.usage()[0].jobs_with_cpu_time == 5, 60)
    assert {service.client.get(member).usage.cpus for member in sweep.member_ids} == {1}
