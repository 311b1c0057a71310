"""The core stays small: in its lines, and in the files that one request runs through."""

import json
import sys
import threading
from pathlib import Path

import pytest

import besgate
from besgate.service.submit import routing
from support import ROOT

AROUND_THE_CORE = {"admin", "builtin", "cli", "client", "fronts", "personal", "testing"}
START_UP = {"__init__.py", "__main__.py", "search_path.py"}


def test_the_core_has_under_27_500_lines():
    """If this fails, make something a plugin. See "Size" in docs/architecture.md."""
    package = ROOT / "core" / "besgate"
    files = [
        file
        for file in package.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
        if file.relative_to(package).parts[0] not in AROUND_THE_CORE | START_UP
    ]
    assert package / "service" / "session.py" in files
    assert sum(len(file.read_bytes().splitlines()) for file in files) < 27_500


@pytest.mark.parametrize(("cpus", "most"), [(1, 25), (None, 38)], ids=["like", "unlike"])
def test_the_files_that_an_accepted_job_crosses(front, monkeypatch, cpus, most):
    """From its request to its reply. Only a job like the one before skips admission."""
    monkeypatch.setattr(routing, "_REUSE_SECONDS", 10**9)
    package, crossed = Path(besgate.__file__).parent, set()
    token = front.add_user("ann")

    def submit(name, cpus):
        job = {"executable": "echo", "name": name, "arguments": [name]}
        job["resources"] = {"cpus": cpus}
        assert front.request("POST", "/api/v1/jobs", token, json.dumps(job).encode())[0] == 201

    def note(frame, event, _):
        if event == "call":
            crossed.add(frame.f_code.co_filename)

    threading.setprofile(note)  # for the threads that commit, which the first job starts
    try:
        submit("first", 1)
        crossed.clear()
        sys.setprofile(note)
        submit("second", cpus)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    ours = sorted(str(f.relative_to(package)) for f in map(Path, crossed) if package in f.parents)
    ours.append("http/connections.py")  # in which a real listener would have read the request
    assert {"service/session.py", "store/commits.py"} <= set(ours)
    assert len(ours) <= most, "\n".join(ours)
