"""The process that forks the local backend's monitors."""

import os

import psutil

from support import eventually, sh


def test_one_starter_serves_all_jobs_and_they_outlive_it(start_service, gate):
    service = start_service()
    job = service.client.submit(gate.job())
    gate.wait_for_start()
    starter = psutil.Process(int(service.reach(job.id, "Executing").native_id)).parent()
    assert starter.cmdline()[-1].endswith("monitor_starter.py")
    assert os.getpgid(starter.pid) != os.getpgid(starter.ppid())  # or a new monitor dies with that
    grandparent = 'cut -d " " -f 4 /proc/$LOCAL_JOB_ID/stat'
    other = service.run(sh(grandparent))
    assert int(service.client.output(other.id)) == starter.pid
    starter.kill()
    eventually(lambda: not starter.is_running())
    assert service.run(sh("true")).outcome == "succeeded"
    gate.open()
    assert (service.client.wait(job.id, 60).outcome, gate.starts) == ("succeeded", 1)


def test_the_starter_ends_with_its_worker(start_service, gate):
    service = start_service()
    job = service.client.submit(gate.job())
    gate.wait_for_start()
    starter = psutil.Process(int(service.reach(job.id, "Executing").native_id)).parent()
    starter.parent().kill()
    eventually(lambda: not starter.is_running() or starter.status() == psutil.STATUS_ZOMBIE)
    gate.open()
    assert (service.client.wait(job.id, 60).outcome, gate.starts) == ("succeeded", 1)
