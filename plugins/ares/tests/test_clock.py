"""A clock that is wrong for a while ends no reservation, and none of its jobs."""

import pytest

from besgate_ares import Reservations
from support import eventually, sh, slurm
from support.clusters import QUICK_POLLS
from support.jumping import DAY, JumpingClock


@pytest.mark.slurm
def test_a_jump_cancels_no_job_that_waits_for_a_reservation(
    start_service, cluster, tmp_path, tomorrow
):
    clock, wrappers = JumpingClock(tmp_path), slurm.Wrappers(tmp_path / "commands")
    table = QUICK_POLLS | {"commands": wrappers.directory, "environment": cluster.environment}
    tables = {"backends.slurm": table, "plugins.ares.poll_interval": 0.3}
    service = start_service(tables, clock.environment)
    reservations = Reservations(service.client)
    made = reservations.create(start=tomorrow, duration="10m", slots=1)
    job = service.client.submit(sh("true", hold=True, extensions={"reservation": {"id": made.id}}))

    clock.set(91 * DAY)
    before = wrappers.calls("scontrol")
    eventually(lambda: wrappers.calls("scontrol") > before + 3)
    clock.set(0)
    assert not service.client.get(job.id).cancel_requested
    assert reservations.get(made.id).state == made.state
    reservations.cancel(made.id)


@pytest.mark.slurm
def test_one_that_is_over_is_forgotten_after_keep_for(start_service, cluster, tomorrow):
    tables = {"backends.slurm": QUICK_POLLS | {"environment": cluster.environment}}
    service = start_service(tables | {"plugins.ares": {"poll_interval": 0.3, "keep_for": 1}})
    reservations = Reservations(service.client)
    gone = reservations.create(start=tomorrow, duration="10m", slots=1)
    kept = reservations.create(start=tomorrow, duration="10m", slots=1)
    reservations.cancel(gone.id)
    eventually(lambda: [each.id for each in reservations.list()] == [kept.id])
    reservations.cancel(kept.id)
