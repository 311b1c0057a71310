"""Hundreds of one user's clients can wait at once, and control always gets in."""

import contextlib
import os
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import psutil
import pytest

from besgate import Client
from besgate.cli.job_output import copy_output
from besgate.model import OverLimit
from support import eventually, sh, ssh
from support.service import BESGATE, Service, run_cli
from support.soap import Soap

FULL_SIZE = bool(os.environ.get("ALL_FAULTS"))
CLIENTS = 900 if FULL_SIZE else 240


def wait_in_every_way(new_client, job_id, clients, while_waiting):
    """As `besgate wait`, `logs --follow`, `run` and `watch` do, each on a thread."""

    def follow(client):
        return copy_output(client, job_id, lambda *_: None, follow=True).state

    ways = [
        lambda client: client.wait(job_id).state,
        follow,
        lambda client: [*client.watch(job_id)][-1].state,
    ]
    with ThreadPoolExecutor(clients) as threads:
        waits = [threads.submit(ways[n % len(ways)], new_client()) for n in range(clients)]
        try:
            while_waiting()
        finally:
            new_client().cancel(job_id)
        assert [wait.result(120) for wait in waits] == ["Cancelled"] * clients


def test_hundreds_wait_at_once_also_under_a_low_limit_on_open_files(tmp_path, gate):
    low, limits = 128, resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.closing(Service(tmp_path, {"backends.local": {}})) as service:
        resource.setrlimit(resource.RLIMIT_NOFILE, (low, limits[1]))
        try:
            service.start()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        token, front = service.add_user("many"), psutil.Process(service.process.pid)
        job = service.client_for(token).submit(gate.job("ulimit -Sn"))
        gate.wait_for_start()

        def all_are_in():
            eventually(lambda: len(front.net_connections("tcp")) > CLIENTS)
            assert service.client_for(token, patience=10).submit(sh("true")).id

        wait_in_every_way(lambda: Client(service.url, token), job.id, CLIENTS, all_are_in)
        assert service.client.output(service.run(sh("ulimit -Sn")).id) == b"%d\n" % low


@pytest.mark.parametrize("way", ["cli", "filter", "rest", "soap"])
def test_control_gets_in_when_a_user_is_at_every_limit(start_service, gate, way):
    service = start_service({"limits": {"connections": 3, "requests_per_second": 0.4}})
    token = service.add_user("busy")
    with service.client_for(token) as client:
        job = client.submit(gate.job())
    headers = {"Authorization": f"Bearer {token}"}
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            link = HTTPConnection("127.0.0.1", service.port, 60)
            stack.callback(link.close)
            link.request("GET", "/api/v1/events", headers=headers)
            assert link.getresponse().status == 200
        with pytest.raises(OverLimit, match="3 connections"):
            service.client_for(token, patience=0).whoami()
        if way == "soap":
            assert Soap(service, "busy", token).terminate(job.id).status == 200
        elif way == "rest":
            service.client_for(token, patience=0).cancel(job.id)
        else:
            which = [job.id] if way == "cli" else ["--state", "pending", "--state", "running"]
            environment = service.client_environment | {"BESGATE_TOKEN": token}
            done = run_cli("cancel", *which, environment=environment)
            assert done.returncode == 0, done.stderr
        assert service.client.wait(job.id, 60).state == "Cancelled"


@pytest.mark.skipif(not FULL_SIZE, reason="it starts 70 processes; set ALL_FAULTS=1")
def test_seventy_runs_and_then_a_cancel(start_service):
    service = start_service()
    environment = service.client_environment | {"BESGATE_TOKEN": service.add_user("many")}
    command = [*BESGATE, "run", "--", "sleep", "1000"]
    with contextlib.ExitStack() as stack:
        for _ in range(70):
            run = subprocess.Popen(command, env=environment, cwd=service.root)
            stack.enter_context(run)
            stack.callback(run.kill)
        eventually(lambda: len(list(service.client.jobs())) == 70, 300, pause=1)
        states = "--state", "pending", "--state", "running"
        assert "70 of 70" in run_cli("cancel", *states, environment=environment).stdout


@pytest.mark.slurm
def test_through_ssh_with_more_commands_than_sshd_lets_log_in_at_once(cluster, monkeypatch):
    with ssh.site(cluster.environment) as site:
        site.connect()
        for name in ("PATH", "XDG_RUNTIME_DIR"):
            monkeypatch.setenv(name, site.environment[name])
        url = f"ssh://{ssh.NAME}"
        with Client(url) as shared:
            job = shared.submit(sh("sleep 1000"))
            (front, *_), relays = site.nodes[0].service(), 70 if FULL_SIZE else 40

            def have_come(count):
                return lambda: eventually(lambda: len(front.net_connections("unix")) > count, 200)

            wait_in_every_way(lambda: shared, job.id, CLIENTS, have_come(CLIENTS))
            job = shared.submit(sh("sleep 1000"))
        with contextlib.ExitStack() as stack:
            separate = lambda: stack.enter_context(Client(url))  # noqa: E731
            wait_in_every_way(separate, job.id, relays, have_come(relays))
