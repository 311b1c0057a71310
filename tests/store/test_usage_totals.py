"""Usage counts every run, and outlives the jobs."""

import pytest

from besgate import Job, Resources
from support import ROOT, eventually, sh

BURN = "i=0; while [ $i -lt 50000 ]; do i=$((i + 1)); done; sleep 1; echo >>runs"


def total(client, project, **more):
    (found,) = client.usage({"project": project, **more}, by="project")
    return found


def test_every_run_of_a_job_that_checkpoints_counts(any_service):
    script, resources = f"{BURN}; [ $(wc -l <runs) = 3 ] || exit 75", Resources(project="thrice")
    job = any_service.run(sh(script, rerunnable=True, resources=resources))
    used = total(any_service.client, "thrice")
    assert (job.attempts, used.jobs) == (3, 1)
    assert used.wall_time == pytest.approx(job.usage.wall_time)
    assert used.wall_time >= 3
    assert used.cpu_time == pytest.approx(job.usage.cpu_time)
    any_service.client.purge(job.id)
    assert total(any_service.client, "thrice") == used


def test_a_run_that_was_ended_by_a_requeue_counts(service, gate):
    first = "[ -e runs ] || sleep 2; echo >>runs"
    job = service.client.submit(gate.job(first=first, resources=Resources(project="requeued")))
    gate.wait_for_start()
    service.client.requeue(job.id)
    gate.wait_for_start(2)
    assert total(service.client, "requeued").wall_time >= 2
    gate.open()
    assert service.client.wait(job.id, 60).usage.wall_time >= 2


def test_totals_outlive_a_sweep_and_are_still_filtered(service):
    client, resources = service.client, Resources(project="gone")
    sweep = service.run(sh("exit $1", "{i}", sweep={"i": ["0", "0", "3"]}, resources=resources))
    filters = [{}, {"outcome": "unsuccessful"}, {"date_time_range": "1h.."}, {"parent": sweep.id}]
    before = [total(client, "gone", **each) for each in filters]
    assert [each.jobs for each in before] == [3, 1, 3, 3]
    client.purge(sweep.id)
    assert [total(client, "gone", **each) for each in filters] == before
    assert service.client_for(service.add_user("idle")).usage() == ()


@pytest.mark.slurm
@pytest.mark.parametrize("rerunnable", [False, True])
def test_runs_that_the_scheduler_starts_over_count(slurm_service, cluster, rerunnable):
    script = (
        '[ "$SLURM_RESTART_COUNT" = 2 ] || { sleep 3; scontrol requeue $SLURM_JOB_ID; sleep 9; }'
    )
    client, resources = slurm_service.client, Resources(cpus=2)
    job = client.submit(sh(script, rerunnable=rerunnable, resources=resources))
    native_id = slurm_service.reach(job.id, "Executing").native_id

    def waits_after(restarts):
        shown = cluster.show(native_id)
        return (shown["Restarts"], shown["Reason"]) == (restarts, "BeginTime")

    for restarts in "12":
        eventually(lambda n=restarts: waits_after(n))
        cluster.run("scontrol", "update", f"JobId={native_id}", "StartTime=now+3")
    job = client.wait(job.id, 60)
    (used,) = client.usage({"activity_id_range": f"{job.id}..{job.id}"})
    assert (job.outcome, job.attempts) == ("succeeded", 1)
    waited = 2 * 2
    assert 6 <= used.wall_time <= (job.ended_at - job.created_at).total_seconds() - waited
    assert used.core_time == pytest.approx(2 * used.wall_time)


def test_a_token_for_templates_keeps_to_its_own_totals(start_service):
    tables = {"plugins.templates.directory": ROOT / "examples/templates", "backends.local": {}}
    service = start_service(tables)
    limited = service.client_for(service.client.create_token(templates=["count"]).secret)
    jobs = [client.submit(Job(application="count")) for client in (limited, service.client)]
    for job in jobs:
        service.client.purge(service.client.wait(job.id, 60).id)
    assert [[t.jobs for t in client.usage()] for client in (limited, service.client)] == [[1], [2]]
