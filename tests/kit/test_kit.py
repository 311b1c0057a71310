"""The kit can fail: each broken backend is caught by the case that should catch it."""

import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import ROOT, missing

pytestmark = pytest.mark.kit

HERE = Path(__file__).parent
# What the report says of a backend that leaves out all that it may.
MODEST = {
    "result[zero]": "passed  result[zero]",
    "requeue": "passed  requeue",
    "cpus": "skipped cpus (the backend's filter does not honour `cpus`)",
    "hosts_of_a_job": "skipped hosts of a job (the backend gives no `Report.hosts`",
    "rejection": "skipped rejection (the scheduler refuses no job)",
    "outage": "skipped outage (the scheduler has no outages)",
    "reservation": "passed  reservation (the backend has no reservations, and correctly refuses)",
}


@pytest.mark.timeout(600)
def test_each_broken_backend_fails_its_case(tmp_path):
    if not find_spec("besgate_toy"):
        missing("examples/besgate-toy to be installed")
    broken = runpy.run_path(str(HERE / "broken_backends.py"))["BROKEN"]
    (metadata := tmp_path / "broken-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1\n")
    drivers = "".join(f"{name} = broken_backends:{name}\n" for name in (*broken, "Modest"))
    (metadata / "entry_points.txt").write_text(f"[besgate.backends]\n{drivers}")
    path = os.pathsep.join(map(str, (tmp_path, HERE, ROOT / "examples/besgate-toy/tests")))
    cases = [f"{HERE}/broken_suites.py::Test{n}::test_{cls.case}" for n, cls in broken.items()]
    cases += [f"{HERE}/broken_suites.py::TestModest::test_{case}" for case in MODEST]
    options = ["-n3", f"--basetemp={tmp_path}/run", f"--junitxml={tmp_path}/results.xml"]
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *cases],
        env=os.environ | {"PYTHONPATH": path},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    # A failure is the case's own verdict. An error would be a fault of the set-up.
    results = ElementTree.parse(tmp_path / "results.xml").iter("testcase")
    verdicts = {
        r.get("classname").rpartition(".Test")[2]: [v.tag for v in r if v.tag != "properties"]
        for r in results
        if not r.get("classname").endswith("Modest")
    }
    assert verdicts == {name: ["failure"] for name in broken}, ran.stdout
    assert ran.stdout.count("does NOT conform") == len(broken) > 10
    assert "start note: the shell ended before it reached the program" in ran.stdout
    assert "its script has taken no claim" in ran.stdout
    assert [line for line in MODEST.values() if line not in ran.stdout] == [], ran.stdout
