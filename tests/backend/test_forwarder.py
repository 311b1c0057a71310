"""What a forwarder gets if it implements only what it must."""

from pathlib import Path

import pytest

from besgate.backend import Forwarder, Handle, Rejected, Settings
from besgate.model import Action, Resources

HANDLE = Handle(tag="bg1", native_id="7", account="far:ann", directory=Path("/nonexistent"))


@pytest.fixture
def plain():
    required = dict.fromkeys(Forwarder.__abstractmethods__, pytest.fail)
    return type("Plain", (Forwarder,), required)(Settings())


def test_a_job_that_may_have_arrived_is_not_sent_again(plain):
    assert plain.is_idempotent("<any/>") is False


def test_it_takes_no_job_script(plain):
    assert [type(answer) for answer in plain.submit([None, None])] == [Rejected] * 2


@pytest.mark.parametrize(
    ("method", "arguments", "said"),
    [
        ("change", (Action.REQUEUE, HANDLE, Resources()), "cannot requeue a job"),
        ("output_size", (HANDLE, "stdout"), "gives no files"),
        ("read_output", (HANDLE, "stdout", 0, 1), "gives no files"),
        ("list_files", (HANDLE, "."), "gives no files"),
        ("read_file", (HANDLE, None, 0, 1), "gives no files"),
    ],
)
def test_the_rest_is_refused_in_words(plain, method, arguments, said):
    with pytest.raises(Rejected, match=said):
        getattr(plain, method)(*arguments)
