"""Start-up: opening the state, and putting the service, its fronts and its listeners together."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import attrs
import uvloop

from besgate import fronts
from besgate.admin.certificates import open_tls
from besgate.admin.client_file import write_client_file
from besgate.admin.running import Front
from besgate.admin.state import SITE_MODE, check_job_root, keep_local_jobs_on_one_host
from besgate.admin.users import UserRegistry
from besgate.config import Config, check_files
from besgate.fronts.problems import no_operation
from besgate.http.connections import Connections, listening, unix_listener
from besgate.http.routing import Router, url_of
from besgate.model import ConfigError
from besgate.process import launcher
from besgate.process.child import python_command, raise_open_files, restoring_open_files
from besgate.process.login import Login
from besgate.process.logs import log_as
from besgate.service.service import Service
from besgate.state.audit_log import is_behind
from besgate.state.lease import StateLease
from besgate.state.opening import open_state
from besgate.store import IS_BACKUP

log = logging.getLogger(__name__)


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
    check_files(config)
    hooks, tls = config.open_hooks(), open_tls(config)
    connections = Connections(config.server, tls)
    with (
        open_state(config, exclusive=True, is_shared=personal) as (config, store),
        _listening_privately() if personal else listening(config.server) as listeners,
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
            keep_local_jobs_on_one_host(config, store)
        store.key_values.set(SITE_MODE, config.site_mode or None)
        state_lease = StateLease.of(config.database) if personal else None
        if orphaned := sorted(store.jobs.backends_in_use() - set(config.backends)):
            raise ConfigError(
                f"there are unfinished jobs on the backend {orphaned[0]!r}, which is not "
                "configured; keep it in the configuration until they have ended"
            )
        service = Service(config, store, hooks)
        if tls:
            service.authorizer.authentication.is_revoked = tls.is_revoked
        routes = fronts.routes(hooks.operations, service.queries, service.status.version)
        front = Front(
            Router(service, routes, no_operation),
            service,
            connections,
            listeners,
            on_start=partial(_announce, service, listeners[0]),
            on_stop=partial(_leave_a_standby, state_lease),
        )
        uvloop.run(front.run())
        if state_lease and not store.jobs.backends_in_use():
            state_lease.mark("no-jobs")


@contextlib.contextmanager
def _listening_privately() -> Iterator[list[socket.socket]]:
    """Only on a Unix socket, in a directory that is closed to other users."""
    # A home or TMPDIR may be too long a path or take no sockets, and /run/user goes at logout.
    with (
        tempfile.TemporaryDirectory(prefix="besgate-", dir="/tmp") as directory,
        unix_listener(Path(directory, "socket")) as listener,
    ):
        yield [listener]


def _leave_a_standby(state_lease: StateLease | None) -> None:
    if not (state_lease and state_lease.has_mark("leave")):
        return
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


def _stop_when_closed(descriptor: int) -> None:
    with contextlib.suppress(ConnectionResetError):  # its peer has died with a request unread
        while os.read(descriptor, 4096):
            pass
    os.kill(os.getpid(), signal.SIGTERM)


def _announce(service: Service, listener: socket.socket) -> None:
    """Tell clients where the service is: in client.toml, or a personal one's lease."""
    config, backends = service.config, ", ".join(service.config.backends)
    if listener.family == socket.AF_UNIX and (state_lease := StateLease.of(config.database)):
        state_lease.publish(path := Path(listener.getsockname()))
        log.info("listening on %s of %s with backend %s", path, socket.gethostname(), backends)
        return
    host, port = listener.getsockname()[:2]
    secure = config.server.certificate is not None
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname() if secure else "127.0.0.1"
    url = url_of("https" if secure else "http", host, port)
    path = write_client_file(
        config.state,
        UserRegistry(service.store, service.audit),
        (secure and config.server.url) or url,
    )
    if config.server.url:
        url = f"{url}, as {config.server.url},"
    log.info("listening on %s with backend %s; the admin's token is in %s", url, backends, path)
