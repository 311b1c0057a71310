"""What every backend must do. A case skips only for what is optional, and says what."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
import pytest

from besgate.backend import BackendError, Capability, open_driver
from besgate.model import Job, Outcome, Phase, Resources
from besgate.testing import report
from besgate.testing.aids import Gate, sh
from besgate.testing.control_cases import ControlCases
from besgate.testing.likeness_cases import LikenessCases
from besgate.testing.plugin_cases import PluginCases, Receiver, plugin_tables
from besgate.testing.reservation_cases import ReservationCases
from besgate.testing.rig import Rig
from besgate.testing.scheduler import Scheduler
from besgate.testing.service import ServiceProcess, send_signal
from besgate.testing.workflow_cases import ARRAY_SIZE, WorkflowCases

# The state, outcome, exit code, output and errors of each file in jobs/.
_RESULTS = {
    "zero": ("Finished", "succeeded", 0, b"hello, two  words\n", b""),
    "nonzero": ("Finished", "exit_nonzero", 3, b"out\n", b"err\n"),
    "signal": ("Failed", "signal", 139, b"before\n", b""),
    "missing": ("Failed", "start_failure", 127, b"", b""),
}
_HOSTILE = [
    *(
        "",
        "two words; *",
        "'\"\\",
        "$(touch x) `id` $HOME $ENV(HOME) $$(x)",
        "%j %J $JOB_ID",
        "a,b=c",
    ),
    *("\n#$ -h\nqueue\r\n", "é 日本語 🙂", "-n", "<&>", "1.", "nan"),
]
_LATE_SECONDS = 3
_HOARD = 'BEGIN { s = "x"; while (length(s) < 5e8) s = s s; system("sleep 600") }'


class BackendSuite(ControlCases, WorkflowCases, LikenessCases, ReservationCases, PluginCases):
    """Subclass this under a name that begins with `Test`, with a class-scoped `scheduler`."""

    @pytest.fixture(scope="class")
    @classmethod
    def besgate_receiver(cls) -> Iterator[Receiver]:
        with Receiver().serving() as receiver:
            yield receiver

    @pytest.fixture(scope="class")
    @classmethod
    def besgate_service(
        cls,
        scheduler: Scheduler,
        besgate_receiver: Receiver,
        tmp_path_factory: pytest.TempPathFactory,
    ) -> Iterator[ServiceProcess]:
        table = {"driver": scheduler.driver, **scheduler.settings, "max_array_size": ARRAY_SIZE}
        tables = {"backends.tested": table, **plugin_tables(besgate_receiver)}
        environment = {**scheduler.environment, "SECRET_OF_THE_SERVICE": "1"}
        root = tmp_path_factory.mktemp("kit")
        with contextlib.closing(ServiceProcess(root, tables, environment)) as service:
            yield service

    @pytest.fixture
    def rig(
        self,
        request: pytest.FixtureRequest,
        scheduler: Scheduler,
        besgate_service: ServiceProcess,
        tmp_path: Path,
    ) -> Iterator[Rig]:
        name = f"{type(self).__name__} ({scheduler.driver})"
        request.node.user_properties.append((report.PROPERTY, name))
        service, gate = besgate_service, Gate(tmp_path)
        earlier = len(service.log)
        if not service.running:
            service.start()

        def remark(text: str) -> None:
            request.node.user_properties.append((report.REMARK, text))

        with mock.patch.dict(os.environ, scheduler.environment):
            backend = open_driver(scheduler.driver, scheduler.settings)
            yield Rig(scheduler, service, backend, gate, remark)
        gate.open()
        (service if service.running else service.start()).cancel_all()
        print(service.log[earlier:])  # pytest shows it if the case failed

    @pytest.mark.parametrize("name", _RESULTS)
    def test_result(self, rig: Rig, name: str) -> None:
        job = rig.run((Path(__file__).parent / f"jobs/{name}.jsdl").read_bytes())
        stdout, stderr = (rig.client.output(job.id, s) for s in ("stdout", "stderr"))
        assert (job.state, job.outcome, job.exit_code, stdout, stderr) == _RESULTS[name], job.reason
        assert job.attempts == 1

    def test_exit_codes_mean_nothing_to_the_scheduler(self, rig: Rig) -> None:
        rig.gate.open()
        jobs = {code: rig.client.submit(rig.gate.job(f"exit {code}")) for code in (99, 100)}
        assert [rig.ended(job).exit_code for job in jobs.values()] == list(jobs)
        assert rig.gate.starts == len(jobs)

    def test_report_of_a_failure(self, rig: Rig) -> None:
        """The exit record would hide a wrong report, so this asks the backend itself."""
        rig.needs(Capability.LISTING)
        handle = rig.handle(rig.running("exit 3"))
        rig.service.stop()
        rig.gate.open()

        def ended() -> list[Outcome | None] | None:
            reports = [r for r in rig.backend.poll([handle]) if r.tag == handle.tag]
            if any(r.phase is not Phase.DONE for r in reports):
                return None
            return [r.outcome for r in reports] or [None]

        # A scheduler need not know that the job failed, but nothing killed it.
        outcomes = rig.until("`poll` to report the job's end", ended)
        assert set(outcomes) <= {Outcome.EXIT_NONZERO, Outcome.SUCCEEDED, None}

    def test_late_exit_record(self, rig: Rig) -> None:
        if rig.forwards or rig.backend.courier:
            pytest.skip("the backend's jobs do not write to a shared file system")
        job = rig.running("exit 3")
        handle = rig.handle(job)
        record = handle.directory / "exit.1"
        rig.service.stop()
        rig.gate.open()
        rig.until("the exit record", record.exists)
        hidden = record.rename(record.with_name("hidden"))
        rig.until("`poll` to report the job's end", lambda: not rig.is_live(handle))
        rig.service.start()
        with contextlib.suppress(TimeoutError):
            rig.client.wait(job.id, min(rig.backend.settings.grace / 3, _LATE_SECONDS))
        hidden.rename(record)
        ended = rig.ended(job)
        assert (ended.outcome, ended.exit_code) == ("exit_nonzero", 3), ended.reason

    def test_killed_script(self, rig: Rig) -> None:
        """There is no exit record, so only the scheduler can tell."""
        if not rig.scheduler.reports_signals:
            pytest.skip("the `Scheduler` does not set `reports_signals`")
        job = rig.run(sh("kill -s KILL $PPID"))
        assert (job.outcome, job.exit_code) == ("signal", None), job.reason
        assert re.search(r"\b(9|137|SIGKILL)\b", job.reason or "")

    def test_cpus(self, rig: Rig) -> None:
        with rig.needing("cpus"):
            job = rig.run(sh("true", resources=Resources(cpus=1)))
        assert job.outcome == "succeeded", job.reason

    def test_wall_time(self, rig: Rig) -> None:
        rig.needs(Capability.WALL_TIME_LIMIT)
        job = sh("trap 'exit 0' TERM INT; sleep 900 & wait", resources=Resources(wall_time=1))
        assert rig.run(job, rig.scheduler.overrun).outcome == "time_limit"

    def test_memory(self, rig: Rig) -> None:
        rig.needs(Capability.MEMORY_LIMIT)
        job = Job("awk", [_HOARD], resources=Resources(memory=100 << 20), clean_environment=True)
        assert rig.run(job, rig.scheduler.overrun).outcome == "out_of_memory"

    def test_usage(self, rig: Rig) -> None:
        rig.needs(Capability.USAGE)
        usage = rig.run(sh("sleep 2")).usage
        assert usage is not None
        assert usage.wall_time is not None
        assert 1 <= usage.wall_time < rig.scheduler.patience
        assert usage.max_memory is None or 100_000 < usage.max_memory < 1 << 30

    def test_hostile_text(self, rig: Rig) -> None:
        text = "7 " + "".join(_HOSTILE)
        script = 'printf "%s|" "$@" "$TEXT" "${PWD##*/}" "${HOME:+home}"'
        places: dict[str, Any] = {"name": text, "working_directory": text, "stdout": text}
        job = rig.run(sh(script, *_HOSTILE, environment={"TEXT": text}, **places))
        seen = rig.client.output(job.id).decode()
        assert seen.split("|") == [*_HOSTILE, text, text, "home", ""], job.reason

    def test_environment_of_the_service_stays_out(self, rig: Rig) -> None:
        job = rig.run(sh('echo "${SECRET_OF_THE_SERVICE:-absent}"'))
        assert job.outcome == "succeeded", job.reason
        assert rig.client.output(job.id) == b"absent\n", (
            "a variable of the service's leaked into the job; see `inherited_variables`"
        )

    def test_cancel_when_queued(self, rig: Rig) -> None:
        rig.needs(Capability.QUEUEING)
        (job,) = rig.waiting()
        handle = rig.handle(job)
        assert rig.is_live(handle)
        assert rig.ended(rig.client.cancel(job.id)).state == "Cancelled"
        rig.until_gone(handle)
        assert rig.gate.starts == 0

    def test_cancel_when_running(self, rig: Rig) -> None:
        job = rig.running(first="trap 'exit 0' TERM INT")
        assert rig.ended(rig.client.cancel(job.id)).state == "Cancelled"
        assert not rig.is_live(rig.handle(job))

    def test_cancel_behind_our_back(self, rig: Rig) -> None:
        job = rig.running(first="trap 'exit 0' TERM INT")
        rig.scheduler.cancel(job.native_id or "")
        # Some schedulers record a cancel as nothing but a signal.
        assert rig.ended(job).outcome in ("cancelled", "signal")

    @pytest.mark.parametrize("service", ["up", "down"])
    def test_waiting_job_cancelled_behind_our_back(self, rig: Rig, service: str) -> None:
        rig.needs(Capability.QUEUEING)
        (job,) = rig.waiting()
        handle = rig.handle(job)
        if service == "down":
            rig.service.kill()
        rig.scheduler.cancel(job.native_id or "")
        if service == "down":
            rig.until_gone(handle)
            rig.scheduler.purge(job.native_id or "")
            rig.service.start()
        job = rig.ended(job, rig.backend.settings.grace)
        assert job.outcome == "cancelled" or "never started" in (job.reason or ""), job.reason
        assert (job.attempts, rig.gate.starts) == (1, 0)

    def test_lost_job(self, rig: Rig) -> None:
        rig.needs(Capability.LOSSES)
        (job,) = rig.waiting()
        rig.scheduler.lose_waiting_jobs()
        rig.until("another attempt", lambda: rig.client.get(job.id).attempts == 2)
        assert rig.is_live(rig.handle(rig.reach(job.id, "Queued", "Held")))

    def test_rejection(self, rig: Rig) -> None:
        rig.needs(Capability.QUEUEING)
        if not rig.scheduler.refuses_jobs:
            pytest.skip("the scheduler refuses no job")
        job = rig.run(rig.scheduler.refused(sh("true")))
        assert (job.outcome, job.attempts, bool(job.reason)) == ("rejected", 1, True), job.reason
        assert rig.run(sh("true")).outcome == "succeeded"

    def test_outage(self, rig: Rig) -> None:
        rig.needs(Capability.QUEUEING)
        if not rig.scheduler.has_outages:
            pytest.skip("the scheduler has no outages")
        client, before = rig.client, rig.running("exit 3")
        with rig.scheduler.outage():
            with pytest.raises(BackendError):  # an empty answer would mean that it is gone
                rig.backend.poll([rig.handle(before)])
            during = client.submit(rig.gate.job("exit 4"))
            rig.until("the outage to be noticed", lambda: not client.info().backends[0].healthy)
            assert [client.get(job.id).state for job in (before, during)] == ["Running", "Pending"]
        rig.gate.open()
        assert [rig.ended(job).exit_code for job in (before, during)] == [3, 4]
        assert rig.gate.starts == 2

    def test_crash_between_submit_and_commit(self, rig: Rig) -> None:
        service, client = rig.service, rig.client
        rig.run(sh("true"))  # after which the engine's worker is idle
        (engine,) = service.descendants("besgate.engine")
        role = "forwarder for" if rig.forwards else "worker for"
        (worker,) = (w for w in service.descendants(role) if w.ppid() == engine.pid)
        worker.suspend()
        try:
            job = client.submit(rig.gate.job("exit 3"))
            # The engine has passed one job on by the time that it has cancelled a later one.
            later = client.submit(sh("true", hold=True))  # or it might go to the worker too
            client.wait(client.cancel(later.id).id, rig.scheduler.patience)
            engine.suspend()
            worker.resume()
            rig.gate.wait_for_start(seconds=rig.scheduler.patience)
            assert client.get(job.id).native_id is None
        finally:
            service.kill()
            send_signal([worker, engine])
        service.start().reach(job.id, "Executing", seconds=rig.scheduler.patience)
        rig.gate.open()
        assert (rig.ended(job).exit_code, rig.gate.starts) == (3, 1)

    def test_purged_job(self, rig: Rig) -> None:
        job = rig.running("exit 3")
        rig.service.kill()
        rig.gate.open()
        if not rig.forwards:
            rig.until("the exit record", (rig.handle(job).directory / "exit.1").exists)
        rig.scheduler.purge(job.native_id or "")
        other = rig.service.start().client.submit(sh("true"))
        assert (rig.ended(job).exit_code, rig.ended(other).exit_code) == (3, 0)

    def test_find_by_tag(self, rig: Rig) -> None:
        rig.needs(Capability.LISTING)
        handle = rig.handle(rig.running())
        found = rig.backend.find([attrs.evolve(handle, native_id=None)])
        assert [(r.tag, r.native_id) for r in found] == [(handle.tag, handle.native_id)]

    def test_reused_id(self, rig: Rig, tmp_path: Path) -> None:
        rig.needs(Capability.LISTING)
        job = rig.running()
        earlier = attrs.evolve(rig.handle(job), tag="bg0123456789abcdef", directory=tmp_path)
        assert [r for r in rig.backend.poll([earlier]) if r.tag == earlier.tag] == []
        rig.backend.cancel([earlier])
        rig.run(sh("true"))  # by when a wrong cancel has had its effect
        rig.gate.open()
        assert rig.ended(job).outcome == "succeeded"

    def test_constant_calls_per_poll(self, rig: Rig) -> None:
        rig.needs(Capability.QUEUEING)
        rig.needs(Capability.LISTING)
        handles, costs = [rig.handle(job) for job in rig.waiting(8)], []
        rig.service.stop()
        for batch in (handles[:1], handles):
            before = rig.scheduler.calls()
            assert {r.tag for r in rig.backend.poll(batch)} >= {handle.tag for handle in batch}
            costs.append(rig.scheduler.calls() - before)
        assert 0 < costs[0] == costs[1]

    def test_nodes_and_queues(self, rig: Rig) -> None:
        rig.needs(Capability.LISTING)
        nodes = rig.until("`nodes` to list a node", rig.client.nodes)
        assert any(node.online and node.cpus for node in nodes)
        assert all((node.cpus_used or 0) >= 0 and (node.memory_used or 0) >= 0 for node in nodes)
        assert len({node.name for node in nodes}) == len(nodes)
        queues = {queue.name for queue in rig.client.queues()}
        assert {name for node in nodes for name in node.queues} <= queues

    def test_hosts_of_a_job(self, rig: Rig) -> None:
        rig.needs(Capability.LISTING)
        if not (hosts := rig.hosts(job := rig.running())):
            pytest.skip("the backend gives no `Report.hosts` for a running job")
        nodes = rig.until("`nodes` to list a node", rig.client.nodes)
        assert set(hosts) <= {node.name for node in nodes}
        statuses = rig.client.report("node_status")
        assert {node["name"] for node in statuses if job.id in node["jobs"]} == set(hosts)
