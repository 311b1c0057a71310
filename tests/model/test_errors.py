"""An error's code follows from its name, and is sent to clients, so a rename must not change it."""

import pytest

from besgate.model import InvalidRequest
from besgate.model.errors import PROBLEM_TYPE, from_problem

RELEASED = """
    config-error database-unavailable file-error internal-error invalid-request key-conflict
    not-accepting not-authenticated not-authorized not-yet-done over-limit service-unavailable
    superseded too-large unknown-file unknown-job unsupported-feature wrong-state
"""


@pytest.mark.parametrize("code", RELEASED.split())
def test_each_released_code_has_its_error(code):
    assert from_problem(PROBLEM_TYPE + code, "", ()).code == code


def test_a_plugins_error_has_the_code_of_its_base():
    class TooLarge(InvalidRequest):
        pass

    assert TooLarge.code == "invalid-request"
    assert type(from_problem(PROBLEM_TYPE + "too-large", "", ())) is not TooLarge
