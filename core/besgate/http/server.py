"""The front process: HTTP, with the engine as its child."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Generator
from functools import partial
from pathlib import Path
from types import FrameType

import attrs
import uvicorn
import uvloop

from besgate.admin.client_file import write_client_file
from besgate.config import Config
from besgate.fronts import rest, soap
from besgate.http import requests as web
from besgate.http.connections import Connections, listening, listening_privately
from besgate.model import ConfigError, ServiceUnavailable
from besgate.process import launcher
from besgate.process.child import python_command, raise_open_files, restoring_open_files
from besgate.process.login import Login
from besgate.process.logs import log_as
from besgate.service.service import Service
from besgate.state import opening
from besgate.state.audit_replay import is_behind
from besgate.state.lease import StateLease
from besgate.state.opening import SITE_MODE, check_job_root, open_state
from besgate.store import IS_BACKUP, Store

log = logging.getLogger(__name__)

_LAST_SECONDS = 5  # past the time for a stop, after which not even a stuck thread is waited for
_IDLE_TIMEOUTS = 3  # by default longer than the 60 s for which proxies keep a connection


class _Server(uvicorn.Server):
    def __init__(
        self,
        service: Service,
        store: Store,
        connections: Connections,
        listeners: list[socket.socket],
        personal_lease: StateLease | None,
    ) -> None:
        config = uvicorn.Config(
            web.Router([*soap.routes(service), *rest.routes(service)]),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=math.ceil(_IDLE_TIMEOUTS * service.config.server.client_timeout),
            timeout_graceful_shutdown=math.ceil(service.config.server.stop_timeout),
        )
        super().__init__(config)
        self._service, self._connections, self._listeners = service, connections, listeners
        service.authorizer.authentication.is_revoked = connections.is_revoked
        self._accepting: list[asyncio.Task[None]] = []
        self._finishing: asyncio.Task[None] | None = None
        self._store, self._last_busy = store, time.monotonic()
        self._personal_lease = personal_lease

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        """uvicorn would raise the signal again once it has stopped, and cut our own end short."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # we accept for it, so as to see each connection before TLS
        accept = partial(
            self._connections.accept,
            on_close=self._service.authorizer.connections.release,
            config=self.config,
            server_state=self.server_state,
        )
        self._accepting = [asyncio.create_task(accept(each)) for each in self._listeners]
        _announce(self._service, self._listeners[0])

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, for ever."""
        while not await self.on_tick(0):  # which sets the Date header
            self._connections.tick()
            if self._has_idled():
                return
            stir, limit = self._connections.stir, self._service.config.server.stop_when_idle
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1 if limit or self._connections.need_ticks else None):
                    await stir.wait()
            stir.clear()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._connections.stir.set()
        if self.force_exit and self._finishing:
            self._finishing.cancel()

    def _has_idled(self) -> bool:
        if (limit := self._service.config.server.stop_when_idle) is None:
            return False
        is_busy = True
        with contextlib.suppress(ServiceUnavailable):
            is_busy = self._connections.were_used() or bool(self._store.jobs.backends_in_use())
        if is_busy:
            self._last_busy = time.monotonic()
        return time.monotonic() > self._last_busy + limit

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._service.config.server.stop_timeout
        deadline = time.monotonic() + seconds
        log.info("stopping, within %g s; jobs go on", seconds)
        _exit_after(seconds + _LAST_SECONDS)
        self._service.wind_down()
        if self._personal_lease and self._personal_lease.is_asked_to_leave:
            _leave_a_standby(self._personal_lease)
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        self._connections.drop_idle()
        await super().shutdown(self._listeners)
        if not self.force_exit:
            self._finishing = asyncio.create_task(self._service.finish_submissions(deadline))
            with contextlib.suppress(asyncio.CancelledError):  # by a second Ctrl-C
                await self._finishing

    def reload(self) -> None:
        self._service.admission.reload()
        self._connections.reload()

    async def run_with_engine(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self.reload)
        async with self._service.running():
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, self.handle_exit, number, None)
            await self.serve()


def serve(config: Config, *, private: bool = False, personal: bool = False) -> None:
    """Until SIGTERM or SIGINT. Jobs go on without the service, and the next one picks them up.

    A private service also stops when its standard input closes, and logs only trouble. A site's
    stops if its launcher has gone. A personal one is for `besgate.personal.relay` to find.
    """
    if private:
        config = attrs.evolve(config, server=attrs.evolve(config.server, log_level="warning"))
    log_as("front", config.server.log_level)
    if private or config.site_mode:
        lifeline = launcher.SOCKET if config.site_mode else sys.stdin.fileno()
        threading.Thread(target=_stop_when_closed, args=[lifeline], daemon=True).start()
    if config.postgresql and (private or personal):
        raise ConfigError("postgresql: a service that is started on demand uses SQLite only")
    raise_open_files()
    # The settings are checked before the state is touched.
    config.check_files()
    hooks, connections = config.open_hooks(), Connections(config)
    with (
        open_state(config, exclusive=True, is_shared=personal) as (config, store),
        listening_privately() if personal else listening(config.server) as listeners,
    ):
        if store.key_values.get(IS_BACKUP, bool) or is_behind(config.state, store):
            raise ConfigError(
                "this database is a backup, or older than its audit log, and as it is would run "
                "jobs again and reuse their ids; run `besgate restore` first"
            )
        if config.site_mode:
            config.state.chmod(0o700)
        else:
            check_job_root(config.job_root((own := Login.current()).user, own.home))
        if config.postgresql:
            opening.keep_local_jobs_on_one_host(config, store)
        store.key_values.set(SITE_MODE, config.site_mode or None)
        state_lease = StateLease.of(config.database) if personal else None
        server = _Server(Service(config, store, hooks), store, connections, listeners, state_lease)
        uvloop.run(server.run_with_engine())
        if state_lease and not store.jobs.backends_in_use():
            state_lease.mark_no_jobs()


def _leave_a_standby(state_lease: StateLease) -> None:
    command = python_command("besgate.personal.standby", str(state_lease.directory))
    try:
        subprocess.Popen(
            command,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=restoring_open_files(),
        )
    except OSError as error:
        log.error("nothing will start this service again for its unfinished jobs: %s", error)


def _exit_after(seconds: float) -> None:
    def leave() -> None:
        log.error("the service has not stopped in time, and exits as it is")
        os._exit(1)

    (timer := threading.Timer(seconds, leave)).daemon = True
    timer.start()


def _stop_when_closed(descriptor: int) -> None:
    with contextlib.suppress(ConnectionResetError):  # its peer has died with a request unread
        while os.read(descriptor, 4096):
            pass
    os.kill(os.getpid(), signal.SIGTERM)


def _announce(service: Service, listener: socket.socket) -> None:
    """Tell clients where the service is: in the tenure if it is personal, else in client.toml."""
    config, backends = service.config, ", ".join(service.config.backends)
    if listener.family == socket.AF_UNIX and (state_lease := StateLease.of(config.database)):
        state_lease.publish(path := Path(listener.getsockname()))
        log.info("listening on %s of %s with backend %s", path, socket.gethostname(), backends)
        return
    host, port = listener.getsockname()[:2]
    secure = config.server.certificate is not None
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname() if secure else "127.0.0.1"
    url = web.url_of("https" if secure else "http", host, port)
    path = write_client_file(config.state, service.users, (secure and config.server.url) or url)
    if config.server.url:
        url = f"{url}, as {config.server.url},"
    log.info("listening on %s with backend %s; the admin's token is in %s", url, backends, path)
