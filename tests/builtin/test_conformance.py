"""The kit, on the local backend and the built-in state model."""

import os
import signal

import psutil
import pytest

from besgate.hookspecs import StateModel, Status
from besgate.model import State
from besgate.testing import BackendSuite, Scheduler, StateModelSuite
from support import eventually
from support.fixtures import LOCAL


class ThisMachine(Scheduler):
    driver, settings = "local", LOCAL

    def cancel(self, native_id):
        os.kill(int(native_id), signal.SIGTERM)

    def purge(self, native_id):
        def ended():
            try:
                return psutil.Process(int(native_id)).status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        eventually(ended)


class TestLocal(BackendSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def scheduler(cls):
        return ThisMachine()


class TestSmoa(StateModelSuite):
    name = "smoa"


def test_a_broken_state_model_fails_each_case():
    class Stuck(StateModel):
        def status(self, phase, previous):
            return Status(State.PENDING)

    suite, odd = StateModelSuite(), [Status(State.FINISHED, "two words")]
    for case, subject in (
        (suite.test_no_way_back_to_pending, Stuck()),
        (suite.test_a_job_begins_pending_and_executes_running, Stuck()),
        (suite.test_only_the_engine_ends_a_job, odd),
        (suite.test_substates_can_name_xml_elements, odd),
    ):
        with pytest.raises(AssertionError):
            case(subject)


def test_a_wait_that_fails_names_what_it_awaited():
    with pytest.raises(AssertionError, match=r"waited 0 s for the hosts, and still got \(\)"):
        eventually(tuple, 0, awaited="the hosts")
