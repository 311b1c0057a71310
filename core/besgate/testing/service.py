"""`besgate serve` as a process that a test can stop, kill and start again."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import psutil

from besgate.client import Client, settings
from besgate.config import PostgresqlConfig
from besgate.model import BesgateError, Job, JobInfo, codec, own_files
from besgate.store import Store
from besgate.testing.aids import eventually

BESGATE = (sys.executable, "-m", "besgate")

# Below the ephemeral range, so that a port stays free while its service restarts.
_ports = (10_000 + (os.getpid() * 61 + step) % 10_000 for step in itertools.count())


def free_port() -> int:
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port := next(_ports))),
        ):
            return port


def isolated_environment(root: Path) -> dict[str, str]:
    """Ours, without whatever tells besgate about the developer's own services."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("BESGATE_")}
    places = ("CONFIG", "STATE", "CACHE")
    return kept | {f"XDG_{place}_HOME": str(root / place.lower()) for place in places}


def send_signal(processes: Iterable[psutil.Process], number: int = signal.SIGKILL) -> bool:
    """Whether any was still there to get it. A service's processes end with their parent."""
    hit = False
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
            hit = True
    return hit


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, default=str)


class ServiceProcess:
    process: subprocess.Popen[bytes]
    client: Client
    token: str
    _besgate: tuple[str, ...] = BESGATE

    def __init__(
        self,
        root: Path,
        tables: Mapping[str, Mapping[str, object]],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.root, self.state = root, root / "service"
        self.config, self._log = root / "besgate.toml", root / "service.log"
        self.config.write_text("".join(f"{name} = {_toml(t)}\n" for name, t in tables.items()))
        self.environment = {**isolated_environment(root), **(environment or {})}
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def serve_arguments(self) -> tuple[str, ...]:
        return "serve", "--config", str(self.config), "--state", str(self.state)

    @property
    def running(self) -> bool:
        return hasattr(self, "process") and self.process.poll() is None

    @property
    def postgresql(self) -> PostgresqlConfig | None:
        table = codec.read_toml(self.config).get("postgresql")
        return codec.load(table, PostgresqlConfig) if table else None

    def store(self) -> contextlib.closing[Store]:
        return contextlib.closing(Store(self.postgresql or self.state / "besgate.db"))

    def launch(self) -> None:
        """Without waiting for it to listen."""
        with self._log.open("ab") as log:
            command = [*self._besgate, *self.serve_arguments, "--port", str(self.port)]
            self.process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)

    def start(self) -> Self:
        announced = self.log.count("listening on")
        self.launch()
        eventually(lambda: not self.running or self.log.count("listening on") > announced, 120)
        assert self.running, self.log
        address = settings.read(self.state / own_files.CLIENT_FILE)
        self.url, self.token = address.url, address.token or ""
        self.client = self.client_for(self.token)
        return self

    def client_for(self, token: str | None, **options: Any) -> Client:
        return Client(self.url, token, **options)

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(30)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def cancel_all(self) -> None:
        with contextlib.suppress(BesgateError, TimeoutError):
            client = self.client_for(self.token, patience=0)
            for result in client.control(
                "cancel", {"state": ["Pending", "Running"]}, all_users=True
            ):
                client.wait(result.id or 0, 10)

    def close(self) -> None:
        """Jobs outlive a service, so those that a test has left are cancelled first."""
        if self.running:
            self.cancel_all()
            self.stop()

    @property
    def log(self) -> str:
        return self._log.read_text() if self._log.exists() else ""

    def descendants(self, last_argument: str) -> list[psutil.Process]:
        """Such as "besgate.engine" or "service worker"."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error, IndexError):
                found += [child] if child.cmdline()[-1].startswith(last_argument) else []
        return found

    def run(self, job: Job | bytes, seconds: float = 200) -> JobInfo:
        return self.client.wait(self.client.submit(job).id, seconds)

    def reach(self, job_id: int, *substates: str, seconds: float = 60) -> JobInfo:
        """The job, once it is in one of these sub-states."""

        def arrived() -> JobInfo | None:
            job = self.client.get(job_id)
            assert not job.state.ended, f"it never was {' or '.join(substates)}: {job}"
            return job if job.substate in substates else None

        return eventually(arrived, seconds, awaited=f"job {job_id} to be {' or '.join(substates)}")

    def history(self, job_id: int) -> list[tuple[str, str | None]]:
        return [(event.state, event.substate) for event in self.client.events(job_id)]
