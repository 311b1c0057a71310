from besgate.hookspecs import Status
from besgate.model import Phase, State
from besgate.testing import StateModelSuite


class TestPlain(StateModelSuite):
    name = "plain"

    def test_a_held_job_is_paused(self, model):
        assert model.status(Phase.HELD, State.PENDING) == Status(State.PENDING, "Paused")
