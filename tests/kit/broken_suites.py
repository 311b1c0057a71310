"""The kit for each broken backend. `test_kit` expects all but the modest one to fail."""

import pytest
import toy_scheduler
from broken_backends import BROKEN
from test_toy import Toy

from besgate.testing import BackendSuite


def suite(name):
    class Suite(BackendSuite):
        @pytest.fixture(scope="class")
        @classmethod
        def scheduler(cls):
            with toy_scheduler.serving() as server:
                toy = Toy(server)
                toy.driver, toy.patience = name, 10
                toy.refuses_jobs = toy.has_outages = name != "Modest"
                yield toy

    return type(f"Test{name}", (Suite,), {})


globals().update({f"Test{name}": suite(name) for name in (*BROKEN, "Modest")})
