"""One service for all the tests, in front of a real Slurm, a real Grid Engine and `local`."""

import contextlib
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from besgate_ares import Reservations
from besgate_sge.backend import SgeBackend
from support import sge, slurm
from support.clusters import QUICK_POLLS
from support.fixtures import LOCAL
from support.service import Service

RULES = [
    {"users": ["ann", "ben"]},
    {"users": ["gus"], "backends": ["grid"]},
    {
        "users": ["student-*"],
        "backends": ["slurm"],
        "max_slots": 4,
        "max_duration": "2h",
        "max_ahead": "7d",
        "max_count": 2,
    },
]


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("ares")
    wrappers = slurm.Wrappers(root / "commands")
    for name in SgeBackend.programs:
        (wrappers.directory / name).symlink_to(shutil.which(name) or name)
    with slurm.cluster() as on_slurm, sge.cluster() as on_sge:
        table = QUICK_POLLS | {"commands": wrappers.directory}
        tables = {
            "backends.local": LOCAL,
            "backends.slurm": table | {"environment": on_slurm.environment},
            "backends.grid": table
            | {"driver": "sge", "routed": False, "environment": on_sge.environment},
            "plugins.ares": {"rules": RULES, "poll_interval": 0.3},
        }
        # The service, its schedulers and its clients are each in another zone.
        with contextlib.closing(Service(root, tables, {"TZ": "WEST+9:30"})) as service:
            service.slurm, service.grid, service.wrappers = on_slurm, on_sge, wrappers
            service.start()
            names = ("ann", "ben", "cy", "gus", "student-1")
            service.tokens = {name: service.add_user(name) for name in names}
            yield service
            assert "Traceback" not in service.log, service.log


@pytest.fixture
def reservations_of(service):
    """A user's `Reservations`. What a test leaves is cancelled."""
    yield lambda name: Reservations(service.client_for(service.tokens[name]))
    everyone = Reservations(service.client)
    for left in everyone.list():
        if not left.state.is_over:
            assert everyone.cancel(left.id).state.is_over


@pytest.fixture
def ann(reservations_of):
    return reservations_of("ann")


@pytest.fixture
def tomorrow():
    return datetime.now(UTC).replace(minute=0, second=0, microsecond=0) + timedelta(days=1)
