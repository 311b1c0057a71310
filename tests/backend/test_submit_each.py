"""Several submit commands at once."""

import threading

import pytest

from besgate.backend import BackendError, Deferred, Rejected, Unavailable, submit_each


def test_the_first_goes_alone_and_the_answers_keep_their_order():
    together, begun = threading.Barrier(3, timeout=60), []

    def submit(name):
        begun.append(name)
        if name == "a":
            assert begun == ["a"]
        else:
            together.wait()
        return name.upper()

    assert submit_each(submit, list("abcd"), at_once=3) == list("ABCD")


@pytest.mark.parametrize("kind", [BackendError, Deferred, Unavailable, Rejected])
def test_only_a_rejection_lets_the_rest_be_tried(kind):
    def submit(name):
        if name == "a":
            raise kind("no")
        return name

    first, *rest = submit_each(submit, list("abc"), at_once=3)
    assert (type(first), rest) == (kind, ["b", "c"] if kind is Rejected else [None, None])
