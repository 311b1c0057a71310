"""A service of one's own, for the length of one `besgate run`."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from besgate.cli import platforms
from besgate.cli.output import warn
from besgate.client import Client, settings
from besgate.model import ConfigError, InvalidRequest, Job, ServiceUnavailable, own_files

_MAY_BE_DIRECTIVE = re.compile(r"#[^\s!]+[ \t]*-")


def default_driver(job: Job | bytes) -> str:
    """`local`, unless that would run the job on a cluster's login node."""
    if not isinstance(job, Job) or not platforms.HAS_SERVER:
        return "local"
    if job.backend:
        return job.backend
    has_directives = not job.ignore_directives and _MAY_BE_DIRECTIVE.search(job.script or "")
    script = (job.script or "").encode(errors="replace") if has_directives else b""
    command = [sys.executable, "-P", "-m", "besgate.admin.script_driver"]
    asked = subprocess.run(command, input=script, capture_output=True, check=False)
    if asked.returncode:
        cause = asked.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ConfigError(f"cannot tell whether this is a login node, so give --backend: {cause}")
    if drivers := asked.stdout.decode().split():
        choices = " or ".join(f"`--backend {driver}`" for driver in drivers)
        raise InvalidRequest(
            f"this machine has {' and '.join(drivers)}, and no service is running. Give {choices} "
            "to submit the job, or `--backend local` to run it on this very machine"
        )
    return "local"


@contextlib.contextmanager
def private_service(driver: str) -> Iterator[tuple[Client, Path]]:
    """Start one, and give a client for it and its state directory."""
    if not platforms.HAS_SERVER:
        raise platforms.needs_linux("no service is configured, and a private one")
    # Not /tmp: a cluster's nodes must see the job's directory, and they see the user's home.
    parent = own_files.user_directory("XDG_CACHE_HOME", ".cache")
    own_files.make_private(parent)
    state = Path(tempfile.mkdtemp(prefix="run-", dir=parent))
    serve = ["serve", "--private", "--state", str(state), "--port", "0", "--backend", driver]
    try:
        # It stops when its input closes. Its own session keeps Ctrl-C from it, so we can cancel.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "besgate", *serve],
            stdin=subprocess.PIPE,
            start_new_session=True,
        ) as service:
            while not (state / own_files.CLIENT_FILE).exists():
                if service.poll() is not None:
                    raise ServiceUnavailable("the private service could not start")
                time.sleep(0.02)
            address = settings.read(state / own_files.CLIENT_FILE)
            with Client(address.url, address.token, patience=0) as client:
                yield client, state
    finally:
        every = (*state.glob("jobs/*/work"), *state.glob("jobs/*/members/*/work"))
        if kept := list(filter(_has_files, every)):
            warn(f"the files that the job wrote are in {os.path.commonpath(kept)}")
        else:
            shutil.rmtree(state, ignore_errors=True)


def _has_files(directory: Path) -> bool:
    return any(path.is_symlink() or not path.is_dir() for path in directory.rglob("*"))
