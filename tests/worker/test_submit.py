"""An array, from the engine's orders to its members' runs."""

import subprocess

import pytest

from besgate.backend import Backend, Settings
from besgate.engine.steps.dispatch import _after
from besgate.jobdir.orders import Order
from besgate.jobdir.roots import MARK
from besgate.process import channel
from besgate.worker.submit import submit

LINE = "# a line that all members have\n"
SCRIPT = f'#!/bin/sh\n{LINE}echo "$@" $i \udce9\n'


class Arrays(Backend):
    array_index, array_member_id = "$INDEX", "7_$INDEX"
    find = cancel = nodes = queues = None

    def submit(self, submissions):
        (self.array,) = submissions
        return ["7"]

    def member_id(self, array_id, index):
        return f"{array_id}_{index}"


@pytest.fixture
def send(tmp_path):
    """Returns what crossed to the worker, the receipts, and a function that runs a member."""
    (tmp_path / MARK).touch()
    backend = Arrays(Settings(), lambda: None)

    def run(index):
        subprocess.run(["sh", backend.array.script], env={"INDEX": str(index)}, check=True)
        return (tmp_path / f"1/members/{index}/stdout").read_bytes()

    def send(*jobs):
        first, *rest = (
            Order(f"bg1fx{n}", "ada", f"{tmp_path}/1/members/{n}", 1, fields, {}, in_sweep=True)
            for n, job in enumerate(jobs, start=1)
            for fields in [{"script": SCRIPT, "clean_environment": True} | job]
        )
        packed = channel.pack((first, *(_after(first, order) for order in rest)))
        return packed, submit(backend, channel.unpack(packed, tuple[Order, ...])), run

    return send


def test_a_script_that_members_share_is_sent_and_written_once(send, tmp_path):
    packed, receipts, run = send(*({"environment": {"i": str(n)}} for n in (1, 2, 3)))
    assert [receipt.native_id for receipt in receipts] == ["7_1", "7_2", "7_3"]
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (packed.count(LINE.strip().encode()), written.count(LINE.encode())) == (1, 1)
    assert [run(3), run(1)] == [b"3 \xe9\n", b"1 \xe9\n"]


def test_a_member_gets_nothing_of_the_first_that_is_not_its_own(send):
    _, _, run = send({"arguments": ["a"]}, {}, {"arguments": ["c"], "script": "echo other $1"})
    assert [run(1), run(2), run(3)] == [b"a \xe9\n", b"\xe9\n", b"other c\n"]


@pytest.mark.parametrize("damaged", [0, 1])
def test_a_damaged_member_leaves_a_gap(send, damaged):
    jobs = [{"arguments": [5 if n == damaged else "fine"]} for n in range(3)]
    _, receipts, run = send(*jobs)
    assert [n for n, receipt in enumerate(receipts) if not receipt.native_id] == [damaged]
    assert "damaged" in receipts[damaged].failure.message
    assert run(3) == b"fine \xe9\n"
