"""Reaching the account's personal service, wherever it runs, and starting it if it does not."""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import attrs

from besgate.client import Client
from besgate.client.connections import dial_unix
from besgate.client.handshake import RelayRequest
from besgate.client.settings import PERSONAL, personal_config_file
from besgate.client.ssh import SshTarget
from besgate.client.tunnel import RelayRoute, Tunnel
from besgate.model import BesgateError, ConfigError, State, codec, own_files
from besgate.state.lease import StateLease

LOG = "service.log"

_PATIENCE_SECONDS = 180
_CONNECT_SECONDS = 10
_TURN_SECONDS = 10
"""How long a host that has asked for the service may keep it, before we ask for it back."""
_LONGEST_LOG = 10 * 1024 * 1024


def personal_state() -> Path:
    path = personal_config_file()
    written = codec.read_toml(path).get("state") if path.exists() else None
    if written is None:
        return own_files.default_state_directory() / "personal"
    if not isinstance(written, str):
        raise ConfigError(f"{path}: state must be a path")
    return path.parent / os.path.expanduser(written)  # noqa: PTH111  # Path's may raise


class Locator:
    def __init__(self, *, may_hop: bool) -> None:
        self._state, self._may_hop = personal_state(), may_hop
        self._lock = threading.Lock()
        self._hop: Tunnel | None = None
        self._last_used: StateLease | None = None
        self._out_of_reach: StateLease | None = None

    def dial(self) -> socket.socket:
        with self._lock:
            if self._last_used and self._last_used.has_mark("leave"):
                self._wait_our_turn()
            tries = (self._dial_hop() or self._advance() for _ in _tries(self._state, "answer"))
            return next(filter(None, tries))

    def disconnect(self) -> tuple[int, ...]:
        """Stop the service, unless it has unfinished jobs, which this returns. It then runs on
        until the next command replaces it."""
        if not (last := StateLease.newest(self._state)) or last.has_mark("no-jobs"):
            return ()
        with Client(PERSONAL) as client:  # which starts one that has died with jobs
            jobs = sorted(job.id for job in client.jobs({"state": [State.PENDING, State.RUNNING]}))
        if not jobs:
            self.stop()
        elif state_lease := StateLease.newest(self._state):
            state_lease.mark("outdated")
        return tuple(jobs)

    def stop(self) -> None:
        if state_lease := StateLease.newest(self._state):
            state_lease.mark("leave")
            for _ in _tries(self._state, "stop"):
                if not state_lease.live_holder():
                    break
            _clear_away(state_lease)

    def _advance(self) -> socket.socket | None:
        """Connect, or take one step towards that."""
        state_lease = StateLease.newest(self._state)
        if not (state_lease and (holder := state_lease.live_holder())):
            if state_lease:
                _clear_away(state_lease)
            start_service(self._state)
        elif holder.is_here and state_lease.has_mark("outdated"):
            if not state_lease.has_mark("leave"):
                check_settings()
                state_lease.mark("leave")
        elif holder.is_here:
            return self._dial_here(state_lease)
        elif self._may_hop and state_lease != self._out_of_reach:
            self._out_of_reach = state_lease  # unless the hop works
            self._hop = _hop_to(holder.host)
        else:
            self._wait_our_turn()
            state_lease.mark("leave")
        return None

    def _wait_our_turn(self) -> None:
        if self._last_used:
            self._last_used = None
            time.sleep(_TURN_SECONDS)

    def _dial_here(self, state_lease: StateLease) -> socket.socket | None:
        if not (address := state_lease.address):
            return None  # it is starting
        with contextlib.suppress(FileNotFoundError, PermissionError, ConnectionError):
            connection = dial_unix(str(address), _CONNECT_SECONDS)
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3I", peer)[1] == os.getuid():  # anyone can reuse a name in /tmp
                self._last_used = state_lease
                return connection
            connection.close()
        state_lease.mark("leave")  # /tmp has been cleaned, or each login has its own
        return None

    def _dial_hop(self) -> socket.socket | None:
        try:
            return self._hop.dial() if self._hop else None
        except (BesgateError, OSError):
            self._hop = None
            return None


def check_settings() -> None:
    """Before a service is stopped for one with new settings, as its jobs would have neither."""
    from besgate.personal.config import personal_config  # too slow for every command

    personal_config().open_hooks()


def start_service(state: Path) -> None:
    """Returns once it is ready, or has left the state to another that started with it."""
    own_files.make_private(state)
    log = state / LOG
    with contextlib.suppress(OSError):
        if log.stat().st_size > _LONGEST_LOG:
            log.replace(log.with_suffix(".log.old"))
    with tempfile.TemporaryFile() as complaint, log.open("ab") as errors:
        service = subprocess.Popen(
            [sys.executable, "-P", "-m", "besgate.personal"],
            stdin=subprocess.DEVNULL,
            stdout=complaint,
            stderr=errors,
            cwd="/",
            env={k: v for k, v in os.environ.items() if not k.startswith(("SSH_", "BESGATE_"))},
            start_new_session=True,
        )
        threading.Thread(target=service.wait, daemon=True).start()
        for _ in _tries(state, "start"):
            if (status := service.returncode) is not None and status > 0:
                complaint.seek(0)
                said = complaint.read().decode(errors="replace").strip()
                raise ConfigError(said or f"your service has failed to start; see {log}")
            if status is not None or _is_ready(state):
                return


def _is_ready(state: Path) -> bool:
    state_lease = StateLease.newest(state)
    return bool(state_lease and state_lease.address and state_lease.lasts())


def _tries(state: Path, verb: str) -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(0.05)
    raise ConfigError(f"your service does not {verb}; see {state / LOG}")


def _hop_to(host: str) -> Tunnel | None:
    """A tunnel to the host that has the service. With a shared home, this installation is there."""
    with contextlib.suppress(ConfigError):
        venv = sys.prefix if Path(sys.prefix, "bin/besgate").exists() else None
        target = attrs.evolve(SshTarget.parse(f"ssh://{host}"), venv=venv)
        return Tunnel(RelayRoute.by_ssh(target, unattended=True), RelayRequest(may_hop=False))
    return None


def _clear_away(state_lease: StateLease) -> None:
    """End the lease of a holder that has died, or is taken to have, and remove its socket."""
    state_lease.end()
    if address := state_lease.address:
        with contextlib.suppress(OSError):
            if address.parent.lstat().st_uid == os.getuid():
                address.unlink()
                address.parent.rmdir()
