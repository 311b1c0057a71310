"""What is believed of a worker, which its user can tamper with; and what the launcher is."""

import ast
import asyncio
import contextlib
import json
import sys
from pathlib import Path

import pytest

from besgate.backend import BackendError, read_count, read_seconds, read_size
from besgate.jobdir import roots
from besgate.model import Usage
from besgate.model.own_files import make_private
from besgate.process import channel, launcher
from besgate.process.channel import Setup
from besgate.process.child import Child
from besgate.process.pool import Worker
from besgate.worker import control, directories, files

IMPOSTOR = """
import os, sys
sys.stdin.readline(), sys.stdin.readline()
os.write(0, sys.argv[1].encode() + b"\\n")
sys.stdin.read()
"""


def answer_of(line, folder, task=files.stream_size):
    async def ask():
        async def launch():
            return await Child.start("impostor", line, environment={"PYTHONPATH": str(folder)})

        worker = Worker("worker", launch, Setup({}, True), 30, print, contextlib.nullcontext)
        try:
            return await worker.call(task, folder, folder)
        finally:
            await worker.close()

    (folder / "impostor.py").write_text(IMPOSTOR)
    return asyncio.run(ask())


def test_a_sound_answer(tmp_path):
    assert answer_of('{"id": 0, "result": 7}', tmp_path) == 7


@pytest.mark.parametrize(
    "line",
    [
        "nonsense",
        "[]",
        "[" * 100_000,
        '{"id": [], "result": 1}',
        '{"id": 0, "result": "1"}',
        '{"id": 0, "bytes": -1}',
        '{"id": 0, "bytes": 1e12}',
        '{"id": 0, "bytes": 2}\n7',
        '{"id": 0, "failure": 1}',
        '{"id": 0, "result": NaN}',
        '{"id": 0, "result": 9223372036854775808}',
    ],
    ids=lambda line: line[-30:],
)
def test_any_other_fails_only_that_call(tmp_path, line):
    with pytest.raises(BackendError, match=r"ended during the call|malformed"):
        answer_of(line, tmp_path)


@pytest.mark.parametrize("batch", ["nonsense", "7", "[7]", "[" * 50_000], ids=lambda b: b[:10])
def test_so_does_a_malformed_batch(tmp_path, batch):
    with pytest.raises(BackendError, match="malformed"):
        answer_of(f'{{"id": 0, "bytes": {len(batch) + 1}}}\n{batch}', tmp_path, control.poll)


def test_a_size_may_come_as_a_whole_float(tmp_path):
    usage = {"max_memory": 1024.0, "cpu_time": 1.5, "wall_time": 2.0, "disk": 1e30}
    batch = json.dumps([{"tag": "a", "native_id": "1", "phase": None, "usage": usage}])
    (report,) = answer_of(
        f'{{"id": 0, "bytes": {len(batch) + 1}}}\n{batch}', tmp_path, control.poll
    )
    assert report.usage == Usage(max_memory=1024, cpu_time=1.5, wall_time=2)


@pytest.mark.parametrize("size", [0, 1, 1000, 2001])
def test_a_batch_arrives_whole_and_in_order(size):
    words = tuple(f"line\n{n}" for n in range(size))
    assert channel.unpack(channel.pack(iter(words)), tuple[str, ...]) == words


def test_one_jobs_absurd_usage_does_not_spoil_a_poll(tmp_path):
    """On some schedulers, a user can set that figure."""
    usage = {"cpus": 2, "max_memory": 2**70}
    report = {"tag": "bg1", "native_id": "7", "phase": "done", "usage": usage}
    (read,) = answer_of(json.dumps({"id": 0, "result": [report]}), tmp_path, control.poll)
    assert (read.usage.cpus, read.usage.max_memory) == (2, None)


@pytest.mark.parametrize("read", [read_count, read_seconds, read_size])
def test_an_absurd_amount_is_unknown(read):
    assert (read("12"), read("9" * 400), read("9" * 5000)) == (12, None, None)


@pytest.mark.parametrize("name", ["7-ab", "group/members/7"])
def test_a_directory_that_has_a_tombstone_cannot_be_made_anew(tmp_path, monkeypatch, name):
    monkeypatch.setattr(roots, "site_mode", True)
    home = tmp_path / name
    make_private(home)
    directories.remove_directories({str(home): True})
    directories.leave_tombstones((home,))
    with pytest.raises(FileExistsError):
        roots.make_own(home)


def test_the_launcher_is_small_and_uses_only_the_standard_library():
    source = Path(launcher.__file__).read_text()
    imported = {
        name.partition(".")[0]
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in (
            [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
        )
    }
    assert "pwd" in imported
    assert imported <= sys.stdlib_module_names
    assert len(source.splitlines()) < 250
